"""What one simulation found."""

from collections import Counter

import attrs

from perdure.graph.errors import StoreError
from perdure.snapshot import Snapshot
from perdure.testing.ledger import Ledger
from perdure.testing.scan import Violation


@attrs.frozen
class Report:
    seed: int
    violations: list[Violation]
    faults: Counter[str] = attrs.field(repr=dict.__repr__)
    points: Counter[str] = attrs.field(repr=False)  # how many faults struck at each point
    digest: str  # of the history, with its times
    seconds: float  # of virtual time
    _snapshot: Snapshot | None = attrs.field(repr=False)
    _ledger: Ledger = attrs.field(repr=False, eq=False)

    @property
    def snapshot(self) -> Snapshot:
        """The run at the end."""
        if self._snapshot is None:
            raise StoreError(f"the run cannot be read back: {self.violations[0]}")
        return self._snapshot

    @property
    def commits(self) -> int:
        return self._ledger.commits

    def timeline(self) -> str:
        """Each committed fact (#), fault (!), call of an effect (>) and command, in order."""
        return "\n".join(self._ledger.lines())

    def check(self) -> None:
        """Raise AssertionError, with the seed and the timeline, if a guarantee was broken."""
        if self.violations:
            found = "\n".join(map(str, self.violations))
            raise AssertionError(f"seed {self.seed} breaks a guarantee:\n{found}\n\n{self.timeline()}")
