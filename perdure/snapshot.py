"""A run at one moment."""

from collections.abc import Iterator
from typing import Any

import attrs
import msgspec

from perdure.graph import explain
from perdure.graph.commands import is_open
from perdure.graph.errors import quote
from perdure.graph.facts import OPEN, Cause, Error
from perdure.graph.state import Node, State
from perdure.graph.states import NodeState, RunState
from perdure.graph.values import Blobs, decode

_MARKS = {"SUCCEEDED": "x", "RUNNING": ">", "PENDING": " ", "SKIPPED": "-", "CANCELLED": "-", "FAILED": "!"}


@attrs.define
class NodeSnapshot:
    state: NodeState
    reason: str | None
    attempt: int  # 0 until it has been claimed
    result: Any  # as JSON data
    error: Error | None
    action: str
    parents: tuple[str, ...]
    revision: int  # in which its present execution began


@attrs.frozen
class Question:
    id: str
    node: str
    prompt: str
    schema: dict[str, Any]
    deadline: float | None


@attrs.frozen
class Choice:
    node: str
    among: list[str]  # the parents that succeeded


@attrs.frozen
class OpenEffect:
    node: str
    key: str
    tool: str


@attrs.define
class Snapshot:
    id: str
    graph: str
    state: RunState
    revision: int
    generation: int
    seq: int  # of the last fact; pass it to `events(after=)` to go on from here
    waiting: list[Cause]
    questions: list[Question]
    choices: list[Choice]
    open_effects: list[OpenEffect]
    budget: dict[str, float]
    spent: dict[str, float]
    children: list[str]
    nodes: dict[str, NodeSnapshot] = attrs.field(repr=lambda nodes: f"<{len(nodes)} nodes>")

    def checklist(self) -> str:
        """A to-do list, one line for each node and then one for each thing that a person could do."""
        done = sum(node.state is NodeState.SUCCEEDED for node in self.nodes.values())
        lines = [f"{quote(self.id)} is {self.state}: {done} of {len(self.nodes)} done"]
        for id, node in self.nodes.items():
            plain = node.state in (NodeState.SUCCEEDED, NodeState.PENDING)
            details = [node.state, node.reason, quote(node.error) if node.error else None]
            note = "" if plain else f" ({', '.join(filter(None, details))})"
            lines.append(f"[{_MARKS.get(node.state, '?')}] {id if id.isprintable() else quote(id)}{note}")
        return "\n".join([*lines, *(f"waiting: {cause}" for cause in self.waiting)])

    def to_dict(self) -> dict[str, Any]:
        plain: dict[str, Any] = msgspec.to_builtins(self)
        return plain


def capture(state: State, results: bool) -> tuple[Snapshot, dict[str, str]]:
    """The snapshot, and the digests of the large results that it still lacks, by node."""
    nodes, lacking = {}, {}
    for node in _in_order(state):
        result = node.result if results else None
        if result is not None and result.text is None:
            lacking[node.id] = result.digest
        value = decode(result.text) if result is not None and result.text is not None else None
        definition = node.definition
        parents = node.map.definition.parents if node.map else definition.parents
        nodes[node.id] = NodeSnapshot(
            node.state,
            node.reason,
            node.attempt,
            value,
            node.error,
            definition.action,
            parents,
            node.revision,
        )
    questions = [
        Question(id, question.node, question.prompt, question.schema, question.until)
        for id, question in state.questions.items()
        if is_open(state, question)
    ]
    effects = state.effects.values()
    snapshot = Snapshot(
        *(state.id, state.plan.id, state.status, state.revision, state.generation, state.head),
        waiting=list(explain.waiting(state)),
        questions=questions,
        choices=[
            Choice(node.id, among) for node in state.nodes.values() for among in explain.choices(state, node)
        ],
        open_effects=[
            OpenEffect(e.node, e.key, e.tool) for e in effects if e.status == OPEN and e.child is None
        ],
        budget=dict(state.budget),
        spent=dict(state.spent),
        children=[effect.child for effect in effects if effect.child is not None and effect.status != "void"],
        nodes=nodes,
    )
    return snapshot, lacking


def complete(snapshot: Snapshot, lacking: dict[str, str], blobs: Blobs) -> None:
    for id, digest in lacking.items():
        snapshot.nodes[id].result = decode(blobs[digest])


def _in_order(state: State) -> Iterator[Node]:
    for node in state.nodes.values():
        if node.map is None:
            yield node
            yield from node.items or ()
