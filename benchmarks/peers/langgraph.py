"""LangGraph with `durability="sync"` on its two SQLite savers."""

import asyncio
import operator
import sqlite3
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from itertools import pairwise
from typing import Annotated, Any, TypedDict

import aiosqlite
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.graph import END, START, StateGraph
from langgraph.types import Command, Send

from ..model import Figures
from ..workloads import Job, Ledger, check, measure, timed, work

Builder = StateGraph[Any, Any, Any, Any]
Node = Callable[[Any], Any]
Invoke = Callable[[Builder, Sequence[str], bool], list[object]]

DURABLE = "PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL;"


# A node overwrites its parent's result, so that checkpoints stay as small as they can.
class Line(TypedDict, total=False):
    value: str


class Loop(Line, total=False):
    index: int


class Ends(TypedDict, total=False):
    results: Annotated[list[tuple[int, str]], operator.add]


class Wide(Line, Ends, total=False):
    pass


class Graphs:
    """Each way to write a workload. Under the async saver, nodes and routers are async: no thread hop."""

    def __init__(self, asynchronous: bool, body: Callable[[str, Sequence[str]], str] = work) -> None:
        self.asynchronous, self.body = asynchronous, body

    def node(self, function: Node, sleep_seconds: float = 0) -> Any:
        async def awaited(state: Any) -> Any:
            if sleep_seconds:
                await asyncio.sleep(sleep_seconds)
            return function(state)

        def blocking(state: Any) -> Any:
            if sleep_seconds:
                time.sleep(sleep_seconds)
            return function(state)

        return awaited if self.asynchronous else blocking

    def follow(self, name: str) -> Node:
        return lambda state: {"value": self.body(name, [state["value"]])}

    def join(self, state: Wide) -> Line:
        return {"value": self.body("join", [result for _, result in sorted(state["results"])])}

    def line(self, graph: Builder, nodes: dict[str, Any]) -> Builder:
        for name, node in nodes.items():
            graph.add_node(name, node)
        for parent, child in pairwise([START, *nodes]):
            graph.add_edge(parent, child)
        return graph

    def graph(self, job: Job) -> Builder:
        return self.line(StateGraph(Line), {name: self.node(self.follow(name)) for name in job.shape})

    def loop(self, job: Job) -> Builder:
        """One node that routes to itself by `Command`, which is faster than a conditional edge."""

        def step(state: Loop) -> Command[str]:
            index = state.get("index", 0)
            update = {"value": self.body(f"n{index}", [state["value"]]), "index": index + 1}
            return Command(update=update, goto="step" if index + 1 < len(job.shape) else END)

        return self.line(StateGraph(Loop), {"step": self.node(step)})

    def send(self, job: Job) -> Builder:
        def scatter(state: Wide) -> list[Send]:
            return [Send("item", (index, state["value"])) for index in range(job.size)]

        def item(sent: tuple[int, str]) -> Ends:
            return {"results": [(sent[0], self.body(f"n{sent[0]}", [sent[1]]))]}

        graph = self.line(StateGraph(Wide), {"root": self.node(self.follow("root"))})
        graph.add_node("item", self.node(item)).add_node("join", self.node(self.join))
        return graph.add_conditional_edges("root", self.node(scatter)).add_edge("item", "join")

    def subgraphs(self, job: Job) -> Builder:
        """In one flat graph every step waits for its slowest node; subgraphs advance apart."""

        def end(index: int, name: str) -> Node:
            return lambda state: {"results": [(index, self.body(name, [state["value"]]))]}

        graph: Builder = StateGraph(Wide)
        names = [f"branch{index}" for index in range(job.size)]
        for index, sleeps in enumerate(job.branches):
            *first, last = sleeps
            nodes = {name: self.node(self.follow(name), sleeps[name]) for name in first}
            nodes[last] = self.node(end(index, last), sleeps[last])
            inner = self.line(StateGraph(Wide, input_schema=Line, output_schema=Ends), nodes)
            graph.add_node(names[index], inner.compile()).add_edge(START, names[index])
        return graph.add_node("join", self.node(self.join)).add_edge(names, "join")


def arguments(seeds: Sequence[str], resume: bool) -> tuple[list[Any], list[Any]]:
    limits = {"recursion_limit": 1_000_000}
    configs = [{"configurable": {"thread_id": seed}, **limits} for seed in seeds]
    return [None if resume else {"value": seed} for seed in seeds], configs


@contextmanager
def sync_saver(store: str, threads: int | None = None) -> Iterator[Invoke]:
    with closing(sqlite3.connect(store, check_same_thread=False)) as connection:
        connection.executescript(DURABLE)
        saver = SqliteSaver(connection)

        def invoke(graph: Builder, seeds: Sequence[str], resume: bool) -> list[object]:
            inputs, configs = arguments(seeds, resume)
            configs = [config | {"max_concurrency": threads} for config in configs]
            states = graph.compile(checkpointer=saver).batch(inputs, configs, durability="sync")
            return [state["value"] for state in states]

        yield invoke


@contextmanager
def async_saver(store: str) -> Iterator[Invoke]:
    async def connect() -> AsyncSqliteSaver:
        connection = await aiosqlite.connect(store)
        await connection.executescript(DURABLE)
        return AsyncSqliteSaver(connection)

    async def invoke(graph: Builder, seeds: Sequence[str], resume: bool) -> list[object]:
        states = await graph.compile(checkpointer=saver).abatch(*arguments(seeds, resume), durability="sync")
        return [state["value"] for state in states]

    with asyncio.Runner() as loop:
        saver = loop.run(connect())
        try:
            yield lambda graph, seeds, resume: loop.run(invoke(graph, seeds, resume))
        finally:
            loop.run(saver.conn.close())


def run(store: str, workload: str, size: int, form: str, asynchronous: bool) -> Figures:
    build = getattr(Graphs(asynchronous), form)
    # Sleeping nodes need a thread each. No-ops are fastest on the small default pool.
    threads = size if workload == "skewed" else None
    with async_saver(store) if asynchronous else sync_saver(store, threads) as invoke:
        return measure(Job(workload, size), lambda job: invoke(build(job), job.seeds, False))


def crash(store: str, size: int, form: str) -> None:
    job = Job("chain", size)
    with sync_saver(store) as invoke:
        invoke(getattr(Graphs(False, Ledger(kill_at=f"n{size - 1}")), form)(job), job.seeds, False)


def resume(store: str, size: int, form: str) -> Figures:
    run(f"{store}.warm-up", "chain", 2, form, False)
    job, ledger = Job("chain", size), Ledger()
    with ExitStack() as stack, timed() as watch:
        invoke = stack.enter_context(sync_saver(store))
        # The store does not hold the graph, so building it again is part of resuming.
        outputs = invoke(getattr(Graphs(False, ledger), form)(job), job.seeds, True)
    check("nodes run again", ledger.names, [f"n{size - 1}"])
    return job.figures(outputs, watch.seconds)
