"""The recovery actor: it looks in the store for runs that need an owner, and for what other processes did."""

import logging
import math
from collections import deque
from typing import TYPE_CHECKING

import anyio
from msgspec import Struct

from perdure.graph.errors import StoreError
from perdure.graph.progress import Header
from perdure.graph.states import RunState
from perdure.store.backend import Backend, Liveness, Row
from perdure.supervisor import Actor, Timer

if TYPE_CHECKING:
    from perdure.actors.engine import Engine

logger = logging.getLogger("perdure.recovery")

ORPHAN_SECONDS = 0.5  # how often the owners of active runs are checked for life
WATCHED_PER_POLL = 500


class Survey(Struct):
    changed: bool
    rows: list[Row] = []
    wanting_code: list[Row] | None = None
    peers: int = 0
    next_wake: float | None = None
    headers: dict[str, Header] = {}


class RecoveryActor(Actor):
    """Any message means "look now". An `ask` is answered once it has."""

    def __init__(self, engine: "Engine") -> None:
        self._engine = engine
        self._timer: Timer | None = None
        self._orphans_at = -math.inf
        self._watched: deque[str] = (
            deque()
        )  # runs driven elsewhere, not yet read since the store last changed
        self._stale = True
        self._offered: set[str] = set()  # runs that want other code, and have been shown ours
        self._complaint: str | None = None
        self._looked = False

    async def receive(self, message: object) -> None:
        if not self._looked:
            await self._look()
            self._looked = True

    async def drained(self) -> None:
        if self._timer is None:
            await self._look()
        self._looked = False

    async def stopped(self) -> None:
        if self._timer is not None:
            self._timer.cancel()

    async def _look(self) -> None:
        engine, backend = self._engine, self._engine.store.backend
        seconds = backend.poll_seconds
        if engine.scheduler is not None or engine.watchers.resting or engine.watchers.following:
            try:
                seconds = min(seconds, await self._survey())
                self._complaint = None
            except StoreError as error:
                if self._complaint != str(error):
                    logger.warning("cannot look for work: %s", error)
                self._complaint, self._stale, seconds = str(error), True, 0.25
                engine.watchers.stir_all()
        if self._timer is not None:
            self._timer.cancel()
        self._timer = self.address.system.call_later(seconds, lambda: self.address.deliver(None))

    async def _survey(self) -> float:
        """Returns how soon to look again, at the latest."""
        engine, scheduler, watchers = self._engine, self._engine.scheduler, self._engine.watchers
        now, polled = engine.world.now(), engine.store.backend.poll_seconds < ORPHAN_SECONDS
        everyone = not polled or anyio.current_time() >= self._orphans_at
        if everyone:
            self._orphans_at = anyio.current_time() + ORPHAN_SECONDS
        elsewhere = (
            []
            if self._watched
            else [id for id in watchers.resting if not engine.driving(id)]
            if self._stale
            else []
        )
        if elsewhere:
            self._watched, self._stale = deque(elsewhere), False
        watched = [self._watched.popleft() for _ in range(min(WATCHED_PER_POLL, len(self._watched)))]

        def survey(backend: Backend) -> Survey:
            found = Survey(backend.changed(), headers=backend.headers(watched))
            if scheduler is not None:
                _find_work(backend, found, scheduler.owner, now, everyone)
                found.next_wake = None if polled else backend.next_wake(now)
            return found

        found = await engine.store.call(survey, 0)
        for id in watched:
            header = found.headers.get(id)
            if header is None or header.state is not RunState.RUNNING:
                watchers.moved(id, header)
        if found.changed:
            self._stale = True
            for replies in watchers.following.values():
                for reply in replies:
                    reply.set()
        self._stale &= bool(watchers.resting)
        seconds = math.inf if found.next_wake is None else max(found.next_wake - now, 0.001)
        if (found.changed and self._stale) or self._watched:
            seconds = min(seconds, 0.01)
        return min(seconds, self._adopt(found))

    def _adopt(self, found: Survey) -> float:
        scheduler = self._engine.scheduler
        if scheduler is None:
            return math.inf
        free, later = [], False
        for id, root, owner, poked in found.rows:
            if self._engine.driving(id):
                scheduler.live[id].poke(poked)
            elif owner == scheduler.owner:
                scheduler.attend(id)
            elif scheduler.takes(id, root):
                later |= scheduler.declined(id)
                free += [] if scheduler.declined(id) else [id]
        if found.peers and free:
            # Leave a share for the other workers, and more of it while our own slots are full.
            share = 1 if scheduler.slots.saturated else math.ceil(len(free) / (found.peers + 1))
            free, later = free[:share], later or share < len(free)
        if found.wanting_code is not None:
            wanting = [id for id, root, _, _ in found.wanting_code if scheduler.takes(id, root)]
            free += [id for id in wanting if id not in self._offered]
            self._offered = {*wanting, *(id for id in self._offered if id in scheduler.live)}
        for id in free:
            scheduler.attend(id)
        return 0.05 if later else math.inf


def _find_work(backend: Backend, found: Survey, me: str, now: float, everyone: bool) -> None:
    rows = backend.due(now, me, everyone)
    others = sorted({owner for _, _, owner, _ in rows} - {None, me})
    living = {owner for owner in others if backend.liveness(owner) is Liveness.ALIVE}
    found.rows = [row for row in rows if row[2] not in living]
    found.wanting_code = backend.wanting_code() if everyone else None
    if any(owner != me for _, _, owner, _ in found.rows):
        found.peers = len(backend.peers(me))
