"""Typed values: from an annotation to a codec that carries its values through JSON exactly."""

import collections.abc as abc
import contextlib
import enum
import functools
import inspect
import threading
import types
import typing
from pathlib import PurePath
from typing import Any, get_args, get_origin

import attrs
import msgspec

from perdure.actors import class_shapes, shapes
from perdure.actors.class_shapes import Field, Keyed, Model, Record
from perdure.actors.container_shapes import Alias, Either, Items, Row, Table, in_order
from perdure.actors.shapes import ANY, SCALARS, Misfit, Shape
from perdure.graph.errors import BadValue, UsageError
from perdure.graph.values import describe, join

_COLLECTIONS: dict[Any, type] = {
    **dict.fromkeys([list, abc.Sequence, abc.MutableSequence, abc.Collection, abc.Iterable], list),
    **dict.fromkeys([set, abc.MutableSet], set),
    **dict.fromkeys([frozenset, abc.Set], frozenset),
}
_WRAPPERS = (typing.Annotated, typing.Required, typing.NotRequired, typing.Final)


def _bad_value(error: Misfit | RecursionError, path: str) -> BadValue:
    if isinstance(error, Misfit):
        return BadValue(functools.reduce(join, error.keys, path), error.cause)
    return BadValue(path, "nested too deeply to convert (see the limit nesting), or contains itself")


class Codec:
    """Carries the values of one type to JSON data and back. Both ways raise BadValue."""

    def __init__(self, shape: Shape) -> None:
        self._shape = shape
        self._unchanged = shape.unchanged

    @functools.cached_property
    def _runs_constructors(self) -> bool:
        found = [self._shape]
        for shape in found:
            found.extend(part for part in shape.parts if part not in found)
        return any(isinstance(shape, Record) for shape in found)

    def dump(self, value: Any, path: str = "") -> Any:
        """JSON data that loads as an equal value. It may share parts with `value`."""
        if type(value) in self._unchanged:
            return value
        shape = self._shape
        try:
            data = shape.dump(value)
            # A converter, a validator or __post_init__ may change or refuse what it is given again.
            if self._runs_constructors and (again := shape.dump(shape.load(data))) != data:
                raise Misfit("its class would change it when it is read back", *_difference(data, again))
        except (Misfit, RecursionError) as error:
            raise _bad_value(error, path) from None
        return data

    def load(self, data: Any, path: str = "") -> Any:
        """The typed value, with nothing coerced. It may share parts with `data`."""
        if type(data) in self._unchanged:
            return data
        try:
            return self._shape.load(data)
        except (Misfit, RecursionError) as error:
            raise _bad_value(error, path) from None

    def schema(self) -> dict[str, Any]:
        """A self-contained JSON Schema (2020-12) of what `load` accepts, users' validators apart."""
        definitions = shapes.Definitions()
        schema = definitions.of(self._shape)
        return {**schema, "$defs": definitions.schemas} if definitions.schemas else schema


def _difference(one: Any, other: Any) -> list[object]:
    if type(one) is type(other) and type(one) in (dict, list) and len(one) == len(other):
        for key in one if type(one) is dict else range(len(one)):
            if (type(one) is list or key in other) and one[key] != other[key]:
                return [key, *_difference(one[key], other[key])]
    return []


