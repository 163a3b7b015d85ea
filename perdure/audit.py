"""What a node did, for the person who must decide how it goes on."""

import copy
from typing import Any

import attrs
import msgspec

from perdure.actors.engine import Engine
from perdure.actors.lease import files_of
from perdure.events import Events
from perdure.graph import commands, fold_work
from perdure.graph import facts as f
from perdure.graph.errors import WorkspaceError
from perdure.graph.state import Effect, Span, State
from perdure.graph.states import NodeState
from perdure.graph.values import Ref, decode


@attrs.frozen
class EffectRecord:
    key: str
    tool: str
    status: str  # done, open (nobody knows), raised (it may have happened) or void (not done, or undone)
    arguments: list[Any]
    keywords: dict[str, Any]
    result: Any
    error: f.Error | None
    changed_files: bool | None


@attrs.frozen
class StepRecord:
    key: str
    attempt: int
    result: Any


@attrs.frozen
class Checkpoint:
    label: str
    tree: str | None
    error: str | None = None


@attrs.define
class Audit:
    node: str
    state: NodeState | None  # None if a patch has removed the node
    reason: str | None
    receipts: list[EffectRecord] = attrs.field(factory=list)
    open_effects: list[EffectRecord] = attrs.field(factory=list)
    steps: list[StepRecord] = attrs.field(factory=list)
    checkpoints: list[Checkpoint] = attrs.field(factory=list)
    changes: list[tuple[str, str]] = attrs.field(factory=list)  # (added, modified or deleted; path)
    diff: str = ""  # from the checkpoint before the node to the files as they are now
    # The keys of the effects and steps that a restore takes back.
    performed_again: list[str] = attrs.field(factory=list)

    def to_dict(self) -> dict[str, Any]:
        plain: dict[str, Any] = msgspec.to_builtins(self)
        return plain


async def audit(engine: Engine, run: str, id: str) -> Audit:
    def look(state: State) -> tuple[Audit, list[Effect], Span | None, f.Created]:
        doubts = commands.open_effects(state, id)
        node = state.nodes.get(id) if doubts else state.node(id)
        report = Audit(id, node.state if node else None, node.reason if node else None)
        work = node.work if node else None
        report.performed_again = [effect.key for effect in commands.refiled(node)] if node else []
        report.performed_again += fold_work.refiled_steps(work) if work and work.spans else []
        effects = dict.fromkeys(
            [*(work.effects if work else ()), *(node.performed() if node else ()), *doubts]
        )
        span = copy.copy(work.spans[-1]) if work and work.spans else None
        return report, [copy.copy(effect) for effect in effects], span, state.created

    report, effects, span, created = await engine.view(run, look)
    refs = [ref for e in effects for ref in (*e.arguments, *e.keywords.values(), e.result) if ref is not None]
    blobs = await engine.store.blobs([ref.digest for ref in refs if ref.text is None])

    def read(ref: Ref | None) -> Any:
        return ref and decode(ref.text or blobs[ref.digest])

    for e in effects:
        keywords = {name: read(ref) for name, ref in e.keywords.items()}
        entry = EffectRecord(
            e.key, e.tool, e.status, [*map(read, e.arguments)], keywords, read(e.result), e.error, e.files
        )
        (report.open_effects if e.status == f.OPEN else report.receipts).append(entry)
    await _read_history(report, Events(engine, run, 0, follow=False))
    if span is not None:

        def compare() -> None:
            files = files_of(created, engine.store.backend, span.branch)
            now = files.take()
            report.changes, report.diff = files.changes(span.before, now), files.diff(span.before, now)

        try:
            await engine.world.in_thread(compare)
        except WorkspaceError as error:
            report.checkpoints.append(Checkpoint("now", None, str(error)))
    return report


async def _read_history(report: Audit, events: Events) -> None:
    async for event in events:
        if event.kind == "patched" and report.node in event.data["reset"]:
            report.steps, report.checkpoints = [], []
        elif event.node != report.node:
            continue
        elif event.kind == "stepped":
            report.steps.append(StepRecord(event.data["key"], event.attempt or 0, event.data["result"]))
        elif event.kind == "checkpointed":
            data = event.data
            report.checkpoints.append(
                Checkpoint(data["label"], data["tree"], data["error"] and data["error"]["message"])
            )
        elif event.kind == "settled" and (data := event.data)["tree"] and data["by"] == "body":
            report.checkpoints.append(Checkpoint(f"after {data['key']}", data["tree"]))
