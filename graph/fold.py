"""The one fold: `apply` takes a state one fact further. Live work, recovery and clients all use it."""

from collections.abc import Callable, Iterable
from typing import Any

from perdure.graph import facts as f
from perdure.graph import fold_revisions, fold_work, receipts
from perdure.graph.plan import ALL_SUCCESS, Definition
from perdure.graph.state import UNDESCRIBED, Node, State
from perdure.graph.states import (
    CANCELLED,
    FAILED,
    NEEDS_RECOVERY,
    PENDING,
    RUNNING,
    SKIPPED,
    SUCCEEDED,
    WAITING,
    RunState,
)
from perdure.graph.values import Ref


def apply(state: State, fact: f.Fact) -> None:
    state.head += 1
    if state.quiet and not isinstance(fact, f.Spent | f.Reported | f.Released):
        state.stir()
    _HANDLERS[type(fact)](state, fact)


def record(state: State, fact: f.Fact) -> None:
    """Decide a new fact. Nobody may act on it, or see it, until it has been saved."""
    state.unsaved.append(fact)
    apply(state, fact)


def documents_in(facts: Iterable[f.Fact]) -> list[Ref]:
    """The documents that must be in `state.documents` before these facts are applied."""
    found = []
    for fact in facts:
        if type(fact) is f.Created:
            found.append(fact.graph)
        elif type(fact) is f.Patched:
            found.append(fact.nodes)
    return found


def _created(state: State, fact: f.Created) -> None:
    state.created = fact
    state.plan = plan = fold_revisions.plan_of(state, fact.graph)
    state.output, state.actions, state.budget = plan.output, dict(fact.actions), dict(fact.budget)
    for order, definition in enumerate(plan.nodes.values()):
        state.add(definition, order)
    for node in state.nodes.values():
        if node.definition.rules:
            state.link(node)
        else:
            state.changed.append(node)


def _described(state: State, fact: f.Described) -> None:
    state.actions.update(fact.actions)
    for node in state.nodes.values():
        if node.spec is UNDESCRIBED:
            node.spec = state.actions.get(node.definition.action, UNDESCRIBED)
            if node.spec.kind == "finalize" and state.finalizer is None:
                state.finalizer = node


def _adopted(state: State, fact: f.Adopted) -> None:
    state.owner, state.epoch = fact.owner, fact.epoch
    for effect in state.effects.values() if fact.unproven else ():
        effect.unproven |= effect.status == f.OPEN


def _released(state: State, fact: f.Released) -> None:
    state.owner, state.asleep, state.quiet = None, fact, True


def _commanded(state: State, fact: f.Commanded) -> None:
    state.tokens.add(fact.token)


def _paused(state: State, fact: f.Paused) -> None:
    state.become(RunState.WAITING)
    state.causes, state.quiet = fact.causes, True


def _stalled(state: State, fact: f.Stalled) -> None:
    state.stalled = fact.error
    if not state.ended:
        state.become(RunState.WAITING)


def _resumed(state: State, fact: f.Resumed) -> None:
    state.budget.update(fact.budget)
    state.stalled = None
    if state.holds and state.proposals:
        state.proposals = 0
        for hold in state.holds.values():
            if hold.proposal and hold.proposal.needs_person:
                hold.proposal = None
    if state.branch and state.branch.status in ("conflict", "unforked"):
        state.branch.status = "open" if state.branch.status == "conflict" else "forking"
    state.stir()


def _froze(state: State, fact: f.Froze) -> None:
    state.frozen = True
    state.generation += 1
    state.become(RunState.WAITING)


def _thawed(state: State, fact: f.Thawed) -> None:
    state.frozen = False
    state.changed.extend(state.nodes.values())
    state.stir()


def _finished(state: State, fact: f.Finished) -> None:
    state.stalled, state.frozen = None, False
    state.stir()
    state.become(fact.state)
    state.broken = fact.broken
    state.generation += fact.state is RunState.CANCELLED


def _reported(state: State, fact: f.Reported) -> None:
    state.reported_version = fact.version


def _decided(state: State, fact: f.Decided) -> None:
    node = state.nodes[fact.node]
    group = node.groups[fact.group]
    group.verdict, group.parent, group.reason, group.detail = (
        fact.verdict,
        fact.parent,
        fact.reason,
        fact.detail,
    )
    if fact.verdict == "TRUE":
        node.undecided -= 1
    state.changed.append(node)


def _claimed(state: State, fact: f.Claimed) -> None:
    node = state.nodes[fact.node]
    state.move(node, RUNNING)
    node.claim, node.attempt, node.resuming, node.writes = state.head, fact.attempt, False, fact.writes
    if fact.writes and state.writer is not node:
        state.writer, state.entered = node, None
    if node.work is not None:
        node.work.chunks, node.work.cut_short = 0, None


