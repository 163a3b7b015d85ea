"""Multi-agent work as a durable DAG, inside your own process."""

from perdure.actors.action import Action, Retry
from perdure.actors.context import Context, SyncContext
from perdure.actors.workspace import Workspace
from perdure.app import App
from perdure.audit import Audit
from perdure.builder import Graph, all_of, at_least, first, outcomes, successes
from perdure.events import Event
from perdure.files import read_document
from perdure.graph.errors import (
    AlreadyExists,
    BadValue,
    CheckFailed,
    EffectsInTheWay,
    Frozen,
    InvalidGraph,
    NeedsRepair,
    NoOutput,
    NotFound,
    NotPerformed,
    OverBudget,
    PerdureError,
    Problem,
    QuestionExpired,
    RunCancelled,
    RunFailed,
    RunWaiting,
    StaleRevision,
    StoreError,
    StoreUnavailable,
    TooLate,
    UsageError,
    WorkspaceError,
)
from perdure.graph.limits import Limits
from perdure.graph.patches import Change
from perdure.graph.repair import Failure
from perdure.graph.states import NodeState, RunState
from perdure.handle import Run
from perdure.runtime import Client, Runtime, run
from perdure.snapshot import Snapshot
from perdure.upkeep import UnsoundStore

__all__ = [
    "Action",
    "AlreadyExists",
    "App",
    "Audit",
    "BadValue",
    "Change",
    "CheckFailed",
    "Client",
    "Context",
    "EffectsInTheWay",
    "Event",
    "Failure",
    "Frozen",
    "Graph",
    "InvalidGraph",
    "Limits",
    "NeedsRepair",
    "NoOutput",
    "NodeState",
    "NotFound",
    "NotPerformed",
    "OverBudget",
    "PerdureError",
    "Problem",
    "QuestionExpired",
    "Retry",
    "Run",
    "RunCancelled",
    "RunFailed",
    "RunState",
    "RunWaiting",
    "Runtime",
    "Snapshot",
    "StaleRevision",
    "StoreError",
    "StoreUnavailable",
    "SyncContext",
    "TooLate",
    "UnsoundStore",
    "UsageError",
    "Workspace",
    "WorkspaceError",
    "all_of",
    "at_least",
    "first",
    "outcomes",
    "read_document",
    "run",
    "successes",
]
