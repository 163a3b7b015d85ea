"""Random graphs, outcomes and finishing orders, against the naive evaluator."""

import contextlib
import json
import random
from collections import Counter

import anyio
import pytest
import spine_oracle as oracle
from spine_oracle import End

import perdure
from perdure.graph import commands, facts, progress, repair, scheduling
from perdure.graph.fold import apply, record
from perdure.graph.groups import Tally, undecided
from perdure.graph.limits import DEFAULT_LIMITS
from perdure.graph.plan import Spec
from perdure.graph.state import State
from perdure.graph.states import ENDED, NodeState
from perdure.graph.validation import validate
from perdure.graph.values import encode, refer
from perdure.graph.verdict import unforgiven

SPECS = {"work": Spec(any_parameters=True)}
STATES = ["SUCCEEDED", "FAILED", "SKIPPED", "CANCELLED"]
IMPOSED = ("skipped", "cancel_rest", "fail_fast")


def some(chance, items, most=3):
    return chance.sample(items, chance.randint(1, min(most, len(items))))


def random_condition(chance, ids, depth=2):
    form = chance.choice(["op", "op", "state", "state", "reason", *["not", "all", "any", "of"] * bool(depth)])
    if form == "not":
        return {"not": random_condition(chance, ids, depth - 1)}
    if form in ("all", "any", "of"):
        parts = [random_condition(chance, ids, depth - 1) for _ in range(chance.randint(1, 3))]
        return {form: parts, **({"at_least": chance.randint(1, len(parts))} if form == "of" else {})}
    if form == "op":
        op, path = chance.choice([*oracle.COMPARE]), "n" if chance.random() < 0.9 else "missing"
        return {"node": chance.choice(ids), "path": path, "op": op, "value": [0, 2] if op == "in" else 1}
    among = STATES if form == "state" else ["upstream_failed", "condition_false", "error", "skipped"]
    return {"node": chance.choice(ids), form: some(chance, among, 2)}


def random_group(chance, ids):
    rule = chance.choice(["ALL_SUCCESS", "ALL_TERMINAL", *["ANY_SUCCESS", "PREDICATE"] * 2, "bare"])
    if rule == "PREDICATE":
        return {"rule": rule, "when": random_condition(chance, ids)}
    options = {"cancel_rest": True} if rule == "ANY_SUCCESS" and chance.random() < 0.3 else {}
    return chance.choice(ids) if rule == "bare" else {"rule": rule, "nodes": some(chance, ids), **options}


def random_bodies(chance, document, failure_rate):
    return {
        node["id"]: End("FAILED", "error")
        if chance.random() < failure_rate
        else End("SUCCEEDED", None, {"n": chance.randrange(3)})
        for node in document["nodes"]
    }


def random_document(chance):
    nodes, ids = [], []
    for index in range(chance.randint(2, 7)):
        count = chance.choice([0, 1, 1, 1, 2]) if ids else 0
        node = {
            "id": f"n{index}",
            "action": "work",
            "after": [random_group(chance, ids) for _ in range(count)],
        }
        if ids and chance.random() < 0.15:
            node["inputs"] = {
                "x": {chance.choice(["all", "first", "successes", "outcomes"]): some(chance, ids)}
            }
        node["optional"], node["on_false"] = chance.random() < 0.25, chance.choice(["skip"] * 9 + ["fail"])
        nodes.append(node)
        ids.append(node["id"])
    if chance.random() < 0.6:  # without a last alternative, little is ever forgiven
        last = {"rule": "ANY_SUCCESS", "nodes": [*some(chance, ids, 7), "spare"]}
        nodes += [{"id": "spare", "action": "work"}, {"id": "last", "action": "work", "after": [last]}]
    chance.shuffle(nodes)
    return {"id": "g", "nodes": nodes, "fail_fast": chance.random() < 0.4}


