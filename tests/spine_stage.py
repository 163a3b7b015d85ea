"""Bodies that a test holds and lets go, and a ledger of them that is kept outside the store."""

from collections import Counter, defaultdict

import anyio

import perdure


class Stage:
    """Registers the action `work`, which waits if its node is held and then returns its id and its inputs."""

    def __init__(self, app, **options):

        self.ledger, self.held, self.failing = [], set(), set()
        self.running, self.most = set(), 0
        self.began, self.ended, self._gates = (defaultdict(anyio.Event) for _ in range(3))

        async def work(ctx: perdure.Context, **inputs):
            return await self.perform(ctx.node_id, inputs, ctx.run_id)

        self.action = app.action(work, **options)

    async def perform(self, name, inputs=None, run=None):
        self.ledger.append(("start", name))
        self.running.add((run, name))
        self.most = max(self.most, len(self.running))
        self.began[name].set()
        try:
            if name in self.held:
                await self._gates[name].wait()
            if name in self.failing:
                raise RuntimeError(f"{name} broke")
            self.ledger.append(("end", name))
            return {name: inputs} if inputs else name
        finally:
            self.running.discard((run, name))
            self.ended[name].set()

    def hold(self, *names):
        self.held.update(names)

    def release(self, *names):
        for name in names:
            self._gates[name].set()

    async def reached(self, *names):
        for name in names:
            await self.began[name].wait()

    @property
    def order(self):
        return [name for what, name in self.ledger if what == "start"]

    @property
    def starts(self):
        return Counter(self.order)


def node(id, *after, action="work", **fields):
    return {"id": id, "action": action, **({"after": list(after)} if after else {}), **fields}


def graph(*nodes, **fields):
    return {"id": "g", "nodes": list(nodes), **fields}


def group(rule, *nodes, **options):
    return {"rule": rule, "nodes": list(nodes), **options}


def when(condition):
    return {"rule": "PREDICATE", "when": condition}


def chain(length):
    return graph(node("n0"), *(node(f"n{index}", f"n{index - 1}") for index in range(1, length)))


def states(snapshot):
    return {id: str(node.state) for id, node in snapshot.nodes.items()}


async def committed(run, kind, id=None):
    """Wait until a fact of this kind, about this node, is in the store."""
    async for event in run.events():
        if event.kind == kind and event.node == id:
            return event
    raise AssertionError(f"the run ended with no {kind} for {id}")
