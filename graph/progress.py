"""The run as a whole: the work that is due besides bodies, its end, and its row in the list of runs."""

from msgspec import Struct

from perdure.graph import explain, repair
from perdure.graph import facts as f
from perdure.graph.fold import record
from perdure.graph.inputs import Bound, bind_output
from perdure.graph.state import Effect, State
from perdure.graph.states import ENDED, MIGRATION_REQUIRED, SKIPPED, SUCCEEDED, WAITING, RunState
from perdure.graph.verdict import unforgiven

WANTS_CODE = "!code"  # sorts before any path, which is the other thing that a run can want


class Outcome(Struct, omit_defaults=True):
    """What `result()` needs, so that it does not have to replay the run."""

    output: Bound | None = None
    message: str = ""


class Header(Struct, gc=False):
    """A projection that is saved with the facts. `wake_at` is when the run next needs an owner; 0 is now."""

    state: RunState
    owner: str | None
    wake_at: float | None
    wants: str | None = None
    holds: str | None = None  # the workspace that it has begun to write to
    outcome: Outcome | None = None


def header(state: State) -> Header:
    holds = state.created.workspace if state.writer is not None and state.writer is state.entered else None
    wants = state.asleep.wants if state.asleep else None
    return Header(state.status, state.owner, wake_at(state), wants, holds, _outcome(state))


def wake_at(state: State) -> float | None:
    if state.stalled is not None:
        return None
    if state.owner is not None:
        return 0.0
    if state.asleep is not None:
        return state.asleep.until
    return 0.0 if unfinished(state) else None


def unfinished(state: State) -> bool:
    """Whether an owner might find something to do."""
    return not state.frozen and (not state.ended or unreported(state) or bool(loose_ends(state)))


def _outcome(state: State) -> Outcome | None:
    if state.status is RunState.RUNNING:
        return None
    if state.status is RunState.SUCCEEDED:
        return Outcome(bind_output(state))
    if state.status is RunState.WAITING:
        return Outcome(message="; ".join(map(explain.for_log, explain.waiting(state)[:20])))
    return Outcome(message=explain.failure(state) if state.status is RunState.FAILED else "")


def unreported(state: State) -> bool:
    return state.created.parent is not None and state.reported_version < state.status_version


def loose_ends(state: State) -> list[Effect]:
    """Effects without a body that code can still settle: children to cancel, and calls to reconcile."""
    found = []
    for effect in state.loose:
        node = state.nodes.get(effect.node)
        alive = node is not None and node.state not in ENDED and node.work is not None
        kept = alive and node is not None and effect in node.open_work().effects
        if effect.child is not None:
            if not kept:
                found.append(effect)
        elif effect.awaits_reconciling and effect.undoes is None and not (kept and effect.idempotent):
            found.append(effect)
    return found


def next_undo(state: State) -> Effect | None:
    """The newest effect still to be compensated, unless it or its undo waits to be settled."""
    effect = state.undoing[-1] if state.undoing and not state.ended else None
    if effect is None or effect.status == f.OPEN:
        return None
    return None if effect.undo is not None and effect.undo.status == f.OPEN and effect.undo.tried else effect


def branch_due(state: State) -> str | None:
    """What the workspace branch needs now: "fork", "merge" or "leave"."""
    branch = state.branch
    if branch is None or state.ended or state.undoing:
        return None
    if branch.status == "forking":
        return "fork" if state.writer is None else None
    gates = [state.nodes[id] for id in branch.gates] if branch.status == "open" else None
    if gates is None or any(gate.state not in ENDED or gate.held for gate in gates):
        return None
    unneeded = ("condition_false", "upstream_skipped")
    if not all(
        gate.state is SUCCEEDED or (gate.state is SKIPPED and gate.reason in unneeded) for gate in gates
    ):
        return "leave"
    return "merge" if state.writer is None else None


def finish(state: State, repairing: bool) -> None:
    """End the run, if nothing at all is left."""
    if state.unended or state.ended or state.frozen:
        return
    if state.troubles and repairing:
        repair.judge(state, repairing)
    if state.holds or state.loose or state.undoing or (state.branch is not None and state.branch.active):
        return
    broken = [node.id for node in unforgiven(state)]
    record(state, f.Finished(RunState.FAILED if broken else RunState.SUCCEEDED, broken[:1000]))


def rest(state: State, most_proposals: int) -> f.Released:
    """For a run in which nothing is going on: say that it waits, if only a person can move it."""
    until, wants, moving = None, None, False
    for node in state.nodes.values():
        if node.state is MIGRATION_REQUIRED:
            wants = wants or WANTS_CODE
        elif node.state is WAITING and node.work is not None:
            awaited = [node.work.records[key] for key in node.work.keys] if node.resuming else []
            if node.until is not None:
                until = min(until or node.until, node.until)
                moving |= node.reason != "question" or any(getattr(wait, "id", 0) is None for wait in awaited)
            moving |= any(isinstance(child, Effect) and not child.causes for child in awaited)
            wants = state.created.workspace if node.reason == "workspace" else wants
    causes = [] if moving else explain.causes(state, most_proposals)
    if not moving and not causes:
        raise RuntimeError(f"run {state.id!r} has nothing to do and nothing to wait for")
    if causes and state.status is not RunState.WAITING:
        record(state, f.Paused(causes))
    return f.Released(until, wants)
