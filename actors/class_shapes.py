"""How users' classes cross to JSON and back: attrs, dataclasses, TypedDict and pydantic."""

import contextlib
import dataclasses
import importlib.util
import inspect
from collections.abc import Callable, Sequence
from typing import Annotated, Any, get_args, get_origin

import attrs

from perdure.actors.container_shapes import in_order
from perdure.actors.shapes import Choice, Definitions, Misfit, Schema, Shape, at
from perdure.graph.errors import BadValue, quote, suggest
from perdure.graph.values import canonical, decode, describe, encode


@attrs.define(eq=False)
class Field:
    attribute: str
    key: str
    required: bool
    shape: Shape = attrs.field(init=False)

    def load(self, data: Any, _: object = None) -> Any:
        try:
            return self.shape.load(data)
        except Misfit as misfit:
            raise Misfit(misfit.cause, self.key, *misfit.keys) from None

    def dump(self, value: Any) -> Any:
        return at(self.key, self.shape.dump, value)


def is_record(kind: type) -> bool:
    return attrs.has(kind) or dataclasses.is_dataclass(kind)


def fields_of(kind: type) -> tuple[list[Field], list[str]]:
    """The fields that the constructor takes, and the names of the others that count for equality."""
    if attrs.has(kind):
        declared = attrs.fields(kind)
        return (
            [Field(one.name, one.alias, one.default is attrs.NOTHING) for one in declared if one.init],
            [one.name for one in declared if not one.init and one.eq],
        )
    found, missing = dataclasses.fields(kind), dataclasses.MISSING
    return (
        [
            Field(f.name, f.name, f.default is missing and f.default_factory is missing)
            for f in found
            if f.init
        ],
        [one.name for one in found if not one.init and one.compare],
    )


def new_converter() -> Any:
    """A cattrs converter whose hooks are the strict shapes, in place of its own, which coerce."""
    import cattrs

    converter = cattrs.Converter(detailed_validation=False, use_alias=True)
    converter.register_structure_hook_factory(lambda t: isinstance(t, Field), lambda field: field.load)
    converter.register_unstructure_hook_factory(lambda t: isinstance(t, Field), lambda field: field.dump)
    return converter


class Keyed(Shape):
    """An object with known keys. As it stands, a TypedDict."""

    plain = keyable = False

    def __init__(self, name: str, fields: Sequence[Field]) -> None:
        self.name = name
        self.fields = {field.key: field for field in fields}
        self.required = {field.key for field in fields if field.required}
        self.tags: list[Field] = []

    def finish(self, shapes: Sequence[Shape]) -> None:
        """Give each field its shape. This comes late, since a class may contain itself."""
        self.parts = shapes
        for field, shape in zip(self.fields.values(), shapes, strict=True):
            field.shape = shape
        self.tags = [field for field in self.fields.values() if isinstance(field.shape, Choice)]

    def check_keys(self, data: Any) -> None:
        if not isinstance(data, dict):
            raise self.misfit(data)
        if not data.keys() <= self.fields.keys():
            key = next(key for key in data if key not in self.fields)
            raise Misfit(f"{self.name} has no field {quote(key)}{suggest(key, self.fields)}")
        if not data.keys() >= self.required:
            raise Misfit(f"{self.name} needs the field {quote(min(self.required - data.keys()))}")

    def check_tags(self, data: Any, convert: Callable[[Field, Any], Any] = Field.load) -> None:
        # Tags go first, so that a union does not descend into members that cannot match.
        for field in self.tags:
            if field.key in data:
                convert(field, data[field.key])

    def load(self, data: Any) -> Any:
        self.check_keys(data)
        self.check_tags(data)
        return {key: self.fields[key].load(part) for key, part in data.items()}

    def dump(self, value: Any) -> Any:
        self.check_keys(value)
        self.check_tags(value, Field.dump)
        return {key: self.fields[key].dump(part) for key, part in value.items()}

    def schema(self, definitions: Definitions) -> Schema:
        return {
            "type": "object",
            "properties": {key: definitions.of(field.shape) for key, field in self.fields.items()},
            "required": sorted(self.required),
            "additionalProperties": False,
        }


