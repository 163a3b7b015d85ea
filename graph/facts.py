"""Facts: all that is ever stored about a run. Their names and fields are the store's format.

A fact's sequence number is its identity. `claim` is the number of a Claimed fact, and fences whatever
that attempt writes; `effect` is the number of an Intended fact.
"""

import re
from typing import Any

import msgspec
from msgspec import Struct

from perdure.graph.plan import Spec
from perdure.graph.states import NodeState, RunState
from perdure.graph.values import Ref

# The meaning of these facts and of the scheduling rules. A run is pinned to the version that started it.
POLICY_VERSION = 1

BODY = "(body)"  # the key of the effect that is a whole body

OPEN = "open"  # intended, and nobody knows more
DONE = "done"
RAISED = "raised"  # it may have happened, and nobody is waiting to find out
VOID = "void"  # it did not happen, or it was undone


class Error(Struct, frozen=True, omit_defaults=True):
    """An exception, as text."""

    type: str
    message: str
    traceback: str = ""
    module: str = ""

    def __str__(self) -> str:
        return f"{self.type}: {self.message}" if self.message else self.type


class Cause(Struct, frozen=True, omit_defaults=True):
    """Why a run is WAITING, and the command that would move it."""

    code: str
    message: str
    remedy: str
    node: str | None = None
    run: str | None = None  # set when the cause lies in a child run

    def __str__(self) -> str:
        return f"{self.message}; to go on: {self.remedy}"


def _snake_case(name: str) -> str:
    return re.sub(r"(?<!^)(?=[A-Z])", "_", name).lower()


class Fact(Struct, tag_field="kind", tag=_snake_case, omit_defaults=True, gc=False):
    pass


# The run


class Created(Fact):
    uid: str  # tells this run from an earlier, pruned one with the same id
    graph: Ref
    input: Ref
    actions: dict[str, Spec]
    policy_version: int
    capabilities: tuple[str, ...] | None = None
    budget: dict[str, float] = {}
    workspace: str | None = None
    checkpoints: str | None = None  # the folder of the private git directory
    app_version: str | None = None
    parent: tuple[str, int] | None = None  # the run and the effect that started this one
    root: str | None = None


class Described(Fact):
    """The actions of a run that was started before any runtime had described them."""

    actions: dict[str, Spec]


class Adopted(Fact):
    owner: str
    epoch: int
    unproven: bool = False  # the last owner's lease ran out, so its bodies may still be running


class Released(Fact):
    """The owner has nothing more to do, until a command, the time `until`, or what the run `wants`."""

    until: float | None = None
    wants: str | None = None  # "!code", or the path of a workspace


class Commanded(Fact):
    """Closes the facts of a person's command. The token makes sending the command again harmless."""

    command: str
    token: str


class Paused(Fact):
    causes: list[Cause]


class Stalled(Fact):
    """The run's actors spent their restart budget."""

    error: Error


class Resumed(Fact):
    budget: dict[str, float] = {}


class Froze(Fact):
    watermark: int


class Thawed(Fact):
    pass


class Finished(Fact):
    state: RunState
    broken: list[str] = []


class Reported(Fact):
    """The parent run has been told of the state as of this sequence number."""

    version: int


# Nodes


class Decided(Fact):
    node: str
    group: int
    verdict: str  # TRUE, FALSE, BAD (a faulty condition) or UNRESOLVED
    parent: str | None = None  # the winner, or the parent to blame
    reason: str | None = None
    detail: str | None = None


class Claimed(Fact):
    node: str
    inputs: dict[str, dict[str, int]] = {}  # parameter: producer: the number of its Ended fact
    attempt: int = 1
    revision: int = 1
    generation: int = 1
    writes: bool = False


class Ended(Fact):
    node: str
    state: NodeState
    result: Ref | None = None
    claim: int = 0
    attempt: int = 1
    revision: int = 1
    result_version: int = 1
    reason: str | None = None
    error: Error | None = None
    parent: str | None = None  # the node that this ending is blamed on


class OfAttempt(Fact):
    node: str
    claim: int
    attempt: int


class Late(OfAttempt):
    """The outcome of a displaced attempt. It is history, and satisfies nothing."""

    result: Ref | None = None
    error: Error | None = None


