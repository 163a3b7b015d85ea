"""Reads graph, patch and input files, in JSON or YAML 1.2, as plain JSON data."""

import contextlib
import json
import os
import re
import sys
from collections.abc import Iterable
from typing import Any

import attrs

from perdure.graph import values
from perdure.graph.errors import BadValue, InvalidGraph, Problem, quote
from perdure.graph.limits import DEFAULT_LIMITS, Limits

_JSON_TOKEN = re.compile(r'("[^"\\]*+(?:\\.[^"\\]*+)*+")(\s*:)?|[\[\]{}]|NaN|-?Infinity|[-0-9][-+.0-9eE]*')
# The core schema of YAML 1.2, in which `no`, `on` and dates are text.
_YAML_SCALAR = re.compile(
    r"(?P<null>~|null|Null|NULL|)|(?P<bool>true|True|TRUE|false|False|FALSE)"
    r"|(?P<int>[-+]?[0-9]+|0o[0-7]+|0x[0-9a-fA-F]+)"
    r"|(?P<float>[-+]?(?:\.[0-9]+|[0-9]+(?:\.[0-9]*)?)(?:[eE][-+]?[0-9]+)?)"
    r"|(?P<endless>[-+]?\.(?:inf|Inf|INF)|\.(?:nan|NaN|NAN))"
)
_TAG_PREFIX = "tag:yaml.org,2002:"
_NUMBER_CHARACTERS = 4000  # Python refuses to convert much longer ones.
# Aliases are charged roughly the memory they take, since a short file can name millions of empty lists.
_SCALAR_BYTES, _COLLECTION_BYTES = 8, 64
_NO_KEY, _MERGE = object(), object()
# What comes along from a chat or a web page, and is hard to see in a parser's complaint.
_PASTED = {
    "`": "; take the document out of its Markdown fence",
    "\xa0": "; replace the no-break spaces with plain ones",
    "\u201c": "; replace the curly quotes with straight ones",
}


def read_document(path: str | os.PathLike[str], limits: Limits = DEFAULT_LIMITS) -> Any:
    """The data in a file, or in standard input for "-". Raises InvalidGraph with the place and the cause.

    The extension gives the format. Without a known one, text that opens with a bracket or brace is JSON.
    """
    name = "standard input" if path == "-" else _printable(os.fspath(path))
    try:
        with contextlib.nullcontext(sys.stdin.buffer) if path == "-" else open(path, "rb") as file:
            data = file.read(limits.document_bytes + 1)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise _refusal("unreadable", name, f"cannot be read: {cause}") from None
    extension = os.path.splitext(path)[1].lower()
    if extension not in (".yaml", ".yml"):
        try:
            return parse_json(data, name, limits)
        except InvalidGraph as refusal:
            broken = refusal.__cause__
            if extension == ".json" or not isinstance(broken, json.JSONDecodeError):
                raise
            if broken.doc.lstrip().startswith(("{", "[")):
                raise
    return _parse_yaml(data, name, limits)


def parse_json(text: str | bytes, name: str, limits: Limits = DEFAULT_LIMITS) -> Any:
    """The data in JSON text. `name` says where it came from, such as "--input"."""
    _check_size(len(text), name, limits)
    try:
        data = json.loads(text, object_pairs_hook=_unique)
        values.encode(data, limits, limit="document_bytes")
    except json.JSONDecodeError as error:
        place = _place(name, error.lineno, error.colno)
        raise _refusal("syntax", place, f"not JSON: {_json_cause(error)}") from error
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise _refusal("unreadable", f"{name}:{line}", "not Unicode text; save it as UTF-8") from None
    except (ValueError, RecursionError) as error:
        source = text if isinstance(text, str) else text.decode(json.detect_encoding(text), "replace")
        raise _find_json_fault(source, name, limits) or _unstorable(error, name) from None
    return data


def _json_cause(error: json.JSONDecodeError) -> str:
    before, found = error.doc[: error.pos].rstrip()[-1:], error.doc[error.pos : error.pos + 1]
    if not found:
        return "it ends too early" if before else "it is empty"
    if before == "," and found in "]}":
        return "a trailing comma is not allowed"
    if found in "/#" and error.msg.startswith(("Expecting", "Extra")):
        return "comments are not allowed; YAML has them"
    return f"{error.msg.removesuffix(' at')}; found {quote(found)}{_PASTED.get(found, '')}"


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        raise ValueError("a key appears twice")
    return members


