"""The durable side of a context: what happens in the event loop before and after each call of a body."""

import contextlib
import copy
import math
import threading
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import anyio
import anyio.lowlevel
from msgspec import Struct

from perdure.actors.action import READ_ONLY, Tool
from perdure.actors.calls import error_of, raised_again
from perdure.actors.conversion import Codec
from perdure.actors.lease import outlive_commands
from perdure.actors.live import Displaced
from perdure.actors.outcomes import Outcome, Stop
from perdure.graph import facts as f
from perdure.graph import records
from perdure.graph.errors import BadValue, NotPerformed, UsageError, quote
from perdure.graph.fold import record
from perdure.graph.state import Effect, State
from perdure.graph.values import Blobs, Ref, canonical, decode, digest, encode

if TYPE_CHECKING:
    from perdure.actors.attempt import Attempt

CHUNK_SECONDS = 0.05
SIBLING_TURNS = 8  # of the event loop, for a body's other tasks to reach their next call


class Call(Struct, eq=False):
    """One use of the context, from its beginning until its record is saved."""

    recorder: "Recorder"
    key: str
    within: "Call | None"  # the step or effect whose function made this call
    is_effect: bool = False
    digest: str = ""
    effect: int = 0
    scope: anyio.CancelScope | None = None
    tree: str | None = None  # the workspace before a step
    spends: list[str] = []
    holds_denial: bool = False  # an effect within it was not performed, which says nothing of this one
    ended: bool = False

    def outward(self) -> Iterator["Call"]:
        call: Call | None = self
        while call is not None:
            yield call
            call = call.within


