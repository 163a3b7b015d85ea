"""Installed outside the checkout. Building needs setuptools, from wherever pip gets packages."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
MAPPED = ["actors", "graph", "store", "supervisor"]
APP = """
import perdure
app = perdure.App()

@app.action
def where() -> str:
    return perdure.__file__
"""


def call(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def pip(*arguments):
    return call(sys.executable, "-m", "pip", "--disable-pip-version-check", *arguments, "--no-deps")


def copy_checkout(folder, links):
    """With `links` false they become small text files, as git makes them where there are no links."""
    for name in ("perdure", *MAPPED):
        shutil.copytree(
            ROOT / name, folder / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__")
        )
    for path in (ROOT / "pyproject.toml", ROOT / "README.md", *ROOT.glob("MANIFEST.in")):
        shutil.copy(path, folder)
    for name in () if links else MAPPED:
        (folder / "perdure" / name).unlink()
        (folder / "perdure" / name).write_text(f"../{name}")


def files_to_ship(folder):
    def below(name):
        found = [Path(parent, file) for parent, _, files in os.walk(folder / name) for file in files]
        return {path.relative_to(folder).as_posix() for path in found}

    own = below("perdure") - {f"perdure/{name}" for name in MAPPED}
    return own | {f"perdure/{path}" for name in MAPPED for path in below(name)}


def check_installed(site, folder):
    assert {path.name for path in site.iterdir() if path.suffix != ".dist-info"} == {"bin", "perdure"}
    (folder / "jobs.py").write_text(APP)
    (folder / "graph.json").write_text('{"id": "g", "nodes": [{"id": "a", "action": "where"}]}')
    command = [
        site / "bin" / "perdure",
        "run",
        "graph.json",
        "--app",
        "jobs:app",
        "--store=runs.db",
        "--json",
    ]
    snapshot = json.loads(call(*command, cwd=folder, env={**os.environ, "PYTHONPATH": str(site)}))
    assert snapshot["nodes"]["a"]["result"] == str(site / "perdure" / "__init__.py")


def test_a_wheel_built_without_the_links_holds_every_file_and_runs(tmp_path):
    source = tmp_path / "source"
    copy_checkout(source, links=False)
    expected = files_to_ship(source)
    assert {"perdure/py.typed", "perdure/graph/fold.py", "perdure/cli/__init__.py"} <= expected
    pip("wheel", source, "--wheel-dir", tmp_path)
    [wheel] = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == expected
    pip("install", wheel, "--no-compile", "--target", tmp_path / "site")
    check_installed(tmp_path / "site", tmp_path)


@pytest.mark.long
def test_it_installs_from_a_git_url(tmp_path):
    source = tmp_path / "source"
    copy_checkout(source, links=True)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for arguments in (["init"], ["add", "."], [*author, "commit", "-m", "Test"]):
        call("git", *arguments, cwd=source)
    pip("install", f"git+{source.as_uri()}", "--no-compile", "--target", tmp_path / "site")
    check_installed(tmp_path / "site", tmp_path)
