"""The Postgres back end: one store for the workers of many hosts."""

import contextlib
import functools
import time
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import psycopg

from perdure.graph.errors import StoreError, StoreUnavailable
from perdure.store import schema
from perdure.store.backend import FORMAT_VERSION, Append, Backend, Conflict, Liveness, Row, Saving, inserts
from perdure.store.postgres_lease import EXPIRY, Lease, Listener
from perdure.store.postgres_server import Connection, Server

# A batch past these sizes takes several statements. One message to the server holds at most 1 GB.
STATEMENT_ROWS = 1000
STATEMENT_BYTES = 64 << 20
CREATION_LOCK = 0x50455244


class PostgresBackend(Backend):
    poll_seconds = 0.25
    joined = "string_agg({}::text, ',')"

    def __init__(self, server: Server, create: bool = True) -> None:
        self.server, self.name, self._create = server, server.name, create
        self._connection: Connection | None = None
        self._pid: int | None = None
        self._in_transaction = False
        self._lease: Lease | None = None
        self._listener: Listener | None = None
        self._poll_at = 0.0

    def open(self) -> None:
        try:
            self._inspect()
        except BaseException:
            self.close()
            raise

    def _inspect(self) -> None:
        [(encoding,)] = self.execute("SHOW server_encoding")
        if encoding != "UTF8":
            raise StoreError(f"{self.name} cannot be used: its encoding is {encoding}, and must be UTF8")
        if not self._relations():
            if not self._create:
                raise StoreError(f"{self.name} does not exist")
            self._create_tables()
        version = []
        if {"runs", "commits", "leases", "settings"} <= self._relations():
            version = self.execute("SELECT value FROM settings WHERE name = 'format'")
        if not version:
            raise StoreError(
                f"{self.name} is not a Perdure store: its schema holds other tables, and was left as it is"
            )
        if int(version[0][0]) > FORMAT_VERSION:
            raise self.too_new(int(version[0][0]))

    def _relations(self) -> set[str]:
        sql = "SELECT relname FROM pg_class WHERE relnamespace = to_regnamespace(quote_ident(?))"
        return {name for (name,) in self.execute(sql, [self.server.schema])}

    def _create_tables(self) -> None:
        # The lock comes before the transaction, which only then sees what the last holder made.
        self.execute(f"SELECT pg_advisory_lock({CREATION_LOCK})")
        with self.transaction():
            if not self._relations():
                # Asked first, since even IF NOT EXISTS needs the right to create schemas.
                if not self.execute("SELECT 1 FROM pg_namespace WHERE nspname = ?", [self.server.schema]):
                    self.execute(f'CREATE SCHEMA "{self.server.schema}"')
                self.execute(";".join(schema.postgres()))
                self.insert("settings (name, value)", [("format", str(FORMAT_VERSION))])
        self.execute(f"SELECT pg_advisory_unlock({CREATION_LOCK})")

    def close(self) -> None:
        if self._listener is not None:
            self._listener.close()
        if self._connection is not None:
            self._connection.close()
        self._connection = self._listener = None

    def sibling(self) -> "PostgresBackend":
        return PostgresBackend(self.server, create=False)

    def execute(self, sql: str, parameters: Sequence[Any] = ()) -> list[Row]:
        try:
            if self._connection is None or self._connection.closed:
                if self._in_transaction:
                    raise StoreUnavailable(f"{self.name}: the connection was lost")
                self._connection = self.server.connect()
                self._pid, self._cursor = self._connection.info.backend_pid, self._connection.cursor()
            if parameters:
                sql = _numbered(sql) if len(sql) < 4000 else _numbered.__wrapped__(sql)
            cursor = self._cursor.execute(sql, parameters or None)
            return cursor.fetchall() if cursor.rownumber is not None else []
        except psycopg.IntegrityError:
            raise Conflict from None
        except psycopg.Error as error:
            if isinstance(error, psycopg.DataError) and any("\0" in str(value) for value in parameters):
                return []  # an id with a NUL in it, which no row can have
            if isinstance(error, psycopg.errors.ReadOnlySqlTransaction) and self._connection is not None:
                self._connection.close()  # after a failover, a new connection may find the primary
            raise self.server.explain(error) from None

    @contextlib.contextmanager
    def _begin(self, begin: str) -> Iterator[None]:
        try:
            self.execute(begin)
            self._in_transaction = True
            yield
            self.execute("COMMIT")
        except BaseException:
            if self._connection is not None and not self._connection.closed:
                with contextlib.suppress(StoreUnavailable):
                    self.execute("ROLLBACK")
            raise
        finally:
            self._in_transaction = False

    @contextlib.contextmanager
    def transaction(self, uid: str | None = None) -> Iterator[None]:
        with self._begin("BEGIN"):
            if uid is not None:
                self.execute("SELECT 1 FROM runs WHERE uid = ? FOR UPDATE", [uid])
            yield

    def exclusive(self) -> contextlib.AbstractContextManager[None]:
        return self._begin("BEGIN; LOCK TABLE runs IN EXCLUSIVE MODE")

    def reading(self) -> contextlib.AbstractContextManager[None]:
        return self._begin(
            "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY;"
            "SET LOCAL idle_in_transaction_session_timeout = 0"
        )

    # Writing

    def commit(self, appends: Sequence[Append]) -> list[Saving]:
        # Before, since the runs may be another's by now; and after, since this process may have been stopped
        # meanwhile, and the bodies of what it claimed must not start.
        self._need_lease()
        outcomes = self._commit(appends)
        self.committed(_size(appends))
        self._need_lease()
        return outcomes

    def _commit(self, appends: Sequence[Append]) -> list[Saving]:
        """Halving finds the few appends that conflict, and the others still share their commits."""
        if len(appends) <= STATEMENT_ROWS:
            try:
                self.write(appends)
                return [Saving.SAVED] * len(appends)
            except Conflict:
                if len(appends) == 1:
                    return [self.refusal(appends[0])]
        half = len(appends) // 2
        return self._commit(appends[:half]) + self._commit(appends[half:])

    def write(self, appends: Sequence[Append]) -> None:
        """As one statement: one round trip, and no lock is held while the server waits for this process."""
        if len(appends) == 1 and not (only := appends[0]).header and not only.blobs:
            # Each step of a chain comes this way, which spares the server a third of its work.
            sql = "INSERT INTO commits SELECT uid, ?, ?, ? FROM runs WHERE uid = ? FOR UPDATE RETURNING seq"
            if not self.execute(sql, [only.seq, only.at, only.text, only.created.uid]):
                raise Conflict
            return
        old = [append.created.uid for append in appends if append.seq > 1]
        # Commits that notify take turns across the whole server, so a run that only moves along does not.
        admitted = [" ".join(old), len(old) < len(appends), any(append.header for append in appends)]
        batch = list(inserts(appends))
        if _size(appends) > STATEMENT_BYTES or sum(len(a.blobs) for a in appends) > STATEMENT_ROWS:
            with contextlib.nullcontext() if self._in_transaction else self.transaction():
                self.execute("SELECT admit(?, ?, ?)", admitted)
                for table, rows, tail in batch:
                    for some in ([row] for row in rows) if table.startswith("blobs") else [rows]:
                        self.insert(table, some, tail)
            return
        parts = ", ".join(
            f"part{index} AS ({self.insertion(table, rows, tail)})"
            for index, (table, rows, tail) in enumerate(batch)
        )
        values = [value for _, rows, _ in batch for row in rows for value in row]
        # Postgres runs the main query before the parts that it does not read, so the locks come first.
        self.execute(f"WITH {parts} SELECT admit(?, ?, ?)", values + admitted)

    # Hearing of others

    def changed(self) -> bool:
        self._listener = self._listener or Listener(self.server, self._hear)
        if (now := time.monotonic()) < self._poll_at:
            return False
        self._poll_at = now + 0.8 * self.poll_seconds
        return True

    def _hear(self, sender: int | None) -> None:
        if sender != self._pid:
            self._poll_at = 0.0
            if self.on_change is not None:
                self.on_change()

    # Owners

    def hold(self, owner: str) -> None:
        if self._lease is not None and self._lease.owner == owner:
            return
        asked_at = time.monotonic()
        again = "ON CONFLICT (owner) DO UPDATE SET expires_at = excluded.expires_at"
        self.execute(f"INSERT INTO leases VALUES (?, {EXPIRY}) {again}", [owner, self.server.lease_seconds])
        if self._lease is not None:
            self._lease.end()
        self._lease = Lease(self.server, owner, asked_at, lambda: self.on_lease_lost and self.on_lease_lost())

    def lapsed(self) -> bool:
        return self._lease is not None and self._lease.lost

    def _need_lease(self) -> None:
        if self.lapsed():
            raise StoreUnavailable(f"{self.name}: this runtime's lease ran out, and it has no new one yet")

    def let_go(self, owner: str) -> None:
        if self._lease is None:
            return
        self._lease.end()
        # If the server is out of reach, the lease runs out by itself.
        with contextlib.suppress(psycopg.Error), self.server.connect() as connection:
            connection.execute("UPDATE leases SET expires_at = NULL WHERE owner = $1", [owner])

    def liveness(self, owner: str) -> Liveness:
        rows = self.execute("SELECT expires_at > clock_timestamp() FROM leases WHERE owner = ?", [owner])
        if rows == [(None,)]:
            return Liveness.DEAD  # it said itself that its bodies had stopped
        return Liveness.ALIVE if rows == [(True,)] else Liveness.EXPIRED

    def living(self, owners: Collection[str]) -> set[str]:
        rows = self.execute("SELECT owner FROM leases WHERE expires_at > clock_timestamp()") if owners else []
        return {owner for (owner,) in rows if owner in owners}

    def forget(self, owner: str) -> None:
        super().forget(owner)
        self.execute("DELETE FROM leases WHERE owner = ?", [owner])


def _size(appends: Sequence[Append]) -> int:
    return sum(len(append.text) + sum(map(len, append.blobs.values())) for append in appends)


@functools.lru_cache(maxsize=256)
def _numbered(sql: str) -> str:
    first, *rest = sql.split("?")
    return first + "".join(f"${number}{part}" for number, part in enumerate(rest, 1))
