"""Stands before users' functions: swaps in fakes, injects faults, and notes what really ran."""

import contextlib
import inspect
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import anyio
import attrs

from perdure.actors.live import Displaced
from perdure.graph import facts as f
from perdure.graph.errors import BadValue, NotPerformed, PerdureError, UsageError, quote
from perdure.graph.values import digest, encode
from perdure.testing.faults import InjectedFault
from perdure.testing.scan import EARLY_START, ONE_WRITER, SILENT_REPEAT, items_ruled_on, moved_items

if TYPE_CHECKING:
    from perdure.testing.hosts import Host
    from perdure.testing.simulation import Simulation

Function = Callable[..., Any]


@attrs.define(eq=False)
class Deed:
    """An effect: what the facts say of it, and what really became of it."""

    intent: f.Intended
    status: str = f.OPEN
    happened: bool | None = False  # None if its function began and did not return
    result: Any = None
    excused: bool = False  # it was undone, or a person allowed a repeat
    undoes: "Deed | None" = None
    permits: "list[Host]" = attrs.field(factory=list)  # who has committed an intent and not yet called


@attrs.define
class _Call:
    host: "Host"
    role: str
    name: str
    run: str
    node: str
    before_seconds: float = 0.0
    after_seconds: float = 0.0  # deaf to cancellation
    fails: str | None = None  # before or after
    result: Any = None

    def __str__(self) -> str:
        return f"the {self.role} {quote(self.name)} of {quote(self.node)}"


