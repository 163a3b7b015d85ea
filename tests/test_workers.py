"""Worker processes that share a store, under real signals."""

import contextlib
import random
import signal
import statistics
import time

import anyio
import anyio.to_thread
import pytest
from postgres_cluster import Proxy, shared_cluster
from store_support import chain, facts, graph, node, rows, until
from store_worker import Workers, lines

import perdure

pytestmark = pytest.mark.anyio

LEASE_SECONDS = 2
ORDER = graph(
    node("a", "work"),
    node("b", "work"),
    node("pay", "pay", before={"node": "a"}, after=["b"]),
    node("end", "work", before={"node": "pay"}),
)


@pytest.fixture
def anyio_backend():
    return "asyncio"  # each worker picks its own


@pytest.fixture(params=["sqlite", "postgres"])
def workers(request, tmp_path):
    on_file = request.param == "sqlite"
    store = str(tmp_path / "runs.db") if on_file else shared_cluster().store(lease_seconds=LEASE_SECONDS)
    with contextlib.closing(Workers(store, tmp_path)) as workers:
        yield workers


async def one_run_held_and_a_spare_worker(workers, client, action="held"):
    owner = workers.add()
    await until(workers.ready)
    run = await client.start(chain(2, action), id="r")
    await until(lambda: lines(workers.folder / "starts"))
    workers.add()
    await until(workers.ready)
    return owner, run


@pytest.mark.parametrize("workers", ["postgres"], indirect=True)
async def test_a_stopped_owner_that_wakes_after_a_takeover_commits_nothing(workers):
    async with perdure.Client(workers.store) as client:
        owner, run = await one_run_held_and_a_spare_worker(workers, client)
        owner.send_signal(signal.SIGSTOP)
        await until(lambda: len(lines(workers.folder / "starts")) > 1)
        (workers.folder / "gate").touch()
        assert await run.result() == 2
        history = rows(workers.store, "SELECT * FROM commits ORDER BY seq")
        owner.send_signal(signal.SIGCONT)
        await until(lambda: "new lease" in (workers.folder / "log").read_text())
        assert rows(workers.store, "SELECT * FROM commits ORDER BY seq") == history
        assert workers.end(workers[1], signal.SIGTERM) == 0
        assert await (await client.start(chain(2))).result() == 2
        assert await client.check() == []


@pytest.mark.parametrize(
    "periods", [1.25, pytest.param(10, marks=pytest.mark.long)], ids=["one lease", "ten leases"]
)
async def test_a_body_that_blocks_the_loop_is_not_started_twice(workers, periods):
    async with perdure.Client(workers.store) as client:
        _, run = await one_run_held_and_a_spare_worker(workers, client, "blocking")
        await anyio.sleep(periods * LEASE_SECONDS)  # the passing of time is what is tested
        (workers.folder / "gate").touch()
        assert await run.result() == 2
    assert len(lines(workers.folder / "starts")) == len(facts(workers.store, "adopted")) == 1


@pytest.mark.long
async def test_how_soon_a_killed_workers_runs_move_on_and_a_command_is_acted_on(workers):
    async with perdure.Client(workers.store) as client:
        owner, run = await one_run_held_and_a_spare_worker(workers, client)
        killed_at = time.monotonic()
        workers.end(owner)
        await until(lambda: len(lines(workers.folder / "starts")) > 1)
        takeover_seconds, delays = time.monotonic() - killed_at, []
        workers.add()
        await until(workers.ready)
        for index in range(30):
            run = await client.start(graph(node("s", "stamp")))
            question = (await run.wait()).questions[0].id
            await anyio.sleep(random.uniform(0, 0.1) + 1.5 * (index % 2))  # an idle worker polls less often
            await run.answer(question, 1)
            answered_at = time.time()
            delays.append(await run.result() - answered_at)
    print(
        f"takeover {takeover_seconds:.2f} s; command {statistics.median(delays):.3f} to {max(delays):.3f} s"
    )
    assert takeover_seconds < (LEASE_SECONDS + 0.25 if "://" in workers.store else 2)
    assert max(delays) < 0.1


class Storm:
    def __init__(self, workers, proxy):
        self.workers, self.proxy, self.random = workers, proxy, random.Random(1)
        self.faults = [self.kill, self.stop] + ([self.drop, self.lose_reply, self.restart] if proxy else [])

    async def kill(self):
        self.workers.end(self.random.choice(self.workers))
        self.workers.add()

    async def stop(self):
        (worker := self.random.choice(self.workers)).send_signal(signal.SIGSTOP)
        await anyio.sleep(LEASE_SECONDS + 0.5 if self.proxy else 0.5)
        worker.send_signal(signal.SIGCONT)

    async def drop(self):
        shared_cluster().drop_connections()

    async def lose_reply(self):
        self.proxy.lose_reply_to = b'"kind":"'

    async def restart(self):
        await anyio.to_thread.run_sync(shared_cluster().crash)
        await anyio.to_thread.run_sync(shared_cluster().start)


@pytest.mark.parametrize(
    ("size", "runs", "rounds"),
    [(2, 30, 1), pytest.param(4, 1000, 5, marks=[pytest.mark.long, pytest.mark.timeout(900)])],
)
async def test_every_run_ends_right_through_a_storm(workers, size, runs, rounds):
    store, proxy, started, doubts = workers.store, None, [], 0
    with contextlib.ExitStack() as stack:
        if "://" in store:
            proxy = stack.enter_context(contextlib.closing(Proxy(shared_cluster().port)))
            workers.store = proxy.reroute(store)
        faults = Storm(workers, proxy).faults * rounds
        async with perdure.Client(store) as client:
            for _ in range(size):
                workers.add()
            for fault in faults:
                await until(workers.ready)
                for _ in range(runs // len(faults)):
                    started.append(await client.start(ORDER, id=f"r{len(started)}"))
                await anyio.sleep(0.1)
                await fault()
            await until(lambda: not rows(store, "SELECT 1 FROM runs WHERE state = 'RUNNING'"))
            # Like a careful person, look at the ledger only once no old worker can still add to it.
            await until(workers.ready)
            assert [workers.end(worker, signal.SIGTERM) for worker in list(workers)] == [0] * size
            workers.add()
            for run in started:
                if (await run.wait()).state == "WAITING":
                    doubts += 1
                    charged = run.id in lines(workers.folder / "charges")
                    await run.resolve(
                        "pay", "resume", performed={"charge": 10 if charged else perdure.NotPerformed}
                    )
            assert [await run.result() for run in started] == [12] * runs
            assert sorted(lines(workers.folder / "charges")) == sorted(run.id for run in started)
            assert await client.check() == await client.shadow() == []
    print(f"{len(facts(store, 'interrupted'))} interruptions, {doubts} effects in doubt")
    assert proxy is None or proxy.lost_replies > 0
    assert rounds == 1 or facts(store, "interrupted")
    assert "Traceback" not in (workers.folder / "log").read_text()
