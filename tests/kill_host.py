"""A fork server for the kill tests, and the app that its children run.

Each line of input asks for one child. The server answers with the child's pid, and then with its exit code.
A child works in the folder that it is given, and all that it does to the outside world goes into `ledger`.
"""

import contextlib
import functools
import json
import os
import random
import signal
import sys
import time
import traceback
import uuid
from pathlib import Path

import anyio

import perdure
from perdure import Context, NotPerformed, SyncContext
from perdure.actors.world import World

app = perdure.App()


class Fuse:
    """Burns down at each commit and each call, on both sides; then the process is killed."""

    left = None
    server = None  # a pipe, if the server is to kill at a moment of its own choosing

    @classmethod
    def burn(cls):
        if cls.left is not None:
            cls.left -= 1
            if cls.left == 0:
                die() if cls.server is None else os.write(cls.server, b"!")


class Burning(World):
    @staticmethod
    async def around_commit(appends, commit):
        Fuse.burn()
        outcome = await commit()
        Fuse.burn()
        return outcome


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def die_once():
    with contextlib.suppress(FileExistsError):
        Path("died").touch(exist_ok=False)
        die()


def entries(folder=Path()):
    ledger = folder / "ledger"
    return [line.split("\t") for line in ledger.read_text().splitlines()] if ledger.exists() else []


def enter(name: str, token: str = "") -> str:
    token = token or uuid.uuid4().hex
    Fuse.burn()
    with open("ledger", "a") as ledger:
        ledger.write(f"{name}\t{token}\n")
    Fuse.burn()
    return token


def look_up(name, folder=Path()):
    return dict(entries(folder)).get(name, NotPerformed)


@app.tool(reconcile=look_up)
async def reconciled(name: str) -> str:
    await anyio.sleep(0.0005)
    return enter(name)


@app.tool(idempotent=True)
def keyed(name: str, key: str) -> str:
    """The service behind it counts calls with one key as one."""
    return enter(name, key)


# The storm


@app.action
async def with_reconcile(ctx: Context) -> str:
    await ctx.step("think", str)
    token = await ctx.effect("call", reconciled, ctx.node_id)
    await ctx.sleep("nap", 0)
    return token


@app.action
def with_key(ctx: SyncContext) -> str:
    return ctx.effect("call", keyed, ctx.node_id, ctx.idempotency_key("call"))


@app.action
async def in_child(ctx: Context) -> str:
    node = {"id": ctx.node_id, "action": "with_reconcile"}
    return await ctx.child("child", {"id": "child", "nodes": [node], "output": {"node": ctx.node_id}})


@app.action
async def blind(ctx: Context) -> str:
    return await ctx.effect("call", enter, ctx.node_id)


@app.action(effect=True)
def whole(ctx: SyncContext) -> str:
    return enter(ctx.node_id)


@app.action(kind="execute", effect=False)
def writer(ctx: SyncContext) -> str:
    def edit():
        with (ctx.workspace / ctx.node_id).open("a") as file:
            file.write("edited")
        Fuse.burn()

    token = ctx.effect("call", enter, ctx.node_id)
    ctx.effect("edit", edit)
    return token


# Single kills


@app.action
async def dies_after_the_receipt(ctx: Context) -> str:
    token = await ctx.effect("call", enter, "mail")
    die_once()
    return token


@app.action
async def dies_before_the_receipt(ctx: Context) -> None:
    await ctx.effect("call", lambda: enter("mail") and die_once())


@app.action
async def two_chains(ctx: Context) -> dict[str, str]:
    results, second_done = {}, anyio.Event()

    async def chain(name):
        if name == "first" and ctx.attempt == 1:
            await second_done.wait()
        results[name] = await ctx.step(name, enter, name)
        second_done.set()

    async with anyio.create_task_group() as group:
        group.start_soon(chain, "first")
        group.start_soon(chain, "second")
    die_once()
    return results


