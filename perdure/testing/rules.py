"""The four dependency rules, written a second time: no counters, only a look at every parent."""

from collections.abc import Callable
from typing import Any

from perdure.graph.conditions import Comparison, Condition, Ending, Negation
from perdure.graph.errors import BadValue
from perdure.graph.facts import Ended
from perdure.graph.plan import Rule
from perdure.graph.values import Ref, pick

Endings = dict[str, tuple[int, Ended]]  # of the parents that have ended, each with its sequence number
Read = Callable[[Ref], Any]

MISFIT = "misfit"  # unknown, because of a missing path or mismatched types


def judge(rule: Rule, endings: Endings, read: Read) -> tuple[str | None, str | None]:
    """A group's verdict (None while it is unknown) and, for ANY_SUCCESS, the winner."""
    successes = sorted((seq, id) for id, (seq, ending) in endings.items() if ending.state == "SUCCEEDED")
    complete = len(endings) == len(rule.parents)
    if rule.when is not None:
        value = _value(rule.when, endings, read)
        if isinstance(value, bool):
            return ("TRUE" if value else "FALSE"), None
        return (("BAD" if value == MISFIT else "FALSE") if complete else None), None
    if rule.name == "ALL_SUCCESS" and len(successes) < len(endings):
        return "FALSE", None
    if rule.name != "ANY_SUCCESS":
        return ("TRUE" if complete else None), None
    if not successes:
        return ("FALSE" if complete else None), None
    if rule.choose and not complete:
        return None, None
    return ("UNRESOLVED", None) if rule.choose and len(successes) > 1 else ("TRUE", successes[0][1])


def _value(condition: Condition, endings: Endings, read: Read) -> bool | str | None:
    if isinstance(condition, Negation):
        value = _value(condition.part, endings, read)
        return not value if isinstance(value, bool) else value
    if isinstance(condition, Ending | Comparison):
        if condition.node not in endings:
            return None
        _, ending = endings[condition.node]
        if isinstance(condition, Ending):
            return getattr(ending, condition.field) in condition.among
        if ending.state != "SUCCEEDED" or ending.result is None:
            return None
        try:
            return _compare(pick(read(ending.result), condition.path), condition.op, condition.value)
        except BadValue:
            return MISFIT
    values = [_value(part, endings, read) for part in condition.parts]
    if values.count(True) >= condition.count:
        return True
    if len(values) - values.count(False) < condition.count:
        return False
    return MISFIT if MISFIT in values else None


def _alike(left: object, right: object) -> bool:
    return type(left) is type(right) or {type(left), type(right)} == {int, float}


def _same(left: Any, right: Any) -> bool:
    if not _alike(left, right) or left != right:
        return False
    keys = left if isinstance(left, dict) else range(len(left)) if isinstance(left, list) else ()
    return all(_same(left[key], right[key]) for key in keys)


def _compare(left: Any, op: str, right: Any) -> bool | str:
    if op == "in" and isinstance(right, list):
        return any(_same(left, item) for item in right)
    if op in ("==", "!="):
        comparable = _alike(left, right) or left is None or right is None
        return _same(left, right) == (op == "==") if comparable else MISFIT
    if not _alike(left, right):
        return MISFIT
    if op == "in":
        return left in right
    return bool({"<": left < right, "<=": left <= right, ">": left > right, ">=": left >= right}[op])
