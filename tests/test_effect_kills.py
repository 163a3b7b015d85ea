"""Real SIGKILLs, judged by a ledger that lies outside the store."""

import contextlib
import json
import random
import signal
import subprocess
import sys
import time
from collections import Counter

import anyio
import kill_host
import pytest
from kill_host import entries, look_up

import perdure

KILLED = -signal.SIGKILL
UNATTENDED = ["with_reconcile", "with_key", "with_reconcile", "with_key", "in_child"]
ATTENDED = ["blind", "whole", "with_key", "with_reconcile"] * 3 + ["writer"]


class Server:
    def __init__(self, process):
        self.process = process

    def begin(self, folder, **request):
        print(json.dumps({"folder": str(folder), **request}), file=self.process.stdin, flush=True)
        return int(self.process.stdout.readline())

    def end(self):
        code = int(self.process.stdout.readline())
        assert code in (0, KILLED)
        return code

    def run(self, folder, **request):
        self.begin(folder, **request)
        return self.end()


@contextlib.contextmanager
def forking():
    command = [sys.executable, kill_host.__file__]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        yield Server(process)


@pytest.fixture(scope="module")
def server():
    with forking() as server:
        yield server


def single(action):
    return {"id": "g", "nodes": [{"id": "n", "action": action}]}


def with_run(folder, use, id="r"):
    async def main():
        async with perdure.Client(folder / "runs.db") as client:
            return await use(await client.get(id))

    return anyio.run(main)


def snapshot(folder, id="r"):
    return with_run(folder, lambda run: run.snapshot(), id)


def kill_and_resume(server, folder, action):
    assert [server.run(folder, graphs={"r": single(action)}) for _ in range(2)] == [KILLED, 0]
    return snapshot(folder)


def test_a_tool_that_succeeded_just_before_a_kill_is_answered_from_its_receipt(server, tmp_path):
    end = kill_and_resume(server, tmp_path, "dies_after_the_receipt")
    assert entries(tmp_path) == [["mail", end.nodes["n"].result]]


def test_a_kill_before_the_receipt_shows_the_call_as_unknown(server, tmp_path):
    end = kill_and_resume(server, tmp_path, "dies_before_the_receipt")
    assert (end.nodes["n"].state, [effect.key for effect in end.open_effects]) == ("NEEDS_RECOVERY", ["call"])
    assert len(entries(tmp_path)) == 1


def test_two_chains_that_call_one_function_each_get_their_own_results(server, tmp_path):
    end = kill_and_resume(server, tmp_path, "two_chains")
    assert [name for name, _ in entries(tmp_path)] == ["second", "first"]
    assert end.nodes["n"].result == dict(entries(tmp_path))


def test_what_a_killed_attempt_streamed_and_spent_stays_its_own(server, tmp_path):
    async def chunks(run):
        return [(event.attempt, event.chunk) async for event in run.events() if event.kind == "chunk"]

    assert kill_and_resume(server, tmp_path, "streams").spent == {"tokens": 200}
    assert with_run(tmp_path, chunks) == [(1, "the"), (1, "plan"), (2, "the"), (2, "plan"), (2, "is")]


def test_a_node_that_kills_its_process_is_stopped_and_its_bystanders_finish(server, tmp_path):
    both = {"id": "g", "nodes": [{"id": "n", "action": "killer"}, {"id": "sibling", "action": "bystander"}]}
    graphs = {"a": single("bystander"), "r": both, "b": single("bystander")}
    assert [server.run(tmp_path, graphs=graphs) for _ in range(11)] == [KILLED] * 10 + [0]
    nodes = snapshot(tmp_path).nodes
    assert (nodes["n"].state, nodes["n"].reason) == ("NEEDS_RECOVERY", "crash_loop")
    assert {nodes["sibling"].state, snapshot(tmp_path, "a").state, snapshot(tmp_path, "b").state} == {
        "SUCCEEDED"
    }
    with_run(tmp_path, lambda run: run.resolve("n", "resume"))
    assert server.run(tmp_path, graphs=graphs) == KILLED


def test_a_node_that_records_a_step_between_kills_is_no_crash_loop(server, tmp_path):
    codes = [server.run(tmp_path, graphs={"r": single("slow_but_steady")}) for _ in range(12)]
    assert (codes, snapshot(tmp_path).state) == ([KILLED] * 11 + [0], "SUCCEEDED")


