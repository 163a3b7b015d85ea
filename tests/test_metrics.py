"""Each figure is made to move, and nothing that a run handles reaches a span or a log record."""

import contextlib
import logging
import re
import sqlite3
import subprocess
import sys
import time
from pathlib import Path

import anyio
import pytest
from optional import need

import perdure
from perdure.actors import metrics
from perdure.actors.group import GroupActor
from perdure.actors.slots import Ready
from perdure.actors.world import World

pytestmark = pytest.mark.anyio
SECRET = "swordfish"


def graph(*nodes):
    return {"id": "g", "nodes": list(nodes)}


def node(id, action="ok", **fields):
    return {"id": id, "action": action, **fields}


class Clock(World):
    """Time passes only when the test says so."""

    seconds = time.time()

    def now(self):
        return self.seconds


@pytest.fixture
def app():
    app = perdure.App()

    @app.action
    async def ok(number: int = 0) -> int:
        return number

    @app.action(retry=perdure.Retry(2, backoff_seconds=0))
    async def broken(text: str = ""):
        raise ValueError(text)

    @app.action
    async def asks(ctx: perdure.Context, text: str = ""):
        return await ctx.ask("q", text)

    return app


async def figures_after(store, app, document, input=None, **options):
    async with perdure.Runtime(store, app) as runtime:
        await (await runtime.start(document, input, **options)).wait()
        return await runtime.metrics()


async def until(runtime, name, least=1):
    with anyio.fail_after(30):
        while (figures := await runtime.metrics())[name] < least:
            await anyio.sleep(0.005)
    return figures


async def test_every_figure_is_there_from_the_start_and_in_the_manual(store, app):
    async with perdure.Runtime(store, app) as runtime:
        before = await runtime.metrics()
        await (await runtime.start(graph(node("a"), node("b", "broken")))).wait()
        assert (await runtime.metrics()).keys() == before.keys()
    assert not any(before.values())
    page = (Path(__file__).parents[1] / "docs" / "observability.md").read_text()
    assert before.keys() - set(re.findall(r"`(\w+)`", page)) == set()


async def test_endings_are_counted_by_class(store, app):
    app.action(anyio.sleep_forever, name="slow", timeout=0.01)
    app.action(lambda: 1 / 0, name="routed", kind="route", fallback="other")

    @app.action(kind="verify")
    async def check():
        raise perdure.CheckFailed

    @app.action(effect=True)
    async def costly(ctx: perdure.Context):
        await ctx.spend(tokens=2)

    document = graph(
        *(node(name, name) for name in ("ok", "broken", "slow", "routed", "check", "costly")),
        node("unfed", inputs={"number": {"node": "ok", "path": "absent"}}),
        node("skipped", after=["broken"]),
        node("follows", after=["broken"], on_false="fail"),
    )
    figures = await figures_after(store, app, document, budget={"tokens": 1})
    once = (
        "fallbacks skipped retries refused_for_input failed_worker failed_policy failed_timeout failed_check"
    )
    expected = {**dict.fromkeys([*once.split(), "failed_input", "failed_upstream"], 1), "succeeded": 2}
    assert {name: figures[name] for name in expected} == expected
    assert figures["claims"] == 8


async def test_a_missing_capability_is_no_fault_of_a_worker(store, app):
    async with perdure.Client(store) as client:  # no runtime has told it what the action needs
        await client.start(graph(node("a", "mail")), id="r", capabilities=[])
    app.action(lambda: None, name="mail", capabilities=["mail"])
    async with perdure.Runtime(store, app) as runtime:
        await (await runtime.get("r")).wait()
        figures = await runtime.metrics()
    assert (figures["failed_policy"], figures["failed_worker"], figures["adoptions"]) == (1, 0, 1)


async def test_waiting_for_people_and_for_code(store, app):
    @app.action
    async def costly(ctx: perdure.Context):
        await ctx.spend(tokens=2)

    @app.action(retry=perdure.Retry(2, backoff_seconds=0))
    async def doubtful(ctx: perdure.Context):
        await ctx.effect("e", lambda: 1 / 0)

    async with perdure.Client(store) as client:
        document = graph(node("a", "costly"), node("b", "doubtful"), node("c", "unwritten"))
        await client.start(document, id="r", budget={"tokens": 1})
    clock = Clock()
    clock.seconds = time.time()
    async with perdure.Runtime(store, app, world=clock) as runtime:
        run = await runtime.get("r")
        await run.wait()
        clock.seconds += 60
        figures = await runtime.metrics()
        names = ("refused_for_budget", "needs_recovery", "migration_required", "waiting_runs")
        assert [figures[name] for name in names] == [1, 1, 1, 1]
        assert figures["stuck_seconds"] == pytest.approx(60)
        await run.cancel()
        await run.wait()
        figures = await runtime.metrics()
    assert (figures["cancelled"], figures["waiting_runs"], figures["stuck_seconds"]) == (3, 0, 0)


