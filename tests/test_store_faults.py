"""What disks, files and clocks really do to a SQLite store."""

import contextlib
import os
import shutil
import sqlite3
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import anyio
import pytest
from store_support import basic_app, chain, facts, graph, node, opened, rows, until
from store_worker import Workers, lines, make_app

import perdure
from perdure.actors.world import World
from perdure.graph.errors import StoreUnavailable
from perdure.store import history

pytestmark = pytest.mark.anyio


def script(code, *arguments):
    prelude = "import anyio, os, sys, perdure\nfrom store_support import *\n"
    command = [sys.executable, "-c", prelude + textwrap.dedent(code), *arguments]
    return subprocess.run(command, cwd=Path(__file__).parent, capture_output=True, text=True, timeout=90)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


@pytest.fixture
def small_disk(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs", disk], capture_output=True
    ).returncode:
        pytest.skip("needs the right to mount a tmpfs")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


def fill(disk):
    with contextlib.suppress(OSError):
        (disk / "filler").write_bytes(bytes(8 << 20))


async def test_a_full_disk_pauses_work_and_loses_nothing(small_disk, caplog):
    app, calls = basic_app(), []

    @app.action
    async def costly() -> str:
        calls.append(fill(small_disk))
        return "x" * 1_000_000

    async with perdure.Runtime(small_disk / "runs.db", app) as runtime:
        run = await runtime.start(graph(node("c", "costly"), node("n", "count", after=["c"])))
        await until(lambda: "work is paused" in caplog.text)
        assert "full" in caplog.text
        assert (await run.snapshot()).nodes["c"].state == "RUNNING"
        (small_disk / "filler").unlink()
        assert (await run.result(), len(calls)) == (1, 1)
        assert await runtime.check() == []


async def test_a_store_opens_once_a_full_disk_is_freed(small_disk):
    async def free():
        await anyio.sleep(0.1)
        (small_disk / "filler").unlink()

    for id in ("on a new store", "on an old one"):
        fill(small_disk)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(free)
            async with perdure.Runtime(small_disk / "runs.db", basic_app()) as runtime:
                assert await (await runtime.start(chain(2), id=id)).result() == 2


def test_writes_that_fail_midway_lose_nothing(store):
    done = script(
        """
        import resource
        app, calls = basic_app(), []
        unlimited = resource.getrlimit(resource.RLIMIT_FSIZE)

        @app.action
        async def costly() -> str:
            calls.append(resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, unlimited[1])))
            return "x" * 1_000_000

        async def main():
            async with perdure.Runtime(sys.argv[1], app) as runtime:
                run = await runtime.start(graph(node("c", "costly")))
                await until(lambda: runtime._engine.store.counts["store_retries"] > 2)
                resource.setrlimit(resource.RLIMIT_FSIZE, unlimited)
                print(len(await run.result()), len(calls), await runtime.check())
        anyio.run(main)
        """,
        store,
    )
    assert done.stdout == "1000000 1 []\n", done.stderr


@pytest.mark.parametrize("name", ["runs.db", "new.db"])
async def test_a_read_only_folder_is_refused_with_the_cause(small_disk, name):
    async with perdure.Client(small_disk / "runs.db") as client:
        await client.start(chain(2), id="r")
    subprocess.run(["mount", "-o", "remount,ro", small_disk], check=True)  # root ignores a folder's mode
    with pytest.raises(perdure.StoreError, match=r"writable|Read-only"):
        async with perdure.Runtime(small_disk / name, basic_app()):
            pass
    subprocess.run(["mount", "-o", "remount,rw", small_disk], check=True)
    async with perdure.Runtime(small_disk / "runs.db", basic_app()) as runtime:
        assert await (await runtime.get("r")).result() == 2


async def test_a_locked_file_pauses_work_until_it_is_free(store, caplog, monkeypatch):
    monkeypatch.setattr("perdure.store.sqlite.BUSY_SECONDS", 0.05)
    app = basic_app()

    @app.action
    async def lock() -> int:
        other.execute("BEGIN IMMEDIATE")
        return 1

    async with perdure.Runtime(store, app) as runtime:
        with contextlib.closing(sqlite3.connect(store)) as other:
            run = await runtime.start(chain(3, "lock"))
            await until(lambda: "locked" in caplog.text)
            assert (await run.snapshot()).state == "RUNNING"
        assert await run.result() == 3
    assert len(facts(store, "claimed")) == 3


