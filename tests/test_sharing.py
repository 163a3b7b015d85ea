"""The arithmetic of sharing: slots between the runs of a runtime, and free runs between workers."""

from types import SimpleNamespace

import anyio
import pytest
import trio.testing

from perdure.actors.recovery import TURN_SECONDS, RecoveryActor
from perdure.actors.slots import Ready, Slots


class Node:
    definition = SimpleNamespace(priority=0)


def startable(ready):
    return [node for node, _, _ in ready.take(lambda node, lane: True)]


def test_a_run_keeps_one_slot_of_a_kind_however_many_of_its_lanes_wait_behind_it():
    shared, left, right = Slots(2), Slots(1), Slots(1)
    shared.free = left.free = right.free = 0
    ready, nodes = Ready(lambda: None), [Node(), Node()]
    for node, last in zip(nodes, (left, right), strict=True):
        ready.push(node, (shared, last), 0)
    for _ in range(2):
        ready.grant(shared)
    assert (startable(ready), shared.free) == ([], 1)
    right.release()
    assert startable(ready) == [nodes[1]]


@pytest.mark.parametrize(("saturated", "at_once", "later"), [(False, 4, 4), (True, 0, 1)])
def test_a_busy_worker_takes_only_what_the_others_have_left_and_one_at_a_time(saturated, at_once, later):
    scheduler = SimpleNamespace(owner="me", slots=SimpleNamespace(saturated=saturated))
    recovery, free = RecoveryActor(None), [f"run{index}" for index in range(8)]

    async def main():
        first = recovery._share(scheduler, free, ["me", "other"])
        await anyio.sleep(TURN_SECONDS)
        return len(first), len(recovery._share(scheduler, free, ["me", "other"]))

    assert trio.run(main, clock=trio.testing.MockClock(autojump_threshold=0)) == (at_once, later)
