"""Patches: validate on a draft, work out what runs again, then switch the revision in one step."""

import functools
from collections.abc import Collection
from typing import Any

import attrs

from perdure.graph import facts as f
from perdure.graph import validation
from perdure.graph.document import Reader
from perdure.graph.errors import EffectsInTheWay, InvalidGraph, StaleRevision, UsageError, quote
from perdure.graph.fold import record
from perdure.graph.limits import Limits
from perdure.graph.operations import Draft
from perdure.graph.plan import Definition, Plan, node_document, plan_document
from perdure.graph.state import Effect, Node, State
from perdure.graph.states import ENDED, NEEDS_RECOVERY, PENDING, RUNNING, SUCCEEDED, TAINTED
from perdure.graph.values import canonical, decode, encode, refer

EFFECTS = ("reuse", "compensate", "repeat")
PATCH_FIELDS = ("base_revision", "expected_generation", "reason", "ops")


@attrs.frozen
class Catalogue:
    """What a patch is checked against. Without `specs` the actions go unchecked."""

    limits: Limits
    specs: validation.Specs | None
    fits: validation.Fits | None = None


@attrs.frozen(slots=False)
class Change:
    """What a patch did or, in a dry run, would do. Effects are (node, key) pairs."""

    revision: int
    generation: int
    added: list[str]
    removed: list[str]
    rerun: list[str]  # had started or ended, and run again
    cancelled: list[str]  # were running, and are stopped
    effects: list[tuple[str, str]]  # were or may have been performed by the nodes above
    performed_again: list[tuple[str, str]]  # of those, the ones that are not answered from a receipt
    _before: list[str] = attrs.field(repr=False)

    @functools.cached_property
    def kept(self) -> list[str]:
        """The nodes that carry on as they were: finished, running or yet to start."""
        displaced = {*self.removed, *self.rerun}
        return [id for id in self._before if id not in displaced]


def rollback_document(state: State, node: str) -> bytes:
    state.node(node)
    pair = {"base_revision": state.revision, "expected_generation": state.generation}
    return encode({**pair, "reason": f"roll back {node}", "ops": [{"op": "rerun", "node": node}]})


def patch(
    state: State,
    data: bytes,
    catalogue: Catalogue,
    effects: str | None,
    granted: Collection[str] | None,
    dry_run: bool = False,
) -> Change:
    """Raises, having recorded nothing, unless the whole patch is sound."""
    if effects not in (None, *EFFECTS):
        raise UsageError(f"effects must be one of {', '.join(EFFECTS)}, not {quote(effects)}")
    document = decode(data)
    draft = _draft(state, document, catalogue, granted)
    specs = catalogue.specs or {}
    put = {id: node for id, node in draft.put.items() if id in draft.rerun or _differs(state, node, specs)}
    removed, reset = _displaced(state, draft, put)
    members = _branch_members(state, draft, put, [*removed, *reset])
    in_the_way = list({effect: None for node in (*removed, *reset) for effect in node.performed()})
    refiled = [effect for effect in in_the_way if members and _changed_files(state, effect)]
    change = Change(
        state.revision + 1,
        state.generation + 1,
        added=[id for id in put if id not in state.nodes],
        removed=[node.id for node in removed],
        rerun=[node.id for node in reset],
        cancelled=[node.id for node in (*removed, *reset) if node.state is RUNNING],
        effects=_named(in_the_way),
        performed_again=_named(refiled if effects in (None, "reuse") else in_the_way),
        before=list(state.nodes),
    )
    if effects is not None or not dry_run:
        _check_effects(in_the_way, refiled, effects)
    if dry_run:
        return change

    for effect in in_the_way:
        holder, ruled_on = state.nodes.get(effect.node), effects == "repeat" or effect in refiled
        if effects == "compensate" and effect.status == f.RAISED and effect.undoable:
            record(state, f.Settled(effect.node, effect.key, effect.id, f.OPEN, "retry", error=effect.error))
        elif effect.status == f.OPEN and holder and holder.state is NEEDS_RECOVERY and ruled_on:
            record(state, f.Settled(effect.node, effect.key, effect.id, f.RAISED, "person"))
    # A node that runs again does so under today's code, so its implementation is recorded afresh.
    put |= {
        n.id: n.definition
        for n in reset
        if n.id not in put and not n.items and not n.map and _stale(n, specs)
    }
    plan = Plan(state.plan.id, put, draft.output)
    nodes = refer(encode(plan_document(plan), Limits(value_bytes=1 << 40, nesting=1000)), state.unsaved_blobs)
    state.documents[nodes.digest] = plan
    used = {node.action for node in put.values()}
    fact = f.Patched(
        change.revision,
        document.get("reason", ""),
        nodes,
        {name: spec for name, spec in specs.items() if name in used and spec != state.actions.get(name)},
        change.removed,
        change.rerun,
        {
            id: [heir for heir in heirs if heir in put]
            for id, heirs in draft.heirs.items()
            if _had_effects(state, id)
        },
        effects if in_the_way or effects == "repeat" else None,
        [effect.id for effect in refiled],
        members,
    )
    record(state, fact)
    return change


