"""A run whose actors crash, stall or are dismissed at an awkward moment is rebuilt from what was saved."""

import asyncio
import contextlib
import sqlite3

import anyio
import attrs
import pytest
from effect_kit import fact
from spine_stage import Stage, chain, graph, node

import perdure
from perdure.actors.scheduler import Scheduler
from perdure.actors.world import World
from perdure.graph import commands
from perdure.graph import facts as f
from perdure.graph.fold import record
from perdure.store import history
from perdure.store.backend import Liveness
from perdure.store.sqlite import Memory
from perdure.supervisor import Policy, Supervisor

pytestmark = pytest.mark.anyio


@pytest.fixture
def stage(app):
    return Stage(app)


def brittle(store, app):
    """A runtime in which one crash stalls a run."""
    runtime = perdure.Runtime(store, app, grace_seconds=0)
    runtime._options = attrs.evolve(runtime._options, restarts=Policy(intensity=0))
    return runtime


def crash(runtime):
    runtime._engine.scheduler.live["r"].address.crash(RuntimeError("injected"))


def refusing(number):
    """A world in which that commit fails for good, and no other."""
    world, commits = World(), []

    async def around_commit(appends, commit):
        commits.append(appends)
        if len(commits) == number:
            raise perdure.StoreError("refused")
        return await commit()

    world.around_commit = around_commit
    return world


async def kinds(run):
    return [event.kind async for event in run.events(follow=False)]


# Crashes


@pytest.mark.parametrize("number", [1, 2], ids=["the one that creates the run", "a later one"])
async def test_a_refused_commit_is_a_crash_that_restarts_no_body(app, store, stage, number):
    world = refusing(number)
    async with perdure.Runtime(store, app, world=world) as runtime:
        run = await runtime.start(chain(2))
        assert await run.result() == {"n1": "n1"}
        assert (world.system.counts["crashes"], (await kinds(run)).count("created")) == (1, 1)
    assert stage.order == ["n0", "n1"]


async def test_a_store_that_keeps_refusing_a_new_run_says_so(app, store, stage):
    async with perdure.Runtime(store, app) as runtime:
        with contextlib.closing(sqlite3.connect(store)) as other:
            other.execute("CREATE TRIGGER broken BEFORE INSERT ON commits BEGIN SELECT missing(); END")
        with pytest.raises(perdure.StoreError, match="damaged"), anyio.fail_after(30):
            await runtime.start(chain(1))


async def test_a_decision_that_raises_halfway_leaves_nothing_behind(app, store, stage):
    stage.hold("a")
    victims = ["b", "c"]

    def decide(state):
        commands.skip(state, victims.pop(0))
        if victims:
            raise RuntimeError("halfway")

    async with perdure.Runtime(store, app) as runtime:
        run = await runtime.start(graph(node("a"), node("b", "a"), node("c", "a")), id="r")
        await runtime._engine.decide("r", decide)
        stage.release("a")
        end = await run.wait()
    assert (end.nodes["b"].state, end.nodes["c"].state) == ("SUCCEEDED", "SKIPPED")


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_body_that_cancels_its_own_task_twice_harms_nothing_else(app, store, stage):
    @app.action
    async def rude() -> None:
        tasks.append(asyncio.current_task())
        tasks[0].cancel()
        tasks[0].cancel()

    tasks = []
    async with perdure.Runtime(store, app) as runtime:
        assert await (await runtime.start(graph(node("a", action="rude"), node("b", "a")))).result() == {
            "b": "b"
        }
    assert tasks[0].cancelling() == 0


async def test_an_old_attempt_that_is_acknowledged_again_does_not_evict_the_next(app, store, stage):
    stage.hold("1", "2")
    stage.failing.add("1")

    @app.action(retry=perdure.Retry(2, backoff_seconds=0))
    async def flaky(ctx: perdure.Context) -> str:
        return await stage.perform(str(ctx.attempt))

    async with perdure.Runtime(store, app) as runtime:
        run = await runtime.start(graph(node("a", action="flaky")), id="r")
        first = runtime._engine.scheduler.live["r"].attempts["a"]
        stage.release("1")
        await stage.reached("2")
        first.acknowledge()
        stage.release("2")
        assert await run.result() == {"a": "2"}
    assert stage.order == ["1", "2"]


# Stalls


async def test_a_step_that_ends_while_its_run_is_stalled_is_saved_after_the_resume(app, store, stage):
    stage.hold("step")

    @app.action
    async def agent(ctx: perdure.Context) -> str:
        return await ctx.step("step", stage.perform, "step")

    async with brittle(store, app) as runtime:
        run = await runtime.start(graph(node("a", action="agent")), id="r")
        await stage.reached("step")
        crash(runtime)
        assert (await run.wait()).state == "WAITING"
        stage.release("step")
        await stage.ended["step"].wait()
        assert "stepped" not in await kinds(run)
        await run.resume()
        assert await run.result() == {"a": "step"}
    assert stage.order == ["step"]


