"""Values as text. The browser never parses one, since JavaScript would round large integers."""

import json
from typing import Any

SHOWN_CHARACTERS = 100_000

_encoder = json.JSONEncoder(indent=2, ensure_ascii=False)


def clipped(text: str, characters: int = SHOWN_CHARACTERS) -> str:
    if len(text) <= characters:
        return text
    return f"{text[:characters]}\n... (only the first {characters:,} characters are shown)"


def shown(value: Any, characters: int = SHOWN_CHARACTERS) -> str:
    """Indented JSON, but text of several lines as it reads. Encoding stops where the clipping begins."""
    if isinstance(value, str) and "\n" in value:
        return clipped(value, characters)
    parts, length = [], 0
    for part in _encoder.iterencode(value):
        parts.append(part)
        length += len(part)
        if length > characters:
            break
    return clipped("".join(parts), characters)
