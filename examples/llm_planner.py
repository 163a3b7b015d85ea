"""A model plans a graph, and repairs it when a node fails.

    pip install openai
    python examples/llm_planner.py

A scripted stand-in plays the model unless OPENAI_BASE_URL and OPENAI_API_KEY are set; OPENAI_MODEL is
optional. Run it again, after a crash or not, and it goes on from what is stored.
"""

import json
import os
from typing import Any

import stand_in
from openai import AsyncOpenAI

import perdure

GOAL = "Report the total number of words in the pages wiki/tides and wiki/moon."
PAGES = {"wiki/tides": "The sea rises twice a day", "archive/moon": "The moon pulls the sea"}

app = perdure.App()  # all that a plan can do
planner = perdure.App()  # apart, so that a plan cannot call the planner


@app.action
def fetch(page: str) -> str:
    """Get the text of a page."""
    if page not in PAGES:
        raise LookupError(f"{page} is gone; old pages are kept under archive/")
    return PAGES[page]


@app.action
def count_words(texts: list[str]) -> int:
    """Count the words in all the texts."""
    return sum(len(text.split()) for text in texts)


async def complete(schema: dict[str, Any], request: str) -> Any:
    async with AsyncOpenAI() as client:
        reply = await client.chat.completions.create(
            model=os.environ.get("OPENAI_MODEL", "gpt-4.1"),
            response_format={"type": "json_object"},
            messages=[
                {
                    "role": "system",
                    "content": f"Answer with JSON that fits this schema: {json.dumps(schema)}",
                },
                {"role": "user", "content": request},
            ],
        )
    return json.loads(reply.choices[0].message.content or "")


@planner.action(retry=3)
async def plan(ctx: perdure.Context, goal: str) -> Any:
    request = f"Plan a graph, with an output, for this goal: {goal}"
    for round in range(3):
        graph = await ctx.step(f"draft {round}", complete, app.schema(), request)
        if not (problems := app.validate(graph)):
            return graph
        request += f"\nYou wrote {json.dumps(graph)}, which was refused: {'; '.join(map(str, problems))}"
    raise perdure.InvalidGraph(problems)


@app.repairer
async def repair(failure: perdure.Failure) -> Any:
    """A patch that is not valid comes back here, and `describe` then lists its problems."""
    return await complete(app.schema(patch=True), f"The goal: {GOAL}\n{failure.describe()}")


def scripted(messages: list[stand_in.Message]) -> stand_in.Message:
    """The stand-in misspells an action at first, and mends each fault only when it is told of it."""

    def fetching(id: str, page: str) -> dict[str, Any]:
        return {"id": id, "action": "fetch", "inputs": {"page": {"value": page}}}

    request = messages[-1]["content"]
    if "kept under archive/" in request:
        update = {"op": "update", "nodes": [fetching("moon", "archive/moon")]}
        return {"content": json.dumps({"base_revision": 1, "expected_generation": 1, "ops": [update]})}
    action = "count_words" if 'did you mean "count_words"' in request else "count_word"
    total = {"id": "total", "action": action, "inputs": {"texts": {"all": ["tides", "moon"]}}}
    nodes = [fetching("tides", "wiki/tides"), fetching("moon", "wiki/moon"), total]
    return {"content": json.dumps({"id": "words", "nodes": nodes, "output": {"node": "total"}})}


if __name__ == "__main__":
    planning = perdure.Graph("planning")
    planning.output = planning.add("plan", plan.bind(goal=GOAL))
    with stand_in.unless_configured(scripted):
        graph = perdure.run(planning, app=planner, id="words-plan")
        print("planned:", ", ".join(node["id"] for node in graph["nodes"]))
        print("words:", perdure.run(graph, app=app, id="words"))
