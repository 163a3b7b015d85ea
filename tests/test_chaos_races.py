"""Races as short scripts, each with the transcript that it must leave. And real kills at the fault points."""

import signal
import subprocess
import sys
from collections import Counter, defaultdict

import anyio
import pytest

import perdure
from perdure.actors.world import World
from perdure.store.backend import Liveness
from perdure.store.sqlite import Memory
from perdure.testing import POINTS, FaultPoints

pytestmark = pytest.mark.anyio


class Stage:
    """An app whose bodies each wait for their cue."""

    def __init__(self):
        self.app, self.calls, self.cues = perdure.App(), Counter(), defaultdict(anyio.Event)

        @self.app.action
        async def cued(ctx: perdure.Context, gives=None):
            self.calls[ctx.node_id] += 1
            await self.cues[ctx.node_id].wait()
            if gives == "error":
                raise ValueError("as scripted")
            return gives

        @self.app.action
        async def echo(ctx: perdure.Context, got=None):
            self.calls[ctx.node_id] += 1
            return got

        @self.app.action(retry=perdure.Retry(2, backoff_seconds=0.01))
        async def flaky(ctx: perdure.Context):
            self.calls[ctx.node_id] += 1
            if ctx.attempt == 1:
                raise ValueError("as scripted")

    async def end(self, run, node):
        self.cues[node].set()
        await seen(run, "ended", node)


@pytest.fixture
def stage():
    return Stage()


def graph(*others, **cued):
    nodes = [
        {"id": id, "action": "cued", "inputs": {"gives": {"value": gives}}} for id, gives in cued.items()
    ]
    return {"id": "race", "nodes": [*nodes, *({"action": "echo", **node} for node in others)]}


async def seen(run, kind, node):
    async for event in run.events():
        if (event.kind, event.node) == (kind, node):
            return
    raise AssertionError(f"the run ended, and {node} was never {kind}")


async def transcript(client, run):
    """What the run's nodes went through, once the run has ended and both checks find nothing."""
    await run.wait()
    assert await client.check() == await client.shadow() == []
    events = [event async for event in run.events(follow=False) if event.node]
    return [
        " ".join(filter(None, (e.node, e.kind, e.data.get("verdict") or e.data.get("state")))) for e in events
    ]


async def test_endings_that_arrive_twice_and_in_reverse_release_the_join_once(stage, store):
    world, held = World(), []

    def intercept(address, message):
        if address.name == "join":
            held.append((address, message))
        return address.name == "join"

    async with perdure.Runtime(store, stage.app, world=world, sweep_seconds=1000) as runtime:
        world.system.intercept = intercept
        join = {"id": "join", "inputs": {"got": {"all": ["a", "b", "c", "d"]}}}
        run = await runtime.start(graph(join, a=1, b=2, c=3, d=4))
        for node in "abc":
            await stage.end(run, node)
        assert len(held) >= 2
        for address, message in 2 * held[::-1]:
            await address.ask(message)
        assert (await run.snapshot()).nodes["join"].state == "PENDING"
        world.system.intercept = None
        await stage.end(run, "d")
        assert await run.result() == {"join": [1, 2, 3, 4]}
        ending = ["d ended SUCCEEDED", "join decided TRUE", "join claimed", "join ended SUCCEEDED"]
        assert (await transcript(runtime, run))[7:] == ending
    assert stage.calls["join"] == 1


async def test_two_schedulers_release_one_child_once(stage):
    memory, points = Memory(), FaultPoints()
    gate = points.hold("before_claim", node="child")
    stage.cues["parent"].set()
    async with points.runtime(memory, stage.app) as slow:
        await slow.start(graph({"id": "child", "after": ["parent"]}, parent=1), id="r")
        await gate.reached()
        memory.owners.update(dict.fromkeys(memory.owners, Liveness.EXPIRED))
        async with perdure.Runtime(memory, stage.app) as rival:
            await (await rival.get("r")).result()
            gate.open()
            assert await transcript(slow, await slow.get("r")) == [
                *("parent claimed", "parent interrupted", "parent woken", "parent claimed"),
                *("parent ended SUCCEEDED", "child decided TRUE", "child claimed", "child ended SUCCEEDED"),
            ]
    assert stage.calls == {"parent": 2, "child": 1}


