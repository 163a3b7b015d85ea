"""The actor kernel on its own: crashes, restarts, and the order of starts and stops."""

import asyncio
import itertools
import logging

import anyio
import pytest
import trio.testing
from supervisor_kit import Cast, boom, hang, leave, settled

from perdure.supervisor import Actor, ActorStopped, Escalated, Policy, Restart, open_system

pytestmark = pytest.mark.anyio

AT_ONCE = {"backoff_seconds": 0}


@pytest.fixture
def cast():
    return Cast()


# Crashes


async def test_a_crash_fails_every_pending_ask_and_is_reported_once(cast, caplog):
    exits, errors = [], []

    async def defer(actor):
        actor.defer()

    async def ask(address, message):
        with pytest.raises(ActorStopped) as caught:
            await address.ask(message)
        errors.append(str(caught.value.__cause__))

    async def crash_later(actor):
        await cast.gates["crash"].wait()
        await boom()

    async with open_system() as system:
        parent = system.root.supervise("parent", on_exit=lambda child, error: exits.append(child.path))
        victim, sibling = cast.spawn(parent, "victim"), cast.spawn(parent, "sibling")
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(ask, victim, defer)
            await settled()
            victim.tell(crash_later)
            tasks.start_soon(ask, victim, "queued")
            await settled()
            cast.gates["crash"].set()
        assert [await sibling.ask(1), await victim.ask(2)] == [1, 2]
    assert (errors, exits) == (["boom", "boom"], ["root/parent/victim"])
    assert [record.levelno for record in caplog.records] == [logging.WARNING]


@pytest.mark.parametrize(
    ("strategy", "story"),
    [
        ("one_for_one", "-b +b"),
        ("rest_for_one", "-b -d -c +b +c +d"),
        ("one_for_all", "-b -d -c -a +a +b +c +d"),
    ],
)
async def test_strategies_stop_in_reverse_and_start_in_order(cast, strategy, story):
    async with open_system(Policy(strategy)) as system:
        addresses = [cast.spawn(system.root, name) for name in "abcd"]
        assert await cast.story() == "+a +b +c +d"
        addresses[1].tell(boom)
        assert await cast.story() == story
        assert [await address.ask(1) for address in addresses] == [1] * 4
    assert await cast.story() == "-d -c -b -a"


@pytest.mark.parametrize(
    ("restart", "ending", "story"),
    [
        (Restart.PERMANENT, boom, "-a +a"),
        (Restart.PERMANENT, leave, "-a +a"),
        (Restart.TRANSIENT, boom, "-a +a"),
        (Restart.TRANSIENT, leave, "-a"),
        (Restart.TEMPORARY, boom, "-a"),
        (Restart.TEMPORARY, leave, "-a"),
    ],
)
async def test_restart_types(cast, restart, ending, story):
    async with open_system() as system:
        address = cast.spawn(system.root, "a", restart=restart)
        await cast.story()
        address.tell(ending)
        assert await cast.story() == story
        assert address.tell("more") == story.endswith("+a") == (address in system.root.actors())


async def test_a_temporary_child_neither_restarts_siblings_nor_comes_back_with_them(cast):
    async with open_system(Policy("one_for_all")) as system:
        a = cast.spawn(system.root, "a")
        t, _ = (cast.spawn(system.root, name, restart=Restart.TEMPORARY) for name in "tu")
        await cast.story()
        t.tell(boom)
        assert await cast.story() == "-t"
        a.tell(boom)
        assert await cast.story() == "-a -u +a"


async def test_a_restart_has_fresh_state_and_an_empty_mailbox():
    class Total(Actor):
        total = 0

        async def receive(self, message):
            self.total += message
            return self.total

    async with open_system() as system:
        address = system.root.spawn("total", Total)
        for message in (5, "not a number", 7):
            address.tell(message)
        await settled()
        assert await address.ask(1) == 1
        assert system.counts == {"crashes": 1, "restarts": 1, "dead_letters": 1}


