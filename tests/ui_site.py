"""A runtime whose page is mounted in a host's app on loopback, the actions of its runs, and Chromium."""

import collections
import contextlib
import functools
import importlib.util
import os
import shutil
import socket

import anyio
import anyio.from_thread
import pytest

import perdure

TOKEN = "a-token-for-tests"
PREFIX = "/ops/perdure"

CHROMIUM_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


def missing(what):
    if os.environ.get("PERDURE_REQUIRE_ALL") == "1":
        pytest.fail(f"{what} is not installed, and PERDURE_REQUIRE_ALL=1")
    pytest.skip(f"{what} is not installed")


def require(*modules):
    for module in modules:
        if importlib.util.find_spec(module) is None:
            missing(module)


@contextlib.contextmanager
def chromium():
    require("playwright")
    from playwright.sync_api import sync_playwright

    path = shutil.which("chromium") or shutil.which("chromium-browser") or missing("chromium")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=CHROMIUM_FLAGS)
        yield browser
        browser.close()


def node(id, action="echo", after=(), **inputs):
    """Inputs that are not sources already are literals."""
    sources = {name: given if isinstance(given, dict) else {"value": given} for name, given in inputs.items()}
    return {"id": id, "action": action, "after": list(after), "inputs": sources}


class Site:
    """Blocking access, for a test, to a runtime that lives in another thread."""

    def __init__(self, portal, store):
        self.portal, self.store = portal, store
        self.gates = collections.defaultdict(anyio.Event)
        self.calls = []
        self.app = self._app()

    def call(self, function, *arguments, **keywords):
        return self.portal.call(functools.partial(function, *arguments, **keywords))

    def start(self, id, *nodes, graph="demo", **options):
        return self.call(self.runtime.start, {"id": graph, "nodes": list(nodes)}, id=id, **options)

    def settled(self, id, *nodes, **options):
        run = self.start(id, *nodes, **options)
        self.call(run.wait)
        return run

    def open(self, gate):
        self.call(lambda: self.gates[gate].set())

    def until(self, run, kind, node):
        async def watch():
            async for event in run.events():
                if (event.kind, event.node) == (kind, node):
                    return

        self.call(watch)

    def history(self, run):
        async def read():
            return [event.to_dict() async for event in run.events(follow=False)]

        return self.call(read)

    def _app(self):
        app = perdure.App()

        @app.action
        async def echo(value=None):
            return value

        @app.action
        async def gated(ctx: perdure.Context, value=None):
            ctx.emit(value)
            await self.gates[ctx.node_id].wait()
            return value

        @app.action
        async def fail(message: str):
            raise RuntimeError(message)

        @app.action(retry=perdure.Retry(2, backoff_seconds=0.001))
        async def flaky(ctx: perdure.Context):
            if ctx.attempt == 1:
                raise ConnectionError("reset by peer")
            return await ctx.step("count", lambda: 7)

        @app.action
        async def ask(ctx: perdure.Context, prompt: str, kind: str = "bool"):
            kinds = {"bool": bool, "int": int, "str": str, "list": list[int]}
            return await ctx.ask("question", prompt, returns=kinds[kind])

        @app.action
        async def spend(ctx: perdure.Context):
            await ctx.spend(tokens=80)
            return "paid"

        @app.action
        async def delegate(ctx: perdure.Context):
            return await ctx.child("child", {"id": "inner", "nodes": [node("inner", "ask", prompt="Inner?")]})

        @app.tool
        async def send_mail(text: str) -> str:
            self.calls.append(text)
            if text == "slow":
                await self.gates["mail"].wait()
            return f"message {len(self.calls)}"

        @app.action
        async def mail(ctx: perdure.Context, text: str, then: str = "return"):
            receipt = await ctx.effect("mail", send_mail, text)
            if then == "fail":
                raise RuntimeError("bounced")
            return receipt

        @app.action(kind="execute", effect=False)
        async def edit(ctx: perdure.Context, text: str = "retries = 5"):
            """The first time, it writes a file and is then cut off in the middle of an effect."""
            first = "slow" not in self.calls
            (ctx.workspace / "settings.toml").write_text(f"name = 'demo'\n{text if first else 'done'}\n")
            return await ctx.effect("mail", send_mail, "slow")

        return app

    def restart(self):
        """Stop the runtime with its bodies still running, and start it again."""
        self._running.close()
        self.open("mail")
        self._running.enter_context(self.portal.wrap_async_context_manager(self.runtime))

    @contextlib.contextmanager
    def serving(self):
        import uvicorn
        from starlette.applications import Starlette
        from starlette.routing import Mount

        from perdure.ui import create_app

        self.runtime = perdure.Runtime(self.store, self.app, grace_seconds=0)
        host = Starlette(routes=[Mount(PREFIX, create_app(self.runtime, token=TOKEN))])
        server = uvicorn.Server(uvicorn.Config(host, log_config=None, lifespan="off", ws="none"))
        with socket.create_server(("127.0.0.1", 0)) as listener, contextlib.ExitStack() as self._running:
            self._running.enter_context(self.portal.wrap_async_context_manager(self.runtime))
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self.origin = f"http://127.0.0.1:{listener.getsockname()[1]}"
            self.url = f"{self.origin}{PREFIX}/"
            served = self.portal.start_task_soon(server.serve, [listener])
            try:
                yield self
            finally:
                server.should_exit = True
                served.result()


@contextlib.contextmanager
def open_site(store):
    require("starlette", "uvicorn")
    with anyio.from_thread.start_blocking_portal() as portal, Site(portal, store).serving() as site:
        yield site


def interrupted_edit(site, folder, *others, id="release", edit="edit", **inputs):
    """A run whose `edit` NEEDS_RECOVERY, with a changed file and an effect that has no receipt."""
    folder.mkdir()
    (folder / "settings.toml").write_text("name = 'demo'\nretries = 3\n")
    run = site.start(id, node(edit, "edit", **inputs), *others, workspace=folder)
    site.until(run, "intended", edit)
    site.restart()
    run = site.call(site.runtime.get, id)
    site.until(run, "halted", edit)
    return run
