"""Documents, conditions and the builder: messages, limits and round trips."""

import copy
import random
import subprocess
import sys

import pytest
import spine_oracle as oracle
from spine_stage import graph, group, node, when
from test_rules_property import random_condition, random_document

import perdure
from perdure.graph.conditions import Comparison, Evaluation, compare
from perdure.graph.document import Reader
from perdure.graph.limits import DEFAULT_LIMITS
from perdure.graph.plan import plan_document


@pytest.fixture
def app(app):
    app.action(lambda **inputs: None, name="work")
    for kind in ("synthesize", "execute", "verify", "finalize"):
        app.action(lambda **inputs: None, name=kind, kind=kind)

    @app.action
    def summarize(text: str, words: int = 5) -> str: ...

    return app


def second(*after, **fields):
    return graph(node("fetch"), node("b", *after, **fields))


def comparing(**fields):
    return second(when({"node": "fetch", "op": "==", "value": 1, **fields}))


def summary(**inputs):
    return second(action="summarize", inputs={name: {"value": value} for name, value in inputs.items()})


B, WHEN, FETCH = "nodes[1]", "nodes[1].after[0].when", {"node": "fetch"}
FINAL = node("end", action="finalize")
FAULTS = [
    ([], "bad_type", "", "expected a graph"),
    (graph(), "empty_graph", "nodes", "at least one"),
    ({"nodes": [node("a")]}, "missing_field", "id", "missing"),
    ({"id": "g", "nodes": {}}, "bad_type", "nodes", "a list of nodes"),
    (graph(node("a"), failfast=True), "unknown_field", "failfast", 'did you mean "fail_fast"'),
    (graph(node("a"), output={"node": "aa"}), "unknown_node", "output", 'did you mean "a"'),
    (graph(node("a"), node("a")), "duplicate_id", f"{B}.id", "nodes[0] already"),
    (graph(node(7)), "bad_type", "nodes[0].id", "put it in quotes"),
    (graph(node("")), "bad_id", "nodes[0].id", "empty"),
    (graph(node("a[0]")), "bad_id", "nodes[0].id", "reserved"),
    (graph(node("a\x1b")), "bad_id", "nodes[0].id", "control"),
    (graph(*map(node, "abc", "cab")), "cycle", f"{B}.after", '"a" -> "b" -> "c" -> "a"'),
    (second("b"), "cycle", f"{B}.after", '"b" -> "b"'),
    (second("fecth"), "unknown_node", f"{B}.after", 'did you mean "fetch"'),
    (second(inputs={"x": {"all": ["fetch", "gone"]}}), "unknown_node", f"{B}.inputs.x", '"gone"'),
    (second(3), "bad_type", f"{B}.after[0]", "put it in quotes"),
    (second(action="sumarize"), "unknown_action", f"{B}.action", 'did you mean "summarize"'),
    (second(action=""), "bad_value", f"{B}.action", "cannot be empty"),
    (second(action=None), "bad_type", f"{B}.action", "null"),
    (second(optional="yes"), "bad_type", f"{B}.optional", "true or false"),
    (second(priority=True), "bad_type", f"{B}.priority", "whole number"),
    (second(on_false="fial"), "bad_value", f"{B}.on_false", 'did you mean "fail"'),
    (second(inputs={"x": "fetch"}), "bad_type", f"{B}.inputs.x", '{"value": ...}'),
    (second(inputs={"x": {"value": 1, **FETCH}}), "bad_value", f"{B}.inputs.x", "exactly one"),
    (second(inputs={"x": {"value": float("nan")}}), "bad_value", "nodes.1.inputs.x.value", "nan"),
    (second(for_each={}), "bad_value", f"{B}.for_each", "exactly one"),
    (second(for_each={"x": {"value": 3}}), "bad_arguments", f"{B}.for_each.x", "needs a list"),
    (second(for_each={"x": FETCH}, inputs={"x": FETCH}), "bad_arguments", f"{B}.for_each", "also"),
    (summary(), "bad_arguments", f"{B}.inputs", 'needs the input "text"'),
    (summary(text="", word=1), "bad_arguments", f"{B}.inputs.word", 'did you mean "words"'),
    (summary(text=1), "bad_arguments", f"{B}.inputs.text", "text"),
    (second(group("any_sucess", "fetch")), "bad_value", f"{B}.after[0].rule", 'did you mean "ANY_SUCCESS"'),
    (second(group("ANY_SUCCESS")), "empty_group", f"{B}.after[0].nodes", "at least one"),
    (second(group("ALL_SUCCESS", "fetch", choose=True)), "bad_value", f"{B}.after[0]", "ANY_SUCCESS"),
    (second(group("ANY_SUCCESS", "fetch", choose=True, cancel_rest=True)),
     "bad_value", f"{B}.after[0]", "waits"),
    (comparing(op="="), "bad_value", f"{WHEN}.op", "did you mean"),
    (comparing(op="<", value=None), "bad_type", f"{WHEN}.value", "a number or text"),
    (comparing(op="in"), "bad_type", f"{WHEN}.value", "a list or text"),
    (second(when({**FETCH, "state": ["RUNNING"]})), "bad_value", f"{WHEN}.state[0]", "ended state"),
    (second(when({"any": []})), "empty_group", f"{WHEN}.any", "at least one"),
    (second(action="synthesize", optional=True), "bad_kind", f"{B}.optional", "must succeed"),
    (graph(FINAL, node("b", action="finalize")), "bad_kind", f"{B}.action", "already"),
    (graph(FINAL, node("b", "end")), "bad_kind", f"{B}.after", "nothing can depend"),
    (second(action="finalize", for_each={"x": FETCH}), "bad_kind", f"{B}.for_each", "map"),
    (graph(node("v", action="verify"), constrained=True), "unconstrained", "nodes", "finalize"),
    (graph(FINAL, node("b"), constrained=True), "unconstrained", f"{B}.action", "needs a kind"),
    (graph(FINAL, node("b", action="execute"), constrained=True), "unconstrained", B, "verify"),
]  # fmt: skip