class Codecs:
    """The codecs of one App."""

    def __init__(self) -> None:
        self._codecs: dict[Any, Codec] = {}
        self._shapes: dict[Any, Shape] = {}
        self._building = threading.RLock()  # Sync bodies ask from their own threads.

    @functools.cached_property
    def _converter(self) -> Any:
        return class_shapes.new_converter()

    def of(self, annotation: Any) -> Codec:
        """The codec for `annotation`, or UsageError if JSON cannot carry its values."""
        key = _key(annotation)
        if codec := self._codecs.get(key):
            return codec
        with self._building:
            finished = dict(self._shapes)
            try:
                return self._codecs.setdefault(key, Codec(self._shape(annotation)))
            except (TypeError, NameError, RecursionError) as error:
                self._shapes = finished
                raise UsageError(
                    f"values of the type {_name(annotation)} cannot be stored: {error}"
                ) from None

    def dump_untyped(self, value: Any, path: str = "") -> Any:
        """JSON data for a value with no annotation, going by the type that each part has."""
        if type(value) in SCALARS:
            return value
        try:
            if type(value) in (dict, list) and (copy := _plain_copy(value)) is not None:
                return copy
            return self._untyped(value)
        except (Misfit, RecursionError) as error:
            raise _bad_value(error, path) from None

    def _untyped(self, value: Any) -> Any:
        kind = type(value)
        if kind in SCALARS:
            return value
        if isinstance(value, enum.Enum):
            return self._untyped(value.value)
        if isinstance(value, list | tuple | set | frozenset):
            items = shapes.each(self._untyped, enumerate(value))
            return in_order(items) if isinstance(value, set | frozenset) else items
        if isinstance(value, abc.Mapping):
            keys = [self._untyped(key) for key in value]
            if not all(type(key) in (str, int) for key in keys) or len(set(map(str, keys))) < len(keys):
                raise Misfit("keys must be text or whole numbers, and differ when written as text")
            return dict(zip(map(str, keys), shapes.each(self._untyped, value.items()), strict=True))
        if class_shapes.is_record(kind) and not class_shapes.is_pydantic(kind):
            fields, derived = class_shapes.fields_of(kind)
            names = {field.key: field.attribute for field in fields}
            if not derived:  # Otherwise only the typed codec can tell whether something would be lost.
                return self._untyped({key: getattr(value, name) for key, name in names.items()})
        with contextlib.suppress(UsageError):
            codec = self.of(next((base for base in (str, int, float) if isinstance(value, base)), kind))
            if kind is not object:
                return codec._shape.dump(value)
        raise Misfit(f"{describe(value)} has no JSON form; convert it")

    def _shape(self, annotation: Any) -> Shape:
        key = _key(annotation)
        if key not in self._shapes:
            self._shapes[key] = self._build(annotation)
        return self._shapes[key]

    def _build(self, annotation: Any) -> Shape:
        origin, arguments = get_origin(annotation) or annotation, get_args(annotation)
        if any(annotation is plain for plain in (Any, object, inspect.Parameter.empty)):
            return ANY
        if annotation is None or annotation is typing.NoReturn or annotation is typing.Never:
            return SCALARS[type(None)]
        if class_shapes.is_pydantic(annotation):
            return Model(annotation)
        if arguments and (origin in _WRAPPERS or getattr(origin, "_name", "") == "ReadOnly"):
            return self._shape(arguments[0])
        if isinstance(annotation, typing.NewType):
            return self._shape(annotation.__supertype__)
        if isinstance(annotation, typing.TypeVar):
            return self._shape(annotation.__bound__ or Any)
        if origin is typing.Literal:
            return shapes.Choice("Literal", arguments)
        if origin is typing.Union or origin is types.UnionType:
            members = list(dict.fromkeys(map(self._shape, sorted(arguments, key=repr))))
            return ANY if ANY in members else Either(members) if members[1:] else members[0]
        if type(origin).__name__ == "TypeAliasType":  # typing_extensions has its own.
            alias = self._shapes[_key(annotation)] = Alias(origin.__name__)
            holder = types.SimpleNamespace(__annotations__={"value": origin.__value__})
            scope = {**vars(inspect.getmodule(origin) or types), origin.__name__: origin}
            value = typing.get_type_hints(holder, scope, include_extras=True)["value"]
            bound = dict(zip(origin.__type_params__, arguments, strict=False))
            alias.parts = [self._shape(_substitute(value, bound))]
            return alias.parts[0] if alias.parts[0].plain or alias.parts[0].keyable else alias
        if isinstance(annotation, str | typing.ForwardRef):
            raise TypeError(f"the name {annotation!r} is not resolved")
        if not isinstance(origin, type):
            raise TypeError(f"{_name(annotation)} has no JSON form")
        return self._build_builtin(annotation, origin, arguments) or self._build_class(annotation, origin)

    def _build_builtin(self, annotation: Any, kind: type, arguments: tuple[Any, ...]) -> Shape | None:
        if kind in SCALARS:
            return SCALARS[kind]
        if kind in shapes.TEXT_FORMS or issubclass(kind, PurePath):
            return shapes.Text(kind)
        if issubclass(kind, enum.Flag):
            return shapes.Flags(kind)
        if issubclass(kind, enum.Enum):
            return shapes.Choice(kind.__name__, kind)
        if kind in (dict, abc.Mapping, abc.MutableMapping):
            return Table(*map(self._shape, arguments or (str, Any)))
        if kind is tuple and hasattr(annotation, "__args__") and ... not in arguments:
            parts = [self._shape(argument) for argument in arguments]
            return Row(tuple, f"tuple[{', '.join(part.name for part in parts)}]", parts)
        if kind is tuple or kind in _COLLECTIONS:
            return Items(_COLLECTIONS.get(kind, tuple), self._shape(arguments[0] if arguments else Any))
        return None

    def _build_class(self, annotation: Any, kind: Any) -> Shape:
        # Each shape is noted before its fields are built, so that a field can refer back to it.
        key = _key(annotation)
        if issubclass(kind, tuple) and hasattr(kind, "_fields"):
            named: Any = kind
            row = self._shapes[key] = Row(kind, kind.__name__, optional=len(named._field_defaults))
            hints = _hints(annotation)
            row.parts = [self._shape(hints.get(name, Any)) for name in named._fields]
            return row
        if hasattr(kind, "__required_keys__"):
            hints = _hints(annotation)
            shape = Keyed(kind.__name__, [Field(name, name, _required(kind, name, hints)) for name in hints])
        elif class_shapes.is_record(kind):
            hints = _hints(annotation)
            shape = Record(kind, self._converter)
        else:
            raise TypeError(
                f"{_name(annotation)} has no JSON form; use JSON types, a dataclass, an attrs class "
                "or a pydantic model"
            )
        self._shapes[key] = shape
        shape.finish([self._shape(hints.get(field.attribute, Any)) for field in shape.fields.values()])
        return shape


