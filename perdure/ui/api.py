"""The JSON routes behind the page. Ids travel in the query or the body, since they may hold slashes."""

import json
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from perdure.graph import errors
from perdure.runtime import Client
from perdure.ui import commands, inbox, nodes, revisions, runs

T = TypeVar("T")

BODY_BYTES = 8 << 20

_STATUSES: dict[type[Exception], int] = {
    errors.NotFound: 404,
    errors.TooLate: 409,
    errors.StaleRevision: 409,
    errors.EffectsInTheWay: 409,
    errors.StoreError: 503,
}


def routes(client: Client) -> list[Route]:
    def route(method: str, path: str, shape: type[T], handle: Callable[[Client, T], Awaitable[Any]]) -> Route:
        async def endpoint(request: Request) -> Response:
            try:
                return _json(await handle(client, await _parameters(request, shape)))
            except errors.PerdureError as error:
                status = next((code for kind, code in _STATUSES.items() if isinstance(error, kind)), 400)
                return _json({"error": str(error)}, status)
            except HTTPException as error:
                return _json({"error": error.detail}, error.status_code)

        return Route(path, endpoint, methods=[method])

    return [
        route("GET", "/runs", runs.Page, runs.page),
        route("GET", "/run", runs.Since, runs.overview),
        route("GET", "/attempts", runs.Since, runs.attempts),
        route("GET", "/node", nodes.Place, nodes.details),
        route("GET", "/audit", nodes.Place, nodes.audit),
        route("GET", "/revisions", revisions.Pair, revisions.compare),
        route("GET", "/inbox", inbox.Page, inbox.page),
        route("POST", "/answer", commands.Answer, commands.answer),
        route("POST", "/choose", commands.Choose, commands.choose),
        route("POST", "/resolve", commands.Resolve, commands.resolve),
        route("POST", "/resume", commands.Resume, commands.resume),
        route("POST", "/cancel", commands.Command, commands.cancel),
        route("POST", "/skip", commands.Skip, commands.skip),
        route("POST", "/preview", commands.Revise, commands.preview),
        route("POST", "/revise", commands.Revise, commands.revise),
    ]


async def _parameters(request: Request, shape: type[T]) -> T:
    try:
        if request.method != "POST":
            return msgspec.convert(dict(request.query_params), shape, strict=False)
        body = bytearray()
        async for chunk in request.stream():
            body += chunk
            if len(body) > BODY_BYTES:
                raise HTTPException(413, f"the page takes at most {BODY_BYTES >> 20} MiB in one command")
        return msgspec.json.decode(body, type=shape)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise errors.UsageError(f"bad request: {error}") from None


def _json(value: Any, status: int = 200) -> Response:
    return Response(json.dumps(msgspec.to_builtins(value)), status, media_type="application/json")
