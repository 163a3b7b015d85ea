"""Limits are reached and never passed, priority decides, and two runtimes never share a node."""

import random

import anyio
import pytest
from spine_stage import Stage, chain, committed, graph, node

import perdure

pytestmark = pytest.mark.anyio


def wide(prefix, count, **fields):
    return [node(f"{prefix}{index}", **fields) for index in range(count)]


async def running(run):
    return {id for id, node in (await run.snapshot()).nodes.items() if node.state == "RUNNING"}


@pytest.mark.parametrize(("options", "limit"), [({"concurrency": 3}, 3), ({}, 256)])
async def test_concurrency_is_reached_and_never_passed(app, store, options, limit):
    stage, nodes = Stage(app), wide("n", limit + 5)
    names = [node["id"] for node in nodes]
    stage.hold(*names)
    async with perdure.Runtime(store, app, **options) as runtime:
        run = await runtime.start(graph(*nodes))
        await stage.reached(*names[:limit])
        assert len(await running(run)) == limit
        stage.release(*names)
        await run.result()
    assert stage.most == limit


async def test_a_full_pool_holds_up_only_its_own_actions(app, store):
    free, pooled = Stage(app), Stage(app, name="pooled", pool="gpu")
    pooled.hold("p0", "p1")
    async with perdure.Runtime(store, app, concurrency=3, pools={"gpu": 2}) as runtime:
        run = await runtime.start(graph(*wide("p", 5, action="pooled", priority=1), *wide("f", 3)))
        await committed(run, "ended", "f2")
        assert await running(run) == {"p0", "p1"}
        pooled.release("p0", "p1")
        await run.result()
    assert (pooled.most, free.most) == (2, 1)


@pytest.mark.parametrize("seed", range(6))
async def test_limits_hold_across_runs_that_come_and_are_cancelled(app, seed):
    chance, sizes = random.Random(seed), {"a": 1, "b": 2, None: 3}
    now, most = dict.fromkeys(sizes, 0), dict.fromkeys(sizes, 0)

    def count(pools, change):
        for pool in pools:
            now[pool] += change
            most[pool] = max(most[pool], now[pool])

    for pool in sizes:

        async def body(pool=pool):
            count({pool, None}, 1)
            try:
                await anyio.sleep(chance.random() / 500)
            finally:
                count({pool, None}, -1)

        app.action(body, name=str(pool), pool=pool)
    last = Stage(app)
    async with perdure.Runtime(":memory:", app, concurrency=3, pools={"a": 1, "b": 2}) as runtime:
        runs = []
        for _ in range(8):
            nodes = [
                node(f"n{n}", action=str(chance.choice([*sizes])), priority=chance.randrange(3))
                for n in range(8)
            ]
            runs.append(
                await runtime.start(
                    graph(*nodes, node("never", action="work")) if len(runs) % 3 == 1 else graph(*nodes)
                )
            )
            last.hold("never")
            if len(runs) % 3 == 2:
                await runs[-1].cancel()
        assert [(await run.wait()).state for run in runs] == (["SUCCEEDED", "CANCELLED", "SUCCEEDED"] * 3)[:8]
        last.hold("z0", "z1", "z2")
        await runtime.start(graph(*wide("z", 3)))
        await last.reached("z0", "z1", "z2")  # no slot has leaked
        last.release("z0", "z1", "z2")
    assert all(most[pool] <= size for pool, size in sizes.items())


async def test_priority_decides_within_a_run(app, store):
    stage = Stage(app)
    nodes = [node(f"p{priority}", priority=priority) for priority in (0, 5, -1, 3)]
    async with perdure.Runtime(store, app, concurrency=1) as runtime:
        await (await runtime.start(graph(*nodes, node("child", "p5", priority=4)))).result()
    assert stage.order == ["p5", "child", "p3", "p0", "p-1"]


async def test_priority_decides_between_runs(app, store):
    stage = Stage(app)
    stage.hold("first")
    async with perdure.Runtime(store, app, concurrency=1) as runtime:
        runs = [await runtime.start(graph(node("first")))]
        for priorities in ((1, 4), (5, 2), (0, 3, 6)):
            runs.append(await runtime.start(graph(*(node(f"p{p}", priority=p) for p in priorities))))
        stage.release("first")
        for run in runs:
            await run.result()
    assert stage.order == ["first", "p6", "p5", "p4", "p3", "p2", "p1", "p0"]


