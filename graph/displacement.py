"""How far a patch reaches: the nodes that go or begin again, and those that work on a workspace branch."""

from collections import defaultdict

from perdure.graph.operations import Draft
from perdure.graph.state import Node, State
from perdure.graph.states import CANCELLED, ENDED, PENDING, SUCCEEDED, TAINTED


def _begun(node: Node) -> bool:
    return bool(node.attempt) or node.state not in (PENDING, TAINTED)


def displaced(state: State, draft: Draft) -> tuple[list[Node], list[Node]]:
    """The nodes that go, and those that begin again. Nothing has flowed from a node that never began."""
    removed = {state.nodes[id]: None for id in draft.removed}
    named = [state.nodes[id] for id in (*draft.rerun, *draft.put) if id in state.nodes]
    whole = set(named)  # as opposed to a map that keeps its items, and only gathers again
    pending = [*named, *removed, *_out_of_the_race(state, draft)]
    # What was cancelled only because of a node's ending gets its turn once that ending is taken back.
    losers: dict[str | None, list[Node]] = defaultdict(list)
    stopped = [node for node in state.troubles if node.reason == "fail_fast"]
    for node in state.troubles:
        if node.reason == "cancel_rest":
            losers[node.parent].append(node)
    reset: dict[Node, None] = {}
    for node in pending:
        if node in state.troubles:
            pending += stopped
            stopped = []
        if node in reset or node in removed or not (_begun(node) or node.id in draft.rerun or node.work):
            continue
        reset[node] = None
        children = [group.node for group in node.dependants]
        whole.update(children)
        pending += [node.map] if node.map else [*children, *losers.get(node.id, ())]
    final = state.finalizer
    if final and _begun(final) and final not in removed and (reset or removed or draft.put):
        reset[final] = None
    for node in [*removed, *reset]:
        for item in node.items or ():
            if node in removed or node in whole:
                reset.pop(item, None)
                removed[item] = None
            elif item.state is CANCELLED:
                reset[item] = None
    return list(removed), list(reset)


def _out_of_the_race(state: State, draft: Draft) -> list[Node]:
    """The cancelled losers of groups that the patch changes or removes."""
    return [
        state.nodes[parent]
        for id in (*draft.removed, *draft.put)
        for group in (state.nodes[id].groups if id in state.nodes else ())
        if group.rule.cancel_rest and not (id in draft and group.rule in draft[id].rules)
        for parent in group.rule.parents
        if state.nodes[parent].reason == "cancel_rest"
    ]


def branch_members(state: State, draft: Draft, gone: list[Node], writers: set[str]) -> list[str]:
    """The nodes that work on a copy of the workspace, or none if the patch needs no new one.

    `writers` names the execute actions.
    """
    old = state.branch if state.branch and state.branch.status != "merged" else None
    takes_back = any(node.work and node.work.spans for node in gone) or (
        draft.rerun and any(node.spec.kind == "execute" and node.state is SUCCEEDED for node in gone)
    )
    if state.created.workspace is None or not (takes_back or old):
        return []
    members: dict[str, None] = {}
    seen: set[str] = set()
    below = [*((node.map or node).id for node in gone), *draft.put]
    above: list[str] = []
    # A member must see what its ancestors write, so those that have yet to do so join the branch too.
    while below or above:
        if below:
            if (id := below.pop()) not in members:
                members[id] = None
                below += (node.id for node in draft.dependants(id))
                above += draft[id].parents if id in draft else ()
        elif (id := above.pop()) not in seen:
            seen.add(id)
            if id not in members and state.nodes[id].state not in ENDED:
                above += draft[id].parents
                below += [id] if draft[id].action in writers else ()
    if not takes_back and old and old.members.isdisjoint({*members, *seen}):
        return []
    return [id for id in members if id in draft] or list(members)