async def test_a_scheduler_never_takes_a_dead_rivals_claim_for_its_own(stage):
    memory, ours, theirs = Memory(), FaultPoints(), FaultPoints()
    unsaved, saved = ours.hold("before_claim"), theirs.hold("after_claim")
    stage.cues["a"].set()
    async with ours.runtime(memory, stage.app) as survivor, perdure.Client(memory) as client:
        living = dict(memory.owners)
        run = await client.start(graph(a=1))
        await unsaved.reached()
        async with theirs.runtime(memory, stage.app, only=[run.id]):
            await saved.reached()  # under the same sequence number
            memory.owners = living
            unsaved.open()
            story = await transcript(survivor, run)
            saved.open()
    assert story == ["a claimed", "a interrupted", "a woken", "a claimed", "a ended SUCCEEDED"]


async def test_any_success_fires_early_and_keeps_its_winner(stage, store):
    async with perdure.Runtime(store, stage.app) as runtime:
        run = await runtime.start(
            graph({"id": "next", "inputs": {"got": {"first": ["a", "b"]}}}, a="A", b="B")
        )
        await stage.end(run, "b")
        await seen(run, "ended", "next")
        await stage.end(run, "a")
        assert await run.result() == {"next": "B"}
        assert (await transcript(runtime, run))[2:] == [
            *("b ended SUCCEEDED", "next decided TRUE", "next claimed", "next ended SUCCEEDED"),
            "a ended SUCCEEDED",
        ]


async def test_all_terminal_waits_out_a_failure_and_hides_nothing(stage, store):
    tidy = {"id": "tidy", "after": [{"rule": "ALL_TERMINAL", "nodes": ["a", "b"]}]}
    async with perdure.Runtime(store, stage.app) as runtime:
        run = await runtime.start(graph(tidy, a="error", b=1))
        await stage.end(run, "a")
        await stage.end(run, "b")
        assert (await transcript(runtime, run))[2:] == [
            *("a ended FAILED", "b ended SUCCEEDED", "tidy decided TRUE", "tidy claimed"),
            "tidy ended SUCCEEDED",
        ]
        assert (await run.snapshot()).state == "FAILED"


@pytest.mark.parametrize(
    ("backup", "ending"),
    [
        (9, ["ship decided TRUE", "ship claimed", "ship ended SUCCEEDED"]),
        (1, ["ship decided FALSE", "ship ended SKIPPED"]),
    ],
)
async def test_a_condition_that_is_still_unknown_decides_nothing(stage, store, backup, ending):
    when = {
        "any": [{"not": {"node": "risk", "op": ">", "value": 5}}, {"node": "backup", "op": ">", "value": 5}]
    }
    ship = {"id": "ship", "after": [{"rule": "PREDICATE", "when": when}]}
    async with perdure.Runtime(store, stage.app) as runtime:
        run = await runtime.start(graph(ship, risk="error", backup=backup))
        await stage.end(run, "risk")
        await stage.end(run, "backup")
        assert (await transcript(runtime, run))[2:] == [
            "risk ended FAILED",
            "backup ended SUCCEEDED",
            *ending,
        ]


async def test_a_cancel_that_commits_first_beats_a_success(stage, store):
    points = FaultPoints()
    gate = points.hold("before_result")
    async with points.runtime(store, stage.app) as runtime, perdure.Client(store) as client:
        run = await runtime.start(graph(a=1), id="r")
        stage.cues["a"].set()
        await gate.reached()
        await (await client.get("r")).cancel()
        gate.open()
        with pytest.raises(perdure.RunCancelled):
            await run.result()
    async with perdure.Client(store) as client:
        run = await client.get("r")
        assert await transcript(client, run) == ["a claimed", "a ended CANCELLED", "a late"]


async def test_a_success_that_commits_first_beats_a_cancel(stage, store):
    points = FaultPoints()
    gate = points.hold("after_result")
    async with points.runtime(store, stage.app) as runtime, perdure.Client(store) as client:
        run = await runtime.start(graph(a=1), id="r")
        stage.cues["a"].set()
        await gate.reached()
        with pytest.raises(perdure.TooLate):
            await (await client.get("r")).cancel()
        gate.open()
        assert await transcript(client, run) == ["a claimed", "a ended SUCCEEDED"]


