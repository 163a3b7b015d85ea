"""A simulated process: a real runtime or client, with faults at its store, its messages and its actors."""

import math
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import anyio

from perdure.actors.scheduler import Scheduler
from perdure.graph.errors import StoreError, StoreUnavailable
from perdure.runtime import Client, Runtime
from perdure.store.backend import Append, Liveness, Row, Saving
from perdure.store.sqlite import MemoryBackend
from perdure.supervisor import Address, System
from perdure.testing.faults import InjectedFault
from perdure.testing.lockstep import Lockstep
from perdure.testing.points import MIDWAY, points_in, watch

if TYPE_CHECKING:
    from perdure.testing.simulation import Simulation

# Messages and folds far outnumber commits, and a crash is to be about as likely around each.
ASIDE_WEIGHT = 0.1


class _Disk(MemoryBackend):
    poll_seconds = 86_400.0

    def __init__(self, host: "Host") -> None:
        super().__init__(host.simulation.memory)
        self._host = host
        self.lease_lost = False

    def execute(self, sql: str, parameters: Sequence[Any] = ()) -> list[Row]:
        if self._host.lost and sql != "ROLLBACK":
            raise StoreUnavailable("the process is lost")
        return super().execute(sql, parameters)

    def lapsed(self) -> bool:
        return self.lease_lost

    def hold(self, owner: str) -> None:
        self.lease_lost = False
        super().hold(owner)

    def let_go(self, owner: str) -> None:
        """The host does this itself, since the runtime may call from a thread that takes no turns."""