@pytest.mark.parametrize("where", ["factory", "started", "drained", "stopped"])
async def test_a_crash_anywhere_in_an_actor_is_a_crash(where):
    faults, exits = [where], []

    def pass_by(place):
        if place in faults:
            raise ValueError(faults.pop())

    class Fragile(Actor):
        def __init__(self):
            pass_by("factory")

        async def started(self):
            pass_by("started")

        async def drained(self):
            pass_by("drained")
            if faults:
                self.exit()

        async def stopped(self):
            pass_by("stopped")

    async with open_system() as system:
        parent = system.root.supervise("p", on_exit=lambda child, error: exits.append(str(error)))
        addresses = [parent.spawn(name, Fragile, restart=Restart.TRANSIENT) for name in "a"]
        addresses.append(parent.spawn("next", Actor))
        await settled()
        assert [await address.ask(None) for address in addresses] == [None, None]
    assert exits == [where]


async def test_an_error_while_stopping_is_not_swallowed(caplog):
    class Messy(Actor):
        stopped = boom

    async with open_system() as system:
        await system.root.spawn("messy", Messy).ask(None)
    assert "boom" in caplog.text


async def test_crash_from_outside_interrupts_the_handler_once(cast):
    async with open_system() as system:
        address = cast.spawn(system.root, "a")
        address.tell(hang)
        await cast.story()
        address.crash(OSError())
        address.crash(OSError())
        assert await cast.story() == "-a +a"
        assert system.counts["crashes"] == 1


async def test_system_exit_in_an_actor_is_a_crash(cast):
    async def quit(actor):
        raise SystemExit

    async with open_system() as system:
        cast.spawn(system.root, "a").tell(quit)
        assert await cast.story() == "+a -a +a"


@pytest.mark.parametrize("strategy", ["one_for_one", "rest_for_one", "one_for_all"])
async def test_two_crashes_at_once_leave_everyone_running(cast, strategy):
    async with open_system(Policy(strategy, **AT_ONCE)) as system:
        addresses = [cast.spawn(system.root, name) for name in "abc"]
        await cast.story()
        addresses[2].tell(boom)
        addresses[0].tell(boom)
        await settled()
        assert [await address.ask(1) for address in addresses] == [1, 1, 1]
        last = {entry[1]: entry[0] for entry in (await cast.story()).split()}
        assert last == dict.fromkeys("ac" if strategy == "one_for_one" else "abc", "+")


async def test_two_restarts_that_wait_for_the_same_stop_start_each_child_once(cast):
    async with open_system(Policy("one_for_all", **AT_ONCE)) as system:
        cast.spawn(system.root, "a")
        addresses = [system.root.spawn(name, Actor) for name in "bc"]
        await cast.story()
        for address in addresses:
            address.crash(OSError())
        assert (await cast.story(), system.counts["restarts"]) == ("-a +a", 2)
        assert [await address.ask(None) for address in addresses] == [None, None]


# Starting and stopping


async def test_a_child_starts_only_after_those_before_it_even_in_a_subtree(cast):
    cast.starting["inner1"] = cast.gates["go"].wait
    async with open_system(Policy("one_for_all")) as system:
        first = cast.spawn(system.root, "first")
        inner = system.root.supervise("inner")
        cast.spawn(inner, "inner1"), cast.spawn(inner, "inner2"), cast.spawn(system.root, "last")
        assert await cast.story() == "+first"
        cast.gates["go"].set()
        assert await cast.story() == "+inner1 +inner2 +last"
        first.tell(boom)
        assert await cast.story() == "-first -last -inner2 -inner1 +first +inner1 +inner2 +last"


async def test_an_earlier_child_is_restarted_while_a_later_one_that_needs_it_is_starting(cast):
    async with open_system() as system:
        database = cast.spawn(system.root, "database")

        async def connect():
            await cast.gates["go"].wait()
            await database.ask("hello")

        cast.starting["client"] = connect
        cast.spawn(system.root, "client")
        await cast.story()
        database.tell(boom)
        await settled()
        cast.gates["go"].set()
        assert await cast.story() == "-database +database +client"


async def test_stopping_a_child_that_is_starting_lets_the_next_start(cast):
    cast.starting["stuck"] = hang
    async with open_system() as system:
        stuck, never = cast.spawn(system.root, "stuck"), cast.spawn(system.root, "never")
        cast.spawn(system.root, "next")
        await settled()
        await never.stop()
        await stuck.stop()
        assert sorted((await cast.story()).split()) == ["+next", "-stuck"]


