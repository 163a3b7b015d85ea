"""The fold, for changes to the graph: patches, taint, proposals and workspace branches."""

import sys
from collections.abc import Callable, Iterable
from typing import Any, cast

from perdure.graph import facts as f
from perdure.graph import receipts
from perdure.graph.document import Reader, outline
from perdure.graph.limits import Limits
from perdure.graph.plan import Plan
from perdure.graph.state import UNDESCRIBED, Branch, Hold, Node, Span, State, Work
from perdure.graph.states import ENDED, PENDING, TAINTED, WAITING, RunState
from perdure.graph.values import Ref

_UNLIMITED = Limits(id_characters=sys.maxsize)


def plan_of(state: State, document: Ref) -> Plan:
    """A stored document was valid when it was stored, under whatever limits held then."""
    given = state.documents.get(document.digest) or document.text or ""
    return given if isinstance(given, Plan) else Reader(_UNLIMITED).graph(outline(given))


def _patched(state: State, fact: f.Patched) -> None:
    change = plan_of(state, fact.nodes)
    state.revision, state.output = fact.revision, change.output
    state.generation += 1
    state.actions.update(fact.actions)
    if state.ended:
        state.become(RunState.RUNNING)
    displaced = [state.nodes[id] for id in (*fact.removed, *fact.reset)]
    holds = [hold for hold in state.holds.values() if {hold.node, hold.origin}.isdisjoint(displaced)]
    for hold in list(state.holds.values()):
        _lift(state, hold)
    undo = [span for node in displaced for span in _spans(node)]
    removed, refiled = set(fact.removed), set(fact.refiled)
    # The other maps keep their items, and only gather again.
    afresh = [node for node in displaced if not node.items or node.items[0].id in removed]
    if fact.effects == "compensate":
        _compensate(state, fact, afresh)
    for node in afresh if fact.effects in ("repeat", "compensate") else ():
        receipts.vacate(state, node, [id for id, _, _ in node.work.items] if node.work else [])
    left = {node.id: node.work for node in displaced}
    left |= {n.id: receipts.standing(n.work, refiled) if fact.effects == "reuse" else None for n in afresh}
    for item in afresh:
        if item.map and item.id in removed and (standing := left.pop(item.id)):
            whole = left[item.map.id] = left[item.map.id] or Work()
            whole.items.append((item.id, item.item, standing))
    redefined = [state.nodes[id] for id in change.nodes if id in state.nodes]
    _unlink(state, {*redefined, *(state.nodes[id] for id in fact.removed)})
    for node in displaced:
        _displace(state, node, fact)
    for id in fact.removed:
        _remove(state, state.nodes[id], left.get(id))
    for id in fact.reset:
        _begin_again(state, state.nodes[id], left[id])
    _define(state, change)
    for id, heirs in fact.heirs.items():
        if standing := left[id]:
            for heir in heirs:
                if heir != id:
                    receipts.bequeath(standing, state.nodes[heir])
    for id in fact.reset:
        for group in state.nodes[id].dependants:
            _decide_again(state, group.node)
    for hold in holds:
        _hold(state, hold.node, hold.origin).proposal = hold.proposal
    if fact.branch:
        _branch(state, set(fact.branch), undo)
    if state.branch is not None and state.branch.active:
        _find_gates(state, state.branch)
    state.unjudged = bool(state.troubles)


def _spans(node: Node) -> list[Span]:
    spans = node.work.spans if node.work else []
    if spans and node.state in ENDED and spans[-1].after is None and spans[-1].found is None:
        spans[-1].found = ""  # nobody looked when it stopped, and others may have written since
    return spans


def _compensate(state: State, fact: f.Patched, displaced: list[Node]) -> None:
    due = {effect for effect in receipts.at_stake(displaced) if effect.undoable}
    state.undoing = sorted(due.union(state.undoing), key=lambda effect: effect.id)
    state.undo_revision = (
        min(state.undo_revision, fact.revision) if due != set(state.undoing) else fact.revision
    )


def _unlink(state: State, nodes: set[Node]) -> None:
    state.edges -= sum(len(group.rule.parents) for node in nodes for group in node.groups)
    shared: dict[Node, None] = {}
    for node in nodes:
        for group in node.groups:
            for parent in map(state.nodes.__getitem__, group.rule.parents):
                if len(parent.dependants) == 1:
                    parent.dependants.clear()
                else:
                    shared[parent] = None
    for parent in shared:
        parent.dependants = [group for group in parent.dependants if group.node not in nodes]
    for node in nodes:
        node.groups = ()


def _displace(state: State, node: Node, fact: f.Patched) -> None:
    """End a node's execution without an ending."""
    state.loosen(node, children=True)
    state.troubles.pop(node, None)
    if node.claim:
        state.displaced.add(node.claim)
    state.unended += node.state in ENDED
    if state.writer is node:
        state.writer = None
    if fact.effects in ("repeat", "compensate"):
        state.salts[node.id] = fact.revision
    state.changed.append(node)


