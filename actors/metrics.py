"""A runtime's figures, spans and log records. None of them ever holds a prompt, an input or a result."""

import contextlib
import logging
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import anyio

from perdure.actors import telemetry
from perdure.graph import facts as f
from perdure.graph.errors import StoreError
from perdure.graph.state import State
from perdure.graph.states import FAILED, NEEDS_RECOVERY, SKIPPED, SUCCEEDED
from perdure.store.backend import Backend
from perdure.supervisor import Timer

if TYPE_CHECKING:
    from perdure.actors.attempt import Attempt
    from perdure.actors.engine import Engine

logger = logging.getLogger("perdure.attempt")

COUNTS = (
    *("claims", "succeeded", "skipped", "cancelled", "fallbacks", "retries", "interruptions", "late_results"),
    *("failed_policy", "failed_worker", "failed_timeout", "failed_check", "failed_input", "failed_upstream"),
    *("refused_for_input", "refused_for_budget", "needs_recovery", "migration_required"),
    *("revisions", "nodes_reused", "nodes_rerun"),
    *("found_by_sweep", "duplicates_folded", "projection_drift", "replays", "adoptions", "conflicts"),
    *("crashes", "restarts", "stalls", "dead_letters", "commits", "appends", "store_retries", "lost_leases"),
)
# By the node's reason. Any other is a fault of the body, or of what it called.
FAILURE_CLASSES = {
    **dict.fromkeys(("forbidden", "too_large"), "failed_policy"),
    **dict.fromkeys(("check_failed", "needs_repair"), "failed_check"),
    **dict.fromkeys(("bad_input", "bad_condition"), "failed_input"),
    **dict.fromkeys(
        ("item_failed", "upstream_failed", "upstream_skipped", "condition_false"), "failed_upstream"
    ),
    "timeout": "failed_timeout",
}
PUSH_SECONDS = 5.0
SURVEY_SECONDS = 1.0  # figures are most wanted when the store is in trouble, so they do not wait long for it

_NO_SPAN = contextlib.nullcontext()
_NOTED = frozenset({f.Created, f.Adopted, f.Ended, f.Erred, f.Interrupted, f.Suspended, f.Halted, f.Patched})


