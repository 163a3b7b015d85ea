"""The fixed policies of the six kinds, and what an action may declare."""

import asyncio
import functools

import anyio
import pytest
from effect_kit import AT_ONCE, Stall, error, interrupt, one, output, reopened, standing, started, until

import perdure
from perdure import Context, SyncContext

pytestmark = pytest.mark.anyio


def failing(app, raised, **options):
    calls = []

    def fail() -> str:
        calls.append(1)
        raise raised

    return app.action(fail, **options), calls


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize(
    ("options", "raised", "ending", "attempts"),
    [
        ({}, OSError, ("FAILED", "error"), 1),
        ({"retry": 2}, OSError, ("FAILED", "error"), 2),
        ({"kind": "route"}, OSError, ("FAILED", "error"), 1),
        ({"kind": "route", "fallback": "simple", "retry": AT_ONCE}, OSError, ("SUCCEEDED", "fallback"), 3),
        ({"kind": "explore"}, OSError, ("FAILED", "error"), 3),
        ({"kind": "synthesize"}, OSError, ("FAILED", "error"), 1),
        ({"kind": "execute"}, OSError, ("FAILED", "error"), 1),
        ({"kind": "verify"}, perdure.CheckFailed, ("FAILED", "check_failed"), 1),
        ({"kind": "verify"}, OSError, ("FAILED", "infrastructure"), 3),
    ],
)
async def test_what_a_failure_means_for_each_kind(app, store, options, raised, ending, attempts):
    action, calls = failing(app, raised, **options)
    async with started(store, app, action) as run:
        assert await standing(run) == ending
        node = (await run.snapshot()).nodes["n"]
        assert raised.__name__ in await run.why("n")
    assert (len(calls), node.attempt, node.result) == (attempts, attempts, options.get("fallback"))


async def test_a_checker_that_hangs_is_broken_and_gives_no_verdict(app, store):
    check = app.action(
        lambda: anyio.sleep_forever(), name="check", kind="verify", timeout=0.01, retry=AT_ONCE
    )
    async with started(store, app, check) as run:
        assert await standing(run) == ("FAILED", "infrastructure")
        assert "after 3 attempts" in await run.why("n")


@pytest.mark.parametrize("working", [0, 1])
async def test_one_explorer_of_three_is_enough_and_none_fails_the_run(app, store, working):
    @app.action(kind="explore", retry=1)
    async def explore(number: int) -> int:
        return 1 // (number < working)

    plan = app.action(lambda found: list(found), name="plan", kind="synthesize")
    graph = perdure.Graph("g")
    explorers = [graph.add(f"e{number}", explore.bind(number=number)) for number in range(3)]
    graph.output = graph.add("n", plan.bind(found=perdure.successes(*explorers)))
    async with started(store, app, graph) as run:
        end = await run.wait()
    assert (end.state, end.nodes["n"].result) == [("FAILED", None), ("SUCCEEDED", ["e0"])][working]


