"""Questions, timers, child runs, choices, budgets and streams."""

import asyncio
import concurrent.futures
import contextlib
import functools
import gc
import threading
import time

import anyio
import attrs
import pytest
from effect_kit import (
    AT_ONCE,
    Later,
    Stall,
    answer,
    error,
    fact,
    interrupt,
    one,
    output,
    reopened,
    standing,
    started,
    together,
    until,
)
from store_support import basic_app, chain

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


async def gathered(*calls):
    return await asyncio.gather(*(call() for call in calls))


async def gathered_with_errors(*calls):
    return await asyncio.gather(*(call() for call in calls), return_exceptions=True)


async def in_asyncio_group(*calls):
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(call()) for call in calls]
    return [task.result() for task in tasks]


in_parallel = pytest.mark.parametrize(
    ("anyio_backend", "parallel"),
    [
        ("trio", together),
        ("asyncio", together),
        ("asyncio", gathered),
        ("asyncio", gathered_with_errors),
        ("asyncio", in_asyncio_group),
    ],
)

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


# Child runs


@in_parallel
async def test_children_run_once_each_in_a_single_slot(app, store, parallel):
    ran = []

    @app.action
    async def count(number: int) -> Order:
        ran.append(number)
        return Order(number, "x" * 5000)

    @app.action
    async def parent(ctx: Context) -> list[int]:
        calls = [
            functools.partial(ctx.child, f"c{n}", one(count, number=n), returns=Order) for n in (1, 2, 3)
        ]
        return [order.count for order in await parallel(*calls)]

    async with started(store, app, parent, concurrency=1) as run:
        assert await output(run) == [1, 2, 3]
        assert len((await run.snapshot()).children) == 3
    assert sorted(ran) == [1, 2, 3]


@pytest.mark.parametrize(("writes", "calls"), [(False, 3), (True, 1)])
async def test_a_retry_starts_a_failed_child_afresh_only_if_it_wrote_nothing(app, store, writes, calls):
    ran = []

    @app.action
    async def inner(ctx: Context) -> None:
        await (ctx.effect if writes else ctx.step)("k", ran.append, "call")
        raise OSError("disk")

    @app.action(retry=AT_ONCE)
    def parent(ctx: SyncContext) -> None:
        ctx.child("c", one(inner))

    async with started(store, app, parent) as run:
        assert "OSError: disk" in await error(run)
    assert len(ran) == calls


async def test_a_parent_says_what_its_child_waits_for_and_hears_of_its_cancellation(app, store):
    @app.action
    async def inner(ctx: Context) -> None:
        await ctx.ask("q", "go on?")

    @app.action
    async def parent(ctx: Context) -> str:
        with contextlib.suppress(perdure.RunCancelled):
            await ctx.child("c", one(inner))
        return "carried on"

    async with started(store, app, parent) as run, perdure.Client(store) as client:
        [cause] = (await run.wait()).waiting
        assert (cause.code, cause.node) == ("question", "n")
        await (await client.get(cause.run)).cancel()
        assert await output(run) == "carried on"


async def test_skipping_a_parent_node_cancels_its_child(app, store):
    stall = Stall()
    inner = app.action(stall, name="inner")

    @app.action
    async def parent(ctx: Context) -> None:
        await ctx.child("c", one(inner))

    async with started(store, app, parent) as run, perdure.Client(store) as client:
        await stall.reached.wait()
        await fact(run, "suspended")
        assert "child run" in await run.why("n")
        await run.skip("n")
        [child] = (await run.wait()).children
        assert (await (await client.get(child)).snapshot()).state == "CANCELLED"


async def test_a_cancel_from_a_cancelled_task_stops_a_grandchild_for_good(app, store):
    calls, looping, left = [], anyio.Event(), anyio.Event()

    @app.tool(idempotent=True)
    async def poll(number: int) -> None:
        calls.append(number)
        if number == 3:
            looping.set()

    @app.action
    async def loop(ctx: Context) -> None:
        try:
            for number in range(10**9):
                await ctx.effect(f"poll {number}", poll, number)
        finally:
            left.set()

    @app.action
    async def parent(ctx: Context, depth: int) -> None:
        await ctx.child("c", one(parent, depth=depth - 1) if depth else one(loop))

    tasks = len(anyio.get_running_tasks())
    async with started(store, app, one(parent, depth=1)) as run:
        await looping.wait()
        with anyio.CancelScope() as scope:
            scope.cancel()
            await run.cancel()
        count = len(calls)
        await left.wait()
    assert len(anyio.get_running_tasks()) == tasks
    async with perdure.Runtime(store, app) as runtime:
        assert [info.state for info in await runtime.list()] == ["CANCELLED"] * 3
    assert len(calls) == count


