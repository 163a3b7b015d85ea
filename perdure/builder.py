"""The Graph builder. It only writes the graph document; `validate` judges it."""

import contextlib
import copy
from collections.abc import Iterable, Mapping
from typing import Any, NoReturn

from perdure.actors.action import Action, Binding
from perdure.graph.errors import BadValue, UsageError, quote
from perdure.graph.plan import ALL_SUCCESS, ALL_TERMINAL, ANY_SUCCESS, PREDICATE, Document
from perdure.graph.values import decode, encode


class _Logic:
    __slots__ = ()

    def _condition(self) -> Document:
        raise NotImplementedError

    def _join(self, name: str, other: object) -> "Condition":
        if not isinstance(other, _Logic):
            raise UsageError("put each comparison in parentheses, as (a['x'] > 1) & (b['y'] < 2)")
        sides = (self._condition(), other._condition())
        return Condition({name: [part for side in sides for part in side.get(name, [side])]})

    def __and__(self, other: "_Logic") -> "Condition":
        return self._join("all", other)

    def __or__(self, other: "_Logic") -> "Condition":
        return self._join("any", other)

    def __rand__(self, other: object) -> "Condition":
        return self._join("all", other)

    def __ror__(self, other: object) -> "Condition":
        return self._join("any", other)

    def __invert__(self) -> "Condition":
        return Condition({"not": self._condition()})

    def __bool__(self) -> NoReturn:
        raise NotATruthValue(
            "this has no value until the graph runs; use when=, with & | ~ in place of and, or, not"
        )


class NotATruthValue(UsageError, TypeError):
    pass


class Condition(_Logic):
    __slots__ = ("_document",)

    def __init__(self, document: Document) -> None:
        self._document = document

    def _condition(self) -> Document:
        return self._document


class Reference(_Logic):
    """A node's result, the run's input (`id` is None), or a part of one. As a condition: is it true?"""

    __slots__ = ("id", "path")

    def __init__(self, id: str | None, path: str = "") -> None:
        self.id, self.path = id, path

    def __repr__(self) -> str:
        return f"Reference({self.id!r}, {self.path!r})"

    def __getitem__(self, key: str | int) -> "Reference":
        if not isinstance(key, str | int) or key == "" or (isinstance(key, int) and key < 0):
            raise UsageError(f"a path is made of keys and of indexes from 0, not {quote(key)}")
        return Reference(self.id, f"{self.path}.{key}" if self.path else str(key))

    def __iter__(self) -> NoReturn:
        raise NotATruthValue("this has no items until the graph runs; use for_each=")

    def __str__(self) -> NoReturn:
        raise NotATruthValue("this has no text until the graph runs; pass it as an input, or use its .id")

    def _source(self) -> Document:
        if self.id is None:
            return {"input": self.path}
        return {"node": self.id, "path": self.path} if self.path else {"node": self.id}

    def _node(self) -> str:
        if self.id is None:
            raise UsageError("conditions and groups are about nodes; pass the run's input through one")
        return self.id

    def _compare(self, op: str, value: object) -> Condition:
        if isinstance(value, _Logic):
            raise UsageError("a condition compares a result with a literal, not with another result")
        return Condition({"node": self._node(), "path": self.path, "op": op, "value": value})

    def _condition(self) -> Document:
        return self._compare("==", True)._document

    def __eq__(self, value: object) -> Condition:  # type: ignore[override]
        return self._compare("==", value)

    def __ne__(self, value: object) -> Condition:  # type: ignore[override]
        return self._compare("!=", value)

    def __lt__(self, value: float | str) -> Condition:
        return self._compare("<", value)

    def __le__(self, value: float | str) -> Condition:
        return self._compare("<=", value)

    def __gt__(self, value: float | str) -> Condition:
        return self._compare(">", value)

    def __ge__(self, value: float | str) -> Condition:
        return self._compare(">=", value)

    __hash__ = object.__hash__

    def is_in(self, values: Iterable[Any]) -> Condition:
        return self._compare("in", values if isinstance(values, str) else list(values))

    def state_in(self, *states: str) -> Condition:
        return Condition({"node": self._node(), "state": list(map(str, states))})

    def reason_in(self, *reasons: str) -> Condition:
        return Condition({"node": self._node(), "reason": list(reasons)})


class Several:
    """Several nodes, as an input or as an entry of `after`."""

    def __init__(self, form: str, nodes: Iterable[Reference | str], **options: bool) -> None:
        self.form, self.ids = form, [_id(node) for node in nodes]
        self.options = {name: True for name, given in options.items() if given}

    def _source(self) -> Document:
        return {self.form: self.ids}

    def _groups(self) -> list[Document]:
        rules = {"all": [ALL_SUCCESS], "first": [ANY_SUCCESS], "outcomes": [ALL_TERMINAL]}
        return [
            {"rule": rule, "nodes": self.ids, **self.options}
            for rule in rules.get(self.form, [ALL_TERMINAL, ANY_SUCCESS])
        ]


def _id(node: Reference | str) -> str:
    if isinstance(node, str):
        return node
    if not isinstance(node, Reference) or node.path:
        raise UsageError("expected a whole node or its id; to pass a list of nodes, unpack it with *")
    return node._node()


def all_of(*nodes: Reference | str) -> Several:
    """All must succeed. Passes their results as a list."""
    return Several("all", nodes)