def _remove(state: State, node: Node, standing: Work | None) -> None:
    del state.nodes[node.id]
    state.unended -= 1
    node.claim = 0
    if state.finalizer is node:
        state.finalizer = None
    if standing is not None:
        state.retired[node.id] = standing


def _begin_again(state: State, node: Node, standing: Work | None) -> None:
    """Start a new execution in place, since groups point at the node."""
    if node.map is not None and node.state in ENDED:
        node.map.items_left += 1
    fresh = Node(
        node.id, node.definition, node.spec, node.order, state.revision, node.dependants, node.groups
    )
    fresh.version, fresh.work, fresh.map, fresh.item = state.head, standing, node.map, node.item
    if node.items and node.items[0].id in state.nodes:  # only some of its items run again
        fresh.items, fresh.items_left = node.items, sum(item.state not in ENDED for item in node.items)
        fresh.state, fresh.reason, fresh.attempt, fresh.resuming = WAITING, "items", 1, True
    for name in Node.__struct_fields__:
        setattr(node, name, getattr(fresh, name))
    _decide_again(state, node)


def _decide_again(state: State, node: Node) -> None:
    if not node.attempt and node.state not in ENDED:
        for group in node.groups:
            group.verdict = group.parent = group.reason = group.detail = None
        node.undecided = len(node.groups)
        state.changed.append(node)


def _define(state: State, change: Plan) -> None:
    for definition in change.nodes.values():
        node = state.nodes.get(definition.id) or state.add(definition, len(state.nodes))
        node.definition, node.revision = definition, state.revision
        node.spec = state.actions.get(definition.action, UNDESCRIBED)
        if node.spec.kind == "finalize":
            state.finalizer = node
        elif state.finalizer is node:
            state.finalizer = None
        if node.work:
            receipts.match_body(node.work, definition.action)
    for id in change.nodes:
        state.link(state.nodes[id])
        state.changed.append(state.nodes[id])


def _branch(state: State, members: set[str], undo: list[Span]) -> None:
    """An unmerged branch is always carried into the next, since results that are kept stand on its files."""
    old, carry = state.branch, None
    if old is not None and old.status != "merged":
        members, undo, carry = members | old.members, [*old.undo, *undo], old.carry
    state.branch = Branch(state.revision, members, sorted(undo, key=lambda span: span.since), carry)


def _find_gates(state: State, branch: Branch) -> None:
    branch.members = {id for id in branch.members if id in state.nodes}
    branch.gates = {id for id in branch.members if state.nodes[id].spec.kind in ("execute", "verify")}
    below = {node.id for node in state.descendants(*map(state.nodes.__getitem__, branch.gates))}
    branch.followers = below - branch.gates
    needed = list(branch.gates)
    for id in needed:
        above = branch.followers.intersection(state.nodes[id].definition.parents)
        branch.followers -= above
        needed.extend(above)
    if state.finalizer is not None:
        branch.followers.add(state.finalizer.id)


def _hold(state: State, node: Node, origin: Node) -> Hold:
    tainted = _unstarted(state.descendants(origin))
    for waiting in tainted:
        waiting.taints += 1
        if waiting.state is PENDING:
            state.move(waiting, TAINTED)
    node.held = True
    state.holds[node.id] = hold = Hold(node, origin, tainted)
    return hold


def _unstarted(nodes: Iterable[Node]) -> list[Node]:
    return [node for node in nodes if node.state in (PENDING, TAINTED) and not node.attempt]


def _lift(state: State, hold: Hold) -> None:
    del state.holds[hold.node.id]
    hold.node.held = False
    state.changed.append(hold.node)
    for node in hold.tainted:
        node.taints -= 1
        if node.state is TAINTED and not node.taints:
            state.move(node, PENDING)
            state.changed.append(node)


def _tainted(state: State, fact: f.Tainted) -> None:
    _hold(state, state.nodes[fact.node], state.nodes[fact.origin])


def _lifted(state: State, fact: f.Lifted) -> None:
    hold = state.holds[fact.node]
    hold.node.declined = fact.declined
    state.unjudged = True
    _lift(state, hold)


def _proposed(state: State, fact: f.Proposed) -> None:
    state.proposals += 1
    state.holds[fact.node].proposal = fact


def _branched(state: State, fact: f.Branched) -> None:
    branch = cast(Branch, state.branch)
    branch.status, branch.detail = fact.status, fact.detail
    if fact.status == "open":  # from now on, a later branch has only this one to carry
        branch.undo, branch.carry = [], branch.revision


HANDLERS: dict[type[f.Fact], Callable[[State, Any], None]] = {
    f.Patched: _patched,
    f.Tainted: _tainted,
    f.Lifted: _lifted,
    f.Proposed: _proposed,
    f.Branched: _branched,
}
