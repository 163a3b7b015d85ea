"""Writes this format's fixture: a store with a run in every state and every way of waiting.

Run it, as `python tests/store_fixture.py`, only before a format is released. Later releases must open and
finish the file as it is.
"""

import contextlib
import io
import sqlite3
import sys
import tarfile
import tempfile
import time
from pathlib import Path

import anyio
from store_support import basic_app, chain, graph, node, opened, rows, until

import perdure
from perdure.actors.world import World
from perdure.graph import commands
from perdure.graph.facts import Error, Stalled
from perdure.graph.fold import record
from perdure.store import history
from perdure.store.backend import FORMAT_VERSION

FIXTURES = Path(__file__).resolve().parent / "fixtures"
PLACE = "/perdure-fixture"  # stands for the folder that the archive is unpacked in


def make_app(writing, version="1", complete=True):
    """While `writing`, the actions get stuck in their various ways. Afterwards they work."""
    app = basic_app(version)

    def send() -> int:
        if writing:
            raise ConnectionError("the line went dead")
        return 1

    @app.action
    async def busy(ctx: perdure.Context) -> int:
        ctx.emit("working")
        drafted = await ctx.step("draft", lambda: 1 if writing else 100)
        await anyio.sleep(3600 if writing else 0)
        return drafted

    @app.action
    async def nap(ctx: perdure.Context) -> int:
        await ctx.sleep("nap", 3600)
        return 1

    @app.action(retry=perdure.Retry(2, backoff_seconds=60))
    async def flaky() -> int:
        return send()

    @app.action
    async def broken(ctx: perdure.Context) -> int:
        if ctx.run_id == "proposal":
            await ctx.effect("note", lambda: 1)
        raise ValueError("broken")

    @app.action
    async def spend(ctx: perdure.Context) -> int:
        await ctx.spend(tokens=10)
        return 1

    @app.action(retry=perdure.Retry(2, backoff_seconds=0.001))
    async def mail(ctx: perdure.Context) -> int:
        return await ctx.effect("send", send)

    @app.action(kind="execute", effect=False, retry=perdure.Retry(2, backoff_seconds=0.001))
    async def write(ctx: perdure.Context, risky: bool = False) -> int:
        (ctx.workspace / "file").write_text(f"{ctx.run_id} {'branch' in str(ctx.workspace)}\n")
        return await ctx.effect("send", send) if risky else 1

    @app.action(kind="verify")
    async def verify(ctx: perdure.Context) -> int:
        return await ctx.ask("n", "is it right?", returns=int)

    if complete:
        app.action(lambda: 1, name="later")

    @app.repairer
    async def repair(failure):
        if failure.node != "n0":
            return None
        action = "unknown" if writing and failure.graph["id"] == "hopeless" else "count"
        return failure.patch({"op": "update", "nodes": [node("n0", action)]})

    return app


class LongAgo(World):
    """So that each timer in the fixture is due whenever it is opened."""

    def __init__(self):
        self._began = time.monotonic()

    def now(self):
        return 1e9 + time.monotonic() - self._began


