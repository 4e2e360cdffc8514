"""`apply`: a callable that follows the plan of a result where it was proved, and is the bare model everywhere else."""

import math
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial, wraps
from importlib import import_module
from itertools import takewhile
from types import MethodType
from typing import Any

import torch
from torch import nn

from kernelscope.call.call import Call, as_call, name_of, signature
from kernelscope.call.keywords import defaults_of, position_in
from kernelscope.call.walk import walk
from kernelscope.errors import KernelscopeError, UsageError, shorten
from kernelscope.plans.clones import Function, clone_of
from kernelscope.plans.guard import JUST_WRITTEN, Guard
from kernelscope.plans.migration import migrated
from kernelscope.plans.models import architecture_of, named_in
from kernelscope.plans.plan import Step, build, elements_at_once
from kernelscope.plans.signature import Signature
from kernelscope.plans.steps import FALLBACK
from kernelscope.plans.surroundings import PLAIN
from kernelscope.quantities import format_bytes
from kernelscope.results.result import Result
from kernelscope.results.values import decode
from kernelscope.systems import require_posix
from kernelscope.versions import is_compiling

NO_STEP = "the plan changes nothing"

# A number among the arguments may give each call a reason of its own.
MAX_REASONS, OTHER_REASONS = 50, "other reasons"

# A plan that was saved without a signature is proved on up to this many of the calls that it meets.
MAX_LATE_PROOFS = 3

# A planned module has these tables of its own. All else is its model's.
OWN_HOOKS = ("_forward_", "_backward_", "_is_full_backward_hook")


@dataclass(frozen=True)
class PlanUsage:
    """How many calls there were, how many of them ran the plan, and how many did not for each reason."""

    calls: int
    planned: int
    reasons: dict[str, int]


def _guard_of(saved: Mapping[str, Any]) -> Guard | None:
    steps = list(map(Step.loaded, saved["steps"]))
    return Guard(steps, Signature(**saved["signature"])) if saved["signature"] else None


