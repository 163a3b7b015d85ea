"""Threads for sync functions that take turns with the event loop, so that no two things run at once."""

import contextvars
import threading
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import anyio
import anyio.lowlevel

from perdure.actors.world import World
from perdure.graph.errors import UsageError

T = TypeVar("T")

TURN_SECONDS = 60.0  # of real time


class _Strand(threading.Thread):
    def __init__(self, function: Callable[[], Any]) -> None:
        super().__init__(name="perdure-simulated", daemon=True)
        self._function, self._variables = function, contextvars.copy_context()
        self.woken, self.parked = threading.Semaphore(0), threading.Semaphore(0)
        self.request: Callable[[], Awaitable[Any]] | None = None
        self.callbacks: list[Callable[[], object]] = []
        self.reply: tuple[Any, BaseException | None] = (None, None)
        self.done = anyio.Event()

    def run(self) -> None:
        self.woken.acquire()
        try:
            self.reply = self._variables.run(self._function), None
        except BaseException as error:
            self.reply = None, error
        self.request = None
        self.parked.release()

    def unwrap(self) -> Any:
        value, error = self.reply
        if error is not None:
            raise error
        return value


class Lockstep(World):
    """The loop stands still while a thread runs, and the thread while the loop works for it."""

    def __init__(self, refuse: Callable[[UsageError], object]) -> None:
        self._refuse = refuse
        self._strands: dict[_Strand, None] = {}

    async def in_thread(self, function: Callable[[], T]) -> T:
        await anyio.lowlevel.checkpoint()
        strand = _Strand(function)
        self._strands[strand] = None
        strand.start()
        self._turn(strand, None, None)
        await strand.done.wait()
        result: T = strand.unwrap()
        return result

    def soon(self, callback: Callable[[], object]) -> None:
        self._strand().callbacks.append(callback)

    def in_loop(self, function: Callable[[], Awaitable[T]]) -> T:
        strand = self._strand()
        strand.request = function
        strand.parked.release()
        strand.woken.acquire()
        result: T = strand.unwrap()
        return result

    def end_threads(self) -> None:
        """The process is gone."""
        self.closed = True
        for strand in list(self._strands):
            self._turn(strand, None, anyio.RunFinishedError())

    def _strand(self) -> _Strand:
        if self.closed:
            raise anyio.RunFinishedError
        strand = threading.current_thread()
        if not isinstance(strand, _Strand):
            error = UsageError("a body used its context from a thread of its own, which cannot be simulated")
            self._refuse(error)
            raise error
        return strand

    def _turn(self, strand: _Strand, value: Any, error: BaseException | None) -> None:
        if strand not in self._strands:
            return
        strand.reply = value, error
        strand.woken.release()
        if not strand.parked.acquire(timeout=TURN_SECONDS):
            del self._strands[strand]
            self._refuse(UsageError(f"a sync function blocked for {TURN_SECONDS:g} real seconds; fake it"))
            return
        while strand.callbacks and not self.closed:
            strand.callbacks.pop(0)()
        if (request := strand.request) is None:
            del self._strands[strand]
            strand.done.set()
            return

        async def job(scope: anyio.CancelScope) -> None:
            try:
                reply = await request(), None
            except BaseException as error:
                self._turn(strand, None, error)
            else:
                self._turn(strand, *reply)

        self.system.submit(job)
