"""Reads a graph document into a Plan, collecting every problem of form on the way."""

import re
from typing import Any

import msgspec

from perdure.graph.checker import Checker
from perdure.graph.conditions import (
    OPERATORS,
    ORDERINGS,
    Comparison,
    Condition,
    Ending,
    Negation,
    Threshold,
    leaves,
)
from perdure.graph.errors import quote
from perdure.graph.limits import Limits
from perdure.graph.plan import (
    ALL_SUCCESS,
    ALL_TERMINAL,
    ANY_SUCCESS,
    PREDICATE,
    RULES,
    Definition,
    Plan,
    Rule,
    Source,
)
from perdure.graph.states import ENDED
from perdure.graph.values import decode, describe

GRAPH_FIELDS = frozenset({"id", "nodes", "output", "fail_fast", "constrained"})
NODE_FIELDS = frozenset({"id", "action", "inputs", "for_each", "after", "optional", "priority", "on_false"})
FORMS = ("node", "value", "input", "all", "first", "successes", "outcomes")
IMPLIED = {"first": (ANY_SUCCESS,), "outcomes": (ALL_TERMINAL,), "successes": (ALL_TERMINAL, ANY_SUCCESS)}
REASONS = (
    *("condition_false", "upstream_skipped", "upstream_failed", "bad_condition", "skipped", "cancelled"),
    *("error", "timeout", "bad_input", "bad_result", "check_failed", "infrastructure", "needs_repair"),
    *("forbidden", "item_failed", "too_large", "checkpoint_failed", "fallback", "kept"),
    *("cancel_rest", "fail_fast"),
)

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")
_encode = msgspec.json.Encoder().encode
_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_items = msgspec.json.Decoder(list[msgspec.Raw]).decode


def outline(data: bytes | str) -> Any:
    """An encoded graph for a Reader, which decodes one node at a time: all at once take 1 KB each."""
    try:
        return {name: (_items if name == "nodes" else decode)(part) for name, part in _fields(data).items()}
    except msgspec.ValidationError:
        return decode(data)  # for the Reader to say what is wrong with it


def id_fault(text: str, limits: Limits) -> str | None:
    """Why `text` cannot be the id of a graph, a node or a run."""
    if len(text) > limits.id_characters:
        return f"an id of {len(text):,} characters is past the limit id_characters ({limits.id_characters})"
    if not text:
        return "an id cannot be empty"
    if not text.isprintable() and _CONTROL.search(text):
        return "an id cannot hold control characters"
    return 'an id cannot hold "[", which is reserved for the items of a map' if "[" in text else None


