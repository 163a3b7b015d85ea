"""What surrounds a run: workspace checkpoints and the simulator."""

import os
import statistics
import subprocess
import time
from pathlib import Path

from ..model import Figures
from ..workloads import check, evaluate, layered, timed

EDITS = 7


def checkpoint(store: str, size: int) -> Figures:
    from perdure.actors.checkpoints import Checkpoints

    root, private = Path(store).with_name("workspace"), Path(store).with_name("private")
    files = [root / f"folder{index // 100}" / f"file{index}.txt" for index in range(size)]
    past = time.time() - 60  # git reads a file again for as long as it is as new as the index
    for file in files:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(f"{file.name}\n" * 20)
        os.utime(file, (past, past))

    def git(*arguments: str) -> str:
        return subprocess.check_output(["git", *arguments], cwd=root, text=True)

    git("init", "--quiet")
    git("add", ".")
    git(
        "-c",
        "user.name=benchmark",
        "-c",
        "user.email=",
        "-c",
        "gc.auto=0",
        "commit",
        "--no-gpg-sign",
        "-qm",
        "Files",
    )
    checkpoints = Checkpoints(root, private)
    taken = [checkpoints.take()]
    ours, theirs = [], []
    for index in range(EDITS):
        files[0].write_text(f"edit {index}\n")
        with timed() as watch:
            status = git("status", "--porcelain")
        theirs.append(watch.seconds)
        check("git status", status, " M folder0/file0.txt\n")
        with timed() as watch:
            taken.append(checkpoints.take())
        ours.append(watch.seconds)
    check("distinct checkpoints", len(set(taken)), EDITS + 1)
    return {"checkpoint": statistics.median(ours) * 1000, "status": statistics.median(theirs) * 1000}


def simulation(store: str, seeds: int) -> Figures:
    from perdure.testing import simulate

    from .actions import app, build

    shape = layered(29, width=5)  # and the join makes 30
    graph = build(shape)
    simulate(app, graph, {"seed": "run"}, seed=seeds)
    with timed() as watch:
        reports = [simulate(app, graph, {"seed": "run"}, seed=seed) for seed in range(seeds)]
    check("violations", [violation for report in reports for violation in report.violations], [])
    # Injected faults may fail a run, but may never change the result of one that succeeds.
    results = {r.snapshot.nodes["join"].result for r in reports if r.snapshot.state == "SUCCEEDED"}
    check("wrong results", results - {evaluate(shape, "run")}, set())
    return {"rate": seeds / watch.seconds}
