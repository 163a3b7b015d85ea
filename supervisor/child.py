"""What a supervisor needs of a child, be it an actor or another supervisor."""

import abc
import enum
from typing import TYPE_CHECKING

import anyio

if TYPE_CHECKING:
    from perdure.supervisor.system import System
    from perdure.supervisor.tree import Supervisor


class Restart(enum.StrEnum):
    PERMANENT = "permanent"  # always restarted
    TRANSIENT = "transient"  # restarted after a crash
    TEMPORARY = "temporary"  # never restarted


class Child(abc.ABC):
    __slots__ = ("name", "parent", "restart", "system")

    name: str
    parent: "Supervisor | None"
    restart: Restart
    system: "System"

    @property
    def path(self) -> str:
        return f"{self.parent.path}/{self.name}" if self.parent else self.name

    async def stop(self) -> None:
        """Stop for good, without waiting for queued messages. Returns once it has stopped."""
        if self.system.root._retired:
            return
        stopped = anyio.Event()

        async def job(_: anyio.CancelScope) -> None:
            await self._stop()
            stopped.set()

        self.system.submit(job)  # a job of its own, since stopping can cancel the caller
        await stopped.wait()

    def stop_soon(self) -> None:
        self.system.submit(lambda _: self._stop())

    async def _stop(self) -> None:
        if self.parent:
            self.parent._forget(self)
        await self._halt()
        self._retire()

    @abc.abstractmethod
    def _start(self) -> bool:
        """Begin to run. If this returns False, the child tells its parent later that it has started."""

    @abc.abstractmethod
    async def _halt(self) -> None:
        """Stop running, in a way that allows another start."""

    @abc.abstractmethod
    def _retire(self) -> None:
        """There will be no other start."""
