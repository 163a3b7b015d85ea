"""The owner's decisions about nodes: claims, endings, and all that follows from the state alone."""

from collections.abc import Mapping

from perdure.graph import facts as f
from perdure.graph.errors import quote, suggest
from perdure.graph.fold import record
from perdure.graph.inputs import Bound, bind, part, producers
from perdure.graph.plan import ANY_SUCCESS, Spec
from perdure.graph.state import UNDESCRIBED, Effect, Group, Node, State, Wait, Work
from perdure.graph.states import (
    CANCELLED,
    ENDED,
    FAILED,
    MIGRATION_REQUIRED,
    NEEDS_RECOVERY,
    PENDING,
    RUNNING,
    SKIPPED,
    SUCCEEDED,
    WAITING,
    NodeState,
)
from perdure.graph.validation import forbidden
from perdure.graph.values import Ref

SUSPECT_INTERRUPTIONS = 5
CRASH_LOOP_INTERRUPTIONS = 10


def end(
    state: State,
    node: Node,
    ending: NodeState,
    reason: str | None = None,
    error: f.Error | None = None,
    parent: str | None = None,
    result: Ref | None = None,
    result_version: int = 1,
) -> None:
    record(
        state,
        f.Ended(
            node.id,
            ending,
            result,
            node.claim,
            node.attempt,
            state.revision,
            result_version,
            reason,
            error,
            parent,
        ),
    )


def adopt(state: State, owner: str, specs: Mapping[str, Spec], unproven: bool) -> None:
    record(state, f.Adopted(owner, state.epoch + 1, unproven))
    described = {}
    for node in state.nodes.values():
        if node.spec is UNDESCRIBED and node.definition.action in specs:
            described[node.definition.action] = specs[node.definition.action]
        if node.state is MIGRATION_REQUIRED or (node.state is WAITING and node.reason == "workspace"):
            record(state, f.Woken(node.id))
    if described:
        record(state, f.Described(described))


def interrupt(state: State, node: Node, cause: str) -> None:
    record(state, f.Interrupted(node.id, node.claim, node.attempt, cause))


def fail(state: State, node: Node, reason: str, error: f.Error, retry_at: float | None, retry: bool) -> None:
    """A failed attempt. An effect left open must be settled before the node can end or run again."""
    if retry or any(_in_doubt(effect) for effect in (node.work.effects if node.work else ())):
        record(state, f.Erred(node.id, node.claim, node.attempt, reason, error, not retry, retry_at))
    else:
        end(state, node, FAILED, reason, error)


def blocked(state: State, node: Node, writes: bool) -> bool:
    """Whether a ready node must wait for something other than its parents."""
    if state.frozen or (writes and state.writer not in (None, node)):
        return True
    if node is state.finalizer and (state.unended > 1 or state.holds):
        return True
    if state.undoing and node.revision >= state.undo_revision:
        return True
    branch = state.branch
    if branch is None or not branch.active or state.writer is node:
        return False
    id = (node.map or node).id
    if branch.status in ("forking", "unforked"):
        return writes or id in branch.members
    return id in branch.followers


def blockers(state: State) -> object:
    """All that `blocked` depends on. Blocked nodes need no second look until this changes."""
    branch = state.branch and state.branch.status
    return state.writer, state.unended > 1, bool(state.holds), bool(state.undoing), branch, state.generation


def claim(state: State, node: Node, specs: Mapping[str, Spec]) -> dict[str, Bound] | None:
    """Claim a ready node and bind its inputs, unless it turns out that it cannot run."""
    action = node.definition.action
    spec = specs.get(action)
    if spec is None or spec.fault:
        detail = spec.fault if spec else None
        detail = detail or f"this app has no action {quote(action)}{suggest(action, specs)}"
        record(state, f.Halted(node.id, MIGRATION_REQUIRED, "missing_action", detail))
        return None
    granted = state.created.capabilities
    if granted is not None and (refusal := forbidden(action, spec, granted)):
        end(state, node, FAILED, "forbidden", f.Error("Forbidden", refusal))
        return None
    bound, named = {}, {}
    whole, for_each = node.map or node, node.definition.for_each
    if node.items is not None:
        bound[""] = Bound("all", "", [part(item) for item in node.items])
    for name, source in node.definition.inputs.items() if node.items is None else ():
        if node.item is not None and name == whole.definition.for_each:
            bound[name] = Bound("value", "", [], node.item)
            continue
        nodes = producers(state, source, whole) if source.nodes else ()
        bound[name] = bind(state, source, nodes)
        if nodes and node.map is None:
            named[name] = {producer.id: producer.version for producer in nodes}
    attempt = node.attempt + (not node.resuming)
    writes = spec.kind == "execute" and for_each is None
    record(state, f.Claimed(node.id, named, attempt, state.revision, state.generation, writes))
    return bound


def advance(state: State, node: Node) -> None:
    """Record whatever follows for a node that has changed."""
    if node.state is PENDING:
        if node.groups and not node.attempt:
            _follow_groups(state, node)
        if node.work is not None and node.state is PENDING and not node.attempt and _unsettled(node.work):
            record(
                state, f.Erred(node.id, 0, 0, "error", f.Error("InDoubt", "it inherited an unsettled effect"))
            )
    elif node.state is WAITING:
        if node.reason == "items":
            _follow_items(state, node)
        elif node.reason not in ("budget", "workspace", "restoring") and node.work is not None:
            _review(state, node, node.work)
    elif node.items and node.items_left and node.state in ENDED:
        for item in node.items:
            if item.state not in ENDED:
                end(state, item, CANCELLED, "cancelled", parent=node.id)


