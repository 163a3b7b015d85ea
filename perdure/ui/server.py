"""The ASGI app, and a server for it on loopback."""

import contextlib
import os
import secrets
import socket
from collections.abc import Iterable, Mapping
from pathlib import Path

import anyio
import uvicorn
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.routing import Mount
from starlette.staticfiles import StaticFiles

from perdure.app import App
from perdure.graph.errors import UsageError
from perdure.runtime import Client, Runtime
from perdure.store.drivers import Location
from perdure.ui import api, guard


def create_app(
    client: Client, *, token: str, allowed_hosts: Iterable[str] = ("127.0.0.1", "localhost", "[::1]")
) -> Starlette:
    """An app that can be mounted under any prefix. Open it as `PREFIX/#token=TOKEN`.

    `client` is a Client or a Runtime. It must be open, in the server's event loop, while requests come.
    """
    needs_token = Middleware(guard.TokenGuard, guard.checked_token(token))
    return Starlette(
        routes=[
            Mount("/api", routes=api.routes(client), middleware=[needs_token]),
            Mount("/", StaticFiles(directory=Path(__file__).parent / "static", html=True)),
        ],
        middleware=[Middleware(guard.HostGuard, guard.checked_hosts(allowed_hosts))],
    )


def serve(
    store: Location, port: int = 7373, app: App | None = None, pools: Mapping[str, int] | None = None
) -> None:
    """Print the page's URL, with a fresh token, and serve it until interrupted. Port 0 takes a free one.

    With an `app` this process also runs the store's runs; without one it only watches and commands.
    """
    client = Client(store, create=False) if app is None else Runtime(store, app, pools=pools)
    token = secrets.token_urlsafe(24)
    config = uvicorn.Config(
        create_app(client, token=token),
        log_config=None,
        access_log=False,
        lifespan="off",
        proxy_headers=False,
        ws="none",
        timeout_graceful_shutdown=3,
    )
    server = uvicorn.Server(config)

    async def main(listener: socket.socket) -> None:
        async with client:
            print(f"http://127.0.0.1:{listener.getsockname()[1]}/#token={token}", flush=True)
            await server.serve([listener])

    # Signals are held until the runtime has closed, so that stopping the page does not count as a crash.
    with _listen(port) as listener, contextlib.suppress(KeyboardInterrupt), server.capture_signals():
        anyio.run(main, listener)


def _listen(port: int) -> socket.socket:
    if not 0 <= port <= 65535:
        raise UsageError(f"a port is a number from 0 to 65535, not {port}")
    try:
        listener = socket.create_server(("127.0.0.1", port))
    except OSError as error:
        raise UsageError(
            f"cannot listen on port {port}: {os.strerror(error.errno or 0)}; choose another, or 0"
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or each reply waits for a delayed ACK
    return listener
