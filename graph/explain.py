"""The state in words: why a node is as it is, and what a waiting run needs."""

import datetime
import shlex

from perdure.graph import facts as f
from perdure.graph.commands import is_open
from perdure.graph.errors import quote
from perdure.graph.facts import Cause
from perdure.graph.plan import PREDICATE
from perdure.graph.state import Effect, Hold, Node, State
from perdure.graph.states import (
    CANCELLED,
    ENDED,
    FAILED,
    MIGRATION_REQUIRED,
    NEEDS_RECOVERY,
    PENDING,
    RUNNING,
    SKIPPED,
    SUCCEEDED,
    TAINTED,
    WAITING,
    RunState,
)

_UPSTREAM = ("condition_false", "upstream_failed", "upstream_skipped")


def command(name: str, *arguments: str, options: str = "") -> str:
    """A command line that is safe to paste, whatever the ids hold."""
    words = ["--", *arguments] if any(word.startswith("-") for word in arguments) else list(arguments)
    parts = [options, shlex.join(words)] if words[:1] == ["--"] else [shlex.join(words), options]
    return " ".join(part for part in ("perdure", name, *parts) if part)


def _names(ids: list[str]) -> str:
    more = f" and {len(ids) - 5:,} more" if len(ids) > 5 else ""
    return ", ".join(map(quote, ids[:5])) + more


def _time(seconds: float) -> str:
    moment = datetime.datetime.fromtimestamp(min(seconds, 2.5e11), datetime.UTC)
    return moment.isoformat(timespec="seconds")


def waiting(state: State) -> list[Cause]:
    """Why the run is WAITING now."""
    if state.status is not RunState.WAITING:
        return []
    if state.stalled is not None:
        message = f"the run's actors kept crashing ({state.stalled})"
        return [Cause("restart_budget", message, command("resume", state.id))]
    if state.frozen:
        return [Cause("frozen", "the store is frozen", command("unfreeze"))]
    return state.causes


def for_log(cause: Cause) -> str:
    """Without the message, which can quote a prompt or an error."""
    place = "" if cause.node is None else f" at node {quote(cause.node)}"
    return f"{cause.code}{place} (to go on: {cause.remedy})"


def causes(state: State, most_proposals: int) -> list[Cause]:
    """All that a person or a deploy could do for the run."""
    run, found = state.id, []
    for id, question in state.questions.items():
        if is_open(state, question):
            message = f"node {quote(question.node)} asks {quote(question.prompt)}"
            found.append(Cause("question", message, f"{command('answer', run, id)} JSON", question.node))
    for node in state.nodes.values():
        if node.state not in ENDED:
            found.extend(_node_causes(state, node))
    halted = {cause.node for cause in found if cause.code == "needs_recovery"}
    for effect in state.loose:
        if effect.child is None and effect.node not in halted:
            message = f"nobody knows whether the effect {quote(effect.key)} of {quote(effect.node)} happened"
            found.append(Cause("open_effect", message, _resolution(run, effect.node, [effect]), effect.node))
    found.extend(_repair_cause(state, hold, most_proposals) for hold in state.holds.values())
    if state.branch is not None and state.branch.status in ("conflict", "unforked"):
        code = "merge_conflict" if state.branch.status == "conflict" else "branch_failed"
        found.append(Cause(code, state.branch.detail or "", command("resume", run)))
    return found


def choices(state: State, node: Node) -> list[list[str]]:
    """The candidates of each group in which a person has yet to choose."""
    if node.state is not PENDING:
        return []
    groups = [group for group in node.groups if group.verdict == "UNRESOLVED"]
    return [[id for id in group.rule.parents if state.nodes[id].state is SUCCEEDED] for group in groups]


def _node_causes(state: State, node: Node) -> list[Cause]:
    run, name = state.id, f"node {quote(node.id)}"
    if node.state is NEEDS_RECOVERY:
        doubts = [
            effect for effect in node.open_work().effects if effect.status == f.OPEN and not effect.idempotent
        ]
        # The remedy can give only one of the two answers, and must not be pasted unread.
        warning = "; check first, since an effect declared not performed is called again" if doubts else ""
        message = f"{name} needs recovery: {node.detail}{warning} (see {command('audit', run, node.id)})"
        return [Cause("needs_recovery", message, _resolution(run, node.id, doubts), node.id)]
    if node.state is MIGRATION_REQUIRED:
        message = f"{name} of run {quote(run)} needs other code: {node.detail}"
        return [Cause("migration_required", message, command("worker", options="--app FITTING_APP"), node.id)]
    if node.state is PENDING:
        return [
            Cause(
                "choice",
                f"{name} needs a choice among {_names(among)}",
                command("choose", run, node.id, among[0]),
                node.id,
            )
            for among in choices(state, node)
        ]
    if node.state is not WAITING or node.work is None:
        return []
    if node.reason == "budget":
        remedy = command("resume", state.created.root or run, options="--budget NAME=NEW_LIMIT")
        return [Cause("budget", f"{name} would overrun the budget: {node.detail}", remedy, node.id)]
    if node.reason == "workspace":
        message = (
            f"{name} waits for the workspace, which run {quote(node.detail)} holds until it is recovered"
        )
        return [Cause("workspace", message, command("status", node.detail or ""), node.id)]
    children = [child for key in node.work.keys if isinstance(child := node.work.records[key], Effect)]
    return [
        Cause(cause.code, cause.message, cause.remedy, node.id, cause.run or child.child)
        for child in children
        for cause in child.causes
    ]


