"""A rollback works on a branch of the workspace, and only a verified rerun reaches the user's files."""

import contextlib
import threading
from pathlib import Path

import anyio
import pytest
from patch_kit import Bench, add, facts, graph, node, patch, remove, rerun, until

import perdure
from perdure.actors.workspace import WorkspaceLock

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


def read(folder):
    return {path.name: path.read_text() for path in sorted(Path(folder).iterdir())}


@pytest.fixture
def bench():
    bench = Bench()

    @bench.app.action(kind="execute", effect=False)
    async def edit(ctx: perdure.Context, seen=None):
        with (ctx.workspace / ctx.node_id).open("a") as file:
            file.write(str(bench.calls[ctx.node_id] + 1))
        await bench.enter(ctx.node_id)

    async def look(ctx: perdure.Context, seen=None):
        await bench.enter(ctx.node_id)
        return read(ctx.workspace)

    bench.app.action(name="look")(look)
    bench.app.action(name="tidy", kind="finalize")(look)
    bench.app.action(name="check", kind="verify", retry=perdure.Retry(1))(look)
    return bench


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "work").mkdir()
    return tmp_path / "work"


@pytest.fixture
async def start(bench, store, folder):
    async with perdure.Runtime(store, bench.app, grace_seconds=0) as runtime:
        yield lambda *nodes: runtime.start(graph(*nodes), workspace=folder)


EDIT, CHECK = node("e", action="edit"), node("v", "e", action="check")


async def test_the_users_files_change_only_at_the_merge_and_followers_wait_for_it(bench, start, folder):
    run = await start(EDIT, CHECK, node("ship", "e", action="look"), node("end", action="tidy"))
    await run.result()
    (folder / "mine").write_text("before")
    bench.hold("v")
    assert (await run.rollback("e")).taken_back == ["e"]
    assert (await until(run, v="RUNNING")).nodes["ship"].state == "PENDING"
    assert read(folder) == {"e": "1", "mine": "before"}
    (folder / "mine").write_text("during")
    bench.release("v")
    merged = {"e": "2", "mine": "during"}
    assert await run.result() == {"v": {"e": "2", "mine": "before"}, "ship": merged, "end": merged}
    assert read(folder) == merged


async def test_a_failed_verify_leaves_the_workspace_untouched_until_it_passes(bench, start, folder):
    report = node("report", action="look", after=[{"rule": "ALL_TERMINAL", "nodes": ["v"]}])
    run = await start(EDIT, CHECK, report)
    await run.result()
    bench.failing.add("v")
    for version in "23":
        await run.rollback("e")
        now = await run.wait()
        assert (now.state, now.nodes["report"].result, read(folder)) == ("FAILED", {"e": version}, {"e": "1"})
    bench.failing.clear()
    await run.rollback("v")
    assert await run.result() == {"report": {"e": "3"}}
    assert read(folder) == {"e": "3"}


async def test_an_unrelated_rollback_does_not_lose_an_unmerged_branch(bench, start, folder):
    run = await start(EDIT, CHECK, node("other", action="edit"))
    await run.result()
    bench.failing.add("v")
    for id in ("e", "other"):
        await run.rollback(id)
        await run.wait()
    bench.failing.clear()
    await run.rollback("v")
    await run.result()
    assert read(folder) == {"e": "2", "other": "2"}


async def test_a_verify_added_during_a_rerun_sees_the_branch_and_guards_the_merge(bench, start, folder):
    run = await start(EDIT)
    await run.result()
    bench.hold("e")
    await run.rollback("e")
    await until(run, e="RUNNING")
    await patch(run, add(CHECK, node("w", "v", action="check")))
    bench.failing.add("w")
    bench.release("e")
    assert ((await run.wait()).nodes["v"].result, read(folder)) == ({"e": "2"}, {"e": "1"})


async def test_a_verify_sees_the_edit_of_a_sibling_that_had_yet_to_run(bench, start, folder):
    bench.hold("slow")
    nodes = [node("slow"), node("mid", "slow"), node("f", "mid", action="edit")]
    run = await start(EDIT, *nodes, node("v", "e", "f", action="check"))
    await until(run, e="SUCCEEDED")
    await run.rollback("e")
    await until(run, e="SUCCEEDED")
    bench.release("slow")
    assert await run.result() == {"v": {"e": "2", "f": "1"}}
    assert read(folder) == {"e": "2", "f": "1"}


