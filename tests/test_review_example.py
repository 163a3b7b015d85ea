import signal
import subprocess
import sys
from pathlib import Path

import anyio

import perdure

COMMAND = [sys.executable, str(Path(__file__).resolve().parents[1] / "examples" / "review.py"), "tree"]


def test_the_review_resumes_after_a_kill_and_never_gives_a_stale_report(tmp_path):
    def review(seconds):
        command = [*COMMAND, "--store=runs.db", f"--seconds={seconds}"]
        return subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True)

    def report(seconds):
        with review(seconds) as process:
            output = process.stdout.read()
        assert process.returncode == 0
        return output

    async def kill_midway(process):
        id = process.stdout.readline().split()[4].rstrip(".")
        async with perdure.Client(tmp_path / "runs.db") as client:
            async for event in (await client.get(id)).events():
                if event.kind == "ended":
                    return process.kill()
        return None

    tree = tmp_path / "tree"
    tree.mkdir()
    for index in range(22):
        (tree / f"fine{index}.py").write_text("x = 1\n")
    (tree / "broken.py").write_text("def (")
    (tree / "[é].py").write_text("\ufeffdef f(x=[]):\r\n    pass\r\n", encoding="utf-8")
    with review(3) as process:
        anyio.run(kill_midway, process)
    assert process.returncode == -signal.SIGKILL

    resumed = report(3)
    assert "of 24 files are already reviewed, and are not redone" in resumed
    assert "Files reviewed: 24. Findings: 2." in resumed
    assert "[é].py:1  f shares a mutable default" in resumed
    again = report(3)
    assert "stored report" in again
    assert again.splitlines()[1:] == resumed.splitlines()[1:]
    (tree / "broken.py").write_text("def g(): ...")
    assert "Findings: 1." in report(3)