class Planned:
    """What `apply` gives for a function. Several threads may call it at once."""

    def __init__(self, saved: Mapping[str, Any], fn: Function) -> None:
        self.__wrapped__, self.__name__, self.__signature__ = fn, name_of(fn), signature(fn)
        self._saved, self._steps = saved, [Step.loaded(step) for step in saved["steps"]]
        self._defaults = {name: decode(value) for name, value in saved["defaults"].items()}
        self._guards = [guard] if (guard := _guard_of(saved)) else []
        self._late_proofs = 0 if self._guards or not self._steps else MAX_LATE_PROOFS
        self._by_size = [(elements, _guard_of(plan)) for elements, plan in saved.get("by_size", ())]
        # Without a default, a setting that was seen to fail at other shapes has nothing to fall back on.
        self._bare = build([step for step in self._steps if step.kind == "only_at_shapes"], fn, {}, ())
        self._reason = NO_STEP
        self._counts, self._lock = Counter[str](), threading.RLock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Planned, (self._saved, self.__wrapped__)

    def __repr__(self) -> str:
        steps = [*self._steps, *(step for _, guard in self._by_size if guard for step in guard.plan)]
        return f"<{self.__name__} with {', '.join(dict.fromkeys(step.kind for step in steps)) or 'no change'}>"

    @property
    def plan_usage(self) -> PlanUsage:
        with self._lock:
            return PlanUsage(self._counts.total(), self._counts[""], {why: n for why, n in self._counts.items() if why})

    def _as_proved(self, call: Call, proved: Signature) -> Call:
        """With each argument by position or by name as in the proof, and without a default that is merely spelt out."""
        names = [f"kwargs[{name!r}]" for name in call.kwargs]
        is_as_proved = len(call.args) == proved.positional and all(map(proved.arguments.__contains__, names))
        if is_as_proved or not self.__signature__:
            return call
        parameters, defaults = list(self.__signature__.parameters.values()), defaults_of(call.fn)
        by_position = parameters[: max(len(call.args), proved.positional)]
        if any(each.kind is not each.POSITIONAL_OR_KEYWORD for each in by_position):
            return call
        given = dict(zip((each.name for each in parameters), call.args, strict=False))
        first = [each.name for each in parameters[: proved.positional]]
        if len(given) < len(call.args) or given.keys() & call.kwargs.keys() or not {*first} <= {*given, *call.kwargs}:
            return call
        given |= call.kwargs
        args = tuple(map(given.pop, first))
        plain = (name for name, value in given.items() if isinstance(value, PLAIN))
        spelt_out = (name for name in plain if defaults.get(name, self) is given[name])
        dropped = {name for name in spelt_out if f"kwargs[{name!r}]" not in proved.arguments}
        return Call(call.fn, args, {name: value for name, value in given.items() if name not in dropped})

    def _guards_for(self, call: Call) -> Iterable[Guard]:
        """Of plans for several examples, the nearest in size comes first. One that gained nothing ends the list."""
        if not self._by_size:
            return self._guards
        size = call.elements()
        nearest = sorted(self._by_size, key=lambda pair: abs(math.log(pair[0] / size)))
        return filter(None, takewhile(bool, (guard for _, guard in nearest)))

    def _choose(self, call: Call) -> Call | str:
        """The planned call, or why there is none."""
        reason = self._reason
        for guard in self._guards_for(call):
            own = self._as_proved(call, guard.signature)
            if not isinstance(found := guard.planned(own), str):
                return Call(found, own.args, own.kwargs)
            reason = found
        if not self._late_proofs or reason == JUST_WRITTEN:
            return reason
        self._late_proofs -= 1
        self._reason = self._prove(call)
        return self._reason or self._choose(call)

    def _prove(self, call: Call) -> str:
        """Adds a guard for calls like this one, or says why not."""
        try:
            require_posix("The proof of a plan that has no signature")
            late_proof = import_module("kernelscope.optimize.late_proof")
            result = late_proof.prove(self._steps, call, self._saved["budget_bytes"])
        except KernelscopeError as error:
            return str(error).rstrip(".")
        if not (plan := result.details.get("plan")):
            return f"the plan was saved without a signature, and fails its proof: {result.summary}"
        self._guards += filter(None, [_guard_of(plan)])
        return ""

    def _count(self, reason: str) -> None:
        with self._lock:
            has_room = reason in self._counts or len(self._counts) < MAX_REASONS or not reason
            self._counts[reason if has_room else OTHER_REASONS] += 1

    def _warn_of_memory(self, call: Call, reason: str) -> None:
        start = f"{self.__name__} may need more than its budget of {format_bytes(self._saved['budget_bytes'])}"
        most = self._saved["elements"]
        if reason:
            warnings.warn(f"{start}. It runs whole, without its plan, since {reason}.", stacklevel=3)
        elif most and elements_at_once(self._steps, call.tensors()) > most:
            warnings.warn(f"{start}. Its input is larger than the one that the plan was measured on.", stacklevel=3)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = Call(self.__wrapped__, args, kwargs)
        if self._defaults:
            defaults = {name: value for name, value in self._defaults.items() if position_in(call, name) is None}
            call = Call(call.fn, args, defaults | kwargs)
        if is_compiling() or torch._C._is_tracing():  # the user's own torch.compile, export or trace
            return call()
        with self._lock:
            chosen = self._choose(call)
        if self._steps and self._saved["budget_bytes"]:
            self._warn_of_memory(call, chosen if isinstance(chosen, str) else "")
        if isinstance(chosen, str):
            self._count(chosen)
            return self._bare(*call.args, **call.kwargs)
        FALLBACK.reason = ""
        try:
            return chosen()
        finally:
            self._count(FALLBACK.reason)


