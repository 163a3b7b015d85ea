"""A run as it stands, with every cause of its waiting and the command that would move it."""

import sys
import time
from argparse import Namespace
from collections import Counter
from collections.abc import Callable
from typing import Any

import anyio
import attrs
import msgspec

from perdure.cli import inside, output
from perdure.cli.loading import with_run
from perdure.cli.racing import first
from perdure.graph.errors import NoOutput, quote
from perdure.graph.explain import command
from perdure.graph.facts import Cause
from perdure.graph.states import NodeState, RunState
from perdure.handle import Run
from perdure.snapshot import NodeSnapshot, Snapshot

MOST_NODES = 40
MOST_OUTPUT_CHARACTERS = 4000
LEAST_PAUSE_SECONDS = 0.1

# In a large run these are listed, in this order, and the rest are only counted.
NOTABLE = ("FAILED", "NEEDS_RECOVERY", "MIGRATION_REQUIRED", "RUNNING", "WAITING", "TAINTED")


@attrs.define
class Report:
    snapshot: Snapshot
    output: Any = None
    remark: str = ""  # why it failed, or has no output
    unattended: bool = False  # it has work to do, and no living runtime owns it


def status(arguments: Namespace) -> int:
    said: list[str] = []

    def say(snapshot: Snapshot) -> None:
        if arguments.json:
            output.show_json(as_json(Report(snapshot), arguments.store))
        elif said != [line := f"{snapshot.state}: {tally(snapshot)}"]:
            output.show(line)
            said[:] = [line]
        sys.stdout.flush()

    async def look(run: Run) -> Report:
        if arguments.watch and sys.stderr.isatty() and not arguments.json:
            from perdure.cli.live import watch

            await watch(run)
        elif arguments.watch:
            await follow(run, say, results=arguments.json)
        return await take(run, results=arguments.json)

    report = with_run(arguments, look)
    print_report(report, arguments.store, arguments.json, arguments.all)
    return output.exit_code(report.snapshot.state)


def why(arguments: Namespace) -> int:
    words = output.with_store_in(with_run(arguments, lambda run: run.why(arguments.node)), arguments.store)
    return output.report(arguments.json, {"run": arguments.run, "node": arguments.node, "why": words}, words)


async def follow(run: Run, show: Callable[[Snapshot], None], results: bool = False) -> None:
    """Show the run as it moves, until it is not RUNNING. A large one is looked at less often."""

    async def look() -> None:
        while True:
            began = time.perf_counter()
            snapshot = await run.snapshot(results=results)
            if snapshot.state is RunState.RUNNING:
                show(snapshot)
            await anyio.sleep(max(LEAST_PAUSE_SECONDS, 10 * (time.perf_counter() - began)))
            await anext(run.events(after=snapshot.seq), None)

    await first(look, lambda: inside.at_rest(run))


async def take(run: Run, results: bool) -> Report:
    while True:
        report, header = Report(await run.snapshot(results=results)), await inside.header(run)
        if header.state is report.snapshot.state:
            break
    if header.state is RunState.SUCCEEDED:
        try:
            report.output = await inside.plain_output(run, header)
        except NoOutput as error:
            report.remark = str(error)
    elif header.state is RunState.FAILED and header.outcome is not None:
        report.remark = header.outcome.message
    elif header.state is RunState.RUNNING:
        report.unattended = await inside.is_unattended(run, header)
    return report


def print_report(report: Report, store: str, json: bool, every_node: bool = False) -> None:
    if json:
        output.show_json(as_json(report, store))
        return
    snapshot = report.snapshot
    output.show(headline(snapshot), tally(snapshot), *spending(snapshot), "")
    shown = list(snapshot.nodes.items()) if every_node else selection(snapshot, MOST_NODES)
    output.show(*output.table(("", id, node.action, node.state, detail(node)) for id, node in shown))
    if left_out := len(snapshot.nodes) - len(shown):
        every = output.with_store(command("status", snapshot.id, options="--all"), store)
        output.show(f"  {left_out:,}{' more' if shown else ''} nodes: {output.pastable(every)}")
    if snapshot.children:
        output.show("", f"child runs: {output.names(snapshot.children)}")
    output.show(*_needs(snapshot, store))
    if report.unattended:
        remedy = output.with_store(command("worker", options="--app APP"), store)
        output.show("", "no runtime is driving it now", f"  {output.pastable(remedy)}")
    if report.remark:
        output.show("", output.clip(report.remark, MOST_OUTPUT_CHARACTERS))
    elif snapshot.state is RunState.SUCCEEDED:
        output.show("", *_output(report.output))


