"""The few places where asyncio is used directly, for speed or because its own cancellation bypasses anyio."""

import contextlib
import sys
from collections.abc import Generator
from typing import Any, Protocol

import anyio
import anyio.lowlevel


class Signal(Protocol):
    """One task awaits it, and another wakes that task."""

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


def asyncio_task() -> Any:
    """The running asyncio task; None under trio."""
    asyncio = sys.modules.get("asyncio")
    return asyncio and (loop := asyncio._get_running_loop()) and asyncio.current_task(loop)


def new_signal() -> Signal:
    """Under asyncio a bare future, since an anyio Event would cost a third of an `ask`."""
    task = asyncio_task()
    signal: Signal = _EventSignal() if task is None else task.get_loop().create_future()
    return signal


def was_set(signal: Any) -> bool:
    """A future is done, too, when the task that awaits it has been cancelled."""
    return bool(signal.done()) and (isinstance(signal, _EventSignal) or not signal.cancelled())


def cancel_pending() -> bool:
    """Whether something has called `cancel()` on the running asyncio task."""
    task = asyncio_task()
    return task is not None and task.cancelling() > 0


async def shake_off_cancel() -> None:
    """Take that cancellation now, so that it cannot hit whatever this task does next."""
    with contextlib.suppress(anyio.get_cancelled_exc_class()):
        await anyio.lowlevel.checkpoint()
    while asyncio_task().uncancel():
        pass
