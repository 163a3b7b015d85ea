"""Starting a run: all is checked before anything is written, and the same request twice starts one run."""

import os
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import anyio
from msgspec import Struct

from perdure.actors.calls import storable
from perdure.actors.waits import check_amounts
from perdure.graph import facts as f
from perdure.graph import validation
from perdure.graph.document import id_fault
from perdure.graph.errors import AlreadyExists, Frozen, NotFound, UsageError, WorkspaceError, quote
from perdure.graph.fold import record
from perdure.graph.limits import Limits
from perdure.graph.patches import Catalogue
from perdure.graph.plan import Plan, Spec, node_document, plan_document
from perdure.graph.state import State
from perdure.graph.values import Blobs, Ref, canonical, decode, digest, encode, refer
from perdure.store import history
from perdure.store.backend import Saving
from perdure.supervisor import ActorStopped

if TYPE_CHECKING:
    from perdure.actors.engine import Engine

REMEMBERED_PLANS = 32
REMEMBERED_BYTES = 100_000


class Request(Struct):
    plan: Plan
    graph: Ref
    input: Ref
    blobs: Blobs
    actions: dict[str, Spec]
    capabilities: tuple[str, ...] | None

    @property
    def digest(self) -> str:
        return digest(f"{self.graph.digest}{self.input.digest}".encode())


def as_document(graph: Any) -> Any:
    return getattr(graph, "_document", graph)  # a Graph, without the copy that to_dict makes


def run_id_fault(id: object, limits: Limits) -> str | None:
    return id_fault(id.replace("[", ""), limits) if isinstance(id, str) else "an id must be text"


