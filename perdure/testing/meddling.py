"""Random commands against a live run: patches, rollbacks, skips, cancels and freezes."""

import contextlib
import random
from typing import TYPE_CHECKING

import anyio

from perdure.graph.errors import StoreError
from perdure.graph.plan import Document
from perdure.upkeep import UnsoundStore

if TYPE_CHECKING:
    from perdure.testing.simulation import Simulation

COMMANDS = ("patch", "rollback", "skip", "cancel", "freeze")


async def meddle(simulation: "Simulation", kind: str, id: str) -> None:
    dice, command = simulation.dice, simulation.person.command
    await anyio.sleep(dice.seconds(0.0001, 0.5))
    if kind == "freeze":
        await _freeze(simulation)
        return
    with contextlib.suppress(StoreError):
        run = await simulation.reach(id)
        snapshot = await simulation.observe(run)
        node = dice.choice(list(snapshot.nodes))
        effects = dice.choice((None, "reuse", "reuse", "compensate", "repeat"))
        if kind == "patch":
            graph = await run.graph()
            pair = {"base_revision": snapshot.revision, "expected_generation": snapshot.generation}
            ops = [
                _operation(dice, graph, f"+{snapshot.revision}.{n}") for n in range(dice.choice((1, 1, 2)))
            ]
            await anyio.sleep(dice.choice((0, dice.seconds(0.001, 1))))  # as a planner would take
            await command(run, "patch", {"ops": ops, **pair}, effects)
        else:
            await command(run, kind, *{"rollback": (node, effects), "skip": (node,), "cancel": ()}[kind])


async def _freeze(simulation: "Simulation") -> None:
    simulation.note("person", "freeze")
    with contextlib.suppress(StoreError):
        await (await simulation.any_host()).api.freeze()
    while True:
        await anyio.sleep(simulation.dice.seconds(0.001, 10))
        simulation.note("person", "unfreeze")
        try:
            await (await simulation.any_host()).api.unfreeze()
        except UnsoundStore:
            simulation.stop()  # the last check says why
        except StoreError:
            continue
        return


def _operation(dice: random.Random, graph: Document, suffix: str) -> Document:
    """Made of copies of the graph's own nodes, so it fits any app. Some are invalid, and must be refused."""
    node, other = dice.choice(graph["nodes"]), dice.choice(graph["nodes"])["id"]
    id, after = node["id"], node.get("after", [])
    first, last = f"{id[-200:]}{suffix}a", f"{id[-200:]}{suffix}b"
    kind = dice.choice(("add", "update", "rewire", "remove", "rerun", "replace", "replace"))
    if kind == "add":
        return {"op": "add", "nodes": [{**node, "id": last, "after": [*after, other]}]}
    if kind == "update":
        return {"op": "update", "nodes": [{**node, "priority": node.get("priority", 0) + 1}]}
    if kind == "rewire":
        return {"op": "update", "nodes": [{**node, "after": dice.choice(([], [other], [*after, other]))}]}
    if kind == "replace":
        exit = dice.choice((id, last))
        nodes = [{**node, "id": first}, {**node, "id": exit, "after": [*after, first]}]
        return {"op": "replace", "node": id, "exit": exit, "nodes": nodes}
    return {"op": kind, "node": id}
