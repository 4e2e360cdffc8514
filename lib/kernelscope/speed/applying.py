"""`apply`: a callable that follows the plan of a result where it was proved, and is the bare model everywhere else."""

import threading
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from importlib import import_module
from typing import Any, Self

import torch
from torch import nn

from kernelscope.calls.call import Call, as_call, name_of, signature
from kernelscope.calls.keywords import defaults_of, position_in
from kernelscope.calls.walk import walk
from kernelscope.errors import KernelscopeError, UsageError, shorten
from kernelscope.plans.clones import Function
from kernelscope.plans.guard import JUST_WRITTEN, Guard
from kernelscope.plans.migration import migrated
from kernelscope.plans.models import architecture_of, named_in
from kernelscope.plans.plan import Step, build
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
OWN_HOOKS = ("_forward_", "_backward_", "_is_full_backward_hook", "_compiled_call_impl")


@dataclass(frozen=True)
class Usage:
    """How many calls there were, how many of them ran the plan, and how many did not for each reason."""

    calls: int
    planned: int
    reasons: dict[str, int]


class Planned:
    """What `apply` gives for a function. Several threads may call it at once."""

    def __init__(self, saved: Mapping[str, Any], fn: Function) -> None:
        self.__wrapped__, self.__name__, self.__signature__ = fn, name_of(fn), signature(fn)
        self._saved, self._steps = saved, [Step.loaded(step) for step in saved["steps"]]
        self._defaults = {name: decode(value) for name, value in saved["defaults"].items()}
        self._guards = [Guard(self._steps, Signature(**saved["signature"]))] if saved["signature"] else []
        self._late_proofs = 0 if self._guards or not self._steps else MAX_LATE_PROOFS
        # Without a default, a setting that was seen to fail at other shapes has nothing to fall back on.
        self._bare = build([step for step in self._steps if step.kind == "only_at_shapes"], fn, {}, ())
        self._reason = NO_STEP
        self._counts, self._lock = Counter[str](), threading.RLock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Planned, (self._saved, self.__wrapped__)

    def __repr__(self) -> str:
        return f"<{self.__name__} with {', '.join(step.kind for step in self._steps) or 'no change'}>"

    @property
    def plan_usage(self) -> Usage:
        with self._lock:
            return Usage(self._counts.total(), self._counts[""], {why: n for why, n in self._counts.items() if why})

    def _as_proved(self, call: Call, proved: Signature) -> Call:
        """With each argument by position or by name as in the proof, and without a default that is merely spelt out."""
        names = [f"kwargs[{name!r}]" for name in call.kwargs]
        if (
            len(call.args) == proved.positional and all(map(proved.arguments.__contains__, names))
        ) or not self.__signature__:
            return call
        parameters, defaults = list(self.__signature__.parameters.values()), defaults_of(call.fn)
        if any(
            each.kind is not each.POSITIONAL_OR_KEYWORD for each in parameters[: max(len(call.args), proved.positional)]
        ):
            return call
        given = dict(zip((each.name for each in parameters), call.args, strict=False))
        first = [each.name for each in parameters[: proved.positional]]
        if len(given) < len(call.args) or given.keys() & call.kwargs.keys() or not {*first} <= {*given, *call.kwargs}:
            return call
        given |= call.kwargs
        args = tuple(map(given.pop, first))
        spelt_out = (
            name for name, value in given.items() if isinstance(value, PLAIN) and defaults.get(name, self) is value
        )
        dropped = {name for name in spelt_out if f"kwargs[{name!r}]" not in proved.arguments}
        return Call(call.fn, args, {name: value for name, value in given.items() if name not in dropped})

    def _choose(self, call: Call) -> Call | str:
        """The planned call, or why there is none."""
        reason = self._reason
        for guard in self._guards:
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
            result = import_module("kernelscope.speed.late_proof").prove(self._steps, call, self._saved["budget_bytes"])
        except KernelscopeError as error:
            return str(error).rstrip(".")
        if not (plan := result.details.get("plan")):
            return f"the plan was saved without a signature, and fails its proof: {result.summary}"
        self._guards.append(Guard(list(map(Step.loaded, plan["steps"])), Signature(**plan["signature"])))
        return ""

    def _count(self, reason: str) -> None:
        with self._lock:
            self._counts[
                reason if reason in self._counts or len(self._counts) < MAX_REASONS or not reason else OTHER_REASONS
            ] += 1

    def _warn_of_memory(self, call: Call, reason: str) -> None:
        """Only a split of the batch makes up for a larger input."""
        start = f"{self.__name__} may need more than its budget of {format_bytes(self._saved['budget_bytes'])}"
        most = None if any(step.kind == "split" for step in self._steps) else self._saved["elements"]
        if reason:
            warnings.warn(f"{start}. It runs whole, without its plan, since {reason}.", stacklevel=3)
        elif most and sum(tensor.numel() for tensor in call.tensors()) > most:
            warnings.warn(f"{start}. Its input is larger than the one that the plan was measured on.", stacklevel=3)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = Call(self.__wrapped__, args, kwargs)
        if self._defaults:
            call = Call(
                call.fn, args, {k: v for k, v in self._defaults.items() if position_in(call, k) is None} | kwargs
            )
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


