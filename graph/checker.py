"""Collects the problems of a document, each with its place, and checks the form of plain JSON."""

from collections.abc import Collection
from typing import Any

from perdure.graph.errors import Problem, quote, suggest
from perdure.graph.limits import Limits
from perdure.graph.values import describe

HINT_BUDGET = 500_000  # names compared, times the length of the unknown one


class Checker:
    """Paths are given relative to the node being read, and only spelled out when there is a problem."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.problems: list[Problem] = []
        self.places: dict[str, tuple[str, int]] = {}  # node id: where its definition stands
        self._place: tuple[str, int] | None = None
        self._id: object = None
        self._hint_budget = HINT_BUDGET

    def problem(self, code: str, path: str, message: str) -> None:
        if self._place is not None:
            path = f"{self._place[0]}[{self._place[1]}]{'.' if path else ''}{path}"
            if isinstance(self._id, str):
                message = f"node {quote(self._id)}: {message}"
        self.problems.append(Problem(code, path, message))

    def report(self, code: str, node: str, path: str, message: str) -> None:
        """A problem with a node that was read earlier."""
        self._place, self._id = self.places.get(node), node
        self.problem(
            code, path if self._place else "", message if self._place else f"node {quote(node)}: {message}"
        )
        self._place = None

    def hint(self, name: object, known: Collection[str]) -> str:
        """The nearest valid name, for as long as looking for it stays cheap."""
        self._hint_budget -= len(known) * len(str(name))
        return suggest(name, known) if self._hint_budget >= 0 else ""

    def expect(self, value: object, kind: type, path: str, wanted: str) -> bool:
        if type(value) is kind:
            return True
        hint = "; put it in quotes" if kind is str and isinstance(value, int | float) else ""
        self.problem("bad_type", path, f"expected {wanted}, got {describe(value)}{hint}")
        return False

    def fields(self, document: dict[str, Any], path: str, known: Collection[str], *required: str) -> bool:
        """Check an object's field names. Returns whether the required ones are there."""
        for name in document:
            if name not in known:
                hint = self.hint(name, known) or f"; the fields are {', '.join(sorted(known))}"
                self.problem("unknown_field", _at(path, name), f"unknown field {quote(name)}{hint}")
        missing = [name for name in required if name not in document]
        for name in missing:
            self.problem("missing_field", _at(path, name), f"the field {quote(name)} is missing")
        return not missing

    def choice(self, value: object, path: str, known: Collection[str], what: str) -> str | None:
        """One of some names, in any case."""
        for name in known:
            if isinstance(value, str) and value.lower() == name.lower():
                return name
        hint = self.hint(str(value).upper(), known) or self.hint(value, known)
        self.problem("bad_value", path, f"unknown {what} {quote(value)}{hint or '; use ' + ', '.join(known)}")
        return None

    def flag(self, document: dict[str, Any], path: str, name: str) -> bool:
        value = document.get(name, False)
        return self.expect(value, bool, _at(path, name), "true or false") and value


def _at(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name
