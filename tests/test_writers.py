"""Execute nodes: the write lease, checkpoints, the audit, and each resolution on real files."""

import contextlib
import os
import random
import shutil
import subprocess
import threading
import time

import anyio
import pytest
from effect_kit import (
    AT_ONCE,
    Later,
    Stall,
    answer,
    error,
    fact,
    interrupt,
    one,
    output,
    reopened,
    standing,
    started,
    together,
    until,
)

import perdure
from perdure import Context, NotPerformed, SyncContext
from perdure.actors.checkpoints import Checkpoints
from perdure.actors.workspace import WorkspaceLock

pytestmark = pytest.mark.anyio
asyncio_only = pytest.mark.parametrize("anyio_backend", ["asyncio"])

WROTE = ("NEEDS_RECOVERY", "interrupted_write")


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "work").mkdir()
    return tmp_path / "work"


def append(path, text):
    with open(path, "a") as file:
        file.write(text)


def files(folder):
    return {
        str(path.relative_to(folder)): os.readlink(path)
        if path.is_symlink()
        else (path.read_bytes(), os.access(path, os.X_OK))
        for path in folder.rglob("*")
        if path.is_symlink() or path.is_file()
    }


@pytest.fixture
def repository(folder):
    """A user's repository, with staged, unstaged, untracked and ignored changes."""

    def git(*arguments):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        subprocess.run(["git", *identity, *arguments], cwd=folder, check=True, capture_output=True)

    for name in ("edited", "deleted", "staged", "script", "größe 日本"):
        (folder / name).write_text(f"{name}\n")
    (folder / "binary").write_bytes(bytes(range(256)))
    (folder / "link").symlink_to("edited")
    (folder / ".gitignore").write_text("cache\n")
    git("init")
    git("add", ".")
    git("commit", "-m", "first")
    append(folder / "staged", "staged\n")
    git("add", "staged")
    for name in ("edited", "untracked", "cache"):
        append(folder / name, "the user's\n")
    return folder


def scribble(folder):
    append(folder / "edited", "the agent's\n")
    (folder / "deleted").unlink(missing_ok=True)
    (folder / "größe 日本").write_text("new\n")
    (folder / "binary").write_bytes(b"\0\xff\r\n")
    (folder / "script").chmod(0o755)
    (folder / "link").unlink()
    (folder / "link").symlink_to("nowhere")
    (folder / "new").mkdir(exist_ok=True)
    (folder / "new" / "ünï").write_text("new\n")


@asyncio_only
@pytest.mark.parametrize("how", ["resume", "restore", "keep", "cancel"])
async def test_each_resolution_in_a_dirty_repository(app, store, repository, how):
    stall, entered, mails = Stall(), [], []

    @app.action(kind="execute", effect=False)
    async def edit(ctx: Context) -> str:
        entered.append(files(repository))
        await ctx.effect("mail", mails.append, "starting")
        await ctx.effect("edit", lambda: scribble(ctx.workspace))
        await ctx.step("think", lambda: mails.append("thought"))
        await stall()
        return "edited"

    before, users = files(repository), files(repository / ".git")
    await interrupt(store, app, edit, stall, workspace=repository)
    left = files(repository)
    async with reopened(store, app) as run, perdure.Client(store) as client:
        assert await standing(run) == WROTE
        far = await client.get("r")
        audit = await far.audit("n")
        assert {path: change for change, path in audit.changes} == {
            **dict.fromkeys(["binary", "edited", "größe 日本", "link", "script"], "modified"),
            "deleted": "deleted",
            "new/ünï": "added",
        }
        assert "+the agent's" in audit.diff and "+the user's" not in audit.diff
        assert [(r.key, r.changed_files) for r in audit.receipts] == [("mail", False), ("edit", True)]
        assert [point.label for point in audit.checkpoints][:3] == ["before", "after mail", "after edit"]
        assert ([step.key for step in audit.steps], audit.performed_again) == (["think"], ["edit"])
        await far.resolve("n", how, result="kept" if how == "keep" else None)
        node = (await run.wait()).nodes["n"]
    assert (node.state, node.result, entered[1:]) == {
        "resume": ("SUCCEEDED", "edited", [left]),
        "restore": ("SUCCEEDED", "edited", [before]),
        "keep": ("SUCCEEDED", "kept", []),
        "cancel": ("CANCELLED", None, []),
    }[how]
    assert files(repository) == left != before
    assert files(repository / ".git") == users
    assert mails == ["starting", "thought"]