async def test_an_urgent_chain_is_not_overtaken_between_its_nodes(app, store):
    stage = Stage(app)
    stage.hold("u0")
    urgent = graph(node("u0", priority=9), node("u1", "u0", priority=9), node("u2", "u1", priority=9))
    async with perdure.Runtime(store, app, concurrency=1) as runtime:
        runs = [await runtime.start(urgent), await runtime.start(graph(*wide("idle", 2)))]
        stage.release("u0")
        for run in runs:
            await run.result()
    assert stage.order == ["u0", "u1", "u2", "idle0", "idle1"]


async def test_a_wide_run_does_not_starve_a_later_one(app, store):
    stage = Stage(app)
    stage.hold("a0")
    async with perdure.Runtime(store, app, concurrency=1) as runtime:
        runs = [await runtime.start(graph(*wide("a", 30))), await runtime.start(graph(*wide("b", 3)))]
        stage.release("a0")
        for run in runs:
            await run.result()
    assert stage.order.index("b2") <= 7


@pytest.mark.parametrize(("attempts", "failures"), [(1, 9), (3, 9), (3, 2)])
async def test_retries_are_used_up_and_never_passed(app, store, attempts, failures):
    seen = []

    @app.action(retry=perdure.Retry(attempts, backoff_seconds=0.001))
    async def work(ctx: perdure.Context) -> None:
        seen.append(ctx.attempt)
        if len(seen) <= failures:
            raise OSError

    async with perdure.Runtime(store, app) as runtime:
        end = await (await runtime.start(chain(1))).wait()
    assert seen == list(range(1, attempts + 1))
    assert end.state == ("SUCCEEDED" if failures < attempts else "FAILED")


async def test_a_backoff_survives_a_restart_and_skip_cancels_it(app, store):
    stage = Stage(app, retry=perdure.Retry(2, backoff_seconds=3600))
    stage.failing.add("n0")
    async with perdure.Runtime(store, app) as runtime:
        await committed(await runtime.start(chain(2), id="r"), "erred", "n0")
    async with perdure.Runtime(store, app) as runtime:
        await (await runtime.start(graph(node("other")))).result()
        run = await runtime.get("r")
        assert "the next is due" in await run.why("n0")
        await run.skip("n0")
        end = await run.wait()
    assert (end.state, end.nodes["n1"].state, stage.order) == ("FAILED", "SKIPPED", ["n0", "other"])


async def test_a_timeout_fails_the_attempt_and_frees_its_slot(app, store):
    stage = Stage(app)

    @app.action(timeout=0.01, retry=perdure.Retry(2, backoff_seconds=0))
    async def hang() -> None:
        await anyio.sleep_forever()

    async with perdure.Runtime(store, app, concurrency=1) as runtime:
        end = await (await runtime.start(graph(node("H", action="hang"), node("A")))).wait()
    assert (end.nodes["H"].reason, end.nodes["H"].attempt, stage.order) == ("timeout", 2, ["A"])


async def test_a_second_runtime_leaves_a_running_node_alone(app, store):
    stage = Stage(app)
    stage.hold("n1")
    async with perdure.Runtime(store, app) as one:
        await one.start(chain(3), id="r")
        await stage.reached("n1")
        async with perdure.Runtime(store, app, sweep_seconds=0.001) as two:
            run = await two.start(chain(3), id="r")
            await (await two.start(graph(node("other")))).result()
            assert (await run.snapshot()).nodes["n1"].attempt == 1
            stage.release("n1")
            assert await run.result() == {"n2": "n2"}
    assert stage.starts == {"n0": 1, "n1": 1, "n2": 1, "other": 1}


async def test_two_runtimes_that_race_to_start_the_same_runs_run_each_node_once(app, store):
    stage = Stage(app)

    async def drive(runtime, id):
        await (await runtime.start(graph(node(f"{id}a"), node(f"{id}b", f"{id}a")), id=id)).result()

    async with (
        perdure.Runtime(store, app) as one,
        perdure.Runtime(store, app) as two,
        anyio.create_task_group() as tasks,
    ):
        for index in range(15):
            for runtime in (one, two, one):
                tasks.start_soon(drive, runtime, f"r{index}")
    assert (len(stage.starts), set(stage.starts.values())) == (30, {1})


@pytest.mark.parametrize("options", [{"concurrency": 0}, {"pools": {"gpu": 1.5}}, {"pools": {"cpu": 1}}])
async def test_sizes_that_cannot_work_are_refused(app, store, options):
    Stage(app, pool="gpu")
    with pytest.raises(perdure.UsageError, match="size"):
        async with perdure.Runtime(store, app, **options):
            pass
