"""From stored values to the JSON that a body's parameters receive."""

import functools
from collections.abc import Mapping
from typing import Any

from perdure.actors.registry import Registry
from perdure.graph.errors import quote
from perdure.graph.inputs import Bound, Part, assemble
from perdure.graph.validation import unaccepted
from perdure.graph.values import Blobs, Ref, decode, encode, pick


class Unfit(Exception):
    """Stored values do not fit today's code. The node waits for other code; it does not fail."""


class Reader:
    """Gives each caller its own copy, lifted to a version that it accepts."""

    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        # Many nodes often take one part each of the same large value; it is decoded once for them all.
        self._last: tuple[str, Any] = ("", None)

    def read(self, name: str, bound: Bound, blobs: Blobs, accepts: Mapping[str, tuple[int, ...]]) -> Any:
        accepted = accepts.get(name, (1,))
        return assemble(bound, functools.partial(self._part, name, accepted, blobs))

    def _part(
        self, name: str, accepted: tuple[int, ...], blobs: Blobs, ref: Ref, path: str, part: Part | None
    ) -> Any:
        if part is not None and part.version not in accepted:
            return pick(self._lift(name, accepted, part, decode(ref.text or blobs[ref.digest])), path)
        if not path:
            return decode(ref.text or blobs[ref.digest])
        if ref.text is not None:
            return pick(decode(ref.text), path)
        if self._last[0] != ref.digest:
            self._last = (ref.digest, decode(blobs[ref.digest]))
        return decode(encode(pick(self._last[1], path)))

    def _lift(self, name: str, accepted: tuple[int, ...], part: Part, value: Any) -> Any:
        registry = self._registry
        spec = registry.specs.get(part.action)
        chain = spec.lifts(part.version, accepted) if spec else None
        if chain is None:
            raise Unfit(unaccepted(part.node, part.version, name or "the map", accepted))
        for versions in chain:
            lift = registry.migrations[part.action][versions]
            try:
                value = registry.codecs.dump_untyped(
                    [lift(item) for item in value] if part.mapped else lift(value)
                )
            except Exception as error:
                raise Unfit(
                    f"the migration of {quote(part.action)} from version {versions[0]} raised {error!r}"
                ) from error
        return value
