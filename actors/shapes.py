"""A shape is one type's way to JSON and back, with nothing coerced. Here are the base and the scalars."""

import contextlib
import enum
import re
from collections.abc import Callable, Iterable, Sequence
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from pathlib import PurePath
from typing import Any
from uuid import UUID

import msgspec

from perdure.graph.values import canonical, describe

Schema = dict[str, Any]
Convert = Callable[[Any], Any]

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
            return str.__str__(value) if isinstance(value, str) else self.kind(value)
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
