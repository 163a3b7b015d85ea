"""Actors, their addresses and their bounded mailboxes."""

import logging
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import anyio

from perdure.supervisor.child import Child, Restart
from perdure.supervisor.native import Signal, new_signal

if TYPE_CHECKING:
    from perdure.supervisor.tree import Supervisor

logger = logging.getLogger("perdure.supervisor")

# After this many messages an actor goes to the back of the queue, so that it cannot starve the others.
TURN_MESSAGES = 1024


class ActorStopped(Exception):
    """The actor crashed or stopped before it answered. Its crash, if any, is the `__cause__`."""


class Reply:
    """An answer that is given at most once."""

    __slots__ = ("_error", "_owed", "_signals", "_value", "done")

    def __init__(self) -> None:
        self.done = False
        self._value: Any = None
        self._error: BaseException | None = None
        self._signals: list[Signal] = []
        self._owed: dict[Reply, None] | None = None

    def set(self, value: object = None) -> None:
        if not self.done:
            self.done, self._value = True, value
            if self._owed is not None:
                del self._owed[self]
            for signal in self._signals:
                if not signal.done():
                    signal.set_result(None)

    def fail(self, error: BaseException) -> None:
        if not self.done:
            self._error = error
            self.set()

    async def wait(self) -> Any:
        if not self.done:
            self._signals.append(signal := new_signal())
            await signal
        if self._error is not None:
            raise self._error
        return self._value


class Actor:
    """Subclass it. Each start makes a new instance, and only one of its methods runs at a time."""

    address: "Address"

    async def started(self) -> None:
        """Runs before the first message. Later siblings wait for it."""

    async def receive(self, message: Any) -> Any:
        """Handle one message. The return value answers an `ask`; an exception is a crash."""

    async def drained(self) -> None:
        """Runs after the start and after each batch of messages: the place for work that they can share."""

    async def stopped(self) -> None:
        """Runs last, shielded from cancellation, however the actor ends."""

    def defer(self) -> Reply:
        """Take over the answer to the current message, to give it later."""
        reply, self.address._reply = self.address._reply, None
        return reply or Reply()

    def exit(self) -> None:
        """End normally, once the current method returns."""
        self.address._ending = True


