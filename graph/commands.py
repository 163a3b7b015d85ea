"""A person's commands. Each either raises before it records anything, or records all of its facts."""

from collections.abc import Callable, Mapping

from perdure.graph import facts as f
from perdure.graph import scheduling
from perdure.graph.errors import NotFound, TooLate, UsageError, quote, suggest
from perdure.graph.fold import record
from perdure.graph.state import Effect, Node, State, Wait
from perdure.graph.states import (
    CANCELLED,
    ENDED,
    NEEDS_RECOVERY,
    PENDING,
    RUNNING,
    SKIPPED,
    SUCCEEDED,
    WAITING,
    RunState,
)
from perdure.graph.values import Ref, canonical, decode

RESOLUTIONS = ("resume", "restore", "keep", "cancel")


def _live(state: State) -> None:
    if state.ended:
        raise TooLate(f"run {quote(state.id)} has already ended {state.status}")


def cancel(state: State) -> None:
    if state.status is not RunState.CANCELLED:
        _live(state)
        scheduling.cancel_nodes(state, "cancelled")
        if state.branch is not None and state.branch.active:
            record(state, f.Branched("left"))
        record(state, f.Finished(RunState.CANCELLED))


def skip(state: State, id: str) -> None:
    node = state.node(id)
    if node.state is SKIPPED and node.reason == "skipped":
        return
    if node.state is RUNNING or node.state in ENDED or node.items is not None:
        raise TooLate(
            f"node {quote(id)} is {node.state}; only a node that is neither running nor ended can be skipped"
        )
    scheduling.end(state, node, SKIPPED, "skipped")


def is_open(state: State, question: Wait) -> bool:
    node = state.nodes.get(question.node)
    if node is None or node.work is None or node.state in ENDED:
        return False
    return node.work.records.get(question.key) is question and not question.over


def _same(one: Ref, other: Ref) -> bool:
    if one.text is None or other.text is None:
        return one.digest == other.digest
    return canonical(decode(one.text)) == canonical(decode(other.text))


def answer(state: State, id: str, value: Ref, now: float, check: Callable[[Wait], None]) -> None:
    question = state.questions.get(id)
    if question is None:
        waiting = ", ".join(name for name, other in state.questions.items() if is_open(state, other))
        raise NotFound(
            f"run {quote(state.id)} has no question {quote(id)}; those open are: {waiting or 'none'}"
        )
    node = state.nodes.get(question.node)
    if node is None or node.work is None or node.work.records.get(question.key) is not question:
        raise TooLate(f"question {id} was withdrawn, by a rollback, a patch or a newer question")
    if question.answer is not None:
        if _same(question.answer, value):
            return
        raise TooLate(f"question {id} already has another answer")
    if node.state in ENDED:
        raise TooLate(f"question {id} is closed, since node {quote(node.id)} is {node.state}")
    if question.elapsed or (question.until is not None and now > question.until):
        raise TooLate(f"the deadline of question {id} has passed")
    check(question)
    record(state, f.Answered(node.id, id, value))


def choose(state: State, id: str, parent: str) -> None:
    node = state.node(id)
    groups = [group for group in node.groups if group.rule.choose and parent in group.rule.parents]
    if not groups:
        known = [name for group in node.groups if group.rule.choose for name in group.rule.parents]
        raise UsageError(
            f"node {quote(id)} has no choice that includes {quote(parent)}{suggest(parent, known)}"
        )
    for group in groups:
        if group.verdict == "UNRESOLVED" and node.state is PENDING:
            if state.nodes[parent].state is not SUCCEEDED:
                raise UsageError(f"{quote(parent)} did not succeed, so it cannot be chosen")
            record(state, f.Decided(id, group.index, "TRUE", parent))
            return
    if any(group.verdict == "TRUE" and group.parent == parent for group in groups):
        return
    if node.state in ENDED or all(group.verdict in ("TRUE", "FALSE") for group in groups):
        raise TooLate(f"the choice for node {quote(id)} has already been settled")
    raise UsageError(f"node {quote(id)} is not waiting for a choice yet")


