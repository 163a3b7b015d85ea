"""How an entry into a body ended, and the facts that say so. The policies of the kinds live here."""

from typing import TYPE_CHECKING, Any, cast

from msgspec import Struct

from perdure.actors.action import NO_FALLBACK, Action
from perdure.actors.calls import error_of, storable
from perdure.graph import facts as f
from perdure.graph import records, scheduling
from perdure.graph.errors import CheckFailed, NeedsRepair, NotPerformed, quote
from perdure.graph.fold import record
from perdure.graph.state import Node, State
from perdure.graph.states import FAILED, MIGRATION_REQUIRED, SUCCEEDED
from perdure.graph.validation import too_many
from perdure.graph.values import Blobs, Ref

if TYPE_CHECKING:
    from perdure.actors.attempt import Attempt

RETRIED = ("error", "timeout", "infrastructure", "checkpoint_failed")


class Outcome(Struct, gc=False):
    result: Ref | None = None
    reason: str | None = None
    error: f.Error | None = None
    blamed: str | None = None
    suspended: f.Suspended | None = None
    interrupted: str | None = None
    unfit: str | None = None
    items: list[Ref] | None = None
    blobs: Blobs = {}
    returned: bool = False  # the body ran to its end, by returning or by raising
    not_performed: bool = False
    body_effect: int | None = None
    checkpoint: f.Checkpointed | None = None


class Stop(BaseException):
    """Leaves a body for now. It is no Exception, so that `except Exception` lets it through."""

    def __init__(self, outcome: Outcome) -> None:
        super().__init__("Perdure is suspending this body; do not catch this")
        self.outcome = outcome


def failure(action: Action[..., Any], error: BaseException) -> Outcome:
    outcome = Outcome(error=error_of(error), returned=isinstance(error, Exception | SystemExit))
    outcome.not_performed = isinstance(error, NotPerformed)
    if isinstance(error, NeedsRepair):
        outcome.reason, outcome.blamed = "needs_repair", storable(str(error.node))
    elif isinstance(error, CheckFailed):
        outcome.reason = "check_failed"
    else:
        outcome.reason = "infrastructure" if action.kind == "verify" else "error"
    return outcome


def timeout(action: Action[..., Any]) -> Outcome:
    error = f.Error("TimeoutError", f"the body did not end within {action.timeout:g} seconds")
    return Outcome(reason="infrastructure" if action.kind == "verify" else "timeout", error=error)


def conclude(attempt: "Attempt", outcome: Outcome, state: State) -> None:
    """Offering an outcome twice changes nothing, since the first time ends the claim."""
    head = state.head
    if outcome.checkpoint is not None or outcome.body_effect is not None:
        _what_it_wrote(attempt, outcome, state)
    node = state.running(attempt.node, attempt.claim)
    if node is not None:
        _move_on(attempt, outcome, state, node)
    elif attempt.claim in state.displaced and (outcome.result or outcome.error):
        record(state, f.Late(attempt.node, attempt.claim, attempt.number, outcome.result, outcome.error))
        attempt.scheduler.counts["late_results"] += 1
    if outcome.blobs and state.head != head:
        state.unsaved_blobs.update(outcome.blobs)


def _what_it_wrote(attempt: "Attempt", outcome: Outcome, state: State) -> None:
    checkpoint, node = outcome.checkpoint, state.nodes.get(attempt.node)
    span = node.work.spans[-1] if node and node.work and node.work.spans else None
    if checkpoint is not None and span is not None and span.claim == attempt.claim and span.after is None:
        record(state, checkpoint)
    if outcome.body_effect is not None and outcome.returned:
        status = f.DONE if outcome.result else f.VOID if outcome.not_performed else f.RAISED
        tree = checkpoint.tree if checkpoint else None
        receipt = f.Settled(
            attempt.node, f.BODY, outcome.body_effect, status, "body", outcome.result, outcome.error, tree
        )
        records.settle(state, receipt, attempt.claim)


def _move_on(attempt: "Attempt", outcome: Outcome, state: State, node: Node) -> None:
    action, limits = attempt.action, attempt.scheduler.limits
    if outcome.result is not None:
        scheduling.end(state, node, SUCCEEDED, None, None, None, outcome.result, action.result_version)
    elif outcome.suspended is not None:
        record(state, outcome.suspended)
    elif outcome.interrupted is not None:
        scheduling.interrupt(state, node, outcome.interrupted)
    elif outcome.unfit is not None:
        record(state, f.Halted(node.id, MIGRATION_REQUIRED, "unfit_input", storable(outcome.unfit)))
    elif outcome.items is not None:
        if (count := len(state.nodes) + len(outcome.items)) > limits.nodes:
            error = f.Error("TooLarge", too_many(count, "nodes", limits).message)
            scheduling.end(state, node, FAILED, "too_large", error)
        else:
            record(state, f.Expanded(node.id, node.claim, node.attempt, outcome.items))
    else:
        _fail(attempt, outcome, cast(str, outcome.reason), cast(f.Error, outcome.error), state, node)


def _fail(
    attempt: "Attempt", outcome: Outcome, reason: str, error: f.Error, state: State, node: Node
) -> None:
    action, failures = attempt.action, node.failures + 1
    if outcome.blamed is not None:
        blamed = state.nodes.get(outcome.blamed)
        if blamed is not None and (node.map or node) in state.descendants(blamed):
            scheduling.end(state, node, FAILED, reason, error, blamed.id)
            return
        message = f"{error.message} (but {quote(outcome.blamed)} is no ancestor of this node)"
        reason, error = "error", f.Error(error.type, message, error.traceback, error.module)
    retry = reason in RETRIED and failures < action.retry.attempts
    if not retry and action.fallback is not NO_FALLBACK and attempt.for_each is None:
        fallback = attempt.store(action.signature.result.dump(action.fallback), outcome.blobs)
        scheduling.end(state, node, SUCCEEDED, "fallback", error, None, fallback, action.result_version)
        return
    seconds = action.retry.wait_seconds(failures, state.created.uid + node.id) if retry else 0
    scheduling.fail(
        state, node, reason, error, attempt.scheduler.world.now() + seconds if seconds else None, retry
    )