async def test_a_child_with_another_input_stops_its_parent_for_a_person(app, store):
    ran = []

    @app.action(effect=True)
    async def inner(number: int) -> None:
        ran.append(number)

    @app.action(retry=AT_ONCE)
    async def parent(ctx: Context) -> None:
        await ctx.child("c", one(inner, number=ctx.attempt))
        raise OSError

    async with started(store, app, parent) as run:
        assert await standing(run) == ("NEEDS_RECOVERY", "effect_changed")
    assert ran == [1]


async def test_a_child_whose_input_differs_at_each_entry_is_not_started_for_ever(app, store):
    entries, ran = [], []

    @app.action
    async def inner(number: int) -> None:
        ran.append(number)

    @app.action
    async def parent(ctx: Context) -> None:
        entries.append(ctx.attempt)
        await ctx.child("c", one(inner, number=min(len(entries), 5)))  # as a clock would differ

    async with started(store, app, parent) as run:
        assert (await standing(run), ran) == (("NEEDS_RECOVERY", "effect_changed"), [1])


async def test_a_paused_child_keeps_its_graph_through_a_deploy(store):
    def deploy(length):
        app = basic_app()

        @app.action
        async def parent(ctx: Context) -> int:
            return await ctx.child("c", chain(length, "ask"))

        return app

    async with started(store, deploy(2), chain(1, "parent")) as run:
        [cause] = (await run.wait()).waiting
    async with perdure.Runtime(store, deploy(3)) as runtime:
        child, run = await runtime.get(cause.run), await runtime.get("r")
        await answer(child, 1)
        assert await child.result() == 2
        await fact(run, "halted")
        assert await standing(run, "n0") == ("NEEDS_RECOVERY", "effect_changed")
        await run.resolve("n0", "resume", performed={"c": 2})
        assert (await output(run), len(await runtime.list())) == (2, 2)


async def test_a_child_cannot_use_more_than_its_parent_was_granted(app, store):
    inner = app.action(lambda: None, name="inner", capabilities=["mail"])

    @app.action
    async def parent(ctx: Context) -> None:
        await ctx.child("c", one(inner))

    async with perdure.Runtime(store, app) as runtime:
        assert "mail" in await error(await runtime.start(one(parent), capabilities=[]))
        assert len(await runtime.list()) == 1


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


# Budgets


async def test_failed_attempts_count_and_a_negative_amount_gives_back(app, store):
    @app.action(retry=AT_ONCE)
    def costly(ctx: SyncContext) -> None:
        ctx.spend(tokens=100, dollars=0.1)
        ctx.spend(calls=5)
        ctx.spend(calls=-4)
        raise OSError

    async with started(store, app, costly, budget={"dollars": 0.3}) as run:
        await error(run)
    async with reopened(store, app) as run:
        assert (await run.snapshot()).spent == {"tokens": 300, "dollars": 0.3, "calls": 3}


@pytest.mark.parametrize("in_children", [False, True])
async def test_parallel_nodes_cannot_overrun_a_budget_together(app, store, in_children):
    incurred = []

    @app.action
    async def costly(ctx: Context) -> None:
        await ctx.spend(tokens=100)
        incurred.append(100)

    @app.action
    async def parent(ctx: Context) -> None:
        await ctx.child("c", one(costly))

    graph = perdure.Graph("g")
    for id in "abc":
        graph.add(id, parent if in_children else costly)
    async with started(store, app, graph, budget={"tokens": 250}) as run:
        [cause] = (await run.wait()).waiting
        assert (cause.code, sum(incurred)) == ("budget", 200)
        await run.resume(budget={"tokens": 299})
        assert ((await run.wait()).state, sum(incurred)) == ("WAITING", 200)
        with pytest.raises(perdure.UsageError, match="maps names to amounts"):
            await run.resume(budget=300)
        await run.resume(budget={"tokens": 300})
        await output(run)
        assert (await run.snapshot()).spent == {"tokens": 300}


async def test_a_body_entered_again_after_a_suspension_does_not_pay_twice(app, store):
    @app.action
    async def agent(ctx: Context) -> None:
        for turn in range(3):
            await ctx.spend(tokens=10)
            await ctx.step(f"turn {turn}", str)
            await ctx.sleep(f"nap {turn}", 0)

    async with started(store, app, agent, budget={"tokens": 30}) as run:
        await output(run)
        assert (await run.snapshot()).spent == {"tokens": 30}


async def test_a_step_that_is_called_again_after_a_suspension_pays_again(app, store):
    incurred = []

    @app.action
    async def agent(ctx: Context) -> None:
        async def flaky():
            await ctx.spend(tokens=10)
            incurred.append(10)
            raise OSError

        with contextlib.suppress(OSError):
            await ctx.step("model", flaky)
        await ctx.sleep("nap", 0)

    async with started(store, app, agent) as run:
        await output(run)
        assert (await run.snapshot()).spent == {"tokens": sum(incurred)} == {"tokens": 20}


