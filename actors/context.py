"""What a body can do durably. `Context` is for async actions and `SyncContext` for sync ones."""

import contextvars
import inspect
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any, TypeVar, cast, overload

from perdure.actors import waits
from perdure.actors.action import ContextBase, name_of
from perdure.actors.conversion import Codec
from perdure.actors.lease import command_marks, files_of
from perdure.actors.recorder import Call, Recorder
from perdure.actors.workspace import Workspace
from perdure.graph.errors import UsageError
from perdure.graph.facts import BODY

T = TypeVar("T")

_within: contextvars.ContextVar[Call | None] = contextvars.ContextVar("perdure_call", default=None)


class _Shared(ContextBase):
    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._attempt = recorder, recorder.attempt
        self.run_id = self._attempt.live.id
        self.node_id = self._attempt.node
        self.attempt = self._attempt.number

    @property
    def workspace(self) -> Workspace:
        """The run's folder or, during a rollback, the branch of it on which this node works."""
        attempt = self._attempt
        if attempt.created.workspace is None:
            raise UsageError("this run has no workspace; pass workspace= when you start it")
        path = Path(attempt.created.workspace)
        if attempt.branch is not None:
            path = files_of(attempt.created, attempt.scheduler.store.backend, attempt.branch).root
        return Workspace(path, attempt.lease.lock) if attempt.lease else Workspace(path, None, self._marks)

    def _outer(self) -> Call | None:
        """The call that this one is made within. One of another body, as around a nested runtime, is none."""
        call = _within.get()
        return call if call is not None and call.recorder is self._recorder else None

    def _marks(self) -> list[Path]:
        """Without the workspace's lock, a command holds one for each effect that it is a part of."""
        attempt, within = self._attempt, self._outer()
        keys = [call.key for call in within.outward() if call.is_effect] if within else []
        keys += [BODY] if attempt.action.effect else []
        return [command_marks(attempt.created, attempt.node, key) for key in keys]

    def emit(self, chunk: Any) -> None:
        """Stream a value to the readers of `run.events`. Any thread may call it."""
        self._recorder.emit(chunk)

    def idempotency_key(self, key: str) -> str:
        """A key for an outside service: the same in every attempt, and new once a patch asks for a repeat."""
        return self._recorder.digest(self._attempt.created.uid, self.node_id, self._attempt.salt, key)[:32]

    def _codec(self, function: Callable[..., Any], returns: Any) -> Codec:
        registry = self._recorder.registry
        if not callable(function):
            raise UsageError("pass the function and then its arguments, as in ctx.step(key, fetch, url)")
        return registry.result_codec(function) if returns is None else registry.codecs.of(returns)


class Context(_Shared):
    @overload
    async def step(
        self, key: str, function: Callable[..., Awaitable[T]], /, *arguments: Any, **keywords: Any
    ) -> T: ...
    @overload
    async def step(self, key: str, function: Callable[..., T], /, *arguments: Any, **keywords: Any) -> T: ...
    async def step(
        self, key: str, function: Callable[..., Any], /, *arguments: Any, returns: Any = None, **keywords: Any
    ) -> Any:
        """Call a function and record its result, so that a later attempt does not pay for it again."""
        recorder, codec = self._recorder, self._codec(function, returns)
        with recorder.calling(key, self._outer()) as call:
            if stored := await recorder.begin_step(
                call, recorder.digest(*recorder.dump(arguments, keywords))
            ):
                return await recorder.replay(call, stored, codec)
            try:
                value = await self._invoke(call, "step", name_of(function), function, arguments, keywords)
            except Exception:
                await waits.forfeit(recorder, call)
                raise
            return await recorder.finish_step(call, value, codec)

    @overload
    async def effect(
        self, key: str, tool: Callable[..., Awaitable[T]], /, *arguments: Any, **keywords: Any
    ) -> T: ...
    @overload
    async def effect(self, key: str, tool: Callable[..., T], /, *arguments: Any, **keywords: Any) -> T: ...
    async def effect(
        self, key: str, tool: Callable[..., Any], /, *arguments: Any, returns: Any = None, **keywords: Any
    ) -> Any:
        """Commit an intent, call the tool, commit a receipt. It is never silently called again."""
        recorder, codec = self._recorder, self._codec(tool, returns)
        known = recorder.registry.tool_for(tool)
        with recorder.calling(key, self._outer(), is_effect=True) as call:
            if receipt := await recorder.begin_effect(call, known, arguments, keywords):
                return await recorder.replay(call, receipt, codec)
            try:
                value = await self._invoke(call, "effect", known.name, tool, arguments, keywords)
            except Exception as error:
                await recorder.fail_effect(call, error)
                raise
            return await recorder.finish_effect(call, value, codec)

    async def _invoke(
        self, call: Call, role: str, name: str, function: Callable[..., Any], arguments: Any, keywords: Any
    ) -> Any:
        token = _within.set(call)
        try:
            return await self._attempt.calls.call(
                self._attempt.substituted(role, name, function), *arguments, **keywords
            )
        finally:
            _within.reset(token)

    async def ask(self, key: str, prompt: str, returns: Any = Any, *, timeout: float | None = None) -> Any:
        """Suspend until a person answers. Raises QuestionExpired after `timeout` seconds."""
        return await waits.ask(self._recorder, self._outer(), key, prompt, returns, timeout)

    async def sleep(self, key: str, seconds: float) -> None:
        """Suspend for a time that survives restarts."""
        await waits.sleep(self._recorder, self._outer(), key, seconds)

    async def child(self, key: str, graph: Any, input: Any = None, *, returns: Any = Any) -> Any:
        """Start a run and suspend until it ends. Returns its output, or raises RunFailed or RunCancelled."""
        return await waits.child(self._recorder, self._outer(), key, graph, input, returns)

    async def spend(self, /, **amounts: float) -> None:
        """Charge the run's budget, before the cost is incurred. Suspends if that would overrun it."""
        await waits.spend(self._recorder, self._outer(), amounts)


