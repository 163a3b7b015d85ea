"""Replays stored histories through a second evaluator, and compares its ready set with the scheduler's."""

from perdure.graph import facts as f
from perdure.graph.errors import quote
from perdure.store.backend import Backend
from perdure.testing.scan import SAME_STATE, Execution, Scan, Violation, scan_store

__all__ = ["Violation", "shadow_store"]

# Each fact pays for a look at this many nodes and edges, so a huge run that often rests stays linear.
LOOKS_PER_FACT = 100


def shadow_store(backend: Backend) -> list[Violation]:
    """Every difference in an open store. It blocks, only reads, and can run while others write."""
    return scan_store(backend, _Shadow)


class _Shadow(Scan):
    """Compares one node at each verdict and claim, and all of them when the scheduler comes to rest."""

    compared_at = 0
    resting = False

    def look(self, fact: f.Fact) -> None:
        self.resting = self.at_rest(fact)
        if isinstance(fact, f.Decided):
            self._compare_verdict(fact)
        elif isinstance(fact, f.Claimed):
            node = self.nodes[fact.node]
            if node.ending or node.claim or not (node.items is not None or self._ready(node)):
                self.report(
                    SAME_STATE, f"{quote(fact.node)} is claimed, and the evaluator finds it not ready"
                )
        elif self.resting and (self.seq - self.compared_at) * LOOKS_PER_FACT >= len(self.nodes) + self.edges:
            self._compare_all()

    def conclude(self) -> None:
        if self.resting and self.compared_at != self.seq:
            self._compare_all()

    def _compare_verdict(self, fact: f.Decided) -> None:
        node = self.nodes[fact.node]
        rule, earlier = node.definition.rules[fact.group], node.verdicts.get(fact.group)
        verdict, winner = self.judge(rule)
        if verdict == "UNRESOLVED" and earlier is not None and fact.parent in rule.parents:
            ending = self.nodes[fact.parent].ending  # a person's choice
            if earlier.verdict == "UNRESOLVED" and ending and ending[1].state == "SUCCEEDED":
                return
        theirs = f"{fact.verdict} by {quote(fact.parent)}" if winner else fact.verdict
        ours = f"{verdict} by {quote(winner)}" if winner else verdict or "UNKNOWN"
        if fact.verdict != verdict or winner not in (None, fact.parent):
            group = f"the {rule.name} group of {quote(fact.node)}"
            self.report(SAME_STATE, f"{group} is {theirs}, and the evaluator finds it {ours}")

    def _ready(self, node: Execution) -> bool:
        for index, rule in enumerate(node.definition.rules):
            verdict, decided = self.judge(rule)[0], node.verdicts.get(index)
            if verdict != "TRUE" and not (verdict == "UNRESOLVED" and decided and decided.verdict == "TRUE"):
                return False
        return True

    def _compare_all(self) -> None:
        self.compared_at = self.seq
        for id, node in self.pending():
            for index, rule in enumerate(node.definition.rules if node.items is None else ()):
                if index not in node.verdicts and (verdict := self.judge(rule)[0]):
                    group = f"the {rule.name} group of {quote(id)}"
                    self.report(
                        SAME_STATE, f"{group} is left undecided, and the evaluator finds it {verdict}"
                    )
            if self._ready(node) and not self.may_be_held_back(node):
                self.report(SAME_STATE, f"{quote(id)} is left unclaimed, and the evaluator finds it ready")
