"""Looking into a node that needs recovery, and settling it."""

import contextlib
from argparse import Namespace
from typing import Any

from perdure.audit import Audit, EffectRecord
from perdure.cli import output
from perdure.cli.loading import load_value, with_run
from perdure.cli.steering import steer
from perdure.graph.errors import NotPerformed, PerdureError, UsageError, quote


def audit(arguments: Namespace) -> int:
    found = with_run(arguments, lambda run: run.audit(arguments.node))
    return output.report(arguments.json, found.to_dict(), *_lines(found))


def _lines(audit: Audit) -> list[str]:
    sections = {
        "open effects (nobody knows whether they happened)": [*map(_effect, audit.open_effects)],
        "receipts": [*map(_effect, audit.receipts)],
        "steps": [
            f"{step.key} (attempt {step.attempt}): {output.brief(step.result)}" for step in audit.steps
        ],
        "checkpoints": [
            f"{point.label}: {point.error or (point.tree or '')[:12]}" for point in audit.checkpoints
        ],
        "performed again after a restore": audit.performed_again,
        "changed files": [f"{how} {path}" for how, path in audit.changes],
        "diff": audit.diff.expandtabs().removesuffix("\n").split("\n") if audit.diff else [],
    }
    lines = [f"node {audit.node} is {audit.state or 'removed'}{f' ({audit.reason})' if audit.reason else ''}"]
    for title, entries in sections.items():
        lines += ["", f"{title}:", *(f"  {entry}" for entry in entries)] if entries else []
    return lines if lines[1:] else [*lines, "it has recorded no effect, step or checkpoint"]


def _effect(effect: EffectRecord) -> str:
    given = [output.brief(value, 200) for value in effect.arguments]
    given += [f"{name}={output.brief(value, 200)}" for name, value in effect.keywords.items()]
    outcome = output.brief(effect.result, 200) if effect.status == "done" else effect.error
    call = f"{effect.key}: {effect.tool}({', '.join(given)}) is {effect.status}"
    return f"{call}: {outcome}" if outcome else call


def resolve(arguments: Namespace) -> int:
    if arguments.result is not None and arguments.how != "keep":
        raise UsageError("--result belongs to keep; an effect's result is given as --performed KEY=JSON")
    result = load_value(arguments.result, "--result")
    performed: dict[str, Any] = {}
    denied = [(key, NotPerformed) for key in arguments.not_performed or ()]
    for key, value in (*denied, *map(_receipt, arguments.performed or ())):
        if performed.setdefault(key, value) != value:
            raise UsageError(f"two different things are said of the effect {quote(key)}")
    node, how = arguments.node, arguments.how
    try:
        return steer(
            arguments,
            lambda run: run.resolve(node, how, result=result, performed=performed),
            f"resolved {node} with {how}",
        )
    except UsageError as error:
        if NotPerformed.__name__ in str(error):
            error.add_note("here, that is --performed KEY=JSON or --not-performed KEY")
        raise


def _receipt(text: str) -> tuple[str, Any]:
    """A key may itself hold "=", so it ends at the first one that a value follows."""
    cuts = [index for index, character in enumerate(text) if character == "="]
    if not cuts:
        raise UsageError(f"--performed takes KEY=JSON, such as mail=null, not {quote(text)}")
    for cut in cuts[:-1]:
        with contextlib.suppress(PerdureError):
            return text[:cut], load_value(text[cut + 1 :], "--performed")
    return text[: cuts[-1]], load_value(text[cuts[-1] + 1 :], "--performed")
