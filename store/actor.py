"""The store actor: this process's only writer. All the runs that are ready share each commit."""

import logging
from collections import Counter, OrderedDict
from collections.abc import Awaitable, Callable, Collection, Sequence
from typing import Any, TypeVar

import anyio

from perdure.graph.errors import StoreError, StoreUnavailable
from perdure.graph.facts import Fact
from perdure.graph.state import State
from perdure.graph.values import Blobs
from perdure.store.backend import Append, Backend, Saving
from perdure.store.drivers import Driver
from perdure.store.journal import Journal
from perdure.supervisor import Actor, ActorStopped, Reply, Supervisor

logger = logging.getLogger("perdure.store")

T = TypeVar("T")
Call = Callable[[Backend], Any]
# For fault injection: is given a batch and the way to commit it, and must return that commit's outcomes.
AroundCommit = Callable[[list[Append], Callable[[], Awaitable[list[Saving]]]], Awaitable[list[Saving]]]

PATIENCE_SECONDS = 10.0
CACHE_BYTES = 32 << 20


async def patiently(attempt: Callable[[], Awaitable[T]], seconds: float = PATIENCE_SECONDS) -> T:
    """Try until the store is available again, or the time is up."""
    deadline, pause = None, 0.005
    while True:
        try:
            return await attempt()
        except (StoreUnavailable, ActorStopped) as error:
            deadline = deadline or anyio.current_time() + seconds
            if anyio.current_time() >= deadline:
                raise StoreUnavailable(str(error)) from error.__cause__
        await anyio.sleep(pause)
        pause = min(2 * pause, 0.5)


class Store:
    """What outlives the actor's restarts: the connection, and the journals that have something to save."""

    def __init__(
        self, backend: Backend, driver: Driver, now: Callable[[], float], around_commit: AroundCommit | None
    ) -> None:
        self.backend, self.driver, self.now, self.around_commit = backend, driver, now, around_commit
        self.dirty: dict[Journal, None] = {}
        self.paused: str | None = None  # why nothing can be saved at the moment
        self.counts: Counter[str] = Counter()
        self.on_saved: Callable[[State, int, Sequence[Fact]], object] | None = None
        self._cache: OrderedDict[str, bytes] = OrderedDict()
        self._cached_bytes = 0

    def start(self, supervisor: Supervisor) -> None:
        self.address = supervisor.spawn("store", lambda: StoreActor(self), capacity=4096)

    def save(self, journal: Journal) -> None:
        self.dirty[journal] = None
        self.address.nudge()

    async def call(self, function: Callable[[Backend], T], patience_seconds: float = PATIENCE_SECONDS) -> T:
        """Run blocking code against the back end. It may be run more than once."""

        async def attempt() -> T:
            if self.address.retired:
                raise StoreError(
                    f"{self.backend.name} has been closed; use runs inside the `async with` block"
                )
            result: T = await self.address.ask(function)
            return result

        return await patiently(attempt, patience_seconds)

    async def blobs(self, digests: Collection[str], patience_seconds: float = PATIENCE_SECONDS) -> Blobs:
        found = {name: self._cache[name] for name in digests if name in self._cache}
        if missing := set(digests).difference(found):
            found |= await self.call(lambda backend: backend.blobs(missing), patience_seconds)
        self.remember(found)
        return found

    def remember(self, blobs: Blobs) -> None:
        for name, data in blobs.items():
            self._cached_bytes += len(data) - len(self._cache.pop(name, b""))
            self._cache[name] = data
        while self._cached_bytes > CACHE_BYTES:
            self._cached_bytes -= len(self._cache.popitem(last=False)[1])


class StoreActor(Actor):
    def __init__(self, store: Store) -> None:
        self._store = store
        self._calls: list[tuple[Call, Reply]] = []
        self._pause_seconds = 0.0
        self._resting = self._gathering = False

    async def receive(self, message: Call | None) -> None:
        if message is not None:
            self._calls.append((message, self.defer()))

    async def drained(self) -> None:
        if self._store.dirty and not self._resting:
            if self.address.system.backlog and not self._gathering:
                # Turns that are queued go first: a freed slot's next claim can then share this commit.
                self._gathering = True
                self.address.deliver(None)
                return
            self._gathering = False
            await self._commit()
        if self._calls:
            calls, self._calls = self._calls, []
            results = await self._store.driver.call(lambda: [self._run(call) for call, _ in calls])
            for (_, reply), (result, error) in zip(calls, results, strict=True):
                reply.set(result) if error is None else reply.fail(error)

    def _run(self, call: Call) -> tuple[Any, Exception | None]:
        try:
            return call(self._store.backend), None
        except Exception as error:
            return None, error

    async def _commit(self) -> None:
        store, now = self._store, self._store.now()
        journals, appends = [], []
        for journal in list(store.dirty):
            if (append := journal.offer(now)) is None:
                del store.dirty[journal]
            else:
                journals.append(journal)
                appends.append(append)
        if not appends:
            return

        def commit() -> Awaitable[list[Saving]]:
            return store.driver.call(lambda: store.backend.commit(appends))

        outcomes: Sequence[Saving | Exception]
        try:
            outcomes = await (
                commit() if store.around_commit is None else store.around_commit(appends, commit)
            )
        except StoreUnavailable as error:
            self._pause(error)
            return
        except StoreError as error:
            outcomes = [error] * len(appends)
        if store.paused is not None:
            logger.warning("%s takes writes again", store.backend.name)
            store.paused, self._pause_seconds = None, 0.0
        store.counts["commits"] += 1
        store.counts["appends"] += len(appends)
        for index, (journal, append) in enumerate(zip(journals, appends, strict=True)):
            del store.dirty[journal]
            if append.blobs:  # values, for the nodes that come next; a graph is not read that way
                graph = append.created.graph.digest
                store.remember({name: data for name, data in append.blobs.items() if name != graph})
            if outcomes[index] is Saving.SAVED and store.on_saved is not None:
                store.on_saved(journal.state, append.seq, append.facts)
            journal.settle(outcomes[index])

    def _pause(self, error: StoreUnavailable) -> None:
        if self._store.paused is None:
            logger.warning("work is paused until the store takes writes again: %s", error)
        self._store.paused, self._resting = str(error), True
        self._store.counts["store_retries"] += 1
        self._pause_seconds = min(max(2 * self._pause_seconds, 0.005), 1.0)
        self.address.system.call_later(self._pause_seconds, self._try_again)

    def _try_again(self) -> None:
        self._resting = False
        self.address.deliver(None)
