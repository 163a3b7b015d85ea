"""Takes the samples of a suite, each in its own process with its own store, and judges its rows."""

import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal
from urllib.parse import urlsplit

from .model import Probe, Reply, Row, Suite, Target

NO_TELEMETRY = {"LANGSMITH_TRACING": "false", "LANGSMITH_TRACING_V2": "false", "DBOS__CLOUD": "false"}


class SampleFailed(Exception):
    pass


@dataclass
class Series:
    """One figure of one probe, over the rounds."""

    label: str
    samples: list[float]
    error: str | None
    median: float | None = field(init=False)

    def __post_init__(self) -> None:
        self.median = statistics.median(self.samples) if self.samples and not self.error else None


@dataclass
class Result:
    suite: str
    title: str
    unit: str
    target: Target
    status: Literal["met", "missed", "failed", "skipped"]
    note: str = ""
    ratio: float | None = None
    ours: Series | None = None
    best: Series | None = None
    against: list[Series] = field(default_factory=list)
    beside: list[Series] = field(default_factory=list)


@contextmanager
def fresh_database(url: str) -> Iterator[str]:
    import psycopg

    name = f"perdure_benchmark_{uuid.uuid4().hex}"
    parts = urlsplit(url)
    with psycopg.connect(url, autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {name}")
        try:
            yield f"postgresql://{parts.netloc}/{name}?{parts.query}".removesuffix("?")
        finally:
            connection.execute(f"DROP DATABASE {name} WITH (FORCE)")


@dataclass
class Sampler:
    scratch: Path
    timeout_seconds: float
    postgres: str = ""

    def __call__(self, probe: Probe) -> Reply:
        with tempfile.TemporaryDirectory(prefix="sample-", dir=self.scratch.resolve()) as folder:
            reply = Path(folder, "figures.json")
            opened = fresh_database(self.postgres) if probe.postgres else nullcontext(f"{folder}/store.db")
            with opened as store:
                request = {"store": store, "reply": str(reply), "arguments": dict(probe.arguments)}
                if probe.crash_first:
                    self.spawn(request | {"function": probe.crash_first}, -signal.SIGKILL)
                self.spawn(request | {"function": probe.function}, 0)
            figures: Reply = json.loads(reply.read_text())
            return figures

    def spawn(self, request: object, expected_code: int) -> None:
        try:
            process = subprocess.run(
                [sys.executable, "-m", f"{__package__}.sample"],
                input=json.dumps(request),
                cwd=Path(__file__).parent.parent,
                env=os.environ | NO_TELEMETRY,
                capture_output=True,
                text=True,
                timeout=self.timeout_seconds,
            )
        except subprocess.TimeoutExpired:
            raise SampleFailed(f"no result in {self.timeout_seconds:g} s") from None
        if process.returncode != expected_code:
            raise SampleFailed(f"exit code {process.returncode}, not {expected_code}\n{process.stderr}")


@dataclass
class Samples:
    figures: dict[Probe, list[Reply]] = field(default_factory=dict)
    errors: dict[Probe, str] = field(default_factory=dict)

    def series(self, probe: Probe, key: str, label: str | None = None) -> Series:
        found = [reply.get(key, f"no figure {key!r}") for reply in self.figures.get(probe, [])]
        error = self.errors.get(probe) or next((value for value in found if isinstance(value, str)), None)
        return Series(label or probe.label, [value for value in found if not isinstance(value, str)], error)


def strongest(row: Row, samples: Samples, count: int) -> list[Probe]:
    medians = {probe: median for probe in row.against if (median := samples.series(probe, row.key).median)}
    return sorted(medians, key=medians.__getitem__, reverse=row.target.more_is_better)[:count]


def judge(suite: Suite, row: Row, samples: Samples) -> Result:
    result = Result(suite.name, row.title, row.unit, row.target, "failed")
    result.ours = ours = samples.series(row.ours, row.key)
    result.against = [samples.series(probe, row.key) for probe in row.against]
    result.beside = [samples.series(probe, row.key) for probe in row.beside]
    if row.baseline:
        result.against.append(samples.series(row.ours, *row.baseline))
    if medians := {series.median: series for series in result.against if series.median is not None}:
        result.best = medians[row.target.best(medians)]
    # A broken peer fails the row too: it might have been the best one.
    if broken := next((series for series in [ours, *result.against] if series.error), None):
        result.note = f"{broken.label}: {last_line(broken.error or '')}"
        return result
    value = ours.median
    if row.target.is_ratio and value is not None:
        value = result.ratio = row.target.ratio(value, row.target.best(medians)) if medians else None
    if value is None:
        result.status, result.note = "skipped", "no peer to compare with"
    else:
        result.status = "met" if row.target.met(value) else "missed"
    return result


def last_line(error: str) -> str:
    lines = [line for raw in error.splitlines() if (line := raw.strip(" |+-"))]
    return lines[-1][:200]


def run_suite(
    suite: Suite, rounds: int, sample: Callable[[Probe], Reply], finalists: int | None = None
) -> list[Result]:
    """With `finalists`, only that many of a row's set-ups, the strongest, go on after the first round."""
    if suite.skip:
        return [Result(suite.name, r.title, r.unit, r.target, "skipped", suite.skip) for r in suite.rows]
    samples = Samples()
    probes = [probe for row in suite.rows for probe in (row.ours, *row.against, *row.beside)]
    for number in range(rounds):
        # Every other round goes backwards, so that a drifting machine favours nobody.
        for probe in dict.fromkeys(reversed(probes) if number % 2 else probes):
            if probe in samples.errors:
                continue
            try:
                samples.figures.setdefault(probe, []).append(sample(probe))
            except SampleFailed as error:
                samples.errors[probe] = str(error)
        if number == 0 and finalists:
            probes = [
                probe for row in suite.rows for probe in (row.ours, *strongest(row, samples, finalists))
            ]
    return [judge(suite, row, samples) for row in suite.rows]
