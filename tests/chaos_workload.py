"""Random graphs, and an app that uses every feature, for the simulator."""

import random
import zlib
from collections import Counter

import anyio

import perdure
from perdure import Context, SyncContext
from perdure.testing import FAULTS, MEDDLING, simulate

EVERYTHING = (*FAULTS, *MEDDLING)
PLAIN = ("add", "add", "add", "blocking", "slow", "flaky", "broken", "explore", "route", "large")
RICH = (
    *("stepper", "mailer", "mailer", "payer", "syncer", "gatherer", "writer", "careful_writer", "asker"),
    *("hurried", "sleeper", "parent", "spender", "verifier", "streamer", "drifter"),
)


def mix(*parts):
    return zlib.crc32(repr(parts).encode())


def seen(value):
    """The stamps of the results in an input, in whatever form it came."""
    if isinstance(value, dict):
        return [value["stamp"]] if "stamp" in value else seen(list(value.values()))
    return [stamp for part in value for stamp in seen(part)] if isinstance(value, list) else []


class Workload:
    """One app and one outside world. Each result has a fresh stamp, and those that it was made from."""

    def __init__(self, repairs=False):
        self.stamps = 0
        self.ledger = Counter()
        self.app = app = perdure.App()
        self.fakes = {}

        def result(x, n):
            self.stamps += 1
            return {"stamp": self.stamps, "saw": seen(x), "score": n % 10, "items": list(range(n % 4))}

        def tool(function=None, **known):
            if function is None:
                return lambda function: tool(function, **known)
            self.fakes[function.__name__] = function
            return app.tool(function, **known)

        @tool
        async def mail(token):
            self.ledger[token] += 1
            return "sent"

        @tool(reconcile=lambda token: None, undo=lambda token: None)
        async def pay(token):
            self.ledger[token] += 1
            return "paid"

        @tool(idempotent=True, undo=lambda token: None)
        def put(token):
            self.ledger[token] = 1
            return "put"

        @tool
        async def post(token):
            await anyio.sleep(0.01)
            self.ledger[token] += 1
            await anyio.sleep(0.01)

        async def think(n):
            return n + 1

        @app.action
        async def add(n, x=None):
            return result(x, n)

        @app.action(timeout=5, retry=2)
        def blocking(n, x=None):
            return result(x, n)

        @app.action(timeout=30, retry=2)
        async def slow(n, x=None):
            await anyio.sleep(n % 7 / 3)
            return result(x, n)

        @app.action(retry=perdure.Retry(3, backoff_seconds=3))
        async def flaky(ctx: Context, n, x=None):
            if ctx.attempt <= n % 3:
                raise ConnectionError("try again")
            return result(x, n)

        @app.action
        async def broken(n, x=None):
            if n % 2:
                raise ValueError("gone")
            return result(x, n)

        @app.action(kind="explore")
        async def explore(n, x=None):
            return await broken(n, x)

        @app.action(kind="route", fallback={"score": 0, "items": []})
        async def route(n, x=None):
            return await broken(n, x)

        @app.action
        async def large(n, x=None):
            return {**result(x, n), "padding": "." * 2000}

        @app.action(kind="finalize")
        async def finalize(n, x=None):
            return result(x, n)

        @app.action(retry=2)
        async def stepper(ctx: Context, n, x=None):
            await ctx.step("two", think, await ctx.step("one", think, n))
            return result(x, n)

        @app.action(retry=3, timeout=10)
        async def mailer(ctx: Context, n, x=None):
            await ctx.effect("mail", mail, ctx.idempotency_key("mail"))
            await ctx.effect("put", put, ctx.idempotency_key("put"))
            return result(x, n)

        @app.action(retry=3)
        async def payer(ctx: Context, n, x=None):
            await ctx.effect("pay", pay, ctx.idempotency_key("pay"))
            await ctx.sleep("settle", n % 3)
            await ctx.effect("tip", pay, ctx.idempotency_key("tip"))
            return result(x, n)

        @app.action(retry=2, timeout=10)
        def syncer(ctx: SyncContext, n, x=None):
            ctx.emit(ctx.step("one", abs, n))
            ctx.effect("pay", pay, ctx.idempotency_key("pay"))
            ctx.sleep("nap", n % 10)
            ctx.effect("put", put, ctx.idempotency_key("put"))
            return result(x, n)

        @app.action(retry=2)
        async def gatherer(ctx: Context, n, x=None):
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(ctx.effect, "post", post, ctx.idempotency_key("post"))
                tasks.start_soon(ctx.effect, "pay", pay, ctx.idempotency_key("pay"))
                tasks.start_soon(ctx.step, "one", think, n)
                tasks.start_soon(ctx.sleep, "nap", n % 2)
            return result(x, n)

        @app.action(retry=2)
        async def drifter(ctx: Context, n, x=None):
            await ctx.effect("pay", pay, f"{ctx.idempotency_key('pay')} {seen(x)}")
            return result(x, n)

        @app.action(kind="execute", timeout=10, retry=2)
        def writer(ctx: SyncContext, n, x=None):
            self.ledger[ctx.idempotency_key("write")] += 1
            return result(x, n)

        self.fakes["writer"] = writer.function

        @app.action(kind="execute", effect=False, retry=2)
        async def careful_writer(ctx: Context, n, x=None):
            await ctx.effect("pay", pay, ctx.idempotency_key("pay"))
            await anyio.sleep(0.01)
            return result(x, n)

        @app.action(retry=2)
        async def asker(ctx: Context, n, x=None):
            if await ctx.ask("ok", f"go on with {n}?", returns=bool):
                await ctx.effect("mail", mail, ctx.idempotency_key("mail"))
            return result(x, n)

        @app.action
        async def hurried(ctx: Context, n, x=None):
            try:
                await ctx.ask("ok" if n % 2 else "unheard", "quick?", returns=bool, timeout=n % 5 / 2 + 0.01)
            except perdure.QuestionExpired:
                n += 1
            return result(x, n)

        @app.action
        async def sleeper(ctx: Context, n, x=None):
            await ctx.sleep("week", (0.5, 60, 7 * 86_400)[n % 3])
            return result(x, n)

        @app.action(retry=2)
        async def parent(ctx: Context, n, x=None):
            actions = ("add", "flaky", "mailer", "asker", "spender", "sleeper", "broken", "parent")
            await ctx.child("sub", random_graph(n, 1 + n % 3, actions[: 7 + (n > 500)], most=n // 2))
            return result(x, n)

        @app.action(retry=2)
        async def spender(ctx: Context, n, x=None):
            await ctx.spend(tokens=n % 7)
            await ctx.sleep("nap", 0.1)
            await ctx.spend(tokens=2)
            return result(x, n)

        @app.action(kind="verify")
        async def verifier(ctx: Context, n, x=None):
            if n % 3 == 0:
                raise perdure.CheckFailed("wrong")
            if n % 3 == 1 and self.stamps % 2:
                raise perdure.NeedsRepair("n0")
            return result(x, n)

        @app.action
        async def streamer(ctx: Context, n, x=None):
            for index in range(3):
                ctx.emit(index)
                await anyio.sleep(0.03)
            return result(x, n)

        async def repairer(failure):
            node = next(node for node in failure.graph["nodes"] if node["id"] == failure.node)
            mended = {**node, "action": "add"}
            exit = f"{failure.node} mended {failure.revision}"
            choices = [
                {"op": "rerun", "node": failure.node},
                {"op": "update", "nodes": [mended]},
                {"op": "replace", "node": failure.node, "exit": exit, "nodes": [{**mended, "id": exit}]},
                {"op": "remove", "node": "no such node"},
                None,
            ]
            operation = choices[mix(failure.node, failure.generation, len(failure.problems), self.stamps) % 5]
            return operation and failure.patch(operation)

        if repairs:
            app.repairer(repairer)


def random_condition(dice, ids, depth=0):
    form = dice.choice(
        ("compare", "compare", "state", "reason", *(("not", "all", "any", "at_least") * (depth < 2)))
    )
    if form == "compare":
        path = "score" if dice.random() < 0.95 else "missing"
        return {"node": dice.choice(ids), "path": path, "op": dice.choice(("<", ">=", "!=")), "value": 4}
    if form == "state":
        return {"node": dice.choice(ids), "state": dice.sample(["SUCCEEDED", "FAILED", "SKIPPED"], 2)}
    if form == "reason":
        return {"node": dice.choice(ids), "reason": ["upstream_failed", "error"]}
    parts = [random_condition(dice, ids, depth + 1) for _ in range(3)]
    return (
        {"not": parts[0]}
        if form == "not"
        else {form: 2, "of": parts}
        if form == "at_least"
        else {form: parts[:2]}
    )


def random_graph(seed, size, actions, most=1000):
    dice, nodes, maps = random.Random(seed), [], set()
    for index in range(size):
        node = {"id": f"n{index}", "action": dice.choice(actions)}
        node["inputs"], node["after"] = {"n": {"value": dice.randint(0, most)}}, []
        ids = [earlier["id"] for earlier in nodes]
        some = dice.sample(ids, min(len(ids), dice.randint(1, 3)))
        if some and dice.random() < 0.85:
            form = dice.choice(("node", "node", "all", "first", "first", "successes", "outcomes"))
            node["inputs"]["x"] = {form: some[0] if form == "node" else some}
            if form == "first" and (option := dice.choice((None, "cancel_rest", "choose"))):
                node["after"].append({"rule": "ANY_SUCCESS", "nodes": some, option: True})
        if ids and dice.random() < 0.2:
            node["after"].append({"rule": "PREDICATE", "when": random_condition(dice, ids)})
        if ids and dice.random() < 0.2:
            rule = dice.choice(("ALL_SUCCESS", "ALL_TERMINAL", "ANY_SUCCESS"))
            node["after"].append({"rule": rule, "nodes": dice.sample(ids, min(2, len(ids)))})
        if (lists := [id for id in ids if id not in maps]) and dice.random() < 0.15:
            node["for_each"] = {"n": {"node": dice.choice(lists), "path": "items"}}
            del node["inputs"]["n"]
            maps.add(node["id"])
        node |= dice.choice([{}] * 7 + [{"optional": True}, {"on_false": "fail"}, {"priority": 5}])
        nodes.append(node)
    if dice.random() < 0.15:
        nodes.append({"id": "last", "action": "finalize", "inputs": {"n": {"value": 1}}})
    return {"id": "random", "nodes": nodes, "fail_fast": dice.random() < 0.15}


def explore(seed, faults=EVERYTHING):
    """Simulate the random case of one seed. Returns its report, and what else is wrong with its outcome."""
    dice = random.Random(f"case {seed}")
    workload = Workload(repairs=dice.random() < 0.4)
    actions = dice.choice((PLAIN, PLAIN + RICH, PLAIN + RICH, ("add", *dice.sample(RICH, 2))))
    graph = random_graph(seed, dice.choice((1, 2, 3, 3, 4, 4, 5, 6, 10)), actions)
    options = {"concurrency": dice.choice((1, 3, 256, 256)), "budget": {"tokens": dice.choice((5, 100))}}
    report = simulate(
        workload.app, graph, None, seed, faults, workload.fakes, answers={"ok": True}, **options
    )
    return report, [] if report.violations else stale_values(report.snapshot) + repeats(report, workload)


def stale_values(snapshot):
    """No result may have been made from one that the run no longer has."""
    results = {id: node.result for id, node in snapshot.nodes.items() if isinstance(node.result, dict)}
    stamps = {result.get("stamp") for result in results.values()}
    return [
        f"{id} was made from the result stamped {stamp}, which is gone"
        for id, result in results.items()
        for stamp in result.get("saw", ())
        if stamp not in stamps
    ]


def repeats(report, workload):
    """By the outside world's own count. Only a person who overrules can make an effect happen twice."""
    doubled = [token for token, count in workload.ledger.items() if count > 1]
    return [] if report.faults["overrule"] else [f"{token} was performed twice" for token in doubled]
