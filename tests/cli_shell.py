"""A shell for the tests of the command line. Commands run in this process, unless they need their own."""

import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from perdure.cli import main

APPS = str(Path(__file__).with_name("cli_app.py"))
APP = ("--app", f"{APPS}:app")


def node(id, action, after=(), **values):
    inputs = {name: {"value": value} for name, value in values.items()}
    return {"id": id, "action": action, "after": list(after), "inputs": inputs}


def write(*nodes, **more):
    Path("g.json").write_text(json.dumps({"id": "g", "nodes": nodes, **more}))


@pytest.fixture
def shell(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PERDURE_STORE", raising=False)
    monkeypatch.setattr(sys, "path", list(sys.path))
    started = []

    def call(*words, code=0):
        try:
            ended = main(words)
        except SystemExit as exit:
            ended = exit.code
        out, err = capsys.readouterr()
        assert ended == code, out + err
        return SimpleNamespace(out=out, err=err)

    def spawn(*words, **options):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, **options}
        started.append(subprocess.Popen([sys.executable, "-m", "perdure", *words], **pipes))
        return started[-1]

    call.spawn = spawn
    call.json = lambda name, *words, code=0: json.loads(call(name, "--json", *words, code=code).out)
    yield call
    for process in started:
        with process:
            process.kill()
