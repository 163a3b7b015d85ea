"""The fold, for what bodies record: steps, effects, questions, timers, spending and checkpoints."""

from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from perdure.graph import facts as f
from perdure.graph.state import Effect, Span, State, Step, Wait, Work


def suspension(work: Work) -> tuple[str, float | None]:
    """What a suspended node mainly waits for, and when its first timer or deadline is due."""
    waits = [wait for key in work.keys if isinstance(wait := work.records[key], Wait)]
    reason = (
        "question" if any(wait.id for wait in waits) else "timer" if len(waits) == len(work.keys) else "child"
    )
    return reason, min((wait.until for wait in waits if wait.until is not None), default=None)


def refiled_steps(work: Work) -> list[str]:
    """The steps whose files a restore takes back."""
    since = work.spans[-1].since
    return [key for key, step in work.records.items() if isinstance(step, Step) and step.wrote_at > since]


def _stepped(state: State, fact: f.Stepped) -> None:
    node = state.nodes[fact.node]
    node.open_work().records[fact.key] = Step(fact.digest, fact.result, state.head if fact.files else 0)
    node.interruptions = 0


def _intended(state: State, fact: f.Intended) -> None:
    if fact.undoes is not None:
        undone = state.effects[fact.undoes]
        undone.undo = effect = _intend(state, fact, undone.undo)
        state.loose[effect] = None
        return
    work = state.nodes[fact.node].open_work()
    previous = work.records.get(fact.key)
    effect = _intend(state, fact, previous if previous and previous in work.effects else None)
    if effect is not previous:
        work.records[fact.key] = effect
        work.effects.append(effect)


def _intend(state: State, fact: f.Intended, effect: object) -> Effect:
    if isinstance(effect, Effect) and effect.status in (f.OPEN, f.RAISED) and not fact.changed:
        effect.status, effect.recalled, effect.tried = f.OPEN, True, False
        effect.files = effect.files or None
        state.loose.pop(effect, None)
    else:
        effect = state.effects[state.head] = Effect(
            *(state.head, fact.node, fact.key, fact.digest, fact.tool, fact.arguments, fact.keywords),
            *(
                fact.idempotent,
                fact.reconcilable,
                fact.undoable,
                fact.changed,
                fact.child,
                fact.undoes,
                fact.tree,
            ),
        )
    effect.claim, effect.attempt = fact.claim, fact.attempt
    return effect


def _settled(state: State, fact: f.Settled) -> None:
    effect = state.effects[fact.effect]
    effect.tried = fact.status == f.OPEN and fact.by != "retry"
    effect.status, effect.by, effect.result = fact.status, fact.by, fact.result
    effect.error, effect.harmless, effect.causes = fact.error, fact.harmless, []
    # The body's own checkpoint is the closest; one taken in recovery has all that was written later, too.
    if effect.tree is not None and fact.tree is not None and (effect.files is None or fact.by == "body"):
        effect.files = fact.tree != effect.tree
    if fact.status == f.OPEN:
        state.loose[effect] = None
    else:
        state.loose.pop(effect, None)
    if effect.undoes is not None and fact.status in (f.DONE, f.RAISED):
        undone = state.effects[effect.undoes]
        undone.status, undone.by = f.VOID, "undo"
    while state.undoing and state.undoing[-1].status == f.VOID:
        state.undoing.pop()
    if (node := state.nodes.get(effect.node)) is not None:
        if fact.status == f.DONE:
            node.interruptions = 0
        if not node.claim:
            state.changed.append(node)


def _child_moved(state: State, fact: f.ChildMoved) -> None:
    effect = state.effects[fact.effect]
    effect.causes, effect.child_version = fact.causes, fact.version


def _asked(state: State, fact: f.Asked) -> None:
    question = Wait(fact.node, fact.key, fact.digest, fact.until, fact.question, fact.prompt, fact.schema)
    state.nodes[fact.node].open_work().records[fact.key] = state.questions[fact.question] = question


def _answered(state: State, fact: f.Answered) -> None:
    # A running body holds the old record, and must not see an answer that may yet fail to commit.
    question = state.questions[fact.question] = replace(state.questions[fact.question], answer=fact.value)
    state.nodes[fact.node].open_work().records[question.key] = question
    state.changed.append(state.nodes[fact.node])


def _slept(state: State, fact: f.Slept) -> None:
    state.nodes[fact.node].open_work().records[fact.key] = Wait(fact.node, fact.key, fact.digest, fact.until)


def _elapsed(state: State, fact: f.Elapsed) -> None:
    node = state.nodes[fact.node]
    node.until = None
    if fact.key is not None and isinstance(wait := node.open_work().records[fact.key], Wait):
        node.open_work().records[fact.key] = wait = replace(wait, elapsed=True)
        if wait.id is not None:
            state.questions[wait.id] = wait
    state.changed.append(node)


def _spent(state: State, fact: f.Spent) -> None:
    state.tokens.add(fact.token)
    for name, amount in fact.amounts.items():
        state.spent[name] = round(state.spent.get(name, 0) + amount, 9)


def _chunk(state: State, fact: f.Chunk) -> None:
    state.nodes[fact.node].open_work().chunks += 1


def _checkpointed(state: State, fact: f.Checkpointed) -> None:
    node = state.nodes[fact.node]
    work = node.open_work()
    span = work.spans[-1] if work.spans else None
    if fact.label == "before" and fact.tree is not None:
        state.entered = node
        # If others wrote between two entries of this body, a restore must not take their work back too.
        if (
            span is not None
            and (span.after or span.found) in (None, fact.tree)
            and span.branch == fact.branch
        ):
            span.claim, span.after, span.found = fact.claim, None, None
        else:
            work.spans.append(Span(fact.claim, state.head, fact.tree, fact.branch))
    elif span is not None and fact.label == "after":
        span.after = fact.tree
    elif span is not None and fact.label == "found":
        span.found = fact.tree or ""  # not knowing counts as a change
    elif span is not None and fact.label == "restored":
        span.after, span.found, node.reason = None, span.before, "resolved"
        work.keys = []
        for key in refiled_steps(work):
            del work.records[key]
    state.changed.append(node)


HANDLERS: dict[type[f.Fact], Callable[[State, Any], None]] = {
    f.Stepped: _stepped,
    f.Intended: _intended,
    f.Settled: _settled,
    f.ChildMoved: _child_moved,
    f.Asked: _asked,
    f.Answered: _answered,
    f.Slept: _slept,
    f.Elapsed: _elapsed,
    f.Spent: _spent,
    f.Chunk: _chunk,
    f.Checkpointed: _checkpointed,
}
