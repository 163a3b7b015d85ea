"""One folder on disk: reading it into a git tree, and changing it to match one."""

import json
import os
import re
import shutil
import stat
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from perdure.actors.git import EMPTY_FILE, NO_FILE, Files, Git, join, split, sync, write_durably
from perdure.actors.ignores import find_repository, outer_rules
from perdure.graph.errors import WorkspaceError, quote

_INCOMING = ".perdure-incoming"
_PRIVATE_NOTE = "private-files.json"


def parents(path: str) -> list[str]:
    """The folders above a relative path, outermost first."""
    return [path[: slash.start()] for slash in re.finditer("/", path)]


def is_within(path: str, places: Collection[str]) -> bool:
    return path in places or any(parent in places for parent in parents(path))


def _is_ignore_file(path: str) -> bool:
    return os.path.basename(path) == ".gitignore"


def is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _with_executable(mode: int, like: int) -> int:
    """`mode`, executable by its readers if `like` is executable."""
    return mode & 0o666 | ((mode & 0o444) >> 2 if like & 0o100 else 0)


def _stamp(path: Path) -> str:
    """Text that changes when the file does."""
    try:
        status = path.stat()
    except FileNotFoundError:
        return ""
    return f"{status.st_ino} {status.st_size} {status.st_ctime_ns}"


