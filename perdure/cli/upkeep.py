"""The commands that work on a whole store."""

import sys
from argparse import Namespace
from collections.abc import Sequence
from typing import Any

import msgspec

from perdure.cli import output
from perdure.cli.loading import load_app, pool_sizes, with_client
from perdure.graph.errors import PerdureError, quote


def list_runs(arguments: Namespace) -> int:
    state, limit = arguments.state, arguments.limit
    runs = with_client(
        arguments, lambda client: client.list(state=state, limit=limit + 1, before=arguments.before)
    )
    page = runs[:limit]
    rows = [
        (run.id, run.graph, run.state, *map(output.moment, (run.created_at, run.updated_at))) for run in page
    ]
    lines = output.table([("RUN", "GRAPH", "STATE", "STARTED", "UPDATED"), *rows]) if rows else ["no runs"]
    output.report(arguments.json, msgspec.to_builtins(page), *lines)
    if runs[limit:]:
        command = (
            f"perdure list{f' --state {state}' if state else ''} --limit {limit} --before {page[-1].uid}"
        )
        sys.stdout.flush()
        output.note(f"next page: {output.pastable(output.with_store(command, arguments.store))}")
    return output.FINE


def check(arguments: Namespace) -> int:
    return _findings(arguments, with_client(arguments, lambda client: client.check()), "no violation found")


def shadow(arguments: Namespace) -> int:
    return _findings(arguments, with_client(arguments, lambda client: client.shadow()), "no difference found")


def _findings(arguments: Namespace, violations: Sequence[Any], clean: str) -> int:
    lines = output.some([f"run {quote(one.run)}: {one.guarantee}: {one.message}" for one in violations])
    output.report(arguments.json, msgspec.to_builtins(violations), *(lines or [clean]))
    return output.FAULTS if violations else output.FINE


def freeze(arguments: Namespace) -> int:
    with_client(arguments, lambda client: client.freeze())
    remedy = output.pastable(output.with_store("perdure unfreeze", arguments.store))
    return output.report(arguments.json, {"frozen": True}, f"the store is frozen; to go on: {remedy}")


def unfreeze(arguments: Namespace) -> int:
    try:
        with_client(arguments, lambda client: client.unfreeze())
    except PerdureError as error:
        if not (violations := getattr(error, "violations", None)):
            raise
        output.note("perdure: the store stays frozen, since its check found faults")
        return _findings(arguments, violations, "")
    return output.report(arguments.json, {"frozen": False}, "the store is no longer frozen")


def prune(arguments: Namespace) -> int:
    pruned = with_client(arguments, lambda client: client.prune(arguments.older_than))
    return output.report(arguments.json, {"pruned": pruned}, f"pruned {output.count(pruned, 'run')}")


def backup(arguments: Namespace) -> int:
    with_client(arguments, lambda client: client.backup(arguments.file))
    return output.report(arguments.json, {"backup": arguments.file}, f"copied the store to {arguments.file}")


def ui(arguments: Namespace) -> int:
    from perdure.ui import serve

    app = None if arguments.app is None else load_app(arguments.app)
    pools = None if app is None else pool_sizes(arguments, app)
    with_client(arguments, lambda client: client.list(limit=1))  # refuses a store that is not there
    serve(arguments.store, arguments.port, app, pools)
    return output.FINE
