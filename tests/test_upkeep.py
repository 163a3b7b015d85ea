"""Freeze, unfreeze, check, shadow, prune and backup."""

import subprocess
import threading

import anyio
import pytest
from postgres_cluster import cluster as cluster
from postgres_cluster import location as location
from store_support import basic_app, chain, facts, graph, node, opened, rows, until

import perdure
from perdure.graph import commands
from perdure.store import history

pytestmark = pytest.mark.anyio

TABLES = ("runs", "commits", "blobs", "blob_uses")


def gated_app():
    app, started, gate = basic_app(), anyio.Event(), anyio.Event()

    @app.action
    async def held() -> int:
        started.set()
        await gate.wait()
        return 1

    return app, started, gate


async def test_a_frozen_store_claims_patches_and_starts_nothing(location):
    app, started, gate = gated_app()
    async with perdure.Runtime(location, app) as runtime, perdure.Client(location) as client:
        ended, busy, asking = [await runtime.start(chain(2, first)) for first in ("count", "held", "ask")]
        await started.wait()
        await ended.result()
        question = (await asking.wait()).questions[0].id
        assert await client.freeze() == await client.freeze() == 2
        claims = facts(location, "claimed")
        gate.set()
        await asking.answer(question, 5)
        for refused in (lambda: runtime.start(chain(1)), lambda: client.start(chain(1))):
            with pytest.raises(perdure.Frozen):
                await refused()
        for run in (ended, busy):
            with pytest.raises(perdure.Frozen):
                await run.rollback("n0")
        async with perdure.Runtime(location, app):
            assert [cause.code for cause in (await busy.wait()).waiting] == ["frozen"]
            await until(lambda: not rows(location, "SELECT 1 FROM runs WHERE wake_at IS NOT NULL"))
        assert facts(location, "claimed") == claims
        assert [await client.unfreeze(), await client.unfreeze()] == [2, 0]
        assert [await busy.result(), await asking.result()] == [2, 6]
        assert await client.check() == await client.shadow() == []


async def test_a_freeze_or_an_unfreeze_that_was_cut_short_can_be_repeated(store):
    async with perdure.Client(store) as client:
        runs = [await client.start(chain(2), id=id) for id in "ab"]
        with opened(store) as backend:
            backend.set_frozen(True)
            history.transact(backend, "a", commands.freeze, lambda: 0.0)
            assert await client.freeze() == 2
            backend.set_frozen(False)
            history.transact(backend, "a", commands.thaw, lambda: 0.0)
        assert await client.unfreeze() == 1
        async with perdure.Runtime(store, basic_app()):
            assert [await run.result() for run in runs] == [2, 2]


@pytest.mark.parametrize("command", ["freeze", "unfreeze"])
async def test_a_store_that_closes_midway_is_not_taken_for_a_damaged_run(store, command):
    async with perdure.Client(store) as client:
        for id in "ab":
            await client.start(chain(2), id=id)
        if command == "unfreeze":
            await client.freeze()
        inner = client._engine.store
        client._engine.metrics.committed = lambda *_: setattr(inner.address, "retired", True)
        with pytest.raises(perdure.StoreError, match="closed"):
            await getattr(client, command)()


async def test_a_child_started_as_the_freeze_begins_does_not_fail_its_parent(store):
    app, started, gate = gated_app()
    parent = graph(node("h", "held"), node("c", "child", graph={"value": chain(2)}, after=["h"]))
    async with perdure.Runtime(store, app) as runtime:
        run = await runtime.start(parent)
        await started.wait()
        with opened(store) as backend:
            backend.set_frozen(True)
        gate.set()
        await until(lambda: facts(store, "intended"))
        await runtime.freeze()
        await runtime.unfreeze()
        assert await run.result() == 2


async def test_a_planted_fault_is_found_and_keeps_the_store_frozen(location):
    async with perdure.Runtime(location, basic_app()) as runtime:
        await (await runtime.start(chain(2), id="r")).result()
    async with perdure.Client(location) as client:
        await client.freeze()
        failed = """replace(facts, '"node":"n0","state":"SUCCEEDED"', '"node":"n0","state":"FAILED"')"""
        rows(location, f"UPDATE commits SET facts = {failed}")
        assert {difference.run for difference in await client.shadow()} == {"r"}
        with pytest.raises(perdure.UnsoundStore) as refusal:
            await client.unfreeze()
        assert refusal.value.violations == await client.check() != []
        with pytest.raises(perdure.Frozen):
            await client.start(chain(1))


async def test_a_run_that_cannot_be_read_does_not_stop_a_freeze(store):
    async with perdure.Client(store) as client:
        await client.start(chain(2), id="a")
        rows(store, "UPDATE commits SET facts = '[nonsense'")
        run = await client.start(chain(2), id="b")
        assert await client.freeze() == 1
        assert (await run.snapshot()).state == "WAITING"


async def test_commits_go_on_during_a_check(store, monkeypatch):
    reading, finish = threading.Event(), threading.Event()

    def slow_check(backend):
        before = backend.runs(None, None, 10)
        reading.set()
        finish.wait()
        assert backend.runs(None, None, 10) == before
        return []

    monkeypatch.setattr("perdure.testing.checker.check_store", slow_check)
    async with perdure.Runtime(store, basic_app()) as runtime, anyio.create_task_group() as tasks:
        tasks.start_soon(runtime.check)
        await until(reading.is_set)
        try:
            assert await (await runtime.start(chain(5))).result() == 5
        finally:
            finish.set()


