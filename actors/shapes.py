"""How scalars, collections and unions cross to JSON and back, with nothing coerced."""

import contextlib
import enum
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from pathlib import PurePath
from typing import Any
from uuid import UUID

import msgspec

from perdure.graph.values import canonical, describe

Schema = dict[str, Any]
Convert = Callable[[Any], Any]

_INTEGER = "^(0|-?[1-9][0-9]{0,99})$"
_DATE = "[0-9]{4}-[0-9]{2}-[0-9]{2}"
_TIME = "[0-9]{2}:[0-9]{2}:[0-9]{2}"
TEXT_FORMS: dict[type, tuple[str, Schema]] = {
    datetime: ("a datetime such as 2030-01-31T09:30:00Z", {"pattern": f"^{_DATE}[Tt ]{_TIME}"}),
    date: ("a date such as 2030-01-31", {"format": "date", "pattern": f"^{_DATE}$"}),
    time: ("a time such as 09:30:00", {"pattern": f"^{_TIME}"}),
    timedelta: ("a timedelta such as PT90S", {"pattern": "^[-+]?[Pp][0-9Tt]"}),
    UUID: ("a UUID", {"format": "uuid", "pattern": "^[0-9a-fA-F]{8}(-?[0-9a-fA-F]{4}){4}[0-9a-fA-F]{8}$"}),
    Decimal: (
        'a Decimal such as "1.50"',
        {"pattern": r"^[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?$"},
    ),
    bytes: ("bytes in base64", {"contentEncoding": "base64", "pattern": "^[A-Za-z0-9+/]*={0,2}$"}),
}


class Misfit(Exception):
    """A part does not fit. Each container adds its key on the way out, so success builds no paths."""

    def __init__(self, cause: str, *keys: object) -> None:
        self.cause = cause
        self.keys = keys


def each(convert: Convert, pairs: Iterable[tuple[Any, Any]]) -> list[Any]:
    results = []
    for key, part in pairs:
        try:
            results.append(convert(part))
        except Misfit as misfit:
            raise Misfit(misfit.cause, key, *misfit.keys) from None
    return results


def at(key: object, convert: Convert, part: Any) -> Any:
    try:
        return convert(part)
    except Misfit as misfit:
        raise Misfit(misfit.cause, key, *misfit.keys) from None


class Definitions:
    """Writes one schema. Only a shape that contains itself goes to `$defs`."""

    def __init__(self) -> None:
        self.schemas: dict[str, Schema] = {}
        self._names: dict[Shape, str] = {}
        self._open: set[Shape] = set()

    def reserve(self, name: str) -> str:
        name = re.sub(r"\W+", "_", name, flags=re.ASCII)
        while name in self.schemas:
            name += "_"
        self.schemas[name] = {}
        return name

    def of(self, shape: "Shape") -> Schema:
        if shape not in self._names:
            if shape in self._open:
                self._names[shape] = self.reserve(shape.name)
            else:
                self._open.add(shape)
                schema = shape.schema(self)
                self._open.remove(shape)
                if shape not in self._names:
                    return schema
                self.schemas[self._names[shape]] = schema
        return {"$ref": f"#/$defs/{self._names[shape]}"}


class Shape:
    """One type's JSON form. The base is plain JSON, which passes as it is."""

    name = "JSON"
    plain = True  # Its values are their own JSON.
    keyable = True  # It can be the key of an object.
    unchanged: frozenset[type] = frozenset()  # Values of exactly these types need no further look.
    parts: Sequence["Shape"] = ()

    def load(self, data: Any) -> Any:
        return data

    def dump(self, value: Any) -> Any:
        return self.load(value)

    def schema(self, definitions: Definitions) -> Schema:
        return {}

    def misfit(self, value: object) -> Misfit:
        return Misfit(f"expected {self.name}, got {describe(value)}")


ANY = Shape()


