"""A run's workspace as the actors use it, and an execute body's hold on it."""

import contextlib
import logging
from collections.abc import AsyncIterator
from pathlib import Path
from typing import TYPE_CHECKING

import anyio

from perdure.actors.branches import Branch
from perdure.actors.calls import error_of
from perdure.actors.checkpoints import Checkpoints
from perdure.actors.outcomes import Outcome, Stop
from perdure.actors.workspace import WorkspaceLock
from perdure.graph import facts as f
from perdure.graph.errors import WorkspaceError
from perdure.graph.values import canonical, digest
from perdure.store.backend import Backend

if TYPE_CHECKING:
    from perdure.actors.attempt import Attempt

logger = logging.getLogger("perdure.workspace")


def main_files(created: f.Created, backend: Backend) -> Checkpoints:
    if created.workspace is None or created.checkpoints is None:
        raise WorkspaceError("this run has no workspace")
    return Checkpoints(Path(created.workspace), Path(created.checkpoints), backend.files)


def branch_at(created: f.Created, backend: Backend, revision: int) -> Branch:
    return Branch(main_files(created, backend), f"{created.uid}-{revision}")


def files_of(created: f.Created, backend: Backend, branch: int | None) -> Checkpoints:
    return main_files(created, backend) if branch is None else branch_at(created, backend, branch).files


async def acquire(lock: WorkspaceLock) -> None:
    """A free lock is the proof that the last writer, and each subprocess that it started, has stopped."""
    pause, waited = 0.002, 0.0
    while not lock.try_acquire():
        if waited < 5 <= waited + pause:
            logger.warning(
                "waiting for the lock on %r: a body or its subprocess is still at work", str(lock.root)
            )
        await anyio.sleep(pause)
        pause, waited = min(2 * pause, 0.1), waited + pause


@contextlib.asynccontextmanager
async def locked(created: f.Created) -> AsyncIterator[None]:
    with contextlib.closing(WorkspaceLock(Path(created.workspace or ""))) as lock:
        await acquire(lock)
        yield


def command_marks(created: f.Created, node: str, key: str) -> Path:
    """How the folders begin that are locked by the commands of an effect outside an execute node."""
    return Path(created.checkpoints or "") / f"command-{digest(canonical([created.uid, node, key]))[:16]}-"


async def outlive_commands(created: f.Created, node: str, key: str) -> None:
    """Wait for the commands of an earlier call of this effect, which a killed host can leave running."""
    if created.checkpoints is None:
        return
    marks = command_marks(created, node, key)
    for folder in list(marks.parent.glob(f"{marks.name}*")):
        with contextlib.closing(WorkspaceLock(folder)) as lock, contextlib.suppress(WorkspaceError, OSError):
            await acquire(lock)
            folder.rmdir()


class Lease:
    def __init__(self, attempt: "Attempt") -> None:
        self._attempt = attempt
        self.lock = WorkspaceLock(Path(attempt.created.workspace or ""))
        self.before: str | None = None

    async def enter(self) -> None:
        attempt, workspace = self._attempt, str(self._attempt.created.workspace)
        try:
            await acquire(self.lock)
        except WorkspaceError as error:
            raise Stop(Outcome(reason="checkpoint_failed", error=error_of(error))) from None
        # The lock dies with a process, but a run whose writer awaits recovery still holds the workspace.
        holder = await attempt.scheduler.store.call(
            lambda backend: backend.holder(workspace, attempt.live.id), 1e9
        )
        if holder is not None:
            raise Stop(
                Outcome(
                    suspended=f.Suspended(
                        attempt.node, attempt.claim, attempt.number, [], "workspace", holder
                    )
                )
            )
        checkpoint = await self._take("before")
        if checkpoint.error is not None:
            raise Stop(Outcome(reason="checkpoint_failed", error=checkpoint.error))
        await attempt.write(checkpoint)
        self.before = checkpoint.tree

    async def checkpoint(self, label: str) -> f.Checkpointed | None:
        return await self._take(label) if self.before is not None else None

    async def _take(self, label: str) -> f.Checkpointed:
        attempt = self._attempt
        checkpoint = f.Checkpointed(
            attempt.node, attempt.claim, attempt.number, label, None, None, attempt.branch
        )
        try:
            files = files_of(attempt.created, attempt.scheduler.store.backend, attempt.branch)
            take = files.take_to_restore if label == "before" else files.take
            checkpoint.tree = await attempt.calls.in_thread(take)
        except WorkspaceError as error:
            checkpoint.error = error_of(error)
        return checkpoint

    def close(self) -> None:
        self.lock.close()
