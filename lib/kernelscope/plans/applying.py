"""`apply`: a new callable that follows the plan of a result, on the model that the plan was made for."""

import ctypes
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from kernelscope.calls.call import Call, as_call, name_of, signature
from kernelscope.calls.walk import walk
from kernelscope.errors import UsageError, shorten
from kernelscope.plans.code import code_of
from kernelscope.plans.models import ZERO, describe, form_of, models_in, named_in
from kernelscope.plans.plan import COPYING_WEIGHTS, SPLITTING, Step, build
from kernelscope.results.result import Result

# What is proved of these in eval mode does not hold in training, where a batch norm mixes the samples.
NEEDING_THE_MODE = {*SPLITTING, *COPYING_WEIGHTS, "without_autograd"}

AGAIN = "Make a plan for this one."


def plan_details(plan: Sequence[Step], call: Call, notes: Sequence[str] = ()) -> dict[str, Any]:
    """What a result keeps of a plan. docs/format.md describes it."""
    models = models_in(named_in(walk(call)))
    own = named_in(walk(Call(call.fn, (), {})))
    saved = {
        "steps": [step.saved() for step in plan],
        "function": name_of(call.fn),
        "models": {name: describe(model) | {"is_argument": name not in own} for name, model in models.items()},
        "positional": len(call.args),
        "form": form_of(call),
    }
    return {"plan": saved, "code": code_of(plan, call, notes)}


def _stamp(tensor: Tensor) -> tuple[int, int, bytes]:
    """A fused optimizer leaves the version as it is, so the first element is read too: by address, which is quick."""
    address = tensor.data_ptr()
    first = ctypes.string_at(address, tensor.element_size()) if address and tensor.is_cpu and tensor.numel() else b""
    return address, 0 if tensor.is_inference() else tensor._version, first


def _wiring(module: nn.Module) -> tuple[int, ...]:
    return len(module._forward_hooks), len(module._forward_pre_hooks), *map(id, module._modules.values())


class Planned:
    """It builds the plan at the first call, and again if the weights that it has copied have changed."""

    def __init__(self, saved: Mapping[str, Any], fn: Callable[..., Any]) -> None:
        self.__wrapped__, self.__name__ = fn, name_of(fn)
        self._given: Callable[..., Any] = fn._given if isinstance(fn, Planned) else fn
        self._steps = [Step.loaded(step) for step in saved["steps"]]
        self._kinds = {step.kind for step in self._steps}
        self._models, self._form, self._positional = saved["models"], saved["form"], saved["positional"]
        self.__signature__ = signature(fn)
        self._built: Callable[..., Any] | None = None
        self._modules: list[nn.Module] = []
        self._seen: object = None
        # Such steps change the model for the length of a call, so threads must take turns.
        is_patching = any(step.settings.keys() & {"model", "optimizer"} for step in self._steps)
        self._lock = threading.RLock() if is_patching else nullcontext()
        own = {name: facts for name, facts in self._models.items() if not facts["is_argument"]}
        if (name := name_of(self._given)) != (wanted := saved["function"]):
            raise UsageError(f"This plan is for {wanted}, not for {name}. Pass {wanted}, or make a plan for {name}.")
        self._match(own, named_in(walk(Call(self._given, (), {}))))

    def _match(self, expected: Mapping[str, Any], named: Mapping[str, Any]) -> None:
        for name, facts in expected.items():
            if not isinstance(named.get(name), nn.Module):
                raise UsageError(
                    f"This plan is for a call that uses {name}, {facts['text']}, and this has none. {AGAIN}"
                )
            now = describe(named[name])
            if now["layers"] != facts["layers"]:
                other = "has other layers" if now["text"] == facts["text"] else f"is {now['text']}"
                raise UsageError(f"This plan is for {facts['text']}, and {name} {other}. {AGAIN}")
            if now["modes"] != facts["modes"] and self._kinds & NEEDING_THE_MODE:
                raise UsageError(
                    f"train() or eval() has put {name} in another mode than the one that this plan was checked in. "
                    "Switch it back, or call the model itself."
                )

    def _as_planned(self, call: Call) -> Call:
        """With as many positional arguments as the plan knows, however the caller has passed them."""
        if len(call.args) != self._positional and self.__signature__:
            with suppress(KeyError):
                given = dict(zip(call.argument_names(), call.args, strict=True)) | call.kwargs
                names = list(self.__signature__.parameters)[: self._positional]
                call = Call(call.fn, tuple(map(given.pop, names)), given)
        form = form_of(call)
        for path in sorted(form.keys() | self._form.keys()):
            before = self._form.get(path, "not given")
            now = form.get(path, "something else" if before == ZERO else "missing")
            if now != before and now != ZERO:
                raise UsageError(
                    f"This plan splits the call, and was checked when {path} was {before}. Now it is {now}. {AGAIN}"
                )
        return call

    def _state(self, call: Call) -> object:
        """All that the built plan depends on."""
        passed = [id(each) for each in (*call.args, *call.kwargs.values()) if isinstance(each, nn.Module | Optimizer)]
        modes = [module.training for module in self._modules] if self._kinds & NEEDING_THE_MODE else None
        copied = self._modules if self._kinds & COPYING_WEIGHTS else []
        weights = [t for m in copied for table in (m._parameters, m._buffers) for t in table.values() if t is not None]
        return passed, modes, list(map(_stamp, weights)), list(map(_wiring, copied))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = Call(self._given, args, kwargs)
        if self._kinds & SPLITTING:
            call = self._as_planned(call)
        with self._lock:
            if self._built is None or self._state(call) != self._seen:
                named = named_in(walk(call))
                self._match(self._models, named)
                self._modules = [module for model in models_in(named).values() for module in model.modules()]
                self._built, self._seen = build(self._steps, self.__wrapped__, named), self._state(call)
            return self._built(*call.args, **call.kwargs)

    def __repr__(self) -> str:
        return f"<{self.__name__} with {', '.join(step.kind for step in self._steps) or 'no change'}>"


def apply(result: Result, fn: Callable[..., Any]) -> Callable[..., Any]:
    """A new callable that follows the plan of `tune`, `fit`, `speed_up` or `investigate`.

    `fn` and its model are left as they were. A plan is data, so a loaded result will do, and no code in it is run.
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
        return Planned(planning[0].details["plan"], fn)
    except UsageError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise UsageError(f"The plan in this result is damaged: {shorten(repr(error))}.") from None
