"""Chores on the workspace: looking at what an interrupted writer left, restoring, forking and merging."""

import copy
import math
from collections.abc import Callable
from typing import Any

from perdure.actors.calls import Calls, error_of
from perdure.actors.lease import branch_at, files_of, locked, main_files
from perdure.actors.live import LiveRun
from perdure.graph import facts as f
from perdure.graph import progress, scheduling
from perdure.graph.errors import WorkspaceError, quote
from perdure.graph.fold import record
from perdure.graph.state import Branch, Span, State
from perdure.graph.states import NEEDS_RECOVERY, WAITING


async def recover(id: str, live: LiveRun, calls: Calls) -> None:
    def look(state: State) -> tuple[f.Created, Span, int, int, bool] | None:
        node = state.nodes.get(id)
        if node is None or node.state is not WAITING or node.work is None:
            return None
        if node.reason != "restoring" and not scheduling.uninspected(node):
            return None
        return (
            state.created,
            copy.copy(node.work.spans[-1]),
            node.attempt,
            node.version,
            node.reason == "restoring",
        )

    if (found := await live.request(look)) is None:
        return
    created, span, attempt, _, restoring = found
    fact = f.Checkpointed(
        id, span.claim, attempt, "restored" if restoring else "found", None, None, span.branch
    )
    try:
        async with locked(created):
            files = files_of(created, live.scheduler.store.backend, span.branch)
            fact.tree = await calls.in_thread(files.take)  # first, so that a restore can be undone
            if restoring:
                await _to_the_end(live, calls, lambda: files.restore(span.before))
    except WorkspaceError as error:
        fact.error = error_of(error)

    def decide(state: State) -> None:
        if look(state) != found:
            return
        if restoring and fact.error is not None:
            record(
                state,
                f.Halted(id, NEEDS_RECOVERY, "restore_failed", f"the restore failed: {fact.error.message}"),
            )
        else:
            record(state, fact)

    await live.request(decide)


async def _to_the_end(live: LiveRun, calls: Calls, write: Callable[[], Any]) -> Any:
    """The workspace's lock must not be freed while a thread still writes."""
    with live.scheduler.shielded():
        return await calls.in_thread(write)


async def fork_or_merge(live: LiveRun, calls: Calls) -> None:
    def look(state: State) -> tuple[f.Created, Branch, str | None] | None:
        due = progress.branch_due(state)
        return (
            (state.created, copy.copy(state.branch), due)
            if state.branch and due in ("fork", "merge")
            else None
        )

    if (found := await live.request(look)) is None:
        return
    created, plan, due = found
    store = live.scheduler.store
    branch = branch_at(created, store.backend, plan.revision)
    carry = None if plan.carry is None else branch_at(created, store.backend, plan.carry)

    def fork() -> None:
        spans = [(span, span.after or span.found) for span in plan.undo]
        undo = [
            (span.before, end or files_of(created, store.backend, span.branch).take()) for span, end in spans
        ]
        branch.fork(undo, carry, {pair for pair, (_, end) in zip(undo, spans, strict=True) if end == ""})

    try:
        async with locked(created):
            if due == "fork":
                await _to_the_end(live, calls, fork)
                fact = f.Branched("open")
            elif holder := await store.call(
                lambda backend: backend.holder(str(created.workspace), live.id), math.inf
            ):
                fact = f.Branched(
                    "conflict", f"the merge waits for run {quote(holder)}, which holds the workspace"
                )
            elif conflicts := await _to_the_end(live, calls, branch.merge):
                names = ", ".join(map(quote, conflicts[:20]))
                folders = f"{quote(main_files(created, store.backend).root)} and {quote(branch.files.root)}"
                fact = f.Branched(
                    "conflict", f"the merge conflicts in {names}; make each the same in {folders}"
                )
            else:
                fact = f.Branched("merged")
    except WorkspaceError as error:
        fact = f.Branched(
            "unforked" if due == "fork" else "conflict", f"the {due} failed: {error_of(error).message}"
        )

    def decide(state: State) -> None:
        if state.branch and (state.branch.revision, state.branch.status) == (plan.revision, plan.status):
            record(state, fact)

    await live.request(decide)
    if fact.status == "merged":
        in_use = {attempt.branch for attempt in live.attempts.values()}

        def discard() -> None:
            for revision in set(range(2, plan.revision + 1)) - in_use:
                branch_at(created, store.backend, revision).discard()

        await calls.in_thread(discard)
