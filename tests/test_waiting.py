"""Questions, timers and choices."""

import asyncio
import contextlib
import functools
import gc
import time

import anyio
import attrs
import pytest
from effect_kit import (
    Later,
    answer,
    fact,
    in_parallel,
    one,
    output,
    reopened,
    started,
    together,
    until,
)

import perdure
from perdure import Context, SyncContext
from perdure.graph.state import State

pytestmark = pytest.mark.anyio
asyncio_only = pytest.mark.parametrize("anyio_backend", ["asyncio"])

DAY = 86_400


@attrs.frozen
class Order:
    count: int = attrs.field(validator=attrs.validators.gt(0))
    note: str = ""


# Questions


async def test_one_typed_answer_wins(app, store):
    @app.action
    def order(ctx: SyncContext) -> str:
        return repr(ctx.ask("order", "how many?", returns=Order))

    async with started(store, app, order) as run, perdure.Client(store) as client:
        [question] = (await run.wait()).questions
        assert f"perdure answer r {question.id}" in await run.why("n")
        far = await client.get("r")
        with pytest.raises(perdure.NotFound, match=question.id):
            await far.answer("q0", {"count": 1})
        with pytest.raises(perdure.BadValue, match=r"answer\.count"):
            await far.answer(question.id, {"count": "two"})
        await far.answer(question.id, Order(2, "soon"))
        await run.answer(question.id, {"note": "soon", "count": 2})
        with pytest.raises(perdure.TooLate, match="another answer"):
            await run.answer(question.id, {"count": 3})
        assert await output(run) == "Order(count=2, note='soon')"
        assert (await run.snapshot()).nodes["n"].attempt == 1


async def test_of_racing_answers_the_body_sees_the_one_that_was_accepted(app, store):
    @app.action
    async def pick(ctx: Context) -> int:
        return await ctx.ask("n", "which?")

    async def attempt(handle, value):
        with contextlib.suppress(perdure.TooLate):
            await handle.answer(question.id, value)
            return value

    async with started(store, app, pick) as run, perdure.Client(store) as client:
        [question], far = (await run.wait()).questions, await client.get("r")
        won = await together(*(functools.partial(attempt, (run, far)[n % 2], n) for n in range(1, 7)))
        assert list(filter(None, won)) == [await output(run)]


async def test_an_answer_that_a_validator_refuses_is_asked_for_again(app, store):
    @app.action
    async def order(ctx: Context) -> int:
        return (await ctx.ask("order", "how many?", returns=Order)).count

    async with started(store, app, order) as run:
        await answer(run, {"count": 0})
        assert "refused" in (await run.wait()).questions[0].prompt
        await answer(run, {"count": 4})
        assert await output(run) == 4


async def test_a_question_with_another_prompt_is_asked_anew(app, store):
    prompts = iter(["pay 5?", "pay 500?", "pay 500?"])

    @app.action
    async def pay(ctx: Context) -> bool:
        return await ctx.ask("ok", next(prompts), returns=bool)

    async with started(store, app, pay) as run:
        [old] = (await run.wait()).questions
        await run.answer(old.id, True)
        [new] = (await run.wait()).questions
        assert new.prompt == "pay 500?"
        with pytest.raises(perdure.TooLate, match="withdrawn"):
            await run.answer(old.id, True)
        await run.answer(new.id, False)
        assert await output(run) is False


@pytest.mark.parametrize("end", [lambda run: run.cancel(), lambda run: run.skip("n")])
async def test_the_question_of_an_ended_node_is_closed(app, store, end):
    @app.action
    async def pay(ctx: Context) -> bool:
        return await ctx.ask("ok", "pay?")

    async with started(store, app, pay) as run:
        [question] = (await run.wait()).questions
        await end(run)
        await end(run)
        assert (await run.wait()).questions == []
        with pytest.raises(perdure.TooLate, match="closed"):
            await run.answer(question.id, True)
        with pytest.raises(perdure.TooLate):
            await run.resume()


@in_parallel
async def test_three_parallel_approvals_answered_in_reverse(app, store, parallel):
    ran = []

    @app.action
    async def agent(ctx: Context) -> list[str]:
        async def use(tool):
            if not await ctx.ask(f"allow {tool}", tool, returns=bool):
                return "rejected"
            return await ctx.effect(tool, lambda name: ran.append(name) or name, tool)

        return await parallel(*(functools.partial(use, tool) for tool in "abc"))

    async with started(store, app, agent) as run:
        ids = {question.prompt: question.id for question in (await run.wait()).questions}
        assert len(set(ids.values())) == 3
        for tool, done in [("c", ["c"]), ("b", ["c"]), ("a", ["c", "a"])]:
            await run.answer(ids.pop(tool), tool != "b")
            assert {question.id for question in (await run.wait()).questions} == set(ids.values())
            assert ran == done
        assert await output(run) == ["a", "rejected", "c"]


