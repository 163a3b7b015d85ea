"""A process that changes the run "r" in the current folder, and kills itself at a named point.

python patch_victim.py COMMAND [POINT]
"""

import os
import signal
import sys
from pathlib import Path

import anyio
from patch_kit import add, document, node, replace, update

import perdure
from perdure.actors.branches import Branch
from perdure.actors.folders import Folder
from perdure.store.backend import Backend

POINT = sys.argv[2] if __name__ == "__main__" and len(sys.argv) > 2 else None
app = perdure.App()


def reach(point):
    if point == POINT:
        os.kill(os.getpid(), signal.SIGKILL)


def log(line=None):
    with Path("log").open("a+") as file:
        file.write(f"{line}\n" if line else "")
        file.seek(0)
        return file.read().split()


@app.action
async def work(ctx: perdure.Context, seen=None):
    log(ctx.node_id)
    if ctx.node_id == "broken":
        raise ConnectionError("410")
    return [ctx.node_id, *(seen or ())]


@app.repairer
async def repair(failure):
    log("asked")
    return failure.patch(replace(failure.node, node("mended")))


async def refund(what: str):
    reach(f"before-refund-{what}")
    log(f"-{what}")
    reach(f"after-refund-{what}")


async def charged(what: str):
    return None if log().count(what) > log().count(f"-{what}") else perdure.NotPerformed


@app.tool(undo=refund, reconcile=charged)
async def charge(what: str) -> None:
    log(what)


@app.action
async def pay(ctx: perdure.Context, seen=None):
    await ctx.effect("charge", charge, ctx.node_id)


@app.action(kind="execute")
async def edit(ctx: perdure.Context):
    version = len(log("edit"))
    for name in "abc":
        with (ctx.workspace / name).open("a") as file:
            file.write(str(version))


def watch(owner, method, name, wanted=lambda *arguments: True):
    original = getattr(owner, method)

    def watched(*arguments):
        hit = wanted(*arguments)
        reach(hit and f"before-{name}")
        result = original(*arguments)
        reach(hit and f"after-{name}")
        return result

    setattr(owner, method, watched)


async def main(command):
    if command == "race":
        async with perdure.Client("runs.db") as client:
            run = await client.get("r")
            for revision in map(int, sys.stdin):
                try:
                    await run.patch(document(add(node(f"{POINT}{revision}")), revision=revision))
                    print("won", flush=True)
                except perdure.StaleRevision as stale:
                    print("stale", stale.revision, stale.generation, flush=True)
        return
    async with perdure.Runtime("runs.db", app) as runtime:
        backend = type(runtime._engine.store.backend)

        def switches(_, appends):
            return any('"kind":"patched"' in append.text for append in appends)

        watch(backend, "commit", "switch", switches)
        watch(Backend, "write", "write", switches)  # inside the transaction
        watch(Branch, "fork", "fork")
        watch(Branch, "merge", "merge")
        watch(Folder, "place", "file")
        run = await runtime.get("r")
        if command == "insert":
            workers = add(node("w1", "plan"), node("w2", "plan"))
            await run.patch(document(workers, update(node("report", "w1", "w2"))))
            reach("after-patch")
        elif command != "drive":
            await run.rollback("a", effects=command)
        await run.wait()


if __name__ == "__main__":
    anyio.run(main, sys.argv[1])
