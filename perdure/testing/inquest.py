"""Compares a simulation's store with what its processes said and saw."""

from perdure.graph import progress
from perdure.graph.errors import NotFound, StoreError, quote
from perdure.graph.facts import Finished
from perdure.graph.states import RUN_ENDED
from perdure.snapshot import Snapshot, capture, complete
from perdure.store import history
from perdure.store.backend import Backend
from perdure.testing.checker import check_store
from perdure.testing.ledger import Ledger
from perdure.testing.scan import DURABLE, LOST_NODE, SAME_STATE, Violation
from perdure.testing.shadow import shadow_store


def compare(backend: Backend, ledger: Ledger, shown: Snapshot) -> Violation | None:
    """A snapshot from a live runtime must be the one that the stored facts give."""
    stored = len(ledger.facts[shown.id])
    if shown.seq > stored:
        return Violation(
            DURABLE, shown.id, f"a snapshot shows fact {shown.seq}, and only {stored} are stored"
        )
    if shown.seq == stored and capture(history.load(backend, shown.id), False)[0] != shown:
        return Violation(
            SAME_STATE, shown.id, f"at fact {stored}, the live state differs from the replayed one"
        )
    return None


def conclude(
    backend: Backend, ledger: Ledger, root: str, settled: bool
) -> tuple[Snapshot | None, list[Violation]]:
    """The last snapshot, and all that is wrong with the store. If `settled`, nothing is left to happen."""
    found, snapshot = check_store(backend) + shadow_store(backend), None
    headers = backend.headers(ledger.facts)
    settled &= not found
    for id, facts in ledger.facts.items():
        try:
            state = history.load(backend, id)
        except (StoreError, NotFound) as error:
            found.append(Violation(SAME_STATE, id, str(error)))
            continue
        if state.head != len(facts):
            found.append(
                Violation(DURABLE, id, f"{len(facts)} facts were committed, and {state.head} are left")
            )
        if progress.header(state) != headers[id]:
            found.append(Violation(SAME_STATE, id, "its row in the list of runs is not what its facts give"))
        taken, lacking = capture(state, id == root)
        if id == root:
            snapshot = taken
            complete(taken, lacking, backend.blobs(set(lacking.values())))
        if not settled:
            continue
        if state.status == "RUNNING" or (state.status == "WAITING" and not taken.waiting):
            found.append(Violation(LOST_NODE, id, f"it is left {state.status}, with nothing to wait for"))
        for child in dict.fromkeys(cause.run for cause in taken.waiting if cause.run):
            if headers[child].state != "WAITING":
                found.append(Violation(LOST_NODE, id, f"it waits for run {quote(child)}, which does not"))
        parent, reopened = state.created.parent, any(isinstance(fact, Finished) for fact in facts)
        if parent and not state.ended and not reopened and headers[parent[0]].state in RUN_ENDED:
            found.append(Violation(LOST_NODE, id, "it goes on, although its parent has ended"))
    return snapshot, found
