"""`perdure chaos`: simulate a graph under many seeds, and say how to replay the first that fails."""

import argparse
import shlex
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import attrs

from perdure.app import App
from perdure.cli import output
from perdure.cli.loading import load_fakes, load_value, pool_sizes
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
        "--fakes",
        help="where a dict of stand-ins is, as for --app; bodies and steps without one run for real",
    )
    parser.add_argument("--answers", metavar="JSON", help="answers to questions by key, or @FILE")


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number of 1 or more, got {quote(text)}")
    return int(text)


def main(arguments: argparse.Namespace, app: App, graph: Any, input: Any) -> int:
    from perdure.testing import simulate

    options: dict[str, Any] = {"budget": dict(arguments.budget or ()), "pools": pool_sizes(arguments, app)}
    answers = load_value(arguments.answers, "--answers")
    if answers is not None and not isinstance(answers, dict):
        raise UsageError("--answers must be a JSON object")
    fakes = None if arguments.fakes is None else load_fakes(arguments.fakes)
    faults, replay = _faults(arguments.faults, arguments.meddle), arguments.seed is not None
    states: Counter[str] = Counter()
    struck: Counter[str] = Counter()
    causes: Counter[str] = Counter()
    began, tried = time.perf_counter(), 0
    with output.prints_set_aside():
        for seed in _with_progress([arguments.seed] if replay else range(arguments.seeds)):
            report = simulate(app, graph, input, seed, faults, fakes, answers=answers, **options)
            tried += 1
            struck += report.faults
            if report.violations:
                break
            states[str(report.snapshot.state)] += 1
            causes.update(sorted({cause.code for cause in report.snapshot.waiting}))
    summary = {
        "seeds": tried,
        "states": dict(states),
        "waiting": dict(causes),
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
    if causes := summary["waiting"]:  # what lies beyond these has gone untested
        hint = "; to get past a question, give --answers '{\"KEY\": JSON}'" if "question" in causes else ""
        output.show(f"left waiting for: {_tally(causes)}{hint}")


def _tally(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{number:,} {name}" for name, number in counts.items())


def _with_progress(seeds: Iterable[int]) -> Iterator[int]:
    from rich.console import Console
    from rich.progress import track

    console = Console(stderr=True)
    yield from track(seeds, "simulating", console=console, transient=True, disable=not console.is_terminal)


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


def _replay(arguments: argparse.Namespace, report: "Report") -> str:
    words = ["perdure", "chaos", arguments.graph]
    for name in ("app", "input", "faults", "fakes", "answers"):
        if (value := getattr(arguments, name)) is not None:
            words += [f"--{name}={value}"] if value.startswith("-") else [f"--{name}", value]
    for name in ("budget", "pool"):
        words += [f"--{name}={key}={number}" for key, number in getattr(arguments, name) or ()]
    return shlex.join([*words, *(["--meddle"] if arguments.meddle else ()), f"--seed={report.seed}"])
