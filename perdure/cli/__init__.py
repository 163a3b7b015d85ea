"""The `perdure` command: it parses, calls one function, and turns errors into messages and exit codes."""

import gc
import importlib
import io
import os
import sys
from collections.abc import Sequence
from typing import Any

import attrs

from perdure.cli import output
from perdure.cli.parser import parse
from perdure.graph.errors import EffectsInTheWay, InvalidGraph, PerdureError, StaleRevision


def main(argv: Sequence[str] | None = None) -> int:
    if argv is None:  # the process is ours
        # A large run is millions of live objects, which the default has the collector walk again and again.
        gc.set_threshold(20_000)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    try:
        try:
            return _dispatch(list(sys.argv[1:] if argv is None else argv))
        finally:
            sys.stdout.flush()
    except KeyboardInterrupt:
        return output.INTERRUPTED
    except OSError as error:
        # Python flushes once more as it exits, and would complain again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):
            return output.PIPE_CLOSED
        output.note(f"perdure: {error}")
        return output.BAD_INPUT


def _dispatch(argv: list[str]) -> int:
    arguments = parse(argv)
    module, function = arguments.handler.split(":")
    try:
        code: int = getattr(importlib.import_module(f"perdure.cli.{module}"), function)(arguments)
    except PerdureError as error:
        _complain(error, argv, arguments.store, arguments.json)
        return output.BAD_INPUT
    return code


def _complain(error: PerdureError, argv: list[str], store: str, as_json: bool) -> None:
    def discreet(text: str) -> str:
        """A store's URL may have been typed where an id or a file belongs."""
        for word in argv:
            text = text.replace(word, output.without_password(word))
        return text

    details: dict[str, Any] = {}
    lines = [str(error)]
    if isinstance(error, InvalidGraph):
        details, lines = {"problems": [*map(attrs.asdict, error.problems)]}, output.some(error.problems)
    elif isinstance(error, StaleRevision):
        details = {"revision": error.revision, "generation": error.generation}
    elif isinstance(error, EffectsInTheWay):
        details = {"effects": error.effects}
        lines.append("choose with --effects, and add --dry-run to see what would follow")
    lines += getattr(error, "__notes__", ())
    output.note(*(f"perdure: {output.with_store_in(discreet(line), store)}" for line in lines))
    if as_json:
        output.show_json({"error": type(error).__name__, "message": discreet(str(error)), **details})
