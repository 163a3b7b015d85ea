"""The ways in: a Runtime, which runs graphs; a Client, which watches and commands; and `run`."""

import builtins
import contextlib
import os
import sys
from collections.abc import Iterable, Mapping
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self

import anyio

from perdure import upkeep
from perdure.actors.engine import Engine, open_engine
from perdure.actors.scheduler import Options
from perdure.actors.starter import run_id_fault
from perdure.actors.world import World
from perdure.app import App
from perdure.graph.errors import NotFound, RunWaiting, UsageError, quote
from perdure.graph.limits import DEFAULT_LIMITS, Limits
from perdure.graph.states import RunState
from perdure.handle import Run
from perdure.store.backend import RunInfo
from perdure.store.drivers import Location

if TYPE_CHECKING:
    from perdure.testing.scan import Violation


def default_store() -> str:
    return os.environ.get("PERDURE_STORE") or "perdure.db"


class Client:
    """Starts, watches and commands runs from any process. It has no app, and runs nothing."""

    _app: App | None = None
    _options: Options | None = None

    def __init__(
        self,
        store: Location,
        *,
        limits: Limits | None = None,
        create: bool = True,
        world: World | None = None,
    ) -> None:
        self._location, self._limits, self._create, self._world = (
            store,
            limits or DEFAULT_LIMITS,
            create,
            world,
        )
        self._open: contextlib.AbstractAsyncContextManager[Engine] | None = None
        self._entered: Engine | None = None

    async def __aenter__(self) -> Self:
        if self._entered is not None:
            raise UsageError(f"this {type(self).__name__} is open already")
        registry = self._app.registry if self._app else None
        world = self._world or World()
        self._open = open_engine(self._location, self._limits, world, registry, self._options, self._create)
        self._entered = await self._open.__aenter__()
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> bool | None:
        try:
            return await self._open.__aexit__(kind, error, traceback) if self._open else None
        finally:
            self._open = self._entered = None

    @property
    def _engine(self) -> Engine:
        if self._entered is None:
            raise UsageError(f"use it as `async with perdure.{type(self).__name__}(...) as ...`")
        return self._entered

    async def start(
        self,
        graph: Any,
        input: Any = None,
        id: str | None = None,
        *,
        workspace: str | os.PathLike[str] | None = None,
        capabilities: Iterable[str] | None = None,
        budget: Mapping[str, float] | None = None,
        pin: bool | str = False,
    ) -> Run:
        """Start a run, or get the one that has this id, graph and input.

        `pin` keeps the run to one app version: this runtime's if True, or else the one named.
        """
        engine = self._engine
        version = pin or None
        if version is True:
            version = self._app.registry.version if self._app else None
            if version is None:
                raise UsageError("pin=True needs a runtime whose App has a version; or name the version")
        request = await engine.starter.prepare(graph, input, capabilities)
        return Run(engine, await engine.starter.start(request, id, workspace, budget, version))

    async def get(self, id: str) -> Run:
        # Not by the limit on its length: a child's id is longer, and limits differ between runtimes.
        if fault := run_id_fault(id, Limits(id_characters=sys.maxsize)):
            raise NotFound(f"no run has the id {quote(id)}: {fault}")
        await self._engine.header(id)
        return Run(self._engine, id)

    async def list(
        self, *, state: RunState | str | None = None, limit: int = 50, before: RunInfo | str | None = None
    ) -> builtins.list[RunInfo]:
        """Runs, newest first. For the next page, pass the last one, or its `uid`, as `before`."""
        if state is not None and state.upper() not in RunState.__members__:
            raise UsageError(f"unknown state {quote(state)}; use {', '.join(RunState)}")
        wanted = None if state is None else RunState(state.upper())
        cursor = before.uid if isinstance(before, RunInfo) else before
        return await self._engine.store.call(lambda backend: backend.runs(wanted, cursor, max(limit, 0)))

    async def check(self) -> builtins.list["Violation"]:
        """Replay every run, and list what breaks a guarantee. It is empty for a sound store."""
        return await upkeep.check(self._engine)

    async def shadow(self) -> builtins.list["Violation"]:
        """Replay every run through a second, independent scheduler, and list where the two differ."""
        return await upkeep.shadow(self._engine)

    async def freeze(self) -> int:
        """Stop all claims, patches and new runs, in every process. Returns how many runs are frozen."""
        return await upkeep.freeze(self._engine)

    async def unfreeze(self) -> int:
        """Let work go on, and return how many runs do. Raises UnsoundStore unless `check` finds nothing."""
        return await upkeep.unfreeze(self._engine)

    async def prune(self, older_than_seconds: float) -> int:
        """Delete the runs that ended longer ago than this, and return how many. A family goes as a whole."""
        return await upkeep.prune(self._engine, older_than_seconds)

    async def backup(self, path: str | os.PathLike[str]) -> None:
        """Copy a SQLite store, as it is at one moment, to a new file. Work goes on meanwhile."""
        await upkeep.backup(self._engine, path)


class Runtime(Client):
    """Runs graphs in the caller's event loop. On entry it resumes the store's unfinished runs.

    On exit, bodies get `grace_seconds` to end. With `only`, it drives just those runs and their children.
    """

    def __init__(
        self,
        store: Location,
        app: App,
        concurrency: int = 256,
        *,
        pools: Mapping[str, int] | None = None,
        limits: Limits | None = None,
        grace_seconds: float = 3.0,
        sweep_seconds: float = 5.0,
        only: Iterable[str] | None = None,
        world: World | None = None,
    ) -> None:
        if not isinstance(app, App):
            raise UsageError("a Runtime needs a perdure.App; to only watch and command runs, use a Client")
        super().__init__(store, limits=limits, world=world)
        scope = None if only is None else frozenset([only] if isinstance(only, str) else only)
        self._app, self._options = (
            app,
            Options(concurrency, dict(pools or {}), grace_seconds, sweep_seconds, scope),
        )

    async def metrics(self) -> dict[str, Any]:
        return await self._engine.metrics.read()


def run(
    graph: Any,
    input: Any = None,
    *,
    app: App,
    id: str,
    store: Location | None = None,
    workspace: str | os.PathLike[str] | None = None,
    capabilities: Iterable[str] | None = None,
    budget: Mapping[str, float] | None = None,
    **options: Any,
) -> Any:
    """Drive one run to its end and return its output. After a crash, the same call resumes it.

    Raises RunWaiting if only a person can move it. `options` are those of Runtime.
    """
    if id is None:
        raise UsageError("perdure.run needs an id, so that running the script again resumes the run")

    with contextlib.suppress(anyio.NoEventLoopError):
        anyio.current_time()
        raise UsageError(
            "perdure.run starts its own event loop; inside one, use `async with perdure.Runtime(...)`"
        )

    async def main() -> Any:
        async with Runtime(store or default_store(), app, only=[id], **options) as runtime:
            handle = await runtime.start(
                graph, input, id, workspace=workspace, capabilities=capabilities, budget=budget
            )
            engine = runtime._engine
            header = await engine.until(id, lambda header: header.state is not RunState.RUNNING)
            if header.state is RunState.WAITING:
                causes = "; ".join(map(str, (await handle.snapshot(results=False)).waiting))
                raise RunWaiting(f"run {quote(id)} is WAITING: {causes}")
            return await engine.output(id, header, typed=True)

    return anyio.run(main)
