"""The app that the tests of the command line run. Its bodies work in the current folder."""

import os
import signal
import time
from pathlib import Path

import anyio

import perdure

app = perdure.App(version="one")


def log(line: str) -> str:
    with open("ledger", "a") as ledger:
        print(line, file=ledger)
    return line


def first_time(name: str) -> bool:
    fresh = not Path(name).exists()
    Path(name).touch()
    return fresh


@app.action
async def echo(value=None):
    return value


@app.action
async def noted(ctx: perdure.Context) -> str:
    return log(ctx.node_id)


@app.action
def noisy() -> int:
    print("a body talks")
    os.write(1, b"and so does its subprocess\n")
    return 1


@app.action
async def fail(message: str = "it broke") -> None:
    raise ValueError(message)


@app.action
async def ask(ctx: perdure.Context, prompt: str = "How many?") -> int:
    return await ctx.ask("n", prompt, returns=int)


@app.action
async def spend(ctx: perdure.Context) -> str:
    await ctx.spend(tokens=8)
    return "paid"


@app.action
async def child(ctx: perdure.Context) -> int:
    return await ctx.child("c", {"id": "c", "nodes": [{"id": "i", "action": "ask"}], "output": {"node": "i"}})


@app.action
async def gate() -> str:
    """Says that it has begun, then waits for the file `open`."""
    print("at the gate", flush=True)
    while not Path("open").exists():
        await anyio.sleep(0.01)
    return log("through")


@app.action
def stubborn() -> None:
    print("at the gate", flush=True)
    time.sleep(600)


@app.action
async def die() -> str:
    if first_time("died"):
        os.kill(os.getpid(), signal.SIGKILL)
    return "survived"


def lose_reply() -> str:
    if first_time("lost"):
        raise ConnectionError("the reply was lost")
    return log("sent")


@app.action(retry=perdure.Retry(2, backoff_seconds=0))
async def doubtful(ctx: perdure.Context, key: str = "mail") -> str:
    return await ctx.effect(key, lose_reply)


@app.action
async def mail(ctx: perdure.Context, then_fail: bool = False) -> str:
    sent = await ctx.effect("mail", log, "sent")
    if then_fail:
        raise ValueError("after the mail")
    return sent


@app.action(kind="execute", capabilities=["files"])
async def edit(ctx: perdure.Context, die: bool = False) -> None:
    fresh = first_time("edited")
    (ctx.workspace / "notes").write_text("first\n" if fresh else "second\n")
    if die and fresh:
        os.kill(os.getpid(), signal.SIGKILL)


def variant(**options) -> perdure.App:
    other = perdure.App(**options)
    for action in (echo, fail, ask, mail):
        other.action(action)
    return other


later = variant(version="two")
repairing, hopeless, pooled = variant(), variant(), variant()


@repairing.repairer
async def mend(failure):
    return failure.patch({"op": "update", "nodes": [{"id": failure.node, "action": "mail"}]})


@hopeless.repairer
async def muddle(failure):
    return failure.patch({"op": "remove", "node": "no such node"})


@pooled.action(pool="browsers")
async def browse() -> None:
    pass
