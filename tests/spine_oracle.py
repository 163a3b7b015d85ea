"""A naive evaluator of graph documents, which scans everything and shares no code with Perdure.

`ends` maps each node that has ended to its End. Truth values are True, False and None (unknown).
"""

import operator
from typing import Any, NamedTuple

COMPARE = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "in": lambda left, right: left in right,
}


class End(NamedTuple):
    state: str
    reason: str | None = None
    result: Any = None


def groups(node):
    found = [
        {"rule": "ALL_SUCCESS", "nodes": [g]} if isinstance(g, str) else g for g in node.get("after", [])
    ]
    implied = {"all": ["ALL_SUCCESS"], "first": ["ANY_SUCCESS"], "outcomes": ["ALL_TERMINAL"]}
    for source in node.get("inputs", {}).values():
        [(form, ids)] = source.items()
        for rule in implied.get(form, ["ALL_TERMINAL", "ANY_SUCCESS"]):
            if not any(g["rule"] == rule and set(g["nodes"]) == set(ids) for g in found):
                found.append({"rule": rule, "nodes": ids})
    return found


def threshold(condition):
    parts = condition.get("all") or condition.get("any") or condition["of"]
    return condition.get("at_least", len(parts) if "all" in condition else 1), parts


def leaves(condition, wanted=True):
    """Each test of a parent, with the value of it that helps the whole to be true."""
    if "node" in condition:
        return [(condition, wanted)]
    if "not" in condition:
        return leaves(condition["not"], not wanted)
    return [leaf for part in threshold(condition)[1] for leaf in leaves(part, wanted)]


def parents(group):
    return group["nodes"] if "nodes" in group else [leaf["node"] for leaf, _ in leaves(group["when"])]


def leaf_value(leaf, end):
    if end is None:
        return None
    if "op" not in leaf:
        return end.state in leaf["state"] if "state" in leaf else end.reason in leaf["reason"]
    if end.state != "SUCCEEDED" or leaf["path"] not in end.result:
        return None
    return COMPARE[leaf["op"]](end.result[leaf["path"]], leaf["value"])


def kleene(condition, value_of, wanted=True):
    if "node" in condition:
        return value_of(condition, wanted)
    if "not" in condition:
        value = kleene(condition["not"], value_of, not wanted)
        return None if value is None else not value
    count, parts = threshold(condition)
    values = [kleene(part, value_of, wanted) for part in parts]
    return (
        True if values.count(True) >= count else False if len(parts) - values.count(False) < count else None
    )


def truth(condition, ends):
    return kleene(condition, lambda leaf, _: leaf_value(leaf, ends.get(leaf["node"])))


def faulty(condition, ends):
    """Whether a missing path is among what leaves the condition undecided."""
    if truth(condition, ends) is not None:
        return False
    if "node" in condition:
        return ends[condition["node"]].state == "SUCCEEDED"
    parts = [condition["not"]] if "not" in condition else threshold(condition)[1]
    return any(faulty(part, ends) for part in parts)


def decide(group, ends):
    """TRUE, FALSE, BAD or UNKNOWN."""
    states = [ends[id].state if id in ends else None for id in parents(group)]
    if group["rule"] == "PREDICATE":
        value = truth(group["when"], ends)
        if value is None and all(states):
            return "BAD" if faulty(group["when"], ends) else "FALSE"
    elif group["rule"] == "ALL_TERMINAL":
        value = all(states) or None
    elif group["rule"] == "ANY_SUCCESS":
        value = True if "SUCCEEDED" in states else False if all(states) else None
    else:
        value = False if set(states) - {"SUCCEEDED", None} else all(states) or None
    return {True: "TRUE", False: "FALSE", None: "UNKNOWN"}[value]


def due(node, ends):
    """What must become of a node that has not started: "run", an ended state, or None for nothing yet."""
    verdicts = {decide(group, ends) for group in groups(node)}
    if "FALSE" in verdicts:
        return "FAILED" if node.get("on_false") == "fail" else "SKIPPED"
    return None if "UNKNOWN" in verdicts else "FAILED" if "BAD" in verdicts else "run"


def final_ends(document, bodies, imposed, reasons):
    """How every node ends, whatever the order. Skips by hand and cancellations are `imposed`, and the reasons
    of skips, which do depend on order, are as recorded."""
    ends = dict(imposed)
    for _ in document["nodes"]:
        for node in document["nodes"]:
            id = node["id"]
            if id not in ends and (fate := due(node, ends)):
                ends[id] = bodies[id] if fate == "run" else End(fate, reasons.get(id))
    return ends


def would_hold(group, ends, broken):
    """Whether the group holds, or might if some of its broken parents had succeeded."""
    if group["rule"] != "PREDICATE":
        return decide(group, {**ends, **dict.fromkeys(broken, End("SUCCEEDED"))}) == "TRUE"

    def at_best(leaf, wanted):
        mendable = leaf["node"] in broken and success_helps(leaf, wanted)
        return wanted if mendable else leaf_value(leaf, ends[leaf["node"]])

    return kleene(group["when"], at_best) is True


def success_helps(leaf, wanted):
    return "op" in leaf or leaf_value(leaf, End("SUCCEEDED")) == wanted


def needs(group, id, ends):
    if group["rule"] != "PREDICATE":
        return group["rule"] != "ALL_TERMINAL" and id in group["nodes"]
    return decide(group, ends) != "TRUE" and any(
        leaf["node"] == id and success_helps(leaf, wanted) and leaf_value(leaf, ends[id]) != wanted
        for leaf, wanted in leaves(group["when"])
    )


def unforgiven(document, ends):
    nodes = document["nodes"]
    broken = {
        id for id, end in ends.items() if end.state in ("FAILED", "CANCELLED") or end.reason == "skipped"
    }
    for _ in nodes:
        for node in nodes:
            if ends[node["id"]].state == "SKIPPED" and all(would_hold(g, ends, broken) for g in groups(node)):
                broken.add(node["id"])

    def absorbed(id):
        paths = [
            (group["rule"] == "ANY_SUCCESS" and decide(group, ends) == "TRUE") or absorbed(node["id"])
            for node in nodes
            for group in groups(node)
            if needs(group, id, ends)
        ]
        return bool(paths) and all(paths)

    return {n["id"] for n in nodes if n["id"] in broken and not n.get("optional") and not absorbed(n["id"])}