@pytest.mark.parametrize("side", ["before", "after"])
async def test_a_retry_and_a_skip_never_both_win(stage, store, side):
    points = FaultPoints()
    gate = points.hold(f"{side}_claim", skip=1)
    async with points.runtime(store, stage.app) as runtime, perdure.Client(store) as client:
        run = await runtime.start(graph({"id": "a", "action": "flaky"}), id="r")
        await gate.reached()
        watched = await client.get("r")
        if side == "before":
            await watched.skip("a")
        else:
            with pytest.raises(perdure.TooLate):
                await watched.skip("a")
        gate.open()
        story = [line for line in await transcript(client, run) if line not in ("a elapsed", "a woken")]
    rest = ["a ended SKIPPED"] if side == "before" else ["a claimed", "a ended SUCCEEDED"]
    assert (story, stage.calls["a"]) == (["a claimed", "a erred", *rest], len(rest))


VICTIM = """
import pathlib, sys, anyio, perdure
from perdure.testing import FaultPoints

app, outbox, points = perdure.App(), pathlib.Path("outbox"), FaultPoints()

@app.tool(reconcile=lambda: "sent" if outbox.exists() else perdure.NotPerformed)
async def send() -> str:
    with outbox.open("a") as file:
        file.write("mail\\n")
    return "sent"

@app.action
async def draft(ctx: perdure.Context):
    return await ctx.step("think", abs, await ctx.ask("size", "how long?", int))

@app.action
async def mail(ctx: perdure.Context):
    return await ctx.effect("mail", send)

async def main():
    nodes = [{"id": "draft", "action": "draft"}, {"id": "mail", "action": "mail", "after": ["draft"]}]
    async with points.runtime("runs.db", app) as runtime:
        run = await runtime.start({"id": "g", "nodes": nodes}, id="r")
        while (now := await run.wait()).state == "WAITING" or now.revision == 1:
            await (run.answer(now.questions[0].id, 3) if now.questions else run.rollback("mail", "reuse"))
        print(now.state, now.revision, await runtime.check())

for point in sys.argv[1:]:
    points.kill(point)
anyio.run(main)
"""
QUICK = ("after_intent", "mid_projection", "before_switch")


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
@pytest.mark.parametrize(
    "point", [point if point in QUICK else pytest.param(point, marks=pytest.mark.long) for point in POINTS]
)
def test_a_real_process_is_killed_at_a_point_and_the_next_one_finishes(tmp_path, point):
    def run(*points):
        return subprocess.run(
            [sys.executable, "-c", VICTIM, *points], cwd=tmp_path, capture_output=True, text=True
        )

    assert run(point).returncode == -signal.SIGKILL
    sent = point in ("before_receipt", "after_receipt", "before_switch", "after_switch")
    assert (tmp_path / "outbox").exists() == sent
    assert run().stdout == "SUCCEEDED 2 []\n"
    assert (tmp_path / "outbox").read_text() == "mail\n"


# Each life is a fork, which saves the imports. It prints the bodies that it starts, and then how it ended.
EVERY_COMMIT = """
import itertools, os, sys, anyio, perdure
from perdure.testing import FaultPoints

app = perdure.App()

@app.action
async def work(ctx: perdure.Context, before=""):
    print(ctx.node_id, end="", flush=True)
    return before + ctx.node_id

async def main(points, id):
    links = [{"id": b, "action": "work", "inputs": {"before": {"node": a}}} for a, b in ("AB", "BC")]
    async with points.runtime(sys.argv[1], app) as runtime:
        run = await runtime.start({"id": "g", "nodes": [{"id": "A", "action": "work"}, *links]}, id=id)
        print("=" + (await run.result())["C"], end="", flush=True)

def life(id, point=None, skip=0):
    if not os.fork():
        points = FaultPoints()
        if point:
            points.kill(point, skip=skip)
        anyio.run(main, points, id)
        os._exit(0)
    return os.waitstatus_to_exitcode(os.wait()[1])

anyio.run(anyio.sleep, 0)
for skip in itertools.count():
    if life(f"r{skip}", sys.argv[2], skip) != -9:
        break
    print("|", end="", flush=True)
    life(f"r{skip}")
    print(flush=True)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
@pytest.mark.parametrize(
    ("point", "lives"),
    [
        ("before_commit", ["|ABC=ABC", "A|ABC=ABC", "AB|BC=ABC", "ABC|C=ABC", "ABC=ABC"]),
        ("after_commit", ["|ABC=ABC", "A|BC=ABC", "AB|C=ABC", "ABC|=ABC", "ABC=ABC"]),
    ],
)
def test_a_kill_at_each_commit_in_turn_reruns_no_committed_node(store, point, lives):
    ended = subprocess.run([sys.executable, "-c", EVERY_COMMIT, store, point], capture_output=True, text=True)
    assert ended.stdout.split() == lives, ended.stderr