class Erred(OfAttempt):
    """A failed attempt that does not end its node yet: it has a retry left, or an effect to settle first."""

    reason: str
    error: Error
    final: bool = False
    until: float | None = None


class Interrupted(OfAttempt):
    cause: str  # crash, takeover, shutdown, freeze or effect


class Suspended(OfAttempt):
    keys: list[str] = []  # the questions, timers and children of which any one wakes it
    reason: str | None = None  # or else: budget, workspace
    detail: str | None = None


class Expanded(OfAttempt):
    items: list[Ref]


class Halted(Fact):
    node: str
    state: NodeState
    reason: str
    detail: str


class Resolved(Fact):
    node: str
    how: str  # resume or restore


class Woken(Fact):
    node: str


# What bodies record


class Stepped(OfAttempt):
    key: str
    digest: str
    result: Ref
    files: bool = False  # the workspace changed while it ran


class Intended(OfAttempt):
    key: str
    digest: str
    tool: str
    arguments: list[Ref] = []
    keywords: dict[str, Ref] = {}
    idempotent: bool = False
    reconcilable: bool = False
    undoable: bool = False
    changed: bool = False  # the key was used before with other arguments; nothing was called
    child: str | None = None
    undoes: int | None = None
    tree: str | None = None  # the workspace just before the call


class Settled(Fact):
    """What is now known of an effect. With status `done`, this is its receipt."""

    node: str
    key: str
    effect: int
    status: str
    by: str = "body"  # or reconcile, person, retry, restore, undo, child
    result: Ref | None = None
    error: Error | None = None
    tree: str | None = None  # the workspace just after
    harmless: bool = False  # a child run that performed no effect


class ChildMoved(Fact):
    node: str
    effect: int
    version: int  # of the child's state, since reports can overtake each other
    causes: list[Cause]  # empty while the child is running


class Asked(OfAttempt):
    key: str
    digest: str
    question: str
    prompt: str
    schema: dict[str, Any]
    until: float | None = None


class Answered(Fact):
    node: str
    question: str
    value: Ref


class Slept(OfAttempt):
    key: str
    digest: str
    until: float


class Elapsed(Fact):
    """A timer rang, a question's deadline passed or, with no key, a backoff ended."""

    node: str
    key: str | None = None


class Spent(Fact):
    node: str
    token: str
    amounts: dict[str, float]


class Chunk(OfAttempt):
    value: Ref


class Checkpointed(OfAttempt):
    label: str  # before, after, found (after an interruption) or restored
    tree: str | None  # for `restored`, the files as they were just before
    error: Error | None = None
    branch: int | None = None  # the revision that made the branch, unless this is the workspace itself


# Changes to the graph


class Patched(Fact):
    """A new revision. Only the change is stored."""

    revision: int
    reason: str
    nodes: Ref  # a graph document with the new and changed definitions, and the output
    actions: dict[str, Spec] = {}
    removed: list[str] = []
    reset: list[str] = []  # nodes that had started or ended, and begin a new execution
    heirs: dict[str, list[str]] = {}  # replaced node: those that stand in for it
    effects: str | None = None
    refiled: list[int] = []  # effects whose files are put back, and which are performed again
    branch: list[str] = []  # the nodes that work on a new branch of the workspace


class Tainted(Fact):
    node: str  # the failure
    origin: str  # the node whose descendants wait


class Lifted(Fact):
    node: str
    declined: bool = False


class Proposed(Fact):
    node: str
    patch: Ref | None
    problems: list[tuple[str, str, str]] = []
    needs_person: str | None = None


class Branched(Fact):
    status: str  # open, unforked (it could not be made), conflict, merged or left
    detail: str | None = None


AnyFact = (
    Created | Described | Adopted | Released | Commanded | Paused | Stalled | Resumed | Froze | Thawed
    | Finished | Reported | Decided | Claimed | Ended | Late | Erred | Interrupted | Suspended | Expanded
    | Halted | Resolved | Woken | Stepped | Intended | Settled | ChildMoved | Asked | Answered | Slept
    | Elapsed | Spent | Chunk | Checkpointed | Patched | Tainted | Lifted | Proposed | Branched
)  # fmt: skip

encode_facts = msgspec.json.Encoder().encode


def kind_of(fact: Fact) -> str:
    return str(fact.__struct_config__.tag)
