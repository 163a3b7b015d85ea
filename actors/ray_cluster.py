"""The Ray executor: each body is one task on the cluster that the host has connected to."""

import concurrent.futures
import math
from typing import Any

import anyio
import anyio.to_thread
import ray
from ray import exceptions

from perdure.actors.executors import WorkerLost
from perdure.actors.shipping import perform
from perdure.actors.world import World
from perdure.graph.errors import NotPerformed, UsageError

LOSSES = (
    exceptions.WorkerCrashedError,
    exceptions.NodeDiedError,
    exceptions.LocalRayletDiedError,
    exceptions.OutOfMemoryError,
    exceptions.ObjectLostError,
    exceptions.TaskCancelledError,  # by someone else
)
POLL_SECONDS = 0.25


class Cluster:
    """Each call to Ray follows a look at `is_initialized`: with no connection, Ray would start a cluster."""

    def __init__(self, world: World) -> None:
        if not ray.is_initialized():
            raise UsageError(
                "but Ray is not connected; call ray.init(address=...) before opening the runtime"
            )
        self._world, self._closed = world, False
        self._task = ray.remote(max_retries=0, retry_exceptions=False)(perform)
        self._threads = anyio.CapacityLimiter(math.inf)

    async def call(self, data: bytes) -> bytes:
        # Not abandoned on cancellation, or there would be a task with nobody to stop it.
        reference, future = await anyio.to_thread.run_sync(self._submit, data, limiter=self._threads)
        try:
            await self._world.in_thread(lambda: self._wait(future))
        finally:
            if not future.done():
                with anyio.CancelScope(shield=True):
                    await anyio.to_thread.run_sync(self._stop, reference, future, limiter=self._threads)
        error = future.exception() if future.done() else WorkerLost()
        if isinstance(error, (WorkerLost, *LOSSES)):
            raise WorkerLost
        return future.result()

    def _submit(self, data: bytes) -> tuple[Any, concurrent.futures.Future[bytes]]:
        if not ray.is_initialized():
            raise NotPerformed("Ray has been disconnected; close the runtime before calling ray.shutdown()")
        reference = self._task.remote(data)
        return reference, reference.future()

    def _wait(self, future: concurrent.futures.Future[bytes]) -> None:
        while not future.done() and ray.is_initialized() and not self._closed:
            concurrent.futures.wait([future], POLL_SECONDS)

    def _stop(self, reference: Any, future: concurrent.futures.Future[bytes]) -> None:
        """Without `force` a body could catch the interrupt. The future ends once its worker has gone."""
        if ray.is_initialized():
            ray.cancel(reference, force=True)
            self._wait(future)

    async def close(self) -> None:
        self._closed = True
