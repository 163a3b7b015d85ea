"""The recovery actor: it looks in the store for runs that need an owner, and for what other processes did."""

import logging
import math
import zlib
from collections import deque
from typing import TYPE_CHECKING

import anyio
from msgspec import Struct

from perdure.graph.errors import StoreError
from perdure.graph.progress import Header
from perdure.graph.states import RunState
from perdure.store.backend import Backend, Row
from perdure.supervisor import Actor, Timer

if TYPE_CHECKING:
    from perdure.actors.engine import Engine
    from perdure.actors.scheduler import Scheduler

logger = logging.getLogger("perdure.recovery")

ORPHAN_SECONDS = 0.25  # how often the owners of active runs are checked for life
CALM_POLLS = 20  # after so many that find nothing going on, the store is polled less often
CALM_POLL_SECONDS = ORPHAN_SECONDS / 3
WATCHED_PER_POLL = 500
TURN_SECONDS = 0.05  # for how long a free run is left to the worker whose turn it is


class Survey(Struct):
    changed: bool
    rows: list[Row] = []
    wanting_code: list[Row] | None = None
    workers: list[str] = []
    lapsed: bool = False
    next_wake: float | None = None
    headers: dict[str, Header] = {}


class RecoveryActor(Actor):
    """Any message means "look now". An `ask` is answered once it has."""

    def __init__(self, engine: "Engine") -> None:
        self._engine = engine
        self._timer: Timer | None = None
        self._orphans_at = -math.inf
        self._watched: deque[str] = deque()  # driven elsewhere, and not read since the store last changed
        self._free_since: dict[str, float] = {}
        self._stale = True
        self._offered: set[str] = set()  # runs that want other code, and have been shown ours
        self._complaint: str | None = None
        self._looked = False
        self._calm = 0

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
        seconds = max(backend.poll_seconds, CALM_POLL_SECONDS if self._calm > CALM_POLLS else 0)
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
        now, polled = engine.world.now(), engine.store.backend.poll_seconds <= ORPHAN_SECONDS
        everyone = not polled or anyio.current_time() >= self._orphans_at
        if everyone:
            self._orphans_at = anyio.current_time() + ORPHAN_SECONDS
        if self._stale and not self._watched:
            self._watched = deque(id for id in watchers.resting if not engine.driving(id))
            self._stale = not self._watched
        watched = [self._watched.popleft() for _ in range(min(WATCHED_PER_POLL, len(self._watched)))]
        # Without polling there is no next look, so a count that is equal by chance must not be trusted.
        driven = sum(map(engine.driving, scheduler.live)) if scheduler and everyone and polled else 0

        def survey(backend: Backend) -> Survey:
            found = Survey(backend.changed(), headers=backend.headers(watched))
            if scheduler is not None:
                _find_work(backend, found, scheduler.owner, now, everyone, driven)
                found.next_wake = None if polled else backend.next_wake(now)
                found.lapsed = backend.lapsed()
            return found

        found = await engine.store.call(survey, 0)
        self._calm = 0 if found.changed or (scheduler and scheduler.live) else self._calm + 1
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
        if scheduler is None:
            return seconds
        if found.lapsed:
            await self._rejoin(scheduler)
            return 0.0
        seconds = min(seconds, again := self._adopt(scheduler, found))
        if everyone:
            self._orphans_at = min(self._orphans_at, anyio.current_time() + again)
            self._free_since = {id: self._free_since[id] for id, *_ in found.rows if id in self._free_since}
        return min(seconds, max(self._orphans_at - anyio.current_time(), 0.001)) if polled else seconds

    async def _rejoin(self, scheduler: "Scheduler") -> None:
        """After a lost lease, go on as a new owner, and take the old one's runs over as any other would."""
        if any(not live.lost for live in scheduler.live.values()):
            scheduler.lose_lease()
        owner = scheduler.owner = self._engine.world.new_id()
        manifest, serves_all = scheduler.registry.manifest, scheduler.options.only is None
        await self._engine.store.call(lambda backend: backend.register(owner, manifest, serves_all), math.inf)
        scheduler.counts["lost_leases"] += 1
        logger.warning("this runtime has a new lease, and takes runs again")

    def _adopt(self, scheduler: "Scheduler", found: Survey) -> float:
        free, later = [], False
        for id, root, owner, poked in found.rows:
            if self._engine.driving(id):
                scheduler.live[id].poke(poked)
            elif owner == scheduler.owner:
                scheduler.attend(id)
            elif scheduler.takes(id, root):
                later |= scheduler.declined(id)
                free += [] if scheduler.declined(id) else [id]
        share = self._share(scheduler, free, found.workers)
        free, later = share, later or len(share) < len(free)
        if found.wanting_code is not None:
            wanting = [id for id, root, _, _ in found.wanting_code if scheduler.takes(id, root)]
            free += [id for id in wanting if id not in self._offered]
            self._offered = {*wanting, *(id for id in self._offered if id in scheduler.live)}
        for id in free:
            scheduler.attend(id)
        return TURN_SECONDS if later else math.inf

    def _share(self, scheduler: "Scheduler", free: list[str], workers: list[str]) -> list[str]:
        """A run's id says whose turn it is, so workers do not race. What one leaves, the others take."""
        now = anyio.current_time()
        if len(workers) < 2 or scheduler.owner not in workers:
            return free
        place, count = workers.index(scheduler.owner), len(workers)
        turns = {id: (zlib.crc32(id.encode()) - place) % count for id in free}
        left = [id for id in free if now >= self._free_since.setdefault(id, now) + TURN_SECONDS]
        left.sort(key=turns.__getitem__)
        if scheduler.slots.saturated:
            return left[:1]
        return [id for id in free if not turns[id]] or left[: math.ceil(len(left) / count)]


def _find_work(backend: Backend, found: Survey, me: str, now: float, everyone: bool, driven: int) -> None:
    """Each row costs the store's thread a wait for the GIL, so runs in good hands are only counted."""
    rows = backend.due(now, me)
    if everyone:
        loads = backend.loads()
        attended = backend.living(loads.keys() - {me}) | ({me} if loads.get(me, 0) <= driven else set())
        rows += backend.owned_by(loads.keys() - attended) + backend.wanting_free_workspace()
        found.wanting_code = backend.wanting_code()
    found.rows = sorted({row[0]: row for row in rows}.values()) if everyone else rows
    if any(owner != me for _, _, owner, _ in found.rows):
        found.workers = backend.workers()
