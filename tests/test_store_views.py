"""The views say what the fold says, with the same names and columns on every back end."""

import json
import re
from pathlib import Path

import anyio
import pytest
from postgres_cluster import shared_cluster
from store_support import basic_app, graph, node, opened, rows

import perdure
from perdure.graph.values import digest, encode
from perdure.store import history

LARGE = "nul \0 and \\u0000 " * 100
WHEN = {
    "any": [
        {"not": {"node": "b", "op": "in", "value": [{"node": "ghost"}]}},
        {"at_least": 1, "of": [{"node": "list", "state": ["failed"]}]},
    ]
}
GRAPH = graph(
    node("a", "echo", value={"value": LARGE}),
    node("b", "count"),
    node("list", "echo", value={"value": [1, 2]}, after=["a", {"rule": "all_terminal", "nodes": ["b"]}]),
    node("map", "count", for_each={"before": {"node": "list"}}),
    node("gate", "count", after=[{"rule": "PREDICATE", "when": WHEN}]),
    node("some", "echo", value={"successes": ["a", "b"]}),
    node("ask", "ask", after=["map", "gate", "some"]),
    node("last", "count", before={"first": ["ask"]}),
)


async def make_history(location):
    async with perdure.Runtime(location, basic_app()) as runtime:
        await (await runtime.start(graph(node("a", "count")), id="other")).result()
        run = await runtime.start(GRAPH, id="r")
        now = await run.wait()
        ops = [{"op": "remove", "node": "gate"}, {"op": "update", "nodes": [node("ask", "ask", after=["b"])]}]
        pair = {"base_revision": 1, "expected_generation": now.generation}
        await run.patch({**pair, "reason": "simpler", "ops": ops})
        await run.wait()
        await run.rollback("list")
        await run.wait()


@pytest.fixture(scope="module", params=["sqlite", "postgres"])
def filled(request, tmp_path_factory):
    sqlite = request.param == "sqlite"
    location = tmp_path_factory.mktemp("views") / "runs.db" if sqlite else shared_cluster().store()
    anyio.run(make_history, location)
    return location


def select(location, columns, view, where="1 = 1"):
    return set(rows(location, f"SELECT {columns} FROM {view} WHERE run = 'r' AND {where}"))


def state_at(location, revision):
    with opened(location) as backend:
        return history.load_revision(backend, "r", revision)


def test_facts_are_numbered_without_gaps(filled):
    assert select(filled, "seq", "facts") == {(seq + 1,) for seq in range(state_at(filled, 3).head)}


def test_revisions(filled):
    assert select(filled, "revision, graph, policy_version, reason", "revisions") == {
        (1, "g", 1, None),
        (2, "g", 1, "simpler"),
        (3, "g", 1, "roll back list"),
    }


@pytest.mark.parametrize("revision", [1, 2, 3])
def test_definitions_and_edges_of_each_revision(filled, revision):
    nodes = [node.definition for node in state_at(filled, revision).nodes.values() if node.map is None]
    where = f"revision = {revision}"
    assert select(filled, "node, action", "node_definitions", where) == {(n.id, n.action) for n in nodes}
    edges = {(parent, n.id, rule.name) for n in nodes for rule in n.rules for parent in rule.parents}
    implied = {("a", "some", "ALL_TERMINAL"), ("b", "some", "ALL_TERMINAL")}  # `form` says so
    assert select(filled, "parent, child, rule", "edges", where) == edges - implied
    assert select(filled, "parent, form, parameter", "edges", f"{where} AND child = 'map'") == {
        ("list", "node", "before")
    }


def test_executions(filled):
    found = select(filled, "node, revision, state, attempt, digest", "node_executions", "replaced_in IS NULL")
    nodes = state_at(filled, 3).nodes.values()
    assert found == {(n.id, n.revision, n.state, n.attempt, n.result and n.result.digest) for n in nodes}
    versions = select(filled, "node, state_version", "node_executions", "replaced_in IS NULL AND attempt > 0")
    assert versions == {(n.id, n.version) for n in nodes if n.attempt}
    assert select(filled, "node, replaced_in, generation", "node_executions", "replaced_in IS NOT NULL") == {
        *[("gate", 2, 1), ("ask", 2, 1), ("list", 3, 1), ("map", 3, 1), ("map[0]", 3, 1), ("map[1]", 3, 1)]
    }


def test_results_small_and_large(filled):
    results = {
        (node, at): json.loads(text) for node, at, text in select(filled, "node, revision, value", "results")
    }
    assert (results["a", 1], results["map", 1], results["map", 3]) == (LARGE, [2, 3], [2, 3])


def test_bindings_name_the_producers_result(filled):
    [(seq,)] = select(filled, "seq", "results", "node = 'a'")
    columns = "node, parameter, producer_seq, result_version, digest"
    assert select(filled, columns, "input_bindings", "producer = 'a'") == {
        ("some", "value", seq, 1, digest(encode(LARGE)))
    }


def test_each_kept_node_has_a_reuse_record(filled):
    one = digest(b"1")
    kept = select(filled, "node, began_in, digest", "reuses", "revision = 3")
    assert {node for node, _, _ in kept} == {"a", "b", "some", "ask", "last"}
    assert kept >= {("b", 1, one), ("ask", 2, None)}


def test_the_manual_lists_each_views_columns(filled):
    page = (Path(__file__).parents[1] / "docs" / "store.md").read_text().split("## Views")[1]
    views = re.findall(r"^\| `(\w+)` \|.*?\| (`.*`) \|$", page, re.MULTILINE)
    assert len(views) == 8
    for view, columns in views:
        listed = rows(filled, f"SELECT {columns.replace('`', '')} FROM {view}")
        assert sorted(map(str, listed)) == sorted(map(str, rows(filled, f"SELECT * FROM {view}"))) != []