async def test_latency_is_the_wait_for_a_slot(store, app):
    clock = Clock()

    @app.action
    async def minute():
        clock.seconds += 60

    async with perdure.Runtime(store, app, 1, world=clock) as runtime:
        await (await runtime.start(graph(node("a", "minute"), node("b", "minute")))).wait()
        figures = await runtime.metrics()
    assert figures["claim_latency_max_seconds"] == pytest.approx(60)
    assert figures["claim_latency_mean_seconds"] == pytest.approx(30)


async def test_reuse_and_replay(store, app):
    async with perdure.Runtime(store, app) as runtime:
        run = await runtime.start(graph(node("a"), node("b"), node("c"), node("d", after=["c"])))
        await run.wait()
        for id, rate in (("d", 0.75), ("c", 0.5)):
            await run.rollback(id)
            await run.wait()
            figures = await runtime.metrics()
            assert figures["reuse_rate"] == rate
    assert [figures[name] for name in ("revisions", "nodes_reused", "nodes_rerun")] == [2, 5, 3]
    assert figures["replays"] >= 2
    assert 0 < figures["replay_mean_seconds"] <= figures["replay_max_seconds"]


@pytest.mark.parametrize("name", ["found_by_sweep", "duplicates_folded"])
async def test_news_that_is_lost_or_doubled(store, app, name):
    heard = {"b": anyio.Event(), "c": anyio.Event()}

    @app.action
    async def held(id: str):
        await heard[id].wait()

    def intercept(address, message):
        if isinstance(address._actor, GroupActor) and not heard["c"].is_set():
            heard["c"].set()
            if name == "found_by_sweep":
                return True
            address.deliver(message)
        return False

    others = [node(id, "held", inputs={"id": {"value": id}}) for id in heard]
    async with perdure.Runtime(store, app, sweep_seconds=0.02) as runtime:
        runtime._engine.system.intercept = intercept
        run = await runtime.start(graph(node("a"), *others, node("join", after=["a", "b", "c"])))
        await until(runtime, "succeeded")
        heard["b"].set()
        await run.result()
        figures = await runtime.metrics()
    assert figures[name] >= 1
    assert figures["succeeded"] == 4


async def test_a_ready_node_that_the_projection_lost(store, app, monkeypatch):
    monkeypatch.setattr(Ready, "push", lambda *_: monkeypatch.undo())
    figures = await figures_after(store, app, graph(node("a")))
    assert (figures["projection_drift"], figures["succeeded"]) == (1, 1)


async def test_crashes_until_a_run_stalls(store, app):
    app.action(anyio.sleep_forever, name="forever")
    async with perdure.Runtime(store, app, grace_seconds=0) as runtime:
        run = await runtime.start(graph(node("a", "forever")))
        assert (await runtime.metrics())["live_runs"] == 1
        address = runtime._engine.scheduler.live[run.id].address
        while not (figures := await runtime.metrics())["stalls"]:
            address.crash(RuntimeError("planted"))
            address.deliver(None)
            await anyio.sleep(0.005)
    assert figures["crashes"] > figures["restarts"] > 0
    assert figures["dead_letters"] > 0


async def test_a_body_that_is_displaced_or_interrupted(store, app):
    began = anyio.Event()

    @app.action
    async def stubborn():
        began.set()
        with contextlib.suppress(anyio.get_cancelled_exc_class()):
            await anyio.sleep_forever()
        return "late"

    app.action(anyio.sleep_forever, name="forever")
    async with perdure.Runtime(store, app, grace_seconds=0) as runtime:
        run = await runtime.start(graph(node("a", "stubborn"), node("b", "forever")))
        await began.wait()
        async with perdure.Client(store) as client:
            removal = {"op": "remove", "node": "a"}
            await (await client.get(run.id)).patch(
                {"base_revision": 1, "expected_generation": 1, "ops": [removal]}
            )
        assert (await until(runtime, "late_results"))["conflicts"] == 1
        figures = runtime._engine.metrics.figures
    assert figures()["interruptions"] == 1


async def test_a_locked_store_fills_the_mailbox_and_then_a_batch(store, app, monkeypatch):
    monkeypatch.setattr(metrics, "SURVEY_SECONDS", 0.01)
    async with perdure.Runtime(store, app) as runtime, anyio.create_task_group() as tasks:
        with contextlib.closing(sqlite3.connect(store, isolation_level=None)) as other:
            other.execute("BEGIN IMMEDIATE")
            for _ in range(10):
                tasks.start_soon(runtime.start, graph(node("a")))
            await until(runtime, "mailbox_depth", 2)
            await until(runtime, "store_retries")
        figures = await until(runtime, "succeeded", 10)
    assert figures["batch_size"] == figures["appends"] / figures["commits"] > 1


