"""The shared workloads as Perdure actions and graphs."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, TypeVar

import anyio

import perdure

from ..workloads import Shape, work

T = TypeVar("T")

app = perdure.App()


@app.action
async def follow(name: str, parent: str) -> str:
    return work(name, [parent])


@app.action
async def join(name: str, parents: list[str]) -> str:
    return work(name, parents)


@app.action
def sync_follow(name: str, parent: str) -> str:
    return work(name, [parent])


@app.action
async def sleep(name: str, parents: list[str], seconds: float) -> str:
    await anyio.sleep(seconds)
    return work(name, parents)


@app.action
async def sleep_first(name: str, seed: str, seconds: float) -> str:
    await anyio.sleep(seconds)
    return work(name, [seed])


def build(shape: Shape, sleeps: Mapping[str, float] | None = None, single: Any = follow) -> perdure.Graph:
    """`single` is the action of the nodes that have at most one parent."""
    graph = perdure.Graph("benchmark")
    seed = graph.input["seed"]
    nodes: dict[str, Any] = {}
    for name, names in shape.items():
        parents = [nodes[parent] for parent in names]
        if sleeps and name in sleeps:
            if parents:
                call = sleep.bind(name=name, parents=perdure.all_of(*parents), seconds=sleeps[name])
            else:
                call = sleep_first.bind(name=name, seed=seed, seconds=sleeps[name])
        elif len(parents) > 1:
            call = join.bind(name=name, parents=perdure.all_of(*parents))
        else:
            call = single.bind(name=name, parent=parents[0] if parents else seed)
        nodes[name] = graph.add(name, call)
    graph.output = nodes[next(reversed(shape))]
    return graph


async def gather(function: Callable[[str], Awaitable[T]], seeds: Sequence[str]) -> list[T]:
    results: dict[str, T] = {}

    async def one(seed: str) -> None:
        results[seed] = await function(seed)

    async with anyio.create_task_group() as group:
        for seed in seeds:
            group.start_soon(one, seed)
    return [results[seed] for seed in seeds]


async def execute(runtime: perdure.Runtime, graph: perdure.Graph, seeds: Sequence[str]) -> list[object]:
    """Run the graph once for each seed, all at the same time."""

    async def one(seed: str) -> object:
        run = await runtime.start(graph, {"seed": seed}, id=seed)
        return await run.result()

    return await gather(one, seeds)
