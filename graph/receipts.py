"""Where receipts go under `reuse`: to the node's next execution, its heirs, or a map's new items."""

from collections import defaultdict, deque
from collections.abc import Collection, Iterable

from perdure.graph import facts as f
from perdure.graph.state import Effect, Node, State, Work


def _effects(work: Work) -> list[Effect]:
    every = [*work.effects, *work.records.values()]
    every += (effect for _, _, earlier in work.items for effect in _effects(earlier))
    return [effect for effect in every if isinstance(effect, Effect) and effect.performed]


def at_stake(nodes: Iterable[Node]) -> list[Effect]:
    """What the nodes, or those they stand in for, have or may have performed."""
    return list({effect: None for node in nodes if node.work for effect in _effects(node.work)})


def standing(work: Work | None, refiled: Collection[int]) -> Work | None:
    """The receipts alone, without steps, questions, and the effects whose files are put back."""
    effects = {effect for effect in _effects(work) if effect.id not in refiled} if work else ()
    if work is None or not effects:
        return None
    for effect in effects:
        effect.attempt = 0
    return Work(
        {key: known for key, known in work.records.items() if isinstance(known, Effect) and known in effects},
        [effect for effect in work.effects if effect in effects],
        items=[(id, value, left) for id, value, old in work.items if (left := standing(old, refiled))],
    )


def bequeath(receipts: Work, heir: Node) -> None:
    work = heir.open_work()
    for key, effect in receipts.records.items():
        if isinstance(effect, Effect) and (not effect.whole or effect.tool == heir.definition.action):
            work.records.setdefault(key, effect)
    if heir.definition.for_each is not None:
        work.items += receipts.items


def match_body(work: Work, action: str) -> None:
    """The receipt of a whole body answers only for the action that earned it."""
    known = [*work.effects, work.records.pop(f.BODY, None)]
    bodies = [e for e in known if isinstance(e, Effect) and e.whole and e.tool == action]
    if bodies:
        work.records[f.BODY] = max(bodies, key=lambda effect: effect.id)


def hand_down(state: State, node: Node) -> None:
    """A map has expanded again. Receipts follow an item's value if it has moved, or else keep their place."""
    work = node.work
    if work is None:
        return
    left, items = dict(enumerate(work.items)), node.items or []
    places = {id for id, _, _ in work.items}
    sources: dict[Node, str] = {}
    for by_place, by_value in ((True, True), (False, True), (True, False)):
        offers: dict[object, deque[int]] = defaultdict(deque)
        for index, (id, value, _) in left.items():
            offers[by_place and _place(id), by_value and value].append(index)
        for item in items:
            offer = offers.get((by_place and _place(item.id), by_value and item.item))
            if offer and item not in sources:
                sources[item], _, receipts = left.pop(offer.popleft())
                bequeath(receipts, item)
                item.open_work().effects += [effect for effect in receipts.effects if effect.node == item.id]
    work.items = list(left.values())
    for item in items:
        if work.records:
            bequeath(work, item)
        if item.id in places and sources.get(item) != item.id:
            state.salts[item.id] = state.revision  # another value has used this place's idempotency keys
    vacate(state, node, sources.values())


def vacate(state: State, node: Node, items: Iterable[str]) -> None:
    """These places of a map have lost their receipts. An item that fills an empty one needs new keys."""
    for id in items:
        if id not in state.nodes and id.rpartition("[")[0] == node.id:
            state.salts[id] = state.revision


def _place(item: str) -> str:
    return item.rpartition("[")[2]
