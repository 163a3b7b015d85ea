import json
from pathlib import Path

import pytest

import perdure

DATA = Path(__file__).resolve().parents[2] / "shared" / "data"


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    return request.param


@pytest.fixture
def app():
    return perdure.App()


@pytest.fixture
def store(tmp_path):
    return tmp_path / "runs.db"


@pytest.fixture
def data():
    if not DATA.is_dir():
        pytest.skip("the folder of real graphs is absent")
    return DATA


@pytest.fixture
def workflow(data):
    return lambda name: json.loads((data / "workflows" / f"{name}.json").read_text())["tasks"]
