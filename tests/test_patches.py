"""Patches and rollbacks: what runs again, what is kept, and what is refused."""

import sqlite3
import threading
from contextlib import closing

import anyio
import pytest
from patch_kit import (
    Bench,
    add,
    document,
    facts,
    graph,
    node,
    patch,
    remove,
    replace,
    rerun,
    states,
    until,
    update,
)

import perdure

pytestmark = pytest.mark.anyio

DIAMOND = graph(node("a"), node("A", "a"), node("b"), node("B", "b"), node("join", "A", "B"))


@pytest.fixture
def bench():
    return Bench()


@pytest.fixture
async def runtime(bench, store):
    async with perdure.Runtime(store, bench.app, grace_seconds=0) as runtime:
        yield runtime


async def finished(runtime, graph, **options):
    run = await runtime.start(graph, **options)
    await run.wait()
    return run


def race(id, *parents, **options):
    group = {"rule": "ANY_SUCCESS", "nodes": list(parents), **options}
    return node(id, inputs={"seen": {"first": list(parents)}}, after=[group])


async def test_after_a_replace_every_descendant_runs_once_and_other_bodies_run_on(bench, runtime):
    bench.hold("old", "other")
    nodes = [node("top"), node("old", "top"), node("c", "old"), node("d", "c"), node("e", "d", "old")]
    run = await runtime.start(graph(*nodes, node("other")))
    await bench.entered["old"].wait()
    change = await patch(run, replace("old", node("x"), node("y", "x")))
    assert (change.revision, change.generation) == (2, 2)
    assert (change.added, change.removed, change.cancelled) == (["x", "y"], ["old"], ["old"])
    assert change.kept == ["top", "c", "d", "e", "other"]
    now = await until(run, e="SUCCEEDED")
    assert (now.nodes["other"].state, now.nodes["x"].parents) == ("RUNNING", ("top",))
    bench.release("other")
    assert await run.result() == {"e": "e1(d1(c1(y1(x1))),y1(x1))", "other": "other1"}
    assert set(bench.calls.values()) == {1}


async def test_a_rollback_reruns_three_nodes_and_the_old_revision_stays_readable(bench, runtime):
    run = await finished(runtime, DIAMOND)
    before = await run.snapshot()
    plan = await run.rollback("a", dry_run=True)
    assert await run.snapshot() == before
    change = await run.rollback("a")
    assert (change.rerun, change.kept) == (plan.rerun, plan.kept) == (["a", "A", "join"], ["b", "B"])
    assert await run.result() == {"join": "join2(A2(a2),B1(b1))"}
    assert (await run.snapshot(revision=1)).nodes == before.nodes
    await patch(run, remove("join"))
    assert await run.result() == {"A": "A2(a2)", "B": "B1(b1)"}
    assert [len((await run.graph(revision=number))["nodes"]) for number in (1, 2, 3)] == [5, 5, 4]


async def test_a_rollback_after_spent_retries_calls_only_what_failed_and_what_follows(bench, runtime):
    bench.app.action(name="flaky", retry=perdure.Retry(2, backoff_seconds=0))(bench.work.function)
    bench.failing.add("s1")
    run = await finished(runtime, graph(node("s0"), node("s1", "s0", action="flaky"), node("s2", "s1")))
    assert bench.calls == {"s0": 1, "s1": 2}
    bench.failing.clear()
    await run.rollback("s1")
    assert (await run.wait()).nodes["s1"].attempt == 1
    assert bench.calls == {"s0": 1, "s1": 3, "s2": 1}


async def test_a_client_changes_one_setting_and_ten_results_are_reused(bench, runtime, store):
    @bench.app.action
    async def total(seen: list[str], strict: bool):
        if strict:
            raise ValueError
        return len(seen)

    def reducer(strict):
        return node("r", *workers, action="total", inputs={"strict": {"value": strict}})

    workers = [f"w{number}" for number in range(10)]
    run = await finished(runtime, graph(*map(node, workers), reducer(True)))
    async with perdure.Client(store) as client:
        theirs = await client.get(run.id)
        with pytest.raises(perdure.InvalidGraph, match='did you mean "work"'):
            await patch(theirs, add(node("x", action="wrok")))
    change = await patch(run, update(*map(node, workers), reducer(False)))
    assert change.rerun == ["r"]
    assert await run.result() == {"r": 10}
    assert set(bench.calls.values()) == {1}


