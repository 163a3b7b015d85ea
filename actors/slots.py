"""Who runs next: bounded slots shared fairly between runs, and each run's queue of ready nodes."""

import heapq
from collections import OrderedDict
from collections.abc import Callable, Iterator

from perdure.graph.state import Node


class Slots:
    """A freed slot goes to the highest priority that waits, and within that to each run in turn."""

    def __init__(self, size: int) -> None:
        self.size = self.free = size
        self._waiting: dict[int, OrderedDict[Ready, int]] = {}  # priority: queue: how many it could use

    @property
    def saturated(self) -> bool:
        return bool(self._waiting)

    def want(self, ready: "Ready", priority: int, demand: int) -> None:
        self._waiting.setdefault(priority, OrderedDict())[ready] = demand

    def withdraw(self, ready: "Ready", priority: int) -> None:
        line = self._waiting.get(priority)
        if line is not None and line.pop(ready, 0) and not line:
            del self._waiting[priority]

    def release(self) -> None:
        if not self._waiting:
            self.free += 1
            return
        priority = max(self._waiting)
        line = self._waiting[priority]
        ready, demand = line.popitem(last=False)
        if demand > 1:
            line[ready] = demand - 1
        elif not line:
            del self._waiting[priority]
        ready.grant(self)


# The slots that one body needs. They are always taken in the same order, so that runs cannot deadlock.
Lane = tuple[Slots, ...]
Entry = tuple[int, int, float, Node]  # minus the priority, the order of arrival, the time of arrival


class Ready:
    """One run's ready nodes, and the slots that it has been granted for them."""

    def __init__(self, on_grant: Callable[[], object]) -> None:
        self._on_grant = on_grant
        self._heaps: dict[Lane, list[Entry]] = {}
        self._granted: dict[Slots, int] = {}
        self._wanted: dict[Slots, tuple[int, int]] = {}  # the priority at which it waits, and for how many
        self._arrivals = 0
        self.nodes: set[Node] = set()
        self.stirred = False  # without a new node or a new slot, there is nothing to take

    def push(self, node: Node, lane: Lane, now: float) -> None:
        self._arrivals += 1
        self.stirred = True
        self.nodes.add(node)
        heapq.heappush(
            self._heaps.setdefault(lane, []), (-node.definition.priority, self._arrivals, now, node)
        )

    def grant(self, slots: Slots) -> None:
        self._granted[slots] = self._granted.get(slots, 0) + 1
        self.stirred = True
        self._on_grant()

    def take(self, startable: Callable[[Node, Lane], bool]) -> Iterator[tuple[Node, Lane, float]]:
        """The nodes that can start now, best first. Each comes with one slot of everything in its lane."""
        heaps, granted = self._heaps, self._granted
        lanes = list(heaps)
        while lanes:
            lane = lanes[0] if len(lanes) == 1 else min(lanes, key=lambda lane: heaps[lane][0][:2])
            for slots in lane:
                if not slots.free and not granted.get(slots):
                    lanes.remove(lane)
                    break
            else:
                _, _, since, node = heapq.heappop(heaps[lane])
                self.nodes.discard(node)
                if not heaps[lane]:
                    del heaps[lane]
                    lanes.remove(lane)
                if startable(node, lane):
                    for slots in lane:
                        if granted.get(slots):
                            granted[slots] -= 1
                        else:
                            slots.free -= 1
                    yield node, lane, since
        self.stirred = False
        if heaps or granted or self._wanted:
            self._wait()

    def clear(self) -> None:
        self._heaps.clear()
        self.nodes.clear()
        self._wait()

    def _wait(self) -> None:
        """Queue for the first slot that each lane lacks, keeping one of each that comes before it."""
        spare, self._granted = self._granted, {}
        wants: dict[Slots, tuple[int, int]] = {}
        for lane, heap in self._heaps.items():
            lacking = next(s for s in lane if not (s.free or spare.get(s) or s in self._granted))
            for slots in lane[: lane.index(lacking)]:
                if spare.get(slots) and slots not in self._granted:
                    spare[slots] -= 1
                    self._granted[slots] = 1
            want = -heap[0][0], len(heap) if heap[0][0] == heap[-1][0] else 1
            if lacking not in wants or wants[lacking] < want:
                wants[lacking] = want
        for slots, (priority, _) in self._wanted.items():
            if slots not in wants or wants[slots][0] != priority:
                slots.withdraw(self, priority)
        self._wanted = wants
        for slots, count in spare.items():
            for _ in range(count):
                slots.release()
        for slots, (priority, demand) in wants.items():
            slots.want(self, priority, demand)
