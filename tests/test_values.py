import json
from datetime import date

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from perdure.graph.errors import BadValue
from perdure.graph.limits import Limits
from perdure.graph.values import INLINE_BYTES, canonical, decode, describe, digest, encode, pick, refer

SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False)
JSON = st.recursive(
    SCALARS | st.text(), lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=15
)


def nested(depth):
    value = []
    for _ in range(depth - 1):
        value = [value]
    return value


@settings(derandomize=True, deadline=None, max_examples=200)
@given(JSON)
def test_json_round_trips_with_its_types(value):
    data = encode(value)
    assert repr(decode(data)) == repr(json.loads(data)) == repr(value)


@pytest.mark.parametrize("value", [2**64, -(2**63) - 1, 10**400, -0.0, 5e-324, 1e22, "\0"])
def test_edge_values_come_back_exactly(value):
    assert repr(decode(encode(value))) == repr(value)


@pytest.mark.parametrize(
    "part",
    [
        float("nan"),
        float("-inf"),
        "\ud800",
        {"\ud800": 1},
        {1: 1},
        (1,),
        {1},
        b"a",
        date(2030, 1, 31),
        object(),
        pytest.param(10**5000, id="huge"),
    ],
    ids=lambda part: type(part).__name__,
)
def test_what_would_change_is_refused_with_its_path(part):
    with pytest.raises(BadValue) as caught:
        encode({"a": [0, part]}, path="result")
    assert caught.value.path == "result.a.1"


def test_nesting_is_limited_exactly():
    assert decode(encode(nested(200))) == nested(200)
    assert encode(["[" * 1000])
    endless = []
    endless.append(endless)
    for value in (nested(201), nested(100_000), endless):
        with pytest.raises(BadValue, match="limit nesting"):
            encode(value)


def test_size_is_limited_exactly():
    assert encode("a" * 8, Limits(value_bytes=10))
    with pytest.raises(BadValue, match="limit value_bytes"):
        encode("a" * 9, Limits(value_bytes=10))


def test_only_large_values_become_blobs():
    blobs = {}
    small, large = encode("a" * (INLINE_BYTES - 2)), encode("a" * (INLINE_BYTES - 1))
    assert refer(small, blobs).text == small.decode()
    assert refer(large, blobs).text is None
    assert blobs == {digest(large): large}


def test_canonical_form_ignores_key_order():
    assert canonical({"b": {"y": 1, "x": 2}, "a": 1}) == b'{"a":1,"b":{"x":2,"y":1}}'


def test_pick_follows_a_path():
    assert pick({"a": [{"0": 5}]}, "a.0.0") == 5
    assert pick([1], "") == [1]


@pytest.mark.parametrize("path", ["b", "a.1", "a.-1", "a.x", "a.0.0", "a." + "9" * 5000], ids=lambda p: p[:8])
def test_pick_refuses_a_missing_part(path):
    with pytest.raises(BadValue, match="there is no"):
        pick({"a": ["text"]}, path)


@pytest.mark.parametrize("value", ["secret", ["secret"], {"key": "secret"}, ("secret",)])
def test_describe_keeps_content_private(value):
    assert "secret" not in describe(value)