def _resolution(run: str, node: str, doubts: list[Effect]) -> str:
    options = " ".join(f"--not-performed={shlex.quote(effect.key)}" for effect in doubts)
    return command("resolve", run, node, "resume", options=options)


def _repair_cause(state: State, hold: Hold, most_proposals: int) -> Cause:
    failed = f"node {quote(hold.node.id)} failed ({hold.node.error})"
    if hold.proposal is not None and hold.proposal.needs_person:
        remedy = command("patch", state.id, options="--proposal --effects reuse")
        return Cause("proposal", f"{failed}, and {hold.proposal.needs_person}", remedy, hold.node.id)
    spent = state.proposals >= most_proposals
    why_not = f"the repairer has used its {most_proposals} proposals" if spent else "this app has no repairer"
    return Cause("repair", f"{failed}, and {why_not}", f"{command('patch', state.id)} FILE", hold.node.id)


def why(state: State, id: str) -> str:
    node = state.node(id)
    return f"{quote(id)} is {node.state}: {_reason(state, node)}"


def _reason(state: State, node: Node) -> str:
    parent = state.nodes.get(node.parent or "")
    if node.state is SUCCEEDED:
        if node.reason == "fallback":
            return f"it fell back to its declared result after {node.error}"
        return (
            "a person kept what it had done" if node.reason == "kept" else f"attempt {node.attempt} returned"
        )
    if node.state is RUNNING:
        return f"attempt {node.attempt} has been claimed"
    if parent is not None and node.reason in _UPSTREAM:
        return f"{node.reason}, {_upstream(state, node, parent)}"
    if node.state is FAILED:
        blame = f" at {quote(node.parent)}" if node.parent else ""
        tries = f" after {node.attempt} attempts" if node.attempt > 1 else ""
        return f"{node.reason}{blame}{tries}, {node.error}{'; it is held for repair' if node.held else ''}"
    if node.state is SKIPPED:
        return "a person skipped it" if node.reason == "skipped" else f"{node.reason} at {quote(node.parent)}"
    if node.state is CANCELLED:
        words = {
            "cancel_rest": f"{quote(node.parent)} succeeded first",
            "fail_fast": "another node failed the run",
        }
        return words.get(node.reason or "", "it was cancelled")
    if node.state is TAINTED:
        origins = [hold.origin.id for hold in state.holds.values() if node in hold.tainted]
        return f"it waits for the repair of {_names(origins)}"
    asked = [q for q in state.questions.values() if q.node == node.id and is_open(state, q)]
    needs = [
        f"it asks {quote(q.prompt)}; to go on: {command('answer', state.id, q.id or '')} JSON" for q in asked
    ]
    if needs := needs or [str(cause) for cause in _node_causes(state, node)]:
        return "; ".join(needs)
    return _pending(state, node) if node.state is PENDING else _suspended(node)


def _origin(state: State, node: Node) -> Node:
    while node.reason in _UPSTREAM[1:] and node.parent in state.nodes:
        node = state.nodes[node.parent]
    return node


def _upstream(state: State, node: Node, parent: Node) -> str:
    if node.reason == "condition_false":
        return f"its condition came out false once {quote(parent.id)} had ended"
    origin = _origin(state, parent)
    further = "" if origin is parent else f", because {quote(origin.id)} is {origin.state}"
    return f"it needs {quote(parent.id)}, which is {parent.state}{further}"


def _pending(state: State, node: Node) -> str:
    waits = []
    for group in node.groups:
        if group.verdict != "TRUE":
            unended = [id for id in group.rule.parents if state.nodes[id].state not in ENDED]
            rule = "its condition" if group.rule.name == PREDICATE else group.rule.name
            waits.append(
                f"{rule} waits for {_names(unended)}" if unended else f"{rule} is about to be decided"
            )
    if waits:
        return "; ".join(waits)
    if node is state.finalizer and state.unended > 1:
        return "a finalize node waits for every other node to end"
    if state.undoing and node.revision >= state.undo_revision:
        return "it waits for earlier effects to be undone"
    if state.branch is not None and state.branch.active and node.id in state.branch.followers:
        return "it waits for the workspace branch to be merged"
    if node.spec.kind == "execute" and state.writer is not None and state.writer is not node:
        return f"it waits for the write lease, which {quote(state.writer.id)} holds"
    if reasons := waiting(state):
        return str(reasons[0])
    return "it is ready, and waits for a free slot" if state.owner else "it is ready, and waits for a runtime"


def _suspended(node: Node) -> str:
    if node.reason == "items":
        return f"{node.items_left:,} of its {len(node.items or ()):,} items have not ended"
    if node.reason == "child":
        return "it waits for a child run"
    if node.until is None:
        return "it is recovered as soon as its old body and that body's subprocesses have stopped"
    if node.reason == "retry":
        return f"attempt {node.attempt} failed ({node.error}); the next is due at {_time(node.until)}"
    return f"it sleeps until {_time(node.until)}"


def failure(state: State) -> str:
    """Why the run FAILED, its failures first."""
    broken = sorted(
        (state.nodes[id] for id in state.broken), key=lambda node: (node.state is not FAILED, node.version)
    )
    first = broken[0]
    more = f" (also broken: {_names([node.id for node in broken[1:]])})" if broken[1:] else ""
    origin = _origin(state, first)
    root = f"; {why(state, origin.id)}" if origin is not first and origin.state is FAILED else ""
    return f"run {quote(state.id)} failed: node {why(state, first.id)}{root}{more}"
