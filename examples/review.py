"""Review a tree of Python files in parallel, and print a report. Kill it at any time and start it again.

python examples/review.py [FOLDER]
"""

import argparse
import ast
import hashlib
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import anyio
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress

import perdure

BRANCHES = (
    ast.If,
    ast.IfExp,
    ast.For,
    ast.AsyncFor,
    ast.While,
    ast.ExceptHandler,
    ast.BoolOp,
    ast.match_case,
)
REVIEWERS = 4

app = perdure.App()


@dataclass
class Finding:
    topic: str
    weight: int
    text: str


def inspect(node: ast.AST) -> Iterator[tuple[str, int, str]]:
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
        if (branches := sum(isinstance(part, BRANCHES) for part in ast.walk(node))) > 10:
            yield "Tangled functions", branches, f"{node.name} has {branches} branches"
        if (lines := (node.end_lineno or 0) - node.lineno + 1) > 40:
            yield "Long functions", lines, f"{node.name} has {lines} lines"
        if any(isinstance(default, ast.List | ast.Dict | ast.Set) for default in node.args.defaults):
            yield "Likely bugs", 1, f"{node.name} shares a mutable default between calls"
    elif isinstance(node, ast.ExceptHandler) and node.type is None:
        yield "Likely bugs", 1, "a bare except also catches Ctrl-C"


@app.action
async def review(file: str, source: str, pause: float) -> list[Finding]:
    await anyio.sleep(pause)  # where an agent would wait for its model
    try:
        tree = ast.parse(source, file)
    except (SyntaxError, ValueError) as error:
        return [Finding("Not valid Python", 1, f"{file}  {error}")]
    return [
        Finding(topic, weight, f"{file}:{getattr(node, 'lineno', 1)}  {text}")
        for node in ast.walk(tree)
        for topic, weight, text in inspect(node)
    ]


@app.action
async def report(reviews: list[list[Finding]]) -> list[str]:
    findings = sorted((each for found in reviews for each in found), key=lambda each: -each.weight)
    lines = [f"Files reviewed: {len(reviews)}. Findings: {len(findings)}."]
    for topic in sorted({each.topic for each in findings}):
        texts = [each.text for each in findings if each.topic == topic]
        lines += ["", f"{topic} ({len(texts)})", *(f"  {text}" for text in texts[:5])]
        lines += [f"  and {len(texts) - 5} more"] if texts[5:] else []
    return lines


def sources(root: Path) -> Iterator[Path]:
    for folder, folders, names in os.walk(root):
        ignored = ("build", "node_modules", "site-packages")
        folders[:] = sorted(name for name in folders if name[0] != "." and name not in ignored)
        paths = (Path(folder, name) for name in sorted(names) if name.endswith(".py"))
        yield from filter(Path.is_file, paths)


def plan(root: Path, seconds: float) -> tuple[perdure.Graph, str]:
    """The graph, and a run id that changes whenever the files or this script do."""
    paths = list(sources(root))
    if not paths:
        sys.exit(f"There are no Python files in {root}")
    graph, reviews = perdure.Graph("review"), []
    pause = seconds * min(REVIEWERS / len(paths), 1)
    for number, path in enumerate(paths):
        file, source = str(path.relative_to(root)), path.read_text("utf-8-sig", "replace")
        reviews.append(graph.add(f"file {number}", review.bind(file=file, source=source, pause=pause)))
    graph.output = graph.add("report", report.bind(reviews=reviews))
    digest = hashlib.sha256(repr(graph.to_dict()).encode() + Path(__file__).read_bytes())
    return graph, f"review-{digest.hexdigest()[:8]}"


async def main(graph: perdure.Graph, id: str, store: str) -> None:
    async with perdure.Runtime(store, app, REVIEWERS, only=[id], grace_seconds=0) as runtime:
        run = await runtime.start(graph, id=id)
        now = await run.snapshot(results=False)
        files = len(now.nodes) - 1
        done = sum(node.state == "SUCCEEDED" for name, node in now.nodes.items() if name != "report")
        if now.state == "SUCCEEDED":
            print(f"No file has changed since {id}, so this is its stored report.")
        elif done:
            print(f"Resuming {id}: {done} of {files} files are already reviewed, and are not redone.")
        else:
            print(f"Reviewing {files} files as {id}. Kill this (Ctrl-C or kill -9), then start it again.")
        sys.stdout.flush()
        columns = "Reviewing", BarColumn(), MofNCompleteColumn()
        with Progress(*columns, transient=True, disable=not Console().is_terminal) as progress:
            bar = progress.add_task("", total=files, completed=done)
            async for event in run.events(after=now.seq):
                if event.kind == "ended" and event.node != "report":
                    progress.advance(bar)
        print("", *(line if line.isprintable() else ascii(line) for line in await run.result()), sep="\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Review a tree of Python files, and survive being killed.")
    parser.add_argument("folder", nargs="?", type=Path, default=Path(__file__).resolve().parents[1])
    parser.add_argument("--store", default=os.environ.get("PERDURE_STORE") or "perdure.db")
    parser.add_argument("--seconds", type=float, default=6, help="total pause, to leave time for a kill")
    arguments = parser.parse_args()
    try:
        anyio.run(main, *plan(arguments.folder.resolve(), arguments.seconds), arguments.store)
    except KeyboardInterrupt:
        sys.exit("\nStopped. Start it again to go on from here.")
    except (OSError, perdure.PerdureError) as error:
        sys.exit(str(error))