async def test_a_run_that_fails_for_want_of_an_explorer_names_its_error(app, store):
    explore = app.action(lambda: 1 // 0, name="explore", kind="explore", retry=1)
    graph = perdure.Graph("g")
    graph.add("n", app.action(lambda found: found, name="use").bind(found=graph.add("e", explore)))
    async with started(store, app, graph) as run:
        with pytest.raises(perdure.RunFailed, match='"e" is FAILED: error, ZeroDivisionError'):
            await run.result()


async def test_explorers_share_a_bounded_pool_that_holds_no_one_else_up(app, store):
    release, entered = anyio.Event(), []

    @app.action(kind="explore")
    async def explore(item: int) -> None:
        entered.append(item)
        await release.wait()

    @app.action
    async def count() -> int:
        await until(lambda: len(entered) >= 2)
        await anyio.sleep(0.02)  # time for a third to start
        release.set()
        return len(entered)

    graph = perdure.Graph("g")
    graph.add("all", explore, for_each={"item": list(range(6))})
    graph.output = graph.add("count", count)
    async with started(store, app, graph, pools={"explore": 2}) as run:
        assert (await output(run), len(entered)) == (2, 6)


@pytest.mark.parametrize("kind", ["route", "explore", "verify"])
async def test_a_read_only_kind_cannot_perform_an_effect(app, store, kind):
    calls = []

    @app.action(kind=kind, retry=1)
    def read(ctx: SyncContext) -> None:
        ctx.step("outer", lambda: ctx.effect("write", calls.append, 1))

    async with started(store, app, read) as run:
        assert "read-only" in await error(run)
    assert calls == []


async def test_finalize_starts_only_when_every_other_node_has_ended(app, store):
    @app.action
    async def ask(ctx: Context) -> None:
        await ctx.ask("q", "?")

    graph = perdure.Graph("g")
    graph.add("n", app.action(lambda: None, name="last", kind="finalize"))
    graph.add("broken", failing(app, OSError)[0])
    graph.add("ask", ask)
    async with started(store, app, graph) as run:
        assert await standing(run) == ("PENDING", None)
        assert "every other node" in await run.why("n")
        await run.skip("ask")
        assert (await standing(run), (await run.wait()).state) == (("SUCCEEDED", None), "FAILED")


@pytest.mark.parametrize(
    ("chain", "options", "valid"),
    [
        ("route explore synthesize execute verify finalize", {}, True),
        ("execute plain verify finalize", {}, False),
        ("execute verify", {}, False),
        ("verify execute finalize", {}, False),
        ("finalize verify", {"constrained": False}, False),
        ("finalize finalize", {"constrained": False}, False),
        ("plain execute", {"constrained": False}, True),
    ],
)
def test_the_shapes_that_kinds_allow(app, chain, options, valid):
    for kind in dict.fromkeys(chain.split()):
        app.action(lambda: None, name=kind, kind=None if kind == "plain" else kind)
    nodes = [
        {"id": str(index), "action": kind, "after": [str(index - 1)] if index else []}
        for index, kind in enumerate(chain.split())
    ]
    assert (app.validate({"id": "g", "constrained": True, "nodes": nodes, **options}) == []) is valid


@pytest.mark.parametrize("field", [{"optional": True}, {"kind": "explore"}, {"effect": False}])
def test_a_document_cannot_relabel_an_action(app, field):
    app.action(lambda: None, name="plan", kind="synthesize")
    [problem] = app.validate({"id": "g", "nodes": [{"id": "n", "action": "plan", **field}]})
    assert next(iter(field)) in str(problem)


async def test_clean_shutdowns_spend_no_retry_and_are_no_crash_loop(app, store):
    @app.action
    async def work() -> None:
        await stall()

    for _ in range(11):
        stall = Stall()
        await interrupt(store, app, work, stall)
    async with reopened(store, app) as run:
        await output(run)


@pytest.mark.parametrize("sync", [False, True])
@pytest.mark.parametrize("raised", [asyncio.CancelledError(), SystemExit(0), StopIteration()], ids=repr)
async def test_a_body_that_raises_a_signal_fails_alone(app, store, raised, sync):
    def blocking():
        raise raised

    async def awaiting():
        raise raised

    async with started(store, app, app.action(blocking if sync else awaiting)) as run:
        assert type(raised).__name__ in await error(run)


async def test_an_error_that_cannot_be_printed_or_stored_is_still_recorded(app, store):
    class Unprintable(Exception):
        def __str__(self):
            raise TypeError

    graph = perdure.Graph("g")
    graph.add("n", failing(app, Unprintable)[0])
    graph.add("odd", failing(app, OSError("\0\ud800" + "x" * 10**6), name="odd")[0])
    async with started(store, app, graph) as run:
        assert "cannot be printed" in await error(run)
        assert len(await error(run, "odd")) < 10**5


def generator():
    yield


@pytest.mark.parametrize(
    ("function", "options", "words"),
    [
        (str.upper, {"kind": "exploer"}, 'did you mean "explore"'),
        (lambda: 0, {"executor": "fork"}, "unknown executor"),
        (lambda: 0, {"kind": "verify", "effect": True}, "read-only"),
        (lambda: 0, {"effect": "yes"}, "True or False"),
        (lambda: 0, {"fallback": 1}, "only a route"),
        (lambda: 0, {"timeout": 0}, "above 0"),
        (lambda: 0, {"retry": 0}, "1 or more"),
        (lambda: 0, {"capabilities": [7]}, "is a name"),
        (lambda: 0, {"result_version": "2"}, "whole number"),
        (lambda page: 0, {"accepts": {"page": (2, 1)}}, "one or more"),
        (lambda page: 0, {"accepts": {"pgae": 2}}, 'did you mean "page"'),
        (lambda page, /: 0, {}, "positional-only"),
        (generator, {}, "ctx.emit"),
    ],
)
def test_a_declaration_that_cannot_work_is_refused(app, function, options, words):
    with pytest.raises(perdure.UsageError, match=words):
        app.action(function, **options)


def test_an_action_with_the_wrong_context_is_named_by_validate(app):
    @app.action
    def blocking(ctx: Context) -> None: ...

    @app.action(executor="process")
    def remote(ctx: SyncContext) -> None: ...

    assert "perdure.SyncContext" in app.validate(one(blocking))[0].message
    assert "takes no context" in app.validate(one(remote))[0].message


async def test_partials_and_open_signatures_are_actions(app, store):
    def scale(factor: int, *unused, **numbers: int) -> dict[str, int]:
        return {name: factor * number for name, number in numbers.items()}

    double = app.action(functools.partial(scale, 2))
    assert (repr(double), double(a=1)) == ("<action scale>", {"a": 2})
    async with started(store, app, one(double, b=2)) as run:
        assert await output(run) == {"b": 4}


def test_a_backoff_grows_up_to_its_limit():
    retry = perdure.Retry(9, backoff_seconds=1, max_backoff_seconds=5, jitter=0)
    assert [retry.wait_seconds(failures, "seed") for failures in (1, 2, 3, 4, 10**6)] == [1, 2, 4, 5, 5]
    with pytest.raises(perdure.UsageError, match="not negative"):
        perdure.Retry(backoff_seconds=-1)
