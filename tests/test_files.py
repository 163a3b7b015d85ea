import io
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from perdure import read_document
from perdure.files import parse_json
from perdure.graph.errors import InvalidGraph
from perdure.graph.limits import DEFAULT_LIMITS, Limits

DATA = {"id": "café 日本 😀", "nodes": [{"id": "no", "needs": ["on"], "text": "a\nb\n"}]}
TEXTS = {
    "json": json.dumps(DATA, indent=1, ensure_ascii=False),
    "yaml": "id: café 日本 😀\nnodes:\n  - id: no\n    needs: [on]\n    text: |\n      a\n      b\n",
}


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(name, content, limits=DEFAULT_LIMITS):
        data = content if isinstance(content, bytes) else content.encode()
        if name == "-":
            monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(data)))
        else:
            (tmp_path / name).write_bytes(data)
        return read_document(name, limits)

    return read


def problem_of(function, *arguments):
    with pytest.raises(InvalidGraph) as caught:
        function(*arguments)
    [problem] = caught.value.problems
    return problem


@pytest.mark.parametrize("kind", TEXTS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_files_read_the_same_however_they_are_saved(read, kind, encoding, newline):
    for name in (f"g.{kind}", f"H.{kind.upper()}", "g.txt", "-"):
        assert read(name, TEXTS[kind].replace("\n", newline).encode(encoding)) == DATA


@pytest.mark.parametrize(
    ("text", "data"),
    [
        (
            "[no, on, Yes, 2030-01-31, 1_000, '1', !!str 2]",
            ["no", "on", "Yes", "2030-01-31", "1_000", "1", "2"],
        ),
        ("[~, true, FALSE, 010, 0x1f, 0o10, 1e3, !!float 1]", [None, True, False, 10, 31, 8, 1000.0, 1.0]),
        ("{url: http://host/a?b, at: 12:30}", {"url": "http://host/a?b", "at": "12:30"}),
        ("007: a\ntrue:", {"007": "a", "true": None}),
        ("%YAML 1.2\n---\na: 1\n...\n", {"a": 1}),
        ("- &a {x: 1, y: 1}\n- {y: 2, <<: *a}", [{"x": 1, "y": 1}, {"x": 1, "y": 2}]),
    ],
)
def test_yaml_follows_the_core_schema(read, text, data):
    assert repr(read("g.yml", text)) == repr(data)


def test_aliases_become_copies(read):
    first, second = read("g.yaml", "[&a [1], *a]")
    assert first == second
    assert first is not second


@pytest.mark.parametrize(
    ("content", "code", "place", "cause"),
    [
        ('{"a": {"b": "{"},\n "b": 1, "\\u0061": 2}', "duplicate_key", "g.json:2:10", '"a" appears twice'),
        ("a:\n  b: 1\n  'b': 2", "duplicate_key", "g.yaml:3:3", '"b" appears twice'),
        ('{"a":\n tru}', "syntax", "g.json:2:2", "not JSON"),
        ('{"a": None}', "syntax", "g.txt:1:7", "not JSON"),
        ("[1, // one\n2]", "syntax", "g.json:1:5", "comments"),
        ("[1", "syntax", "g.json:1:3", "ends too early"),
        ('["NaN", NaN]', "syntax", "g.json:1:9", "NaN is not"),
        ("[1e999]", "too_large", "g.json:1:2", "too large"),
        ("[" + "9" * 5000 + "]", "too_large", "g.json:1:2", "too large"),
        ("a: " + "9" * 5000, "too_large", "g.yaml:1:4", "too large"),
        ('{"a": "\\ud800"}', "syntax", "g.json", "a: the text holds a lone surrogate"),
        ("a: .nan", "syntax", "g.yaml:1:4", ".nan is not"),
        ("a:\n\tb: 1", "syntax", "g.yaml:2:1", "not YAML"),
        ("a: !!python/name:os.getcwd ''", "syntax", "g.yaml:1:4", "tag"),
        ("a:\n\tb: 1", "syntax", "g.yaml:2:1", "spaces, not tabs"),
        ("```yaml\na: 1\n```", "syntax", "g.yaml:1:1", "Markdown fence"),
        ("```json\n{}\n```", "syntax", "g.json:1:1", "Markdown fence"),
        ("a:\xa01\nb: 2", "syntax", "g.yaml:2:2", "no-break spaces"),
        ("{\u201ca\u201d: 1}", "syntax", "g.json:1:2", "curly quotes"),
        ("a: !!int b", "syntax", "g.yaml:1:4", "tag"),
        ("a: {{ name }}", "syntax", "g.yaml:1:12", "a key must be text"),
        ("a: &a [*a]", "syntax", "g.yaml:1:8", "anchor"),
        ("<<: 1", "syntax", "g.yaml:1:5", "takes a mapping"),
        ("a: 1\n---\nb: 2", "syntax", "g.yaml:2:1", "second document"),
        ("%YAML 1.9\n---\na: 1", "syntax", "g.yaml", "not YAML 1.2"),
        ("", "syntax", "g.json:1:1", "empty"),
        ("# nothing", "syntax", "g.yaml", "empty"),
        ('[\n"café"]'.encode("cp1252"), "unreadable", "g.json:2", "UTF-8"),
        ("a: café au lait".encode("cp1252"), "unreadable", "g.yaml", "UTF-8"),
        ("[" * 201 + "]" * 201, "too_large", "g.json:1:201", "limit nesting"),
        ("[" * 100_000, "too_large", "g.json:1:201", "limit nesting"),
        ("[" * 100_000, "too_large", "g.yaml:1:201", "limit nesting"),
    ],
    ids=lambda part: ascii(part[:20]),
)
def test_bad_files_are_refused_with_the_place_and_the_cause(read, content, code, place, cause):
    problem = problem_of(read, place.partition(":")[0], content)
    assert (problem.code, problem.path) == (code, place)
    assert cause in problem.message


@pytest.mark.parametrize("name", ["g.json", "g.yaml", "-"])
def test_limits_are_exact(read, name):
    limits = Limits(document_bytes=8, nesting=2)
    assert read(name, '[["ab"]]', limits) == [["ab"]]
    assert "limit document_bytes" in problem_of(read, name, '[["abc"]]', limits).message
    assert "limit nesting" in problem_of(read, name, "[[[]]]", limits).message


def test_aliases_cannot_pass_the_limits(read):
    wide = "a0: &a0 []\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(7))
    deep = "a0: &a0 []\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(300))
    assert "aliases expand it past the limit document_bytes" in problem_of(read, "g.yaml", wide).message
    assert "limit nesting" in problem_of(read, "g.yaml", deep).message


def test_a_missing_file_or_a_folder_is_unreadable(tmp_path):
    for path in (tmp_path / "absent.json", tmp_path):
        problem = problem_of(read_document, path)
        assert (problem.code, problem.path) == ("unreadable", str(path))


def test_typed_json_is_named_by_its_source():
    assert parse_json('{"a": 1}', "--input") == {"a": 1}
    assert "trailing comma" in problem_of(parse_json, "[1, ]", "--input").message
    assert problem_of(parse_json, "{a: 1}", "--input").path == "--input:1:2"


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(max_size=20), inner),
    max_leaves=10,
)
PIECES = [*"[]{}:,-?'\"\\|>#!%\n\t 1a", ": ", "- ", "&a ", "*a ", "<<", "---\n", "!!", "\\U", "NaN", "é"]


@settings(derandomize=True, deadline=None)
@given(JSON)
def test_json_text_reads_the_same_in_both_formats(tmp_path_factory, value):
    for name in ("same.json", "same.yaml"):
        path = tmp_path_factory.getbasetemp() / name
        path.write_text(json.dumps(value))
        assert repr(read_document(path)) == repr(value)


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.lists(st.sampled_from(PIECES), max_size=12).map("".join), st.sampled_from(["any.json", "any.yaml"]))
def test_any_text_gives_json_or_a_refusal(tmp_path_factory, text, name):
    path = tmp_path_factory.getbasetemp() / name
    path.write_bytes(text.encode())
    try:
        data = read_document(path)
    except InvalidGraph as refusal:
        assert name in refusal.problems[0].path
    else:
        assert json.loads(json.dumps(data, allow_nan=False)) == data