@pytest.mark.parametrize(
    ("document", "code", "path", "words"), FAULTS, ids=[f"{f[1]} {f[3]}" for f in FAULTS]
)
def test_one_fault_gives_one_problem_with_its_place_and_cause(app, document, code, path, words):
    [problem] = app.validate(document)
    assert (problem.code, problem.path) == (code, path)
    assert words in problem.message
    assert problem.message.isprintable()


def test_all_problems_come_at_once(app):
    document = graph(node("a", "a", colour=1), node("b", "gone", action="nope"), node("b"))
    codes = {"cycle", "unknown_field", "unknown_node", "unknown_action", "duplicate_id"}
    assert {problem.code for problem in app.validate(document)} == codes


def test_an_error_spells_out_twenty_problems_and_counts_the_rest(app):
    problems = app.validate(graph(*(node(f"n{index}", "gone") for index in range(23))))
    assert str(perdure.InvalidGraph(problems)).splitlines() == [*map(str, problems[:20]), "and 3 more"]


def test_a_literal_that_would_read_back_as_another_value_is_refused(app):
    class Unique(list):
        def __eq__(self, other):
            return self is other

    [problem] = app.validate(second(inputs={"x": {"value": Unique()}}))
    assert (problem.code, problem.message) == ("bad_value", "would not be read back from JSON as it is")


def test_what_the_format_allows_is_valid(app):
    ended = when({"node": "é 名", "state": ["failed"]})
    checked = (
        node("x", action="execute"),
        node("s", "x", action="synthesize"),
        node("v", "s", action="verify"),
    )
    assert (
        app.validate(graph(node("b", "é 名", "é 名", group("any_success", "é 名"), ended), node("é 名")))
        == []
    )
    assert app.validate(graph(*checked, FINAL, constrained=True)) == []


def places(value):
    for key, part in value.items() if isinstance(value, dict) else enumerate(value):
        yield value, key
        if isinstance(part, dict | list):
            yield from places(part)


JUNK = [
    None,
    True,
    0,
    -1,
    2.5,
    10**30,
    "",
    "n0",
    "\ud800",
    "PREDICATE",
    [],
    {},
    [[]],
    [None],
    {1: 2},
    b"",
    {3},
]
KEYS = ["id", "node", "nodes", "value", "path", "when", "rule", "not", "of", "for_each", "inputs", "output"]


