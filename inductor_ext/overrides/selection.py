"""Which override computes a call of an op, and why the others do not."""

import collections
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from .. import switches
from ..errors import OptionError, OverrideError, nearest
from ..options import Options
from ..report import Decision, Loss, Verdict
from . import languages, registry, torch_native
from .fingerprint import Fingerprint
from .registry import BUILTIN, FASTEST, INDUCTOR, NATIVE, Override, is_pattern, op_name

OWN_LOWERING = Override(INDUCTOR, group=INDUCTOR)


convolution_precision = functools.partial(torch._C._get_fp32_precision_getter, "cuda", "conv")


@dataclasses.dataclass(frozen=True)
class State:
    """All that decides which overrides a graph gets. Equal states share compiled code."""

    overrides: tuple[Override, ...]  # in the default order
    options: Options
    scope: switches.Scope
    aot_enabled: bool
    convolution_precision: str  # which built-in kernels bake in, and no guard of Dynamo's covers

    @staticmethod
    def now(options: Options, builtins: Sequence[Override]) -> "State":
        users = sorted(registry.registered(), key=lambda each: each.priority)[::-1]
        overrides = (*users, *torch_native.overrides(), *builtins)
        return State(overrides, options, switches.scope.get(), registry.aot_enabled(), convolution_precision())


def call_with(
    entry: Override, function: Any, role: str, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    """Passes the op's defaults too, as far as the function has parameters for them."""
    args, kwargs = list(args), dict(kwargs)
    try:
        signature = inspect.signature(function)
    except ValueError:
        return function(*args, **kwargs)

    def fits(*more: Any, **named: Any) -> bool:
        try:
            signature.bind_partial(*args, *more, **kwargs, **named)
        except TypeError:
            return False
        return True

    for position, formal in enumerate(() if is_pattern(op) else op._schema.arguments):
        if formal.has_default_value() and formal.name not in kwargs:
            if formal.kwarg_only and fits(**{formal.name: None}):
                kwargs[formal.name] = formal.default_value
            elif not formal.kwarg_only and position == len(args) and fits(None):
                args.append(formal.default_value)
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        wanted = inspect.signature(op) if is_pattern(op) else op._schema
        raise OverrideError(
            f"{entry}: its {role} takes {signature}, but {op_name(op)} is called as {wanted}: {error}"
        ) from None
    return function(*args, **kwargs)


def device_of(args: Any, kwargs: Mapping[str, Any]) -> torch.device:
    devices = [
        each.device for each in torch.utils._pytree.tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)
    ]
    return next((each for each in devices if each.type != "cpu"), torch.device(kwargs.get("device") or "cpu"))


