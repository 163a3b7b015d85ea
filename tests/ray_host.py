"""A host that starts Ray. Only test_ray_executor.py runs it, sealed off from every network."""

import graphlib
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import time
import zlib
from pathlib import Path

import anyio

import perdure

SWITCHES = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}
NODE = {"num_cpus": 2, "object_store_memory": 100 << 20, "include_dashboard": False}


def check_sealed():
    links = json.loads(subprocess.check_output(["ip", "-json", "link", "show", "up"]))
    sealed = [link["ifname"] for link in links if link] == ["lo"]
    switched = SWITCHES.items() <= os.environ.items() and (Path.home() / "ray_bootstrap_config.yaml").exists()
    if not (sealed and switched):
        sys.exit("Ray contacts outside addresses; it may be started only in a loopback-only namespace")


def load_stories():
    """Under a name that no worker can import, like a file given to --app."""
    spec = importlib.util.spec_from_file_location("stories", Path(__file__).with_name("remote_stories.py"))
    module = sys.modules["stories"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def stories(*loops):
    import ray

    module, app = load_stories(), perdure.App()
    graph = module.one(app.action(lambda: os.getpid(), name="pid", executor="ray"))
    try:
        perdure.run(graph, app=app, id="early", store="runs.db")
    except perdure.UsageError as error:
        print("refused:", error)
    assert not ray.is_initialized()
    ray.init(address="local", **NODE)
    assert perdure.run(graph, app=app, id="main", store="runs.db") != os.getpid()
    for index, story in enumerate(module.STORIES):
        for loop in loops or [("asyncio", "trio")[index % 2]]:
            anyio.run(story, "ray", Path(tempfile.mkdtemp()), backend=loop)
        print("passed:", story.__name__, flush=True)

    if loops:
        address = ray.get_runtime_context().gcs_address
        with subprocess.Popen([sys.executable, __file__, "doomed_host", address]) as host:
            body, _ = anyio.run(module.noted, Path("pids"))
            host.kill()
        anyio.run(module.until, lambda: not module.running(body))

    async def disconnected():
        async with perdure.Runtime("runs.db", app) as runtime:
            ray.shutdown()
            print("failed:", (await (await runtime.start(graph)).wait()).nodes["it"].error)

    anyio.run(disconnected)
    assert not ray.is_initialized()


def doomed_host(address):
    import ray

    ray.init(address=address)
    module, app = load_stories(), perdure.App()
    graph = module.one(app.action(module.spin, executor="ray"), path=str(Path.cwd() / "pids"))
    perdure.run(graph, app=app, id="doomed", store="doomed.db")


def two_nodes(path):
    import ray
    from ray.cluster_utils import Cluster

    quick = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 1000}
    cluster = Cluster(initialize_head=True, head_node_args={**NODE, "_system_config": quick})
    doomed = cluster.add_node(num_cpus=2, object_store_memory=NODE["object_store_memory"])
    ray.init(address=cluster.address)
    doomed_id, folder, app = doomed.node_id, Path.cwd(), perdure.App()

    def checksum(name, parents):
        return zlib.crc32(repr((name, parents)).encode())

    @app.action(executor="ray", pool="cluster")
    def task(name: str, parents: list[int]) -> int:
        node = ray.get_runtime_context().get_node_id()
        with open(folder / "calls", "a") as calls:
            calls.write(node + "\n")
        if node == doomed_id and (folder / "calls").read_text().count(node) > 3:
            (folder / "caught").touch()
            time.sleep(100)  # so that the node dies with a body on it
        time.sleep(0.05)
        return checksum(name, parents)

    parents = {
        task["id"]: list(dict.fromkeys(task["parents"]))
        for task in json.loads(Path(path).read_text())["tasks"]
    }
    expected, nodes = {}, []
    for id in graphlib.TopologicalSorter(parents).static_order():
        expected[id] = checksum(id, [expected[parent] for parent in parents[id]])
        source = {"all": parents[id]} if parents[id] else {"value": []}
        nodes.append({"id": id, "action": "task", "inputs": {"name": {"value": id}, "parents": source}})

    async def main():
        async with perdure.Runtime("runs.db", app, pools={"cluster": 8}) as runtime:
            run = await runtime.start({"id": "real", "nodes": nodes})
            await load_stories().until((folder / "caught").exists)
            await anyio.to_thread.run_sync(lambda: cluster.remove_node(doomed, allow_graceful=False))
            return await run.wait(), await runtime.metrics()

    snapshot, figures = anyio.run(main)
    assert snapshot.state == "SUCCEEDED", snapshot.checklist()
    assert {id: node.result for id, node in snapshot.nodes.items()} == expected
    calls = (folder / "calls").read_text().split()
    assert len(set(calls)) == 2
    assert figures["interruptions"] >= 1
    assert len(calls) <= figures["claims"] == len(nodes) + figures["interruptions"]
    print(f"passed: {len(nodes)} nodes, {figures['interruptions']} interrupted")
    ray.shutdown()
    cluster.shutdown()


if __name__ == "__main__":
    check_sealed()
    {"stories": stories, "doomed_host": doomed_host, "two_nodes": two_nodes}[sys.argv[1]](*sys.argv[2:])