@in_parallel
async def test_a_suspension_waits_for_the_calls_in_flight(app, store, parallel):
    release, ran = anyio.Event(), []

    async def slow(name: str) -> str:
        ran.append(name)
        await release.wait()
        return name

    @app.action
    async def agent(ctx: Context) -> list[str]:
        return await parallel(
            lambda: ctx.ask("q", "?"), lambda: ctx.effect("e", slow, "e"), lambda: ctx.step("s", slow, "s")
        )

    async with started(store, app, agent) as run:
        await fact(run, "asked")
        await until(lambda: len(ran) == 2)
        await anyio.sleep(0.03)  # time for a wrong suspension
        release.set()
        await answer(run, "yes")
        assert await output(run) == ["yes", "e", "s"]
    assert sorted(ran) == ["e", "s"]


async def test_an_answer_given_while_the_body_still_runs_is_not_lost(app, store):
    release = anyio.Event()

    async def held() -> None:
        await release.wait()

    @app.action
    async def patient(ctx: Context) -> list[str | None]:
        return await together(lambda: ctx.ask("q", "?"), lambda: ctx.step("s", held))

    async with started(store, app, patient) as run:
        await run.answer((await fact(run, "asked")).data["question"], "early")
        release.set()
        assert await output(run) == ["early", None]


async def test_a_body_cannot_swallow_its_suspension(app, store):
    sent = []

    @app.action
    async def stubborn(ctx: Context) -> str:
        async def turn() -> str:
            try:
                return await ctx.ask("q", "?")
            except BaseException:
                return "swallowed"

        said = "swallowed twice"
        with contextlib.suppress(BaseException):
            said = await ctx.step("turn", turn)
        with contextlib.suppress(BaseException):
            ctx.emit(said)
            await ctx.effect("mail", sent.append, said)
        return said

    async with started(store, app, stubborn) as run:
        await answer(run, "real")
        assert await output(run) == "real"
        assert [event.chunk async for event in run.events() if event.kind == "chunk"] == ["real"]
    assert sent == ["real"]


async def race_in_group(*calls):
    async def enter(call):
        results.append(await call())
        group.cancel_scope.cancel()

    results = []
    async with anyio.create_task_group() as group:
        for call in calls:
            group.start_soon(enter, call)
    return results[0]


async def race_in_asyncio(*calls):
    tasks = [asyncio.ensure_future(call()) for call in calls]
    done, _ = await asyncio.wait(tasks, return_when="FIRST_COMPLETED")
    for task in tasks:
        task.cancel()
        task.add_done_callback(lambda task: task.cancelled() or task.exception())
    return done.pop().result()


@pytest.mark.parametrize(
    ("anyio_backend", "race"),
    [("trio", race_in_group), ("asyncio", race_in_group), ("asyncio", race_in_asyncio)],
)
async def test_a_body_can_race_a_question_against_a_timer(app, store, race):
    @app.action
    async def wait(ctx: Context, seconds: float) -> str | None:
        first = await race(lambda: ctx.ask("q", "?"), lambda: ctx.sleep("t", seconds))
        return await ctx.step("then", lambda: first)

    async with perdure.Runtime(store, app) as runtime:
        assert await output(await runtime.start(one(wait, seconds=0.01))) is None
        run = await runtime.start(one(wait, seconds=DAY))
        await fact(run, "suspended")
        await run.answer((await run.snapshot()).questions[0].id, "in time")
        assert await output(run) == "in time"


async def test_a_deadline_passes_while_no_runtime_is_up(app, store):
    @app.action
    async def pay(ctx: Context) -> str:
        try:
            return await ctx.ask("ok", "pay?", timeout=DAY)
        except perdure.QuestionExpired:
            return await ctx.ask("boss", "nobody answered; pay?")

    async with started(store, app, pay) as run:
        [question] = (await run.wait()).questions
        assert question.deadline > time.time() + DAY / 2
    async with perdure.Client(store, world=Later(2 * DAY)) as client:
        with pytest.raises(perdure.TooLate, match="deadline"):
            await (await client.get("r")).answer(question.id, "late")
    async with reopened(store, app, world=Later(2 * DAY)) as run:
        await fact(run, "elapsed")
        await answer(run, "boss says yes")
        assert await output(run) == "boss says yes"