def check_history(document, bodies, history, chance):
    """Each claim and ending must follow from what came before it, and the end must be the evaluator's."""
    nodes, ends, claimed = {node["id"]: node for node in document["nodes"]}, {}, set()
    for fact in history:
        id = fact.get("node")
        if fact["kind"] == "claimed":
            assert (oracle.due(nodes[id], ends), id in claimed or id in ends) == ("run", False), id
            claimed.add(id)
            if "first" in (source := nodes[id].get("inputs", {}).get("x", {})):
                winners = [id for id in ends if id in source["first"] and ends[id].state == "SUCCEEDED"]
                assert list(fact["inputs"]["x"]) == winners[:1]
        elif fact["kind"] == "ended":
            assert id not in ends
            end = End(str(fact["state"]), fact["reason"], fact["result"])
            if end.reason == "cancel_rest":
                check_loser(document, id, ends)
            elif end.reason == "fail_fast":
                check_hopeless(document, ends, chance)
            elif id not in claimed and end.reason != "skipped":
                assert oracle.due(nodes[id], ends) == end.state, id
                check_blame(nodes[id], end.reason, fact["parent"], ends)
            ends[id] = end
    imposed = {id: end for id, end in ends.items() if end.reason in IMPOSED}
    assert ends == oracle.final_ends(document, bodies, imposed, {id: end.reason for id, end in ends.items()})
    [finished] = [fact for fact in history if fact["kind"] == "finished"]
    broken = oracle.unforgiven(document, ends)
    assert (finished["state"], set(finished["broken"])) == ("FAILED" if broken else "SUCCEEDED", broken)
    return ends, broken


def check_blame(node, reason, parent, ends):
    if reason != "bad_condition":
        false = [group for group in oracle.groups(node) if oracle.decide(group, ends) == "FALSE"]
        assert any(parent in oracle.parents(group) for group in false)
    if reason.startswith("upstream"):
        failed = ends[parent].state in ("FAILED", "CANCELLED") or ends[parent].reason == "upstream_failed"
        assert ends[parent].state != "SUCCEEDED"
        assert reason == ("upstream_failed" if failed else "upstream_skipped")


def dependants(document, id):
    return [(n, g) for n in document["nodes"] for g in oracle.groups(n) if id in oracle.parents(g)]


def check_loser(document, id, ends):
    groups = [group for _, group in dependants(document, id)]
    assert any(group.get("cancel_rest") for group in groups)
    assert all(group["rule"] == "ANY_SUCCESS" and oracle.decide(group, ends) == "TRUE" for group in groups)


def check_hopeless(document, ends, chance):
    """fail_fast may act only if the run would fail however its other nodes came out."""
    assert document["fail_fast"]
    if not any(end.reason == "fail_fast" for end in ends.values()):
        for failure_rate in (0, 0, 0.3, 0.6):
            bodies = random_bodies(chance, document, failure_rate)
            assert oracle.unforgiven(document, oracle.final_ends(document, bodies, ends, {}))


def check_nothing_is_overdue(document, state):
    ends = {
        id: End(node.state, node.reason, node.result and json.loads(node.result.text))
        for id, node in state.nodes.items()
        if node.state in ENDED
    }
    for node in document["nodes"]:
        id, live = node["id"], state.nodes[node["id"]]
        if live.state == "PENDING":
            assert oracle.due(node, ends) == (None if live.undecided else "run"), id
        below = dependants(document, id)
        if id not in ends and len(below) == 1 and below[0][1].get("cancel_rest"):
            assert oracle.decide(below[0][1], ends) != "TRUE" or below[0][0]["id"] in ends, id
        if document["fail_fast"] and live.state == "FAILED" and not node.get("optional"):
            assert any(group["rule"] != "ALL_TERMINAL" for _, group in below) or not state.unended


def settle(state, chance):
    """What the run and group actors do between two commits, with the groups in any order."""
    while True:
        while state.changed or state.unjudged:
            if state.unjudged:
                repair.judge(state, False)
            changed, state.changed = state.changed, []
            for node in changed:
                scheduling.advance(state, node)
        groups = [group for node in state.nodes.values() for group in node.groups if undecided(state, group)]
        verdicts = [verdict for group in groups if (verdict := Tally(state, group).verdict())]
        if not verdicts:
            return
        for verdict in some(chance, verdicts):
            record(state, verdict)