class Scalar(Shape):
    def __init__(self, kind: type, json_type: str) -> None:
        self.kind, self.json_type = kind, json_type
        self.name = "None" if json_type == "null" else kind.__name__
        self.keyable = kind in (str, int)
        self.unchanged = frozenset([kind])

    def load(self, data: Any) -> Any:
        # JSON has one kind of number, and JSON Schema counts 3.0 as an integer.
        if self.kind is int and type(data) is float and data.is_integer() and abs(data) <= 2**53:
            return int(data)
        return self.dump(data)

    def dump(self, value: Any) -> Any:
        if type(value) is self.kind:
            return value
        if self.kind is float and type(value) is int:
            return float(value) if abs(value) <= 2**53 else value
        if isinstance(value, self.kind) and type(value) is not bool:
            return str.__str__(value) if isinstance(value, str) else self.kind(value)  # type: ignore[call-arg]
        raise self.misfit(value)

    def schema(self, definitions: Definitions) -> Schema:
        return {"type": self.json_type}


SCALARS: dict[Any, Shape] = {
    kind: Scalar(kind, json_type)
    for kind, json_type in [
        (str, "string"),
        (int, "integer"),
        (float, "number"),
        (bool, "boolean"),
        (type(None), "null"),
    ]
}


class Text(Shape):
    """A path, or one of TEXT_FORMS."""

    plain = False

    def __init__(self, kind: type) -> None:
        self.kind = kind
        self.name = kind.__name__
        self.form, self.keywords = TEXT_FORMS.get(kind, ("a path", {}))
        self.pattern = re.compile(self.keywords.get("pattern", ""))

    def load(self, data: Any) -> Any:
        if type(data) is str and self.pattern.match(data):
            with contextlib.suppress(msgspec.ValidationError):
                return (
                    self.kind(data) if issubclass(self.kind, PurePath) else msgspec.convert(data, self.kind)
                )
        raise Misfit(f"expected text holding {self.form}, got {describe(data)} that does not")

    def dump(self, value: Any) -> Any:
        if not isinstance(value, self.kind):
            raise self.misfit(value)
        with contextlib.suppress(Misfit, TypeError):
            text = str(value) if isinstance(value, PurePath) else msgspec.to_builtins(value)
            if type(copy := self.load(text)) is type(value) and copy == value:
                return text
        raise Misfit(f"this {type(value).__name__} would not be read back as an equal {self.name}")

    def schema(self, definitions: Definitions) -> Schema:
        return {"type": "string", **self.keywords}


class Choice(Shape):
    """A Literal or an Enum. Keys carry the type, since True == 1."""

    def __init__(self, name: str, options: Iterable[Any]) -> None:
        self.stored = {(type(one), one): one.value if isinstance(one, enum.Enum) else one for one in options}
        if not all(type(data) in SCALARS for data in self.stored.values()):
            raise TypeError(f"the values of {name} must be text, numbers, booleans or None")
        self.options = {(type(data), data): one for (_, one), data in self.stored.items()}
        if len(self.options) < len(self.stored):
            raise TypeError(f"two values of {name} have the same JSON")
        self.values = sorted(self.stored.values(), key=canonical)
        self.name = f"{name} (one of {canonical(self.values).decode()[1:-1]})"
        self.plain = all(kind in SCALARS for kind, _ in self.stored)
        self.keyable = all(type(data) in (str, int) for data in self.values)

    def load(self, data: Any) -> Any:
        return self._look_up(self.options, data)

    def dump(self, value: Any) -> Any:
        return self._look_up(self.stored, value)

    def _look_up(self, table: dict[Any, Any], value: Any) -> Any:
        try:
            return table[type(value), value]
        except (KeyError, TypeError):
            raise self.misfit(value) from None

    def schema(self, definitions: Definitions) -> Schema:
        return {"enum": list(self.values)}


class Flags(Shape):
    plain = False

    def __init__(self, kind: type[enum.Flag]) -> None:
        self.kind, self.name = kind, kind.__name__

    def load(self, data: Any) -> Any:
        with contextlib.suppress(ValueError):
            if type(data) is int and (flags := self.kind(data)).value == data:
                return flags
        raise self.misfit(data)

    def dump(self, value: Any) -> Any:
        if type(value) is not self.kind:
            raise self.misfit(value)
        return value.value

    def schema(self, definitions: Definitions) -> Schema:
        return {"type": "integer"}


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