async def test_a_deadline_wakes_a_waiting_run(app, store):
    @app.action
    async def pay(ctx: Context) -> str:
        return await ctx.ask("ok", "pay?", timeout=0.05)

    async with started(store, app, pay) as run:
        with pytest.raises(perdure.RunFailed, match="QuestionExpired"):
            await run.result()


async def test_waiting_holds_no_slot(app, store):
    @app.action
    async def ask(ctx: Context) -> None:
        await ctx.ask("q", "?")

    noop = app.action(lambda: None, name="noop")
    graph = perdure.Graph("g")
    last = graph.add("s", noop)
    graph.add("ask", ask, after=last, priority=1)
    for id in ("b1", "b2", "b3"):
        last = graph.add(id, noop, after=last)
    async with started(store, app, graph, concurrency=1) as run:
        nodes = (await run.wait()).nodes
        assert (nodes["ask"].state, nodes["b3"].state) == ("WAITING", "SUCCEEDED")


@asyncio_only
async def test_waiting_runs_leave_memory_and_wake_when_answered_from_elsewhere(app, store):
    @app.action
    async def wait(ctx: Context, how: int) -> str | None:
        return await (ctx.sleep("t", DAY) if how else ctx.ask("q", "?"))

    def in_memory():
        gc.collect()
        return [state for state in gc.get_objects() if type(state) is State and state.id.startswith("idle ")]

    async with perdure.Runtime(store, app) as runtime, perdure.Client(store) as client:
        tasks = len(anyio.get_running_tasks())
        runs = [await runtime.start(one(wait, how=n % 2), id=f"idle {n}") for n in range(40)]
        for run in runs:
            await fact(run, "released")
        await until(lambda: len(in_memory()) <= 2)  # a store keeps its last batch
        assert len(anyio.get_running_tasks()) < tasks + 40
        await answer(await client.get("idle 0"), "awake")
        assert await output(runs[0]) == "awake"


# Timers


async def test_a_timer_survives_restarts_and_is_not_begun_again(app, store):
    @app.action
    def nap(ctx: SyncContext) -> int:
        ctx.sleep("nap", 3 * DAY)
        return ctx.attempt

    async with started(store, app, nap) as run:
        await fact(run, "released")
    async with reopened(store, app, world=Later(2 * DAY)) as run:
        assert (await run.snapshot()).state == "RUNNING"
        assert "sleeps until" in await run.why("n")
    async with reopened(store, app, world=Later(3 * DAY + 1)) as run:
        assert await output(run) == 1


async def test_a_backoff_survives_a_restart(app, store):
    @app.action(retry=perdure.Retry(2, backoff_seconds=DAY))
    async def flaky(ctx: Context) -> float:
        return 1 / (ctx.attempt - 1)

    async with started(store, app, flaky) as run:
        await fact(run, "released")
    async with reopened(store, app) as run:
        assert "the next is due at" in await run.why("n")
    async with reopened(store, app, world=Later(2 * DAY)) as run:
        assert await output(run) == 1


# Choices


async def test_a_person_chooses_among_the_successes(app, store):
    release = anyio.Event()

    @app.action
    async def draft(text: str) -> str:
        await release.wait()
        return text[0] + text

    app.action(lambda text: text, name="echo")
    texts = {"a": "a", "b": "b", "c": ""}
    nodes = [{"id": id, "action": "draft", "inputs": {"text": {"value": text}}} for id, text in texts.items()]
    choice = {"rule": "ANY_SUCCESS", "nodes": list(texts), "choose": True}
    nodes.append({"id": "n", "action": "echo", "inputs": {"text": {"first": list(texts)}}, "after": [choice]})
    async with started(store, app, {"id": "g", "nodes": nodes}) as run:
        with pytest.raises(perdure.UsageError, match="not waiting for a choice yet"):
            await run.choose("n", "a")
        with pytest.raises(perdure.TooLate, match="RUNNING"):
            await run.skip("a")
        release.set()
        assert [cause.code for cause in (await run.wait()).waiting] == ["choice"]
    async with reopened(store, app) as run:
        for parent, words in [("c", "did not succeed"), ("z", "no choice that includes")]:
            with pytest.raises(perdure.UsageError, match=words):
                await run.choose("n", parent)
        await run.choose("n", "b")
        await run.choose("n", "b")
        with pytest.raises(perdure.TooLate):
            await run.choose("n", "a")
        assert await output(run) == {"n": "bb"}
