"""The actor tree over one store, and the way into a run: by its actor if it has one, else by the store."""

import contextlib
import logging
import threading
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Any, TypeVar

import anyio
import anyio.lowlevel

from perdure.actors.conversion import Codecs
from perdure.actors.metrics import Metrics
from perdure.actors.recovery import RecoveryActor
from perdure.actors.registry import Registry
from perdure.actors.scheduler import Options, Scheduler
from perdure.actors.starter import Starter
from perdure.actors.watchers import Watchers
from perdure.actors.world import World
from perdure.graph.errors import BadValue, NoOutput, NotFound, RunCancelled, RunFailed, quote
from perdure.graph.facts import Fact
from perdure.graph.inputs import Part, assemble, large_values
from perdure.graph.limits import Limits
from perdure.graph.patches import Catalogue
from perdure.graph.progress import Header
from perdure.graph.state import State
from perdure.graph.states import RunState
from perdure.graph.values import Ref, decode, pick
from perdure.store import drivers, history
from perdure.store.actor import PATIENCE_SECONDS, Store, patiently
from perdure.store.backend import Backend
from perdure.store.sqlite import MemoryBackend
from perdure.supervisor import ActorStopped, Policy, System, open_system

logger = logging.getLogger("perdure.run")

T = TypeVar("T")

# Only bugs crash the store and recovery actors, and giving up on them would stop every run.
ROOT_POLICY = Policy(intensity=100, period_seconds=5.0)


class Engine:
    def __init__(self, system: System, store: Store, world: World, limits: Limits) -> None:
        self.system, self.store, self.world, self.limits = system, store, world, limits
        self.scheduler: Scheduler | None = None
        self.codecs = Codecs()
        self.watchers, self.starter, self.metrics = Watchers(), Starter(self), Metrics(self)
        self.at_last: list[Callable[[], object]] = []  # runs once the last thread of a body has ended
        store.on_saved = self.metrics.committed
        store.start(system.root)

    def watch_store(self) -> None:
        self.recovery = self.system.root.spawn("recovery", lambda: RecoveryActor(self))

    def look_soon(self) -> None:
        if not self.recovery.depth:
            self.recovery.deliver(None)

    def driving(self, id: str) -> bool:
        live = self.scheduler.live.get(id) if self.scheduler else None
        return live is not None and live.address is not None

    def attend(self, id: str, root: str) -> None:
        if self.scheduler is not None and self.scheduler.takes(id, root):
            self.scheduler.attend(id)

    async def catalogue(self) -> Catalogue:
        if self.scheduler is not None:
            return self.scheduler.catalogue
        manifests = await self.store.call(lambda backend: backend.manifests())
        specs = {name: spec for manifest in manifests for name, spec in manifest.actions.items()}
        return Catalogue(self.limits, specs if manifests else None)

    def private_folder(self) -> Path:
        """Where the checkpoints of workspaces are kept."""
        backend = self.store.backend
        if isinstance(backend, MemoryBackend):
            return backend.memory.scratch()
        return (
            Path(f"{backend.files}-workspaces") if backend.files else Path.home() / ".perdure" / "workspaces"
        )

    async def _ask(self, id: str, decide: Callable[[State], T], patience_seconds: float) -> tuple[T] | None:
        """Decide on the live state, as of every append so far. None if the run is not live here."""
        while self.scheduler is not None and self.driving(id):
            poked = await self.store.call(lambda backend: backend.poked(id), patience_seconds)
            live = self.scheduler.live.get(id)
            if live is not None and live.address is not None:
                live.poke(poked)
                with contextlib.suppress(ActorStopped):
                    return (await live.address.ask(decide),)
        return None

    async def view(
        self, id: str, look: Callable[[State], T], patience_seconds: float = PATIENCE_SECONDS
    ) -> T:
        """Read a run. What `look` returns must not refer to parts of the state that can change."""
        # While nothing can be saved the live state cannot be shown, but the saved one can.
        if self.store.paused is None and (answer := await self._ask(id, look, patience_seconds)):
            return answer[0]
        return await self.store.call(lambda backend: look(history.load(backend, id)), patience_seconds)

    async def decide(
        self, id: str, decide: Callable[[State], T], patience_seconds: float = PATIENCE_SECONDS
    ) -> T:
        """Append to a run, and return once that is durable. `decide` may be called again."""
        if answer := await self._ask(id, decide, patience_seconds):
            return answer[0]

        def noting(state: State) -> tuple[T, State, list[Fact]]:
            return decide(state), state, list(state.unsaved)

        result, state, facts = await self.store.call(
            lambda backend: history.transact(backend, id, noting, self.world.now), patience_seconds
        )
        self.metrics.committed(state, state.head - len(facts) + 1, facts)
        if not state.quiet:
            self.attend(id, state.created.root or id)
            if self.scheduler is not None and id in self.scheduler.live:
                self.scheduler.live[id].poke(state.head)
        self.watchers.stir(id)
        return result

    async def header(self, id: str) -> Header:
        header = (await self.store.call(lambda backend: backend.headers([id]))).get(id)
        if header is None:
            raise NotFound(f"{self.store.backend.name} has no run {quote(id)}")
        return header

    async def until(self, id: str, wanted: Callable[[Header], bool]) -> Header:
        """Wait for the run to be other than RUNNING in a way that is wanted."""
        header: Header | None = None
        while True:
            with self.watchers.rest(id, header) as moved:
                scheduler = self.scheduler
                if scheduler is not None and id in scheduler.damaged:
                    raise scheduler.damaged[id]
                journal = scheduler.live[id].journal if scheduler is not None and self.driving(id) else None
                resting = (
                    journal is not None and journal.header and journal.header.state is not RunState.RUNNING
                )
                if header is None and (resting or not self.driving(id)):
                    header = await self.header(id)
                    if wanted(header):
                        return header
                header = await moved.wait()
            if isinstance(header, Header) and wanted(header):
                return header

    async def output(self, id: str, header: Header, typed: bool) -> Any:
        outcome = header.outcome
        if header.state is RunState.CANCELLED:
            raise RunCancelled(f"run {quote(id)} was cancelled")
        if outcome is None or outcome.output is None:
            raise RunFailed(outcome.message if outcome else "")
        large = large_values(outcome.output)
        blobs = await self.store.blobs(large) if large else {}
        registry = self.scheduler.registry if self.scheduler and typed else None

        def read(ref: Ref, path: str, part: Part | None) -> Any:
            value = pick(decode(ref.text or blobs[ref.digest]), path)
            return value if registry is None or part is None or path else _typed(registry, part, value)

        try:
            return assemble(outcome.output, read)
        except BadValue as error:
            raise NoOutput(f"run {quote(id)} succeeded, but has no output: {error}") from None