class Address(Child):
    """Where an actor is reached. It outlives restarts; the mailbox does not."""

    __slots__ = (
        "_actor",
        "_busy",
        "_ending",
        "_error",
        "_factory",
        "_fresh",
        "_halted",
        "_mailbox",
        "_owed",
        "_reply",
        "_room",
        "_scope",
        "_up",
        "capacity",
        "retired",
    )

    parent: "Supervisor"

    def __init__(
        self, parent: "Supervisor", name: str, factory: Callable[[], Actor], restart: Restart, capacity: int
    ) -> None:
        self.parent, self.system, self.name, self.restart = parent, parent.system, name, restart
        self.capacity = capacity
        self.retired = False
        self._factory = factory
        self._actor: Actor | None = None
        self._mailbox: deque[tuple[Any, Reply | None]] | tuple[()] = ()  # made on first use
        self._owed: dict[Reply, None] = {}
        self._reply: Reply | None = None
        self._room: anyio.Event | None = None
        self._halted: Reply | None = None
        self._scope: anyio.CancelScope | None = None
        self._error: BaseException | None = None
        self._up = self._busy = self._fresh = self._ending = False

    @property
    def depth(self) -> int:
        """How many messages are waiting."""
        return len(self._mailbox)

    def tell(self, message: object) -> bool:
        """Queue a message without waiting. False if the mailbox is full or the actor has gone for good."""
        intercept = self.system.intercept
        return (intercept is not None and intercept(self, message)) or self.deliver(message)

    def nudge(self) -> None:
        """`tell(None)`, unless a message is waiting already: for an actor whose work is in `drained`."""
        if not self._mailbox and (self.system.intercept is None or not self.system.intercept(self, None)):
            self.deliver(None)

    def deliver(self, message: object, reply: Reply | None = None) -> bool:
        """`tell`, past the system's interceptor."""
        mailbox = self._mailbox
        if self.retired or len(mailbox) >= self.capacity:
            self.system.counts["dead_letters"] += 1
            return False
        if isinstance(mailbox, tuple):
            mailbox = self._mailbox = deque()
        mailbox.append((message, reply))
        if not self._busy and self._up:
            self._busy = True
            self.system.submit(self._turn)
        return True

    async def send(self, message: object) -> None:
        """Queue a message, waiting for room. Raises ActorStopped if the actor has gone for good."""
        if self.retired or len(self._mailbox) >= self.capacity:
            await self._wait_for_room()
        self.tell(message)

    async def ask(self, message: object) -> Any:
        """Queue a message and wait for the answer. Raises ActorStopped if the actor ends first."""
        if self.retired or len(self._mailbox) >= self.capacity:
            await self._wait_for_room()
        reply = Reply()
        reply._owed = self._owed
        self._owed[reply] = None
        self.deliver(message, reply)
        return await reply.wait()

    def crash(self, error: BaseException) -> None:
        """End the actor as if it had raised `error`."""
        if self._up and not self._ending:
            self._error = error
            self._end()

    async def _wait_for_room(self) -> None:
        while len(self._mailbox) >= self.capacity:
            self._room = self._room or anyio.Event()
            await self._room.wait()
        if self.retired:
            raise ActorStopped(f"{self.path} has stopped")

    def _start(self) -> bool:
        if self._up:
            return True
        self._up = self._busy = self._fresh = True
        self._ending = False
        self.system.submit(self._turn)
        try:
            self._actor = self._factory()
        except Exception as error:
            self.crash(error)
            return False
        self._actor.address = self
        return type(self._actor).started is Actor.started

    async def _turn(self, scope: anyio.CancelScope) -> None:
        actor = self._actor
        self._scope = scope
        try:
            if actor is not None and not self._ending:
                if self._fresh:
                    self._fresh = False
                    if type(actor).started is not Actor.started:
                        await actor.started()
                        self.parent._started(self)
                mailbox, left = self._mailbox, TURN_MESSAGES
                while mailbox and left and not self._ending:
                    left -= 1
                    message, self._reply = mailbox.popleft()
                    answer = await actor.receive(message)
                    if self._reply is not None:
                        self._reply.set(answer)
                self._make_room()
                if not self._ending:
                    await actor.drained()
        except (KeyboardInterrupt, GeneratorExit):
            self._ending = True
            raise
        except BaseException as error:
            if not (scope.cancel_called and isinstance(error, anyio.get_cancelled_exc_class())):
                self._error = error
            self._ending = True
        finally:
            self._scope = self._reply = None
            if self._ending:
                await self._finish()
            elif self._mailbox:
                self.system.submit(self._turn)
            else:
                self._busy = False

    def _end(self) -> None:
        self._ending = True
        if self._scope is not None:
            self._scope.cancel()
        elif not self._busy:
            self._busy = True
            self.system.submit(self._turn)

    async def _finish(self) -> None:
        actor, self._actor = self._actor, None
        if actor is not None and type(actor).stopped is not Actor.stopped:
            try:
                with anyio.CancelScope(shield=True):
                    await actor.stopped()
            except Exception as error:
                self._error = self._error or error
        self._up = self._busy = False
        self._empty()
        cause, halted, self._error, self._halted = self._error, self._halted, None, None
        if halted is not None:
            halted.set()
            if cause is not None:
                logger.warning("%r crashed while it was being stopped", self.path, exc_info=cause)
        else:
            self.parent._exited(self, cause)

    async def _halt(self) -> None:
        if self._up:
            halted = self._halted = self._halted or Reply()
            self._end()
            await halted.wait()

    def _retire(self) -> None:
        self.retired = True
        self._empty()

    def _empty(self) -> None:
        if self._mailbox:
            self.system.counts["dead_letters"] += len(self._mailbox)
            self._mailbox = ()
        while self._owed:
            stopped = ActorStopped(f"{self.path} stopped before it answered")
            stopped.__cause__ = self._error
            next(reversed(self._owed)).fail(stopped)
        self._make_room()

    def _make_room(self) -> None:
        if self._room is not None:
            self._room.set()
            self._room = None