class Host(Lockstep):
    slice_seconds = math.inf

    def __init__(self, simulation: "Simulation", name: str, serves: bool) -> None:
        super().__init__(simulation.refuse)
        self.simulation, self.name, self.dice = simulation, name, simulation.dice
        self.lost = self.stalled = self.suspected = self.leaving = False
        self.opened = anyio.Event()
        self._leave = anyio.Event()
        self._overtaken: dict[Address, list[object]] = {}
        self._stalled_until = 0.0
        self._disk = _Disk(self)
        watch(self._disk, self._before, self._after)
        self.api = Client(self._disk, world=self)
        if serves:
            self.api = Runtime(self._disk, simulation.app, world=self, **simulation.options)
            self.around_commit, self.midway = self._around_commit, self._midway
            self.substitute = partial(simulation.witness.substitute, self)

    @property
    def scheduler(self) -> Scheduler | None:
        return self.api._entered.scheduler if self.api._entered else None

    def enter(self, system: System) -> None:
        super().enter(system)
        if self.substitute is not None and self.dice.rates:
            system.intercept = self._intercept

    def now(self) -> float:
        return self.simulation.now()

    def new_id(self) -> str:
        return self.simulation.new_id()

    def say(self, text: str) -> None:
        self.simulation.note(self.name, text)

    # Its life

    async def live(self) -> None:
        scheduler = None
        try:
            async with self.api:
                scheduler = self.scheduler
                self.opened.set()
                await self._leave.wait()
                if self.lost and scheduler is not None:
                    scheduler.abandon()
                    for live in list(scheduler.live.values()):
                        scheduler.close(live)
                    self._vanish(scheduler)
                    await anyio.sleep(1e-6)  # those actors stop, and so fail the commands that wait for them
        except Exception as error:
            if not self.lost:
                self.simulation.crashed(self.name, error)
        finally:
            self.lost = self.leaving = True
            self.opened.set()
            self._vanish(scheduler)

    def _vanish(self, scheduler: Scheduler | None) -> None:
        self.end_threads()
        self._disk.close()
        memory = self.simulation.memory
        if scheduler is not None and scheduler.owner in memory.owners:
            del memory.owners[scheduler.owner]
            memory.announce()

    def leave(self, lost: bool) -> None:
        """Once it is lost it reaches nothing outside itself, though its tasks take a moment to unwind."""
        self.lost |= lost
        if not self.leaving:
            self.leaving = True
            self._leave.set()
            self.simulation.replace(self)
        elif lost and (scheduler := self.scheduler):
            scheduler.abandon()

    # Faults

    def _crash(self, points: Sequence[str], weight: float = 1.0) -> None:
        """Perhaps crash an actor, or lose the process. Raises in the second case."""
        if self.scheduler is None or self.lost:
            return
        place = f" at {', '.join(points[1:] or points)}" if points else ""
        if self.dice.strikes("process_loss", points, weight):
            self._lose(place)
        if self.dice.strikes("actor_crash", points, weight):
            victim = self.dice.choice(list(self.system.root.actors()))
            if MIDWAY in points:
                self.say(f"! actor_crash{place}")
                raise InjectedFault("a crash")
            self.say(f"! actor_crash of {victim.path!r}{place}")
            victim.crash(InjectedFault("a crash"))

    def _lose(self, place: str) -> None:
        self.say(f"! process_loss{place}")
        self.leave(lost=True)
        raise StoreUnavailable("the process is lost")

    def _at(self, side: str, appends: Sequence[Append]) -> list[str]:
        points, simulation = points_in(side, appends), self.simulation
        number = simulation.ledger.commits + (side == "before")
        if simulation.crash_at == (number, side) and self.scheduler is not None and not self.lost:
            simulation.crash_at = None
            self.dice.count("process_loss", points)
            self._lose(f" {side} commit {number}")
        self._crash(points)
        return points

    def _before(self, appends: Sequence[Append]) -> None:
        points, simulation = self._at("before", appends), self.simulation
        if simulation.seconds >= simulation.full_until and self.dice.strikes("disk_full", points):
            seconds = self.dice.seconds(0.01, 30)
            simulation.full_until = simulation.seconds + seconds
            self.say(f"! disk_full for {seconds:.3f}s")
        if simulation.seconds < simulation.full_until:
            raise StoreUnavailable("the disk is full")
        if self._disk.lease_lost and not all(append.foreign for append in appends):
            raise StoreUnavailable("the lease has run out")
        if self.dice.strikes("commit_failure", points):
            self.say("! commit_failure")
            raise StoreUnavailable("the commit failed")

    def _after(self, appends: Sequence[Append]) -> None:
        self.simulation.committed(self, appends)
        points = self._at("after", appends)
        if self.scheduler is not None and not self.leaving and self.dice.strikes("shutdown", points):
            self.say("! shutdown")
            self.leave(lost=False)
        if self.dice.strikes("commit_reply_lost", points):
            self.say("! commit_reply_lost")
            raise StoreUnavailable("the reply to the commit was lost")

    def _midway(self) -> None:
        self._crash([MIDWAY], 3 * ASIDE_WEIGHT)

    async def _around_commit(
        self, appends: list[Append], commit: Callable[[], Awaitable[list[Saving]]]
    ) -> list[Saving]:
        await self._dawdle("before", appends)
        outcomes = await commit()
        await self._dawdle("after", appends)
        return outcomes

    async def _dawdle(self, side: str, appends: list[Append]) -> None:
        if not (self.stalled or self.leaving) and self.dice.strikes("takeover", points_in(side, appends)):
            lease_seconds, beyond_seconds = self.dice.seconds(0.01, 5), self.dice.seconds(0.001, 20)
            self.stalled, self._stalled_until = True, self.simulation.seconds + lease_seconds + beyond_seconds
            self.say(f"! takeover: it stalls {side} a commit")
            self.simulation.later(partial(self._stall, lease_seconds, beyond_seconds))
        if self.stalled:
            await anyio.sleep_until(self._stalled_until)
        elif self.dice.random() < 0.2:
            await anyio.sleep(self.dice.random() / 2000)

    async def _stall(self, lease_seconds: float, beyond_seconds: float) -> None:
        memory = self.simulation.memory
        await anyio.sleep(lease_seconds)
        if (scheduler := self.scheduler) and not self.lost:
            self.say("its lease runs out")
            self.suspected, memory.owners[scheduler.owner] = True, Liveness.EXPIRED
            if self.dice.random() < 0.5 and self._disk.on_lease_lost is not None:
                self._disk.lease_lost = True  # otherwise it never notices, and only fencing stops it
                self._disk.on_lease_lost()
            self.simulation.replace(self)
            memory.announce(self._disk)
        await anyio.sleep(beyond_seconds)
        self.stalled = False
        if scheduler and not self.lost:
            self.say("it wakes")
            if not self._disk.lease_lost:
                memory.owners[scheduler.owner] = Liveness.ALIVE
            memory.announce()

    def _intercept(self, address: Address, message: object) -> bool:
        dice, later = self.dice, self.system.call_later
        if self.lost or not self.opened.is_set():
            return False
        if dice.random() < ASIDE_WEIGHT / 3:
            later(dice.random() / 1000, self._crash_aside)
        if overtaken := self._overtaken.pop(address, None):
            for each in (message, *overtaken):
                address.deliver(each)
            return True
        for kind in ("message_drop", "message_duplicate", "message_delay", "message_reorder"):
            if dice.strikes(kind):
                self.say(f"! {kind} to {address.path!r}")
                if kind == "message_reorder":  # it arrives after the next one, or else late
                    self._overtaken[address] = [message]
                    later(1.0, lambda: [address.deliver(each) for each in self._overtaken.pop(address, ())])
                elif kind != "message_drop":
                    later(dice.seconds(0.00001, 10), partial(address.deliver, message))
                return kind != "message_duplicate"
        return False

    def _crash_aside(self) -> None:
        try:
            self._crash(())
        except StoreError:
            return
