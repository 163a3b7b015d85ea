"""What makes a well-formed graph valid: its edges, its size, and its fit with the actions."""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from perdure.graph.document import Reader, outline
from perdure.graph.errors import BadValue, InvalidGraph, Problem, quote
from perdure.graph.limits import Limits
from perdure.graph.plan import PREDICATE, Definition, Plan, Source, Spec
from perdure.graph.values import decode, encode, pick

Specs = Mapping[str, Spec]
Nodes = Mapping[str, Definition]
# Given an action, a parameter and a literal, raises BadValue unless it fits. That takes its code.
Fits = Callable[[str, str, Any], object]

MOST_CYCLES = 10


def encode_document(document: Any, limits: Limits) -> bytes:
    """Refuses at once what is past a limit or is not JSON, before anything walks it."""
    nodes = document.get("nodes") if isinstance(document, dict) else None
    if isinstance(nodes, list) and len(nodes) > limits.nodes:
        raise InvalidGraph([too_many(len(nodes), "nodes", limits)])
    try:
        return encode(document, limits, limit="document_bytes")
    except BadValue as error:
        code = "too_large" if "past the limit" in error.cause else "bad_value"
        raise InvalidGraph([Problem(code, error.path, error.cause)]) from None


def too_many(count: int, limit: str, limits: Limits) -> Problem:
    return Problem(
        "too_large", "nodes", f"{count:,} {limit} is past the limit {limit} ({getattr(limits, limit):,})"
    )


def validate(data: bytes, limits: Limits, specs: Specs | None, fits: Fits | None = None) -> Plan:
    """The plan in an encoded document, or InvalidGraph. Without `specs`, the actions go unchecked."""
    reader = Reader(limits)
    plan = reader.graph(outline(data))
    nodes = plan.nodes
    seen: set[str] = set()
    suspects = {}  # every cycle and every unknown parent has a node that names one not yet seen
    edges = 0
    for node in nodes.values():
        for rule in node.rules:
            edges += len(rule.parents)
            if not seen.issuperset(rule.parents):
                suspects[node.id] = node
        seen.add(node.id)
    if edges > limits.edges:
        raise InvalidGraph([too_many(edges, "edges", limits)])
    check_parents(reader, suspects.values(), nodes)
    check_cycles(reader, suspects, nodes)
    check_output(reader, plan.output, nodes)
    if specs is not None:
        check_actions(reader, nodes.values(), nodes, specs, fits)
        check_kinds(reader, nodes, specs, plan.constrained)
    if reader.problems:
        raise InvalidGraph(reader.problems)
    return plan


def check_parents(reader: Reader, changed: Iterable[Definition], nodes: Nodes) -> None:
    for node in changed:
        fields = None
        for parent in node.parents:
            if parent not in nodes:
                fields = fields or _fields(node)
                message = f"unknown node {quote(parent)}{reader.hint(parent, nodes)}"
                reader.report("unknown_node", node.id, fields[parent], message)


def check_cycles(reader: Reader, starts: Iterable[str], nodes: Nodes) -> None:
    for cycle in _cycles(starts, nodes):
        names = [quote(name) for name in cycle]
        shown = names if len(names) <= 41 else [*names[:20], f"({len(names) - 40:,} more)", *names[-20:]]
        at = next((index for index, name in enumerate(cycle) if index and name in reader.places), 1)
        place = _fields(nodes[cycle[at]])[cycle[at - 1]]
        reader.report(
            "cycle", cycle[at], place, f"cycle {' -> '.join(shown)}; remove one of these dependencies"
        )


def check_output(reader: Reader, output: Source | None, nodes: Nodes) -> None:
    for name in output.nodes if output else ():
        if name not in nodes:
            hint = reader.hint(name, nodes)
            reader.problem("unknown_node", "output", f"the output names unknown node {quote(name)}{hint}")


def _fields(node: Definition) -> dict[str, str]:
    """The field in which a node names each of its parents."""
    named = {id: _field(node, name) for name, source in reversed(node.inputs.items()) for id in source.nodes}
    return dict.fromkeys(node.parents, "after") | named


