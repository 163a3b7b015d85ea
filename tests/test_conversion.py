import dataclasses
import enum
import inspect
import os
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from pathlib import Path
from typing import (
    Annotated,
    Any,
    Generic,
    Literal,
    NamedTuple,
    NewType,
    NotRequired,
    Self,
    TypedDict,
    TypeVar,
)
from uuid import UUID

import attrs
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jsonschema import Draft202012Validator
from typing_extensions import TypeAliasType

from perdure.actors.conversion import Codecs
from perdure.graph.errors import BadValue, UsageError
from perdure.graph.values import decode, encode

T = TypeVar("T")
UserId = NewType("UserId", int)
Nest = TypeAliasType("Nest", "int | list[Nest]")
Pair = TypeAliasType("Pair", tuple[T, T], type_params=(T,))


class Colour(enum.Enum):
    RED = "red"
    BLUE = 2


class Access(enum.Flag):
    READ = 1
    WRITE = 2


@attrs.frozen
class Point:
    x: int
    y: float = 0.0


@attrs.frozen
class Point3(Point):
    z: int = 0


@attrs.define
class Private:
    _token: str
    converter: int = attrs.field(alias="cl", validator=attrs.validators.ge(0))


@dataclasses.dataclass
class Tree:
    label: str
    children: "list[Tree]" = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class Link:
    next: Self | None = None


@dataclasses.dataclass
class Box(Generic[T]):
    items: list[T]


@dataclasses.dataclass
class Crate(Box[date], Generic[T]):
    label: T | None


@dataclasses.dataclass
class Derived:
    side: int
    area: int = dataclasses.field(init=False)

    def __post_init__(self):
        self.area = self.side**2


@attrs.define
class Doubling:
    count: int = attrs.field(converter=lambda count: count * 2)


@dataclasses.dataclass
class Seeded:
    seed: dataclasses.InitVar[int]


@dataclasses.dataclass
class Twin:
    x: int
    y: float = 0.0


@dataclasses.dataclass
class Unfit:
    again: "list[Unfit]"
    call: Callable[[], int]


class Movie(TypedDict):
    title: str
    seen: "NotRequired[date]"


class Span(NamedTuple):
    start: int
    end: date | None = None


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"
    born: date
    toys: set[str] = pydantic.Field(default=set(), alias="Toys")
    _mood: str = "calm"


class Kitten(Cat):
    weeks: int = 1


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"
    good: bool = True
    friends: "list[Dog]" = []


class Tidied(pydantic.BaseModel):
    when: datetime
    count: int = 0

    @pydantic.model_validator(mode="before")
    @classmethod
    def tidy(cls, data):
        return data


@pydantic.dataclasses.dataclass
class Order:
    amount: pydantic.PositiveInt


Pet = Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
DAY = date(2030, 1, 31)
CODECS = Codecs()

EXAMPLES = [
    (Any, {"a": [1]}, {"a": [1]}),
    (inspect.Parameter.empty, [None], [None]),
    (None, None, None),
    (float | int, 3, 3),
    (float | int, 3.0, 3.0),
    (UserId, 7, 7),
    (Annotated[int, {"any": "note"}], 7, 7),
    (Literal[1, "a", Colour.RED], Colour.RED, "red"),
    (Access, Access.READ | Access.WRITE, 3),
    (bytes, b"\xff\x00", "/wA="),
    (Decimal, Decimal("1.50"), "1.50"),
    (Path, Path("a"), "a"),
    (datetime, datetime(2030, 1, 31, tzinfo=UTC), "2030-01-31T00:00:00Z"),
    (timedelta, timedelta(seconds=-90), "-PT90S"),
    (set[int], {10, 9, -1}, [-1, 9, 10]),
    (tuple[()], (), []),
    (tuple, (1, "a"), [1, "a"]),
    (Sequence[date], [DAY], ["2030-01-31"]),
    (Mapping[int, str], {-1: "a"}, {"-1": "a"}),
    (dict[Colour, int], {Colour.BLUE: 1}, {"2": 1}),
    (Private, Private("t", 1), {"token": "t", "cl": 1}),
    (Tree, Tree("a", [Tree("b")]), {"label": "a", "children": [{"label": "b", "children": []}]}),
    (Link, Link(Link()), {"next": {"next": None}}),
    (Crate[bytes], Crate([DAY], b"a"), {"items": ["2030-01-31"], "label": "YQ=="}),
    (Derived, Derived(3), {"side": 3}),
    (Movie, {"title": "a"}, {"title": "a"}),
    (Span, Span(1, DAY), [1, "2030-01-31"]),
    (Nest, [1, [2]], [1, [2]]),
    (Pair[date], (DAY, DAY), ["2030-01-31", "2030-01-31"]),
    (Point | Point3, Point(1), {"x": 1, "y": 0.0}),
    (Point | Point3, Point3(1), {"x": 1, "y": 0.0, "z": 0}),
    (list[Point] | list[Tree], [], []),
    (Pet, Cat(born=DAY, Toys=set("cab")), {"kind": "cat", "born": "2030-01-31", "Toys": ["a", "b", "c"]}),
    (tuple[Dog, Pet | None], (Dog(), None), [{"kind": "dog", "good": True, "friends": []}, None]),
    (Tidied, Tidied(when=datetime(2030, 1, 31)), {"when": "2030-01-31T00:00:00", "count": 0}),
    (Order, Order(2), {"amount": 2}),
]