class Selector:
    """Applies one State to one graph, and keeps its decisions."""

    def __init__(self, state: State, timed: Mapping[str, str] | None = None) -> None:
        self.state = state
        self.timed = timed or {}  # for each op, the winner that timing found
        self.decisions: list[Decision] = []
        self.by_target: dict[Any, list[Override]] = collections.defaultdict(list)
        for entry in state.overrides:
            for target in entry.targets:
                self.by_target[target].append(entry)
        self.disabled = {*state.options.disabled_overrides, *state.scope.disabled}
        self.disabled |= {languages.spelled(name) for name in self.disabled} & languages.LANGUAGES.keys()
        self.orders = self._orders()
        self._fingerprints: dict[Override, Fingerprint] = {}
        self._ordered: dict[Any, tuple[list[Override], list[Verdict]]] = {}

    def _orders(self) -> dict[Any, tuple[str, ...]]:
        order = self.state.options.override_order
        known = {each.name.lower() for each in self.state.overrides} | registry.names_ever() | {BUILTIN, NATIVE}
        for names, option, more in (
            (self.state.options.disabled_overrides, "disabled_overrides", languages.LANGUAGES),
            (self.state.scope.disabled, "overrides.disabled", languages.LANGUAGES),
            *(
                (names, "override_order", (INDUCTOR, FASTEST))
                for names in (order.everywhere, *dict(order.by_op).values())
            ),
        ):
            for name in names:
                if name not in known and languages.spelled(name) not in more and not name.startswith(f"{NATIVE}:"):
                    raise OptionError(f"{option} names {name!r}, which is no override.{nearest(name, [*known, *more])}")
        orders: dict[Any, tuple[str, ...]] = {}
        for name, names in sorted(order.by_op, key=lambda pair: hasattr(registry.find_op(pair[0]), "_schema")):
            patterns = [each for each in self.by_target if is_pattern(each) and op_name(each).lower() == name.lower()]
            op = registry.find_op(name)
            if op is None and not patterns:
                spelled = name if "::" in name else f"aten::{name}"
                raise OptionError(
                    f"override_order has the key {name!r}, which is no op.{nearest(spelled, registry.op_names())}"
                )
            orders.update(dict.fromkeys([*patterns, *(registry.overloads(op) if op else ())], names))
        return orders

    def fingerprint(self, entry: Override) -> Fingerprint:
        if entry not in self._fingerprints:
            pattern = entry.op if is_pattern(entry.op) else str(entry.op)
            self._fingerprints[entry] = Fingerprint(entry.function, entry.cond, entry.backward, pattern)
        return self._fingerprints[entry]

    def language(self, entry: Override) -> str:
        if entry.language or entry.group != registry.USER:
            return entry.language or "python"
        found = self.fingerprint(entry).languages
        return next((name for name in reversed(languages.LANGUAGES) if name in found), "python")

    @functools.cached_property
    def digest(self) -> str:
        """Covers whatever could change the code that this selector leads to."""
        state = self.state
        entries = [
            (
                each.name,
                each.device,
                each.unconditional,
                each.language,
                self._excluded(each),
                each.group == BUILTIN or self.fingerprint(each).digest,
            )
            for each in state.overrides
        ]
        return Fingerprint(repr(entries), vars(state.options), self.timed, state.convolution_precision).digest

    def _excluded(self, entry: Override) -> tuple[Loss, str] | None:
        scope, language = self.state.scope, self.language(entry)
        if entry.unconditional:
            return (Loss.DISABLED, "masked") if scope.unconditional_masked else None
        if scope.all_disabled or {entry.name.lower(), entry.group} & self.disabled:
            return Loss.DISABLED, ""
        if entry.group == BUILTIN and not self.state.aot_enabled:
            return Loss.DISABLED, "built-in kernels are off"
        if language in self.disabled or (entry.group == NATIVE and entry.name.partition(":")[2] in self.disabled):
            return Loss.DISABLED, "its language is off"
        absent = _why_absent(language)
        return (Loss.ABSENT, absent) if absent else None

    def order_for(self, op: Any) -> tuple[str, ...]:
        return self.orders.get(op, self.state.options.override_order.everywhere)

    def candidates(self, op: Any, device: torch.device) -> tuple[list[Override], list[Verdict]]:
        """Those to try, in order, and the verdicts on the rest."""
        if (op, device) not in self._ordered:
            self._ordered[op, device] = self._order(op, device)
        return self._ordered[op, device]

    def _order(self, op: Any, device: torch.device) -> tuple[list[Override], list[Verdict]]:
        names = self.order_for(op)
        asked = {*names, NATIVE} if FASTEST in names else set(names)
        if FASTEST in names:
            names = (self.timed[op_name(op)].lower(),) if op_name(op) in self.timed else ()
        usable, out = [], []
        for entry in self.by_target.get(op, ()):
            if entry.device and not {device.type, str(device)} & set(entry.device):
                if entry.group == registry.USER:
                    out.append(Verdict(entry.name, Loss.DEVICE, f"it is for {', '.join(entry.device)}"))
            elif excluded := self._excluded(entry):
                out.append(Verdict(entry.name, *excluded))
            elif hidden := self._hidden_by(entry):
                out.append(Verdict(entry.name, Loss.ORDER, f"it would hide {hidden} from its override"))
            elif entry.on_request and not {entry.name.lower(), entry.group} & asked:
                out.append(Verdict(entry.name, Loss.DISABLED, "torch's own overrides apply only if 'native' is named"))
            else:
                usable.append(entry)

        def rank(entry: Override) -> int:
            return min(
                (names.index(name) for name in (entry.name.lower(), entry.group) if name in names), default=len(names)
            )

        movable = sorted([*(each for each in usable if not each.unconditional), OWN_LOWERING], key=rank)
        ordered = self._reordered(op, device, movable)
        out += [
            Verdict(each.name, Loss.ORDER, "override_order_fn left it out") for each in movable if each not in ordered
        ]
        return [*(each for each in usable if each.unconditional), *ordered], out

    def _hidden_by(self, entry: Override) -> str | None:
        if not entry.hides:
            return None
        overridden = map(op_name, self.targets(lambda each: each.group == registry.USER))
        return next((name for name in overridden if any(part in name for part in entry.hides)), None)

    def _reordered(self, op: Any, device: torch.device, candidates: list[Override]) -> list[Override]:
        function = self.state.options.override_order_fn
        if function is None or len(candidates) == 1:
            return candidates
        result = function(op, device.type, list(candidates))
        chosen = list(result) if isinstance(result, Iterable) else [result]
        if not all(each in candidates for each in chosen):
            raise OptionError(
                f"override_order_fn {op_name(function)} must return some of its candidates, not {result!r}"
            )
        return list(dict.fromkeys([*chosen, OWN_LOWERING]))

    def choose(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], source: str) -> tuple[Override, Decision]:
        """The arguments are fake tensors. A condition that depends on a dynamic size leaves a guard."""
        candidates, out = self.candidates(op, device_of(args, kwargs))
        candidates = [each for each in candidates if not each.rewrite]
        verdicts = []
        winner = OWN_LOWERING
        for winner in candidates:
            if self._accepts(winner, op, args, kwargs):
                break
            verdicts.append(Verdict(winner.name, Loss.CONDITION))
        loss = Loss.SLOWER if op_name(op) in self.timed else Loss.ORDER
        verdicts += [Verdict(each.name, loss) for each in candidates[len(verdicts) + 1 :]]
        return winner, Decision(op_name(op), source, winner.name, (*verdicts, *out))

    def is_on(self, entry: Override) -> bool:
        return self._excluded(entry) is None

    def allows(self, entry: Override, op: Any, device: torch.device) -> bool:
        """Whether nothing but other built-in kernels comes before a built-in one."""
        candidates = self.candidates(op, device)[0]
        return entry in candidates and all(each.group == BUILTIN for each in candidates[: candidates.index(entry)])

    def note_rewrite(self, entry: Override, op: Any, source: str) -> None:
        self.decisions.append(Decision(op_name(op), source, entry.name))

    def note(self, decision: Decision) -> None:
        if decision.winner != INDUCTOR or decision.losers:
            self.decisions.append(decision)

    @staticmethod
    def _accepts(entry: Override, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        try:
            return entry.cond is None or bool(call_with(entry, entry.cond, "condition", op, args, kwargs))
        except OverrideError:
            raise
        except Exception as error:
            raise OverrideError(f"{entry}: its condition raised {type(error).__name__}: {error}") from error

    def targets(self, test: Callable[[Override], bool]) -> list[Any]:
        """The ops and patterns that have an override which passes `test`."""
        return [target for target, entries in self.by_target.items() if any(map(test, entries))]


_why_absent = functools.cache(languages.why_absent)
