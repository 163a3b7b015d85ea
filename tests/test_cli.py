"""The command line: its output, its exit codes, bad input, signals, pipes and terminals."""

import contextlib
import json
import os
import re
import signal
import sqlite3
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
from cli_shell import APP, APPS, node, shell, write  # noqa: F401

from perdure import Client, diagrams
from perdure.cli import running
from perdure.cli.output import with_store

NASTY = '\x1b]0;x\x07\x9b2J[red]"<b>\u202e\r\nnext'


@pytest.fixture
def cli(request):
    return request.getfixturevalue("shell")


@pytest.mark.parametrize("loop", ["asyncio", "trio"])
def test_run_prints_its_output_and_a_known_id_runs_nothing_again(cli, loop):
    echo = {"id": "b", "action": "echo", "inputs": {"value": {"input": "x"}}}
    write(node("a", "noted"), echo, output={"node": "b"})
    Path("in.yaml").write_text("x: no")
    assert (
        'output: "no"' in cli("run", "g.json", *APP, "--id", "r", "--input", "@in.yaml", "--loop", loop).out
    )
    assert cli.json("run", "g.json", *APP, "--id", "r") == cli.json("status", "r")
    assert "another input" in cli("run", "g.json", *APP, "--id", "r", "--input", '{"x": 2}', code=2).err
    assert Path("ledger").read_text() == "a\n"


def test_failing_cancelling_and_skipping(cli):
    write(node("f", "fail"), node("q", "ask"), node("z", "echo", ["q"]))
    for id in "rs":
        cli("run", "g.json", *APP, "--id", id, code=3)
    assert 'waits for "q"' in cli("why", "r", "z").out
    cli("skip", "r", "q")
    assert "no runtime is driving it" in cli("status", "r").out
    assert "ValueError: it broke" in cli("run", "g.json", *APP, "--id", "r", code=1).out
    assert cli.json("cancel", "s") == {"run": "s", "state": "CANCELLED"}
    cli("status", "s", code=1)
    assert cli.json("cancel", "r", code=2)["error"] == "TooLate"


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["--app", "no_such_module:app"], "No module named"),
        (["--app", "missing.py:app"], "no such file"),
        (["--app", "broken.py:app"], "broken.py, line 2"),
        (["--app", "quits.py"], "SystemExit"),
        (["--app", f"{APPS}:ap"], "did you mean"),
        (["--app", f"{APPS}:echo"], "not a perdure.App"),
        (["--app", f"{APPS}:pooled"], "--pool browsers=4"),
        (["--app", f"{APPS}:later"], 'unknown action "edit"'),
        (["--input", "{'a': 1}"], "--input:1:2"),
        (["--input", "g.json"], "@g.json"),
        (["--input", "@none.json"], "cannot be read"),
        (["--workspace", "nowhere"], "not a folder"),
        (["--capability", "mail"], 'needs the capability "files"'),
        (["--budget", "tokens"], "NAME=LIMIT"),
        (["--concurrency", "0"], "1 or more"),
        (["--id", ""], "cannot be empty"),
        (["--store", "g.json"], "not a Perdure store"),
        (["--store", "no/folder.db"], "cannot be opened"),
    ],
)
def test_bad_input_is_named_and_leaves_nothing(cli, words, said):
    write(node("e", "edit"))
    Path("broken.py").write_text("x = 1\n1 / 0\n")
    Path("quits.py").write_text("raise SystemExit(0)\n")
    assert said in cli("run", "g.json", *APP, *words, code=2).err
    assert set(os.listdir()) - {"__pycache__"} == {"g.json", "broken.py", "quits.py"}


@pytest.mark.parametrize(
    "line",
    "status r,why r n,history r,graph r,cancel r,resume r,skip r n,answer r q 1,choose r n p,audit r n,"  # noqa: SIM905
    "resolve r n keep,patch r --proposal,rollback r n,list,check,shadow,freeze,unfreeze,"
    "prune --older-than 1d,backup b.db,ui".split(","),
)
def test_no_other_command_creates_a_store(cli, line):
    assert "does not exist" in cli(*line.split(), code=2).err
    assert os.listdir() == []


def test_validate_schema_and_chaos(cli):
    write(node("a", "ecko", ["b"]))
    assert {problem["code"] for problem in cli.json("validate", "g.json", *APP, code=2)} == {
        "unknown_action",
        "unknown_node",
    }
    cli("chaos", "g.json", *APP, code=2)
    write(node("a", "echo"))
    assert "is valid" in cli("validate", "g.json", *APP).out
    assert "ops" in cli.json("schema", "--patch", *APP)["properties"]
    cli("chaos", "g.json", *APP, "--seeds", "2")
    assert os.listdir() == ["g.json"]