@pytest.mark.parametrize("by", ["itself", "a cancelled task"])
@pytest.mark.parametrize("target", ["actor", "supervisor"])
async def test_a_stop_goes_through_even_if_its_caller_is_cancelled(cast, by, target):
    async with open_system() as system:
        parent = system.root.supervise("parent")
        _, address = cast.spawn(parent, "a"), cast.spawn(parent, "b")
        stop = address.stop if target == "actor" else parent.stop
        await cast.story()
        if by == "itself":
            address.tell(lambda actor: stop())
        else:
            with anyio.CancelScope() as scope:
                scope.cancel()
                await stop()
        assert await cast.story() == ("-b" if target == "actor" else "-b -a")
        assert not address.tell("anyone there?")


async def test_a_stopped_supervisor_takes_no_children(cast):
    async with open_system() as system:
        parent = system.root.supervise("parent")
        await parent.stop()
        with pytest.raises(ActorStopped):
            cast.spawn(parent, "a")


@pytest.mark.parametrize("how", ["cancelled", "raises"])
async def test_the_tree_stops_in_order_however_the_host_leaves(cast, how):
    tasks = len(anyio.get_running_tasks())
    with pytest.raises(ValueError if how == "raises" else TimeoutError), anyio.fail_after(60) as scope:
        async with open_system() as system:
            for name in "abc":
                cast.spawn(system.root, name).tell(hang)
            await cast.story()
            if how == "raises":
                await boom()
            scope.deadline = anyio.current_time()
            await hang()
    assert await cast.story() == "-c -b -a"
    assert len(anyio.get_running_tasks()) == tasks


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("worker", ["woken", "parked"])
async def test_the_tree_stops_when_asyncio_cancels_every_task(worker):
    others = asyncio.all_tasks()
    async with open_system() as system:
        address = system.root.spawn("a", Actor)
        await settled()
        if worker == "woken":
            address.tell(None)
        for task in asyncio.all_tasks() - others:
            task.cancel()
        await hang()
    assert address.retired


async def test_a_stop_after_the_system_has_closed_does_nothing(cast):
    async with open_system() as system:
        address = cast.spawn(system.root, "a")
        await cast.story()
    address.stop_soon()
    await address.stop()
    assert await cast.story() == "-a"


async def test_the_hosts_error_and_a_timers_are_both_raised():
    with pytest.raises(ExceptionGroup) as caught:
        async with open_system() as system:
            system.call_later(0, lambda: 1 / 0)
            try:
                await hang()
            finally:
                await boom()
    assert {type(error) for error in caught.value.exceptions} == {ZeroDivisionError, ValueError}


# Budgets


async def test_the_root_gives_up_past_its_intensity(cast):
    with pytest.raises(Escalated, match="root: 3 restarts") as caught:
        async with open_system(Policy(intensity=2, **AT_ONCE)) as system:
            cast.spawn(system.root, "bystander")
            cast.starting["a"] = boom
            cast.spawn(system.root, "a")
            await hang()
    assert str(caught.value.__cause__) == "boom"
    assert await cast.story() == "+bystander -a -a -a -bystander"


async def test_a_subtree_that_gives_up_is_restarted_whole_with_a_new_budget(cast):
    exits = []
    async with open_system() as system:
        top = system.root.supervise("top", Policy(**AT_ONCE), on_exit=lambda _, error: exits.append(error))
        inner = top.supervise("inner", Policy(intensity=1))
        a, _, _ = cast.spawn(inner, "a"), cast.spawn(inner, "b"), cast.spawn(top, "cousin")
        await cast.story()
        for story in ["-a +a", "-a -b +a +b"] * 2:
            a.tell(boom)
            assert await cast.story() == story
    assert [type(error) for error in exits] == [Escalated, Escalated]


async def test_escalation_climbs_each_level_to_the_root(cast):
    cast.starting["leaf"] = boom
    with pytest.raises(Escalated) as caught:
        async with open_system(Policy(intensity=1, **AT_ONCE)) as system:
            middle = system.root.supervise("middle", Policy(intensity=1, **AT_ONCE))
            cast.spawn(middle.supervise("low", Policy(intensity=1, **AT_ONCE)), "leaf")
            await hang()
    assert await cast.story() == " ".join(["-leaf"] * 8)
    assert str(caught.value.__cause__.__cause__.__cause__) == "boom"


