"""Processes to kill, one for each line `BACKEND SEED` of input. Forking them saves the imports.

Each prints its process id and then a ledger of its bodies; `exit` and a status follow its end.
"""

import hashlib
import os
import random
import sys

import anyio

import perdure

app = perdure.App()


def document(seed):
    chance, nodes = random.Random(seed), []
    for index in range(24):
        parents = [node["id"] for node in chance.sample(nodes[-5:], min(index, chance.randint(1, 3)))]
        inputs = {"parents": {"all": parents} if parents else {"value": []}}
        nodes.append({"id": f"n{index}", "action": chance.choice(["in_loop", "in_thread"]), "inputs": inputs})
    return {"id": "g", "nodes": nodes}


def result(id, parents):
    digest = hashlib.sha256(repr((id, parents)).encode()).hexdigest()
    return digest * 40 if digest < "4" else digest  # some are too large to travel inside a fact


@app.action
async def in_loop(ctx: perdure.Context, parents: list[str]) -> str:
    os.write(1, f"{ctx.node_id}\n".encode())
    await anyio.sleep(0.002)
    return result(ctx.node_id, parents)


@app.action
def in_thread(ctx: perdure.SyncContext, parents: list[str]) -> str:
    os.write(1, f"{ctx.node_id}\n".encode())
    return result(ctx.node_id, parents)


async def main(store, seed):
    async with perdure.Runtime(store, app, concurrency=3) as runtime:
        await (await runtime.start(document(int(seed)), id=f"r{seed}")).wait()


if __name__ == "__main__":
    for backend in ("asyncio", "trio"):
        anyio.run(anyio.sleep, 0, backend=backend)
    for line in sys.stdin:
        backend, seed = line.split()
        if (child := os.fork()) == 0:
            os.write(1, f"{os.getpid()}\n".encode())
            anyio.run(main, sys.argv[1], seed, backend=backend)
            os._exit(0)
        end = os.waitid(os.P_PID, child, os.WEXITED | os.WNOWAIT)  # unreaped, so that its id is not reused
        os.write(1, f"exit\n{end.si_status}\n".encode())
