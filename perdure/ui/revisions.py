"""The difference between two revisions of a run: in its graph, and in what its nodes returned."""

import difflib
from typing import Any

from msgspec import Struct

from perdure.runtime import Client
from perdure.snapshot import NodeSnapshot
from perdure.ui.runs import Number
from perdure.ui.text import shown

SHOWN_NODES = 200
NODE_CHARACTERS = 10_000


class Pair(Struct):
    run: str
    old: Number
    new: Number


async def compare(client: Client, asked: Pair) -> dict[str, Any]:
    run = await client.get(asked.run)
    pair = sorted((asked.old, asked.new))
    graphs = [await run.graph(revision=revision) for revision in pair]
    before, after = [(await run.snapshot(revision=revision)).nodes for revision in pair]
    old, new = [{node["id"]: node for node in graph["nodes"]} for graph in graphs]
    patches = [
        {"at": event.at, **{name: event.data[name] for name in ("revision", "reason", "effects")}}
        async for event in run.events(follow=False)
        if event.kind == "patched"
    ]
    changes = {}
    for id in {**old, **after}:
        if id in old or id in new:
            if id not in old or id not in new:
                changes[id] = "added" if id in new else "removed"
            elif shown(old[id]) != shown(new[id]) or old[id] != new[id]:  # to Python, 1 equals true
                changes[id] = "changed"
        if id not in changes and id in before and after[id].revision != before[id].revision:
            changes[id] = "rerun"
    return {
        "patches": patches,
        "kept": sum(id in before and id not in changes for id in after),
        "touched": len(changes),
        "output": _diff(*(graph.get("output") for graph in graphs)),
        "nodes": [
            {
                "id": id,
                "change": change,
                "definition": _diff(old.get(id), new.get(id)),
                "before": _outcome(before.get(id)),
                "after": _outcome(after.get(id)),
            }
            for id, change in list(changes.items())[:SHOWN_NODES]
        ],
    }


def _diff(old: Any, new: Any) -> str:
    old_lines, new_lines = ([] if side is None else shown(side).split("\n") for side in (old, new))
    return "\n".join(list(difflib.unified_diff(old_lines, new_lines, lineterm="", n=8))[3:])


def _outcome(node: NodeSnapshot | None) -> dict[str, Any] | None:
    if node is None:
        return None
    if node.state == "SUCCEEDED":
        return {"state": node.state, "value": shown(node.result, NODE_CHARACTERS)}
    return {"state": node.state, "value": node.error and str(node.error)[:NODE_CHARACTERS]}
