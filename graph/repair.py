"""What becomes of a failure that would fail the run: it is held for repair, or it stops the rest."""

from collections.abc import Collection

import attrs

from perdure.graph import facts as f
from perdure.graph import scheduling
from perdure.graph.errors import EffectsInTheWay, InvalidGraph, Problem, StaleRevision, quote
from perdure.graph.fold import record
from perdure.graph.patches import Catalogue, patch
from perdure.graph.plan import Document, Plan, plan_document
from perdure.graph.state import Hold, Node, State
from perdure.graph.states import FAILED
from perdure.graph.values import encode, refer
from perdure.graph.verdict import unforgiven


@attrs.frozen
class Failure:
    """What a repairer is told. `node` is the one to mend; `raised_by` is the one that noticed."""

    run_id: str
    node: str
    raised_by: str
    reason: str | None
    error: f.Error | None
    revision: int
    generation: int
    graph: Document
    states: dict[str, str]
    tainted: list[str]
    problems: list[Problem]

    def patch(self, *ops: Document, reason: str = "") -> Document:
        """A patch document with these operations, against the revision in which the failure was seen."""
        pair = {"base_revision": self.revision, "expected_generation": self.generation}
        return {**pair, "reason": reason, "ops": list(ops)}

    def describe(self, neighbours: int = 20) -> str:
        """A compact account for a prompt: the failure, and only the part of the graph next to it."""
        documents = {node["id"]: node for node in self.graph["nodes"]}
        near = [id for id in self.tainted if id in documents][:neighbours]
        done = [id for id, state in self.states.items() if state == "SUCCEEDED" and id in documents]
        last = ", ".join(map(quote, done[-neighbours:]))
        noticed = "" if self.raised_by == self.node else f", as {quote(self.raised_by)} found"
        lines = [
            f"Node {quote(self.node)} needs repair{noticed}: {str(self.error)[:1000]}",
            f"Its definition: {encode(documents.get(self.node)).decode()[:2000]}",
            f"Finished ({len(done)}), and kept unless you change them: {last}",
            f"Waiting for the repair ({len(self.tainted)}):",
            *(f"  {encode(documents[id]).decode()[:500]}" for id in near),
            f"Answer with a patch that has base_revision {self.revision} "
            f"and expected_generation {self.generation}.",
        ]
        if self.problems:
            lines += ["The problems of your last patch:", *(f"  {problem}" for problem in self.problems[:20])]
        return "\n".join(lines)


def current_plan(state: State) -> Plan:
    nodes = {id: node.definition for id, node in state.nodes.items() if node.map is None}
    return Plan(state.plan.id, nodes, state.output, state.plan.fail_fast, state.plan.constrained)


def judge(state: State, repairing: bool) -> None:
    """Must come before any group hears of a new ending, or its descendants would be skipped first."""
    state.unjudged = False
    if state.ended or not (repairing or state.plan.fail_fast or state.holds):
        return
    causes = dict.fromkeys(unforgiven(state).values())
    causes.update({node: None for node in state.troubles if repairing and _blamed(state, node)})
    mendable = [
        node for node in causes if node.state is FAILED and not node.declined and (repairing or node.held)
    ]
    if state.plan.fail_fast and any(node not in mendable and node.reason != "fail_fast" for node in causes):
        scheduling.cancel_nodes(state, "fail_fast", spare=state.finalizer)
    else:
        for id, hold in list(state.holds.items()):
            if hold.node not in mendable:
                record(state, f.Lifted(id))
        for node in mendable:
            if not node.held:
                record(state, f.Tainted(node.id, _blamed(state, node) or node.id))
    state.unjudged = False


def _blamed(state: State, node: Node) -> str | None:
    """The ancestor whose result the node, or the item that failed it, found wrong."""
    finder = state.nodes.get(node.parent or "", node) if node.reason == "item_failed" else node
    return finder.parent if finder.reason == "needs_repair" and finder.parent in state.nodes else None


def next_hold(state: State, most_proposals: int) -> Hold | None:
    """The failure to put to the repairer now."""
    for hold in reversed(state.holds.values()) if state.proposals < most_proposals else ():
        if hold.proposal is None or hold.proposal.needs_person is None:
            return hold
    return None


def failure(state: State, hold: Hold) -> Failure:
    node: Node = hold.node
    problems = [Problem(*problem) for problem in hold.proposal.problems] if hold.proposal else []
    if hold.proposal and not problems:
        message = (
            f"the patch was applied, but it does not replace, update, remove or rerun {quote(hold.origin.id)}"
        )
        problems = [Problem("not_repaired", "ops", message)]
    return Failure(
        state.id,
        hold.origin.id,
        node.parent if node.reason == "item_failed" and node.parent else node.id,
        node.reason,
        node.error,
        state.revision,
        state.generation,
        plan_document(current_plan(state)),
        {id: str(other.state) for id, other in state.nodes.items()},
        [other.id for other in hold.tainted],
        problems,
    )


def propose(state: State, id: str, proposal: bytes | list[Problem] | None, catalogue: Catalogue) -> None:
    """Record a repairer's answer and, if it is sound, apply it in the same step."""
    if proposal is None:
        record(state, f.Lifted(id, declined=True))
        return
    problems, needs_person = (proposal if isinstance(proposal, list) else []), None
    if isinstance(proposal, bytes):
        try:
            # The dry run leaves the effects to the caller, so they are looked at here.
            if effects := patch(state, proposal, catalogue, None, _granted(state), dry_run=True).effects:
                names = ", ".join(f"{quote(key)} of {quote(node)}" for node, key in effects[:20])
                raise EffectsInTheWay(f"the proposed repair would displace the effects {names}")
        except InvalidGraph as error:
            problems = error.problems
        except StaleRevision as error:
            problems = [Problem("stale_revision", "base_revision", str(error))]
        except EffectsInTheWay as error:
            needs_person = str(error)
    stored = refer(proposal, state.unsaved_blobs) if isinstance(proposal, bytes) else None
    record(
        state, f.Proposed(id, stored, [attrs.astuple(problem) for problem in problems[:100]], needs_person)
    )
    if isinstance(proposal, bytes) and not problems and not needs_person:
        patch(state, proposal, catalogue, None, _granted(state))


def _granted(state: State) -> Collection[str]:
    """A run with no list of capabilities lends its repairer only those that its graph began with."""
    if state.created.capabilities is not None:
        return state.created.capabilities
    began = {node.action for node in state.plan.nodes.values()}
    specs = {**state.actions, **state.created.actions}
    return {name for action in began if action in specs for name in specs[action].capabilities}
