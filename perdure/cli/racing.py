"""Waiting for whichever comes first."""

from collections.abc import Awaitable, Callable

import anyio


async def first(*waits: Callable[[], Awaitable[object]]) -> None:
    """Until one of them returns or raises. Its error comes out as it is, not in a group."""
    errors = []

    async def race(wait: Callable[[], Awaitable[object]]) -> None:
        try:
            await wait()
        except Exception as error:
            errors.append(error)
        group.cancel_scope.cancel()

    async with anyio.create_task_group() as group:
        for wait in waits:
            group.start_soon(race, wait)
    if errors:
        raise errors[0]
