"""JSON Schemas of the graph and patch documents, specialised to an app's actions."""

from typing import Any

from perdure.actors.registry import Registry


def document_schema(registry: Registry, patch: bool) -> dict[str, Any]:
    raise NotImplementedError
