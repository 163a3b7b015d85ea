"""How collections, unions and aliases cross to JSON and back."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from perdure.actors.shapes import ANY, SCALARS, Convert, Definitions, Misfit, Schema, Shape, at, each
from perdure.graph.values import canonical, describe

_INTEGER = "^(0|-?[1-9][0-9]{0,99})$"


class Items(Shape):
    """A list, a set, or a tuple of any length."""

    keyable = False

    def __init__(self, kind: type, item: Shape) -> None:
        self.kind, self.item, self.parts = kind, item, [item]
        self.name = f"{kind.__name__}[{item.name}]"
        self.plain = kind is list and item.plain
        self.unique = kind in (set, frozenset)

    def _ready(self, parts: Iterable[Any]) -> bool:
        return self.item is ANY or self.item.unchanged.issuperset(map(type, parts))

    def load(self, data: Any) -> Any:
        if type(data) is not list:
            raise self.misfit(data)
        items = data if self._ready(data) else each(self.item.load, enumerate(data))
        if self.kind is list:
            return items
        try:
            value = self.kind(items)
        except TypeError:
            raise Misfit(f"expected {self.name}, got items that cannot be in a set") from None
        if len(value) < len(items):
            raise Misfit(f"expected {self.name}, got a list that repeats an item")
        return value

    def dump(self, value: Any) -> Any:
        if not isinstance(value, set | frozenset if self.unique else self.kind):
            raise self.misfit(value)
        parts: Any = value
        items = list(parts) if self._ready(parts) else each(self.item.dump, enumerate(parts))
        return in_order(items) if self.unique else items

    def schema(self, definitions: Definitions) -> Schema:
        unique = {"uniqueItems": True} if self.unique else {}
        return {"type": "array", "items": definitions.of(self.item), **unique}


def in_order(items: list[Any]) -> list[Any]:
    """The dumped items of a set, in an order that owes nothing to hashing."""
    try:
        return sorted(items, key=None if set(map(type, items)) in ({str}, {int}) else canonical)
    except (TypeError, ValueError):
        raise Misfit("the set holds an item that is not JSON") from None


class Row(Shape):
    """A tuple of fixed length, or a NamedTuple, whose last `optional` items have defaults."""

    plain = keyable = False

    def __init__(self, kind: type, name: str, parts: Sequence[Shape] = (), optional: int = 0) -> None:
        self.kind, self.name, self.parts, self.optional = kind, name, parts, optional

    def load(self, data: Any) -> Any:
        if type(data) is not list or not 0 <= len(self.parts) - len(data) <= self.optional:
            raise self.misfit(data)
        items = [at(index, self.parts[index].load, part) for index, part in enumerate(data)]
        return tuple(items) if self.kind is tuple else self.kind(*items)

    def dump(self, value: Any) -> Any:
        if not isinstance(value, tuple) or len(value) != len(self.parts):
            raise self.misfit(value)
        return [at(index, self.parts[index].dump, part) for index, part in enumerate(value)]

    def schema(self, definitions: Definitions) -> Schema:
        items = {"prefixItems": [definitions.of(part) for part in self.parts]} if self.parts else {}
        most = len(self.parts)
        return {"type": "array", **items, "minItems": most - self.optional, "maxItems": most}


class Table(Shape):
    """A dict. Integer keys are written in decimal."""

    keyable = False

    def __init__(self, key: Shape, item: Shape) -> None:
        if not key.keyable:
            raise TypeError(f"JSON keys are text, so {key.name} cannot be a key")
        self.key = SCALARS[str] if key is ANY else key
        self.item, self.parts = item, [item]
        self.name = f"dict[{self.key.name}, {item.name}]"
        self.plain = self.key is SCALARS[str] and item.plain

    def load(self, data: Any) -> Any:
        if type(data) is not dict:
            raise self.misfit(data)
        return self._convert(data, self._load_key, self.item.load)

    def dump(self, value: Any) -> Any:
        if not isinstance(value, dict | Mapping):
            raise self.misfit(value)
        return self._convert(value if type(value) is dict else dict(value), self._dump_key, self.item.dump)

    def _convert(self, table: dict[Any, Any], convert_key: Convert, convert: Convert) -> Any:
        same_keys = self.key is SCALARS[str] and self.key.unchanged.issuperset(map(type, table))
        if same_keys and (self.item is ANY or self.item.unchanged.issuperset(map(type, table.values()))):
            return table
        try:
            keys = table if same_keys else [convert_key(key) for key in table]
        except Misfit as misfit:
            raise Misfit(f"a key does not fit: {misfit.cause}") from None
        result = dict(zip(keys, each(convert, table.items()), strict=True))
        if len(result) < len(table):
            raise Misfit(f"two keys are the same {self.key.name}")
        return result

    def _load_key(self, text: Any) -> Any:
        try:
            return self.key.load(text)
        except Misfit:
            if type(text) is str and re.fullmatch(_INTEGER, text):
                return self.key.load(int(text))
            raise

    def _dump_key(self, key: Any) -> str:
        text = str(self.key.dump(key))
        if self._load_key(text) != key:
            raise Misfit(f"{describe(key)} would be read back as text")
        return text

    def schema(self, definitions: Definitions) -> Schema:
        schema = {"type": "object", "additionalProperties": definitions.of(self.item)}
        if self.key is not SCALARS[str]:
            schema["propertyNames"] = _as_key(definitions.of(self.key))
        return schema


def _as_key(schema: Schema) -> Schema:
    if "anyOf" in schema:
        return {"anyOf": [_as_key(member) for member in schema["anyOf"]]}
    if "enum" in schema:
        return {"enum": [str(option) for option in schema["enum"]]}
    return {"pattern": _INTEGER} if schema.get("type") == "integer" else schema


class Either(Shape):
    """A union. Python holds `A | B` equal to `B | A`, so the written order decides nothing."""

    def __init__(self, members: Iterable[Shape]) -> None:
        self.parts = sorted(members, key=lambda member: ("float" in member.name, member.name))
        self.name = " | ".join(
            sorted((member.name for member in self.parts), key=lambda name: name == "None")
        )
        self.plain = all(member.plain for member in self.parts)
        self.keyable = all(member.keyable for member in self.parts)
        self.unchanged = frozenset().union(*(member.unchanged for member in self.parts))
        others = [member for member in self.parts if member is not SCALARS[type(None)]]
        self.only = others[0] if len(others) == 1 else None

    def load(self, data: Any) -> Any:
        if type(data) in self.unchanged:
            return data
        return self.only.load(data) if self.only else self._choose(data)[1]

    def dump(self, value: Any) -> Any:
        if type(value) in self.unchanged:
            return value
        if self.only and (data := self.only.dump(value)) is not None:
            return data
        fits = self._fits(value, "dump")
        member, data = fits[0]
        if not member.plain:
            if any(other != data for _, other in fits):
                raise self._ambiguous(fits)
            chosen, copy = self._choose(data)
            if chosen is not member and (type(copy) is not type(value) or copy != value):
                raise Misfit(f"in {self.name}, this {member.name} would be read back as {chosen.name}")
        return data

    def _choose(self, data: Any) -> tuple[Shape, Any]:
        fits = self._fits(data, "load")
        if any(type(value) is not type(fits[0][1]) or value != fits[0][1] for _, value in fits[1:]):
            # A member that would write just this data beats one that had to fill in defaults.
            exact = [(member, value) for member, value in fits if member.dump(value) == data]
            if len(exact) != 1:
                raise self._ambiguous(exact or fits)
            return exact[0]
        return fits[0]

    def _fits(self, value: Any, direction: str) -> list[tuple[Shape, Any]]:
        """The members that take `value`, with their results. One that is plain JSON wins outright."""
        fits, misfits = [], []
        for member in self.parts:
            try:
                fits.append((member, getattr(member, direction)(value)))
            except Misfit as misfit:
                misfits.append(misfit)
            else:
                if member.plain:
                    return fits[-1:]
        if fits:
            return fits
        # The member that got furthest is probably the one that was meant.
        misfits.sort(key=lambda misfit: len(misfit.keys))
        raise misfits[-1] if len(misfits[-1].keys) > len(misfits[-2].keys) else self.misfit(value)

    def _ambiguous(self, fits: list[tuple[Shape, Any]]) -> Misfit:
        names = " and ".join(member.name for member, _ in fits)
        return Misfit(f"as JSON this fits both {names}; tell them apart, for example with a Literal field")

    def schema(self, definitions: Definitions) -> Schema:
        return {"anyOf": [definitions.of(member) for member in self.parts]}


class Alias(Shape):
    """A `type` statement. Its one part is set later, since it may contain the alias."""

    plain = keyable = False

    def __init__(self, name: str) -> None:
        self.name = name

    def load(self, data: Any) -> Any:
        return self.parts[0].load(data)

    def dump(self, value: Any) -> Any:
        return self.parts[0].dump(value)

    def schema(self, definitions: Definitions) -> Schema:
        return self.parts[0].schema(definitions)