def _plain_copy(value: Any) -> Any:
    try:
        copy = msgspec.json.decode(msgspec.json.encode(value))
        return copy if copy == value else None
    except (TypeError, ValueError, OverflowError, msgspec.MsgspecError):
        return None


def _key(annotation: Any) -> Any:
    try:
        hash(annotation)
    except TypeError:  # Annotated may carry anything.
        return (get_origin(annotation), *map(_key, get_args(annotation))) if get_args(annotation) else ()
    return annotation


def _name(annotation: Any) -> str:
    return annotation.__qualname__ if isinstance(annotation, type) else repr(annotation)


def _required(kind: Any, name: str, hints: dict[str, Any]) -> bool:
    # __required_keys__ misses these marks when annotations are strings.
    mark = get_origin(hints[name])
    return mark is typing.Required or (mark is not typing.NotRequired and name in kind.__required_keys__)


def _hints(annotation: Any) -> dict[str, Any]:
    """The types of a class's fields, with its type variables and those of its bases filled in."""
    kind = get_origin(annotation) or annotation
    try:
        hints = typing.get_type_hints(kind, include_extras=True)
    except NameError:  # A class made in a function can still name itself.
        hints = typing.get_type_hints(kind, localns={kind.__name__: kind}, include_extras=True)
    if attrs.has(kind):
        hints = {field.name: field.type for field in attrs.fields(kind) if field.type} | hints
    filled: dict[str, Any] = {}
    lineage = [annotation]
    for ancestor in lineage:
        owner = get_origin(ancestor) or ancestor
        if isinstance(owner, type):
            bound = dict(zip(getattr(owner, "__parameters__", ()), get_args(ancestor), strict=False))
            bound[typing.Self] = annotation
            for name in inspect.get_annotations(owner).keys() & hints.keys():
                # A TypedDict repeats its bases' fields, so a base may still have variables to fill.
                if name not in filled or hasattr(kind, "__required_keys__"):
                    filled[name] = _substitute(filled.get(name, hints[name]), bound)
            bases = vars(owner).get("__orig_bases__", owner.__bases__)
            lineage += [_substitute(base, bound) for base in bases if get_origin(base) is not typing.Generic]
    return hints | filled


def _substitute(hint: Any, bound: dict[Any, Any]) -> Any:
    if isinstance(hint, typing.TypeVar) or hint is typing.Self:
        return bound.get(hint, hint)
    origin, arguments = get_origin(hint), get_args(hint)
    filled = tuple(_substitute(argument, bound) for argument in arguments)
    if filled == arguments:
        return hint
    return (typing.Union if origin is types.UnionType else origin)[filled if filled[1:] else filled[0]]