async def test_a_patch_from_a_client_reaches_a_live_run_and_spares_its_other_bodies(bench, runtime, store):
    bench.hold("a", "b")
    run = await runtime.start(DIAMOND)
    await until(run, a="RUNNING", b="RUNNING")
    async with perdure.Client(store) as client:
        await patch(await client.get(run.id), replace("a", node("x")))
    await until(run, A="SUCCEEDED")
    bench.release("b")
    assert await run.result() == {"join": "join1(A1(x1),B1(b1))"}


@pytest.mark.parametrize("count", [0, 2, 30])
async def test_a_planner_adds_workers_before_its_report(bench, runtime, count):
    workers = [f"w{number}" for number in range(count)]

    @bench.app.action
    async def plan(ctx: perdure.Context):
        await bench.enter("plan")
        seen = {"all": workers} if workers else {"value": []}
        report = node("report", action="echo", inputs={"value": seen}, after=["plan"])
        await patch(
            await runtime.get(ctx.run_id), add(*(node(id, after=["plan"]) for id in workers)), update(report)
        )

    run = await runtime.start(graph(node("plan", action="plan"), node("report", after=["plan"])))
    assert await run.result() == {"report": [f"{id}1" for id in workers]}
    assert set(bench.calls.values()) == {1}


async def test_a_rolled_back_question_step_and_answer_are_gone_and_a_siblings_are_carried(bench, runtime):
    @bench.app.action
    async def approve(ctx: perdure.Context, seen=None):
        await ctx.step("read", bench.enter, f"step {ctx.node_id}")
        return await ctx.ask("ok", "send it?", returns=str)

    async def questions():
        return {question.node: question.id for question in (await run.wait()).questions}

    nodes = [node("draft"), node("ok", "draft", action="approve"), node("send", "ok")]
    run = await runtime.start(graph(*nodes, node("other", action="approve")))
    first = await questions()
    await run.answer(first["ok"], "no")
    await run.wait()
    await run.rollback("draft")
    second = await questions()
    await run.rollback("draft")
    third = await questions()
    assert len({first["ok"], second["ok"], third["ok"]}) == 3
    for old in (first, second):
        with pytest.raises(perdure.TooLate):
            await run.answer(old["ok"], "no")
    await run.answer(third["ok"], "yes")
    await run.answer(first["other"], "kept")
    assert await run.result() == {"send": "send2(yes)", "other": "kept"}
    assert (bench.calls["step ok"], bench.calls["step other"]) == (3, 1)


@pytest.mark.parametrize("action", ["stubborn", "threaded"])
async def test_a_late_result_is_history_and_satisfies_nothing(bench, runtime, action):
    go, began, answers = threading.Event(), threading.Event(), iter(["late", "fresh"])

    @bench.app.action
    def threaded():
        began.set()
        go.wait(60)
        return next(answers)

    @bench.app.action
    async def stubborn():
        with anyio.CancelScope(shield=True):
            return await anyio.to_thread.run_sync(threaded)

    run = await runtime.start(graph(node("a", action=action), node("b", "a")))
    await anyio.to_thread.run_sync(began.wait)
    assert (await run.rollback("a")).cancelled == ["a"]
    await run.snapshot()
    go.set()
    assert await run.result() == {"b": "b1(fresh)"}
    assert [event.data["result"] for event in await facts(run, "late")] == ["late"]


