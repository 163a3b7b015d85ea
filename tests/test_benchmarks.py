"""The benchmark harness at tiny sizes: results, verdicts and reports, never times."""

import json
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

ROOT = Path(__file__).parent.parent


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)


def harness(*arguments):
    command = [sys.executable, "-m", "benchmarks", "--quick", "--peers", "none", *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


def test_a_quick_run_checks_its_results_and_writes_three_reports(tmp_path):
    process = harness("--only", "chain,skewed,resume,actors,map,workflows", "--out", tmp_path)
    assert process.returncode == 0, process.stdout + process.stderr
    assert {file.name for file in tmp_path.iterdir()} == {"results.json", "results.md", "results.svg"}
    results = json.loads((tmp_path / "results.json").read_text())
    assert results["hardware"]["cores"] and results["versions"]["perdure"]
    rows = {row["suite"]: row for row in results["rows"]}
    assert rows.pop("workflows")["note"] == "needs --workflows FOLDER"
    assert [len(row["ours"]["samples"]) for row in rows.values()] == [1] * 5
    assert (rows["chain"]["status"], rows["chain"]["note"]) == ("skipped", "no peer to compare with")
    assert rows["map"]["ratio"] == rows["map"]["ours"]["median"] / rows["map"]["best"]["median"]
    table = (tmp_path / "results.md").read_text(encoding="utf-8")
    assert all(row["title"] in table for row in results["rows"])
    assert rows["map"]["title"] in ElementTree.parse(tmp_path / "results.svg").getroot().itertext()


@pytest.mark.long
def test_every_suite_gets_the_right_results(tmp_path):
    pytest.importorskip("psutil")
    process = harness("--out", tmp_path)
    assert process.returncode == 0, process.stdout + process.stderr


def test_a_failed_measurement_is_a_row_and_the_rest_go_on(tmp_path):
    tasks = [{"id": "b", "parents": ["a"], "seconds": 1}, {"id": "a", "parents": [], "seconds": 3}]
    (tmp_path / "broken.json").write_text("{")
    (tmp_path / "sound.json").write_text(json.dumps({"tasks": tasks}))
    process = harness("--only", "workflows", "--workflows", tmp_path, "--out", tmp_path / "out")
    broken, sound = json.loads((tmp_path / "out/results.json").read_text())["rows"]
    assert process.returncode == 1
    assert broken["status"] == "failed" and "JSONDecodeError" in broken["note"]
    assert sound["status"] in ("met", "missed"), sound["note"]


def test_an_unknown_suite_is_refused_with_the_choices():
    process = harness("--only", "chian")
    assert process.returncode == 2
    assert "unknown suite 'chian'; choose from chain," in process.stderr


@pytest.mark.parametrize("workload", ["chain", "fan-out", "layered", "skewed", "many-runs"])
def test_the_check_notices_any_one_node_given_the_wrong_input(workload):
    from benchmarks.workloads import Job, WrongResult, evaluate

    job = Job(workload, 6)
    job.figures([evaluate(job.shape, seed) for seed in job.seeds], 1)
    for name, parents in job.shape.items():
        if parents:
            with pytest.raises(WrongResult):
                job.figures([evaluate(job.shape | {name: parents[1:]}, seed) for seed in job.seeds], 1)


@pytest.mark.parametrize(
    ("kind", "limit", "best", "ratio", "status"),
    [
        ("times", 2, "high", 0.5, "missed"),
        ("times", 0.5, "high", 0.5, "met"),
        ("faster", 2, "low", 0.25, "missed"),
        ("within", 4, "low", 4, "met"),
        ("within", 3, "low", 4, "missed"),
        ("at most", 3, "low", None, "missed"),
        ("at least", 3, "high", None, "met"),
    ],
)
def test_samples_alternate_and_our_median_meets_the_best_peer(kind, limit, best, ratio, status):
    from benchmarks.model import Probe, Row, Suite, Target
    from benchmarks.runner import run_suite

    values = {"ours": [100, 4, 3], "low": [1, 1, 1], "high": [8, 8, 8]}
    ours, *peers = (Probe(label, "") for label in values)
    order = []

    def sample(probe):
        order.append(probe.label)
        return {"figure": values[probe.label].pop()}

    row = Row("row", ours, "figure", "", Target(kind, limit), tuple(peers))
    (result,) = run_suite(Suite("suite", [row]), 3, sample, finalists=1)
    assert order == ["ours", "low", "high", best, "ours", "ours", best]
    assert (result.best.label, result.ratio, result.status) == (best, ratio, status)
