"""The glue for Pydantic AI. A retry or a question enters the body again; the example is killed instead."""

import datetime

import pytest
from optional import need

import perdure

need("pydantic_ai")

from pydantic_ai import Agent, BinaryContent, ModelRetry, RunContext, ToolReturn  # noqa: E402
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart  # noqa: E402
from pydantic_ai.models.function import FunctionModel  # noqa: E402

from perdure.pydantic_ai import Durable  # noqa: E402

pytestmark = pytest.mark.anyio
AGAIN = perdure.Retry(2, backoff_seconds=0)
GRAPH = {"id": "g", "nodes": [{"id": "agent", "action": "body"}], "output": {"node": "agent"}}


@pytest.fixture
def anyio_backend():
    return "asyncio"  # Pydantic AI runs on nothing else


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setenv("PYDANTIC_AI_NO_VERSION_CHECK", "1")
    monkeypatch.setenv("PYDANTIC_AI_NO_BANNER", "1")


def scripted(*turns, **options):
    """An agent whose model makes these lists of tool calls and then says "done"; and what it was sent."""
    paid = []

    def model(messages, info):
        paid.append(messages)
        turn = sum(message.kind == "response" for message in messages)
        if turn == len(turns):
            return ModelResponse([TextPart("done")])
        return ModelResponse([ToolCallPart(name, arguments) for name, arguments in turns[turn]])

    return Agent(FunctionModel(model), **options), paid


async def finish(app, store):
    async with perdure.Runtime(store, app) as runtime:
        return await (await runtime.start(GRAPH, id="r")).wait()


async def test_a_second_attempt_sees_the_same_conversation_and_calls_nothing(app, store):
    day = {"day": "2020-01-02"}
    agent, paid = scripted(
        [("look", day), ("look", day), ("send", {"text": ""}), ("look", {"day": "never"})],
        [("send", {"text": "a"}), ("send", {"text": "a"}), ("draw", {}), ("photo", {})],
    )
    called, seen, image = [], [], BinaryContent(b"\xff\x00", media_type="image/png")

    @agent.tool_plain
    async def look(day: datetime.date):
        called.append("look")
        return {"day": day, "(pydantic_ai)": "retry", "count": len(called)}

    @agent.tool_plain
    def send(text: str):
        called.append(f"send {text}")
        if not text:
            raise ModelRetry("say something")

    @agent.tool_plain
    def draw():
        called.append("draw")
        return ToolReturn("drawn", content=[image])

    @agent.tool_plain
    def photo():
        called.append("photo")
        return image

    @app.action(retry=AGAIN)
    async def body(ctx: perdure.Context):
        result = await agent.run("go", capabilities=[Durable(ctx, reads=[look])])
        seen.append([getattr(part, "content", None) for turn in result.all_messages() for part in turn.parts])
        if ctx.attempt == 1:
            raise ConnectionError
        return result.output

    node = (await finish(app, store)).nodes["agent"]
    assert (node.result, node.attempt) == ("done", 2), node.error
    assert len(paid) == 3
    assert called == ["look", "look", "send ", "send a", "send a", "draw", "photo"]
    assert seen[0] == seen[1]
    assert repr(seen[1]).count(repr(image.data)) == 2
    assert "say something" in seen[1]


async def test_a_changed_prompt_never_sends_a_second_mail(app, store):
    sent = []

    def model(messages, info):
        call = ToolCallPart("send", {"text": messages[0].parts[0].content})
        return ModelResponse([TextPart("done") if messages[1:] else call])

    agent = Agent(FunctionModel(model))

    @agent.tool_plain
    def send(text: str):
        sent.append(text)

    @app.action(retry=AGAIN)
    async def body(ctx: perdure.Context):
        await agent.run(f"wording {ctx.attempt}", capabilities=[Durable(ctx)])
        raise ConnectionError

    node = (await finish(app, store)).nodes["agent"]
    assert (node.state, node.reason) == ("NEEDS_RECOVERY", "effect_changed")
    assert sent == ["wording 1"]


@pytest.mark.parametrize("declared", [False, True])
async def test_a_write_in_doubt_is_reconciled_or_left_to_a_person(app, store, declared):
    agent, paid = scripted([("send", {"text": "a"})])
    sent = []

    @agent.tool_plain
    @app.tool(reconcile=lambda text: f"found {text}")
    def send(text: str) -> str:
        sent.append(text)
        raise ConnectionError

    @app.action(retry=AGAIN)
    async def body(ctx: perdure.Context):
        return (await agent.run("go", capabilities=[Durable(ctx, writes=[send] if declared else [])])).output

    async with perdure.Runtime(store, app) as runtime:
        run = await runtime.start(GRAPH)
        if not declared:
            [effect] = (await run.wait()).open_effects
            assert (effect.tool, effect.key) == ("send", "send #1")
            await run.resolve("agent", "resume", performed={effect.key: "found a"})
        assert await run.result() == "done"
    assert sent == ["a"]
    assert [messages[-1].parts[0].content for messages in paid] == ["go", "found a"]


@pytest.mark.parametrize("allowed", [True, False])
async def test_an_approval_is_a_question_that_outlasts_the_runtime(app, store, allowed):
    agent, paid = scripted([("erase", {"path": "a"})])
    erased = []

    @agent.tool_plain(requires_approval=True)
    def erase(path: str):
        erased.append(path)

    @app.action
    async def body(ctx: perdure.Context):
        return (await agent.run("go", capabilities=[Durable(ctx)])).output

    snapshot = await finish(app, store)
    assert [question.prompt for question in snapshot.questions] == ['Allow erase with {"path":"a"}?'], (
        snapshot.checklist()
    )
    assert erased == []
    async with perdure.Runtime(store, app) as runtime:
        run = await runtime.get("r")
        await run.answer(snapshot.questions[0].id, allowed)
        assert await run.result() == "done"
    assert erased == ["a"] * allowed
    assert len(paid) == 2


async def test_a_streamed_response_is_recorded(app, store):
    paid = []

    async def stream(messages, info):
        paid.append(messages)
        yield "one "
        yield "two"

    agent = Agent(FunctionModel(stream_function=stream))

    @app.action
    async def body(ctx: perdure.Context):
        async with agent.run_stream("go", capabilities=[Durable(ctx)]) as response:
            text = await response.get_output()
        await ctx.sleep("again", 0)
        return text

    assert (await finish(app, store)).nodes["agent"].result == "one two"
    assert len(paid) == 1


async def test_an_agent_inside_a_tool_does_not_shift_the_keys_of_its_caller(app, store):
    outer, _ = scripted([("delegate", {})], [("send", {"text": "outer"})])
    inner, paid = scripted([("send", {"text": "inner"})])
    sent = []

    @outer.tool_plain
    @inner.tool_plain
    def send(text: str):
        sent.append(text)

    @outer.tool
    async def delegate(run: RunContext):
        return (await inner.run("go", capabilities=[run.deps])).output

    @app.action
    async def body(ctx: perdure.Context):
        durable = Durable(ctx)
        result = await outer.run("go", deps=durable, capabilities=[durable])
        await ctx.sleep("again", 0)
        return result.output

    snapshot = await finish(app, store)
    assert snapshot.nodes["agent"].result == "done", snapshot.checklist()
    assert (sent, len(paid)) == (["inner", "outer"], 2)
