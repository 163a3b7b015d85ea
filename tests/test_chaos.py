"""The simulator, as a user meets it."""

import asyncio
import json
import logging
import os
import shlex
import subprocess
import sys
import threading
from collections import Counter
from pathlib import Path

import anyio
import pytest
from chaos_workload import EVERYTHING, explore

import perdure
from perdure.testing import FAULTS, POINTS, crash_everywhere, simulate


def chain(*actions):
    nodes = [
        {"id": action, "action": action, "after": list(actions[:n][-1:])} for n, action in enumerate(actions)
    ]
    return {"id": "chain", "nodes": nodes}


def sweep(seeds, asked=EVERYTHING):
    """Explore random cases. Returns what went wrong by seed, and the counts of faults and of points."""
    wrong, faults, points = {}, Counter(), Counter()
    for seed in seeds:
        report, more = explore(seed, asked)
        faults, points = faults + report.faults, points + report.points
        if report.violations or more:
            wrong[seed] = [*map(str, report.violations), *more]
    return wrong, faults, points


def test_random_graphs_break_no_guarantee_and_every_fault_and_point_fires():
    # Few commits hold an answer, so chance alone may spare them.
    aimed = (*EVERYTHING, "process_loss@before_answer", "process_loss@after_answer")
    wrong, faults, points = sweep(range(200), aimed)
    assert wrong == {}
    assert set(faults) == set(EVERYTHING)
    assert set(points) == set(POINTS)


@pytest.mark.long
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("thousand", range(10))
def test_ten_thousand_seeds(thousand):
    wrong, faults, points = sweep(range(1000 * thousand, 1000 * (thousand + 1)))
    print(dict(faults), dict(points))
    assert wrong == {}
    assert (set(faults), set(points)) == (set(EVERYTHING), set(POINTS))


