"""`perdure chaos`: simulate a graph under many seeds, and say how to replay the first that fails."""

import argparse
import importlib
import shlex
import sys
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import attrs

from perdure.app import App
from perdure.cli import output
from perdure.cli.loading import load_value
from perdure.graph.errors import UsageError, quote

if TYPE_CHECKING:
    from perdure.testing.report import Report

TIMELINE_LINES = 60


def add_arguments(parser: argparse.ArgumentParser) -> None:
    seeds = parser.add_mutually_exclusive_group()
    seeds.add_argument(
        "--seeds", metavar="N", type=_count, default=100, help="how many to try (default: 100)"
    )
    seeds.add_argument(
        "--seed", metavar="SEED", type=int, help="replay this one, and print its whole timeline"
    )
    parser.add_argument(
        "--faults", metavar="NAME[=CHANCE],...", help="only these faults, or `none` (default: all of them)"
    )
    parser.add_argument(
        "--meddle", action="store_true", help="also patch, roll back, skip, cancel and freeze"
    )
    parser.add_argument(
        "--fakes", metavar="MODULE:NAME", help="a dict of stand-ins by name, in a module or in the app's file"
    )
    parser.add_argument("--answers", metavar="JSON", help="answers to questions by key, or @FILE")
    parser.add_argument("--budget", metavar="JSON", help='the run\'s budget, such as {"tokens": 1000}')
    parser.add_argument("--pools", metavar="JSON", help='the sizes of the app\'s pools, such as {"gpu": 1}')


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number of 1 or more, got {quote(text)}")
    return int(text)


def main(arguments: argparse.Namespace, app: App, graph: Any, input: Any) -> int:
    from perdure.testing import simulate

    options = {
        name: _object(getattr(arguments, name), f"--{name}") for name in ("answers", "budget", "pools")
    }
    faults, replay = _faults(arguments.faults, arguments.meddle), arguments.seed is not None
    states: Counter[str] = Counter()
    struck: Counter[str] = Counter()
    began, tried = time.perf_counter(), 0
    with output.prints_set_aside():
        fakes = _fakes(arguments.fakes)
        for seed in _with_progress([arguments.seed] if replay else range(arguments.seeds)):
            report = simulate(app, graph, input, seed, faults, fakes, **options)
            tried += 1
            struck += report.faults
            if report.violations:
                break
            states[str(report.snapshot.state)] += 1
    summary = {
        "seeds": tried,
        "states": dict(states),
        "faults": dict(sorted(struck.items())),
        "violations": [],
    }
    if replay or report.violations:
        summary |= {"seed": report.seed, "digest": report.digest, "timeline": report.timeline().split("\n")}
    if report.violations:
        summary |= {
            "violations": [*map(attrs.asdict, report.violations)],
            "replay": _replay(arguments, report),
        }
    if arguments.json:
        output.show_json(summary)
    else:
        _show(summary, report, replay, time.perf_counter() - began)
    return output.FAULTS if report.violations else output.FINE


def _show(summary: dict[str, Any], report: "Report", whole: bool, seconds: float) -> None:
    timeline = summary.get("timeline", [])
    if not whole and len(timeline) > TIMELINE_LINES:
        timeline = [f"... {len(timeline) - TIMELINE_LINES:,} earlier lines", *timeline[-TIMELINE_LINES:]]
    output.show(*timeline)
    if report.violations:
        found = "\n".join(output.some(report.violations)).split("\n")
        output.show("", f"seed {report.seed} breaks a guarantee:", *(f"  {line}" for line in found))
        output.show(f"to replay it: {output.pastable(summary['replay'])}")
        return
    output.show(
        f"{output.count(summary['seeds'], 'seed')} in {seconds:.1f} s, no violation",
        f"runs: {_tally(summary['states'])}",
        f"faults: {_tally(summary['faults']) or 'none'}",
    )


def _tally(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{number:,} {name}" for name, number in counts.items())


def _with_progress(seeds: Iterable[int]) -> Iterator[int]:
    from rich.console import Console
    from rich.progress import track

    console = Console(stderr=True)
    yield from track(seeds, "simulating", console=console, transient=True, disable=not console.is_terminal)


def _object(text: str | None, name: str) -> dict[str, Any] | None:
    value = load_value(text, name)
    if value is not None and not isinstance(value, dict):
        raise UsageError(f"{name} must be a JSON object")
    return value


def _faults(text: str | None, meddle: bool) -> list[str] | dict[str, float]:
    from perdure.testing.faults import FAULTS, MEDDLING, rates_of

    words = [*FAULTS] if text is None else [word.strip() for word in text.split(",") if word.strip()]
    words = [word for word in words if word != "none"] + [*(MEDDLING if meddle else ())]
    if not any("=" in word for word in words):
        return words
    rates: dict[str, float] = {}
    for name, given, chance in (word.partition("=") for word in words):
        try:
            rates |= {name: float(chance)} if given else rates_of([name]) | rates
        except UsageError:
            raise
        except ValueError:
            raise UsageError(f"--faults: the chance of {quote(name)} is not a number") from None
    return rates


def _fakes(where: str | None) -> Mapping[str, Any] | None:
    """The app has been loaded, and its folder is on the path, so its own file is found as it was imported."""
    if where is None:
        return None
    source, _, name = where.rpartition(":")
    source, name = (source, name) if source else (name, "fakes")
    module = source.removesuffix(".py").replace("\\", "/").rpartition("/")[2]
    if folder := source.replace("\\", "/").rpartition("/")[0]:
        sys.path.append(folder)
    try:
        fakes = getattr(importlib.import_module(module), name)
    except Exception as error:
        raise UsageError(
            f"--fakes {quote(where)} cannot be imported: {type(error).__name__}: {error}"
        ) from None
    if not isinstance(fakes, Mapping):
        raise UsageError(f"--fakes {quote(where)} is a {type(fakes).__name__}, not a dict of functions")
    return fakes


def _replay(arguments: argparse.Namespace, report: "Report") -> str:
    words = ["perdure", "chaos", arguments.graph]
    for name in ("app", "input", "faults", "fakes", "answers", "budget", "pools"):
        if (value := getattr(arguments, name)) is not None:
            words += [f"--{name}={value}"] if value.startswith("-") else [f"--{name}", value]
    return shlex.join([*words, *(["--meddle"] if arguments.meddle else ()), f"--seed={report.seed}"])
