"""One feature at a time, each next to the plainest way of doing the same work."""

import json
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import perdure

from ..model import Figures
from ..workloads import Job, chain, check, evaluate, fan_out, timed, work
from .actions import app, build, execute, follow, join

Case = tuple[Callable[[], perdure.Graph], object]  # how to build a graph, and its output for SEED

SEED = "seed"


@dataclass
class Note:
    text: str
    depth: int


@app.action
async def first_note(seed: str) -> Note:
    return Note(work("n0", [seed]), 0)


@app.action
async def next_note(name: str, parent: Note) -> Note:
    return Note(work(name, [parent.text]), parent.depth + 1)


@app.action
async def records(ctx: perdure.Context, value: str, count: int, as_effects: bool) -> str:
    record = ctx.effect if as_effects else ctx.step
    for index in range(count):
        value = await record(f"n{index}", recorded_work, f"n{index}", value)
    return value


async def recorded_work(name: str, parent: str) -> str:
    return work(name, [parent])


@app.action
async def spread(seed: str, count: int) -> list[str]:
    return [f"n{index}" for index in range(count)]


def lines(count: int) -> list[str]:
    return [work(str(index), []) for index in range(count)]


@app.action
async def produce(count: int) -> list[str]:
    return lines(count)


@app.action
async def accept() -> str:
    return "accepted"


def plain_chain(size: int) -> Case:
    shape = chain(size)
    return partial(build, shape), evaluate(shape, SEED)


def plain_fan_out(size: int) -> Case:
    shape = fan_out(size)
    return partial(build, shape), evaluate(shape, SEED)


def typed_chain(size: int) -> Case:
    def make() -> perdure.Graph:
        graph = perdure.Graph("typed")
        node = graph.add("n0", first_note.bind(seed=graph.input["seed"]))
        for index in range(1, size):
            node = graph.add(f"n{index}", next_note.bind(name=f"n{index}", parent=node))
        graph.output = node
        return graph

    return make, Note(evaluate(chain(size), SEED), size - 1)


def recording(size: int, as_effects: bool) -> Case:
    def make() -> perdure.Graph:
        graph = perdure.Graph("records")
        call = records.bind(value=graph.input["seed"], count=size, as_effects=as_effects)
        graph.output = graph.add("records", call)
        return graph

    return make, evaluate(chain(size), SEED)


def gate(size: int, predicate: bool) -> Case:
    """A node that waits for all of its parents, by the default rule or by a condition on each result."""

    def make() -> perdure.Graph:
        graph = perdure.Graph("gate")
        parents = [graph.add(f"n{index}", first_note.bind(seed=str(index))) for index in range(size)]
        if predicate:
            when = perdure.at_least(size, *(parent["depth"] >= 0 for parent in parents))
            graph.output = graph.add("gate", accept.bind(), when=when)
        else:
            graph.output = graph.add("gate", accept.bind(), after=parents)
        return graph

    return make, "accepted"


def mapped(size: int) -> Case:
    def make() -> perdure.Graph:
        graph = perdure.Graph("map")
        root = graph.add("root", follow.bind(name="root", parent=graph.input["seed"]))
        names = graph.add("names", spread.bind(seed=root, count=size))
        each = graph.add("each", follow.bind(parent=root), for_each={"name": names})
        graph.output = graph.add("join", join.bind(name="join", parents=each))
        return graph

    return make, evaluate(fan_out(size), SEED)


def large_value(size: int) -> Case:
    def make() -> perdure.Graph:
        graph = perdure.Graph("large")
        value = graph.add("produce", produce.bind(count=size))
        graph.output = graph.add("consume", join.bind(name="consume", parents=value))
        return graph

    return make, work("consume", lines(size))


CASES: dict[str, Callable[[int], Case]] = {
    "chain": plain_chain,
    "fan-out": plain_fan_out,
    "typed": typed_chain,
    "steps": partial(recording, as_effects=False),
    "effects": partial(recording, as_effects=True),
    "rule": partial(gate, predicate=False),
    "predicate": partial(gate, predicate=True),
    "map": mapped,
    "large-value": large_value,
}


async def cost(runtime: perdure.Runtime, case: Case) -> tuple[float, int]:
    """The seconds and the commits that one run takes."""
    make, expected = case
    before = (await runtime.metrics())["commits"]
    with timed() as watch:
        output = await (await runtime.start(make(), {"seed": SEED})).result()
    check("output", output, expected)
    return watch.seconds, (await runtime.metrics())["commits"] - before


async def run(store: str, case: str, size: int) -> Figures:
    small = 3
    async with perdure.Runtime(store, app) as runtime:
        await cost(runtime, CASES[case](2))
        _, few = await cost(runtime, CASES[case](small))
        seconds, many = await cost(runtime, CASES[case](size))
    # The difference leaves out the commits that start and end any run.
    return {"seconds": seconds, "commits_each": (many - few) / (size - small)}


def large_value_by_hand(store: str, size: int) -> Figures:
    with timed() as watch:
        with open(store, "w") as file:
            file.write(json.dumps(lines(size)))
            file.flush()
            os.fsync(file.fileno())
        output = work("consume", json.loads(Path(store).read_text()))
    check("output", output, work("consume", lines(size)))
    return {"seconds": watch.seconds}


async def inspect(runtime: perdure.Runtime, job: Job) -> Figures:
    graph = build(job.shape)
    with timed() as validating:
        problems = app.validate(graph)
    check("problems", list(problems), [])
    with timed() as running:
        outputs = await execute(runtime, graph, job.seeds)
    run = await runtime.get(job.seeds[0])
    with timed() as snapshotting:
        snapshot = await run.snapshot()
        states = [node.state for node in snapshot.nodes.values()]
    check("states", states, ["SUCCEEDED"] * len(job.shape))
    with timed() as reading:
        events: list[Any] = [event async for event in run.events()]
    check("at least an event for each node", len(events) >= len(job.shape), True)
    parts = {"validate": validating, "snapshot": snapshotting, "events": reading}
    return job.figures(outputs, running.seconds) | {name: watch.seconds for name, watch in parts.items()}


async def reads(store: str, size: int) -> Figures:
    job = Job("layered", size)
    async with perdure.Runtime(store, app) as runtime:
        await inspect(runtime, job.warm_up())
        return await inspect(runtime, job)
