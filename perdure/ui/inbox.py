"""All that waits for a person, in runs that are WAITING and in those whose other branches still run."""

from typing import Any, Literal

from msgspec import Struct

from perdure.graph.errors import NotFound, StoreError, StoreUnavailable
from perdure.graph.states import ENDED, NodeState
from perdure.handle import Run
from perdure.runtime import Client
from perdure.snapshot import Snapshot
from perdure.ui.text import clipped

PAGE_RUNS = 25  # each is replayed, so this bounds the cost of a request

# Causes that are found from the nodes instead, because a RUNNING run lists no causes.
_FROM_NODES = ("question", "choice", "needs_recovery", "open_effect", "budget")

Need = dict[str, Any]


class Page(Struct):
    state: Literal["WAITING", "RUNNING"]
    before: str | None = None


async def page(client: Client, asked: Page) -> dict[str, Any]:
    found = await client.list(state=asked.state, limit=PAGE_RUNS + 1, before=asked.before)
    entries = []
    for info in found[:PAGE_RUNS]:
        try:
            run = await client.get(info.id)
            waits = await needs(run, await run.snapshot(results=False), of_children=False)
        except NotFound:  # pruned meanwhile
            continue
        except StoreUnavailable:
            raise
        except StoreError as error:  # one damaged run must not hide the others
            waits = [{"kind": "unreadable", "message": str(error), "remedy": "perdure check"}]
        if waits:
            entries.append({"id": info.id, "graph": info.graph, "state": info.state, "needs": waits})
    return {"runs": entries, "next": found[PAGE_RUNS - 1].uid if found[PAGE_RUNS:] else None}


async def needs(run: Run, now: Snapshot, of_children: bool) -> list[Need]:
    found: list[Need] = [
        {
            "kind": "question",
            "node": question.node,
            "id": question.id,
            "prompt": clipped(question.prompt),
            "schema": question.schema,
            "deadline": question.deadline,
        }
        for question in now.questions
    ]
    found += [{"kind": "choice", "node": choice.node, "among": choice.among} for choice in now.choices]
    for id, node in now.nodes.items():
        if node.state is NodeState.NEEDS_RECOVERY:
            found.append(
                {"kind": "needs_recovery", "node": id, "reason": node.reason, "attempt": node.attempt}
            )
    for id in {effect.node: None for effect in now.open_effects}:
        if id not in now.nodes or now.nodes[id].state in ENDED:
            found.append({"kind": "open_effect", "node": id})
    overrun = [id for id, node in now.nodes.items() if node.state == "WAITING" and node.reason == "budget"]
    if overrun:
        message = await run.why(overrun[0])
        found.append({"kind": "budget", "node": overrun[0], "message": message, "budget": now.budget})
    covered = {need["node"] for need in found}
    for cause in now.waiting:
        if cause.run is not None:
            if of_children:
                found.append(
                    {"kind": "child", "node": cause.node, "run": cause.run, "message": cause.message}
                )
        elif cause.code not in _FROM_NODES or cause.node not in (*covered, *overrun):
            found.append(
                {"kind": cause.code, "node": cause.node, "message": cause.message, "remedy": cause.remedy}
            )
    return found
