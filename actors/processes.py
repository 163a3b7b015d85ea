"""The process executor: worker processes that are reused, and killed when their body must stop."""

import contextlib
import os
import signal
import subprocess
import sys
from multiprocessing.connection import Connection, Pipe

import anyio

from perdure.actors.executors import WorkerLost
from perdure.actors.shipping import perform
from perdure.actors.world import World

# Reads a pipe that closes however the host ends, then kills its group. A thread in the worker would not do:
# a body can hold the GIL for good.
GUARD = ["/bin/sh", "-c", "read line; kill -s KILL 0"]
BOOT = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import serve; serve(int(sys.argv[1]))"
POLL_SECONDS = 0.25


class Worker:
    """A process group: the guard, the worker, and whatever its bodies start."""

    def __init__(self) -> None:
        self._connection, theirs = Pipe()
        with theirs:
            command = [sys.executable, "-c", BOOT, str(theirs.fileno()), *map(str, sys.path)]
            self._guard = subprocess.Popen(GUARD, stdin=subprocess.PIPE, process_group=0)
            try:
                self._process = subprocess.Popen(
                    command,
                    stdin=subprocess.DEVNULL,
                    pass_fds=[theirs.fileno()],
                    process_group=self._guard.pid,
                )
            except OSError:
                self._guard.communicate()
                raise

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def exchange(self, data: bytes) -> bytes | None:
        """Blocks. None if the worker died."""
        with contextlib.suppress(EOFError, OSError):
            self._connection.send_bytes(data)
            # A child that the body forked keeps the connection open when the worker has gone.
            while not self._connection.poll(POLL_SECONDS):
                if not self.alive:
                    return None
            return self._connection.recv_bytes()
        return None

    async def kill(self) -> None:
        if self._guard.returncode is None:  # until it is reaped, the group's number cannot be reused
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._guard.pid, signal.SIGKILL)
        self._process.kill()  # in case a body has taken it out of the group
        with anyio.CancelScope(shield=True):
            while self.alive or self._guard.poll() is None:
                await anyio.sleep(0.002)
        if self._guard.stdin is not None:
            self._guard.stdin.close()


class Processes:
    """It starts as many workers as there are bodies at once; the actions' pools bound that."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._idle: list[Worker] = []
        self._workers: set[Worker] = set()

    async def call(self, data: bytes) -> bytes:
        while self._idle and not self._idle[-1].alive:
            await self._kill(self._idle.pop())
        worker, answer = self._idle.pop() if self._idle else Worker(), None
        self._workers.add(worker)
        try:
            answer = await self._world.in_thread(lambda: worker.exchange(data))
        finally:
            if answer is None:
                await self._kill(worker)
        if answer is None:
            raise WorkerLost
        self._idle.append(worker)
        return answer

    async def _kill(self, worker: Worker) -> None:
        await worker.kill()
        self._workers.discard(worker)

    async def close(self) -> None:
        self._idle.clear()
        for worker in list(self._workers):
            await self._kill(worker)


def serve(descriptor: int) -> None:
    """The worker's main function."""
    del sys.argv[1:]
    os.set_inheritable(descriptor, False)
    with Connection(descriptor) as connection, contextlib.suppress(EOFError, ConnectionError):
        while True:
            answer = perform(connection.recv_bytes())
            for stream in (sys.stdout, sys.stderr):  # a worker is always killed, so nothing else would
                with contextlib.suppress(OSError, ValueError):
                    stream.flush()
            connection.send_bytes(answer)
