"""Actions and tools: users' functions, with what is declared about them."""

import functools
import inspect
import math
import typing
import zlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Generic, ParamSpec, TypeVar

import attrs

from perdure.actors.conversion import Codec, Codecs
from perdure.graph.errors import UsageError, quote, suggest
from perdure.graph.plan import KINDS, Spec
from perdure.graph.values import canonical, digest

P = ParamSpec("P")
R = TypeVar("R")

EXECUTORS = ("thread", "process", "ray")
READ_ONLY = ("route", "explore", "verify")
NO_FALLBACK: Any = object()


class ContextBase:
    """A parameter annotated with a subclass receives the context, and is no input."""


@attrs.frozen
class Retry:
    """`attempts` counts the first. Each wait is `factor` times the last, plus up to `jitter` of itself."""

    attempts: int = 3
    backoff_seconds: float = attrs.field(default=0.2, kw_only=True)
    factor: float = attrs.field(default=2.0, kw_only=True)
    max_backoff_seconds: float = attrs.field(default=300.0, kw_only=True)
    jitter: float = attrs.field(default=0.1, kw_only=True)

    def __attrs_post_init__(self) -> None:
        if type(self.attempts) is not int or self.attempts < 1:
            raise UsageError("Retry needs attempts of 1 or more")
        if not all(0 <= number < math.inf for number in attrs.astuple(self)):
            raise UsageError("Retry takes only finite numbers that are not negative")

    def wait_seconds(self, failures: int, seed: str) -> float:
        grown = self.backoff_seconds * self.factor ** min(failures - 1, 64)
        spread = zlib.crc32(f"{seed}{failures}".encode()) / 2**32
        return min(grown, max(self.max_backoff_seconds, self.backoff_seconds)) * (1 + self.jitter * spread)


@attrs.frozen
class Signature:
    codecs: dict[str, Codec]
    required: dict[str, bool]
    others: Codec | None  # for **keywords
    context: str | None
    result: Codec


@attrs.frozen
class Binding:
    """An action with its inputs, ready for `Graph.add`."""

    action: "Action[..., Any]"
    inputs: dict[str, Any]


def annotation(function: Callable[..., Any], written: Any) -> Any:
    """Resolve one annotation by itself, so that another that cannot be resolved does no harm."""
    if written is inspect.Parameter.empty:
        return Any
    while isinstance(function, functools.partial):
        function = function.func
    function = inspect.unwrap(function)
    cells = zip(
        getattr(getattr(function, "__code__", None), "co_freevars", ()), _cells(function), strict=False
    )
    holder = type("Holder", (), {"__annotations__": {"it": written}})
    names = {**getattr(function, "__globals__", {}), **dict(cells)}
    try:
        return typing.get_type_hints(holder, names, names, include_extras=True)["it"]
    except Exception as error:
        raise UsageError(f"the type {quote(written)} cannot be resolved: {error}") from None


def _cells(function: object) -> Iterable[object]:
    for cell in getattr(function, "__closure__", None) or ():
        try:
            yield cell.cell_contents
        except ValueError:
            yield None


def name_of(function: object) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    return str(getattr(function, "__name__", type(function).__name__))


