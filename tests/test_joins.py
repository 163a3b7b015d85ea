"""Joins, independent branches and the run's verdict, as short stories."""

import pytest
from spine_stage import Stage, chain, committed, graph, group, node, states, when

import perdure

pytestmark = pytest.mark.anyio


@pytest.fixture
def stage(app):
    return Stage(app)


@pytest.mark.parametrize("order", ["A B1 B2", "B1 A B2", "B1 B2 A"])
async def test_an_uneven_join_runs_once_with_both_results(app, store, stage, order):
    stage.hold("A", "B1", "B2")
    join = node("J", inputs={"both": {"all": ["A", "B2"]}})
    async with perdure.Runtime(store, app) as runtime:
        run = await runtime.start(graph(node("S"), node("A", "S"), node("B1", "S"), node("B2", "B1"), join))
        for name in order.split():
            assert (await run.snapshot()).nodes["J"].state == "PENDING"
            stage.release(name)
            await committed(run, "ended", name)
        assert await run.result() == {"J": {"J": {"both": ["A", "B2"]}}}
    assert set(stage.starts.values()) == {1}


def routed(rule):
    def picked(value):
        return when({"node": "R", "op": "==", "value": value})

    branches = node("A", picked("R")), node("B", picked("other"))
    return graph(node("R"), *branches, node("J", group(rule, "A", "B")), node("D", "J"))


async def test_a_branch_not_taken_does_not_hold_up_all_terminal(app, store, stage):
    async with perdure.Runtime(store, app) as runtime:
        end = await (await runtime.start(routed("ALL_TERMINAL"))).wait()
    assert (end.state, end.nodes["B"].state, end.nodes["B"].reason) == (
        "SUCCEEDED",
        "SKIPPED",
        "condition_false",
    )
    assert stage.order == ["R", "A", "J", "D"]


async def test_a_branch_not_taken_skips_all_success_and_is_named(app, store, stage):
    async with perdure.Runtime(store, app) as runtime:
        run = await runtime.start(routed("ALL_SUCCESS"))
        end = await run.wait()
        for id in "JD":
            assert (end.nodes[id].state, end.nodes[id].reason) == ("SKIPPED", "upstream_skipped")
            assert '"B"' in await run.why(id)
    assert (end.state, stage.order) == ("SUCCEEDED", ["R", "A"])


@pytest.mark.parametrize("count", [0, 1, 5])
async def test_a_join_waits_for_the_workers_that_a_planner_adds(app, store, stage, count):
    @app.action
    async def plan() -> list[int]:
        await stage.perform("P")
        return list(range(count))

    stage.hold("P")
    workers = node("W", for_each={"n": {"node": "P"}})
    document = graph(node("P", action="plan"), workers, node("J", inputs={"all": {"node": "W"}}))
    async with perdure.Runtime(store, app) as runtime:
        run = await runtime.start(document)
        await stage.reached("P")
        assert states(await run.snapshot()) == {"P": "RUNNING", "W": "PENDING", "J": "PENDING"}
        stage.release("P")
        assert (await run.result())["J"] == {"J": {"all": [{f"W[{n}]": {"n": n}} for n in range(count)]}}
    assert stage.starts["J"] == 1


async def test_the_first_success_wins_for_good(app, store, stage):
    stage.hold("held", "last")
    join = node("J", inputs={"winner": {"first": ["held", "fast"]}})
    async with perdure.Runtime(store, app, grace_seconds=0) as runtime:
        run = await runtime.start(graph(node("held"), node("fast"), join, node("last")), id="r")
        await committed(run, "ended", "J")
        assert (await run.snapshot()).nodes["held"].state == "RUNNING"
        stage.release("held")
        await committed(run, "ended", "held")
    stage.release("last")
    async with perdure.Runtime(store, app) as runtime:
        assert (await (await runtime.get("r")).result())["J"] == {"J": {"winner": "fast"}}
    assert stage.starts["J"] == 1


async def test_cancel_rest_stops_only_the_losers_that_nothing_else_needs(app, store, stage):
    stage.hold("fast", "loser", "needed", "output")
    racers = ["fast", "loser", "needed", "output"]
    join = node("J", group("ANY_SUCCESS", *racers, cancel_rest=True))
    document = graph(*map(node, racers), join, node("K", "needed"), output={"node": "output"})
    async with perdure.Runtime(store, app) as runtime:
        run = await runtime.start(document)
        await stage.reached(*racers)
        stage.release("fast")
        await stage.ended["loser"].wait()
        stage.release("needed", "output")
        assert await run.result() == "output"
        end = await run.snapshot()
    assert {id: n.reason for id, n in end.nodes.items() if n.state != "SUCCEEDED"} == {"loser": "cancel_rest"}


