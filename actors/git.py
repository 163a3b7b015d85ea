"""A private git directory, used as a store of file trees and cut off from the user's git."""

import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from perdure.actors.workspace import lock_folder, unlock_folder
from perdure.graph.errors import WorkspaceError, quote

# An entry is git's "mode id" for one file. Files map paths, relative to the top, to entries.
Files = dict[str, str]
EMPTY_FILE = "100644 e69de29bb2d1d6434b8b29ae775ad8c2e48c5391"
NO_FILE = "0 " + "0" * 40

_SETTINGS = (
    f"core.attributesFile={os.devnull}",
    f"core.excludesFile={os.devnull}",
    f"core.hooksPath={os.devnull}",
    "core.fsmonitor=",
    "core.fsync=objects",
    "core.fsyncMethod=batch",
    "core.fsyncObjectFiles=true",  # The name before git 2.36.
    "core.fileMode=true",
    "core.protectNTFS=false",
    "core.quotePath=false",
)
# Outranks every .gitattributes, so that bytes go in and out unchanged.
_ATTRIBUTES = b"* -text -filter -ident !eol !working-tree-encoding !diff\n"


def split(output: bytes) -> list[str]:
    return os.fsdecode(output).split("\0")[:-1]


def join(records: Iterable[str]) -> bytes:
    return os.fsencode("".join(record + "\0" for record in records))


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_durably(path: Path, content: bytes) -> None:
    draft = path.with_name(path.name + ".lock")
    draft.write_bytes(content)
    sync(draft)
    draft.replace(path)
    sync(path.parent)


class Git:
    """Everything but `session` is called inside a session."""

    def __init__(self, private: Path) -> None:
        self.private = private
        self.directory = private / "git"
        self._scratch = private / "scratch"
        self._pins = self.directory / "refs" / "checkpoints"
        self._lock: list[int] = []

    @contextmanager
    def session(self) -> Iterator[None]:
        """Be the only user. Git inherits the lock, so whatever is left over belongs to the dead."""
        try:
            self.private.mkdir(0o700, parents=True, exist_ok=True)
            descriptor = lock_folder(self.private, wait=True)
            self._lock = [] if descriptor is None else [descriptor]
            try:
                if not self.directory.exists():
                    self._create()
                yield
            finally:
                shutil.rmtree(self._scratch, ignore_errors=True)
                unlock_folder(self._lock.pop())
        except OSError as error:
            raise WorkspaceError(f"cannot read or write workspace files: {error}") from error

    def _create(self) -> None:
        write_durably(self.private / ".gitignore", b"*\n")
        draft = self.scratch()
        self.run("init", "--bare", "--template=", directory=draft)
        (draft / "info").mkdir()
        (draft / "info" / "attributes").write_bytes(_ATTRIBUTES)
        (draft / "refs" / "checkpoints").mkdir()
        for path in [*draft.rglob("*"), draft]:
            sync(path)
        draft.rename(self.directory)
        sync(self.private)
        sync(self.private.parent)

    def scratch(self) -> Path:
        """A new folder that lasts until the session ends."""
        self._scratch.mkdir(exist_ok=True)
        return Path(tempfile.mkdtemp(dir=self._scratch))

    def run(
        self,
        *arguments: str,
        input: bytes = b"",
        directory: Path | None = None,
        top: Path | None = None,
        cwd: Path | None = None,
        index: Path | None = None,
    ) -> bytes:
        environment = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
        environment |= {"GIT_CONFIG_NOSYSTEM": "1", "GIT_ATTR_NOSYSTEM": "1", "GIT_OPTIONAL_LOCKS": "0"}
        environment |= {"HOME": os.devnull, "XDG_CONFIG_HOME": os.devnull, "LC_ALL": "C"}
        paths = {"GIT_DIR": directory or self.directory, "GIT_WORK_TREE": top, "GIT_INDEX_FILE": index}
        environment |= {name: str(path) for name, path in paths.items() if path}
        program = shutil.which("git")
        if program is None:
            raise WorkspaceError("a run with a workspace needs git, and there is none on PATH")
        result = subprocess.run(
            [program, *(word for setting in _SETTINGS for word in ("-c", setting)), *arguments],
            input=input,
            capture_output=True,
            cwd=cwd or top or self.private,
            env=environment,
            pass_fds=self._lock,
        )
        if result.returncode:
            lines = result.stderr.decode(errors="replace").splitlines()
            cause = "; ".join(line for line in lines if not line.startswith("warning:"))
            raise WorkspaceError(
                f"git {arguments[0]} failed in {quote(top or self.private)} "
                f"with status {result.returncode}: {quote(cause)}"
            )
        return result.stdout

    def pin(self, tree: str) -> None:
        """Make a tree outlast power loss and garbage collection."""
        if not (self._pins / tree).exists():
            # Git syncs its objects but not the folders that name them.
            since = self._pins.stat().st_mtime_ns
            objects = self.directory / "objects"
            for folder in [*os.scandir(objects), objects]:
                if folder.stat().st_mtime_ns >= since:
                    sync(Path(folder))
            write_durably(self._pins / tree, f"{tree}\n".encode())

    def known(self, tree: str) -> str:
        if not re.fullmatch("[0-9a-f]{40}", tree):
            raise WorkspaceError(f"{quote(tree)} is not a checkpoint id")
        return tree

    def files(self, tree: str) -> Files:
        rows = (row.split("\t", 1) for row in split(self.run("ls-tree", "-r", "-z", self.known(tree))))
        return {path: entry.replace(" blob ", " ") for entry, path in rows}

    def enter(self, files: Files, index: Path) -> None:
        rows = join(f"{entry}\t{path}" for path, entry in files.items())
        self.run("update-index", "-z", "--index-info", input=rows, index=index)

    def export(self, files: Files, folder: Path | None = None) -> Path:
        """Write files into an empty folder."""
        folder, index = folder or self.scratch(), self.scratch() / "index"
        self.enter(files, index)
        self.run("checkout-index", "--all", top=folder, index=index)
        return folder

    def merge_text(self, base: str, ours: str, theirs: str) -> str | None:
        """The id of three blobs merged line by line, or None for a conflict or binary content."""
        blobs = {"ours": ours, "base": base, "theirs": theirs}
        folder = self.export({name: f"100644 {blob}" for name, blob in blobs.items()})
        try:
            merged = self.run("merge-file", "--stdout", *blobs, cwd=folder)
        except WorkspaceError:
            return None
        return self.run("hash-object", "-w", "--stdin", input=merged).decode().strip()