def _field(node: Definition, parameter: str) -> str:
    return f"{'for_each' if parameter == node.for_each else 'inputs'}.{parameter}"


def _cycles(starts: Iterable[str], nodes: Nodes) -> list[list[str]]:
    """Cycles above the given nodes, each from parent to child and back to its start."""
    cycles: list[list[str]] = []
    on_path: dict[str, bool] = {}
    for start in starts:
        if start in on_path:
            continue
        path, pending = [start], [iter(nodes[start].parents)]
        on_path[start] = True
        while pending and len(cycles) < MOST_CYCLES:
            for parent in pending[-1]:
                known = on_path.get(parent)
                if known is None and (node := nodes.get(parent)) is not None:
                    on_path[parent] = True
                    path.append(parent)
                    pending.append(iter(node.parents))
                    break
                if known:
                    cycles.append([parent, *reversed(path[path.index(parent) :])])
            else:
                pending.pop()
                on_path[path.pop()] = False
    return cycles[:MOST_CYCLES]


def check_actions(
    reader: Reader, changed: Iterable[Definition], nodes: Nodes, specs: Specs, fits: Fits | None
) -> None:
    versioned = any(spec.accepts or spec.result_version != 1 for spec in specs.values())
    for node in changed:
        spec = specs.get(node.action)
        if spec is None:
            if node.action:
                hint = reader.hint(node.action, specs)
                hint = hint or f"; the actions are {', '.join(map(quote, sorted(specs)[:20])) or 'none'}"
                reader.report(
                    "unknown_action", node.id, "action", f"unknown action {quote(node.action)}{hint}"
                )
            continue
        if spec.fault:
            reader.report("bad_action", node.id, "action", spec.fault)
            continue
        if node.inputs.keys() != spec.parameters.keys():
            _check_parameters(reader, node, spec)
        if node.optional and spec.kind == "synthesize":
            reader.report(
                "bad_kind", node.id, "optional", "a synthesize node must succeed; it cannot be optional"
            )
        for name, source in node.inputs.items():
            if source.form == "value":
                _check_literal(reader, node, name, fits)
            elif versioned:
                _check_versions(reader, node, name, nodes, specs)


def _check_parameters(reader: Reader, node: Definition, spec: Spec) -> None:
    action = quote(node.action)
    for name in node.inputs:
        if name not in spec.parameters and not spec.any_parameters:
            hint = reader.hint(name, spec.parameters) or f"; it takes {', '.join(spec.parameters) or 'none'}"
            message = f"{action} has no parameter {quote(name)}{hint}"
            reader.report("bad_arguments", node.id, _field(node, name), message)
    for name, required in spec.parameters.items():
        if required and name not in node.inputs:
            hint = (
                "; if that is its context, annotate it as perdure.Context"
                if name in ("ctx", "context")
                else ""
            )
            reader.report("bad_arguments", node.id, "inputs", f"{action} needs the input {quote(name)}{hint}")


def _check_literal(reader: Reader, node: Definition, name: str, fits: Fits | None) -> None:
    value = decode(node.inputs[name].literal)
    try:
        if name == node.for_each and not isinstance(value, list):
            raise BadValue(name, "for_each needs a list")
        if fits is not None:
            for item in value if name == node.for_each else [value]:
                fits(node.action, name, item)
    except BadValue as error:
        reader.report("bad_arguments", node.id, _field(node, name), str(error))


def _check_versions(reader: Reader, node: Definition, name: str, nodes: Nodes, specs: Specs) -> None:
    accepted = specs[node.action].accepts.get(name, (1,))
    for parent in node.inputs[name].nodes:
        producer = specs.get(nodes[parent].action) if parent in nodes else None
        if producer and producer.lifts(producer.result_version, accepted) is None:
            message = unaccepted(parent, producer.result_version, name, accepted)
            reader.report("version_mismatch", node.id, _field(node, name), message)


