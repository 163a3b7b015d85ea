"""A graph as a Mermaid or Graphviz diagram. Nodes go by number, so users' text is only ever a label."""

import re
from collections.abc import Iterator, Mapping

from perdure.graph import validation
from perdure.graph.limits import DEFAULT_LIMITS
from perdure.graph.plan import ALL_SUCCESS, ALL_TERMINAL, ANY_SUCCESS, PREDICATE, Definition, Document, Plan

States = Mapping[str, str]

COLOURS = {
    "PENDING": "#ffffff",
    "RUNNING": "#bfdbfe",
    "WAITING": "#fef08a",
    "TAINTED": "#e9d5ff",
    "NEEDS_RECOVERY": "#fdba74",
    "MIGRATION_REQUIRED": "#fdba74",
    "SUCCEEDED": "#bbf7d0",
    "FAILED": "#fca5a5",
    "SKIPPED": "#e5e7eb",
    "CANCELLED": "#d1d5db",
}

# Of several rules on one parent, the edge shows the last in this order.
_EDGE_LABELS = {ALL_TERMINAL: "ended", ANY_SUCCESS: "any", ALL_SUCCESS: "", PREDICATE: "when"}
# Mermaid reads HTML, Markdown, icons and formulas in a label. Within a word, these four start none of them.
# It also takes any line that holds "direction TB" for that statement, quoted or not.
_MERMAID_SPECIAL = re.compile(r"(?!(?<=[^\W_])[ _.-](?=[^\W_]))[\W_]|(?<=direction) ")


def mermaid(document: Document, states: States | None = None) -> str:
    """Raises InvalidGraph unless the document is sound; its actions go unchecked."""
    plan, states = _plan(document), states or {}
    lines = ["flowchart TD"]
    for number, node in enumerate(plan.nodes.values()):
        label = "<br>".join(
            _MERMAID_SPECIAL.sub(lambda match: f"#{ord(match[0])};", line) for line in _label(node, states)
        )
        shape = f'["{label}"]' if node.for_each is None else f'[["{label}"]]'
        lines.append(f"  n{number}{shape}{f':::{states[node.id]}' if node.id in states else ''}")
    lines += [
        f"  n{start} {f'-.->|{label}|' if label else '-->'} n{end}" for start, end, label in _edges(plan)
    ]
    used = set(states.values())
    lines += [
        f"  classDef {state} fill:{fill},color:#000" for state, fill in COLOURS.items() if state in used
    ]
    return "\n".join([*lines, ""])


def dot(document: Document, states: States | None = None) -> str:
    """Raises InvalidGraph unless the document is sound; its actions go unchecked."""
    plan, states = _plan(document), states or {}
    lines = ["digraph {", '  node [shape=box, style="rounded,filled", fillcolor=white, fontname=Helvetica];']
    for number, node in enumerate(plan.nodes.values()):
        label = "\\n".join(
            line.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;")
            for line in _label(node, states)
        )
        fill = f', fillcolor="{COLOURS[states[node.id]]}"' if node.id in states else ""
        lines.append(
            f'  n{number} [label="{label}"{fill}{"" if node.for_each is None else ", peripheries=2"}];'
        )
    lines += [
        f"  n{start} -> n{end}{f' [style=dashed, label={label}]' if label else ''};"
        for start, end, label in _edges(plan)
    ]
    return "\n".join([*lines, "}", ""])


def _plan(document: Document) -> Plan:
    return validation.validate(validation.encode_document(document, DEFAULT_LIMITS), DEFAULT_LIMITS, None)


def _label(node: Definition, states: States) -> Iterator[str]:
    for line in (node.id, node.action if node.action != node.id else "", states.get(node.id, "")):
        if not line.isprintable():
            yield "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in line)
        elif line:
            yield line


def _edges(plan: Plan) -> Iterator[tuple[int, int, str]]:
    numbers = {id: number for number, id in enumerate(plan.nodes)}
    for number, node in enumerate(plan.nodes.values()):
        labels: dict[str, str] = {}
        for rule in sorted(node.rules, key=lambda rule: [*_EDGE_LABELS].index(rule.name)):
            labels.update(dict.fromkeys(rule.parents, "choose" if rule.choose else _EDGE_LABELS[rule.name]))
        yield from ((numbers[parent], number, label) for parent, label in labels.items())