class PlannedModule(nn.Module):
    """What `apply` gives for a module. Its layers, weights, mode and attributes are the model's own."""

    forward: Planned

    def __init__(self, planned: Planned) -> None:
        tables = {name: table for name, table in vars(nn.Module()).items() if name.startswith(OWN_HOOKS)}
        vars(self).update(tables, forward=planned, __wrapped__=planned.__wrapped__)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    @property
    def plan_usage(self) -> Usage:
        return self.forward.plan_usage

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith(OWN_HOOKS) or name == "forward":
            vars(self)[name] = value
        else:
            setattr(self.__wrapped__, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self.__wrapped__, name)

    def __getitem__(self, key: Any) -> Any:
        return self.__wrapped__[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self.__wrapped__[key] = value

    def __iter__(self) -> Iterator[Any]:
        yield from self.__wrapped__

    def __repr__(self) -> str:
        return f"{self.forward!r} for {self.__wrapped__!r}"

    def train(self, mode: bool = True) -> Self:
        self.__wrapped__.train(mode)
        return self

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        self.__wrapped__._apply(*args, **kwargs)
        return self


def _passed_on(name: str) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: getattr(self.__wrapped__, name)(*args, **kwargs)


# A model may have its own form of these.
for _name in ("state_dict", "load_state_dict", "_load_from_state_dict", "register_buffer", "register_parameter"):
    setattr(PlannedModule, _name, _passed_on(_name))


def _refuse_another_model(saved: Mapping[str, Any], fn: Function) -> None:
    while isinstance(fn, Planned | PlannedModule):
        fn = fn.__wrapped__
    if (name := name_of(fn)) != (wanted := saved["function"]):
        raise UsageError(f"This plan is for {wanted}, not for {name}. Pass {wanted}, or make a plan for {name}.")
    named, again = named_in(walk(Call(fn, (), {}))), "Make a plan for this one."
    for name, facts in saved["models"].items():
        if not isinstance(named.get(name), nn.Module):
            raise UsageError(f"This plan is for a call that uses {name}, {facts['text']}, and this has none. {again}")
        if (now := architecture_of(named[name]))["layers"] != facts["layers"]:
            other = "has other layers" if now["text"] == facts["text"] else f"is {now['text']}"
            raise UsageError(f"This plan is for {facts['text']}, and {name} {other}. {again}")


def apply(result: Result, fn: Callable[..., Any]) -> Callable[..., Any]:
    """A new callable that follows the plan of `tune`, `fit`, `speed_up` or `investigate`. For a module it is a module.

    A call for which the plan was not proved goes to `fn` itself, and `plan_usage` says how many did, and why. `fn` and
    its model are never changed. A plan is data, so a loaded result will do, and no code in it is run.
    """
    if not isinstance(result, Result):
        raise UsageError(f"apply takes a result and then the function, not a {type(result).__name__} first.")
    as_call(fn, (), None)
    planning = [part for part in (result, *result.parts) if "plan" in part.details]
    if not planning:
        raise UsageError(f"A result of {result.investigation} has no plan. ks.tune, ks.fit and ks.speed_up make one.")
    if len(planning) > 1:
        raise UsageError(f"This result has {len(planning)} plans. Give one of its parts.")
    if planning[0].details["plan"] is None:
        raise UsageError(f"This result has no plan. {planning[0].summary}")
    try:
        saved = migrated(planning[0].details, fn)
        _refuse_another_model(saved, fn)
        planned = Planned(saved, fn)
    except UsageError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise UsageError(f"The plan in this result is damaged: {shorten(repr(error))}.") from None
    return PlannedModule(planned) if isinstance(fn, nn.Module) else planned