def planned_module(planned: Planned, own: dict[str, Any] | None = None) -> Any:
    """What `apply` gives for a module: a clone of it, whose `forward` is the plan, and which has hooks of its `own`."""
    model: Any = planned.__wrapped__
    own = own or {name: table for name, table in vars(nn.Module()).items() if name.startswith(OWN_HOOKS)}

    @wraps(getattr(model.forward, "__func__", nn.Module.forward))
    def forward(_: Any, *args: Any, **kwargs: Any) -> Any:
        is_traced = any(isinstance(value, torch.fx.Proxy) for value in (*args, *kwargs.values()))
        return (model.forward if is_traced else planned)(*args, **kwargs)

    def set_attribute(module: Any, name: str, value: Any) -> None:
        if name in own or name == "forward":
            own[name] = value
            type.__setattr__(type(module), name, property(lambda _: own[name]))
        else:
            setattr(model, name, value)

    return clone_of(
        model,
        # A forward that was set on the model would hide a plain method.
        **{"forward": property(partial(MethodType, forward)) if "forward" in vars(model) else forward}
        | {name: property(partial(lambda name, _: own[name], name)) for name in own},
        compile=lambda _, *args, **kwargs: model.compile(*args, **kwargs),
        plan_usage=property(lambda _: planned.plan_usage),
        __wrapped__=property(lambda _: model),
        __call__=nn.Module._call_impl,
        __setattr__=set_attribute,
        __eq__=object.__eq__,
        __hash__=object.__hash__,
        __copy__=lambda _: planned_module(planned, dict(own)),
        __reduce_ex__=lambda *_: (planned_module, (planned, own)),
        __prepare_scriptable__=lambda _: model,
    )


def _refuse_another_model(saved: Mapping[str, Any], fn: Function) -> None:
    while hasattr(type(fn), "plan_usage"):
        fn = fn.__wrapped__  # type: ignore[attr-defined]
    if (name := name_of(fn)) != (wanted := saved["function"]):
        raise UsageError(f"This plan is for {wanted}, not for {name}. Pass {wanted}, or make a plan for {name}.")
    named, again = named_in(walk(Call(fn, (), {}))), "Make a plan for this one."
    for name, facts in saved["models"].items():
        if not isinstance(named.get(name), nn.Module):
            raise UsageError(f"This plan is for a call that uses {name}, {facts['text']}, and this has none. {again}")
        if (now := architecture_of(named[name]))["layers"] != facts["layers"]:
            other = "has other layers" if now["text"] == facts["text"] else f"is {now['text']}"
            raise UsageError(f"This plan is for {facts['text']}, and {name} {other}. {again}")


def plan_details(result: Result) -> dict[str, Any]:
    """Those of the result itself, or of its one part that has a plan. With several examples, those of the largest."""
    if not isinstance(result, Result):
        raise UsageError(f"Give a result and then the function, not a {type(result).__name__} first.")
    planning = [part for part in (result, *result.parts) if "plan" in part.details]
    if not planning:
        raise UsageError(f"A result of {result.investigation} has no plan. ks.tune, ks.fit and ks.speed_up make one.")
    if len(planning) > 1 and result.investigation != "speed_up":
        raise UsageError(f"This result has {len(planning)} plans. Give one of its parts.")
    if planning[0].details["plan"] is None:
        raise UsageError(f"This result has no plan. {planning[0].summary}")
    return planning[0].details


def saved_plan(result: Result, fn: Function) -> Mapping[str, Any]:
    """In today's form. One that is damaged, or is for another model, is refused."""
    details = plan_details(result)
    as_call(fn, (), None)
    try:
        saved = migrated(details, fn)
        _refuse_another_model(saved, fn)
        if result.investigation == "speed_up" and result.parts:
            planned = (part.details for part in result.parts if part.details.get("plan"))
            saved = {**saved, "by_size": [(each["example_elements"], each["plan"]) for each in planned]}
        Planned(saved, fn)
    except UsageError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise UsageError(f"The plan in this result is damaged: {shorten(repr(error))}.") from None
    return saved


def apply(result: Result, fn: Callable[..., Any]) -> Callable[..., Any]:
    """A new callable that follows the plan of `tune`, `fit`, `speed_up` or `investigate`. For a module it is a module.

    A call for which the plan was not proved goes to `fn` itself, and `plan_usage` says how many did, and why. `fn` and
    its model are never changed. A plan is data, so a loaded result will do, and no code in it is run.
    """
    planned = Planned(saved_plan(result, fn), fn)
    return planned_module(planned) if isinstance(fn, nn.Module) else planned