def _ended(state: State, fact: f.Ended) -> None:
    node = state.nodes[fact.node]
    if fact.state is CANCELLED and node.claim:
        state.displaced.add(node.claim)
    state.move(node, fact.state, fact.reason)
    node.result, node.result_version, node.error = fact.result, fact.result_version, fact.error
    node.parent, node.until = fact.parent, None
    if state.midway is not None:
        state.midway()
    state.unended -= 1
    state.changed.append(node)
    if state.writer is node:
        state.writer = None
    if node.work is not None:
        for effect in node.work.effects if fact.state in (SUCCEEDED, FAILED) else ():
            if effect.status == f.OPEN and effect.idempotent and effect.child is None:
                effect.status = f.RAISED
        state.loosen(node, children=True)
    if node.map is not None:
        node.map.items_left -= 1
        if not node.map.items_left or (state.plan.fail_fast and fact.state is not SUCCEEDED):
            state.changed.append(node.map)
    elif fact.state is SUCCEEDED:
        if (
            fact.result
            and fact.result.text is None
            and any(node.id in g.rule.compared for g in node.dependants)
        ):
            state.want(fact.result)
        if state.troubles and any(group.node.state is SKIPPED for group in node.dependants):
            state.unjudged = True
    elif fact.state is not SKIPPED or fact.reason == "skipped":
        state.troubles[node] = None
        state.unjudged = True
    elif state.troubles and any(group.rule.name != ALL_SUCCESS for group in node.dependants):
        state.unjudged = True  # this may have been the last alternative to a failure


def _wait(state: State, id: str, reason: str, detail: str | None = None) -> Node:
    node = state.nodes[id]
    state.move(node, WAITING, reason, detail)
    state.loosen(node)
    state.changed.append(node)
    return node


def _erred(state: State, fact: f.Erred) -> None:
    node = _wait(state, fact.node, "retry")
    node.failures += 1
    node.error, node.until = fact.error, fact.until
    work = node.open_work()
    work.final, work.failure = fact.final, fact.reason
    if state.writer is node and not any(effect.status in (f.OPEN, f.RAISED) for effect in work.effects):
        state.writer = None


def _interrupted(state: State, fact: f.Interrupted) -> None:
    node = _wait(state, fact.node, "interrupted")
    node.open_work().cut_short = fact.cause
    state.displaced.add(fact.claim)
    node.interruptions += fact.cause in ("crash", "takeover")
    if state.writer is node and state.entered is not node and state.created.workspace is not None:
        # Its body was never entered, so there is nothing to recover, and a branch that is due goes first.
        state.writer = node.open_work().cut_short = None


def _suspended(state: State, fact: f.Suspended) -> None:
    node = _wait(state, fact.node, fact.reason or "suspended", fact.detail)
    node.resuming, node.interruptions = True, 0
    work = node.open_work()
    work.keys = fact.keys
    if fact.keys:
        node.reason, node.until = fold_work.suspension(work)
    if state.writer is node:
        state.writer = None


def _expanded(state: State, fact: f.Expanded) -> None:
    node = _wait(state, fact.node, "items")
    whole = node.definition
    node.resuming, node.items, node.items_left = True, [], len(fact.items)
    for index, value in enumerate(fact.items):
        definition = Definition(
            f"{node.id}[{index}]", whole.action, whole.inputs, (), (), None, whole.optional, whole.priority
        )
        item = state.add(definition, node.order)
        item.spec, item.map, item.item = node.spec, node, value
        node.items.append(item)
    receipts.hand_down(state, node)
    state.changed.extend(node.items)


def _halted(state: State, fact: f.Halted) -> None:
    node = state.nodes[fact.node]
    state.move(node, fact.state, fact.reason, fact.detail)
    node.until, node.resuming = None, False
    state.changed.append(node)
    if fact.state is NEEDS_RECOVERY:
        if node.writes and state.writer is None:
            state.writer = node
    elif state.writer is node:
        state.writer = None


def _resolved(state: State, fact: f.Resolved) -> None:
    node = _wait(state, fact.node, "restoring" if fact.how == "restore" else "resolved")
    work = node.open_work()
    node.interruptions, work.cut_short, work.final = 0, None, False


def _woken(state: State, fact: f.Woken) -> None:
    node = state.nodes[fact.node]
    state.move(node, PENDING)
    node.until = None
    state.changed.append(node)


_HANDLERS: dict[type[f.Fact], Callable[[State, Any], None]] = {
    f.Created: _created,
    f.Described: _described,
    f.Adopted: _adopted,
    f.Released: _released,
    f.Commanded: _commanded,
    f.Paused: _paused,
    f.Stalled: _stalled,
    f.Resumed: _resumed,
    f.Froze: _froze,
    f.Thawed: _thawed,
    f.Finished: _finished,
    f.Reported: _reported,
    f.Decided: _decided,
    f.Claimed: _claimed,
    f.Ended: _ended,
    f.Late: lambda state, fact: state.displaced.discard(fact.claim),
    f.Erred: _erred,
    f.Interrupted: _interrupted,
    f.Suspended: _suspended,
    f.Expanded: _expanded,
    f.Halted: _halted,
    f.Resolved: _resolved,
    f.Woken: _woken,
    **fold_work.HANDLERS,
    **fold_revisions.HANDLERS,
}
