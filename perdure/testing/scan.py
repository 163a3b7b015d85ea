"""A plain reading of stored facts, for the checker and for `shadow`.

It shares the format of facts and of graph documents with the scheduler, and none of its logic.
"""

import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import attrs

from perdure.graph import facts as f
from perdure.graph.document import Reader
from perdure.graph.errors import StoreError, StoreUnavailable, quote
from perdure.graph.limits import Limits
from perdure.graph.plan import Definition, Plan, Rule, Spec
from perdure.graph.values import Ref, decode
from perdure.store.backend import Backend, RunInfo
from perdure.testing import rules

EARLY_START = "no early start"
LOST_NODE = "no lost node"
ONE_ENDING = "one ending"
FENCED = "fenced"
SAME_STATE = "same history, same state"
SILENT_REPEAT = "no silent repeat"
ONE_WRITER = "one writer"
DURABLE = "acknowledged is durable"

PAGE = 1000
REMEMBERED_BYTES = 100_000
MOST_VIOLATIONS_PER_RUN = 100


@attrs.frozen
class Violation:
    guarantee: str
    run: str
    message: str

    def __str__(self) -> str:
        return f"{self.guarantee}: run {quote(self.run)}: {self.message}"


@attrs.define
class Execution:
    """One node, from the revision in which it began."""

    definition: Definition
    map: str | None = None
    items: list[str] | None = None
    verdicts: dict[int, f.Decided] = attrs.field(factory=dict)
    claim: int = 0  # the one that stands
    begun: bool = False
    parked: bool = False  # it waits for something other than its parents
    ending: tuple[int, f.Ended] | None = None
    bound: dict[str, dict[str, int]] | None = None


