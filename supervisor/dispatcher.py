"""Runs jobs concurrently, paying for a task only when a job really waits.

Starting a task costs far more than most messages take to handle. So a worker task runs queued jobs back to
back. When one waits, the worker stays with it and others are started for the rest of the queue.
"""

import contextvars
import sys
import time
import types
from collections import deque
from collections.abc import Callable, Coroutine, Generator
from typing import Any

import anyio
import anyio.lowlevel
from anyio.abc import TaskGroup

from perdure.supervisor.native import Signal, asyncio_task, new_signal, was_set

# A job gets the scope that cancels it. It returns True if it ran code that cannot be trusted
# to leave its task as it found it.
Job = Callable[[anyio.CancelScope], Coroutine[Any, Any, bool | None]]

SPARE_WORKERS = 4


class Dispatcher:
    def __init__(self, tasks: TaskGroup, slice_seconds: float) -> None:
        self._tasks = tasks
        self._slice_seconds = slice_seconds
        self._context = contextvars.copy_context()
        self.jobs: deque[Job] = deque()
        self._scopes: dict[anyio.CancelScope, None] = {}
        self._awake = 0  # workers that will look at the queue without being asked
        self._starting: set[object] = set()  # those among them whose tasks have not begun
        self._parked: list[Signal] = []
        self._closed = False

    def submit(self, job: Job) -> None:
        self.jobs.append(job)
        if not self._awake:
            self._wake()

    def close(self) -> None:
        self._closed = True
        for scope in self._scopes:
            scope.cancel()

    def _wake(self) -> None:
        if self._closed:
            return
        self._awake += 1
        if self._parked and not (parked := self._parked.pop()).done():
            parked.set_result(None)
        else:
            self._starting.add(name := object())
            self._tasks.start_soon(self._work, name)
            if task := asyncio_task():
                # Closing its loop, asyncio cancels every task, and one that has not begun then never does.
                task.get_loop().call_soon(self._give_up_on, name)

    def _give_up_on(self, name: object) -> None:
        if name in self._starting:
            self._starting.remove(name)
            self._leave()

    def _leave(self) -> None:
        """A worker that was counted as awake will not look at the queue again."""
        self._awake -= 1
        if self.jobs and not self._awake:
            self._wake()

    async def _work(self, name: object) -> None:
        self._awake += name not in self._starting  # it was only late
        self._starting.discard(name)
        # Shielded, so that an ordered shutdown still has workers when the host is being cancelled.
        with anyio.CancelScope(shield=True) as scope:
            self._scopes[scope] = None
            try:
                while await self._drain(scope) and len(self._parked) < SPARE_WORKERS and not self._closed:
                    self._parked.append(parked := new_signal())
                    try:
                        await parked
                    except BaseException:
                        if was_set(parked):
                            self._leave()
                        raise
            finally:
                del self._scopes[scope]

    @types.coroutine
    def _drain(self, scope: anyio.CancelScope) -> Generator[Any, Any, bool]:
        """Run jobs until none is left. Returns whether this task may be used again."""
        jobs, clock, task = self.jobs, time.perf_counter, asyncio_task()
        slice_end = clock() + self._slice_seconds
        try:
            while jobs and not self._closed:
                coroutine = jobs.popleft()(scope)
                # A context of its own, or one job's context variables would leak into the next.
                run = self._context.copy().run
                holders, waited = sys.getrefcount(task), False
                try:
                    signal = run(coroutine.send, None)
                except StopIteration as done:
                    if done.value and task is not None and sys.getrefcount(task) > holders:
                        return False  # the job has kept hold of this task, and could yet cancel it
                else:
                    if (yield from self._follow(coroutine, run, signal)):
                        return False
                    slice_end, waited = clock() + self._slice_seconds, True
                if scope.cancel_called:
                    return False
                if clock() > slice_end:
                    if self._awake > 1:
                        break  # or the host would wait for a slice of each, in every turn of the loop
                    yield from anyio.lowlevel.checkpoint().__await__()
                    slice_end = clock() + self._slice_seconds
                elif not jobs and not waited and task is not None:
                    yield  # whoever has just been answered often asks again, and that is cheaper than parking
            return True
        finally:
            self._leave()

    def _follow(
        self, coroutine: Coroutine[Any, Any, bool | None], run: Callable[..., Any], signal: Any
    ) -> Generator[Any, Any, bool]:
        """Stay with a job that waits, passing signals between it and the event loop."""
        step: Callable[[Any], Any]
        while True:
            self._awake -= 1
            # Two for one, so that n waiting jobs all start within log n turns of the loop.
            for _ in range(min(2, len(self.jobs) - self._awake)):
                self._wake()
            try:
                step, value = coroutine.send, (yield signal)
            except BaseException as error:
                step, value = coroutine.throw, error
            self._awake += 1
            try:
                signal = run(step, value)
            except StopIteration as done:
                return bool(done.value)