async def test_a_run_that_cannot_even_be_marked_as_stalled_raises_and_stops_its_bodies(app, store, stage):
    stage.hold("n1")
    async with brittle(store, app) as runtime:
        run = await runtime.start(chain(2), id="r")
        await stage.reached("n1")
        with contextlib.closing(sqlite3.connect(store)) as other, other:
            other.execute("DELETE FROM commits WHERE seq = 1")
        crash(runtime)
        with pytest.raises(perdure.StoreError, match="damaged"):
            await run.result()
        await stage.ended["n1"].wait()
        assert await (await runtime.start(chain(1))).result() == {"n0": "n0"}


async def test_a_runtime_does_not_stall_a_run_that_another_has_taken_over(app, stage, monkeypatch):
    memory, stall = Memory(), Scheduler._stall
    due, go, done = (anyio.Event() for _ in range(3))

    async def late(*arguments):
        due.set()
        await go.wait()
        await stall(*arguments)
        done.set()

    monkeypatch.setattr(Scheduler, "_stall", late)
    stage.hold("n0")
    async with brittle(memory, app) as old:
        await old.start(chain(1), id="r")
        crash(old)
        await due.wait()
        memory.owners.update(dict.fromkeys(memory.owners, Liveness.EXPIRED))
        async with perdure.Runtime(memory, app) as new:
            run = await new.get("r")
            await fact(run, "interrupted")
            go.set()
            await done.wait()
            assert "stalled" not in await kinds(run)
            stage.release("n0")
            assert await run.result() == {"n0": "n0"}


async def test_a_run_that_is_dismissed_as_its_supervisor_gives_up_is_not_stalled(
    app, store, stage, monkeypatch
):
    recover = Supervisor._recover

    def give_up_and_lose(*arguments):
        recover(*arguments)
        runtime._engine.scheduler.lose_lease()

    monkeypatch.setattr(Supervisor, "_recover", give_up_and_lose)
    stage.hold("n0")
    async with brittle(store, app) as runtime:
        run = await runtime.start(chain(1), id="r")
        await stage.reached("n0")
        crash(runtime)
        await stage.ended["n0"].wait()
        stage.release("n0")
        assert (await run.wait()).state == "SUCCEEDED"


# Taking over


@pytest.mark.parametrize("found", [True, False], ids=["a run", "no run"])
async def test_what_a_dismissed_actor_has_loaded_is_ignored(app, stage, monkeypatch, found):
    memory, load = Memory(), history.load

    def load_and_reopen(backend, id):
        monkeypatch.setattr(history, "load", load)
        runtime._engine.scheduler.reopen(runtime._engine.scheduler.live[id])
        return load(backend, id if found else "gone")

    stage.hold("n0")
    async with perdure.Runtime(memory, app) as runtime:
        run = await runtime.start(chain(2), id="r")
        await stage.reached("n0")
        monkeypatch.setattr(history, "load", load_and_reopen)
        crash(runtime)
        await run.snapshot()
        stage.release("n0")
        assert await run.result() == {"n1": "n1"}
    assert (stage.order, history.load) == (["n0", "n1"], load)


async def test_a_frozen_run_that_is_pinned_to_other_code_says_so_only_once_it_thaws(app, store, stage):
    async with perdure.Client(store) as client:
        await client.start(chain(1), id="r", pin="gone")
        await client._engine.decide("r", lambda state: record(state, f.Adopted("dead", 1)))
        await client.freeze()
    async with perdure.Runtime(store, app) as runtime:
        run = await runtime.get("r")
        await fact(run, "released")
        assert "paused" not in await kinds(run)
        await runtime.unfreeze()
        assert [cause.code for cause in (await run.wait()).waiting] == ["unserved"]


async def test_a_child_that_meets_a_freeze_before_its_parent_does_fails_nothing(app, store, stage):
    @app.action
    async def parent(ctx: perdure.Context):
        await stage.perform("before")
        return await ctx.child("c", chain(1))

    stage.hold("before")
    async with perdure.Runtime(store, app) as runtime:
        run = await runtime.start(graph(node("p", action="parent")))
        refused = anyio.Event()
        await runtime._engine.store.call(lambda backend: backend.set_frozen(True))
        call = runtime._engine.store.call

        async def watched(function, *patience):
            if (answer := await call(function, *patience)) is True:
                refused.set()
            return answer

        runtime._engine.store.call = watched
        stage.release("before")
        await refused.wait()
        await runtime.unfreeze()
        assert await run.result() == {"p": {"n0": "n0"}}
