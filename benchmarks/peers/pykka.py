"""pykka's threaded actors."""

import pykka

from ..model import Figures
from ..workloads import check, timed


class Counter(pykka.ThreadingActor):
    total = 0

    def on_receive(self, message: int) -> int:
        self.total += message
        return self.total


def messages(store: str, verb: str, size: int) -> Figures:
    counter = Counter.start()
    try:
        send = counter.tell if verb == "tell" else counter.ask
        for count in (100, size):  # the first pass warms up
            with timed() as watch:
                for _ in range(count):
                    send(1)
                total = counter.ask(0)
    finally:
        counter.stop()
    check("messages received", total, 100 + size)
    return {"rate": size / watch.seconds}
