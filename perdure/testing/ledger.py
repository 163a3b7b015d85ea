"""All that a simulation saw committed, in order, with the faults in between."""

import hashlib
import re
from collections.abc import Iterator

import msgspec

from perdure.graph import facts as f
from perdure.graph.errors import quote
from perdure.graph.progress import Header
from perdure.store.backend import Append

_decode = msgspec.json.Decoder(list[f.AnyFact]).decode
_TRACEBACK = re.compile(r'"traceback":"(?:[^"\\]|\\.)*"')  # holds paths, which differ between machines
_SHOWN = (
    *("state", "verdict", "key", "status", "by", "cause", "reason", "parent", "command", "how", "epoch"),
    *("unproven", "changed", "child", "question", "origin", "removed", "reset", "effects", "error"),
)


class Ledger:
    def __init__(self) -> None:
        self.facts: dict[str, list[f.Fact]] = {}
        self.headers: dict[str, Header] = {}
        self.commits = 0
        self._entries: list[tuple[float, str, Append | str]] = []

    def note(self, seconds: float, who: str, text: str) -> None:
        self._entries.append((seconds, who, text))

    def add(self, seconds: float, who: str, append: Append) -> list[f.AnyFact]:
        facts = _decode(append.text)  # as stored, since the scheduler's own objects can still change
        self.facts.setdefault(append.run, []).extend(facts)
        if append.header is not None:
            self.headers[append.run] = append.header
        self._entries.append((seconds, who, append))
        return facts

    def digest(self) -> str:
        appends = (entry for _, _, entry in self._entries if isinstance(entry, Append))
        text = "\n".join(f"{append.run} {append.seq} {append.at} {append.text}" for append in appends)
        return hashlib.sha256(_TRACEBACK.sub("", text).encode()).hexdigest()

    def lines(self) -> Iterator[str]:
        root = next(iter(self.facts), None)
        for seconds, who, entry in self._entries:
            lead = f"{seconds:12.4f}s  {who:<10}"
            if isinstance(entry, str):
                yield f"{lead}{entry}"
                continue
            run = "" if entry.run == root else f"{quote(entry.run)} "
            for seq, fact in enumerate(_decode(entry.text), entry.seq):
                yield f"{lead}{run}#{seq} {_describe(fact)}"
                lead = " " * len(lead)


def _describe(fact: f.Fact) -> str:
    words = [f.kind_of(fact)]
    if node := getattr(fact, "node", None):
        words.append(quote(node))
    for name in _SHOWN:
        if value := getattr(fact, name, None):
            words.append(f"{name}={value if str(value).isidentifier() else quote(value)}")
    words += [cause.code for cause in getattr(fact, "causes", ())]
    return " ".join(words)
