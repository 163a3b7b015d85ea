"""No patch repeats a performed effect unasked: reuse, compensate and repeat."""

import anyio
import pytest
from patch_kit import Bench, add, facts, graph, node, patch, remove, replace, rerun, until, update

import perdure

pytestmark = pytest.mark.anyio


@pytest.fixture
def bench():
    return Bench()


@pytest.fixture
async def runtime(bench, store):
    async with perdure.Runtime(store, bench.app, grace_seconds=0) as runtime:
        yield runtime


def pay(id, what, *parents):
    return node(id, *parents, action="pay", inputs={"what": {"value": what}})


def pay_each(id, values):
    return node(id, action="pay", for_each={"what": {"value": list(values)}})


async def finished(runtime, *nodes):
    run = await runtime.start(graph(*nodes))
    await run.wait()
    return run


@pytest.mark.parametrize(
    "op", [rerun("a"), rerun("p"), remove("p"), replace("a", node("x")), update(pay("p", "tip", "a"))]
)
async def test_every_op_is_refused_and_names_the_effects(bench, runtime, op):
    run = await finished(runtime, node("a"), pay("p", "fee", "a"))
    assert (await patch(run, op, dry_run=True)).effects == [("p", "charge")]
    with pytest.raises(perdure.EffectsInTheWay, match='"charge" of "p"'):
        await patch(run, op)
    assert ((await run.snapshot()).revision, bench.log) == (1, ["fee"])


@pytest.mark.parametrize(
    ("effects", "log"),
    [("reuse", "a b c"), ("repeat", "a b c b c"), ("compensate", "a b c -c -b b c")],
)
async def test_the_three_answers(bench, runtime, effects, log):
    run = await finished(runtime, pay("a", "a"), pay("b", "b", "a"), pay("c", "c", "b"))
    change = await run.rollback("b", effects=effects)
    assert change.performed_again == ([] if effects == "reuse" else change.effects)
    assert (await run.wait()).state == "SUCCEEDED"
    assert bench.log == log.split()
    undos = [event.node for event in await facts(run, "intended") if event.data["undoes"]]
    assert undos == (["c", "b"] if effects == "compensate" else [])
    with pytest.raises(perdure.EffectsInTheWay):
        await run.rollback("b")


async def test_an_idempotency_key_is_new_only_when_the_effect_is_meant_to_happen_again(bench, runtime):
    @bench.app.action
    async def keyed(ctx: perdure.Context):
        await ctx.effect("charge", bench.charge, "fee")
        return ctx.idempotency_key("charge")

    run = await finished(runtime, node("p", action="keyed"))
    keys = [(await run.result())["p"]]
    for effects in ("reuse", "repeat", "reuse", "compensate"):
        await run.rollback("p", effects=effects)
        keys.append((await run.result())["p"])
    assert [keys.index(key) for key in keys] == [0, 0, 2, 2, 4]


async def test_an_effect_without_an_undo_cannot_be_compensated(bench, runtime):
    bench.app.action(name="whole", effect=True)(bench.work.function)
    run = await finished(runtime, pay("p", "fee"), node("w", "p", action="whole"))
    with pytest.raises(perdure.EffectsInTheWay, match="no undo") as refusal:
        await run.rollback("p", effects="compensate")
    assert (refusal.value.effects, bench.log) == ([("w", "(body)")], ["fee"])


async def test_a_whole_body_receipt_answers_only_for_its_own_action(bench, runtime):
    for name in ("one", "two"):
        bench.app.action(name=name, effect=True)(bench.work.function)
    run = await finished(runtime, node("w", action="one"))
    for action, result in [("two", "w2"), ("one", "w1"), ("two", "w2")]:
        await patch(run, update(node("w", action=action)), effects="reuse")
        assert await run.result() == {"w": result}


async def test_reuse_with_other_arguments_stops_for_a_person(bench, runtime):
    run = await finished(runtime, pay("p", "fee"))
    await patch(run, update(pay("p", "tip")), effects="reuse")
    assert (await run.wait()).nodes["p"].reason == "effect_changed"
    assert bench.log == ["fee"]


@pytest.mark.parametrize(
    "patches",
    [
        [[replace("p", pay("q", "fee"))]],
        [[replace("p", node("x"), pay("p", "fee", "x"))]],
        [[replace("p", node("x")), replace("x", pay("q", "fee"))]],
        [[replace("p", node("x"))], [replace("x", pay("q", "fee"))]],
        [[remove("p")], [add(pay("p", "fee"))]],
        [[remove("p"), add(pay("p", "fee"))]],
        [[replace("p", pay_each("m", ["fee"]))]],
    ],
)
async def test_receipts_pass_to_whatever_stands_in_for_their_node(bench, runtime, patches):
    run = await finished(runtime, node("a"), pay("p", "fee"))
    for ops in patches:
        await patch(run, *ops, effects="reuse")
        await run.wait()
    assert "fee#1" in str(await run.result())
    assert bench.log == ["fee"]


@pytest.mark.parametrize("id", ["m", "other"])
async def test_an_items_receipt_follows_its_value(bench, runtime, id):
    run = await finished(runtime, pay_each("m", "ab"))
    a, b = (await run.result())["m"]
    await patch(run, replace("m", pay_each(id, "xba"[::-1])), effects="reuse")
    assert await run.result() == {id: [a, b, "x#3"]}
    await patch(run, update(pay_each(id, "yxab")), effects="reuse")
    assert await run.result() == {id: ["y#4", "x#3", a, b]}
    await patch(run, update(pay_each(id, "b")), effects="reuse")
    assert await run.result() == {id: [b]}
    assert (await run.rollback(f"{id}[0]", effects="repeat")).effects == [("m[1]", "charge")]
    await run.wait()
    await patch(run, update(pay_each(id, "")), effects="compensate")
    await run.wait()
    assert bench.log[4:] == ["b", "-b", "-y", "-x", "-a"]


