"""The commands and their arguments. A handler is named as module:function, and imported when it is used."""

import argparse
import math
import re
from typing import Any, NoReturn

from perdure.cli import output
from perdure.graph.commands import RESOLUTIONS
from perdure.graph.errors import quote, suggest
from perdure.graph.patches import EFFECTS
from perdure.graph.states import RunState
from perdure.runtime import default_store

EPILOG = """\
Every command takes --store and --json. Put -- before an id that begins with a dash.
Exit codes: 0 fine; 1 the run failed or was cancelled, or a check found faults;
2 bad input; 3 the run is WAITING."""

_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
_POSITIONALS = {
    "GRAPH": "a graph document in JSON or YAML, or - for standard input",
    "RUN": "the id of a run",
    "NODE": "the id of a node",
    "QUESTION": "the id of a question, as `status` prints it",
    "PARENT": "the parent whose result the node is to use",
}


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        message = " ".join(map(output.without_password, message.split(" ")))
        output.note(f"{self.prog}: {message}", f"see `{self.prog} --help`")
        raise SystemExit(output.BAD_INPUT)


def parse(argv: list[str]) -> argparse.Namespace:
    parser = Parser(
        prog="perdure",
        description="Run, watch and steer durable graphs.",
        epilog=EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="store_true", help="print the version")
    _common(parser)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", prog="perdure")
    _about_an_app(commands, chaos="chaos" in argv)
    _watching_a_run(commands)
    _steering_a_run(commands)
    _about_the_store(commands)
    if argv and not argv[0].startswith("-") and argv[0] not in commands.choices:
        parser.error(f"unknown command {quote(argv[0])}{suggest(argv[0], commands.choices)}")
    arguments = parser.parse_args(argv, argparse.Namespace(store=default_store(), json=False, handler=None))
    if arguments.version:
        from importlib.metadata import version

        output.show(f"perdure {version('perdure')}")
        raise SystemExit(output.FINE)
    if arguments.handler is None:
        parser.print_help()
        raise SystemExit(output.BAD_INPUT)
    return arguments


def _common(parser: Parser) -> None:
    """They may stand before or after the command, so neither place may set a default."""
    parser.add_argument(
        "--store",
        type=_filled,
        default=argparse.SUPPRESS,
        help="a SQLite file or a postgresql:// URL (default: $PERDURE_STORE, else perdure.db)",
    )
    parser.add_argument("--json", action="store_true", default=argparse.SUPPRESS, help="print JSON")


def _command(commands: Any, usage: str, handler: str, about: str) -> Parser:
    name, *positionals = usage.split()
    parser: Parser = commands.add_parser(
        name, help=about, description=f"{about[0].upper()}{about[1:]}.", allow_abbrev=False
    )
    parser.set_defaults(handler=handler)
    for word in positionals:
        parser.add_argument(word.lower(), metavar=word, type=_text, help=_POSITIONALS[word])
    _common(parser)
    return parser


def _app(parser: Parser, required: bool = True) -> None:
    parser.add_argument("--app", required=required, help="where the App is: module:name or file.py:name")


def _input(parser: Parser) -> None:
    parser.add_argument("--input", metavar="JSON", help="the run's input, or @FILE to read it from a file")


def _budget(parser: Parser) -> None:
    _repeated(
        parser, "--budget", "NAME=LIMIT", "the most that the run may spend of an amount", type=_budgeted
    )


def _pools(parser: Parser) -> None:
    _repeated(parser, "--pool", "NAME=SIZE", "the size of a pool", type=_pool)


def _repeated(parser: Parser, option: str, metavar: str, about: str, **more: Any) -> None:
    parser.add_argument(option, action="append", metavar=metavar, help=f"{about}; can be repeated", **more)


def _runtime(parser: Parser, grace_seconds: int) -> None:
    add = parser.add_argument
    add("--concurrency", type=_size, default=256, metavar="N", help="bodies at once (default: 256)")
    _pools(parser)
    about = f"how long bodies may go on after Ctrl-C or SIGTERM (default: {grace_seconds})"
    add("--grace", type=_number, default=grace_seconds, metavar="SECONDS", help=about)
    add("--loop", choices=("asyncio", "trio"), default="asyncio", help="the event loop that bodies run in")


