"""The seam between the actors and all that is not deterministic. The simulator substitutes its own."""

import concurrent.futures
import math
import os
import time
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import anyio
import anyio.from_thread
import anyio.lowlevel
import anyio.to_thread

from perdure.store.actor import AroundCommit
from perdure.supervisor import System

T = TypeVar("T")

# Given a role (body, step, effect, reconcile, undo or repairer), a name, the run and node, and the user's
# function, returns the function to call in its place.
Substitute = Callable[[str, str, str, str, Callable[..., Any]], Callable[..., Any]]


class World:
    """Each hook is None when unused, and then costs nothing."""

    slice_seconds = 0.002
    around_commit: AroundCommit | None = None
    midway: Callable[[], object] | None = None  # called halfway through folding a node's ending
    substitute: Substitute | None = None

    def enter(self, system: System) -> None:
        self.system = system
        self.closed = False
        self._token = anyio.lowlevel.current_token()
        self._threads = anyio.CapacityLimiter(math.inf)  # the slots already bound them

    def now(self) -> float:
        return time.time()

    def new_id(self) -> str:
        """Unique, and in the order of time, which keeps new rows together in the store's indexes."""
        return f"{time.time_ns() // 1000:014x}{os.urandom(5).hex()}"

    async def in_thread(self, function: Callable[[], T]) -> T:
        """If this is cancelled, the thread runs on."""
        return await anyio.to_thread.run_sync(function, abandon_on_cancel=True, limiter=self._threads)

    def soon(self, callback: Callable[[], object]) -> None:
        """From another thread: run a plain function in the event loop."""
        if self.closed:
            raise anyio.RunFinishedError
        anyio.from_thread.run_sync(callback, token=self._token)

    def in_loop(self, function: Callable[[], Awaitable[T]]) -> T:
        """From another thread: run an async function in the event loop, and wait for it."""
        future: concurrent.futures.Future[T] = concurrent.futures.Future()

        async def job(scope: anyio.CancelScope) -> None:
            try:
                future.set_result(await function())
            except BaseException as error:
                future.set_exception(error)

        self.soon(lambda: self.system.submit(job))
        while not concurrent.futures.wait([future], timeout=1).done:
            if self.closed:
                raise anyio.RunFinishedError
        return future.result()
