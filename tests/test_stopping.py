"""Cancelling, leaving a runtime, and bodies that misbehave."""

import asyncio
import contextlib
import contextvars
import signal
import subprocess
import sys

import anyio
import pytest
from spine_stage import Stage, chain, committed, graph, node, states

import perdure

pytestmark = pytest.mark.anyio


async def test_a_cancel_from_a_cancelled_task_stops_the_child_for_good(app, store):
    calls, looping, stopped = [], anyio.Event(), anyio.Event()

    async def tool() -> None:
        calls.append(None)
        looping.set()

    @app.action
    async def loop(ctx: perdure.Context) -> None:
        try:
            while True:
                await ctx.step(f"call {len(calls)}", tool)
        finally:
            stopped.set()

    @app.action
    async def parent(ctx: perdure.Context) -> None:
        await ctx.child("child", graph(node("loop", action="loop")))

    before = len(anyio.get_running_tasks())
    async with perdure.Runtime(store, app) as runtime:
        run = await runtime.start(graph(node("parent", action="parent")), id="r")
        await looping.wait()
        with anyio.CancelScope() as scope:
            scope.cancel()
            await run.cancel()
        made = len(calls)
        await stopped.wait()
    assert len(anyio.get_running_tasks()) == before
    async with perdure.Runtime(store, app) as runtime:
        assert [info.state for info in await runtime.list()] == ["CANCELLED", "CANCELLED"]
        with pytest.raises(perdure.RunCancelled):
            await (await runtime.get("r")).result()
    assert len(calls) == made


async def test_an_event_iterator_can_be_closed_from_another_task(app, store):
    stage = Stage(app)
    stage.hold("n1")
    async with perdure.Runtime(store, app) as runtime:
        run = await runtime.start(chain(3))
        events = run.events()
        async for event in events:
            if event.kind == "ended":
                break
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(events.aclose)
        await stage.reached("n1")
        await run.cancel()
        await stage.ended["n1"].wait()
        await anyio.wait_all_tasks_blocked()
        assert states(await run.snapshot()) == {"n0": "SUCCEEDED", "n1": "CANCELLED", "n2": "CANCELLED"}
        assert await (await runtime.start(chain(1))).result() == {"n0": "n0"}


async def test_commands_that_come_too_late_change_nothing(app, store):
    stage = Stage(app)
    stage.hold("n1")
    async with perdure.Runtime(store, app) as runtime:
        run = await runtime.start(chain(3))
        await stage.reached("n1")
        for id in ("n0", "n1"):
            with pytest.raises(perdure.TooLate):
                await run.skip(id)
        stage.release("n1")
        await run.result()
        with pytest.raises(perdure.TooLate):
            await run.cancel()
        assert (await run.snapshot()).state == "SUCCEEDED"


async def test_a_command_from_a_client_reaches_the_owner(app, store):
    stage = Stage(app)
    stage.hold("n0")
    async with perdure.Runtime(store, app) as runtime, perdure.Client(store) as client:
        await runtime.start(chain(3), id="r")
        await stage.reached("n0")
        run = await client.get("r")
        await run.skip("n2")
        stage.release("n0")
        assert states(await run.wait()) == {"n0": "SUCCEEDED", "n1": "SUCCEEDED", "n2": "SKIPPED"}
    assert stage.order == ["n0", "n1"]


async def test_a_body_that_ends_within_the_grace_period_counts(app, store):
    stage = Stage(app)
    stage.hold("n0")

    async def release_soon():
        await anyio.wait_all_tasks_blocked()
        stage.release("n0")

    async with anyio.create_task_group() as tasks, perdure.Runtime(store, app, grace_seconds=60) as runtime:
        await runtime.start(chain(2), id="r")
        await stage.reached("n0")
        tasks.start_soon(release_soon)
    assert stage.order == ["n0"]
    async with perdure.Runtime(store, app) as runtime:
        await (await runtime.get("r")).result()
    assert stage.order == ["n0", "n1"]


async def test_clean_shutdowns_spend_no_retry_and_make_no_crash_loop(app, store):
    entered = [anyio.Event() for _ in range(12)]

    @app.action
    async def work(ctx: perdure.Context) -> None:
        if ctx.attempt <= len(entered):
            entered[ctx.attempt - 1].set()
            await anyio.sleep_forever()

    for event in entered:
        async with perdure.Runtime(store, app, grace_seconds=0) as runtime:
            await runtime.start(chain(1), id="r")
            await event.wait()
    async with perdure.Runtime(store, app) as runtime:
        assert (await (await runtime.get("r")).wait()).state == "SUCCEEDED"


async def test_a_host_that_is_cancelled_leaves_a_run_that_resumes(app, store):
    stage = Stage(app)
    stage.hold("n1")
    with anyio.CancelScope() as scope:
        async with perdure.Runtime(store, app, grace_seconds=0) as runtime:
            run = await runtime.start(chain(2), id="r")
            await stage.reached("n1")
            scope.cancel()
            await run.result()
    assert scope.cancelled_caught
    stage.release("n1")
    async with perdure.Runtime(store, app) as runtime:
        await (await runtime.get("r")).result()
    assert stage.order == ["n0", "n1", "n1"]