async def test_a_conflict_waits_for_a_person_and_loses_neither_side(bench, start, folder):
    run = await start(EDIT, CHECK, node("end", action="tidy"))
    await run.result()
    (folder / "e").write_text("my own words")
    await run.rollback("e")
    for _ in range(2):
        now = await run.wait()
        assert ([cause.code for cause in now.waiting], now.nodes["end"].state) == (
            ["merge_conflict"],
            "PENDING",
        )
        assert read(folder) == {"e": "my own words"}
        await run.resume()
    branch = Path((await run.wait()).waiting[0].message.split('"')[-2])
    assert read(branch) == {"e": "2"}
    (branch / "e").write_text("my own words")
    await run.resume()
    assert (await run.result())["end"] == {"e": "my own words"}


async def test_a_run_cancelled_before_its_branch_was_made_can_be_rolled_back_again(bench, store, folder):
    async with perdure.Runtime(store, bench.app) as runtime:
        await (await runtime.start(graph(EDIT, CHECK), id="r", workspace=folder)).result()
    async with perdure.Client(store) as client:
        run = await client.get("r")
        await run.rollback("e")
        await run.cancel()
        await run.rollback("e")
    async with perdure.Runtime(store, bench.app) as runtime:
        assert (await (await runtime.get("r")).wait()).state == "SUCCEEDED"
    assert read(folder) == {"e": "2"}


async def test_a_running_writer_is_taken_back_and_so_is_a_removed_one(bench, start, folder):
    bench.hold("e")
    run = await start(EDIT, node("f", "e", action="edit"))
    await bench.entered["e"].wait()
    del bench.holds["e"]
    await run.rollback("e")
    await run.result()
    assert read(folder) == {"e": "2", "f": "1"}
    assert (await patch(run, remove("f"))).taken_back == ["f"]
    await run.result()
    assert read(folder) == {"e": "2"}


async def test_edits_made_after_a_writer_was_cancelled_unseen_are_not_taken_back(bench, store, folder):
    go, began = threading.Event(), threading.Event()

    @bench.app.action(kind="execute", effect=False)
    def slow(ctx: perdure.SyncContext):
        began.set()
        go.wait(60)

    async with perdure.Runtime(store, bench.app) as runtime:
        run = await runtime.start(graph(node("e", action="slow")), id="r", workspace=folder)
        await anyio.to_thread.run_sync(began.wait)
        await run.cancel()
        await run.snapshot()
        go.set()
    (folder / "mine").write_text("a week of work")
    async with perdure.Runtime(store, bench.app) as runtime:
        run = await runtime.get("r")
        await run.rollback("e")
        await run.wait()
    assert read(folder) == {"mine": "a week of work"}


@pytest.fixture
def saver(bench):
    async def save(path: str):
        Path(bench.folder, path).write_text("saved")
        await bench.enter("save")

    @bench.app.action(kind="execute", effect=False)
    async def saver(ctx: perdure.Context):
        bench.folder = ctx.workspace
        await ctx.effect("charge", bench.charge, "fee")
        await ctx.effect("save", save, "file")

    return node("e", action="saver")


async def test_a_receipt_never_outlives_its_files_and_other_receipts_stand(bench, start, folder, saver):
    run = await start(saver)
    await run.result()
    assert (await run.rollback("e", dry_run=True)).performed_again == [("e", "save")]
    await run.rollback("e", effects="reuse")
    await run.result()
    assert (bench.log, bench.calls["save"], read(folder)) == (["fee"], 2, {"file": "saved"})


async def test_reuse_waits_for_a_call_that_may_have_changed_files(bench, start, folder, saver):
    bench.hold("save")
    run = await start(saver)
    await bench.entered["save"].wait()
    with pytest.raises(perdure.EffectsInTheWay, match="no receipt yet") as refusal:
        await run.rollback("e", effects="reuse")
    assert refusal.value.effects == [("e", "save")]


async def test_a_repair_loop_merges_only_the_edit_that_passes(bench, store, folder):
    @bench.app.action(kind="verify")
    async def picky(ctx: perdure.Context, seen):
        bench.log.append((read(ctx.workspace)["e"], read(folder)["e"]))
        if read(ctx.workspace) != {"e": "3"}:
            raise perdure.NeedsRepair("e")

    @bench.app.repairer
    async def again(failure):
        return failure.patch(rerun(failure.node))

    async with perdure.Runtime(store, bench.app) as runtime:
        await (await runtime.start(graph(EDIT, node("v", "e", action="picky")), workspace=folder)).result()
    assert (bench.log, read(folder)) == ([("1", "1"), ("2", "1"), ("3", "1")], {"e": "3"})
    assert not list(store.parent.glob("runs.db-workspaces/*/branch-*/files"))


async def test_a_branch_that_cannot_be_made_says_so_and_is_tried_again(bench, start, folder):
    run = await start(EDIT)
    await run.result()
    away = folder.rename(folder.with_name("away"))
    await run.rollback("e")
    assert [cause.code for cause in (await run.wait()).waiting] == ["branch_failed"]
    away.rename(folder)
    await run.resume()
    await run.result()
    assert [event.data["status"] for event in await facts(run, "branched")] == ["unforked", "open", "merged"]
    assert read(folder) == {"e": "2"}


