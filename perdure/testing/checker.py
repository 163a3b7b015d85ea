"""Checks the stored facts of every run against the guarantees."""

import attrs
import msgspec

from perdure.graph import facts as f
from perdure.graph.errors import quote
from perdure.graph.values import Ref
from perdure.store.backend import Backend, RunInfo
from perdure.testing.scan import (
    DURABLE,
    EARLY_START,
    FENCED,
    LOST_NODE,
    ONE_ENDING,
    ONE_WRITER,
    SAME_STATE,
    SILENT_REPEAT,
    Execution,
    Scan,
    Violation,
    items_ruled_on,
    moved_items,
    scan_store,
)

__all__ = ["Violation", "check_store"]

_BY_A_GROUP = ("condition_false", "upstream_skipped", "upstream_failed", "bad_condition")


def check_store(backend: Backend) -> list[Violation]:
    """Every violation in an open store. It blocks, only reads, and can run while others write."""
    return scan_store(backend, _Check)


@attrs.define
class _Effect:
    intent: f.Intended
    status: str = f.OPEN

    @property
    def performed(self) -> bool:
        return self.status != f.VOID


class _Check(Scan):
    def __init__(self, backend: Backend, run: RunInfo) -> None:
        super().__init__(backend, run)
        self.owned = self.resting = False
        self.epoch = 0
        self.writer: tuple[str, int] | None = None
        self.effects: dict[int, _Effect] = {}
        self.keyed: dict[str, dict[str, _Effect]] = {}  # by node and key: what a new intent would repeat
        self.to_undo: dict[tuple[str, str], _Effect] = {}
        self.answered: set[str] = set()
        self.large: set[str] = set()
        self.item_values: dict[str, str] = {}

    def look(self, fact: f.Fact) -> None:
        if not isinstance(fact, f.Spent | f.Reported):
            self.resting = self.at_rest(fact)
        match fact:
            case f.Claimed():
                self._claimed(fact)
            case f.Ended():
                self._ended(fact)
            case f.Intended():
                self._intended(fact)
            case f.Settled():
                self._settled(fact)
            case f.Late():
                if fact.node in self.nodes and self.nodes[fact.node].claim == fact.claim:
                    self.report(
                        LOST_NODE, f"the result of {quote(fact.node)} is set aside under a good claim"
                    )
            case f.Checkpointed():
                pass  # what a displaced body left in the workspace is recorded too
            case f.Expanded():
                self._fence(fact.node, fact.claim, fact)
                for id in moved_items(self.item_values, fact):
                    self.keyed.pop(id, None)
            case f.OfAttempt():
                self._fence(fact.node, fact.claim, fact)
            case f.Answered():
                if fact.question in self.answered:
                    self.report(ONE_ENDING, f"question {fact.question} is answered a second time")
                self.answered.add(fact.question)
            case f.Patched():
                self._patched(fact)
            case f.Adopted():
                if fact.epoch <= self.epoch:
                    self.report(FENCED, f"an owner of epoch {fact.epoch} follows one of epoch {self.epoch}")
                self.owned, self.epoch = True, fact.epoch
            case f.Released():
                self.owned = False
            case f.Paused():
                if not fact.causes or not all(cause.remedy for cause in fact.causes):
                    self.report(LOST_NODE, "the run waits without saying what a person must do")
            case f.Finished():
                self._finished(fact)
        for value in msgspec.structs.astuple(fact):
            for ref in value if type(value) is list else value.values() if type(value) is dict else (value,):
                if type(ref) is Ref and ref.text is None and ref.digest not in self.large:
                    self.large.add(ref.digest)
                    self.backend.blobs([ref.digest])  # raises if the value is missing or altered

    def _fence(self, id: str, claim: int, fact: f.Fact) -> None:
        if claim != (standing := self.nodes[id].claim):
            self.report(
                FENCED, f"{quote(id)} is {f.kind_of(fact)} under claim {claim}, but claim {standing} stands"
            )

    def _claimed(self, fact: f.Claimed) -> None:
        node, name = self.nodes[fact.node], quote(fact.node)
        if node.ending is not None:
            self.report(ONE_ENDING, f"{name} is claimed, although it ended at fact {node.ending[0]}")
        if node.claim:
            self.report(FENCED, f"{name} is claimed while claim {node.claim} stands")
        if (fact.revision, fact.generation) != (self.revision, self.generation):
            active = f"revision {self.revision}, generation {self.generation}"
            self.report(FENCED, f"{name} is claimed for {fact.revision}, {fact.generation} during {active}")
        if self.frozen or self.finished or not self.owned:
            self.report(FENCED, f"{name} is claimed in a run that is frozen, ended or without an owner")
        if obstacle := self._obstacle(fact.node, node):
            self.report(EARLY_START, f"{name} is claimed, although {obstacle}")
        elif node.items is None and node.map is None:
            self._bindings(fact, node)
        if fact.writes:
            other = self.nodes.get(self.writer[0]) if self.writer else None
            if self.writer and other and other.claim == self.writer[1]:
                self.report(ONE_WRITER, f"{name} is claimed while {quote(self.writer[0])} is writing")
            self.writer = (fact.node, self.seq)

    def _obstacle(self, id: str, node: Execution) -> str | None:
        if node.items is not None:
            lacking = [item for item in node.items if not self._succeeded(item)]
            return f"its item {quote(lacking[0])} has not succeeded" if lacking else None
        for index, rule in enumerate(node.definition.rules):
            verdict, decided = self.judge(rule)[0], node.verdicts.get(index)
            if verdict not in ("TRUE", "UNRESOLVED"):
                return f"its {rule.name} group is {verdict or 'UNKNOWN'}"
            if decided is None or decided.verdict != "TRUE":
                return f"no TRUE verdict is recorded for its {rule.name} group"
        if not node.begun and id in self.tainted():
            return "an ancestor is under repair"
        if self.kind(node) == "finalize" and node.map is None:
            for other, execution in self.nodes.items():
                if execution.ending is None and other != id:
                    return f"it finalizes, and {quote(other)} has not ended"
        return None

    def _succeeded(self, id: str | None) -> bool:
        ending = self.nodes[id].ending if id in self.nodes else None
        return ending is not None and ending[1].state == "SUCCEEDED"

    def _bindings(self, fact: f.Claimed, node: Execution) -> None:
        due = {}
        for parameter, source in node.definition.inputs.items():
            producers = list(source.nodes)
            if source.form == "successes":
                producers = list(filter(self._succeeded, producers))
            for index, rule in enumerate(node.definition.rules if source.form == "first" else ()):
                if rule.name == "ANY_SUCCESS" and set(rule.parents) == set(source.nodes):
                    producers = [self.judge(rule)[1] or node.verdicts[index].parent or ""]
                    break
            if producers:
                due[parameter] = {id: (self.nodes[id].ending or (0,))[0] for id in producers}
        if fact.inputs != due:
            self.report(SAME_STATE, f"{quote(fact.node)} is bound to {fact.inputs}, and not to {due}")

    def _ended(self, fact: f.Ended) -> None:
        node, name = self.nodes[fact.node], quote(fact.node)
        if node.ending is not None:
            self.report(ONE_ENDING, f"{name} ends {fact.state}, having ended at fact {node.ending[0]}")
        self._fence(fact.node, fact.claim, fact)
        if fact.revision != self.revision:
            self.report(FENCED, f"{name} ends in revision {fact.revision} during revision {self.revision}")
        if fact.state == "SUCCEEDED" and (fact.result is None or not (fact.claim or fact.reason == "kept")):
            self.report(FENCED, f"{name} succeeds without a claim, or without a result")
        if fact.reason in _BY_A_GROUP:
            wanted = "BAD" if fact.reason == "bad_condition" else "FALSE"
            if all(self.judge(rule)[0] != wanted for rule in node.definition.rules):
                self.report(LOST_NODE, f"{name} is {fact.state}, although none of its groups is {wanted}")

    def _intended(self, fact: f.Intended) -> None:
        effect = self.effects[self.seq] = _Effect(fact)
        if fact.undoes is not None:
            return
        self._fence(fact.node, fact.claim, fact)
        keyed = self.keyed.setdefault(fact.node, {})
        earlier, what = keyed.get(fact.key), f"the effect {quote(fact.key)} of {quote(fact.node)}"
        if (owed := self.to_undo.pop((fact.node, fact.key), None)) and owed.performed:
            self.report(SILENT_REPEAT, f"{what} is called again before it has been undone")
        another_body = earlier is not None and fact.key == f.BODY and earlier.intent.tool != fact.tool
        if earlier is not None and earlier.performed and not fact.changed and not another_body:
            if earlier.status == f.DONE or not earlier.intent.idempotent:
                self.report(SILENT_REPEAT, f"{what} is called again, although it is {earlier.status}")
            else:  # a second call of the same effect, which one receipt settles
                earlier.status, effect = f.OPEN, earlier
                self.effects[self.seq] = earlier
        keyed[fact.key] = effect

    def _settled(self, fact: f.Settled) -> None:
        effect = self.effects[fact.effect]
        effect.status = f.VOID if fact.harmless else fact.status
        if effect.intent.undoes is not None and fact.status in (f.DONE, f.RAISED):
            self.effects[effect.intent.undoes].status = f.VOID

    def _patched(self, fact: f.Patched) -> None:
        if fact.revision != self.revision + 1 or self.frozen:
            self.report(FENCED, f"revision {fact.revision} follows revision {self.revision}, or a freeze")
        displaced = dict.fromkeys([*fact.removed, *fact.reset])
        for id in displaced:
            whole = self.nodes[id].map
            for child in [whole] if whole else self.children.get(id, ()) if self.nodes[id].ending else ():
                if child not in displaced and self.nodes[child].begun:
                    self.report(FENCED, f"{quote(child)} is kept, although {quote(id)} above it is not")
        for number in fact.refiled:
            self.effects[number].status = f.VOID
        if fact.effects in ("repeat", "compensate"):
            displaced |= dict.fromkeys(items_ruled_on(self.keyed, fact))
        for id in displaced:
            performed = {key: effect for key, effect in self.keyed.pop(id, {}).items() if effect.performed}
            if performed and fact.effects is None:
                self.report(SILENT_REPEAT, f"a patch displaces the effects of {quote(id)}, unasked")
            elif fact.effects == "compensate":
                self.to_undo.update({(id, key): effect for key, effect in performed.items()})
            elif fact.effects == "reuse":
                for heir in (id, *fact.heirs.get(id, ())):
                    self.keyed[heir] = {**performed, **self.keyed.get(heir, {})}

    def _finished(self, fact: f.Finished) -> None:
        if self.finished is not None:
            self.report(ONE_ENDING, f"the run ends {fact.state}, having ended {self.finished.state}")
        troubled = False
        for id, node in self.nodes.items():
            if node.ending is None:
                self.report(LOST_NODE, f"the run ends {fact.state}, and {quote(id)} has not ended")
                continue
            ending = node.ending[1]
            broken = ending.state in ("FAILED", "CANCELLED") or ending.reason == "skipped"
            troubled |= broken
            excused = node.map or node.definition.optional or self.kind(node) == "explore"
            if broken and fact.state == "SUCCEEDED" and not excused and not self.children.get(id):
                self.report(LOST_NODE, f"the run succeeds, and nothing forgives {quote(id)}")
        if fact.state == "FAILED" and not troubled:
            self.report(SAME_STATE, "the run fails, although no node is broken")

    def conclude(self) -> None:
        header = self.backend.headers([self.run.id]).get(self.run.id)
        if not self.seq:
            self.report(DURABLE, "the run has no facts")
        elif header is not None and not self.backend.commits(self.run.uid, self.seq, 1):
            possible = (self.finished.state,) if self.finished else ("RUNNING", "WAITING")
            if header.state not in possible:
                self.report(SAME_STATE, f"the run is listed as {header.state}, and its facts say otherwise")
            awaits_child = any(e.intent.child and e.status == f.OPEN for e in self.effects.values())
            if header.state == "RUNNING" and header.wake_at is None and not header.wants and not awaits_child:
                self.report(LOST_NODE, "the run is RUNNING, and nothing will ever wake it")
        for id, node in self.pending() if self.resting else ():
            verdicts = [self.judge(rule)[0] for rule in node.definition.rules]
            if "FALSE" in verdicts or (set(verdicts) <= {"TRUE"} and not self.may_be_held_back(node)):
                self.report(LOST_NODE, f"the run rests, although the groups of {quote(id)} are decided")