async def test_a_writer_that_wrote_nothing_and_a_reader_run_again_by_themselves(app, store, folder):
    stalls = [Stall(), Stall()]

    @app.action(kind="execute", effect=False)
    async def edit(ctx: Context) -> None:
        await ctx.step("plan", str)
        await stalls[0]()

    graph = perdure.Graph("g")
    graph.add("edit", edit)
    graph.add("read", app.action(stalls[1], name="read", kind="explore", retry=1))
    async with started(store, app, graph, workspace=folder):
        await together(*(stall.reached.wait for stall in stalls))
    async with reopened(store, app) as run:
        assert await output(run) == {"edit": None, "read": None}


@pytest.mark.parametrize("nested", [False, True])
async def test_a_restore_repeats_a_step_whose_files_it_took_back(app, store, folder, nested):
    stall = Stall()

    @app.action(kind="execute", effect=False)
    async def edit(ctx: Context) -> None:
        async def turn():
            await ctx.effect("write", append, folder / "log", "once")

        await (ctx.step("turn", turn) if nested else ctx.step("turn", append, folder / "log", "once"))
        await stall()

    await interrupt(store, app, edit, stall, workspace=folder)
    async with reopened(store, app) as run:
        assert await standing(run) == WROTE
        assert (await run.audit("n")).performed_again == ["write"] * nested + ["turn"]
        await run.resolve("n", "restore")
        await output(run)
    assert (folder / "log").read_text() == "once"


@pytest.mark.parametrize("writes", [False, True])
async def test_the_audit_says_beforehand_whether_a_restore_repeats_an_open_effect(app, store, folder, writes):
    stall, calls = Stall(), []

    async def publish() -> None:
        calls.append("call")
        if writes:
            append(folder / "log", "once")
        await stall()

    @app.action(kind="execute", effect=False)
    async def edit(ctx: Context) -> None:
        append(folder / "draft", "once")
        await ctx.effect("publish", publish)

    await interrupt(store, app, edit, stall, workspace=folder)
    async with reopened(store, app) as run:
        await run.wait()
        assert (await run.audit("n")).performed_again == ["publish"] * writes
        await run.resolve("n", "restore", performed={"publish": None})
        await output(run)
    assert len(calls) == 1 + writes
    assert {path.read_text() for path in folder.iterdir()} == {"once"}


async def test_a_restore_can_be_undone_from_the_checkpoint_that_it_takes_first(app, store, folder):
    stall = Stall()

    @app.action(kind="execute")
    async def edit(ctx: Context) -> None:
        append(folder / "log", f"attempt {ctx.attempt}")
        await stall()

    await interrupt(store, app, edit, stall, workspace=folder)
    async with reopened(store, app) as run:
        await run.wait()
        append(folder / "log", ", and by hand")
        await run.resolve("n", "restore")
        await output(run)
        [saved] = [point.tree for point in (await run.audit("n")).checkpoints if point.label == "restored"]
        private = (await fact(run, "created")).data["checkpoints"]
    assert (folder / "log").read_text() == "attempt 2"
    shown = subprocess.check_output(["git", f"--git-dir={private}/git", "show", f"{saved}:log"])
    assert shown == b"attempt 1, and by hand"


@asyncio_only
async def test_a_restore_that_fails_says_why_and_can_be_tried_again(app, store, folder):
    stall = Stall()
    (folder / "out").write_text("a file")
    (folder / ".gitignore").write_text("*.log\n")

    @app.action(kind="execute")
    async def edit(ctx: Context) -> str:
        if ctx.attempt == 1:
            (folder / "out").unlink()
            (folder / "out").mkdir()
            (folder / "out" / "build.log").touch()
        await stall()
        return (folder / "out").read_text()

    await interrupt(store, app, edit, stall, workspace=folder)
    async with reopened(store, app) as run:
        await run.wait()
        await run.resolve("n", "restore")
        assert await standing(run) == ("NEEDS_RECOVERY", "restore_failed")
        assert "build.log" in await run.why("n")
        (folder / "out" / "build.log").unlink()
        await run.resolve("n", "restore")
        assert await output(run) == "a file"


