"""What the user's repository says to ignore, beyond the .gitignore files inside the workspace."""

import os
from fnmatch import fnmatchcase
from pathlib import Path


def find_repository(root: Path) -> tuple[Path, Path] | None:
    """The top and the git directory of the repository that holds `root`."""
    for top in (root, *root.parents):
        directory = top / ".git"
        if directory.is_file():  # A linked work tree or a submodule.
            directory = top / _read(directory).removeprefix("gitdir:").strip()
        if (directory / "HEAD").is_file():
            return top, directory
    return None


def outer_rules(root: Path) -> bytes:
    """The repository's info/exclude and the .gitignore files above `root`, as seen from `root`."""
    repository = find_repository(root)
    if repository is None:
        return b""
    top, directory = repository
    sources = [(top, directory / _read(directory / "commondir").strip() / "info" / "exclude")]
    sources += [(above, above / ".gitignore") for above in root.parents[::-1] if above.is_relative_to(top)]
    rules = [
        rule
        for folder, source in sources
        for line in _read(source).splitlines()
        for rule in _descend(line, root.relative_to(folder).parts)
    ]
    return os.fsencode("".join(rule + "\n" for rule in rules))


def _read(path: Path) -> str:
    return os.fsdecode(path.read_bytes()).removeprefix("\ufeff") if path.is_file() else ""


def _descend(line: str, folders: tuple[str, ...]) -> list[str]:
    """Restate a rule for use in a folder further down."""
    if not folders or line.startswith("#"):
        return [line]
    sign, pattern = "!" * line.startswith("!"), line.removeprefix("!").rstrip()
    tail = "/" * pattern.endswith("/")
    pattern = pattern.rstrip("/")
    rests = {tuple(pattern.lstrip("/").split("/")) if "/" in pattern else ("**", pattern)}
    for folder in folders:
        deep = {rest for rest in rests if rest[:1] == ("**",)}
        rests |= {rest[1:] for rest in deep}
        rests = deep | {rest[1:] for rest in rests - deep if rest and fnmatchcase(folder, rest[0])}
    # A repository that ignores the whole workspace must not leave its checkpoints empty.
    useful = [rest for rest in sorted(rests) if "".join(rest).strip("*")]
    return [f"{sign}/{'/'.join(rest)}{tail}" for rest in useful]
