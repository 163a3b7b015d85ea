"""Every release opens the stores of every earlier format, and finishes their runs."""

import shutil
import tarfile

import pytest
from store_fixture import FIXTURES, PLACE, make_app, move

import perdure
from perdure.store.backend import FORMAT_VERSION

pytestmark = pytest.mark.anyio

# Each of these runs is named after what it waits for.
CAUSES = """question budget choice needs_recovery open_effect migration_required unserved repair proposal
    restart_budget frozen workspace merge_conflict""".split()  # noqa: SIM905
MOVING = ["unstarted", "running", "timer", "retry"]


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
async def test_a_released_store_opens_and_every_run_finishes(version, tmp_path):
    with tarfile.open(FIXTURES / f"store-format-{version}.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    move(store := tmp_path / "runs.db", PLACE, tmp_path)

    async with perdure.Client(store) as client:
        assert await client.check() == await client.shadow() == []
        found = {run.id: await (await client.get(run.id)).snapshot() for run in await client.list()}
    assert {id: found[id].waiting[0].code for id in CAUSES} == {id: id for id in CAUSES}
    assert {found[id].state for id in MOVING} == {"RUNNING"}
    assert {snapshot.state for snapshot in found.values()} == set(perdure.RunState)
    assert {n.state for snapshot in found.values() for n in snapshot.nodes.values()} == set(perdure.NodeState)

    async with perdure.Runtime(store, make_app(writing=False, version="2")) as runtime:
        runs = {id: await runtime.get(id) for id in found}
        await runtime.unfreeze()
        for id, snapshot in found.items():
            for question in snapshot.questions:
                await runs[id].answer(question.id, 1)
        await runs["budget"].resume({"tokens": 10})
        await runs["choice"].choose("n1", "b")
        for id in ("needs_recovery", "open_effect", "holder"):
            await runs[id].resolve("n0", "resume", performed={"send": 1})
        await runs["proposal"].patch(await runs["proposal"].proposal(), effects="reuse")
        [branch_file] = tmp_path.glob("*-workspaces/*/branch-*/files/file")
        shutil.copy(branch_file, tmp_path / "own" / "file")
        for id in ("repair", "restart_budget", "merge_conflict"):
            await runs[id].resume()

        with pytest.raises(perdure.RunFailed, match="broken"):
            await runs.pop("failed").result()
        with pytest.raises(perdure.RunCancelled):
            await runs.pop("cancelled").result()
        assert await runs.pop("succeeded").result() == "x" * 5000
        assert {id: await run.result() for id, run in runs.items()} == dict.fromkeys(runs, 2)
        assert await runtime.check() == await runtime.shadow() == []
