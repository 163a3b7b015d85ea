"""Recorded workflows and plans that models wrote, from the folder of real graphs."""

import json
import random

import anyio
import pytest
from spine_stage import Stage, graph, node

import perdure

NAMES = ["1000genome", "blast", "cutandrun", "methylseq", "montage", "rnaseq", "seismology", "srasearch"]


def document(tasks):
    return graph(*(node(task["id"], *task["parents"]) for task in tasks))


@pytest.mark.anyio
@pytest.mark.parametrize("name", NAMES)
async def test_each_task_runs_once_and_after_its_parents(app, store, workflow, name):
    tasks, ledger, chance = workflow(name), [], random.Random(name)
    chance.shuffle(tasks)

    @app.action
    async def work(ctx: perdure.Context) -> None:
        ledger.append(("start", ctx.node_id))
        for _ in range(chance.randrange(4)):
            await anyio.lowlevel.checkpoint()
        ledger.append(("end", ctx.node_id))

    async with perdure.Runtime(store, app) as runtime:
        assert (await (await runtime.start(document(tasks))).wait()).state == "SUCCEEDED"
    assert sorted(ledger) == sorted((what, task["id"]) for task in tasks for what in ("start", "end"))
    at = {entry: index for index, entry in enumerate(ledger)}
    assert all(at["end", parent] < at["start", task["id"]] for task in tasks for parent in task["parents"])


def test_plans_get_the_expected_verdicts(app, data):
    Stage(app)
    plans = [json.loads(line) for line in (data / "plans.jsonl").read_text().splitlines()]
    plans = [plan for plan in plans if not plan["stray_links"]]
    found = {plan["name"]: {p.code for p in app.validate(document(plan["tasks"]))} for plan in plans}
    codes = {"unknown_end": "unknown_node", "duplicate_id": "duplicate_id", "cycle": "cycle"}
    assert found == {plan["name"]: {codes[fault] for fault in plan["expect"]["problems"]} for plan in plans}
    assert set().union(*found.values()) == set(codes.values())
