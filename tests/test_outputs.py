"""A run's output: which node it comes from, and in which type."""

import attrs
import pytest
from spine_stage import Stage, committed, graph, node, when

import perdure

pytestmark = pytest.mark.anyio


async def test_first_is_the_earliest_success(app, store):
    stage = Stage(app)
    stage.hold("slow", "quick")
    stage.failing.add("broken")
    nodes = node("broken", optional=True), node("slow"), node("quick")
    async with perdure.Runtime(store, app) as runtime:
        run = await runtime.start(graph(*nodes, output={"first": ["broken", "slow", "quick"]}))
        for ended, following in [("broken", "quick"), ("quick", "slow")]:
            await committed(run, "ended", ended)
            stage.release(following)
        assert await run.result() == "quick"


async def test_a_skipped_node_gives_no_output(app, store):
    Stage(app)
    document = graph(node("a"), node("b", when({"node": "a", "state": ["FAILED"]})), output={"node": "b"})
    async with perdure.Runtime(store, app) as runtime:
        with pytest.raises(perdure.NoOutput, match='node "b" is SKIPPED'):
            await (await runtime.start(document)).result()


@attrs.frozen
class Page:
    text: str


@attrs.frozen
class TitledPage:
    text: str
    title: str


def deploy(page_type=Page, name="work", **options):
    def work() -> page_type:
        return Page("old")

    app = perdure.App()
    app.action(work, name=name, **options)
    return app


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, Page("old")),
        ({"page_type": TitledPage}, {"text": "old"}),
        ({"result_version": 2}, {"text": "old"}),
        ({"name": "renamed"}, {"text": "old"}),
    ],
)
async def test_a_result_that_todays_code_does_not_describe_stays_plain_json(store, changes, expected):
    async with perdure.Runtime(store, deploy()) as runtime:
        await (await runtime.start(graph(node("a"), output={"node": "a"}), id="r")).result()
    async with perdure.Runtime(store, deploy(**changes)) as runtime:
        assert await (await runtime.get("r")).result() == expected
