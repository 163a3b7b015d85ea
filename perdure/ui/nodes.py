"""One node in full: why it is as it is, what it was given, and what each entry of its body did."""

from typing import Any

from msgspec import Struct

from perdure.audit import Audit, EffectRecord
from perdure.events import Event
from perdure.graph.errors import BadValue
from perdure.graph.values import pick
from perdure.runtime import Client
from perdure.ui.runs import outcomes
from perdure.ui.text import clipped, shown

SHOWN_ROWS = 100
ROW_CHARACTERS = 10_000


class Place(Struct):
    run: str
    node: str


class Story:
    """What a run's facts say of one node. A map's item has the definition and the bindings of its map."""

    def __init__(self, id: str) -> None:
        self.id = id
        self.map, _, index = id.partition("[")
        self.index = int(index[:-1]) if index else None
        self.entries: list[dict[str, Any]] = []
        self.ending: dict[str, Any] = {}
        self.chunks: list[Any] = []
        self.has_records = False  # or may have inherited some, through a patch
        self._input: Any = None
        self._items: list[Any] = []
        self._bound: dict[str, dict[str, int]] = {}  # parameter: producer: the number of its ending
        self._endings: dict[int, Event] = {}

    def read(self, event: Event) -> None:
        if event.kind == "patched" or (event.node == self.id and event.kind in ("stepped", "intended")):
            self.has_records = True
        if event.kind == "created":
            self._input = event.data["input"]
        elif event.kind == "ended":
            self._endings[event.seq] = event
        elif event.kind == "claimed" and event.node == self.map:
            self._bound = event.data["inputs"] or self._bound  # the claim that gathers a map binds nothing
        elif event.kind == "expanded" and event.node == self.map:
            self._items = event.data["items"]
        elif event.kind == "chunk" and event.node == self.id:
            self.chunks.append(event.chunk)
        elif event.kind == "patched" and self.map in (reset := event.data["reset"]):
            only_items = any(id.startswith(f"{self.map}[") for id in reset)
            self._bound = self._bound if only_items else {}
        for node, outcome in outcomes(event):
            if node == self.id:
                self._moved(event, outcome)

    def _moved(self, event: Event, outcome: str) -> None:
        data = event.data
        self.ending = data if event.kind == "ended" else {}
        if outcome in ("RUNNING", "DISPLACED"):
            self.chunks = []
        if outcome == "RUNNING":
            begun = {"attempt": event.attempt, "revision": data["revision"], "start": event.at}
            self.entries.append({**begun, "outcome": outcome})
        elif self.entries and self.entries[-1]["outcome"] == "RUNNING":
            result = shown(data["result"], ROW_CHARACTERS) if outcome == "SUCCEEDED" else None
            error = _error(data.get("error"))
            self.entries[-1].update(outcome=outcome, end=event.at, error=error, result=result)

    def inputs(self, definition: dict[str, Any]) -> list[dict[str, Any]]:
        """Each parameter's source, with the values that the last claim bound to it."""
        mapped, rows = definition.get("for_each", {}), []
        for name, source in {**mapped, **definition.get("inputs", {})}.items():
            value: str | None
            if name in mapped and self.index is not None:
                origin, value = f"item {self.index}", shown(self._items[self.index])
            else:
                origin, value = _origin(source), self._value(source, self._bound.get(name))
            rows.append({"name": name, "origin": origin, "value": value})
        return rows

    def _value(self, source: dict[str, Any], producers: dict[str, int] | None) -> str | None:
        try:
            if "value" in source:
                return shown(source["value"])
            if "input" in source:
                return shown(pick(self._input, source["input"]))
            if producers is None:
                return None
            ends = {id: self._endings[seq].data for id, seq in producers.items()}
            if "outcomes" in source:
                fields = ("state", "result", "error")
                return shown({id: {name: end[name] for name in fields} for id, end in ends.items()})
            results = {id: end["result"] for id, end in ends.items()}
            if "all" in source:
                return shown([results[id] for id in source["all"]])
            if "successes" in source:
                return shown(results)
            return shown(pick(next(iter(results.values())), source.get("path", "")))
        except BadValue as error:
            return f"({error})"


async def details(client: Client, asked: Place) -> dict[str, Any]:
    run = await client.get(asked.run)
    why = await run.why(asked.node)
    story = Story(asked.node)
    async for event in run.events(follow=False):
        story.read(event)
    definition = {node["id"]: node for node in (await run.graph())["nodes"]}.get(story.map, {})
    ending = story.ending
    streamed = "".join(chunk if isinstance(chunk, str) else f"{shown(chunk)}\n" for chunk in story.chunks)
    record = await run.audit(asked.node) if story.has_records else Audit(asked.node, None, None)
    return {
        "why": why,
        "inputs": story.inputs(definition),
        "result": shown(ending["result"]) if ending.get("state") == "SUCCEEDED" else None,
        "error": _error(ending.get("error")),
        "streamed": clipped(streamed),
        "entries": story.entries[-SHOWN_ROWS:],
        "effects": [_effect(effect) for effect in (*record.receipts, *record.open_effects)],
        "steps": [(step.key, shown(step.result, ROW_CHARACTERS)) for step in record.steps[-SHOWN_ROWS:]],
        "definition": shown(definition),
    }


async def audit(client: Client, asked: Place) -> dict[str, Any]:
    run = await client.get(asked.run)
    record = await run.audit(asked.node)
    return {
        "halted": record.state == "NEEDS_RECOVERY",
        "why": await run.why(asked.node) if record.state else None,
        "receipts": [_effect(effect) for effect in record.receipts],
        "open": [_effect(effect) for effect in record.open_effects],
        "checkpoints": record.checkpoints,
        "changes": record.changes,
        "diff": clipped(record.diff),
        "performed_again": record.performed_again,
    }


def _origin(source: dict[str, Any]) -> str:
    if "value" in source:
        return "a literal"
    if "input" in source:
        return f"the run's input{' at ' if source['input'] else ''}{source['input']}"
    if "node" in source:
        return f"{source['node']}{' at ' if 'path' in source else ''}{source.get('path', '')}"
    [(form, ids)] = source.items()
    return f"{form} of {', '.join(ids) if len(ids) <= 4 else f'{len(ids):,} nodes'}"


def _error(error: dict[str, str] | None) -> dict[str, str] | None:
    return error and {name: clipped(text, ROW_CHARACTERS) for name, text in error.items()}


def _effect(effect: EffectRecord) -> dict[str, Any]:
    given = [*effect.arguments, *([effect.keywords] if effect.keywords else [])]
    return {
        "key": effect.key,
        "tool": effect.tool,
        "status": effect.status,
        "arguments": shown(given, ROW_CHARACTERS) if given else None,
        "result": shown(effect.result, ROW_CHARACTERS) if effect.status == "done" else None,
        "error": effect.error and clipped(str(effect.error), ROW_CHARACTERS),
    }
