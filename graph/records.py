"""Decisions on what a running body asks to record. Each may be asked twice, and then changes nothing."""

from collections.abc import Mapping
from typing import cast

from perdure.graph import facts as f
from perdure.graph.errors import quote
from perdure.graph.fold import record
from perdure.graph.state import Effect, Node, State, Step, Wait
from perdure.graph.values import Ref


def stored_step(known: object, digest: str) -> Ref | None:
    return known.result if isinstance(known, Step) and known.digest == digest else None


def step(state: State, node: Node, fact: f.Stepped) -> None:
    if stored_step(node.open_work().records.get(fact.key), fact.digest) is None:
        record(state, fact)


def wait(state: State, node: Node, fact: f.Asked | f.Slept) -> Wait:
    """The question or timer under this key, made anew unless it has the same arguments."""
    records = node.open_work().records
    if not isinstance(known := records.get(fact.key), Wait) or known.digest != fact.digest:
        if isinstance(fact, f.Asked):
            fact.question = f"q{state.head + 1}"
        record(state, fact)
    return cast(Wait, records[fact.key])


def intend(state: State, node: Node, intent: f.Intended) -> Effect:
    """The effect under this key. Only if it is open, unchanged and of this claim may the body call it."""
    work = node.open_work()
    known = work.records.get(intent.key)
    if isinstance(known, Effect) and not known.performed:  # the arguments may have changed, and changed back
        earlier = (
            e for e in work.effects if (e.key, e.digest) == (intent.key, intent.digest) and e.performed
        )
        known = next(earlier, known)
    if isinstance(known, Effect):
        same = known.digest == intent.digest
        if known.claim == intent.claim and known.status == f.OPEN:
            return known
        same_attempt = known.attempt == intent.attempt
        if known.child is not None:  # a retry starts a failed child afresh only if that repeats nothing
            stands = known.status != f.VOID and (same_attempt or known.error is None or not known.harmless)
        else:
            stands = known.status == f.DONE or (
                same_attempt and known.by == "body" and known.status != f.OPEN
            )
        if same and stands:
            return known
        intent.changed = known.performed and not (same and known.idempotent and known in work.effects)
        # Each child's end wakes its parent, so an input that differs at every entry would never stop.
        intent.changed |= known.child is not None and known.status == f.DONE and same_attempt
    if intent.changed:
        intent.idempotent = intent.reconcilable = intent.undoable = False
        intent.child = None
    elif intent.child is not None:
        intent.child = f"{state.id[-200:]}/{state.created.uid[-8:]}-{state.head + 1}"
    record(state, intent)
    return cast(Effect, work.records[intent.key])


def settle(state: State, receipt: f.Settled, claim: int) -> None:
    """What the body saw of its call. That is knowledge even if the attempt has been displaced since."""
    effect = state.effects[receipt.effect]
    if effect.claim != claim or effect.status == f.DONE or effect.by == "undo":
        return
    if receipt.status == f.VOID and effect.recalled:
        receipt.status = f.RAISED
    if effect.status == f.OPEN or receipt.status == f.DONE:
        record(state, receipt)


def spend(state: State, node: str, token: str, amounts: Mapping[str, float]) -> str | None:
    """Charge the run's budget. Returns the reason if that would overrun it."""
    if (token := _unforfeited(state, token)) in state.tokens:
        return None
    for name, amount in amounts.items():
        spent, limit = state.spent.get(name, 0), state.budget.get(name)
        if limit is not None and amount > 0 and round(spent + amount, 9) > limit:
            return f"it needs {amount:.10g} {quote(name)}, and {spent:.10g} of {limit:.10g} are spent"
    record(state, f.Spent(node, token, dict(amounts)))
    return None


def forfeit(state: State, node: str, tokens: list[str]) -> None:
    """These charges stand, but no longer pay for the same call made again."""
    for token in tokens:
        if (token := _unforfeited(state, token)) in state.tokens:
            record(state, f.Spent(node, f"{token}-", {}))


def _unforfeited(state: State, token: str) -> str:
    while f"{token}-" in state.tokens:
        token += "+"
    return token


def child_moved(state: State, id: int, version: int, causes: list[f.Cause], ending: f.Settled | None) -> None:
    effect = state.effects[id]
    if effect.status != f.OPEN:
        return
    if ending is not None:
        ending.node, ending.key = effect.node, effect.key
        record(state, ending)
    elif version > effect.child_version:
        record(state, f.ChildMoved(effect.node, id, version, causes))
