"""The commands' one way behind a Run's public calls. Each of these spares a replay of the history."""

import time
from typing import Any

from perdure.graph.plan import Document, plan_document
from perdure.graph.progress import Header
from perdure.graph.repair import current_plan
from perdure.graph.state import State
from perdure.graph.states import RunState
from perdure.handle import Run
from perdure.store.backend import Liveness


async def header(run: Run) -> Header:
    return await run._engine.header(run.id)


async def at_rest(run: Run) -> None:
    """As `run.wait()`, without the snapshot."""
    await run._engine.until(run.id, lambda header: header.state is not RunState.RUNNING)


async def plain_output(run: Run, header: Header) -> Any:
    """As JSON data, even on a runtime."""
    return await run._engine.output(run.id, header, typed=False)


async def is_unattended(run: Run, header: Header) -> bool:
    """Whether a RUNNING run has work to do, and no living runtime owns it."""
    if (owner := header.owner) is None:
        return header.wake_at is not None and header.wake_at <= time.time()
    return await run._engine.store.call(lambda backend: backend.liveness(owner)) != Liveness.ALIVE


async def graph_with_states(run: Run, revision: int | None) -> tuple[Document, dict[str, str]]:
    def look(state: State) -> tuple[Document, dict[str, str]]:
        return plan_document(current_plan(state)), {id: str(node.state) for id, node in state.nodes.items()}

    return await run._view(look, revision)
