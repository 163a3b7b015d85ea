"""JSON Schemas of the graph and patch documents, specialised to an app's actions.

They keep to what structured output can follow: an object at the root, closed objects, `anyOf` and local
references. What only the whole graph can show, such as a cycle or an unknown id, is left to validation.
"""

import inspect
import re
from typing import Any

from perdure.actors.action import Action
from perdure.actors.conversion import Codec
from perdure.actors.registry import Registry
from perdure.graph.conditions import ORDERINGS
from perdure.graph.document import REASONS
from perdure.graph.plan import ALL_SUCCESS, ALL_TERMINAL, ANY_SUCCESS, PREDICATE
from perdure.graph.states import ENDED
from perdure.graph.values import decode, encode

Schema = dict[str, Any]

_DEFINED = "#/$defs/"
_TEXT, _FLAG, _WHOLE = ({"type": name} for name in ("string", "boolean", "integer"))


def document_schema(registry: Registry, patch: bool) -> Schema:
    definitions = _shared()
    actions = [action for name, action in registry.actions.items() if not registry.specs[name].fault]
    nodes = [node for action in actions for node in _nodes(action, definitions)]
    definitions["node"] = {"anyOf": nodes} if nodes else {"not": {}}
    schema = {"$schema": "https://json-schema.org/draft/2020-12/schema", **(_patch() if patch else _graph())}
    copy: Schema = decode(encode({**schema, "$defs": definitions}))  # the caller's own, with no shared parts
    return copy


def _object(required: Schema, optional: Schema | None = None, about: str = "") -> Schema:
    return {
        **({"description": about} if about else {}),
        "type": "object",
        "properties": {**required, **(optional or {})},
        "required": list(required),
        "additionalProperties": False,
    }


def _list(item: Schema) -> Schema:
    return {"type": "array", "items": item, "minItems": 1}


def _among(*names: str) -> Schema:
    return {"type": "string", "enum": list(names)}


def _ref(name: str) -> Schema:
    return {"$ref": f"{_DEFINED}{name}"}


def _graph() -> Schema:
    output = {"anyOf": [_ref("reference"), _object({"value": {}}), {"type": "null"}]}
    return _object(
        {"id": _ref("id"), "nodes": _list(_ref("node"))},
        {"output": output, "fail_fast": _FLAG, "constrained": _FLAG},
        "A graph without cycles. A node waits for every node that it names; all others run in parallel.",
    )


def _patch() -> Schema:
    nodes = _list(_ref("node"))
    operations = [
        _object({"op": _among("add"), "nodes": nodes}, about="Add nodes with new ids."),
        _object({"op": _among("update"), "nodes": nodes}, about="Give existing ids new definitions."),
        _object({"op": _among("remove"), "node": _TEXT}, about="Remove a node that no other names."),
        _object({"op": _among("rerun"), "node": _TEXT}, about="Run a node and its descendants again."),
        _object(
            {"op": _among("replace"), "node": _TEXT, "exit": _TEXT, "nodes": nodes},
            about="Put nodes in the place of one. All that named it then name exit, one of the new nodes.",
        ),
    ]
    return _object(
        {"base_revision": _WHOLE, "expected_generation": _WHOLE, "ops": _list({"anyOf": operations})},
        {"reason": _TEXT},
        "A change to a running graph. Finished nodes that it does not touch are kept.",
    )


