"""A coding agent as a constrained graph, with a stand-in for the model.

    route -> three explorers (one fails) -> plan -> edit -> approve -> verify -> report

    python examples/coding_agent.py FOLDER        # edits FOLDER/project, then waits for your approval
    python examples/coding_agent.py FOLDER yes    # answers (or `no`), in a new process, and finishes

Kill it at any point and run it again: no mail goes twice, and it says if it needs you.
"""

import argparse
import sys
from pathlib import Path

import anyio
import attrs

import perdure

app = perdure.App()


@attrs.frozen
class Edit:
    file: str
    old: str
    new: str


def find_mail(outbox: Path, key: str, text: str) -> str:
    """Asked after a crash in the middle of `send_mail`."""
    if not (outbox / key).exists():
        raise perdure.NotPerformed
    return key


@app.tool(reconcile=find_mail)
def send_mail(outbox: Path, key: str, text: str) -> str:
    (outbox / key).write_text(text)
    return key


async def ask_model(ctx: perdure.Context, task: str, found: dict[str, str]) -> Edit:
    await ctx.spend(tokens=800)
    return Edit("calculator.py", "a - b", "a + b")


@app.action(kind="route", fallback="bug")
def route(task: str) -> str:
    return "bug" if "fix" in task else "feature"


@app.action(kind="explore", timeout=30)
def explore(ctx: perdure.SyncContext, file: str) -> str:
    return (ctx.workspace / file).read_text()


@app.action(kind="synthesize")
async def plan(ctx: perdure.Context, task: str, found: dict[str, str]) -> Edit:
    ctx.emit(f"planning from {', '.join(found)}")
    return await ctx.step("draft", ask_model, ctx, task, found)


@app.action(kind="execute", effect=False)
async def edit(ctx: perdure.Context, change: Edit, outbox: Path) -> str:
    file = ctx.workspace / change.file
    file.write_text(file.read_text().replace(change.old, change.new))
    summary = f"{change.file}: `{change.old}` is now `{change.new}`"
    await ctx.effect("mail", send_mail, outbox, ctx.idempotency_key("mail"), summary)
    return summary


@app.action(kind="verify")
async def approve(ctx: perdure.Context, summary: str) -> None:
    if not await ctx.ask("approval", f"Accept this? {summary}", returns=bool):
        raise perdure.CheckFailed("the change was turned down")


@app.action(kind="verify", timeout=60)
async def verify(ctx: perdure.Context) -> str:
    tests = await ctx.workspace.run([sys.executable, "-B", "check.py"], check=False)
    if tests.returncode:
        raise perdure.CheckFailed(tests.stderr.decode())
    return "the tests pass"


@app.action(kind="finalize")
def report(summary: str, verdict: str) -> str:
    return f"{summary}; {verdict}"


graph = perdure.Graph("coding agent", constrained=True)
routed = graph.add("route", route.bind(task=graph.input["task"]))
explorers = [
    graph.add(id, explore.bind(file=file), when=routed == "bug")
    for id, file in {"code": "calculator.py", "tests": "check.py", "history": "CHANGELOG.md"}.items()
]
change = graph.add("plan", plan.bind(task=graph.input["task"], found=perdure.successes(*explorers)))
edited = graph.add("edit", edit.bind(change=change, outbox=graph.input["outbox"]))
verified = graph.add("verify", verify, after=graph.add("approve", approve.bind(summary=edited)))
graph.output = graph.add("report", report.bind(summary=edited, verdict=verified))


async def main(folder: Path, answer: str | None) -> None:
    project, outbox = folder / "project", folder / "outbox"
    outbox.mkdir(parents=True, exist_ok=True)
    if not project.exists():  # it has no CHANGELOG.md, so one explorer fails
        project.mkdir()
        (project / "calculator.py").write_text("def add(a, b):\n    return a - b\n")
        (project / "check.py").write_text("from calculator import add\n\nassert add(2, 3) == 5\n")
    async with perdure.Runtime(folder / "runs.db", app) as runtime:
        task = {"task": "fix add()", "outbox": str(outbox)}
        run = await runtime.start(graph, task, id="fix-add", workspace=project, budget={"tokens": 10_000})
        for question in (await run.wait()).questions if answer else ():
            await run.answer(question.id, answer == "yes")
        snapshot = await run.wait()
        print(snapshot.checklist())
        if snapshot.state == "SUCCEEDED":
            print(await run.result())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Fix a bug in a small project, durably.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("answer", nargs="?", choices=["yes", "no"])
    arguments = parser.parse_args()
    anyio.run(main, arguments.folder.resolve(), arguments.answer)
