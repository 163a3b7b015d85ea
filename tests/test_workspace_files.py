"""Checkpoints, branches and the workspace lock, on real files in a user's dirty repository."""

import os
import random
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest

from perdure.actors.branches import Branch
from perdure.actors.checkpoints import MAX_DIFF_BYTES, Checkpoints
from perdure.actors.workspace import Workspace, WorkspaceLock, lock_folder
from perdure.graph.errors import WorkspaceError

LINES = "".join(f"line {number}\n" for number in range(20))


def git(root, *arguments):
    command = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", *arguments]
    subprocess.run(command, cwd=root, check=True, capture_output=True)


def write(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content.encode() if isinstance(content, str) else content)


def edit(path, old, new):
    path.write_text(path.read_text().replace(old + "\n", new + "\n"))


def contents(root):
    return {
        str(path.relative_to(root)): (
            os.readlink(path) if path.is_symlink() else (path.read_bytes(), path.stat().st_mode)
        )
        for path in root.rglob("*")
        if (path.is_symlink() or path.is_file()) and "runs.db-workspaces" not in path.parts
    }


def checkpoints(root):
    return Checkpoints(root, root / "runs.db-workspaces", root / "runs.db")


@pytest.fixture
def root(tmp_path):
    root = tmp_path / "work"
    write(root, {"a.txt": LINES, "b.txt": LINES, "folder/c.txt": "c", "kept.log": "tracked"})
    write(root, {".gitignore": "*.log\nbuild/\n.env\n", ".gitattributes": "* text eol=lf ident\n"})
    git(root, "init")
    git(root, "add", "--force", ".")
    git(root, "commit", "-m", "First")
    write(root, {"staged.txt": "staged"})
    git(root, "add", "staged.txt")
    write(root, {"staged.txt": "dirty\r\n$Id: x $", ".env": "secret", "build/out": "out", "mine": "mine"})
    write(
        root, {"runs.db": "store", ".git/info/exclude": "/mine\n", "monitor": "#!/bin/sh\ntouch .git/ran\n"}
    )
    (root / "monitor").chmod(0o755)
    git(root, "config", "core.fsmonitor", str(root / "monitor"))
    before = contents(root / ".git")
    yield root
    assert contents(root / ".git") == before


def scramble(root):
    (root / "a.txt").unlink()
    shutil.rmtree(root / "folder")
    write(
        root, {"a.txt/inner": "x", "folder": "now a file", "new/é 日本\n.bin": b"\0\xff", "kept.log": "new"}
    )
    write(root, {"staged.txt": "other", os.fsdecode(b"latin\xe9"): b"\xe9\n"})
    (root / "b.txt").chmod(0o755)
    (root / "link").symlink_to("nowhere")


def killed(root, call, step):
    """Make the call in a process that is killed just before its nth change to a file."""
    script = f"""
import os, sys, pathlib
from perdure.actors.branches import Branch, Checkpoints
root = pathlib.Path({str(root)!r})
main = Checkpoints(root, root / "runs.db-workspaces", root / "runs.db")
left = [{step}]
def hook(event, arguments):
    if event in ("os.rename", "os.remove", "os.symlink") and str(arguments[0]).startswith("/"):
        left[0] -= 1
        if not left[0]:
            os.kill(os.getpid(), 9)
sys.addaudithook(hook)
{call}
"""
    code = subprocess.run([sys.executable, "-c", script]).returncode
    assert code in (0, -signal.SIGKILL)
    return code != 0


def test_restore_goes_back_and_forth_whatever_the_git_environment(root, monkeypatch):
    monkeypatch.setenv("GIT_INDEX_FILE", str(root / ".git" / "index"))
    monkeypatch.setenv("GIT_OBJECT_DIRECTORY", str(root / ".git" / "objects"))
    main = checkpoints(root)
    first, before = main.take(), contents(root)
    scramble(root)
    second, after = main.take(), contents(root)
    changes = main.changes(first, second)
    assert {("deleted", "a.txt"), ("modified", "kept.log"), ("added", "latin\\xe9")} <= set(changes)
    assert b"+other" in main.diff(first, second).encode()
    main.restore(first)
    assert (main.take(), contents(root)) == (first, before)
    assert not (root / "new").exists()
    main.restore(second)
    assert (main.take(), contents(root)) == (second, after)
    assert main.private.stat().st_mode & 0o777 == 0o700


def test_ignored_files_and_the_store_are_no_change(root):
    main = checkpoints(root)
    first = main.take()
    write(root, {"runs.db-wal": "x", "mine": "x", ".env": "x", "build/more": "x"})
    assert main.take() == first


def test_ignored_files_survive_a_changed_gitignore(root):
    main = checkpoints(root)
    (root / "b.txt").chmod(0o600)
    first, before = main.take(), contents(root)
    write(root, {".gitignore": "cache/\nb.txt\n!runs.db\n", "cache/x": "x", "b.txt": "hidden"})
    for _ in range(2):
        main.restore(first)
        assert contents(root) == before | {"cache/x": contents(root)["cache/x"]}


