"""A price API answers 410. A repairer splices in a mirror, while the branch that reads reviews runs on.

python examples/repair.py
"""

from typing import Any

import anyio

import perdure

app = perdure.App()


@app.action
async def fetch_price(product: str) -> int:
    raise ConnectionError(f"410 Gone: /v1/prices/{product}")


@app.action
async def fetch_page(product: str) -> str:
    return f"{product}: 24"


@app.action
async def parse_price(page: str) -> int:
    return int(page.partition(": ")[2])


@app.action
async def read_reviews(product: str) -> float:
    print("reading reviews")  # printed once: the repair does not restart this body
    await anyio.sleep(0.5)
    return 4.5


@app.action
async def report(product: str, price: int, stars: float) -> str:
    return f"the {product} costs {price} and has {stars} stars"


@app.repairer
async def repair(failure: perdure.Failure) -> dict[str, Any] | None:
    """A planner would put `failure.describe()` into a prompt, and return the model's patch."""
    print(failure.describe())
    print(f"meanwhile, reviews is {failure.states['reviews']}")
    if "410" not in str(failure.error):
        return None
    nodes = [
        {"id": "mirror", "action": "fetch_page", "inputs": {"product": {"input": "product"}}},
        {"id": "parse", "action": "parse_price", "inputs": {"page": {"node": "mirror"}}},
    ]
    operation = {"op": "replace", "node": failure.node, "exit": "parse", "nodes": nodes}
    return failure.patch(operation, reason="the price API is gone")


async def main() -> None:
    graph = perdure.Graph("shopping")
    product = graph.input["product"]
    price = graph.add("price", fetch_price.bind(product=product))
    stars = graph.add("reviews", read_reviews.bind(product=product))
    graph.output = graph.add("report", report.bind(product=product, price=price, stars=stars))
    async with perdure.Runtime(":memory:", app) as runtime:
        run = await runtime.start(graph, {"product": "kettle"})
        result = await run.result()
        print(f"revision {(await run.snapshot()).revision}: {result}")


if __name__ == "__main__":
    anyio.run(main)
