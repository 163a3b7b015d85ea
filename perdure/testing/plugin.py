"""The pytest plugin. Every pytest run loads it where Perdure is installed, so it does little up front."""

from collections.abc import AsyncIterator
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from perdure import App, Runtime


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("perdure")
    group.addoption(
        "--perdure-seeds", type=int, default=20, metavar="N", help="run seeds 0 to N-1 (default: 20)"
    )
    group.addoption("--perdure-seed", type=int, metavar="SEED", help="run only this seed")


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    """A test that takes `perdure_seed` runs once for each seed."""
    if "perdure_seed" in metafunc.fixturenames:
        one, count = metafunc.config.getoption("perdure_seed"), metafunc.config.getoption("perdure_seeds")
        if count < 1:
            raise pytest.UsageError("--perdure-seeds must be 1 or more")
        metafunc.parametrize("perdure_seed", range(count) if one is None else [one], ids="seed{}".format)


@pytest.fixture
def perdure_app() -> "App":
    """The app behind `perdure_runtime`. It is empty, until you define a fixture of this name."""
    from perdure import App

    return App()


@pytest.fixture
async def perdure_runtime(perdure_app: "App", tmp_path: Path) -> "AsyncIterator[Runtime]":
    """An open runtime on a new SQLite file, for a test marked `anyio`. Its store is checked afterwards."""
    from perdure import Runtime

    async with Runtime(tmp_path / "perdure.db", perdure_app) as runtime:
        yield runtime
        violations = await runtime.check()
    if violations:
        pytest.fail("\n".join(map(str, violations)))
