"""Ray is started only here: with its reporting off, a scratch home, and no network but loopback."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from optional import need
from ray_host import SWITCHES
from remote_stories import STORIES

# With a process namespace too, nothing that Ray starts can outlive the test.
SEALED = [
    *("unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"),
    *("sh", "-c", 'ip link set lo up && "$@"; exit $?', "sh"),
]


def host(*arguments):
    need("ray")
    path = os.pathsep.join([os.environ["PATH"], "/usr/sbin", "/sbin"])
    with tempfile.TemporaryDirectory() as home:  # short, since Ray puts sockets in it
        environment = {"PATH": path, "HOME": home, "TMPDIR": home, "RAY_TMPDIR": home, **SWITCHES}
        options = {"env": environment, "cwd": home, "capture_output": True, "text": True}
        if not shutil.which("unshare") or subprocess.run([*SEALED, "true"], **options).returncode:
            pytest.skip("a loopback-only network namespace cannot be made here")
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        script = Path(__file__).with_name("ray_host.py")
        done = subprocess.run([*SEALED, sys.executable, script, *arguments], timeout=280, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.timeout(300)
@pytest.mark.parametrize(
    "loops",
    [
        pytest.param([], id="in turn"),
        pytest.param(["asyncio", "trio"], id="both, and a killed host", marks=pytest.mark.long),
    ],
)
def test_stories(loops):
    said = host("stories", *loops)
    assert 'refused: action "pid" uses the ray executor, but Ray is not connected' in said
    assert said.count("passed:") == len(STORIES)
    assert "failed: NotPerformed: Ray has been disconnected" in said


@pytest.mark.long
@pytest.mark.timeout(300)
def test_a_real_graph_survives_the_death_of_one_of_two_nodes(data):
    said = host("two_nodes", data / "workflows" / "rnaseq.json")
    assert "passed:" in said
