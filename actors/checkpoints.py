"""Checkpoints of a workspace's files: take, compare and restore.

A checkpoint holds every file and symbolic link that is not ignored, and those that the user's repository
tracks although they are ignored. A nested repository counts as an ordinary folder, without its `.git`.
"""

import json
import os
from pathlib import Path

from perdure.actors.folders import Folder, is_within
from perdure.actors.git import Git, split, write_durably
from perdure.graph.errors import WorkspaceError, quote

MAX_DIFF_BYTES = 256_000
_STORE_ENDINGS = ("", "-wal", "-shm", "-journal", "-owners", "-workspaces")
_STATUS_WORDS = {"A": "added", "D": "deleted", "M": "modified", "T": "modified"}


class Checkpoints:
    """Blocking calls, safe beside other threads and processes and under SIGKILL.

    `private` is a folder of ours, shared by all runs on the workspace. It, and the files of the SQLite
    `store`, are never checkpointed or touched.
    """

    def __init__(self, root: Path, private: Path, store: str | Path | None = None) -> None:
        self.root = root.resolve()
        self.private = private.resolve()
        self.exclude = [Path(f"{Path(store).resolve()}{end}") for end in _STORE_ENDINGS] if store else []
        self.git = Git(self.private)
        self.folder = Folder(self.git, self.root, self.private / "main", self.root, self.exclude)

    def take(self) -> str:
        """A durable id for the files as they are now. Equal files give an equal id."""
        with self.git.session():
            return self.folder.take()

    def take_to_restore(self) -> str:
        """As `take`, with a note of the empty folders, which a git tree cannot hold and a body may need."""
        with self.git.session():
            tree = self.folder.take()
            if (folders := self.folder.empty_folders()) != self.empty_folders(tree):
                write_durably(self._folders_note(tree), json.dumps(folders).encode())
            return tree

    def _folders_note(self, tree: str) -> Path:
        return self.private / f"folders-{tree}.json"

    def empty_folders(self, tree: str) -> list[str]:
        note = self._folders_note(tree)
        return json.loads(note.read_bytes()) if note.exists() else []

    def changes(self, old: str, new: str) -> list[tuple[str, str]]:
        """(added, modified or deleted; path) for each file that differs."""
        fields = split(self._compare(old, new, "--name-status", "-z"))
        pairs = zip(fields[::2], fields[1::2], strict=True)
        return [(_STATUS_WORDS[status], readable(path)) for status, path in pairs]

    def diff(self, old: str, new: str) -> str:
        """A unified diff, cut at `MAX_DIFF_BYTES`."""
        patch = self._compare(old, new, "--patch")
        text = patch[:MAX_DIFF_BYTES].decode(errors="replace")
        left_out = len(patch) - MAX_DIFF_BYTES
        return f"{text}\n[{left_out} more bytes of diff are left out]\n" if left_out > 0 else text

    def _compare(self, old: str, new: str, *options: str) -> bytes:
        with self.git.session():
            return self.git.run("diff-tree", "-r", *options, self.git.known(old), self.git.known(new))

    def restore(self, tree: str) -> None:
        """Put the files back. What is ignored now, or was ignored then, is not deleted."""
        folder = self.folder
        with self.git.session():
            target = {path: entry for path, entry in self.git.files(tree).items() if not folder.is_ours(path)}
            visible = self.git.files(folder.take())
            spared = self._spared(tree)
            # Files of the checkpoint that have become ignored since are saved before they are overwritten.
            hidden = [path for path in target.keys() - visible.keys() if folder.holds(path)]
            current = self.git.files(folder.take(also=hidden)) if hidden else visible
            added = current.keys() - target.keys()
            untouched = folder.ignored_by(target, [*added, *hidden])
            untouched |= {path for path in added if is_within(path, spared)}
            current = {path: entry for path, entry in current.items() if path not in untouched}
            target = {path: entry for path, entry in target.items() if path not in untouched}
            if obstacles := folder.obstacles(current, target):
                raise WorkspaceError(
                    f"cannot restore {quote(self.root)}: {quote(obstacles[0])} is ignored, and is in the "
                    "way of a file of the checkpoint; move it and try again"
                )
            folder.apply(current, target)
            folder.make_folders(self.empty_folders(tree))

    def _spared(self, tree: str) -> set[str]:
        """What was ignored when this restore was first tried: it may since have put .gitignore back."""
        note = self.folder.state / "restore.json"
        earlier = json.loads(note.read_bytes()).get(tree, []) if note.exists() else []
        spared = {*earlier, *self.folder.ignored()}
        write_durably(note, json.dumps({tree: sorted(spared)}).encode())
        return spared


def readable(path: str) -> str:
    """A file's name as text that can be stored, even if its bytes are not UTF-8."""
    return os.fsencode(path).decode(errors="backslashreplace")
