"""Where a patch could close a cycle, so that the search for one need not cover the graph."""

from collections.abc import Iterator

from perdure.graph import validation
from perdure.graph.document import Reader
from perdure.graph.operations import Draft
from perdure.graph.state import State


def suspects(state: State, draft: Draft) -> list[str]:
    """The nodes through which a new cycle would have to pass.

    The run's graph has none, so it takes new nodes alone, or an old node that gains an old ancestor.
    """
    new = {id: node for id, node in draft.put.items() if id not in state.nodes}
    if len(new) * (len(draft.put) - len(new)) > 10 * len(state.nodes):
        return list(draft.put)  # one search is cheaper than a look at each
    trial = Reader(draft.reader.limits)
    validation.check_cycles(trial, new, new)
    rewired, ancestors = [], set()
    for id, node in draft.put.items():
        if id in new or not (gained := draft.gained[id]):
            continue
        through = new.keys() & gained
        through |= validation.ancestors(through, new)
        above = {*gained, *(parent for name in through for parent in new[name].parents)} - through
        old = state.nodes[id].definition.parents
        above.difference_update(old if above else ())
        for lost in set(old).difference(node.parents) if above else ():
            above.difference_update(state.nodes[lost].definition.parents)
        if above:
            rewired.append(id)
            ancestors |= above & state.nodes.keys()
    return [*(new if trial.problems else ()), *(rewired if _reach(state, set(rewired), ancestors) else ())]


def _reach(state: State, sources: set[str], targets: set[str]) -> bool:
    """Whether the run's graph has such a path. It is sought from both ends, until either is exhausted."""

    def walk(starts: set[str], down: bool) -> Iterator[str]:
        seen, pending = set(starts), list(starts)
        for id in pending:
            yield id
            node = state.nodes[id]
            for other in [group.node.id for group in node.dependants] if down else node.definition.parents:
                if other not in seen:
                    seen.add(other)
                    pending.append(other)

    both = zip(walk(sources, True), walk(targets, False), strict=False)
    return any(below in targets or above in sources for below, above in both)