async def test_a_lease_that_the_store_reports_lost(store, app, monkeypatch):
    async with perdure.Runtime(store, app) as runtime:
        answers = iter([True])
        monkeypatch.setattr(runtime._engine.store.backend, "lapsed", lambda: next(answers, False))
        assert (await until(runtime, "lost_leases"))["lost_leases"] == 1


async def test_log_records_say_where_and_never_what(store, app, caplog):
    caplog.set_level(logging.DEBUG, "perdure")
    text = {"text": {"input": ""}}
    async with perdure.Runtime(store, app) as runtime:
        document = graph(node("a\N{LINE SEPARATOR}", "broken", inputs=text), node("b", "asks", inputs=text))
        run = await runtime.start(document, SECRET, id="r")
        await run.answer((await run.wait()).questions[0].id, SECRET)
        assert (await run.wait()).nodes["b"].result == SECRET
    records = [record for record in caplog.records if record.name == "perdure.attempt"]
    assert [(r.run, r.revision, r.attempt, r.event, r.error_type) for r in records if r.node != "b"] == [
        ("r", 1, 1, "claimed", None),
        ("r", 1, 1, "erred", "ValueError"),
        ("r", 1, 2, "claimed", None),
        ("r", 1, 2, "failed", "ValueError"),
    ]
    assert [r.event for r in records if r.node == "b"] == ["claimed", "suspended", "claimed", "succeeded"]
    assert all(record.getMessage().isprintable() for record in records)
    assert SECRET not in repr([vars(record) for record in caplog.records])


@pytest.fixture
def sdk(monkeypatch):
    need("opentelemetry.sdk")
    import opentelemetry.metrics
    from opentelemetry import trace
    from opentelemetry.sdk.metrics import MeterProvider
    from opentelemetry.sdk.metrics.export import InMemoryMetricReader
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import SimpleSpanProcessor
    from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

    class Sdk:
        spans, reader = InMemorySpanExporter(), InMemoryMetricReader()
        tracers, meters = TracerProvider(), MeterProvider([reader])
        tracers.add_span_processor(SimpleSpanProcessor(spans))

        def set_up(self):  # the API's own setters work once in a process
            monkeypatch.setattr(trace, "get_tracer_provider", lambda: self.tracers)
            monkeypatch.setattr(opentelemetry.metrics, "get_meter_provider", lambda: self.meters)

        def points(self):
            data = self.reader.get_metrics_data()
            found = data.resource_metrics[0].scope_metrics[0].metrics if data else []
            return {metric.name.removeprefix("perdure."): metric.data.data_points[0] for metric in found}

    return Sdk()


async def test_spans_hold_a_bodys_own_and_no_values(store, app, sdk):
    @app.action
    def traced(text: str):
        with sdk.tracers.get_tracer("user").start_as_current_span("inner"):
            return text

    text = {"text": {"input": ""}}
    async with perdure.Runtime(store, app) as runtime:
        sdk.set_up()
        document = graph(node("a", "traced", inputs=text), node("b", "broken", inputs=text, after=["a"]))
        await (await runtime.start(document, SECRET, id="r")).wait()
    inner, outer, _, failed = spans = sdk.spans.get_finished_spans()
    assert (outer.name, inner.parent.span_id) == ("traced", outer.context.span_id)
    assert outer.status.is_ok and not failed.status.is_ok
    assert dict(failed.attributes) == {
        "perdure.run": "r",
        "perdure.revision": 1,
        "perdure.node": "b",
        "perdure.attempt": 2,
        "perdure.outcome": "error",
        "error.type": "ValueError",
    }
    assert SECRET not in "".join(span.to_json() for span in spans)


async def test_figures_are_exported_while_open_and_add_up_over_runtimes(store, app, sdk, monkeypatch):
    monkeypatch.setattr(metrics, "PUSH_SECONDS", 0.01)
    sdk.set_up()
    async with perdure.Runtime(store, app) as runtime:
        run = await runtime.start(graph(node("a"), node("b", "asks")))
        await run.wait()
        with anyio.fail_after(30):
            while not getattr(sdk.points().get("stuck_seconds"), "value", 0):
                await anyio.sleep(0.01)
    async with perdure.Runtime(store, app) as runtime:
        run = await runtime.get(run.id)
        await run.rollback("a")
        await run.wait()
        names = {name.replace("_mean", "").replace("_max", "") for name in await runtime.metrics()}
    points = sdk.points()
    assert points.keys() == names
    assert (points["succeeded"].value, points["claim_latency_seconds"].count) == (2, 3)


def test_opentelemetry_is_not_imported_unasked():
    script = """
import sys, perdure
app = perdure.App()
app.action(lambda: 1, name="one")
perdure.run({"id": "g", "nodes": [{"id": "a", "action": "one"}]}, app=app, id="r", store=":memory:")
print([name for name in sys.modules if name.startswith(("opentelemetry", "cloudpickle", "ray"))])
from opentelemetry import metrics, trace
from perdure.actors.telemetry import find
print(find("trace", "tracer"), find("metrics", "meter"))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\nNone None\n"