def first(*nodes: Reference | str, cancel_rest: bool = False, choose: bool = False) -> Several:
    """One must succeed. Passes the result of the first to do so or, with `choose`, the one a person picks."""
    return Several("first", nodes, cancel_rest=cancel_rest, choose=choose)


def successes(*nodes: Reference | str) -> Several:
    """All must end, and one must succeed. Passes {id: result} of those that did."""
    return Several("successes", nodes)


def outcomes(*nodes: Reference | str) -> Several:
    """All must end, in any way. Passes {id: {"state", "result", "error"}}."""
    return Several("outcomes", nodes)


def at_least(count: int, *conditions: Condition | Reference) -> Condition:
    if not all(isinstance(condition, _Logic) for condition in conditions):
        raise UsageError("at_least takes conditions; to pass a list of them, unpack it with *")
    return Condition({"at_least": count, "of": [condition._condition() for condition in conditions]})


Dependency = Reference | Several | Condition | str | Document


class Graph:
    def __init__(self, id: str, *, fail_fast: bool = False, constrained: bool = False) -> None:
        flags = {
            name: True for name, given in (("fail_fast", fail_fast), ("constrained", constrained)) if given
        }
        self._document: Document = {"id": id, "nodes": [], **flags}
        self.input = Reference(None)

    @classmethod
    def from_dict(cls, document: Mapping[str, Any]) -> "Graph":
        graph = cls("")
        graph._document = copy.deepcopy(dict(document))
        return graph

    def to_dict(self) -> Document:
        return copy.deepcopy(self._document)

    @property
    def id(self) -> str:
        return str(self._document.get("id"))

    @property
    def output(self) -> Any:
        return self._document.get("output")

    @output.setter
    def output(self, source: Reference | Several) -> None:
        if not isinstance(source, Reference | Several):
            raise UsageError("the output is a node, a part of its result, or several nodes")
        self._document["output"] = source._source()

    def add(
        self,
        id: str,
        action: Binding | Action[..., Any] | str,
        *,
        after: Dependency | Iterable[Dependency] = (),
        when: Condition | Reference | None = None,
        for_each: Mapping[str, Any] | None = None,
        optional: bool = False,
        priority: int = 0,
        on_false: str = "skip",
    ) -> Reference:
        """Add a node. `for_each={"parameter": a_list}` runs the action once for each item."""
        known, inputs = (action.action, action.inputs) if isinstance(action, Binding) else (action, {})
        if not isinstance(known, Action | str):
            raise UsageError(
                f"node {quote(id)}: expected a function registered with @app.action, or its .bind(...)"
            )
        node: Document = {"id": id, "action": known if isinstance(known, str) else known.name}
        groups: list[Any] = []
        if inputs:
            node["inputs"] = {name: _input(known, name, value, groups) for name, value in inputs.items()}
        if for_each is not None:
            if not isinstance(for_each, Mapping):
                raise UsageError(
                    f'node {quote(id)}: for_each names its parameter, as for_each={{"url": urls}}'
                )
            node["for_each"] = {name: _input(known, None, value, groups) for name, value in for_each.items()}
        for entry in [after] if isinstance(after, _Logic | Several | str | dict) else after:
            groups.extend(_after(entry))
        if when is not None:
            if not isinstance(when, _Logic):
                raise UsageError(
                    f"node {quote(id)}: when= takes a condition on nodes, such as review['score'] > 0.8"
                )
            groups.append({"rule": PREDICATE, "when": when._condition()})
        if groups:
            node["after"] = groups
        if optional or priority or on_false != "skip":
            given = {"optional": optional, "priority": priority, "on_false": on_false != "skip" and on_false}
            node.update({name: value for name, value in given.items() if value})
        self._document.setdefault("nodes", []).append(node)
        return Reference(id)


def _after(entry: Dependency) -> list[Any]:
    if isinstance(entry, Several):
        return entry._groups()
    if isinstance(entry, Condition):
        return [{"rule": PREDICATE, "when": entry._condition()}]
    return [entry if isinstance(entry, dict) else _id(entry)]


def _input(action: Action[..., Any] | str, name: str | None, value: Any, groups: list[Any]) -> Document:
    if type(value) is Reference:
        return value._source()
    if isinstance(value, list | tuple) and value and all(type(item) is Reference for item in value):
        value = all_of(*value)
    if isinstance(value, Several):
        groups.extend(value._groups() if value.options else ())
        return value._source() if value.ids or value.form != "all" else {"value": []}
    if value is None or type(value) in (str, int, float, bool) or isinstance(action, str):
        return {"value": value}
    if _holds_reference(value):
        raise UsageError(
            f"input {quote(name)}: a reference cannot stand inside a literal; give it its own parameter"
        )
    # A literal that does not fit stays as it is, for `validate` to report along with all else.
    with contextlib.suppress(UsageError, BadValue):
        if name is not None and (codec := action.signature.codecs.get(name)):
            return {"value": decode(encode(codec.dump(value)))}
    with contextlib.suppress(BadValue):
        return {"value": decode(encode(action.codecs.dump_untyped(value)))}
    return {"value": value}


def _holds_reference(value: object) -> bool:
    pending, seen = [value], set()
    for part in pending:
        if isinstance(part, _Logic | Several):
            return True
        if isinstance(part, dict | list | tuple) and id(part) not in seen:
            seen.add(id(part))
            pending.extend(part.values() if isinstance(part, dict) else part)
    return False
