"""The calls that can suspend a body: questions, timers, child runs and spending."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from perdure.actors.calls import storable
from perdure.actors.outcomes import Outcome, Stop
from perdure.actors.recorder import Call, Recorder
from perdure.graph import facts as f
from perdure.graph import records
from perdure.graph.errors import (
    BadValue,
    OverBudget,
    QuestionExpired,
    RunCancelled,
    RunFailed,
    UsageError,
    quote,
)
from perdure.graph.state import State, Wait
from perdure.graph.values import canonical, encode


def _suspendable(recorder: Recorder, call: Call, what: str) -> None:
    if not recorder.can_suspend(call):
        raise UsageError(
            f"ctx.{what} suspends, which an effect cannot do; set effect=False and write through ctx.effect"
        )


async def _suspend(recorder: Recorder, call: Call, keys: list[str], *why: str) -> Stop:
    attempt = recorder.attempt
    suspended = f.Suspended(attempt.node, attempt.claim, attempt.number, keys, *why)
    return await recorder.stop(call, Outcome(suspended=suspended))


def _until(recorder: Recorder, seconds: object) -> float:
    if not isinstance(seconds, int | float) or not math.isfinite(seconds):
        raise UsageError(f"expected a number of seconds, got {quote(seconds)}")
    return recorder.scheduler.world.now() + seconds


async def _wait(recorder: Recorder, call: Call, fact: f.Asked | f.Slept) -> Wait:
    known = (recorder.attempt.records or {}).get(fact.key)
    if isinstance(known, Wait) and known.digest == fact.digest and known.over:
        return known
    now: Wait = await recorder.attempt.request(lambda state, node: records.wait(state, node, fact))
    if not now.over:
        raise await _suspend(recorder, call, [fact.key])
    return now


async def ask(
    recorder: Recorder, within: Call | None, key: str, prompt: str, returns: Any, timeout: float | None
) -> Any:
    attempt, codec = recorder.attempt, recorder.registry.codecs.of(returns)
    if not isinstance(prompt, str):
        raise UsageError(f"the prompt of question {quote(key)} must be text")
    with recorder.calling(key, within) as call:
        _suspendable(recorder, call, "ask")
        until, schema, text = (
            None if timeout is None else _until(recorder, timeout),
            codec.schema(),
            storable(prompt),
        )
        while True:
            digest = recorder.digest(text, schema)
            asked = f.Asked(attempt.node, attempt.claim, attempt.number, key, digest, "", text, schema, until)
            question = await _wait(recorder, call, asked)
            if question.answer is None:
                raise QuestionExpired(f"nobody answered {question.id} in time")
            try:
                return await recorder.load(question.answer, codec)
            except BadValue as error:  # a validator can refuse what the schema let through
                key, text = (
                    f"{call.key} after {question.id}",
                    storable(f"{prompt}\n(Last answer refused: {error})"),
                )


async def sleep(recorder: Recorder, within: Call | None, key: str, seconds: float) -> None:
    attempt, until = recorder.attempt, _until(recorder, seconds)
    with recorder.calling(key, within) as call:
        _suspendable(recorder, call, "sleep")
        # The length is no part of the digest: "until noon" is a shorter time at each entry.
        await _wait(recorder, call, f.Slept(attempt.node, attempt.claim, attempt.number, key, "", until))


async def child(
    recorder: Recorder, within: Call | None, key: str, graph: Any, input: Any, returns: Any
) -> Any:
    attempt, engine = recorder.attempt, recorder.scheduler.engine
    if attempt.action.kind == "execute":
        raise UsageError("an execute action holds the write lease, so it cannot start a child run")
    codec = recorder.registry.codecs.of(returns)
    with recorder.calling(key, within, is_effect=True) as call:
        _suspendable(recorder, call, "child")
        request = await engine.starter.prepare(graph, input, attempt.created.capabilities)
        intent = recorder.intent(key, request.digest, "child run")
        intent.child, intent.idempotent = "", True
        effect = await recorder.intend(call, intent)
        if effect.status == f.OPEN and effect.child is not None:
            await engine.starter.start_child(
                request, effect.child, attempt.live.id, attempt.created, effect.id
            )
            raise await _suspend(recorder, call, [key])
        if effect.result is None:
            error = effect.error or f.Error("RunFailed", "the child run has no result")
            raise (RunCancelled if error.type == "RunCancelled" else RunFailed)(error.message)
        return await recorder.load(effect.result, codec)


async def spend(recorder: Recorder, within: Call | None, amounts: Mapping[str, float]) -> None:
    attempt = recorder.attempt
    check_amounts(amounts)
    with recorder.calling(None, within) as call:
        # A body that is entered again after a suspension makes the same calls, and must not pay twice.
        place = [within.key, within.digest] if within else None
        same = canonical([attempt.live.id, attempt.node, attempt.began, attempt.number, place, amounts])
        recorder.spends[same] += 1
        token = recorder.digest(same.decode(), recorder.spends[same])[:24]
        refusal = await _on_budget(recorder, lambda state: records.spend(state, attempt.node, token, amounts))
        if refusal is None and within is not None:
            within.spends.append(token)
        if refusal is not None:
            if not recorder.can_suspend(call):
                raise OverBudget(refusal)
            raise await _suspend(recorder, call, [], "budget", refusal)


async def forfeit(recorder: Recorder, step: Call) -> None:
    """A step that raised is called again at the next entry, and what it spends then is a new cost."""
    if step.spends:
        await _on_budget(recorder, lambda state: records.forfeit(state, recorder.attempt.node, step.spends))


async def _on_budget(recorder: Recorder, decide: Callable[[State], Any]) -> Any:
    """A family of runs shares the budget of its root."""
    if (root := recorder.attempt.created.root) is None:
        return await recorder.attempt.request(lambda state, _: decide(state))
    return await recorder.scheduler.engine.decide(root, decide, math.inf)


def check_amounts(amounts: Mapping[str, float]) -> dict[str, float]:
    if not isinstance(amounts, Mapping):
        raise UsageError('a budget maps names to amounts, such as {"tokens": 10000}')
    for name, amount in amounts.items():
        if isinstance(amount, bool) or not isinstance(amount, int | float) or not abs(amount) < 1e18:
            raise UsageError(f"the amount of {quote(name)} must be a finite number")
    encode(dict(amounts), path="budget")
    return dict(amounts)
