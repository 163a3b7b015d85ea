"""The actor of one dependency group. It lives from the group's first news until its verdict."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from perdure.graph.fold import record
from perdure.graph.groups import Tally, undecided
from perdure.graph.state import Group, Node
from perdure.supervisor import Actor

if TYPE_CHECKING:
    from perdure.actors.run import RunActor


class GroupActor(Actor):
    """A message lists parents that have ended. It is a hint: the tally reads their endings in the facts."""

    def __init__(self, run: "RunActor", group: Group) -> None:
        self._run, self._group = run, group
        self._tally: Tally | None = None

    async def receive(self, parents: Iterable[Node]) -> None:
        tally = self._tally
        if tally is not None and tally.revision == tally.state.revision:
            for parent in parents:
                tally.hear(parent)

    async def drained(self) -> None:
        run, group, tally = self._run, self._group, self._tally
        state = run.state
        if not run.journal.closed and undecided(state, group):
            if tally is None or tally.revision != state.revision:
                tally = self._tally = Tally(state, group)
            verdict = tally.verdict()
            if verdict is None:
                return
            if tally.duplicates:
                run.counts["duplicates_folded"] += tally.duplicates
            record(state, verdict)
        run.live.nudge()
        run.groups.pop(group, None)
        self.exit()
