"""A call on its way to another process, and its answer on the way back. None of this is ever stored."""

import contextlib
import functools
import importlib
import inspect
import io
import marshal
import pickle
import sys
from collections.abc import Callable, Iterator
from types import CodeType, ModuleType
from typing import Any

import anyio
import cloudpickle

from perdure.actors import outcomes
from perdure.actors.action import Action
from perdure.actors.calls import error_of, lone
from perdure.actors.outcomes import Outcome, Stop
from perdure.graph.errors import CheckFailed, NeedsRepair, NotPerformed, UsageError, quote
from perdure.graph.facts import Error


class Parcel:
    """The host's side of one call. Raises UsageError if the body cannot travel."""

    def __init__(self, action: Action[..., Any], arguments: dict[str, Any]) -> None:
        self._action, stream = action, io.BytesIO()
        module = sys.modules.get(getattr(action.function, "__module__", None) or "")
        # A process here can import the body's module, and keeps its globals. A cluster may lack the file.
        copied = None if action.executor == "process" and _importable(module) else module
        packer = _Packer(stream, copied)
        loop = anyio.get_cancelled_exc_class().__module__.partition(".")[0]
        try:
            with _by_value(copied):
                packer.dump((action, arguments, loop))
                self._classes = list(packer.classes)
                packer.dump(self._classes)
        except Exception as error:
            raise UsageError(
                f"action {quote(action.name)} cannot be sent to the {action.executor} executor: {error}. "
                "Make such objects inside the body, or in another module that it imports"
            ) from None
        self.data = stream.getvalue()

    def open(self, answer: bytes) -> Any:
        """What the body returned. If it raised, this leaves the attempt with that outcome."""
        value, raised, error = _Unpacker(answer, self._classes).load()
        if error is None:
            return value
        if raised is None:
            raise Stop(Outcome(reason="bad_result", error=error, returned=True))
        outcome = outcomes.failure(self._action, raised)
        outcome.error = error
        raise Stop(outcome)


def perform(data: bytes) -> bytes:
    """The worker's side. Errors go back as text, since many exceptions do not survive pickling."""
    try:
        unpacker = pickle.Unpickler(io.BytesIO(data))
        (function, arguments, loop), classes = unpacker.load(), unpacker.load()
    except BaseException as error:
        return pickle.dumps((None, NotPerformed(), error_of(error)))
    try:
        value = function(**arguments)
        if inspect.isawaitable(value):
            value = anyio.run(_awaited, value, backend=loop)
    except BaseException as error:
        return pickle.dumps((None, _meaning(lone(error)), error_of(lone(error))))
    stream = io.BytesIO()
    try:
        _AnswerPacker(stream, classes).dump((value, None, None))
    except Exception as error:
        return pickle.dumps((None, None, Error("BadValue", f"result: {error_of(error).message}")))
    return stream.getvalue()


async def _awaited(awaitable: Any) -> Any:
    return await awaitable


def _meaning(error: BaseException) -> Exception:
    """A bare exception that has the same consequences for the node."""
    if isinstance(error, NeedsRepair):
        return NeedsRepair(str(error.node))
    return next((kind for kind in (CheckFailed, NotPerformed) if isinstance(error, kind)), Exception)()


def _importable(module: ModuleType | None) -> bool:
    """Whether `import` in a new process gives the same module, without repeating what this one is doing."""
    spec = getattr(module, "__spec__", None)
    if module is None or spec is None or module.__name__ == "__main__":
        return False
    if getattr(spec, "_initializing", False):  # the run was started by the module's own top level
        return False
    return _found(spec.name, spec.origin, tuple(sys.path))


@functools.lru_cache(maxsize=256)
def _found(name: str, origin: str | None, _search_path: tuple[str, ...]) -> bool:
    parent = name.rpartition(".")[0]
    if parent and not _importable(sys.modules.get(parent)):
        return False
    path = getattr(sys.modules[parent], "__path__", []) if parent else None
    specs = (finder.find_spec(name, path) for finder in sys.meta_path if hasattr(finder, "find_spec"))
    spec = next(filter(None, specs), None)
    return spec is not None and spec.origin == origin


@contextlib.contextmanager
def _by_value(module: ModuleType | None) -> Iterator[None]:
    if module is None or module.__name__ in cloudpickle.list_registry_pickle_by_value():
        yield
        return
    cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):  # a runtime in another thread got there first
            cloudpickle.unregister_pickle_by_value(module)


class _Packer(cloudpickle.Pickler):  # type: ignore[misc]
    """Sends an action as its plain function, and notes each class that it sends."""

    def __init__(self, stream: io.BytesIO, copied: ModuleType | None) -> None:
        super().__init__(stream)
        self._copied = copied
        self.classes: dict[type, None] = {}

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type):
            self.classes[value] = None
        elif isinstance(value, CodeType):  # cloudpickle would drop the file's name, which tracebacks need
            return marshal.loads, (marshal.dumps(value),)
        elif isinstance(value, Action):
            module, name = sys.modules.get(value.__module__), getattr(value, "__qualname__", "")
            if module is not self._copied and getattr(module, name, None) is value and _importable(module):
                return _imported, (value.__module__, name)
            return _same, (value.function,)
        return super().reducer_override(value)


def _imported(module: str, name: str) -> Callable[..., Any]:
    function: Callable[..., Any] = getattr(importlib.import_module(module), name).function
    return function


def _same(value: Any) -> Any:
    return value


class _AnswerPacker(cloudpickle.Pickler):  # type: ignore[misc]
    """Names the host's classes by number. A copy that went back would overwrite the original's methods."""

    def __init__(self, stream: io.BytesIO, classes: list[type]) -> None:
        super().__init__(stream)
        self._numbers = {id(kind): number for number, kind in enumerate(classes)}

    def persistent_id(self, value: Any) -> int | None:
        return self._numbers.get(id(value))


class _Unpacker(pickle.Unpickler):
    def __init__(self, data: bytes, classes: list[type]) -> None:
        super().__init__(io.BytesIO(data))
        self._classes = classes

    def persistent_load(self, number: int) -> type:
        return self._classes[number]
