"""The chaos kit: run your own graphs under faults, and check the guarantees."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from perdure.testing.checker import check_store
    from perdure.testing.faults import FAULTS, MEDDLING, InjectedFault
    from perdure.testing.kit import crash_everywhere, simulate
    from perdure.testing.points import POINTS, FaultPoints
    from perdure.testing.report import Report
    from perdure.testing.scan import Violation
    from perdure.testing.shadow import shadow_store

__all__ = [
    "FAULTS", "MEDDLING", "POINTS", "FaultPoints", "InjectedFault", "Report", "Violation", "check_store",
    "crash_everywhere", "shadow_store", "simulate",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    """Imports on first use, since the checker and the pytest plugin must not pay for trio."""
    for home in ("checker", "shadow", "points", "faults", "report", "kit") if name in __all__ else ():
        if name in (found := vars(importlib.import_module(f"{__name__}.{home}"))):
            return found[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
