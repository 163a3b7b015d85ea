"""An attempt: one entry into a body. It stands outside the run's supervisor, so no crash there stops it."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import anyio

from perdure.actors import outcomes
from perdure.actors.action import Action
from perdure.actors.arguments import Unfit
from perdure.actors.calls import Calls, lone
from perdure.actors.context import Context, SyncContext
from perdure.actors.executors import WorkerLost
from perdure.actors.lease import Lease
from perdure.actors.live import Displaced, LiveRun
from perdure.actors.outcomes import Outcome, Stop
from perdure.actors.recorder import Recorder
from perdure.actors.slots import Lane
from perdure.graph import facts as f
from perdure.graph import scheduling
from perdure.graph.errors import BadValue, quote
from perdure.graph.fold import record
from perdure.graph.inputs import Bound, large_values
from perdure.graph.state import Node, State
from perdure.graph.values import Blobs, Ref, describe, encode, refer
from perdure.supervisor.native import cancel_pending, shake_off_cancel


class Attempt:
    """It keeps its outcome, and offers it to each run actor in turn, until one has saved it."""

    outcome: Outcome | None = None
    recorder: Recorder | None = None
    lease: Lease | None = None
    started = stopped = acknowledged = cancelled = dropped = False
    _returned: tuple[Any, ...] = ()  # by its thread, in case nobody waits for that any more
    _handed_to: State | None = None
    _scope: anyio.CancelScope | None = None

    def __init__(self, live: LiveRun, state: State, node: Node, inputs: dict[str, Bound], lane: Lane) -> None:
        self.live, self.scheduler, self.created = live, live.scheduler, state.created
        self.node, self.claim, self.number, self.revision = node.id, node.claim, node.attempt, state.revision
        self.action: Action[..., Any] = self.scheduler.registry.actions[node.definition.action]
        self.began, self.writes, self.for_each = node.revision, node.writes, node.definition.for_each
        self.signature = node.spec.signature
        self.records = dict(node.work.records) if node.work else None
        self.salt = state.salts.get(node.id, 0)
        self.branch = scheduling.branch_of(state, node) if state.branch else None
        self.calls = Calls(self.scheduler.world)
        self._inputs, self._lane = inputs, lane

    # What the run actor does with it

    def start(self) -> None:
        """Only once the claim has committed."""
        if not self.started and not self.dropped:
            self.started = True
            self.scheduler.system.submit(self._run)

    def cancel(self) -> None:
        self.cancelled = True
        if self._scope is not None:
            self._scope.cancel()

    def drop(self) -> None:
        """Cancel it, and want no outcome."""
        self.dropped = self.acknowledged = True
        self.cancel()
        if not self.started:
            self.stopped = True
        self._tidy()

    def follow(self, state: State) -> None:
        """Catch up with a state that has been rebuilt from committed facts."""
        if state.running(self.node, self.claim) is not None:
            self.start()
        elif self.started:
            self.cancel()
        else:
            self.drop()

    def hand_in(self, state: State) -> bool:
        """Record what is new. Returns whether that includes the outcome."""
        if self.acknowledged or self._handed_to is state:
            return False
        if self.recorder is not None:
            self.recorder.hand_in_chunks(state)
        if self.outcome is None:
            return False
        self._handed_to = state
        outcomes.conclude(self, self.outcome, state)
        return True

    def concluded(self, state: State) -> bool:
        return self.acknowledged or self._handed_to is state

    def acknowledge(self) -> None:
        self.acknowledged = True
        self._tidy()

    def free_slots(self) -> None:
        # A writer keeps its slots until its ending is saved, so that the next one finds the workspace free.
        if self._lane and self.stopped and (self.acknowledged or not self.writes):
            if self.lease is not None:
                self.lease.close()
            lane, self._lane = self._lane, ()
            for slots in lane:
                slots.release()

    def _tidy(self) -> None:
        if self.acknowledged or self.live.address is None:
            self.free_slots()
            if self.stopped and self.acknowledged:
                self.scheduler.retire(self)

    # The body

    async def _run(self, scope: anyio.CancelScope) -> bool:
        self._scope = scope
        try:
            with self.scheduler.metrics.span(self):
                self.outcome = await self._outcome()
        except KeyboardInterrupt:
            self.outcome = Outcome(interrupted="shutdown")
            raise
        finally:
            self._scope = None
            if not scope.cancel_called and cancel_pending():
                await shake_off_cancel()
            if self.lease is not None or self.calls.threads or (self.recorder and self.recorder.busy):
                await self._wind_down()
            self.stopped = True
            self._tidy()
            self.live.report(self)
        return True

    async def _outcome(self) -> Outcome:
        try:
            if self.cancelled:
                raise Displaced
            outcome = await self._enter()
        except KeyboardInterrupt:
            raise
        except Stop as stop:
            outcome = stop.outcome
        except BaseException as error:
            cause = lone(error)
            if isinstance(cause, WorkerLost):
                outcome = Outcome(interrupted="crash")
            elif self.cancelled:
                outcome = Outcome(interrupted="shutdown")
            else:
                outcome = outcomes.failure(self.action, cause)
        return self.recorder.close(outcome) if self.recorder is not None else outcome

    async def _wind_down(self) -> None:
        """Threads and stray tasks can outlive a timeout. The slots wait for them; the outcome does not."""
        outcome, self.outcome = self.outcome, None
        lingering = bool(self.calls.threads or (self.recorder and self.recorder.busy))
        with contextlib.suppress(Displaced), self.scheduler.shielded():
            if self.lease is not None and outcome is not None and not lingering and not self.dropped:
                outcome.checkpoint = await self.lease.checkpoint("after")
            self.outcome = outcome
            if lingering:
                self.live.report(self)
                if self.recorder is not None:
                    await self.recorder.quiet()
                await self.calls.joined()
                for value in self._returned:
                    await self._hand_in_late(self._succeed(value), outcome)

    async def _hand_in_late(self, late: Outcome, timely: Outcome | None) -> None:
        """What a thread returned after all: history, and the receipt of a body that is one effect."""

        def decide(state: State) -> None:
            self.hand_in(state)
            outcomes.conclude(self, late, state)

        late.body_effect = timely.body_effect if timely else None
        await self.live.request(decide)
        self.acknowledged = True

    async def _enter(self) -> Outcome:
        action, scheduler = self.action, self.scheduler
        large = large_values(*self._inputs.values())
        blobs = await scheduler.store.blobs(large, float("inf")) if large else {}
        if self.for_each is not None:
            return self._map(self.for_each, blobs)
        values = {name: self._read(name, blobs, action.accepts) for name in self._inputs}
        signature = action.signature
        if signature.context is not None or action.effect:
            self.recorder = Recorder(self)
        digest = self.recorder.digest(values) if self.recorder and action.effect else ""
        arguments = self._typed(values)
        if self.writes and self.created.workspace is not None:
            self.lease = Lease(self)
            await self.lease.enter()
        if self.recorder is not None:
            if action.effect and (receipt := await self.recorder.begin_body(digest)) is not None:
                return Outcome(result=receipt)
            if signature.context is not None:
                arguments[signature.context] = (Context if action.is_async else SyncContext)(self.recorder)
        if action.timeout is None:
            return self._succeed(await self._call(arguments))
        with anyio.move_on_after(action.timeout):
            return self._succeed(await self._call(arguments))
        return outcomes.timeout(action)

    async def _call(self, arguments: dict[str, Any]) -> Any:
        action, recorder = self.action, self.recorder
        function = self.substituted("body", action.name, action.function)
        try:
            if action.executor in ("process", "ray") and function is action.function:
                return await self.scheduler.executors.run(action, arguments)
            if action.is_async:
                return await function(**arguments)
            return await self.calls.call(self._keeping, function, arguments)
        finally:
            if recorder is not None and recorder.busy:
                await recorder.quiet()  # as when one task of an asyncio.gather raised, and the others ran on

    def _keeping(self, function: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        self._returned = (function(**arguments),)
        return self._returned[0]

    def substituted(self, role: str, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        substitute = self.scheduler.world.substitute
        return function if substitute is None else substitute(role, name, self.live.id, self.node, function)

    def _read(self, name: str, blobs: Blobs, accepts: dict[str, tuple[int, ...]]) -> Any:
        try:
            return self.scheduler.reader.read(name, self._inputs[name], blobs, accepts)
        except Unfit as unfit:
            raise Stop(Outcome(unfit=str(unfit))) from None
        except BadValue as error:
            raise Stop(self._bad_input(f"input {quote(name)}: {error}")) from None

    def _typed(self, values: dict[str, Any]) -> dict[str, Any]:
        signature = self.action.signature
        try:
            for name, value in values.items():
                codec = signature.codecs.get(name, signature.others)
                if codec is None:
                    raise BadValue(name, "the action has no such parameter")
                values[name] = codec.load(value, name)
            for name in signature.required if not values.keys() >= signature.required.keys() else ():
                if signature.required[name] and name not in values:
                    raise BadValue(name, "the action needs this input")
        except BadValue as error:
            if self.signature in ("", self.scheduler.registry.specs[self.action.name].signature):
                raise Stop(self._bad_input(f"input {error}")) from None
            raise Stop(
                Outcome(unfit=f"the signature of {quote(self.action.name)} has changed; input {error}")
            ) from None
        return values

    def _bad_input(self, message: str) -> Outcome:
        self.scheduler.counts["refused_for_input"] += 1
        return Outcome(reason="bad_input", error=f.Error("BadValue", message))

    def _succeed(self, value: Any, dump: Callable[[Any, str], Any] | None = None) -> Outcome:
        outcome = Outcome(returned=True)
        try:
            outcome.result = self.store(
                (dump or self.action.signature.result.dump)(value, "result"), outcome.blobs
            )
        except BadValue as error:
            outcome.reason, outcome.error = "bad_result", f.Error("BadValue", str(error))
        return outcome

    def store(self, value: Any, blobs: Blobs, path: str = "result") -> Ref:
        return refer(encode(value, self.scheduler.limits, path), blobs)

    def _map(self, parameter: str, blobs: Blobs) -> Outcome:
        """A map's own two entries call no body: one lists its items, and one gathers their results."""
        if "" in self._inputs:
            return self._succeed(
                self._read("", blobs, {"": (self.action.result_version,)}), lambda value, _: value
            )
        items = self._read(parameter, blobs, self.action.accepts)
        if not isinstance(items, list):
            return self._bad_input(f"for_each needs a list, got {describe(items)}")
        outcome = Outcome()
        outcome.items = [self.store(item, outcome.blobs) for item in items[: self.scheduler.limits.nodes + 1]]
        return outcome

    def own(self, decide: Callable[[State, Node], Any], state: State, blobs: Blobs | None = None) -> Any:
        """Decide something in this attempt's name. Gives Displaced if its claim no longer stands."""
        node = state.running(self.node, self.claim)
        if node is None:
            return Displaced
        if self.recorder is not None:
            self.recorder.hand_in_chunks(state)
        head = state.head
        result = decide(state, node)
        if blobs and state.head != head:
            state.unsaved_blobs.update(blobs)
        return result

    async def request(self, decide: Callable[[State, Node], Any], blobs: Blobs | None = None) -> Any:
        result = await self.live.request(functools.partial(self.own, decide, blobs=blobs))
        if result is Displaced:
            self.cancel()
            raise Displaced
        return result

    async def write(self, fact: f.Fact) -> None:
        await self.request(lambda state, _: record(state, fact))
