"""Perdure side by side with its peers.

To add a peer, write a module in `peers/`, name it in PEERS and list its set-ups here. To add a workload,
give its shape to `workloads.SHAPES` and a row to this file.
"""

from dataclasses import replace

from .model import Probe, Row, Suite, Target
from .workloads import RUN_LENGTH

PEERS = ("langgraph", "dbos", "pykka")  # by import name
STYLES = {"sync": False, "async": True}
IMPORTS = {
    "Perdure": "from perdure import App, Graph, Runtime",
    "DBOS": "from dbos import DBOS",
    "LangGraph": "import langgraph.graph, langgraph.checkpoint.sqlite",
}


def perdure(workload: str, size: int, label: str = "Perdure", **arguments: object) -> Probe:
    return Probe(label, "ours.graphs:run", {"workload": workload, "size": size, **arguments})


def langgraph(workload: str, size: int, *forms: str) -> tuple[Probe, ...]:
    return tuple(
        Probe(
            f"LangGraph, {form}, {style}",
            "peers.langgraph:run",
            {"workload": workload, "size": size, "form": form, "asynchronous": asynchronous},
            "langgraph",
        )
        for form in forms
        for style, asynchronous in STYLES.items()
    )


def dbos(workload: str, size: int, connections: int = 1) -> tuple[Probe, ...]:
    return tuple(
        Probe(
            f"DBOS, {style}, pool of {connections}",
            "peers.dbos:run",
            {"workload": workload, "size": size, "asynchronous": asynchronous, "connections": connections},
            "dbos",
        )
        for style, asynchronous in STYLES.items()
        if asynchronous or workload != "fan-out"  # only async steps run side by side
    )


def throughput(quick: bool, postgres: bool) -> list[Suite]:
    nodes, runs = (20, 5) if quick else (1000, 300)
    suites, on_postgres = [], []
    for workload, title, size, forms, lead, postgres_lead in (
        ("chain", f"chain of {nodes:,}", nodes, ["loop", "graph"], 2, 2),
        ("fan-out", f"1 to {nodes:,} to 1", nodes, ["send"], 5, 5),
        ("many-runs", f"{runs} concurrent runs of {RUN_LENGTH} nodes", runs, ["loop", "graph"], 8, 5),
    ):
        ours = perdure(workload, size)
        peers = langgraph(workload, size, *forms) + dbos(workload, size)
        suites.append(Suite(workload, [Row(title, ours, "rate", "nodes/s", Target("times", lead), peers)]))
        peers = tuple(replace(p, postgres=True) for pool in (4, 20) for p in dbos(workload, size, pool))
        ours, target = replace(ours, postgres=True), Target("times", postgres_lead)
        on_postgres.append(Row(f"{title}, on Postgres", ours, "rate", "nodes/s", target, peers))
    return [*suites, Suite("postgres", on_postgres, skip=None if postgres else "needs --postgres URL")]


def skewed(size: int) -> Suite:
    peers = langgraph("skewed", size, "subgraphs") + dbos("skewed", size)
    title, target = f"{size} skewed chains of {size} nodes", Target("at most", 1.1)
    return Suite("skewed", [Row(title, perdure("skewed", size), "stretch", "critical paths", target, peers)])


def resume(size: int) -> Suite:
    def probe(label: str, module: str, peer: str | None = None, **arguments: object) -> Probe:
        return Probe(label, f"{module}:resume", {"size": size, **arguments}, peer, False, f"{module}:crash")

    row = Row(
        f"resume a {size:,}-node chain killed at its last node",
        probe("Perdure", "ours.graphs"),
        "seconds",
        "s",
        Target("faster", 10),
        against=(
            probe("LangGraph, same graph", "peers.langgraph", "langgraph", form="graph"),
            probe("DBOS", "peers.dbos", "dbos"),
        ),
        beside=(probe("LangGraph, one looping node", "peers.langgraph", "langgraph", form="loop"),),
    )
    return Suite("resume", [row])


def actors(quick: bool) -> Suite:
    rows = []
    for verb, size in (("tell", 100_000), ("ask", 10_000)):
        arguments = {"verb": verb, "size": 200 if quick else size}
        ours = Probe("Perdure", "ours.kernel:messages", arguments)
        peer = Probe("pykka", "peers.pykka:messages", arguments, "pykka")
        rows.append(Row(f"{verb} an actor", ours, "rate", "messages/s", Target("times", 2), (peer,)))
    return Suite("actors", rows)


def imports() -> Suite:
    ours, *peers = (
        Probe(label, "imports:measure", {"statement": statement}, label.lower())
        for label, statement in IMPORTS.items()
    )
    return Suite("import", [Row("import", ours, "seconds", "s", Target("faster", 2), tuple(peers))])


def comparisons(quick: bool, postgres: bool) -> list[Suite]:
    *on_sqlite, on_postgres = throughput(quick, postgres)
    others = [skewed(2 if quick else 8), resume(20 if quick else 1000), actors(quick), imports()]
    return [*on_sqlite, *others, on_postgres]
