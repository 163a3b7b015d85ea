"""Steps and effects: what is recorded, what is replayed, and what stops for a person."""

import asyncio
import contextlib
import functools
import subprocess
import threading
from pathlib import Path

import anyio
import attrs
import pytest
from effect_kit import (
    AT_ONCE,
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

import perdure
from perdure import Context, NotPerformed, SyncContext

pytestmark = pytest.mark.anyio
asyncio_only = pytest.mark.parametrize("anyio_backend", ["asyncio"])

IN_DOUBT = ("NEEDS_RECOVERY", "effect_in_doubt")


@attrs.frozen
class Letter:
    to: str
    pages: tuple[int, ...] = (1,)


class Bounced(Exception):
    pass


@pytest.fixture
def sent():
    return []


@pytest.fixture
def send(sent):
    def send(text: str) -> str:
        sent.append(text)
        return f"sent {text}"

    return send


# Steps


async def test_a_step_is_paid_for_once_and_reads_the_same_on_replay(app, store):
    paid, seen = [], []

    async def draft(to: str, *, pages: int) -> Letter:
        paid.append(to)
        return Letter(to * 5000, (pages,))

    @app.action(retry=AT_ONCE)
    async def write(ctx: Context) -> None:
        seen.append(await ctx.step("draft", draft, "ann", pages=2))
        seen.append(await ctx.step("pair", lambda: [1, 2], returns=list[float]))
        if ctx.attempt == 1:
            raise OSError

    async with started(store, app, write) as run:
        await output(run)
        assert [(step.key, step.attempt) for step in (await run.audit("n")).steps] == [
            ("draft", 1),
            ("pair", 1),
        ]
    assert paid == ["ann"]
    assert seen == [Letter("ann" * 5000, (2,)), [1, 2]] * 2


async def test_steps_are_found_by_key_and_done_anew_with_other_arguments(app, store, send, sent):
    @app.action(retry=AT_ONCE)
    def work(ctx: SyncContext) -> list[str]:
        if ctx.attempt == 1:
            ctx.step("a", send, "a"), ctx.step("b", send, "b"), ctx.step("c", send, "old")
            raise OSError
        return [ctx.step("c", send, "new"), ctx.step("b", send, "b"), ctx.step("a", send, "a")]

    async with started(store, app, work) as run:
        assert await output(run) == ["sent new", "sent b", "sent a"]
    assert sent == ["a", "b", "old", "new"]


async def test_a_step_costs_one_commit_an_effect_two_and_a_chunk_none(app, store, send):
    commits = {}

    @app.action
    async def work(ctx: Context) -> None:
        for name, call in {"step": ctx.step, "effect": ctx.effect}.items():
            before = (await runtime.metrics())["commits"]
            for index in range(20):
                ctx.emit(index)
                await call(f"{name} {index}", send, "x")
            commits[name] = (await runtime.metrics())["commits"] - before

    async with perdure.Runtime(store, app) as runtime:
        await output(await runtime.start(one(work)))
    # On a slow machine a chunk can come due between two records.
    assert 20 <= commits["step"] < 30
    assert 40 <= commits["effect"] < 50


@pytest.mark.parametrize(
    ("misuse", "words"),
    [
        (lambda ctx: ctx.step("used", str), '"used" has been used'),
        (lambda ctx: ctx.effect("used", str), '"used" has been used'),
        (lambda ctx: ctx.ask("used", "?"), '"used" has been used'),
        (lambda ctx: ctx.step("", str), "a key is printable text"),
        (lambda ctx: ctx.step(7, str), "a key is printable text"),
        (lambda ctx: ctx.step("k", "a result"), "pass the function and then its arguments"),
        (lambda ctx: ctx.effect("k", str, threading.Lock()), "argument 1"),
        (lambda ctx: ctx.step("k", lambda: float("nan")), "result"),
        (lambda ctx: ctx.ask("k", 7), "must be text"),
        (lambda ctx: ctx.sleep("k", "1h"), "a number of seconds"),
        (lambda ctx: ctx.spend(tokens="9"), "a finite number"),
        (lambda ctx: ctx.workspace, "no workspace"),
    ],
)
@asyncio_only
async def test_misuse_fails_the_node_and_says_how(app, misuse, words):
    @app.action
    async def work(ctx: Context) -> None:
        await ctx.step("used", str)
        await misuse(ctx)

    async with started(":memory:", app, work) as run:
        assert words in await error(run)
        assert (await run.wait()).open_effects == []


async def test_calls_nest_in_steps_and_the_context_can_be_passed_down(app, store, send, sent):
    async def turn(ctx: Context, text: str) -> str:
        first = await ctx.effect("first", send, text)
        return f"{first}, {await ctx.ask('more', 'more?')}"

    @app.action(retry=AT_ONCE)
    async def agent(ctx: Context) -> str:
        said = await ctx.step("turn", turn, ctx, "hello")
        if ctx.attempt == 1:
            raise OSError
        return said

    async with started(store, app, agent) as run:
        await answer(run, "no")
        assert await output(run) == "sent hello, no"
    assert sent == ["hello"]


# Receipts


@pytest.mark.parametrize("sync", [False, True])
async def test_a_retry_gets_the_receipt(app, store, send, sent, sync):
    keys = set()

    def finish(ctx, receipt):
        keys.add((ctx.idempotency_key("charge"), ctx.idempotency_key("other")))
        if ctx.attempt == 1:
            raise OSError
        return receipt

    def blocking(ctx: SyncContext) -> str:
        return finish(ctx, ctx.effect("charge", send, text="5"))

    async def awaiting(ctx: Context) -> str:
        return finish(ctx, await ctx.effect("charge", send, text="5"))

    graph = one(app.action(blocking if sync else awaiting, retry=AT_ONCE))
    async with perdure.Runtime(store, app) as runtime:
        assert await output(await runtime.start(graph)) == "sent 5"
        assert (sent, len(keys)) == (["5"], 1)
        await output(await runtime.start(graph))
    assert len({key for pair in keys for key in pair}) == 4


async def test_the_intent_is_durable_before_the_call(app, store):
    async def look() -> list[str]:
        async with perdure.Client(store) as client:
            return [effect.key for effect in (await (await client.get("r")).snapshot()).open_effects]

    @app.action
    async def work(ctx: Context) -> list[str]:
        return await ctx.effect("look", look)

    async with started(store, app, work) as run:
        assert await output(run) == ["look"]


@pytest.fixture
def mailer(app, sent):
    """An action whose first call of its tool is cut off, before or after the mail has gone."""

    def make(*, gone=True, **known):
        stall = Stall()

        @app.tool(**known)
        async def post(letter: Letter) -> str:
            if not gone:
                await stall()
            sent.append(letter.to)
            await stall()
            return "posted"

        @app.action
        async def mail(ctx: Context) -> str:
            return await ctx.effect("mail", post, Letter("ann"))

        return mail, stall

    return make


@pytest.mark.parametrize(
    ("how", "said", "ending", "calls"),
    [
        ("resume", {"performed": {"mail": "by hand"}}, ("SUCCEEDED", "by hand", []), 1),
        ("resume", {"performed": {"mail": NotPerformed}}, ("SUCCEEDED", "posted", []), 2),
        ("keep", {"result": "kept"}, ("SUCCEEDED", "kept", []), 1),
        ("cancel", {"performed": {"mail": "by hand"}}, ("FAILED", None, []), 1),
        ("cancel", {}, ("WAITING", None, ["mail"]), 1),
    ],
)
async def test_a_call_that_was_cut_off_waits_for_a_person(app, store, mailer, sent, how, said, ending, calls):
    await interrupt(store, app, *mailer())
    async with reopened(store, app) as run:
        assert await standing(run) == IN_DOUBT
        [cause] = (await run.snapshot()).waiting
        assert cause.remedy.startswith("perdure resolve r n resume") and "check first" in cause.message
        [effect] = (await run.audit("n")).to_dict()["open_effects"]
        assert (effect["tool"], effect["arguments"]) == ("post", [{"to": "ann", "pages": [1]}])
        await run.resolve("n", how, **said)
        end = await run.wait()
    assert (end.state, end.nodes["n"].result, [effect.key for effect in end.open_effects]) == ending
    assert len(sent) == calls


async def test_a_resolution_that_cannot_be_right_changes_nothing(app, store, mailer):
    await interrupt(store, app, *mailer())
    async with reopened(store, app) as run:
        before = await run.wait()
        for how, performed, refusal, words in [
            ("retry", {}, perdure.UsageError, "unknown resolution"),
            ("resume", {}, perdure.UsageError, 'whether the effect "mail" happened'),
            ("resume", {"mial": "x"}, perdure.UsageError, 'did you mean "mail"'),
            ("resume", {"mail": 7}, perdure.BadValue, "mail"),
            ("restore", {"mail": "x"}, perdure.UsageError, "no checkpoint"),
        ]:
            with pytest.raises(refusal, match=words):
                await run.resolve("n", how, performed=performed)
        assert await run.snapshot() == before
        await run.resolve("n", "keep", result="x")
        with pytest.raises(perdure.TooLate):
            await run.resolve("n", "cancel")


async def test_a_result_of_the_wrong_type_from_a_client_is_asked_for_again(app, store, mailer, sent):
    await interrupt(store, app, *mailer())
    async with reopened(store, app) as run, perdure.Client(store) as client:
        await run.wait()
        await (await client.get("r")).resolve("n", "resume", performed={"mail": True})
        assert await standing(run) == IN_DOUBT
        assert "result" in (await run.audit("n")).open_effects[0].error.message
        await run.resolve("n", "resume", performed={"mail": "yes"})
        assert await output(run) == "yes"
    assert sent == ["ann"]


async def test_an_idempotent_call_that_was_cut_off_is_made_again(app, store, mailer, sent):
    await interrupt(store, app, *mailer(idempotent=True))
    async with reopened(store, app) as run:
        assert await output(run) == "posted"
    assert sent == ["ann", "ann"]


@pytest.mark.parametrize("gone", [True, False])
@pytest.mark.parametrize("denial", ["class", "instance", "raised"])
async def test_reconcile_settles_a_call_that_was_cut_off(app, store, mailer, sent, gone, denial):
    def find(letter):
        if letter == Letter("ann") and sent:
            return "found"
        if denial == "raised":
            raise NotPerformed
        return NotPerformed if denial == "class" else NotPerformed("no such mail")

    await interrupt(store, app, *mailer(gone=gone, reconcile=find))
    async with reopened(store, app) as run:
        assert await output(run) == ("found" if gone else "posted")
    assert sent == ["ann"]


@asyncio_only
@pytest.mark.parametrize("find", [lambda letter: 1 / 0, lambda letter: 7])
async def test_a_reconcile_that_cannot_tell_leaves_it_to_a_person(app, store, mailer, sent, find):
    await interrupt(store, app, *mailer(reconcile=find))
    async with reopened(store, app) as run:
        assert await standing(run) == IN_DOUBT
        assert (await run.audit("n")).open_effects[0].error is not None
    assert sent == ["ann"]


@asyncio_only
@pytest.mark.parametrize("nothing", [None, False])
async def test_a_reconcile_that_finds_nothing_is_not_taken_for_a_receipt(app, store, nothing):
    stall = Stall()

    @app.tool(reconcile=lambda: nothing)
    async def post():
        await stall()

    @app.action
    async def mail(ctx: Context) -> None:
        await ctx.effect("mail", post)

    await interrupt(store, app, mail, stall)
    async with reopened(store, app) as run:
        assert await standing(run) == IN_DOUBT
        assert "NotPerformed" in (await run.audit("n")).open_effects[0].error.message


async def test_none_is_the_receipt_of_a_tool_that_returns_nothing(app, store):
    stall = Stall()

    @app.tool(reconcile=lambda *paths, size: None if (paths, size) == (("a",), Path("b")) else NotPerformed)
    async def post(*paths, size: Path) -> None:
        await stall()

    @app.action
    async def mail(ctx: Context) -> None:
        await ctx.effect("mail", post, "a", size=Path("b"))

    await interrupt(store, app, mail, stall)
    async with reopened(store, app) as run:
        await output(run)
        assert (await fact(run, "settled")).data["status"] == "done"


async def test_a_deploy_that_dropped_the_reconcile_leaves_it_to_a_person(app, store, mailer):
    await interrupt(store, app, *mailer(reconcile=lambda letter: 1 / 0))
    bare = perdure.App()
    bare.action(lambda: None, name="mail")
    async with reopened(store, bare) as run:
        assert await standing(run) == IN_DOUBT
        assert "no reconcile" in (await run.audit("n")).open_effects[0].error.message


# Effects that raise


@pytest.mark.parametrize(
    ("raised", "known", "calls", "ending"),
    [
        (Bounced, {}, 1, IN_DOUBT),
        (SystemExit, {}, 1, IN_DOUBT),
        (Bounced, {"idempotent": True}, 2, ("SUCCEEDED", None)),
        (Bounced, {"reconcile": lambda: "found"}, 1, ("SUCCEEDED", None)),
        (Bounced, {"reconcile": lambda: NotPerformed}, 2, ("SUCCEEDED", None)),
        (NotPerformed, {}, 2, ("SUCCEEDED", None)),
    ],
)
async def test_an_effect_that_raised_may_have_happened(app, store, sent, raised, known, calls, ending):
    @app.tool(**known)
    def post() -> str:
        sent.append("call")
        if len(sent) == 1:
            raise raised
        return "posted"

    @app.action(retry=AT_ONCE)
    def mail(ctx: SyncContext) -> str:
        return ctx.effect("mail", post)

    async with started(store, app, mail) as run:
        assert await standing(run) == ending
    assert len(sent) == calls


@pytest.mark.parametrize(
    ("result", "calls", "ending"), [(NotPerformed, 3, ("FAILED", "error")), (object(), 1, IN_DOUBT)]
)
async def test_a_tool_that_returns_no_value(app, store, sent, result, calls, ending):
    @app.action(retry=AT_ONCE)
    async def mail(ctx: Context) -> None:
        await ctx.effect("mail", lambda: sent.append("call") or result)

    async with started(store, app, mail) as run:
        assert await standing(run) == ending
    assert len(sent) == calls


async def test_with_no_retry_left_an_effect_that_raised_fails_its_node(app, store):
    @app.action
    async def mail(ctx: Context) -> None:
        await ctx.effect("mail", lambda: 1 / 0)

    async with started(store, app, mail) as run:
        assert "ZeroDivisionError" in await error(run)
        assert [effect.status for effect in (await run.audit("n")).receipts] == ["raised"]


def local_error():
    class Local(Exception):
        pass

    return Local("full")


@pytest.mark.parametrize(
    "raised",
    [
        Bounced("full"),
        KeyError("k"),
        NotPerformed("no"),
        subprocess.CalledProcessError(1, "x"),
        local_error(),
    ],
    ids=repr,
)
async def test_a_body_that_caught_an_error_catches_it_again_after_a_suspension(app, store, sent, raised):
    seen = []

    def post():
        sent.append("call")
        raise raised

    @app.action
    async def mail(ctx: Context) -> str:
        try:
            return await ctx.effect("mail", post)
        except type(raised) as caught:
            seen.append(str(caught))
            return await ctx.ask("instead", "what now?")

    async with started(store, app, mail) as run:
        await answer(run, "phone")
        assert await output(run) == "phone"
    assert (sent, seen) == (["call"], [str(raised)] * 2)


@pytest.mark.parametrize("whole", [True, False])
async def test_an_inner_denial_does_not_speak_for_the_effect_around_it(app, store, sent, whole):
    def refuse():
        raise NotPerformed

    async def outer(ctx):
        sent.append("outer")
        await ctx.effect("inner", refuse)

    @app.action(retry=AT_ONCE, effect=whole)
    async def mail(ctx: Context) -> None:
        await (outer(ctx) if whole else ctx.effect("outer", functools.partial(outer, ctx)))

    async with started(store, app, mail) as run:
        assert await standing(run) == IN_DOUBT
    assert sent == ["outer"]


# Other arguments


@pytest.mark.parametrize(
    ("texts", "said", "expected", "receipt"),
    [
        ("abb", NotPerformed, ["a", "b"], "sent b"),
        ("abb", "a will do", ["a"], "a will do"),
        ("aba", NotPerformed, ["a"], "sent a"),
    ],
)
async def test_an_effect_with_other_arguments_stops_for_a_person(
    app, store, send, sent, texts, said, expected, receipt
):
    @app.action(retry=AT_ONCE)
    async def mail(ctx: Context) -> str:
        with contextlib.suppress(BaseException):
            result = await ctx.effect("mail", send, texts[ctx.attempt - 1])
        if ctx.attempt == 1:
            raise OSError
        return result

    async with started(store, app, mail) as run:
        assert await standing(run) == ("NEEDS_RECOVERY", "effect_changed")
        assert sent == ["a"]
        await run.resolve("n", "resume", performed={"mail": said})
        assert await output(run) == receipt
    assert sent == expected


async def test_the_key_of_a_performed_effect_cannot_become_a_step(app, store, send, sent):
    @app.action(retry=AT_ONCE)
    async def mail(ctx: Context) -> None:
        await (ctx.effect if ctx.attempt == 1 else ctx.step)("mail", send, "a")
        raise OSError

    async with started(store, app, mail) as run:
        assert "belongs to an effect" in await error(run)
    assert sent == ["a"]


async def test_a_person_cannot_deny_a_receipt(app, store, send):
    stall = Stall()

    @app.action(kind="execute", effect=False)
    async def mail(ctx: Context) -> None:
        await ctx.effect("mail", send, "a")
        await stall()

    await interrupt(store, app, mail, stall)
    async with reopened(store, app) as run:
        assert await standing(run) == ("NEEDS_RECOVERY", "interrupted_write")
        with pytest.raises(perdure.UsageError, match="has a receipt"):
            await run.resolve("n", "resume", performed={"mail": NotPerformed})


# A whole body as one effect


@pytest.mark.parametrize(("said", "calls"), [("done", 1), (NotPerformed, 2)])
async def test_a_whole_body_effect_is_not_run_again_unasked(app, store, sent, said, calls):
    stall = Stall()

    @app.action(effect=True)
    async def mail() -> str:
        sent.append("call")
        await stall()
        return "done"

    await interrupt(store, app, mail, stall)
    async with reopened(store, app) as run:
        assert await standing(run) == IN_DOUBT
        await run.resolve("n", "resume", performed={"(body)": said})
        assert await output(run) == "done"
    assert len(sent) == calls


@pytest.mark.parametrize(("raised", "calls"), [(OSError, 1), (NotPerformed, 3)])
async def test_a_whole_body_effect_is_retried_only_if_it_says_nothing_happened(
    app, store, sent, raised, calls
):
    @app.action(kind="execute", retry=AT_ONCE)
    def mail() -> None:
        sent.append("call")
        raise raised

    async with started(store, app, mail) as run:
        assert await standing(run) == (IN_DOUBT if calls == 1 else ("FAILED", "error"))
    assert len(sent) == calls


@pytest.mark.parametrize("whole", [True, False])
@pytest.mark.parametrize("wait", [lambda ctx: ctx.ask("k", "?"), lambda ctx: ctx.sleep("k", 1)])
async def test_an_effect_cannot_suspend(app, store, whole, wait):
    @app.action(effect=whole)
    async def mail(ctx: Context) -> None:
        await (wait(ctx) if whole else ctx.effect("outer", lambda: wait(ctx)))

    async with started(store, app, mail) as run:
        assert "which an effect cannot do" in await error(run)
        assert (await run.snapshot()).questions == []


# Timeouts, cancellation and tasks


async def test_a_timeout_in_mid_call_waits_for_a_person_even_with_no_retry(app, store):
    @app.action
    async def mail(ctx: Context) -> str:
        async def post():
            scope.cancel()
            await anyio.sleep_forever()

        with anyio.CancelScope() as scope:
            await ctx.effect("mail", post)
        raise TimeoutError

    async with started(store, app, mail) as run:
        assert await standing(run) == IN_DOUBT


async def test_a_call_that_its_body_gave_up_on_keeps_the_run_waiting(app, store):
    @app.action
    async def mail(ctx: Context) -> str:
        async def post():
            scope.cancel()
            await anyio.sleep_forever()

        with anyio.CancelScope() as scope:
            await ctx.effect("mail", post)
        return "gave up"

    async with started(store, app, mail) as run:
        assert [cause.code for cause in (await run.wait()).waiting] == ["open_effect"]
        await run.resolve("n", "keep")
        assert await output(run) == "gave up"


async def test_an_effect_under_a_cancelled_scope_is_not_called_and_leaves_no_doubt(app, store, send, sent):
    @app.action
    async def mail(ctx: Context) -> None:
        with anyio.CancelScope() as scope:
            scope.cancel()
            await ctx.effect("mail", send, "a")

    async with started(store, app, mail) as run:
        await output(run)
    assert sent == []


async def test_a_cancelled_run_ends_and_still_lists_its_open_effect(app, store, mailer):
    mail, stall = mailer()
    async with started(store, app, mail) as run:
        await stall.reached.wait()
        await run.cancel()
        end = await run.wait()
        assert (end.state, [(e.node, e.key) for e in end.open_effects]) == ("CANCELLED", [("n", "mail")])
        await run.resolve("n", "resume", performed={"mail": "seen"})
        assert (await run.wait()).open_effects == []


@pytest.mark.parametrize("known", [{}, {"reconcile": lambda letter: "found"}])
async def test_a_cancelled_losers_open_effect_keeps_the_run_waiting(app, store, mailer, known):
    mail, stall = mailer(**known)
    app.action(stall.reached.wait, name="quick")
    app.action(lambda: None, name="join")
    race = {"rule": "ANY_SUCCESS", "nodes": ["n", "quick"], "cancel_rest": True}
    nodes = [{"id": "n", "action": mail.name}, {"id": "quick", "action": "quick"}]
    graph = {"id": "g", "nodes": [*nodes, {"id": "join", "action": "join", "after": [race]}]}
    async with started(store, app, graph) as run:
        assert await standing(run) == ("CANCELLED", "cancel_rest")
        if not known:
            assert [cause.code for cause in (await run.wait()).waiting] == ["open_effect"]
            await run.resolve("n", "resume", performed={"mail": NotPerformed})
        await output(run)


async def test_a_thread_that_outlives_its_timeout_is_joined_before_reconciling(app, store, sent):
    entered, release, reconciled = threading.Event(), threading.Event(), []

    @app.tool(reconcile=lambda: reconciled.append(list(sent)) or ("found" if sent else NotPerformed))
    def post() -> str:
        entered.set()
        release.wait(60)
        sent.append("call")
        return "posted"

    @app.action(retry=AT_ONCE)
    async def mail(ctx: Context) -> str:
        if ctx.attempt > 1:
            return await ctx.effect("mail", post)
        async with anyio.create_task_group() as group:
            group.start_soon(ctx.effect, "mail", post)
            await until(entered.is_set)
            raise TimeoutError

    async with started(store, app, mail) as run:
        await fact(run, "erred")
        assert "old body" in await run.why("n")
        await anyio.sleep(0.05)  # time for a wrong reconcile
        release.set()
        assert await output(run) == "found"
    assert (sent, reconciled) == (["call"], [["call"]])


async def test_a_sync_body_that_outlives_its_timeout_starts_no_further_effect(app, store, send, sent):
    release, left = threading.Event(), threading.Event()

    @app.action(timeout=0.01)
    def mail(ctx: SyncContext) -> None:
        try:
            release.wait(60)
            ctx.effect("late", send, "late")
        finally:
            left.set()

    async with started(store, app, mail) as run:
        assert (await fact(run, "ended")).data["reason"] == "timeout"
        release.set()
        await until(left.is_set)
    assert sent == []


async def test_a_thread_that_outlives_its_runtime_keeps_the_next_one_off_its_run(app, store, sent):
    entered, release = threading.Event(), threading.Event()

    @app.tool(reconcile=lambda: "found" if sent else NotPerformed)
    def post() -> str:
        entered.set()
        release.wait(60)
        sent.append("call")
        return "posted"

    @app.action
    def mail(ctx: SyncContext) -> str:
        return ctx.effect("mail", post)

    async with started(store, app, mail):
        await until(entered.is_set)
    entered.clear()
    async with reopened(store, app) as run:
        await anyio.sleep(0.1)  # time for a wrong adoption
        assert not entered.is_set()
        release.set()
        assert await output(run) == "found"
    assert sent == ["call"]


async def test_parallel_effects_in_a_task_group_each_keep_their_receipt(app, store, send, sent):
    @app.action(retry=AT_ONCE)
    async def mail(ctx: Context) -> list[str]:
        names = "abcdef" if ctx.attempt == 1 else "fedcba"
        results = await together(*(functools.partial(ctx.effect, name, send, name) for name in names))
        if ctx.attempt == 1:
            raise OSError
        return results

    async with started(store, app, mail) as run:
        assert await output(run) == [f"sent {name}" for name in "fedcba"]
    assert sorted(sent) == list("abcdef")


@asyncio_only
async def test_an_effect_that_gather_left_running_gets_its_receipt(app, store, sent):
    calling, failed = anyio.Event(), anyio.Event()

    async def slow() -> str:
        calling.set()
        await failed.wait()
        sent.append("call")
        return "posted"

    async def broken():
        await calling.wait()
        raise OSError

    @app.action(retry=AT_ONCE)
    async def mail(ctx: Context) -> list[str]:
        try:
            return await asyncio.gather(ctx.effect("mail", slow), *([broken()] if ctx.attempt == 1 else []))
        finally:
            failed.set()

    async with started(store, app, mail) as run:
        assert await output(run) == ["posted"]
    assert sent == ["call"]


@asyncio_only
async def test_a_cancel_reaches_an_effect_in_a_bare_task(app, store):
    stall, left, tasks = Stall(), anyio.Event(), []

    async def post():
        try:
            await stall()
        finally:
            left.set()

    @app.action
    async def mail(ctx: Context) -> None:
        tasks.append(asyncio.create_task(ctx.effect("mail", post)))
        await anyio.sleep_forever()

    async with started(store, app, mail) as run:
        await stall.reached.wait()
        await run.cancel()
        await left.wait()
        await asyncio.gather(*tasks, return_exceptions=True)


async def test_a_blocking_call_from_the_event_loop_is_refused_and_hangs_nothing(app, store):
    @app.action
    def work(ctx: SyncContext) -> None:
        async def inner():
            ctx.step("inner", str)

        ctx.step("outer", inner)

    async with started(store, app, work) as run:
        assert "event loop" in await error(run)


async def test_a_tool_held_while_a_second_runtime_opens_the_store_starts_once(app, store, mailer, sent):
    mail, stall = mailer(idempotent=True)
    async with started(store, app, mail, sweep_seconds=0.005):
        await stall.reached.wait()
        async with reopened(store, app, sweep_seconds=0.005) as run:
            await anyio.sleep(0.05)  # ten sweeps of each
            assert (await run.snapshot()).nodes["n"].state == "RUNNING"
    assert sent == ["ann"]
