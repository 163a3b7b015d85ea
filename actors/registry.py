"""The code that a runtime can run, found by name. Stored data never names anything else."""

import contextlib
import functools
import inspect
import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from perdure.actors.action import Action, ContextBase, Tool, annotation, name_of
from perdure.actors.conversion import Codec, Codecs
from perdure.graph.facts import POLICY_VERSION
from perdure.graph.plan import Spec
from perdure.store.backend import Manifest


class Registry:
    def __init__(self, version: str | None = None) -> None:
        self.version = version
        self.codecs = Codecs()
        self.actions: dict[str, Action[..., Any]] = {}
        self.tools: dict[str, Tool] = {}
        self.migrations: dict[str, dict[tuple[int, int], Callable[[Any], Any]]] = {}
        self.repair: Callable[..., Any] | None = None
        self._results: weakref.WeakKeyDictionary[Any, Codec] = weakref.WeakKeyDictionary()

    @functools.cached_property
    def specs(self) -> dict[str, Spec]:
        return {name: action.describe(self.migrations.get(name, ())) for name, action in self.actions.items()}

    def forget_specs(self) -> None:
        vars(self).pop("specs", None)

    @property
    def manifest(self) -> Manifest:
        return Manifest(self.specs, self.version, POLICY_VERSION)

    def fits(self, action: str, parameter: str, value: Any) -> None:
        signature = self.actions[action].signature
        if codec := signature.codecs.get(parameter, signature.others):
            codec.load(value, parameter)

    def tool_for(self, function: Callable[..., Any]) -> Tool:
        known = (tool for tool in self.tools.values() if tool.function == function)
        return next(known, None) or Tool(name_of(function), function)

    def result_codec(self, function: Callable[..., Any]) -> Codec:
        key = getattr(function, "__func__", function)
        with contextlib.suppress(TypeError, KeyError):
            return self._results[key]
        try:
            written = inspect.signature(function).return_annotation
        except (TypeError, ValueError):  # some built-in functions have no signature
            written = Any
        codec = self.codecs.of(function if isinstance(function, type) else annotation(function, written))
        with contextlib.suppress(TypeError):
            self._results[key] = codec
        return codec

    def dump_argument(self, value: Any, path: str) -> Any:
        if isinstance(value, ContextBase):  # passed down for nested calls; it is no part of what is asked
            return None
        return self.codecs.dump_untyped(os.fspath(value) if isinstance(value, os.PathLike) else value, path)

    def load_arguments(
        self, tool: Tool, arguments: Sequence[Any], keywords: Mapping[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Stored arguments, typed again by the tool's own annotations."""
        signature = inspect.signature(tool.function)
        bound = signature.bind(*arguments, **keywords)
        for name, value in bound.arguments.items():
            parameter = signature.parameters[name]
            if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                hint = annotation(tool.function, parameter.annotation)
                if not (isinstance(hint, type) and issubclass(hint, ContextBase)):
                    bound.arguments[name] = self.codecs.of(hint).load(value, name)
        return bound.args, bound.kwargs
