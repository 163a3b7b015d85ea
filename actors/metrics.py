"""A runtime's figures, spans and log records. None of them ever holds a prompt, an input or a result."""

import contextlib
import logging
from collections import Counter
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from perdure.actors.attempt import Attempt
    from perdure.actors.engine import Engine
    from perdure.actors.outcomes import Outcome

logger = logging.getLogger("perdure.attempt")

_NO_SPAN = contextlib.nullcontext()


class Metrics:
    def __init__(self, engine: "Engine") -> None:
        self._engine = engine
        self.counts: Counter[str] = Counter()

    def claimed(self, latency_seconds: float) -> None:
        self.counts["claims"] += 1

    def replayed(self, seconds: float) -> None:
        self.counts["replays"] += 1

    def concluded(self, attempt: "Attempt", outcome: "Outcome") -> None:
        pass

    def span(self, attempt: "Attempt") -> contextlib.AbstractContextManager[Any]:
        return _NO_SPAN

    def figures(self) -> dict[str, Any]:
        return {**self.counts, **self._engine.store.counts, **self._engine.system.counts}

    def close(self) -> None:
        pass
