"""The examples that plug in other libraries, run as a user would run them."""

import contextlib
import json
import os
import runpy
import socket
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from optional import need

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"
# Nothing inherited can lead a client to a real service.
QUIET = {"PATH": os.environ["PATH"], "PYDANTIC_AI_NO_VERSION_CHECK": "1", "PYDANTIC_AI_NO_BANNER": "1"}


@pytest.fixture
def load(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    return lambda name: runpy.run_path(str(EXAMPLES / name))


def start(name, folder, environment):
    command = [sys.executable, EXAMPLES / name]
    return subprocess.Popen(command, cwd=folder, env=QUIET | environment, stdout=subprocess.PIPE, text=True)


def output(name, folder, environment):
    with start(name, folder, environment) as process:
        said = process.communicate()[0]
    assert process.returncode == 0
    return said


def test_a_model_plans_and_repairs(tmp_path, load):
    need("openai")
    example, requests = load("llm_planner.py"), []

    def script(messages):
        requests.append(messages)
        return example["scripted"](messages)

    with example["stand_in"].serve(script) as environment:
        for _ in range(2):
            assert (
                output("llm_planner.py", tmp_path, environment) == "planned: tides, moon, total\nwords: 11\n"
            )
    draft, redraft, repair = requests  # the second run asked nothing
    assert "count_words" in draft[0]["content"]
    assert "unknown action" in redraft[1]["content"]
    assert "base_revision" in repair[0]["content"]
    assert "wiki/moon is gone" in repair[1]["content"]


@pytest.mark.parametrize(
    ("name", "ending"),
    [
        ("llm_planner.py", "words: 11\n"),
        pytest.param("pydantic_ai_agent.py", "refunded.\n", marks=pytest.mark.long),
    ],
)
def test_an_example_brings_its_own_stand_in(tmp_path, name, ending):
    need("openai", "pydantic_ai")
    assert output(name, tmp_path, {}).endswith(ending)


def test_a_killed_agent_pays_for_nothing_twice(tmp_path, load):
    need("openai", "pydantic_ai")
    example, turns, killed = load("pydantic_ai_agent.py"), [], threading.Event()

    def script(messages):
        turns.append(sum(message["role"] == "tool" for message in messages))
        if turns[-1] == 2 and not killed.is_set():
            killed.set()
            first.kill()
            first.wait()
        return example["scripted"](messages)

    with example["stand_in"].serve(script) as environment:
        with start("pydantic_ai_agent.py", tmp_path, environment) as first:
            assert first.stdout.read() == "looking up A7\n"
        assert killed.is_set()
        assert output("pydantic_ai_agent.py", tmp_path, environment) == "Order A7 is refunded.\n"
    assert turns == [0, 1, 2, 2]  # only the call that was never answered is made again
    assert (tmp_path / "refunds.txt").read_text() == "A7 1250\n"


@contextlib.contextmanager
def web_host(folder):
    import httpx

    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [sys.executable, "-m", "uvicorn", "--app-dir", EXAMPLES, "fastapi_host:api"]
        command += ["--fd", str(listener.fileno()), "--log-level", "warning"]
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        host = subprocess.Popen(
            command, cwd=folder, env=QUIET | {"API_TOKEN": "secret"}, pass_fds=[listener.fileno()]
        )
    headers = {"Authorization": "Bearer secret"}
    with host, httpx.Client(base_url=url, headers=headers, timeout=60, trust_env=False) as client:
        try:
            yield client
        finally:
            host.kill()


def events(response):
    return (json.loads(line[5:]) for line in response.iter_lines() if line.startswith("data:"))


def test_a_web_host_streams_and_takes_an_approval_across_a_kill(tmp_path, capfd):
    need("fastapi", "uvicorn", "httpx")
    seen = []
    with web_host(tmp_path) as client:
        assert client.put("/runs/r", json={"topic": "tides"}).status_code == 202
        assert client.put("/runs/r", json={"topic": "other"}).status_code == 409
        assert client.get("/runs/unknown/events").status_code == 404
        with client.stream("GET", "/runs/r/events") as response:
            for event in events(response):
                seen.append(event)
                if event["kind"] == "paused":
                    break
    assert [event["value"] for event in seen if event["kind"] == "chunk"] == ["Notes", "on", "tides"]
    with web_host(tmp_path) as client:
        [question] = client.get("/runs/r").json()["questions"]
        answer = f"/runs/r/answers/{question['id']}"
        assert client.put(answer, json={"value": False}, headers={"Authorization": ""}).status_code == 401
        assert client.put(answer, json={"value": "yes"}).status_code == 422
        with client.stream("GET", "/runs/r/events", headers={"Last-Event-ID": str(seen[-1]["seq"])}) as rest:
            assert client.put(answer, json={"value": True}).status_code == 204
            seen += events(rest)
        assert client.put(answer, json={"value": False}).status_code == 409
        assert client.get("/runs/r").json()["nodes"]["publish"]["result"] == "published"
    assert [event["seq"] for event in seen] == list(range(1, len(seen) + 1))
    assert capfd.readouterr().out == "posted: 'Notes on tides'\n"
