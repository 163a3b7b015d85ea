"""Binding: which stored values a node, or a run's output, receives."""

from collections.abc import Callable, Iterable
from typing import Any

from msgspec import Struct

from perdure.graph.errors import BadValue, quote
from perdure.graph.facts import Error
from perdure.graph.plan import ANY_SUCCESS, Source
from perdure.graph.state import Node, State
from perdure.graph.states import SUCCEEDED, NodeState
from perdure.graph.values import Ref


class Part(Struct, array_like=True, gc=False):
    """One producer's ending, as it stood when it was bound."""

    node: str
    action: str
    state: NodeState
    result: Ref | None
    version: int = 1
    mapped: bool = False
    error: Error | None = None


class Bound(Struct, array_like=True, gc=False):
    form: str
    path: str
    parts: list[Part]
    value: Ref | None = None  # for the forms that name no node


def producers(state: State, source: Source, consumer: Node | None) -> list[Node]:
    if source.form == "node":
        return [state.nodes[source.nodes[0]]]
    nodes = [state.nodes[id] for id in source.nodes]
    if source.form == "first":
        for group in consumer.groups if consumer else ():
            if (
                group.parent
                and group.rule.name == ANY_SUCCESS
                and set(group.rule.parents) == set(source.nodes)
            ):
                return [state.nodes[group.parent]]
        return [min(nodes, key=lambda node: (node.state is not SUCCEEDED, node.version))]
    return [node for node in nodes if node.state is SUCCEEDED] if source.form == "successes" else nodes


def part(node: Node) -> Part:
    mapped = node.items is not None
    return Part(
        node.id, node.definition.action, node.state, node.result, node.result_version, mapped, node.error
    )


def bind(state: State, source: Source, nodes: Iterable[Node]) -> Bound:
    if source.form == "value":
        return Bound("value", "", [], Ref("", source.literal.decode()))
    if source.form == "input":
        return Bound("input", source.path, [], state.created.input)
    return Bound(source.form, source.path, [*map(part, nodes)])


def bind_output(state: State) -> Bound:
    if state.output is not None:
        return bind(state, state.output, producers(state, state.output, None))
    last = [node for node in state.nodes.values() if not node.dependants and node.map is None]
    return Bound("successes", "", [part(node) for node in last if node.state is SUCCEEDED])


def large_values(*bounds: Bound) -> list[str]:
    found = []
    for bound in bounds:
        if bound.value is not None and bound.value.text is None:
            found.append(bound.value.digest)
        for part in bound.parts:
            if part.result is not None and part.result.text is None:
                found.append(part.result.digest)
    return found


def assemble(bound: Bound, read: Callable[[Ref, str, Part | None], Any]) -> Any:
    """The value that a binding stands for. `read(ref, path, part)` gives a fresh copy of one part."""
    if bound.value is not None:
        return read(bound.value, bound.path, None)
    if bound.form == "outcomes":
        return {
            part.node: {
                "state": str(part.state),
                "result": part.result and read(part.result, "", part),
                "error": part.error
                and {
                    "type": part.error.type,
                    "message": part.error.message,
                    "traceback": part.error.traceback,
                },
            }
            for part in bound.parts
        }
    values = []
    for part in bound.parts:
        if part.result is None:
            raise BadValue("", f"node {quote(part.node)} is {part.state}, so it has no result")
        values.append(read(part.result, bound.path, part))
    if bound.form == "successes":
        return {part.node: value for part, value in zip(bound.parts, values, strict=True)}
    return values if bound.form == "all" else values[0]