@asyncio_only
@pytest.mark.parametrize("leaves", ["by a question", "by a timeout"])
async def test_a_restore_spares_what_others_wrote_between_two_entries(app, store, folder, leaves):
    stall, release, entries = Stall(), threading.Event(), []

    @app.action(kind="execute", effect=False, retry=perdure.Retry(2, backoff_seconds=3600))
    async def edit(ctx: Context) -> None:
        entries.append(ctx.attempt)
        if len(entries) == 1 and leaves == "by a timeout":
            with anyio.move_on_after(0.2):
                await ctx.step("slow", release.wait, returns=bool)
            raise TimeoutError
        if leaves == "by a question":
            await ctx.ask("q", "?")
        append(folder / "mine", "once")
        await stall()

    async with started(store, app, edit, workspace=folder) as run:
        if leaves == "by a timeout":
            await fact(run, "erred")
        release.set()
        await fact(run, "released")
        (folder / "theirs").write_text("theirs")
    async with reopened(store, app, world=Later(7200)) as run:
        if leaves == "by a question":
            await answer(run, "go")
        await stall.reached.wait()
    async with reopened(store, app) as run:
        assert await standing(run) == WROTE
        await run.resolve("n", "restore")
        await output(run)
    assert {path.name: path.read_text() for path in folder.iterdir()} == {"mine": "once", "theirs": "theirs"}


# Checkpoints that fail


@pytest.mark.parametrize("fault", ["no private folder", "no workspace"])
async def test_a_failed_first_checkpoint_keeps_the_body_from_starting(app, store, folder, fault):
    ran = []
    edit = app.action(lambda: ran.append(1), name="edit", kind="execute")
    async with perdure.Client(store) as client:
        await client.start(one(edit), id="r", workspace=folder)
    folder.rmdir() if fault == "no workspace" else store.with_name("runs.db-workspaces").touch()
    async with reopened(store, app) as run:
        assert "WorkspaceError" in await error(run)
        assert await standing(run) == ("FAILED", "checkpoint_failed")
    assert ran == []


async def test_a_later_checkpoint_that_fails_is_in_the_audit_and_loses_no_write(
    app, store, folder, monkeypatch
):
    stall = Stall()

    def full(self):
        raise perdure.WorkspaceError("the disk is full")

    @app.action(kind="execute", effect=False)
    async def edit(ctx: Context) -> None:
        if ctx.attempt == 1:
            monkeypatch.setattr(Checkpoints, "take", full)
        await ctx.effect("write", append, folder / "log", "once")
        await stall()

    await interrupt(store, app, edit, stall, workspace=folder)
    async with reopened(store, app) as run:
        assert await standing(run) == WROTE
        audit = await run.audit("n")
        assert {point.error for point in audit.checkpoints[1:]} == {"the disk is full"}
        assert audit.performed_again == ["write"]
        monkeypatch.undo()
        await run.resolve("n", "restore")
        await output(run)
    assert (folder / "log").read_text() == "once"


async def test_git_is_needed_only_by_runs_with_a_workspace(app, store, folder, monkeypatch):
    monkeypatch.setenv("PATH", str(folder))
    assert shutil.which("git") is None
    graph = one(app.action(lambda: "done", name="edit", kind="execute"))
    async with perdure.Runtime(store, app) as runtime:
        assert await output(await runtime.start(graph)) == "done"
        with pytest.raises(perdure.WorkspaceError, match="needs git"):
            await runtime.start(graph, workspace=folder)


# The lease