class Record(Keyed):
    """An attrs class or a dataclass, which cattrs takes apart and builds."""

    def __init__(self, kind: type, converter: Any) -> None:
        from cattrs.gen import make_dict_structure_fn_from_attrs, make_dict_unstructure_fn_from_attrs

        fields, self.derived = fields_of(kind)
        super().__init__(kind.__name__, fields)
        self.kind = kind
        inspect.signature(kind).bind(**self.fields)  # An InitVar or a custom __init__ may want more.
        described: dict[str, Any] = {
            field.attribute: attrs.field(
                alias=field.key,
                type=field,  # type: ignore[call-overload]
                default=attrs.NOTHING if field.required else None,
                kw_only=True,
            )
            for field in fields
        }
        attributes = list(attrs.fields(attrs.make_class("Fields", described, init=False)))
        options: dict[str, Any] = {"_cattrs_use_linecache": False, "_cattrs_use_alias": True}
        # The fields' shapes already have the type variables filled in.
        options["typevar_map"] = {variable.__name__: Any for variable in getattr(kind, "__parameters__", ())}
        self.structure: Any = make_dict_structure_fn_from_attrs(attributes, kind, converter, **options)
        self.unstructure: Any = make_dict_unstructure_fn_from_attrs(attributes, kind, converter, **options)

    def load(self, data: Any) -> Any:
        self.check_keys(data)
        self.check_tags(data)
        try:
            return self.structure(data)
        except (Misfit, RecursionError):
            raise
        except Exception as error:
            # A validator's message often quotes the value, which may be private.
            field = next((part for part in error.args if isinstance(part, attrs.Attribute)), None)
            where = f" for {quote(field.alias)}" if field else ""
            raise Misfit(f"{self.name} refused the value with {type(error).__name__}{where}") from error

    def dump(self, value: Any) -> Any:
        if type(value) is dict:
            value = self.load(value)
        if type(value) is not self.kind:
            if isinstance(value, self.kind):
                raise Misfit(f"expected {self.name}, got its subclass {type(value).__name__}; annotate that")
            raise self.misfit(value)
        try:
            data = self.unstructure(value)
        except AttributeError as error:
            raise Misfit(f"this {self.name} has no value for {quote(error.name)}") from None
        copy = self.load(data) if self.derived else None
        for name in self.derived:
            if getattr(copy, name, attrs.NOTHING) != getattr(value, name, attrs.NOTHING):
                raise Misfit(f"{self.name}() does not take this field, so its value would be lost", name)
        return data


def is_pydantic(annotation: Any) -> bool:
    if get_origin(annotation) is Annotated:
        return any(_is_pydantic_metadata(note) for note in get_args(annotation)[1:])
    kind = get_origin(annotation) or annotation
    marks = ("__get_pydantic_core_schema__", "__pydantic_validator__")
    return isinstance(kind, type) and any(hasattr(kind, mark) for mark in marks)


def _is_pydantic_metadata(note: object) -> bool:
    package = type(note).__module__.partition(".")[0]
    if package == "annotated_types":  # What PositiveInt and its kin are made of.
        return importlib.util.find_spec("pydantic") is not None
    return package == "pydantic" or hasattr(note, "__get_pydantic_core_schema__")


