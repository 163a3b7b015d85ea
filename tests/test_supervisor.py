"""The actor kernel on its own."""

import contextvars
import itertools
import logging
from collections import defaultdict

import anyio
import pytest
import trio.testing

from perdure.supervisor import Actor, ActorStopped, Escalated, Policy, Restart, open_system

pytestmark = pytest.mark.anyio

settled = anyio.wait_all_tasks_blocked
AT_ONCE = {"backoff_seconds": 0}


class Cast:
    """Makes actors that note their starts and stops, and run any async function that they are sent."""

    def __init__(self):
        self.log, self.gates, self.starting = [], defaultdict(anyio.Event), {}

    def spawn(self, supervisor, name, **options):
        cast = self

        class Player(Actor):
            async def started(self):
                if name in cast.starting:
                    await cast.starting[name]()
                await anyio.lowlevel.checkpoint()
                cast.log.append(f"+{name}")

            async def receive(self, message):
                return await message(self) if callable(message) else message

            async def stopped(self):
                await anyio.lowlevel.checkpoint()
                cast.log.append(f"-{name}")

        return supervisor.spawn(name, Player, **options)

    async def story(self):
        await settled()
        told, self.log = " ".join(self.log), []
        return told


async def boom(actor=None):
    raise ValueError("boom")


async def leave(actor):
    actor.exit()


async def hang(actor=None):
    await anyio.sleep_forever()


@pytest.fixture
def cast():
    return Cast()


# Messages


async def test_messages_are_handled_in_order_one_at_a_time_and_in_batches():
    log = []

    class Batcher(Actor):
        async def receive(self, message):
            log.append(message)
            await anyio.lowlevel.checkpoint()
            log.append(message)
            return message * 2

        async def drained(self):
            log.append("drained")

    async with open_system() as system:
        address = system.root.spawn("a", Batcher)
        assert address.tell(1)
        await address.send(2)
        assert await address.ask(3) == 6
    assert log == [1, 1, 2, 2, 3, 3, "drained"]


async def test_an_answer_can_be_deferred_and_is_given_once(cast):
    replies = []

    async def later(actor):
        replies.append(actor.defer())

    async def answer(actor):
        replies[0].set("first")
        replies[0].set("second")
        replies[0].fail(KeyError())
        actor.defer().set("to nobody")

    async with open_system() as system:
        address = cast.spawn(system.root, "a")
        system.call_later(0, lambda: address.tell(answer))
        assert await address.ask(later) == "first"
        assert await replies[0].wait() == "first"


async def test_a_busy_actor_starves_no_other(cast):
    turns = itertools.count()

    async def again(actor):
        next(turns)
        actor.address.tell(again)

    async with open_system() as system:
        busy, other = cast.spawn(system.root, "busy"), cast.spawn(system.root, "other")
        await settled()
        busy.tell(again)
        assert await other.ask("heard") == "heard"
    assert next(turns) > 1000


async def test_actors_that_wait_do_so_side_by_side(cast):
    waiting = []

    async def wait(actor):
        waiting.append(actor)
        await hang()

    async with open_system() as system:
        for address in [cast.spawn(system.root, str(n)) for n in range(50)]:
            address.tell(wait)
        await settled()
        assert len(waiting) == 50


async def test_context_variables_do_not_pass_between_actors(cast):
    variable = contextvars.ContextVar("variable", default="clean")
    seen = []

    async def dirty(actor):
        seen.append(variable.get())
        variable.set("dirty")

    async with open_system() as system:
        addresses = [cast.spawn(system.root, name) for name in "abc"]
        await settled()
        for address in addresses:
            address.tell(dirty)
        await settled()
    assert seen == ["clean"] * 3


async def test_an_interceptor_can_take_one_way_messages(cast):
    async with open_system() as system:
        address = cast.spawn(system.root, "a")
        system.intercept = lambda to, message: message is boom
        assert address.tell(boom)
        assert await address.ask("alive") == "alive"


# Full mailboxes


async def test_a_full_mailbox_refuses_tell_and_slows_send_and_ask(cast):
    heard, gate = [], anyio.Event()

    def note(number):
        async def message(actor):
            await gate.wait()
            heard.append(number)

        return message

    async with open_system() as system, anyio.create_task_group() as tasks:
        address = cast.spawn(system.root, "slow", capacity=2)
        address.tell(note(0))
        await settled()
        assert [address.tell(note(number)) for number in (1, 2, 99)] == [True, True, False]
        for number in range(3, 9):
            tasks.start_soon(address.send if number % 2 else address.ask, note(number))
        await settled()
        assert (address.depth, system.counts["dead_letters"]) == (2, 1)
        gate.set()
        await settled()
    assert sorted(heard) == list(range(9))


async def test_a_stop_passes_the_backlog_and_accounts_for_it(cast):
    refused = []

    async def send(address):
        try:
            await address.send("unheard")
        except ActorStopped as error:
            refused.append(error)

    async with open_system() as system:
        address = cast.spawn(system.root, "slow", capacity=3)
        address.tell(hang)
        await settled()
        async with anyio.create_task_group() as tasks:
            for _ in range(10):
                tasks.start_soon(send, address)
            await settled()
            assert address.depth == 3
            await address.stop()
        assert system.counts["dead_letters"] + len(refused) == 10
        assert not address.tell("late")
        with pytest.raises(ActorStopped, match="root/slow"):
            await address.ask("late")
    assert await cast.story() == "+slow -slow"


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


# Timers


async def test_timers_ring_in_order_of_time_unless_cancelled():
    rung, last = [], anyio.Event()
    async with open_system() as system:
        for _ in range(3000):
            system.call_later(1000, rung.append).cancel()
        await settled()
        system.call_later(0, lambda: rung.append("cancelled")).cancel()
        system.call_later(0, lambda: rung.append("first"))
        system.call_later(0.01, lambda: rung.append("second"))
        system.call_later(0.01, last.set)
        await last.wait()
    assert rung == ["first", "second"]