def _follow_groups(state: State, node: Node) -> None:
    for group in node.groups:
        if group.rule.cancel_rest and group.verdict == "TRUE":
            _cancel_losers(state, group)
    if not node.undecided:
        return
    for group in node.groups:
        if group.verdict == "FALSE":
            if node.definition.on_false == "skip":
                end(state, node, SKIPPED, group.reason, parent=group.parent)
            else:
                error = f.Error("DependencyFalse", f"{group.reason} at {quote(group.parent)}")
                end(state, node, FAILED, group.reason, error, group.parent)
            return
    # A bad condition counts only once no other group can skip the node, or arrival order would decide.
    if all(group.verdict is not None for group in node.groups):
        for group in node.groups:
            if group.verdict == "BAD":
                end(state, node, FAILED, "bad_condition", f.Error("BadCondition", group.detail or ""))
                return


def _cancel_losers(state: State, group: Group) -> None:
    for id in group.rule.parents:
        loser = state.nodes[id]
        needed = state.output is not None and id in state.output.nodes
        needed |= any(other.rule.name != ANY_SUCCESS or other.verdict != "TRUE" for other in loser.dependants)
        if loser.state not in ENDED and not needed:
            end(state, loser, CANCELLED, "cancel_rest", parent=group.parent)


def _follow_items(state: State, node: Node) -> None:
    if node.items_left and not state.plan.fail_fast:
        return
    for item in node.items or ():
        if item.state in ENDED and item.state is not SUCCEEDED:
            error = item.error or f.Error("ItemMissing", f"{quote(item.id)} is {item.state}")
            end(state, node, FAILED, "item_failed", error, item.id)
            return
    if not node.items_left:
        record(state, f.Woken(node.id))


def _in_doubt(effect: Effect) -> bool:
    return effect.status == f.OPEN and not effect.idempotent


def _unsettled(work: Work) -> bool:
    return any(
        effect.status in (f.OPEN, f.RAISED)
        and not effect.idempotent
        and work.records.get(effect.key) is effect
        for effect in work.effects
    )


def uninspected(node: Node) -> bool:
    """Whether the node stopped in the middle of writing, and nobody has looked at the workspace since."""
    spans = node.work.spans if node.work else []
    return bool(spans) and spans[-1].after is None and spans[-1].found is None


def _review(state: State, node: Node, work: Work) -> None:
    """The one way back to PENDING for a node whose body has stopped."""
    if node.resuming and not any(_over(work.records[key]) for key in work.keys):
        return
    for effect in work.effects if not node.resuming and not work.final else ():
        if effect.status == f.RAISED and not effect.idempotent and work.records.get(effect.key) is effect:
            record(state, f.Settled(effect.node, effect.key, effect.id, f.OPEN, "retry", error=effect.error))
    doubts = [effect for effect in work.effects if _in_doubt(effect)]
    if uninspected(node) or any(effect.awaits_reconciling for effect in doubts):
        return
    if halt := _halt(node, work, doubts):
        record(state, f.Halted(node.id, NEEDS_RECOVERY, *halt))
    elif work.final:
        end(state, node, FAILED, work.failure, node.error)
    elif node.until is None or node.resuming:
        record(state, f.Woken(node.id))


def _over(awaited: object) -> bool:
    return (
        awaited.over
        if isinstance(awaited, Wait)
        else isinstance(awaited, Effect) and awaited.status != f.OPEN
    )


def _halt(node: Node, work: Work, doubts: list[Effect]) -> tuple[str, str] | None:
    if doubts:
        keys = ", ".join(quote(effect.key) for effect in doubts)
        if any(effect.changed for effect in doubts):
            return (
                "effect_changed",
                f"the effect {keys} was called before, with other arguments or an unknown outcome",
            )
        return "effect_in_doubt", f"nobody knows whether the effect {keys} happened"
    body = work.records.get(f.BODY)
    if work.cut_short and node.writes and not (isinstance(body, Effect) and body.status == f.DONE):
        if work.cut_short == "takeover":
            return "interrupted_write", "its owner's lease ran out, and the body may still be writing"
        span = work.spans[-1] if work.spans else None
        changed_files = span is not None and (span.after or span.found) != span.before
        if changed_files or any(effect.status == f.DONE for effect in work.effects):
            return "interrupted_write", "it was interrupted after it had begun to write"
    if node.interruptions >= CRASH_LOOP_INTERRUPTIONS:
        return "crash_loop", f"it was interrupted {node.interruptions} times without progress"
    return None


def ring(state: State, node: Node) -> None:
    """The time that a waiting node was due has come."""
    work, due = node.open_work(), node.until
    for key in work.keys if node.resuming and due is not None else ():
        wait = work.records[key]
        if isinstance(wait, Wait) and not wait.over and wait.until is not None and wait.until <= (due or 0):
            record(state, f.Elapsed(node.id, key))
    if node.until is not None:
        record(state, f.Elapsed(node.id))


def cancel_nodes(state: State, reason: str, spare: Node | None = None) -> None:
    for id in list(state.holds):
        record(state, f.Lifted(id, declined=True))
    for node in state.nodes.values():
        if node.state not in ENDED and node is not spare:
            end(state, node, CANCELLED, reason)


def branch_of(state: State, node: Node) -> int | None:
    """Which branch of the workspace the node works on; None for the workspace itself."""
    branch = state.branch
    if branch is None or branch.status == "merged" or (node.map or node).id not in branch.members:
        return None
    if branch.status in ("forking", "unforked"):  # only a writer that is finishing its work gets this far
        return node.work.spans[-1].branch if node.work and node.work.spans else None
    return branch.revision


def running(state: State) -> list[Node]:
    return [node for node in state.nodes.values() if node.state is RUNNING]
