"""The commands that run bodies: `run` and `worker`."""

import contextlib
import os
import shlex
import signal
import socket
import sys
import uuid
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

import anyio

from perdure.app import App
from perdure.cli import inside, output, status
from perdure.cli.loading import load_app, load_value, pool_sizes
from perdure.cli.racing import first
from perdure.files import read_document
from perdure.graph.errors import NotFound, StoreError, StoreUnavailable
from perdure.graph.states import RunState
from perdure.handle import Run
from perdure.runtime import Client, Runtime

MOST_REHEARSED_NODES = 1000  # beyond this, a second start costs more than an empty store does


class Stop:
    """The first Ctrl-C or SIGTERM asks for an orderly stop. The second ends the process, as a crash would."""

    def __init__(self) -> None:
        self.signal: int | None = None
        # A handler can interrupt the loop anywhere, so all that it does is make a socket readable.
        self._hears, self._tells = socket.socketpair()

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        before = {number: signal.signal(number, self._handle) for number in (signal.SIGINT, signal.SIGTERM)}
        try:
            with self._hears, self._tells:
                yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def _handle(self, number: int, frame: object) -> None:
        if self.signal is None:
            self.signal = number
            self._tells.send(b"!")
        elif number == signal.SIGINT:  # a process manager may well send SIGTERM twice
            with contextlib.suppress(OSError):
                os.write(2, b"\x1b[?25h\n" if os.isatty(2) else b"")  # live progress hides the cursor
            os._exit(output.INTERRUPTED)

    async def asked(self) -> None:
        await anyio.wait_readable(self._hears)


def run(arguments: Namespace) -> int:
    graph, input = read_document(arguments.graph), load_value(arguments.input, "--input")
    app, stop = load_app(arguments.app), Stop()
    id = uuid.uuid4().hex[:12] if arguments.id is None else arguments.id
    options = _options(arguments, app)

    async def start(runtime: Runtime, input: Any) -> Run:
        return await runtime.start(
            graph,
            input,
            id,
            workspace=arguments.workspace,
            capabilities=arguments.capability,
            budget=dict(arguments.budget or ()),
            pin=arguments.pin,
        )

    async def resume(runtime: Runtime) -> Run:
        if arguments.input is not None:
            return await start(runtime, input)
        created = await anext((await runtime.get(id)).events(follow=False))
        return await start(runtime, created.data["input"])

    async def main() -> status.Report:
        known = arguments.id is not None and await _exists(arguments.store, id)
        if not known and not _is_large(graph):
            # A start in memory meets every check that the real one will, so a refusal leaves no store behind.
            async with Runtime(":memory:", app, only=[], **options) as rehearsal:
                await start(rehearsal, input)
        output.note(f"{'resuming' if known else 'starting'} run {id}")
        with stop.listening():
            async with Runtime(arguments.store, app, only=[id], **options) as runtime:
                handle = await (resume(runtime) if known else start(runtime, input))
                await first(stop.asked, lambda: _until_at_rest(handle))
                if stop.signal is None or arguments.store == ":memory:":
                    return await status.take(handle, results=arguments.json)
                _say_stopping(arguments)
            async with Client(arguments.store, create=False) as client:
                return await status.take(await client.get(id), results=arguments.json)

    with output.prints_set_aside() if arguments.json else contextlib.nullcontext():
        report = anyio.run(main, backend=arguments.loop)
    report.unattended = False
    status.print_report(report, arguments.store, arguments.json)
    state = report.snapshot.state
    if state in (RunState.RUNNING, RunState.WAITING):
        sys.stdout.flush()
        output.note(f"{'to resume' if state is RunState.RUNNING else 'then resume'}: {_again(arguments, id)}")
    return 128 + stop.signal if stop.signal and state is RunState.RUNNING else output.exit_code(state)


def worker(arguments: Namespace) -> int:
    app, stop = load_app(arguments.app), Stop()
    options = _options(arguments, app)

    async def main() -> dict[str, Any]:
        async with Runtime(arguments.store, app, **options) as runtime:
            output.note(f"worker {os.getpid()} is ready on {output.without_password(arguments.store)}")
            await stop.asked()
            _say_stopping(arguments)
            return await runtime.metrics()

    with stop.listening(), output.prints_set_aside() if arguments.json else contextlib.nullcontext():
        metrics = anyio.run(main, backend=arguments.loop)
    return output.report(arguments.json, metrics)


def _options(arguments: Namespace, app: App) -> dict[str, Any]:
    pools = pool_sizes(arguments, app)
    return {"concurrency": arguments.concurrency, "pools": pools, "grace_seconds": arguments.grace}


def _is_large(graph: Any) -> bool:
    nodes = graph.get("nodes") if isinstance(graph, dict) else None
    return isinstance(nodes, list) and len(nodes) > MOST_REHEARSED_NODES


async def _exists(store: str, id: str) -> bool:
    try:
        async with Client(store, create=False) as client:
            await client.get(id)
    except StoreUnavailable:
        raise  # rather than wait for it a second time
    except (NotFound, StoreError):  # if the store is more than absent, opening it to run says so
        return False
    return True


async def _until_at_rest(run: Run) -> None:
    if sys.stderr.isatty():
        from perdure.cli.live import watch

        await watch(run)
    else:
        await inside.at_rest(run)


def _say_stopping(arguments: Namespace) -> None:
    output.note(f"stopping: running bodies get {arguments.grace:g} s to end; Ctrl-C again stops at once")


def _again(arguments: Namespace, id: str) -> str:
    """The run keeps its input, workspace and budget, so only this process's settings are repeated."""
    words = ["--app", arguments.app, *(["--id", id] if not id.startswith("-") else [f"--id={id}"])]
    words += [f"--pool={name}={size}" for name, size in arguments.pool or ()]
    words += [f"--concurrency={arguments.concurrency}"] * (arguments.concurrency != 256)
    words += ["--loop=trio"] * (arguments.loop == "trio")
    graph = arguments.graph
    words = [*words, "--", graph] if graph.startswith("-") and graph != "-" else [graph, *words]
    return output.pastable(output.with_store(f"perdure run {shlex.join(words)}", arguments.store))
