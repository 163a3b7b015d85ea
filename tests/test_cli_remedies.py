"""For each way of being WAITING, the command that `status` prints moves the run when a shell reads it."""

import json
import os
import signal
import subprocess
from pathlib import Path

import anyio
import cli_app
import pytest
from cli_shell import APP, APPS, node, shell, write  # noqa: F401

import perdure
from perdure.graph import facts
from perdure.graph.fold import record

STORE = ("--store", "my runs.db")
GRAPH = {"id": "g", "nodes": [node("a", "echo")]}


@pytest.fixture
def cli(request):
    return request.getfixturevalue("shell")


def run(cli, *more, app="app", id="r", code=3):
    return cli.json("run", "g.json", "--app", f"{APPS}:{app}", f"--id={id}", *STORE, *more, code=code)


def words_of(line):
    script = f"perdure() {{ printf '%s\\0' \"$@\"; }}; {line}"
    return subprocess.run(["bash", "-c", script], capture_output=True, text=True).stdout.split("\0")[:-1]


def remedy(cli, cause, id="r", **blanks):
    lines = cli("status", *STORE, "--", id, code=3).out.splitlines()
    start = next(number for number, line in enumerate(lines) if line.startswith(f"{cause}: "))
    line = next(line for line in lines[start:] if line.startswith("  perdure "))
    return [blanks.get(word.replace("=", "_"), word) for word in words_of(line)]


def stage(act, app=None):
    async def main():
        opened = perdure.Runtime(STORE[1], app, only=[]) if app else perdure.Client(STORE[1])
        async with opened as client:
            await act(client)

    anyio.run(main)


@pytest.mark.parametrize("id", ["r", "-r", "it's $(touch x) `y`; é\u200d"])
def test_question(cli, id):
    write(node("q", "ask"))
    run(cli, id=id)
    assert "integer" in cli(*remedy(cli, "question", id, JSON='"x"'), code=2).err
    cli(*remedy(cli, "question", id, JSON="-5"))
    assert run(cli, id=id, code=0)["output"] == {"q": -5}


def test_question_of_a_child(cli):
    write(node("c", "child"))
    run(cli)
    cli(*remedy(cli, "question", JSON="4"))
    assert run(cli, code=0)["output"] == {"c": 4}


def test_choice(cli):
    group = {"rule": "ANY_SUCCESS", "nodes": ["-a", "b"], "choose": True}
    write(node("-a", "echo"), node("b", "echo"), node("pick", "echo", [group]))
    run(cli)
    cli(*remedy(cli, "choice"))
    run(cli, code=0)


def test_budget(cli):
    write(node("s", "spend"))
    run(cli, "--budget", "tokens=5")
    cli(*remedy(cli, "budget", NAME_NEW_LIMIT="tokens=10"))
    assert run(cli, code=0)["spent"] == {"tokens": 8}


@pytest.mark.parametrize("key", ["mail", "-a=b 'c' $d"])
def test_effect_that_did_not_happen(cli, key):
    write(node("d", "doubtful", key=key))
    [cause] = run(cli)["waiting"]
    assert "lose_reply() is open" in cli(*words_of(cause["message"].split("(see ")[1][:-1])).out
    cli(*remedy(cli, "needs_recovery"))
    assert run(cli, code=0)["output"] == {"d": "sent"}


@pytest.mark.parametrize("how", [("resume", "--performed", 'a=b="x=1"'), ("keep", "--result", '"x=1"')])
def test_effect_that_happened(cli, how):
    write(node("d", "doubtful", key="a=b"))
    run(cli)
    cli("resolve", "r", "d", "resume", "--performed", "a=b=1", "--not-performed", "a=b", *STORE, code=2)
    cli("resolve", "r", "d", *how, *STORE)
    assert run(cli, code=0)["output"] == {"d": "x=1"}
    assert not Path("ledger").exists()


def test_open_effect_of_a_cancelled_node(cli):
    write(node("d", "doubtful"))
    run(cli)
    cli("resolve", "r", "d", "cancel", *STORE)
    run(cli)
    cli(*remedy(cli, "open_effect"))
    assert run(cli, code=1)["open_effects"] == []


def test_proposal(cli):
    write(node("m", "mail", then_fail=True))
    run(cli, app="repairing")
    assert '"op": "update"' in cli(*remedy(cli, "proposal"), "--dry-run").out
    cli(*remedy(cli, "proposal"))
    run(cli, app="repairing", code=0)
    assert Path("ledger").read_text() == "sent\n"


def test_repair(cli):
    write(node("f", "fail"))
    now = run(cli, app="hopeless")
    pair = {"base_revision": now["revision"], "expected_generation": now["generation"]}
    Path("p.json").write_text(json.dumps({**pair, "ops": [{"op": "update", "nodes": [node("f", "echo")]}]}))
    cli(*remedy(cli, "repair", FILE="p.json"))
    run(cli, app="hopeless", code=0)


def test_frozen(cli):
    write(node("q", "ask"))
    run(cli)
    cli("freeze", *STORE)
    assert "perdure unfreeze --store 'my runs.db'" in cli("rollback", "r", "q", *STORE, code=2).err
    cli(*remedy(cli, "frozen"))
    assert [cause["code"] for cause in run(cli)["waiting"]] == ["question"]


def test_restart_budget(cli):
    async def stall(client):
        await client.start(GRAPH, id="r")
        await client._engine.decide("r", lambda state: record(state, facts.Stalled(facts.Error("Bug", ""))))

    stage(stall)
    cli(*remedy(cli, "restart_budget"))
    write(*GRAPH["nodes"])
    run(cli, code=0)


@pytest.mark.parametrize("cause", ["migration_required", "unserved"])
def test_other_code(cli, cause):
    async def strand():
        async with perdure.Runtime(
            STORE[1], perdure.App() if cause != "unserved" else cli_app.later
        ) as wrong:
            await (await wrong.get("r")).wait()

    async def ended(client):
        await (await client.get("r")).result()

    stage(lambda client: client.start(GRAPH, id="r", pin=cause == "unserved"), cli_app.app)
    anyio.run(strand)
    worker = cli.spawn(*remedy(cli, cause, FITTING_APP=APP[1], THAT_VERSION=APP[1]))
    assert "ready" in worker.stderr.readline()
    stage(ended)


def test_workspace_held_by_a_killed_writer(cli):
    os.mkdir("work")
    write(node("e", "edit", die=True))
    killed = cli.spawn("run", "g.json", *APP, *STORE, "--id", "first", "--workspace", "work")
    assert killed.wait() == -signal.SIGKILL
    run(cli, id="first")
    run(cli, "--workspace", "work")
    assert "needs_recovery" in cli(*remedy(cli, "workspace"), code=3).out
    assert "  +first" in cli("audit", "first", "e", *STORE).out
    cli(*remedy(cli, "needs_recovery", "first"))
    run(cli, id="first", code=0)
    run(cli, code=0)


def test_merge_conflict(cli):
    os.mkdir("work")
    write(node("e", "edit"))
    run(cli, "--workspace", "work", code=0)
    Path("work/notes").write_text("a person's\n")
    cli("rollback", "r", "e", "--effects", "repeat", *STORE)
    run(cli)
    Path("work/notes").write_text("first\n")
    cli(*remedy(cli, "merge_conflict"))
    run(cli, code=0)
    assert Path("work/notes").read_text() == "second\n"
