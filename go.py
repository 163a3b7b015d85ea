"""Sets up .venv in this checkout if need be, then runs one task in it. Needs nothing but Python 3.11."""

import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
ENVIRONMENT = ROOT / ".venv"
PYTHON = ENVIRONMENT / ("Scripts/python.exe" if os.name == "nt" else "bin/python")

LINT = [["-m", "ruff", "check"], ["-m", "ruff", "format", "--check"], ["-m", "mypy", "-p", "perdure"]]
LINT += [["-m", "mypy", "go.py", "benchmarks", "examples"]]
LINT += [["-c", "from importlinter.cli import lint_imports_command as main; main()"]]

TEST = ["-m", "pytest", "-n", "auto", "--maxprocesses", "4"]
COVERAGE = [["-m", "coverage", "erase"], ["-m", "coverage", "run", *TEST, "--timeout", "600"]]
COVERAGE += [["-m", "coverage", "combine", "--quiet"], ["-m", "coverage", "report"]]

# task: (extras, dependency groups, commands)
TASKS: dict[str, tuple[str, list[str], list[list[str]]]] = {
    "example": ("", [], [["examples/review.py"]]),
    "test": ("[ui,postgres]", ["test"], [TEST]),
    "coverage": ("[ui,postgres,ray]", ["test", "coverage"], COVERAGE),
    "long": ("[ui,postgres,ray]", ["test"], [["-m", "pytest", "-m", "long", "--timeout", "3600"]]),
    "lint": ("[ui,postgres,ray]", ["test", "lint", "bench"], LINT),
    "bench": ("[postgres]", ["bench"], [["-m", "benchmarks"]]),
}


def install(task: str) -> None:
    import tomllib

    extras, groups, _ = TASKS[task]
    project = (ROOT / "pyproject.toml").read_text(encoding="utf-8")
    stamp = ENVIRONMENT / f"{task}.installed"
    if stamp.exists() and stamp.read_text(encoding="utf-8") == project:
        return
    print(f"Installing into {ENVIRONMENT} ...", flush=True)
    if not PYTHON.exists():
        venv.create(ENVIRONMENT, with_pip=True, symlinks=os.name != "nt")
    wanted = [name for group in groups for name in tomllib.loads(project)["dependency-groups"][group]]
    run(["-m", "pip", "install", "--quiet", "--disable-pip-version-check", "-e", f".{extras}", *wanted])
    stamp.write_text(project, encoding="utf-8")


def run(arguments: list[str]) -> None:
    with subprocess.Popen([PYTHON, *arguments], cwd=ROOT) as process:
        while process.returncode is None:
            try:
                process.wait()
            except KeyboardInterrupt:
                continue  # the task got it too, and is shutting down
    if process.returncode:
        sys.exit(process.returncode)


def main() -> None:
    if sys.version_info[:2] < (3, 11):  # noqa: UP036 - this file runs on whatever Python there is
        sys.exit("Perdure needs Python 3.11 or later.")
    if len(sys.argv) < 2 or sys.argv[1] not in TASKS:
        sys.exit(f"usage: python go.py {{{','.join(TASKS)}}} [arguments]")
    task, *more = sys.argv[1:]
    install(task)
    for command in TASKS[task][2]:
        if task == "example":  # so that a kill reaches the example itself, and its paths are the caller's
            os.execv(PYTHON, [str(PYTHON), str(ROOT / command[0]), *more])
        run(command if task == "coverage" and "pytest" not in command else [*command, *more])


if __name__ == "__main__":
    main()