def unaccepted(producer: str, version: int, parameter: str, accepted: tuple[int, ...]) -> str:
    return (
        f"the result of {quote(producer)} has version {version}, but {quote(parameter)} accepts "
        f"{', '.join(map(str, accepted))}; widen `accepts` or add an @app.migration"
    )


def check_kinds(reader: Reader, nodes: Nodes, specs: Specs, constrained: bool) -> None:
    if not constrained and not any(spec.kind == "finalize" for spec in specs.values()):
        return
    kinds = {id: specs[node.action].kind for id, node in nodes.items() if node.action in specs}
    finals = [id for id, kind in kinds.items() if kind == "finalize"]
    for id in finals[1:]:
        reader.report(
            "bad_kind", id, "action", f"{quote(finals[0])} is already the graph's one finalize node"
        )
    for id in finals:
        if nodes[id].for_each is not None:
            reader.report("bad_kind", id, "for_each", "a finalize node cannot be a map")
    for node in nodes.values() if finals else ():
        if finals[0] in node.parents:
            message = f"nothing can depend on the finalize node {quote(finals[0])}"
            reader.report("bad_kind", node.id, _fields(node)[finals[0]], message)
    if not constrained:
        return
    if not finals:
        reader.problem("unconstrained", "nodes", "a constrained graph needs one finalize node")
    verified = ancestors([id for id, kind in kinds.items() if kind == "verify"], nodes)
    for id, kind in kinds.items():
        if kind is None:
            reader.report("unconstrained", id, "action", "in a constrained graph every action needs a kind")
        elif kind == "execute" and id not in verified:
            reader.report(
                "unconstrained", id, "", "in a constrained graph a verify node must follow each execute"
            )


def ancestors(starts: Iterable[str], nodes: Nodes) -> set[str]:
    found: set[str] = set()
    pending = list(starts)
    while pending:
        for parent in nodes[pending.pop()].parents:
            if parent not in found and parent in nodes:
                found.add(parent)
                pending.append(parent)
    return found


def check_capabilities(
    reader: Reader, changed: Iterable[Definition], specs: Specs, granted: Collection[str]
) -> None:
    for node in changed:
        if (spec := specs.get(node.action)) and (message := forbidden(node.action, spec, granted)):
            reader.report("forbidden", node.id, "action", message)


def forbidden(action: str, spec: Spec, granted: Collection[str]) -> str | None:
    lacking = ", ".join(quote(name) for name in spec.capabilities if name not in granted)
    return (
        f"{quote(action)} needs the capability {lacking}, which this run was not given" if lacking else None
    )


def check_start(
    plan: Plan, input: Any, specs: Specs, granted: Collection[str] | None, limits: Limits
) -> None:
    """What only a run's own input and capabilities can show. A conditional node may need no input."""
    missing: list[tuple[Definition, str, str]] = []
    for node in plan.nodes.values():
        for name, source in node.inputs.items():
            if source.form == "input" and not node.optional:
                try:
                    pick(input, source.path)
                except BadValue as error:
                    missing.append((node, name, f"the run's input lacks {quote(source.path)}: {error.cause}"))
    if granted is None and not missing:
        return
    reader = Reader(limits)
    reader.places = {id: ("nodes", index) for index, id in enumerate(plan.nodes)}
    if granted is not None:
        check_capabilities(reader, plan.nodes.values(), specs, granted)
    conditional = _conditional(plan.nodes) if missing else set()
    for node, name, message in missing:
        if node.id not in conditional:
            reader.report("missing_input", node.id, _field(node, name), message)
    if reader.problems:
        raise InvalidGraph(reader.problems)


def _conditional(nodes: Nodes) -> set[str]:
    """The nodes that have a condition, on themselves or above them."""
    children: dict[str, list[str]] = {}
    for id, node in nodes.items():
        for parent in node.parents:
            children.setdefault(parent, []).append(id)
    pending = [id for id, node in nodes.items() if any(rule.name == PREDICATE for rule in node.rules)]
    for id in pending:
        pending.extend(children.pop(id, ()))
    return set(pending)
