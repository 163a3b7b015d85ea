"""Random patches on random graphs at random moments, and junk in place of patches."""

import copy
import graphlib
import hashlib
import random
from collections import Counter

import anyio
import pytest
from patch_kit import add, document, graph, node, remove, replace, rerun, update

import perdure
from perdure.snapshot import capture
from perdure.store import history

pytestmark = pytest.mark.anyio


def make_app(rng, calls, charges):
    """Results depend on the inputs alone, so a patched run must end as a fresh one does."""
    app = perdure.App()

    async def charge(what):
        charges[what] += 1

    @app.action
    async def mix(ctx: perdure.Context, salt, seen=None, item=None):
        calls[ctx.node_id] += 1
        for _ in range(rng.randrange(40)):
            await anyio.lowlevel.checkpoint()
        if salt % 7 == 0:
            raise ValueError
        if salt % 5 == 0:
            with anyio.CancelScope(shield=True):
                await ctx.effect(f"charge {salt}", charge, salt if item is None else f"{salt} {item}")
        seen = sorted(seen.values(), key=repr) if isinstance(seen, dict) else seen
        return list(hashlib.sha256(repr((salt, seen, item)).encode()).digest()[: salt % 3])

    return app


class Planner:
    def __init__(self, rng):
        self.rng, self.count = rng, 0

    def node(self, candidates, id=None):
        rng = self.rng
        self.count += 1
        parents = rng.sample(candidates, min(len(candidates), rng.randrange(4)))
        made = node(id or f"n{self.count}", action="mix", inputs={"salt": {"value": self.count}})
        style = rng.randrange(8) if parents else None
        if style in (0, 1, 2, 3):
            made["inputs"]["seen"] = {"successes" if style == 0 else "all": parents}
        elif style == 4:
            made["for_each"] = {"item": {"node": parents[0]}}
        elif style in (5, 6):
            made["after"] = [{"rule": "ALL_TERMINAL" if style == 5 else "ANY_SUCCESS", "nodes": parents}]
        elif style == 7:
            tests = [{"node": parent, "op": "!=", "value": []} for parent in parents]
            made["after"] = [{"rule": "PREDICATE", "when": {"all": tests}}]
        return made

    def operation(self, every):
        rng, ids = self.rng, [id for id in every if "[" not in id]
        target, kind = rng.choice(ids), rng.randrange(6)
        if kind == 0:
            return add(self.node(ids))
        if kind == 1:
            return update(self.node(ids, target))
        if kind == 2:
            return remove(target)
        if kind == 3:
            entry = self.node(rng.choice([[], ids]))
            return replace(target, entry, self.node([entry["id"]], rng.choice([None, target])))
        return rerun(rng.choice(every))


def outcome(snapshot):
    return snapshot.state, {id: (node.state, node.result) for id, node in snapshot.nodes.items()}


async def settled(run, again):
    """Each charge in doubt is said to have happened. A body that stopped at one is entered again."""
    while (now := await run.wait()).state == "WAITING":
        assert now.open_effects, now.checklist()
        effect = now.open_effects[0]
        again[effect.node] += effect.node in now.nodes and now.nodes[effect.node].reason == "effect_changed"
        keys = {other.key: None for other in now.open_effects if other.node == effect.node}
        await run.resolve(effect.node, "resume", performed=keys)
    return now


async def check(seed):
    rng, calls, charges = random.Random(seed), Counter(), Counter()
    planner, nodes = Planner(rng), []
    for _ in range(rng.randrange(2, 12)):
        nodes.append(planner.node([made["id"] for made in nodes]))
    async with perdure.Runtime(":memory:", make_app(random.Random(seed), calls, charges)) as runtime:
        run, again, engine = await runtime.start(graph(*nodes)), Counter(), runtime._engine
        for _ in range(10):
            for _ in range(rng.randrange(40)):
                await anyio.lowlevel.checkpoint()
            now = await (run.wait() if rng.random() < 0.2 else run.snapshot())
            ops = [planner.operation(list(now.nodes)) for _ in range(rng.randrange(1, 4))]
            try:
                change = await run.patch(document(*ops, revision=now.revision), effects="reuse")
            except perdure.InvalidGraph:
                assert (await run.snapshot()).revision == now.revision
                continue
            again.update([*change.rerun, *change.removed])
            live = await run.snapshot()
            graphlib.TopologicalSorter({id: node.parents for id, node in live.nodes.items()}).prepare()
            stored = await engine.store.call(lambda backend: history.load(backend, run.id))
            if stored.head == live.seq:
                assert capture(stored, True)[0] == live
        patched = await settled(run, again)
        assert not {id for id, count in calls.items() if count > 1 + again[id]}
        assert not {what for what, count in charges.items() if count > 1 and isinstance(what, int)}
        assert outcome(patched) == outcome(await settled(await runtime.start(await run.graph()), again))


async def test_a_patched_run_ends_as_a_fresh_run_of_its_final_graph(anyio_backend):
    for seed in range(12):
        await check(f"{anyio_backend} {seed}")


@pytest.mark.long
@pytest.mark.parametrize("seed", range(300))
async def test_many_patched_runs(seed):
    await check(seed)


JUNK = [
    None,
    True,
    0,
    -1,
    1.5,
    "",
    "n1",
    "n1[0]",
    "\0",
    [],
    [[]],
    ["n2"],
    [None],
    {},
    {"node": "n1"},
    {"op": 1},
]


def spoil(rng, value):
    """Change, drop or copy one part somewhere inside."""
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if isinstance(value[key], dict | list) and value[key] and rng.random() < 0.85:
        spoil(rng, value[key])
    elif rng.random() < 0.2:
        del value[key]
    elif isinstance(value, list) and rng.random() < 0.3:
        value.append(copy.deepcopy(value[key]))
    else:
        value[key] = copy.deepcopy(rng.choice(JUNK))


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_junk_gives_only_problems():
    rng, refused = random.Random(0), 0
    planner, nodes = Planner(rng), []
    for _ in range(6):
        nodes.append(planner.node([made["id"] for made in nodes]))
    async with perdure.Runtime(":memory:", make_app(rng, Counter(), Counter())) as runtime:
        run = await runtime.start(graph(*nodes))
        before = await run.wait()

        for _ in range(600):
            junk = document(*(planner.operation(list(before.nodes)) for _ in range(rng.randrange(1, 4))))
            for _ in range(rng.randrange(1, 3)):
                spoil(
                    rng,
                    junk
                    if rng.random() < 0.1 or not isinstance(junk.get("ops"), list) or not junk["ops"]
                    else junk["ops"],
                )
            try:
                await run.patch(junk, dry_run=True)
            except perdure.InvalidGraph as refusal:
                refused += 1
                assert refusal.problems and all(problem.message for problem in refusal.problems)
            except perdure.StaleRevision:
                pass
        assert refused > 400
        assert await run.snapshot() == before
