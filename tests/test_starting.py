"""Starting a run: the same request twice, bad input, and the deepest graphs."""

import contextlib
import sqlite3
import sys

import pytest
from spine_stage import Stage, chain, graph, node, when

import perdure

pytestmark = pytest.mark.anyio


@pytest.fixture
def stage(app):
    return Stage(app)


@pytest.mark.parametrize(
    ("document", "options", "error", "words"),
    [
        (graph(node("a", "a")), {}, perdure.InvalidGraph, "cycle"),
        (graph(node("a", action="wrok")), {}, perdure.InvalidGraph, 'did you mean "work"'),
        (graph(node("a", inputs={"x": {"input": "k"}})), {"input": {}}, perdure.InvalidGraph, 'lacks "k"'),
        (chain(1), {"input": {"k": [float("nan")]}}, perdure.BadValue, r"input\.k\.0"),
        (chain(1), {"input": "x" * 3000}, perdure.BadValue, "value_bytes"),
        (chain(1), {"id": ""}, perdure.UsageError, "empty"),
        (chain(1), {"id": 7}, perdure.UsageError, "text"),
        (chain(1), {"workspace": "no such folder"}, perdure.WorkspaceError, "not a folder"),
    ],
)
async def test_a_bad_request_is_named_and_writes_nothing(app, store, stage, document, options, error, words):
    async with perdure.Runtime(store, app, limits=perdure.Limits(value_bytes=2000)) as runtime:
        with pytest.raises(error, match=words):
            await runtime.start(document, **options)
        assert (await runtime.list(), stage.order) == ([], [])


@pytest.mark.skipif(sys.platform != "linux", reason="needs a file system that takes any bytes")
async def test_a_workspace_whose_path_is_not_text_is_refused(app, store, stage):
    (folder := store.with_name("caf\udce9")).mkdir()
    async with perdure.Runtime(store, app) as runtime:
        with pytest.raises(perdure.WorkspaceError, match="not UTF-8"):
            await runtime.start(chain(1), workspace=folder)


async def test_only_nodes_below_a_condition_may_lack_their_input(app, store, stage):
    lacking = {"inputs": {"x": {"input": "k"}}}
    nodes = [node("a"), node("b", when({"node": "a", "state": ["FAILED"]}))]
    nodes += [node(f"c{n}", "b", **lacking) for n in range(30)]
    async with perdure.Runtime(store, app) as runtime:
        assert await (await runtime.start(graph(*nodes))).result() == {}
        with pytest.raises(perdure.InvalidGraph, match='node "sure"'):
            await runtime.start(graph(*nodes, node("sure", **lacking)))


@pytest.mark.parametrize("value", [float("inf"), "\ud800", object()], ids=["inf", "surrogate", "object"])
async def test_a_result_that_cannot_be_stored_fails_its_node_naming_the_path(app, store, value):
    app.action(lambda: {"k": [value]}, name="work")
    async with perdure.Runtime(store, app) as runtime:
        with pytest.raises(perdure.RunFailed, match=r"bad_result.*result\.k\.0"):
            await (await runtime.start(chain(2))).result()


@pytest.mark.parametrize("kind", ["text", "another database"])
async def test_a_file_that_is_no_store_is_refused_untouched(app, store, kind):
    if kind == "text":
        store.write_text("shopping list\n" * 100)
    else:
        with contextlib.closing(sqlite3.connect(store)) as other:
            other.execute("create table things (name)")
    before = store.read_bytes()
    with pytest.raises(perdure.StoreError, match=store.name):
        async with perdure.Runtime(store, app):
            pass
    assert store.read_bytes() == before


async def test_an_id_belongs_to_one_graph_and_input(app, store, stage):
    given = {"a": "x" * 2000, "b": 1}
    async with perdure.Runtime(store, app) as runtime:
        await (await runtime.start(chain(2), given, id="r")).result()
        await runtime.start(graph(*reversed(chain(2)["nodes"])), dict(reversed(given.items())), id="r")
        for document, words in [
            (chain(3), '"n2" is new'),
            (chain(1), '"n1" is missing'),
            (graph(node("n0"), node("n1")), '"n1" differs in "after"'),
            ({**chain(2), "fail_fast": True}, '"fail_fast" differs'),
            (chain(2), "another input"),
        ]:
            with pytest.raises(perdure.AlreadyExists, match=words):
                await runtime.start(document, id="r")
    assert stage.order == ["n0", "n1"]


async def test_a_child_cannot_change_what_its_siblings_receive(app, store):
    @app.action
    async def work(items=None):
        if items is not None:
            items.append("mine")
        return items or []

    children = [node(id, inputs={"items": {"node": "n0"}}) for id in "ab"]
    async with perdure.Runtime(store, app) as runtime:
        assert await (await runtime.start(graph(node("n0"), *children))).result() == {
            "a": ["mine"],
            "b": ["mine"],
        }


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize(
    "depth", [1200, pytest.param(100_000, marks=[pytest.mark.long, pytest.mark.timeout(0)])]
)
async def test_a_deep_chain_validates_skips_rolls_back_and_runs(app, stage, anyio_backend, depth):
    last = f"n{depth - 1}"
    document = graph(*reversed(chain(depth)["nodes"]))
    assert app.validate(document) == []
    stage.failing.add("n0")
    async with perdure.Runtime(":memory:", app) as runtime:
        run = await runtime.start(document)
        assert (await run.wait()).nodes[last].reason == "upstream_failed"
        assert '"n0" is FAILED' in await run.why(last)
        stage.failing.clear()
        assert len((await run.rollback("n0")).rerun) == depth
        assert await run.result() == {last: last}
    assert len(stage.order) == depth + 1


@pytest.mark.parametrize(
    "location", ["host=h password=hunter2", "postgresql:/u:hunter2@h/db", "Postgres:hunter2"]
)
async def test_a_mistyped_postgres_address_makes_no_file_and_shows_no_password(
    location, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(perdure.UsageError, match="postgresql://user") as refusal:
        async with perdure.Client(location):
            pass
    assert ("hunter2" in str(refusal.value), list(tmp_path.iterdir())) == (False, [])


@pytest.mark.parametrize("id", ["\ud800", "a\0", "", 7], ids=["surrogate", "nul", "empty", "number"])
async def test_an_id_that_no_run_can_have_is_not_found(store, id):
    async with perdure.Client(store) as client:
        with pytest.raises(perdure.NotFound, match="no run has the id"):
            await client.get(id)


async def test_only_takes_a_lone_id(app, store, stage):
    async with perdure.Runtime(store, app, only="r1") as runtime:
        await (await runtime.start(chain(2), id="r1")).result()
        await runtime.start(chain(2), id="r")
    assert len(stage.order) == 2


async def test_run_inside_an_event_loop_points_to_runtime(app, store):
    with pytest.raises(perdure.UsageError, match=r"async with perdure\.Runtime"):
        perdure.run(chain(1), app=app, store=store, id="r")


def test_a_context_without_its_annotation_is_pointed_out(app):
    app.action(lambda ctx: None, name="work")
    [problem] = app.validate(graph({"id": "a", "action": "work"}))
    assert "annotate it as perdure.Context" in problem.message
