"""Whether this runtime may drive a run, and the facts with which it begins to."""

import math

from perdure.actors.live import LiveRun
from perdure.graph import facts as f
from perdure.graph import progress, scheduling
from perdure.graph.errors import NotFound, quote
from perdure.graph.explain import command
from perdure.graph.fold import record
from perdure.graph.state import State
from perdure.graph.states import ENDED
from perdure.store import history
from perdure.store.backend import Backend, Liveness, Manifest


def serves(manifest: Manifest, state: State) -> bool:
    """Whether a runtime has the version, and the actions, that the rest of a run needs."""
    if state.ended:
        return True
    if _mispinned(manifest, state):
        return False
    return all(
        node.definition.action in manifest.actions for node in state.nodes.values() if node.state not in ENDED
    )


def _mispinned(manifest: Manifest, state: State) -> bool:
    created = state.created
    return (
        created.app_version not in (None, manifest.app_version)
        or created.policy_version > manifest.policy_version
    )


async def take_over(live: LiveRun) -> State | None:
    """The run's state, rebuilt from committed facts and owned by us; None if it is not ours to drive."""
    scheduler = live.scheduler
    if live.unborn is not None:
        state, live.unborn = live.unborn, None
        return state
    me, manifest, began = scheduler.owner, scheduler.registry.manifest, scheduler.world.now()

    def look(backend: Backend) -> tuple[State, Liveness, bool]:
        state = history.load(backend, live.id)
        liveness = Liveness.DEAD if state.owner in (None, me) else backend.liveness(str(state.owner))
        fitter = not serves(manifest, state) and any(serves(peer, state) for peer in backend.peers(me))
        return state, liveness, fitter

    address = live.address
    try:
        state, liveness, fitter = await scheduler.store.call(look, math.inf)
    except NotFound:
        if live.address is address:
            live.lose()
        return None
    if live.address is not address:
        return None  # the asking actor has been dismissed meanwhile
    scheduler.metrics.replayed(scheduler.world.now() - began)
    live.behind = 0 if live.behind <= state.head else live.behind
    if liveness is Liveness.ALIVE:
        live.lose()
        return None
    for earlier in list(live.attempts.values()) if state.owner != me else ():
        if not earlier.started:
            earlier.drop()  # its claim never committed, and another owner's may have the same number
    if state.stalled is not None:
        return None
    mispinned = not state.ended and _mispinned(manifest, state)
    if state.owner != me:
        if fitter or scheduler.stopping or not _due(state, began, serves(manifest, state)):
            if fitter:
                scheduler.decline(live.id)
            live.lose()
            return None
        scheduling.adopt(state, me, {} if mispinned else manifest.actions, liveness is Liveness.EXPIRED)
        scheduler.counts["adoptions"] += 1
    for node in scheduling.running(state):
        attempt = live.attempts.get(node.id)
        if attempt is None or attempt.claim != node.claim or attempt.dropped:
            scheduling.interrupt(state, node, "takeover" if liveness is Liveness.EXPIRED else "crash")
    if mispinned:
        _say_unserved(state)
    else:
        state.changed = list(state.nodes.values())
        state.unjudged = bool(state.troubles)
    return state


def _due(state: State, now: float, served: bool) -> bool:
    wake_at = progress.wake_at(state)
    wants = state.asleep.wants if state.asleep else None
    return (wake_at is not None and wake_at <= now) or (wants is not None and served)


def _say_unserved(state: State) -> None:
    version = quote(state.created.app_version)
    message = f"the run is pinned to app version {version}, which no living runtime has"
    if not state.frozen:
        record(
            state, f.Paused([f.Cause("unserved", message, command("worker", options="--app THAT_VERSION"))])
        )
    record(state, f.Released(wants=progress.WANTS_CODE))