class Metrics:
    def __init__(self, engine: "Engine") -> None:
        self._engine = engine
        self.counts: Counter[str] = Counter()
        self._claims = self._successes = 0  # once a node, and an attribute is quicker than a Counter
        self._latency_seconds = self._most_latency_seconds = 0.0
        self._replay_seconds = self._most_replay_seconds = 0.0
        self._reuse_rate = 0.0
        self._waiting_runs = 0
        self._waiting_since: float | None = None
        self._tracer: Any = None
        self._instruments: telemetry.Instruments | None = None
        self._timer: Timer | None = None
        self._find_providers()

    # What the actors report

    def claimed(self, latency_seconds: float) -> None:
        self._claims += 1
        self._latency_seconds += latency_seconds
        if latency_seconds > self._most_latency_seconds:
            self._most_latency_seconds = latency_seconds
        if self._instruments is not None:
            self._instruments.record("claim_latency_seconds", max(latency_seconds, 0))

    def replayed(self, seconds: float) -> None:
        self.counts["replays"] += 1
        self._replay_seconds += seconds
        self._most_replay_seconds = max(self._most_replay_seconds, seconds)
        if self._instruments is not None:
            self._instruments.record("replay_seconds", max(seconds, 0))

    def span(self, attempt: "Attempt") -> contextlib.AbstractContextManager[Any]:
        return _NO_SPAN if self._tracer is None else telemetry.span(self._tracer, attempt)

    def committed(self, state: State, seq: int, facts: Sequence[Any]) -> None:
        """Endings are counted from saved facts, since a decision can be lost and made again."""
        debugging = logger.isEnabledFor(logging.DEBUG)
        for fact in facts:
            kind = type(fact)
            if kind is f.Ended and fact.reason is None and fact.state is SUCCEEDED:
                self._successes += 1
                if debugging:
                    _log(logging.DEBUG, state, fact, "succeeded")
            elif kind in _NOTED:
                self._note(state, seq, fact)
            elif debugging and kind is f.Claimed:
                _log(logging.DEBUG, state, fact, "claimed")
            seq += 1

    def _note(self, state: State, seq: int, fact: f.Fact) -> None:
        counts = self.counts
        match fact:
            case f.Created() | f.Adopted():
                self._find_providers()
            case f.Patched():
                self._revised(state, seq, fact)
            case f.Ended():
                counts[_ending(fact)] += 1
                counts["fallbacks"] += fact.reason == "fallback"
                level = logging.DEBUG if fact.state is SKIPPED else logging.INFO
                _log(level, state, fact, fact.state.lower(), fact.reason, fact.error)
            case f.Erred():
                counts["retries"] += bool(fact.claim) and not fact.final
                _log(logging.INFO, state, fact, "erred", fact.reason, fact.error)
            case f.Interrupted():
                counts["interruptions"] += 1
                _log(logging.INFO, state, fact, "interrupted", fact.cause)
            case f.Suspended():
                counts["refused_for_budget"] += fact.reason == "budget"
                _log(logging.DEBUG, state, fact, "suspended", fact.reason)
            case f.Halted():
                counts["needs_recovery" if fact.state is NEEDS_RECOVERY else "migration_required"] += 1
                _log(logging.INFO, state, fact, "halted", fact.reason)

    def _revised(self, state: State, seq: int, fact: f.Patched) -> None:
        reused = sum(node.state is SUCCEEDED and node.version < seq for node in state.nodes.values())
        rerun = len(fact.reset)
        self.counts.update(revisions=1, nodes_reused=reused, nodes_rerun=rerun)
        self._reuse_rate = reused / (reused + rerun) if rerun else 1.0
        if self._instruments is not None:
            self._instruments.record("reuse_rate", self._reuse_rate)
        logging.getLogger("perdure.run").info(
            "run %r, revision %d: %d nodes reused, %d run again",
            *(state.id, fact.revision, reused, rerun),
            extra={"run": state.id, "revision": fact.revision},
        )

    # Reading

    async def read(self) -> dict[str, Any]:
        """The figures, with those that only the store knows brought up to date."""
        figures = self.figures()  # first, while the mailboxes are as the caller found them
        with anyio.move_on_after(SURVEY_SECONDS), contextlib.suppress(StoreError):
            self._waiting_runs, self._waiting_since = await self._engine.store.call(_waiting, 0)
        self._find_providers()
        self._push()
        return figures | self._stuck()

    def figures(self) -> dict[str, Any]:
        counts = self._counts()
        return {
            **counts,
            **self._levels(),
            "claim_latency_mean_seconds": self._latency_seconds / (counts["claims"] or 1),
            "claim_latency_max_seconds": self._most_latency_seconds,
            "replay_mean_seconds": self._replay_seconds / (counts["replays"] or 1),
            "replay_max_seconds": self._most_replay_seconds,
            "reuse_rate": self._reuse_rate,
        }

    def _counts(self) -> dict[str, int]:
        counts = {**dict.fromkeys(COUNTS, 0), **self.counts}
        counts |= {**self._engine.store.counts, **self._engine.system.counts, "claims": self._claims}
        counts["succeeded"] += self._successes
        return counts

    def _levels(self) -> dict[str, float]:
        store, scheduler = self._engine.store, self._engine.scheduler
        runs = list(scheduler.live.values()) if scheduler else []
        addresses = [store.address, *(live.address for live in runs if live.address is not None)]
        return {
            "live_runs": len(runs),
            "mailbox_depth": max(address.depth for address in addresses),
            "batch_size": store.counts["appends"] / (store.counts["commits"] or 1),
            **self._stuck(),
        }

    def _stuck(self) -> dict[str, float]:
        since = self._waiting_since
        seconds = 0.0 if since is None else max(self._engine.world.now() - since, 0.0)
        return {"waiting_runs": self._waiting_runs, "stuck_seconds": seconds}

    # Exporting

    def _find_providers(self) -> None:
        """Once a run, not once a node. A host may set up its providers after it has opened the runtime."""
        self._tracer = self._tracer or telemetry.find("trace", "tracer")
        if self._instruments is None and (meter := telemetry.find("metrics", "meter")):
            self._instruments = telemetry.Instruments(meter, self._engine.store.backend.name)
            self._push_later()

    def _push_later(self) -> None:
        async def job(_: anyio.CancelScope) -> None:
            if self._engine.scheduler is not None:
                await self.read()
                self._push_later()

        system = self._engine.system
        if not self._engine.world.closed:
            self._timer = system.call_later(PUSH_SECONDS, lambda: system.submit(job))

    def _push(self) -> None:
        if self._instruments is not None:  # a client's levels would hide those of a runtime beside it
            self._instruments.push(self._counts(), self._levels() if self._engine.scheduler else {})

    def close(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._push()


def _waiting(backend: Backend) -> tuple[int, float | None]:
    [(count, since)] = backend.execute("SELECT count(*), min(updated_at) FROM runs WHERE state = 'WAITING'")
    return count, since


def _ending(fact: f.Ended) -> str:
    if fact.state is not FAILED:
        return fact.state.lower()
    if fact.reason == "error" and fact.error is not None and fact.error.type == "OverBudget":
        return "failed_policy"
    return FAILURE_CLASSES.get(fact.reason or "", "failed_worker")


def _log(
    level: int, state: State, fact: Any, event: str, reason: str | None = None, error: f.Error | None = None
) -> None:
    """Only ids and codes: an error's message can quote an input."""
    if logger.isEnabledFor(level):
        attempt = getattr(fact, "attempt", getattr(state.nodes.get(fact.node), "attempt", 0))
        revision, error_type = getattr(fact, "revision", state.revision), error.type if error else None
        place = {"run": state.id, "revision": revision, "node": fact.node, "attempt": attempt}
        logger.log(
            level,
            "run %r, revision %d, node %r, attempt %d: %s",
            *place.values(),
            ", ".join(filter(None, (event, reason, error_type))),
            extra={**place, "event": event, "reason": reason, "error_type": error_type},
        )
