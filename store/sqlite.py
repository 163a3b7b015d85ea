"""The SQLite back ends: a file shared by the processes of one host, and a database in memory."""

import contextlib
import os
import shutil
import sqlite3
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from perdure.graph.errors import StoreError, StoreUnavailable
from perdure.store import schema
from perdure.store.backend import FORMAT_VERSION, Backend, Conflict, Liveness, Row

APPLICATION_ID = 0x50455244  # "PERD"
BUSY_SECONDS = 2.0
# A short log is soon written over in place, which syncs faster than a growing file does.
CHECKPOINT_BYTES = 400_000
# Larger files would take too long to scan at each start; damage in them is found when it is read.
SCANNED_BYTES = 32 << 20

_PASSING = ("SQLITE_BUSY", "SQLITE_LOCKED", "SQLITE_FULL", "SQLITE_IOERR", "SQLITE_NOMEM", "SQLITE_PROTOCOL")


class SQLite(Backend):
    connection: sqlite3.Connection | None = None

    def execute(self, sql: str, parameters: Sequence[Any] = ()) -> list[Row]:
        try:
            return (self.connection or self.open()).execute(sql, parameters).fetchall()
        except sqlite3.IntegrityError:
            raise Conflict from None
        except sqlite3.Error as error:
            raise self.explain(error) from None

    def explain(self, error: sqlite3.Error) -> StoreError:
        code = getattr(error, "sqlite_errorname", "")
        if code.startswith(_PASSING):
            return StoreUnavailable(f"{self.name}: {error}")
        if code == "SQLITE_NOTADB":
            return StoreError(f"{self.name} is not a Perdure store: {error}")
        if code.startswith(("SQLITE_READONLY", "SQLITE_CANTOPEN", "SQLITE_PERM")):
            return StoreError(
                f"{self.name} cannot be used: {error}; check that it and its folder are writable"
            )
        return StoreError(f"{self.name} is damaged: {error}")

    def transaction(self, uid: str | None = None) -> contextlib.AbstractContextManager[None]:
        return self._begin("BEGIN IMMEDIATE")

    def reading(self) -> contextlib.AbstractContextManager[None]:
        return self._begin("BEGIN")

    @contextlib.contextmanager
    def _begin(self, begin: str) -> Iterator[None]:
        self.execute(begin)
        try:
            yield
            self.execute("COMMIT")
        finally:
            if self.connection is not None and self.connection.in_transaction:
                self.execute("ROLLBACK")

    def create(self) -> None:
        with self.transaction():
            if not self.execute("SELECT 1 FROM sqlite_master LIMIT 1"):
                for statement in schema.sqlite():
                    self.execute(statement)
                self.execute(f"PRAGMA application_id = {APPLICATION_ID}")
                self.execute(f"PRAGMA user_version = {FORMAT_VERSION}")