class Folder:
    """A folder of files and its index. Every method is called inside a git session."""

    def __init__(self, git: Git, root: Path, state: Path, origin: Path, exclude: Sequence[Path]) -> None:
        self.git = git
        self.root = root
        self.state = state
        self.origin = origin  # The user's workspace: `root` itself, unless this is a branch.
        self._index = state / "index"
        self._cache = state / "ignored.json"
        inside = (path for path in (*exclude, git.private) if origin in path.parents)
        self._ours = [str(path.relative_to(origin)) for path in inside]

    def is_ours(self, path: str) -> bool:
        """Whether the path is Perdure's own, and so never checkpointed or touched."""
        return path.endswith(_INCOMING) or is_within(path, self._ours)

    def is_shared(self, path: str) -> bool:
        """Whether the path is a branch's link to the same path in the user's workspace."""
        link = self.root / path
        return self.root != self.origin and link.is_symlink() and link.readlink() == self.origin / path

    def holds(self, path: str) -> bool:
        """Whether a file that a checkpoint could hold is at the path."""
        try:
            mode = os.lstat(f"{self.root}/{path}").st_mode
        except (FileNotFoundError, NotADirectoryError):
            return False
        return (
            (stat.S_ISREG(mode) or (stat.S_ISLNK(mode) and not self.is_shared(path)))
            and not self.is_ours(path)
            and not any(os.path.islink(f"{self.root}/{parent}") for parent in parents(path))
        )

    def _run(self, *arguments: str, input: bytes = b"") -> bytes:
        return self.git.run(*arguments, input=input, top=self.root, index=self._index)

    def _list(self, *options: str, top: Path | None = None, index: Path | None = None) -> list[str]:
        def literal(path: str) -> str:
            return re.sub(r"([\\*?\[ ])", r"\\\1", path)

        rules = [f"--exclude=/{literal(path)}" for path in self._ours]
        command = ("ls-files", "-z", "--exclude-standard", *rules, *options)
        return split(self.git.run(*command, top=top or self.root, index=index or self._index))

    def tracked_but_ignored(self) -> set[str]:
        repository = find_repository(self.origin)
        if repository is None:
            return set()
        top, directory = repository
        command = ("ls-files", "-z", "--cached", "--ignored", "--exclude-standard")
        return set(split(self.git.run(*command, directory=directory, top=top, cwd=self.origin)))

    def take(self, also: Iterable[str] = ()) -> str:
        """Checkpoint the folder, and the paths `also` even if they are ignored."""
        if not self.root.is_dir():
            raise WorkspaceError(f"the workspace {quote(self.root)} is not a folder")
        self.state.mkdir(exist_ok=True)
        (self.state / "index.lock").unlink(missing_ok=True)
        try:
            tree = self._write_tree(set(also))
        except WorkspaceError:
            # A file vanished as it was read, or a power cut tore the index, which is only a cache.
            self._index.unlink(missing_ok=True)
            tree = self._write_tree(set(also))
        self.git.pin(tree)
        return tree

    def _write_tree(self, also: set[str]) -> str:
        rules = outer_rules(self.origin)
        (self.git.directory / "info" / "exclude").write_bytes(rules)
        changed = set(split(self._run("diff-files", "--name-only", "-z")))
        index_stamp = _stamp(self._index)
        gone = {path for path in changed if not self.holds(path)}
        self._enter(gone, NO_FILE)
        new = self._untracked()
        # Matching every known file against the rules costs as much as all the rest, so it is done only
        # if something that decides what is ignored has changed since the index was last written.
        ignore_files = set(filter(_is_ignore_file, new))
        watched = [self.root / path for path in sorted(ignore_files)]
        if repository := find_repository(self.origin):
            watched.append(repository[1] / "index")
        inputs = repr((rules, self._ours, sorted(also), [_stamp(path) for path in watched]))
        try:
            known, tracked = json.loads(self._cache.read_bytes())
        except (FileNotFoundError, ValueError):
            known, tracked = None, []
        stale = known != [inputs, index_stamp] or any(map(_is_ignore_file, changed))
        if stale:
            tracked = sorted(self.tracked_but_ignored())
        forced = set(filter(self.holds, also.union(tracked)))
        if paths := (changed - gone) | forced | (new if stale else new - ignore_files):
            self._note_private(paths)
            command = ("update-index", "--add", "--remove", "--replace", "-z", "--stdin")
            self._run(*command, input=join(sorted(paths)))
        if stale:
            self._enter(set(self._list("--cached", "--ignored")) - forced, NO_FILE)
        tree = self._run("write-tree").decode().strip()
        self._cache.write_text(json.dumps([[inputs, _stamp(self._index)], tracked]))
        return tree

    def _private_modes(self) -> dict[str, int]:
        """The modes of the files that were ever seen closed to others, which git does not record."""
        note = self.git.private / _PRIVATE_NOTE
        return json.loads(note.read_bytes()) if note.exists() else {}

    def _note_private(self, paths: Iterable[str]) -> None:
        found = {}
        for path in paths:
            with suppress(OSError):  # It has just gone, which git will notice too.
                if not (mode := os.lstat(f"{self.root}/{path}").st_mode) & stat.S_IROTH:
                    found[path] = mode & 0o666
        if found and not found.items() <= (known := self._private_modes()).items():
            write_durably(self.git.private / _PRIVATE_NOTE, json.dumps(known | found).encode())

    def _untracked(self) -> set[str]:
        """New files, with every .gitignore that git reads, even one that ignores itself."""
        # Git looks inside a nested repository only if the index already has something there.
        decoys: set[str] = set()
        while True:
            new = self._list("--others", "--exclude=!.gitignore")
            nested = {path + _INCOMING for path in new if path.endswith("/")} - decoys
            if not nested:
                self._enter(decoys, NO_FILE)
                return set(filter(self.holds, new))
            self._enter(nested, EMPTY_FILE)
            decoys |= nested

    def _enter(self, paths: Collection[str], entry: str) -> None:
        if paths:
            self.git.enter(dict.fromkeys(paths, entry), self._index)

    def ignored(self) -> list[str]:
        """The ignored files and folders, as of the last `take`."""
        rows = split(self._run("status", "--porcelain", "-z", "--ignored=matching", "-uall"))
        paths = (row[3:].rstrip("/") for row in rows if row.startswith("!!"))
        return [path for path in paths if not self.is_ours(path)]

    def empty_folders(self) -> list[str]:
        """The folders that hold no file of the last `take`, and are not ignored themselves."""
        found = [path[:-1] for path in self._list("--others", "--directory") if path.endswith("/")]
        ignored = set(self.ignored()) if found else ()
        for folder in found:  # Git names only the outermost.
            names = (entry.name for entry in (self.root / folder).iterdir() if is_folder(entry))
            paths = (f"{folder}/{name}" for name in names if name != ".git")
            found += [path for path in paths if path not in ignored and not self.is_ours(path)]
        return found

    def make_folders(self, folders: Iterable[str]) -> None:
        """Make those that have no file or link in their way."""
        for folder in folders:
            places = [self.root / place for place in (*parents(folder), folder)]
            if all(is_folder(place) or not os.path.lexists(place) for place in places):
                places[-1].mkdir(parents=True, exist_ok=True)

    def ignored_by(self, files: Files, paths: Collection[str]) -> set[str]:
        """Those of `paths` that the .gitignore files among `files` ignore."""
        if not paths:
            return set()
        rules = {path: entry for path, entry in files.items() if _is_ignore_file(path)}
        index = self.git.scratch() / "index"
        self.git.enter(dict.fromkeys(paths, EMPTY_FILE), index)
        return set(self._list("--cached", "--ignored", top=self.git.export(rules), index=index))

    def obstacles(self, current: Files, target: Files) -> list[str]:
        """What would have to be destroyed, although `target` keeps it or no checkpoint holds it."""
        found: set[str] = set()
        for path in target.keys() - current.keys():
            found.update(parent for parent in parents(path) if parent in target)
            for place in (*parents(path), path):
                if not is_folder(self.root / place):
                    found.update([place] if os.path.lexists(self.root / place) else [])
                    break
            else:
                inside = (p for p in (self.root / path).rglob("*") if not is_folder(p))
                found.update(str(file.relative_to(self.root)) for file in inside)
        leaving = current.keys() - target.keys()
        return sorted(path for path in found - leaving if not path.endswith(_INCOMING))

    def apply(self, current: Files, target: Files) -> None:
        """Turn `current` into `target`. A kill leaves no file half written."""
        writes = {path: entry for path, entry in target.items() if current.get(path) != entry}
        staged = self.git.export(writes)
        deletes = current.keys() - target.keys()
        for path in deletes:
            (self.root / path).unlink(missing_ok=True)
        emptied = {parent for path in deletes for parent in parents(path)}
        for folder in sorted(emptied, reverse=True):
            with suppress(OSError):
                (self.root / folder).rmdir()
        private = self._private_modes()
        for path in writes:
            if path in private and not (staged / path).is_symlink():
                (staged / path).chmod(_with_executable(private[path], (staged / path).stat().st_mode))
            self.place(staged / path, path)
        for folder in {"", *emptied, *(parent for path in writes for parent in parents(path))}:
            if (self.root / folder).is_dir():
                sync(self.root / folder)

    def place(self, source: Path, path: str) -> None:
        """Put a copy of a file or link at the path, in one step."""
        target = self.root / path
        incoming = target.with_name(_INCOMING)
        target.parent.mkdir(parents=True, exist_ok=True)
        incoming.unlink(missing_ok=True)
        if source.is_symlink():
            incoming.symlink_to(source.readlink())
        else:
            mode = source.stat().st_mode
            if target.is_file() and not target.is_symlink():
                # Git records only the executable bit, and a private file must stay private.
                old = target.stat().st_mode
                mode = _with_executable(old, mode) if (old ^ mode) & 0o100 else old
            incoming.touch(0o600)
            shutil.copyfile(source, incoming)
            incoming.chmod(stat.S_IMODE(mode))
            sync(incoming)
        if is_folder(target):
            shutil.rmtree(target)  # Only empty folders are left: see `obstacles`.
        incoming.replace(target)
