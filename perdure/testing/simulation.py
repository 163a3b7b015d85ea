"""The real actors in virtual time: start a run, inject faults, let them stop, and demand an end."""

import concurrent.futures
import contextlib
import logging
import math
import random
import threading
import traceback
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import anyio
import trio
import trio._core._run as trio_scheduler
import trio.testing

from perdure.actors.starter import as_document
from perdure.app import App
from perdure.graph import facts as f
from perdure.graph.errors import InvalidGraph, PerdureError, StoreError, UsageError
from perdure.handle import Run
from perdure.runtime import Runtime
from perdure.snapshot import Snapshot
from perdure.store.backend import Append
from perdure.store.sqlite import Memory, MemoryBackend
from perdure.supervisor import ActorStopped
from perdure.testing import inquest, meddling
from perdure.testing.faults import Dice, Faults, InjectedFault
from perdure.testing.hosts import Host
from perdure.testing.ledger import Ledger
from perdure.testing.person import Person
from perdure.testing.report import Report
from perdure.testing.scan import DURABLE, LOST_NODE, Violation
from perdure.testing.witness import Function, Witness

EPOCH_SECONDS = 1_800_000_000.0
QUIET_SECONDS = 2 * 3600.0  # longer than any sweep or injected delay
LONGEST_CALL_SECONDS = 30 * 86_400.0
MOST_COMMITS_PER_NODE = 2000
MOST_LOOKS_AT_ONE_INSTANT = 20_000
MOST_IDLE_COMMITS = 200
MOST_HOSTS = 3
NO_CRASH = "no actor crashes by itself"

_CALLS_A_PERSON = (f.Asked, f.Halted)
_BOOKKEEPING = (f.Adopted, f.Released, f.Paused, f.Reported, f.ChildMoved)
# Trio's scheduler and the loggers belong to the process, so simulations take turns with them.
_turn = threading.Lock()


