"""The commands that work on a graph document and run none of it for real."""

import os
import sys
from argparse import Namespace
from typing import Any

import attrs

from perdure import diagrams
from perdure.cli import inside, output
from perdure.cli.loading import load_app, load_value, with_client
from perdure.files import read_document
from perdure.graph.errors import InvalidGraph, NotFound, StoreError, UsageError, quote
from perdure.runtime import Client


def validate(arguments: Namespace) -> int:
    app = load_app(arguments.app)
    try:
        graph = read_document(arguments.graph)
        problems = app.validate(graph)
    except InvalidGraph as error:
        problems = error.problems
    if arguments.json:
        output.show_json([*map(attrs.asdict, problems)])
    elif problems:
        output.note(*output.some([f"{problem} [{problem.code}]" for problem in problems]))
    else:
        output.show(f"graph {graph['id']} is valid: {output.count(len(graph['nodes']), 'node')}")
    return output.BAD_INPUT if problems else output.FINE


def schema(arguments: Namespace) -> int:
    output.show_json(load_app(arguments.app).schema(patch=arguments.patch), None if arguments.json else 2)
    return output.FINE


def chaos(arguments: Namespace) -> int:
    from perdure.cli.chaos import main

    graph, input = read_document(arguments.graph), load_value(arguments.input, "--input")
    app = load_app(arguments.app)
    if problems := app.validate(graph):
        raise InvalidGraph(problems)
    return main(arguments, app, graph, input)


def graph(arguments: Namespace) -> int:
    source, revision = arguments.source, arguments.revision

    async def of_run(client: Client) -> tuple[Any, dict[str, str]]:
        return await inside.graph_with_states(await client.get(source), revision)

    if source == "-" or (os.path.exists(source) and not os.path.isdir(source)):
        if revision is not None:
            raise UsageError(f"{quote(source)} is a file, and only a run has revisions")
        document, states = read_document(source), None
    else:
        try:
            document, states = with_client(arguments, of_run)
        except (NotFound, StoreError) as error:
            raise error if revision else NotFound(f"there is no file {quote(source)}, and {error}") from None
    text = (diagrams.dot if arguments.format == "dot" else diagrams.mermaid)(document, states)
    if arguments.json:
        output.show_json({"format": arguments.format, "diagram": text, "graph": document, "states": states})
    else:
        sys.stdout.write(text)
    return output.FINE
