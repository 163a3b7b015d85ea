"""A Pydantic AI agent inside an action: its model calls are steps, and its tools are effects or steps."""

import contextlib
import contextvars
import dataclasses
import functools
from collections import Counter
from collections.abc import AsyncGenerator, Callable, Iterable
from typing import Any

from pydantic import TypeAdapter
from pydantic_ai import (
    ApprovalRequired,
    DeferredToolRequests,
    DeferredToolResults,
    ModelRetry,
    RunContext,
    ToolFailed,
    ToolReturn,
)
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.messages import (
    ModelMessage,
    ModelMessagesTypeAdapter,
    ModelResponse,
    tool_return_content_ta,
)
from pydantic_ai.models import CompletedStreamedResponse, Model, ModelRequestParameters, StreamedResponse
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.settings import ModelSettings
from pydantic_ai.toolsets import AbstractToolset, ToolsetTool, WrapperToolset

from perdure.actors.action import name_of
from perdure.actors.context import Context
from perdure.graph.values import canonical, digest

_RESPONSE = TypeAdapter(ModelResponse)
_TOOL_RETURN: TypeAdapter[ToolReturn[Any]] = TypeAdapter(ToolReturn)
_VOLATILE = ("timestamp", "tool_call_id")  # made afresh each time that the body is entered
_MARK = "(pydantic_ai)"  # the key of a stored tool outcome that is more than a plain value

# An agent inside a tool is not run again once the tool is recorded, so its calls are numbered apart.
_within: contextvars.ContextVar[str] = contextvars.ContextVar("perdure_tool", default="")


class Durable(AbstractCapability[Any]):
    """Use it as `await agent.run(prompt, capabilities=[Durable(ctx)])`, one for each entry of a body.

    Every tool is an effect unless `reads` has it or its name. `writes` lists plain functions whose
    `@app.tool` declaration is to apply; they are called directly, with the model's validated arguments.
    """

    def __init__(
        self,
        ctx: Context,
        *,
        reads: Iterable[str | Callable[..., Any]] = (),
        writes: Iterable[Callable[..., Any]] = (),
    ) -> None:
        super().__init__()
        self._context = ctx
        reads = [reads] if isinstance(reads, str) else reads
        self._reads = {tool if isinstance(tool, str) else name_of(tool) for tool in reads}
        self._writes = {name_of(tool): tool for tool in writes}
        self._uses: Counter[str] = Counter()

    def get_wrapper_model(self, model: Model) -> Model:
        return _Model(model, self)

    def get_wrapper_toolset(self, toolset: AbstractToolset[Any]) -> AbstractToolset[Any]:
        return _Toolset(toolset, self)

    async def handle_deferred_tool_calls(
        self, ctx: RunContext[Any], *, requests: DeferredToolRequests
    ) -> DeferredToolResults | None:
        """A call that needs approval becomes a question."""
        results = DeferredToolResults()
        for call in requests.approvals:
            arguments = requests.validated_args.get(call.tool_call_id) or call.args_as_dict()
            prompt = f"Allow {call.tool_name} with {canonical(arguments).decode()}?"
            key = self._key(f"allow {call.tool_name}")
            results.approvals[call.tool_call_id] = await self._context.ask(key, prompt, bool)
        return results if results.approvals else None

    def _key(self, name: str, *content: Any) -> str:
        """Calls that differ in content get different keys, so their order does not matter."""
        name = f"{name} {digest(canonical(content))[:16]}" if content else name
        name = _within.get() + name
        self._uses[name] += 1
        return f"{name} #{self._uses[name]}"

    async def _call_tool(self, name: str, arguments: dict[str, Any], call: Callable[[], Any]) -> Any:
        # An effect's key leaves out its arguments. If a changed prompt makes the model word its first mail
        # differently, the node must stop for a person, not send a second one.
        if name in self._writes:
            return await self._context.effect(self._key(name), self._writes[name], **arguments)
        named = _plain(arguments)
        key = self._key(name, named) if name in self._reads else self._key(name)

        async def recorded(**_: Any) -> Any:
            token = _within.set(f"{key} / ")
            try:
                value = await call()
            except (ModelRetry, ToolFailed) as error:
                return {_MARK: "retry" if isinstance(error, ModelRetry) else "failed", "value": error.message}
            except ApprovalRequired:
                return {_MARK: "approval"}
            finally:
                _within.reset(token)
            if isinstance(value, ToolReturn):
                return {_MARK: "rich", "value": _TOOL_RETURN.dump_python(value, mode="json", by_alias=True)}
            plain = _plain(value)
            return {_MARK: "plain", "value": plain} if isinstance(plain, dict) and _MARK in plain else plain

        recorded.__name__ = name
        if name in self._reads:
            return _replay(await self._context.step(key, recorded))
        # `returns` is a parameter of ctx.effect itself.
        named = {"arguments": named} if "returns" in named else named
        return _replay(await self._context.effect(key, recorded, **named))


