"""Copy-on-write for a rollback: a branch of the workspace, and its merge back."""

import filecmp
import hashlib
import json
import os
import shutil
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from perdure.actors.checkpoints import Checkpoints, readable
from perdure.actors.folders import Folder, is_folder, is_within, parents
from perdure.actors.git import Files, Git, write_durably
from perdure.graph.errors import WorkspaceError, quote

# As a result, the sides cannot be merged. As a base, they merge only once they are equal.
_CONFLICT = "conflict"


def _merge_entry(git: Git, base: str | None, ours: str | None, theirs: str | None) -> str | None:
    """Three-way merge of one path. None stands for no file."""
    if theirs in (base, ours):
        return ours
    if ours == base:
        return theirs
    if not (base and ours and theirs) or not all(e.startswith("100") for e in (base, ours, theirs)):
        return _CONFLICT
    modes, blobs = zip(base.split(), ours.split(), theirs.split(), strict=True)
    blob = git.merge_text(*blobs) if len(set(blobs)) == 3 else blobs[2 if blobs[0] == blobs[1] else 1]
    return f"{modes[2 if modes[0] == modes[1] else 1]} {blob}" if blob else _CONFLICT


def _differing(old: Files, new: Files) -> list[str]:
    return sorted({path for path, _ in old.items() ^ new.items()})


def _put(files: Files, path: str, entry: str | None) -> None:
    if entry is None:
        files.pop(path, None)
    else:
        files[path] = entry


def _files_under(root: Path, path: str) -> list[str]:
    top = root / path
    found = top.rglob("*") if is_folder(top) else [top]
    return [str(file.relative_to(root)) for file in found]


def _same_content(one: Path, other: Path) -> bool:
    return one.is_file() and other.is_file() and filecmp.cmp(one, other, shallow=False)