class Action(Generic[P, R]):
    """A registered action. Calling it calls the plain function."""

    def __init__(
        self,
        function: Callable[P, R],
        codecs: Codecs,
        *,
        name: str | None = None,
        kind: str | None = None,
        effect: bool | None = None,
        retry: Retry | int | None = None,
        timeout: float | None = None,
        pool: str | None = None,
        executor: str | None = None,
        capabilities: Iterable[str] = (),
        fallback: Any = NO_FALLBACK,
        version: str | int = 1,
        result_version: int = 1,
        accepts: Mapping[str, int | Iterable[int]] | None = None,
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self.function, self.codecs = function, codecs
        self.is_async = inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(
            type(function).__call__
        )
        self.name = name or name_of(function)
        self.kind, self.timeout, self.executor, self.fallback = kind, timeout, executor, fallback
        self.effect = kind == "execute" if effect is None else effect
        retry = (3 if kind in ("explore", "verify") else 1) if retry is None else retry
        self.retry = retry if isinstance(retry, Retry) else Retry(retry)
        self.pool = pool or ("process" if executor == "process" else "explore" if kind == "explore" else None)
        self.capabilities = tuple(sorted([capabilities] if isinstance(capabilities, str) else capabilities))
        self.version, self.result_version = str(version), result_version
        self.accepts = {parameter: _versions(given) for parameter, given in (accepts or {}).items()}
        if mistake := self._mistake():
            raise UsageError(f"action {quote(self.name)}: {mistake}")

    def __call__(self, *arguments: P.args, **keywords: P.kwargs) -> R:
        return self.function(*arguments, **keywords)

    def __repr__(self) -> str:
        return f"<action {self.name}>"

    def bind(self, /, **inputs: Any) -> Binding:
        """Give each parameter a literal, a node, or part of a node's result or of the run's input."""
        return Binding(self, inputs)

    def _mistake(self) -> str | None:
        parameters = inspect.signature(self.function).parameters
        if not isinstance(self.name, str) or not isinstance(self.effect, bool):
            return "name is text, and effect is True or False"
        if not all(isinstance(name, str) for name in self.capabilities):
            return "each capability is a name"
        versions = [self.result_version, *(version for each in self.accepts.values() for version in each)]
        if not all(self.accepts.values()) or any(type(version) is not int for version in versions):
            return "result_version is a whole number, and accepts gives each parameter one or more of them"
        if self.kind is not None and self.kind not in KINDS:
            return f"unknown kind {quote(self.kind)}{suggest(self.kind, KINDS)}"
        if self.executor is not None and self.executor not in EXECUTORS:
            return f"unknown executor {quote(self.executor)}; use {', '.join(EXECUTORS)}"
        if self.effect and self.kind in READ_ONLY:
            return f"a {self.kind} action is read-only, so it cannot be an effect"
        if self.fallback is not NO_FALLBACK and self.kind != "route":
            return "only a route action has a fallback"
        if self.timeout is not None and not (isinstance(self.timeout, int | float) and self.timeout > 0):
            return "timeout is a number of seconds above 0"
        if inspect.isgeneratorfunction(self.function) or inspect.isasyncgenfunction(self.function):
            return "a generator cannot be an action; return the result, and stream with ctx.emit"
        if any(parameter.kind is parameter.POSITIONAL_ONLY for parameter in parameters.values()):
            return "inputs are passed by name, so no parameter can be positional-only"
        open_ended = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        for name in () if open_ended else self.accepts.keys() - parameters.keys():
            return f"accepts names no parameter {quote(name)}{suggest(name, parameters)}"
        return None

    @functools.cached_property
    def signature(self) -> Signature:
        """Resolved on first use, so that an annotation may name a type that is defined further down."""
        written = inspect.signature(self.function)
        codecs, required, others, context = {}, {}, None, None
        for name, parameter in written.parameters.items():
            hint = annotation(self.function, parameter.annotation)
            if isinstance(hint, type) and issubclass(hint, ContextBase):
                if hint.__name__ != (wanted := "Context" if self.is_async else "SyncContext"):
                    raise UsageError(f"annotate {quote(name)} as perdure.{wanted}")
                if self.executor in ("process", "ray"):
                    raise UsageError(f"a body on the {self.executor} executor takes no context")
                context = name
            elif parameter.kind is parameter.VAR_KEYWORD:
                others = self.codecs.of(hint)
            elif parameter.kind is not parameter.VAR_POSITIONAL:
                codecs[name], required[name] = self.codecs.of(hint), parameter.default is parameter.empty
        result = self.codecs.of(annotation(self.function, written.return_annotation))
        if self.fallback is not NO_FALLBACK:
            result.dump(self.fallback, "fallback")
        return Signature(codecs, required, others, context, result)

    def describe(self, migrations: Iterable[tuple[int, int]]) -> Spec:
        policy = [self.kind, self.effect, attrs.astuple(self.retry), self.timeout, self.capabilities]
        declared: dict[str, Any] = {
            "version": self.version,
            "kind": self.kind,
            "effect": self.effect,
            "capabilities": self.capabilities,
            "result_version": self.result_version,
            "accepts": self.accepts,
            "migrations": tuple(sorted(migrations)),
            "policy": digest(canonical(policy))[:16],
        }
        try:
            signature = self.signature
        except ValueError as error:
            return Spec(**declared, fault=f"action {quote(self.name)}: {error}")
        types = [{name: codec.schema() for name, codec in signature.codecs.items()}, signature.required]
        return Spec(
            **declared,
            parameters=signature.required,
            any_parameters=signature.others is not None,
            signature=digest(canonical(types))[:16],
        )


def _versions(given: int | Iterable[int]) -> tuple[int, ...]:
    """One version, a (lowest, highest) pair, or any other collection of them."""
    if isinstance(given, int):
        return (given,)
    if isinstance(given, tuple) and len(given) == 2:
        return tuple(range(given[0], given[1] + 1))
    return tuple(sorted(given))


@attrs.frozen
class Tool:
    """A function for `ctx.effect`."""

    name: str
    function: Callable[..., Any]
    idempotent: bool = False
    reconcile: Callable[..., Any] | None = None
    undo: Callable[..., Any] | None = None
