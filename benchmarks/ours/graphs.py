"""Whole runs: the shared workloads, resuming, recorded workflows and the host's loop."""

import json
import resource
import statistics
import sys
import time
from contextlib import AsyncExitStack
from graphlib import TopologicalSorter
from pathlib import Path

import anyio
from anyio.abc import TaskStatus

import perdure

from ..model import Figures
from ..workloads import Job, Ledger, Shape, check, evaluate, timed
from .actions import app, build, execute, follow, sync_follow

TICK_SECONDS = 0.001


async def perform(runtime: perdure.Runtime, job: Job, sync: bool = False) -> list[object]:
    return await execute(runtime, build(job.shape, job.sleeps, sync_follow if sync else follow), job.seeds)


async def run(store: str, workload: str, size: int, sync: bool = False) -> Figures:
    job = Job(workload, size)
    async with perdure.Runtime(store, app) as runtime:
        await perform(runtime, job.warm_up(), sync)
        with timed() as watch:
            outputs = await perform(runtime, job, sync)
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )
    figures = job.figures(outputs, watch.seconds) | {"peak_megabytes": peak_bytes / 1e6}
    if "://" not in store:
        stored_bytes = sum(file.stat().st_size for file in Path(store).parent.rglob("*"))
        figures["bytes_per_node"] = stored_bytes / (len(job.shape) * len(job.seeds))
    return figures


def recorded(ledger: Ledger) -> tuple[perdure.App, object]:
    recording = perdure.App()

    @recording.action
    async def node(name: str, parent: str) -> str:
        return ledger(name, [parent])

    return recording, node


async def crash(store: str, size: int) -> None:
    job = Job("chain", size)
    recording, node = recorded(Ledger(kill_at=f"n{size - 1}"))
    async with perdure.Runtime(store, recording) as runtime:
        await execute(runtime, build(job.shape, single=node), job.seeds)


async def resume(store: str, size: int) -> Figures:
    await run(f"{store}.warm-up", "chain", 2)
    job, ledger = Job("chain", size), Ledger()
    recording, _ = recorded(ledger)
    async with AsyncExitStack() as stack:
        with timed() as watch:
            runtime = await stack.enter_async_context(perdure.Runtime(store, recording))
            output = await (await runtime.get(job.seeds[0])).result()
    check("nodes run again", ledger.names, [f"n{size - 1}"])
    return job.figures([output], watch.seconds)


def load_workflow(path: str, critical_seconds: float) -> tuple[Shape, dict[str, float]]:
    """Read `{"tasks": [{"id", "parents", "seconds"}]}`, scale its times and join its leaves."""
    tasks = {task["id"]: task for task in json.loads(Path(path).read_bytes())["tasks"]}
    order = TopologicalSorter({name: task["parents"] for name, task in tasks.items()}).static_order()
    shape: Shape = {name: tasks[name]["parents"] for name in order}
    ends: dict[str, float] = {}
    for name, parents in shape.items():
        ends[name] = tasks[name]["seconds"] + max((ends[parent] for parent in parents), default=0)
    scale = critical_seconds / max(ends.values())
    inner = {parent for parents in shape.values() for parent in parents}
    shape["all leaves"] = [name for name in shape if name not in inner]
    return shape, {name: task["seconds"] * scale for name, task in tasks.items()}


async def workflow(store: str, path: str, critical_seconds: float) -> Figures:
    shape, sleeps = load_workflow(path, critical_seconds)
    async with perdure.Runtime(store, app, concurrency=len(shape)) as runtime:
        await perform(runtime, Job("skewed", 2).warm_up())
        with timed() as watch:
            outputs = await execute(runtime, build(shape, sleeps), ["run"])
    check("outputs", outputs, [evaluate(shape, "run")])
    return {"stretch": watch.seconds / critical_seconds}


async def ticker(store: str, size: int) -> Figures:
    """How late a sleeping task of the host wakes, while many runs share its loop."""
    job = Job("many-runs", size)
    lateness: list[float] = []
    done = anyio.Event()

    async def tick(*, task_status: TaskStatus[None]) -> None:
        task_status.started()
        while not done.is_set() or len(lateness) < 2:
            due = time.perf_counter() + TICK_SECONDS
            await anyio.sleep(TICK_SECONDS)
            lateness.append(time.perf_counter() - due)

    async with perdure.Runtime(store, app) as runtime:
        await perform(runtime, job.warm_up())
        with timed() as watch:
            async with anyio.create_task_group() as group:
                await group.start(tick)
                outputs = await perform(runtime, job)
                done.set()
    p99 = statistics.quantiles(lateness, n=100, method="inclusive")[-1]
    return job.figures(outputs, watch.seconds) | {"p99_milliseconds": p99 * 1000}