class Reader(Checker):
    def __init__(self, limits: Limits) -> None:
        super().__init__(limits)
        self._shared = dict[str, str]().setdefault  # one copy of each id and of each action's name

    def id(self, value: Any, path: str) -> bool:
        if not self.expect(value, str, path, "an id as text"):
            return False
        if fault := id_fault(value, self.limits):
            self.problem("too_large" if len(value) > self.limits.id_characters else "bad_id", path, fault)
        return True

    def graph(self, document: Any) -> Plan:
        if not self.expect(document, dict, "", 'a graph: an object with "id" and "nodes"'):
            return Plan("", {})
        self.fields(document, "", GRAPH_FIELDS, "id", "nodes")
        named = "id" in document and self.id(document["id"], "id")
        if document.get("nodes") == []:
            self.problem("empty_graph", "nodes", "a graph needs at least one node")
        nodes = self.nodes(document.get("nodes", []), "nodes")
        output = document.get("output")
        return Plan(
            document["id"] if named else "",
            nodes,
            None if output is None else self.source(output, "output"),
            self.flag(document, "", "fail_fast"),
            self.flag(document, "", "constrained"),
        )

    def nodes(self, documents: Any, path: str) -> dict[str, Definition]:
        nodes: dict[str, Definition] = {}
        if not self.expect(documents, list, path, "a list of nodes"):
            return nodes
        for index, document in enumerate(documents):
            self._place, self._id = (path, index), None
            node = self._node(decode(document) if type(document) is msgspec.Raw else document)
            if node is None:
                continue
            if node.id in nodes:
                self.problem("duplicate_id", "id", f"{path}[{self.places[node.id][1]}] already has this id")
            else:
                nodes[node.id] = node
                self.places[node.id] = self._place
        self._place = None
        return nodes

    def _node(self, document: Any) -> Definition | None:
        if type(document) is not dict:
            self.expect(document, dict, "", 'a node: an object with "id" and "action"')
            return None
        id, action = document.get("id"), document.get("action")
        self._id = id
        if id is None or action is None or not document.keys() <= NODE_FIELDS:
            self.fields(document, "", NODE_FIELDS, "id", "action")
        if type(action) is not str or not action:
            if action == "":
                self.problem("bad_value", "action", "the name of an action cannot be empty")
            elif "action" in document:
                self.problem("bad_type", "action", f"expected the name of an action, got {describe(action)}")
            action = ""
        inputs = self._sources(document["inputs"], "inputs") if "inputs" in document else {}
        after = self._after(document["after"]) if "after" in document else ()
        options = () if len(document) == 2 + bool(inputs) + bool(after) else self._options(document, inputs)
        if "id" not in document or not self.id(id, "id"):
            return None
        id, action = self._shared(document["id"], document["id"]), self._shared(action, action)
        return Definition(id, action, inputs, after, _rules(inputs, after), *options)

    def _options(self, document: dict[str, Any], inputs: dict[str, Source]) -> tuple[Any, ...]:
        for_each = None
        if "for_each" in document:
            mapped = self._sources(document["for_each"], "for_each")
            if isinstance(document["for_each"], dict) and len(document["for_each"]) != 1:
                self.problem("bad_value", "for_each", "for_each takes exactly one parameter")
            for for_each in mapped:
                if for_each in inputs:
                    self.problem("bad_arguments", "for_each", f"{quote(for_each)} is also among the inputs")
            inputs.update(mapped)
        priority = document.get("priority", 0)
        return (
            for_each,
            self.flag(document, "", "optional"),
            priority if self.expect(priority, int, "priority", "a whole number") else 0,
            self.choice(document.get("on_false", "skip"), "on_false", ("skip", "fail"), "on_false") or "skip",
        )

    def _sources(self, documents: Any, path: str) -> dict[str, Source]:
        sources = {}
        if self.expect(documents, dict, path, "an object of parameter names"):
            for name, document in documents.items():
                alone = type(document) is dict and len(document) == 1  # the usual forms need no more checks
                if alone and type(id := document.get("node")) is str:
                    sources[name] = Source("node", (self._shared(id, id),))
                elif alone and "value" in document:
                    sources[name] = Source("value", (), "", _encode(document["value"]))
                else:
                    sources[name] = self.source(document, f"{path}.{name}")
        return sources

    def source(self, document: Any, path: str) -> Source:
        unread = Source("unread")
        if not self.expect(document, dict, path, 'an object such as {"value": ...} or {"node": ID}'):
            return unread
        forms = [form for form in document if form in FORMS]
        if len(forms) != len(document):
            self.fields(document, path, (*FORMS, "path") if forms in ([], ["node"]) else FORMS)
        if len(forms) != 1:
            if forms or document.keys() <= {"path"}:
                self.problem("bad_value", path, f"give exactly one of {', '.join(FORMS)}")
            return unread
        form = forms[0]
        value = document[form]
        if form == "value":
            return Source(form, literal=_encode(value))
        if form == "input":
            return Source(form, path=self._path(value, f"{path}.input"))
        if form != "node":
            return Source(form, self._ids(value, f"{path}.{form}"))
        if not self.expect(value, str, f"{path}.node", "an id as text"):
            return unread
        return Source(form, (value,), self._path(document.get("path", ""), f"{path}.path"))

    def _path(self, value: Any, path: str) -> str:
        return value if self.expect(value, str, path, 'a path as text, such as "a.0"') else ""

    def _ids(self, values: Any, path: str) -> tuple[str, ...]:
        if not self.expect(values, list, path, "a list of node ids"):
            return ()
        if not values:
            self.problem("empty_group", path, "name at least one node")
        return tuple(
            self._shared(value, value)
            for index, value in enumerate(values)
            if type(value) is str or self.expect(value, str, f"{path}[{index}]", "an id as text")
        )

    def _after(self, documents: Any) -> tuple[Rule, ...]:
        if not self.expect(documents, list, "after", "a list of node ids or groups"):
            return ()
        bare = {document: None for document in documents if type(document) is str}
        rules = [Rule(ALL_SUCCESS, tuple(bare))] if bare else []
        for index, document in enumerate(documents):
            if type(document) is not str and (rule := self._rule(document, f"after[{index}]")):
                rules.append(rule)
        return tuple(rules)

    def _rule(self, document: Any, path: str) -> Rule | None:
        if not self.expect(
            document, str if isinstance(document, int | float) else dict, path, "an id or a group"
        ):
            return None
        if "rule" not in document:
            self.fields(document, path, ("rule", "nodes", "when", "cancel_rest", "choose"), "rule")
            return None
        name = self.choice(document["rule"], f"{path}.rule", RULES, "rule")
        if name == PREDICATE:
            if not self.fields(document, path, ("rule", "when"), "when"):
                return None
            if (when := self._condition(document["when"], f"{path}.when")) is None:
                return None
            compared = frozenset(leaf.node for leaf in leaves(when) if isinstance(leaf, Comparison))
            return Rule(name, tuple({leaf.node: None for leaf in leaves(when)}), when, compared=compared)
        known = ("rule", "nodes", "cancel_rest", "choose")
        if name is None or not self.fields(document, path, known, "nodes"):
            return None
        cancel_rest, choose = self.flag(document, path, "cancel_rest"), self.flag(document, path, "choose")
        if (cancel_rest or choose) and name != ANY_SUCCESS:
            self.problem("bad_value", path, "cancel_rest and choose belong to ANY_SUCCESS groups")
        if cancel_rest and choose:
            self.problem(
                "bad_value", path, "choose waits for every parent, so cancel_rest has nothing to cancel"
            )
        parents = tuple(dict.fromkeys(self._ids(document["nodes"], f"{path}.nodes")))
        return Rule(name, parents, None, cancel_rest, choose)

    def _condition(self, document: Any, path: str) -> Condition | None:
        if not self.expect(document, dict, path, "a condition"):
            return None
        if "not" in document:
            self.fields(document, path, ("not",))
            part = self._condition(document["not"], f"{path}.not")
            return part and Negation(part)
        for name in ("all", "any", "of", "at_least"):
            if name in document:
                return self._threshold(document, path, name if name in ("all", "any") else "of")
        field = "state" if "state" in document else "reason" if "reason" in document else None
        required = ("node", field) if field else ("node", "op", "value")
        if not self.fields(document, path, required if field else (*required, "path"), *required):
            return None
        if not self.expect(document["node"], str, f"{path}.node", "an id as text"):
            return None
        return self._ending(document, path, field) if field else self._comparison(document, path)

    def _threshold(self, document: dict[str, Any], path: str, name: str) -> Condition | None:
        required = ("at_least", "of") if name == "of" else (name,)
        if not self.fields(document, path, required, *required):
            return None
        if not self.expect(document[name], list, f"{path}.{name}", "a list of conditions"):
            return None
        parts = [
            self._condition(part, f"{path}.{name}[{index}]") for index, part in enumerate(document[name])
        ]
        count = document["at_least"] if name == "of" else len(parts) if name == "all" else 1
        if not parts:
            self.problem("empty_group", f"{path}.{name}", "give at least one condition")
        elif type(count) is not int or not 1 <= count <= len(parts):
            self.problem("bad_value", f"{path}.at_least", f"expected a whole number from 1 to {len(parts)}")
        else:
            return Threshold(count, tuple(part for part in parts if part))
        return None

    def _ending(self, document: dict[str, Any], path: str, field: str) -> Condition | None:
        values, path = document[field], f"{path}.{field}"
        if not self.expect(values, list, path, f"a list of {field}s"):
            return None
        if not values:
            self.problem("bad_value", path, f"give at least one {field}")
        known, what = (
            (sorted(map(str, ENDED)), "ended state") if field == "state" else (list(REASONS), "reason")
        )
        among = [self.choice(value, f"{path}[{index}]", known, what) for index, value in enumerate(values)]
        return Ending(document["node"], field, tuple(filter(None, among)))

    def _comparison(self, document: dict[str, Any], path: str) -> Condition:
        op, value = self.choice(document["op"], f"{path}.op", OPERATORS, "operator"), document["value"]
        if op in ORDERINGS and type(value) not in (int, float, str):
            self.problem("bad_type", f"{path}.value", f"{op} needs a number or text, got {describe(value)}")
        if op == "in" and type(value) not in (list, str):
            self.problem("bad_type", f"{path}.value", f"in needs a list or text, got {describe(value)}")
        return Comparison(
            document["node"], self._path(document.get("path", ""), f"{path}.path"), op or "==", value
        )


def _rules(inputs: dict[str, Source], after: tuple[Rule, ...]) -> tuple[Rule, ...]:
    """A node's groups. All that must succeed share one, and an implied group yields to a written one."""
    if not inputs and len(after) <= 1:
        return after
    required: list[str] = []
    present: set[tuple[str, frozenset[str]]] | None = None
    others = []
    for rule in after:
        if rule.name == ALL_SUCCESS:
            required += rule.parents
        else:
            others.append(rule)
    for source in inputs.values():
        if source.form == "node" or source.form == "all":
            required += source.nodes
        elif source.nodes:
            present = present or {(rule.name, frozenset(rule.parents)) for rule in others}
            for name in IMPLIED[source.form]:
                if (key := (name, frozenset(source.nodes))) not in present:
                    present.add(key)
                    others.append(Rule(name, tuple(dict.fromkeys(source.nodes))))
    parents = tuple(dict.fromkeys(required) if len(required) > 1 else required)
    return (Rule(ALL_SUCCESS, parents), *others) if parents else tuple(others)