class Branch:
    """A folder in which rolled-back nodes run again while the user's files stay as they are."""

    def __init__(self, main: Checkpoints, name: str) -> None:
        self.name = name
        self._main = main.folder
        self._git = main.git
        self._home = main.private / f"branch-{hashlib.sha256(name.encode()).hexdigest()[:16]}"
        self._record = self._home.with_suffix(".json")
        self.files = Checkpoints(self._home / "files", main.private)
        self.files.git = main.git
        self.files.folder = Folder(main.git, self.files.root, self._home, main.root, main.exclude)

    def _load(self) -> dict[str, Any]:
        """`base` is what the branch is compared with; `plan` a merge that has begun; `merged` its end."""
        return json.loads(self._record.read_bytes()) if self._record.exists() else {}

    def _save(self, **record: object) -> None:
        write_durably(self._record, json.dumps(record).encode())

    def _base(self) -> Files:
        record = self._load()
        if not record or not self.files.root.is_dir():
            raise WorkspaceError(f"the workspace branch {quote(self.name)} does not exist")
        base: Files = record["base"]
        return base

    def _take(self, base: Files) -> Files:
        # A file that the branch has only come to ignore was not deleted.
        files = self._git.files(self.files.folder.take(also=base))
        return files | {p: base[p] for p in base.keys() - files.keys() if self.files.folder.is_shared(p)}

    def fork(
        self,
        undo: Sequence[tuple[str, str]],
        carry: "Branch | None",
        unsure: Collection[tuple[str, str]] = (),
    ) -> None:
        """Fill the branch with main's files, plus the changes in `carry`, minus those in `undo`.

        The changes in `unsure` may include others' edits, so the merge takes none of them back unasked.
        """
        with self._git.session():
            if self._load():
                return
            main = self._git.files(self._main.take())
            base, files = dict(main), dict(main)
            shared = set(self._main.ignored())
            if carry is not None and carry._load().get("merged"):
                carry = None
            if carry is not None:
                carried = carry._base()
                self._replay(carried, carry._take(carried), main, base, files)
            tracked = self._main.tracked_but_ignored()
            for before, after in reversed(undo):
                old, new = self._git.files(after), self._git.files(before)
                # These only came into view when a .gitignore changed: the node may not have made them.
                for path in self._main.ignored_by(new, old.keys() - new.keys()) - tracked:
                    del old[path]
                    if path in main and files.get(path) == main[path]:
                        del files[path], base[path]
                        shared.add(path)
                self._replay(old, new, main, base, files)
                if (before, after) in unsure:
                    base.update(dict.fromkeys(_differing(old, new), _CONFLICT))
            self._fill(files, shared, carry)
            self._keep_folders([before for before, _ in undo], carry)
            os.sync()  # After a power cut, a file that went missing would be merged as a deletion.
            self._save(base=base)

    def _replay(self, old: Files, new: Files, main: Files, base: Files, files: Files) -> None:
        """Make the change from `old` to `new` in `files`.

        Where that drops someone's edit, take it out of `base` too, so that the merge finds it again in main.
        """
        changed = _differing(old, new)
        for path in changed:
            entry = _merge_entry(self._git, old.get(path), files.get(path), new.get(path))
            if entry == _CONFLICT:
                entry = new.get(path)
                # After an earlier replay, no version tells others' edits from those being undone.
                first = files.get(path) == base.get(path) == main.get(path)
                _put(base, path, old.get(path) if first else _CONFLICT)
            _put(files, path, entry)
        written = {path for path in changed if path in files}
        folders = {parent for path in written for parent in parents(path)}
        for path in files.keys() - written:
            if path in folders or is_within(path, written):
                del files[path]
                base.pop(path, None)

    def _fill(self, files: Files, shared: set[str], carry: "Branch | None") -> None:
        main, root = self._main.root, self.files.root
        if self._home.exists():
            shutil.rmtree(self._home)
        root.mkdir(parents=True)
        self._git.export(files, root)
        if carry is not None:
            for path in carry._own_ignored(files):
                if not self.files.folder.obstacles({}, {path: ""}):
                    self.files.folder.place(carry.files.root / path, path)
        folders = {parent for path in files for parent in parents(path)}
        nested = {f"{folder}/.git" for folder in folders if (main / folder / ".git").is_dir()}
        for path in sorted(shared | nested | {".git"}):
            if (
                os.path.lexists(main / path)
                and not os.path.lexists(root / path)
                and not is_within(path, files)
            ):
                (root / path).parent.mkdir(parents=True, exist_ok=True)
                if os.path.basename(path) == ".gitignore":  # Git does not follow a link to one.
                    shutil.copyfile(main / path, root / path)
                else:
                    (root / path).symlink_to(main / path)

    def _keep_folders(self, befores: list[str], carry: "Branch | None") -> None:
        """Make the folders that have no file in the branch, but that a rerun may expect."""
        folders = {*self._main.empty_folders(), *(carry.files.folder.empty_folders() if carry else ())}
        folders.update(*map(self.files.empty_folders, befores))
        oldest = {
            parent for tree in befores[:1] for path in self._git.files(tree) for parent in parents(path)
        }
        folders.update(folder for folder in oldest if (self._main.root / folder).is_dir())
        self.files.folder.make_folders(folders)

    def _own_ignored(self, files: Files) -> list[str]:
        """Files made in the branch that no checkpoint holds: ignored ones, and new repositories."""
        folder = self.files.folder
        folder.take()
        folders = {parent for path in files for parent in parents(path)}
        places = [*folder.ignored(), ".git", *(f"{parent}/.git" for parent in folders)]
        paths = (path for place in places for path in _files_under(folder.root, place))
        return [path for path in paths if path not in files and folder.holds(path)]

    def merge(self) -> list[str]:
        """Merge into main and return [], or return the conflicting paths and change nothing.

        A conflict is settled once the file is the same in main and in the branch, or absent from both.
        """
        with self._git.session():
            record = self._load()
            if record.get("merged"):
                return []
            base = self._base()
            theirs = self._take(base)
            changed = _differing(base, theirs)
            ours = self._git.files(self._main.take(also=changed))
            merged, conflicts, plan = dict(ours), [], {}
            for path in changed:
                entry = ours.get(path)
                if record.get("plan", {}).get(path) != [
                    theirs.get(path),
                    entry,
                ]:  # Else written before a kill.
                    entry = _merge_entry(self._git, base.get(path), entry, theirs.get(path))
                if entry == _CONFLICT:
                    conflicts.append(path)
                else:
                    _put(merged, path, entry)
                    plan[path] = [theirs.get(path), entry]
            if conflicts := conflicts + self._main.obstacles(ours, merged):
                return sorted(set(map(readable, conflicts)))
            self._save(base=base, plan=plan)
            self._main.apply(ours, merged)
            self._hand_over_ignored(theirs, merged)
            self._main.make_folders(self.files.folder.empty_folders())
            self._save(merged=True)
            return []

    def _hand_over_ignored(self, theirs: Files, merged: Files) -> None:
        """Ignored paths are shared, so those that the branch made or replaced belong in main too."""
        main, branch = self._main, self.files.root
        paths = [path for path in self._own_ignored(theirs) if not is_within(path, merged)]
        paths = [path for path in paths if not _same_content(branch / path, main.root / path)]
        present = set(filter(main.holds, paths))
        if present:
            main.take(also=present)  # What is replaced stays in the private git directory.
        paths = [path for path in paths if path in present or not main.obstacles({}, {path: ""})]
        for path in paths:
            main.place(branch / path, path)
        if paths:
            os.sync()

    def discard(self) -> None:
        """Remove the branch's folder. Its checkpoints stay."""
        if not self._home.exists():
            return
        with self._git.session():
            if self._home.exists():
                # Half a folder must never be merged, as if the rest had been deleted.
                self._home.rename(self._git.scratch() / "discarded")
