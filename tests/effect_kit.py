"""What the tests of effects, waits and workspaces share."""

import asyncio
import contextlib
import time

import anyio
import pytest

import perdure
from perdure.actors.world import World

AT_ONCE = perdure.Retry(3, backoff_seconds=0)


class Later(World):
    """A host whose clock is ahead."""

    def __init__(self, seconds):
        self.ahead = seconds

    def now(self):
        return time.time() + self.ahead


def one(action, **inputs):
    """A graph of the single node "n"."""
    graph = perdure.Graph("g")
    graph.output = graph.add("n", action.bind(**inputs))
    return graph


@contextlib.asynccontextmanager
async def started(store, app, graph, *, workspace=None, budget=None, **options):
    """The run "r", in a runtime that cuts its bodies off when it is left."""
    async with perdure.Runtime(store, app, grace_seconds=0, **options) as runtime:
        graph = one(graph) if isinstance(graph, perdure.Action) else graph
        yield await runtime.start(graph, id="r", workspace=workspace, budget=budget)


@contextlib.asynccontextmanager
async def reopened(store, app, **options):
    async with perdure.Runtime(store, app, grace_seconds=0, **options) as runtime:
        yield await runtime.get("r")


async def standing(run, node="n"):
    found = (await run.wait()).nodes[node]
    return found.state, found.reason


async def output(run):
    """The result of a run that must need no person."""
    snapshot = await run.wait()
    assert snapshot.state == "SUCCEEDED", snapshot.checklist()
    return await run.result()


async def error(run, node="n"):
    snapshot = await run.wait()
    assert snapshot.nodes[node].state == "FAILED", snapshot.checklist()
    return str(snapshot.nodes[node].error)


async def answer(run, value):
    snapshot = await run.wait()
    assert len(snapshot.questions) == 1, snapshot.checklist()
    await run.answer(snapshot.questions[0].id, value)


async def fact(run, kind, node=None):
    """The first fact of a kind, once there is one."""
    async for event in run.events():
        if event.kind == kind and node in (None, event.node):
            return event
    raise AssertionError(f"the run ended with no {kind} fact")


async def until(holds):
    """For what no event announces, such as another thread or process getting somewhere."""
    with anyio.fail_after(60):
        while not holds():
            await anyio.sleep(0.002)


async def together(*calls):
    """The results of async functions, run in one task group."""
    results = [None] * len(calls)

    async def keep(index):
        results[index] = await calls[index]()

    async with anyio.create_task_group() as group:
        for index in range(len(calls)):
            group.start_soon(keep, index)
    return results


async def gathered(*calls):
    return await asyncio.gather(*(call() for call in calls))


async def gathered_with_errors(*calls):
    return await asyncio.gather(*(call() for call in calls), return_exceptions=True)


async def in_asyncio_group(*calls):
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(call()) for call in calls]
    return [task.result() for task in tasks]


in_parallel = pytest.mark.parametrize(
    ("anyio_backend", "parallel"),
    [
        ("trio", together),
        ("asyncio", together),
        ("asyncio", gathered),
        ("asyncio", gathered_with_errors),
        ("asyncio", in_asyncio_group),
    ],
)


class Stall:
    """Holds the first body that reaches it until that body is cancelled, and lets later ones through."""

    def __init__(self):
        self.reached = anyio.Event()

    async def __call__(self):
        if not self.reached.is_set():
            self.reached.set()
            await anyio.sleep_forever()


async def interrupt(store, app, graph, stall, **options):
    """Start the run "r", and stop the runtime once a body has reached the stall."""
    async with started(store, app, graph, **options):
        await stall.reached.wait()