@pytest.mark.parametrize(
    ("code", "ops"),
    [
        ("cycle", [update(node("a", "join"))]),
        ("cycle", [update(node("a", "a"))]),
        ("cycle", [add(node("x", "y"), node("y", "x"))]),
        ("cycle", [replace("a", node("x", "join"), node("y", "x"))]),
        ("cycle", [add(node("x", "B")), update(node("a", "x"), node("b", "A"))]),
        ("unknown_node", [remove("A")]),
        ("unknown_node", [add(node("x", "nobody"))]),
        ("unknown_node", [add(node("x", "join")), remove("join")]),
        ("unknown_node", [update(node("x"))]),
        ("unknown_node", [rerun("jion")]),
        ("unknown_node", [{**replace("a", node("x")), "exit": "b"}]),
        ("duplicate_id", [add(node("a"))]),
        ("duplicate_id", [replace("a", node("b"))]),
        ("unknown_action", [add(node("x", action="nothing"))]),
        ("bad_arguments", [add(node("x", action="echo"))]),
        ("too_large", [add(*(node(f"x{number}") for number in range(5)))]),
        ("too_large", [add(*(node(id, "a", "A", "b", "B") for id in "xy"))]),
        ("forbidden", [add(node("x", action="wire"))]),
        ("forbidden", [update(node("b", action="wire"))]),
        ("unknown_field", [add(node("x", kind="explore"))]),
        ("bad_kind", [update(node("a", action="tidy"))]),
        ("bad_kind", [add(node("x", action="tidy"), node("y", action="tidy"))]),
        ("bad_value", [{"op": "rename"}]),
        ("bad_type", [remove(7)]),
        ("missing_field", [{"node": "a"}]),
    ],
)
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_bad_patch_is_refused_whole(bench, code, ops):
    bench.app.action(name="wire", capabilities=["bank"])(bench.work.function)
    bench.app.action(name="tidy", kind="finalize")(bench.work.function)
    async with perdure.Runtime(":memory:", bench.app, limits=perdure.Limits(nodes=10, edges=10)) as runtime:
        run = await finished(runtime, DIAMOND, capabilities=["web"])
        before = await run.snapshot()
        with pytest.raises(perdure.InvalidGraph) as refusal:
            await patch(run, add(node("fine")), *ops)
        assert {problem.code for problem in refusal.value.problems} == {code}
        assert await run.snapshot() == before


async def test_the_pair_the_last_node_and_the_output_are_guarded(bench, runtime):
    bench.hold("a")
    run = await runtime.start(graph(node("a"), output={"node": "a"}))
    await run.cancel()
    with pytest.raises(perdure.StaleRevision) as stale:
        await run.patch(document(rerun("a")))
    assert (stale.value.revision, stale.value.generation) == (1, 2)
    with pytest.raises(perdure.InvalidGraph) as refusal:
        await patch(run, remove("a"))
    assert [problem.code for problem in refusal.value.problems] == ["empty_graph", "unknown_node"]
    with pytest.raises(perdure.InvalidGraph, match="effects"):
        await run.patch({**document(rerun("a"), generation=2), "effects": "repeat"})
    with pytest.raises(perdure.UsageError):
        await run.rollback("a", effects="ignore")
    await patch(run, replace("a", node("x")))
    assert await run.result() == "x1"


async def test_a_constrained_graph_stays_constrained(bench, runtime):
    for kind in ("execute", "verify", "finalize"):
        bench.app.action(name=kind, kind=kind)(bench.work.function)
    nodes = [node("e", action="execute"), node("v", "e", action="verify"), node("f", action="finalize")]
    run = await finished(runtime, graph(*nodes, constrained=True))
    for ops in ([remove("v")], [remove("f")], [add(node("x"))], [add(node("x", "f", action="verify"))]):
        with pytest.raises(perdure.InvalidGraph):
            await patch(run, *ops)


async def test_finalize_runs_again_after_any_change_and_last(bench, runtime):
    bench.app.action(name="tidy", kind="finalize")(bench.work.function)
    run = await finished(runtime, graph(node("a"), node("end", action="tidy")))
    bench.hold("x")
    assert (await patch(run, add(node("x")))).rerun == ["end"]
    assert (await until(run, x="RUNNING")).nodes["end"].state == "PENDING"
    await patch(run, replace("end", node("last", action="tidy")))
    bench.release("x")
    assert await run.result() == {"a": "a1", "x": "x1", "last": "last1"}
    await patch(run, update(node("last")))
    await run.wait()
    assert (await run.rollback("a")).rerun == ["a"]


async def test_conditions_and_groups_follow_a_replace_but_literals_do_not(runtime):
    def when(op):
        condition = {"any": [{"node": "a", "op": op, "value": "a"}, {"node": "a", "state": ["FAILED"]}]}
        return [{"rule": "PREDICATE", "when": condition}]

    def says(id, value, **fields):
        return node(id, action="echo", inputs={"value": {"value": value}}, **fields)

    nodes = [says("a", "a"), says("same", "a", after=when("==")), says("other", "a", after=when("!="))]
    run = await finished(runtime, graph(*nodes))
    assert await run.result() == {"same": "a"}
    await patch(run, replace("a", says("x", "large" * 10_000)))
    assert await run.result() == {"other": "a"}
    await patch(run, replace("same", node("y")))
    assert (await run.wait()).nodes["y"].reason == "condition_false"


