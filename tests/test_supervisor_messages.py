"""The actor kernel on its own: messages, mailboxes and timers."""

import contextvars
import itertools

import anyio
import pytest
from supervisor_kit import Cast, boom, hang, settled

from perdure.supervisor import Actor, ActorStopped, open_system

pytestmark = pytest.mark.anyio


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
