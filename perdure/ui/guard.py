"""Who may ask. The page's own files hold no data and need no token; everything under api/ does."""

import hmac
import re
from collections.abc import Iterable

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from perdure.graph.errors import UsageError

HEADERS = {
    # With Trusted Types and no policy, the browser refuses to turn any string into markup.
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types 'none'"
    ),
    "Cache-Control": "no-store",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}

_HOST = re.compile(r"(\[[0-9a-f:.]+\]|[\w.-]+)(:\d+)?")


class Guard:
    """Middleware. A subclass says what is wrong with a request, and with which status."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    def fault(self, headers: Headers) -> tuple[int, str] | None:
        raise NotImplementedError

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(HEADERS)
            await send(message)

        fault = self.fault(Headers(scope=scope)) if scope["type"] == "http" else None
        app = self._app if fault is None else JSONResponse({"error": fault[1]}, fault[0])
        await app(scope, receive, with_headers)


class HostGuard(Guard):
    """Stops another site from reaching this server under its own name, by DNS rebinding."""

    def __init__(self, app: ASGIApp, hosts: frozenset[str]) -> None:
        super().__init__(app)
        self._hosts = hosts

    def fault(self, headers: Headers) -> tuple[int, str] | None:
        host = _HOST.fullmatch(headers.get("host", "").lower())
        if host and (host[0] in self._hosts or host[1] in self._hosts):
            return None
        return 403, "this host name is not among allowed_hosts"


class TokenGuard(Guard):
    """The token is a header, never a cookie: browsers send cookies unasked, and to every port of a host."""

    def __init__(self, app: ASGIApp, token: str) -> None:
        super().__init__(app)
        self._token = token.encode()

    def fault(self, headers: Headers) -> tuple[int, str] | None:
        host = headers.get("host", "").lower()
        if headers.get("origin") not in (None, f"http://{host}", f"https://{host}"):
            return 403, "the request came from another origin"
        if headers.get("sec-fetch-site") in ("cross-site", "same-site"):
            return 403, "the request came from another origin"
        if not hmac.compare_digest(headers.get("x-perdure-token", "").encode(), self._token):
            return 401, "the token is missing or wrong"
        return None


def checked_token(token: str) -> str:
    if not isinstance(token, str) or not re.fullmatch(r"[!-~]+", token):
        raise UsageError("token must be ASCII text without spaces, such as secrets.token_urlsafe()")
    return token


def checked_hosts(hosts: Iterable[str]) -> frozenset[str]:
    names = frozenset(name.lower() for name in ([hosts] if isinstance(hosts, str) else hosts))
    if not names or not all(map(_HOST.fullmatch, names)):
        raise UsageError(
            'allowed_hosts takes exact names, such as ["ops.example.com", "[::1]:8000"], '
            f"with no scheme or wildcard; got {sorted(names)}"
        )
    return names