class Jumpy(World):
    offset = 0.0

    def now(self):
        return time.time() + self.offset


@pytest.mark.parametrize("jump", [-86_400 * 400, 86_400 * 400])
async def test_a_clock_that_jumps_stops_no_run_and_repeats_no_body(store, jump):
    app, world, calls = basic_app(), Jumpy(), []

    @app.action
    async def nap(ctx: perdure.Context) -> int:
        await ctx.sleep("nap", 0.05)
        return 1

    @app.action
    async def leap() -> None:
        calls.append(1)
        world.offset = jump

    async with perdure.Runtime(store, app, world=world) as runtime, perdure.Client(store) as client:
        steps = node("l", "leap"), node("n", "nap", after=["l"]), node("a", "ask", after=["n"])
        run = await runtime.start(graph(*steps))
        await run.answer((await run.wait()).questions[0].id, 7)
        assert (await run.result(), calls) == (7, [1])
        assert await (await client.start(chain(2, "nap"))).result() == 2
        assert await runtime.check() == []


async def test_a_timer_follows_the_clock_both_ways(store):
    app, world = basic_app(), Jumpy()

    @app.action
    async def hibernate(ctx: perdure.Context) -> int:
        await ctx.sleep("winter", 86_400)
        return 1

    async with perdure.Runtime(store, app, world=world) as runtime:
        run = await runtime.start(chain(2, "hibernate"))
        await until(lambda: facts(store, "released"))
        world.offset = -86_400 * 400
        await runtime._engine.recovery.ask(None)
        assert (await run.snapshot()).nodes["n0"].state == "WAITING"
        world.offset = 86_401
        assert await run.result() == 2


async def test_a_torn_log_loses_only_the_commit_that_was_under_way(tmp_path):
    store, log = tmp_path / "runs.db", tmp_path / "runs.db-wal"
    async with perdure.Client(store) as client:
        await client.start(chain(2), id="acknowledged")
        safe, main = log.stat().st_size, store.read_bytes()
        await client.start(chain(2), "x" * 9000, id="torn")
        whole = log.read_bytes()
    middle = (safe + len(whole)) // 2
    torn = [whole[:size] for size in (safe + 10, middle, len(whole) - 1)]
    for index, data in enumerate([*torn, whole[:middle] + b"\xff" * 512 + whole[middle + 512 :], whole]):
        (copy := tmp_path / f"{index}.db").write_bytes(main)
        Path(f"{copy}-wal").write_bytes(data)
        async with perdure.Runtime(copy, basic_app()) as runtime:
            ids = {run.id for run in await runtime.list()}
            assert ids == ({"acknowledged", "torn"} if data == whole else {"acknowledged"})
            assert await (await runtime.get("acknowledged")).result() == 2
            assert await runtime.check() == []


def run_sql(path, sql):
    with contextlib.closing(sqlite3.connect(path)) as connection:
        connection.executescript(sql)


def overwrite(path, offset, data):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(data)


SPOILERS = {
    "text": (lambda path: path.write_text("my notes\n"), "not a Perdure store"),
    "one byte": (lambda path: path.write_text("\n"), "not a Perdure store"),
    "foreign": (
        lambda path: (path.unlink(), run_sql(path, "CREATE TABLE runs (miles)")),
        "not a Perdure store",
    ),
    "newer": (lambda path: run_sql(path, "PRAGMA user_version = 2"), "upgrade Perdure"),
    "cut short": (lambda path: os.truncate(path, 10_000), "damaged"),
    "a bad page": (lambda path: overwrite(path, 4096, b"\xff" * 4096), "damaged"),
    "a dropped table": (lambda path: run_sql(path, "DROP TABLE commits"), "damaged"),
}


