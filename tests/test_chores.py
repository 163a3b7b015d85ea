"""Chores that fail, are decided twice, or find that someone else has done their work."""

import anyio
import pytest
from effect_kit import Stall, fact, interrupt, one, output, reopened, started
from patch_kit import Bench, facts, graph, node, patch, replace

import perdure
from perdure.actors import amends, chores, family
from perdure.actors.live import LiveRun
from perdure.store.backend import Liveness
from perdure.store.sqlite import Memory

pytestmark = pytest.mark.anyio

PAY = graph(node("p", action="pay"))


class Late:
    """Holds a chore between the moment at which it is due and its first look at the run."""

    def __init__(self, monkeypatch, module, name):
        self.due, self._go, self._done = anyio.Event(), anyio.Event(), anyio.Event()
        chore = getattr(module, name)

        async def held(*arguments):
            self.due.set()
            await self._go.wait()
            await chore(*arguments)
            self._done.set()

        monkeypatch.setattr(module, name, held)

    async def finish(self):
        self._go.set()
        with anyio.fail_after(60):
            await self._done.wait()


@pytest.fixture
def bench():
    return Bench()


async def test_an_effect_that_a_person_has_settled_is_not_reconciled(app, store, monkeypatch):
    stall, asked, late = Stall(), [], Late(monkeypatch, amends, "reconcile")
    post = app.tool(stall, name="post", reconcile=lambda: asked.append(1))

    @app.action
    async def mail(ctx: perdure.Context):
        return await ctx.effect("mail", post)

    await interrupt(store, app, mail, stall)
    async with reopened(store, app) as run:
        await late.due.wait()
        await run.resolve("n", "resume", performed={"mail": "by hand"})
        await late.finish()
        assert (await output(run), asked) == ("by hand", [])


async def test_a_cancelled_rollback_undoes_nothing(bench, store, monkeypatch):
    late = Late(monkeypatch, amends, "undo")
    async with started(store, bench.app, PAY) as run:
        await output(run)
        await run.rollback("p", effects="compensate")
        await late.due.wait()
        await run.cancel()
        await late.finish()
    assert bench.log == ["bill"]


async def test_a_failure_that_a_person_has_mended_is_not_put_to_the_repairer(bench, store, monkeypatch):
    asked, late = [], Late(monkeypatch, chores, "_repair")
    bench.failing.add("a")
    bench.app.repairer(asked.append)
    async with started(store, bench.app, graph(node("a"))) as run:
        await late.due.wait()
        await patch(run, replace("a", node("b")))
        await late.finish()
        assert (await output(run), asked) == ({"b": "b1"}, [])


async def test_a_child_that_has_ended_meanwhile_needs_no_cancelling(bench, store, monkeypatch):
    late = Late(monkeypatch, family, "cancel_child")
    bench.hold("inner")

    @bench.app.action
    async def parent(ctx: perdure.Context):
        return await ctx.child("c", graph(node("inner")))

    async with started(store, bench.app, parent) as run:
        await fact(run, "suspended")
        await run.skip("n")
        await late.due.wait()
        bench.release("inner")
        await run.wait()
        await late.finish()
        [receipt] = await facts(run, "settled")
    assert (receipt.data["status"], receipt.data["result"]) == ("done", {"inner": "inner1"})


async def test_a_report_does_not_reach_a_new_run_with_the_id_of_a_pruned_parent(bench, store, monkeypatch):
    @bench.app.action
    async def parent(ctx: perdure.Context):
        return await ctx.child("c", graph(node("inner")))

    async with perdure.Runtime(store, bench.app) as runtime:
        await (await runtime.start(one(parent), id="r")).result()
    async with perdure.Client(store) as client:
        [child], decide = {info.id for info in await client.list()} - {"r"}, client._engine.decide

        async def after_a_prune(*arguments):
            assert await client.prune(0) == 2
            await client.start(PAY, id="r")
            return await decide(*arguments)

        monkeypatch.setattr(client._engine, "decide", after_a_prune)
        await family.tell_parent(client._engine, child)
        assert [event.kind async for event in (await client.get("r")).events(follow=False)] == ["created"]


async def test_an_undo_that_is_decided_twice_has_one_intent_and_one_receipt(bench, store, monkeypatch):
    request = LiveRun.request

    async def twice(self, decide):
        await request(self, decide)
        return await request(self, decide)

    monkeypatch.setattr(LiveRun, "request", twice)
    async with started(store, bench.app, PAY) as run:
        await output(run)
        await run.rollback("p", effects="compensate")
        await output(run)
        for kind in ("intended", "settled"):
            assert [event.data["key"] for event in await facts(run, kind)] == [
                "charge",
                "undo:charge",
                "charge",
            ]
    assert bench.log == ["bill", "-bill", "bill"]


async def test_an_undo_is_not_repeated_while_a_host_whose_lease_expired_may_be_at_it(app):
    memory, stall, undos = Memory(), Stall(), []

    async def retract() -> None:
        undos.append(1)
        await stall()

    post = app.tool(lambda: "posted", name="post", undo=retract, reconcile=lambda: "still there")

    @app.action
    async def mail(ctx: perdure.Context):
        return await ctx.effect("mail", post)

    async with started(memory, app, mail) as first:
        await output(first)
        await first.rollback("n", effects="compensate")
        await stall.reached.wait()
        memory.owners.update(dict.fromkeys(memory.owners, Liveness.EXPIRED))
        async with reopened(memory, app) as run:
            assert [cause.code for cause in (await run.wait()).waiting] == ["open_effect"]
            assert "may still be under way" in (await facts(run, "settled"))[-1].data["error"]["message"]
    assert undos == [1]


async def test_a_chore_that_keeps_failing_stalls_its_run_and_says_why(bench, store):
    class Abort(BaseException):
        pass

    @bench.app.repairer
    async def repair(failure):
        raise Abort("no way")

    bench.failing.add("a")
    async with started(store, bench.app, graph(node("a"))) as run:
        [cause] = (await run.wait()).waiting
    assert cause.code == "restart_budget"
    assert "Abort: no way" in cause.message


async def test_a_lease_that_is_lost_before_a_chore_begins_costs_no_repair(bench, store, monkeypatch):
    start, asked = chores._start, []

    def start_and_lose(live, *arguments):
        monkeypatch.setattr(chores, "_start", start)
        start(live, *arguments)
        live.scheduler.lose_lease()

    @bench.app.repairer
    async def repair(failure):
        asked.append(failure.node)
        return failure.patch(replace("a", node("b")))

    monkeypatch.setattr(chores, "_start", start_and_lose)
    bench.failing.add("a")
    async with started(store, bench.app, graph(node("a"))) as run:
        assert (await output(run), asked) == ({"b": "b1"}, ["a"])
        assert run._engine.system.counts["crashes"] == 0
