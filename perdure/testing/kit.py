"""The two ways to run a graph under faults."""

from collections.abc import Mapping
from typing import Any

from perdure.app import App
from perdure.testing.faults import Faults
from perdure.testing.report import Report
from perdure.testing.simulation import Simulation
from perdure.testing.witness import Function


def simulate(
    app: App,
    graph: Any,
    input: Any = None,
    seed: int = 0,
    faults: Faults | None = None,
    fakes: Mapping[str, Function] | None = None,
    *,
    answers: Mapping[str, Any] | None = None,
    **options: Any,
) -> Report:
    """Run a graph in virtual time, with every choice drawn from the seed, and check the guarantees.

    `faults` names the faults, or maps each to its chance; by default they are those of FAULTS.
    `fakes` maps the names of actions, tools and steps' functions to stand-ins; an effect without one raises
    UsageError. `answers` maps the keys of questions to values. `options` are `budget`, `capabilities` and
    those of Runtime.
    """
    return Simulation(app, graph, input, seed, faults, fakes, answers, options).run()


def crash_everywhere(
    app: App,
    graph: Any,
    input: Any = None,
    fakes: Mapping[str, Function] | None = None,
    *,
    seed: int = 0,
    answers: Mapping[str, Any] | None = None,
    **options: Any,
) -> list[Report]:
    """Run once to count the commits, then once more for each side of each, losing the process there."""
    calm = Simulation(app, graph, input, seed, (), fakes, answers, options).run()
    if calm.violations:
        return [calm]
    return [
        Simulation(app, graph, input, seed, (), fakes, answers, options, (number, side)).run()
        for number in range(1, calm.commits + 1)
        for side in ("before", "after")
    ]