@pytest.mark.parametrize("kind", SPOILERS)
async def test_a_damaged_foreign_or_newer_file_is_refused_untouched(store, kind):
    async with perdure.Client(store) as client:
        await client.start(chain(2))
    spoil, cause = SPOILERS[kind]
    spoil(store)
    before = contents(store.parent)
    with pytest.raises(perdure.StoreError, match=cause):
        async with perdure.Runtime(store, basic_app()):
            pass
    assert contents(store.parent) == before


async def test_a_newer_store_with_a_leftover_log_is_refused_untouched(store, tmp_path):
    with opened(store) as backend:
        backend.execute("PRAGMA user_version = 2")
        for suffix in ("", "-wal"):
            shutil.copy(f"{store}{suffix}", tmp_path / f"copy.db{suffix}")
    before = contents(tmp_path)
    with pytest.raises(perdure.StoreError, match="upgrade Perdure"):
        async with perdure.Runtime(tmp_path / "copy.db", basic_app()):
            pass
    assert before.items() <= contents(tmp_path).items()


async def test_an_altered_value_is_an_error_and_never_a_result(store):
    async with perdure.Runtime(store, basic_app()) as runtime:
        await (await runtime.start(graph(node("e", "echo", value={"input": ""})), "x" * 5000, "r")).result()
    rows(store, "UPDATE blobs SET data = ?", b'"y"')
    async with perdure.Client(store) as client:
        with pytest.raises(perdure.StoreError, match="missing or altered"):
            await (await client.get("r")).result()


async def test_fifty_runs_left_by_a_kill_end_though_the_store_fails_during_recovery(
    store, tmp_path, monkeypatch
):
    with contextlib.closing(Workers(str(store), tmp_path)) as workers:
        async with perdure.Client(store) as client:
            for index in range(50):
                await client.start(chain(2, "held"), id=f"r{index}")
        workers.add()
        await until(lambda: len(lines(tmp_path / "starts")) == 50)
    (tmp_path / "gate").touch()
    load, loads = history.load, []

    def failing(backend, run):
        loads.append(run)
        if 20 <= len(loads) < 60:
            raise StoreUnavailable("disk I/O error")
        return load(backend, run)

    monkeypatch.setattr(history, "load", failing)
    async with perdure.Runtime(store, make_app(tmp_path)) as runtime:
        assert [await (await runtime.get(f"r{index}")).result() for index in range(50)] == [2] * 50
    assert len(loads) > 60


async def test_stored_bytes_grow_with_the_calls_and_not_with_the_context(tmp_path):
    app, sizes = perdure.App(), []

    async def tool(context: str, index: int) -> str:
        return f"{index:5000}"

    @app.action
    async def agent(ctx: perdure.Context, context: str, calls: int) -> None:
        for index in range(calls):
            await (ctx.effect if index % 2 else ctx.step)(f"call {index}", tool, context, index)

    for calls in (100, 200):
        async with perdure.Runtime(store := tmp_path / f"{calls}.db", app) as runtime:
            job = graph(node("a", "agent", context={"input": ""}, calls={"value": calls}))
            await (await runtime.start(job, "x" * 200_000)).result()
        sizes.append(store.stat().st_size)
    assert 1.5 < sizes[1] / sizes[0] < 2.2
    assert sizes[0] < 1_500_000


async def test_four_runtimes_share_a_file_with_a_paused_reader(store):
    wide = graph(*(node(f"n{index}", "count") for index in range(20)))

    async def fan_out(runtime):
        assert await (await runtime.start(wide)).result() == 1

    async with contextlib.AsyncExitStack() as stack:
        runtimes = [await stack.enter_async_context(perdure.Runtime(store, basic_app())) for _ in range(4)]
        await fan_out(runtimes[0])
        with contextlib.closing(sqlite3.connect(store)) as reader:
            paused = reader.execute("SELECT * FROM facts")
            paused.fetchone()
            async with anyio.create_task_group() as tasks:
                for runtime in runtimes * 3:
                    tasks.start_soon(fan_out, runtime)
            assert paused.fetchall()
    assert len(facts(store, "ended")) == 13 * 20