async def test_a_patch_beside_an_unmerged_branch_works_on_the_workspace_itself(bench, start, folder):
    run = await start(EDIT, CHECK)
    await run.result()
    bench.hold("v")
    await run.rollback("e")
    await until(run, v="RUNNING")
    await patch(run, add(node("x", action="look")))
    assert (await until(run, x="SUCCEEDED")).nodes["x"].result == {"e": "1"}
    bench.release("v")
    await run.result()
    assert read(folder) == {"e": "2"}


async def test_a_merge_waits_for_another_runs_recovery_and_a_failed_restore_says_so(bench, store, folder):
    bench.hold("f")
    async with perdure.Runtime(store, bench.app, grace_seconds=0) as runtime:
        await (await runtime.start(graph(EDIT), id="r", workspace=folder)).result()
        await runtime.start(graph(node("f", action="edit")), id="other", workspace=folder)
        await bench.entered["f"].wait()
    bench.release("f")
    async with perdure.Runtime(store, bench.app) as runtime:
        run, other = await runtime.get("r"), await runtime.get("other")
        await other.wait()
        await patch(run, remove("e"), add(node("x")))
        assert '"other"' in (await run.wait()).waiting[0].message
        away = folder.rename(folder.with_name("away"))
        await other.resolve("f", "restore")
        assert (await other.wait()).nodes["f"].reason == "restore_failed"
        away.rename(folder)
        await other.resolve("f", "restore")
        await other.result()
        await run.resume()
        await run.result()
    assert read(folder) == {"f": "2"}


async def test_a_rerun_finds_the_empty_folders_that_its_node_found(bench, start, folder):
    @bench.app.action(kind="execute", effect=False)
    async def report(ctx: perdure.Context):
        await bench.enter("report")
        (ctx.workspace / "out" / "deep" / f"report {bench.calls['report']}").write_text("x")
        (ctx.workspace / f"logs {bench.calls['report']}").mkdir()

    (folder / "out" / "deep").mkdir(parents=True)
    run = await start(node("r", action="report"))
    await run.result()
    await run.rollback("r")
    await run.result()
    assert read(folder / "out" / "deep") == {"report 2": "x"}
    assert (folder / "logs 2").is_dir()


async def test_a_folder_that_two_rollbacks_empty_between_them_stays(bench, start, folder):
    @bench.app.action(kind="execute", effect=False)
    async def report(ctx: perdure.Context):
        (ctx.workspace / "out" / ctx.node_id).write_text(str(bench.calls[ctx.node_id] + 1))
        await bench.enter(ctx.node_id)

    (folder / "out").mkdir()
    run = await start(node("a", action="report"), node("b", action="report"))
    for ops in ([rerun("a")], [rerun("a"), rerun("b")]):
        await run.result()
        await patch(run, *ops)
    await run.result()
    assert read(folder / "out") == {"a": "3", "b": "2"}


async def test_a_run_ends_if_all_that_is_left_after_a_restart_is_to_leave_its_branch(bench, store, folder):
    with contextlib.closing(WorkspaceLock(folder)) as lock:
        async with perdure.Runtime(store, bench.app) as runtime:
            run = await runtime.start(graph(EDIT, CHECK, node("w", "v", action="check")), workspace=folder)
            await run.result()
            bench.failing.add("v")
            await run.rollback("e")
            await run.wait()
            assert lock.try_acquire()
            await run.rollback("w")
            await until(run, w="SKIPPED")
            lock.close()  # the branch is made during the grace period
    async with perdure.Runtime(store, bench.app) as runtime:
        end = await (await runtime.get(run.id)).wait()
    assert (end.state, read(folder)) == ("FAILED", {"e": "1"}), end.checklist()


async def test_a_writer_cut_off_before_its_checkpoint_waits_for_the_next_branch(bench, store, folder):
    nodes = node("g"), node("e", "g", action="edit"), CHECK, node("x", action="edit")
    with contextlib.closing(WorkspaceLock(folder)) as lock:
        async with perdure.Runtime(store, bench.app, grace_seconds=0) as runtime:
            run = await runtime.start(graph(*nodes), workspace=folder)
            await run.result()
            bench.hold("g")
            await run.rollback("g")
            await until(run, g="RUNNING")
            assert lock.try_acquire()
            bench.release("g")
            await until(run, e="RUNNING")
            await run.rollback("x")
    bench.failing.add("v")
    async with perdure.Runtime(store, bench.app) as runtime:
        end = await (await runtime.get(run.id)).wait()
    assert (end.state, read(folder)) == ("FAILED", {"e": "1", "x": "1"})
