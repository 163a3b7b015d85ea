"""Taint, the repairer, its budget, and the hand-over to a person."""

import subprocess
import sys
from pathlib import Path

import pytest
from patch_kit import Bench, add, facts, graph, node, patch, replace, rerun, states, until, update

import perdure

pytestmark = pytest.mark.anyio

CHAIN = graph(node("a"), node("b", "a"), node("c", "b"))


@pytest.fixture
def bench():
    bench = Bench()
    bench.failures, bench.failing = [], {"a"}

    @bench.app.repairer
    async def repair(failure):
        bench.failures.append(failure)
        await bench.enter(f"repair {failure.node}")
        return bench.answer(failure)

    bench.answer = lambda failure: failure.patch(replace(failure.node, node(f"new-{failure.node}")))
    return bench


@pytest.fixture
async def runtime(bench, store):
    async with perdure.Runtime(store, bench.app, grace_seconds=0) as runtime:
        yield runtime


async def test_descendants_are_tainted_while_other_branches_go_on(bench, runtime):
    bench.hold("repair a", "x")
    tidy = node("tidy", after=[{"rule": "ALL_TERMINAL", "nodes": ["a"]}])
    run = await runtime.start(graph(*CHAIN["nodes"], tidy, node("x"), node("y", "x"), fail_fast=True))
    await bench.entered["repair a"].wait()
    bench.release("x")
    now = await until(run, y="SUCCEEDED")
    assert [id for id, state in states(now).items() if state == "TAINTED"] == ["b", "c", "tidy"]
    bench.release("repair a")
    assert await run.result() == {"c": "c1(b1(new-a1))", "tidy": "tidy1", "y": "y1(x1)"}
    [failure] = bench.failures
    assert (failure.error.message, set(failure.tainted)) == ("410 Gone", {"b", "c", "tidy"})
    assert all(words in failure.describe() for words in ('"a"', "410 Gone", "base_revision 1"))
    assert set(bench.calls.values()) == {1}


async def test_overlapping_failures_each_hold_their_own_taint(bench, store):
    bench.failing.add("b")
    nodes = [node("a"), node("b"), node("A", "a"), node("both", "A", "b"), node("last", "both")]
    async with perdure.Runtime(store, bench.app, limits=perdure.Limits(proposals=0)) as runtime:
        run = await runtime.start(graph(*nodes))
        assert sorted(cause.node for cause in (await run.wait()).waiting) == ["a", "b"]
        await patch(run, replace("a", node("x")), add(node("late", "last")))
        now = states(await run.wait())
        assert [now[id] for id in ("A", "both", "last", "late")] == ["SUCCEEDED", *["TAINTED"] * 3]
        await patch(run, replace("b", node("y")))
        assert await run.result() == {"late": "late1(last1(both1(A1(x1),y1)))"}


def crash(failure):
    raise RuntimeError("the model is down")


@pytest.mark.parametrize(
    ("answer", "code"),
    [
        (lambda failure: failure.patch(update(node("a", "c"))), "cycle"),
        (lambda failure: {**failure.patch(rerun("a")), "base_revision": 9}, "stale_revision"),
        (lambda failure: failure.patch(add(node(f"x{failure.revision}"))), "not_repaired"),
        (lambda failure: failure.patch(rerun("a")), None),
        (lambda failure: "try harder", "bad_type"),
        (lambda failure: {"ops": float("nan")}, "bad_value"),
        (crash, "repairer_error"),
    ],
)
async def test_a_repairer_stops_at_three_and_a_person_finishes_the_run(bench, store, answer, code):
    bench.answer = answer
    async with perdure.Runtime(store, bench.app) as runtime:
        run = await runtime.start(CHAIN, id="r")
        assert [cause.code for cause in (await run.wait()).waiting] == ["repair"]
    async with perdure.Runtime(store, bench.app) as runtime:
        run = await runtime.get("r")
        await run.rollback("a")
        assert states(await run.wait())["c"] == "TAINTED"
        told = [[problem.code for problem in failure.problems] for failure in bench.failures]
        assert told == [[], *[[code] if code else []] * 2]
        assert all(str(problem) in bench.failures[2].describe() for problem in bench.failures[2].problems)
        await patch(run, replace("a", node("x")))
        assert (await run.result())["c"] == "c1(b1(x1))"


@pytest.mark.parametrize("fail_fast", [False, True])
async def test_none_lets_the_failure_take_its_course(bench, runtime, fail_fast):
    bench.answer = lambda failure: None
    now = await (await runtime.start({**CHAIN, "fail_fast": fail_fast})).wait()
    assert (now.state, states(now)["c"]) == ("FAILED", "CANCELLED" if fail_fast else "SKIPPED")
    assert len(bench.failures) == 1


