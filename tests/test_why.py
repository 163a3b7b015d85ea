"""`why` names what a node that has not ended is waiting for."""

import pytest
from patch_kit import Bench, graph, node, until

import perdure

pytestmark = pytest.mark.anyio


@pytest.fixture
def bench():
    return Bench()


async def test_only_the_groups_that_are_undecided_are_named(bench, store):
    bench.hold("slow")
    join = node("join", "quick", after=[{"rule": "ALL_TERMINAL", "nodes": ["slow"]}])
    async with perdure.Runtime(store, bench.app, grace_seconds=0) as runtime:
        run = await runtime.start(graph(node("quick"), node("slow"), join))
        await until(run, quick="SUCCEEDED")
        assert await run.why("join") == '"join" is PENDING: ALL_TERMINAL waits for "slow"'


async def test_a_map_counts_its_items(bench, store):
    bench.hold("m[1]")
    async with perdure.Runtime(store, bench.app, grace_seconds=0) as runtime:
        run = await runtime.start(graph(node("m", action="echo", for_each={"value": {"value": [0, 1]}})))
        await until(run, **{"m[0]": "SUCCEEDED"})
        assert await run.why("m") == '"m" is WAITING: 1 of its 2 items have not ended'


async def test_a_tainted_node_names_the_failure(bench, store):
    bench.failing.add("a")
    bench.app.repairer(lambda failure: None)
    async with perdure.Runtime(store, bench.app, limits=perdure.Limits(proposals=0)) as runtime:
        run = await runtime.start(graph(node("a"), node("b", "a")))
        await run.wait()
        assert await run.why("b") == '"b" is TAINTED: it waits for the repair of "a"'


async def test_a_ready_node_of_a_frozen_run_gives_the_remedy(store):
    async with perdure.Client(store) as client:
        run = await client.start(graph(node("a")))
        await client.freeze()
        assert await run.why("a") == '"a" is PENDING: the store is frozen; to go on: perdure unfreeze'


async def test_a_rerun_waits_for_the_undo(bench, store):
    async with perdure.Runtime(store, bench.app) as runtime:
        await (await runtime.start(graph(node("p", action="pay")), id="r")).result()
    async with perdure.Client(store) as client:
        run = await client.get("r")
        await run.rollback("p", effects="compensate")
        assert await run.why("p") == '"p" is PENDING: it waits for earlier effects to be undone'


async def test_a_follower_waits_for_the_merge(bench, store, tmp_path):
    bench.app.action(lambda: "edited", name="edit", kind="execute", effect=False)
    bench.app.action(bench.work.function, name="check", kind="verify")
    (folder := tmp_path / "work").mkdir()
    document = graph(node("e", action="edit"), node("v", action="check", after=["e"]), node("ship", "e"))
    async with perdure.Runtime(store, bench.app, grace_seconds=0) as runtime:
        run = await runtime.start(document, workspace=folder)
        await run.result()
        bench.hold("v")
        await run.rollback("e")
        await until(run, v="RUNNING")
        assert await run.why("ship") == '"ship" is PENDING: it waits for the workspace branch to be merged'
