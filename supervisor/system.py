"""An actor system: the root supervisor, and the tasks and timers that everything below it runs on."""

import contextlib
from collections import Counter
from collections.abc import AsyncIterator, Callable, Sized

import anyio

from perdure.supervisor.actor import Address
from perdure.supervisor.child import Restart
from perdure.supervisor.dispatcher import Dispatcher
from perdure.supervisor.timers import Timers
from perdure.supervisor.tree import DEFAULT_POLICY, Policy, Supervisor


class System:
    def __init__(self, dispatcher: Dispatcher, timers: Timers, policy: Policy) -> None:
        self.submit = dispatcher.submit
        self.backlog: Sized = dispatcher.jobs  # the turns and jobs that are queued
        self.call_later = timers.call_later
        self.counts: Counter[str] = Counter()  # crashes, restarts, dead_letters
        # For fault injection: sees each one-way message, and returns True to take it out of delivery.
        self.intercept: Callable[[Address, object], bool] | None = None
        self.root = Supervisor("root", policy, Restart.TEMPORARY, None)
        self.root.system = self
        self.root._start()


@contextlib.asynccontextmanager
async def open_system(
    policy: Policy = DEFAULT_POLICY, *, slice_seconds: float = 0.002
) -> AsyncIterator[System]:
    """Run a supervision tree for the length of a block. Raises Escalated if the root gives up.

    Actors hand the event loop back to the host at least every `slice_seconds`, between turns.
    """
    try:
        async with anyio.create_task_group() as tasks:
            dispatcher, timers = Dispatcher(tasks, slice_seconds), Timers()
            tasks.start_soon(timers.run)
            system = System(dispatcher, timers, policy)
            try:
                yield system
            finally:
                try:
                    with anyio.CancelScope(shield=True):
                        await system.root._stop()
                finally:
                    timers.close()
                    dispatcher.close()
    except BaseExceptionGroup as group:
        if len(group.exceptions) > 1:
            raise
        lone = group.exceptions[0]
    else:
        return
    raise lone  # outside the handler, so that the caller's own exception keeps its context