async def test_prune_leaves_no_orphan_and_a_waiting_run_resumes_on_its_receipts(location):
    app, charges, shared = basic_app(), [], "shared" * 1000

    @app.action
    async def pay(ctx: perdure.Context, note: str) -> int:
        await ctx.effect("charge", lambda: charges.append(1))
        return await ctx.ask("n", "how many?", returns=int) + len(note)

    async with perdure.Runtime(location, app) as runtime:
        waiting = await runtime.start(graph(node("p", "pay", note={"input": ""})), shared, id="waiting")
        question = (await waiting.wait()).questions[0].id
    kept = [rows(location, f"SELECT count(*) FROM {table}") for table in TABLES]
    async with perdure.Runtime(location, app) as runtime:
        echo = graph(node("e", "echo", value={"input": ""}))
        runs = [await runtime.start(echo, f"{index:2000}" if index else shared) for index in range(101)]
        for run in runs:
            await run.result()
        assert await runtime.prune(3600) == 0
        assert await runtime.prune(0) == 101
        assert [rows(location, f"SELECT count(*) FROM {table}") for table in TABLES] == kept
        with pytest.raises(perdure.NotFound):
            await runs[0].snapshot()
    async with perdure.Runtime(location, app) as runtime:
        waiting = await runtime.get("waiting")
        await waiting.answer(question, 1)
        assert (await waiting.result(), charges) == (6001, [1])


async def test_prune_keeps_a_finished_child_for_as_long_as_its_parent(location):
    parent = graph(node("c", "child", graph={"value": chain(1)}), node("a", "ask", after=["c"]))
    async with perdure.Runtime(location, basic_app()) as runtime:
        run = await runtime.start(parent)
        question = (await run.wait()).questions[0].id
        assert await runtime.prune(0) == 0
        await run.answer(question, 1)
        await run.result()
    async with perdure.Client(location) as client:
        assert await client.prune(0) == 2
        assert await client.list() == []


async def test_prune_removes_an_unmerged_branch_and_not_the_workspace(app, store, tmp_path):
    (folder := tmp_path / "work").mkdir()
    texts = iter(["good", "bad"])

    @app.action(kind="execute")
    async def edit(ctx: perdure.Context) -> None:
        (ctx.workspace / "file").write_text(next(texts))

    @app.action(kind="verify")
    async def verify(ctx: perdure.Context) -> None:
        if (ctx.workspace / "file").read_text() != "good":
            raise perdure.CheckFailed

    async with perdure.Runtime(store, app) as runtime:
        run = await runtime.start(
            graph(node("e", "edit"), node("v", "verify", after=["e"])), workspace=folder
        )
        await run.result()
        await run.rollback("e", effects="repeat")
        assert (await run.wait()).state == "FAILED"
        assert list(tmp_path.glob("runs.db-workspaces/*/branch-*/files/file"))
        assert await runtime.prune(0) == 1
    assert list(tmp_path.glob("runs.db-workspaces/*/branch-*")) == []
    assert (folder / "file").read_text() == "good"


async def test_prune_removes_the_checkpoints_that_no_run_is_left_to_use(store, tmp_path):
    app = basic_app()
    app.action(lambda: 1, name="edit", kind="execute")
    async with perdure.Runtime(store, app) as runtime:
        for name, last in (("alone", "count"), ("shared", "count"), ("shared", "ask")):
            (tmp_path / name).mkdir(exist_ok=True)
            nodes = node("e", "edit"), node("last", last, after=["e"])
            run = await runtime.start(graph(*nodes), workspace=tmp_path / name)
            await run.wait()
        assert len(list(tmp_path.glob("runs.db-workspaces/*"))) == 2
        assert await runtime.prune(0) == 2
        assert len(list(tmp_path.glob("runs.db-workspaces/*"))) == 1
        assert [
            checkpoint.error for checkpoint in (await run.audit("e")).checkpoints if checkpoint.error
        ] == []


@pytest.mark.parametrize("age", [-1, float("nan"), "7d", True])
async def test_prune_refuses_a_bad_age(age):
    async with perdure.Client(":memory:") as client:
        with pytest.raises(perdure.UsageError, match="number of seconds"):
            await client.prune(age)


@pytest.mark.parametrize("location", ["sqlite", "memory"], indirect=True)
async def test_a_backup_taken_mid_run_finishes_and_replaces_nothing(location, tmp_path):
    (app, started, gate), copy = gated_app(), tmp_path / "copies" / "copy.db"
    async with perdure.Runtime(location, app) as runtime:
        await runtime.start(chain(3, "held"), id="r")
        await started.wait()
        with pytest.raises(perdure.StoreError, match="No such file"):
            await runtime.backup(copy)
        copy.parent.mkdir()
        await runtime.backup(copy)
        before = copy.read_bytes()
        with pytest.raises(perdure.UsageError, match="exists already"):
            await runtime.backup(copy)
        gate.set()
    assert (list(copy.parent.iterdir()), copy.read_bytes()) == ([copy], before)
    assert copy.stat().st_mode & 0o777 == 0o600
    async with perdure.Runtime(copy, app) as runtime:
        assert await (await runtime.get("r")).result() == 3
        assert await runtime.check() == []


async def test_on_postgres_the_backup_is_pg_dump(cluster, tmp_path):
    url = cluster.store(schema=(schema := f"dumped_{tmp_path.name[-1]}"))
    async with perdure.Client(url) as client:
        await client.start(chain(2), id="r")
        with pytest.raises(perdure.UsageError, match="pg_dump"):
            await client.backup(tmp_path / "copy")
    dump = subprocess.check_output([cluster.programs / "pg_dump", "--schema", schema, cluster.url])
    cluster.sql(f"DROP SCHEMA {schema} CASCADE")
    subprocess.run(
        [cluster.programs / "psql", "-q", "-v", "ON_ERROR_STOP=1", cluster.url], input=dump, check=True
    )
    async with perdure.Runtime(url, basic_app()) as runtime:
        assert await (await runtime.get("r")).result() == 2