def _named(effects: list[Effect]) -> list[tuple[str, str]]:
    return [(effect.node, effect.key) for effect in effects]


def _had_effects(state: State, id: str) -> bool:
    return bool(state.nodes[id].performed())


def _draft(state: State, document: Any, catalogue: Catalogue, granted: Collection[str] | None) -> Draft:
    reader = Reader(catalogue.limits)
    draft = Draft(state, reader)
    if reader.expect(
        document, dict, "", 'a patch: an object with "base_revision", "expected_generation" and "ops"'
    ):
        reader.fields(document, "", PATCH_FIELDS, "base_revision", "expected_generation", "ops")
        pair = [
            document[n]
            for n in PATCH_FIELDS[:2]
            if n in document and reader.expect(document[n], int, n, "a number")
        ]
        if len(pair) == 2 and pair != [state.revision, state.generation]:
            raise StaleRevision(state.revision, state.generation)
        reader.expect(document.get("reason", ""), str, "reason", "text")
        if "ops" in document:
            draft.carry_out(document["ops"])
        _validate(state, draft, catalogue, granted)
    if reader.problems:
        raise InvalidGraph(reader.problems)
    return draft


def _validate(state: State, draft: Draft, catalogue: Catalogue, granted: Collection[str] | None) -> None:
    reader, limits, specs, put = draft.reader, catalogue.limits, catalogue.specs, draft.put
    gone = [state.nodes[id] for id in (*draft.removed, *put) if id in state.nodes]
    count = len(state.nodes) + len(put) - sum(1 + len(node.items or ()) for node in gone)
    edges = state.edges + sum(len(rule.parents) for node in put.values() for rule in node.rules)
    edges -= sum(len(group.rule.parents) for node in gone for group in node.groups)
    for total, limit in ((count, "nodes"), (edges, "edges")):
        if total > getattr(limits, limit):
            raise InvalidGraph([validation.too_many(total, limit, limits)])
    if not count:
        reader.problem("empty_graph", "ops", "the patch would leave no node")
    orphans = {node.id: node for id in draft.removed for node in draft.dependants(id)}
    validation.check_parents(reader, {**orphans, **put}.values(), draft)
    validation.check_output(reader, draft.output, draft)
    validation.check_cycles(reader, _rewired(state, draft), draft)
    if specs is None:
        return
    validation.check_actions(reader, put.values(), draft, specs, catalogue.fits)
    if granted is not None:
        new = [node for id, node in put.items() if id in reader.places or id not in state.nodes]
        validation.check_capabilities(reader, new, specs, granted)
    final = state.finalizer
    touches_final = any(
        (node.action in specs and specs[node.action].kind == "finalize")
        or (final and final.id in node.parents)
        for node in put.values()
    )
    if state.plan.constrained or touches_final:
        validation.check_kinds(reader, draft, {**state.actions, **specs}, state.plan.constrained)