def test_chaos_takes_the_options_of_run_and_says_what_it_left_waiting(cli):
    write(node("b", "browse"), node("q", "ask"))
    Path("stand ins").mkdir()
    Path("stand ins/json.py").write_text("fakes = {'browse': lambda: None}")  # a name that is taken
    words = ["chaos", "g.json", "--app", f"{APPS}:pooled", "--seeds", "2", "--faults", "none"]
    assert "--pool browsers=4" in cli(*words, code=2).err
    words += ["--pool", "browsers=1", "--budget", "tokens=5", "--fakes", "stand ins/json.py"]
    assert "left waiting for: 2 question; to get past a question, give --answers" in cli(*words).out
    assert "--pool browsers=4" in cli("ui", "--app", f"{APPS}:pooled", code=2).err


def test_a_large_graph_is_validated_once_to_start_and_once_to_resume(cli, monkeypatch):
    echo = {"id": "e", "action": "echo", "inputs": {"value": {"input": ""}}}
    write(echo, *(node(f"n{k}", "echo") for k in range(running.MOST_REHEARSED_NODES)))
    start = mock.create_autospec(Client.start, side_effect=Client.start)
    monkeypatch.setattr(Client, "start", start)
    cli("run", "g.json", *APP, "--id", "r", "--input", "1")
    cli("run", "g.json", *APP, "--id", "r")
    assert [call.args[2] for call in start.call_args_list] == [1, 1]


def test_refusals_say_what_to_type(cli):
    write(node("d", "doubtful", key="mail"))
    cli("run", "g.json", *APP, "--id", "r", code=3)
    assert "--not-performed KEY" in cli("resolve", "r", "d", "resume", code=2).err
    Path("p.yaml").write_text("ops: [{op: rerun, node: d}]")
    assert "base_revision 1 and expected_generation 1" in cli("patch", "r", "p.yaml", code=2).err


def test_mermaid_takes_no_label_for_a_statement():
    assert "direction LR" not in diagrams.mermaid({"id": "g", "nodes": [node("a direction LR", "echo")]})


def test_patch_rollback_and_their_history(cli):
    write(node("m", "mail"), node("b", "echo", ["m"], value=1), node("c", "echo"))
    now = cli.json("run", "g.json", *APP, "--id", "r")
    ops = [
        {"op": "update", "nodes": [node("b", "echo", ["m"], value=True)]},
        {"op": "replace", "node": "c", "exit": "d", "nodes": [node("d", "echo")]},
    ]
    Path("p.json").write_text(
        json.dumps({"base_revision": 1, "expected_generation": now["generation"], "ops": ops})
    )
    assert "--effects" in cli("rollback", "r", "m", code=2).err
    dry = cli.json("rollback", "r", "m", "--dry-run")
    assert (dry["rerun"], dry["kept"], dry["effects"]) == (["m", "b"], ["c"], [["m", "mail"]])
    assert "revision 2" in cli("patch", "r", "--effects", "reuse", "p.json").out
    assert cli.json("patch", "r", "p.json", code=2)["revision"] == 2
    diff = cli("history", "r", "--diff", "1", "2").out.splitlines()
    assert [line[:3] for line in diff] == ["- c", "+ d", "~ b"]
    assert all(line in cli("history", "r").out for line in diff)
    facts = cli.json("history", "r")
    assert [fact["seq"] for fact in facts] == list(range(1, len(facts) + 1))
    assert cli.json("history", "r", "--after", "2", "--limit", "2") == facts[2:4]
    assert {fact["node"] for fact in cli.json("history", "r", "--node", "m")} == {"m"}
    assert '"c<br>echo<br>SUCCEEDED"' in cli("graph", "r", "--revision", "1").out


def test_paging_and_upkeep(cli):
    write(node("a", "echo"))
    for id in "abc":
        cli("run", "g.json", *APP, "--id", id)
    page = cli("list", "--limit", "2", "--json")
    rest = cli.json(*page.err.split("perdure ")[1].split())
    assert sorted(run["id"] for run in json.loads(page.out) + rest) == ["a", "b", "c"]
    assert cli.json("check") == cli.json("shadow") == cli.json("list", "--state", "failed") == []
    cli("backup", "copy.db")
    cli("prune", "--older-than", "30", code=2)
    assert cli.json("prune", "--older-than", "1h") == {"pruned": 0}
    assert cli.json("prune", "--older-than", "0s") == {"pruned": 3}
    assert len(cli("--store", "copy.db", "list").out.splitlines()) == 4


def test_a_damaged_store_fails_the_check_and_stays_frozen(cli):
    write(node("a", "echo"), node("b", "echo", ["a"]))
    cli("run", "g.json", *APP)
    cli("freeze")
    with contextlib.closing(sqlite3.connect("perdure.db")) as database, database:
        database.execute("""UPDATE commits SET facts = replace(facts, '"TRUE"', '"FALSE"')""")
    assert cli.json("check", code=1)
    assert "stays frozen" in cli("unfreeze", code=1).err


def test_a_large_run_lists_what_needs_attention(cli):
    write(*(node(f"n{k}", "echo") for k in range(200)), node("bad", "fail"))
    said = cli("run", "g.json", *APP, "--id", "r", code=1).out
    assert len(said.splitlines()) < 12 and "200 succeeded" in said and "bad  fail  FAILED" in said
    assert len(cli("status", "r", "--all", code=1).out.splitlines()) > 200


