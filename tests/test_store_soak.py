"""Mixed work with faults, for a long time: nothing may grow. PERDURE_SOAK_SECONDS sets the length."""

import gc
import logging
import os
import random
import statistics
import threading
from pathlib import Path

import anyio
import pytest
from store_support import basic_app, chain, graph, node

import perdure
from perdure.graph.errors import StoreUnavailable

SECONDS = float(os.environ.get("PERDURE_SOAK_SECONDS", 600))
# By how much the last third may exceed the middle third. The first is for caches to fill.
SLACK = {
    "resident bytes": 8 << 20,
    "objects": 3000,
    "tasks": 8,
    "threads": 8,
    "files": 2,
    "log bytes": 1 << 20,
}


def measure(store):
    gc.collect()
    return {
        "resident bytes": int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE"),
        "objects": len(gc.get_objects()),
        "tasks": len(anyio.get_running_tasks()),
        "threads": threading.active_count(),
        "files": len(os.listdir("/proc/self/fd")),
        "log bytes": Path(f"{store}-wal").stat().st_size,
    }


def mixed_app():
    app = basic_app()

    @app.action(retry=perdure.Retry(3, backoff_seconds=0.001))
    def flaky(ctx: perdure.SyncContext) -> int:
        ctx.emit("trying")
        ctx.effect("write", lambda: os.urandom(30_000).hex())
        if ctx.attempt == 1:
            raise OSError
        return 1

    @app.action
    async def nap(ctx: perdure.Context) -> int:
        await ctx.sleep("nap", 0.01)
        return 1

    @app.action(timeout=0.01, kind="route", fallback=1)
    async def stuck() -> int:
        await anyio.sleep_forever()

    return app


async def one_job(starter, chance):
    kind = chance.choice(["count", "flaky", "nap", "stuck", "ask", "cancel", "child", "map", "rollback"])
    if kind == "child":
        run = await starter.start(graph(node("c", "child", graph={"value": chain(3)})))
    elif kind == "map":
        items = node("m", "count", for_each={"before": {"value": list(range(20))}})
        run = await starter.start(graph(items, node("c", "count", before={"node": "m", "path": "1"})))
    else:
        run = await starter.start(chain(3, {"cancel": "ask", "rollback": "count"}.get(kind, kind)))
    if kind == "cancel":
        await run.cancel()
        return
    if kind == "ask":
        await run.answer((await run.wait()).questions[0].id, 1)
    if kind == "rollback":
        await run.result()
        await run.rollback("n1")
    assert await run.result() == 3


@pytest.mark.long
@pytest.mark.anyio
@pytest.mark.timeout(SECONDS + 300)
@pytest.mark.skipif(not Path("/proc/self").exists(), reason="reads its figures from /proc")
async def test_nothing_grows(store, caplog):
    caplog.set_level(logging.CRITICAL, "perdure")  # captured records would be the leak
    chance, samples, jobs = random.Random(0), [], 0

    async def faulty(appends, commit):
        fate = chance.random()
        if fate < 0.01:
            raise StoreUnavailable("the disk is full")
        outcomes = await commit()
        if fate < 0.02:
            raise StoreUnavailable("the reply was lost")
        if fate < 0.025:
            raise RuntimeError("the store actor crashes")
        return outcomes

    async with perdure.Runtime(store, mixed_app()) as runtime, perdure.Client(store) as client:
        runtime._engine.store.around_commit = faulty
        began = anyio.current_time()
        while anyio.current_time() < began + SECONDS or len(samples) < 9:
            with anyio.fail_after(120):
                async with anyio.create_task_group() as tasks:
                    for starter in [runtime] * 30 + [client] * 10:
                        tasks.start_soon(one_job, starter, chance)
                        jobs += 1
            assert await client.check() == []
            await client.prune(0)
            if anyio.current_time() >= began + len(samples) * SECONDS / 30:
                samples.append(measure(store))
    third = len(samples) // 3
    middle, last = (
        {name: statistics.median(sample[name] for sample in part) for name in SLACK}
        for part in (samples[third:-third], samples[-third:])
    )
    print(f"{jobs} jobs\nmiddle {middle}\nlast   {last}")
    assert [name for name, slack in SLACK.items() if last[name] > middle[name] + slack] == []
