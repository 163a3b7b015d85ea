"""The SQL that every back end shares. All of it blocks, and runs on the store's own thread."""

import abc
import contextlib
import enum
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import msgspec
from msgspec import Struct

from perdure.graph.errors import StoreError
from perdure.graph.facts import AnyFact, Created, Fact
from perdure.graph.plan import Spec
from perdure.graph.progress import WANTS_CODE, Header, Outcome
from perdure.graph.states import RunState
from perdure.graph.values import Blobs, digest

FORMAT_VERSION = 1

Row = tuple[Any, ...]
Insert = tuple[str, Sequence[Row], str]  # a table with its columns, rows, and what to do on a conflict
Commit = tuple[int, float, list[AnyFact]]  # the number of its first fact, its time, its facts

_encode = msgspec.json.Encoder().encode
_decode_columns = msgspec.json.Decoder(tuple[list[int], list[float], list[list[AnyFact]]]).decode
_decode_outcome = msgspec.json.Decoder(Outcome).decode

_RUN_COLUMNS = (
    "uid, id, graph, root, created_at, updated_at, state, owner, wake_at, wants, holds, outcome, poked"
)
_RUNS_WHERE = "SELECT id, root, owner, poked FROM runs WHERE"
_HEADER_UPDATE = ", ".join(f"{name} = excluded.{name}" for name in _RUN_COLUMNS.split(", ")[5:])


class Append(Struct, eq=False, gc=False):
    """Facts for one run, to be stored only if `seq` is still its next number."""

    run: str
    created: Created
    graph: str
    seq: int
    at: float
    facts: list[Fact]
    text: str
    blobs: Blobs
    header: Header | None  # None if it has not changed
    foreign: bool = False  # not by the owner, who must be told


class Saving(enum.Enum):
    SAVED = enum.auto()
    CONFLICT = enum.auto()
    FROZEN = enum.auto()


class Liveness(enum.Enum):
    ALIVE = enum.auto()
    DEAD = enum.auto()  # proven, so its bodies have stopped too
    EXPIRED = enum.auto()


class RunInfo(Struct, frozen=True):
    """One line of the list of runs. Times are seconds since the epoch."""

    id: str
    graph: str
    state: RunState
    created_at: float
    updated_at: float
    uid: str


class Manifest(Struct, frozen=True):
    """What a runtime can run, so that a client with no app can check graphs against it."""

    actions: dict[str, Spec]
    app_version: str | None = None
    policy_version: int = 1


