"""Work that a run needs besides its bodies. What is due follows from the state, so a crash loses none."""

import logging
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import anyio

from perdure.actors import amends, family, files
from perdure.actors.calls import Calls, error_of
from perdure.actors.live import Displaced, LiveRun
from perdure.graph import facts as f
from perdure.graph import progress, repair, scheduling
from perdure.graph.errors import InvalidGraph, Problem
from perdure.graph.fold import record
from perdure.graph.state import Node, State
from perdure.graph.states import WAITING
from perdure.graph.validation import encode_document

logger = logging.getLogger("perdure.run")

Chore = Callable[[LiveRun, Calls], Awaitable[None]]


def start_due(live: LiveRun, state: State, recovering: dict[Node, None]) -> None:
    """Each chore begins by asking the run actor for what it needs, and so acts only on committed facts."""
    scheduler = live.scheduler
    if state.frozen or scheduler.stopping:
        return
    for node in list(recovering):
        if node.state is not WAITING or not (node.reason == "restoring" or scheduling.uninspected(node)):
            del recovering[node]
        elif node.id not in live.attempts:
            _start(live, ("files", node.id), partial(files.recover, node.id))
    for effect in progress.loose_ends(state) if state.loose else ():
        if effect.node not in live.attempts and state.nodes.get(effect.node) not in recovering:
            chore = family.cancel_child if effect.child is not None else amends.reconcile
            _start(live, effect.id, partial(chore, effect.id))
    if state.undoing and (undone := progress.next_undo(state)) and undone.node not in live.attempts:
        _start(live, "undo", amends.undo)
    if state.branch is not None and (due := progress.branch_due(state)):
        if due == "leave":
            record(state, f.Branched("left"))
            # So that the run looks again: it may have ended now, and the followers are free.
            state.changed.extend(state.nodes[id] for id in sorted(state.branch.gates))
        elif not any(attempt.writes for attempt in live.attempts.values()):
            _start(live, "branch", files.fork_or_merge)
    if state.holds and scheduler.registry.repair and repair.next_hold(state, scheduler.limits.proposals):
        _start(live, "repair", _repair)
    if progress.unreported(state):
        _start(live, "report", family.report)


def _start(live: LiveRun, key: object, chore: Chore) -> None:
    if key in live.chores:
        return
    live.chores[key] = None

    async def job(scope: anyio.CancelScope) -> bool:
        live.chores[key], calls = scope, Calls(live.scheduler.world)
        try:
            await chore(live, calls)
        except Displaced:
            pass
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            if live.address is not None and not scope.cancel_called:
                live.address.crash(error)  # so that a chore that keeps failing stalls its run, and says why
        finally:
            live.scheduler.lingering.update(calls.threads)
            del live.chores[key]
            live.scheduler.tidy(live)
            live.nudge()
        return True

    live.scheduler.system.submit(job)


async def _repair(live: LiveRun, calls: Calls) -> None:
    scheduler = live.scheduler

    def look(state: State) -> tuple[str, int, repair.Failure] | None:
        hold = repair.next_hold(state, scheduler.limits.proposals)
        return (hold.node.id, state.proposals, repair.failure(state, hold)) if hold else None

    found, repairer = await live.request(look), scheduler.registry.repair
    if found is None or repairer is None:
        return
    id, proposals, failure = found
    if scheduler.world.substitute is not None:
        repairer = scheduler.world.substitute("repairer", "repairer", live.id, id, repairer)
    proposal: Any
    try:
        answer = await calls.call(repairer, failure)
        proposal = None if answer is None else encode_document(answer, scheduler.limits)
    except InvalidGraph as error:
        proposal = error.problems
    except (Exception, SystemExit) as error:
        logger.warning("the repairer raised %s on node %r of run %r", type(error).__name__, id, live.id)
        proposal = [Problem("repairer_error", "", str(error_of(error)))]

    def decide(state: State) -> None:
        # If the graph has changed meanwhile, the repairer is asked again, and this answer is not counted.
        if id in state.holds and (state.proposals, state.generation) == (proposals, failure.generation):
            repair.propose(state, id, proposal, scheduler.catalogue)

    await live.request(decide)
