"""Writes the results as JSON, a Markdown table and an SVG chart."""

import json
import math
import os
import platform
import sqlite3
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from xml.etree import ElementTree

from .runner import Result, Series

PACKAGES = {"perdure", "anyio", "trio", "aiosqlite", "psycopg", "dbos", "pykka"}
PACKAGES |= {"langgraph", "langgraph-checkpoint-sqlite"}
COLOURS = {"met": "#1a7f37", "missed": "#cf222e"}


def machine() -> dict[str, object]:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    models = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return {
        "processor": next(models, platform.processor()),
        "cores": os.cpu_count(),
        "memory_bytes": os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"),
        "system": platform.platform(),
        "load_at_start": os.getloadavg()[0],
    }


def versions() -> dict[str, str]:
    found = {d.name.lower(): d.version for d in metadata.distributions() if d.name.lower() in PACKAGES}
    return {"python": platform.python_version(), "sqlite": sqlite3.sqlite_version, **found}


def environment() -> dict[str, object]:
    date = datetime.now(UTC).isoformat(timespec="seconds")
    return {"date": date, "hardware": machine(), "versions": versions()}


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def figure(series: Series | None, unit: str) -> str:
    return "" if series is None or series.median is None else f"{number(series.median)} {unit}"


def target(result: Result) -> str:
    unit = "x" if result.target.is_ratio else f" {result.unit}"
    return f"{'≥' if result.target.is_floor else '≤'} {number(result.target.limit)}{unit}"


def cells(result: Result) -> list[str]:
    return [
        result.title,
        figure(result.ours, result.unit),
        f"{figure(result.best, result.unit)} ({result.best.label})" if result.best else "",
        "" if result.ratio is None else f"{number(result.ratio)}x",
        target(result),
        f"{result.status}: {result.note}" if result.note else result.status,
    ]


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |\n" for line in lines)


def markdown(results: Sequence[Result]) -> str:
    header = ["measurement", "Perdure", "against", "ratio", "target", "verdict"]
    setups = [
        [result.title, series.label + note, figure(series, result.unit) or "failed", str(len(series.samples))]
        for result in results
        if len(result.against) + len(result.beside) > 1
        for group, note in ((result.against, ""), (result.beside, " (not compared)"))
        for series in group
    ]
    text = table(header, [cells(result) for result in results])
    return text + "\n" + table(["measurement", "set-up", "median", "samples"], setups) if setups else text


def chart(results: Sequence[Result]) -> str:
    """One bar for each lead over a peer, with a tick at its target; failing those, for each other ratio."""
    ratios = [(result, result.ratio) for result in results if result.ratio is not None]
    bars = [(result, ratio) for result, ratio in ratios if result.target.is_floor] or ratios
    left, span, step, top = 430, 330, 38, 44
    width, height = left + span + 170, top + step * len(bars) + 8
    scale = span / math.ceil(max((max(ratio, result.target.limit) for result, ratio in bars), default=1))
    size = {"viewBox": f"0 0 {width} {height}", "font-family": "sans-serif", "font-size": "13"}
    svg = ElementTree.Element("svg", size, xmlns="http://www.w3.org/2000/svg", role="img")

    def draw(tag: str, text: str = "", **attributes: object) -> None:
        named = {key.replace("_", "-"): str(value) for key, value in attributes.items()}
        ElementTree.SubElement(svg, tag, named).text = text

    heading = "Perdure as a multiple of the best alternative. The tick marks the target."
    draw("title", heading)
    draw("rect", width=width, height=height, fill="white")
    draw("text", heading, x=12, y=24, font_weight="bold")
    for index, (result, ratio) in enumerate(bars):
        y, length, tick = top + index * step, round(ratio * scale), round(result.target.limit * scale)
        draw("text", result.title, x=left - 10, y=y + 10, text_anchor="end")
        draw("text", cells(result)[2], x=left - 10, y=y + 24, text_anchor="end", font_size=11, fill="#57606a")
        draw("rect", x=left, y=y + 2, width=length, height=20, fill=COLOURS[result.status])
        draw("rect", x=left + tick - 1, y=y - 2, width=2, height=28)
        draw("text", f"{number(ratio)}x (target {target(result)})", x=left + span + 10, y=y + 17)
    return ElementTree.tostring(svg, encoding="unicode") + "\n"


def write(folder: Path, context: Mapping[str, object], results: Sequence[Result]) -> None:
    document = {**context, "rows": [asdict(result) for result in results]}
    (folder / "results.json").write_text(json.dumps(document, indent=2) + "\n", encoding="utf-8")
    (folder / "results.md").write_text(markdown(results), encoding="utf-8")
    (folder / "results.svg").write_text(chart(results), encoding="utf-8")
