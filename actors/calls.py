"""Calling users' functions, sync or async, and knowing when they have really stopped."""

import functools
import inspect
import threading
import traceback
from collections.abc import Callable
from typing import Any, TypeVar

import anyio

from perdure.actors.world import World
from perdure.graph.facts import Error

T = TypeVar("T")

MOST_ERROR_CHARACTERS = 20_000


class Calls:
    """The calls of one attempt or chore. A thread cannot be cancelled, so it can outlast its caller."""

    __slots__ = ("threads", "world")

    def __init__(self, world: World) -> None:
        self.world = world
        self.threads: set[threading.Lock] = set()  # each is held for as long as its thread runs

    async def call(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        if inspect.iscoroutinefunction(function):
            return await function(*arguments, **keywords)
        result = await self.in_thread(functools.partial(function, *arguments, **keywords))
        return await result if inspect.isawaitable(result) else result

    async def in_thread(self, function: Callable[[], T]) -> T:
        lock = threading.Lock()

        def run() -> tuple[Any, BaseException | None]:
            if not lock.acquire(blocking=False):
                return None, None  # the caller gave up before the thread got here
            try:
                return function(), None
            except BaseException as error:  # futures mishandle some, such as SystemExit and StopIteration
                return None, error
            finally:
                self.threads.discard(lock)
                lock.release()

        self.threads.add(lock)
        try:
            result, error = await self.world.in_thread(run)
        finally:
            if lock.acquire(blocking=False):
                self.threads.discard(lock)
        if error is not None:
            raise error
        return result  # type: ignore[no-any-return]

    async def joined(self) -> None:
        """Wait for the threads that a cancellation left running."""
        pause = 0.001
        while self.threads:
            await anyio.sleep(pause)
            pause = min(2 * pause, 0.1)


def lone(error: BaseException) -> BaseException:
    """The one exception inside the groups that a body's own task groups put around it."""
    while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
        error = error.exceptions[0]
    return error


def error_of(error: BaseException) -> Error:
    kind = type(error)
    try:
        message = str(error)
    except Exception:
        message = "(its message cannot be printed)"
    trace = "".join(traceback.format_exception(error)) if error.__traceback__ else ""
    module = "" if kind.__module__ == "builtins" else kind.__module__
    most = MOST_ERROR_CHARACTERS
    return Error(kind.__name__, storable(message[:most]), storable(trace[-most:]), module)


def storable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode().replace("\0", "\\x00")
