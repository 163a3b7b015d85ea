"""One contract for SQLite, memory and Postgres."""

import anyio
import pytest
from msgspec.structs import replace
from postgres_cluster import location as location
from store_support import basic_app, chain, facts, graph, node, opened, rows

import perdure
from perdure.graph import facts as f
from perdure.graph.errors import StoreUnavailable
from perdure.graph.fold import record
from perdure.graph.state import State
from perdure.graph.values import encode, refer
from perdure.store import history
from perdure.store.backend import Liveness, Manifest, Saving
from perdure.testing.points import watch

SAVED, CONFLICT, FROZEN = Saving.SAVED, Saving.CONFLICT, Saving.FROZEN


def born(id, input=None, uid=None):
    state = State(id)
    refs = [refer(encode(value), state.unsaved_blobs) for value in (chain(1), input)]
    record(state, f.Created(uid or f"0{id}", *refs, {}, 1))
    return history.take(state, 1.0, None)[0]


def following(backend, id, fact):
    state = history.load(backend, id)
    record(state, fact)
    return history.take(state, 2.0, None)[0]


def test_one_append_wins_and_a_conflict_fails_no_other(location):
    with opened(location) as backend:
        assert backend.commit([born(id) for id in "abcde"]) == [SAVED] * 5
        batch = [following(backend, id, f.Adopted("late", 1)) for id in "abcde"]
        assert backend.commit([following(backend, "d", f.Adopted("first", 1))]) == [SAVED]
        outcomes = backend.commit([*batch, born("a", uid="1"), born("f")])
        assert outcomes == [SAVED, SAVED, SAVED, CONFLICT, SAVED, CONFLICT, SAVED]
        owners = {id: header.owner for id, header in backend.headers(list("adf")).items()}
        assert owners == {"a": "late", "d": "first", "f": None}


def test_fault_points_hear_of_both_sides_of_a_commit(location):
    before, after, batch = [], [], [born("a"), born("b")]
    with opened(location) as backend:
        watch(backend, before.append, after.append)
        backend.commit(batch)
    assert before == after == [batch]


def test_fault_points_never_hear_of_a_write_that_was_rolled_back(location):
    after, batch = [], [born("a")]
    with opened(location) as backend:
        watch(backend, len, after.append)
        with pytest.raises(StoreUnavailable), backend.transaction():
            backend.write(batch)
            raise StoreUnavailable("the disk is full")
        backend.commit(batch)
    assert after == [batch]


def test_offering_a_batch_again_stores_it_once(location):
    with opened(location) as backend:
        batch = [born("a", "x" * 5000), born("b", "x" * 5000)]
        assert backend.commit(batch) == backend.commit(batch) == [SAVED, SAVED]
        assert backend.execute("SELECT count(*) FROM commits") == [(2,)]
        assert list(backend.blobs(batch[0].blobs).values()) == [encode("x" * 5000)]


def test_a_batch_of_any_size_is_stored(location):
    with opened(location) as backend:
        batch = [born(f"{index}") for index in range(2500)]
        for index in range(1200):
            refer(encode(f"{index:2000}"), batch[0].blobs)
        assert set(backend.commit(batch)) == {SAVED}
        assert backend.blobs(batch[0].blobs) == batch[0].blobs
        assert len(backend.runs(None, None, 5000)) == 2500


def test_an_append_to_a_pruned_run_does_not_bring_it_back(location):
    with opened(location) as backend:
        backend.commit([born("a")])
        late = following(backend, "a", f.Adopted("late", 1))
        backend.execute("DELETE FROM runs")
        assert backend.commit([late]) == backend.commit([replace(late, header=None)]) == [CONFLICT]
        assert backend.uid("a") is None


def test_a_frozen_store_takes_no_new_run(location):
    with opened(location) as backend:
        backend.commit([born("a")])
        backend.set_frozen(True)
        assert backend.commit([born("b"), following(backend, "a", f.Froze(1))]) == [FROZEN, SAVED]
        backend.set_frozen(False)
        assert backend.commit([born("b")]) == [SAVED]


def test_a_failed_transaction_leaves_nothing(location):
    with opened(location) as backend:
        with pytest.raises(KeyError), backend.transaction():
            backend.write([born("a")])
            raise KeyError
        assert backend.uid("a") is None


def test_an_owner_lives_until_it_lets_go(location):
    with opened(location) as mine, opened(location) as other:
        mine.register("me", Manifest({}, "v1"), True)
        assert (other.liveness("me"), other.workers()) == (Liveness.ALIVE, ["me"])
        assert other.peers() == [Manifest({}, "v1")]
        mine.let_go("me")
        assert (other.liveness("me"), other.workers()) == (Liveness.DEAD, [])


