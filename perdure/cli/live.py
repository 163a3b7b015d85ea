"""Live progress on a terminal. rich is only ever given Text, in which nothing is markup."""

import sys
import time

from rich.console import Console, Group, RenderableType
from rich.constrain import Constrain
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from perdure.cli import status
from perdure.cli.output import plain
from perdure.graph.states import ENDED
from perdure.handle import Run
from perdure.snapshot import Snapshot

_COLOURS = {"SUCCEEDED": "green", "FAILED": "red", "RUNNING": "cyan"}
_QUIET = ("PENDING", "SKIPPED", "CANCELLED")


async def watch(run: Run) -> None:
    """Until the run is not RUNNING. The picture then makes way for the report."""
    console, began = Console(stderr=True), time.monotonic()
    body: list[RenderableType] = []

    def picture() -> RenderableType:
        minutes, seconds = divmod(int(time.monotonic() - began), 60)
        lines = Group(_line(f"run {run.id}  {minutes}:{seconds:02}", "bold"), *body)
        return Constrain(lines, console.width - 3)  # an echoed ^C that wrapped would strand the top line

    def update(snapshot: Snapshot) -> None:
        body[:] = _body(snapshot, rows=max(min(console.height - 6, 20), 1))

    with Live(
        console=console,
        get_renderable=picture,
        refresh_per_second=5,
        transient=True,
        redirect_stdout=sys.stdout.isatty(),
    ):
        await status.follow(run, update)


def _line(text: str, style: str = "") -> Text:
    return Text(plain(text), style, no_wrap=True, overflow="ellipsis")


def _body(snapshot: Snapshot, rows: int) -> list[RenderableType]:
    ended = sum(node.state in ENDED for node in snapshot.nodes.values())
    progress = Table.grid(padding=(0, 2))
    progress.add_row(ProgressBar(len(snapshot.nodes), ended, width=24), _line(status.tally(snapshot)))
    nodes = Table.grid(padding=(0, 2))
    for id, node in status.selection(snapshot, rows):
        style = _COLOURS.get(node.state, "dim" if node.state in _QUIET else "yellow")
        nodes.add_row(_line(id), _line(node.state, style), _line(status.detail(node), "dim"))
    return [progress, *map(_line, status.spending(snapshot)), nodes]
