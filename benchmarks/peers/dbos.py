"""DBOS on Postgres, or on SQLite switched to WAL with one pooled connection."""

import asyncio
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import sqlalchemy
from dbos import DBOS, DBOSConfig, SetWorkflowID

from ..model import Figures
from ..workloads import Job, Ledger, branch, check, measure, timed, work


@DBOS.step()
def step(name: str, parents: Sequence[str], sleep_seconds: float = 0) -> str:
    if sleep_seconds:
        time.sleep(sleep_seconds)
    return work(name, parents)


@DBOS.step()
async def async_step(name: str, parents: Sequence[str], sleep_seconds: float = 0) -> str:
    if sleep_seconds:
        await asyncio.sleep(sleep_seconds)
    return work(name, parents)


@DBOS.workflow()
def chain(value: str, size: int) -> str:
    for index in range(size):
        value = step(f"n{index}", [value])
    return value


@DBOS.workflow()
async def async_chain(value: str, size: int) -> str:
    for index in range(size):
        value = await async_step(f"n{index}", [value])
    return value


@DBOS.workflow()
async def async_fan_out(seed: str, size: int) -> str:
    root = await async_step("root", [seed])
    results = await asyncio.gather(*(async_step(f"n{index}", [root]) for index in range(size)))
    return await async_step("join", results)


@DBOS.workflow()
def one_branch(value: str, index: int, size: int) -> str:
    for name, seconds in branch(index, size).items():
        value = step(name, [value], seconds)
    return value


@DBOS.workflow()
async def async_branch(value: str, index: int, size: int) -> str:
    for name, seconds in branch(index, size).items():
        value = await async_step(name, [value], seconds)
    return value


# Steps must start in a fixed order to be recovered, so each branch is a child workflow.
@DBOS.workflow()
def skewed(seed: str, size: int) -> str:
    handles = [DBOS.start_workflow(one_branch, seed, index, size) for index in range(size)]
    return step("join", [handle.get_result() for handle in handles])


@DBOS.workflow()
async def async_skewed(seed: str, size: int) -> str:
    handles = [await DBOS.start_workflow_async(async_branch, seed, index, size) for index in range(size)]
    return await async_step("join", [await handle.get_result() for handle in handles])


WORKFLOWS: dict[tuple[str, bool], Callable[[str, int], Any]] = {
    ("chain", False): chain,
    ("chain", True): async_chain,
    ("many-runs", False): chain,
    ("many-runs", True): async_chain,
    ("fan-out", True): async_fan_out,
    ("skewed", False): skewed,
    ("skewed", True): async_skewed,
}


def make_durable(connection: Any, _: object) -> None:
    connection.executescript("PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL;")


@contextmanager
def launched(store: str, connections: int = 1) -> Iterator[None]:
    config: DBOSConfig = {
        "name": "benchmark",
        "application_version": "1",
        "log_level": "ERROR",
        "enable_otlp": False,
        "system_database_url": store,
        "sys_db_pool_size": connections,
    }
    if "://" not in store:
        config["system_database_url"] = url = f"sqlite:///{store}"
        config["system_database_engine"] = engine = sqlalchemy.create_engine(url, pool_size=1, max_overflow=0)
        sqlalchemy.event.listen(engine, "connect", make_durable)
    DBOS(config=config)
    DBOS.launch()
    try:
        yield
    finally:
        DBOS.destroy()


def run(store: str, workload: str, size: int, asynchronous: bool, connections: int = 1) -> Figures:
    workflow = WORKFLOWS[workload, asynchronous]

    def length(job: Job) -> int:
        return len(job.shape) if workload == "many-runs" else job.size

    def in_threads(job: Job) -> list[object]:
        if len(job.seeds) == 1:
            return [workflow(job.seeds[0], length(job))]
        handles = [DBOS.start_workflow(workflow, seed, length(job)) for seed in job.seeds]
        return [handle.get_result() for handle in handles]

    async def in_tasks(job: Job) -> list[object]:
        return list(await asyncio.gather(*(workflow(seed, length(job)) for seed in job.seeds)))

    with asyncio.Runner() as loop, launched(store, connections):
        execute = (lambda job: loop.run(in_tasks(job))) if asynchronous else in_threads
        return measure(Job(workload, size), execute)


def recorded_chain(ledger: Ledger) -> Callable[[str, int], str]:
    @DBOS.step()
    def recorded_step(name: str, parent: str) -> str:
        return ledger(name, [parent])

    @DBOS.workflow()
    def recorded(value: str, size: int) -> str:
        for index in range(size):
            value = recorded_step(f"n{index}", value)
        return value

    return recorded


def crash(store: str, size: int) -> None:
    workflow = recorded_chain(Ledger(kill_at=f"n{size - 1}"))
    (seed,) = Job("chain", size).seeds
    with launched(store), SetWorkflowID(seed):
        workflow(seed, size)


def resume(store: str, size: int) -> Figures:
    job, ledger = Job("chain", size), Ledger()
    recorded_chain(ledger)
    run(f"{store}.warm-up", "chain", 2, False)
    with ExitStack() as stack, timed() as watch:
        stack.enter_context(launched(store))
        output: object = DBOS.retrieve_workflow(job.seeds[0]).get_result(polling_interval_sec=0.01)
    check("nodes run again", ledger.names, [f"n{size - 1}"])
    return job.figures([output], watch.seconds)