@pytest.mark.parametrize("freed_by", ["keep", "cancel"])
async def test_the_lease_is_held_through_recovery_within_a_run_and_across_runs(app, store, folder, freed_by):
    stall, ran = Stall(), []
    first = app.action(stall, name="first", kind="execute")
    other = app.action(lambda name: ran.append(name), name="other", kind="execute")
    graph = perdure.Graph("g")
    graph.add("n", first, priority=1)
    graph.add("sibling", other.bind(name="sibling"))
    await interrupt(store, app, graph, stall, workspace=folder)
    async with perdure.Runtime(store, app) as runtime, perdure.Client(store) as client:
        run = await client.get("r")
        assert (await standing(run))[0] == "NEEDS_RECOVERY"
        assert 'the write lease, which "n" holds' in await run.why("sibling")
        second = await runtime.start(one(other, name="second"), workspace=folder / ".." / "work")
        [cause] = (await second.wait()).waiting
        assert (cause.code, cause.remedy, ran) == ("workspace", "perdure status r", [])
        await (run.cancel() if freed_by == "cancel" else run.resolve("n", "keep"))
        await second.result()
        await run.wait()
    assert sorted(ran) == ["second", "sibling"][: 1 + (freed_by == "keep")]


@pytest.mark.parametrize("sync", [False, True])
async def test_a_cancel_frees_the_lease_once_the_body_has_really_stopped(app, store, folder, sync):
    entered, release, order = threading.Event(), threading.Event(), []

    def blocking() -> None:
        entered.set()
        release.wait(60)
        order.append("first")

    async def stubborn() -> None:
        with anyio.CancelScope(shield=True):
            await anyio.to_thread.run_sync(blocking)

    first = app.action(blocking if sync else stubborn, kind="execute")
    second = app.action(lambda: order.append("second"), name="second", kind="execute")
    async with (
        perdure.Runtime(store, app) as runtime,
        perdure.Runtime(folder.parent / "b.db", app) as elsewhere,
    ):
        run = await runtime.start(one(first), workspace=folder)
        await until(entered.is_set)
        await run.cancel()
        others = [await host.start(one(second), workspace=folder) for host in (runtime, elsewhere)]
        await anyio.sleep(0.15)  # time for a wrong start
        release.set()
        await together(*(other.result for other in others))
    assert order == ["first", "second", "second"]


async def test_writers_of_a_run_with_no_workspace_never_overlap(app):
    inside, overlaps, chance = [], [], random.Random(4)

    @contextlib.contextmanager
    def writing():
        inside.append(1)
        try:
            overlaps.append(len(inside) > 1)
            yield chance.uniform(0, 0.02)
        finally:
            inside.pop()

    @app.action(kind="execute", effect=False, timeout=0.004, retry=AT_ONCE)
    def blocking(item: int) -> None:
        with writing() as seconds:
            time.sleep(seconds)

    @app.action(kind="execute", effect=False, timeout=0.004, retry=AT_ONCE)
    async def awaiting(item: int) -> None:
        with writing() as seconds:
            await anyio.sleep(seconds)

    graph = perdure.Graph("g")
    for action in (blocking, awaiting):
        graph.add(action.name, action, for_each={"item": list(range(6))})
    async with started(":memory:", app, graph) as run:
        assert (await run.wait()).state in ("SUCCEEDED", "FAILED")
    assert len(overlaps) >= 6 and not any(overlaps)


async def test_a_writer_starts_no_child_run(app, store):
    @app.action(kind="execute", effect=False)
    async def edit(ctx: Context) -> None:
        await ctx.child("c", one(edit))

    async with started(store, app, edit) as run:
        assert "cannot start a child run" in await error(run)


async def test_commands_run_in_the_workspace_and_leave_no_marks_behind(app, store, folder):
    @app.action(kind="execute")
    def edit(ctx: SyncContext) -> None:
        ctx.step("write", lambda: ctx.workspace.run_sync("echo edited > log").returncode)

    @app.action
    async def push(ctx: Context) -> str:
        async def read() -> str:
            return (await ctx.workspace.run(["cat", "log"])).stdout.decode()

        return await ctx.effect("push", read)

    graph = perdure.Graph("g")
    graph.output = graph.add("push", push, after=graph.add("edit", edit))
    async with started(store, app, graph, workspace=folder) as run:
        assert await output(run) == "edited\n"
    assert list(folder.parent.rglob("command-*")) == []


