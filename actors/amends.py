"""Chores on effects whose bodies have gone: finding out whether they happened, and undoing them."""

import contextlib
import copy
import inspect
import math
from collections.abc import Callable
from typing import Any

import anyio

from perdure.actors.action import Tool, annotation
from perdure.actors.calls import Calls, error_of
from perdure.actors.lease import locked, outlive_commands
from perdure.actors.live import LiveRun
from perdure.graph import facts as f
from perdure.graph import progress
from perdure.graph.errors import NotPerformed, PerdureError, quote
from perdure.graph.fold import record
from perdure.graph.state import Effect, State
from perdure.graph.values import Blobs, Ref, decode, encode, refer

RECONCILE_PAUSES_SECONDS = (0.1, 0.5)
NULL = refer(b"null", {})


async def _call(
    live: LiveRun, calls: Calls, role: str, function: Callable[..., Any] | None, effect: Effect
) -> Any:
    """Call a tool's reconcile or undo with the arguments of the original call."""
    scheduler = live.scheduler
    tool = scheduler.registry.tools.get(effect.tool)
    if tool is None or function is None:
        raise PerdureError(f"this app has no {role} for the tool {quote(effect.tool)}")
    refs = [*effect.arguments, *effect.keywords.values(), effect.result or NULL]
    blobs = await scheduler.store.blobs([ref.digest for ref in refs if ref.text is None], math.inf)

    def read(ref: Ref) -> Any:
        return decode(ref.text or blobs[ref.digest])

    stored = (
        [read(ref) for ref in effect.arguments],
        {name: read(ref) for name, ref in effect.keywords.items()},
    )
    arguments, keywords = scheduler.registry.load_arguments(tool, *stored)
    wanted = inspect.signature(function).parameters
    if role == "undo" and "result" in wanted and "result" not in inspect.signature(tool.function).parameters:
        codec = scheduler.registry.result_codec(tool.function)
        keywords["result"] = effect.result and codec.load(read(effect.result))
    if scheduler.world.substitute is not None:
        function = scheduler.world.substitute(role, tool.name, live.id, effect.node, function)
    return await calls.call(function, *arguments, **keywords)


async def _find_out(live: LiveRun, calls: Calls, asker: Tool | None, effect: Effect) -> Any:
    """The call's result, or NotPerformed. Raises if the tool cannot say."""
    pauses = iter(RECONCILE_PAUSES_SECONDS)
    while True:
        try:
            found = await _call(live, calls, "reconcile", asker.reconcile if asker else None, effect)
            break
        except NotPerformed:
            return NotPerformed
        except Exception:
            if (pause := next(pauses, None)) is None:
                raise
        await anyio.sleep(pause)
    # A look-up that found nothing gives these too, and to take that for a receipt would lose the effect.
    if found is False or (found is None and not (asker and _returns_nothing(asker.function))):
        hint = ", or annotate the tool `-> None` if None is its result" if found is None else ""
        raise PerdureError(f"reconcile returned {found}; return the call's result or NotPerformed{hint}")
    return NotPerformed if isinstance(found, NotPerformed) else found


def _returns_nothing(function: Callable[..., Any]) -> bool:
    return annotation(function, inspect.signature(function).return_annotation) is type(None)


async def reconcile(id: int, live: LiveRun, calls: Calls) -> None:
    def look(state: State) -> tuple[Effect, f.Created, bool, str | None] | None:
        effect = state.effects.get(id)
        if effect is None or not effect.awaits_reconciling or effect not in state.loose:
            return None
        node = state.nodes.get(effect.node)
        span = node.work.spans[-1] if node and node.work and node.work.spans else None
        return (
            copy.copy(effect),
            state.created,
            effect.tree is not None or span is not None,
            span.after or span.found if span else None,
        )

    if (found := await live.request(look)) is None:
        return
    effect, created, wrote, tree = found
    registry = live.scheduler.registry
    receipt = f.Settled(effect.node, effect.key, id, f.OPEN, "reconcile", tree=tree or None)
    blobs: Blobs = {}
    try:
        await outlive_commands(created, effect.node, effect.key)
        async with locked(created) if wrote else contextlib.nullcontext():
            result = await _find_out(live, calls, registry.tools.get(effect.tool), effect)
        if result is not NotPerformed:
            value = registry.result_codec(registry.tools[effect.tool].function).dump(result, "result")
            receipt.result, receipt.status = refer(encode(value, live.scheduler.limits), blobs), f.DONE
        elif not effect.unproven:  # after a mere expiry, "not yet" is all that it can mean
            receipt.status = f.VOID
    except (Exception, SystemExit) as error:
        receipt.error = error_of(error)

    def decide(state: State) -> None:
        if state.effects[id].awaits_reconciling and state.effects[id].claim == effect.claim:
            record(state, receipt)
            state.unsaved_blobs.update(blobs)

    await live.request(decide)


async def undo(live: LiveRun, calls: Calls) -> None:
    """Undo the newest effect that is due. An undo is an effect too, with its own intent and receipt."""
    tools = live.scheduler.registry.tools
    token = int(live.scheduler.world.new_id()[-8:], 16) + 1

    def intend(state: State) -> tuple[Effect, Effect] | None:
        effect = progress.next_undo(state)
        if effect is None:
            return None
        if effect.undo is None or effect.undo.status != f.OPEN:
            key = f"undo:{effect.key}"
            record(
                state, f.Intended(effect.node, token, 0, key, effect.digest, effect.tool, undoes=effect.id)
            )
        return (copy.copy(effect), copy.copy(effect.undo)) if effect.undo else None

    if (found := await live.request(intend)) is None:
        return
    effect, intent = found
    tool = tools.get(effect.tool)
    receipt = f.Settled(intent.node, intent.key, intent.id, f.OPEN, "undo")
    try:
        # An intent under another token is from before a crash, and that call may have happened.
        if intent.claim == token or await _still_due(live, calls, tool, effect, intent):
            await _call(live, calls, "undo", tool.undo if tool else None, effect)
        receipt.status, receipt.result = f.DONE, NULL
    except (Exception, SystemExit) as error:
        receipt.error = error_of(error)

    def decide(state: State) -> None:
        if state.effects[intent.id].status == f.OPEN and not state.effects[intent.id].tried:
            record(state, receipt)

    with live.scheduler.shielded():
        await live.request(decide)


async def _still_due(live: LiveRun, calls: Calls, tool: Tool | None, effect: Effect, intent: Effect) -> bool:
    undoing = live.scheduler.registry.tool_for(tool.undo) if tool and tool.undo else None
    if undoing is not None and undoing.idempotent:
        return True
    if undoing is not None and undoing.reconcile is not None:
        due = await _find_out(live, calls, undoing, effect) is NotPerformed
    elif tool is not None and tool.reconcile is not None:
        due = await _find_out(live, calls, tool, effect) is not NotPerformed
    else:
        raise PerdureError("the undo was interrupted, and its tool cannot tell whether it happened")
    if due and intent.unproven:
        raise PerdureError("the undo may still be under way on the host whose lease ran out")
    return due