class Backend(abc.ABC):
    """One connection. Methods raise StoreUnavailable if a later try may work, and StoreError if not."""

    name: str  # for messages; never holds a password
    files: str | None = None  # what the names of the store's own files begin with, if it has any
    poll_seconds = 0.05
    most_parameters = 30_000
    joined = "group_concat({}, ',')"
    # Called from any thread: when another connection has committed, and before this owner's lease ends.
    on_change: Callable[[], object] | None = None
    on_lease_lost: Callable[[], object] | None = None

    @abc.abstractmethod
    def open(self) -> Any:
        """Connect, creating the tables if need be. Refuses a foreign or newer store without touching it."""

    def too_new(self, version: int) -> StoreError:
        return StoreError(
            f"{self.name} has format {version}, and this release reads {FORMAT_VERSION}; upgrade Perdure"
        )

    @abc.abstractmethod
    def close(self) -> None: ...

    @abc.abstractmethod
    def execute(self, sql: str, parameters: Sequence[Any] = ()) -> list[Row]:
        """Run one statement with ? placeholders. Raises Conflict if it breaks a constraint."""

    @abc.abstractmethod
    def transaction(self, uid: str | None = None) -> contextlib.AbstractContextManager[None]:
        """A write transaction. With a `uid`, nobody else can append to that run until it ends."""

    def exclusive(self) -> contextlib.AbstractContextManager[None]:
        """A write transaction during which nobody else can start or append to any run."""
        return self.transaction()

    @abc.abstractmethod
    def reading(self) -> contextlib.AbstractContextManager[None]:
        """A transaction that sees the store at one moment, and holds up no writer."""

    def sibling(self) -> "Backend | None":
        """A second, unopened connection for long reads, if this kind of store can have one."""
        return None

    @abc.abstractmethod
    def changed(self) -> bool:
        """Whether another connection may have committed since the last call."""

    @abc.abstractmethod
    def hold(self, owner: str) -> None:
        """Begin to show that this owner lives."""

    @abc.abstractmethod
    def let_go(self, owner: str) -> None:
        """Stop showing it. Works after `close` too, and from any thread."""

    @abc.abstractmethod
    def liveness(self, owner: str) -> Liveness: ...

    def living(self, owners: Collection[str]) -> set[str]:
        return {owner for owner in owners if self.liveness(owner) is Liveness.ALIVE}

    def lapsed(self) -> bool:
        """Whether this owner's lease is lost. If so, it saves nothing until it registers under a new name."""
        return False

    def forget(self, owner: str) -> None:
        self.execute("DELETE FROM owners WHERE id = ?", [owner])

    def committed(self, size: int) -> None:  # noqa: B027
        """A hook that runs after each commit of about `size` bytes."""

    # Writing

    def commit(self, appends: Sequence[Append]) -> list[Saving]:
        """Store a batch in one transaction. Offering the same append again is harmless."""
        simple = not any(append.header or append.blobs for append in appends) and len(appends) < 1000
        try:
            # One statement commits by itself, and each further one costs a wait for the GIL.
            with contextlib.nullcontext() if simple else self.transaction():
                self.write(appends)
            outcomes = [Saving.SAVED] * len(appends)
        except Conflict:
            with self.transaction():
                outcomes = [self._write_alone(append) for append in appends]
        self.committed(
            sum(len(append.text) + sum(map(len, append.blobs.values())) + 2000 for append in appends)
        )
        return outcomes

    def _write_alone(self, append: Append) -> Saving:
        self.execute("SAVEPOINT alone")
        try:
            self.write([append])
        except Conflict:
            self.execute("ROLLBACK TO alone")
            return self.refusal(append)
        return Saving.SAVED

    def refusal(self, append: Append) -> Saving:
        """What it means that an append broke a constraint."""
        sql = "SELECT facts FROM commits WHERE run = ? AND seq = ?"
        if self.execute(sql, [append.created.uid, append.seq]) == [(append.text,)]:
            return Saving.SAVED  # an earlier try landed, and its reply was lost
        return Saving.FROZEN if append.seq == 1 and self.frozen() else Saving.CONFLICT

    def write(self, appends: Sequence[Append]) -> None:
        if any(append.seq == 1 for append in appends) and self.frozen():
            raise Conflict
        for table, rows, tail in inserts(appends):
            self.insert(table, rows, tail)

    def insert(self, table: str, rows: Sequence[Row], tail: str = "") -> None:
        """Many rows a statement: `executemany` gives up the GIL for each row."""
        for chunk in self.chunks(rows, len(rows[0])):
            self.execute(self.insertion(table, chunk, tail), [value for row in chunk for value in row])

    def insertion(self, table: str, rows: Sequence[Row], tail: str) -> str:
        one = f"({','.join('?' * len(rows[0]))})"
        return f"INSERT INTO {table} VALUES {','.join([one] * len(rows))} {tail}"

    def chunks(self, items: Sequence[Any], width: int = 1) -> Iterator[Sequence[Any]]:
        size = self.most_parameters // width
        return (items[start : start + size] for start in range(0, len(items), size))

    def select_in(self, sql: str, keys: Collection[str]) -> list[Row]:
        """Run a query whose {} stands for a list of keys."""
        chunks = self.chunks(list(keys))
        return [
            row for chunk in chunks for row in self.execute(sql.format(",".join("?" * len(chunk))), chunk)
        ]

    # Reading

    def uid(self, run: str) -> str | None:
        rows = self.execute("SELECT uid FROM runs WHERE id = ?", [run])
        return str(rows[0][0]) if rows else None

    def state(self, uid: str) -> RunState | None:
        rows = self.execute("SELECT state FROM runs WHERE uid = ?", [uid])
        return RunState(rows[0][0]) if rows else None

    def poked(self, run: str) -> int:
        """The number of the last append by another than the owner, unless the owner has written since."""
        rows = self.execute("SELECT poked FROM runs WHERE id = ?", [run])
        return int(rows[0][0]) if rows else 0

    def commits(self, uid: str, after: int, limit: int) -> list[Commit]:
        """The commits that begin after a sequence number. As one row: each row costs a wait for the GIL."""
        joined = ", ".join(map(self.joined.format, ("seq", "at", "facts")))
        page = "SELECT seq, at, facts FROM commits WHERE run = ? AND seq > ? ORDER BY seq LIMIT ?"
        [columns] = self.execute(f"SELECT {joined} FROM ({page}) AS page", [uid, after, limit])
        text = "[[{}],[{}],[{}]]".format(*(column or "" for column in columns))
        try:
            commits = list(zip(*_decode_columns(text), strict=True))
        except (msgspec.MsgspecError, ValueError) as error:
            raise StoreError(f"{self.name} is damaged: a run's facts cannot be read ({error})") from None
        return sorted(commits, key=lambda commit: commit[0])

    def commit_start(self, uid: str, seq: int) -> int:
        """The number of the first fact in the commit that holds, or comes last before, fact `seq`."""
        [(start,)] = self.execute("SELECT max(seq) FROM commits WHERE run = ? AND seq <= ?", [uid, seq])
        return int(start or 1)

    def blobs(self, digests: Collection[str]) -> Blobs:
        found: Blobs = dict(self.select_in("SELECT digest, data FROM blobs WHERE digest IN ({})", digests))
        for name in digests:
            if name not in found or digest(found[name]) != name:
                raise StoreError(f"{self.name} is damaged: the value {name} is missing or altered")
        return found

    def headers(self, runs: Collection[str]) -> dict[str, Header]:
        sql = "SELECT id, state, owner, wake_at, wants, holds, outcome FROM runs WHERE id IN ({})"
        return {
            id: Header(RunState(state), owner, wake_at, wants, holds, outcome and _decode_outcome(outcome))
            for id, state, owner, wake_at, wants, holds, outcome in self.select_in(sql, runs)
        }

    def runs(self, state: RunState | None, before: str | None, limit: int) -> list[RunInfo]:
        """Newest first. `before` is the uid at which the last page ended."""
        where, values = ("AND state = ?", [str(state)]) if state else ("", [])
        sql = f"SELECT id, graph, state, created_at, updated_at, uid FROM runs WHERE uid < ? {where}"
        rows = self.execute(f"{sql} ORDER BY uid DESC LIMIT ?", [before or "g", *values, limit])
        return [RunInfo(row[0], row[1], RunState(row[2]), *row[3:]) for row in rows]

    def due(self, now: float, owner: str) -> list[Row]:
        """(id, root, owner, poked) of the runs that need an owner, or this one's attention."""
        sql = f"{_RUNS_WHERE} wake_at <= ? AND (owner IS NULL OR (owner = ? AND poked > 0))"
        return self.execute(sql, [now, owner])

    def loads(self) -> dict[str, int]:
        """How many active runs each owner has."""
        sql = "SELECT owner, count(*) FROM runs WHERE wake_at = 0 AND owner IS NOT NULL GROUP BY owner"
        return dict(self.execute(sql))

    def owned_by(self, owners: Collection[str]) -> list[Row]:
        return self.select_in(f"{_RUNS_WHERE} wake_at = 0 AND owner IN ({{}})", owners)

    def wanting_free_workspace(self) -> list[Row]:
        free = "NOT EXISTS (SELECT 1 FROM runs AS other WHERE other.holds = runs.wants)"
        return self.execute(f"{_RUNS_WHERE} wants > '{WANTS_CODE}' AND {free}")

    def wanting_code(self) -> list[Row]:
        return self.execute(f"{_RUNS_WHERE} wants = ?", [WANTS_CODE])

    def next_wake(self, now: float) -> float | None:
        [(at,)] = self.execute("SELECT min(wake_at) FROM runs WHERE wake_at > ?", [now])
        return None if at is None else float(at)

    def holder(self, workspace: str, other_than: str) -> str | None:
        rows = self.execute("SELECT id FROM runs WHERE holds = ? AND id <> ?", [workspace, other_than])
        return str(rows[0][0]) if rows else None

    def frozen(self) -> bool:
        return bool(self.execute("SELECT 1 FROM settings WHERE name = 'frozen'"))

    def set_frozen(self, frozen: bool) -> None:
        with self.exclusive():  # so that a run is either refused, or there for the freezer to find
            self.execute("DELETE FROM settings WHERE name = 'frozen'")
            if frozen:
                self.insert("settings (name, value)", [("frozen", "true")])
        self.committed(8000)

    # Owners

    def register(self, owner: str, manifest: Manifest, serves_all: bool) -> None:
        self.hold(owner)
        text = _encode(manifest).decode()
        with self.transaction():
            self.insert(
                "owners (id, manifest, serves_all)",
                [(owner, text, int(serves_all))],
                "ON CONFLICT DO NOTHING",
            )
            latest = "ON CONFLICT (name) DO UPDATE SET value = excluded.value"
            self.insert("settings (name, value)", [("manifest", text)], latest)
            for (other,) in self.execute("SELECT id FROM owners WHERE id <> ?", [owner]):
                if self.liveness(other) is not Liveness.ALIVE:
                    self.forget(other)

    def peers(self, other_than: str | None = None) -> list[Manifest]:
        """The manifests of the living runtimes that take any run."""
        rows = self.execute("SELECT id, manifest FROM owners WHERE serves_all = 1 ORDER BY id")
        living = self.living([id for id, _ in rows if id != other_than])
        return [msgspec.json.decode(text, type=Manifest) for id, text in rows if id in living]

    def workers(self) -> list[str]:
        """The names of the living runtimes that take any run, in order."""
        return sorted(
            self.living([id for (id,) in self.execute("SELECT id FROM owners WHERE serves_all = 1")])
        )

    def manifests(self) -> list[Manifest]:
        """Those of the living runtimes, then that of the last one to start."""
        latest = self.execute("SELECT value FROM settings WHERE name = 'manifest'")
        return [*self.peers(), *(msgspec.json.decode(text, type=Manifest) for (text,) in latest)]


