"""Bugs planted in the runtime, one at a time. The kit must find each among the random cases."""

import pytest
from chaos_workload import explore

from perdure.actors.attempt import Attempt
from perdure.actors.run import RunActor
from perdure.actors.scheduler import Scheduler
from perdure.graph import displacement, patches, records, scheduling
from perdure.graph.errors import StoreUnavailable
from perdure.graph.groups import Tally
from perdure.graph.state import State
from perdure.graph.values import decode, encode
from perdure.store.backend import Backend, Saving


def start_a_body_before_its_claim_commits(wrap):
    @wrap(Attempt, "__init__")
    def _(real, attempt, *arguments):
        real(attempt, *arguments)
        attempt.start()


def skip_the_generation_check(wrap):
    @wrap(patches, "patch")
    def _(real, state, data, *rest, **keywords):
        pair = {"base_revision": state.revision, "expected_generation": state.generation}
        return real(state, encode(decode(data) | pair), *rest, **keywords)


def let_a_displaced_attempt_write(wrap):
    wrap(State, "running")(lambda real, state, id, claim: state.nodes.get(id))


def count_a_duplicate_ending_twice(wrap):
    @wrap(Tally, "hear")
    def _(real, tally, parent):
        if parent.id in tally.heard:
            tally.heard[f"{parent.id} {len(tally.heard)}"] = tally.heard.pop(parent.id)
        real(tally, parent)


def drop_the_sweep(wrap):
    wrap(RunActor, "_arm_sweep")(
        lambda real, actor, seconds: (real(actor, seconds), actor._sweep_timer.cancel())
    )


def forget_receipts(wrap):
    @wrap(records, "intend")
    def _(real, state, node, intent):
        if (
            getattr(node.open_work().records.get(intent.key), "status", None) == "done"
            and intent.child is None
        ):
            del node.work.records[intent.key]
        return real(state, node, intent)


def drop_the_write_lease(wrap):
    wrap(Scheduler, "lane")(lambda real, scheduler, state, node: (scheduler.slots,))
    wrap(scheduling, "blocked")(lambda real, state, node, writes: real(state, node, False))


def take_a_failed_commit_for_saved(wrap):
    @wrap(Backend, "commit")
    def _(real, backend, appends):
        try:
            return real(backend, appends)
        except StoreUnavailable:
            return [Saving.SAVED] * len(appends)


def bind_the_last_success(wrap):
    @wrap(Tally, "verdict")
    def _(real, tally):
        verdict = real(tally)
        if verdict and verdict.verdict == "TRUE" and verdict.parent:
            succeeded = [node for node in tally.heard.values() if node.state == "SUCCEEDED"]
            verdict.parent = max(succeeded, key=lambda node: node.version).id
        return verdict


def keep_the_descendants_of_a_rollback(wrap):
    @wrap(displacement, "displaced")
    def _(real, state, draft, *rest):
        removed, reset = real(state, draft, *rest)
        return removed, reset[:1] if draft.rerun and not removed else reset


BUGS = {
    start_a_body_before_its_claim_commits: {"no early start"},
    skip_the_generation_check: {"fenced"},
    let_a_displaced_attempt_write: {"fenced", "no actor crashes by itself"},
    count_a_duplicate_ending_twice: {"no early start", "no lost node", "same history, same state"},
    drop_the_sweep: {"no lost node"},
    forget_receipts: {"no silent repeat"},
    drop_the_write_lease: {"one writer"},
    take_a_failed_commit_for_saved: {"no early start", "no silent repeat", "acknowledged is durable"},
    bind_the_last_success: {"same history, same state"},
    keep_the_descendants_of_a_rollback: {"fenced"},
}


SLOW_TO_FIND = (skip_the_generation_check, drop_the_write_lease)


@pytest.mark.parametrize(
    "plant",
    [pytest.param(plant, marks=[pytest.mark.long] * (plant in SLOW_TO_FIND)) for plant in BUGS],
    ids=lambda plant: plant.__name__,
)
def test_a_planted_bug_is_found(plant, monkeypatch):
    def wrap(owner, name):
        real = getattr(owner, name)
        return lambda bug: monkeypatch.setattr(owner, name, lambda *rest, **named: bug(real, *rest, **named))

    plant(wrap)
    reports = (explore(seed)[0] for seed in range(500))
    report = next((report for report in reports if report.violations), None)
    assert report is not None
    print(f"{plant.__name__}: {report.seed + 1} seeds; {str(report.violations[0])[:150]}")
    assert {violation.guarantee for violation in report.violations} & BUGS[plant]
    monkeypatch.undo()
    assert explore(report.seed)[0].violations == []
