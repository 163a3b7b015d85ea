"""Packages and tools that a test needs, and that a plain install lacks."""

import importlib.util
import os

import pytest


def need(*packages):
    for name in packages:
        try:
            found = importlib.util.find_spec(name)
        except ModuleNotFoundError:
            found = None
        if found is None:
            if os.environ.get("PERDURE_REQUIRE_ALL") == "1":
                pytest.fail(f"{name} is not installed, and PERDURE_REQUIRE_ALL is set", pytrace=False)
            pytest.skip(f"{name} is not installed", allow_module_level=True)
