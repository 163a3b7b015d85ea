"""All of a system's timers, on one task."""

import heapq
import itertools
import math
from collections.abc import Callable

import anyio


class Timer:
    __slots__ = ("callback",)

    def __init__(self, callback: Callable[[], object]) -> None:
        self.callback: Callable[[], object] | None = callback

    def cancel(self) -> None:
        self.callback = None


class Timers:
    def __init__(self) -> None:
        self._heap: list[tuple[float, int, Timer]] = []
        self._order = itertools.count()
        self._compact_at = 1024
        self._sleep = anyio.CancelScope(shield=True)
        self._closed = False

    def call_later(self, seconds: float, callback: Callable[[], object]) -> Timer:
        if len(self._heap) > self._compact_at:
            self._heap = sorted(entry for entry in self._heap if entry[2].callback)
            self._compact_at = 2 * len(self._heap) + 1024
        timer, due = Timer(callback), anyio.current_time() + seconds
        heapq.heappush(self._heap, (due, next(self._order), timer))
        if due < self._sleep.deadline:
            self._sleep.deadline = due
        return timer

    def close(self) -> None:
        self._closed = True
        self._sleep.cancel()

    async def run(self) -> None:
        while not self._closed:
            while self._heap and self._heap[0][2].callback is None:
                heapq.heappop(self._heap)  # nothing to wake up for
            deadline = self._heap[0][0] if self._heap else math.inf
            with anyio.CancelScope(deadline=deadline, shield=True) as self._sleep:
                await anyio.sleep_forever()
            now = anyio.current_time()
            while self._heap and self._heap[0][0] <= now and not self._closed:
                if callback := heapq.heappop(self._heap)[2].callback:
                    callback()
