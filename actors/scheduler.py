"""What a runtime has and a client lacks: ownership of runs, slots for their bodies, and an orderly stop."""

import contextlib
import logging
import math
import os
import threading
import weakref
from collections.abc import Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING

import anyio
import attrs

from perdure.actors import family
from perdure.actors.arguments import Reader
from perdure.actors.attempt import Attempt
from perdure.actors.calls import error_of
from perdure.actors.executors import Executors
from perdure.actors.live import Displaced, LiveRun
from perdure.actors.registry import Registry
from perdure.actors.run import RunActor
from perdure.actors.slots import Lane, Slots
from perdure.graph import facts as f
from perdure.graph.errors import PerdureError, UsageError, quote
from perdure.graph.fold import record
from perdure.graph.patches import Catalogue
from perdure.graph.progress import Header
from perdure.graph.scheduling import SUSPECT_INTERRUPTIONS
from perdure.graph.state import Node, State
from perdure.store import history
from perdure.supervisor import Policy, Reply, Restart
from perdure.supervisor.child import Child

if TYPE_CHECKING:
    from perdure.actors.engine import Engine

logger = logging.getLogger("perdure.run")

# The period is long enough for a large run, which is slow to rebuild, to spend its budget too.
RUN_POLICY = Policy(intensity=10, period_seconds=60.0)
BUILT_IN_POOLS = {"explore": 32, "process": os.cpu_count() or 1}
DECLINE_SECONDS = 2.0
LAST_WORDS_SECONDS = 2.0  # after the grace period, for cancelled bodies to stop and for that to be saved


@attrs.frozen
class Options:
    concurrency: int = 256
    pools: Mapping[str, int] = attrs.field(factory=dict)
    grace_seconds: float = 3.0
    sweep_seconds: float = 5.0
    only: frozenset[str] | None = None  # drive these runs and their children, and no others
    restarts: Policy = RUN_POLICY

    def __attrs_post_init__(self) -> None:
        for name, size in {"concurrency": self.concurrency, **self.pools}.items():
            if type(size) is not int or size < 1:
                raise UsageError(f"the size of {quote(name)} must be a whole number of 1 or more")


