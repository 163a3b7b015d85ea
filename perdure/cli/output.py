"""All that the commands print goes through here, so that users' text stays text."""

import contextlib
import json
import os
import re
import shlex
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from perdure.graph.states import RunState
from perdure.runtime import default_store

FINE, FAULTS, BAD_INPUT, WAITING, INTERRUPTED, PIPE_CLOSED = 0, 1, 2, 3, 130, 141
MOST_LINES = 50

_EXIT_CODES = {RunState.FAILED: FAULTS, RunState.CANCELLED: FAULTS, RunState.WAITING: WAITING}
# A command within a message, as far as its words are quoted in the way of shlex.
_MENTION = re.compile(
    r"""(\(see |to go on: |`)(perdure \w+(?: (?:[\w@%+=:,./-]|'[^']*'|"'")++)*+)""", re.ASCII
)


def exit_code(state: RunState) -> int:
    return _EXIT_CODES.get(state, FINE)


def plain(text: str) -> str:
    """One line with nothing in it that a terminal would act on."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def clip(text: str, characters: int) -> str:
    return text if len(text) <= characters else f"{text[: characters - 3]}..."


def brief(value: Any, characters: int = 100) -> str:
    return clip(json.dumps(value, ensure_ascii=False), characters)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def names(ids: Sequence[str], most: int = 20) -> str:
    return ", ".join(ids[:most]) + (f" and {len(ids) - most:,} more" if len(ids) > most else "")


def some(items: Sequence[object]) -> list[str]:
    more = [f"and {len(items) - MOST_LINES:,} more; --json has them all"] if items[MOST_LINES:] else []
    return [*map(str, items[:MOST_LINES]), *more]


def moment(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(seconds))


def table(rows: Iterable[Sequence[str]]) -> list[str]:
    """Aligned columns. One long cell does not widen the other rows, and is never cut."""
    cells = [[*map(plain, row)] for row in rows]
    widths = [max((n for n in map(len, column) if n <= 40), default=0) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def show(*lines: str) -> None:
    sys.stdout.write("".join(f"{plain(line)}\n" for line in lines))


def show_json(value: Any, indent: int | None = None) -> None:
    sys.stdout.write(f"{json.dumps(value, indent=indent)}\n")


def report(as_json: bool, value: Any, *lines: str) -> int:
    show_json(value) if as_json else show(*lines)
    return FINE


def note(*lines: str) -> None:
    """Say something on standard error. Work goes on even if nobody is listening."""
    with contextlib.suppress(OSError):
        print(*map(plain, lines), sep="\n", file=sys.stderr, flush=True)


@contextlib.contextmanager
def prints_set_aside() -> Iterator[None]:
    """What users' code and its subprocesses print goes to standard error, and so spoils no JSON."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)


def without_password(text: str) -> str:
    if "://" not in text:
        return text
    text = re.sub(r"(?<=[?&])\w*password=[^&]*&?", "", text).rstrip("?&")
    return re.sub(r"(://[^:/]*):.*@", r"\1@", text, flags=re.DOTALL)


def with_store(command: str, store: str) -> str:
    """A command for the store that is in use."""
    if store == default_store():
        return command
    option = f"--store{'=' if store.startswith('-') else ' '}{shlex.quote(without_password(store))}"
    if "--" not in shlex.split(command):
        return f"{command} {option}"
    program, name, rest = command.split(" ", 2)
    return f"{program} {name} {option} {rest}"


def with_store_in(message: str, store: str) -> str:
    return _MENTION.sub(lambda match: match[1] + with_store(match[2], store), message)


def pastable(command: str) -> str:
    """What cannot be shown stands in single quotes there, and is spelled in the shell's own escapes."""

    def spelled(character: str) -> str:
        return "'$'" + "".join(f"\\x{byte:02x}" for byte in os.fsencode(character)) + "''"

    return (
        command if command.isprintable() else "".join(c if c.isprintable() else spelled(c) for c in command)
    )
