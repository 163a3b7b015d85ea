"""A run's facts as a stream. Readers read the store, so a slow one never slows the run."""

from collections import deque
from typing import Any, Self

import attrs
import msgspec

from perdure.actors.engine import Engine
from perdure.actors.shapes import SCALARS
from perdure.graph.errors import UsageError
from perdure.graph.facts import Chunk, Fact, kind_of
from perdure.graph.states import RUN_ENDED
from perdure.graph.values import Blobs, Ref, decode
from perdure.store import history
from perdure.store.backend import Backend

PAGE_COMMITS = 200


@attrs.define
class Event:
    """One fact. `seq` is the cursor for `events(after=)`, and `at` the time of its commit."""

    seq: int
    at: float
    kind: str
    node: str | None
    attempt: int | None
    _fact: Fact = attrs.field(repr=False)
    _blobs: Blobs = attrs.field(repr=False, eq=False)

    @property
    def claim(self) -> int | None:
        """Tells entries of a body apart, even where a suspension or a rollback keeps the attempt's number."""
        return self.seq if self.kind == "claimed" else getattr(self._fact, "claim", None) or None

    @property
    def chunk(self) -> Any:
        """What the body emitted, if `kind` is "chunk"."""
        return self._plain(self._fact.value) if isinstance(self._fact, Chunk) else None

    @property
    def data(self) -> dict[str, Any]:
        """The fact's fields, as JSON data."""
        return {name: self._plain(getattr(self._fact, name)) for name in self._fact.__struct_fields__}

    def to_dict(self) -> dict[str, Any]:
        return {"seq": self.seq, "at": self.at, "kind": self.kind, "node": None, "attempt": None, **self.data}

    def _plain(self, value: Any) -> Any:
        if type(value) in SCALARS:
            return value
        if isinstance(value, Ref):
            return decode(value.text or self._blobs[value.digest])
        if isinstance(value, list | tuple):
            return [self._plain(item) for item in value]
        if isinstance(value, dict):
            return {key: self._plain(item) for key, item in value.items()}
        return msgspec.to_builtins(value)


def _large_values(fact: Fact) -> list[str]:
    found = []
    for value in msgspec.structs.astuple(fact):
        for item in value if type(value) is list else value.values() if type(value) is dict else (value,):
            if type(item) is Ref and item.text is None:
                found.append(item.digest)
    return found


class Events:
    """A plain iterator, not a generator, so it can be abandoned or closed from any task."""

    def __init__(self, engine: Engine, id: str, after: int, follow: bool) -> None:
        if not isinstance(after, int):  # as when a Last-Event-ID header is passed on as it came
            raise UsageError(f"after= takes the seq of an event as an int, not a {type(after).__name__}")
        self._engine, self._id, self._seq, self._follow = engine, id, max(after, 0), follow
        self._read: deque[Event] = deque()
        self._closed = False

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        while not self._read and not self._closed:
            with self._engine.watchers.follow(self._id, self._seq) as moved:
                events, ended = await self._engine.store.call(self._page)
                if events:
                    self._read.extend(events)
                    self._seq = events[-1].seq
                elif ended or not self._follow:
                    break
                else:
                    await moved.wait()
        if self._closed or not self._read:
            raise StopAsyncIteration
        return self._read.popleft()

    async def aclose(self) -> None:
        self._closed = True
        self._engine.watchers.stir(self._id)

    def _page(self, backend: Backend) -> tuple[list[Event], bool]:
        uid = history.find(backend, self._id)
        ended = backend.state(uid) in RUN_ENDED  # read first, so that no fact can slip in between
        commits = backend.commits(uid, backend.commit_start(uid, self._seq + 1) - 1, PAGE_COMMITS)
        numbered = [(seq, at, fact) for first, at, facts in commits for seq, fact in enumerate(facts, first)]
        numbered = [entry for entry in numbered if entry[0] > self._seq]
        blobs = backend.blobs({digest for _, _, fact in numbered for digest in _large_values(fact)})
        return [
            Event(
                seq,
                at,
                kind_of(fact),
                getattr(fact, "node", None),
                getattr(fact, "attempt", None),
                fact,
                blobs,
            )
            for seq, at, fact in numbered
        ], ended
