"""JSON values: exact encoding, digests, and paths into them."""

import hashlib
import math
from typing import Any

import msgspec

from perdure.graph.errors import BadValue, quote
from perdure.graph.limits import DEFAULT_LIMITS, Limits

INLINE_BYTES = 1024

decode = msgspec.json.Decoder().decode
_encode = msgspec.json.Encoder().encode
canonical = msgspec.json.Encoder(order="sorted").encode

Blobs = dict[str, bytes]


class Ref(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A stored value. A small one carries its own text; a large one is found by its digest."""

    digest: str
    text: str | None = None


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def refer(data: bytes, blobs: Blobs) -> Ref:
    """Address encoded JSON, adding it to `blobs` if it is too large to travel inside a fact."""
    name = digest(data)
    if len(data) <= INLINE_BYTES:
        return Ref(name, data.decode())
    blobs[name] = data
    return Ref(name)


def encode(
    value: object, limits: Limits = DEFAULT_LIMITS, path: str = "", limit: str = "value_bytes"
) -> bytes:
    """Encode `value` so that it decodes to an equal one, or raise BadValue naming the part that would not."""
    most = getattr(limits, limit)
    try:
        data = _encode(value)
        if len(data) > most:
            raise BadValue(path, f"{len(data):,} bytes is past the limit {limit} ({most:,})")
        copy = decode(data)
        if copy == value and (len(data) <= 2 * limits.nesting or not _too_deep(data, copy, limits.nesting)):
            return data
    except BadValue:
        raise
    except (TypeError, ValueError, RecursionError, OverflowError, msgspec.MsgspecError):
        pass
    raise _locate(value, path, limits.nesting)


def _too_deep(data: bytes, value: Any, most: int) -> bool:
    if data.count(b"[") + data.count(b"{") <= most:
        return False
    level = [value] if type(value) in (dict, list) else []
    for _ in range(most):
        level = [
            part
            for parent in level
            for part in (parent.values() if type(parent) is dict else parent)
            if type(part) is dict or type(part) is list
        ]
        if not level:
            return False
    return True


def _locate(value: object, root: str, nesting: int) -> BadValue:
    stack = [(value, root, 1)]
    while stack:
        value, path, depth = stack.pop()
        if isinstance(value, dict | list):
            if depth > nesting:
                return BadValue(root, f"nested past the limit nesting ({nesting}), or contains itself")
            pairs = list(value.items() if isinstance(value, dict) else enumerate(value))
            for key, _ in pairs if isinstance(value, dict) else ():
                if not isinstance(key, str) or _fault(key):
                    return BadValue(path, f"the key {key!a} is not valid text, as JSON keys must be")
            stack.extend((part, join(path, key), depth + 1) for key, part in reversed(pairs))
        elif cause := _fault(value):
            return BadValue(path, cause)
    return BadValue(root, "would not be read back from JSON as it is")


def _fault(value: object) -> str | None:
    if isinstance(value, float) and not math.isfinite(value):
        return f"{value} is not a JSON number"
    if value is not None and not isinstance(value, str | int | float):
        return f"a {type(value).__name__} is not JSON; convert it, or declare its type in an annotation"
    try:
        decode(_encode(value))
    except UnicodeEncodeError:
        return "the text holds a lone surrogate"
    except (TypeError, ValueError, OverflowError, msgspec.MsgspecError):
        return "the number is too large" if type(value) is int else f"a {type(value).__name__} is not JSON"
    return None


def join(path: str, key: object) -> str:
    return f"{path}.{key}" if path else str(key)


def pick(value: Any, path: str) -> Any:
    """The part of `value` at a dotted path such as "a.0"; "" is all of it."""
    for key in path.split(".") if path else ():
        if type(value) is dict and key in value:
            value = value[key]
        elif type(value) is list and key.isdecimal() and len(key) < 19 and int(key) < len(value):
            value = value[int(key)]
        else:
            raise BadValue(path, f"there is no {quote(key)} in {describe(value)}")
    return value


def describe(value: object) -> str:
    """What kind of value this is, without its content, which may be private."""
    if isinstance(value, dict):
        return (
            f"an object with the keys {', '.join(map(quote, list(value)[:8]))}"
            if value
            else "an empty object"
        )
    if isinstance(value, list):
        return f"a list of {len(value)}"
    names = {str: "text", bool: "a boolean", int: "a number", float: "a number", type(None): "null"}
    return names.get(type(value), f"a {type(value).__name__}")