def test_junk_gives_problems_and_all_else_round_trips(app):
    refused = 0
    for seed in range(2500):
        chance = random.Random(seed)
        document = random_document(chance)
        document["nodes"][0]["for_each"] = {"each": chance.choice([{"input": "a"}, {"value": [1]}])}
        document["output"] = {"node": "n0", "path": "n"}
        for _ in range(seed % 4):
            every = list(places(document))
            (holder, key), (other, other_key) = chance.choice(every), chance.choice(every)
            value = copy.deepcopy(chance.choice([chance.choice(JUNK), other[other_key]]))
            if chance.random() < 0.2:
                del holder[key]
            else:
                holder[chance.choice(KEYS) if isinstance(holder, dict) and seed % 3 == 0 else key] = value
        if problems := app.validate(document):
            assert seed % 4, problems
            assert all(problem.code and str(problem).isprintable() for problem in problems), seed
            refused += 1
        else:
            plan = Reader(DEFAULT_LIMITS).graph(document)
            assert app.validate(plan_document(plan)) == [], seed
            assert Reader(DEFAULT_LIMITS).graph(plan_document(plan)) == plan, seed
    assert 1000 < refused < 1875


def test_conditions_decide_as_early_as_the_naive_evaluator():
    for seed in range(1000):
        chance, ends = random.Random(seed), {}
        condition = random_condition(chance, list("abcd"), 4)
        [rule] = Reader(DEFAULT_LIMITS).graph(graph(node("x", when(condition)))).nodes["x"].rules
        evaluation = Evaluation(rule.when)
        for id in chance.sample(rule.parents, len(rule.parents)):
            success = oracle.End("SUCCEEDED", None, {"n": chance.randrange(3)})
            ends[id] = chance.choice([success, success, oracle.End("FAILED", "error")])
            evaluation.learn(id, *ends[id])
            assert evaluation.root.value is oracle.truth(condition, ends), seed
        assert bool(evaluation.fault) == oracle.faulty(condition, ends), seed


@pytest.mark.parametrize(
    ("left", "op", "right", "expected"),
    [
        (1, "==", 1.0, True), (None, "!=", 1, True), ("b", ">", "a", True), ("ell", "in", "hello", True),
        (True, "in", [1], False), ({"a": [True]}, "==", {"a": [1]}, False),
        ([{"a": 1}], "==", [{"a": 1.0}], True),
        ("1", "==", 1, None), (True, "==", 1, None), (None, "<", 1, None), (1, "in", "123", None),
    ],
)  # fmt: skip
def test_comparisons_never_convert_types(left, op, right, expected):
    if expected is None:
        with pytest.raises(perdure.BadValue, match="cannot apply"):
            compare(Comparison("a", "", op, right), left)
    else:
        assert compare(Comparison("a", "", op, right), left) is expected


