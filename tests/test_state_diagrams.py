"""The diagrams in docs/states.md are drawn from the tables. Run this file to draw them again."""

import re
from pathlib import Path

from perdure.graph.states import NODE_MOVES, RUN_MOVES

PAGE = Path(__file__).resolve().parents[1] / "docs" / "states.md"
BLOCK = re.compile(r"```mermaid\n.*?```", re.DOTALL)


def diagram(moves):
    arrows = [f"    {old} --> {new}: {words}" for old in moves for new, words in moves[old].items()]
    return "\n".join(["```mermaid", "stateDiagram-v2", f"    [*] --> {next(iter(moves))}", *arrows, "```"])


DIAGRAMS = [diagram(RUN_MOVES), diagram(NODE_MOVES)]


def test_the_diagrams_are_current():
    assert BLOCK.findall(PAGE.read_text()) == DIAGRAMS, f"run: python tests/{Path(__file__).name}"


if __name__ == "__main__":
    PAGE.write_text(BLOCK.sub(lambda _: DIAGRAMS.pop(0), PAGE.read_text()))