async def test_a_rolled_back_winner_is_not_bound_again(bench, runtime):
    bench.hold("b")
    run = await runtime.start(graph(node("a"), node("b"), race("j", "a", "b")))
    await until(run, j="SUCCEEDED")
    bench.release("b")
    assert await run.result() == {"j": "j1(a1)"}
    await run.rollback("j")
    assert await run.result() == {"j": "j2(a1)"}
    await run.rollback("a")
    assert await run.result() == {"j": "j3(b1)"}


async def test_a_decided_group_of_an_unstarted_node_is_decided_again(bench, runtime):
    bench.hold("b")
    run = await runtime.start(graph(node("a"), node("b"), {**race("j", "a"), "after": ["b"]}))
    await until(run, a="SUCCEEDED")
    bench.hold("a")
    await run.rollback("a")
    bench.release("b")
    assert (await until(run, b="SUCCEEDED")).nodes["j"].state == "PENDING"
    bench.release("a")
    assert await run.result() == {"j": "j1(a2)"}


@pytest.mark.parametrize(
    ("op", "result"), [(rerun("a"), {"j": "j2(b2)"}), (remove("j"), {"a": "a1", "b": "b2"})]
)
async def test_a_cancelled_loser_gets_its_turn_when_the_race_is_taken_back(bench, runtime, op, result):
    bench.hold("a", "b")
    run = await runtime.start(graph(node("a"), node("b"), race("j", "a", "b", cancel_rest=True)))
    await bench.entered["b"].wait()
    bench.release("a")
    assert (await run.wait()).nodes["b"].reason == "cancel_rest"
    assert (await run.rollback("j", dry_run=True)).rerun == ["j"]
    bench.release("b")
    bench.failing.add("a")
    await patch(run, op)
    assert await run.result() == result


async def test_rolling_back_a_failure_restarts_what_fail_fast_cancelled(bench, runtime):
    bench.hold("a", "b")
    bench.failing.add("a")
    run = await runtime.start({**DIAMOND, "fail_fast": True})
    await bench.entered["b"].wait()
    bench.release("a")
    assert (await run.wait()).nodes["b"].reason == "fail_fast"
    bench.failing.clear()
    bench.release("b")
    await run.rollback("a")
    assert await run.result() == {"join": "join1(A1(a2),B1(b2))"}


async def test_reopening_a_cancelled_run_restarts_only_what_is_named(bench, runtime):
    bench.hold("a", "b")
    run = await runtime.start(DIAMOND)
    await bench.entered["b"].wait()
    await run.cancel()
    bench.release("a", "b")
    await run.rollback("a")
    now = await run.wait()
    assert (now.state, states(now)["A"], states(now)["b"]) == ("FAILED", "SUCCEEDED", "CANCELLED")
    await run.rollback("b")
    assert await run.result() == {"join": "join1(A1(a2),B1(b2))"}


async def test_a_deploy_reruns_nothing_until_a_patch_names_the_node(bench, store):
    async with perdure.Runtime(store, bench.app) as runtime:
        await finished(runtime, DIAMOND, id="r")
    newer = perdure.App()
    newer.action(name="work", version="2")(bench.work.function)
    async with perdure.Runtime(store, newer) as runtime:
        run = await runtime.get("r")
        assert (await patch(run, add(node("x")))).rerun == []
        assert (await patch(run, update(node("B", "b")))).rerun == ["B", "join"]
        await run.wait()
        assert (await patch(run, update(node("B", "b"), node("join", "A", "B")))).rerun == []


async def test_a_patch_stores_only_the_change(bench, runtime, store):
    def stored_bytes():
        with closing(sqlite3.connect(store)) as database:
            sizes = "(SELECT total(length(facts)) FROM commits) + (SELECT total(length(data)) FROM blobs)"
            return database.execute(f"SELECT {sizes}").fetchone()[0]

    bench.hold("n0")
    run = await runtime.start(graph(node("n0"), *(node(f"n{i + 1}", f"n{i}") for i in range(2000))))
    before = stored_bytes()
    await patch(run, replace("n1000", node("x"), node("y", "x"), node("z", "y")))
    assert stored_bytes() - before < 2000


# Maps


