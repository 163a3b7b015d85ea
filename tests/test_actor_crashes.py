"""Crashes of Perdure's own actors, and lost or doubled messages, change no result and restart no body."""

import random

import anyio
import pytest
from spine_stage import Stage, chain, committed, graph, group, node

import perdure
from perdure.actors.world import World

pytestmark = pytest.mark.anyio

DIAMOND = graph(node("S"), node("A", "S"), node("B", "S"), node("J", inputs={"x": {"all": ["A", "B"]}}))
OUTPUT = {"J": {"J": {"x": ["A", "B"]}}}


def actors(world, suffix=""):
    return [address for address in world.system.root.actors() if address.path.endswith(suffix)]


@pytest.mark.parametrize("victim", ["root/store", "root/recovery", "/r/run", "/r/J"])
@pytest.mark.parametrize("body_ends_at_once", [False, True])
async def test_a_crash_mid_run_restarts_no_body(app, store, victim, body_ends_at_once):
    stage, world = Stage(app), World()
    stage.hold("B")
    async with perdure.Runtime(store, app, world=world) as runtime:
        run = await runtime.start(DIAMOND, id="r")
        await committed(run, "ended", "A")
        [address] = actors(world, victim)
        address.crash(RuntimeError("injected"))
        if not body_ends_at_once:
            assert (await run.snapshot()).nodes["B"].state == "RUNNING"
        stage.release("B")
        assert await run.result() == OUTPUT
        assert world.system.counts["crashes"] == 1
    assert stage.starts == dict.fromkeys("SABJ", 1)


def layers(width, depth):
    def layer(level):
        return [f"n{level}.{index}" for index in range(width)]

    rules = ("ALL_SUCCESS", "ALL_TERMINAL", "ANY_SUCCESS")
    return graph(
        *map(node, layer(0)),
        *(
            node(id, group(rules[index % 3], *layer(level - 1)))
            for level in range(1, depth)
            for index, id in enumerate(layer(level))
        ),
    )


@pytest.mark.parametrize("seed", range(10))
async def test_crashes_on_either_side_of_commits_restart_no_body(app, store, seed):
    stage, world, chance, crashes = Stage(app), World(), random.Random(seed), []

    def maybe_crash():
        if len(crashes) < 8 and chance.random() < 0.4:
            crashes.append(chance.choice(actors(world)))
            crashes[-1].crash(RuntimeError("injected"))

    async def around_commit(appends, commit):
        maybe_crash()
        outcomes = await commit()
        maybe_crash()
        await anyio.lowlevel.checkpoint()
        return outcomes

    world.around_commit = around_commit
    async with perdure.Runtime(store, app, concurrency=2, world=world) as runtime:
        end = await (await runtime.start(layers(3, 5))).wait()
    assert crashes
    assert {id: (node.result, node.attempt) for id, node in end.nodes.items()} == {
        id: (id, 1) for id in end.nodes
    }
    assert stage.starts == dict.fromkeys(end.nodes, 1)


@pytest.mark.parametrize("seed", range(4))
async def test_lost_and_doubled_messages_cost_only_time(app, store, seed):
    stage, world, chance, faults = Stage(app), World(), random.Random(seed), []

    def intercept(address, message):
        fault = chance.choice(["lose", "double", None])
        faults.append(fault)
        if fault == "double":
            world.system.call_later(0, lambda: address.deliver(message))
        return fault == "lose"

    async with perdure.Runtime(store, app, concurrency=2, sweep_seconds=0.002, world=world) as runtime:
        world.system.intercept = intercept
        end = await (await runtime.start(layers(3, 4))).wait()
    assert (end.state, stage.starts) == ("SUCCEEDED", dict.fromkeys(end.nodes, 1))
    assert {"lose", "double"} <= set(faults)


async def test_a_run_that_keeps_crashing_waits_alone_until_it_is_resumed(app, store):
    stage, world, poisoned = Stage(app), World(), {"bad"}

    def midway():
        # Called while a run actor folds an ending, on the event loop or on the store's thread.
        for address in actors(world, "/bad/run") if poisoned else ():
            if address._scope is not None and address._actor._loaded:
                raise RuntimeError("poison")

    world.midway = midway
    stage.hold("held")
    async with perdure.Runtime(store, app, world=world) as runtime:
        good = await runtime.start(graph(node("held"), node("next", "held")))
        bad = await runtime.start(DIAMOND, id="bad")
        [cause] = (await bad.wait()).waiting
        assert (cause.code, cause.remedy) == ("restart_budget", "perdure resume bad")
        assert "poison" in cause.message
        stage.release("held")
        assert await good.result() == {"next": "next"}
        poisoned.clear()
        await bad.resume()
        assert await bad.result() == OUTPUT
    assert set(stage.starts.values()) == {1}


async def test_a_stalled_run_stays_waiting_across_a_restart(app, store):
    stage, world = Stage(app), World()
    world.midway = lambda: 1 / 0
    async with perdure.Runtime(store, app, world=world) as runtime:
        assert (await (await runtime.start(chain(2), id="r")).wait()).state == "WAITING"
    async with perdure.Runtime(store, app) as runtime:
        run = await runtime.start(chain(2), id="r")
        assert ((await run.wait()).state, stage.order) == ("WAITING", ["n0"])
        await run.resume()
        assert await run.result() == {"n1": "n1"}


@pytest.mark.parametrize("late", ["result", "failure"])
@pytest.mark.parametrize("second_has_ended", [False, True])
async def test_an_attempt_that_was_declared_dead_satisfies_nothing(app, store, late, second_has_ended):
    stage = Stage(app, name="after")
    stage.hold("first", "second")

    @app.action
    async def work(ctx: perdure.Context) -> str:
        return await stage.perform("first" if ctx.attempt == 1 else "second")

    if late == "failure":
        stage.failing.add("first")
    document = graph(node("A"), node("B", action="after", inputs={"a": {"node": "A"}}))
    async with perdure.Runtime(store, app) as slow:
        await slow.start(document, id="r")
        await stage.reached("first")
        # The owner is taken for dead, as when a lease runs out, while its body goes on.
        slow._engine.store.backend.let_go(slow._engine.scheduler.owner)
        [attempt] = slow._engine.scheduler.live["r"].attempts.values()
        attempt.cancel = lambda: None
        async with perdure.Runtime(store, app) as successor:
            run = await successor.get("r")
            await stage.reached("second")
            if second_has_ended:
                stage.release("second")
                await run.result()
            stage.release("first")
            await stage.ended["first"].wait()
            await (await slow.get("r")).snapshot()
            stage.release("second")
            assert await run.result() == {"B": {"B": {"a": "second"}}}
    async with perdure.Client(store) as client:
        end = await (await client.get("r")).snapshot()
    assert (end.state, end.nodes["A"].result, stage.starts["B"]) == ("SUCCEEDED", "second", 1)


async def test_no_body_starts_before_its_claim_has_committed(app, store):
    stage, world, early = Stage(app), World(), []

    async def around_commit(appends, commit):
        before = list(stage.order)
        await anyio.wait_all_tasks_blocked()
        early.extend(stage.order[len(before) :])
        saved.append(len(stage.order))
        return await commit()

    saved = []
    world.around_commit = around_commit
    async with perdure.Runtime(store, app, world=world) as runtime:
        await (await runtime.start(chain(3))).result()
        assert (early, saved) == ([], [0, 1, 2, 3])
