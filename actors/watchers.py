"""Callers who wait for a run to move."""

import contextlib
from collections.abc import Iterator

from perdure.graph.progress import Header
from perdure.graph.states import RunState
from perdure.store.journal import Journal
from perdure.supervisor import Reply


class Watchers:
    """A reply is given the run's new header if that is known, and else None for "look again"."""

    def __init__(self) -> None:
        self.resting: dict[str, dict[Reply, Header | None]] = {}  # each with the header that it has seen
        self.following: dict[str, dict[Reply, int]] = {}  # each with the last fact that it has seen

    @contextlib.contextmanager
    def rest(self, id: str, seen: Header | None) -> Iterator[Reply]:
        reply = Reply()
        self.resting.setdefault(id, {})[reply] = seen
        try:
            yield reply
        finally:
            del self.resting[id][reply]
            if not self.resting[id]:
                del self.resting[id]

    @contextlib.contextmanager
    def follow(self, id: str, seq: int) -> Iterator[Reply]:
        reply = Reply()
        self.following.setdefault(id, {})[reply] = seq
        try:
            yield reply
        finally:
            del self.following[id][reply]
            if not self.following[id]:
                del self.following[id]

    def saved(self, id: str, journal: Journal) -> None:
        for reply, seq in self.following[id].items() if id in self.following else ():
            if journal.saved > seq:
                reply.set()
        if journal.header is not None and journal.header.state is not RunState.RUNNING:
            self.moved(id, journal.header)

    def moved(self, id: str, header: Header | None) -> None:
        for reply, seen in self.resting.get(id, {}).items():
            if header is None or header != seen:
                reply.set(header)

    def stir(self, id: str) -> None:
        for reply in (*self.resting.get(id, ()), *self.following.get(id, ())):
            reply.set()

    def stir_all(self) -> None:
        for id in (*self.resting, *self.following):
            self.stir(id)