async def test_a_forgiven_failure_is_not_repaired(bench, runtime):
    bench.failing.add("o")
    nodes = [
        node("a"),
        node("b"),
        node("j", inputs={"seen": {"first": ["a", "b"]}}),
        node("o", optional=True),
    ]
    assert await (await runtime.start(graph(*nodes))).result() == {"j": "j1(b1)"}
    assert not bench.failures


async def test_when_every_explorer_fails_one_repair_is_enough(bench, runtime):
    bench.app.action(name="look", kind="explore", retry=perdure.Retry(1))(bench.work.function)
    bench.failing.add("b")
    nodes = [node(id, action="look") for id in "ab"]
    run = await runtime.start(graph(*nodes, node("sum", inputs={"seen": {"successes": ["a", "b"]}})))
    result = await run.result()
    [failure] = bench.failures
    assert result == {"sum": f"sum1(new-{failure.node}1)"}


@pytest.mark.parametrize("mapped", [False, True])
@pytest.mark.parametrize(("wanted", "state"), [("draft3", "SUCCEEDED"), ("never", "WAITING")])
async def test_needs_repair_gives_a_bounded_loop(bench, runtime, wanted, state, mapped):
    @bench.app.action(kind="verify")
    async def check(seen: list[str], case=None):
        if seen != [wanted]:
            raise perdure.NeedsRepair("draft", "not good enough")

    bench.answer = lambda failure: failure.patch(rerun(failure.node))
    options = {"for_each": {"case": {"value": [1]}}} if mapped else {}
    verify = node("check", "draft", action="check", **options)
    run = await runtime.start(graph(node("draft"), verify, node("ship", "draft", after=["check"])))
    assert (await run.wait()).state == state
    assert (bench.calls["draft"], bench.calls["ship"]) == ((3, 1) if state == "SUCCEEDED" else (4, 0))
    assert {(failure.node, failure.raised_by[:5]) for failure in bench.failures} == {("draft", "check")}


async def test_a_failed_item_is_named_and_rerun_alone(bench, runtime):
    bench.failing.add("m[1]")
    bench.answer = lambda failure: bench.failing.clear() or failure.patch(rerun(failure.raised_by))
    run = await runtime.start(graph(node("m", action="echo", for_each={"value": {"value": [1, 2]}})))
    assert await run.result() == {"m": [1, 2]}
    assert (bench.calls["m[0]"], bench.calls["m[1]"]) == (1, 2)


async def test_a_proposal_that_displaces_an_effect_waits_for_a_person(bench, runtime):
    bench.answer = lambda failure: failure.patch(replace("a", node("x", action="pay")))
    run = await runtime.start(graph(node("a", action="pay"), node("b", "a")))
    now = await run.wait()
    assert ([cause.code for cause in now.waiting], now.revision, len(bench.failures)) == (["proposal"], 1, 1)
    await run.patch(await run.proposal(), effects="reuse")
    assert (await run.result(), bench.log) == ({"b": "b1(bill#1)"}, ["bill"])


@pytest.mark.parametrize(("granted", "state"), [(None, "WAITING"), ([], "WAITING"), (["bank"], "SUCCEEDED")])
async def test_a_repairer_has_only_the_runs_capabilities(bench, store, granted, state):
    bench.app.action(name="wire", capabilities=["bank"])(bench.work.function)
    bench.answer = lambda failure: failure.patch(replace("a", node("x", action="wire")))
    async with perdure.Runtime(store, bench.app) as runtime:
        run = await runtime.start(CHAIN, capabilities=granted)
        assert (await run.wait()).state == state
    assert bench.calls["x"] == (state == "SUCCEEDED")


async def test_a_person_overtakes_the_repairer_whose_answer_is_dropped(bench, runtime):
    bench.hold("repair a")
    run = await runtime.start(CHAIN)
    await bench.entered["repair a"].wait()
    await patch(run, update(node("b")), add(node("j", inputs={"seen": {"first": ["a", "b"]}})))
    await until(run, j="SUCCEEDED")
    bench.release("repair a")
    assert await run.result() == {"c": "c1(b1)", "j": "j1(b1)"}
    assert not await facts(run, "proposed")


def test_the_example_repairs_a_410_while_another_branch_runs_on(tmp_path):
    example = Path(__file__).parents[1] / "examples" / "repair.py"
    output = subprocess.run(
        [sys.executable, example], cwd=tmp_path, capture_output=True, text=True, check=True
    )
    assert "reviews is RUNNING" in output.stdout
    assert output.stdout.splitlines()[-1] == "revision 2: the kettle costs 24 and has 4.5 stars"
