"""Reads a patch document and carries out its operations on a copy-on-write draft of the graph."""

from collections.abc import Iterator, Mapping
from typing import Any

from msgspec.structs import replace

from perdure.graph.document import Reader
from perdure.graph.errors import quote, suggest
from perdure.graph.plan import Definition, Document, node_document, rule_document
from perdure.graph.state import State

FIELDS = {
    "add": ("nodes",),
    "update": ("nodes",),
    "remove": ("node",),
    "rerun": ("node",),
    "replace": ("node", "exit", "nodes"),
}


class Draft(Mapping[str, Definition]):
    """The graph as the patch would leave it. It holds only the differences."""

    def __init__(self, state: State, reader: Reader) -> None:
        self.state, self.reader = state, reader
        self.output = state.output
        self.put: dict[str, Definition] = {}
        self.removed: dict[str, None] = {}
        self.rerun: dict[str, None] = {}
        self.stands_for: dict[str, list[str]] = {}  # a new node: those of the run that it replaces
        self.gained: dict[str, set[str]] = {}  # a drafted node: the parents that it lacks in the run
        self._named_by: dict[str, dict[str, None]] = {}  # the drafted nodes that have gained it as a parent

    def __getitem__(self, id: str) -> Definition:
        if id in self.put:
            return self.put[id]
        node = self.state.nodes[id]
        if id in self.removed or node.map is not None:
            raise KeyError(id)
        return node.definition

    def __iter__(self) -> Iterator[str]:
        yield from (id for id in self.state.nodes if id in self)
        yield from (id for id in self.put if id not in self.state.nodes)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def dependants(self, id: str) -> list[Definition]:
        old = self.state.nodes[id].dependants if id in self.state.nodes else []
        names = dict.fromkeys([*(group.node.id for group in old), *self._named_by.get(id, ())])
        return [
            self[name]
            for name in names
            if name in self and (name not in self.put or id in self[name].parents)
        ]

    def _define(self, node: Definition) -> None:
        old = self.state.nodes.get(node.id)
        self.put[node.id] = node
        self.gained[node.id] = set(node.parents).difference(old.definition.parents if old else ())
        for parent in self.gained[node.id]:
            self._named_by.setdefault(parent, {})[node.id] = None

    def carry_out(self, operations: Any) -> None:
        reader = self.reader
        if not reader.expect(operations, list, "ops", "a list of operations"):
            return
        if not operations:
            reader.problem("bad_value", "ops", "a patch needs at least one operation")
        for index, operation in enumerate(operations):
            path = f"ops[{index}]"
            if not reader.expect(operation, dict, path, 'an object with "op"'):
                continue
            if operation.get("op") is None:
                message = f'the field "op" is missing; use {", ".join(FIELDS)}'
                reader.problem("missing_field", f"{path}.op", message)
                continue
            name = reader.choice(operation["op"], f"{path}.op", FIELDS, "op")
            if name is None or not reader.fields(operation, path, ("op", *FIELDS[name]), *FIELDS[name]):
                continue
            nodes = reader.nodes(operation["nodes"], f"{path}.nodes") if "nodes" in FIELDS[name] else {}
            if name in ("add", "update"):
                self._put(nodes, new=name == "add")
            elif (id := self._target(operation["node"], f"{path}.node", name)) is None:
                continue
            elif name == "rerun":
                self.rerun[id] = None
            elif name == "remove":
                self._remove(id)
            else:
                self._replace(id, nodes, operation["exit"], path)

    def _target(self, id: Any, path: str, operation: str) -> str | None:
        if not self.reader.expect(id, str, path, "an id as text"):
            return None
        item = self.state.nodes.get(id)
        if id in self or (operation == "rerun" and item and item.map and item.map.id in self):
            return str(id)
        hint = "; the items of a map can only be rerun" if item and item.map else suggest(id, self)
        self.reader.problem("unknown_node", path, f"unknown node {quote(id)}{hint}")
        return None

    def _put(self, nodes: Mapping[str, Definition], new: bool) -> None:
        for id, node in nodes.items():
            if new and id in self:
                self.reader.report(
                    "duplicate_id", id, "id", 'the graph already has this id; use "update" to change it'
                )
            elif not new and id not in self:
                hint = suggest(id, self) or '; use "add" for a new node'
                self.reader.report("unknown_node", id, "id", f"there is no such node to update{hint}")
            elif id in self.removed:
                del self.removed[id]
                self.rerun[id] = None
            self._define(node)

    def _remove(self, id: str) -> None:
        self.put.pop(id, None)
        self.rerun.pop(id, None)
        self.stands_for.pop(id, None)
        if id in self.state.nodes:
            self.removed[id] = None

    def _replace(self, id: str, nodes: dict[str, Definition], exit: Any, path: str) -> None:
        if not isinstance(exit, str) or exit not in nodes:
            message = f"the exit must be one of the new nodes, not {quote(exit)}{suggest(exit, nodes)}"
            self.reader.problem("unknown_node", f"{path}.exit", message)
            return
        old, dependants = self[id], self.dependants(id)
        replaced = [*self.stands_for.get(id, ()), *([id] if id in self.state.nodes else ())]
        self._remove(id)
        for name, node in nodes.items():
            if nodes.keys().isdisjoint(node.parents):
                document = node_document(node)
                inherited = [rule_document(rule) for rule in old.rules if rule not in node.after]
                nodes[name] = self._read({**document, "after": [*document.get("after", ()), *inherited]})
        self._put(nodes, new=True)
        self.stands_for.update(dict.fromkeys(nodes, replaced))
        if exit != id:
            for dependant in dependants:
                self._define(self._read(_renamed(node_document(dependant), id, exit)))
            if self.output is not None:
                named = tuple(exit if name == id else name for name in self.output.nodes)
                self.output = replace(self.output, nodes=named)

    def _read(self, document: Document) -> Definition:
        return Reader(self.reader.limits).nodes([document], "")[document["id"]]


def _renamed(node: Document, old: str, new: str) -> Document:
    def rename(part: Any) -> Any:
        """Within a source, a group or a condition."""
        if isinstance(part, list):
            return [new if item == old else item if type(item) is str else rename(item) for item in part]
        if isinstance(part, dict):
            literal = ("value", "input", "path", "op", "rule", "state", "reason")
            return {key: value if key in literal else rename(value) for key, value in part.items()}
        return new if part == old else part

    for field in ("inputs", "for_each"):
        if field in node:
            node[field] = {name: rename(source) for name, source in node[field].items()}
    return {**node, "after": rename(node.get("after", []))}
