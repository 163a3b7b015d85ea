"""A Run: the handle through which a caller watches and commands one run."""

import contextlib
import logging
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import anyio

from perdure.actors import family
from perdure.actors.engine import Engine
from perdure.actors.waits import check_amounts
from perdure.audit import Audit, audit
from perdure.events import Events
from perdure.graph import commands, explain, patches, repair
from perdure.graph.errors import BadValue, Frozen, NotFound, NotPerformed, TooLate, quote
from perdure.graph.facts import Commanded
from perdure.graph.fold import record
from perdure.graph.plan import Document, plan_document
from perdure.graph.progress import Header
from perdure.graph.state import State, Wait
from perdure.graph.states import RUN_ENDED, RunState
from perdure.graph.validation import encode_document
from perdure.graph.values import Blobs, Ref, decode, encode, join, refer
from perdure.snapshot import Snapshot, capture, complete
from perdure.store import history

logger = logging.getLogger("perdure.run")

T = TypeVar("T")


class Run:
    """A command returns once it is durable, and raises TooLate if another outcome committed first."""

    def __init__(self, engine: Engine, id: str) -> None:
        self._engine, self.id = engine, id

    def __repr__(self) -> str:
        return f"Run({self.id!r})"

    # Watching

    async def result(self) -> Any:
        """Wait for the run to end, through WAITING too, and return its output."""

        def ended(header: Header) -> bool:
            if header.state is RunState.WAITING and header.outcome is not None:
                logger.warning(
                    "run %r is WAITING: %s", self.id, header.outcome.message, extra={"run": self.id}
                )
            return header.state in RUN_ENDED

        return await self._engine.output(self.id, await self._engine.until(self.id, ended), typed=True)

    async def wait(self) -> Snapshot:
        """A snapshot, once the run is not RUNNING."""
        while True:
            await self._engine.until(self.id, lambda header: header.state is not RunState.RUNNING)
            if (now := await self.snapshot()).state is not RunState.RUNNING:
                return now

    async def snapshot(self, *, revision: int | None = None, results: bool = True) -> Snapshot:
        """The run now or, given an older `revision`, as it was when that one was replaced."""
        taken, lacking = await self._view(lambda state: capture(state, results), revision)
        complete(taken, lacking, await self._engine.store.blobs(set(lacking.values())))
        return taken

    async def graph(self, *, revision: int | None = None) -> Document:
        """The graph document of the active revision, or of an older one."""
        return plan_document(await self._view(repair.current_plan, revision))

    def events(self, after: int = 0, *, follow: bool = True) -> Events:
        """Facts and chunks after a cursor, until the run ends; without `follow`, those stored so far."""
        return Events(self._engine, self.id, after, follow)

    async def why(self, node: str) -> str:
        return await self._view(lambda state: explain.why(state, node))

    async def audit(self, node: str) -> Audit:
        return await audit(self._engine, self.id, node)

    async def proposal(self) -> Document | None:
        """The repairer's patch that waits for a person, if there is one, set to the active revision."""

        def look(state: State) -> tuple[Ref, Document] | None:
            for hold in state.holds.values():
                if hold.proposal and hold.proposal.needs_person and hold.proposal.patch:
                    return hold.proposal.patch, {
                        "base_revision": state.revision,
                        "expected_generation": state.generation,
                    }
            return None

        if (found := await self._view(look)) is None:
            return None
        ref, pair = found
        return {**decode(ref.text or (await self._engine.store.blobs([ref.digest]))[ref.digest]), **pair}

    async def _view(self, look: Callable[[State], T], revision: int | None = None) -> T:
        if revision is None:
            return await self._engine.view(self.id, look)
        return await self._engine.store.call(
            lambda backend: look(history.load_revision(backend, self.id, revision))
        )

    # Commands

    async def cancel(self) -> None:
        """Cancel the run and its child runs. This goes through even from a task that is being cancelled."""
        with anyio.CancelScope(shield=True):
            await self._command_family("cancel", commands.cancel, commands.cancel)

    async def resume(self, budget: Mapping[str, float] | None = None) -> None:
        """Go on after a spent restart budget, a merge conflict or an overrun. `budget` sets new limits."""
        limits = {} if budget is None else check_amounts(budget)
        if limits and (root := await self._view(lambda state: state.created.root)):
            await Run(self._engine, root).resume(limits)
        else:
            await self._command_family(
                "resume",
                lambda state: commands.resume(state, limits),
                lambda state: commands.resume(state, {}),
            )

    async def skip(self, node: str) -> None:
        await self._command("skip", lambda state: commands.skip(state, node))

    async def choose(self, node: str, parent: str) -> None:
        await self._command("choose", lambda state: commands.choose(state, node, parent))

    async def answer(self, question_id: str, value: Any) -> None:
        blobs: Blobs = {}
        ref = self._store(value, "answer", blobs)

        def check(question: Wait) -> None:
            import jsonschema

            errors = jsonschema.Draft202012Validator(question.schema).iter_errors(
                decode(ref.text or blobs[ref.digest])
            )
            if error := jsonschema.exceptions.best_match(errors):
                path = ".".join(map(str, error.absolute_path))
                raise BadValue(join("answer", path) if path else "answer", error.message[:500])

        now = self._engine.world.now()
        await self._command(
            "answer", lambda state: commands.answer(state, question_id, ref, now, check), blobs
        )

    async def resolve(
        self, node: str, how: str, *, result: Any = None, performed: Mapping[str, Any] | None = None
    ) -> None:
        """Settle a node that NEEDS_RECOVERY, or the open effects of one that has ended."""
        blobs: Blobs = {}
        kept = self._store(result, "result", blobs)
        said = {
            key: None
            if value is NotPerformed or isinstance(value, NotPerformed)
            else self._store(value, key, blobs)
            for key, value in (performed or {}).items()
        }

        def decide(state: State) -> None:
            self._check_types(state, node, None if result is None else kept, said, blobs)
            version = state.nodes[node].spec.result_version if node in state.nodes else 1
            commands.resolve(state, node, how, kept, version, said)

        await self._command("resolve", decide, blobs)

    async def patch(self, doc: Any, effects: str | None = None, dry_run: bool = False) -> patches.Change:
        data = encode_document(doc, self._engine.limits)
        return await self._change("patch", lambda _: data, effects, dry_run)

    async def rollback(self, node: str, effects: str | None = None, dry_run: bool = False) -> patches.Change:
        """Run a node and its descendants again, in a new revision."""
        return await self._change(
            "rollback", lambda state: patches.rollback_document(state, node), effects, dry_run
        )

    async def _change(
        self, name: str, document: Callable[[State], bytes], effects: str | None, dry_run: bool
    ) -> patches.Change:
        catalogue = await self._engine.catalogue()
        frozen = await self._engine.store.call(lambda backend: backend.frozen())

        def decide(state: State) -> patches.Change:
            if not dry_run and (frozen or state.frozen):
                raise Frozen("the store is frozen; it takes patches again after `perdure unfreeze`")
            return patches.patch(
                state, document(state), catalogue, effects, state.created.capabilities, dry_run
            )

        return await (self._view(decide) if dry_run else self._command(name, decide))

    def _store(self, value: Any, path: str, blobs: Blobs) -> Ref:
        engine = self._engine
        return refer(encode(engine.codecs.dump_untyped(value, path), engine.limits, path), blobs)

    def _check_types(
        self, state: State, id: str, kept: Ref | None, said: dict[str, Ref | None], blobs: Blobs
    ) -> None:
        """A runtime knows the types that a person's values must have. A client does not."""
        if self._engine.scheduler is None:
            return
        registry, node = self._engine.scheduler.registry, state.nodes.get(id)
        action = registry.actions.get(node.definition.action) if node else None
        checks = [("result", kept, action.function if action else None)]
        for effect in commands.open_effects(state, id):
            code = (
                action if effect.whole else registry.tools.get(effect.tool) if effect.undoes is None else None
            )
            checks.append((quote(effect.key), said.get(effect.key), code.function if code else None))
        for path, ref, function in checks:
            if ref is not None and function is not None:
                registry.result_codec(function).load(decode(ref.text or blobs[ref.digest]), path)

    async def _command(self, name: str, decide: Callable[[State], T], blobs: Blobs | None = None) -> T:
        token = self._engine.world.new_id()
        results: list[T] = []

        def once(state: State) -> tuple[str, int] | None:
            # After a crash the command is sent again, and the token shows whether it had committed.
            if token not in state.tokens:
                head = state.head
                results.append(decide(state))
                if state.head != head:
                    record(state, Commanded(name, token))
                    state.unsaved_blobs.update(blobs or {})
            return state.created.parent

        child, parent = self.id, await self._engine.decide(self.id, once)
        with contextlib.suppress(NotFound):
            while parent is not None:  # so that a parent's `wait()` reflects this command too
                await family.tell_parent(self._engine, child)
                child, parent = (
                    parent[0],
                    await self._engine.view(parent[0], lambda state: state.created.parent),
                )
        return results[-1]

    async def _command_family(
        self, name: str, own: Callable[[State], None], theirs: Callable[[State], None]
    ) -> None:
        def decide(command: Callable[[State], None], state: State) -> list[str]:
            command(state)
            return family.open_children(state)

        children = await self._command(name, lambda state: decide(own, state))
        for child in children:
            with contextlib.suppress(TooLate, NotFound):
                children += await Run(self._engine, child)._command(name, lambda state: decide(theirs, state))