@pytest.mark.anyio
async def test_awkward_text_round_trips(location):
    awkward = "\0 \\u0000 ' \" ? $1 %s é 😀"
    value = {awkward: [awkward * 100, 2**63, 0.1]}
    async with perdure.Runtime(location, basic_app()) as runtime:
        id = awkward[1:]
        run = await runtime.start(graph(node(id, "echo", value={"input": ""})), value, id=id)
        assert await run.result() == value
        with pytest.raises(perdure.NotFound):
            await runtime.get("no\0such")
    async with perdure.Client(location) as client:
        assert (await (await client.get(id)).snapshot()).nodes[id].result == value


@pytest.mark.anyio
async def test_a_client_starts_follows_and_commands_what_a_runtime_runs(location):
    async with perdure.Runtime(location, basic_app()), perdure.Client(location) as client:
        run = await client.start(chain(3, "ask"))
        await run.answer((await run.wait()).questions[0].id, 40)
        assert [event.kind async for event in run.events()].count("ended") == 3
        assert await run.result() == 42
        assert await client.check() == []


@pytest.mark.anyio
async def test_a_commit_whose_reply_is_lost_counts_once(location):
    replies = []

    async def lose_every_other(appends, commit):
        outcomes = await commit()
        replies.append(outcomes)
        if len(replies) % 2:
            raise StoreUnavailable("the reply was lost")
        return outcomes

    async with perdure.Runtime(location, basic_app()) as runtime:
        runtime._engine.store.around_commit = lose_every_other
        assert await (await runtime.start(chain(4))).result() == 4
    assert len(facts(location, "claimed")) == 4


@pytest.mark.anyio
async def test_workers_share_the_runs_that_a_client_starts(location):
    async with perdure.Client(location) as client:
        async with perdure.Runtime(location, basic_app()), perdure.Runtime(location, basic_app()):
            for index in range(20):
                assert await (await client.start(chain(2), id=f"r{index}")).result() == 2
        assert await client.check() == []
    adoptions = rows(location, "SELECT CAST(fact AS TEXT) FROM facts WHERE kind = 'adopted'")
    assert len(adoptions) == 20
    assert len(set(adoptions)) == 2


@pytest.mark.anyio
async def test_a_pinned_run_waits_for_its_version_and_says_so(location):
    async with perdure.Runtime(location, basic_app("1")) as old:
        run = await old.start(chain(2, "ask"), id="pinned", pin=True)
        question = (await run.wait()).questions[0].id
    async with perdure.Runtime(location, basic_app("2")) as new:
        run = await new.get("pinned")
        await run.answer(question, 1)
        assert [cause.code for cause in (await run.wait()).waiting] == ["unserved"]
        assert await (await new.start(chain(2), pin=True)).result() == 2
        async with perdure.Runtime(location, basic_app("1")):
            assert await run.result() == 2
        assert await new.check() == []


@pytest.mark.anyio
async def test_a_run_goes_to_the_worker_that_has_its_actions(location):
    async with (
        perdure.Runtime(location, perdure.App()),
        perdure.Runtime(location, basic_app()),
        perdure.Client(location) as client,
    ):
        runs = [await client.start(chain(2), id=f"r{index}") for index in range(8)]
        assert [await run.result() for run in runs] == [2] * 8
    assert facts(location, "halted") == []


@pytest.mark.anyio
async def test_a_worker_that_leaves_hands_its_runs_on(location):
    leaving, started = basic_app(), anyio.Event()

    @leaving.action(name="slow")
    async def never() -> int:
        started.set()
        await anyio.sleep_forever()

    staying = basic_app()

    @staying.action
    async def slow() -> int:
        return 1

    async with perdure.Runtime(location, staying) as runtime:
        async with perdure.Runtime(location, leaving, grace_seconds=0) as first:
            await first.start(chain(2, "slow"), id="r")
            await started.wait()
        assert await (await runtime.get("r")).result() == 2


@pytest.mark.anyio
async def test_orphans_are_taken_even_if_the_worker_whose_turn_it_is_takes_none(location):
    with opened(location) as idle:
        idle.register("idle", Manifest({}), True)
        idle.commit([born(id) for id in "abcdef"])
        idle.commit([following(idle, id, f.Adopted("gone", 1)) for id in "abcdef"])
        async with perdure.Runtime(location, basic_app()) as runtime:
            assert [await (await runtime.get(id)).result() for id in "abcdef"] == [1] * 6
        idle.let_go("idle")