def _typed(registry: Registry, part: Part, value: Any) -> Any:
    """A result as its action's type. One from other code, which no longer fits, stays plain JSON."""
    spec = registry.specs.get(part.action)
    if spec is None or spec.fault or spec.result_version != part.version:
        return value
    codec = registry.actions[part.action].signature.result
    try:
        return [codec.load(item) for item in value] if part.mapped else codec.load(value)
    except BadValue:
        return value


@contextlib.asynccontextmanager
async def open_engine(
    location: drivers.Location,
    limits: Limits,
    world: World,
    registry: Registry | None = None,
    options: Options | None = None,
    create: bool = True,
) -> AsyncIterator[Engine]:
    """With a registry this is a runtime, and without one a client."""
    backend = drivers.backend_at(location, create, owning=registry is not None)
    driver = await patiently(lambda: drivers.connect(backend))
    engine = None
    try:
        async with open_system(ROOT_POLICY, slice_seconds=world.slice_seconds) as system:
            world.enter(system)
            engine = Engine(system, Store(backend, driver, world.now, world.around_commit), world, limits)
            try:
                await _begin(engine, backend, registry, options or Options())
                yield engine
            finally:
                await _stop(engine)
    finally:
        with anyio.CancelScope(shield=True):
            try:
                await driver.call(backend.close)
            finally:
                _let_go(engine, backend)
                await driver.close()


async def _begin(engine: Engine, backend: Backend, registry: Registry | None, options: Options) -> None:
    def from_any_thread(callback: Callable[[], object]) -> None:
        with contextlib.suppress(anyio.RunFinishedError):
            callback() if threading.get_ident() == home else engine.world.soon(callback)

    home = threading.get_ident()
    if registry is not None:
        scheduler = Scheduler(engine, registry, options)
        engine.scheduler, engine.codecs, manifest = scheduler, registry.codecs, registry.manifest
        backend.on_lease_lost = lambda: from_any_thread(scheduler.lose_lease)
        await engine.store.call(
            lambda backend: backend.register(scheduler.owner, manifest, options.only is None)
        )
    engine.watch_store()
    backend.on_change = lambda: from_any_thread(engine.look_soon)
    if registry is not None:
        await patiently(lambda: engine.recovery.ask(None))


async def _stop(engine: Engine) -> None:
    scheduler = engine.scheduler
    try:
        if scheduler is not None and hasattr(engine, "recovery"):
            with anyio.CancelScope(shield=True):
                await scheduler.stop(scheduler.options.grace_seconds)
    finally:
        engine.world.closed = True
        engine.store.address.retired = True
        engine.watchers.stir_all()
        engine.metrics.close()
        if scheduler is not None:
            scheduler.abandon()
            with anyio.CancelScope(shield=True):
                await scheduler.executors.close()


def _let_go(engine: Engine | None, backend: Backend) -> None:
    """An owner counts as alive while a thread of one of its bodies runs, since that body has not stopped."""
    if engine is None or engine.scheduler is None:
        return
    owner, threads, at_last = engine.scheduler.owner, engine.scheduler.lingering, engine.at_last

    def finish() -> None:
        for running in threads:
            with running:
                pass
        for callback in at_last:
            callback()
        backend.let_go(owner)

    if any(running.locked() for running in threads):
        threading.Thread(target=finish, name="perdure-lingering", daemon=True).start()
    else:
        finish()
