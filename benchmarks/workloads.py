"""The work that every system does, and the answer that it must give. Imports none of them."""

import gc
import os
import signal
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from .model import Figures

Shape = dict[str, list[str]]  # each node's parents, parents first; the last node is the output

RUN_LENGTH = 10
LAYER_WIDTH = 100
LONG_SLEEP_SECONDS = 0.2
SHORT_SLEEP_SECONDS = 0.01


class WrongResult(Exception):
    """A system gave a wrong answer, so its time means nothing."""


def check(what: str, found: object, expected: object) -> None:
    if found != expected:
        raise WrongResult(f"{what}: expected {expected!r:.200}, found {found!r:.200}")


def work(name: str, parents: Sequence[str]) -> str:
    """A node's body: 100 bytes that depend on every ancestor, so the last node vouches for them all."""
    return f"{zlib.crc32(''.join([name, *parents]).encode()):08x}".ljust(100, ".")


def evaluate(shape: Shape, seed: str) -> str:
    results: dict[str, str] = {}
    for name, parents in shape.items():
        results[name] = work(name, [results[parent] for parent in parents] or [seed])
    return results[next(reversed(shape))]


def chain(size: int) -> Shape:
    return {f"n{index}": [f"n{index - 1}"] if index else [] for index in range(size)}


def fan_out(size: int) -> Shape:
    middle = {f"n{index}": ["root"] for index in range(size)}
    return {"root": [], **middle, "join": list(middle)}


def layered(size: int, width: int = LAYER_WIDTH) -> Shape:
    """Each node has two parents in the layer above."""
    width = min(width, size // 2)
    shape: Shape = {}
    for index in range(size):
        above = (index // width - 1) * width
        shape[f"n{index}"] = [f"n{above + (index + k) % width}" for k in (0, 1)] if above >= 0 else []
    return shape | {"join": list(shape)[-width:]}


def branch(index: int, size: int) -> dict[str, float]:
    """The nodes of one skewed chain, and how long each sleeps."""
    return {f"b{index}n{k}": LONG_SLEEP_SECONDS if k == index else SHORT_SLEEP_SECONDS for k in range(size)}


def skewed(size: int) -> Shape:
    branches = [list(branch(index, size)) for index in range(size)]
    shape = {name: names[max(k - 1, 0) : k] for names in branches for k, name in enumerate(names)}
    return shape | {"join": [names[-1] for names in branches]}


SHAPES: dict[str, Callable[[int], Shape]] = {
    "chain": chain,
    "fan-out": fan_out,
    "layered": layered,
    "skewed": skewed,
    "many-runs": lambda _: chain(RUN_LENGTH),
}


@dataclass
class Stopwatch:
    seconds: float = 0.0


@contextmanager
def timed() -> Iterator[Stopwatch]:
    gc.collect()
    watch, started = Stopwatch(), time.perf_counter()
    yield watch
    watch.seconds = time.perf_counter() - started


class Job:
    """Concurrent runs of one shape, one for each seed. A seed is both the run's id and its roots' input."""

    def __init__(self, workload: str, size: int, name: str = "run") -> None:
        self.workload, self.size = workload, size
        self.shape = SHAPES[workload](size)
        self.seeds = [f"{name}-{index}" for index in range(size if workload == "many-runs" else 1)]
        branches = range(size if workload == "skewed" else 0)
        self.branches = [branch(index, size) for index in branches]
        self.sleeps = {node: seconds for nodes in self.branches for node, seconds in nodes.items()}

    def warm_up(self) -> "Job":
        return Job(self.workload, min(self.size, 2 if self.branches else 20), "warm-up")

    def figures(self, outputs: Sequence[object], seconds: float) -> Figures:
        check("outputs", list(outputs), [evaluate(self.shape, seed) for seed in self.seeds])
        figures = {"seconds": seconds, "rate": len(self.shape) * len(self.seeds) / seconds}
        if self.branches:
            figures["stretch"] = seconds / sum(self.branches[0].values())
        return figures


def measure(job: Job, execute: Callable[[Job], Sequence[object]]) -> Figures:
    """`execute` builds the graph, submits it and returns each run's output."""
    execute(job.warm_up())
    with timed() as watch:
        outputs = execute(job)
    return job.figures(outputs, watch.seconds)


class Ledger:
    """A node's body for the resume workload: it records who ran, and kills the process at one node."""

    def __init__(self, kill_at: str | None = None) -> None:
        self.kill_at = kill_at
        self.names: list[str] = []

    def __call__(self, name: str, parents: Sequence[str]) -> str:
        if name == self.kill_at:
            os.kill(os.getpid(), signal.SIGKILL)
        self.names.append(name)
        return work(name, parents)
