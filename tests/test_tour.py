"""One pass through each main feature, as a user would meet it."""

import anyio
import attrs
import pytest

import perdure

pytestmark = pytest.mark.anyio


@attrs.frozen
class Summary:
    text: str
    score: float


async def test_research_graph_with_a_question_and_an_effect(app, store):
    sent = []

    def send_mail(text: str) -> str:
        sent.append(text)
        return "sent"

    async def call_model(found) -> Summary:
        return Summary(" ".join(sorted(found)), 0.9)

    @app.action(kind="explore", timeout=60)
    async def search(source: str, topic: str) -> list[str]:
        return [f"{source}:{topic}"]

    @app.action(kind="synthesize")
    async def summarize(ctx: perdure.Context, found: dict[str, list[str]]) -> Summary:
        ctx.emit("drafting")
        return await ctx.step("draft", call_model, found)

    @app.action
    async def publish(ctx: perdure.Context, summary: Summary) -> str:
        if not await ctx.ask("ok", summary.text, returns=bool):
            return "withheld"
        return await ctx.effect("mail", send_mail, summary.text)

    graph = perdure.Graph("research")
    web = graph.add("web", search.bind(source="web", topic=graph.input["topic"]))
    docs = graph.add("docs", search.bind(source="docs", topic=graph.input["topic"]))
    summary = graph.add("summary", summarize.bind(found=perdure.successes(web, docs)))
    graph.output = graph.add("publish", publish.bind(summary=summary), when=summary["score"] > 0.8)

    async with perdure.Runtime(store, app) as runtime:
        run = await runtime.start(graph, {"topic": "sqlite"}, id="r1")
        waiting = await run.wait()
        assert waiting.state == "WAITING"
        assert [question.prompt for question in waiting.questions] == ["docs web"]
    async with perdure.Client(store) as client:
        await (await client.get("r1")).answer(waiting.questions[0].id, True)
    async with perdure.Runtime(store, app) as runtime:
        run = await runtime.start(graph, {"topic": "sqlite"}, id="r1")
        assert await run.result() == "sent"
        assert [event.chunk async for event in run.events() if event.kind == "chunk"] == ["drafting"]
        with pytest.raises(perdure.EffectsInTheWay):
            await run.rollback("summary")
        assert (await run.rollback("summary", effects="reuse")).rerun == ["summary", "publish"]
        await run.answer((await run.wait()).questions[0].id, True)
        assert await run.result() == "sent"
    assert sent == ["docs web"]


async def test_a_repairer_replaces_a_dead_node_under_a_map(app, store):
    @app.action
    def fetch() -> list[int]:
        raise ConnectionError("410")

    @app.action
    def mirror(ctx: perdure.SyncContext) -> list[int]:
        return ctx.step("list", lambda: [1, 2, 3])

    @app.action(retry=perdure.Retry(2, backoff_seconds=0.001))
    async def square(ctx: perdure.Context, number: int) -> int:
        if ctx.attempt == 1:
            raise OSError
        return number**2

    @app.repairer
    async def repair(failure):
        assert failure.tainted == ["squares"]
        nodes = [{"id": "mirror", "action": "mirror"}]
        return failure.patch({"op": "replace", "node": failure.node, "exit": "mirror", "nodes": nodes})

    graph = perdure.Graph("g")
    graph.output = graph.add("squares", square, for_each={"number": graph.add("fetch", fetch)})
    async with perdure.Runtime(store, app) as runtime:
        run = await runtime.start(graph)
        assert await run.result() == [1, 4, 9]
        await run.rollback("squares[1]")
        assert await run.result() == [1, 4, 9]
        assert (await run.snapshot()).nodes["squares[0]"].revision == 2


async def test_a_child_run_asks_and_spends_from_its_parents_budget(app, store):
    @app.action
    async def inner(ctx: perdure.Context) -> int:
        await ctx.spend(tokens=8)
        await ctx.sleep("nap", 0.001)
        return await ctx.ask("n", "how many?", returns=int)

    @app.action
    async def outer(ctx: perdure.Context) -> int:
        child = {"id": "c", "nodes": [{"id": "i", "action": "inner"}], "output": {"node": "i"}}
        return await ctx.child("c", child) + 1

    async with perdure.Runtime(store, app) as runtime:
        run = await runtime.start(
            {"id": "g", "nodes": [{"id": "o", "action": "outer"}]}, budget={"tokens": 5}
        )
        assert [cause.code for cause in (await run.wait()).waiting] == ["budget"]
        await run.resume(budget={"tokens": 10})
        [cause] = (await run.wait()).waiting
        child = await runtime.get(cause.run)
        await child.answer((await child.snapshot()).questions[0].id, 41)
        assert await run.result() == {"o": 42}
        assert (await run.snapshot()).spent == {"tokens": 8}


async def test_an_interrupted_writer_is_restored_and_a_rollback_is_merged(app, store, tmp_path):
    folder = tmp_path / "work"
    folder.mkdir()
    written, versions = anyio.Event(), iter("abc")

    @app.action(kind="execute")
    async def edit(ctx: perdure.Context) -> None:
        with (ctx.workspace / "log").open("a") as log:
            log.write(next(versions))
        if not written.is_set():
            written.set()
            await anyio.sleep_forever()

    @app.action(kind="verify")
    async def check(ctx: perdure.Context) -> str:
        return (ctx.workspace / "log").read_text()

    graph = perdure.Graph("g")
    graph.output = graph.add("check", check, after=graph.add("edit", edit))
    async with perdure.Runtime(store, app, grace_seconds=0) as runtime:
        await runtime.start(graph, id="r", workspace=folder)
        await written.wait()
    async with perdure.Runtime(store, app) as runtime:
        run = await runtime.get("r")
        assert (await run.wait()).nodes["edit"].state == "NEEDS_RECOVERY"
        assert (await run.audit("edit")).changes == [("added", "log")]
        await run.resolve("edit", "restore")
        assert await run.result() == "b"
        await run.rollback("edit", effects="reuse")
        assert await run.result() == "c"
    assert (folder / "log").read_text() == "c"
