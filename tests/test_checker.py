"""The checker and `shadow`, on a real store whose history is then altered."""

import contextlib
import json
import shutil
import sqlite3

import anyio
import pytest

import perdure
from perdure.store.sqlite import FileBackend
from perdure.testing import check_store, scan, shadow_store


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    """A store with three runs, each of which waits for an answer."""
    app, path = perdure.App(), tmp_path_factory.mktemp("sound") / "runs.db"

    @app.action
    async def work(ctx: perdure.Context, x=None):
        await ctx.effect("one", abs, 1)
        await ctx.effect("two", abs, 2)
        return "." * 2000

    @app.action(kind="execute")
    async def write(): ...

    @app.action
    async def ask(ctx: perdure.Context):
        await ctx.ask("ok", "go on?")

    nodes = [
        {"id": "a", "action": "work"},
        {"id": "b", "action": "work", "after": ["a"]},
        {"id": "c", "action": "work", "inputs": {"x": {"first": ["a", "b"]}}, "after": ["b"]},
        {"id": "w1", "action": "write", "after": ["c"]},
        {"id": "w2", "action": "write", "after": ["c"]},
        {"id": "ask", "action": "ask", "after": ["w1", "w2"]},
        {"id": "z", "action": "work", "after": ["ask"]},
    ]

    async def main():
        async with perdure.Runtime(path, app) as runtime:
            for id in ("r1", "r2", "r3"):
                await (await runtime.start({"id": "g", "nodes": nodes}, id=id)).wait()

    anyio.run(main)
    return path


@pytest.fixture
def copy(sound, store, monkeypatch):
    monkeypatch.setattr(scan, "PAGE", 2)  # of runs and of commits
    shutil.copy(sound, store)
    with contextlib.closing(sqlite3.connect(store, isolation_level=None)) as connection:
        yield connection


def findings(store, check):
    with contextlib.closing(FileBackend(store, create=False)) as backend:
        return {(violation.run, violation.guarantee) for violation in check(backend)}


def alter(connection, kind, node, change, nth=0):
    """Rewrite one fact of the oldest run."""
    sql = (
        "SELECT run, seq, facts FROM commits WHERE run = (SELECT uid FROM runs WHERE id = 'r1') ORDER BY seq"
    )
    commits = [(run, seq, json.loads(text)) for run, seq, text in connection.execute(sql).fetchall()]
    found = [(c, fact) for c in commits for fact in c[2] if (fact["kind"], fact.get("node")) == (kind, node)]
    (run, seq, facts), fact = found[nth]
    fact.update(change)
    connection.execute(
        "UPDATE commits SET facts = ? WHERE run = ? AND seq = ?", [json.dumps(facts), run, seq]
    )


def test_a_sound_store_has_no_findings(copy, store):
    assert findings(store, check_store) == findings(store, shadow_store) == set()


@pytest.mark.parametrize(
    ("guarantee", "fact", "change"),
    [
        ("no early start", ("claimed", "b"), {"node": "z"}),
        ("no early start", ("ended", "a"), {"state": "FAILED"}),
        ("one ending", ("ended", "b"), {"node": "a"}),
        ("fenced", ("ended", "b"), {"claim": 3}),
        ("fenced", ("claimed", "b"), {"generation": 2}),
        ("fenced", ("claimed", "b"), {"node": "nobody"}),
        ("same history, same state", ("claimed", "c"), {"inputs": {"x": {"b": 1}}}),
        ("no silent repeat", ("intended", "a"), {"key": "two"}),
        ("one writer", ("ended", "w1"), {"kind": "woken"}),
        ("no lost node", ("paused", None), {"causes": []}),
        ("no lost node", ("suspended", "ask"), {"kind": "ended", "state": "CANCELLED"}),
        ("no lost node", ("paused", None), {"kind": "finished", "state": "SUCCEEDED"}),
    ],
)
def test_the_checker_names_the_guarantee_that_an_altered_fact_breaks(copy, store, guarantee, fact, change):
    alter(copy, *fact, change)
    found = findings(store, check_store)
    assert ("r1", guarantee) in found
    assert {run for run, _ in found} == {"r1"}


@pytest.mark.parametrize(
    ("guarantee", "sql"),
    [
        (
            "acknowledged is durable",
            "DELETE FROM commits WHERE seq = (SELECT min(seq) FROM commits WHERE seq > 1)",
        ),
        ("acknowledged is durable", "UPDATE commits SET facts = '[{\"kind\": 7}]' WHERE seq = 1"),
        ("acknowledged is durable", "UPDATE blobs SET data = CAST('\"other\"' AS BLOB)"),
        ("same history, same state", "UPDATE runs SET state = 'SUCCEEDED'"),
        ("no lost node", "UPDATE runs SET state = 'RUNNING'"),
    ],
)
def test_the_checker_reports_damage_instead_of_raising(copy, store, guarantee, sql):
    copy.execute(sql)
    assert ("r1", guarantee) in findings(store, check_store)


@pytest.mark.parametrize(
    ("fact", "change"),
    [
        (("decided", "b"), {"verdict": "FALSE"}),
        (("decided", "c"), {"parent": "b"}),
        (("claimed", "b"), {"node": "z"}),
        (("suspended", "ask"), {"kind": "ended", "state": "SUCCEEDED"}),
    ],
)
def test_shadow_finds_a_planted_difference(copy, store, fact, change):
    alter(copy, *fact, change)
    assert findings(store, shadow_store) == {("r1", "same history, same state")}


@pytest.mark.anyio
@pytest.mark.parametrize(("op", "value"), [("==", [1]), ("!=", [1]), ("in", [[1]]), ("==", [True])])
async def test_the_checker_too_tells_true_from_1_at_any_depth(app, op, value):
    app.action(lambda: [True], name="flags")
    rule = {"rule": "PREDICATE", "when": {"node": "a", "op": op, "value": value}}
    nodes = [{"id": "a", "action": "flags"}, {"id": "b", "action": "flags", "after": [rule]}]
    async with perdure.Runtime(":memory:", app) as runtime:
        await (await runtime.start({"id": "g", "nodes": nodes})).wait()
        assert await runtime.check() == await runtime.shadow() == []
