"""The folder that a body works in, and the OS lock that proves its last writer has stopped."""

import os
import signal
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import anyio
from anyio.abc import ByteReceiveStream

from perdure.graph.errors import WorkspaceError, quote

Command = str | Sequence[str | os.PathLike[str]]


def lock_folder(folder: Path, *, wait: bool) -> int | None:
    """A descriptor that holds the folder's lock, or None if another does and `wait` is false."""
    try:
        import fcntl
    except ImportError:
        raise WorkspaceError("a workspace needs flock, which this platform lacks") from None
    descriptor = None
    try:
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
    except OSError as error:
        if descriptor is not None:
            os.close(descriptor)
        if isinstance(error, BlockingIOError):
            return None
        raise WorkspaceError(f"cannot lock the folder {quote(folder)}: {error.strerror}") from error
    return descriptor


def unlock_folder(descriptor: int) -> None:
    """Free the lock, even if the host has forked meanwhile and its child has the descriptor too."""
    import fcntl

    fcntl.flock(descriptor, fcntl.LOCK_UN)
    os.close(descriptor)


class WorkspaceLock:
    """Excludes every other holder, in this process or another, and writes nothing."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._descriptor: int | None = None

    def try_acquire(self) -> bool:
        if self._descriptor is None:
            self._descriptor = lock_folder(self.root, wait=False)
        return self._descriptor is not None

    def fileno(self) -> int:
        if self._descriptor is None:
            raise WorkspaceError(f"the lock on the workspace {quote(self.root)} is not held")
        return self._descriptor

    def close(self) -> None:
        """Let go without unlocking: a subprocess that inherited the lock holds it until it ends."""
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)


class Workspace(os.PathLike[str]):
    """`ctx.workspace`: it has the methods of its `path`, and runs commands there.

    A command inherits the `lock`, and a lock on a new folder whose name starts with each of the `marks`.
    """

    def __init__(
        self, path: Path, lock: WorkspaceLock | None, marks: Callable[[], list[Path]] = list
    ) -> None:
        self.path = path
        self._lock, self._marks = lock, marks

    def __fspath__(self) -> str:
        return str(self.path)

    def __str__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"Workspace({str(self.path)!r})"

    def __truediv__(self, name: str | os.PathLike[str]) -> Path:
        return self.path / name

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.path, name)

    async def run(
        self, command: Command, *, input: bytes | None = None, check: bool = True, **options: Any
    ) -> subprocess.CompletedProcess[bytes]:
        """As `anyio.run_process`, but a cancellation kills the command's children too."""
        output: dict[str, bytes] = {}

        async def drain(name: str, stream: ByteReceiveStream | None) -> None:
            if stream is not None:
                output[name] = b"".join([chunk async for chunk in stream])

        with self._options(input, options) as options:
            async with await anyio.open_process(command, **options) as process:
                try:
                    async with anyio.create_task_group() as group:
                        group.start_soon(drain, "stdout", process.stdout)
                        group.start_soon(drain, "stderr", process.stderr)
                        if process.stdin is not None:
                            # A command may end without reading its input.
                            with suppress(anyio.BrokenResourceError, ConnectionError):
                                await process.stdin.send(input or b"")
                                await process.stdin.aclose()
                    code = await process.wait()
                except BaseException:
                    _kill_group(process.pid)
                    raise
        result = subprocess.CompletedProcess(command, code, output.get("stdout"), output.get("stderr"))
        if check:
            result.check_returncode()
        return result

    def run_sync(
        self,
        command: Command,
        *,
        input: bytes | str | None = None,
        check: bool = True,
        timeout: float | None = None,
        **options: Any,
    ) -> subprocess.CompletedProcess[Any]:
        """The blocking form of `run`. Its other options are those of `subprocess.Popen`."""
        options = {"shell": isinstance(command, str), **options}
        with self._options(input, options) as options, subprocess.Popen(command, **options) as process:
            try:
                stdout, stderr = process.communicate(input, timeout)
            except BaseException:
                _kill_group(process.pid)
                raise
        result = subprocess.CompletedProcess(command, process.returncode, stdout, stderr)
        if check:
            result.check_returncode()
        return result

    @contextmanager
    def _options(self, input: object, options: dict[str, Any]) -> Iterator[dict[str, Any]]:
        with ExitStack() as held:
            locks = [self._lock] if self._lock else []
            for mark in self._marks():
                mark.parent.mkdir(0o700, parents=True, exist_ok=True)
                folder = held.enter_context(tempfile.TemporaryDirectory(prefix=mark.name, dir=mark.parent))
                locks.append(held.enter_context(closing(WorkspaceLock(Path(folder)))))
                locks[-1].try_acquire()
            yield {
                "stdin": subprocess.DEVNULL if input is None else subprocess.PIPE,
                "stdout": subprocess.PIPE,
                "stderr": subprocess.PIPE,
                **options,
                "cwd": self.path / (options.get("cwd") or ""),
                "pass_fds": [*options.get("pass_fds", ()), *(lock.fileno() for lock in locks)],
                "start_new_session": True,
            }


def _kill_group(leader: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)
