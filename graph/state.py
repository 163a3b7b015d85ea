"""What the facts of one run add up to. Only the fold changes these."""

from collections.abc import Callable
from typing import Any

import attrs
from attrs import Factory
from msgspec import Struct

from perdure.graph.errors import NotFound, quote, suggest
from perdure.graph.facts import BODY, OPEN, VOID, Cause, Created, Error, Fact, Proposed, Released
from perdure.graph.plan import Definition, Plan, Rule, Source, Spec
from perdure.graph.states import (
    NODE_MOVES,
    PENDING,
    RUN_ENDED,
    RUN_MOVES,
    BrokenInvariant,
    NodeState,
    RunState,
)
from perdure.graph.values import Blobs, Ref

UNDESCRIBED = Spec()


class Step(Struct):
    digest: str
    result: Ref
    wrote_at: int = 0  # the number of its fact, if it changed the workspace


class Wait(Struct, eq=False):
    """A timer or, if it has an id, a question."""

    node: str
    key: str
    digest: str
    until: float | None
    id: str | None = None
    prompt: str = ""
    schema: dict[str, Any] = {}
    answer: Ref | None = None
    elapsed: bool = False

    @property
    def over(self) -> bool:
        return self.elapsed or self.answer is not None


class Effect(Struct, eq=False):
    id: int
    node: str
    key: str
    digest: str
    tool: str
    arguments: list[Ref]
    keywords: dict[str, Ref]
    idempotent: bool
    reconcilable: bool
    undoable: bool
    changed: bool
    child: str | None
    undoes: int | None
    tree: str | None
    claim: int = 0
    attempt: int = 0
    status: str = OPEN
    by: str = "body"
    result: Ref | None = None
    error: Error | None = None
    files: bool | None = None  # whether it changed the workspace, where that is known
    harmless: bool = False
    recalled: bool = False  # called again while an earlier call was unsettled
    tried: bool = False  # reconciling settled nothing
    unproven: bool = False  # the call may still be under way on another host
    undo: "Effect | None" = None
    causes: list[Cause] = []  # why the child run waits
    child_version: int = 0

    @property
    def whole(self) -> bool:
        return self.key == BODY and self.child is None

    @property
    def performed(self) -> bool:
        """Whether it happened, or may have."""
        return self.status != VOID and not self.harmless

    @property
    def awaits_reconciling(self) -> bool:
        return self.status == OPEN and self.reconcilable and not self.tried


class Span(Struct):
    """A stretch of time in which one node alone wrote to the workspace."""

    claim: int
    since: int
    before: str
    branch: int | None
    after: str | None = None
    found: str | None = None


class Work(Struct):
    """What a node's bodies have recorded. Most nodes never need one."""

    records: dict[str, Step | Wait | Effect] = {}
    effects: list[Effect] = []
    spans: list[Span] = []
    keys: list[str] = []  # what it is suspended on
    chunks: int = 0  # emitted under the current claim
    cut_short: str | None = None  # how its last attempt was interrupted, until that has been reviewed
    final: bool = False  # it has no retry left
    failure: str | None = None  # the reason that it will end with, if so
    items: "list[tuple[str, Ref | None, Work]]" = []  # receipts of a map's earlier items, by id and value


class Group(Struct, eq=False):
    node: "Node"
    index: int
    rule: Rule
    verdict: str | None = None
    parent: str | None = None
    reason: str | None = None
    detail: str | None = None

    def __repr__(self) -> str:
        return f"Group({self.node.id!r}, {self.index})"


class Node(Struct, eq=False):
    id: str
    definition: Definition
    spec: Spec
    order: int
    revision: int  # in which this execution began
    dependants: list[Group] = []
    groups: tuple[Group, ...] = ()
    undecided: int = 0  # groups that are not TRUE
    state: NodeState = PENDING
    version: int = 0  # the number of the fact that last moved it
    claim: int = 0  # while RUNNING
    attempt: int = 0
    resuming: bool = False  # the next claim enters the same attempt again
    writes: bool = False
    failures: int = 0
    interruptions: int = 0
    until: float | None = None
    reason: str | None = None
    detail: str | None = None
    parent: str | None = None
    error: Error | None = None
    result: Ref | None = None
    result_version: int = 1
    held: bool = False  # a failure under repair: its dependants have not heard of it
    declined: bool = False
    taints: int = 0
    work: Work | None = None
    items: "list[Node] | None" = None
    items_left: int = 0
    map: "Node | None" = None
    item: Ref | None = None

    def __repr__(self) -> str:
        return f"Node({self.id!r}, {self.state})"

    @property
    def optional(self) -> bool:
        return self.definition.optional or self.spec.kind == "explore"

    def open_work(self) -> Work:
        if self.work is None:
            self.work = Work()
        return self.work

    def performed(self) -> list[Effect]:
        """Its effects, its own or inherited, that happened or may have."""
        if self.work is None:
            return []
        every = (*self.work.effects, *self.work.records.values())
        return list({effect: None for effect in every if isinstance(effect, Effect) and effect.performed})


class Hold(Struct):
    """A failure under repair, and the nodes that wait for it."""

    node: Node
    origin: Node
    tainted: list[Node]
    proposal: Proposed | None = None


class Branch(Struct):
    """A copy of the workspace on which a rerun works until it has been verified."""

    revision: int
    members: set[str]
    undo: list[Span]
    carry: int | None
    gates: set[str] = set()
    followers: set[str] = set()
    status: str = "forking"
    detail: str | None = None

    @property
    def active(self) -> bool:
        return self.status not in ("merged", "left")