@pytest.mark.parametrize("mode", [0o600, 0o750])
def test_a_private_file_that_was_deleted_comes_back_private(root, mode):
    main = checkpoints(root)
    (root / "b.txt").chmod(mode)
    first, before = main.take(), contents(root)
    for name in ("a.txt", "b.txt"):
        (root / name).unlink()
    main.restore(first)
    assert contents(root) == before


def test_restore_refuses_to_destroy_an_ignored_file(root):
    main = checkpoints(root)
    first = main.take()
    scramble(root)
    write(root, {"a.txt/precious.log": "x"})
    before = contents(root)
    with pytest.raises(WorkspaceError, match="precious"):
        main.restore(first)
    assert contents(root) == before


def test_nested_repositories_are_ordinary_folders(root):
    write(root, {"vendor/x": "1", "vendor/deep/y": "1"})
    git(root / "vendor", "init")
    git(root / "vendor" / "deep", "init")
    main = checkpoints(root)
    first, before = main.take(), contents(root)
    write(root, {"vendor/deep/y": "2", "vendor/z": "2"})
    assert main.changes(first, main.take()) == [("modified", "vendor/deep/y"), ("added", "vendor/z")]
    main.restore(first)
    assert contents(root) == before


def test_a_workspace_below_the_top_of_a_repository(root, tmp_path):
    write(root, {".gitignore": "*.log\n/folder/skip\nfolder/*\n/top\n"})
    main = Checkpoints(root / "folder", tmp_path / "private")
    first = main.take()
    write(root / "folder", {"x.log": "", "deep/x.log": "", "skip": "", "top": ""})
    assert main.changes(first, main.take()) == [("added", "top")]


def test_leftovers_concurrent_callers_and_garbage_collection(root):
    main = checkpoints(root)
    first = main.take()
    write(main.private, {"main/index.lock": "", "main/index": "torn"})
    write(root, {"big": "line\n" * MAX_DIFF_BYTES})
    with ThreadPoolExecutor(4) as pool:
        (second,) = set(pool.map(lambda _: checkpoints(root).take(), range(4)))
    git(main.git.directory, "gc", "--prune=now")
    assert MAX_DIFF_BYTES < len(main.diff(first, second)) < MAX_DIFF_BYTES + 100


def test_clear_errors(root, monkeypatch):
    with pytest.raises(WorkspaceError, match="git ls-tree failed"):
        checkpoints(root).restore("1" * 40)
    with pytest.raises(WorkspaceError, match="not a checkpoint id"):
        checkpoints(root).diff("--help", "")
    with pytest.raises(WorkspaceError, match="does not exist"):
        Branch(checkpoints(root), "never forked").merge()
    monkeypatch.setenv("PATH", "")
    with pytest.raises(WorkspaceError, match="needs git"):
        checkpoints(root).take()


@pytest.mark.parametrize("step", [4, 8, 13, 16])
def test_a_killed_restore_is_finished(root, step):
    main = checkpoints(root)
    first, before = main.take(), contents(root)
    scramble(root)
    assert killed(root, f"main.restore({first!r})", step)
    main.restore(first)
    assert contents(root) == before


def node_edits(main, *edits):
    before = main.take()
    for name, old, new in edits:
        edit(main.root / name, old, new)
    return before, main.take()


def test_a_branch_undoes_one_node_and_keeps_others_edits(root):
    main = checkpoints(root)
    undo = [node_edits(main, ("a.txt", "line 1", "wrong"))]
    edit(root / "a.txt", "line 10", "sibling")
    before = contents(root)
    branch = Branch(main, "run/2")
    branch.fork(undo, None)
    work = branch.files.root
    assert (work / "a.txt").read_text() == LINES.replace("line 10", "sibling")
    assert (work / "build" / "out").read_text() == "out"
    assert not (work / "runs.db").exists()
    assert main.changes(main.take(), branch.files.take()) == [("modified", "a.txt")]
    edit(work / "a.txt", "line 2", "right")
    write(work, {"made.log": "ignored"})
    (work / "kept.log").unlink()
    branch.fork(undo, None)
    assert contents(root) == before
    edit(root / "a.txt", "line 18", "user")
    assert branch.merge() == []
    expected = LINES.replace("line 10", "sibling").replace("line 2", "right").replace("line 18", "user")
    assert (root / "a.txt").read_text() == expected
    assert (root / "made.log").exists() and not (root / "kept.log").exists()
    write(root, {"a.txt": "later"})
    branch.discard()
    assert branch.merge() == []
    assert (root / "a.txt").read_text() == "later"
    assert (root / "build" / "out").exists() and not work.exists()


