"""An app whose bodies can be held, failed and counted, and shorthand for graph and patch documents."""

from collections import Counter, defaultdict

import anyio

import perdure


def node(id, *parents, action="work", **fields):
    """A node that receives the results of its parents."""
    inputs = {"seen": {"all": list(parents)}} if parents else {}
    return {"id": id, "action": action, "inputs": {**inputs, **fields.pop("inputs", {})}, **fields}


def graph(*nodes, **fields):
    return {"id": "g", "nodes": list(nodes), **fields}


def add(*nodes):
    return {"op": "add", "nodes": list(nodes)}


def update(*nodes):
    return {"op": "update", "nodes": list(nodes)}


def remove(id):
    return {"op": "remove", "node": id}


def rerun(id):
    return {"op": "rerun", "node": id}


def replace(id, *nodes):
    return {"op": "replace", "node": id, "exit": nodes[-1]["id"], "nodes": list(nodes)}


def document(*ops, revision=1, generation=None):
    return {"base_revision": revision, "expected_generation": generation or revision, "ops": list(ops)}


async def patch(run, *ops, **options):
    now = await run.snapshot()
    return await run.patch(document(*ops, revision=now.revision, generation=now.generation), **options)


async def facts(run, kind):
    return [event async for event in run.events(follow=False) if event.kind == kind]


async def until(run, **states):
    """The first snapshot in which the nodes have these states."""
    with anyio.fail_after(60):
        while True:
            now = await run.snapshot()
            if all(id in now.nodes and now.nodes[id].state == state for id, state in states.items()):
                return now
            async for _ in run.events(after=now.seq):
                break
            else:
                raise AssertionError(now.checklist())


def states(snapshot):
    return {id: str(node.state) for id, node in snapshot.nodes.items()}


class Bench:
    """`work` returns its id, the number of its call and what it saw, as in "join1(a2,b1)"."""

    def __init__(self):
        self.app = app = perdure.App()
        self.calls, self.failing, self.holds = Counter(), set(), {}
        self.entered = defaultdict(anyio.Event)
        self.log = []  # of effects and their undos

        @app.action
        async def work(ctx: perdure.Context, seen=None):
            await self.enter(ctx.node_id)
            parts = seen.values() if isinstance(seen, dict) else [seen] if isinstance(seen, str) else seen
            return f"{ctx.node_id}{self.calls[ctx.node_id]}" + (f"({','.join(parts)})" if seen else "")

        @app.action
        async def echo(ctx: perdure.Context, value, seen=None):
            await self.enter(ctx.node_id)
            return value

        async def refund(what):
            self.log.append(f"-{what}")

        @app.tool(undo=refund)
        async def charge(what):
            self.log.append(what)
            await self.enter(f"charge {what}")
            return f"{what}#{len(self.log)}"

        @app.action
        async def pay(ctx: perdure.Context, what="bill", seen=None):
            receipt = await ctx.effect("charge", charge, what)
            await self.enter(ctx.node_id)
            return receipt

        self.work, self.charge, self.refund = work, charge, refund

    async def enter(self, name):
        self.calls[name] += 1
        self.entered[name].set()
        if name in self.holds:
            await self.holds[name].wait()
        if name in self.failing:
            raise ConnectionError("410 Gone")

    def hold(self, *names):
        self.holds.update({name: anyio.Event() for name in names})

    def release(self, *names):
        for name in names:
            self.holds.pop(name).set()