CAPPED = """
import resource, perdure
resource.setrlimit(resource.RLIMIT_AS, (1500 << 20, 1500 << 20))
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
app = perdure.App()
app.action(lambda **inputs: None, name="w")

def node(id="a", **fields):
    return {"id": str(id), "action": "w", **fields}

def literal(value):
    return [node(inputs={"x": {"value": value}})]

def refuse(nodes):
    print(app.validate({"id": "g", "nodes": nodes})[0].message[-200:])

def grown(step, times, value=0):
    for _ in range(times):
        value = step(value)
    return value

refuse([node()] * 200_001)
ids = [str(n) for n in range(1415)]
refuse([*map(node, ids), *(node(f"c{id}", after=ids) for id in ids)])
refuse(literal("x" * (64 << 20)))
refuse(literal(grown(lambda value: [value], 100_000)))
refuse([node(after=[{"rule": "PREDICATE", "when": grown(lambda value: {"not": value}, 201)}])])
refuse([node("a" * 513)])
refuse([node(inputs={str(n): {"first": [f"gone{n}"]} for n in range(20_000)})])
refuse([node(n, after=[str((n + 1) % 20_000)]) for n in range(20_000)])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the caps need Linux")
def test_each_limit_is_refused_by_name_under_a_cap_on_memory_and_time():
    done = subprocess.run([sys.executable, "-c", CAPPED], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    limits = ["nodes", "edges", "document_bytes", "nesting", "nesting", "id_characters"]
    words = [*(f"limit {limit}" for limit in limits), "unknown node", "remove one of these"]
    for line, word in zip(done.stdout.splitlines(), words, strict=True):
        assert word in line


def test_a_document_right_at_the_limits_is_valid(app):
    document = graph(node("a"), node("b", "a"))
    assert app.validate(document, perdure.Limits(nodes=2, edges=1, id_characters=1)) == []
    assert [problem.code for problem in app.validate(document, perdure.Limits(edges=0))] == ["too_large"]


def test_the_builder_writes_the_document(app):
    work, built = app.registry.actions["work"], perdure.Graph("g", fail_fast=True)
    a, b = built.add("a", work.bind(x=built.input["k"][0], y=(1, 2))), built.add("b", "work", optional=True)
    race = perdure.first(a, b, cancel_rest=True)
    condition = ~(a["n"] <= 1) & b.state_in("FAILED") & (a | perdure.at_least(1, b.is_in([1])))
    built.add(
        "c", work.bind(x=race, y=[a, b]), after=[a, perdure.outcomes(b)], when=condition, on_false="fail"
    )
    built.output = built.add("d", work, for_each={"x": a["list"]}, after=b.reason_in("error"), priority=2)

    def test(id, path, op, value):
        return {"node": id, "path": path, "op": op, "value": value}

    either = {"any": [test("a", "", "==", True), {"at_least": 1, "of": [test("b", "", "in", [1])]}]}
    parts = [{"not": test("a", "n", "<=", 1)}, {"node": "b", "state": ["FAILED"]}, either]
    after = (
        group("ANY_SUCCESS", "a", "b", cancel_rest=True),
        "a",
        group("ALL_TERMINAL", "b"),
        when({"all": parts}),
    )
    assert built.to_dict() == graph(
        node("a", inputs={"x": {"input": "k.0"}, "y": {"value": [1, 2]}}),
        node("b", optional=True),
        node("c", *after, inputs={"x": {"first": ["a", "b"]}, "y": {"all": ["a", "b"]}}, on_false="fail"),
        node(
            "d",
            when({"node": "b", "reason": ["error"]}),
            for_each={"x": {"node": "a", "path": "list"}},
            priority=2,
        ),
        fail_fast=True,
        output={"node": "d"},
    )
    assert app.validate(built) == []
    assert perdure.Graph.from_dict(built.to_dict()).to_dict() == built.to_dict()
    operators = [a != 1, a < 1, a > 1, a >= 1]
    assert [each._condition()["op"] for each in operators] == ["!=", "<", ">", ">="]


@pytest.mark.parametrize(
    "slip",
    [
        lambda g, a, work: a and a,
        lambda g, a, work: 0 < a < 1,
        lambda g, a, work: a["x"] > 1 & a["y"],
        lambda g, a, work: True | a,
        lambda g, a, work: a == a,
        lambda g, a, work: list(a),
        lambda g, a, work: f"about {a}",
        lambda g, a, work: a[-1],
        lambda g, a, work: a[""],
        lambda g, a, work: g.input["x"] > 1,
        lambda g, a, work: perdure.first([a, a]),
        lambda g, a, work: perdure.at_least(1, [a, a]),
        lambda g, a, work: g.add("b", print),
        lambda g, a, work: g.add("b", work, when=True),
        lambda g, a, work: g.add("b", work, for_each=[1]),
        lambda g, a, work: g.add("b", work.bind(x={"inside": a})),
        lambda g, a, work: g.add("b", work.bind(x=[{"deep": [a]}])),
        lambda g, a, work: g.add("b", work.bind(x=a > 1)),
        lambda g, a, work: setattr(g, "output", "a"),
    ],
)
def test_slips_with_the_builder_raise_at_once(app, slip):
    built, work = perdure.Graph("g"), app.registry.actions["work"]
    with pytest.raises(perdure.UsageError):
        slip(built, built.add("a", work), work)
