"""Supervisors: start in order, stop in reverse, restart within a budget, escalate beyond it."""

import enum
import logging
from collections.abc import Callable, Iterator
from typing import cast

import anyio
import attrs

from perdure.supervisor.actor import Actor, ActorStopped, Address
from perdure.supervisor.child import Child, Restart

logger = logging.getLogger("perdure.supervisor")

OnExit = Callable[[Child, BaseException | None], object]


class Strategy(enum.StrEnum):
    ONE_FOR_ONE = "one_for_one"
    ONE_FOR_ALL = "one_for_all"
    REST_FOR_ONE = "rest_for_one"


@attrs.frozen
class Policy:
    """More than `intensity` restarts within `period_seconds` ends the supervisor.

    The first restart in a period is immediate. Later ones wait `backoff_seconds`, doubling each time.
    """

    strategy: Strategy = attrs.field(default=Strategy.ONE_FOR_ONE, converter=Strategy)
    intensity: int = 10
    period_seconds: float = 5.0
    backoff_seconds: float = 0.002
    max_backoff_seconds: float = 0.25


DEFAULT_POLICY = Policy()


class Escalated(Exception):
    """A supervisor spent its restart budget. The last crash is the `__cause__`."""


class Supervisor(Child):
    __slots__ = ("_children", "_down", "_on_exit", "_restarts", "_retired", "_starting", "_up", "policy")

    def __init__(self, name: str, policy: Policy, restart: Restart, on_exit: OnExit | None) -> None:
        self.name, self.policy, self.restart, self.parent = name, policy, restart, None
        self._on_exit = on_exit
        self._children: dict[Child, None] = {}
        self._down: dict[Child, None] = {}  # waiting for their turn to start
        self._starting: Child | None = None
        self._restarts: list[float] = []
        self._up = self._retired = False

    def spawn(
        self,
        name: str,
        factory: Callable[[], Actor],
        *,
        restart: Restart = Restart.PERMANENT,
        capacity: int = 1024,
    ) -> Address:
        """Add an actor. Its address takes messages at once."""
        address = Address(self, name, factory, restart, capacity)
        self._add(address)
        return address

    def supervise(
        self,
        name: str,
        policy: Policy = DEFAULT_POLICY,
        *,
        restart: Restart = Restart.PERMANENT,
        on_exit: OnExit | None = None,
    ) -> "Supervisor":
        """Add a supervisor. `on_exit(child, error)` hears of each of its children that ends by itself."""
        child = Supervisor(name, policy, restart, on_exit)
        child.parent, child.system = self, self.system
        self._add(child)
        return child

    def actors(self) -> Iterator[Address]:
        """Every actor below this supervisor."""
        for child in self._children:
            yield from child.actors() if isinstance(child, Supervisor) else [cast(Address, child)]

    def _add(self, child: Child) -> None:
        if self._retired:
            raise ActorStopped(f"{self.path} has stopped")
        self._children[child] = None
        if not self._up or self._starting is not None:
            self._down[child] = None
        elif not child._start():
            self._starting = child

    def _start(self) -> bool:
        self._up, self._starting = True, None
        self._restarts.clear()
        self._down = dict(self._children)
        self._start_next()
        return self._starting is None

    def _start_next(self) -> None:
        for child in list(self._down):
            if not self._up or self._starting is not None:
                return
            del self._down[child]
            if not child._start():
                self._starting = child

    def _started(self, child: Child) -> None:
        if self._starting is child:
            self._starting = None
            self._start_next()
            if self._starting is None and self.parent:
                self.parent._started(self)

    def _forget(self, child: Child) -> None:
        self._children.pop(child, None)
        self._down.pop(child, None)
        self._started(child)

    def _exited(self, child: Child, error: BaseException | None) -> None:
        if error is not None:
            self.system.counts["crashes"] += 1
            logger.warning("%r crashed", child.path, exc_info=error)
        if child.restart == Restart.TEMPORARY or (error is None and child.restart == Restart.TRANSIENT):
            self._forget(child)
            child._retire()
        elif self._up:
            self._recover(child, error)
        if self._on_exit is not None:
            self._on_exit(child, error)

    def _recover(self, child: Child, error: BaseException | None) -> None:
        policy, now = self.policy, anyio.current_time()
        recent = self._restarts = [at for at in self._restarts if now - at < policy.period_seconds]
        recent.append(now)
        if len(recent) > policy.intensity:
            self._up = False
            escalated = Escalated(f"{self.path}: {len(recent)} restarts in {policy.period_seconds} seconds")
            escalated.__cause__ = error
            self.system.submit(lambda _: self._escalate(escalated))
            return
        self.system.counts["restarts"] += 1
        affected = [child]
        if policy.strategy != Strategy.ONE_FOR_ONE:
            affected = list(self._children)
            if policy.strategy == Strategy.REST_FOR_ONE:
                affected = affected[affected.index(child) :]
        doublings = min(len(recent) - 2, 30)
        delay = (
            min(policy.backoff_seconds * 2**doublings, policy.max_backoff_seconds) if doublings >= 0 else 0
        )
        self.system.submit(lambda _: self._restart(affected, delay))

    async def _restart(self, children: list[Child], delay_seconds: float) -> None:
        await self._halt_each(children)
        if delay_seconds:
            await anyio.sleep(delay_seconds)
            await self._halt_each(children)  # a shorter backoff may have started some of them out of order
        if self._starting in children:
            self._starting = None
        elif self._up and self._starting is not None and self.policy.strategy is Strategy.ONE_FOR_ONE:
            # Out of turn, since the child that is starting may be waiting for this one.
            if children[0] in self._children:
                children[0]._start()
            return
        due = {*children, *self._down}
        self._down = {child: None for child in self._children if child in due}
        self._start_next()
        if self._up and self._starting is None and self.parent:
            self.parent._started(self)

    async def _escalate(self, error: Escalated) -> None:
        await self._halt()
        if self.parent is None:
            raise error
        if self in self.parent._children:
            self.parent._exited(self, error)

    async def _halt(self) -> None:
        self._up = False
        await self._halt_each(list(self._children))

    async def _halt_each(self, children: list[Child]) -> None:
        for child in reversed(children):
            self._down.pop(child, None)
            await (child._stop() if child.restart == Restart.TEMPORARY else child._halt())

    def _retire(self) -> None:
        self._retired = True
        for child in self._children:
            child._retire()
        self._children.clear()
        self._down.clear()