@pytest.mark.parametrize("later_node", [False, True])
def test_an_unclean_undo_becomes_a_conflict(root, later_node):
    main = checkpoints(root)
    undo = [node_edits(main, ("a.txt", "line 1", "wrong"), ("b.txt", "line 1", "wrong"))]
    edit(root / "a.txt", "wrong", "user")
    if later_node:
        undo.append(node_edits(main, ("a.txt", "line 15", "also wrong")))
    branch = Branch(main, "b")
    branch.fork(undo, None)
    assert (branch.files.root / "a.txt").read_text() == LINES
    before = contents(root)
    assert branch.merge() == ["a.txt"]
    assert contents(root) == before
    shutil.copy(root / "a.txt", branch.files.root / "a.txt")
    assert branch.merge() == []
    assert (root / "b.txt").read_text() == LINES


def test_a_file_against_a_folder_is_a_conflict(root):
    branch = Branch(checkpoints(root), "b")
    branch.fork([], None)
    write(branch.files.root, {"one": "", "two/x": ""})
    write(root, {"one/x": "", "two": ""})
    assert branch.merge() == ["one/x", "two"]


def test_undoing_a_gitignore_edit_deletes_no_ignored_file(root):
    main = checkpoints(root)
    before = contents(root)
    branch = Branch(main, "b")
    branch.fork([node_edits(main, (".gitignore", ".env", "b.txt"), (".gitignore", "build/", ""))], None)
    assert branch.merge() == []
    assert contents(root) == before


def test_an_unmerged_branch_is_carried(root):
    main = checkpoints(root)
    old, new = Branch(main, "old"), Branch(main, "new")
    old.fork([], None)
    node_edits(old.files, ("a.txt", "line 1", "good"), ("b.txt", "line 1", "branch"))
    bad = node_edits(old.files, ("a.txt", "line 9", "bad"))
    edit(root / "b.txt", "line 1", "user")
    new.fork([bad], old)
    assert new.merge() == ["b.txt"]
    edit(root / "b.txt", "user", "branch")
    assert new.merge() == []
    assert (root / "a.txt").read_text() == LINES.replace("line 1\n", "good\n")


@pytest.mark.parametrize("step", [6, 11, 16, 21])
def test_a_killed_fork_and_a_killed_merge_are_finished(root, step):
    branch = Branch(checkpoints(root), "b")
    assert killed(root, "Branch(main, 'b').fork([], None)", 1 + step // 4)
    branch.fork([], None)
    scramble(branch.files.root)
    expected = branch.files.take()
    assert killed(root, "Branch(main, 'b').merge()", step)
    assert branch.merge() == []
    assert checkpoints(root).take() == expected
    assert not list(root.rglob(".perdure-incoming"))


def test_a_subprocess_keeps_the_lock(tmp_path):
    lock, other = WorkspaceLock(tmp_path), WorkspaceLock(tmp_path)
    assert lock.try_acquire() and not other.try_acquire()
    reader, writer = os.pipe()
    Workspace(tmp_path, lock).run_sync(f"cat /dev/fd/{reader} >/dev/null 2>&1 &", pass_fds=[reader])
    lock.close()
    assert not other.try_acquire()
    os.close(writer)
    os.close(reader)
    os.close(lock_folder(tmp_path, wait=True))
    assert other.try_acquire()
    other.close()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_commands_run_in_the_workspace_and_die_with_a_cancel(tmp_path, backend):
    lock = WorkspaceLock(tmp_path)
    assert lock.try_acquire()
    workspace = Workspace(tmp_path, lock)
    os.mkfifo(workspace / "started")
    assert list(workspace.glob("s*")) == [workspace.joinpath("started")]

    async def main():
        assert (await workspace.run("ls; cat", input=b"in")).stdout == b"started\nin"
        with pytest.raises(subprocess.CalledProcessError):
            await workspace.run(["false"])
        async with anyio.create_task_group() as group:
            group.start_soon(workspace.run, "sleep 300 & echo >started; wait")
            await anyio.Path(workspace / "started").read_bytes()
            group.cancel_scope.cancel()

    anyio.run(main, backend=backend)
    lock.close()
    os.close(lock_folder(tmp_path, wait=True))  # Blocks for as long as the grandchild lives.


@pytest.mark.parametrize("seed", range(3))
def test_an_id_depends_on_the_files_alone(root, tmp_path, seed):
    choose, main = random.Random(seed).choice, checkpoints(root)
    main.take()
    for step in range(15):
        path = root / choose([".gitignore", "folder/.gitignore", "folder/c.txt", "kept.log", "x.log", ".env"])
        if text := choose(["", "*", "*.log", "c.txt", ".gitignore", "folder/"]):
            path.write_text(text)
        else:
            path.unlink(missing_ok=True)
        fresh = Checkpoints(root, tmp_path / f"fresh{step}", root / "runs.db")
        assert main.take() == main.take() == fresh.take()
