"""The four rules: how a dependency group comes to its verdict."""

from perdure.graph.conditions import Evaluation
from perdure.graph.facts import Decided
from perdure.graph.plan import ALL_SUCCESS, ALL_TERMINAL, ANY_SUCCESS
from perdure.graph.state import Group, Node, State
from perdure.graph.states import ENDED, PENDING, SKIPPED, SUCCEEDED
from perdure.graph.values import decode


def undecided(state: State, group: Group) -> bool:
    """Whether the group still belongs to the graph and wants a verdict."""
    node = group.node
    return group.verdict is None and node.state is PENDING and group in node.groups and not state.frozen


class Tally:
    """One group's count of its parents' endings. Hearing of the same ending twice changes nothing."""

    __slots__ = ("duplicates", "evaluation", "group", "heard", "revision", "state", "successes")

    def __init__(self, state: State, group: Group) -> None:
        self.state, self.group, self.revision = state, group, state.revision
        self.heard: dict[str, Node] = {}
        self.successes = self.duplicates = 0
        when = group.rule.when
        self.evaluation = None if when is None else Evaluation(when)
        for parent in group.rule.parents:
            self.hear(state.nodes[parent])

    def hear(self, parent: Node) -> None:
        if parent.state not in ENDED or parent.held:
            return
        if parent.id in self.heard:
            self.duplicates += 1
            return
        if self.evaluation is not None:
            result = None
            if parent.result is not None and parent.id in self.group.rule.compared:
                data = parent.result.text or self.state.compared.get(parent.result.digest)
                if data is None:
                    return  # the news comes again once the value has been fetched
                result = decode(data)
            self.evaluation.learn(parent.id, parent.state, parent.reason, result)
        self.heard[parent.id] = parent
        self.successes += parent.state is SUCCEEDED

    def verdict(self) -> Decided | None:
        group, heard = self.group, self.heard
        rule, id, index = group.rule, group.node.id, group.index
        complete = len(heard) == len(rule.parents)
        if rule.name == ALL_SUCCESS:
            if self.successes < len(heard):
                return self._false()
        elif rule.name == ANY_SUCCESS:
            if not self.successes or (rule.choose and not complete):
                return self._false() if complete else None
            if rule.choose and self.successes > 1:
                return Decided(id, index, "UNRESOLVED")
            # From the facts, not from what was heard: news may come late or out of order.
            parents = [self.state.nodes[parent] for parent in rule.parents]
            first = min((node for node in parents if node.state is SUCCEEDED), key=lambda node: node.version)
            return Decided(id, index, "TRUE", first.id)
        elif rule.name != ALL_TERMINAL and self.evaluation is not None:
            value = self.evaluation.root.value
            if value is False:
                last = max(heard.values(), key=lambda node: node.version)
                return Decided(id, index, "FALSE", last.id, "condition_false")
            if value is None and complete:
                fault = self.evaluation.fault
                return Decided(id, index, "BAD", None, "bad_condition", fault) if fault else self._false()
            complete = value is True
        return Decided(id, index, "TRUE") if complete else None

    def _false(self) -> Decided:
        rule = self.group.rule
        lacking = [node for node in self.heard.values() if node.state is not SUCCEEDED]
        lacking = [node for node in lacking if node.id in rule.compared] or lacking
        failed = [node for node in lacking if node.state is not SKIPPED or node.reason == "upstream_failed"]
        parent = min(failed or lacking, key=lambda node: node.version)
        reason = "upstream_failed" if failed else "upstream_skipped"
        return Decided(self.group.node.id, self.group.index, "FALSE", parent.id, reason)
