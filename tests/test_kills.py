"""SIGKILL at seeded moments. What the bodies print is the ledger that the store is held against."""

import itertools
import os
import random
import shutil
import signal
import subprocess
import sys
import time

import anyio
import pytest
import spine_victim as victim
import trio.testing
from spine_stage import Stage, chain, graph, node

import perdure
from perdure.actors.world import World


def saved_nodes(store, id):
    """Read from a copy, so that the next process finds the files just as the kill left them."""
    folder = store.parent / "copy"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    for path in store.parent.glob(f"{store.name}*"):
        if path.is_file():
            shutil.copy(path, folder)

    async def read():
        async with perdure.Client(folder / store.name) as client:
            try:
                return (await (await client.get(id)).snapshot()).nodes
            except perdure.NotFound:
                return {}

    return anyio.run(read)


@pytest.fixture
def server(store):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, victim.__file__, store], **pipes) as process:
        yield process


def one_life(server, seed, chance, kill):
    """The nodes whose bodies started, and whether the process was killed."""
    print(chance.choice(["asyncio", "trio"]), seed, file=server.stdin, flush=True)
    process = int(server.stdout.readline())
    ledger, started = itertools.takewhile("exit".__ne__, map(str.strip, server.stdout)), []
    if kill:
        started += itertools.islice(ledger, chance.randint(0, 6))
        time.sleep(chance.random() * (0.003 if started else 0.05))  # part of the seeded moment
        os.kill(process, signal.SIGKILL)
    started += ledger
    status = int(server.stdout.readline())
    assert status in (0, signal.SIGKILL)
    return started, status != 0


@pytest.mark.parametrize("wanted", [10, pytest.param(200, marks=[pytest.mark.long, pytest.mark.timeout(0)])])
def test_runs_end_undisturbed_however_they_are_killed(store, server, wanted):
    kills = 0
    for seed in itertools.count():
        chance, expected, done, killed = random.Random(seed), {}, set(), True
        for each in victim.document(seed)["nodes"]:
            parents = each["inputs"]["parents"].get("all", [])
            expected[each["id"]] = victim.result(each["id"], [expected[parent] for parent in parents])
        for life in itertools.count():
            started, killed = one_life(server, seed, chance, kills < wanted and life < 9)
            nodes = saved_nodes(store, f"r{seed}")
            assert len(set(started)) == len(started)
            assert done.isdisjoint(started), "a committed node ran again"
            before, done = done, {id for id, node in nodes.items() if node.state == "SUCCEEDED"}
            assert before <= done <= {*before, *started}
            for id in started:
                assert nodes[id].state in ("RUNNING", "SUCCEEDED"), "a body started with no committed claim"
                assert done.issuperset(nodes[id].parents), "a body started early"
            kills += killed and len(done) < len(expected)  # only those count that cut a run short
            if not killed or len(done) == len(expected):
                break
        if killed:
            assert one_life(server, seed, chance, False) == ([], False)
        assert {id: node.result for id, node in nodes.items()} == expected
        if kills >= wanted:
            return


DYING = """
import os, signal, sys, anyio, perdure
from perdure.actors.world import World
app, world, ended = perdure.App(), World(), []

@app.action
async def work(ctx: perdure.Context, **inputs):
    print(ctx.node_id, flush=True)
    if sys.argv[2] == "in a body":
        os.kill(os.getpid(), signal.SIGKILL)
    ended.append(ctx.node_id)
    return ctx.node_id

async def die_after(appends, commit):
    outcomes = await commit()
    return os.kill(os.getpid(), signal.SIGKILL) if ended else outcomes

world.around_commit = die_after
nodes = [{"id": f"n{n}", "action": "work", "after": [f"n{n - 1}"] if n else []} for n in range(3)]
perdure.run({"id": "g", "nodes": nodes}, app=app, store=sys.argv[1], id="r", world=world, concurrency=1)
"""


class StoppedClock(World):
    moment = time.time()

    def now(self):
        return self.moment


@pytest.mark.parametrize(
    ("moment", "again"), [("in a body", ["n0", "n1", "n2"]), ("after a result commits", ["n1", "n2"])]
)
def test_a_restart_goes_on_at_once_though_no_time_passes(app, store, moment, again):
    died = subprocess.run([sys.executable, "-c", DYING, store, moment], capture_output=True, text=True)
    assert (died.returncode, died.stdout) == (-signal.SIGKILL, "n0\n"), died.stderr
    stage = Stage(app)

    async def restart():
        async with perdure.Runtime(store, app, concurrency=1, world=StoppedClock()) as runtime:
            assert await (await runtime.start(graph(node("second")))).result() == {"second": "second"}
            await stage.reached("n2")
            assert await (await runtime.start(chain(3), id="r")).result() == {"n2": "n2"}

    trio.run(restart, clock=trio.testing.MockClock())
    assert sorted(stage.order) == [*again, "second"]