class Conflict(Exception):
    """A statement broke a constraint: somebody else was there first."""


def inserts(appends: Sequence[Append]) -> Iterator[Insert]:
    """All the rows that a batch writes, in an order that the foreign keys allow."""
    if new := [_run_row(a, a.header) for a in appends if a.seq == 1 and a.header]:
        yield f"runs ({_RUN_COLUMNS})", new, ""
    yield "commits (run, seq, at, facts)", [(a.created.uid, a.seq, a.at, a.text) for a in appends], ""
    if moved := [_run_row(a, a.header) for a in appends if a.seq > 1 and a.header]:
        yield f"runs ({_RUN_COLUMNS})", moved, f"ON CONFLICT (uid) DO UPDATE SET {_HEADER_UPDATE}"
    if blobs := {name: data for append in appends for name, data in append.blobs.items()}:
        yield "blobs (digest, data)", sorted(blobs.items()), "ON CONFLICT DO NOTHING"
        uses = [(append.created.uid, name) for append in appends for name in append.blobs]
        yield "blob_uses (run, digest)", uses, "ON CONFLICT DO NOTHING"


def _run_row(append: Append, header: Header) -> Row:
    created, outcome = append.created, header.outcome and _encode(header.outcome).decode()
    return (
        *(created.uid, append.run, append.graph, created.root or append.run, append.at, append.at),
        *(str(header.state), header.owner, header.wake_at, header.wants, header.holds, outcome),
        append.seq if append.foreign else 0,
    )
