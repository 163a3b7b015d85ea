"""Budgets: what a spend counts for, and what an overrun does."""

import contextlib

import anyio
import pytest
from effect_kit import (
    AT_ONCE,
    error,
    fact,
    in_parallel,
    one,
    output,
    reopened,
    started,
)

import perdure
from perdure import Context, SyncContext

pytestmark = pytest.mark.anyio

DAY = 86_400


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