class Scan:
    """Follows one run. A subclass looks at each fact before it is noted, and at the run after the last."""

    def __init__(self, backend: Backend, run: RunInfo) -> None:
        self.backend, self.run = backend, run
        self.violations: list[Violation] = []
        self.seq = self.edges = 0
        self.revision = self.generation = 1
        self.nodes: dict[str, Execution] = {}
        self.children: dict[str, dict[str, None]] = {}
        self.specs: dict[str, Spec] = {}
        self.holds: dict[str, str] = {}  # a failure under repair: the node whose descendants wait
        self.finished: f.Finished | None = None
        self.frozen = self.stalled = self.unserved = self.branched = self.compensating = False
        self._tainted: set[str] | None = None

    def look(self, fact: f.Fact) -> None:
        raise NotImplementedError

    def conclude(self) -> None:
        raise NotImplementedError

    def report(self, guarantee: str, message: str) -> None:
        if len(self.violations) < MOST_VIOLATIONS_PER_RUN:
            self.violations.append(Violation(guarantee, self.run.id, f"at fact {self.seq}, {message}"))

    def follow(self) -> list[Violation]:
        try:
            while commits := self.backend.commits(self.run.uid, self.seq, PAGE):
                for seq, _, facts in commits:
                    if seq != self.seq + 1:
                        self.report(DURABLE, f"the history goes on with fact {seq}")
                        return self.violations
                    for fact in facts:
                        self.seq += 1
                        self.look(fact)
                        self._note(fact)
            self.conclude()
        except StoreUnavailable:
            raise
        except StoreError as error:
            self.report(DURABLE, str(error))
        except LookupError as error:
            self.report(FENCED, f"a fact names what revision {self.revision} does not have ({error})")
        # A run that was pruned while it was being read has lost nothing.
        return self.violations if not self.violations or self.backend.state(self.run.uid) else []

    def read(self, ref: Ref) -> Any:
        return decode(ref.text or self.backend.blobs([ref.digest])[ref.digest])

    def kind(self, node: Execution) -> str | None:
        spec = self.specs.get(node.definition.action)
        return spec.kind if spec else None

    def judge(self, rule: Rule) -> tuple[str | None, str | None]:
        endings = {id: ending for id in rule.parents if (ending := self.nodes[id].ending)}
        return rules.judge(rule, endings, self.read)

    def tainted(self) -> set[str]:
        if self._tainted is None:
            self._tainted, pending = set(), list(self.holds.values())
            for id in pending:
                whole = self.nodes[id].map
                fresh = {*([whole] if whole else self.children.get(id, ()))} - self._tainted
                self._tainted |= fresh
                pending.extend(fresh)
        return self._tainted

    def at_rest(self, fact: f.Fact) -> bool:
        """Whether, with this fact, the owner says that it has done all it can."""
        held_up = self.finished or self.frozen or self.stalled or self.unserved
        return isinstance(fact, f.Released) and fact.until != 0 and not held_up

    def pending(self) -> Iterator[tuple[str, Execution]]:
        """The nodes that only their parents, or the lack of a turn, keep from starting."""
        for id, node in self.nodes.items():
            if not (node.ending or node.claim or node.parked or (not node.begun and id in self.tainted())):
                yield id, node

    def may_be_held_back(self, node: Execution) -> bool:
        return self.branched or self.compensating or self.kind(node) in ("execute", "finalize")

    def _note(self, fact: f.Fact) -> None:
        match fact:
            case f.Claimed():
                node = self.nodes[fact.node]
                node.claim, node.begun, node.parked = self.seq, True, False
                node.bound = node.bound or fact.inputs
            case f.Ended():
                node = self.nodes[fact.node]
                node.claim, node.ending = 0, (self.seq, fact)
            case f.Decided():
                self.nodes[fact.node].verdicts[fact.group] = fact
            case f.Erred() | f.Interrupted() | f.Suspended() | f.Halted():
                node = self.nodes[fact.node]
                node.claim, node.parked = 0, True
            case f.Woken():
                self.nodes[fact.node].parked = False
            case f.Expanded():
                node = self.nodes[fact.node]
                node.claim, node.parked = 0, True
                node.items = [f"{fact.node}[{index}]" for index in range(len(fact.items))]
                for id in node.items:
                    self.nodes[id] = Execution(Definition(id, node.definition.action, {}, (), ()), fact.node)
            case f.Created():
                self.specs.update(fact.actions)
                self._define(fact.graph)
            case f.Described():
                self.specs.update(fact.actions)
            case f.Patched():
                self._patch(fact)
            case f.Tainted():
                self.holds[fact.node], self._tainted = fact.origin, None
            case f.Lifted():
                del self.holds[fact.node]
                self._tainted = None
            case f.Froze() | f.Thawed():
                self.frozen = isinstance(fact, f.Froze)
                self.generation += self.frozen
            case f.Stalled() | f.Resumed():
                self.stalled = isinstance(fact, f.Stalled)
            case f.Paused():
                self.unserved = any(cause.code == "unserved" for cause in fact.causes)
            case f.Adopted():
                self.unserved = False
            case f.Branched():
                self.branched = fact.status not in ("merged", "left")
            case f.Finished():
                self.finished, self.frozen, self.stalled = fact, False, False
                self.generation += fact.state == "CANCELLED"

    def _define(self, document: Ref) -> None:
        data = document.text or self.backend.blobs([document.digest])[document.digest]
        plan = _remembered_plan(data) if len(data) <= REMEMBERED_BYTES else _plan(data)
        for id, definition in plan.nodes.items():
            if id in self.nodes:
                self._unlink(id)
            node = self.nodes.setdefault(id, Execution(definition))
            node.definition, node.verdicts = definition, {}
            self.edges += len(definition.parents)
            for parent in definition.parents:
                self.children.setdefault(parent, {})[id] = None

    def _unlink(self, id: str) -> None:
        for parent in self.nodes[id].definition.parents:
            del self.children[parent][id]
            self.edges -= 1

    def _patch(self, fact: f.Patched) -> None:
        self.revision, self.generation, self.finished = fact.revision, self.generation + 1, None
        self.specs.update(fact.actions)
        self.branched |= bool(fact.branch)
        self.compensating |= fact.effects == "compensate"
        displaced = {*fact.removed, *fact.reset}
        self.holds = {id: origin for id, origin in self.holds.items() if displaced.isdisjoint((id, origin))}
        self._tainted = None
        for id in fact.removed:
            self._unlink(id)
            del self.nodes[id]
        for id in fact.reset:
            old = self.nodes[id]
            node = self.nodes[id] = Execution(old.definition, old.map)
            if old.items and old.items[0] in self.nodes:  # only some of its items run again
                node.items, node.begun, node.parked, node.bound = old.items, True, True, old.bound
        self._define(fact.nodes)
        for id in fact.reset:
            for child in map(self.nodes.__getitem__, self.children.get(id, ())):
                if not child.begun:
                    child.verdicts = {}


def _plan(data: str | bytes) -> Plan:
    return Reader(Limits(id_characters=sys.maxsize)).graph(decode(data))


_remembered_plan = functools.lru_cache(16)(_plan)  # many runs share a small graph


def moved_items(values: dict[str, str], fact: f.Expanded) -> list[str]:
    """Notes a map's items. Returns those that now stand for another value, whose effects are new ones."""
    fresh = {f"{fact.node}[{index}]": item.digest for index, item in enumerate(fact.items)}
    moved = [id for id, digest in fresh.items() if values.get(id, digest) != digest]
    values.update(fresh)
    return moved


def items_ruled_on(ids: Iterable[str], fact: f.Patched) -> list[str]:
    """The items, past or present, of the maps that a patch takes back whole."""
    maps = {*fact.removed, *fact.reset} - {id.rpartition("[")[0] for id in fact.reset}
    return [id for id in ids if id.rpartition("[")[0] in maps]


def scan_store(backend: Backend, scan: Callable[[Backend, RunInfo], Scan]) -> list[Violation]:
    violations, before = [], None
    while runs := backend.runs(None, before, PAGE):
        for run in runs:
            violations += scan(backend, run).follow()
        before = runs[-1].uid
    return violations
