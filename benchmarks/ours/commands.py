"""Each command, timed from outside. One that fails costs only its own figure."""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

import anyio

import perdure

from ..model import Reply
from ..workloads import check, timed

app = perdure.App()


@app.action
async def item(index: int) -> str:
    return str(index).ljust(100, ".")


@app.action
async def question(ctx: perdure.Context) -> bool:
    return bool(await ctx.ask("ok", "Go on?", returns=bool))


async def lost_reply() -> None:
    raise ConnectionError("the reply was lost")


@app.action(retry=perdure.Retry(attempts=2))
async def doubtful(ctx: perdure.Context) -> None:
    await ctx.effect("send", lost_reply)


def document(size: int) -> dict[str, object]:
    """A run that does `size` nodes of work, then waits for a person in each way that a command settles."""
    items = [{"id": f"n{k}", "action": "item", "inputs": {"index": {"value": k}}} for k in range(size)]
    choice = {"rule": "ANY_SUCCESS", "nodes": ["n0", "n1"], "choose": True}
    waits = [
        {"id": "ask", "action": "question"},
        {"id": "hold", "action": "question"},
        {"id": "later", "action": "question", "after": ["hold"]},
        {"id": "pick", "action": "question", "after": [choice]},
        {"id": "doubt", "action": "doubtful"},
    ]
    return {"id": "commands", "nodes": [*items, *waits]}


async def look(store: str) -> Any:
    async with perdure.Client(store) as client:
        return await (await client.get("r")).snapshot()


def measure(store: str, size: int) -> Reply:
    folder = Path(store).parent
    figures: dict[str, float | str] = {}
    graph, patch = folder / "graph.json", folder / "patch.json"
    graph.write_text(json.dumps(document(size)))
    with_app = ["--app", f"{__name__}:app"]

    def command(name: str, *arguments: object, codes: tuple[int, ...] = (0, 3)) -> None:
        line = [str(Path(sys.executable).with_name("perdure")), name, *map(str, arguments), "--store", store]
        with timed() as watch:
            process = subprocess.run(line, capture_output=True, text=True)
        failure = f"exit code {process.returncode}\n{process.stderr}"
        figures[name] = watch.seconds if process.returncode in codes else failure

    for _ in range(2):  # the first fills the bytecode and file caches
        command("validate", graph, *with_app, codes=(0,))
    command("schema", *with_app, codes=(0,))
    command("run", graph, *with_app, "--id", "r", codes=(3,))
    snapshot = anyio.run(look, store)
    check("the last item", snapshot.nodes[f"n{size - 1}"].result, str(size - 1).ljust(100, "."))
    for name in ("status", "history", "graph"):
        command(name, "r")
    command("why", "r", "later")
    command("audit", "r", "doubt")
    for name in ("list", "check", "shadow", "freeze", "unfreeze"):
        command(name, codes=(0,))
    command("backup", folder / "backup.db", codes=(0,))
    command("skip", "r", "later")
    command("answer", "r", next(asked.id for asked in snapshot.questions if asked.node == "ask"), "true")
    command("choose", "r", "pick", "n1")
    command("resume", "r")
    snapshot = anyio.run(look, store)
    operations = [{"op": "add", "nodes": [{"id": "new", "action": "question", "after": ["hold"]}]}]
    base = {"base_revision": snapshot.revision, "expected_generation": snapshot.generation}
    patch.write_text(json.dumps({**base, "reason": "benchmark", "ops": operations}))
    command("patch", "r", patch)
    command("rollback", "r", "n2")
    command("resolve", "r", "doubt", "cancel")
    command("cancel", "r", codes=(0, 1))
    check("state", anyio.run(look, store).state, "CANCELLED")
    command("prune", "--older-than", "0s", codes=(0,))
    return figures