def _find_json_fault(text: str, name: str, limits: Limits) -> InvalidGraph | None:
    """Look again for what was refused, since the parser gives a place only for broken syntax."""
    levels: list[set[str]] = []
    for match in _JSON_TOKEN.finditer(text):
        token, fault = match[0], None
        if token in ("{", "["):
            levels.append(set())
            fault = _nesting_fault(len(levels), limits)
        elif token in ("}", "]"):
            levels.pop()
        elif match[2]:
            key = json.loads(match[1])
            fault = _duplicate_fault(key) if key in levels[-1] else None
            levels[-1].add(key)
        elif not match[1]:
            fault = _number_fault(token)
        if fault:
            start = match.start()
            place = _place(name, text.count("\n", 0, start) + 1, start - text.rfind("\n", 0, start))
            return _refusal(fault[0], place, fault[1])
    return None


def _parse_yaml(data: bytes, name: str, limits: Limits) -> Any:
    from ruamel.yaml import YAML
    from ruamel.yaml.error import MarkedYAMLError, YAMLError

    _check_size(len(data), name, limits)
    try:
        try:
            document = _YamlBuilder(name, limits).build(YAML(typ="safe").parse(data))
        except YAMLError:
            # The C parser is far faster, but refuses some YAML 1.2, such as {url: http://host}.
            document = _YamlBuilder(name, limits).build(YAML(typ="safe", pure=True).parse(data))
        # The copy shares no parts, where aliases did.
        return values.decode(values.encode(document, limits, limit="document_bytes"))
    except MarkedYAMLError as error:
        mark, begun = error.problem_mark, error.context_mark
        context = f" ({error.context} on line {begun.line + 1})" if error.context and begun else ""
        place = _place(name, mark.line + 1, mark.column + 1) if mark else name
        raise _refusal(
            "syntax",
            place,
            _printable(f"not YAML: {error.problem}{context}{_yaml_hint(data, error.problem)}"),
        ) from None
    except YAMLError as error:
        cause = f"{getattr(error, 'reason', 'bad text')} at position {getattr(error, 'position', 0)}"
        raise _refusal("unreadable", name, f"{cause}; save it as UTF-8 text") from None
    except BadValue as error:
        raise _unstorable(error, name) from None
    except (AssertionError, ValueError, OverflowError) as error:  # A bad %YAML line or \U escape.
        raise _refusal("syntax", name, _printable(f"not YAML 1.2: {error}")) from None


def _yaml_hint(data: bytes, problem: str | None) -> str:
    if "'\\t'" in str(problem):
        return "; indent with spaces, not tabs"
    if data.lstrip().startswith(b"```"):
        return _PASTED["`"]
    # The parser takes a no-break space for text, and stumbles only further on.
    return _PASTED["\xa0"] if re.search(rb"(?:^ *-?|:)\xc2\xa0", data, re.MULTILINE) else ""


@attrs.define
class _Collection:
    """A list or mapping that is still being read."""

    value: Any
    anchor: str | None = None
    bytes_before: int = 0
    height: int = 1
    key: Any = _NO_KEY
    merged: dict[str, Any] | None = None


