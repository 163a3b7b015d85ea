"""What is done to a store as a whole: check, shadow, freeze, unfreeze, prune and back up."""

import contextlib
import logging
import os
import shutil
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from perdure.actors.engine import Engine
from perdure.actors.lease import branch_at
from perdure.graph import commands
from perdure.graph.errors import NotFound, PerdureError, StoreError, StoreUnavailable, UsageError, quote
from perdure.graph.facts import Created
from perdure.graph.state import State
from perdure.store import pruning
from perdure.store.actor import patiently
from perdure.store.backend import Backend
from perdure.store.backup import back_up

if TYPE_CHECKING:
    from perdure.testing.scan import Violation

logger = logging.getLogger("perdure.store")

T = TypeVar("T")

PRUNED_PER_COMMIT = 100


class UnsoundStore(PerdureError):
    """The store stays frozen, because its check found `violations`."""

    def __init__(self, violations: Sequence["Violation"]) -> None:
        super().__init__(violations)
        self.violations = list(violations)

    def __str__(self) -> str:
        more = [f"and {len(self.violations) - 20} more"] if len(self.violations) > 20 else []
        return "\n".join(
            ["the store fails its check, so nothing was unfrozen:", *map(str, self.violations[:20]), *more]
        )


async def _aside(engine: Engine, read: Callable[[Backend], T]) -> T:
    """Run a long read on a connection and a thread of its own, so that commits go on meanwhile."""

    def on(backend: Backend) -> T:
        with backend.reading():
            return read(backend)

    sibling = engine.store.backend.sibling()
    if sibling is None:
        return await engine.store.call(on)

    def apart() -> T:
        with contextlib.closing(sibling):
            sibling.open()
            return on(sibling)

    return await patiently(lambda: engine.world.in_thread(apart))


async def check(engine: Engine) -> list["Violation"]:
    from perdure.testing.checker import check_store

    return await _aside(engine, check_store)


async def shadow(engine: Engine) -> list["Violation"]:
    from perdure.testing.shadow import shadow_store

    return await _aside(engine, shadow_store)


async def freeze(engine: Engine) -> int:
    def decide(state: State) -> bool:
        commands.freeze(state)
        return state.frozen

    await engine.store.call(lambda backend: backend.set_frozen(True))
    return await _for_unended_runs(engine, decide)


async def unfreeze(engine: Engine) -> int:
    thawed = set()

    def decide(state: State) -> bool:
        if state.frozen:
            thawed.add(state.id)  # this may be called again, on a state that it has thawed
        commands.thaw(state)
        return state.id in thawed

    if violations := await check(engine):
        raise UnsoundStore(violations)
    # The flag goes first: a thawed run may start a child at once.
    await engine.store.call(lambda backend: backend.set_frozen(False))
    return await _for_unended_runs(engine, decide)


async def _for_unended_runs(engine: Engine, decide: Callable[[State], bool]) -> int:
    sql = "SELECT id FROM runs WHERE state IN ('RUNNING', 'WAITING') ORDER BY state, uid"
    count = 0
    for (id,) in await engine.store.call(lambda backend: backend.execute(sql)):
        try:
            count += await engine.decide(id, decide)
        except NotFound:
            continue
        except StoreUnavailable:
            raise
        except StoreError as error:
            await engine.store.call(lambda backend: backend.frozen())  # raises if the whole store is at fault
            # Damage is a reason to freeze, so one run that cannot be read must not keep the others going.
            logger.error("run %r was left as it is: %s", id, error)
    return count


async def prune(engine: Engine, older_than_seconds: float) -> int:
    if type(older_than_seconds) not in (int, float) or not older_than_seconds >= 0:
        raise UsageError(f"the age must be a number of seconds, 0 or more, not {quote(older_than_seconds)}")
    before, count = engine.world.now() - older_than_seconds, 0
    roots = await _aside(engine, lambda backend: pruning.candidates(backend, before))
    backend, folders = engine.store.backend, set[Path]()
    for start in range(0, len(roots), PRUNED_PER_COMMIT):
        some = roots[start : start + PRUNED_PER_COMMIT]
        pruned, traces = await engine.store.call(partial(pruning.prune, roots=some, before=before))
        count += pruned
        for created, revisions in traces:
            folders.add(Path(created.checkpoints or ""))
            for revision in revisions:
                await engine.world.in_thread(partial(_remove_branch, backend, created, revision))
    # Other stores may use the rest: all Postgres stores share a folder, and a copy names its original's.
    if backend.files and (ours := {path for path in folders if path.parent == engine.private_folder()}):
        for folder in await engine.store.call(partial(pruning.set_aside_checkpoints, folders=ours)):
            await engine.world.in_thread(partial(shutil.rmtree, folder, ignore_errors=True))
    return count


def _remove_branch(backend: Backend, created: Created, revision: int) -> None:
    branch = branch_at(created, backend, revision)
    home = branch.files.root.parent
    try:
        if home.exists():
            branch.discard()
        home.with_suffix(".json").unlink(missing_ok=True)
    except (OSError, PerdureError) as error:
        logger.warning("the folder %r of a pruned run could not be removed: %s", str(home), error)


async def backup(engine: Engine, path: str | os.PathLike[str]) -> None:
    await _aside(engine, lambda backend: back_up(backend, path))