def _about_an_app(commands: Any, chaos: bool) -> None:
    run = _command(commands, "run GRAPH", "running:run", "start a run, or resume the one with this --id")
    _app(run)
    _input(run)
    run.add_argument("--id", type=_text, help="the run's id (default: a new one)")
    run.add_argument("--workspace", metavar="FOLDER", type=_filled, help="where execute nodes work")
    _budget(run)
    _repeated(run, "--capability", "NAME", "allow only actions that need no other capability", type=_text)
    run.add_argument("--pin", action="store_true", help="keep the run to this app's version")
    _runtime(run, grace_seconds=3)

    worker = _command(commands, "worker", "running:worker", "drive the store's runs until stopped")
    _app(worker)
    _runtime(worker, grace_seconds=20)

    _app(_command(commands, "validate GRAPH", "documents:validate", "list every problem of a graph"))

    schema = _command(commands, "schema", "documents:schema", "print the JSON Schema of an app's graphs")
    _app(schema)
    schema.add_argument("--patch", action="store_true", help="of its patches instead")

    simulate = _command(commands, "chaos GRAPH", "documents:chaos", "simulate a graph under seeded faults")
    _app(simulate)
    _input(simulate)
    _budget(simulate)
    _pools(simulate)
    if chaos:
        from perdure.cli.chaos import add_arguments

        add_arguments(simulate)


def _watching_a_run(commands: Any) -> None:
    add = _command(commands, "status RUN", "status:status", "show a run, and what it waits for").add_argument
    add("--watch", action="store_true", help="follow it for as long as it is RUNNING")
    add("--all", action="store_true", help="list every node of a large run")

    _command(commands, "why RUN NODE", "status:why", "say why a node is in its state")

    add = _command(
        commands, "history RUN", "history:history", "list a run's facts and revisions"
    ).add_argument
    add("--node", type=_text, help="only the facts of this node")
    add("--after", type=_whole, default=0, metavar="SEQ", help="only the facts after this one")
    add("--limit", type=_size, metavar="N", help="at most this many")
    add("--diff", type=_size, nargs=2, metavar=("OLD", "NEW"), help="only how two revisions differ")

    add = _command(commands, "graph", "documents:graph", "draw a run or a graph document").add_argument
    add(
        "source",
        metavar="RUN_OR_FILE",
        type=_text,
        help="a file, if there is one of this name, or else a run",
    )
    add("--format", type=str.lower, choices=("mermaid", "dot"), default="mermaid")
    add("--revision", type=_size, metavar="N", help="an older revision of the run")

    _command(commands, "audit RUN NODE", "recovery:audit", "show a node's effects, steps and changed files")


def _steering_a_run(commands: Any) -> None:
    _command(commands, "cancel RUN", "steering:cancel", "cancel a run and its child runs")
    _budget(
        _command(commands, "resume RUN", "steering:resume", "go on after an overrun, a stall or a conflict")
    )
    _command(commands, "skip RUN NODE", "steering:skip", "skip a node that is neither running nor ended")
    answer = _command(commands, "answer RUN QUESTION", "steering:answer", "answer a question")
    answer.add_argument("value", metavar="JSON", help="such as true, 3 or '\"some text\"'; or @FILE")
    _command(commands, "choose RUN NODE PARENT", "steering:choose", "pick the winner of a group")

    resolve = _command(commands, "resolve RUN NODE", "recovery:resolve", "settle a node that needs recovery")
    resolve.add_argument(
        "how", metavar="HOW", type=str.lower, choices=RESOLUTIONS, help=", ".join(RESOLUTIONS)
    )
    _repeated(resolve, "--performed", "KEY=JSON", "this effect happened, with this result", type=_text)
    _repeated(resolve, "--not-performed", "KEY", "this effect did not happen", type=_text)
    resolve.add_argument("--result", metavar="JSON", help="the node's result, for keep")

    patch = _command(commands, "patch RUN", "steering:patch", "change a run's graph")
    # With nargs="?", argparse would not find a FILE that follows an option.
    patch.add_argument("file", metavar="FILE", help="a patch document, unless --proposal").required = False
    patch.add_argument("--proposal", action="store_true", help="take the repairer's patch that waits")
    rollback = _command(
        commands, "rollback RUN NODE", "steering:rollback", "rerun a node and its descendants"
    )
    for add in (patch.add_argument, rollback.add_argument):
        add("--effects", type=str.lower, choices=EFFECTS, help="what becomes of effects already performed")
        add("--dry-run", action="store_true", help="say what would change, and change nothing")


