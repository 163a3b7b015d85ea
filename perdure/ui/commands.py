"""What a person can do from the page. Values arrive as the JSON text that was typed."""

from typing import Any

from msgspec import Struct

from perdure.files import parse_json
from perdure.graph.errors import EffectsInTheWay, NotPerformed, TooLate, UsageError, quote
from perdure.graph.plan import Document
from perdure.handle import Run
from perdure.runtime import Client
from perdure.ui.text import shown


class Command(Struct, forbid_unknown_fields=True):
    run: str


class Answer(Command):
    question: str
    json: str


class Skip(Command):
    node: str


class Choose(Command):
    node: str
    parent: str


class Resolve(Command):
    node: str
    how: str
    result: str = "null"
    performed: list[tuple[str, str | None]] = []  # a key with its result, or with None if it did not happen


class Resume(Command):
    budget: dict[str, float] | None = None


class Seen(Struct):
    """What the person agreed to. If a new dry run differs, nothing is done."""

    revision: int
    generation: int
    effects: list[tuple[str, str]]
    patch: str


class Revise(Command):
    node: str | None = None  # to roll back; without one, the repairer's proposal is meant
    effects: str | None = None
    seen: Seen | None = None


async def answer(client: Client, asked: Answer) -> None:
    await (await client.get(asked.run)).answer(asked.question, parse_json(asked.json, "answer"))


async def choose(client: Client, asked: Choose) -> None:
    await (await client.get(asked.run)).choose(asked.node, asked.parent)


async def skip(client: Client, asked: Skip) -> None:
    await (await client.get(asked.run)).skip(asked.node)


async def cancel(client: Client, asked: Command) -> None:
    await (await client.get(asked.run)).cancel()


async def resume(client: Client, asked: Resume) -> None:
    await (await client.get(asked.run)).resume(asked.budget)


async def resolve(client: Client, asked: Resolve) -> None:
    result = parse_json(asked.result, "result")
    performed = {
        key: NotPerformed if text is None else parse_json(text, f"the result of {quote(key)}")
        for key, text in asked.performed
    }
    await (await client.get(asked.run)).resolve(asked.node, asked.how, result=result, performed=performed)


async def preview(client: Client, asked: Revise) -> dict[str, Any]:
    run = await client.get(asked.run)
    document = await _patch(run, asked.node)
    try:
        change, refusal = await run.patch(document, asked.effects, dry_run=True), None
    except EffectsInTheWay as error:
        change, refusal = await run.patch(document, dry_run=True), str(error)
    lists = ("added", "removed", "rerun", "cancelled", "performed_again", "taken_back")
    return {
        **{name: getattr(change, name) for name in lists},
        "kept": len(change.kept),
        "refusal": refusal,
        "seen": Seen(change.revision, change.generation, change.effects, shown(document["ops"])),
    }


async def revise(client: Client, asked: Revise) -> None:
    if asked.seen is None:
        raise UsageError("a rollback or a proposal needs `seen`, from its dry run")
    run = await client.get(asked.run)
    document = await _patch(run, asked.node)
    change = await run.patch(document, dry_run=True)
    if asked.seen != Seen(change.revision, change.generation, change.effects, shown(document["ops"])):
        raise TooLate("the run has moved since that dry run, so nothing was done; check the new one")
    await run.patch(document, asked.effects)


async def _patch(run: Run, node: str | None) -> Document:
    """A rollback is sent as a patch, whose revision and generation make a second click harmless."""
    if node is not None:
        now = await run.snapshot(results=False)
        pair = {"base_revision": now.revision, "expected_generation": now.generation}
        return {**pair, "reason": f"roll back {node}", "ops": [{"op": "rerun", "node": node}]}
    if (proposal := await run.proposal()) is None:
        raise TooLate(f"run {quote(run.id)} has no proposal that waits for a person")
    return proposal
