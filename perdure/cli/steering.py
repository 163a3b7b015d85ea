"""A person's commands to a run. Each is durable when it returns, and a runtime acts on it."""

import json
from argparse import Namespace
from collections.abc import Awaitable, Callable
from typing import Any

from perdure.cli import inside, output
from perdure.cli.loading import load_value, with_run
from perdure.files import read_document
from perdure.graph.errors import InvalidGraph, NotFound, UsageError, quote
from perdure.graph.patches import Change
from perdure.handle import Run

_LISTS = ("added", "removed", "rerun", "cancelled", "kept")


def steer(arguments: Namespace, act: Callable[[Run], Awaitable[None]], done: str) -> int:
    async def acted(run: Run) -> str:
        await act(run)
        return (await inside.header(run)).state

    state = with_run(arguments, acted)
    return output.report(
        arguments.json, {"run": arguments.run, "state": state}, f"{done}; run {arguments.run} is {state}"
    )


def cancel(arguments: Namespace) -> int:
    return steer(arguments, Run.cancel, "cancelled")


def resume(arguments: Namespace) -> int:
    return steer(arguments, lambda run: run.resume(dict(arguments.budget or ())), "resumed")


def skip(arguments: Namespace) -> int:
    return steer(arguments, lambda run: run.skip(arguments.node), f"skipped {arguments.node}")


def answer(arguments: Namespace) -> int:
    value = load_value(arguments.value, "the answer")
    return steer(arguments, lambda run: run.answer(arguments.question, value), "answered")


def choose(arguments: Namespace) -> int:
    node, parent = arguments.node, arguments.parent
    return steer(arguments, lambda run: run.choose(node, parent), f"chose {parent} for {node}")


def patch(arguments: Namespace) -> int:
    if (arguments.file is not None) == arguments.proposal:
        raise UsageError("patch takes either a FILE or --proposal")
    written = None if arguments.proposal else read_document(arguments.file)

    async def apply(run: Run) -> tuple[Change, Any]:
        proposal = await run.proposal() if arguments.proposal else None
        if arguments.proposal and proposal is None:
            raise NotFound(f"no proposal waits in run {quote(run.id)}")
        try:
            return await run.patch(proposal or written, arguments.effects, arguments.dry_run), proposal
        except InvalidGraph as error:
            if any(problem.path in ("base_revision", "expected_generation") for problem in error.problems):
                now = await run.snapshot(results=False)
                pair = f"base_revision {now.revision} and expected_generation {now.generation}"
                error.add_note(f"a patch of the run as it is now has {pair}")
            raise

    return _report(arguments, *with_run(arguments, apply))


def rollback(arguments: Namespace) -> int:
    change = with_run(
        arguments, lambda run: run.rollback(arguments.node, arguments.effects, arguments.dry_run)
    )
    return _report(arguments, change)


def _report(arguments: Namespace, change: Change, proposal: Any = None) -> int:
    lists = {name: getattr(change, name) for name in _LISTS}
    effects = {"effects": change.effects, "performed_again": change.performed_again}
    pair = {"revision": change.revision, "generation": change.generation}
    data = {"run": arguments.run, "dry_run": arguments.dry_run, **pair, **lists, **effects}
    for name, pairs in effects.items():
        lists[name.replace("_", " ")] = [f"{quote(key)} of {node}" for node, key in pairs]
    verb = "would go to" if arguments.dry_run else "is at"
    lines = [
        f"run {arguments.run} {verb} revision {change.revision}, generation {change.generation}",
        *output.table(("", f"{name}:", output.names(ids)) for name, ids in lists.items() if ids),
    ]
    if proposal is not None:
        data["proposal"] = proposal
        lines += ["the proposal:", *(f"  {json.dumps(op, ensure_ascii=False)}" for op in proposal["ops"])]
    if arguments.dry_run:
        needed = "; it will need --effects" if change.effects and not arguments.effects else ""
        lines.append(f"this was a dry run, and changed nothing{needed}")
    return output.report(arguments.json, data, *lines)
