"""The run actor: it claims nodes, records endings and commands, and lets go of a run that is idle."""

from collections import OrderedDict, deque
from collections.abc import Callable
from functools import partial
from typing import Any

from perdure.actors import chores
from perdure.actors.attempt import Attempt
from perdure.actors.group import GroupActor
from perdure.actors.live import LiveRun
from perdure.actors.slots import Lane, Ready
from perdure.actors.takeover import take_over
from perdure.graph import progress, repair, scheduling
from perdure.graph.facts import Released
from perdure.graph.fold import record
from perdure.graph.groups import Tally, undecided
from perdure.graph.state import Group, Node, State
from perdure.graph.states import ENDED, PENDING, WAITING
from perdure.store.backend import Saving
from perdure.store.journal import Journal
from perdure.supervisor import Actor, Address, Reply, Restart, Timer

# A run whose next timer is further off than this leaves memory until then.
NEAR_SECONDS = 5.0
MOST_SWEEP_SECONDS = 3600.0
TURN_GROUPS = 256  # told in one turn, which bounds how many new group actors are alive at once


class RunActor(Actor):
    """Messages are an Attempt with news, a function that decides on the state, or None for "look again"."""

    state: State
    journal: Journal

    def __init__(self, live: LiveRun) -> None:
        self.live, self.scheduler = live, live.scheduler
        self.counts = live.scheduler.counts
        self.groups: dict[Group, Address] = {}
        self._loaded = self._released = self._sweep_due = False
        self._ready = Ready(live.nudge)
        self._leaving: list[Attempt] = []  # have ended, and still hold their slots
        self._blocked: dict[Node, None] = {}
        self._blockers: object = None
        self._recovering: dict[Node, None] = {}
        self._timers: dict[Node, tuple[float, Timer]] = {}
        self._rung: list[tuple[Node, float]] = []
        self._news: OrderedDict[Group, list[Node]] = OrderedDict()
        self._once_saved: deque[tuple[int, Callable[[], object]]] = deque()

    async def started(self) -> None:
        live = self.live
        state = await take_over(live) if live.address is self.address else None
        if state is None:
            if live.address is self.address:
                self.scheduler.close(live)
            self.exit()
            return
        self.state, self._loaded, self._revision = state, True, state.revision
        self.journal = live.journal = Journal(state, live.nudge)
        self._released = state.owner is None
        state.midway = self.scheduler.world.midway
        for attempt in list(live.attempts.values()):
            attempt.follow(state)
            self._hear(attempt)
        self._arm_sweep(self.scheduler.sweep_seconds)

    async def stopped(self) -> None:
        if self._loaded:
            self.journal.closed = True
            if self.live.journal is self.journal:
                self.live.journal = None
            self._ready.clear()
            self._sweep_timer.cancel()
            for _, timer in self._timers.values():
                timer.cancel()
            for address in self.groups.values():
                address.deliver(())

    async def receive(self, message: Attempt | Callable[[State], Any] | None) -> None:
        deciding = not self._released and not self.journal.closed
        if isinstance(message, Attempt):
            if deciding:
                self._hear(message)
        elif message is not None:
            reply = self.defer()  # if it goes unanswered, the sender asks again of whoever comes next
            if deciding and self.live.behind <= self.journal.saved:
                self._decide(message, reply)

    def _decide(self, decide: Callable[[State], Any], reply: Reply) -> None:
        head = self.state.head
        try:
            answer = partial(reply.set, decide(self.state))
        except Exception as refusal:
            if self.state.head != head:
                raise
            answer = partial(reply.fail, refusal)
        self._once_saved.append((self.state.head, answer))

    def _hear(self, attempt: Attempt) -> None:
        if self.live.attempts.get(attempt.node) is attempt and attempt.hand_in(self.state):
            self._once_saved.append((self.state.head, attempt.acknowledge))
            self._leaving.append(attempt)

    async def drained(self) -> None:
        live, journal, state = self.live, self.journal, self.state
        while state.wanted and not journal.closed:
            await self._fetch(set(state.wanted))
        if journal.closed:
            return  # dismissed, and about to be stopped
        self._release_saved()
        if journal.refusal is not None or live.behind > journal.saved:
            self._give_way(journal.refusal)
        elif self._released:
            if journal.saved == state.head:
                self.scheduler.close(live, journal.header)
                self.exit()
            else:
                self.scheduler.store.save(journal)
        else:
            if live.missed or self._sweep_due:
                self._sweep()
            if self._propagate() or self._proceed():
                # Group actors go first, so that an ending, its verdicts and the next claims share a commit.
                self.address.deliver(None)
                if self._news:  # a wide fan-out, whose verdicts need not pile up
                    self.scheduler.store.save(journal)
            elif state.unsaved and journal.under_way is None:
                self.scheduler.store.save(journal)
            elif self._once_saved and self._once_saved[0][0] <= journal.saved:
                self._release_saved()

    def _release_saved(self) -> None:
        waiting, saved = self._once_saved, self.journal.saved
        while waiting and waiting[0][0] <= saved:
            waiting.popleft()[1]()
        self.scheduler.watchers.saved(self.live.id, self.journal)

    def _give_way(self, refusal: Saving | Exception | None) -> None:
        """Someone else has appended. All that was decided here since the last commit is void."""
        if isinstance(refusal, Exception):
            raise refusal
        if self.journal.saved:
            self.counts["conflicts"] += 1
            self.scheduler.reopen(self.live)
        else:
            self.live.lose()
            self.scheduler.close(self.live)
        self.exit()

    async def _fetch(self, digests: set[str]) -> None:
        state, under_way = self.state, self.journal.under_way
        near = {**(under_way[0].blobs if under_way else {}), **state.unsaved_blobs}
        state.compared |= {name: near[name] for name in digests if name in near}
        state.compared |= await self.scheduler.store.blobs(digests - near.keys(), float("inf"))
        state.wanted -= digests

    # From what changed to what follows

    def _propagate(self) -> bool:
        """Look at each node that the fold touched. Returns whether any group actor has been given work."""
        state = self.state
        while self._rung:
            node, until = self._rung.pop()
            if node.state is WAITING and node.until == until and state.nodes.get(node.id) is node:
                scheduling.ring(state, node)
        if self._revision != state.revision:
            self._revision = state.revision
            self._news.update({group: [] for group in self.groups})
        while state.changed or state.unjudged:
            now = self.scheduler.world.now()
            if state.unjudged:
                repair.judge(state, self.scheduler.registry.repair is not None)
            changed, state.changed = state.changed, []
            for node in changed:
                self._examine(node, now)
        if not self._news:
            return False
        news, supervisor = self._news, self.address.parent
        for _ in range(min(len(news), TURN_GROUPS)):
            group, parents = news.popitem(last=False)
            if group in self.groups:
                self.groups[group].tell(parents)
            else:
                self.groups[group] = supervisor.spawn(
                    group.node.id, partial(GroupActor, self, group), restart=Restart.TRANSIENT
                )
        return True

    def _examine(self, node: Node, now: float) -> None:
        state, news = self.state, self._news
        attempt = self.live.attempts.get(node.id)
        if attempt is not None and attempt.claim != node.claim and attempt.outcome is None:
            self._once_saved.append((state.head, attempt.cancel))
        if state.nodes.get(node.id) is not node or state.frozen:
            return
        if attempt is not None and node.state is PENDING and not node.attempt and node.work is not None:
            return  # its displaced body may yet bring a receipt; it is looked at again once that has gone
        before = node.version
        scheduling.advance(state, node)
        if node.version != before:
            return  # it has been queued again
        if node.state is PENDING:
            if not node.undecided and node not in self._ready.nodes:
                self._ready.push(node, self.scheduler.lane(state, node), now)
            for group in node.groups if node.undecided else ():
                if group.verdict is None and any(state.nodes[id].state in ENDED for id in group.rule.parents):
                    news.setdefault(group, [])
        elif node.state in ENDED:
            for group in node.dependants if not node.held else ():
                if group.verdict is None and group.node.state is PENDING:
                    news.setdefault(group, []).append(node)
            for group in node.groups if node.undecided else ():
                if group in self.groups:
                    news.setdefault(group, [])
        elif node.state is WAITING:
            if node.reason == "restoring" or scheduling.uninspected(node):
                self._recovering[node] = None
            if node.until is not None and node.until <= now:
                scheduling.ring(state, node)
            elif node.until is not None and self._timers.get(node, (None,))[0] != node.until:
                timer = self.address.system.call_later(
                    node.until - now, partial(self._ring, node, node.until)
                )
                self._timers[node] = (node.until, timer)

    def _ring(self, node: Node, until: float) -> None:
        if self._timers.get(node, (None,))[0] == until:
            del self._timers[node]
        self._rung.append((node, until))
        self.live.nudge()

    def _proceed(self) -> bool:
        """Claim, start chores, and end or release the run. Returns whether more must propagate first."""
        state, live, scheduler = self.state, self.live, self.scheduler
        if self._blocked and self._blockers != (blockers := scheduling.blockers(state)):
            state.changed.extend(self._blocked)
            self._blocked, self._blockers = {}, blockers
            return True
        if scheduler.stopping or state.ended or state.frozen:
            self._ready.clear()
        elif self._leaving and (scheduler.slots.saturated or scheduler.options.pools):
            self._claim()  # first join the queues, or an urgent chain would be overtaken at each of its nodes
        while self._leaving:
            self._leaving.pop().free_slots()
        if self._ready.stirred:
            self._claim()
        if not state.unended:
            progress.finish(state, scheduler.registry.repair is not None)
        chores.start_due(live, state, self._recovering)
        if state.changed:
            return True
        if self._ready.nodes or live.chores:
            return False
        for attempt in live.attempts.values():
            if not attempt.concluded(state):
                return False
        return self._rest()

    def _claim(self) -> None:
        state, scheduler, now = self.state, self.scheduler, self.scheduler.world.now()
        for node, lane, since in self._ready.take(self._startable):
            inputs = scheduling.claim(state, node, scheduler.registry.specs)
            if inputs is None:
                for slots in lane:
                    slots.release()
                continue
            scheduler.metrics.claimed(now - since)
            attempt = self.live.attempts[node.id] = Attempt(self.live, state, node, inputs, lane)
            self._once_saved.append((state.head, attempt.start))

    def _startable(self, node: Node, lane: Lane) -> bool:
        state = self.state
        if node.state is not PENDING or node.undecided or state.nodes.get(node.id) is not node:
            return False
        if node.id in self.live.attempts:
            return False  # it is looked at again once its old body has gone
        if node.revision > 1 and lane != self.scheduler.lane(state, node):
            state.changed.append(node)  # a patch changed its action while it was queued
            return False
        if scheduling.blocked(state, node, self.scheduler.writes(node)):
            self._blocked[node], self._blockers = None, scheduling.blockers(state)
            return False
        return True

    def _rest(self) -> bool:
        """No body is expected to report. A thread that outlived its timeout keeps the run ours, though."""
        state, scheduler, attempts = self.state, self.scheduler, self.live.attempts
        lingering = any(not attempt.stopped for attempt in attempts.values())
        if scheduler.stopping:
            self._released = True
            released = Released(until=0.0 if progress.unfinished(state) else None)
        elif state.ended or state.frozen:
            released = Released()
        else:
            near = scheduler.world.now() + NEAR_SECONDS
            due = (node for node, (until, _) in self._timers.items() if node.until == until < near)
            if any(node.reason != "question" for node in due) or any(map(self._awaited, attempts.values())):
                return False
            if self._sweep():
                # A group actor with mail is waiting to be restarted, and will wake this one.
                return not any(address.depth for address in self.groups.values())
            released = progress.rest(state, scheduler.limits.proposals)
            if progress.unreported(state):
                return True
        if not lingering:
            record(state, released)
            self._released = True
        return False

    def _awaited(self, attempt: Attempt) -> bool:
        """Whether the run has something to do as soon as this attempt has gone."""
        state, node = self.state, self.state.nodes.get(attempt.node)
        if not attempt.acknowledged or (node is not None and node.state in (PENDING, WAITING)):
            return True
        return bool(progress.loose_ends(state) or progress.next_undo(state) or progress.branch_due(state))

    # The safety net under lost messages

    def _sweep(self) -> int:
        """Work out from the state alone what should be under way, set that going, and count it."""
        state, live, found = self.state, self.live, 0
        for attempt in list(live.attempts.values()):
            self._hear(attempt)
        live.missed = self._sweep_due = False
        if state.changed or state.frozen:
            return len(state.changed)
        for node in state.nodes.values():
            if node.state is not PENDING:
                continue
            if not node.undecided:
                known = node in self._ready.nodes or node in self._blocked or node.id in live.attempts
                if not known and not self.scheduler.stopping:
                    state.changed.append(node)
                    self.counts["projection_drift"] += 1
                    found += 1
            for group in node.groups if node.undecided else ():
                if undecided(state, group) and Tally(state, group).verdict() is not None:
                    self._news[group] = [state.nodes[id] for id in group.rule.parents]
                    self.counts["found_by_sweep"] += 1
                    found += 1
        return found

    def _arm_sweep(self, seconds: float) -> None:
        head = self.state.head

        def ring() -> None:
            # A large run is swept less often, and so is one in which nothing happens.
            usual = self.scheduler.sweep_seconds * (1 + len(self.state.nodes) / 10_000)
            self._arm_sweep(usual if self.state.head != head else min(2 * seconds, MOST_SWEEP_SECONDS))
            self._sweep_due = True
            self.address.deliver(None)
            if self.journal.under_way is not None or self.state.unsaved:
                self.scheduler.store.address.deliver(None)

        self._sweep_timer = self.address.system.call_later(seconds, ring)
