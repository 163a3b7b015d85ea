"""How blocking back-end code is reached from the event loop, one call at a time."""

import importlib.util
import os
import re
from collections.abc import Callable
from typing import Protocol, TypeVar

import anyio
import anyio.lowlevel
import anyio.to_thread

from perdure.graph.errors import UsageError
from perdure.store.backend import Backend
from perdure.store.sqlite import FileBackend, Memory, MemoryBackend

T = TypeVar("T")

Location = str | os.PathLike[str] | Memory | Backend

_MEANT_FOR_POSTGRES = re.compile(r"^\s*postgres(ql)?[:+]|(^|\s)(host|dbname|password)\s*=", re.IGNORECASE)


class Driver(Protocol):
    async def call(self, function: Callable[[], T]) -> T: ...

    async def close(self) -> None: ...


class Inline:
    async def call(self, function: Callable[[], T]) -> T:
        await anyio.lowlevel.checkpoint()
        return function()

    async def close(self) -> None:
        pass


class Threaded:
    def __init__(self) -> None:
        self._limiter = anyio.CapacityLimiter(1)  # the default one is shared with users' code

    async def call(self, function: Callable[[], T]) -> T:
        return await anyio.to_thread.run_sync(function, limiter=self._limiter)

    async def close(self) -> None:
        pass


def backend_at(location: Location, create: bool, owning: bool) -> Backend:
    if isinstance(location, Backend):
        return location
    if isinstance(location, Memory) or location == ":memory:":
        return MemoryBackend(location if isinstance(location, Memory) else Memory())
    if isinstance(location, str) and "://" in location:
        if not location.startswith(("postgresql://", "postgres://")):
            raise UsageError('a store is a path, a postgresql:// URL or ":memory:"')
        if importlib.util.find_spec("psycopg") is None:
            raise UsageError(
                "a postgresql:// store needs an extra; in Perdure's folder, run: pip install '.[postgres]'"
            )
        from perdure.store.postgres import PostgresBackend
        from perdure.store.postgres_server import Server

        return PostgresBackend(Server(location), create)
    if isinstance(location, str) and _MEANT_FOR_POSTGRES.search(location):
        # Taken for a path, it would put a password into a file's name, and into messages.
        raise UsageError("a store on Postgres is written as postgresql://user:password@host:port/database")
    return FileBackend(location, create, scan=owning)


async def connect(backend: Backend) -> Driver:
    inline = isinstance(backend, MemoryBackend)
    if not inline and anyio.get_cancelled_exc_class().__module__.startswith("asyncio"):
        from perdure.store.aiosqlite_driver import Aiosqlite

        return await Aiosqlite(backend).start()
    driver: Driver = Inline() if inline else Threaded()
    await driver.call(backend.open)
    return driver
