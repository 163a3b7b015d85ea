"""A worker process for the tests: `store_worker.py STORE FOLDER`. It notes what it does in files there."""

import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import anyio
from store_support import basic_app

import perdure


def make_app(folder):
    app = basic_app()

    def note(name, line):
        with (folder / name).open("a") as file:
            file.write(f"{line}\n")

    async def charge(run: str) -> int:
        await anyio.sleep(0.02)
        note("charges", run)
        await anyio.sleep(0.02)
        return 10

    @app.action
    async def work(before: int = 0) -> int:
        await anyio.sleep(0.1)
        return before + 1

    @app.action
    async def pay(ctx: perdure.Context, before: int) -> int:
        return before + await ctx.effect("charge", charge, ctx.run_id)

    @app.action
    async def held() -> int:
        note("starts", os.getpid())
        while not (folder / "gate").exists():
            await anyio.sleep(0.01)
        return 1

    @app.action
    async def blocking() -> int:
        note("starts", os.getpid())
        while not (folder / "gate").exists():
            time.sleep(0.01)
        return 1

    @app.action
    async def stamp(ctx: perdure.Context) -> float:
        await ctx.ask("n", "ready?", returns=int)
        return time.time()

    return app


def lines(path):
    return path.read_text().split() if path.exists() else []


class Workers(list):
    def __init__(self, store, folder):
        self.store, self.folder = store, folder

    def add(self):
        with (self.folder / "log").open("a") as log:
            self.append(
                subprocess.Popen(
                    [sys.executable, __file__, self.store, self.folder], stderr=log, stdin=subprocess.PIPE
                )
            )
        return self[-1]

    def ready(self):
        return {str(worker.pid) for worker in self} <= set(lines(self.folder / "ready"))

    def end(self, worker, how=signal.SIGKILL):
        worker.send_signal(how)
        self.remove(worker)
        code = worker.wait()
        worker.stdin.close()
        return code

    def close(self):
        while self:
            self.end(self[0])


async def main(store, folder):
    with anyio.open_signal_receiver(signal.SIGTERM) as signals:
        async with perdure.Runtime(store, make_app(folder)):
            with (folder / "ready").open("a") as file:
                file.write(f"{os.getpid()}\n")
            await anext(signals)


if __name__ == "__main__":
    # End with the test, even if that is killed.
    threading.Thread(target=lambda: (os.read(0, 1), os._exit(1)), daemon=True).start()
    anyio.run(main, sys.argv[1], Path(sys.argv[2]), backend=("asyncio", "trio")[os.getpid() % 2])