async def test_a_temporary_subtree_that_gives_up_disturbs_nobody(cast):
    async with open_system(Policy(intensity=0)) as system:
        inner = system.root.supervise("inner", Policy(intensity=0), restart=Restart.TEMPORARY)
        a, b, cousin = cast.spawn(inner, "a"), cast.spawn(inner, "b"), cast.spawn(system.root, "cousin")
        await cast.story()
        a.tell(boom)
        b.tell(boom)
        await settled()
        assert (a.tell(1), b.tell(1), await cousin.ask(1)) == (False, False, 1)


async def test_a_supervisor_that_has_given_up_does_not_give_up_again():
    exits = []
    async with open_system() as system:
        top = system.root.supervise("top", on_exit=lambda _, error: exits.append(str(error.__cause__)))
        inner = top.supervise("inner", Policy(intensity=0))
        addresses = {name: inner.spawn(name, Actor) for name in "ab"}
        await settled()
        for name, address in addresses.items():
            address.crash(ValueError(name))
        await settled()
        assert (exits, system.counts["restarts"]) == (["a"], 1)


async def test_a_supervisor_that_is_stopped_while_it_gives_up_is_not_restarted(cast):
    class Slow(Actor):
        async def stopped(self):
            await cast.gates["go"].wait()

    async with open_system() as system:
        inner = system.root.supervise("inner", Policy(intensity=0))
        inner.spawn("slow", Slow)
        cast.spawn(inner, "a").tell(boom)
        assert await cast.story() == "+a -a"
        inner.stop_soon()
        await settled()
        cast.gates["go"].set()
        assert (await cast.story(), system.counts) == ("", {"crashes": 1})


def in_virtual_time(main):
    return trio.run(main, clock=trio.testing.MockClock(autojump_threshold=0))


def test_backoff_doubles_up_to_its_cap(cast):
    times = []

    async def note():
        times.append(anyio.current_time())
        await boom()

    async def main():
        cast.starting["a"] = note
        policy = Policy(intensity=6, period_seconds=100, backoff_seconds=1, max_backoff_seconds=5)
        async with open_system(policy) as system:
            cast.spawn(system.root, "a")
            await hang()

    with pytest.raises(Escalated):
        in_virtual_time(main)
    assert [later - earlier for earlier, later in itertools.pairwise(times)] == [0, 1, 2, 4, 5, 5]


def test_crashes_older_than_the_period_are_forgotten(cast):
    async def main():
        async with open_system(Policy(intensity=1, period_seconds=5)) as system:
            address = cast.spawn(system.root, "a")
            for _ in range(4):
                address.tell(boom)
                await anyio.sleep(6)
            return system.counts["restarts"]

    assert in_virtual_time(main) == 4


def test_backoffs_that_overlap_keep_the_order_and_start_no_child_twice(cast):
    async def main():
        policy = Policy("rest_for_one", period_seconds=100, backoff_seconds=10, max_backoff_seconds=20)
        async with open_system(policy) as system:
            a, b = (cast.spawn(system.root, name) for name in "ab")
            for address in (b, b, a):
                await anyio.sleep(1)
                address.crash(OSError())
            await anyio.sleep(60)
            assert cast.log[-2:] == ["+a", "+b"]

    in_virtual_time(main)
    for name in "ab":
        signs = "".join(entry[0] for entry in cast.log if entry[1] == name)
        assert signs == "+-" * (len(signs) // 2)


def test_a_child_that_is_stopped_during_its_backoff_stays_stopped(cast):
    async def main():
        async with open_system(Policy(backoff_seconds=10, max_backoff_seconds=10)) as system:
            address = cast.spawn(system.root, "a")
            cast.starting["stuck"] = hang
            cast.spawn(system.root, "stuck")
            for _ in range(2):
                address.tell(boom)
                await anyio.sleep(1)
            await address.stop()
            await anyio.sleep(20)
            return " ".join(cast.log)

    assert in_virtual_time(main) == "+a -a +a -a"


async def test_messages_wait_out_a_backoff(cast):
    async with open_system(Policy(backoff_seconds=0.01)) as system:
        address = cast.spawn(system.root, "a")
        for _ in range(3):
            with pytest.raises(ActorStopped):
                await address.ask(boom)
        assert await address.ask("kept") == "kept"


async def test_shutdown_does_not_wait_for_a_backoff(cast):
    async with open_system(Policy(backoff_seconds=1000, max_backoff_seconds=1000)) as system:
        cast.starting["a"] = boom
        cast.spawn(system.root, "a")
        await settled()
    assert await cast.story() == "-a -a"