async def test_reconciling_a_writers_effect_still_leaves_its_files_to_a_person(app, store, folder):
    stall = Stall()

    @app.tool(reconcile=lambda: "found" if (folder / "log").exists() else NotPerformed)
    async def write() -> str:
        append(folder / "log", "once")
        await stall()
        return "written"

    @app.action(kind="execute", effect=False)
    async def edit(ctx: Context) -> str:
        return await ctx.effect("write", write)

    await interrupt(store, app, edit, stall, workspace=folder)
    async with reopened(store, app) as run:
        assert await standing(run) == WROTE
        assert (await run.audit("n")).performed_again == ["write"]
        await run.resolve("n", "resume")
        assert await output(run) == "found"
    assert (folder / "log").read_text() == "once"


async def test_a_cancel_kills_a_command_and_its_children_and_frees_the_lease(app, store, folder):
    @app.action(kind="execute")
    async def build(ctx: Context) -> None:
        await ctx.workspace.run("sleep 100 & touch started; wait")

    @app.action(kind="execute")
    def impatient(ctx: SyncContext) -> None:
        ctx.workspace.run_sync("sleep 100 & wait", timeout=0.01)

    @app.action(kind="execute")
    async def echo(ctx: Context) -> bytes:
        return (await ctx.workspace.run(["cat"], input=b"free")).stdout

    async with perdure.Runtime(store, app) as runtime:
        run = await runtime.start(one(build), workspace=folder)
        await until((folder / "started").exists)
        await run.cancel()
        with anyio.fail_after(60):
            assert "TimeoutExpired" in await error(await runtime.start(one(impatient), workspace=folder))
            assert await output(await runtime.start(one(echo), workspace=folder)) == b"free"


async def test_a_writer_that_asks_gives_the_lease_up_meanwhile(app, store, folder):
    @app.action(kind="execute", effect=False)
    async def edit(ctx: Context) -> str:
        await ctx.effect("write", append, folder / "log", "mine ")
        await ctx.ask("q", "?")
        return (ctx.workspace / "log").read_text()

    other = app.action(lambda: append(folder / "log", "theirs"), name="other", kind="execute")
    async with perdure.Runtime(store, app) as runtime:
        run = await runtime.start(one(edit), workspace=folder)
        await run.wait()
        await output(await runtime.start(one(other), workspace=folder))
        await answer(run, "go")
        assert await output(run) == "mine theirs"


@asyncio_only
async def test_a_restore_keeps_the_folders_that_were_empty(app, store, folder):
    stall = Stall()

    @app.action(kind="execute", effect=False)
    async def edit(ctx: Context) -> None:
        (ctx.workspace / "made").mkdir()
        for name in ("made", "out/deep"):
            append(ctx.workspace / name / "file", "x")
        await stall()

    (folder / "out" / "deep").mkdir(parents=True)
    await interrupt(store, app, edit, stall, workspace=folder)
    async with reopened(store, app) as run:
        assert await standing(run) == WROTE
        await run.resolve("n", "restore")
        await output(run)
    assert files(folder) == {"made/file": (b"x", False), "out/deep/file": (b"x", False)}


@asyncio_only
async def test_a_file_named_like_the_store_is_still_the_users(app, folder):
    stall, names = Stall(), ["agent-notes/today", "agent.py"]

    @app.action(kind="execute", effect=False)
    async def edit(ctx: Context) -> None:
        for name in names:
            append(ctx.workspace / name, "x")
        await stall()

    (folder / "agent-notes").mkdir()
    await interrupt(folder / "agent", app, edit, stall, workspace=folder)
    async with reopened(folder / "agent", app) as run:
        assert await standing(run) == WROTE
        assert (await run.audit("n")).changes == [("added", name) for name in names]


@asyncio_only
async def test_an_entry_cut_off_before_its_checkpoint_needs_no_person(app, store, folder):
    @app.action(kind="execute", effect=False)
    async def edit(ctx: Context) -> None:
        await ctx.step("edit", lambda: append(ctx.workspace / "file", "x"))
        await ctx.ask("ok", "go on?")

    with contextlib.closing(WorkspaceLock(folder)) as lock:
        async with started(store, app, edit, workspace=folder) as run:
            waiting = await run.wait()
            assert lock.try_acquire()
            await answer(run, True)
            await anext(event async for event in run.events(after=waiting.seq) if event.kind == "claimed")
    async with reopened(store, app) as run:
        await output(run)
    assert (folder / "file").read_text() == "x"
