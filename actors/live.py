"""A run that this process is driving: all that must outlast a crash of its actors."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import anyio

from perdure.graph.state import State
from perdure.store.journal import Journal
from perdure.supervisor import ActorStopped, Address, Reply, Supervisor

if TYPE_CHECKING:
    from perdure.actors.attempt import Attempt
    from perdure.actors.scheduler import Scheduler

T = TypeVar("T")


class Displaced(BaseException):
    """The attempt or chore no longer speaks for its run."""


class LiveRun:
    def __init__(self, scheduler: "Scheduler", id: str) -> None:
        self.scheduler, self.id = scheduler, id
        self.attempts: dict[str, Attempt] = {}  # by node; a node is not claimed again while one is here
        self.chores: dict[object, anyio.CancelScope | None] = {}
        self.unborn: State | None = None  # a run that has not been saved yet
        self.supervisor: Supervisor | None = None
        self.address: Address | None = None  # None while no actor drives it, as when it has stalled
        self.journal: Journal | None = None
        self.reopened = Reply()
        self.behind = 0  # the number of a fact that someone else is known to have appended
        self.missed = False  # the mailbox was full when an attempt had news
        self.lost = False  # another owner has it, or the runtime has closed

    def nudge(self) -> None:
        if self.address is not None:
            self.address.nudge()

    def poke(self, seq: int) -> None:
        self.behind = max(self.behind, seq)
        if self.journal is not None and self.behind > self.journal.saved:
            self.nudge()

    def report(self, attempt: "Attempt") -> None:
        if self.address is not None and not self.address.tell(attempt):
            self.missed = True

    async def request(self, decide: Callable[[State], T]) -> T:
        """For attempts and chores: decide on the live state, maybe twice, and return once it is saved."""
        while not self.lost:
            if self.address is None:
                await self.reopened.wait()
                continue
            try:
                result: Any = await self.address.ask(decide)
                return result  # type: ignore[no-any-return]
            except ActorStopped:
                await anyio.lowlevel.checkpoint()
        raise Displaced

    def lose(self) -> None:
        """Stop everything that works for the run. Nothing more of theirs is stored."""
        self.lost = True
        self.reopened.set()
        for attempt in list(self.attempts.values()):
            attempt.drop()
        for scope in self.chores.values():
            if scope is not None:
                scope.cancel()