def each(id, source, action="echo", parameter="value", **fields):
    return node(id, action=action, for_each={parameter: source}, **fields)


@pytest.mark.parametrize("values", [[], [3, 1, 3], [[1, [2]], {"a": []}, None, "large" * 10_000]])
async def test_a_map_lists_its_items_results_in_order(bench, runtime, values):
    bench.hold("m[0]")
    run = await runtime.start(graph(each("m", {"input": ""}), each("n", {"node": "m"})), values)
    await until(run, **{f"m[{index}]": "SUCCEEDED" for index in range(1, len(values))})
    bench.release("m[0]")
    assert await run.result() == {"n": values}
    assert (await run.snapshot()).revision == 1
    await run.rollback("m")
    assert await run.result() == {"n": values}
    assert list(bench.calls.values()) == [2] * 2 * len(values)


async def test_one_failed_item_is_rerun_alone(bench, runtime):
    bench.failing.add("m[1]")
    run = await finished(
        runtime,
        graph(
            each("m", {"value": list("xyz")}), node("r", "m", action="echo", inputs={"value": {"node": "m"}})
        ),
    )
    assert (await run.snapshot()).nodes["m"].reason == "item_failed"
    with pytest.raises(perdure.InvalidGraph, match="can only be rerun"):
        await patch(run, remove("m[1]"))
    with pytest.raises(perdure.InvalidGraph, match="unknown node"):
        await patch(run, add(node("x", "m[1]")))
    bench.failing.clear()
    assert (await run.rollback("m[1]")).rerun == ["m[1]", "m", "r"]
    assert await run.result() == {"r": list("xyz")}
    assert bench.calls == {"m[0]": 1, "m[1]": 2, "m[2]": 1, "r": 1}


async def test_under_fail_fast_cancelled_items_come_back_with_the_failed_one(bench, runtime):
    bench.hold("m[1]", "m[2]")
    bench.failing.add("m[1]")
    run = await runtime.start(graph(each("m", {"value": list("xyz")}), fail_fast=True))
    await until(run, **{"m[0]": "SUCCEEDED"})
    bench.release("m[1]")
    assert states(await run.wait())["m[2]"] == "CANCELLED"
    bench.failing.clear()
    bench.release("m[2]")
    await run.rollback("m[1]")
    assert await run.result() == {"m": list("xyz")}
    assert bench.calls["m[0]"] == 1


async def test_a_running_map_is_replaced_by_a_shorter_one(bench, runtime):
    bench.hold("m[2]")
    run = await runtime.start(graph(each("m", {"value": list("xyz")}), each("n", {"node": "m"})))
    await bench.entered["m[2]"].wait()
    source = node("list", action="echo", inputs={"value": {"value": ["w"]}})
    assert "m[2]" in (await patch(run, replace("m", source, each("k", {"node": "list"})))).cancelled
    assert await run.result() == {"n": ["w"]}
    assert set((await run.snapshot()).nodes) == {"list", "k", "k[0]", "n", "n[0]"}


@pytest.mark.parametrize(("values", "reason"), [("text", "bad_input"), ([0] * 5, "too_large")])
async def test_a_map_over_no_list_or_too_long_a_list_fails(bench, values, reason):
    async with perdure.Runtime(":memory:", bench.app, limits=perdure.Limits(nodes=5)) as runtime:
        run = await runtime.start(graph(each("m", {"input": ""})), values)
        assert (await run.wait()).nodes["m"].reason == reason
        assert not bench.calls


async def test_a_document_that_is_no_patch_is_refused(runtime):
    run = await finished(runtime, DIAMOND)
    for junk in (
        [],
        document(),
        {"base_revision": 1, "expected_generation": 1},
        document(rerun("a"), revision=1.0),
    ):
        with pytest.raises(perdure.InvalidGraph):
            await run.patch(junk)


async def test_a_client_with_no_known_actions_leaves_capabilities_to_the_claim(bench, store):
    bench.app.action(name="wire", capabilities=["bank"])(bench.work.function)
    async with perdure.Client(store) as client:
        run = await client.start(graph(node("a")), id="r", capabilities=[])
        await patch(run, add(node("x", action="wire")))
    async with perdure.Runtime(store, bench.app) as runtime:
        assert (await (await runtime.get("r")).wait()).nodes["x"].reason == "forbidden"
    assert bench.calls == {"a": 1}
