"""Child runs: started once, retried, cancelled, and kept through a deploy."""

import contextlib
import functools

import anyio
import attrs
import pytest
from effect_kit import (
    AT_ONCE,
    Stall,
    answer,
    error,
    fact,
    in_parallel,
    one,
    output,
    standing,
    started,
)
from store_support import basic_app, chain

import perdure
from perdure import Context, SyncContext

pytestmark = pytest.mark.anyio


@attrs.frozen
class Order:
    count: int
    note: str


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
