"""Conditions on parents, and their evaluation in Kleene's three-valued logic (None is unknown)."""

import operator
from collections.abc import Callable, Iterator
from typing import Any

from msgspec import Struct

from perdure.graph.errors import BadValue, quote
from perdure.graph.values import describe, pick

ORDERINGS: dict[str, Callable[[Any, Any], bool]] = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
OPERATORS = ("==", "!=", *ORDERINGS, "in")


class Ending(Struct, frozen=True):
    """The node ended with one of these states, or one of these reasons."""

    node: str
    field: str
    among: tuple[str, ...]


class Comparison(Struct, frozen=True):
    node: str
    path: str
    op: str
    value: Any


class Threshold(Struct, frozen=True):
    """At least `count` of the parts hold. `all` and `any` are its two extremes."""

    count: int
    parts: tuple["Condition", ...]


class Negation(Struct, frozen=True):
    part: "Condition"


Leaf = Ending | Comparison
Condition = Leaf | Threshold | Negation


def leaves(condition: Condition) -> list[Leaf]:
    return [leaf for leaf, _ in signed_leaves(condition)]


def signed_leaves(condition: Condition, wanted: bool = True) -> Iterator[tuple[Leaf, bool]]:
    """Each leaf, with the value of it that helps the whole to come out as `wanted`."""
    if isinstance(condition, Threshold):
        for part in condition.parts:
            yield from signed_leaves(part, wanted)
    elif isinstance(condition, Negation):
        yield from signed_leaves(condition.part, not wanted)
    else:
        yield condition, wanted


def compare(leaf: Comparison, result: Any) -> bool:
    """Raises BadValue for a missing path or mismatched types."""
    left, right = pick(result, leaf.path), leaf.value
    if leaf.op == "in":
        if isinstance(right, list):
            return any(_equal(left, item) for item in right)
        if isinstance(left, str):
            return left in right
    elif leaf.op in ORDERINGS:
        if _kind(left) is _kind(right):
            return ORDERINGS[leaf.op](left, right)
    elif _kind(left) is _kind(right) or left is None or right is None:
        return _equal(left, right) == (leaf.op == "==")
    raise BadValue(leaf.path, f"cannot apply {quote(leaf.op)} to {describe(left)} and {describe(right)}")


def _equal(left: Any, right: Any) -> bool:
    """As in JSON, where true is not 1 at any depth."""
    if _kind(left) is not _kind(right) or left != right:
        return False
    if isinstance(left, dict):
        return all(_equal(part, right[key]) for key, part in left.items())
    return not isinstance(left, list) or all(map(_equal, left, right))


def _kind(value: object) -> type:
    return float if type(value) is int else type(value)


def could_be(condition: Condition, wanted: bool, values: Callable[[Leaf], set[bool]]) -> bool:
    """Whether the condition can come out as `wanted`, given the values that each leaf might take."""
    if isinstance(condition, Negation):
        return could_be(condition.part, not wanted, values)
    if isinstance(condition, Threshold):
        needed = condition.count if wanted else len(condition.parts) - condition.count + 1
        return sum(could_be(part, wanted, values) for part in condition.parts) >= needed
    return wanted in values(condition)


class Cell(Struct, eq=False):
    """One part of a condition under evaluation."""

    condition: Condition
    parent: "Cell | None"
    value: bool | None = None
    true: int = 0
    false: int = 0

    def set(self, value: bool) -> None:
        self.value = value
        parent = self.parent
        if parent is None or parent.value is not None:
            return
        if not isinstance(parent.condition, Threshold):
            parent.set(not value)
            return
        parent.true += value
        parent.false += not value
        if parent.true >= parent.condition.count:
            parent.set(True)
        elif len(parent.condition.parts) - parent.false < parent.condition.count:
            parent.set(False)

    @property
    def matters(self) -> bool:
        """Whether nothing above this part has been decided without it."""
        return self.value is None and (self.parent is None or self.parent.matters)


class Evaluation:
    """Takes parents one at a time, so that a condition on n parents costs n in all."""

    def __init__(self, condition: Condition) -> None:
        self.cells: dict[str, list[Cell]] = {}
        self.faults: list[tuple[Cell, str]] = []
        self.root = self._build(condition, None)

    def _build(self, condition: Condition, parent: Cell | None) -> Cell:
        cell = Cell(condition, parent)
        if isinstance(condition, Threshold):
            for part in condition.parts:
                self._build(part, cell)
        elif isinstance(condition, Negation):
            self._build(condition.part, cell)
        else:
            self.cells.setdefault(condition.node, []).append(cell)
        return cell

    def learn(self, node: str, state: str, reason: str | None, result: Any) -> None:
        for cell in self.cells[node]:
            leaf = cell.condition
            if isinstance(leaf, Ending):
                cell.set((state if leaf.field == "state" else reason) in leaf.among)
            elif isinstance(leaf, Comparison) and state == "SUCCEEDED":
                try:
                    cell.set(compare(leaf, result))
                except BadValue as error:
                    self.faults.append((cell, f"in the result of {quote(node)}, {error}"))

    @property
    def fault(self) -> str | None:
        """The missing path or type mismatch that leaves the condition undecided, if any."""
        return min((message for cell, message in self.faults if cell.matters), default=None)