@app.action
async def streams(ctx: Context) -> None:
    for word in ["the", "plan", "is"][: ctx.attempt + 1]:
        ctx.emit(word)
    await ctx.spend(tokens=100)
    die_once()


@app.action
async def killer() -> None:
    enter("killer")
    await anyio.sleep(0.01)
    die()


@app.action
async def bystander() -> None:
    await anyio.sleep(0.2)


@app.action
async def slow_but_steady(ctx: Context) -> None:
    await ctx.step(f"step {ctx.attempt}", str)
    if ctx.attempt <= 11:
        die()


def push(ctx: SyncContext) -> str:
    """Its first command kills the host, and goes on once the test lets it."""
    wait = f"touch ../died; kill -9 {os.getpid()}; until [ -e ../go ]; do sleep 0.01; done"
    ctx.workspace.run_sync(f"[ -e ../died ] || {{ {wait}; }}; printf 'push\\tpushed\\n' >> ../ledger")
    return "pushed"


def pushing(name, known, **options):
    tool = app.tool(functools.partial(push), name=name, **known)

    @app.action(name=name, **options)
    def action(ctx: SyncContext) -> str:
        return ctx.effect("push", tool, ctx)


pushing("keyed_push", {"idempotent": True})
pushing("plain_push", {"reconcile": lambda ctx: look_up("push")})
pushing("execute_push", {"reconcile": lambda ctx: look_up("push")}, kind="execute", effect=False)


# Writers that contend


@contextlib.contextmanager
def alone():
    enter("in", token := uuid.uuid4().hex)
    try:
        yield random.uniform(0, 0.03)
    finally:
        enter("out", token)


@app.action(kind="execute", effect=False, timeout=0.015)
def blocking_writer() -> None:
    with alone() as seconds:
        time.sleep(seconds)


@app.action(kind="execute", effect=False, timeout=0.015)
async def awaiting_writer() -> None:
    with alone() as seconds:
        await anyio.sleep(seconds)


async def contend(runtime, count):
    async def write(action):
        run = await runtime.start({"id": "g", "nodes": [{"id": "n", "action": action}]}, workspace="work")
        if random.random() < 0.5:
            async for event in run.events():
                if event.kind == "checkpointed":
                    break
            with contextlib.suppress(perdure.TooLate):
                await run.cancel()
        with contextlib.suppress(perdure.RunFailed, perdure.RunCancelled):
            await run.result()

    async with anyio.create_task_group() as group:
        for index in range(count):
            group.start_soon(write, ["blocking_writer", "awaiting_writer"][index % 2])


async def host(graphs=None, workspace=None, contenders=0):
    async with perdure.Runtime("runs.db", app, world=Burning()) as runtime:
        runs = [
            await runtime.start(graph, id=id, workspace=workspace) for id, graph in (graphs or {}).items()
        ]
        for run in runs:
            await run.wait()
        await contend(runtime, contenders)


def child(folder, backend="asyncio", fuse=None, **request):
    os.chdir(folder)
    Fuse.left = fuse
    try:
        anyio.run(lambda: host(**request), backend=backend)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def serve():
    for backend in ("asyncio", "trio"):  # imported once, for all the children
        anyio.run(anyio.sleep, 0, backend=backend)
    for line in sys.stdin:
        request = json.loads(line)
        delay_seconds = request.pop("delay_seconds", None)
        burnt, Fuse.server = os.pipe() if delay_seconds is not None else (None, None)
        if (pid := os.fork()) == 0:
            signal.alarm(100)  # a child that hangs must not outlive the tests
            child(**request)
        print(pid, flush=True)
        if burnt is not None:
            os.close(Fuse.server)
            if os.read(burnt, 1):
                time.sleep(delay_seconds)
                os.kill(pid, signal.SIGKILL)
            os.close(burnt)
        print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)


if __name__ == "__main__":
    serve()
