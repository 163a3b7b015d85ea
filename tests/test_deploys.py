"""New code under live runs: result versions, migrations and changed signatures."""

from typing import Any

import attrs
import pytest
from effect_kit import answer, error, fact, output, reopened, standing, started

import perdure
from perdure import Context

pytestmark = pytest.mark.anyio

UNFIT = ("MIGRATION_REQUIRED", "unfit_input")
MISSING = ("MIGRATION_REQUIRED", "missing_action")


@attrs.frozen
class Page:
    text: str


@attrs.frozen
class TitledPage:
    text: str
    title: str


def deploy(page_type=Page, *, produces=1, consumer="use", parameter="page", **options):
    """The app of `fetch -> gate -> use`, where the gate asks a question."""
    app = perdure.App()

    @app.action(result_version=produces)
    def fetch(url: str = "") -> Page:
        return Page("old")

    @app.action
    async def gate(ctx: Context) -> None:
        await ctx.ask("go", "go?")

    def use(page: page_type) -> str:
        return repr(page)

    def renamed(document: page_type) -> str:
        return repr(document)

    def wider(page: page_type, style: str) -> str:
        return repr(page)

    app.action({"page": use, "document": renamed, "style": wider}[parameter], name=consumer, **options)
    return app


def document(page=None, **fetching):
    use = {"id": "n", "action": "use", "inputs": {"page": page or {"node": "fetch"}}, "after": ["gate"]}
    nodes = [
        {"id": "fetch", "action": "fetch", **fetching},
        {"id": "gate", "action": "gate", "after": ["fetch"]},
    ]
    return {"id": "g", "nodes": [*nodes, use], "output": {"node": "n"}}


async def park(store, app, graph):
    """Leave the run with its question answered, and no runtime up."""
    async with started(store, app, graph) as run:
        await run.wait()
    async with perdure.Client(store) as client:
        await answer(await client.get("r"), True)


@pytest.mark.parametrize(
    ("changed", "halt", "words"),
    [
        ({"page_type": TitledPage}, UNFIT, "title"),
        ({"parameter": "document"}, UNFIT, "no such parameter"),
        ({"parameter": "style"}, UNFIT, "style"),
        ({"page_type": "Gone"}, MISSING, "Gone"),
        ({"consumer": "uses"}, MISSING, 'did you mean "uses"'),
        ({"produces": 2, "accepts": {"page": 2}}, UNFIT, "version 1"),
    ],
)
async def test_code_that_does_not_fit_holds_the_node_until_code_that_does(store, changed, halt, words):
    await park(store, deploy(), document())
    async with reopened(store, deploy(**changed)) as run:
        assert await standing(run) == halt
        [cause] = (await run.snapshot()).waiting
        assert all(part in cause.message for part in ('run "r"', 'node "n"', words)), cause.message
    async with reopened(store, deploy()) as run:
        assert await run.result() == "Page(text='old')"


@pytest.mark.parametrize(
    ("graph", "page_type", "expected"),
    [
        (document(), TitledPage, "TitledPage(text='OLD', title='none')"),
        (document({"node": "fetch", "path": "text"}), str, "'OLD'"),
        (
            document(for_each={"url": {"value": ["a"]}}),
            list[TitledPage],
            "[TitledPage(text='OLD', title='none')]",
        ),
    ],
)
async def test_a_chain_of_migrations_lifts_a_stored_result(store, graph, page_type, expected):
    await park(store, deploy(Any), graph)
    app = deploy(page_type, produces=3, accepts={"page": (3, 4)})
    app.migration("fetch", 1, 2)(lambda page: {"text": page["text"].upper()})
    app.migration("fetch", 2, 3)(lambda page: TitledPage(page["text"], "none"))
    async with reopened(store, app) as run:
        assert await output(run) == expected
        assert "old" in str((await run.snapshot()).nodes["fetch"].result)


async def test_a_migration_that_raises_fails_nothing(store):
    await park(store, deploy(), document())
    app = deploy(produces=2, accepts={"page": 2})
    app.migration("fetch", 1, 2)(lambda page: page["body"])
    async with reopened(store, app) as run:
        assert await standing(run) == UNFIT
        assert "KeyError" in await run.why("n")
    async with reopened(store, deploy(produces=2, accepts={"page": [1, 2]})) as run:
        assert await run.result() == "Page(text='old')"


def test_validate_sees_a_version_that_is_not_accepted():
    [problem] = deploy(produces=2).validate(document())
    assert "version 2" in problem.message
    assert deploy(produces=2, accepts={"page": (1, 2)}).validate(document()) == []


async def test_with_the_same_code_a_value_that_does_not_fit_is_a_failure(store):
    async with started(store, deploy(int), document()) as run:
        await answer(run, True)
        assert "page" in await error(run)


async def test_the_renamed_action_of_a_waiting_node_does_not_end_as_if_done(store):
    async with started(store, deploy(), document()) as run:
        await run.wait()
    renamed = deploy()
    renamed.registry.actions["approve"] = renamed.registry.actions.pop("gate")
    async with reopened(store, renamed) as run:
        await answer(run, True)
        assert await standing(run, "gate") == MISSING
        assert (await run.snapshot()).state == "WAITING"
        async with perdure.Runtime(store, deploy()):
            assert await run.result() == "Page(text='old')"


@pytest.mark.parametrize("call", ["step", "effect"])
async def test_a_record_that_no_longer_fits_its_type_waits_and_is_not_made_again(store, call):
    calls = []

    def build(page_type):
        app = perdure.App()

        def fetch() -> page_type:
            calls.append(1)
            return Page("old")

        @app.action
        async def work(ctx: Context) -> str:
            page = await getattr(ctx, call)("fetch", fetch)
            await ctx.ask("go", "go?")
            return page.text

        return app

    await park(store, build(Page), {"id": "g", "nodes": [{"id": "n", "action": "work"}]})
    async with reopened(store, build(TitledPage)) as run:
        assert await standing(run) == UNFIT
        assert '"fetch"' in (await fact(run, "halted")).data["detail"]
    async with reopened(store, build(Page)) as run:
        assert await run.result() == {"n": "old"}
    assert calls == [1]


async def test_each_consumer_gets_its_own_copy_of_a_part_of_a_large_result(app, store):
    big = app.action(lambda: {"items": [0], "padding": "x" * 50_000}, name="big")
    grow = app.action(lambda items: items.append(1) or items, name="grow")
    graph = perdure.Graph("g")
    source = graph.add("big", big)
    graph.add("b", grow.bind(items=source["items"]), after=graph.add("a", grow.bind(items=source["items"])))
    async with started(store, app, graph) as run:
        assert await output(run) == {"b": [0, 1]}
