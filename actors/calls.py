"""Calling users' functions, sync or async, and knowing when they have really stopped."""

import contextlib
import functools
import inspect
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any, TypeVar

import anyio

from perdure.actors.world import World
from perdure.graph.errors import PerdureError
from perdure.graph.facts import Error

T = TypeVar("T")

MOST_ERROR_CHARACTERS = 20_000


class Calls:
    """The calls of one attempt or chore. A thread cannot be cancelled, so it can outlast its caller."""

    __slots__ = ("threads", "world")

    def __init__(self, world: World) -> None:
        self.world = world
        self.threads: set[threading.Lock] = set()  # each is held until its thread ends, or cannot begin

    async def call(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        if inspect.iscoroutinefunction(function):
            return await function(*arguments, **keywords)
        result = await self.in_thread(functools.partial(function, *arguments, **keywords))
        return await result if inspect.isawaitable(result) else result

    async def in_thread(self, function: Callable[[], T]) -> T:
        running, first = threading.Lock(), threading.Lock()
        running.acquire()

        def done() -> None:
            self.threads.discard(running)
            running.release()

        def run() -> tuple[Any, BaseException | None]:
            if not first.acquire(blocking=False):
                return None, None  # the caller gave up before the thread got here
            try:
                return function(), None
            except BaseException as error:  # futures mishandle some, such as SystemExit and StopIteration
                return None, error
            finally:
                done()

        self.threads.add(running)
        try:
            result, error = await self.world.in_thread(run)
        finally:
            if first.acquire(blocking=False):
                done()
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


class _Replayed:
    """Makes an exception of any class from its message alone, without calling that class's constructor."""

    def __init__(self, message: str) -> None:
        self.args = (message,)

    def __str__(self) -> str:
        return self.args[0]


def raised_again(error: Error) -> Exception:
    """A stand-in that the same `except` clause catches. It looks only among loaded classes."""
    module, kinds = error.module or "builtins", [Exception]
    for kind in kinds:
        kinds.extend(below for below in type.__subclasses__(kind) if not issubclass(below, _Replayed))
    named = [kind for kind in kinds if (kind.__module__, kind.__name__) == (module, error.type)]
    exported = getattr(sys.modules.get(module), "__dict__", {}).get(error.type)
    for kind in [exported] if exported in named else named[-1:]:
        with contextlib.suppress(Exception):  # some classes take no subclass
            stand_in: Exception = type(error.type, (_Replayed, kind), {"__module__": module})(error.message)
            return stand_in
    return PerdureError(str(error))


def storable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode().replace("\0", "\\x00")
