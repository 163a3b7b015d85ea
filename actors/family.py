"""Between runs: a child tells its parent how it stands, and a parent cancels unwanted children."""

import contextlib
import math
from typing import TYPE_CHECKING

from perdure.actors.calls import Calls, error_of
from perdure.actors.live import LiveRun
from perdure.graph import commands, explain, progress, records
from perdure.graph import facts as f
from perdure.graph.errors import BadValue, NoOutput, NotFound, RunCancelled, RunFailed, TooLate
from perdure.graph.fold import record
from perdure.graph.state import State
from perdure.graph.values import Blobs, encode, refer

if TYPE_CHECKING:
    from perdure.actors.engine import Engine


def open_children(state: State) -> list[str]:
    return [effect.child for effect in state.effects.values() if effect.child and effect.status == f.OPEN]


async def tell_parent(engine: "Engine", id: str) -> int:
    """Returns the version of the child's state that the parent now knows."""

    def look(state: State) -> tuple[tuple[str, int] | None, int, list[f.Cause], progress.Header | None, bool]:
        harmless = not any(effect.performed for effect in state.effects.values())
        ended = progress.header(state) if state.ended else None
        return state.created.parent, state.status_version, explain.waiting(state), ended, harmless

    parent, version, causes, ended, harmless = await engine.view(id, look, math.inf)
    if parent is None:
        return version
    blobs: Blobs = {}
    ending = None
    if ended is not None:
        ending = f.Settled("", "", parent[1], f.DONE, "child", harmless=harmless)
        try:
            ending.result = refer(encode(await engine.output(id, ended, typed=False), engine.limits), blobs)
        except (RunFailed, RunCancelled, NoOutput, BadValue) as error:
            ending.error = error_of(error.with_traceback(None))

    def decide(state: State) -> None:
        head = state.head
        effect = state.effects.get(parent[1])
        if effect is not None and effect.child == id:
            records.child_moved(state, effect.id, version, causes, ending)
        state.unsaved_blobs.update(blobs if state.head != head else {})

    with contextlib.suppress(NotFound):
        await engine.decide(parent[0], decide, math.inf)
    return version


async def report(live: LiveRun, calls: Calls) -> None:
    version = await tell_parent(live.scheduler.engine, live.id)

    def decide(state: State) -> None:
        if version > state.reported_version:
            record(state, f.Reported(version))

    await live.request(decide)


async def cancel_child(id: int, live: LiveRun, calls: Calls) -> None:
    def look(state: State) -> str | None:
        effect = state.effects.get(id)
        return effect.child if effect is not None and effect in progress.loose_ends(state) else None

    if (child := await live.request(look)) is None:
        return
    engine = live.scheduler.engine
    try:
        with contextlib.suppress(TooLate):
            await engine.decide(child, commands.cancel, math.inf)
        await tell_parent(engine, child)
    except NotFound:  # the body was stopped between the intent and the start
        never = f.Settled("", "", id, f.VOID, "child")
        await live.request(lambda state: records.child_moved(state, id, 0, [], never))