class Simulation:
    root = "simulated"

    def __init__(
        self,
        app: App,
        graph: Any,
        input: Any,
        seed: int,
        faults: Faults | None,
        fakes: Mapping[str, Function] | None,
        answers: Mapping[str, Any] | None,
        options: Mapping[str, Any],
        crash_at: tuple[int, str] | None = None,
    ) -> None:
        self.app, self.seed, self.crash_at, self.options = app, seed, crash_at, dict(options)
        self._start = {name: self.options.pop(name, None) for name in ("budget", "capabilities")}
        if "workspace" in options:
            raise UsageError("a workspace is not simulated; give fakes to the actions that use one")
        Runtime(":memory:", app, **self.options)  # so that a mistaken option raises here
        self._graph, self._input = as_document(graph), input
        nodes = self._graph.get("nodes") if isinstance(self._graph, dict) else None
        self._nodes = len(nodes) if isinstance(nodes, list) else 0
        self.dice = Dice(seed)
        self.dice.load(faults, self._nodes)
        self.memory, self.ledger, self._clock = (
            Memory(),
            Ledger(),
            trio.testing.MockClock(autojump_threshold=0),
        )
        self.witness, self.person = Witness(self, fakes or {}), Person(self, answers or {})
        self.disk = MemoryBackend(self.memory)  # the simulation's own view, which no fault touches
        self.violations: list[Violation] = []
        self.full_until = 0.0
        self._hosts: list[Host] = []
        self._client: Host | None = None
        self._refusal: PerdureError | None = None
        self._ids = self._pending = self._looks = self._idle_commits = 0
        self._instant = 0.0
        self._stopped = False
        self._bell, self._scope = trio.Event(), trio.CancelScope()

    def run(self) -> Report:
        self.disk.open()
        with _turn, _seeded_trio(self.seed), _overheard(self.crashed):
            _apart_from_any_loop(lambda: trio.run(self._main, clock=self._clock))
        if self._refusal is not None:
            raise self._refusal
        snapshot, found = inquest.conclude(self.disk, self.ledger, self.root, settled=not self.violations)
        counts, digest = (self.dice.faults, self.dice.points), self.ledger.digest()
        return Report(
            self.seed, self.violations + found, *counts, digest, self._instant, snapshot, self.ledger
        )

    # What hosts, the witness and the person use

    @property
    def seconds(self) -> float:
        return self._clock.current_time()

    def now(self) -> float:
        seconds = self.seconds
        if not self._stopped:
            self._looks, self._instant = (self._looks + 1 if seconds == self._instant else 0), seconds
        if self._looks > MOST_LOOKS_AT_ONE_INSTANT + 100 * self._nodes:
            self.violate(LOST_NODE, self.root, "the runtime spins, and no time passes")
            raise InjectedFault("the simulation is over")
        return EPOCH_SECONDS + seconds

    def new_id(self) -> str:
        self._ids += 1
        return f"{self._ids:024x}"

    def note(self, who: str, text: str) -> None:
        if not self._stopped:
            self.ledger.note(self.seconds, who, text)

    def violate(self, guarantee: str, run: str, message: str) -> None:
        if not self._stopped:
            self.violations.append(Violation(guarantee, run, message))
            self.note("VIOLATION", str(self.violations[-1]))
            self.stop()

    def refuse(self, refusal: PerdureError) -> None:
        if not self._stopped:
            self._refusal = refusal
            self.stop()

    def stop(self) -> None:
        """Callable from a body's thread too."""
        self._stopped = True
        for host in self._hosts:
            host.lost = True
        self._token.run_sync_soon(self._scope.cancel)

    def crashed(self, who: str, error: BaseException) -> None:
        cause: BaseException | None = error
        while cause is not None:
            if isinstance(cause, InjectedFault | StoreError | ActorStopped):
                return
            cause = cause.__cause__
        if isinstance(error, PerdureError) and not self.ledger.commits:
            self.refuse(error)
        self.violate(NO_CRASH, self.root, f"{who}: {''.join(traceback.format_exception(error))}")

    def committed(self, host: Host, appends: Sequence[Append]) -> None:
        self.ledger.commits += 1
        for append in appends:
            for seq, fact in enumerate(self.ledger.add(self.seconds, host.name, append), append.seq):
                self.witness.saw(host, append.run, seq, fact)
                self._nodes += len(fact.items) if isinstance(fact, f.Expanded) else 0
                if isinstance(fact, _CALLS_A_PERSON) and self.dice.random() < 0.5:
                    self._bell.set()  # while other nodes may still be running
            if append.header and (append.header.wake_at is None or append.header.state == "WAITING"):
                self._bell.set()
            for kind in meddling.COMMANDS:
                if self.dice.strikes(kind):
                    self.later(partial(meddling.meddle, self, kind, append.run))
        idle = all(isinstance(fact, _BOOKKEEPING) for append in appends for fact in append.facts)
        self._idle_commits = self._idle_commits + 1 if idle else 0
        if self._idle_commits > MOST_IDLE_COMMITS + 10 * len(self.ledger.facts):
            self.violate(LOST_NODE, appends[0].run, "it is taken up and put down for ever, and nothing moves")
        elif self.ledger.commits > MOST_COMMITS_PER_NODE * (self._nodes + 5):
            self.violate(LOST_NODE, self.root, f"the run has not ended after {self.ledger.commits:,} commits")

    def later(self, task: Callable[[], Awaitable[object]]) -> None:
        """Begin something that the simulation must wait for."""

        async def pending() -> None:
            try:
                await task()
            except Exception as error:
                self.crashed("a command", error)
            self._pending -= 1
            self._bell.set()

        if not self._stopped:
            self._pending += 1
            self._tasks.start_soon(pending)

    def replace(self, host: Host) -> None:
        """A host is going or has stalled. Another comes, unless enough are left."""

        async def restart() -> None:
            await trio.sleep(self.dice.seconds(0.0001, 10))
            sound = [other for other in self._serving() if not other.stalled]
            if not sound or (len(sound) < MOST_HOSTS - 1 and self.dice.random() < 0.3):
                self._launch(serves=True)

        self.later(restart)

    def _launch(self, serves: bool) -> Host:
        host = Host(self, f"process {len(self._hosts) + 1}", serves)
        self._hosts.append(host)
        self.note(host.name, "starts" if serves else "starts, as a client")
        self._processes.start_soon(host.live)
        return host

    def _serving(self) -> list[Host]:
        return [host for host in self._hosts if not host.leaving and host is not self._client]

    async def any_host(self) -> Host:
        """An open runtime or, at times, a client in a process of its own."""
        hosts = [host for host in self._serving() if host.opened.is_set()]
        if hosts and (not self.dice.rates or self.dice.random() < 0.7):
            return self.dice.choice(hosts)
        self._client = client = self._client or self._launch(serves=False)
        await client.opened.wait()
        await trio.lowlevel.checkpoint()
        return client

    async def reach(self, run: str) -> Run:
        return Run((await self.any_host()).api._engine, run)

    async def observe(self, run: Run) -> Snapshot:
        live, snapshot = run._engine.driving(run.id), await run.snapshot(results=False)
        if live and (violation := inquest.compare(self.disk, self.ledger, snapshot)):
            self.violate(violation.guarantee, violation.run, violation.message)
            await trio.sleep_forever()
        return snapshot

    def may_still_act(self, run: str, node: str) -> bool:
        """Whether some process has yet to stop a body, or an undo, that it began for the node."""
        for host in self._hosts:
            scheduler = None if host.lost else host.scheduler
            if scheduler is not None and (live := scheduler.live.get(run)):
                displaced = scheduler.owner != self.ledger.headers[run].owner
                if node in live.attempts or (live.chores and displaced):
                    return True
        return False

    # The course of a simulation

    async def _main(self) -> None:
        self._token = trio.lowlevel.current_trio_token()
        async with trio.open_nursery() as self._processes:
            try:
                with self._scope:
                    async with trio.open_nursery() as self._tasks:
                        try:
                            with self._in_time("start"):
                                await self._begin()
                            await self._wait_for_the_end()
                        except Exception as error:
                            self.crashed("a command", error)
                        self.stop()
            finally:
                self._stopped = True
                for host in self._hosts:
                    host.leave(lost=True)

    async def _begin(self) -> None:
        for _ in range(2 if self.dice.rates.get("takeover") and self.dice.random() < 0.3 else 1):
            await self._launch(serves=True).opened.wait()
        while True:
            try:
                await (await self.any_host()).api.start(self._graph, self._input, self.root, **self._start)
                break
            except (StoreError, ActorStopped):
                await trio.sleep(1)
            except PerdureError as error:
                if self.ledger.commits and not isinstance(error, InvalidGraph):
                    raise
                self.refuse(error)
                await trio.sleep_forever()
        if self.root not in self.ledger.facts:
            self.violate(DURABLE, self.root, "start returned before the run was stored")

    async def _wait_for_the_end(self) -> None:
        ledger, quiet_seconds, pause_seconds = self.ledger, 0.0, 1.0
        while True:
            commits, now = ledger.commits, EPOCH_SECONDS + self.seconds
            timer = max((header.wake_at or 0 for header in ledger.headers.values()), default=0)
            seconds = pause_seconds if self.person.unfinished else QUIET_SECONDS + max(timer - now, 0)
            with trio.move_on_after(seconds) as silence:
                await self._bell.wait()
            await trio.sleep(self.dice.seconds(0.0001, 2))
            self._bell, before_look = trio.Event(), ledger.commits
            with self._in_time("a person's command"):
                await self.person.look()
            resting = all(header.wake_at is None for header in ledger.headers.values())
            if resting and ledger.commits == before_look and not self._pending and not self.person.unfinished:
                return
            if ledger.commits != commits:
                quiet_seconds, pause_seconds = 0.0, 1.0
            elif silence.cancelled_caught:
                quiet_seconds += min(seconds, QUIET_SECONDS)
                pause_seconds = min(2 * pause_seconds, QUIET_SECONDS)
                self._demand_progress(quiet_seconds)

    @contextlib.contextmanager
    def _in_time(self, what: str) -> Iterator[None]:
        with trio.move_on_after(2 * QUIET_SECONDS) as patience:
            yield
        if patience.cancelled_caught:
            self.violate(LOST_NODE, self.root, f"{what} has not returned after hours")

    def _demand_progress(self, quiet_seconds: float) -> None:
        calls = [call for call in self.witness.in_flight.values() if not call.host.lost]
        if quiet_seconds >= (LONGEST_CALL_SECONDS if calls else 2 * QUIET_SECONDS):
            stuck = [id for id, header in self.ledger.headers.items() if header.wake_at is not None]
            why = f"{calls[0]} has not returned" if calls else "no function of the app is running"
            hours = math.ceil(quiet_seconds / 3600)
            self.violate(
                LOST_NODE, [self.root, *stuck][-1], f"nothing is stored for {hours} hours, and {why}"
            )
        elif not calls and quiet_seconds >= QUIET_SECONDS:
            self.memory.announce()  # as a real store's poll would


