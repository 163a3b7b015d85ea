"""Which nodes are broken beyond forgiving. On an unfinished run, only those that are certain to be."""

import contextlib

from perdure.graph.conditions import Comparison, Condition, Ending, Leaf, compare, could_be, signed_leaves
from perdure.graph.errors import BadValue
from perdure.graph.plan import ALL_SUCCESS, ALL_TERMINAL, ANY_SUCCESS
from perdure.graph.state import Group, Node, State
from perdure.graph.states import ENDED, PENDING, SKIPPED, SUCCEEDED, TAINTED
from perdure.graph.values import decode

EITHER = {True, False}


def unforgiven(state: State) -> dict[Node, Node]:
    """Each broken node that fails the run, with the failure, cancellation or skip that it goes back to."""
    if not state.troubles:
        return {}
    judge = _Judge(state)
    return {
        node: cause for node, cause in judge.broken.items() if not node.optional and not judge.absorbed(node)
    }


class _Judge:
    def __init__(self, state: State) -> None:
        self.state = state
        self.broken = {node: node for node in state.troubles}
        self.doomed: set[Node] = set()  # not yet skipped, but bound to be
        self._absorbed: dict[Node, bool] = {}
        self._needed: dict[Group, dict[str, bool | None]] = {}
        self._alive: dict[Group, bool] = {}
        wave = list(self.broken)
        while wave:
            children = {group.node: None for node in wave for group in node.dependants}
            wave = [child for child in children if child not in self.broken and self._spreads_to(child)]

    def _parents(self, group: Group) -> list[Node]:
        return [self.state.nodes[id] for id in group.rule.parents]

    def _lost(self, node: Node) -> bool:
        return node in self.doomed or (node.state in ENDED and node.state is not SUCCEEDED)

    def _spreads_to(self, node: Node) -> bool:
        unstarted = node.state in (PENDING, TAINTED) and not node.attempt
        if not unstarted and node.state is not SKIPPED:
            return False
        blocked = [group for group in node.groups if not self._can_hold(group)]
        if not blocked:
            return False
        news = unstarted and node not in self.doomed
        if news:
            self.doomed.add(node)
        if not all(self._would_hold(group) for group in node.groups):
            return news
        causes = [
            self.broken[parent] for g in blocked for parent in self._parents(g) if parent in self.broken
        ]
        self.broken[node] = max(causes, key=lambda cause: (not cause.declined, cause.version))
        return True

    def _can_hold(self, group: Group) -> bool:
        rule = group.rule
        if rule.when is not None:
            return could_be(rule.when, True, self._values)
        lost = map(self._lost, self._parents(group))
        return rule.name == ALL_TERMINAL or not (any(lost) if rule.name == ALL_SUCCESS else all(lost))

    def _would_hold(self, group: Group) -> bool:
        """Whether it is sure that the group holds, or might have but for its broken parents."""
        rule = group.rule
        if rule.when is not None:
            return could_be(rule.when, True, self._values_but_for_breaks)
        good = (node.state is SUCCEEDED or node in self.broken for node in self._parents(group))
        return rule.name == ALL_TERMINAL or (all(good) if rule.name == ALL_SUCCESS else any(good))

    def _values(self, leaf: Leaf) -> set[bool]:
        node = self.state.nodes[leaf.node]
        if isinstance(leaf, Ending):
            if node.state not in ENDED:
                return {False} if node in self.doomed and leaf.among == (SUCCEEDED,) else EITHER
            return {(node.state if leaf.field == "state" else node.reason) in leaf.among}
        if node.result is None:
            return set() if self._lost(node) else EITHER
        with contextlib.suppress(BadValue):
            return {compare(leaf, decode(node.result.text or self.state.compared[node.result.digest]))}
        return set()

    def _values_but_for_breaks(self, leaf: Leaf) -> set[bool]:
        node = self.state.nodes[leaf.node]
        return self._sure_values(leaf) | (_on_success(leaf) if node in self.broken else set())

    def _needs(self, group: Group, parent: Node) -> bool | None:
        """Whether the group's node needs this parent to succeed; None while that is open."""
        rule = group.rule
        if rule.when is None:
            return rule.name != ALL_TERMINAL
        if group not in self._needed:
            self._needed[group] = self._needed_by(rule.when)
        return self._needed[group].get(parent.id, False)

    def _needed_by(self, when: Condition) -> dict[str, bool | None]:
        """The parents whose success would help a condition that has not come true."""
        needed: dict[str, bool | None] = {}
        if not could_be(when, True, self._sure_values):
            hopeless = not could_be(when, True, self._values)
            for leaf, wanted in signed_leaves(when):
                if wanted in _on_success(leaf) and wanted not in self._sure_values(leaf):
                    sure = hopeless and wanted not in self._values(leaf)
                    needed[leaf.node] = sure or needed.get(leaf.node)
        return needed

    def _sure_values(self, leaf: Leaf) -> set[bool]:
        return self._values(leaf) if self.state.nodes[leaf.node].state in ENDED else set()

    def absorbed(self, start: Node) -> bool:
        """Whether it is needed, and each path that needs it reaches an ANY_SUCCESS that can hold."""
        known = self._absorbed
        pending: list[tuple[Node, dict[Group, bool | None] | None]] = [(start, None)]
        while pending:
            node, needers = pending.pop()
            if node in known:
                continue
            if needers is None:
                needs = ((group, self._needs(group, node)) for group in node.dependants)
                needers = {group: need for group, need in needs if need is not False}
                pending.append((node, needers))
                pending.extend((group.node, None) for group in needers if not self._caught(group))
                continue
            paths = {group: self._caught(group) or known[group.node] for group in needers}
            known[node] = any(paths.values()) and all(paths[group] for group in paths if needers[group])
        return known[start]

    def _caught(self, group: Group) -> bool:
        if group not in self._alive:
            self._alive[group] = group.rule.name == ANY_SUCCESS and self._can_hold(group)
        return self._alive[group]


def _on_success(leaf: Leaf) -> set[bool]:
    """The values that a leaf might take if its node succeeded."""
    return EITHER if isinstance(leaf, Comparison) else {leaf.field == "state" and SUCCEEDED in leaf.among}
