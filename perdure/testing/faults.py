"""Which faults a simulation injects, and how often."""

import random
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from types import MappingProxyType

from perdure.graph.errors import UsageError, quote, suggest
from perdure.testing.points import check_point

# Each is a chance for each occasion: a side of a commit, a message, or a call of a user's function.
FAULTS: Mapping[str, float] = MappingProxyType(
    {
        "actor_crash": 0.03,
        "process_loss": 0.012,
        "shutdown": 0.01,
        "takeover": 0.01,
        "commit_failure": 0.03,
        "commit_reply_lost": 0.03,
        "disk_full": 0.01,
        "message_drop": 0.02,
        "message_duplicate": 0.02,
        "message_delay": 0.02,
        "message_reorder": 0.02,
        "body_failure": 0.02,
        "body_hang": 0.02,
        "body_late": 0.08,
    }
)
# Commands from a restless person. They change what a run does, so they are off unless asked for.
MEDDLING: Mapping[str, float] = MappingProxyType(
    {"patch": 0.04, "rollback": 0.03, "skip": 0.01, "cancel": 0.004, "freeze": 0.005, "overrule": 0.9}
)
_AT_POINTS = ("actor_crash", "process_loss")

Faults = Mapping[str, float] | Iterable[str]


class InjectedFault(Exception):
    """What an actor, or a user's function, is made to raise."""


def rates_of(faults: Faults | None) -> dict[str, float]:
    """The chance of each fault that was asked for, by name or as name@point."""
    usual, rates = {**FAULTS, **MEDDLING}, {}
    for name in FAULTS if faults is None else [faults] if isinstance(faults, str) else faults or ():
        kind, at, point = str(name).partition("@")
        if kind not in usual:
            hint = suggest(kind, usual) or f"; use {', '.join(usual)}"
            raise UsageError(f"unknown fault {quote(kind)}{hint}")
        if at and check_point(point) and kind not in _AT_POINTS:
            raise UsageError(f"only {' and '.join(_AT_POINTS)} can be tied to a point, not {kind}")
        rate = faults[name] if isinstance(faults, Mapping) else 0.5 if at else usual[kind]
        if not isinstance(rate, int | float) or not 0 <= rate <= 1:
            raise UsageError(f"the chance of {quote(name)} must be a number from 0 to 1, not {quote(rate)}")
        rates[name] = rate
    return rates


class Dice(random.Random):
    """The source of every choice. Each kind of fault strikes only so often, and so the world heals."""

    def __init__(self, seed: int) -> None:
        super().__init__(f"perdure {seed}")
        self.rates: dict[str, float] = {}
        self.most, self._tied = 0, False
        self.faults: Counter[str] = Counter()
        self.points: Counter[str] = Counter()

    def load(self, faults: Faults | None, nodes: int) -> None:
        self.rates, self.most = rates_of(faults), 6 + nodes // 8
        self._tied = any("@" in name for name in self.rates)
        if not isinstance(faults, Mapping):
            # Some bugs show only when one fault is frequent, and others are absent.
            self.rates = {
                name: rate * self.choice((0, 0.5, 1, 1, 3) if len(self.rates) > 1 else (1, 3))
                for name, rate in self.rates.items()
            }

    def strikes(self, kind: str, points: Sequence[str] = (), weight: float = 1.0) -> bool:
        rate = self.rates.get(kind, 0) * weight
        for point in points if self._tied and kind in _AT_POINTS else ():
            rate = max(rate, self.rates.get(f"{kind}@{point}", 0))
        most = self.most // 2 if kind in MEDDLING and kind != "overrule" else self.most
        if not rate or self.random() >= rate or self.faults[kind] >= most:
            return False
        self.count(kind, points)
        return True

    def count(self, kind: str, points: Sequence[str]) -> None:
        self.faults[kind] += 1
        self.points.update(points)

    def seconds(self, least: float, most: float) -> float:
        """A length of time, with each order of magnitude as likely as the next."""
        return float(least * (most / least) ** self.random())
