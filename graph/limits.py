"""The stated limits. Input past one is refused with the limit's name."""

import attrs

MEBIBYTE = 1 << 20


@attrs.frozen(kw_only=True)
class Limits:
    nodes: int = 200_000
    edges: int = 2_000_000
    document_bytes: int = 64 * MEBIBYTE
    value_bytes: int = 64 * MEBIBYTE
    nesting: int = 200
    id_characters: int = 512
    proposals: int = 3


DEFAULT_LIMITS = Limits()
