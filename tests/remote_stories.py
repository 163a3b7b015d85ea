"""What every remote executor must do. Each story takes the executor's name and an empty folder."""

from __future__ import annotations

import dataclasses
import datetime
import enum
import os
import signal
import subprocess
import sys
from pathlib import Path

import anyio

import perdure


class Size(enum.Enum):
    SMALL = "small"
    LARGE = "large"


@dataclasses.dataclass
class Box:
    size: Size
    made: datetime.date
    inner: list[Box]

    def count(self) -> int:
        return 1 + sum(box.count() for box in self.inner)


class Picky(Exception):
    """Pickle cannot rebuild it."""

    def __init__(self, *, code):
        super().__init__(f"code {code}")


def one(action, **inputs):
    graph = perdure.Graph("one")
    graph.output = graph.add("it", action.bind(**inputs))
    return graph


def running(pid):
    """By its memory, which a zombie lacks, and so does a process that the kernel is still clearing away."""
    size = subprocess.run(["ps", "-o", "vsz=", "-p", str(pid)], capture_output=True, text=True).stdout
    return size.strip() not in ("", "0")


async def until(condition):
    with anyio.fail_after(60):
        while not (value := condition()):
            await anyio.sleep(0.01)
    return value


def note(path, *pids):
    Path(f"{path}.new").write_text(" ".join(map(str, pids)))
    os.replace(f"{path}.new", path)


async def noted(path):
    await until(path.exists)
    return [int(pid) for pid in path.read_text().split()]


def spin(path: str) -> None:
    """Starts a subprocess, ignores polite signals, and never lets go of the GIL."""
    child = subprocess.Popen(["sleep", "100"])
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    note(path, os.getpid(), child.pid)
    sum(range(10**10))


async def values_keep_their_types(executor, folder):
    app, count = perdure.App(), Box.count

    @app.action(executor=executor)
    def wrap(box: Box) -> Box:
        return Box(Size.LARGE, box.made + datetime.timedelta(box.count()), [box])

    @app.action(executor=executor)
    async def twice(box: Box) -> tuple[Box, int, str]:
        await anyio.sleep(0)
        return wrap(box), os.getpid(), anyio.get_cancelled_exc_class().__name__

    small, graph = Box(Size.SMALL, datetime.date(2020, 1, 1), []), perdure.Graph("boxes")
    graph.output = graph.add("b", twice.bind(box=graph.add("a", wrap.bind(box=small))))
    async with perdure.Runtime(folder / "runs.db", app) as runtime:
        box, pid, cancelled = await (await runtime.start(graph)).result()
    assert box == wrap(wrap(small))
    assert pid != os.getpid()
    assert cancelled == anyio.get_cancelled_exc_class().__name__
    assert Box.count is count


async def errors_keep_their_meaning(executor, folder):
    app = perdure.App()

    @app.action(executor=executor, retry=perdure.Retry(2, backoff_seconds=0))
    def picky():
        raise Picky(code=7)

    @app.action(executor=executor, kind="verify")
    def check():
        raise perdure.CheckFailed("2 tests fail")

    @app.action(executor=executor)
    def leave():
        sys.exit(3)

    @app.action(executor=executor)
    def unsendable():
        return (item for item in ())

    @app.action(executor=executor)
    def mistyped() -> int:
        return "7"

    graph = {"id": "errors", "nodes": [{"id": name, "action": name} for name in app.registry.actions]}
    async with perdure.Runtime(folder / "runs.db", app, 1) as runtime:
        nodes = (await (await runtime.start(graph)).wait()).nodes
    assert {id: (node.reason, node.error.type, node.attempt) for id, node in nodes.items()} == {
        "picky": ("error", "Picky", 2),
        "check": ("check_failed", "CheckFailed", 1),
        "leave": ("error", "SystemExit", 1),
        "unsendable": ("bad_result", "BadValue", 1),
        "mistyped": ("bad_result", "BadValue", 1),
    }
    assert nodes["picky"].error.message == "code 7"
    assert "raise Picky(code=7)" in nodes["picky"].error.traceback


async def cancelling_stops_the_body_before_its_slot_is_free(executor, folder):
    app = perdure.App()
    stubborn = app.action(spin, executor=executor)
    probe = app.action(lambda pid: running(pid), name="probe")
    async with perdure.Runtime(folder / "runs.db", app, 1) as runtime:
        run = await runtime.start(one(stubborn, path=str(folder / "pids")))
        body, child = await noted(folder / "pids")
        after = await runtime.start(one(probe, pid=body))
        await run.cancel()
        assert await after.result() is False
        await until(lambda: not running(child))


async def a_timeout_stops_the_body_before_the_node_ends(executor, folder):
    app = perdure.App()
    stubborn = app.action(spin, executor=executor, timeout=0.5)
    warm = app.action(lambda: None, name="warm", executor=executor)
    async with perdure.Runtime(folder / "runs.db", app) as runtime:
        while not (folder / "pids").exists():  # on a slow machine, the time can be up before the body begins
            await (await runtime.start(one(warm))).result()
            snapshot = await (await runtime.start(one(stubborn, path=str(folder / "pids")))).wait()
            assert snapshot.nodes["it"].reason == "timeout"
        assert not running((await noted(folder / "pids"))[0])


async def a_lost_worker_is_an_interruption(executor, folder):
    app = perdure.App()

    def die_once(path: str) -> str:
        with open(path, "a") as calls:
            calls.write("x")
        if Path(path).read_text() == "x":
            os.kill(os.getpid(), signal.SIGKILL)
        return "survived"

    plain = app.action(die_once, executor=executor)
    writer = app.action(die_once, name="writer", executor=executor, effect=True)
    async with perdure.Runtime(folder / "runs.db", app) as runtime:
        run = await runtime.start(one(plain, path=str(folder / "plain")))
        assert await run.result() == "survived"
        assert [event.kind async for event in run.events()].count("interrupted") == 1
        snapshot = await (await runtime.start(one(writer, path=str(folder / "writer")))).wait()
    assert snapshot.nodes["it"].state == "NEEDS_RECOVERY"
    assert (folder / "writer").read_text() == "x"  # nobody tried again behind Perdure's back


async def closing_the_runtime_stops_the_body(executor, folder):
    app = perdure.App()
    stubborn = app.action(spin, executor=executor)
    async with perdure.Runtime(folder / "runs.db", app, grace_seconds=0) as runtime:
        await runtime.start(one(stubborn, path=str(folder / "pids")))
        body, _ = await noted(folder / "pids")
    assert not running(body)


STORIES = [
    values_keep_their_types,
    errors_keep_their_meaning,
    cancelling_stops_the_body_before_its_slot_is_free,
    a_timeout_stops_the_body_before_the_node_ends,
    a_lost_worker_is_an_interruption,
    closing_the_runtime_stops_the_body,
]
