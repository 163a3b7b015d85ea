"""Streamed chunks, their readers, and contexts used from other threads."""

import concurrent.futures
import threading
import time

import anyio
import pytest
from effect_kit import (
    Stall,
    fact,
    interrupt,
    one,
    output,
    reopened,
    started,
    together,
)

import perdure
from perdure import Context, SyncContext

pytestmark = pytest.mark.anyio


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