def _plain(value: Any) -> Any:
    return tool_return_content_ta.dump_python(value, mode="json", by_alias=True)


def _replay(stored: Any) -> Any:
    kind = stored.get(_MARK) if isinstance(stored, dict) else None
    if kind in ("retry", "failed"):
        raise (ModelRetry if kind == "retry" else ToolFailed)(stored["value"])
    if kind == "approval":
        raise ApprovalRequired
    if kind == "rich":
        return _TOOL_RETURN.validate_json(canonical(stored["value"]))
    return tool_return_content_ta.validate_python(stored["value"] if kind else stored)


def _conversation(messages: list[ModelMessage]) -> list[Any]:
    """What the model is told, less what changes by itself."""
    return [
        [
            message.get("instructions"),
            [{name: part[name] for name in part if name not in _VOLATILE} for part in message["parts"]],
        ]
        for message in ModelMessagesTypeAdapter.dump_python(messages, mode="json")
    ]


class _Model(WrapperModel):
    def __init__(self, wrapped: Model, durable: Durable) -> None:
        super().__init__(wrapped)
        self._durable = durable

    async def _step(self, messages: list[ModelMessage], request: Callable[[], Any]) -> ModelResponse:
        async def model() -> str:  # as text, which keeps the order of a tool call's arguments
            return _RESPONSE.dump_json(await request()).decode()

        key = self._durable._key("model", self.model_name, _conversation(messages))
        return _RESPONSE.validate_json(await self._durable._context.step(key, model))

    async def request(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> ModelResponse:
        request = functools.partial(self.wrapped.request, messages, model_settings, model_request_parameters)
        return await self._step(messages, request)

    @contextlib.asynccontextmanager
    async def request_stream(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
        run_context: RunContext[Any] | None = None,
    ) -> AsyncGenerator[StreamedResponse]:
        """The stream is passed on only once it is recorded: nothing may act on half a response."""

        async def drain() -> ModelResponse:
            async with self.wrapped.request_stream(
                messages, model_settings, model_request_parameters, run_context
            ) as stream:
                async for _ in stream:
                    pass
            return stream.get()

        response = await self._step(messages, drain)
        yield CompletedStreamedResponse(
            response, model_request_parameters=model_request_parameters, replay_events=True
        )


@dataclasses.dataclass
class _Toolset(WrapperToolset[Any]):
    durable: Durable

    async def get_tools(self, ctx: RunContext[Any]) -> dict[str, ToolsetTool[Any]]:
        """Effects run one at a time, so that they are numbered alike in every entry of the body."""
        return {
            name: tool
            if name in self.durable._reads
            else dataclasses.replace(tool, tool_def=dataclasses.replace(tool.tool_def, sequential=True))
            for name, tool in (await self.wrapped.get_tools(ctx)).items()
        }

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        call = functools.partial(self.wrapped.call_tool, name, tool_args, ctx, tool)
        return await self.durable._call_tool(name, tool_args, call)
