"""The driver under asyncio. Postgres uses its thread too, since a trip there is cheaper than one by anyio."""

from collections.abc import Callable, Coroutine
from typing import Any, TypeVar, cast

import aiosqlite
import anyio.to_thread

from perdure.store.backend import Backend

T = TypeVar("T")


class Aiosqlite(aiosqlite.Connection):
    """Runs a whole transaction in one trip to the thread, so that a busy loop never holds the write lock."""

    def __init__(self, backend: Backend) -> None:
        def connect() -> Any:
            backend.open()
            return backend  # all that aiosqlite does with it is to close it

        super().__init__(connect, iter_chunk_size=64)
        self._thread.daemon = True  # or a host that exits without closing would hang

    async def start(self) -> "Aiosqlite":
        try:
            await self
        except Exception:
            # The thread has been told to stop, and would raise if the loop closed before it had answered.
            await anyio.to_thread.run_sync(self._thread.join)
            raise
        return self

    def call(self, function: Callable[[], T]) -> Coroutine[Any, Any, T]:
        return cast("Coroutine[Any, Any, T]", self._execute(function))  # type: ignore[no-untyped-call]
