"""Bodies that run outside this process."""

from typing import Any

from perdure.actors.action import Action


class WorkerLost(BaseException):
    """The process that ran a body died. That is an interruption, not the body's failure."""


class Executors:
    async def run(self, action: Action[..., Any], arguments: dict[str, Any]) -> Any:
        raise NotImplementedError

    async def close(self) -> None:
        pass