class _YamlBuilder:
    """Builds data from parser events: no recursion, and an alias is charged for all that it stands for."""

    def __init__(self, name: str, limits: Limits) -> None:
        self.name, self.limits = name, limits
        self.open = [_Collection([])]
        self.anchors: dict[str, tuple[Any, int, int]] = {}  # The value, its bytes and its height.
        self.expanded_bytes = self.aliased_bytes = 0
        self.event: Any = None

    def build(self, events: Iterable[Any]) -> Any:
        documents = self.open[0].value
        for self.event in events:
            kind = type(self.event).__name__
            if kind == "ScalarEvent":
                self.scalar()
            elif kind in ("MappingStartEvent", "SequenceStartEvent"):
                self.start({} if kind == "MappingStartEvent" else [])
            elif kind in ("MappingEndEvent", "SequenceEndEvent"):
                self.end()
            elif kind == "AliasEvent":
                self.alias()
            elif kind == "DocumentStartEvent" and documents:
                self.refuse(("syntax", "a second document starts here; a file holds one"))
        if not documents:
            raise _refusal("syntax", self.name, "it is empty")
        return documents[0]

    def refuse(self, fault: tuple[str, str] | None) -> None:
        if fault:
            mark = self.event.start_mark
            raise _refusal(fault[0], _place(self.name, mark.line + 1, mark.column + 1), fault[1])

    def tag(self, *known: str) -> str | None:
        if self.event.tag is None:
            return None
        tag = "str" if self.event.tag == "!" else str(self.event.tag).removeprefix(_TAG_PREFIX)
        if tag not in known:
            self.refuse(("syntax", f"the tag {quote(self.event.tag)} has no JSON form here"))
        return tag

    def scalar(self) -> None:
        text, parent = self.event.value, self.open[-1]
        tag = self.tag("str", "null", "bool", "int", "float")
        bare = tag is None and not self.event.style
        if self.event.style == '"' and not text.isascii():  # Join escaped surrogate pairs, as JSON does.
            text = text.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")
        if type(parent.value) is dict and parent.key is _NO_KEY:
            value = _MERGE if bare and text == "<<" else text  # JSON keys are text, so a key is as written.
        else:
            value = self.resolve(text, tag) if bare or tag not in (None, "str") else text
        if self.event.anchor:
            self.anchors[self.event.anchor] = (
                text if value is _MERGE else value,
                len(text) + _SCALAR_BYTES,
                0,
            )
        self.expanded_bytes += len(text) + _SCALAR_BYTES
        self.add(value, 0)

    def resolve(self, text: str, tag: str | None) -> Any:
        kind = match.lastgroup if (match := _YAML_SCALAR.fullmatch(text)) else None
        if kind == "endless":
            self.refuse(("syntax", f"{text} is not a JSON number"))
        if tag and tag != kind and (tag, kind) != ("float", "int"):
            self.refuse(("syntax", f"the value does not fit its tag !!{tag}"))
        if kind == "int" and text.startswith(("0x", "0o")):
            return int(text, 0)
        if kind in ("int", "float"):
            self.refuse(_number_fault(text))
            return float(text) if "float" in (kind, tag) else int(text)
        return text if kind is None else None if kind == "null" else text.lower() == "true"

    def start(self, value: Any) -> None:
        self.tag("map" if type(value) is dict else "seq")
        self.refuse(_nesting_fault(len(self.open), self.limits))
        self.anchors.pop(self.event.anchor, None)
        self.open.append(_Collection(value, self.event.anchor, self.expanded_bytes))
        self.expanded_bytes += _COLLECTION_BYTES

    def end(self) -> None:
        done = self.open.pop()
        value = done.merged | done.value if done.merged else done.value
        if done.anchor:
            self.anchors[done.anchor] = (value, self.expanded_bytes - done.bytes_before, done.height)
        self.add(value, done.height)

    def alias(self) -> None:
        if self.event.anchor not in self.anchors:
            self.refuse(("syntax", f"no anchor {quote(self.event.anchor)} is complete before this alias"))
        value, size_bytes, height = self.anchors[self.event.anchor]
        self.expanded_bytes += size_bytes
        self.aliased_bytes += size_bytes
        if self.aliased_bytes > (most := self.limits.document_bytes):
            self.refuse(("too_large", f"aliases expand it past the limit document_bytes ({most:,})"))
        self.refuse(_nesting_fault(len(self.open) - 1 + height, self.limits))
        self.add(value, height)

    def add(self, value: Any, height: int) -> None:
        parent = self.open[-1]
        parent.height = max(parent.height, height + 1)
        if type(parent.value) is list:
            parent.value.append(value)
        elif parent.key is _NO_KEY:
            if type(value) is not str and value is not _MERGE:
                self.refuse(("syntax", "a key must be text; put quotes around text that starts with { or ["))
            if value in parent.value or (value is _MERGE and parent.merged is not None):
                self.refuse(_duplicate_fault("<<" if value is _MERGE else value))
            parent.key = value
        elif parent.key is _MERGE:
            sources = value if type(value) is list else [value]
            if not all(type(source) is dict for source in sources):
                self.refuse(("syntax", "<< takes a mapping or a list of mappings"))
            parent.merged = {key: part for source in reversed(sources) for key, part in source.items()}
            parent.key = _NO_KEY
        else:
            parent.value[parent.key] = value
            parent.key = _NO_KEY


def _nesting_fault(depth: int, limits: Limits) -> tuple[str, str] | None:
    return (
        ("too_large", f"nested past the limit nesting ({limits.nesting})") if depth > limits.nesting else None
    )


def _duplicate_fault(key: str) -> tuple[str, str]:
    return "duplicate_key", f"the key {quote(key)} appears twice"


def _number_fault(text: str) -> tuple[str, str] | None:
    if text.lstrip("-") in ("NaN", "Infinity"):
        return "syntax", f"{text} is not a JSON number"
    if len(text) > _NUMBER_CHARACTERS or (
        not text.lstrip("+-").isdigit() and abs(float(text)) == float("inf")
    ):
        return "too_large", "the number is too large; put quotes around it if it is text"
    return None


def _check_size(size_bytes: int, name: str, limits: Limits) -> None:
    if size_bytes > limits.document_bytes:
        raise _refusal("too_large", name, f"larger than the limit document_bytes ({limits.document_bytes:,})")


def _unstorable(error: Exception, name: str) -> InvalidGraph:
    too_large = not isinstance(error, BadValue) or "past the limit" in error.cause
    return _refusal("too_large" if too_large else "syntax", name, _printable(str(error)))


def _refusal(code: str, place: str, message: str) -> InvalidGraph:
    return InvalidGraph([Problem(code, place, message)])


def _place(name: str, line: int, column: int) -> str:
    return f"{name}:{line}:{column}"


def _printable(text: str) -> str:
    return text if text.isprintable() else quote(text)