@attrs.define(eq=False, repr=False)
class State:
    id: str
    created: Created = attrs.field(init=False)
    plan: Plan = attrs.field(init=False)  # as the run started
    head: int = 0  # the number of the last fact
    status: RunState = RunState.RUNNING
    revision: int = 1
    generation: int = 1
    owner: str | None = None
    epoch: int = 0
    asleep: Released | None = None
    quiet: bool = False  # paused or released, and nothing has happened since
    stalled: Error | None = None
    frozen: bool = False
    causes: list[Cause] = Factory(list)
    broken: list[str] = Factory(list)
    status_version: int = 1
    reported_version: int = 1

    nodes: dict[str, Node] = Factory(dict)
    output: Source | None = None
    actions: dict[str, Spec] = Factory(dict)
    unended: int = 0
    edges: int = 0
    troubles: dict[Node, None] = Factory(dict)  # failed, cancelled or skipped by hand
    finalizer: Node | None = None
    writer: Node | None = None  # holds the write lease
    entered: Node | None = None  # the writer, once it has the workspace too
    displaced: set[int] = Factory(set)  # claims that were taken away, and whose outcome has not come in

    effects: dict[int, Effect] = Factory(dict)
    loose: dict[Effect, None] = Factory(dict)  # open, with no body left to settle them
    undoing: list[Effect] = Factory(list)  # oldest first
    undo_revision: int = 0
    retired: dict[str, Work] = Factory(dict)  # receipts that stand, of nodes that are gone
    salts: dict[str, int] = Factory(dict)
    questions: dict[str, Wait] = Factory(dict)
    budget: dict[str, float] = Factory(dict)
    spent: dict[str, float] = Factory(dict)
    tokens: set[str] = Factory(set)
    holds: dict[str, Hold] = Factory(dict)
    proposals: int = 0
    branch: Branch | None = None

    # For whoever drives the run: what the fold has touched, and what it lacks.
    changed: list[Node] = Factory(list)
    unjudged: bool = False
    wanted: set[str] = Factory(set)  # large results that conditions read
    compared: Blobs = Factory(dict)
    documents: dict[str, Plan | bytes] = Factory(dict)  # given ahead of the facts that name them
    unsaved: list[Fact] = Factory(list)
    unsaved_blobs: Blobs = Factory(dict)
    midway: Callable[[], object] | None = None  # a fault point inside the fold

    @property
    def ended(self) -> bool:
        return self.status in RUN_ENDED

    def node(self, id: str) -> Node:
        if id not in self.nodes:
            raise NotFound(f"run {quote(self.id)} has no node {quote(id)}{suggest(id, self.nodes)}")
        return self.nodes[id]

    def running(self, id: str, claim: int) -> Node | None:
        """The node, if that claim on it still stands."""
        node = self.nodes.get(id)
        return node if node is not None and node.claim == claim else None

    def move(self, node: Node, to: NodeState, reason: str | None = None, detail: str | None = None) -> None:
        if to not in NODE_MOVES[node.state]:
            raise BrokenInvariant(f"run {quote(self.id)}, fact {self.head}: {node!r} cannot become {to}")
        node.state, node.reason, node.detail, node.version, node.claim = to, reason, detail, self.head, 0

    def become(self, status: RunState) -> None:
        if status is not self.status:
            if status not in RUN_MOVES[self.status]:
                raise BrokenInvariant(f"run {quote(self.id)}, fact {self.head}: {self.status} to {status}")
            self.status, self.status_version = status, self.head

    def stir(self) -> None:
        """Something has happened that may let a waiting run go on."""
        self.asleep, self.quiet = None, False
        if self.status is RunState.WAITING and self.stalled is None and not self.frozen:
            self.become(RunState.RUNNING)
            self.causes = []

    def add(self, definition: Definition, order: int) -> Node:
        spec = self.actions.get(definition.action, UNDESCRIBED)
        node = self.nodes[definition.id] = Node(definition.id, definition, spec, order, self.revision)
        self.unended += 1
        if spec.kind == "finalize":
            self.finalizer = node
        if self.retired:
            node.work = self.retired.pop(node.id, None)
        return node

    def link(self, node: Node) -> None:
        groups: list[Group] = []
        for rule in node.definition.rules:
            group = Group(node, len(groups), rule)
            groups.append(group)
            self.edges += len(rule.parents)
            for parent in rule.parents:
                self.nodes[parent].dependants.append(group)
            for parent in rule.compared:
                self.want(self.nodes[parent].result)
        node.groups, node.undecided = tuple(groups), len(groups)

    def want(self, result: Ref | None) -> None:
        if result is not None and result.text is None and result.digest not in self.compared:
            self.wanted.add(result.digest)

    def loosen(self, node: Node, children: bool = False) -> None:
        """The node's body is gone, so its open effects are left to recovery."""
        for effect in node.work.effects if node.work else ():
            if effect.status == OPEN and (children or effect.child is None):
                self.loose[effect] = None

    def descendants(self, *starts: Node) -> dict[Node, None]:
        found: dict[Node, None] = {}
        pending = list(starts)
        for node in pending:
            for child in [node.map] if node.map else [group.node for group in node.dependants]:
                if child not in found:
                    found[child] = None
                    pending.append(child)
        return found