def _rewired(state: State, draft: Draft) -> list[str]:
    """The nodes through which a new cycle would have to pass: those that gained a parent and have a child."""
    named = {parent for node in draft.put.values() for parent in node.parents}
    found = []
    for id, node in draft.put.items():
        old = state.nodes.get(id)
        gained = set(node.parents).difference(old.definition.parents if old else ())
        if gained and (id in named or (old and old.dependants)):
            found.append(id)
    return found


def _stale(node: Node, specs: validation.Specs) -> bool:
    return specs.get(node.definition.action, node.spec) != node.spec


def _differs(state: State, new: Definition, specs: validation.Specs) -> bool:
    """Whether a definition, with today's implementation and policy, is other than the one recorded."""
    old = state.nodes.get(new.id)
    if old is None or canonical(node_document(new)) != canonical(node_document(old.definition)):
        return True
    spec = specs.get(new.action, old.spec)
    return (spec.version, spec.policy) != (old.spec.version, old.spec.policy)


def _begun(node: Node) -> bool:
    return bool(node.attempt) or node.state not in (PENDING, TAINTED)


def _displaced(state: State, draft: Draft, put: dict[str, Definition]) -> tuple[list[Node], list[Node]]:
    """The nodes that go, and those that begin again. Nothing has flowed from a node that never began."""
    removed = {state.nodes[id]: None for id in draft.removed}
    pending = [state.nodes[id] for id in (*draft.rerun, *put) if id in state.nodes]
    whole = set(pending)  # as opposed to a map that only gathers again, because an item runs again
    reset: dict[Node, None] = {}
    for node in pending:
        if node in reset or node in removed or not (_begun(node) or node.id in draft.rerun or node.work):
            continue
        reset[node] = None
        children = [group.node for group in node.dependants]
        whole.update(children)
        pending.extend([node.map] if node.map else children)
    final = state.finalizer
    if final and _begun(final) and final not in removed and (reset or put):
        reset[final] = None
    for node in [*removed, *reset]:
        for item in node.items or ():
            if node in removed or node in whole:
                reset.pop(item, None)
                removed[item] = None
            elif item.state in ENDED and item.reason == "cancelled":
                reset[item] = None
    return list(removed), list(reset)


def _branch_members(
    state: State, draft: Draft, put: dict[str, Definition], displaced: list[Node]
) -> list[str]:
    """The nodes that work on a copy of the workspace, or none if this patch takes back no files."""
    if state.created.workspace is None:
        return []
    members = {(node.map or node).id: None for node in (*displaced, *state.descendants(*displaced))}
    members.update(dict.fromkeys(put))
    old = state.branch
    if (
        any(node.work and node.work.spans for node in displaced)
        or (draft.rerun and any(n.spec.kind == "execute" and n.state is SUCCEEDED for n in displaced))
        or (old is not None and old.status != "merged" and not old.members.isdisjoint(members))
    ):
        return [id for id in members if id in draft] or list(members)
    return []


def _changed_files(state: State, effect: Effect) -> bool:
    node = state.nodes.get(effect.node)
    spans = node.work.spans if node and node.work else []
    if effect.whole:
        return any((span.after or span.found) != span.before for span in spans)
    return effect.files is True


def _check_effects(in_the_way: list[Effect], refiled: list[Effect], effects: str | None) -> None:
    if effects is None:
        problem = "say what becomes of them: effects is reuse, compensate or repeat"
    elif effects == "compensate":
        in_the_way = [effect for effect in in_the_way if not effect.undoable and effect not in refiled]
        problem = "they have no undo, so they cannot be compensated; use reuse or repeat"
    else:
        return
    if in_the_way:
        names = ", ".join(f"{quote(effect.key)} of {quote(effect.node)}" for effect in in_the_way[:20])
        raise EffectsInTheWay(
            f"these effects were or may have been performed: {names}; {problem}", _named(in_the_way)
        )
