"""A web service that runs graphs in its own event loop, streams their events and takes approvals.

    pip install fastapi uvicorn
    API_TOKEN=choose-one uvicorn --app-dir examples fastapi_host:api

Each request needs the header `Authorization: Bearer choose-one`.

    PUT  /runs/ID                      {"topic": "tides"}; sending it again starts nothing new
    GET  /runs/ID                      the snapshot, with the open questions
    GET  /runs/ID/events               server-sent events; Last-Event-ID goes on from there
    PUT  /runs/ID/answers/QUESTION     {"value": true}
"""

import contextlib
import os
import secrets
from collections.abc import AsyncIterable, AsyncIterator
from typing import Annotated, Any

from fastapi import Body, Depends, FastAPI, Header, HTTPException, Request
from fastapi.responses import JSONResponse
from fastapi.sse import EventSourceResponse, ServerSentEvent

import perdure

TOKEN = os.environ.get("API_TOKEN", "")
STATUSES = {perdure.NotFound: 404, perdure.AlreadyExists: 409, perdure.TooLate: 409, perdure.BadValue: 422}

app = perdure.App()


@app.action
async def draft(ctx: perdure.Context, topic: str) -> str:
    words = ["Notes", "on", topic]
    for word in words:
        ctx.emit(word)
    return " ".join(words)


@app.action
async def publish(ctx: perdure.Context, text: str) -> str:
    if not await ctx.ask("approval", f"Publish this? {text}", returns=bool):
        return "withheld"
    return await ctx.effect("post", post, text)


def post(text: str) -> str:
    print("posted:", ascii(text), flush=True)
    return "published"


graph = perdure.Graph("article")
text = graph.add("draft", draft.bind(topic=graph.input["topic"]))
graph.output = graph.add("publish", publish.bind(text=text))


@contextlib.asynccontextmanager
async def lifespan(_: FastAPI) -> AsyncIterator[dict[str, perdure.Runtime]]:
    if not TOKEN:
        raise RuntimeError("set API_TOKEN; whoever has it can approve")
    async with perdure.Runtime(os.environ.get("PERDURE_STORE", "perdure.db"), app) as runtime:
        yield {"runtime": runtime}


async def authorize(authorization: Annotated[str, Header()] = "") -> None:
    if not secrets.compare_digest(authorization.encode(), f"Bearer {TOKEN}".encode()):
        raise HTTPException(401)


async def find_run(id: str, request: Request) -> perdure.Run:
    runtime: perdure.Runtime = request.state.runtime
    return await runtime.get(id)


Run = Annotated[perdure.Run, Depends(find_run)]
api = FastAPI(lifespan=lifespan, dependencies=[Depends(authorize)], openapi_url=None)


@api.exception_handler(perdure.PerdureError)
async def refuse(_: Request, error: perdure.PerdureError) -> JSONResponse:
    status = 503 if isinstance(error, perdure.StoreError) else STATUSES.get(type(error), 400)
    return JSONResponse({"detail": str(error)}, status)


@api.put("/runs/{id}", status_code=202)
async def start(id: str, topic: Annotated[str, Body(embed=True)], request: Request) -> None:
    await request.state.runtime.start(graph, {"topic": topic}, id=id)


@api.get("/runs/{id}")
async def status(run: Run) -> dict[str, Any]:
    return (await run.snapshot()).to_dict()


@api.get("/runs/{id}/events", response_class=EventSourceResponse)
async def events(run: Run, last_event_id: Annotated[int, Header()] = 0) -> AsyncIterable[ServerSentEvent]:
    async for event in run.events(after=last_event_id):
        yield ServerSentEvent(data=event.to_dict(), event=event.kind, id=str(event.seq))


@api.put("/runs/{id}/answers/{question}", status_code=204)
async def answer(run: Run, question: str, value: Annotated[Any, Body(embed=True)]) -> None:
    await run.answer(question, value)
