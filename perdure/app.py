"""The App: where actions, tools, migrations and the repairer are registered."""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, ParamSpec, TypedDict, TypeVar, Unpack, overload

from perdure.actors.action import Action, Retry, Tool, name_of
from perdure.actors.registry import Registry
from perdure.actors.starter import as_document
from perdure.graph import validation
from perdure.graph.errors import InvalidGraph, Problem, UsageError, quote, suggest
from perdure.graph.limits import DEFAULT_LIMITS, Limits

P = ParamSpec("P")
R = TypeVar("R")
F = TypeVar("F", bound=Callable[..., Any])


class ActionOptions(TypedDict, total=False):
    name: str | None
    kind: str | None
    effect: bool | None
    retry: Retry | int | None
    timeout: float | None
    pool: str | None
    executor: str | None
    capabilities: Iterable[str]
    fallback: Any
    version: str | int
    result_version: int
    accepts: Mapping[str, int | Iterable[int]] | None


def _check_options(decorator: str, given: Iterable[str], known: Collection[str]) -> None:
    for name in given:
        if name not in known:
            hint = suggest(name, known) or f"; its options are {', '.join(known)}"
            raise UsageError(f"@app.{decorator} has no option {quote(name)}{hint}")


class App:
    """`version` names this deploy, for runs that are started with `pin=True`."""

    def __init__(self, *, version: str | None = None) -> None:
        self.registry = Registry(None if version is None else str(version))

    @overload
    def action(self, function: Callable[P, R], /, **options: Unpack[ActionOptions]) -> Action[P, R]: ...
    @overload
    def action(self, /, **options: Unpack[ActionOptions]) -> Callable[[Callable[P, R]], Action[P, R]]: ...
    def action(self, function: Any = None, /, **options: Unpack[ActionOptions]) -> Any:
        """Register a function that nodes can run."""
        _check_options("action", options, ActionOptions.__annotations__)
        if function is None:
            return lambda function: self.action(function, **options)
        if not callable(function):
            raise UsageError(f"give an action's name by keyword, as @app.action(name={quote(function)})")
        plain = function.function if isinstance(function, Action) else function
        action = Action(plain, self.registry.codecs, **options)
        if action.name in self.registry.actions:
            raise UsageError(
                f"this app already has an action {quote(action.name)}; give one of them another name="
            )
        self.registry.actions[action.name] = action
        self.registry.forget_specs()
        return action

    @overload
    def tool(self, function: F, /) -> F: ...
    @overload
    def tool(
        self,
        /,
        *,
        name: str | None = None,
        idempotent: bool = False,
        reconcile: Callable[..., Any] | None = None,
        undo: Callable[..., Any] | None = None,
    ) -> Callable[[F], F]: ...
    def tool(self, function: Any = None, /, *, name: str | None = None, **known: Any) -> Any:
        """Register what is known about a function for `ctx.effect`.

        `reconcile` and `undo` are called with the tool's own arguments. `reconcile` returns the call's
        result if it happened, and NotPerformed if not. An `undo` with a parameter `result` gets the receipt.
        """
        _check_options("tool", known, ("name", "idempotent", "reconcile", "undo"))
        if function is None:
            return lambda function: self.tool(function, name=name, **known)  # type: ignore[call-overload]
        if not callable(function):
            raise UsageError(f"give a tool's name by keyword, as @app.tool(name={quote(function)})")
        for role in ("reconcile", "undo"):  # or the mistake would show only after a crash
            if known.get(role) is not None and not callable(known[role]):
                raise UsageError(f"tool {quote(name or name_of(function))}: {role} takes a function")
        tool = Tool(name or name_of(function), function, **known)
        if tool.name in self.registry.tools:
            raise UsageError(
                f"this app already has a tool {quote(tool.name)}; give one of them another name="
            )
        self.registry.tools[tool.name] = tool
        return function

    def migration(
        self, action: Action[..., Any] | str, from_version: int, to_version: int
    ) -> Callable[[F], F]:
        """Register a plain function that lifts one of an action's stored results, given as JSON data."""
        if not isinstance(action, Action | str):
            raise UsageError("a migration names an action: give its name, or what @app.action returned")
        if type(from_version) is not int or type(to_version) is not int or from_version == to_version:
            raise UsageError(
                "a migration goes from one result_version to another, and both are whole numbers"
            )

        def register(function: F) -> F:
            name = action if isinstance(action, str) else action.name
            self.registry.migrations.setdefault(name, {})[from_version, to_version] = function
            self.registry.forget_specs()
            return function

        return register

    def repairer(self, function: F, /) -> F:
        """Register the function that is given a Failure, and returns a patch or None."""
        if self.registry.repair is not None:
            raise UsageError("this app already has a repairer")
        self.registry.repair = function
        return function

    def validate(self, graph: Any, limits: Limits = DEFAULT_LIMITS) -> list[Problem]:
        """Every problem that this app would have with a graph; none if it is valid."""
        try:
            document = validation.encode_document(as_document(graph), limits)
            validation.validate(document, limits, self.registry.specs, self.registry.fits)
        except InvalidGraph as error:
            return error.problems
        return []

    def schema(self, *, patch: bool = False) -> dict[str, Any]:
        """A JSON Schema of the graph or patch documents that this app's actions allow, for a planner."""
        from perdure.schemas import document_schema

        return document_schema(self.registry, patch)