class Recorder:
    def __init__(self, attempt: "Attempt") -> None:
        self.attempt, self.scheduler = attempt, attempt.scheduler
        self.registry = attempt.scheduler.registry
        self.busy: dict[Call, None] = {}
        self.spends: Counter[bytes] = Counter()
        self._keys: set[str] = {f.BODY}
        self._begun = 0
        self._quiet: anyio.Event | None = None
        self._leaving: dict[Call, Outcome] = {}
        self._stop: Outcome | None = None
        self._closed = False
        self._body_effect: int | None = None
        self._holds_denial = False
        self._loop_thread = threading.get_ident()
        self._chunks: list[tuple[Ref, Blobs]] = []
        self._chunks_due = False

    @property
    def in_loop(self) -> bool:
        return threading.get_ident() == self._loop_thread

    # Calls in flight

    def begin(self, key: str | None, within: Call | None, is_effect: bool = False) -> Call:
        if self._closed or self.attempt.cancelled:
            raise Displaced if self._stop is None else Stop(self._stop)
        if key is not None:
            if not isinstance(key, str) or not 0 < len(key) <= 512 or not key.isprintable():
                raise UsageError(f"a key is printable text of 1 to 512 characters, not {quote(key)}")
            if key in self._keys:
                raise UsageError(f"the key {quote(key)} has been used in this body; give each call its own")
            known = self.attempt.records.get(key) if self.attempt.records else None
            if isinstance(known, Effect) and known.performed and not is_effect:
                raise UsageError(f"the key {quote(key)} belongs to an effect that this node has performed")
            self._keys.add(key)
        call = Call(self, key or "", within, is_effect)
        self.busy[call] = None
        self._begun += 1
        return call

    def end(self, call: Call) -> None:
        call.ended = True
        self._set_aside(call)

    def _set_aside(self, call: Call) -> None:
        self.busy.pop(call, None)
        if not self.busy and self._quiet is not None:
            self._quiet.set()
            self._quiet = None

    @contextlib.contextmanager
    def calling(self, key: str | None, within: Call | None, is_effect: bool = False) -> Iterator[Call]:
        call = self.begin(key, within, is_effect)
        try:
            # Its own scope, since a bare asyncio task is not cancelled together with the body.
            with anyio.CancelScope() as call.scope:
                yield call
            if call.scope.cancelled_caught:
                raise Displaced
        finally:
            self.end(call)

    async def quiet(self) -> None:
        while self.busy:
            self._quiet = self._quiet or anyio.Event()
            await self._quiet.wait()

    def can_suspend(self, call: Call) -> bool:
        return not self.attempt.action.effect and not any(
            outer.is_effect for outer in call.outward() if outer is not call
        )

    async def stop(self, call: Call, outcome: Outcome) -> Stop:
        """Leave the body, once its other calls in flight have settled."""
        self._leaving[call] = outcome
        if outcome.suspended is None:
            self._stop = self._stop or outcome
        for outer in call.outward():
            self._set_aside(outer)
        try:
            begun = -1
            while begun != self._begun and not self._closed:
                await self.quiet()
                begun = self._begun
                for _ in range(SIBLING_TURNS):
                    await anyio.lowlevel.checkpoint()
        except BaseException:
            # The body has cancelled this wait, as when it races a question against a timer.
            del self._leaving[call]
            waiting = {outer for other in self._leaving for outer in other.outward()}
            if not self._closed:
                self.busy |= {
                    outer: None for outer in call.outward() if not outer.ended and outer not in waiting
                }
            raise
        if not self._closed:
            self._closed, self._stop = True, self._stop or _joined(list(self._leaving.values()))
        return Stop(self._stop or outcome)

    def close(self, outcome: Outcome) -> Outcome:
        """The outcome that counts. A body cannot turn a suspension into a result by catching it."""
        self._closed = True
        for call in self.busy:
            if call.scope is not None:
                call.scope.cancel()
        if self._stop is not None and not self.attempt.cancelled and outcome.reason != "timeout":
            outcome = self._stop
        outcome.body_effect = self._body_effect
        outcome.not_performed &= not self._holds_denial
        return outcome

    # Values

    def digest(self, *parts: Any) -> str:
        return digest(canonical(parts))

    def dump(self, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        dump = self.registry.dump_argument
        positional = [dump(value, f"argument {index + 1}") for index, value in enumerate(arguments)]
        named = {name: dump(value, name) for name, value in keywords.items()}
        encode([positional, named], self.scheduler.limits, "arguments")
        return positional, named

    async def load(self, ref: Ref, codec: Codec, blobs: Blobs | None = None) -> Any:
        if ref.text is None and not blobs:
            blobs = await self.scheduler.store.blobs([ref.digest], math.inf)
        return codec.load(decode(ref.text or (blobs or {})[ref.digest]), "result")

    async def replay(self, call: Call, ref: Ref, codec: Codec) -> Any:
        """What an earlier entry recorded. A value that does not fit today's type fails nothing."""
        try:
            return await self.load(ref, codec)
        except BadValue as error:
            known = (self.attempt.records or {}).get(call.key)
            if isinstance(known, Effect) and known.by == "person":
                refused = f.Settled(known.node, known.key, known.id, f.OPEN, "retry", error=error_of(error))
                await self.attempt.write(refused)
                raise await self.stop(call, Outcome(interrupted="effect")) from None
            unfit = f"what it recorded under {quote(call.key)} no longer fits; {error}"
            raise await self.stop(call, Outcome(unfit=unfit)) from None

    # Steps

    async def begin_step(self, call: Call, digest: str) -> Ref | None:
        call.digest = digest
        stored = records.stored_step((self.attempt.records or {}).get(call.key), digest)
        if stored is None:
            call.tree = await self._tree("step")
        return stored

    async def finish_step(self, call: Call, value: Any, codec: Codec) -> Any:
        attempt = self.attempt
        if self._closed and self._stop is not None:  # its function caught the suspension
            raise Stop(self._stop)
        blobs: Blobs = {}
        ref = attempt.store(codec.dump(value, "result"), blobs)
        fact = f.Stepped(attempt.node, attempt.claim, attempt.number, call.key, call.digest, ref)
        with self.scheduler.shielded():  # it has been paid for
            if attempt.lease is not None:
                fact.files = call.tree is None or call.tree != await self._tree("step")
            await attempt.request(lambda state, node: records.step(state, node, fact), blobs)
        return await self.load(ref, codec, blobs)

    # Effects

    def intent(self, key: str, digest: str, tool: str) -> f.Intended:
        attempt = self.attempt
        return f.Intended(attempt.node, attempt.claim, attempt.number, key, digest, tool)

    async def intend(self, call: Call, intent: f.Intended, blobs: Blobs | None = None) -> Effect:
        """Commit an intent. The effect comes back open only if the caller is to perform it now."""
        attempt = self.attempt
        if attempt.lease is None and intent.key in (attempt.records or ()):
            await outlive_commands(attempt.created, attempt.node, intent.key)
        with self.scheduler.shielded():
            effect: Effect = await attempt.request(
                lambda state, node: copy.copy(records.intend(state, node, intent)), blobs
            )
        call.effect = effect.id
        if effect.status != f.OPEN or effect.child is not None:
            return effect
        if effect.changed:
            raise await self.stop(call, Outcome(interrupted="effect"))
        if attempt.cancelled or self._closed or anyio.current_effective_deadline() == -math.inf:
            await self.settle(f.Settled(attempt.node, call.key, effect.id, f.VOID, "cancel"), {})
            await anyio.lowlevel.checkpoint()
            raise Displaced
        return effect

    async def begin_body(self, digest: str) -> Ref | None:
        """For a body that is one effect: commit its intent, or find its receipt."""
        name, lease = self.attempt.action.name, self.attempt.lease
        intent = self.intent(f.BODY, self.digest(name, digest), name)
        intent.tree = lease.before if lease else None
        effect = await self.intend(Call(self, f.BODY, None), intent)
        self._body_effect = effect.id if effect.status == f.OPEN else None
        return effect.result

    async def begin_effect(
        self, call: Call, tool: Tool, arguments: Sequence[Any], keywords: Mapping[str, Any]
    ) -> Ref | None:
        attempt = self.attempt
        if attempt.action.kind in READ_ONLY:
            raise UsageError(f"a {attempt.action.kind} action is read-only, so it cannot call ctx.effect")
        positional, named = self.dump(arguments, keywords)
        blobs: Blobs = {}
        intent = self.intent(call.key, self.digest(tool.name, positional, named), tool.name)
        intent.arguments = [attempt.store(value, blobs) for value in positional]
        intent.keywords = {name: attempt.store(value, blobs) for name, value in named.items()}
        intent.idempotent, intent.undoable = tool.idempotent, tool.undo is not None
        intent.reconcilable = tool.reconcile is not None
        known = (attempt.records or {}).get(call.key)
        if not (isinstance(known, Effect) and known.status == f.DONE):
            intent.tree = await self._tree("effect")
        effect = await self.intend(call, intent, blobs)
        if effect.status not in (f.OPEN, f.DONE):
            self._note_denial(call, effect.status)
            raise raised_again(effect.error) if effect.error else NotPerformed("the effect was not performed")
        return effect.result

    async def finish_effect(self, call: Call, value: Any, codec: Codec) -> Any:
        blobs: Blobs = {}
        try:
            if value is NotPerformed or isinstance(value, NotPerformed):
                raise value
            ref = self.attempt.store(codec.dump(value, "result"), blobs)
        except Exception as error:
            await self.fail_effect(call, error)
            raise
        await self.settle(f.Settled(self.attempt.node, call.key, call.effect, f.DONE, result=ref), blobs)
        return await self.load(ref, codec, blobs)

    async def fail_effect(self, call: Call, error: Exception) -> None:
        status = f.VOID if isinstance(error, NotPerformed) and not call.holds_denial else f.RAISED
        self._note_denial(call, status)
        await self.settle(
            f.Settled(self.attempt.node, call.key, call.effect, status, error=error_of(error)), {}
        )

    def _note_denial(self, call: Call, status: str) -> None:
        if status == f.VOID:
            self._holds_denial = True
            for outer in call.outward():
                outer.holds_denial = True

    async def settle(self, receipt: f.Settled, blobs: Blobs) -> None:
        def decide(state: State) -> None:
            head = state.head
            records.settle(state, receipt, self.attempt.claim)
            state.unsaved_blobs.update(blobs if state.head != head else {})

        with self.scheduler.shielded():
            receipt.tree = await self._tree("receipt")
            await self.attempt.live.request(decide)

    async def _tree(self, label: str) -> str | None:
        """Checkpoints on both sides of a step or an effect tell which files it changed."""
        checkpoint = await self.attempt.lease.checkpoint(label) if self.attempt.lease else None
        if checkpoint is not None and checkpoint.error is not None:
            with contextlib.suppress(Displaced):
                await self.attempt.write(checkpoint)
        return checkpoint.tree if checkpoint else None

    # Chunks

    def emit(self, chunk: Any) -> None:
        """From any thread. Chunks ride with the next commit, or else share one every little while."""
        if self._closed:
            return
        blobs: Blobs = {}
        self._chunks.append(
            (self.attempt.store(self.registry.dump_argument(chunk, "chunk"), blobs, "chunk"), blobs)
        )
        if not self._chunks_due:
            self._chunks_due = True
            self._await_chunks() if self.in_loop else self.scheduler.world.soon(self._await_chunks)

    def _await_chunks(self) -> None:
        self.scheduler.system.call_later(CHUNK_SECONDS, self._announce_chunks)

    def _announce_chunks(self) -> None:
        self._chunks_due = False
        self.attempt.live.report(self.attempt)

    def hand_in_chunks(self, state: State) -> None:
        attempt = self.attempt
        node = state.running(attempt.node, attempt.claim) if self._chunks else None
        for ref, blobs in self._chunks[node.open_work().chunks :] if node else ():
            record(state, f.Chunk(attempt.node, attempt.claim, attempt.number, ref))
            state.unsaved_blobs.update(blobs)


def _joined(outcomes: list[Outcome]) -> Outcome:
    """One suspension for all the waits of a body. An overrun comes first, since only `resume` lifts it."""
    waits = [outcome.suspended for outcome in outcomes if outcome.suspended is not None]
    if overrun := next((wait for wait in waits if wait.reason), None):
        return Outcome(suspended=overrun)
    waits[0].keys = [key for wait in waits for key in wait.keys]
    return Outcome(suspended=waits[0])