async def test_with_choose_arrival_order_decides_nothing(app, store, stage):
    join = node("J", group("ANY_SUCCESS", "A", "B", choose=True), inputs={"x": {"first": ["A", "B"]}})
    async with perdure.Runtime(store, app) as runtime:
        run = await runtime.start(graph(node("A"), node("B"), join))
        assert [cause.code for cause in (await run.wait()).waiting] == ["choice"]
        await run.choose("J", "B")
        assert await run.result() == {"J": {"J": {"x": "B"}}}


async def test_a_cleanup_runs_and_hides_nothing(app, store, stage):
    stage.failing.add("work")
    document = graph(node("setup"), node("work", "setup"), node("cleanup", group("ALL_TERMINAL", "work")))
    async with perdure.Runtime(store, app) as runtime:
        with pytest.raises(perdure.RunFailed, match="work broke"):
            await (await runtime.start(document)).result()
    assert stage.order == ["setup", "work", "cleanup"]


async def test_a_negated_comparison_never_passes_because_its_parent_failed(app, store, stage):
    stage.failing.add("risk")
    safe = when({"not": {"node": "risk", "path": "score", "op": ">", "value": 0.8}})
    async with perdure.Runtime(store, app) as runtime:
        end = await (
            await runtime.start(graph(node("risk"), node("ship", safe), node("tell", "ship")))
        ).wait()
    assert [node.reason for node in end.nodes.values()] == ["error", "upstream_failed", "upstream_failed"]


async def test_a_missing_path_fails_the_node_and_is_named(app, store, stage):
    document = graph(node("A"), node("B", when({"node": "A", "path": "score", "op": ">", "value": 1})))
    async with perdure.Runtime(store, app) as runtime:
        with pytest.raises(perdure.RunFailed, match=r'bad_condition.*"A".*"score"'):
            await (await runtime.start(document)).result()


async def test_a_condition_reads_a_large_result_also_after_a_restart(app, store, stage):
    @app.action
    async def large() -> dict[str, str]:
        return {"pad": "x" * 5000, "verdict": "go"}

    stage.hold("held")
    stage.failing.add("held")
    go = {"node": "L", "path": "verdict", "op": "==", "value": "go"}
    both = when({"all": [go, {"node": "held", "op": "==", "value": "held"}]})
    document = graph(
        node("L", action="large"), node("held", optional=True), node("A", when(go)), node("B", both)
    )
    async with perdure.Runtime(store, app, grace_seconds=0) as runtime:
        await committed(await runtime.start(document, id="r"), "ended", "A")
    stage.release("held")
    async with perdure.Runtime(store, app) as runtime:
        with pytest.raises(perdure.RunFailed, match='"B" is SKIPPED'):
            await (await runtime.get("r")).result()


async def test_fail_fast_waits_until_forgiveness_is_impossible(app, store, stage):
    stage.hold("B", "other")
    stage.failing.update("AB")
    nodes = node("A"), node("B"), node("J", group("ANY_SUCCESS", "A", "B")), node("other")
    async with perdure.Runtime(store, app) as runtime:
        run = await runtime.start(graph(*nodes, fail_fast=True))
        await committed(run, "ended", "A")
        assert (await run.snapshot()).nodes["other"].state == "RUNNING"
        stage.release("B")
        end = await run.wait()
    assert (end.state, end.nodes["other"].reason) == ("FAILED", "fail_fast")


async def test_a_slow_branch_holds_up_no_other(app, store, stage):
    stage.hold("slow")
    async with perdure.Runtime(store, app) as runtime:
        run = await runtime.start(
            graph(node("S"), node("fast", "S"), node("next", "fast"), node("slow", "S"))
        )
        await committed(run, "ended", "next")
        stage.release("slow")
        assert await run.result() == {"next": "next", "slow": "slow"}


async def test_an_open_question_holds_no_slot(app, store, stage):
    @app.action
    async def ask(ctx: perdure.Context) -> bool:
        return await ctx.ask("ok", "go on?", returns=bool)

    branch = node("B1", "S"), node("B2", "B1"), node("B3", "B2")
    async with perdure.Runtime(store, app, concurrency=1) as runtime:
        run = await runtime.start(graph(node("S"), node("ask", "S", action="ask", priority=1), *branch))
        now = await run.wait()
    assert (now.state, now.nodes["ask"].state, now.nodes["B3"].state) == ("WAITING", "WAITING", "SUCCEEDED")


async def test_a_chain_costs_one_commit_for_each_node(app, store, stage):
    async def commits(length):
        async with perdure.Runtime(store, app, sweep_seconds=1000) as runtime:
            await (await runtime.start(chain(length))).result()
            return (await runtime.metrics())["commits"]

    assert [await commits(length) for length in (1, 10, 60)] == [2, 11, 61]  # one more, to create the run