@in_parallel
async def test_an_overrun_beside_a_far_timer_is_reported_and_resumed(app, store, parallel):
    incurred = anyio.Event()

    @app.action
    async def agent(ctx: Context) -> None:
        async def buy():
            await ctx.spend(tokens=10)
            incurred.set()

        await parallel(lambda: ctx.sleep("nap", DAY), buy)

    async with started(store, app, agent, budget={"tokens": 5}) as run:
        await fact(run, "released")
        assert [cause.code for cause in (await run.snapshot()).waiting] == ["budget"]
        await run.resume(budget={"tokens": 10})
        await incurred.wait()


async def test_an_effect_that_would_overrun_is_told_so(app, store):
    @app.action(kind="execute")
    async def costly(ctx: Context) -> None:
        await ctx.spend(tokens=10)

    async with started(store, app, costly, budget={"tokens": 5}) as run:
        assert "OverBudget" in await error(run)
        assert (await run.snapshot()).spent == {}


# Streams


async def test_a_reader_reconnects_from_any_cursor_and_tells_attempts_apart(app, store):
    stall = Stall()

    @app.action
    async def talk(ctx: Context) -> None:
        for word in ["the", "plan", "is" * 5000][: ctx.attempt + 1]:
            ctx.emit(word)
        await stall()

    await interrupt(store, app, talk, stall)
    async with reopened(store, app) as run, perdure.Client(store) as client:
        far = await client.get("r")
        events = [event async for event in far.events()]
        chunks = [event for event in events if event.kind == "chunk"]
        assert [(event.node, event.attempt, event.chunk[:4]) for event in chunks] == [
            ("n", attempt, word)
            for attempt, word in zip([1, 1, 2, 2, 2], ["the", "plan"] * 2 + ["isis"], strict=True)
        ]
        assert {event.claim for event in chunks} == {
            event.claim for event in events if event.kind == "claimed"
        }
        assert [event.seq for event in events] == list(range(1, len(events) + 1))
        plain = [event.to_dict() async for event in run.events()]
        for cursor in range(len(plain) + 3):
            assert [event.to_dict() async for event in run.events(after=cursor)] == plain[cursor:]


async def test_chunks_share_commits_and_a_stuck_reader_holds_nothing_up(app, store):
    @app.action
    async def talk(ctx: Context) -> None:
        for number in range(3000):
            ctx.emit(number)
            await anyio.lowlevel.checkpoint()

    async with perdure.Runtime(store, app) as runtime:
        run = await runtime.start(one(talk))
        reader = run.events()
        await anext(reader)
        await output(run)
        assert (await runtime.metrics())["commits"] < 300
        assert [event.chunk async for event in reader if event.kind == "chunk"] == list(range(3000))


@pytest.mark.parametrize("sync", [False, True])
async def test_chunks_arrive_while_the_body_runs_from_a_thread_or_from_the_loop(app, store, sync):
    heard = threading.Event()

    async def from_thread(ctx: Context) -> bool:
        return await ctx.step("model", lambda: time.sleep(0.02) or ctx.emit("word") or heard.wait(10))

    def from_loop(ctx: SyncContext) -> bool:
        async def model():
            ctx.emit("word")

        ctx.step("model", model)
        return heard.wait(10)

    talk = app.action(from_loop if sync else from_thread)
    async with started(":memory:", app, talk, sweep_seconds=60) as run:
        assert (await fact(run, "chunk")).chunk == "word"
        heard.set()
        assert await output(run) is True


async def test_a_reader_can_be_closed_from_another_task_or_abandoned(app, store):
    stall = Stall()
    held = app.action(stall, name="held")
    async with perdure.Runtime(store, app) as runtime:
        run = await runtime.start(one(held))
        await stall.reached.wait()
        await anext(run.events())
        reader = run.events(after=(await run.snapshot()).seq)
        async with anyio.create_task_group() as group:
            group.start_soon(lambda: together(lambda: anext(reader, None)))
            await anyio.sleep(0.01)
            await reader.aclose()
        await run.cancel()
        await output(await runtime.start(one(held)))


async def test_the_threads_of_a_sync_body_can_ask_and_perform_in_parallel(app, store):
    sent = []

    @app.action
    def agent(ctx: SyncContext) -> list[str]:
        def use(name):
            ctx.effect(f"mail {name}", sent.append, name)
            return ctx.ask(name, name)

        with concurrent.futures.ThreadPoolExecutor() as pool:
            return list(pool.map(use, "abc"))

    async with started(store, app, agent) as run:
        while questions := (await run.wait()).questions:
            await run.answer(questions[0].id, questions[0].prompt.upper())
        assert await output(run) == ["A", "B", "C"]
    assert sorted(sent) == ["a", "b", "c"]


async def test_a_runtime_within_an_effect_can_still_suspend_its_own_bodies(app, store):
    @app.action
    async def nap(ctx: Context) -> str:
        await ctx.sleep("nap", 0.001)
        return "rested"

    async def nested() -> str:
        async with started(":memory:", app, nap) as inner:
            return await output(inner)

    @app.action
    async def outer(ctx: Context) -> str:
        return await ctx.effect("nested", nested)

    async with started(store, app, outer) as run:
        assert await output(run) == "rested"
