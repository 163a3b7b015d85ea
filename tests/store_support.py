"""What the tests of the store share: small actions, graphs, and a plain connection."""

import contextlib

import anyio

import perdure
from perdure.store import drivers


def basic_app(version=None):
    app = perdure.App(version=version)

    @app.action
    async def count(before: int = 0) -> int:
        return before + 1

    @app.action
    async def echo(value=None):
        return value

    @app.action
    async def ask(ctx: perdure.Context) -> int:
        return await ctx.ask("n", "how many?", returns=int)

    @app.action
    async def child(ctx: perdure.Context, graph: dict):
        return await ctx.child("c", graph)

    return app


def node(id, action, **fields):
    """`fields` are those of a node, or else its inputs."""
    own = {name: fields.pop(name) for name in ("after", "for_each", "optional") if name in fields}
    return {"id": id, "action": action, "inputs": fields, **own}


def graph(*nodes):
    return {"id": "g", "nodes": list(nodes), "output": {"node": nodes[-1]["id"]}}


def chain(length, first="count"):
    rest = [node(f"n{index}", "count", before={"node": f"n{index - 1}"}) for index in range(1, length)]
    return graph(node("n0", first), *rest)


@contextlib.contextmanager
def opened(location):
    with contextlib.closing(drivers.backend_at(location, create=True, owning=False)) as backend:
        backend.open()
        yield backend


def rows(location, sql, *parameters):
    with opened(location) as backend:
        return backend.execute(sql, parameters)


def facts(location, kind):
    return rows(location, "SELECT run, node FROM facts WHERE kind = ? ORDER BY run, seq", kind)


async def until(condition):
    """For what happens in another thread or process, and so can set no event here."""
    with anyio.fail_after(60):
        while not condition():
            await anyio.sleep(0.01)