def as_json(report: Report, store: str) -> dict[str, Any]:
    waiting = [_for_store(cause, store) for cause in report.snapshot.waiting]
    data = attrs.evolve(report.snapshot, waiting=waiting).to_dict()
    return {**data, "output": report.output, "remark": report.remark or None}


def headline(snapshot: Snapshot) -> str:
    pair = f"revision {snapshot.revision}, generation {snapshot.generation}"
    return f"run {snapshot.id} is {snapshot.state} (graph {snapshot.graph}, {pair})"


def tally(snapshot: Snapshot) -> str:
    counts = Counter(node.state for node in snapshot.nodes.values())
    parts = [f"{counts[state]:,} {state.lower()}" for state in NodeState if state in counts]
    return f"{output.count(len(snapshot.nodes), 'node')}: {', '.join(parts)}"


def spending(snapshot: Snapshot) -> list[str]:
    amounts = [
        f"{name} {snapshot.spent.get(name, 0):,.12g}"
        + (f" of {snapshot.budget[name]:,.12g}" if name in snapshot.budget else "")
        for name in {**snapshot.budget, **snapshot.spent}
    ]
    return [f"spent: {', '.join(amounts)}"] if amounts else []


def selection(snapshot: Snapshot, most: int) -> list[tuple[str, NodeSnapshot]]:
    if len(snapshot.nodes) <= most:
        return list(snapshot.nodes.items())
    notable = [pair for pair in snapshot.nodes.items() if pair[1].state in NOTABLE]
    return sorted(notable, key=lambda pair: NOTABLE.index(pair[1].state))[:most]


def detail(node: NodeSnapshot) -> str:
    attempt = f"attempt {node.attempt}" if node.attempt > 1 else None
    error = output.clip(str(node.error), 100) if node.error else None
    return ", ".join(filter(None, [attempt, None if node.reason == "error" else node.reason, error]))


def _for_store(cause: Cause, store: str) -> Cause:
    message, remedy = output.with_store_in(cause.message, store), output.with_store(cause.remedy, store)
    return msgspec.structs.replace(cause, message=message, remedy=remedy)


def _needs(snapshot: Snapshot, store: str) -> list[str]:
    """Each cause with its remedy. A question can be answered while the run is still RUNNING."""
    asked = {
        f"{command('answer', snapshot.id, question.id)} JSON": question for question in snapshot.questions
    }
    named = {cause.remedy for cause in snapshot.waiting}
    early = [
        Cause("question", f"node {quote(question.node)} asks {quote(question.prompt)}", remedy, question.node)
        for remedy, question in asked.items()
        if remedy not in named
    ]
    lines = []
    for cause in (*snapshot.waiting, *early):
        shown = _for_store(cause, store)
        lines += ["", f"{cause.code}: {shown.message}"]
        if question := asked.get(cause.remedy):
            if len(question.prompt) > 200 or "\n" in question.prompt:  # a message holds only its beginning
                lines += [f"  | {line}" for line in question.prompt.expandtabs().splitlines()]
            deadline = f", by {output.moment(min(question.deadline, 2.5e11))}" if question.deadline else ""
            lines.append(f"  the answer must fit {output.brief(question.schema, 1000)}{deadline}")
        elif "--not-performed" in cause.remedy:
            lines.append(
                "  first find out whether each effect happened; if one did, give --performed KEY=JSON"
            )
        lines.append(f"  {output.pastable(shown.remedy)}")
    if not snapshot.waiting and snapshot.state is not RunState.RUNNING:
        for effect in snapshot.open_effects:
            look = output.pastable(output.with_store(command("audit", snapshot.id, effect.node), store))
            doubt = f"nobody knows whether the effect {quote(effect.key)} of {quote(effect.node)} happened"
            lines += ["", f"open_effect: {doubt}", f"  {look}"]
    return lines


def _output(value: Any) -> list[str]:
    if isinstance(value, str) and "\n" in value:
        text = value.expandtabs()
        lines = ["output:", *(f"  {line}" for line in text[:MOST_OUTPUT_CHARACTERS].splitlines())]
    else:
        text = output.brief(value, MOST_OUTPUT_CHARACTERS + 4)
        lines = [f"output: {text[:MOST_OUTPUT_CHARACTERS]}"]
    return lines + ["(the output is cut short here; --json has all of it)"] * (
        len(text) > MOST_OUTPUT_CHARACTERS
    )