class Model(Shape):
    """Anything that pydantic validates."""

    plain = keyable = False

    def __init__(self, annotation: Any) -> None:
        import pydantic

        inner = get_args(annotation)[0] if get_origin(annotation) is Annotated else annotation
        self.name = " | ".join(getattr(one, "__name__", "value") for one in _members(inner))
        self.keyable = inner in (str, int)
        self.invalid = pydantic.ValidationError
        try:
            self.adapter: Any = pydantic.TypeAdapter(annotation)
            self.schema(Definitions())
        except (pydantic.PydanticUserError, pydantic.PydanticUndefinedAnnotation) as error:
            raise TypeError(error.message) from error

    def _read(self, data: Any) -> Any:
        try:
            text = encode(data)
            return self.adapter.validate_json(text, strict=True)
        except BadValue as error:
            raise Misfit(error.cause, *filter(None, [error.path])) from None
        except self.invalid as error:
            first = error.errors()[0]
        # Behind a "before" validator, strict mode refuses even the JSON that the model itself writes.
        with contextlib.suppress(self.invalid):
            value = self.adapter.validate_json(text)
            if _within(data, self._write(value)):
                return value
        # These kinds of message quote the input.
        quoting = first["type"] in ("value_error", "assertion_error", "union_tag_invalid")
        cause = first["type"].replace("_", " ") if quoting else first["msg"]
        got = "" if first["type"] == "missing" else f", got {describe(first['input'])}"
        raise Misfit(f"does not fit {self.name}: {cause}{got}", *first["loc"])

    def _write(self, value: Any) -> Any:
        try:
            data = self.adapter.dump_python(
                value, mode="json", by_alias=True, round_trip=True, warnings=False
            )
        except (ValueError, TypeError, AttributeError):
            raise Misfit(f"pydantic cannot write {describe(value)} as {self.name}") from None
        _order_sets(value, data)
        return data

    def load(self, data: Any) -> Any:
        value = self._read(data)
        self._refuse_dropped(data, self._write(value))
        return value

    def _refuse_dropped(self, data: Any, kept: Any) -> None:
        """pydantic ignores unknown keys unless a model says otherwise."""
        if type(data) is not type(kept) or type(data) not in (dict, list) or data == kept:
            return
        for key in data if type(data) is dict else range(len(data) if len(data) == len(kept) else 0):
            if type(data) is dict and key not in kept:
                raise Misfit(f"{self.name} has no field {quote(key)}{suggest(key, kept)}")
            try:
                self._refuse_dropped(data[key], kept[key])
            except Misfit as misfit:
                raise Misfit(misfit.cause, key, *misfit.keys) from None

    def dump(self, value: Any) -> Any:
        if type(value) is dict:
            with contextlib.suppress(Misfit):
                return self._exact(value)
            value = self.load(value)
        return self._exact(value)

    def _exact(self, value: Any) -> Any:
        data = self._write(value)
        if self._read(data) != value:
            raise Misfit(
                f"{describe(value)} would not be read back as an equal {self.name}; "
                "look for a subclass, a secret, or a private, excluded or untyped field"
            )
        return data

    def schema(self, definitions: Definitions) -> Schema:
        from pydantic.json_schema import GenerateJsonSchema

        class Stable(GenerateJsonSchema):
            """Leaves out defaults and docstrings, which can change while the type does not."""

            def default_schema(self, schema: Any) -> Any:
                return self.generate_inner(schema["schema"])

        prefix = f"m{len(definitions.schemas)}."
        template = f"#/$defs/{prefix}{{model}}"
        root: Schema = self.adapter.json_schema(ref_template=template, schema_generator=Stable)
        named = {prefix + name: schema for name, schema in root.pop("$defs", {}).items()}
        for schema in [root, *named.values()]:
            if "title" in schema:
                schema.pop("description", None)
            if "properties" in schema:
                schema.setdefault("additionalProperties", False)
        definitions.schemas.update(named)
        return decode(canonical(root))  # type: ignore[no-any-return]


def _members(annotation: Any) -> Sequence[Any]:
    is_union = getattr(get_origin(annotation), "__name__", "") in ("Union", "UnionType")
    return get_args(annotation) if is_union else [annotation]


def _within(data: Any, written: Any) -> bool:
    """Whether `written` is `data` with nothing coerced, though defaults may be filled in."""
    if type(data) is dict and type(written) is dict:
        return all(key in written and _within(part, written[key]) for key, part in data.items())
    if type(data) is list and type(written) is list:
        return len(data) == len(written) and all(map(_within, data, written))
    return bool(data == written) and (type(data) is bool) == (type(written) is bool)


def _order_sets(value: Any, data: Any) -> None:
    """Sort, in place, the lists in `data` that pydantic made from sets in `value`."""
    if type(data) not in (dict, list):
        return
    kind = type(value)
    if getattr(kind, "__pydantic_root_model__", False):
        _order_sets(value.root, data)
    elif isinstance(value, set | frozenset | list | tuple) and type(data) is list:
        for part, written in zip(value, data, strict=False):
            _order_sets(part, written)
        if isinstance(value, set | frozenset):
            data[:] = in_order(data)
    elif isinstance(value, dict) and type(data) is dict:
        for key, part, written in zip(value, value.values(), data.values(), strict=False):
            _order_sets(part, data.get(key, written))
    elif type(data) is dict:
        holders = ("__pydantic_fields__", "model_fields", "__dataclass_fields__")
        fields: Any = next((getattr(kind, holder) for holder in holders if hasattr(kind, holder)), {})
        for name, field in fields.items():
            key = getattr(field, "serialization_alias", None) or name
            _order_sets(getattr(value, name, None), data.get(key))
