"""What is measured, and how a figure is held against its target."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal

Figures = dict[str, float]
Reply = Mapping[str, float | str]  # a text in place of a figure says why that one could not be taken


@dataclass(frozen=True, eq=False)
class Probe:
    """One system in one set-up: `function(store, **arguments) -> Figures`, called in a fresh process."""

    label: str
    function: str  # "module:name", below this package
    arguments: Mapping[str, object] = field(default_factory=dict)
    peer: str | None = None
    postgres: bool = False
    crash_first: str | None = None  # a function that fills the store, then kills its own process


@dataclass(frozen=True)
class Target:
    """`times`, `faster` and `within` bound a ratio; `at least` and `at most` bound the figure itself."""

    kind: Literal["times", "faster", "within", "at least", "at most"]
    limit: float

    @property
    def is_ratio(self) -> bool:
        return self.kind in ("times", "faster", "within")

    @property
    def is_floor(self) -> bool:
        return self.kind in ("times", "faster", "at least")

    @property
    def more_is_better(self) -> bool:
        return self.kind in ("times", "at least")

    def best(self, figures: Iterable[float]) -> float:
        return max(figures) if self.more_is_better else min(figures)

    def ratio(self, ours: float, baseline: float) -> float:
        return baseline / ours if self.kind == "faster" else ours / baseline

    def met(self, value: float) -> bool:
        return value >= self.limit if self.is_floor else value <= self.limit


@dataclass(frozen=True)
class Row:
    """Our figure named `key`, against the best of the same figure among `against`."""

    title: str
    ours: Probe
    key: str
    unit: str
    target: Target
    against: tuple[Probe, ...] = ()
    baseline: tuple[str, str] | None = None  # or against another figure of our own sample: its key and label
    beside: tuple[Probe, ...] = ()  # reported, but not compared, because they do different work


@dataclass(frozen=True)
class Suite:
    """Rows whose probes alternate in each round. A probe that several rows share runs once."""

    name: str
    rows: list[Row]
    once: bool = False  # too long to repeat, unless `--rounds` asks
    skip: str | None = None
