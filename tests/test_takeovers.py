"""Effects when an owner's lease merely ran out, and when an actor or a host stops at the worst moment."""

import contextlib
import types

import anyio
import pytest
from effect_kit import AT_ONCE, Stall, answer, fact, interrupt, one, output, reopened, standing, started

import perdure
from perdure import Context, NotPerformed
from perdure.actors.calls import Calls
from perdure.actors.live import LiveRun
from perdure.actors.starter import Starter
from perdure.store.backend import Liveness
from perdure.store.sqlite import Memory

pytestmark = pytest.mark.anyio


@contextlib.asynccontextmanager
async def taken_over(app, action, stall, **options):
    """The run under a second owner, while the first one's body is still at its stall."""
    memory = Memory()
    async with started(memory, app, action, **options):
        await stall.reached.wait()
        memory.owners.update(dict.fromkeys(memory.owners, Liveness.EXPIRED))
        async with reopened(memory, app) as run:
            yield run


@pytest.mark.parametrize(
    ("known", "ending", "calls"),
    [
        ({}, ("NEEDS_RECOVERY", "effect_in_doubt"), 1),
        ({"reconcile": lambda: NotPerformed}, ("NEEDS_RECOVERY", "effect_in_doubt"), 1),
        ({"reconcile": lambda: "found"}, ("SUCCEEDED", None), 1),
        ({"idempotent": True}, ("SUCCEEDED", None), 2),
    ],
)
async def test_an_expired_lease_is_no_proof_that_a_call_has_stopped(app, known, ending, calls):
    stall, made = Stall(), []

    @app.tool(**known)
    async def post() -> str:
        made.append(1)
        await stall()
        return "posted"

    @app.action
    async def mail(ctx: Context) -> str:
        return await ctx.effect("mail", post)

    async with taken_over(app, mail, stall) as run:
        assert await standing(run) == ending
    assert len(made) == calls


async def test_a_writer_whose_lease_expired_waits_even_if_it_has_not_written_yet(app):
    stall = Stall()
    async with taken_over(app, app.action(stall, name="edit", kind="execute", effect=False), stall) as run:
        assert await standing(run) == ("NEEDS_RECOVERY", "interrupted_write")
        assert "may still be writing" in await run.why("n")


async def test_every_request_of_a_body_may_be_decided_twice(app, store, monkeypatch):
    """As when an actor crashes between a commit and its reply."""
    request, calls = LiveRun.request, []

    async def twice(self, decide):
        await request(self, decide)
        return await request(self, decide)

    monkeypatch.setattr(LiveRun, "request", twice)

    @app.tool(reconcile=lambda: "found")
    def flaky() -> str:
        calls.append("flaky")
        raise OSError

    @app.action(effect=True)
    async def inner() -> None:
        calls.append("child")

    @app.action(retry=AT_ONCE)
    async def agent(ctx: Context) -> str:
        await ctx.step("step", ctx.spend, tokens=1)
        await ctx.effect("effect", calls.append, "effect")
        await ctx.child("child", one(inner))
        await ctx.ask("ask", "?")
        return await ctx.effect("flaky", flaky)

    async with started(store, app, agent) as run:
        await answer(run, "yes")
        assert await output(run) == "found"
        kinds = [event.kind async for event in run.events()]
        assert [kinds.count(kind) for kind in ("stepped", "spent", "asked", "intended")] == [1, 1, 1, 3]
    assert calls == ["effect", "child", "flaky"]


@pytest.mark.parametrize("then", ["resumed", "cancelled"])
async def test_a_host_stops_between_a_childs_intent_and_its_start(app, store, monkeypatch, then):
    stall, start = Stall(), Starter.start_child

    async def late(*arguments):
        await stall()
        await start(*arguments)

    monkeypatch.setattr(Starter, "start_child", late)
    inner = app.action(lambda: "done", name="inner")

    @app.action
    async def parent(ctx: Context) -> str:
        return await ctx.child("c", one(inner))

    await interrupt(store, app, parent, stall)
    if then == "cancelled":
        async with perdure.Client(store) as client:
            await (await client.get("r")).skip("n")
    async with reopened(store, app) as run:
        end = await run.wait()
    assert (end.nodes["n"].result, len(end.children)) == (("done", 1) if then == "resumed" else (None, 0))


