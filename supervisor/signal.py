"""The cheapest way for one task to sleep until another wakes it."""

import sys
from collections.abc import Generator
from typing import Any, Protocol

import anyio


class Signal(Protocol):
    def done(self) -> bool: ...

    def set_result(self, result: None, /) -> None: ...

    def __await__(self) -> Generator[Any, Any, None]: ...


class _EventSignal:
    def __init__(self) -> None:
        self._event = anyio.Event()

    def done(self) -> bool:
        return self._event.is_set()

    def set_result(self, result: None, /) -> None:
        self._event.set()

    def __await__(self) -> Generator[Any, Any, None]:
        return self._event.wait().__await__()


def new_signal() -> Signal:
    """Under asyncio a bare future, since an anyio Event would cost a third of an `ask`."""
    asyncio = sys.modules.get("asyncio")
    if asyncio and (loop := asyncio._get_running_loop()) and asyncio.current_task(loop):
        future: Signal = loop.create_future()
        return future
    return _EventSignal()
