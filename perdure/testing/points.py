"""Named fault points. They follow from the facts in a commit, so the runtime holds no trace of them."""

import contextlib
import os
import signal
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import Any

import anyio
import attrs

from perdure.actors.world import World
from perdure.app import App
from perdure.graph import facts as f
from perdure.graph.errors import UsageError, quote, suggest
from perdure.runtime import Client, Runtime
from perdure.store.backend import Append, Backend, Saving
from perdure.store.drivers import Location, backend_at

_COMMITS: dict[type[f.Fact], str] = {
    f.Created: "start",
    f.Claimed: "claim",
    f.Ended: "result",
    f.Decided: "verdict",
    f.Stepped: "step",
    f.Intended: "intent",
    f.Settled: "receipt",
    f.Answered: "answer",
    f.Patched: "switch",
}
MIDWAY = "mid_projection"
POINTS = (
    *(f"{side}_{name}" for name in ("commit", *_COMMITS.values()) for side in ("before", "after")),
    MIDWAY,
)

Hook = Callable[[Sequence[Append]], object]


def points_in(side: str, appends: Sequence[Append], node: str | None = None) -> list[str]:
    """The points on one side of a commit; with a `node`, only those that concern it."""
    facts = [fact for a in appends for fact in a.facts if node in (None, getattr(fact, "node", None))]
    names = dict.fromkeys(_COMMITS[type(fact)] for fact in facts if type(fact) in _COMMITS)
    return [f"{side}_{name}" for name in ("commit", *names)] if facts else []


def check_point(point: str) -> str:
    if point not in POINTS:
        hint = suggest(point, POINTS) or f"; use {', '.join(POINTS)}"
        raise UsageError(f"unknown fault point {quote(point)}{hint}")
    return point


def watch(backend: Backend, before: Hook, after: Hook) -> None:
    """Have a back end announce each write, and each commit of what it wrote, whoever asks for them."""
    write, transaction, committed = backend.write, backend.transaction, backend.committed
    written: list[Append] = []

    def watched_write(appends: Sequence[Append]) -> None:
        before(appends)
        write(appends)
        written.extend(appends)

    @contextlib.contextmanager
    def watched_transaction(uid: str | None = None) -> Iterator[None]:
        earlier = len(written)
        try:
            with transaction(uid):
                yield
        except BaseException:
            del written[earlier:]  # rolled back
            raise

    def watched_committed(size: int) -> None:
        landed, written[:] = list(written), []
        committed(size)
        if landed:
            after(landed)

    vars(backend).update(write=watched_write, transaction=watched_transaction, committed=watched_committed)


@attrs.define
class _Trap:
    point: str = attrs.field(converter=check_point)
    node: str | None
    skip: int

    def springs(self, side: str, appends: Sequence[Append]) -> bool:
        hit = self.point == MIDWAY if side == MIDWAY else self.point in points_in(side, appends, self.node)
        self.skip -= hit
        return hit and self.skip == -1


class Gate:
    """Holds one commit, and with it all other use of the store by that runtime, until it is opened."""

    def __init__(self) -> None:
        self._reached, self._opened = anyio.Event(), anyio.Event()

    async def reached(self) -> None:
        await self._reached.wait()

    def open(self) -> None:
        self._opened.set()


class FaultPoints(World):
    """Opens one real runtime or client that dies, or waits, at the points that you name.

    A point acts once: the first time that it is passed after `skip` times.
    """

    def __init__(self) -> None:
        self._kills: list[_Trap] = []
        self._gates: list[tuple[_Trap, Gate]] = []
        self.around_commit, self.midway = self._around_commit, lambda: self._pass(MIDWAY, ())

    def kill(self, point: str, *, node: str | None = None, skip: int = 0) -> None:
        """End this process with SIGKILL at a point."""
        if point == MIDWAY and node is not None:
            raise UsageError(f"{MIDWAY} takes no node; use skip= to pick an ending")
        self._kills.append(_Trap(point, node, skip))

    def hold(self, point: str, *, node: str | None = None, skip: int = 0) -> Gate:
        """Stop at a point of a run that this runtime is driving."""
        if point == MIDWAY:
            raise UsageError(f"nothing else can run during {MIDWAY}, so it cannot be held")
        self._gates.append((_Trap(point, node, skip), Gate()))
        return self._gates[-1][1]

    def runtime(self, store: Location, app: App, **options: Any) -> Runtime:
        return Runtime(self._watched(store, owning=True), app, world=self, **options)

    def client(self, store: Location) -> Client:
        return Client(self._watched(store, owning=False), world=self)

    def _watched(self, store: Location, owning: bool) -> Backend:
        backend = backend_at(store, True, owning)
        watch(backend, lambda batch: self._pass("before", batch), lambda batch: self._pass("after", batch))
        return backend

    def _pass(self, side: str, appends: Sequence[Append]) -> None:
        if any(trap.springs(side, appends) for trap in self._kills):
            os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM))

    async def _around_commit(
        self, appends: list[Append], commit: Callable[[], Awaitable[list[Saving]]]
    ) -> list[Saving]:
        await self._wait("before", appends)
        outcomes = await commit()
        await self._wait(
            "after", [a for a, how in zip(appends, outcomes, strict=True) if how is Saving.SAVED]
        )
        return outcomes

    async def _wait(self, side: str, appends: list[Append]) -> None:
        for trap, gate in self._gates:
            if trap.springs(side, appends):
                gate._reached.set()
                await gate._opened.wait()
