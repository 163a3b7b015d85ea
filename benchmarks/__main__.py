"""Measure Perdure against its peers and its own targets. The peers: `pip install --group bench`."""

import argparse
import sys
import time
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from . import report
from .comparisons import PEERS, comparisons
from .model import Suite
from .runner import Result, Sampler, run_suite
from .targets import targets

ROUNDS = 3
FINALISTS = 2


def names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return int(text)


def make_parser() -> argparse.ArgumentParser:
    epilog = "Exit codes: 0 all was measured, met or missed; 1 a measurement failed; 2 bad options."
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__, epilog=epilog)
    add = parser.add_argument
    add("--list", action="store_true", help="name the suites and their rows, and stop")
    add("--only", type=names, metavar="SUITE,...", help="default: all")
    add("--peers", type=names, metavar="PEER,...", help=f"{', '.join(PEERS)} or none; default: all installed")
    add(
        "--rounds",
        type=positive,
        help=f"samples of every set-up; default: {ROUNDS} of ours and of the {FINALISTS} strongest in the "
        "first round, and 1 in long suites",
    )
    add("--quick", action="store_true", help="tiny sizes, one round: checks the results, not the speed")
    add("--out", type=Path, default=Path("build/benchmarks"), help="for the reports; default: %(default)s")
    add("--scratch", type=Path, help="for the stores, on the disk to be measured; default: the --out folder")
    add("--postgres", metavar="URL", help="also compare on this server; makes and drops a database a sample")
    add("--workflows", type=Path, metavar="FOLDER", help="recorded workflow graphs, as JSON files")
    add("--timeout", type=positive, default=300, metavar="SECONDS", help="for a sample; default: %(default)s")
    return parser


def with_peers(suite: Suite, peers: list[str]) -> Suite:
    rows = [
        replace(
            row,
            against=tuple(probe for probe in row.against if probe.peer in (None, *peers)),
            beside=tuple(probe for probe in row.beside if probe.peer in (None, *peers)),
        )
        for row in suite.rows
    ]
    return replace(suite, rows=rows)


def postgres_settings(parser: argparse.ArgumentParser, url: str) -> dict[str, str]:
    if not url.startswith(("postgresql://", "postgres://")):
        parser.error("--postgres takes a postgresql:// URL")
    import psycopg

    query = "SELECT name, setting FROM pg_settings WHERE name = ANY(%s)"
    try:
        with psycopg.connect(url) as connection:
            return dict(connection.execute(query, [["server_version", "fsync", "synchronous_commit"]]))
    except psycopg.OperationalError as error:
        parser.error(f"--postgres: {error}")


def main() -> int:
    parser = make_parser()
    options = parser.parse_args()
    suites = comparisons(options.quick, bool(options.postgres)) + targets(options.quick, options.workflows)
    installed = [peer for peer in PEERS if find_spec(peer)]
    peers = installed if options.peers is None else options.peers
    known = [suite.name for suite in suites]
    if unknown := set(options.only or ()) - set(known):
        parser.error(f"unknown suite {min(unknown)!r}; choose from {', '.join(known)}")
    if unknown := set(peers) - {*installed, "none"}:
        parser.error(f"peer {min(unknown)!r} is unknown or not installed; try `pip install --group bench`")
    suites = [with_peers(suite, peers) for suite in suites if suite.name in (options.only or known)]
    if options.list:
        for suite in suites:
            print(suite.name, *(row.title for row in suite.rows), sep="\n    ")
        return 0

    context = report.environment() | {"quick": options.quick, "peers": [p for p in PEERS if p in peers]}
    if options.postgres:
        context["postgres"] = postgres_settings(parser, options.postgres)
    sampler = Sampler(options.scratch or options.out, options.timeout, options.postgres or "")
    for folder in (options.out, sampler.scratch):
        folder.mkdir(parents=True, exist_ok=True)
    results: list[Result] = []
    for suite in suites:
        print(f"{suite.name} ...", end=" ", file=sys.stderr, flush=True)
        started = time.perf_counter()
        rounds = options.rounds or (1 if options.quick or suite.once else ROUNDS)
        rows = run_suite(suite, rounds, sampler, None if options.rounds else FINALISTS)
        verdicts = ", ".join(sorted({row.status for row in rows}))
        print(f"{verdicts} ({time.perf_counter() - started:.0f} s)", file=sys.stderr)
        results += rows
        report.write(options.out, context, results)  # an interrupted run keeps what it has
    print(report.markdown(results))
    if options.quick:
        print("These sizes are too small for the verdicts to mean anything.", file=sys.stderr)
    print(f"Wrote results.json, results.md and results.svg to {options.out}", file=sys.stderr)
    return int(any(result.status == "failed" for result in results))


if __name__ == "__main__":
    sys.exit(main())