def _shared() -> dict[str, Schema]:
    ids, path = _list(_TEXT), {**_TEXT, "description": 'A part of the result, such as "items.0".'}
    references = [
        _object({"node": _TEXT}, {"path": path}, "The result of a node."),
        _object({"input": _TEXT}, about='Part of the run\'s input, such as "a.b"; "" is all of it.'),
        _object({"all": ids}, about="A list of these nodes' results."),
        _object({"first": ids}, about="The result of the first of these to succeed."),
        _object({"successes": ids}, about="{id: result} of those that succeeded, once all have ended."),
        _object({"outcomes": ids}, about="{id: {state, result, error}}, once all have ended."),
    ]
    groups = [
        {**_TEXT, "description": "The id of a node that must succeed."},
        _object({"rule": _among(ALL_SUCCESS, ALL_TERMINAL), "nodes": ids}),
        _object({"rule": _among(ANY_SUCCESS), "nodes": ids}, {"cancel_rest": _FLAG, "choose": _FLAG}),
        _object({"rule": _among(PREDICATE), "when": _ref("condition")}),
    ]
    compared: list[tuple[tuple[str, ...], Schema]] = [
        (("==", "!="), {}),
        (tuple(ORDERINGS), {"type": ["number", "string"]}),
        (("in",), {"anyOf": [{"type": "array", "items": {}}, _TEXT]}),
    ]
    parts = _list(_ref("condition"))
    conditions = [
        *(
            _object({"node": _TEXT, "op": _among(*ops), "value": value}, {"path": path})
            for ops, value in compared
        ),
        _object({"node": _TEXT, "state": _list(_among(*sorted(map(str, ENDED))))}),
        _object({"node": _TEXT, "reason": _list(_among(*REASONS))}),
        _object({"all": parts}),
        _object({"any": parts}),
        _object({"at_least": {**_WHOLE, "minimum": 1}, "of": parts}),
        _object({"not": _ref("condition")}),
    ]
    return {
        "id": {**_TEXT, "pattern": r"^[^\[\x00-\x1f]+$"},
        "reference": {"anyOf": references},
        "after": {"type": "array", "items": {"anyOf": groups}},
        "condition": {"anyOf": conditions},
    }


def _nodes(action: Action[..., Any], definitions: dict[str, Schema]) -> list[Schema]:
    """The action's plain form, and a map over each of its parameters."""
    signature = action.signature
    types = {name: _adopt(codec, definitions) for name, codec in signature.codecs.items()}
    others = None if signature.others is None else _adopt(signature.others, definitions)
    maps = {name: _object({name: _source({"type": "array", "items": item})}) for name, item in types.items()}
    options = {"after": _ref("after"), "priority": _WHOLE, "on_false": _among("skip", "fail")}
    options["optional"] = {**_FLAG, "enum": [False]} if action.kind == "synthesize" else _FLAG

    def node(about: str, mapped: str | None = None, for_each: Schema | None = None) -> Schema:
        sources = {name: _source(schema) for name, schema in types.items() if name != mapped}
        needed = {name: sources.pop(name) for name in list(sources) if signature.required[name]}
        inputs = _object(needed, sources)
        if others is not None:
            inputs["additionalProperties"] = _source(others)
        required = {"id": _ref("id"), "action": _among(action.name)}
        required |= {"for_each": for_each} if for_each else {}
        if needed:
            return _object({**required, "inputs": inputs}, options, about)
        return _object(required, {"inputs": inputs, **options}, about)

    plain = node(_describe(action))
    if action.kind == "finalize":
        return [plain]
    about = f"Runs {action.name} once for each item of a list, and gives the list of results."
    forms = [plain, *(node(about, name, for_each) for name, for_each in maps.items())]
    if others is not None:
        one = {"type": "object", "minProperties": 1, "maxProperties": 1}
        forms.append(
            node(about, None, {**one, "additionalProperties": _source({"type": "array", "items": others})})
        )
    return forms


def _source(literal: Schema) -> Schema:
    return {"anyOf": [_object({"value": literal}), _ref("reference")]}


def _describe(action: Action[..., Any]) -> str:
    """A planner needs the shape of a result in order to write a path into it."""
    summary = inspect.cleandoc(action.function.__doc__ or "") if inspect.isroutine(action.function) else ""
    result = action.signature.result.schema()
    parts = [
        " ".join(summary.split("\n\n")[0].split()),
        f"Kind: {action.kind}." if action.kind else "",
        f"Needs the capabilities {', '.join(action.capabilities)}." if action.capabilities else "",
        f"Returns {encode(result).decode()}" if result else "",
    ]
    return " ".join(filter(None, parts))


def _adopt(codec: Codec, definitions: dict[str, Schema]) -> Schema:
    """A type's schema, with its own definitions moved among the document's, under names that are free."""
    schema = dict(codec.schema())
    own = schema.pop("$defs", {})
    names = {
        name: f"type{len(definitions) + n}_{re.sub(r'[^A-Za-z0-9]+', '_', name)}"
        for n, name in enumerate(own)
    }
    references = {f"{_DEFINED}{old}": f"{_DEFINED}{new}" for old, new in names.items()}

    def moved(part: Any) -> Any:
        if isinstance(part, dict):
            return {key: moved(value) for key, value in part.items()}
        if isinstance(part, list):
            return [*map(moved, part)]
        return references.get(part, part) if isinstance(part, str) else part

    definitions.update({names[name]: moved(part) for name, part in own.items()})
    result: Schema = moved(schema)
    return result
