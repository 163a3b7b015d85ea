"""Every error that Perdure raises on purpose, and the wording they share."""

import difflib
import json
from collections.abc import Iterable, Sequence

import attrs


def quote(text: object) -> str:
    """Users' text for a message: quoted, with control characters escaped, and never endless."""
    text = str(text)
    quoted = json.dumps(text if len(text) <= 200 else text[:200] + "...", ensure_ascii=False)
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in quoted)


def suggest(name: object, known: Iterable[str]) -> str:
    """The tail of a message that offers the nearest valid name, or nothing."""
    nearest = difflib.get_close_matches(str(name), list(known), n=1)
    return f"; did you mean {quote(nearest[0])}?" if nearest else ""


@attrs.frozen
class Problem:
    """One fault in a graph or patch document."""

    code: str
    path: str
    message: str

    def __str__(self) -> str:
        return f"{self.path}: {self.message}" if self.path else self.message


class PerdureError(Exception):
    """The base of every error below."""


class InvalidGraph(PerdureError):
    """A graph or patch was refused whole. `problems` lists every fault."""

    def __init__(self, problems: Sequence[Problem]) -> None:
        super().__init__(problems)
        self.problems = list(problems)

    def __str__(self) -> str:
        lines = [str(problem) for problem in self.problems[:20]]
        if len(self.problems) > 20:
            lines.append(f"and {len(self.problems) - 20} more")
        return "\n".join(lines)


class BadValue(PerdureError, ValueError):
    """A value cannot be stored exactly, or does not fit its type. `path` names the part."""

    def __init__(self, path: str, cause: str) -> None:
        super().__init__(path, cause)
        self.path = path
        self.cause = cause

    def __str__(self) -> str:
        return f"{self.path}: {self.cause}" if self.path else self.cause


class UsageError(PerdureError, ValueError):
    """A call that can never work as written."""


class NotFound(PerdureError, LookupError):
    """No run, node or question has that id."""


class AlreadyExists(PerdureError):
    """The id belongs to a run with another graph or input."""


class TooLate(PerdureError):
    """Another outcome committed first."""


class StaleRevision(PerdureError):
    """The patch was written against a revision that is no longer the active one."""

    def __init__(self, revision: int, generation: int) -> None:
        super().__init__(revision, generation)
        self.revision = revision
        self.generation = generation

    def __str__(self) -> str:
        return (
            f"the run is at revision {self.revision}, generation {self.generation}; "
            "read it again and set base_revision and expected_generation to match"
        )


class EffectsInTheWay(PerdureError):
    """A patch would displace nodes that performed effects. `effects` lists (node, key) pairs."""

    def __init__(self, message: str, effects: Sequence[tuple[str, str]] = ()) -> None:
        super().__init__(message)
        self.effects = list(effects)


class Frozen(PerdureError):
    """The store is frozen, so it takes no new runs and no patches."""


class StoreError(PerdureError):
    """The store cannot be opened or read."""


class StoreUnavailable(StoreError):
    """The store is full, locked or out of reach. Trying again later may work."""


class WorkspaceError(PerdureError):
    """The workspace cannot be checkpointed, restored or merged."""


class RunFailed(PerdureError):
    """The run ended FAILED."""


class RunCancelled(PerdureError):
    """The run ended CANCELLED."""


class RunWaiting(PerdureError):
    """Only a person or a deploy can move the run."""


class NoOutput(PerdureError):
    """The run succeeded, but its output node has no result."""


class QuestionExpired(PerdureError):
    """Raised in a body when nobody answered before the deadline."""


class OverBudget(PerdureError):
    """Raised by `spend` in a body that is one effect, and so cannot suspend."""


class CheckFailed(PerdureError):
    """Raise it in a verify action to say that the work is wrong, as opposed to the checker."""


class NotPerformed(PerdureError):
    """Raise or return it to say that an effect certainly did not happen."""


class NeedsRepair(PerdureError):
    """Raise it in a body to say that the result of the ancestor `node` is wrong."""

    def __init__(self, node: str, message: str = "") -> None:
        super().__init__(node, message)
        self.node = node
        self.message = message

    def __str__(self) -> str:
        return self.message or f"the result of {quote(self.node)} is wrong"