def _about_the_store(commands: Any) -> None:
    add = _command(commands, "list", "upkeep:list_runs", "list runs, newest first").add_argument
    add("--state", type=str.upper, choices=[*map(str, RunState)], help="only runs in this state")
    add("--limit", type=_size, default=50, metavar="N", help="runs on a page (default: 50)")
    add("--before", type=_uid, metavar="UID", help="where the last page ended")

    _command(commands, "check", "upkeep:check", "check every history against the guarantees")
    _command(commands, "shadow", "upkeep:shadow", "replay every history through a second evaluator")
    _command(commands, "freeze", "upkeep:freeze", "stop claims, patches and new runs")
    _command(commands, "unfreeze", "upkeep:unfreeze", "go on after a freeze, if the check is clean")
    add = _command(commands, "prune", "upkeep:prune", "delete runs that ended long ago").add_argument
    add("--older-than", type=_age, required=True, metavar="AGE", help="such as 90s, 15m, 12h, 30d or 4w")
    add = _command(
        commands, "backup", "upkeep:backup", "copy the store, even while it is in use"
    ).add_argument
    add("file", metavar="FILE", type=_filled, help="where the copy goes")

    ui = _command(commands, "ui", "upkeep:ui", "serve the web page on loopback")
    _app(ui, required=False)
    _pools(ui)
    ui.add_argument("--port", type=_port, default=7373, help="0 takes any free one (default: 7373)")


def _refuse(text: str, wanted: str) -> NoReturn:
    raise argparse.ArgumentTypeError(f"expected {wanted}, got {quote(text)}")


def _text(text: str) -> str:
    """Bytes that are not text reach us as lone surrogates, which no store can look up."""
    return text if not re.search("[\ud800-\udfff]", text) else _refuse(text, "Unicode text")


def _filled(text: str) -> str:
    """An unset shell variable must not quietly come to mean the default, or the current folder."""
    return text or _refuse(text, "a name")


def _whole(text: str) -> int:
    return int(text) if re.fullmatch("[0-9]{1,15}", text) else _refuse(text, "a whole number")


def _size(text: str) -> int:
    return _whole(text) or _refuse(text, "1 or more")


def _port(text: str) -> int:
    return port if (port := _whole(text)) < 65536 else _refuse(text, "a port up to 65535")


def _uid(text: str) -> str:
    return text if re.fullmatch("[0-9a-f]+", text) else _refuse(text, "the uid at which a page ended")


def _number(text: str) -> float:
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    return number if 0 <= number < math.inf else _refuse(text, "a number of 0 or more")


def _age(text: str) -> float:
    match = re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]+)?) ?([smhdw])", text.strip())
    if match is None:
        _refuse(text, "a number with s, m, h, d or w, such as 30d")
    return float(match[1]) * _UNIT_SECONDS[match[2]]


def _budgeted(text: str) -> tuple[str, float]:
    name, _, limit = _text(text).rpartition("=")
    number = _number(limit) if name else _refuse(text, "NAME=LIMIT, such as tokens=10000")
    return name, int(number) if number.is_integer() else number


def _pool(text: str) -> tuple[str, int]:
    name, _, size = text.rpartition("=")
    return (name, _size(size)) if name else _refuse(text, "NAME=SIZE, such as browsers=4")