def resume(state: State, budget: Mapping[str, float]) -> None:
    if state.stalled is None:
        _live(state)
    record(state, f.Resumed(dict(budget)))
    for node in state.nodes.values():
        if node.state is WAITING and node.reason == "budget":
            record(state, f.Woken(node.id))


def open_effects(state: State, id: str) -> list[Effect]:
    """The effects of a node, present or gone, that a person can speak for."""
    return [e for e in state.loose if e.node == id and e.child is None and (e.undoes is None or e.tried)]


def refiled(node: Node) -> list[Effect]:
    """The effects that a restore would take back, and which would be performed again."""
    if node.work is None or not node.work.spans:
        return []
    span = node.work.spans[-1]

    def wrote(effect: Effect) -> bool:
        if effect.files is not None:
            return effect.files
        # A failed checkpoint counts as a change: the audit announces a repeat, but not a lost write.
        return effect.status != f.OPEN or effect.tree is None or effect.tree != (span.after or span.found)

    calls = [effect for effect in node.work.effects if effect.performed and not effect.changed]
    return [e for e in calls if e.whole or (max(e.id, e.claim) > span.since and wrote(e))]


def resolve(
    state: State,
    id: str,
    how: str,
    result: Ref | None,
    result_version: int,
    performed: Mapping[str, Ref | None],
) -> None:
    """`performed` maps an effect's key to its result, or to None if it did not happen."""
    if how not in RESOLUTIONS:
        raise UsageError(f"unknown resolution {quote(how)}; use {', '.join(RESOLUTIONS)}")
    doubts = open_effects(state, id)
    node = state.nodes.get(id) if doubts else state.node(id)
    halted = node if node is not None and node.state is NEEDS_RECOVERY else None
    if halted is None and not doubts:
        raise TooLate(
            f"node {quote(id)} is {state.nodes[id].state} and has no open effect; nothing needs resolving"
        )
    work = node.work if node else None
    keys = {effect.key for effect in (*doubts, *(work.effects if work else ()))}
    for key in performed:
        if key not in keys:
            raise UsageError(f"node {quote(id)} has no effect {quote(key)}{suggest(key, keys)}")
        latest = work.records.get(key) if work else None
        done = isinstance(latest, Effect) and latest.status == f.DONE
        if done and performed[key] is None and not any(effect.key == key for effect in doubts):
            raise UsageError(f"the effect {quote(key)} has a receipt, so it did happen")
    if how == "restore" and not (halted and work and work.spans):
        raise UsageError(f"node {quote(id)} has no checkpoint to restore; use resume, keep or cancel")
    unsaid = [effect for effect in doubts if effect.key not in performed]
    needed = [
        quote(e.key) for e in unsaid if not (halted and e.idempotent) and not (e.whole and how == "restore")
    ]
    if how in ("resume", "restore") and needed:
        raise UsageError(
            f"say whether the effect {', '.join(needed)} happened: give its result, or NotPerformed"
        )

    found = work.spans[-1].after or work.spans[-1].found if work and work.spans else None
    again = refiled(halted) if halted is not None and how == "restore" else []
    for effect in doubts:
        if effect.key in performed:
            value = performed[effect.key]
            status = f.VOID if value is None else f.DONE
            record(state, f.Settled(id, effect.key, effect.id, status, "person", value, tree=found or None))
        elif how == "keep" or (how == "cancel" and (halted is None or effect.whole)):
            record(state, f.Settled(id, effect.key, effect.id, f.RAISED, "person"))
    if halted is None:
        return
    if how == "keep":
        scheduling.end(state, halted, SUCCEEDED, "kept", result=result, result_version=result_version)
    elif how == "cancel":
        scheduling.end(state, halted, CANCELLED, "cancelled")
    else:
        for effect in again:
            if effect.performed:
                record(state, f.Settled(id, effect.key, effect.id, f.VOID, "restore"))
        record(state, f.Resolved(id, how))


def freeze(state: State) -> None:
    if not state.ended and not state.frozen:
        record(state, f.Froze(state.head))
        for node in scheduling.running(state):
            scheduling.interrupt(state, node, "freeze")


def thaw(state: State) -> None:
    if state.frozen:
        record(state, f.Thawed())
