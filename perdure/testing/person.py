"""Stands in for the person whom a run waits for, as far as the truth is known."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from perdure.graph import facts as f
from perdure.graph.errors import (
    BadValue,
    EffectsInTheWay,
    Frozen,
    InvalidGraph,
    NotFound,
    NotPerformed,
    StaleRevision,
    StoreError,
    TooLate,
    UsageError,
    quote,
)
from perdure.graph.states import RUN_ENDED
from perdure.handle import Run
from perdure.snapshot import Question, Snapshot
from perdure.testing.scan import DURABLE, FENCED

if TYPE_CHECKING:
    from perdure.testing.simulation import Simulation

# What any command can meet when the run has moved on since the person looked.
OVERTAKEN = (TooLate, NotFound, UsageError, InvalidGraph, StaleRevision, EffectsInTheWay, Frozen)


def _proves(fact: f.Fact, name: str, arguments: tuple[Any, ...], recent: bool) -> bool:
    """A command that is already in force records nothing, so some are proved by a fact of any age."""
    match name, fact:
        case "answer", f.Answered(question=question):
            return bool(question == arguments[0])
        case "choose", f.Decided(node=node, parent=parent):
            return (node, parent) == arguments
        case "skip", f.Ended(node=node, reason="skipped"):
            return (node,) == arguments
        case "cancel", f.Finished(state="CANCELLED"):
            return True
    return recent and isinstance(fact, f.Commanded) and fact.command == name


class Person:
    def __init__(self, simulation: "Simulation", answers: Mapping[str, Any]) -> None:
        self._simulation, self._answers, self._dice = simulation, answers, simulation.dice
        self.unfinished = False  # there is something to come back to

    async def command(self, run: Run, name: str, *arguments: Any, **keywords: Any) -> bool:
        """Returns whether the command was taken."""
        simulation = self._simulation
        facts = simulation.ledger.facts[run.id]
        head, words = len(facts), " ".join([name, *map(quote, (run.id, *arguments, *keywords.values()))])
        simulation.note("person", words)
        try:
            change = await getattr(run, name)(*arguments, **keywords)
        except (*OVERTAKEN, StoreError) as error:
            simulation.note("person", f"{name} is refused: {type(error).__name__}: {quote(error)}")
            self.unfinished |= isinstance(error, StoreError)
            return False
        if name == "patch" and change.generation != arguments[0]["expected_generation"] + 1:
            simulation.violate(FENCED, run.id, "a patch that was written for an older generation is taken")
        if not any(_proves(fact, name, arguments, index >= head) for index, fact in enumerate(facts)):
            simulation.violate(DURABLE, run.id, f"the command {words} returned before it was stored")
        return True

    async def look(self) -> None:
        simulation, self.unfinished = self._simulation, False
        for id, header in list(simulation.ledger.headers.items()):
            if header.state not in RUN_ENDED:
                try:
                    run = await simulation.reach(id)
                    await self._attend(run, await simulation.observe(run))
                except StoreError:
                    self.unfinished = True

    async def _attend(self, run: Run, snapshot: Snapshot) -> None:
        causes, helped = [cause for cause in snapshot.waiting if cause.run is None], False
        if any(cause.code == "restart_budget" for cause in causes):
            await self.command(run, "resume")
            return
        for question in snapshot.questions:
            helped |= await self._answer(run, question)
        for choice in snapshot.choices:
            helped |= await self.command(run, "choose", choice.node, self._dice.choice(choice.among))
        halted = [id for id, node in snapshot.nodes.items() if node.state == "NEEDS_RECOVERY"]
        loose = [cause.node for cause in causes if cause.code == "open_effect" and cause.node]
        for node in dict.fromkeys([*halted, *loose]):
            if self._simulation.may_still_act(run.id, node):
                self.unfinished = True
            elif (performed := self._truth(run.id, node, node in halted)) is not None:
                helped |= await self.command(run, "resolve", node, "resume", performed=performed)
        causes = [cause for cause in causes if cause.code != "frozen"]
        if causes and not helped and not self.unfinished and self._dice.strikes("overrule"):
            self.unfinished |= not await self._overrule(run, snapshot, self._dice.choice(causes))

    async def _answer(self, run: Run, question: Question) -> bool:
        facts = reversed(self._simulation.ledger.facts[run.id])
        key = next(fact.key for fact in facts if isinstance(fact, f.Asked) and fact.question == question.id)
        if key not in self._answers:
            return False
        answer = self._answers[key]
        try:
            return await self.command(
                run, "answer", question.id, answer(question) if callable(answer) else answer
            )
        except BadValue as error:
            self._simulation.refuse(UsageError(f"answers[{quote(key)}] does not fit its question: {error}"))
            return False

    def _truth(self, run: str, node: str, halted: bool) -> dict[str, Any] | None:
        """What became of each open effect, or None if that is not certain."""
        said: dict[str, Any] = {}
        for deed in self._simulation.witness.deeds.get((run, node), ()):
            if deed.status != f.OPEN or (deed.happened is None and deed.intent.idempotent and halted):
                continue
            truth = deed.result if deed.happened else NotPerformed
            if (
                deed.happened is None
                or deed.intent.changed
                or said.setdefault(deed.intent.key, truth) is not truth
            ):
                return None
        return said

    async def _overrule(self, run: Run, snapshot: Snapshot, cause: f.Cause) -> bool:
        """Decide at random what only the run's real owner could."""
        dice, node = self._dice, cause.node
        effects = dice.choice(("reuse", "compensate", "repeat"))
        if cause.code == "budget":
            root = await self._simulation.reach(self._simulation.root)
            limits = (await self._simulation.observe(root)).budget
            return await self.command(root, "resume", {name: 2 * limit + 1 for name, limit in limits.items()})
        if cause.code in ("needs_recovery", "open_effect"):
            keys = [effect.key for effect in snapshot.open_effects if effect.node == node]
            how = dice.choice(("resume", "keep", "cancel"))
            performed = dict.fromkeys(keys if how == "resume" else (), NotPerformed)
            return await self.command(run, "resolve", node, how, performed=performed)
        if cause.code == "proposal" and (proposal := await run.proposal()):
            return await self.command(run, "patch", proposal, effects)
        if cause.code == "repair":
            again = dice.random() < 0.5
            return await (
                self.command(run, "resume") if again else self.command(run, "rollback", node, effects)
            )
        return await (self.command(run, "skip", node) if node else self.command(run, "cancel"))
