"""The list of runs, and what the page draws of one run."""

import time
from typing import Annotated, Any

from msgspec import Meta, Struct

from perdure.events import Event
from perdure.runtime import Client
from perdure.ui.inbox import needs

PAGE_RUNS = 50

Number = Annotated[int, Meta(ge=0, lt=1 << 62)]

_OUTCOMES = {
    "claimed": "RUNNING",
    "erred": "FAILED",
    "interrupted": "INTERRUPTED",
    "suspended": "SUSPENDED",
    "expanded": "EXPANDED",
}


class Page(Struct):
    state: str | None = None
    before: str | None = None


class Since(Struct):
    run: str
    after: Number = 0  # the last fact that the page has seen


async def page(client: Client, asked: Page) -> dict[str, Any]:
    found = await client.list(state=asked.state, limit=PAGE_RUNS + 1, before=asked.before)
    return {"runs": found[:PAGE_RUNS], "next": found[PAGE_RUNS - 1].uid if found[PAGE_RUNS:] else None}


async def overview(client: Client, asked: Since) -> dict[str, Any] | None:
    """None if nothing has happened, which is found without replaying the run."""
    run = await client.get(asked.run)
    if asked.after and await anext(run.events(asked.after, follow=False), None) is None:
        return None
    now = await run.snapshot(results=False)
    place = {id: index for index, id in enumerate(now.nodes)}
    return {
        "id": now.id,
        "graph": now.graph,
        "state": now.state,
        "revision": now.revision,
        "seq": now.seq,
        "budget": now.budget,
        "spent": now.spent,
        "children": now.children,
        "needs": await needs(run, now, of_children=True),
        "nodes": [
            (id, node.state, node.action, node.reason, [place[parent] for parent in node.parents])
            for id, node in now.nodes.items()
        ],
    }


def outcomes(event: Event) -> list[tuple[str, str]]:
    """(node, outcome) for each node whose body this fact starts, or stops if it was running."""
    if event.kind == "patched":
        return [(node, "DISPLACED") for node in (*event.data["reset"], *event.data["removed"])]
    if event.node is None:
        return []
    if event.kind in ("ended", "halted"):
        return [(event.node, event.data["state"])]
    return [(event.node, _OUTCOMES[event.kind])] if event.kind in _OUTCOMES else []


async def attempts(client: Client, asked: Since) -> dict[str, Any]:
    run, seq = await client.get(asked.run), asked.after
    marks = []
    async for event in run.events(seq, follow=False):
        marks += [(node, outcome, event.at, event.attempt) for node, outcome in outcomes(event)]
        seq = event.seq
    return {"marks": marks, "seq": seq, "now": time.time()}