class SyncContext(_Shared):
    """The same calls, blocking. Functions run in the body's own thread."""

    def _in_loop(self, function: Callable[..., Any], *arguments: Any) -> Any:
        async def run() -> Any:
            result = function(*arguments)
            return await result if inspect.isawaitable(result) else result

        if self._recorder.in_loop:
            raise UsageError("a SyncContext would block the event loop here; call it from the body's thread")
        return self._attempt.scheduler.world.in_loop(run)

    def _invoke(
        self, call: Call, role: str, name: str, function: Callable[..., T], arguments: Any, keywords: Any
    ) -> Any:
        token = _within.set(call)
        try:
            result = self._attempt.substituted(role, name, function)(*arguments, **keywords)
            return self._in_loop(lambda: result) if inspect.isawaitable(result) else result
        finally:
            _within.reset(token)

    def step(
        self, key: str, function: Callable[..., T], /, *arguments: Any, returns: Any = None, **keywords: Any
    ) -> T:
        recorder, codec = self._recorder, self._codec(function, returns)
        digest = recorder.digest(*recorder.dump(arguments, keywords))
        call = self._in_loop(recorder.begin, key, self._outer())
        try:
            if stored := self._in_loop(recorder.begin_step, call, digest):
                return cast(T, self._in_loop(recorder.replay, call, stored, codec))
            try:
                value = self._invoke(call, "step", name_of(function), function, arguments, keywords)
            except Exception:
                self._in_loop(waits.forfeit, recorder, call)
                raise
            return cast(T, self._in_loop(recorder.finish_step, call, value, codec))
        finally:
            self._in_loop(recorder.end, call)

    def effect(
        self, key: str, tool: Callable[..., T], /, *arguments: Any, returns: Any = None, **keywords: Any
    ) -> T:
        recorder, codec = self._recorder, self._codec(tool, returns)
        known = recorder.registry.tool_for(tool)
        call = self._in_loop(recorder.begin, key, self._outer(), True)
        try:
            if receipt := self._in_loop(recorder.begin_effect, call, known, arguments, keywords):
                return cast(T, self._in_loop(recorder.replay, call, receipt, codec))
            try:
                value = self._invoke(call, "effect", known.name, tool, arguments, keywords)
            except Exception as error:
                self._in_loop(recorder.fail_effect, call, error)
                raise
            return cast(T, self._in_loop(recorder.finish_effect, call, value, codec))
        finally:
            self._in_loop(recorder.end, call)

    def ask(self, key: str, prompt: str, returns: Any = Any, *, timeout: float | None = None) -> Any:
        return self._in_loop(waits.ask, self._recorder, self._outer(), key, prompt, returns, timeout)

    def sleep(self, key: str, seconds: float) -> None:
        self._in_loop(waits.sleep, self._recorder, self._outer(), key, seconds)

    def child(self, key: str, graph: Any, input: Any = None, *, returns: Any = Any) -> Any:
        return self._in_loop(waits.child, self._recorder, self._outer(), key, graph, input, returns)

    def spend(self, /, **amounts: float) -> None:
        self._in_loop(waits.spend, self._recorder, self._outer(), amounts)