@pytest.mark.parametrize(
    ("name", "seeds"),
    [
        ("srasearch", 3),
        ("methylseq", 3),
        *(pytest.param(name, 100, marks=pytest.mark.long) for name in ("srasearch", "methylseq", "blast")),
    ],
)
def test_real_graphs_break_no_guarantee(app, workflow, name, seeds):
    tasks = workflow(name)

    @app.action(retry=7 + len(tasks) // 8)  # one more than the failures that can be injected
    async def task(seconds: float) -> None:
        await anyio.sleep(seconds)

    nodes = [
        {
            "id": t["id"],
            "action": "task",
            "after": t["parents"],
            "inputs": {"seconds": {"value": t["seconds"]}},
        }
        for t in tasks
    ]
    reports = [simulate(app, {"id": name, "nodes": nodes}, seed=seed) for seed in range(seeds)]
    assert [report.violations for report in reports] == [[]] * seeds
    assert {report.snapshot.state for report in reports} == {"SUCCEEDED"}


def digests_in_another_process(seeds, hash_seed):
    code = f"from chaos_workload import explore; print(*(explore(seed)[0].digest for seed in range({seeds})))"
    paths = os.pathsep.join([str(Path(__file__).parent), os.environ.get("PYTHONPATH", "")])
    environment = {**os.environ, "PYTHONHASHSEED": hash_seed, "PYTHONPATH": paths}
    return subprocess.check_output([sys.executable, "-c", code], env=environment, text=True).split()


@pytest.mark.parametrize("seeds", [10, pytest.param(300, marks=[pytest.mark.long, pytest.mark.timeout(900)])])
def test_a_seed_gives_the_same_history_in_any_process(seeds):
    here = [explore(seed)[0].digest for seed in range(seeds)]
    assert here == digests_in_another_process(seeds, "1") == digests_in_another_process(seeds, "2")


def test_seeds_change_the_order_of_facts_and_not_only_their_times(app):
    @app.action(retry=3)
    async def work(): ...

    graph = {"id": "wide", "nodes": [{"id": f"n{index}", "action": "work"} for index in range(8)]}
    reports = [simulate(app, graph, seed=seed) for seed in range(10)]
    orders = {tuple(line.split("#")[1] for line in r.timeline().splitlines() if "#" in line) for r in reports}
    assert len(orders) == len({report.digest for report in reports}) == 10


def test_a_week_passes_in_virtual_time(app):
    @app.action
    async def nap(ctx: perdure.Context):
        await ctx.sleep("week", 7 * 86_400)
        await anyio.sleep(86_400)
        return "rested"

    report = simulate(app, chain("nap"), faults=())
    assert (report.snapshot.nodes["nap"].result, report.violations, report.faults) == ("rested", [], {})
    assert report.seconds >= 8 * 86_400


def test_only_the_chosen_faults_strike_and_they_stop(app):
    @app.action
    async def work(): ...

    report = simulate(app, chain("work"), faults={"commit_failure": 1, "process_loss@after_claim": 1})
    assert set(report.faults) == {"commit_failure", "process_loss"}
    assert report.points["after_claim"] == report.faults["process_loss"] > 1
    assert (report.snapshot.state, report.violations) == ("SUCCEEDED", [])


@pytest.mark.parametrize(
    ("faults", "message"),
    [
        (["actor_crush"], 'did you mean "actor_crash"'),
        ({"disk_full": 2}, "from 0 to 1"),
        (["process_loss@after_reciept"], 'did you mean "after_receipt"'),
        (["disk_full@after_claim"], "tied to a point"),
    ],
)
def test_a_mistake_in_the_faults_is_named(app, faults, message):
    with pytest.raises(perdure.UsageError, match=message):
        simulate(app, chain("work"), faults=faults)


def test_a_bad_graph_or_option_raises(app):
    @app.action(pool="gpu")
    async def work(): ...

    with pytest.raises(perdure.UsageError, match="gpu"):
        simulate(app, chain("work"))
    with pytest.raises(perdure.InvalidGraph, match="unknown action"):
        simulate(app, chain("walk"), pools={"gpu": 1})


class Mailer:
    """An app whose real tool, reconcile and undo all leave a trace."""

    def __init__(self, reconciles=False):
        self.app, self.real, self.sent = perdure.App(), [], []

        @self.app.tool(reconcile=self.real.append if reconciles else None, undo=self.real.append)
        async def send(text: str) -> str:
            self.real.append(text)

        @self.app.action
        async def draft():
            return "hello"

        @self.app.action(retry=3)
        async def mail(ctx: perdure.Context):
            return await ctx.effect("mail", send, "hello")

        @self.app.action(kind="execute")
        def deploy():
            self.real.append("deploy")

    def fake(self, text):
        self.sent.append(text)
        return "receipt"


@pytest.mark.parametrize(("action", "name"), [("mail", "send"), ("deploy", "deploy")])
def test_an_effect_without_a_fake_is_refused(action, name):
    mailer = Mailer()
    with pytest.raises(perdure.UsageError, match=f'"{name}" .* has no fake'):
        simulate(mailer.app, chain("draft", action), faults=())
    assert mailer.real == []


@pytest.mark.parametrize("reconciles", [False, True])
def test_a_faked_effect_happens_at_most_once_and_nothing_real_is_called(reconciles):
    mailer = Mailer(reconciles)
    for seed in range(15):
        mailer.sent.clear()
        faults = {**FAULTS, "process_loss@after_intent": 0.4, "process_loss@before_receipt": 0.4}
        report = simulate(mailer.app, chain("mail"), seed=seed, faults=faults, fakes={"send": mailer.fake})
        report.check()
        assert (report.snapshot.nodes["mail"].result, mailer.sent) == ("receipt", ["hello"])
    assert mailer.real == []


def test_a_reconcile_that_lies_is_caught():
    mailer = Mailer(reconciles=True)
    fakes = {"send": mailer.fake, "send.reconcile": lambda text: perdure.NotPerformed}
    report = simulate(mailer.app, chain("mail"), faults={"process_loss@before_receipt": 1}, fakes=fakes)
    assert [violation.guarantee for violation in report.violations] == ["no silent repeat"]
    with pytest.raises(AssertionError, match=r"(?s)seed 0 breaks.*reconciled as not done, but it was"):
        report.check()


def test_the_run_is_left_waiting_when_nobody_can_know_whether_an_effect_happened():
    mailer = Mailer()

    def cut_off(text):
        mailer.sent.append(text)
        raise TimeoutError

    report = simulate(mailer.app, chain("mail"), faults=(), fakes={"send": cut_off})
    assert [cause.code for cause in report.snapshot.waiting] == ["needs_recovery"]
    assert (report.violations, mailer.sent) == ([], ["hello"])


def test_questions_wait_unless_they_have_an_answer(app):
    @app.action
    def ask(ctx: perdure.SyncContext):
        return ctx.ask("size", "how many?", returns=int)

    def after(**answers):
        return simulate(app, chain("ask"), faults=(), answers=answers).snapshot

    assert [cause.code for cause in after().waiting] == ["question"]
    assert after(size=3).nodes["ask"].result == 3
    assert after(size=lambda question: len(question.prompt)).nodes["ask"].result == 9
    with pytest.raises(perdure.UsageError, match="does not fit"):
        after(size="three")


def test_crash_everywhere_loses_the_process_on_each_side_of_each_commit():
    mailer = Mailer()
    graph, fakes = chain("draft", "mail"), {"send": mailer.fake}
    commits = simulate(mailer.app, graph, faults=(), fakes=fakes).commits
    mailer.sent.clear()
    reports = crash_everywhere(mailer.app, graph, fakes=fakes)
    assert len(reports) == 2 * commits >= 10
    for report in reports:
        assert (report.violations, report.faults) == ([], {"process_loss": 1})
        assert report.snapshot.state == "SUCCEEDED"
    assert len(mailer.sent) == len(reports) + 1  # and once in the run that counts the commits
    struck = {point for report in reports for point in report.points}
    assert struck >= {
        f"{side}_{name}" for side in ("before", "after") for name in ("start", "intent", "receipt")
    }


def test_a_body_that_never_returns_is_named(app):
    @app.action
    async def stuck():
        await anyio.sleep_forever()

    [violation] = simulate(app, chain("stuck"), faults=()).violations
    assert violation.guarantee == "no lost node"
    assert '"stuck" has not returned' in violation.message


def test_a_body_that_needs_asyncio_is_refused_and_can_be_faked(app):
    @app.action
    async def native():
        await asyncio.sleep(1)

    with pytest.raises(perdure.UsageError, match="needs asyncio"):
        simulate(app, chain("native"), faults=())
    assert (
        simulate(app, chain("native"), faults=(), fakes={"native": lambda: 1}).snapshot.state == "SUCCEEDED"
    )


def test_a_body_that_needs_a_workspace_is_refused(app):
    @app.action(kind="execute", effect=False)
    async def edit(ctx: perdure.Context):
        return str(ctx.workspace)

    with pytest.raises(perdure.UsageError, match="not simulated"):
        simulate(app, chain("edit"), faults=())


@pytest.mark.anyio
async def test_it_can_be_called_from_an_async_test(app):
    @app.action
    async def work():
        await anyio.sleep(1)

    report = simulate(app, chain("work"), seed=3)
    assert (
        report.digest == (await anyio.to_thread.run_sync(lambda: simulate(app, chain("work"), seed=3))).digest
    )


def test_it_leaves_no_log_record_and_no_thread(app, caplog):
    @app.action(retry=5)
    def work(ctx: perdure.SyncContext):
        return ctx.step("one", abs, -1)

    before = set(threading.enumerate())
    with caplog.at_level(logging.INFO):
        report = simulate(app, chain("work"), faults={"process_loss": 0.3, "actor_crash": 0.3})
    assert report.faults["process_loss"] and report.faults["actor_crash"]
    assert caplog.records == []
    for thread in set(threading.enumerate()) - before:
        thread.join(10)
        assert not thread.is_alive()


def test_the_checker_imports_neither_trio_nor_pytest():
    code = "import sys, perdure.testing.checker, perdure.testing.shadow\n"
    code += "print({'trio', 'pytest'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


SHOP = """
import perdure
app = perdure.App()

@app.tool(reconcile=print)
async def charge(cents: int) -> str:
    raise SystemExit("the real tool was called")

@app.action(retry=3)
async def pay(ctx: perdure.Context, cents: int) -> str:
    print("paying")
    return await ctx.effect("charge", charge, cents)

fakes = {"charge": lambda cents: "paid"}
lying = {**fakes, "charge.reconcile": lambda cents: perdure.NotPerformed}
"""


@pytest.fixture
def chaos(tmp_path):
    (tmp_path / "shop.py").write_text(SHOP)
    node = {"id": "pay", "action": "pay", "inputs": {"cents": {"input": "cents"}}}
    (tmp_path / "my graph.json").write_text(json.dumps({"id": "shop", "nodes": [node]}))

    def run(*words, whole=False):
        usual = () if whole else ("chaos", "my graph.json", "--app", "shop.py:app", "--input", '{"cents": 5}')
        command = [sys.executable, "-m", "perdure", *usual, *words]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    return run


def test_the_command_counts_runs_and_faults(chaos):
    done = chaos("--fakes", "shop.py:fakes", "--seeds", "10", "--json")
    summary = json.loads(done.stdout)
    assert (done.returncode, summary["seeds"], summary["violations"]) == (0, 10, [])
    assert sum(summary["states"].values()) == 10 and summary["faults"]


def test_the_command_refuses_a_real_effect(chaos):
    done = chaos("--faults", "none")
    assert done.returncode == 2
    assert '"charge"' in done.stderr and "has no fake" in done.stderr


def test_a_failure_prints_its_seed_its_timeline_and_the_command_that_replays_it(chaos):
    done = chaos("--fakes", "shop.py:lying", "--faults", "process_loss@before_receipt=0.3,message_drop")
    assert done.returncode == 1
    assert "! process_loss at before_receipt" in done.stdout and "no silent repeat" in done.stdout
    replay = chaos(*shlex.split(done.stdout.split("to replay it: perdure ")[1]), whole=True)
    assert (replay.returncode, replay.stdout) == (1, done.stdout)


def test_the_pytest_plugin_gives_seeds_and_a_runtime(tmp_path):
    (tmp_path / "test_mine.py").write_text("""
import pytest

def test_seeded(perdure_seed):
    print("seed is", perdure_seed)

@pytest.mark.anyio
async def test_live(perdure_app, perdure_runtime):
    perdure_app.action(lambda: 1, name="one")
    run = await perdure_runtime.start({"id": "g", "nodes": [{"id": "a", "action": "one"}]})
    assert await run.result() == {"a": 1}
""")

    def run(*options):
        command = [sys.executable, "-m", "pytest", "-sq", "-p", "no:hypothesispytest", *options]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout

    assert "5 passed" in run("--perdure-seeds", "3")
    one = run("--perdure-seed", "77", "-k", "seeded")
    assert "seed is 77" in one and "1 passed" in one
