"""What only Postgres has: URLs, connections that fail, leases that run out, and row locks."""

import contextlib
import socket
import sys
import threading
import time
import traceback

import anyio
import pytest
from postgres_cluster import Proxy
from postgres_cluster import cluster as cluster
from store_support import basic_app, chain, facts, graph, node, opened, rows, until

import perdure
from perdure.graph import facts as f
from perdure.graph.fold import record
from perdure.store import history
from perdure.store.backend import Liveness, Saving


@pytest.fixture
def proxy(cluster):
    with contextlib.closing(Proxy(cluster.port)) as proxy:
        yield proxy


def failure(url):
    with pytest.raises(perdure.PerdureError) as caught, opened(url):
        pass
    return caught.value, "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize(
    ("login", "rest", "cause"),
    [
        ("perdure:hush", "postgres", "authentication failed"),
        ("perdure", "postgres?password=hush", "authentication failed"),
        ("perdure:hush%zz", "postgres", "cannot be read"),
        ("perdure:a@hush", "postgres", "cannot be read"),
        ("perdure:hush/hush", "postgres", "cannot be read"),
        ("perdure:hush", "postgres?colour=red", "cannot be read"),
        ("perdure:hush", "postgres?lease_seconds=soon", "lease_seconds"),
        ("perdure:hush", "postgres?schema=a%22b", "schema"),
    ],
)
def test_a_bad_url_is_refused_without_its_password(cluster, login, rest, cause):
    error, shown = failure(f"postgresql://{login}@127.0.0.1:{cluster.port}/{rest}")
    assert cause in str(error)
    assert not isinstance(error, perdure.StoreUnavailable)
    assert "hush" not in shown


def test_a_server_that_is_down_is_named_without_the_password(cluster):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        port = closed.getsockname()[1]
        error, shown = failure(cluster.url.replace(f":{cluster.port}/", f":{port}/"))
    assert isinstance(error, perdure.StoreUnavailable)
    assert f"postgresql://127.0.0.1:{port}/postgres" in str(error)
    assert cluster.password not in shown


def test_a_missing_extra_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "psycopg", None)
    assert "pip install '.[postgres]'" in str(failure("postgresql:///none")[0])


def test_a_foreign_or_newer_schema_is_refused_untouched(cluster):
    cluster.sql("CREATE SCHEMA theirs; CREATE TABLE theirs.runs (miles INT)")
    assert "not a Perdure store" in str(failure(cluster.store(schema="theirs"))[0])
    assert cluster.sql("SELECT tablename FROM pg_tables WHERE schemaname = 'theirs'") == [("runs",)]
    rows(url := cluster.store(), "UPDATE settings SET value = '2' WHERE name = 'format'")
    assert "upgrade Perdure" in str(failure(url)[0])


@pytest.mark.anyio
async def test_several_first_openings_make_one_store(cluster):
    async def start(url, id):
        async with perdure.Client(url) as client:
            await client.start(chain(1), id=id)

    url = cluster.store()
    async with anyio.create_task_group() as tasks:
        for id in "abc":
            tasks.start_soon(start, url, id)
    assert rows(url, "SELECT count(*) FROM runs") == [(3,)]


@pytest.mark.anyio
async def test_work_goes_on_over_dropped_connections_and_lost_replies(cluster, proxy, caplog):
    app, url = basic_app(), cluster.store()

    @app.action
    async def trouble(before: int = 0) -> int:
        if before:
            cluster.drop_connections()
        else:
            proxy.lose_reply_to = b'"kind":"ended"'
        return before + 1

    async with perdure.Runtime(proxy.reroute(url), app) as runtime:
        steps = node("a", "trouble"), node("b", "trouble", before={"node": "a"})
        assert await (await runtime.start(graph(*steps))).result() == 2
        assert await runtime.check() == []
    assert proxy.lost_replies == 1
    assert len(facts(url, "claimed")) == 2
    assert "work is paused" in caplog.text
    assert cluster.password not in caplog.text
    assert "duplicate key" in cluster.log
    assert '"kind"' not in cluster.log


@pytest.mark.anyio
async def test_a_notification_wakes_a_worker_that_does_not_poll(cluster):
    url = cluster.store()
    async with perdure.Runtime(url, basic_app()) as runtime, perdure.Client(url) as client:
        runtime._engine.store.backend.poll_seconds = 3600
        await runtime._engine.recovery.ask(None)
        assert await (await client.start(chain(2))).result() == 2


@pytest.mark.anyio
async def test_polling_finds_what_no_notification_told(cluster, monkeypatch):
    monkeypatch.setattr("perdure.store.postgres.PostgresBackend._hear", lambda self, sender: None)
    url = cluster.store()
    async with perdure.Runtime(url, basic_app()), perdure.Client(url) as client:
        assert await (await client.start(chain(2))).result() == 2


@pytest.mark.anyio
async def test_an_owner_that_is_cut_off_stops_its_bodies_in_time_and_comes_back(cluster, proxy):
    app, url, liveness = basic_app(), cluster.store(lease_seconds=2), []
    started, stopped = anyio.Event(), anyio.Event()

    @app.action
    async def held() -> int:
        if not started.is_set():
            started.set()
            try:
                await anyio.sleep_forever()
            finally:
                liveness.append(observer.liveness(owner))
                stopped.set()
        return 1

    with opened(url) as observer:
        async with perdure.Runtime(proxy.reroute(url), app) as runtime:
            run = await runtime.start(chain(2, "held"))
            await started.wait()
            [owner] = observer.workers()
            proxy.flowing.clear()
            await stopped.wait()
            proxy.flowing.set()
            assert await run.result() == 2
            assert liveness == [Liveness.ALIVE]
            assert observer.workers() not in ([], [owner])
            assert await runtime.check() == []
    assert rows(url, "SELECT fact ->> 'cause' FROM facts WHERE kind = 'interrupted'") == [("takeover",)]


@pytest.mark.anyio
async def test_a_lease_that_the_server_has_ended_is_not_renewed(cluster):
    url = cluster.store(lease_seconds=2)
    async with perdure.Runtime(url, basic_app()) as runtime:
        [(owner,)] = rows(url, "UPDATE leases SET expires_at = now() - interval '1 hour' RETURNING owner")
        await until(lambda: rows(url, "SELECT 1 FROM owners WHERE id <> ?", owner))
        assert await (await runtime.start(chain(2))).result() == 2


@pytest.mark.anyio
@pytest.mark.parametrize("moves", [True, False])
async def test_an_owners_append_and_a_command_do_not_deadlock(cluster, moves):
    url, outcomes = cluster.store(), []
    async with perdure.Client(url) as client:
        await client.start(chain(1), id="r")
    with opened(url) as owner, opened(url) as commander:
        state = history.load(owner, "r")
        record(state, f.Adopted("owner", 1))
        append = history.take(state, 0.0, None)[0]
        append.header = append.header if moves else None
        thread = threading.Thread(target=lambda: outcomes.extend(owner.commit([append])))

        def decide(state):
            thread.start()
            while thread.is_alive() and not cluster.sql("SELECT 1 FROM pg_locks WHERE NOT granted"):
                time.sleep(0.005)
            record(state, f.Resumed())

        history.transact(commander, "r", decide, time.time)
        thread.join()
    assert outcomes == [Saving.CONFLICT]