async def test_a_late_receipt_overrules_a_person_who_said_it_had_not_happened(app, store):
    release, calls = anyio.Event(), []

    async def post() -> str:
        calls.append(1)
        await release.wait()
        return "posted"

    @app.action(timeout=1, retry=AT_ONCE)
    def mail(ctx: perdure.SyncContext) -> str:
        return ctx.effect("mail", post)

    async with started(store, app, mail) as run:
        await fact(run, "halted")
        await run.resolve("n", "resume", performed={"mail": NotPerformed})
        release.set()
        assert await output(run) == "posted"
    assert calls == [1]


@pytest.mark.parametrize(
    ("of_tool", "of_undo", "undos", "state"),
    [
        ({}, None, 1, "WAITING"),
        ({}, {"idempotent": True}, 2, "SUCCEEDED"),
        ({}, {"reconcile": lambda text: NotPerformed}, 2, "SUCCEEDED"),
        ({}, {"reconcile": lambda text: None}, 1, "SUCCEEDED"),
        ({"reconcile": lambda text: "still there"}, None, 2, "SUCCEEDED"),
        ({"reconcile": lambda text: NotPerformed}, None, 1, "SUCCEEDED"),
    ],
)
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_an_undo_that_was_cut_off_is_an_effect_in_doubt_too(app, store, of_tool, of_undo, undos, state):
    stall, undone = Stall(), []

    async def retract(text: str, result: str = "") -> None:
        undone.append((text, result))
        await stall()

    if of_undo is not None:
        app.tool(retract, **of_undo)

    @app.tool(undo=retract, **of_tool)
    def post(text: str) -> str:
        return "posted"

    @app.action
    async def mail(ctx: Context) -> str:
        return await ctx.effect("mail", post, "hello")

    async with started(store, app, mail) as run:
        await output(run)
        await run.rollback("n", effects="compensate")
        await stall.reached.wait()
    async with reopened(store, app) as run:
        assert (await run.wait()).state == state
        if state == "WAITING":
            await run.resolve("n", "resume", performed={"undo:mail": None})
            await output(run)
    assert undone == [("hello", "posted")] * undos


@pytest.mark.parametrize("begins", [True, False])
async def test_a_closing_runtime_can_wait_out_a_thread_whether_or_not_it_ever_begins(begins):
    noted, ran = [], []

    async def in_thread(run):
        noted.extend([*calls.threads, run])
        if begins:
            return run()
        raise TimeoutError

    calls = Calls(types.SimpleNamespace(in_thread=in_thread))
    with contextlib.suppress(TimeoutError):
        await calls.in_thread(lambda: ran.append(1))
    lock, run = noted
    run()
    assert (lock.locked(), calls.threads, len(ran)) == (False, set(), begins)


async def test_a_last_attempt_that_leaves_an_effect_open_fails_once_that_is_reconciled(app, store):
    called = anyio.Event()

    @app.tool(reconcile=lambda: "found")
    async def post() -> str:
        called.set()
        await anyio.sleep_forever()

    @app.action
    async def mail(ctx: Context) -> None:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(ctx.effect, "mail", post)
            await called.wait()
            raise OSError

    async with started(store, app, mail) as run:
        assert await standing(run) == ("FAILED", "error")
        audit = await run.audit("n")
    assert ([receipt.result for receipt in audit.receipts], audit.open_effects) == (["found"], [])


async def test_a_runtime_that_finds_its_lease_gone_stops_its_bodies_and_starts_afresh(app):
    stall, memory = Stall(), Memory()
    async with started(memory, app, app.action(stall, name="work")) as run:
        await stall.reached.wait()
        [backend], [owner] = memory.backends, memory.owners
        backend.lapsed = lambda: run._engine.scheduler.owner == owner
        memory.owners[owner] = Liveness.EXPIRED
        memory.announce()
        await output(run)
        kinds = [event.kind async for event in run.events()]
    assert (kinds.count("adopted"), kinds.count("interrupted"), kinds.count("claimed")) == (2, 1, 2)