class Scheduler:
    def __init__(self, engine: "Engine", registry: Registry, options: Options) -> None:
        self.engine, self.registry, self.options = engine, registry, options
        self.system, self.store, self.world, self.limits = (
            engine.system,
            engine.store,
            engine.world,
            engine.limits,
        )
        self.watchers, self.metrics, self.counts = engine.watchers, engine.metrics, engine.metrics.counts
        self.sweep_seconds = options.sweep_seconds
        self.owner = self.world.new_id()
        self.live: dict[str, LiveRun] = {}
        self.damaged: dict[str, PerdureError] = {}  # runs that cannot even be marked as stalled
        self.reader, self.executors = Reader(registry), Executors(registry.actions.values(), self.world)
        self.slots = Slots(options.concurrency)
        self.stopping = False
        self.lingering: set[threading.Lock] = set()
        self._plain: Lane = (self.slots,)
        self._pools = {name: Slots(size) for name, size in {**BUILT_IN_POOLS, **options.pools}.items()}
        self._suspects = Slots(1)
        self._leases: weakref.WeakValueDictionary[str, Slots] = weakref.WeakValueDictionary()
        self._declined: dict[str, float] = {}
        self._shields: dict[anyio.CancelScope, None] = {}
        self._runs = self.system.root.supervise("runs", on_exit=self._gave_up)
        self._supervised: dict[Child, LiveRun] = {}
        self._stalling: set[str] = set()
        self._emptied = Reply()
        for action in registry.actions.values():
            if action.pool is not None and action.pool not in self._pools:
                name = quote(action.pool)
                raise UsageError(
                    f"action {quote(action.name)} uses the pool {name}; give its size, as pools={{{name}: 4}}"
                )

    @property
    def catalogue(self) -> Catalogue:
        return Catalogue(self.limits, self.registry.specs, self.registry.fits)

    # Slots

    def writes(self, node: Node) -> bool:
        action = self.registry.actions.get(node.definition.action)
        return action is not None and action.kind == "execute" and node.definition.for_each is None

    def lane(self, state: State, node: Node) -> Lane:
        action = self.registry.actions.get(node.definition.action)
        lane = self._plain
        if action is not None and action.pool in self._pools and node.definition.for_each is None:
            lane = (self._pools[action.pool], *lane)
        if node.interruptions >= SUSPECT_INTERRUPTIONS:
            lane = (self._suspects, *lane)
        if action is not None and action.kind == "execute" and self.writes(node):
            lane = (self._leases.setdefault(state.created.workspace or state.created.uid, Slots(1)), *lane)
        return lane

    # Which runs are live

    def takes(self, id: str, root: str) -> bool:
        only = self.options.only
        return not self.stopping and (only is None or id in only or root in only)

    def decline(self, id: str) -> None:
        """Leave a run, for a while, to a runtime that has its code."""
        now = anyio.current_time()
        self._declined = {other: until for other, until in self._declined.items() if until > now}
        self._declined[id] = now + DECLINE_SECONDS

    def declined(self, id: str) -> bool:
        return id in self._declined and self._declined[id] > anyio.current_time()

    def attend(self, id: str, unborn: State | None = None) -> LiveRun:
        """Give a run its actors, which find out whether there is anything for them to do."""
        live = self.live.get(id)
        if live is None:
            live = self.live[id] = LiveRun(self, id)
        if live.address is None and id not in self._stalling and id not in self.damaged:
            live.unborn, live.lost = unborn, False
            live.supervisor = self._runs.supervise(id, self.options.restarts, restart=Restart.TEMPORARY)
            self._supervised[live.supervisor] = live
            live.address = live.supervisor.spawn(
                "run", partial(RunActor, live), restart=Restart.TRANSIENT, capacity=4096
            )
            live.reopened.set()
        return live

    def reopen(self, live: LiveRun) -> None:
        self._dismiss(live)
        self.attend(live.id)

    def close(self, live: LiveRun, header: Header | None = None) -> None:
        self._dismiss(live)
        self.tidy(live)
        if header is None:
            self.watchers.stir(live.id)
        if header is None or header.wake_at is not None or header.wants is not None:
            self.engine.look_soon()

    def _dismiss(self, live: LiveRun) -> None:
        supervisor, live.supervisor, live.address = live.supervisor, None, None
        if live.reopened.done:
            live.reopened = Reply()
        for attempt in live.attempts.values():
            attempt.free_slots()
        if live.journal is not None:
            live.journal.closed, live.journal = True, None
        if supervisor is not None:
            del self._supervised[supervisor]
            supervisor.stop_soon()

    def retire(self, attempt: Attempt) -> None:
        live = attempt.live
        if live.attempts.get(attempt.node) is attempt:
            del live.attempts[attempt.node]
            state = live.journal.state if live.journal else None
            if state is not None and (node := state.nodes.get(attempt.node)) and node.result is None:
                state.changed.append(node)  # it may have been waiting for its old body to go
            if attempt.writes:
                self.engine.look_soon()
            self.tidy(live)

    def tidy(self, live: LiveRun) -> None:
        if live.address is None and not live.attempts and not live.chores and self.live.get(live.id) is live:
            del self.live[live.id]
        if self.stopping and not self._supervised:
            self._emptied.set()

    def _gave_up(self, supervisor: Child, error: BaseException | None) -> None:
        """A run has spent its restart budget. Its bodies go on, and keep their results for a resume."""
        if (live := self._supervised.get(supervisor)) is not None and error is not None:
            self._stalling.add(live.id)
            self._dismiss(live)
            self.system.submit(lambda _: self._stall(live, error.__cause__ or error))

    async def _stall(self, live: LiveRun, cause: BaseException) -> None:
        def stall(state: State) -> None:
            if state.owner in (None, self.owner) or not live.attempts:
                record(state, f.Stalled(error_of(cause)))

        self.counts["stalls"] += 1
        logger.error("run %r is WAITING: its actors kept crashing (%s)", live.id, type(cause).__name__)
        try:
            await self.store.call(
                lambda backend: history.transact(backend, live.id, stall, self.world.now), math.inf
            )
            await family.tell_parent(self.engine, live.id)
        except Exception as error:
            self.damaged[live.id] = (
                error if isinstance(error, PerdureError) else PerdureError(str(error_of(error)))
            )
            live.lose()
        self._stalling.discard(live.id)
        self.close(live)

    # Stopping

    @contextlib.contextmanager
    def shielded(self) -> Iterator[None]:
        """For the last words of a cancelled body. Only the runtime's end cuts them short."""
        with anyio.CancelScope(shield=True) as scope:
            self._shields[scope] = None
            if self.world.closed:
                scope.cancel()
            try:
                yield
            finally:
                del self._shields[scope]
        if scope.cancelled_caught:
            raise Displaced

    def lose_lease(self) -> None:
        """Another owner may take these runs at any moment now, so their bodies must stop."""
        logger.warning("this runtime's lease is running out; its bodies are being stopped")
        for live in list(self.live.values()):
            live.lose()
            self.close(live)

    async def stop(self, grace_seconds: float) -> None:
        self.stopping = True
        for seconds in (grace_seconds, LAST_WORDS_SECONDS):
            for live in list(self.live.values()):
                if live.address is None:
                    live.lose()
                    self.tidy(live)
                else:
                    live.address.deliver(None)
            with anyio.move_on_after(seconds):
                if self._supervised:
                    await self._emptied.wait()
            for live in self.live.values():
                for attempt in list(live.attempts.values()):
                    attempt.cancel()
                for scope in filter(None, live.chores.values()):
                    scope.cancel()

    def abandon(self) -> None:
        """The very end: whatever is still going on is cut off, and its threads are left to `lingering`."""
        self.stopping = True
        for live in list(self.live.values()):
            for attempt in live.attempts.values():
                self.lingering.update(attempt.calls.threads)
                if attempt.lease is not None:
                    self.engine.at_last.append(attempt.lease.close)
                    attempt.lease = None
            live.lose()
        for scope in self._shields:
            scope.cancel()
