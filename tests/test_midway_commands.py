"""Commands and endings that meet a node halfway: queued, mapped, held for repair or between two attempts."""

import anyio
import pytest
from patch_kit import Bench, document, facts, graph, node, patch, replace, rerun, states, until, update

import perdure

pytestmark = pytest.mark.anyio


@pytest.fixture
def bench():
    return Bench()


async def test_a_map_that_loses_a_race_cancels_the_items_that_have_not_ended(bench, store):
    bench.hold("m[1]", "quick")
    mapped = node("m", action="echo", for_each={"value": {"value": [0, 1]}})
    race = node("race", after=[{"rule": "ANY_SUCCESS", "nodes": ["m", "quick"], "cancel_rest": True}])
    async with perdure.Runtime(store, bench.app) as runtime:
        run = await runtime.start(graph(mapped, node("quick"), race))
        await until(run, **{"m[0]": "SUCCEEDED"})
        bench.release("quick")
        end = await run.wait()
    assert end.state == "SUCCEEDED"
    assert [states(end)[id] for id in ("m", "m[0]", "m[1]")] == ["CANCELLED", "SUCCEEDED", "CANCELLED"]


async def test_a_queued_node_that_is_given_another_action_joins_that_actions_pool(bench, store):
    bench.app.action(bench.work.function, name="pooled", pool="one")
    bench.hold("holder", "filler")
    nodes = node("holder", action="pooled"), node("filler"), node("queued"), node("last")
    async with perdure.Runtime(store, bench.app, concurrency=2, pools={"one": 1}) as runtime:
        run = await runtime.start(graph(*nodes))
        await patch(run, update(node("queued", action="pooled")))
        bench.release("filler")
        assert (await until(run, last="SUCCEEDED")).nodes["queued"].state == "PENDING"
        bench.release("holder")
        assert (await run.result())["queued"] == "queued1"


async def test_a_patch_whose_ops_are_no_list_is_refused(store):
    async with perdure.Client(store) as client:
        run = await client.start(graph(node("a")))
        with pytest.raises(perdure.InvalidGraph) as caught:
            await run.patch({**document(), "ops": rerun("a")})
    assert [(problem.code, problem.path) for problem in caught.value.problems] == [("bad_type", "ops")]


async def test_the_receipt_of_a_whole_body_is_not_reused_for_another_action(app, store):
    app.action(lambda: "mailed", name="mail", effect=True)
    app.action(lambda: "faxed", name="fax", effect=True)
    async with perdure.Runtime(store, app) as runtime:
        run = await runtime.start(graph(node("a", action="mail")))
        await run.result()
        await patch(run, replace("a", node("b", action="fax")), effects="reuse")
        assert await run.result() == {"b": "faxed"}


async def test_a_large_answer_may_be_given_again_but_not_changed(app, store):
    @app.action
    async def work(ctx: perdure.Context) -> int:
        return len(await ctx.ask("text", "?"))

    async with perdure.Runtime(store, app) as runtime:
        run = await runtime.start(graph(node("a")))
        [question] = (await run.wait()).questions
        for _ in range(2):
            await run.answer(question.id, "x" * 2000)
        with pytest.raises(perdure.TooLate, match="another answer"):
            await run.answer(question.id, "y" * 3000)
        assert await run.result() == {"a": 2000}


async def test_a_run_that_is_cancelled_under_repair_holds_nothing_any_more(bench, store):
    bench.failing.add("a")
    bench.app.repairer(lambda failure: None)
    async with perdure.Runtime(store, bench.app, limits=perdure.Limits(proposals=0)) as runtime:
        run = await runtime.start(graph(node("a"), node("b", "a")))
        await run.wait()
        assert "held for repair" in await run.why("a")
        await run.cancel()
        assert "held for repair" not in await run.why("a")
        assert states(await run.wait()) == {"a": "FAILED", "b": "CANCELLED"}


async def test_resume_turns_down_a_proposal_and_asks_the_repairer_again(bench, store):
    bench.failing.add("b")
    answers = iter([rerun("p"), replace("b", node("c"))])
    bench.app.repairer(lambda failure: failure.patch(next(answers)))
    async with perdure.Runtime(store, bench.app) as runtime:
        run = await runtime.start(graph(node("p", action="pay"), node("b", "p")))
        assert [cause.code for cause in (await run.wait()).waiting] == ["proposal"]
        await run.resume()
        assert (await run.wait()).state == "SUCCEEDED"
    assert bench.log == ["bill"]


@pytest.mark.parametrize("blamed", ["sibling", "nobody"])
async def test_blaming_a_node_that_is_no_ancestor_is_a_plain_error(bench, store, blamed):
    @bench.app.action
    def accuse() -> None:
        raise perdure.NeedsRepair(blamed, "stale")

    async with perdure.Runtime(store, bench.app) as runtime:
        end = await (await runtime.start(graph(node("sibling"), node("a", action="accuse")))).wait()
    assert (end.state, end.nodes["a"].reason) == ("FAILED", "error")
    assert f'"{blamed}" is no ancestor' in end.nodes["a"].error.message


async def test_a_writer_finishes_where_it_began_before_a_rollback_forks(bench, store, tmp_path):
    (folder := tmp_path / "work").mkdir()
    places, rolled_back = [], anyio.Event()

    @bench.app.tool(idempotent=True)
    async def upload() -> None:
        await bench.enter("upload")
        if not rolled_back.is_set():
            await rolled_back.wait()
            raise ConnectionError

    @bench.app.action(kind="execute", effect=False, retry=perdure.Retry(2, backoff_seconds=0))
    async def write(ctx: perdure.Context) -> None:
        places.append((ctx.node_id, ctx.workspace.resolve() == folder.resolve()))
        if ctx.node_id == "slow":
            await ctx.effect("upload", upload)

    nodes = node("done", action="write"), node("slow", action="write"), node("join", after=["done", "slow"])
    async with perdure.Runtime(store, bench.app) as runtime:
        run = await runtime.start(graph(*nodes), workspace=folder)
        await bench.entered["upload"].wait()
        await run.rollback("done")
        rolled_back.set()
        await run.result()
        assert len(await facts(run, "erred")) == 1
    assert places == [("done", True), ("slow", True), ("slow", True), ("done", False)]
