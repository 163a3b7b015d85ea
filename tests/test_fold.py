"""The pure core, fact by fact: the states that a live run passes through too quickly to be caught in."""

import pytest
from spine_stage import chain, graph, node, when

from perdure.graph import commands, explain, progress, records, scheduling
from perdure.graph import facts as f
from perdure.graph.fold import record
from perdure.graph.groups import Tally
from perdure.graph.plan import Spec
from perdure.graph.state import State
from perdure.graph.states import MIGRATION_REQUIRED, SUCCEEDED, BrokenInvariant, RunState
from perdure.graph.values import encode, refer

SPECS = {"work": Spec(), "edit": Spec(kind="execute"), "tidy": Spec(kind="finalize")}
NULL = refer(b"null", {})
CRASH = f.Error("RuntimeError", "poison")
WRITERS = graph(node("a", action="edit"), node("b", action="edit"))


def created(document, specs=SPECS):
    state = State("r")
    record(state, f.Created("uid", refer(encode(document), {}), NULL, specs, f.POLICY_VERSION))
    return state


def claimed(state, id):
    scheduling.claim(state, state.nodes[id], SPECS)
    return state.nodes[id]


def succeed(state, id, result=NULL):
    scheduling.end(state, claimed(state, id), SUCCEEDED, result=result)


def finished():
    state = created(chain(1))
    succeed(state, "n0")
    progress.finish(state, False)
    return state


def intend(state, node, **fields):
    return records.intend(
        state, node, f.Intended(node.id, node.claim, node.attempt, "key", "digest", "tool", **fields)
    )


# The run


def test_a_run_that_stalls_after_its_end_keeps_its_verdict():
    state = finished()
    record(state, f.Stalled(CRASH))
    assert state.status == "SUCCEEDED"
    commands.resume(state, {})
    assert (state.status, state.stalled) == ("SUCCEEDED", None)


def test_a_stalled_run_can_be_frozen_and_waits_until_both_are_lifted():
    state = created(chain(1))
    record(state, f.Stalled(CRASH))
    commands.freeze(state)
    commands.resume(state, {})
    assert [cause.code for cause in explain.waiting(state)] == ["frozen"]
    commands.thaw(state)
    assert state.status == "RUNNING"


def test_a_run_cannot_end_in_two_ways():
    with pytest.raises(BrokenInvariant, match="SUCCEEDED to FAILED"):
        record(finished(), f.Finished(RunState.FAILED))


def test_a_run_with_a_ready_node_is_never_put_to_rest():
    with pytest.raises(RuntimeError, match="nothing to wait for"):
        progress.rest(created(chain(1)), 3)


def test_actions_are_described_by_the_first_owner_that_has_them():
    state = created(graph(node("a"), node("end", action="tidy")), specs={})
    scheduling.adopt(state, "first", {"work": Spec(version="1")}, False)
    assert not scheduling.blocked(state, state.nodes["end"], False)
    scheduling.adopt(state, "second", {**SPECS, "work": Spec(version="2")}, False)
    assert state.nodes["a"].spec.version == "1"
    assert scheduling.blocked(state, state.nodes["end"], False)


# Groups


def test_a_condition_on_a_large_result_is_undecided_until_that_is_fetched():
    state, blobs = created(graph(node("a"), node("b", when({"node": "a", "op": "!=", "value": None})))), {}
    succeed(state, "a", refer(encode("x" * 2000), blobs))
    tally = Tally(state, state.nodes["b"].groups[0])
    assert (tally.verdict(), state.wanted) == (None, set(blobs))
    state.compared |= blobs
    tally.hear(state.nodes["a"])
    assert tally.verdict().verdict == "TRUE"


def test_printing_a_group_does_not_print_the_graph():
    assert repr(created(chain(3)).nodes["n0"].dependants) == "[Group('n1', 0)]"


# The write lease


def test_a_writer_that_needs_other_code_gives_up_the_lease():
    state = created(WRITERS)
    claimed(state, "a")
    assert scheduling.blocked(state, state.nodes["b"], True)
    record(state, f.Halted("a", MIGRATION_REQUIRED, "unfit_input", ""))
    assert not scheduling.blocked(state, state.nodes["b"], True)


def test_a_writer_that_wakes_with_an_effect_in_doubt_takes_the_lease_back():
    state = created(WRITERS)
    writer = claimed(state, "a")
    intend(state, writer)
    records.wait(state, writer, f.Slept("a", writer.claim, 1, "nap", "digest", 5.0))
    record(state, f.Suspended("a", writer.claim, 1, ["nap"]))
    assert not scheduling.blocked(state, state.nodes["b"], True)
    scheduling.ring(state, writer)
    scheduling.advance(state, writer)
    assert (writer.state, writer.reason) == ("NEEDS_RECOVERY", "effect_in_doubt")
    assert scheduling.blocked(state, state.nodes["b"], True)


# What bodies record


def test_an_idempotent_call_that_was_cut_off_does_not_hold_up_the_end():
    state = created(chain(1))
    body = claimed(state, "n0")
    effect = intend(state, body, idempotent=True)
    scheduling.end(state, body, SUCCEEDED, result=NULL)
    progress.finish(state, False)
    assert (state.status, effect.performed) == ("SUCCEEDED", True)


def test_a_second_call_that_did_not_happen_says_nothing_of_the_first():
    state = created(chain(1))
    body = claimed(state, "n0")
    effect = intend(state, body, idempotent=True)
    scheduling.interrupt(state, body, "crash")
    scheduling.advance(state, body)
    assert intend(state, claimed(state, "n0"), idempotent=True) is effect
    records.settle(state, f.Settled("n0", "key", effect.id, f.VOID), body.claim)
    assert (effect.status, effect.performed) == (f.RAISED, True)


def test_a_restore_takes_back_only_the_calls_that_happened():
    state = created(WRITERS)
    writer = claimed(state, "a")
    record(state, f.Checkpointed("a", writer.claim, 1, "before", "clean"))
    effect = intend(state, writer, tree="clean")
    scheduling.interrupt(state, writer, "crash")
    record(state, f.Checkpointed("a", 0, 1, "found", "changed"))
    scheduling.advance(state, writer)
    assert commands.refiled(writer) == [effect]
    commands.resolve(state, "a", "restore", None, 1, {"key": None})
    assert (effect.status, effect.by, writer.reason) == (f.VOID, "person", "restoring")


def test_a_charge_is_forfeited_once_however_often_that_is_asked():
    state = created(chain(1))
    records.spend(state, "n0", "token", {"tokens": 1})
    records.forfeit(state, "n0", ["token"])
    head = state.head
    records.forfeit(state, "n0", ["token"])
    assert state.head == head
    records.spend(state, "n0", "token", {"tokens": 1})
    assert state.spent == {"tokens": 2}
