"""Patches: validate on a draft, work out what runs again, then switch the revision in one step."""

import functools
from collections.abc import Collection
from typing import Any

import attrs

from perdure.graph import displacement, receipts, rewiring, validation
from perdure.graph import facts as f
from perdure.graph.document import Reader
from perdure.graph.errors import EffectsInTheWay, InvalidGraph, StaleRevision, UsageError, quote
from perdure.graph.fold import record
from perdure.graph.limits import Limits
from perdure.graph.operations import Draft
from perdure.graph.plan import Definition, Plan, node_document, plan_document
from perdure.graph.state import Effect, Node, State
from perdure.graph.states import NEEDS_RECOVERY, RUNNING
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
    taken_back: list[str]  # their changes to the workspace are undone, once the rerun is merged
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
    put = dict(draft.put)
    removed, reset = displacement.displaced(state, draft)
    writers = {name for name, spec in {**state.actions, **specs}.items() if spec.kind == "execute"}
    members = displacement.branch_members(state, draft, [*removed, *reset], writers)
    gone = set(removed)
    afresh = [
        node for node in reset if not node.items or node.items[0] in gone
    ]  # other maps only gather again
    in_the_way = receipts.at_stake([*removed, *afresh])
    refiled = {effect: None for effect in in_the_way if members and _changed_files(state, effect)}
    change = Change(
        state.revision + 1,
        state.generation + 1,
        added=[id for id in put if id not in state.nodes],
        removed=[node.id for node in removed],
        rerun=[node.id for node in reset],
        cancelled=[node.id for node in (*removed, *reset) if node.state is RUNNING],
        effects=_named(in_the_way),
        performed_again=_named(refiled if effects in (None, "reuse") else in_the_way),
        taken_back=[node.id for node in (*removed, *reset) if node.work and node.work.spans],
        before=list(state.nodes),
    )
    if effects is not None or not dry_run:
        _check_effects(state, in_the_way, refiled, effects)
    if dry_run:
        return change

    for effect in in_the_way:
        holder, ruled_on = state.nodes.get(effect.node), effects == "repeat" or effect in refiled
        if effects == "compensate" and effect.status == f.RAISED and effect.undoable:
            record(state, f.Settled(effect.node, effect.key, effect.id, f.OPEN, "retry", error=effect.error))
        elif effect.status == f.OPEN and holder and holder.state is NEEDS_RECOVERY and ruled_on:
            record(state, f.Settled(effect.node, effect.key, effect.id, f.RAISED, "person"))
    # A node that runs again does so under today's code, so its implementation is recorded afresh.
    put |= {n.id: n.definition for n in afresh if n.id not in put and not n.map and _stale(n, specs)}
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
        _heirs(state, draft),
        effects if in_the_way or effects == "repeat" else None,
        [effect.id for effect in refiled],
        members,
    )
    record(state, fact)
    return change


def _named(effects: Collection[Effect]) -> list[tuple[str, str]]:
    return [(effect.node, effect.key) for effect in effects]


def _heirs(state: State, draft: Draft) -> dict[str, list[str]]:
    """For each replaced node that has receipts to hand on, those that stand in for it."""
    heirs: dict[str, list[str]] = {}
    for heir, replaced in draft.stands_for.items():
        for id in replaced:
            heirs.setdefault(id, []).append(heir)
    return {
        id: named
        for id, named in heirs.items()
        if receipts.at_stake([state.nodes[id], *(state.nodes[id].items or ())])
    }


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
            if n in document and reader.expect(document[n], int, n, "a whole number with no decimal point")
        ]
        if len(pair) == 2 and pair != [state.revision, state.generation]:
            raise StaleRevision(state.revision, state.generation)
        reader.expect(document.get("reason", ""), str, "reason", "text")
        if "ops" in document:
            draft.carry_out(document["ops"])
        specs = catalogue.specs or {}
        draft.put = {id: n for id, n in draft.put.items() if id in draft.rerun or _differs(state, n, specs)}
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
    orphans |= {id: node for id, node in put.items() if not all(name in draft for name in draft.gained[id])}
    validation.check_parents(reader, orphans.values(), draft)
    validation.check_output(reader, draft.output, draft)
    validation.check_cycles(reader, rewiring.suspects(state, draft), draft)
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
    if state.plan.constrained:
        validation.check_kinds(reader, draft, {**state.actions, **specs}, True)
    elif touches_final:
        finals = [
            id for id, node in put.items() if node.action in specs and specs[node.action].kind == "finalize"
        ]
        near = {final.id: draft[final.id]} if final and final.id in draft else {}
        near |= put | {node.id: node for id in finals for node in draft.dependants(id)}
        validation.check_kinds(reader, near, {**state.actions, **specs}, False)


def _producers(node: Definition) -> dict[str, tuple[str, ...]]:
    return {name: source.nodes for name, source in node.inputs.items()}


def _stale(node: Node, specs: validation.Specs) -> bool:
    return specs.get(node.definition.action, node.spec) != node.spec


def _differs(state: State, new: Definition, specs: validation.Specs) -> bool:
    """Whether a definition, with today's implementation and policy, is other than the one recorded."""
    old = state.nodes.get(new.id)
    if old is None or new.after != old.definition.after or _producers(new) != _producers(old.definition):
        return True  # without encoding a node that has many parents
    if canonical(node_document(new)) != canonical(node_document(old.definition)):
        return True
    spec = specs.get(new.action, old.spec)
    return (spec.version, spec.policy) != (old.spec.version, old.spec.policy)


def _changed_files(state: State, effect: Effect) -> bool:
    node = state.nodes.get(effect.node)
    spans = node.work.spans if node and node.work else []
    if effect.whole:
        return any((span.after or span.found) != span.before for span in spans)
    return effect.files is True


def _may_have_changed_files(state: State, effect: Effect) -> bool:
    """For a call that has no receipt yet. One that came later would outlive the files that it stands for."""
    node = state.nodes.get(effect.node)
    span = node.work.spans[-1] if node and node.work and node.work.spans else None
    if span is None or effect.whole or effect.status != f.OPEN or effect.tree is None:
        return False
    return effect.files is None and (span.after or span.found) != effect.tree


def _check_effects(
    state: State, in_the_way: list[Effect], refiled: Collection[Effect], effects: str | None
) -> None:
    if effects is None:
        problem = "say what becomes of them: effects is reuse, compensate or repeat"
    elif effects == "compensate":
        in_the_way = [effect for effect in in_the_way if not effect.undoable and effect not in refiled]
        problem = "they have no undo, so they cannot be compensated; use reuse or repeat"
    elif effects == "reuse":
        in_the_way = [effect for effect in in_the_way if _may_have_changed_files(state, effect)]
        problem = (
            "they have no receipt yet and may have changed files that this patch puts back; "
            "wait for them or resolve them first, or use compensate or repeat"
        )
    else:
        return
    if in_the_way:
        names = ", ".join(f"{quote(effect.key)} of {quote(effect.node)}" for effect in in_the_way[:20])
        raise EffectsInTheWay(
            f"these effects were or may have been performed: {names}; {problem}", _named(in_the_way)
        )
