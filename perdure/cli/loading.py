"""From arguments to things: the app, a JSON value, an existing store or run."""

import importlib
import importlib.util
import os
import sys
import traceback
from argparse import Namespace
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

import anyio

from perdure.actors.scheduler import BUILT_IN_POOLS
from perdure.app import App
from perdure.cli.output import names, prints_set_aside
from perdure.files import parse_json, read_document
from perdure.graph.errors import InvalidGraph, UsageError, quote, suggest
from perdure.handle import Run
from perdure.runtime import Client

T = TypeVar("T")


def load_app(where: str) -> App:
    """`module:name` or `file.py:name`. Without a name it is `app`."""
    module, source, name = _module_at(where, "app")
    found = getattr(module, name, None)
    if isinstance(found, App):
        return found
    apps = [key for key, value in vars(module).items() if isinstance(value, App)]
    hint = f"; did you mean {quote(f'{source}:{apps[0]}')}?" if apps else suggest(name, vars(module))
    if not hasattr(module, name):
        raise UsageError(f"--app {quote(where)}: {quote(source)} has no {quote(name)}{hint}")
    raise UsageError(
        f"--app {quote(where)} is a {type(found).__name__}, not a perdure.App{hint if apps else ''}"
    )


def load_fakes(where: str) -> Mapping[str, Any]:
    module, source, name = _module_at(where, "fakes")
    if not isinstance(fakes := getattr(module, name, None), Mapping):
        raise UsageError(f"--fakes {quote(where)}: {quote(source)} has no dict of functions {quote(name)}")
    return fakes


def pool_sizes(arguments: Namespace, app: App) -> dict[str, int]:
    pools = dict(arguments.pool or ())
    used = {action.pool for action in app.registry.actions.values() if action.pool} | BUILT_IN_POOLS.keys()
    for name in sorted(used - pools.keys() - BUILT_IN_POOLS.keys()):
        raise UsageError(f"the app uses the pool {quote(name)}; give its size, as --pool {name}=4")
    for name in sorted(pools.keys() - used):
        raise UsageError(f"no action uses the pool {quote(name)}; the pools are {names(sorted(used))}")
    return pools


def _module_at(where: str, option: str) -> tuple[ModuleType, str, str]:
    """The module, how it was written, and the name in it, which defaults to the option's."""
    source, _, name = where.rpartition(":")
    if not source or not name.isidentifier():
        source, name = where.removesuffix(":"), option
    try:
        with prints_set_aside():
            return _import(source), source, name
    except (Exception, SystemExit) as error:
        raise UsageError(f"--{option} {quote(where)} cannot be imported: {_account(error)}") from None


def _import(source: str) -> ModuleType:
    # As under `python -m`, so that the installed command finds the same modules.
    sys.path.insert(0, os.getcwd())
    if not source.endswith(".py"):
        if "/" in source or os.sep in source:
            raise UsageError("a file's name must end in .py")
        return importlib.import_module(source)
    path = Path(source).expanduser().resolve()
    if not path.is_file():
        raise UsageError("there is no such file")
    # Under its own name if that is free, so that its neighbours and other processes import the same module.
    sys.path.insert(0, str(path.parent))
    importlib.invalidate_caches()
    spec = None if "." in path.stem or path.stem == "__main__" else importlib.util.find_spec(path.stem)
    if spec is not None and spec.origin and Path(spec.origin).resolve() == path:
        return importlib.import_module(path.stem)
    if getattr(loaded := sys.modules.get("perdure_app"), "__file__", None) == str(path) and loaded:
        return loaded  # --app and --fakes name the same file
    spec = importlib.util.spec_from_file_location("perdure_app", path)
    if spec is None or spec.loader is None:
        raise UsageError("it is not a Python module")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _account(error: BaseException) -> str:
    """The error, and the last line of the user's own code that led to it."""
    ours = (str(Path(__file__).parents[1]), str(Path(importlib.__file__).parent), "<")
    frames = [
        frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(ours)
    ]
    own = [
        frame for frame in frames if not frame.filename.startswith((sys.prefix, sys.base_prefix))
    ] or frames
    place = f" ({own[-1].filename}, line {own[-1].lineno})" if own else ""
    kind = "" if isinstance(error, UsageError) else f"{type(error).__name__}: "
    return f"{kind}{error}{place}"


def load_value(text: str | None, name: str) -> Any:
    """JSON as typed, or the document in @FILE."""
    if text is None:
        return None
    if text.startswith("@"):
        return read_document(os.path.expanduser(text[1:]))
    try:
        return parse_json(text, name)
    except InvalidGraph as error:
        if not text[:1].isalpha():
            raise
        hint = f"put @ before a file's name: @{text}"
        if not os.path.isfile(text):
            hint = """write true, false or null in lower case, and text in double quotes: '"like this"'"""
        raise UsageError(f"{error}; {hint}") from None


def with_client(arguments: Namespace, act: Callable[[Client], Awaitable[T]]) -> T:
    async def main() -> T:
        async with Client(arguments.store, create=False) as client:
            return await act(client)

    return anyio.run(main)


def with_run(arguments: Namespace, act: Callable[[Run], Awaitable[T]]) -> T:
    async def found(client: Client) -> T:
        return await act(await client.get(arguments.run))

    return with_client(arguments, found)
