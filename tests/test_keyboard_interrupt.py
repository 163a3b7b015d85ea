"""A KeyboardInterrupt that lands in an actor, a body or a repairer reaches the host, and is no failure."""

import subprocess
import sys

import pytest

ACTOR = """
import sys, anyio
from perdure.supervisor import Actor, open_system

class Interrupted(Actor):
    async def receive(self, message):
        raise KeyboardInterrupt

async def main():
    global system
    async with open_system() as system:
        system.root.spawn("a", Interrupted).tell(None)
        await anyio.sleep_forever()

try:
    anyio.run(main, backend=sys.argv[1])
except KeyboardInterrupt:
    print("interrupted", system.counts["crashes"])
"""

RUN = """
import sys, anyio, perdure

backend, place = sys.argv[1:]
app = perdure.App()

def pass_by(here):
    global place
    if here == place:
        place = None
        raise KeyboardInterrupt

@app.action
async def work() -> str:
    pass_by("body")
    return "done"

@app.action
async def broken() -> None:
    raise ConnectionError

@app.repairer
async def repair(failure):
    pass_by("repairer")
    return failure.patch({"op": "update", "nodes": [{"id": "b", "action": "work"}]})

async def main():
    nodes = [{"id": "a", "action": "work"}, {"id": "b", "action": "broken", "after": ["a"]}]
    async with perdure.Runtime("runs.db", app, grace_seconds=0) as runtime:
        run = await runtime.start({"id": "g", "nodes": nodes}, id="r")
        print(await run.result(), [event.kind async for event in run.events()].count("proposed"))

try:
    anyio.run(main, backend=backend)
except KeyboardInterrupt:
    print("interrupted")
"""


def said(folder, *arguments):
    command = [sys.executable, "-c", *arguments]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=30)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def test_in_an_actor_it_is_no_crash(tmp_path, anyio_backend):
    assert said(tmp_path, ACTOR, anyio_backend) == "interrupted 0"


@pytest.mark.parametrize("place", ["body", "repairer"])
def test_the_run_goes_on_afterwards_as_if_nothing_had_failed(tmp_path, anyio_backend, place):
    assert said(tmp_path, RUN, anyio_backend, place) == "interrupted"
    assert said(tmp_path, RUN, anyio_backend, "nowhere") == "{'a': 'done', 'b': 'done'} 1"
