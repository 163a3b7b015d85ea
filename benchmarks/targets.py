"""Perdure against itself and against fixed bounds."""

from pathlib import Path

from .comparisons import perdure
from .model import Probe, Row, Suite, Target

COMMANDS = (
    "validate schema run status history graph why audit list check shadow freeze unfreeze backup skip answer "
    "choose resume patch rollback resolve cancel prune"
)  # `worker` and `ui` never end, and `chaos` is the simulator


def within(limit: float) -> Target:
    return Target("within", limit)


def at_most(limit: float) -> Target:
    return Target("at most", limit)


def probe(function: str, label: str = "Perdure", **arguments: object) -> Probe:
    return Probe(label, f"ours.{function}", arguments)


def feature(case: str, size: int, label: str = "Perdure") -> Probe:
    return probe("features:run", label, case=case, size=size)


def scaling(size: int) -> Suite:
    rows = []
    for workload in ("chain", "fan-out", "layered"):
        small, large = perdure(workload, size // 10, f"{size // 10:,} nodes"), perdure(workload, size)
        title = f"{workload} of {size:,}"
        rows += [
            Row(f"{title}: time", large, "seconds", "s", within(12), (small,)),
            Row(f"{title}: peak memory", large, "peak_megabytes", "MB", at_most(400)),
            Row(f"{title}: store", large, "bytes_per_node", "bytes/node", at_most(1000)),
        ]
    return Suite("scaling", rows, once=True)


def history(size: int, few: int) -> Suite:
    ours = probe("stores:history", size=size, few=few)
    same = within(1.2)  # "as fast", allowing for the noise in a median of milliseconds
    first, short = ("run_first", "the first"), ("list_first", f"{few} runs")
    rows = [
        Row(f"the last of {size:,} runs", ours, "run_last", "ms", same, baseline=first),
        Row(f"list a store of {size:,} runs", ours, "list_last", "ms", same, baseline=short),
    ]
    return Suite("history", rows, once=True)


def workflows(folder: Path | None, critical_seconds: float) -> Suite:
    def row(title: str, path: Path) -> Row:
        ours = probe("graphs:workflow", path=str(path.resolve()), critical_seconds=critical_seconds)
        return Row(title, ours, "stretch", "critical paths", at_most(1.1))

    if folder and (files := sorted(folder.glob("*.json"))):
        return Suite("workflows", [row(f"workflow {file.stem}", file) for file in files], once=True)
    reason = f"no JSON files in {folder}" if folder else "needs --workflows FOLDER"
    return Suite("workflows", [row("recorded workflows", Path())], skip=reason)


def ticker(runs: int) -> Suite:
    title, ours = f"p99 lateness of a ticker among {runs} runs", probe("graphs:ticker", size=runs)
    return Suite("ticker", [Row(title, ours, "p99_milliseconds", "ms", at_most(20))])


def trio(nodes: int, runs: int) -> Suite:
    rows = []
    for workload, size in (("chain", nodes), ("fan-out", nodes), ("many-runs", runs)):
        ours, baseline = perdure(workload, size, backend="trio"), perdure(workload, size, "asyncio")
        rows.append(Row(f"{workload} on trio", ours, "seconds", "s", within(1.5), (baseline,)))
    return Suite("trio", rows)


def values(size: int) -> Suite:
    lines = size * 100  # of 100 bytes
    by_hand = probe("features:large_value_by_hand", "json and fsync", size=lines)
    plain, rule = perdure("chain", size, "async, strings"), feature("rule", size, "ALL_SUCCESS")
    cases = [
        (f"chain of {size:,} sync actions", perdure("chain", size, sync=True), 2, plain),
        (f"chain of {size:,} typed values", feature("typed", size), 1.5, plain),
        (f"pass a {lines / 1e4:g} MB value", feature("large-value", lines), 3, by_hand),
        (f"predicate on {size:,} parents", feature("predicate", size), 1.5, rule),
    ]
    rows = [Row(title, ours, "seconds", "s", within(limit), (base,)) for title, ours, limit, base in cases]
    return Suite("values", rows)


def records(size: int) -> Suite:
    nodes = feature("chain", size, "as many chained nodes")
    rows = [Row("commits for a chained node", nodes, "commits_each", "commits", at_most(1))]
    for case, one, commits in (("steps", "a step", 1), ("effects", "an effect", 2)):
        ours = feature(case, size)
        rows.append(Row(f"commits for {one}", ours, "commits_each", "commits", at_most(commits)))
        rows.append(Row(f"{size:,} {case}", ours, "seconds", "s", within(commits), (nodes,)))
    return Suite("records", rows)


def reads(size: int) -> Suite:
    small = probe("features:reads", f"{size // 10:,} nodes", size=size // 10)
    large = probe("features:reads", size=size)
    keys = ("validate", "snapshot", "events")
    return Suite(
        "reads", [Row(f"{key}, {size:,} nodes", large, key, "s", within(12), (small,)) for key in keys]
    )


def commands(small: int, large: int) -> Suite:
    rows = []
    for size, seconds in ((small, 0.5), (large, 2)):
        ours = probe("commands:measure", size=size)
        rows += [
            Row(f"`{name}`, {size:,} nodes", ours, name, "s", at_most(seconds)) for name in COMMANDS.split()
        ]
    return Suite("commands", rows, once=True)


def waiting(size: int, idle_seconds: float) -> Suite:
    ours = probe("stores:waiting", size=size, idle_seconds=idle_seconds)
    rows = [
        Row(f"{size:,} waiting runs: added memory", ours, "megabytes", "MB", at_most(20)),
        Row(f"{size:,} waiting runs: processor", ours, "core_percent", "% of a core", at_most(1)),
    ]
    return Suite("waiting", rows, once=True)


def checkpoint(size: int) -> Suite:
    title, ours = f"checkpoint one edit among {size:,} files", probe("tools:checkpoint", size=size)
    row = Row(title, ours, "checkpoint", "ms", within(3), baseline=("status", "git status"))
    return Suite("checkpoint", [row], once=True)


def patch(size: int) -> Suite:
    title, ours = f"patch 3 nodes into a run of {size:,}", probe("stores:patch", size=size)
    row = Row(title, ours, "patch", "s", within(0.1), baseline=("start", "starting it"))
    return Suite("patch", [row], once=True)


def maps(size: int) -> Suite:
    ours, static = feature("map", size), feature("fan-out", size, "static fan-out")
    return Suite("map", [Row(f"map over {size:,} items", ours, "seconds", "s", within(1.5), (static,))])


def simulation(seeds: int) -> Suite:
    ours = probe("tools:simulation", seeds=seeds)
    return Suite("simulate", [Row("simulate 30 nodes", ours, "rate", "seeds/s", Target("at least", 20))])


def targets(quick: bool, folder: Path | None) -> list[Suite]:
    nodes, runs, large, huge = (20, 5, 100, 200) if quick else (1000, 300, 10_000, 100_000)
    return [
        scaling(huge),
        history(huge, 10 if quick else 100),
        workflows(folder, 0.1 if quick else 2),
        ticker(runs),
        trio(nodes, runs),
        values(nodes),
        records(nodes),
        reads(large),
        commands(10, large),
        waiting(large, 0.1 if quick else 10),
        checkpoint(large),
        patch(huge),
        maps(large),
        simulation(3 if quick else 40),
    ]