class FileBackend(SQLite):
    def __init__(self, path: str | os.PathLike[str], create: bool = True, scan: bool = False) -> None:
        self.name = f"the store {os.fspath(path)!r}"
        self.path = Path(path).expanduser().resolve()
        self.files = str(self.path)
        self._create, self._scan = create, scan
        self._checkpointer: sqlite3.Connection | None = None
        self._locks: dict[str, sqlite3.Connection] = {}
        self._logged_bytes = 0
        self._data_version: list[Row] = []

    def open(self) -> sqlite3.Connection:
        try:
            if not self.path.exists():
                if not self._create:
                    raise StoreError(f"{self.name} does not exist")
                with contextlib.suppress(FileExistsError):
                    self.path.touch(0o600, exist_ok=False)
            if self.path.is_dir():
                raise StoreError(f"{self.name} is a folder; name a file")
            # Closing a writable connection would fold a leftover log into a file that may yet be refused.
            mode = "ro" if os.path.exists(f"{self.path}-wal") else "rw"
            with contextlib.closing(_connect(self.path, mode)) as probe:
                empty = self._inspect(probe)
            self.connection = connection = _connect(self.path, "rw")
            connection.setlimit(sqlite3.SQLITE_LIMIT_VARIABLE_NUMBER, self.most_parameters)
            self.most_parameters = connection.getlimit(sqlite3.SQLITE_LIMIT_VARIABLE_NUMBER)
            connection.executescript(
                "PRAGMA synchronous = FULL; PRAGMA fullfsync = ON; PRAGMA journal_mode = WAL;"
                "PRAGMA foreign_keys = ON; PRAGMA wal_autocheckpoint = 0; PRAGMA journal_size_limit = 4194304"
            )
            if empty:
                self.create()
        except BaseException as error:
            self.close()
            if isinstance(error, OSError):
                raise StoreError(f"{self.name} cannot be opened: {error.strerror}") from None
            raise (self.explain(error) if isinstance(error, sqlite3.Error) else error) from None
        self._create = self._scan = False
        return connection

    def _inspect(self, probe: sqlite3.Connection) -> bool:
        """Whether the file is empty. Raises unless it is that, or a sound store that we can read."""
        [(application, version, tables)] = probe.execute(
            "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
        )
        size = self.path.stat().st_size
        if not (application or version or tables) and size % 512 == 0:
            return True
        if application != APPLICATION_ID:
            raise StoreError(f"{self.name} is not a Perdure store; it was left as it is")
        if version > FORMAT_VERSION:
            raise self.too_new(version)
        # Compiling this names a missing table before anything has been written.
        probe.execute("SELECT 1 FROM runs, commits, blobs, blob_uses, owners, settings LIMIT 0")
        if self._scan and size <= SCANNED_BYTES:
            [(finding,)] = probe.execute("PRAGMA quick_check(1)")
            if finding != "ok":
                raise StoreError(f"{self.name} is damaged: {' '.join(finding.split())}")
        return False

    def close(self) -> None:
        for connection in (self._checkpointer, self.connection):
            if connection is not None:
                connection.close()
        self._checkpointer = self.connection = None

    def sibling(self) -> "FileBackend":
        other = FileBackend(self.path, create=False)
        other.name = self.name
        return other

    def explain(self, error: sqlite3.Error) -> StoreError:
        if getattr(error, "sqlite_errorname", "").startswith("SQLITE_IOERR"):
            self.close()  # the outcome of a commit may be unknown, so the next call reopens and reads
        return super().explain(error)

    def committed(self, size: int) -> None:
        self._logged_bytes += size
        if self._logged_bytes < CHECKPOINT_BYTES:
            return
        # Before 3.51.3, a commit that races a checkpoint can corrupt the file. So no checkpoint is automatic,
        # and this one runs while we hold the lock that every process needs in order to commit.
        with contextlib.suppress(StoreUnavailable, sqlite3.OperationalError), self.transaction():
            if self._checkpointer is None:
                self._checkpointer = _connect(self.path, "rw")
                self._checkpointer.executescript("PRAGMA synchronous = FULL; PRAGMA fullfsync = ON")
            self._checkpointer.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()
            self._logged_bytes = 0

    def changed(self) -> bool:
        before, self._data_version = self._data_version, self.execute("PRAGMA data_version")
        return before != self._data_version

    # An owner shows that it lives by locking an empty database. SQLite's locks work on every system, between
    # processes and within one, and unlike flock they do not live on in a forked child.

    def _lock_file(self, owner: str) -> Path:
        return Path(f"{self.path}-owners", owner)

    def hold(self, owner: str) -> None:
        if owner in self._locks:
            return
        try:
            self._lock_file(owner).parent.mkdir(0o700, exist_ok=True)
            lock = _connect(self._lock_file(owner), "rwc")
            lock.executescript("PRAGMA journal_mode = OFF; BEGIN EXCLUSIVE")
        except (OSError, sqlite3.Error) as error:
            raise StoreError(f"{self.name} cannot be used: its folder takes no lock file ({error})") from None
        self._locks[owner] = lock

    def let_go(self, owner: str) -> None:
        if lock := self._locks.pop(owner, None):
            lock.close()
            with contextlib.suppress(OSError):
                self._lock_file(owner).unlink()

    def liveness(self, owner: str) -> Liveness:
        try:
            with contextlib.closing(_connect(self._lock_file(owner), "ro", wait=False)) as probe:
                probe.execute("PRAGMA schema_version").fetchall()
        except sqlite3.Error:
            return Liveness.ALIVE if self._lock_file(owner).exists() else Liveness.DEAD
        return Liveness.DEAD

    def forget(self, owner: str) -> None:
        super().forget(owner)
        with contextlib.suppress(OSError):
            self._lock_file(owner).unlink()


def _connect(path: Path, mode: str, wait: bool = True) -> sqlite3.Connection:
    uri = f"{path.as_uri()}?mode={mode}"
    timeout = BUSY_SECONDS if wait else 0
    # Few cached statements: an insert of many rows is large, and its exact size seldom comes again.
    return sqlite3.connect(
        uri, timeout=timeout, isolation_level=None, check_same_thread=False, cached_statements=24, uri=True
    )


class Memory:
    """A store that lives in this object. Several runtimes in one event loop can share it."""

    def __init__(self) -> None:
        self.connection = sqlite3.connect(":memory:", isolation_level=None, check_same_thread=False)
        self.connection.execute("PRAGMA foreign_keys = ON")
        self.owners: dict[str, Liveness] = {}  # a test sets EXPIRED here to stage a takeover
        self.backends: dict[MemoryBackend, None] = {}
        self._scratch: Path | None = None

    def __del__(self) -> None:
        self.connection.close()
        if self._scratch is not None:
            shutil.rmtree(self._scratch, ignore_errors=True)

    def scratch(self) -> Path:
        """A folder that lasts as long as this store."""
        self._scratch = self._scratch or Path(tempfile.mkdtemp(prefix="perdure-"))
        return self._scratch

    def announce(self, by: "MemoryBackend | None" = None) -> None:
        for backend in self.backends:
            if backend is not by:
                backend.behind = True
                if backend.on_change is not None:
                    backend.on_change()


class MemoryBackend(SQLite):
    """Uses no thread, and tells its neighbours of each commit, so that it can run in virtual time."""

    name = "the store in memory"
    poll_seconds = 3600.0

    def __init__(self, memory: Memory) -> None:
        self.memory = memory
        self.behind = True

    def open(self) -> sqlite3.Connection:
        self.connection = self.memory.connection
        self.memory.backends[self] = None
        self.create()
        return self.connection

    def close(self) -> None:
        self.memory.backends.pop(self, None)

    def committed(self, size: int) -> None:
        self.memory.announce(self)

    def changed(self) -> bool:
        behind, self.behind = self.behind, False
        return behind

    def hold(self, owner: str) -> None:
        self.memory.owners[owner] = Liveness.ALIVE

    def let_go(self, owner: str) -> None:
        self.memory.owners.pop(owner, None)
        self.memory.announce(self)

    def liveness(self, owner: str) -> Liveness:
        return self.memory.owners.get(owner, Liveness.DEAD)