def validator(annotation):
    schema = decode(encode(CODECS.of(annotation).schema()))
    Draft202012Validator.check_schema(schema)
    return Draft202012Validator(schema)


@pytest.mark.parametrize(("annotation", "value", "data"), EXAMPLES)
def test_stored_form(annotation, value, data):
    codec = CODECS.of(annotation)
    assert encode(codec.dump(value)) == encode(data)
    assert codec.load(data) == value
    assert type(codec.load(data)) is type(value)
    validator(annotation).validate(data)
    assert encode(CODECS.dump_untyped(value)) == encode(data)


@pytest.mark.parametrize(
    ("annotation", "data", "path"),
    [
        (bool, "false", "in"),
        (int, True, "in"),
        (int, 3.9, "in"),
        (float, "secret", "in"),
        (str, None, "in"),
        (list[str], "secret", "in"),
        (list[int], [1, True], "in.1"),
        (Literal[1], True, "in"),
        (Colour, "secret", "in"),
        (datetime, "2030-01-31", "in"),
        (Decimal, "NaN", "in"),
        (bytes, "secret!", "in"),
        (set[int], [1, 1], "in"),
        (tuple[int, int], [1], "in"),
        (dict[int, int], {"01": 1}, "in"),
        (Link, [], "in"),
        (Point, {"x": 1, "w": "secret"}, "in"),
        (Point, {}, "in"),
        (Point | Tree | None, {"x": "secret"}, "in.x"),
        (Tree, {"label": "a", "children": [{"label": 1}]}, "in.children.0.label"),
        (Box[int], {"items": ["secret"]}, "in.items.0"),
        (Movie, {"title": "a", "seen": "secret"}, "in.seen"),
        (Dog, {"good": "false"}, "in.good"),
        (Dog, {"good": 1}, "in.good"),
        (Dog, {"friends": [{"god": True}]}, "in.friends.0"),
        (Pet, {"kind": "secret"}, "in"),
        (Tidied, {"when": "2030-01-31T00:00:00", "count": "1"}, "in.when"),
        (pydantic.PositiveInt, 0, "in"),
    ],
)
def test_load_and_schema_both_refuse(annotation, data, path):
    with pytest.raises(BadValue) as caught:
        CODECS.of(annotation).load(data, "in")
    assert caught.value.path == path
    assert "secret" not in str(caught.value)
    assert not validator(annotation).is_valid(data)


def changed(value, name, part):
    setattr(value, name, part)
    return value


@pytest.mark.parametrize(
    ("annotation", "value", "message"),
    [
        (int, True, "expected int, got a boolean"),
        (list[Point], [Point("1")], "0.x: expected int, got text"),
        (Sequence[int], (1,), "got a tuple"),
        (date, datetime(2030, 1, 31), "equal date"),
        (Point, Point3(1), "subclass Point3"),
        (Point | Twin, Twin(1), "fits both Point and Twin"),
        (date | str, DAY, "read back as str"),
        (dict[int | str, int], {1: 1}, "read back as text"),
        (Derived, changed(Derived(2), "area", 5), "area: .* lost"),
        (list[Doubling], [Doubling(1)], "0.count: its class would change it"),
        (Private, {"token": "t", "cl": -1}, "Private refused the value with ValueError"),
        (Cat, Kitten(born=DAY), "equal Cat"),
        (Cat, changed(Cat(born=DAY), "_mood", "cross"), "equal Cat"),
        (Dog, "secret", "Dog"),
    ],
)
def test_dump_refuses_what_would_not_come_back(annotation, value, message):
    with pytest.raises(BadValue, match=message):
        CODECS.of(annotation).dump(value)


def test_a_dict_may_stand_for_a_class():
    assert CODECS.of(list[Point]).dump([{"x": 1}]) == [{"x": 1, "y": 0.0}]
    assert CODECS.of(Cat).dump({"born": "2030-01-31"}) == {"kind": "cat", "born": "2030-01-31", "Toys": []}


def test_whole_numbers_cross_between_int_and_float_only_when_exact():
    assert repr(CODECS.of(float).load(3)) == "3.0"
    assert repr(CODECS.of(int).load(3.0)) == "3"
    assert CODECS.of(float).load(2**53 + 1) == 2**53 + 1