class Witness:
    def __init__(self, simulation: "Simulation", fakes: Mapping[str, Function]) -> None:
        self._simulation, self._fakes, self._registry = simulation, fakes, simulation.app.registry
        self.deeds: dict[tuple[str, str], list[Deed]] = {}  # by run and node
        self.in_flight: dict[int, _Call] = {}
        self._by_number: dict[tuple[str, int], Deed] = {}
        self._item_values: dict[str, dict[str, str]] = {}
        self._claims: Counter[tuple[Host, str, str]] = Counter()  # committed, and not yet used

    def saw(self, host: "Host", run: str, seq: int, fact: f.Fact) -> None:
        if isinstance(fact, f.Claimed):
            self._claims[host, run, fact.node] += 1
        elif isinstance(fact, f.Intended) and fact.child is None:
            deeds = self.deeds.setdefault((run, fact.node), [])
            deed = next((deed for deed in reversed(deeds) if deed.intent.key == fact.key), None)
            recalled = deed and deed.status in (f.OPEN, f.RAISED) and fact.idempotent and not deed.excused
            if deed is None or not recalled:
                deed = Deed(fact, undoes=self._by_number.get((run, fact.undoes or 0)))
                deeds.append(deed)
            deed.status, self._by_number[run, seq] = f.OPEN, deed
            deed.permits += [] if fact.changed else [host]
        elif isinstance(fact, f.Settled) and (deed := self._by_number.get((run, fact.effect))):
            deed.status = fact.status
            if fact.by == "person" and fact.status == f.VOID:
                self._excuse(run, deed.intent.node, fact.key)
            elif fact.by == "reconcile" and fact.status == f.VOID and deed.happened:
                what = f"the effect {quote(fact.key)} of {quote(fact.node)}"
                self._simulation.note(host.name, f"{what} is reconciled as not done, but it was")
        elif isinstance(fact, f.Expanded):
            for node in moved_items(self._item_values.setdefault(run, {}), fact):
                self._excuse(run, node, None)
        elif isinstance(fact, f.Patched) and fact.effects in ("repeat", "compensate"):
            items = items_ruled_on((node for of, node in self.deeds if of == run), fact)
            for node in (*fact.removed, *fact.reset, *items):
                self._excuse(run, node, None)

    def _excuse(self, run: str, node: str, key: str | None) -> None:
        for deed in self.deeds.get((run, node), ()):
            deed.excused |= key in (None, deed.intent.key)

    # Calls

    def substitute(self, host: "Host", role: str, name: str, run: str, node: str, real: Function) -> Function:
        call = _Call(host, role, name, run, node)
        function = self._fake(call, real)
        self._draw_faults(call)

        async def in_loop(*arguments: Any, **keywords: Any) -> Any:
            with self._under_way(call):
                if call.before_seconds:
                    await anyio.sleep(call.before_seconds)
                with self._calling(call, arguments, keywords):
                    result = function(*arguments, **keywords)
                    call.result = await result if inspect.isawaitable(result) else result
                if call.after_seconds:
                    with anyio.CancelScope(shield=True):
                        await anyio.sleep(call.after_seconds)
            return call.result

        def in_thread(*arguments: Any, **keywords: Any) -> Any:
            with self._under_way(call):
                if call.before_seconds:
                    host.in_loop(lambda: anyio.sleep(call.before_seconds))
                with self._calling(call, arguments, keywords):
                    result = function(*arguments, **keywords)
                    call.result = host.in_loop(lambda: result) if inspect.isawaitable(result) else result
                if call.after_seconds:
                    host.in_loop(lambda: anyio.sleep(call.after_seconds))
            return call.result

        is_async = (
            self._registry.actions[name].is_async if role == "body" else inspect.iscoroutinefunction(real)
        )
        return in_loop if is_async else in_thread

    def _is_effect(self, call: _Call) -> bool:
        return call.role == "effect" or (call.role == "body" and self._registry.actions[call.name].effect)

    def _fake(self, call: _Call, real: Function) -> Function:
        name = f"{call.name}.{call.role}" if call.role in ("reconcile", "undo") else call.name
        if name in self._fakes:
            return self._fakes[name]
        if call.role == "reconcile":
            return lambda *arguments, **keywords: self._reconcile(call, arguments, keywords)
        if call.role == "undo":
            return lambda *arguments, **keywords: None
        if self._is_effect(call):
            example = f"fakes={{{quote(name)}: a_stand_in}}"
            refusal = UsageError(
                f"{call} has no fake, and a simulation performs no real effect; pass {example}"
            )
            self._simulation.refuse(refusal)
            raise refusal
        return real

    def _draw_faults(self, call: _Call) -> None:
        dice, timeout = self._simulation.dice, None
        if call.role == "body":
            timeout = self._registry.actions[call.name].timeout
        call.before_seconds = dice.choice((0, dice.random() * min(0.003, (timeout or 1) / 100)))
        if dice.strikes("body_failure"):
            call.fails = dice.choice(("before", "after"))
            call.host.say(f"! body_failure of {call}, {call.fails} its work")
        elif dice.strikes("body_hang"):
            call.before_seconds = 2 * timeout if timeout else dice.seconds(10, 1000)
            call.host.say(f"! body_hang of {call}, for {call.before_seconds:.3f}s")
        elif dice.strikes("body_late"):
            call.after_seconds = dice.seconds(0.002, 20)
            call.host.say(f"! body_late of {call}, by {call.after_seconds:.3f}s")

    @contextlib.contextmanager
    def _under_way(self, call: _Call) -> Iterator[None]:
        if call.host.lost:
            raise Displaced
        if call.role == "body":
            self._check_entry(call)
        self.in_flight[id(call)] = call
        try:
            yield
        finally:
            del self.in_flight[id(call)]
        if call.fails:
            raise InjectedFault("a failure, after the work was done")

    def _check_entry(self, call: _Call) -> None:
        violate, actions = self._simulation.violate, self._registry.actions
        self._claims[call.host, call.run, call.node] -= 1
        if self._claims[call.host, call.run, call.node] < 0:
            violate(EARLY_START, call.run, f"{call} started without a committed claim of its own")
        for other in self.in_flight.values() if actions[call.name].kind == "execute" else ():
            writes = other.role == "body" and actions[other.name].kind == "execute" and other.run == call.run
            # Nothing can stop a body whose owner has stalled. The facts must keep its result out.
            apart = other.host is not call.host and (other.host.suspected or call.host.suspected)
            if writes and not other.host.lost and not apart:
                violate(ONE_WRITER, call.run, f"{call} started while {other} was running")

    @contextlib.contextmanager
    def _calling(self, call: _Call, arguments: Any, keywords: Any) -> Iterator[None]:
        if call.host.lost:
            raise Displaced
        if call.fails == "before":
            raise InjectedFault("a failure, before any work was done")
        deed = self._deed(call, arguments, keywords) if self._is_effect(call) or call.role == "undo" else None
        before = deed.happened if deed else None
        if deed is not None:
            deed.happened = before or None
            call.host.say(f"> {call} is called")
        try:
            yield
        except NotPerformed:
            if deed is not None:
                deed.happened = before
            raise
        except UsageError as error:
            if "has no workspace" in str(error):
                self._simulation.refuse(
                    UsageError(f"{call} uses a workspace, which is not simulated; fake it")
                )
            raise
        except RuntimeError as error:
            if "no running event loop" in str(error) or "no current event loop" in str(error):
                advice = "simulations run on trio, so write it with anyio, or give it a fake"
                self._simulation.refuse(UsageError(f"{call} needs asyncio; {advice}"))
            raise
        if deed is not None:
            deed.happened, deed.result = True, call.result
            if deed.undoes is not None:
                deed.undoes.happened = False

    # Effects

    def _deed(self, call: _Call, arguments: Any, keywords: Any) -> Deed | None:
        """The effect that this call performs."""
        deeds, violate = self.deeds.get((call.run, call.node), []), self._simulation.violate
        if call.role == "undo":  # its intent serves again after a crash, if it is known not to have happened
            deed = next((deed for deed in reversed(deeds) if deed.undoes), None)
        else:
            whole = call.role == "body"
            permitted = [d for d in deeds if call.host in d.permits and (d.intent.key == f.BODY) == whole]
            deed = next(iter(self._matching(permitted, call, arguments, keywords)), None)
        if deed is None:
            violate(SILENT_REPEAT, call.run, f"{call} was called without a committed intent of its own")
            return None
        deed.permits = [host for host in deed.permits if host is not call.host]
        for other in deeds if not deed.intent.idempotent and call.role != "undo" else ():
            same = (other.intent.key, other.intent.tool) == (deed.intent.key, deed.intent.tool)
            if same and other.happened and not other.excused and not deed.excused:
                violate(SILENT_REPEAT, call.run, f"{call} was performed again, as {quote(deed.intent.key)}")
        return deed

    def _matching(self, deeds: list[Deed], call: _Call, arguments: Any, keywords: Any) -> list[Deed]:
        """Of some effects, those that a call can be about; the likeliest comes first."""
        deeds = [deed for deed in deeds if deed.intent.tool == call.name and deed.undoes is None]
        if len(deeds) > 1 and call.role != "body":
            with contextlib.suppress(BadValue):
                values = (self._registry.dump_argument(v, "") for v in (*arguments, *keywords.values()))
                given = sorted(digest(encode(value)) for value in values)
                deeds = [deed for deed in deeds if _argument_digests(deed.intent) == given] or deeds
        return sorted(deeds, key=lambda deed: -deed.intent.claim)

    def _reconcile(self, call: _Call, arguments: Any, keywords: Any) -> Any:
        """Answer as a sound `reconcile` would, from what really happened."""
        every = self.deeds.get((call.run, call.node), [])
        doubts = [deed.undoes or deed for deed in every if deed.status == f.OPEN]
        deeds = self._matching(doubts, call, arguments, keywords)
        if deeds and all(deed.happened for deed in deeds):
            return deeds[0].result
        if deeds and all(deed.happened is False for deed in deeds):
            return NotPerformed
        raise PerdureError(f"the simulator cannot tell; add a fake for {quote(call.name + '.reconcile')}")


def _argument_digests(intent: f.Intended) -> list[str]:
    return sorted(ref.digest for ref in (*intent.arguments, *intent.keywords.values()))