async def test_a_new_value_in_an_old_place_has_its_own_idempotency_key(bench, runtime):
    @bench.app.action
    async def keyed(ctx: perdure.Context, what):
        await ctx.effect("charge", bench.charge, what)
        return ctx.idempotency_key("charge")

    run = await finished(runtime, {**pay_each("m", "a"), "action": "keyed"})
    [used] = (await run.result())["m"]
    await patch(run, update({**pay_each("m", "xa"), "action": "keyed"}), effects="reuse")
    assert (await run.result())["m"][0] != used


@pytest.mark.parametrize(
    "patches",
    [
        [("a", "reuse"), ("ab", "repeat")],
        [("a", "reuse"), ("ab", "compensate")],
        [("b", "reuse"), ("bc", "reuse")],
    ],
    ids=["repeat", "compensate", "moved"],
)
async def test_a_place_that_was_empty_meanwhile_has_a_new_idempotency_key_too(bench, runtime, patches):
    @bench.app.action
    async def keyed(ctx: perdure.Context, what):
        await ctx.effect("charge", bench.charge, what)
        return ctx.idempotency_key("charge")

    run = await finished(runtime, {**pay_each("m", "ab"), "action": "keyed"})
    used = (await run.result())["m"][1]
    for values, effects in patches:
        await patch(run, update({**pay_each("m", values), "action": "keyed"}), effects=effects)
        keys = (await run.result())["m"]
    assert keys[1] != used
    assert await runtime.check() == []


@pytest.mark.parametrize(
    ("effects", "happened", "log"),
    [
        ("reuse", "receipt", "fee"),
        ("reuse", perdure.NotPerformed, "fee fee"),
        ("repeat", "receipt", "fee fee"),
        ("compensate", "receipt", "fee -fee fee"),
        ("compensate", perdure.NotPerformed, "fee fee"),
    ],
)
@pytest.mark.parametrize("shape", ["node", "item"])
async def test_an_effect_in_flight_goes_to_a_person(bench, runtime, effects, happened, log, shape):
    bench.hold("charge fee")
    run = await runtime.start(graph(pay("p", "fee") if shape == "node" else pay_each("p", ["fee"])))
    await bench.entered["charge fee"].wait()
    del bench.holds["charge fee"]
    with pytest.raises(perdure.EffectsInTheWay):
        await run.rollback("p")
    await run.rollback("p", effects=effects)
    [effect] = (await run.wait()).open_effects
    assert len(bench.log) == (2 if effects == "repeat" else 1)
    await run.resolve(effect.node, "resume", performed={"charge": happened})
    assert (await run.wait()).state == "SUCCEEDED"
    assert bench.log == log.split()


@pytest.mark.parametrize(("effects", "log"), [("reuse", "fee"), ("compensate", "fee -fee fee")])
async def test_a_call_that_finishes_after_the_patch_needs_no_person(bench, runtime, effects, log):
    @bench.app.action
    async def stubborn(ctx: perdure.Context):
        return await ctx.effect("charge", bench.charge, "fee")

    async def charge(what):  # like a thread, it cannot be cancelled
        with anyio.CancelScope(shield=True):
            return await original(what)

    original, bench.charge = bench.charge, bench.app.tool(name="slow", undo=bench.refund)(charge)
    bench.hold("charge fee")
    run = await runtime.start(graph(node("p", action="stubborn")))
    await bench.entered["charge fee"].wait()
    await run.rollback("p", effects=effects)
    await run.snapshot()
    bench.release("charge fee")
    assert ((await run.wait()).state, bench.log) == ("SUCCEEDED", log.split())


@pytest.mark.parametrize(("effects", "log"), [("reuse", "fee"), ("compensate", "fee -fee fee")])
async def test_an_effect_that_raised_may_have_happened(bench, runtime, effects, log):
    bench.failing.add("charge fee")
    run = await finished(runtime, pay("p", "fee"))
    bench.failing.clear()
    await run.rollback("p", effects=effects)
    assert ((await run.wait()).state, bench.log) == ("WAITING", ["fee"])
    await run.resolve("p", "resume", performed={"charge": "receipt"})
    assert ((await run.wait()).state, bench.log) == ("SUCCEEDED", log.split())


async def test_repeat_settles_the_doubt_that_a_node_was_halted_for(bench, runtime):
    bench.failing.add("charge fee")
    run = await finished(runtime, pay("p", "fee"))
    bench.failing.clear()
    await run.rollback("p", effects="reuse")
    await until(run, p="NEEDS_RECOVERY")
    await run.rollback("p", effects="repeat")
    assert await run.result() == {"p": "fee#2"}


async def test_a_clients_compensation_is_left_for_the_owner(bench, store):
    async with perdure.Runtime(store, bench.app) as runtime:
        id = (await finished(runtime, pay("p", "fee"), pay("q", "tip", "p"))).id
    async with perdure.Client(store) as client:
        for name in "qp":
            await (await client.get(id)).rollback(name, effects="compensate")
    assert bench.log == ["fee", "tip"]
    async with perdure.Runtime(store, bench.app) as runtime:
        await (await runtime.get(id)).result()
    assert bench.log == ["fee", "tip", "-tip", "-fee", "fee", "tip"]
