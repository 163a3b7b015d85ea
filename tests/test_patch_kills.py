"""Real processes: SIGKILL around the revision switch, compensation and the merge, and two planners racing."""

import signal
import subprocess
import sys
from contextlib import ExitStack

import anyio
import patch_victim
import pytest
from patch_kit import graph, node
from patch_victim import app, log

import perdure


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def prepare(*nodes, drive=True, **options):
    async def main():
        async with perdure.Runtime("runs.db", app) if drive else perdure.Client("runs.db") as runtime:
            run = await runtime.start(graph(*nodes), id="r", **options)
            return drive and await run.wait()

    anyio.run(main)


def kill(command, point):
    child = subprocess.run([sys.executable, patch_victim.__file__, command, point], timeout=100)
    assert child.returncode == -signal.SIGKILL


def recover():
    async def main():
        async with perdure.Runtime("runs.db", app) as runtime:
            now = await (await runtime.get("r")).wait()
        assert now.state == "SUCCEEDED", now.checklist()
        return now

    return anyio.run(main)


@pytest.mark.parametrize(("point", "revision"), [("before-write", 1), ("after-write", 1), ("after-patch", 2)])
def test_a_kill_around_the_switch_leaves_the_old_revision_or_the_new(point, revision):
    prepare(node("plan"), node("report", "plan"))
    kill("insert", point)
    now = recover()
    results = {1: ["report", ["plan"]], 2: ["report", ["w1", ["plan"]], ["w2", ["plan"]]]}
    assert (now.revision, len(now.nodes)) == (revision, 2 * revision)
    assert (now.nodes["report"].result, log().count("plan")) == (results[revision], 1)


@pytest.mark.parametrize(("point", "asked"), [("before-switch", 2), ("after-switch", 1)])
def test_a_proposal_is_applied_once_across_a_kill(point, asked):
    prepare(node("broken"), node("next", "broken"), drive=False)
    kill("drive", point)
    assert recover().revision == 2
    assert log() == ["broken", *["asked"] * asked, "mended", "next"]


@pytest.mark.parametrize("point", ["before-refund-b", "after-refund-b", "after-refund-a"])
def test_a_kill_during_compensation_undoes_each_effect_once(point):
    prepare(node("a", action="pay"), node("b", "a", action="pay"))
    kill("compensate", point)
    recover()
    assert log() == ["a", "b", "-b", "-a", "a", "b"]


@pytest.mark.parametrize("point", ["after-fork", "before-merge", "after-file", "after-merge"])
def test_a_kill_during_a_fork_or_a_merge_recovers(tmp_path, point):
    folder = tmp_path / "work"
    folder.mkdir()
    prepare(node("a", action="edit"), workspace=folder)
    kill("reuse", point)
    left = "".join((folder / name).read_text() for name in "abc")
    assert sorted(left) == list({"after-file": "112", "after-merge": "222"}.get(point, "111"))
    (folder / "mine").write_text("x")
    recover()
    assert {path.name: path.read_text() for path in folder.iterdir()} == {
        **dict.fromkeys("abc", "2"),
        "mine": "x",
    }
    assert log() == ["edit", "edit"]


def test_of_two_planners_in_two_processes_one_wins():
    prepare(node("a"))
    with ExitStack() as stack:
        options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
        planners = {
            name: stack.enter_context(
                subprocess.Popen([sys.executable, patch_victim.__file__, "race", name], **options)
            )
            for name in "pq"
        }
        winners = []
        for revision in range(1, 21):
            for planner in planners.values():
                print(revision, file=planner.stdin)
            answers = {planner.stdout.readline().strip(): name for name, planner in planners.items()}
            assert set(answers) == {"won", f"stale {revision + 1} {revision + 1}"}
            winners.append(f"{answers['won']}{revision}")
    assert list(recover().nodes) == ["a", *winners]
