"""The schemas for planners, held against what validation accepts."""

import copy
import dataclasses
import random
from typing import Literal

import jsonschema
import pydantic
import pytest

import perdure


@dataclasses.dataclass
class Tree:
    name: str
    children: "list[Tree]"


class Address(pydantic.BaseModel):
    street: str


class Person(pydantic.BaseModel):
    home: Address


app = perdure.App()


@app.action(kind="explore")
async def search(ctx: perdure.Context, source: Literal["web", "docs"], most: int = 3) -> list[str]:
    """Find pages."""


@app.action(kind="synthesize")
async def grow(tree: Tree, person: Person | None = None) -> Tree: ...


@app.action
async def anything(**numbers: int): ...


@app.action(kind="finalize")
async def tidy(note: str = ""): ...


WHEN = [
    {"node": "a", "path": "0", "op": ">", "value": 0.8},
    {"not": {"node": "a", "state": ["FAILED"]}},
    {"any": [{"node": "b", "reason": ["upstream_failed"]}, {"node": "b", "op": "in", "value": [1]}]},
    {"at_least": 1, "of": [{"node": "b", "op": "==", "value": None}]},
]
TREE = {"name": "x", "children": [{"name": "y", "children": []}]}
GRAPH = {
    "id": "g",
    "fail_fast": True,
    "output": {"node": "c", "path": "name"},
    "nodes": [
        {"id": "a", "action": "search", "inputs": {"source": {"value": "web"}, "most": {"input": "n"}}},
        {"id": "b", "action": "search", "for_each": {"source": {"value": ["docs"]}}, "optional": True},
        {
            "id": "c",
            "action": "grow",
            "inputs": {"tree": {"value": TREE}, "person": {"value": {"home": {"street": "s"}}}},
            "after": ["a", {"rule": "PREDICATE", "when": {"all": WHEN}}],
            "on_false": "fail",
        },
        {
            "id": "d",
            "action": "anything",
            "inputs": {"one": {"value": 1}, "two": {"first": ["a", "b"]}, "three": {"outcomes": ["a"]}},
            "for_each": {"four": {"all": ["a", "b"]}},
            "after": [{"rule": "ANY_SUCCESS", "nodes": ["a", "b"], "cancel_rest": True}],
            "priority": 2,
        },
        {"id": "e", "action": "tidy", "after": [{"rule": "ALL_TERMINAL", "nodes": ["c", "d"]}]},
    ],
}
JUNK = [None, True, 7, 0.5, "", "a", "x[0]", "search", [], ["a"], {}, {"node": "a"}, {"value": "docs"}]


def walk(part):
    yield part
    for child in part.values() if isinstance(part, dict) else part if isinstance(part, list) else ():
        yield from walk(child)


def mutated(document, chance):
    document = copy.deepcopy(document)
    holder = chance.choice([part for part in walk(document) if isinstance(part, dict | list) and part])
    key = chance.choice(list(holder)) if isinstance(holder, dict) else chance.randrange(len(holder))
    if (way := chance.random()) < 0.25:
        del holder[key]
    else:
        holder["extra" if way < 0.4 and isinstance(holder, dict) else key] = copy.deepcopy(
            chance.choice(JUNK)
        )
    return document


def test_the_schema_and_validation_agree_on_all_but_the_whole_graph():
    validator, chance = jsonschema.Draft202012Validator(app.schema()), random.Random(1)
    assert app.validate(GRAPH) == []
    validator.validate(GRAPH)
    verdicts = []
    for _ in range(120):
        document = mutated(GRAPH, chance)
        problems = [
            problem
            for problem in app.validate(document)
            if problem.code not in ("unknown_node", "duplicate_id", "cycle")
            and not problem.path.endswith("at_least")
        ]
        if isinstance(
            nodes := document.get("nodes"), list
        ):  # jsonschema is slow, so spare it what has passed
            fresh = [node for node in nodes if repr(node) not in map(repr, GRAPH["nodes"])]
            verdicts.append(validator.is_valid({**document, "nodes": fresh or nodes[-1:]}))
        else:
            verdicts.append(validator.is_valid(document))
        assert verdicts[-1] == (not problems) or (not problems and app.validate(document)), (
            problems,
            document,
        )
    assert 10 < sum(verdicts) < 100


@pytest.mark.parametrize(
    "node",
    [
        {"action": "grow", "inputs": {"tree": {"value": TREE}}, "optional": True},
        {"action": "tidy", "for_each": {"note": {"value": ["x"]}}},
        {"action": "search", "inputs": {"source": {"value": "web"}}, "for_each": {"source": {"input": ""}}},
        {"action": "search", "inputs": {"source": {"value": "web"}, "ctx": {"value": 1}}},
    ],
)
def test_both_refuse_what_an_action_does_not_allow(node):
    graph = {"id": "g", "nodes": [{"id": "n", **node}]}
    assert app.validate(graph)
    assert not jsonschema.Draft202012Validator(app.schema()).is_valid(graph)


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_the_patch_schema_agrees_with_a_dry_run(anyio_backend):
    new = {"id": "new", "action": "search", "inputs": {"source": {"value": "docs"}}}
    ops = [
        {"op": "add", "nodes": [{**new, "id": "more"}]},
        {"op": "update", "nodes": [{**new, "id": "b"}]},
        {"op": "replace", "node": "a", "exit": "new", "nodes": [new]},
        {"op": "rerun", "node": "c"},
        {"op": "remove", "node": "e"},
    ]
    patch = {"base_revision": 1, "expected_generation": 1, "reason": "why", "ops": ops}
    validator, chance = jsonschema.Draft202012Validator(app.schema(patch=True)), random.Random(2)
    verdicts = []
    async with perdure.Runtime(":memory:", app, only=[]) as runtime:
        run = await runtime.start(GRAPH, {"n": 1})
        for document in [patch, *(mutated(patch, chance) for _ in range(50))]:
            try:
                await run.patch(document, dry_run=True)
            except perdure.InvalidGraph as error:
                if {problem.code for problem in error.problems}.isdisjoint({"unknown_node", "duplicate_id"}):
                    verdicts.append(validator.is_valid(document))
                    assert not verdicts[-1], (error, document)
            except perdure.StaleRevision:
                continue
            else:
                verdicts.append(validator.is_valid(document))
                assert verdicts[-1] or any(op.get("nodes") == [] for op in document["ops"]), document
    assert verdicts[0] and verdicts.count(False) > 15


@pytest.mark.parametrize("patch", [False, True])
def test_it_keeps_to_what_structured_output_can_follow(patch):
    schema = app.schema(patch=patch)
    jsonschema.Draft202012Validator.check_schema(schema)
    jsonschema.Draft202012Validator.check_schema(perdure.App().schema(patch=patch))
    parts = [part for part in walk(schema) if isinstance(part, dict)]
    assert schema["type"] == "object"
    assert not any(part.keys() & {"oneOf", "allOf", "if"} for part in parts)
    assert all("additionalProperties" in part for part in parts if part.get("type") == "object")
    assert all(part["$ref"].removeprefix("#/$defs/") in schema["$defs"] for part in parts if "$ref" in part)
    assert schema["$defs"]["node"]["anyOf"][0]["description"].startswith("Find pages. Kind: explore. Returns")