def _apart_from_any_loop(function: Callable[[], object]) -> None:
    try:
        anyio.current_time()
    except anyio.NoEventLoopError:
        pass
    else:  # the caller is async code, and one thread cannot run two loops
        with concurrent.futures.ThreadPoolExecutor(1) as aside:
            aside.submit(function).result()
        return
    function()


@contextlib.contextmanager
def _seeded_trio(seed: int) -> Iterator[None]:
    """Trio shuffles the tasks that are ready. These are the two switches that it gives Hypothesis."""
    switches = vars(trio_scheduler)
    before = {name: switches[name] for name in ("_ALLOW_DETERMINISTIC_SCHEDULING", "_r")}
    switches.update(_ALLOW_DETERMINISTIC_SCHEDULING=True, _r=random.Random(f"trio {seed}"))
    try:
        yield
    finally:
        switches.update(before)


@contextlib.contextmanager
def _overheard(crashed: Callable[[str, BaseException], object]) -> Iterator[None]:
    """Keeps the warnings about injected faults out of the user's logs, and hears of every crash."""

    class Listener(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            if record.name == "perdure.supervisor" and record.exc_info and record.exc_info[1]:
                crashed(record.getMessage(), record.exc_info[1])

    logger = logging.getLogger("perdure")
    before = logger.handlers, logger.propagate, logger.level
    logger.handlers, logger.propagate = [Listener()], False
    logger.setLevel(logging.WARNING)
    try:
        yield
    finally:
        logger.handlers, logger.propagate = before[:2]
        logger.setLevel(before[2])
