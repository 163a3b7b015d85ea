"""The states of nodes and runs, and the one table of legal moves between them."""

from enum import StrEnum


class NodeState(StrEnum):
    PENDING = "PENDING"
    RUNNING = "RUNNING"
    WAITING = "WAITING"
    TAINTED = "TAINTED"
    NEEDS_RECOVERY = "NEEDS_RECOVERY"
    MIGRATION_REQUIRED = "MIGRATION_REQUIRED"
    SUCCEEDED = "SUCCEEDED"
    FAILED = "FAILED"
    SKIPPED = "SKIPPED"
    CANCELLED = "CANCELLED"


class RunState(StrEnum):
    RUNNING = "RUNNING"
    WAITING = "WAITING"
    SUCCEEDED = "SUCCEEDED"
    FAILED = "FAILED"
    CANCELLED = "CANCELLED"


PENDING = NodeState.PENDING
RUNNING = NodeState.RUNNING
WAITING = NodeState.WAITING
TAINTED = NodeState.TAINTED
NEEDS_RECOVERY = NodeState.NEEDS_RECOVERY
MIGRATION_REQUIRED = NodeState.MIGRATION_REQUIRED
SUCCEEDED = NodeState.SUCCEEDED
FAILED = NodeState.FAILED
SKIPPED = NodeState.SKIPPED
CANCELLED = NodeState.CANCELLED

ENDED = frozenset({SUCCEEDED, FAILED, SKIPPED, CANCELLED})
RUN_ENDED = frozenset({RunState.SUCCEEDED, RunState.FAILED, RunState.CANCELLED})

# Moves within one execution. A patch makes no move: it begins a new execution, at PENDING.
NODE_MOVES: dict[NodeState, dict[NodeState, str]] = {
    PENDING: {
        RUNNING: "claimed",
        TAINTED: "an ancestor is under repair",
        MIGRATION_REQUIRED: "its action is missing",
        WAITING: "it inherited an open effect",
        FAILED: "on_false, a bad condition or a missing capability",
        SKIPPED: "a group is FALSE, or by hand",
        CANCELLED: "cancelled",
    },
    RUNNING: {
        WAITING: "suspended, interrupted or due a retry",
        MIGRATION_REQUIRED: "an input no longer fits",
        SUCCEEDED: "returned",
        FAILED: "raised, with no retry left",
        CANCELLED: "cancelled",
    },
    WAITING: {
        PENDING: "woken",
        NEEDS_RECOVERY: "a write is in doubt, or a crash loop",
        FAILED: "no retry left, or a map item failed",
        SKIPPED: "by hand",
        CANCELLED: "cancelled",
    },
    TAINTED: {PENDING: "taint lifted", SKIPPED: "by hand", CANCELLED: "cancelled"},
    NEEDS_RECOVERY: {
        WAITING: "resume or restore",
        SUCCEEDED: "keep",
        SKIPPED: "by hand",
        CANCELLED: "cancelled",
    },
    MIGRATION_REQUIRED: {PENDING: "new code", SKIPPED: "by hand", CANCELLED: "cancelled"},
    SUCCEEDED: {},
    FAILED: {},
    SKIPPED: {},
    CANCELLED: {},
}

RUN_MOVES: dict[RunState, dict[RunState, str]] = {
    RunState.RUNNING: {
        RunState.WAITING: "only a person or a deploy can move it",
        RunState.SUCCEEDED: "nothing is left broken",
        RunState.FAILED: "a broken node is not forgiven",
        RunState.CANCELLED: "cancelled",
    },
    RunState.WAITING: {RunState.RUNNING: "a command, a deadline or a deploy"},
    RunState.SUCCEEDED: {RunState.RUNNING: "patch or rollback"},
    RunState.FAILED: {RunState.RUNNING: "patch or rollback"},
    RunState.CANCELLED: {RunState.RUNNING: "patch or rollback"},
}


class BrokenInvariant(RuntimeError):
    """A fact that the state cannot take. It means a bug, or a store changed by something else."""