class Starter:
    def __init__(self, engine: "Engine") -> None:
        self._engine = engine
        self._plans: dict[bytes, tuple[object, Plan, dict[str, Spec]]] = {}  # many runs share a small graph

    async def prepare(self, graph: Any, input: Any, capabilities: Iterable[str] | None) -> Request:
        engine = self._engine
        catalogue = await engine.catalogue()
        document = validation.encode_document(as_document(graph), engine.limits)
        plan, actions = self._validate(document, catalogue)
        given = engine.codecs.dump_untyped(input, "input")
        blobs: Blobs = {}
        stored = refer(encode(given, engine.limits, "input"), blobs)
        granted = None
        if capabilities is not None:
            granted = tuple(
                sorted([capabilities] if isinstance(capabilities, str) else map(str, capabilities))
            )
        validation.check_start(plan, given, actions, granted, engine.limits)
        return Request(plan, refer(document, blobs), stored, blobs, actions, granted)

    def _validate(self, document: bytes, catalogue: Catalogue) -> tuple[Plan, dict[str, Spec]]:
        specs, small = catalogue.specs, len(document) <= REMEMBERED_BYTES
        if small and (known := self._plans.get(document)) and known[0] is specs:
            return known[1:]
        plan = validation.validate(document, catalogue.limits, specs, catalogue.fits)
        used = dict.fromkeys(node.action for node in plan.nodes.values())
        actions = {name: specs[name] for name in used} if specs is not None else {}
        if small:
            if len(self._plans) >= REMEMBERED_PLANS:
                del self._plans[next(iter(self._plans))]
            self._plans[document] = (specs, plan, actions)
        return plan, actions

    async def start(
        self,
        request: Request,
        id: str | None,
        workspace: str | os.PathLike[str] | None,
        budget: Mapping[str, float] | None,
        app_version: str | None,
    ) -> str:
        engine = self._engine
        if id is not None and (fault := run_id_fault(id, engine.limits)):
            raise UsageError(f"the run id {quote(id)} cannot be used: {fault}")
        created = self._created(request)
        created.budget, created.app_version = check_amounts(budget) if budget is not None else {}, app_version
        if workspace is not None:
            folder = Path(workspace).expanduser().resolve()
            if not folder.is_dir():
                raise WorkspaceError(f"the workspace {quote(workspace)} is not a folder")
            if shutil.which("git") is None:
                raise WorkspaceError(
                    "a run with a workspace needs git for its checkpoints, and none is on the PATH"
                )
            private = engine.private_folder() / digest(os.fsencode(folder))[:16]
            for path in map(str, (folder, private)):
                if storable(path) != path:
                    raise WorkspaceError(f"the path {quote(path)} is not UTF-8, so it cannot be stored")
            created.workspace, created.checkpoints = str(folder), str(private)
        await self._create(request, id or created.uid, created)
        return id or created.uid

    async def start_child(
        self, request: Request, id: str, parent: str, family: f.Created, effect: int
    ) -> None:
        created = self._created(request)
        created.workspace, created.checkpoints = family.workspace, family.checkpoints
        created.app_version, created.parent, created.root = (
            family.app_version,
            (parent, effect),
            family.root or parent,
        )
        await self._create(request, id, created)

    def _created(self, request: Request) -> f.Created:
        uid = self._engine.world.new_id()
        return f.Created(
            uid, request.graph, request.input, request.actions, f.POLICY_VERSION, request.capabilities
        )

    async def _create(self, request: Request, id: str, created: f.Created) -> None:
        engine, again = self._engine, False
        while True:
            live = engine.scheduler is not None and id in engine.scheduler.live
            if not live and await self._try(request, id, created, again):
                return
            again = True
            try:
                stored, plan = await engine.view(id, lambda state: (state.created, state.plan))
            except NotFound:
                if not await engine.store.call(lambda backend: backend.frozen()):
                    continue
                if created.parent is None:
                    raise Frozen(
                        "the store is frozen; it takes new runs again after `perdure unfreeze`"
                    ) from None
                await anyio.sleep(
                    0.1
                )  # the freeze is about to reach the parent, and will interrupt this body
                continue
            await self._compare(request, id, stored, plan)
            engine.attend(id, stored.root or id)
            return

    async def _try(self, request: Request, id: str, created: f.Created, again: bool) -> bool:
        engine, scheduler = self._engine, self._engine.scheduler
        state = State(id)
        state.documents[request.graph.digest] = request.plan
        state.unsaved_blobs.update(request.blobs)
        record(state, created)
        mine = scheduler is not None and created.app_version in (None, scheduler.registry.version)
        # An actor would take the store's refusal for a crash, so only a plain commit can raise it.
        if again or scheduler is None or not mine or not scheduler.takes(id, created.root or id):
            append, _ = history.take(state, engine.world.now(), None)
            saved = await engine.store.call(lambda backend: backend.commit([append])) == [Saving.SAVED]
            if saved and mine:
                engine.attend(id, created.root or id)
            return saved
        # The run is born owned, so that its first claims share the commit that creates it.
        record(state, f.Adopted(scheduler.owner, 1))
        address = scheduler.attend(id, state).address
        try:
            return address is not None and bool(
                await address.ask(lambda found: found.created.uid == created.uid)
            )
        except ActorStopped:
            return False

    async def _compare(self, request: Request, id: str, stored: f.Created, plan: Plan) -> None:
        if stored.graph.digest != request.graph.digest and (difference := _difference(plan, request.plan)):
            raise AlreadyExists(f"run {quote(id)} exists with another graph: {difference}")
        if stored.input.digest != request.input.digest:
            old = (
                stored.input.text
                or (await self._engine.store.blobs([stored.input.digest]))[stored.input.digest]
            )
            if canonical(decode(old)) != canonical(
                decode(request.input.text or request.blobs[request.input.digest])
            ):
                raise AlreadyExists(f"run {quote(id)} exists with another input")


def _difference(old: Plan, new: Plan) -> str | None:
    for id, node in new.nodes.items():
        if id not in old.nodes:
            return f"node {quote(id)} is new"
        before, after = node_document(old.nodes[id]), node_document(node)
        for field in {**before, **after}:
            if canonical(before.get(field)) != canonical(after.get(field)):
                return f"node {quote(id)} differs in {quote(field)}"
    for id in old.nodes:
        if id not in new.nodes:
            return f"node {quote(id)} is missing"
    before, after = ({**plan_document(plan), "nodes": None} for plan in (old, new))
    return next(
        (f"{quote(name)} differs" for name in {**before, **after} if before.get(name) != after.get(name)),
        None,
    )
