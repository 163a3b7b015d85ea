import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).resolve().parents[1] / "examples" / "coding_agent.py"


@pytest.mark.parametrize(("answer", "ending"), [("yes", "the tests pass"), ("no", "turned down")])
def test_it_edits_and_mails_once_and_waits_for_approval(tmp_path, answer, ending):
    def run(*arguments):
        return subprocess.check_output([sys.executable, EXAMPLE, tmp_path, *arguments], text=True)

    waiting = run()
    assert "[!] history (FAILED" in waiting and "Accept this?" in waiting
    assert "a + b" in (tmp_path / "project" / "calculator.py").read_text()
    assert ending in run(answer)
    assert len(list((tmp_path / "outbox").iterdir())) == 1