async def fill(folder):
    store, (shared, own) = folder / "live.db", (folder / "shared", folder / "own")
    shared.mkdir()
    own.mkdir()
    async with perdure.Runtime(store, make_app(True), only=[], world=LongAgo()) as idle:
        await idle.start(chain(2, "later"), id="migration_required")
        for id in ("frozen", "restart_budget"):
            await idle.start(chain(2), id=id)
    with opened(store) as backend:
        history.transact(backend, "frozen", commands.freeze, LongAgo().now)
        stalled = Stalled(Error("RuntimeError", "a bug"))
        history.transact(backend, "restart_budget", lambda state: record(state, stalled), LongAgo().now)

    async with perdure.Runtime(
        store, make_app(True, complete=False), grace_seconds=0, world=LongAgo()
    ) as live:

        async def resting(id, document, *input, **options):
            run = await live.start(document, *input, id=id, **options)
            await run.wait()
            return run

        items = node("map", "count", for_each={"before": {"value": [0, 1]}})
        never = node(
            "never", "count", after=[{"rule": "PREDICATE", "when": {"node": "map", "state": ["FAILED"]}}]
        )
        await resting("succeeded", graph(items, never, node("e", "echo", value={"input": ""})), "x" * 5000)
        await resting("failed", graph(node("b", "broken")))
        await (await resting("cancelled", chain(2, "ask"))).cancel()
        await resting("question", chain(2, "ask"))
        await resting("child", graph(node("c", "child", graph={"value": chain(2, "ask")})))
        await resting("budget", chain(2, "spend"), budget={"tokens": 5})
        choice = {"rule": "ANY_SUCCESS", "nodes": ["a", "b"], "choose": True}
        pick = node("n1", "count", before={"first": ["a", "b"]}, after=[choice])
        await resting("choice", graph(node("a", "count"), node("b", "count"), pick))
        await resting("needs_recovery", chain(2, "mail"))
        loose = graph(node("n0", "mail", optional=True), node("n1", "count", before={"value": 1}))
        await (await resting("open_effect", loose)).skip("n0")
        await resting("repair", {**chain(2, "broken"), "id": "hopeless"})
        await resting("proposal", chain(2, "broken"))
        await resting("unserved", chain(2), pin="2")
        risky = node("n0", "write", risky={"value": True})
        await resting("holder", graph(risky, chain(2)["nodes"][1]), workspace=shared)
        await resting("workspace", chain(2, "write"), workspace=shared)

        checked = graph(node("w", "write"), node("v", "verify", after=["w"]))
        run = await resting("merge_conflict", checked, workspace=own)
        await run.answer((await run.wait()).questions[0].id, 2)
        await run.result()
        await run.rollback("w")
        question = (await run.wait()).questions[0].id
        (own / "file").write_text("changed by hand\n")
        await run.answer(question, 2)

        for id, action in {"timer": "nap", "retry": "flaky", "running": "busy"}.items():
            await live.start(chain(2, action), id=id)
        active = "SELECT id FROM runs WHERE wake_at = 0"
        drafted = "SELECT 1 FROM facts WHERE kind = 'stepped'"
        await until(lambda: rows(store, active) == [("running",)] and rows(store, drafted))
        await live.backup(folder / "runs.db")  # as a crash would leave it
    async with perdure.Client(folder / "runs.db", world=LongAgo()) as client:
        await client.start(chain(2), id="unstarted")


def move(store, old, new):
    """Change a path wherever a store holds it."""
    with contextlib.closing(sqlite3.connect(store, isolation_level=None)) as connection:
        for table, column in [
            ("commits", "facts"),
            ("runs", "wants"),
            ("runs", "holds"),
            ("runs", "outcome"),
        ]:
            connection.execute(f"UPDATE {table} SET {column} = replace({column}, ?, ?)", [str(old), str(new)])
        connection.execute("VACUUM")


def write(archive):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name).resolve()
        anyio.run(fill, folder)
        code = [FIXTURES.parents[1], Path(perdure.__file__).parent, sys.prefix, sys.base_prefix]
        for old, new in [(folder, PLACE), *((path, "") for path in code)]:
            move(folder / "runs.db", old, new)
        with tarfile.open(archive, "w:gz") as tar:
            for top in ("runs.db", "live.db-workspaces", "shared", "own"):
                for path in [folder / top, *sorted((folder / top).rglob("*"))]:
                    entry = tarfile.TarInfo(str(path.relative_to(folder)))
                    data = b"" if path.is_dir() else path.read_bytes()
                    if any(bytes(Path(local)) in data for local in (folder, *code)):
                        raise ValueError(f"{entry.name} holds a path of this machine")
                    entry.type, entry.size = tarfile.DIRTYPE if path.is_dir() else tarfile.REGTYPE, len(data)
                    tar.addfile(entry, io.BytesIO(data))


if __name__ == "__main__":
    write(FIXTURES / f"store-format-{FORMAT_VERSION}.tar.gz")