def test_a_value_that_contains_itself_is_refused():
    link, items = Link(), []
    link.next = link
    items.append(items)
    for dump, value in [(CODECS.of(Link).dump, link), (CODECS.dump_untyped, items)]:
        with pytest.raises(BadValue, match="contains itself"):
            dump(value)


@pytest.mark.parametrize(
    ("annotation", "name"),
    [
        (complex, "complex"),
        (list[Callable[[], int]], "Callable"),
        (dict[Point, int], "Point"),
        (Literal[b"a"], "Literal"),
        ("Missing", "Missing"),
        (Seeded, "seed"),
        (Unfit, "Callable"),
    ],
)
def test_unsupported_annotations_are_refused_every_time(annotation, name):
    for asked in (annotation, annotation, list[annotation]):
        with pytest.raises(UsageError, match=name):
            CODECS.of(asked)


@pytest.mark.parametrize(
    ("value", "path"), [({"a": [object()]}, "in.a.0"), ({1: 1, "1": 2}, "in"), ([{(1, 2): 3}], "in.0")]
)
def test_untyped_values_with_no_json_form_are_refused(value, path):
    with pytest.raises(BadValue) as caught:
        CODECS.dump_untyped(value, "in")
    assert caught.value.path == path


def run_python(code, seed):
    environment = {**os.environ, "PYTHONHASHSEED": seed}
    return subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)


def test_simple_types_import_nothing_heavy_and_ignore_the_hash_seed():
    code = """
import sys, typing
from perdure.actors.conversion import Codecs
codec = Codecs().of(dict[str, set[typing.Literal["a", "b", "c", "d", 1] | None]])
print(codec.schema(), codec.dump({"k": {"a", "b", "c", "d", 1, None}}))
print({"cattrs", "pydantic"} & sys.modules.keys())
"""
    first = run_python(code, "1")
    assert first == run_python(code, "2")
    assert first.endswith("set()\n")


def test_the_order_of_a_union_changes_nothing():
    assert Codecs().of(Point | str | None).schema() == Codecs().of(str | Point | None).schema()


FLOATS = st.floats(allow_nan=False, allow_infinity=False)
ZONES = st.none() | st.integers(-720, 720).map(lambda minutes: timezone(timedelta(minutes=minutes)))
LEAVES = [
    (int, st.integers()),
    (str, st.text()),
    (bool, st.booleans()),
    (float, FLOATS),
    (bytes, st.binary()),
    (date, st.dates()),
    (time, st.times()),
    (datetime, st.datetimes(datetime(2, 1, 1), datetime(9998, 1, 1), timezones=ZONES)),
    (timedelta, st.timedeltas()),
    (UUID, st.uuids()),
    (Decimal, st.decimals(allow_nan=False, allow_infinity=False)),
    (Colour, st.sampled_from(Colour)),
    (Point, st.builds(Point, st.integers(), FLOATS)),
]
WRAPPERS = [
    lambda kind, values: (list[kind], st.lists(values, max_size=3)),
    lambda kind, values: (dict[int, kind], st.dictionaries(st.integers(), values, max_size=3)),
    lambda kind, values: (dict[str, kind], st.dictionaries(st.text(), values, max_size=3)),
    lambda kind, values: (tuple[kind, str], st.tuples(values, st.text())),
    lambda kind, values: (kind | None, values | st.none()),
    lambda kind, values: (Box[kind], st.builds(Box, st.lists(values, max_size=3))),
]
SETS = [(frozenset[kind], st.frozensets(values, max_size=3)) for kind, values in LEAVES]
TYPES = st.recursive(
    st.sampled_from(LEAVES + SETS),
    lambda inner: st.builds(lambda wrap, pair: wrap(*pair), st.sampled_from(WRAPPERS), inner),
    max_leaves=3,
)


@settings(derandomize=True, deadline=None, max_examples=300)
@given(TYPES, st.data())
def test_typed_values_round_trip_and_fit_their_schema(typed, source):
    annotation, values = typed
    value, codec = source.draw(values), CODECS.of(annotation)
    data = decode(encode(codec.dump(value)))
    assert codec.load(data) == value
    Draft202012Validator(codec.schema()).validate(data)
    assert CODECS.dump_untyped(value) == data


@settings(derandomize=True, deadline=None, max_examples=300)
@given(TYPES, TYPES, st.data())
def test_a_union_round_trips_or_refuses(first, second, source):
    value, codec = source.draw(first[1]), CODECS.of(first[0] | second[0])
    try:
        data = codec.dump(value)
    except BadValue as error:
        assert "read back as" in error.cause or "fits both" in error.cause
    else:
        assert codec.load(decode(encode(data))) == value
