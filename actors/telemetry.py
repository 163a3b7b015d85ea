"""The way out to OpenTelemetry. Nothing of it is imported unless the host has imported it first."""

import contextlib
import sys
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from perdure.actors.outcomes import Outcome

if TYPE_CHECKING:
    from opentelemetry.metrics import Meter
    from opentelemetry.trace import Tracer

    from perdure.actors.attempt import Attempt

# OpenTelemetry's default buckets suit milliseconds; these suit seconds and ratios.
BUCKETS = (0.0001, 0.001, 0.005, 0.01, 0.05, 0.1, 0.25, 0.5, 0.75, 0.9, 1.0, 5.0, 30.0, 300.0, 3600.0)


def find(signal: str, kind: str) -> Any:
    """A tracer or a meter, if the host has set up a provider of them."""
    get_provider = getattr(sys.modules.get(f"opentelemetry.{signal}"), f"get_{kind}_provider", None)
    provider = get_provider() if get_provider else None
    # The providers that the API itself defines do nothing.
    if provider is None or type(provider).__module__.startswith(f"opentelemetry.{signal}"):
        return None
    return getattr(provider, f"get_{kind}")("perdure")


@contextlib.contextmanager
def span(tracer: "Tracer", attempt: "Attempt") -> Iterator[None]:
    from opentelemetry.trace import StatusCode

    attributes: dict[str, str | int] = {
        "perdure.run": attempt.live.id,
        "perdure.revision": attempt.revision,
        "perdure.node": attempt.node,
        "perdure.attempt": attempt.number,
    }
    # An exception's message can quote an input.
    with tracer.start_as_current_span(
        attempt.action.name, attributes=attributes, record_exception=False, set_status_on_exception=False
    ) as current:
        yield
        outcome = attempt.outcome or Outcome(interrupted="shutdown")
        current.set_attribute("perdure.outcome", _in_a_word(outcome, attempt.cancelled))
        if outcome.error is not None:
            current.set_attribute("error.type", outcome.error.type)
            current.set_status(StatusCode.ERROR)


def _in_a_word(outcome: Outcome, cancelled: bool) -> str:
    if outcome.interrupted:
        return "cancelled" if cancelled else "interrupted"
    return outcome.reason or ("suspended" if outcome.suspended else "unfit" if outcome.unfit else "succeeded")


class Instruments:
    """Figures are pushed: a callback could never be taken back, and a second runtime's would be ignored."""

    def __init__(self, meter: "Meter", store: str) -> None:
        self._meter, self._attributes = meter, {"perdure.store": store}
        self._made: dict[str, Any] = {}
        self._pushed: dict[str, int] = {}

    def _get(self, kind: str, name: str, **options: Any) -> Any:
        if name not in self._made:
            create = getattr(self._meter, f"create_{kind}")
            self._made[name] = create(f"perdure.{name}", "s" if name.endswith("_seconds") else "", **options)
        return self._made[name]

    def record(self, name: str, value: float) -> None:
        histogram = self._get("histogram", name, explicit_bucket_boundaries_advisory=BUCKETS)
        histogram.record(value, self._attributes)

    def push(self, counts: Mapping[str, int], levels: Mapping[str, float]) -> None:
        for name, count in counts.items():
            self._get("counter", name).add(count - self._pushed.get(name, 0), self._attributes)
            self._pushed[name] = count
        for name, level in levels.items():
            self._get("gauge", name).set(level, self._attributes)
