"""Stores that hold a lot: many finished runs, many waiting runs, one very large run."""

import gc
import statistics
import time
from collections.abc import Awaitable, Callable

import anyio

import perdure

from ..model import Figures
from ..workloads import chain, check, evaluate, layered, timed, work
from .actions import app, build, execute, gather

BATCH = 250


@app.action
async def approve(ctx: perdure.Context, name: str, parent: str) -> str:
    return work(name, [parent]) if await ctx.ask("ok", "Go on?", returns=bool) else "refused"


async def median_seconds(function: Callable[[int], Awaitable[None]], count: int) -> float:
    seconds = []
    for index in range(count):
        started = time.perf_counter()
        await function(index)
        seconds.append(time.perf_counter() - started)
    return statistics.median(seconds)


def batches(name: str, count: int) -> list[list[str]]:
    seeds = [f"{name}-{index}" for index in range(count)]
    return [seeds[start : start + BATCH] for start in range(0, count, BATCH)]


async def history(store: str, size: int, few: int) -> Figures:
    """Run and list with `few` runs in the store, and again with `size`."""
    shape, page = chain(1), few // 2
    graph = build(shape)

    async def finish(runtime: perdure.Runtime, seeds: list[str]) -> None:
        check("outputs", await execute(runtime, graph, seeds), [evaluate(shape, seed) for seed in seeds])

    async def stage(runtime: perdure.Runtime, name: str) -> Figures:
        async def list_page(_: int) -> None:
            check("runs listed", len(await runtime.list(limit=page)), page)

        running = await median_seconds(lambda index: finish(runtime, [f"{name}-{index}"]), few)
        return {f"run_{name}": running * 1000, f"list_{name}": await median_seconds(list_page, few) * 1000}

    async with perdure.Runtime(f"{store}.warm-up", app) as runtime:
        await stage(runtime, "warm-up")
    async with perdure.Runtime(store, app) as runtime:
        first = await stage(runtime, "first")
        for seeds in batches("filler", size - 2 * few):
            await finish(runtime, seeds)
        return first | await stage(runtime, "last")


async def waiting(store: str, size: int, idle_seconds: float) -> Figures:
    import psutil

    process, shape = psutil.Process(), chain(1)
    graph = build(shape, single=approve)
    async with perdure.Runtime(store, app) as runtime:

        async def park(seed: str) -> None:
            run = await runtime.start(graph, {"seed": seed}, id=seed)
            check("state", (await run.wait()).state, "WAITING")

        async def wake(seed: str) -> None:
            run = await runtime.get(seed)
            await run.answer((await run.snapshot()).questions[0].id, True)
            check("output", await run.result(), evaluate(shape, seed))

        await park("warm-up")
        await wake("warm-up")
        gc.collect()
        before_bytes = process.memory_info().rss
        for seeds in batches("run", size):
            await gather(park, seeds)
        with timed() as watch:
            started = time.process_time()
            await anyio.sleep(idle_seconds)
            busy_seconds = time.process_time() - started
        added_bytes = process.memory_info().rss - before_bytes
        await wake("run-0")
    return {"megabytes": added_bytes / 1e6, "core_percent": 100 * busy_seconds / watch.seconds}


async def patch(store: str, size: int) -> Figures:
    """Add three nodes to a live run, all of whose other nodes wait behind one running body."""
    holding, entered, release = perdure.App(), anyio.Event(), anyio.Event()

    @holding.action
    async def hold() -> None:
        entered.set()
        await release.wait()

    @holding.action
    async def idle() -> None:
        pass

    async def start_and_patch(runtime: perdure.Runtime, count: int) -> Figures:
        nodes = [{"id": id, "action": "idle", "after": up or ["hold"]} for id, up in layered(count).items()]
        with timed() as starting:
            run = await runtime.start({"id": "large", "nodes": [{"id": "hold", "action": "hold"}, *nodes]})
        await entered.wait()
        before = await run.snapshot()
        added = [{"id": f"new{k}", "action": "idle", "after": [f"n{k}"]} for k in range(3)]
        base = {"base_revision": before.revision, "expected_generation": before.generation}
        with timed() as patching:
            await run.patch({**base, "reason": "benchmark", "ops": [{"op": "add", "nodes": added}]})
        after = await run.snapshot()
        check("revision", after.revision, before.revision + 1)
        check("nodes added", set(after.nodes) - set(before.nodes), {"new0", "new1", "new2"})
        await run.cancel()
        await run.wait()
        return {"start": starting.seconds, "patch": patching.seconds}

    async with perdure.Runtime(store, holding) as runtime:
        await start_and_patch(runtime, 4)
        entered = anyio.Event()
        return await start_and_patch(runtime, size)