@pytest.mark.parametrize(
    ("action", "state"),
    [("execute_push", "NEEDS_RECOVERY"), ("plain_push", "SUCCEEDED"), ("keyed_push", "SUCCEEDED")],
)
def test_a_command_that_outlives_its_host_is_waited_for(server, tmp_path, action, state):
    (tmp_path / "work").mkdir()
    request = {"graphs": {"r": single(action)}, "workspace": "work"}

    async def adopted(run):
        async for event in run.events():
            if event.kind == "interrupted":
                return

    try:
        assert server.run(tmp_path, **request) == KILLED
        server.begin(tmp_path, **request)
        with_run(tmp_path, adopted)
        time.sleep(0.3)  # time for a wrong reconcile
        early = entries(tmp_path)
    finally:
        (tmp_path / "go").touch()
    assert (server.end(), early, entries(tmp_path)) == (
        0,
        [],
        [["push", "pushed"]] * (1 + (action == "keyed_push")),
    )
    end = snapshot(tmp_path)
    assert (end.nodes["n"].state, end.open_effects) == (state, [])


@pytest.mark.parametrize("count", [12, pytest.param(150, marks=pytest.mark.long)])
def test_writers_in_two_processes_never_overlap_under_cancels_and_timeouts(server, tmp_path, count):
    (tmp_path / "work").mkdir()
    with forking() as other:
        server.begin(tmp_path, contenders=count)
        other.begin(tmp_path, contenders=count, backend="trio")
        assert (server.end(), other.end()) == (0, 0)
    ledger = entries(tmp_path)
    assert len(ledger) >= count
    assert ledger == [[word, token] for _, token in ledger[::2] for word in ("in", "out")]


def thirty_nodes(actions, chance):
    nodes = []
    for index in range(30):
        parents = chance.sample(nodes, min(index, chance.randint(0, 2)))
        action = actions[index % len(actions)]
        nodes.append({"id": f"{action} {index}", "action": action, "after": [node["id"] for node in parents]})
    return {"id": "storm", "nodes": nodes}


async def tell_the_truth(run, folder, chance):
    """What a person would do: look in the ledger and at the files, and say what is there."""
    now = await run.snapshot()
    halted = [id for id, node in now.nodes.items() if node.state == "NEEDS_RECOVERY"]
    assert halted, now.checklist()
    for id in halted:
        file = folder / "work" / id
        edited = None if file.exists() and file.read_text() else perdure.NotPerformed
        keys = [effect.key for effect in now.open_effects if effect.node == id]
        said = {key: edited if key == "edit" else look_up(id, folder) for key in keys}
        how = chance.choice(["resume", "restore"]) if id.startswith("writer") else "resume"
        await run.resolve(id, how, performed=said)
    return halted


def weather(server, folder, seed):
    """Take one run to its end through kills. Returns what it took."""
    chance, tally, attended = random.Random(seed), Counter(), seed % 2
    (folder / "work").mkdir(parents=True)
    graph = thirty_nodes(ATTENDED if attended else UNATTENDED, chance)
    request = {"graphs": {"r": graph}, "workspace": "work" if attended else None}
    while True:
        code = server.run(
            folder,
            backend=chance.choice(["asyncio", "trio"]),
            fuse=chance.randint(1, 45),
            delay_seconds=chance.choice([None, chance.uniform(0, 0.005)]),
            **request,
        )
        if code == KILLED:
            tally["kills"] += 1
        elif (end := snapshot(folder)).state == "SUCCEEDED":
            break
        else:
            halted = with_run(folder, lambda run: tell_the_truth(run, folder, chance))
            assert {id.split()[0] for id in halted} <= {"blind", "whole", "writer"}, end.checklist()
            tally["resolutions"] += len(halted)
    ledger = [tuple(entry) for entry in entries(folder)]
    once = {entry for entry in ledger if entry[0].startswith("with_key")}
    performed = [*once, *(entry for entry in ledger if entry not in once)]
    assert sorted(performed) == sorted((id, node.result) for id, node in end.nodes.items()), seed
    files = {path.name: path.read_text() for path in (folder / "work").iterdir()}
    assert files == {id: "edited" for id in end.nodes if id.startswith("writer")}, seed
    return tally + Counter(runs=1, effects=len(performed), idempotent_recalls=len(ledger) - len(performed))


@pytest.mark.parametrize(
    "kills", [20, pytest.param(500, marks=[pytest.mark.long, pytest.mark.timeout(1200)])]
)
def test_no_effect_is_silently_repeated_or_lost(server, tmp_path, kills):
    tally = Counter()
    while tally["kills"] < kills or not tally["resolutions"]:
        tally += weather(server, tmp_path / str(tally["runs"]), tally["runs"])
    print(dict(tally))
