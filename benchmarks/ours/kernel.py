"""The actor kernel on its own."""

from perdure.supervisor import Actor, open_system

from ..model import Figures
from ..workloads import check, timed


class Counter(Actor):
    total = 0

    async def receive(self, message: int) -> int:
        self.total += message
        return self.total


async def messages(store: str, verb: str, size: int) -> Figures:
    async with open_system() as system:
        # Room for every message, as in pykka's unbounded inbox. The time runs until all are handled.
        counter = system.root.spawn("counter", Counter, capacity=size + 1)
        for count in (100, size):  # the first pass warms up
            with timed() as watch:
                if verb == "tell":
                    for _ in range(count):
                        counter.tell(1)
                else:
                    for _ in range(count):
                        await counter.ask(1)
                total = await counter.ask(0)
    check("messages received", total, 100 + size)
    return {"rate": size / watch.seconds}
