import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import anyio
import pytest
from remote_stories import STORIES, noted, one, running, until

import perdure

TESTS = str(Path(__file__).parent)

SCRIPT = """
from __future__ import annotations
import dataclasses, os, perdure

app = perdure.App()
FACTOR = 3

@dataclasses.dataclass
class Point:
    x: int
    pid: int = 0

@app.action
def scale(x: int) -> int:
    return x * FACTOR

@app.action(executor="process")
def move(point: Point) -> Point:
    print("moving")
    return Point(scale(point.x), os.getpid())

graph = perdure.Graph("points")
graph.output = graph.add("move", move.bind(point=Point(2)))
"""
RUN = """
point = perdure.run(graph, app=app, id="r", store="runs.db")
print(type(point) is Point, point.x, point.pid != os.getpid())
"""


def python(folder, *arguments):
    done = subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.anyio
@pytest.mark.parametrize("story", STORIES)
async def test_story(story, tmp_path):
    await story("process", tmp_path)


@pytest.mark.parametrize("how", [["script.py"], ["-c", "import script"], ["-c", SCRIPT + RUN]], ids=range(3))
def test_a_script_needs_no_main_guard(tmp_path, how):
    (tmp_path / "script.py").write_text(SCRIPT + RUN)
    assert python(tmp_path, *how) == "moving\nTrue 6 True\n"


def test_a_file_that_cannot_be_imported_by_name(tmp_path):
    (tmp_path / "my actions.py").write_text(SCRIPT)
    host = f"""
import importlib.util, sys
spec = importlib.util.spec_from_file_location("loaded", "my actions.py")
sys.modules["loaded"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules["loaded"])
from loaded import *
{RUN}"""
    assert python(tmp_path, "-c", host) == "moving\nTrue 6 True\n"


def test_a_file_given_to_the_command_line(tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code" / "my-actions.py").write_text(SCRIPT)
    node = '{"id": "m", "action": "move", "inputs": {"point": {"value": {"x": 14}}}}'
    (tmp_path / "graph.json").write_text(f'{{"id": "g", "nodes": [{node}]}}')
    command = ["-m", "perdure", "run", "graph.json", "--app", "code/my-actions.py:app", "--json"]
    assert '"x":42' in python(tmp_path, *command).replace(" ", "")


def test_a_module_keeps_its_globals_in_a_worker_that_is_reused(tmp_path):
    (tmp_path / "heavy.py").write_text("""
import threading, perdure
app, lock, seen = perdure.App(), threading.Lock(), []

@app.action(executor="process")
def count(before: int) -> int:
    with lock:
        seen.append(before)
    return len(seen)
""")
    host = """
from heavy import *
graph = perdure.Graph("g")
graph.output = graph.add("b", count.bind(before=graph.add("a", count.bind(before=0))))
print(perdure.run(graph, app=app, id="r", store="runs.db"), seen)
"""
    assert python(tmp_path, "-c", host) == "2 []\n"


def test_nothing_outlives_a_killed_host(tmp_path):
    script = f"""
import sys; sys.path.append({TESTS!r})
from remote_stories import *
app = perdure.App()
perdure.run(one(app.action(spin, executor="process"), path="pids"), app=app, id="r", store="runs.db")
"""
    with subprocess.Popen([sys.executable, "-c", script], cwd=tmp_path) as host:
        try:
            pids = anyio.run(noted, tmp_path / "pids")
            assert all(map(running, pids))
        finally:
            host.kill()
    anyio.run(until, lambda: not any(map(running, pids)))


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_workers_are_bounded_replaced_and_ended(app, store):
    pid = app.action(lambda: os.getpid(), name="pid", executor="process")
    wide = {"id": "wide", "nodes": [{"id": f"n{index}", "action": "pid"} for index in range(20)]}
    async with perdure.Runtime(store, app, pools={"process": 1}) as runtime:
        [first] = set((await (await runtime.start(wide)).result()).values())
        os.kill(first, signal.SIGKILL)
        await until(lambda: not running(first))
        second = await (await runtime.start(one(pid))).result()
        assert (await runtime.metrics())["interruptions"] == 0
    assert second != first
    assert not running(second)


def test_a_body_that_cannot_travel_is_refused_before_anything_runs(app, store):
    lock = threading.Lock()
    locked = app.action(lambda: lock.locked(), name="locked", executor="process")
    with pytest.raises(perdure.UsageError, match=r'"locked" cannot be sent to the process executor: .*lock'):
        perdure.run(one(locked), app=app, id="r", store=store)


def test_a_missing_extra_says_how_to_install_it(app, store, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.delitem(sys.modules, "perdure.actors.ray_cluster", raising=False)
    far = app.action(lambda: 1, name="far", executor="ray")
    with pytest.raises(perdure.UsageError, match=r'"far" uses the ray executor.*pip install "PATH\[ray\]"'):
        perdure.run(one(far), app=app, id="r", store=store)
