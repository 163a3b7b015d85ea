"""Bodies that run outside this process. An executor's code is imported only if an action uses it."""

import os
from collections.abc import Iterable
from typing import Any, Protocol

from perdure.actors.action import Action
from perdure.actors.world import World
from perdure.graph.errors import UsageError, quote


class WorkerLost(BaseException):
    """The process that ran a body died. That is an interruption, not the body's failure."""


class Executor(Protocol):
    async def call(self, data: bytes) -> bytes:
        """Have `shipping.perform` called elsewhere. Even if cancelled, it ends only once that has stopped."""

    async def close(self) -> None: ...


class Executors:
    """Raises UsageError if an action could never run, before that can fail any node."""

    def __init__(self, actions: Iterable[Action[..., Any]], world: World) -> None:
        self._world = world
        self._executors: dict[str | None, Executor] = {}
        for action in actions if self._world.substitute is None else ():
            if action.executor in ("process", "ray"):
                from perdure.actors.shipping import Parcel

                self._of(action)
                Parcel(action, {})

    def _of(self, action: Action[..., Any]) -> Executor:
        if action.executor not in self._executors:
            try:
                self._executors[action.executor] = _open(action.executor, self._world)
            except UsageError as error:
                raise UsageError(
                    f"action {quote(action.name)} uses the {action.executor} executor, {error}"
                ) from None
        return self._executors[action.executor]

    async def run(self, action: Action[..., Any], arguments: dict[str, Any]) -> Any:
        from perdure.actors.shipping import Parcel

        parcel = Parcel(action, arguments)
        return parcel.open(await self._of(action).call(parcel.data))

    async def close(self) -> None:
        for executor in self._executors.values():
            await executor.close()


def _open(name: str | None, world: World) -> Executor:
    if name == "ray":
        try:
            from perdure.actors.ray_cluster import Cluster
        except ModuleNotFoundError as error:
            raise UsageError(
                f"which needs the package {error.name}; install it with: "
                'pip install "PATH[ray]", where PATH is the folder of the Perdure project'
            ) from None
        return Cluster(world)
    if os.name != "posix":
        raise UsageError("which needs process groups, and this platform has none")
    from perdure.actors.processes import Processes

    return Processes(world)
