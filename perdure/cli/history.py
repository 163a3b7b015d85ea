"""A run's facts, one to a line, with what each revision changed."""

import json
import sys
from argparse import Namespace
from typing import Any

from perdure.cli import output
from perdure.cli.loading import with_run
from perdure.events import Event
from perdure.graph.plan import Document
from perdure.graph.values import canonical
from perdure.handle import Run

# Bookkeeping that would crowd a line. --json has it.
_UNSAID = frozenset(
    {"node", "claim", "digest", "token", "uid", "actions", "checkpoints", "policy_version", "generation"}
    | {"result_version", "inputs", "nodes", "heirs", "schema", "effect", "group", "refiled"}
)
_USUAL = {"attempt": 1, "revision": 1, "by": "body"}
_VALUES = ("result", "value", "input")  # users' own, so shown as JSON, and even if empty
_BARE = ("state", "verdict", "status", "command")


def history(arguments: Namespace) -> int:
    with_run(arguments, lambda run: _diff(run, arguments) if arguments.diff else _facts(run, arguments))
    return output.FINE


async def _diff(run: Run, arguments: Namespace) -> None:
    old, new = arguments.diff
    changes = differences(await run.graph(revision=old), await run.graph(revision=new))
    lines = _difference_lines(changes) or [f"revisions {old} and {new} have the same graph"]
    output.report(arguments.json, changes, *lines)


async def _facts(run: Run, arguments: Namespace) -> None:
    """Printed as they are read, so that a long history begins at once and takes little memory."""
    graphs: dict[int, Document] = {}
    shown, second, clock = 0, None, ""
    async for event in run.events(arguments.after, follow=False):
        if arguments.node is not None and event.node != arguments.node:
            continue
        changes = None
        if event.kind == "patched":
            revision = event.data["revision"]
            old = graphs.get(revision - 1) or await run.graph(revision=revision - 1)
            graphs = {revision: await run.graph(revision=revision)}
            changes = differences(old, graphs[revision])
        if arguments.json:
            data = event.to_dict() if changes is None else {**event.to_dict(), "diff": changes}
            sys.stdout.write(f"{',' if shown else '['}\n{json.dumps(data)}")
        else:
            if second != (second := int(event.at)):
                clock = output.moment(second)
            output.show(f"{event.seq:>5}  {clock}  {event.kind:<12} {_account(event)}".rstrip())
            if changes:
                output.show(*(f"{'':7}{line}" for line in output.some(_difference_lines(changes))))
        if (shown := shown + 1) == arguments.limit:
            break
    if not shown and arguments.node is not None:
        await run.why(arguments.node)  # refuses a node that the run does not have
    if arguments.json:
        sys.stdout.write("\n]\n" if shown else "[]\n")


def _account(event: Event) -> str:
    data, words = event.data, [] if event.node is None else [event.node]
    for name, value in data.items():
        if name in _UNSAID or value is None:
            continue
        if name in _VALUES:
            words.append(f"{name}={output.brief(value)}")
        elif not value or _USUAL.get(name) == value:
            continue
        elif name in _BARE:
            words.append(value)
        elif name == "graph":
            words.append(f"{value['id']} ({output.count(len(value['nodes']), 'node')})")
        elif name == "error":
            words.append(output.brief(f"{value['type']}: {value['message']}", 200))
        elif name == "causes":
            words.append(
                output.names([f"{cause['code']} {cause.get('node', '')}".strip() for cause in value], 5)
            )
        elif name == "until":
            words.append(f"until {output.moment(min(value, 2.5e11))}")
        else:
            words.append(f"{name}={output.brief(value)}")
    return " ".join(words)


def differences(old: Document, new: Document) -> dict[str, Any]:
    """Added and removed definitions, and for the rest each field that differs, as a pair."""

    def fields(before: Document, after: Document) -> Document:
        pairs = {name: [before.get(name), after.get(name)] for name in {**before, **after} if name != "nodes"}
        return {name: pair for name, pair in pairs.items() if canonical(pair[0]) != canonical(pair[1])}

    before, after = ({node["id"]: node for node in graph["nodes"]} for graph in (old, new))
    kept = ((id, node) for id, node in after.items() if id in before)
    return {
        "added": [node for id, node in after.items() if id not in before],
        "removed": [node for id, node in before.items() if id not in after],
        "changed": {
            id: fields(before[id], node) for id, node in kept if canonical(before[id]) != canonical(node)
        },
        "graph": fields(old, new),
    }


def _difference_lines(changes: dict[str, Any]) -> list[str]:
    lines = [
        f"{sign} {node['id']} {output.brief({name: node[name] for name in node if name != 'id'}, 300)}"
        for sign, nodes in (("-", changes["removed"]), ("+", changes["added"]))
        for node in nodes
    ]
    for id, fields in (*changes["changed"].items(), ("(the graph)", changes["graph"])):
        for name, (before, after) in fields.items():
            lines.append(f"~ {id} {name}: {output.brief(before, 300)} -> {output.brief(after, 300)}")
    return lines
