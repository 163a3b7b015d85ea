"""A copy of a SQLite store at one moment, which appears whole or not at all."""

import contextlib
import os
import sqlite3
import tempfile
from pathlib import Path

from perdure.graph.errors import StoreError, UsageError, quote
from perdure.store.backend import Backend
from perdure.store.sqlite import SQLite


def back_up(backend: Backend, path: str | os.PathLike[str]) -> None:
    if not isinstance(backend, SQLite):
        raise UsageError(f"{backend.name} is on Postgres; back it up with pg_dump")
    target = Path(path).expanduser()
    # SQLite would take a log that lies beside the copy for the copy's own.
    for taken in (target, f"{target}-wal", f"{target}-journal"):
        if os.path.lexists(taken):
            raise UsageError(f"{quote(taken)} exists already, and a backup replaces nothing; name a new file")
    try:
        with tempfile.TemporaryDirectory(prefix=".perdure-backup-", dir=target.parent) as folder:
            draft = Path(folder, "store")
            draft.touch(0o600)
            with contextlib.closing(sqlite3.connect(draft)) as copy:
                copy.executescript("PRAGMA synchronous = FULL; PRAGMA fullfsync = ON")
                (backend.connection or backend.open()).backup(copy)
            target.touch(0o600, exist_ok=False)
            draft.replace(target)
        _sync_folder(target.parent)
    except (OSError, sqlite3.Error) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise StoreError(f"the backup {quote(path)} cannot be written: {cause}") from None


def _sync_folder(folder: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
