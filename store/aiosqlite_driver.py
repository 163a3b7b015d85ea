"""The driver for SQLite under asyncio."""

import sqlite3
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar, cast

import aiosqlite

T = TypeVar("T")


class Aiosqlite(aiosqlite.Connection):
    """Runs a whole transaction in one trip to aiosqlite's thread, so that a busy loop never holds the write lock."""

    def __init__(self, connector: Callable[[], sqlite3.Connection]) -> None:
        super().__init__(connector, iter_chunk_size=64)
        self._thread.daemon = True  # or a host that exits without closing would hang

    def call(self, function: Callable[[], T]) -> Coroutine[Any, Any, T]:
        return cast("Coroutine[Any, Any, T]", self._execute(function))  # type: ignore[no-untyped-call]