def drive(document, bodies, chance):
    state, blobs = State("r"), {}
    graph = refer(encode(document), blobs)
    state.documents[graph.digest] = validate(encode(document), DEFAULT_LIMITS, SPECS)
    record(state, facts.Created("uid", graph, refer(b"null", blobs), SPECS, facts.POLICY_VERSION))
    while settle(state, chance) or state.unended:
        check_nothing_is_overdue(document, state)
        pending = [node for node in state.nodes.values() if node.state == "PENDING"]
        if pending and chance.random() < 0.03:
            commands.skip(state, chance.choice(pending).id)
            continue
        ready = [node for node in pending if not node.undecided]
        if ready and (not scheduling.running(state) or chance.random() < 0.7):
            for node in some(chance, ready):
                scheduling.claim(state, node, SPECS)
            continue
        for node in some(chance, scheduling.running(state), chance.choice([1, 3])):
            end = bodies[node.id]
            result = end.result and refer(encode(end.result), blobs)
            scheduling.end(state, node, NodeState(end.state), end.reason, result=result)
    progress.finish(state, False)
    return state


def check_seed(seed):
    chance = random.Random(seed)
    document = random_document(chance)
    bodies = random_bodies(chance, document, chance.choice([0.1, 0.3]))
    try:
        state = drive(document, bodies, chance)
        history = [
            perdure.Event(0, 0, facts.kind_of(f), None, None, f, {}).to_dict() for f in state.unsaved[1:]
        ]
        ends, broken = check_history(document, bodies, history, chance)
    except AssertionError as error:
        error.add_note(f"seed {seed}: {json.dumps(document)}\n{bodies}")
        raise
    again = State("r")
    again.documents = {state.created.graph.digest: state.plan}
    for fact in state.unsaved:
        apply(again, fact)
    assert {node.id for node in unforgiven(again)} == broken
    failed = {
        node["id"]
        for node in document["nodes"]
        if ends[node["id"]].state == "FAILED" and not node.get("optional")
    }
    return (
        {end.reason for end in ends.values()}
        | {str(state.status)}
        | ({"absorbed"} if failed - broken else set())
    )


@pytest.mark.parametrize(
    "seeds", [2000, pytest.param(30_000, marks=[pytest.mark.long, pytest.mark.timeout(0)])]
)
def test_the_core_agrees_with_the_naive_evaluator(seeds):
    seen = Counter(what for seed in range(seeds) for what in check_seed(seed))
    kinds = [*IMPOSED, "condition_false", "upstream_failed", "upstream_skipped", "bad_condition", "absorbed"]
    assert min(seen[kind] for kind in [*kinds, "SUCCEEDED", "FAILED"]) >= 20, seen


@pytest.mark.anyio
async def test_a_runtime_agrees_with_the_naive_evaluator(app, store, anyio_backend):
    chance, cases = random.Random(anyio_backend), {}

    @app.action
    async def work(ctx: perdure.Context, **inputs):
        await anyio.sleep(chance.choice([0, 0, 0.002, 0.01]))
        end = cases[ctx.run_id][ctx.node_id]
        if end.state == "FAILED":
            raise RuntimeError
        return end.result

    async def one_case(runtime, id):
        document = random_document(chance)
        cases[id] = random_bodies(chance, document, 0.2)
        run = await runtime.start(document, id=id)
        if chance.random() < 0.3:
            with contextlib.suppress(perdure.TooLate):
                await run.skip(chance.choice(document["nodes"])["id"])
        await run.wait()
        check_history(document, cases[id], [event.to_dict() async for event in run.events()], chance)

    async with perdure.Runtime(store, app, concurrency=40) as runtime:
        async with anyio.create_task_group() as tasks:
            for index in range(100):
                tasks.start_soon(one_case, runtime, str(index))
        figures = await runtime.metrics()
    assert not any(figures.get(name) for name in ("crashes", "projection_drift"))
