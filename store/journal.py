"""A live run's way into the store."""

from collections.abc import Callable

from perdure.graph.progress import Header
from perdure.graph.state import State
from perdure.store.backend import Append, Saving
from perdure.store.history import take


class Journal:
    """The state of a run, part of it saved and part only decided.

    The run's actors record facts in `state`; the store actor collects them when it next commits. Only one
    append is ever under way, so one that fails can have nothing stored after it. Once the journal is closed,
    what it has not saved is lost, together with all that was derived from it.
    """

    def __init__(self, state: State, on_settled: Callable[[], object]) -> None:
        self.state = state
        self.saved = state.head - len(state.unsaved)
        self.header: Header | None = None  # as last saved
        self.refusal: Saving | Exception | None = None
        self.closed = False
        self.under_way: tuple[Append, Header] | None = None
        self._on_settled = on_settled

    def offer(self, now: float) -> Append | None:
        """The append to try next. After an unknown outcome, that is the same one again."""
        if self.closed or self.refusal is not None:
            return None
        if self.under_way is None and self.state.unsaved:
            self.under_way = take(self.state, now, self.header)
        return self.under_way[0] if self.under_way else None

    def settle(self, outcome: Saving | Exception) -> None:
        if self.under_way is not None and outcome is Saving.SAVED:
            append, self.header = self.under_way
            self.saved, self.under_way = append.seq + len(append.facts) - 1, None
        else:
            self.refusal = outcome
        if not self.closed:
            self._on_settled()