LEAVING = """
import sys, time, anyio, asyncio, perdure
app = perdure.App()

@app.action
def work() -> int:
    return 1

async def main(how):
    runtime = await perdure.Runtime("runs.db", app).__aenter__() if how == "unclosed" else None
    if runtime is not None:
        return await one(runtime)
    async with perdure.Runtime("runs.db", app) as runtime:
        await one(runtime)
        if how == "exception":
            raise KeyError("the host's own")
        if how == "interrupt":
            print("ready", flush=True)
            await anyio.sleep_forever()

async def one(runtime):
    await (await runtime.start({"id": "g", "nodes": [{"id": "a", "action": "work"}]}, id="r")).result()

anyio.run(main, sys.argv[1], backend=sys.argv[2])
"""


@pytest.mark.parametrize("how", ["close", "exception", "interrupt", "unclosed"])
async def test_a_process_exits_however_it_leaves_and_the_file_reopens(tmp_path, anyio_backend, how):
    command = [sys.executable, "-c", LEAVING, how, anyio_backend]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    default_interrupt = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731
    with subprocess.Popen(command, cwd=tmp_path, preexec_fn=default_interrupt, **pipes) as process:
        try:
            if how == "interrupt":
                process.stdout.readline()
                process.send_signal(signal.SIGINT)
            _, errors = process.communicate(timeout=30)
        finally:
            process.kill()
    last = {"close": "", "exception": 'KeyError: "the host\'s own"', "interrupt": "KeyboardInterrupt"}
    if how in last:
        assert ["", *errors.splitlines()][-1] == last[how], errors
    async with perdure.Client(tmp_path / "runs.db") as client:
        assert await (await client.get("r")).result() == {"a": 1}


async def beside_others(app, store, body):
    """Run `body` among bystanders, which must all succeed. Returns how its own node ended."""
    stage = Stage(app)
    app.action(body, name="odd")
    stage.hold("held", "next")
    stage.release("next")
    nodes = node("held"), node("odd", action="odd"), node("next"), node("child", "held")
    with anyio.fail_after(30):
        async with perdure.Runtime(store, app) as runtime:
            run = await runtime.start(graph(*nodes))
            await committed(run, "ended", "odd")
            stage.release("held")
            end = await run.wait()
            assert await (await runtime.start(chain(2))).result() == {"n1": "n1"}
            assert not (await runtime.metrics()).get("crashes")
    assert [id for id, node in end.nodes.items() if node.state != "SUCCEEDED"] in ([], ["odd"])
    assert set(stage.starts.values()) == {1}
    return end.nodes["odd"]


@pytest.mark.parametrize("error", [asyncio.CancelledError(), SystemExit(0), GeneratorExit()], ids=repr)
@pytest.mark.parametrize("style", ["at once", "after waiting", "in a thread"])
async def test_a_stray_base_exception_fails_only_its_node(app, store, error, style):
    def in_a_thread():
        raise error

    async def in_the_loop():
        if style == "after waiting":
            await anyio.lowlevel.checkpoint()
        raise error

    odd = await beside_others(app, store, in_a_thread if style == "in a thread" else in_the_loop)
    assert (odd.state, odd.error.type) == ("FAILED", type(error).__name__)


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("style", ["then returns", "then waits", "swallows it", "later"])
async def test_a_body_that_cancels_its_own_task_harms_no_other(app, store, anyio_backend, style):
    async def body():
        task = asyncio.current_task()
        if style == "later":
            asyncio.get_running_loop().call_soon(task.cancel)
            return
        task.cancel()
        with contextlib.suppress(*[asyncio.CancelledError] if style == "swallows it" else []):
            if style != "then returns":
                await asyncio.sleep(0)

    odd = await beside_others(app, store, body)
    assert odd.state == ("FAILED" if style == "then waits" else "SUCCEEDED")


@pytest.mark.parametrize("waits", [False, True])
async def test_context_variables_come_from_the_host_and_never_from_another_body(app, store, waits):
    variable = contextvars.ContextVar("variable")

    @app.action
    async def work(ctx: perdure.Context) -> list[str]:
        found = variable.get()
        variable.set(ctx.node_id)
        if waits:
            await anyio.lowlevel.checkpoint()
        return [found, variable.get()]

    @app.action
    def threaded(ctx: perdure.SyncContext) -> list[str]:
        found = variable.get()
        variable.set(ctx.node_id)
        return [found, variable.get()]

    nodes = [node(f"{action}{n}", action=action) for n in range(5) for action in ("work", "threaded")]
    variable.set("host")
    async with perdure.Runtime(store, app, concurrency=3) as runtime:
        output = await (await runtime.start(graph(*nodes))).result()
    assert output == {node["id"]: ["host", node["id"]] for node in nodes}
    assert variable.get() == "host"
