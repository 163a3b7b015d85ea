"""Between a run's stored facts and its state. All of this blocks, on the store's thread."""

from collections.abc import Callable
from typing import TypeVar

from perdure.graph.errors import Frozen, NotFound, StoreError, quote
from perdure.graph.facts import POLICY_VERSION, Created, Patched, encode_facts
from perdure.graph.fold import apply, documents_in
from perdure.graph.progress import Header, header
from perdure.graph.state import State
from perdure.graph.states import BrokenInvariant
from perdure.store.backend import Append, Backend

T = TypeVar("T")

PAGE_COMMITS = 2000


def find(backend: Backend, run: str) -> str:
    uid = backend.uid(run)
    if uid is None:
        raise NotFound(f"{backend.name} has no run {quote(run)}")
    return uid


def load(backend: Backend, run: str) -> State:
    state = State(run)
    catch_up(backend, state, find(backend, run))
    if not state.head:
        raise NotFound(f"{backend.name} has no facts of run {quote(run)}")
    return state


def load_revision(backend: Backend, run: str, revision: int) -> State:
    """The run as it was just before the revision was replaced."""
    state = State(run)
    catch_up(backend, state, find(backend, run), revision)
    if state.revision != revision:
        raise NotFound(f"run {quote(run)} has no revision {revision}")
    return state


def catch_up(backend: Backend, state: State, uid: str, last_revision: int | None = None) -> None:
    while commits := backend.commits(uid, state.head, PAGE_COMMITS):
        large = [ref.digest for _, _, facts in commits for ref in documents_in(facts) if ref.text is None]
        state.documents.update(backend.blobs(large))
        for seq, _, facts in commits:
            if isinstance(facts[0], Created) and facts[0].policy_version > POLICY_VERSION:
                raise StoreError(f"run {quote(state.id)} was started by a newer release; upgrade Perdure")
            try:
                if seq != state.head + 1:
                    raise BrokenInvariant(f"fact {state.head + 1} is missing")
                for fact in facts:
                    if (
                        last_revision is not None
                        and isinstance(fact, Patched)
                        and fact.revision > last_revision
                    ):
                        return
                    apply(state, fact)
            except (BrokenInvariant, LookupError) as error:
                cause = (
                    f"fact {state.head} of run {quote(state.id)} does not follow from the others ({error!r})"
                )
                raise StoreError(f"{backend.name} is damaged: {cause}") from error
        state.documents.clear()
        state.changed.clear()
        if len(commits) < PAGE_COMMITS:
            return


def take(state: State, now: float, saved: Header | None, foreign: bool = False) -> tuple[Append, Header]:
    """Turn what has been decided since the last time into an append."""
    facts, blobs, current = state.unsaved, state.unsaved_blobs, header(state)
    state.unsaved, state.unsaved_blobs = [], {}
    seq, text = state.head - len(facts) + 1, encode_facts(facts).decode()
    moved = None if current == saved else current
    return Append(
        state.id, state.created, state.plan.id, seq, now, facts, text, blobs, moved, foreign
    ), current


def transact(backend: Backend, run: str, decide: Callable[[State], T], now: Callable[[], float]) -> T:
    """Decide and append as someone other than the owner.

    The last stretch runs under the lock. With a plain compare-and-swap, a busy owner would win every time.
    """
    state = load(backend, run)
    uid, append = state.created.uid, None
    with backend.transaction(uid):
        if find(backend, run) != uid:
            raise NotFound(f"run {quote(run)} has just been pruned")
        catch_up(backend, state, uid)
        result = decide(state)
        if any(isinstance(fact, Patched) for fact in state.unsaved) and backend.frozen():
            # An ended run is not frozen itself, and the caller's own look at the store may be out of date.
            raise Frozen("the store is frozen; it takes patches again after `perdure unfreeze`")
        if state.unsaved:
            append, _ = take(state, now(), None, foreign=True)
            backend.write([append])
    if append is not None:
        backend.committed(len(append.text) + 8000)
    return result
