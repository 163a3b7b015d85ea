"""A graph as the scheduler holds it: immutable, and convertible back to its document."""

from typing import Any

from msgspec import Struct

from perdure.graph.conditions import Comparison, Condition, Ending, Negation
from perdure.graph.values import decode

ALL_SUCCESS = "ALL_SUCCESS"
ALL_TERMINAL = "ALL_TERMINAL"
ANY_SUCCESS = "ANY_SUCCESS"
PREDICATE = "PREDICATE"
RULES = (ALL_SUCCESS, ALL_TERMINAL, ANY_SUCCESS, PREDICATE)

KINDS = ("route", "explore", "synthesize", "execute", "verify", "finalize")

Document = dict[str, Any]


class Source(Struct, frozen=True, gc=False):
    """Where an input comes from. A literal is kept encoded, so that each attempt gets its own copy."""

    form: str
    nodes: tuple[str, ...] = ()
    path: str = ""
    literal: bytes = b""


class Rule(Struct, frozen=True, gc=False):
    """The definition of one dependency group."""

    name: str
    parents: tuple[str, ...]
    when: Condition | None = None
    cancel_rest: bool = False
    choose: bool = False
    compared: frozenset[str] = frozenset()  # the parents whose results `when` reads


class Definition(Struct, frozen=True, gc=False):
    id: str
    action: str
    inputs: dict[str, Source]  # includes the `for_each` parameter
    after: tuple[Rule, ...]  # as written
    rules: tuple[Rule, ...]  # `after`, with what the inputs imply
    for_each: str | None = None
    optional: bool = False
    priority: int = 0
    on_false: str = "skip"

    @property
    def parents(self) -> tuple[str, ...]:
        if len(self.rules) == 1:
            return self.rules[0].parents
        return tuple({parent: None for rule in self.rules for parent in rule.parents})


class Plan(Struct, frozen=True):
    id: str
    nodes: dict[str, Definition]
    output: Source | None = None
    fail_fast: bool = False
    constrained: bool = False


class Spec(Struct, frozen=True, omit_defaults=True):
    """What is known of an action without its code. Revisions record these; runtimes store all of theirs."""

    version: str = "1"
    kind: str | None = None
    effect: bool = False
    capabilities: tuple[str, ...] = ()
    parameters: dict[str, bool] = {}  # name: required
    any_parameters: bool = False
    result_version: int = 1
    accepts: dict[str, tuple[int, ...]] = {}
    migrations: tuple[tuple[int, int], ...] = ()
    signature: str = ""  # digest of the parameters' types
    policy: str = ""  # digest of kind, effect, retry, timeout and the like
    fault: str | None = None  # why this code cannot run the action

    def lifts(self, version: int, accepted: tuple[int, ...]) -> list[tuple[int, int]] | None:
        """The shortest chain of migrations from a stored version to an accepted one, if there is any."""
        chains: dict[int, list[tuple[int, int]]] = {version: []}
        queue = [version]
        for current in queue:
            if current in accepted:
                return chains[current]
            for start, end in self.migrations:
                if start == current and end not in chains:
                    chains[end] = [*chains[current], (start, end)]
                    queue.append(end)
        return None


def plan_document(plan: Plan) -> Document:
    options = {
        "output": plan.output and source_document(plan.output),
        "fail_fast": plan.fail_fast,
        "constrained": plan.constrained,
    }
    return {"id": plan.id, "nodes": [node_document(node) for node in plan.nodes.values()], **_given(options)}


def node_document(node: Definition) -> Document:
    inputs = {name: source_document(source) for name, source in node.inputs.items()}
    options = {
        "for_each": node.for_each is not None and {node.for_each: inputs.pop(node.for_each)},
        "inputs": inputs,
        "after": [rule_document(rule) for rule in node.after],
        "optional": node.optional,
        "priority": node.priority,
        "on_false": node.on_false != "skip" and node.on_false,
    }
    return {"id": node.id, "action": node.action, **_given(options)}


def source_document(source: Source) -> Document:
    if source.form == "value":
        return {"value": decode(source.literal)}
    if source.form == "input":
        return {"input": source.path}
    if source.form == "node":
        return {"node": source.nodes[0], **_given({"path": source.path})}
    return {source.form: list(source.nodes)}


def rule_document(rule: Rule) -> Document:
    if rule.when is not None:
        return {"rule": rule.name, "when": condition_document(rule.when)}
    options = {"cancel_rest": rule.cancel_rest, "choose": rule.choose}
    return {"rule": rule.name, "nodes": list(rule.parents), **_given(options)}


def condition_document(condition: Condition) -> Document:
    if isinstance(condition, Ending):
        return {"node": condition.node, condition.field: list(condition.among)}
    if isinstance(condition, Comparison):
        return {"node": condition.node, "path": condition.path, "op": condition.op, "value": condition.value}
    if isinstance(condition, Negation):
        return {"not": condition_document(condition.part)}
    parts = [condition_document(part) for part in condition.parts]
    if condition.count == len(parts):
        return {"all": parts}
    return {"any": parts} if condition.count == 1 else {"at_least": condition.count, "of": parts}


def _given(options: Document) -> Document:
    return {name: value for name, value in options.items() if value}
