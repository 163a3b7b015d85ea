"""A Pydantic AI agent as a node. Kill it in mid-loop and run it again: nothing finished is done twice.

    pip install "pydantic-ai-slim[openai]"
    python examples/pydantic_ai_agent.py

A scripted stand-in plays the model unless OPENAI_BASE_URL and OPENAI_API_KEY are set; OPENAI_MODEL is
optional. Refunds are lines in refunds.txt.
"""

import os
from pathlib import Path

import stand_in
from pydantic_ai import Agent

import perdure
from perdure.pydantic_ai import Durable

LEDGER = Path("refunds.txt")

app = perdure.App()
agent = Agent(instructions="You settle complaints. Refund a damaged order in full, once.")


@agent.tool_plain
def price_cents(order: str) -> int:
    """What was paid for an order."""
    print("looking up", order, flush=True)
    return 1250


def find_refund(order: str, cents: int) -> str | type[perdure.NotPerformed]:
    """After a crash in the middle of `refund`, this says whether it happened."""
    made = LEDGER.exists() and f"{order} {cents}" in LEDGER.read_text().splitlines()
    return "refunded" if made else perdure.NotPerformed


@agent.tool_plain
@app.tool(reconcile=find_refund)
def refund(order: str, cents: int) -> str:
    """Pay money back."""
    with LEDGER.open("a") as ledger:
        print(order, cents, file=ledger)
    return "refunded"


@app.action
async def settle(ctx: perdure.Context, complaint: str) -> str:
    model = f"openai-chat:{os.environ.get('OPENAI_MODEL', 'gpt-4.1')}"
    durable = Durable(ctx, reads=[price_cents], writes=[refund])
    return (await agent.run(complaint, model=model, capabilities=[durable])).output


graph = perdure.Graph("complaint")
graph.output = graph.add("settle", settle.bind(complaint=graph.input["complaint"]))


def scripted(messages: list[stand_in.Message]) -> stand_in.Message:
    match [message["content"] for message in messages if message["role"] == "tool"]:
        case []:
            return stand_in.tool_call("price_cents", order="A7")
        case [price]:
            return stand_in.tool_call("refund", order="A7", cents=int(price))
        case results:
            return {"content": f"Order A7 is {results[-1]}."}


if __name__ == "__main__":
    os.environ.setdefault("PYDANTIC_AI_NO_VERSION_CHECK", "1")  # or it would ask its makers' server
    with stand_in.unless_configured(scripted):
        print(perdure.run(graph, {"complaint": "Order A7 arrived broken."}, app=app, id="complaint-A7"))