def test_users_text_stays_text(cli):
    id = '"]; x --> y <b>\u202e\\N&lt;`#35;'
    write(node(id, "fail", message=NASTY), node("q", "ask", prompt=NASTY), node("d", "doubtful", key=NASTY))
    said = cli("run", "g.json", *APP, "--id", "r", code=3).out + cli("status", "r", "--json", code=3).out
    for words in (("why", "r", id), ("history", "r"), ("audit", "r", "d"), ("graph", "r")):
        said += cli(*words).out
    said += cli("status", NASTY, code=2).err + cli("list", NASTY, code=2).err
    assert said.replace("\n", "").isprintable() and "\nnext" not in said

    graph, shown = json.loads(Path("g.json").read_text()), id.replace("\u202e", "\\u202e")
    label = re.search(r'n0\["([\w #;.-]*)<br>fail"\]', diagrams.mermaid(graph))[1]
    assert re.sub(r"#(\d+);", lambda match: chr(int(match[1])), label) == shown
    label = re.search(r'n0 \[label=("(?:[^"\\]|\\.)*")\];', cli("graph", "g.json", "--format", "dot").out)[1]
    assert json.loads(label) == f"{shown.replace('&', '&amp;')}\nfail"


@pytest.mark.parametrize("url", ["u:secret@h/db", "u:se@cret/secret@h/db", "u@h/db?password=secret"])
def test_no_password_is_printed(cli, url):
    assert with_store("perdure list", f"postgresql://{url}") == "perdure list --store postgresql://u@h/db"
    assert "secret" not in cli("list", f"postgresql://{url}", code=2).err
    said = cli("graph", f"postgresql://{url}", "--json", code=2)
    assert "secret" not in said.out + said.err


def test_a_killed_run_is_resumed_by_the_id_that_it_printed(cli):
    write(node("a", "noted"), node("b", "die", ["a"]), node("c", "noisy", ["b"]))
    killed = cli.spawn("run", "g.json", *APP)
    id = killed.communicate()[1].split()[-1]
    assert killed.returncode == -signal.SIGKILL
    out, err = cli.spawn("run", "g.json", *APP, "--id", id, "--json").communicate()
    assert json.loads(out)["state"] == "SUCCEEDED" and "a body talks" in err
    assert Path("ledger").read_text() == "a\n"


@pytest.mark.parametrize("worker", [False, True])
def test_a_signal_lets_bodies_end_and_starts_no_more(cli, worker):
    write(node("g", "gate"), node("z", "noted", ["g"]))
    if worker:
        Path("open").touch()
        cli("run", "g.json", *APP, "--id", "r")
        cli("rollback", "r", "g")
        os.remove("open")
        os.remove("ledger")
    process = cli.spawn(*(["worker"] if worker else ["run", "g.json", "--id", "r"]), *APP, "--grace", "60")
    assert process.stdout.readline() == "at the gate\n"
    process.send_signal(signal.SIGTERM if worker else signal.SIGINT)
    next(line for line in process.stderr if line.startswith("stopping"))
    watcher = cli.spawn("status", "r", "--watch")
    assert "1 running" in watcher.stdout.readline()
    Path("open").touch()
    assert process.wait() == (0 if worker else 130)
    assert Path("ledger").read_text() == "through\n"
    cli("run", "g.json", *APP, "--id", "r")
    assert Path("ledger").read_text() == "through\nz\n"
    assert "is SUCCEEDED" in watcher.communicate()[0] and watcher.returncode == 0


@pytest.mark.parametrize("twice", [False, True])
def test_ctrl_c_on_a_terminal_with_a_body_that_will_not_stop(cli, twice):
    write(node("]x\u202e", "stubborn"))
    screen, terminal = os.openpty()
    options = {"stdout": terminal, "stderr": terminal, "env": {**os.environ, "TERM": "xterm"}}
    process = cli.spawn("run", "g.json", *APP, "--grace", "600" if twice else "0", **options)
    os.close(terminal)
    seen = b""
    for awaited in (b"]x\\u202e", b"stopping")[: 1 + twice]:
        while awaited not in seen or b"at the gate" not in seen:
            seen += os.read(screen, 65536)
        process.send_signal(signal.SIGINT)
    with contextlib.suppress(OSError):
        while more := os.read(screen, 65536):
            seen += more
    os.close(screen)
    assert process.wait() == 130
    assert b"Traceback" not in seen and seen.rfind(b"\x1b[?25h") > seen.rfind(b"\x1b[?25l")


def test_a_closed_pipe_is_quiet_and_heavy_modules_stay_out(cli):
    write(node("a", "echo"))
    cli("run", "g.json", *APP, "--id", "r")
    script = (
        "import sys; from perdure.cli import main; code = main(['history', 'r']);"
        "sys.exit(str({'rich', 'trio', 'ruamel', 'jsonschema'} & {*sys.modules} or code))"
    )
    reader, writer = os.pipe()
    os.close(reader)
    ended = subprocess.run([sys.executable, "-c", script], stdout=writer, stderr=subprocess.PIPE, text=True)
    os.close(writer)
    assert ended.stderr == "141\n"
