"""Changes that run the call, or its largest modules that export, on ONNX Runtime or OpenVINO."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property, partial
from importlib import metadata
from typing import Any

import torch
from torch import Tensor, nn

from kernelscope.call.subject import Subject
from kernelscope.call.transformers import is_idle_hook
from kernelscope.engine.dimensions.resizing import Cut
from kernelscope.errors import UsageError, shorten
from kernelscope.measure.devices import is_gpu
from kernelscope.optimize.speed_up.catalogue import COMPILER, Catalogue
from kernelscope.optimize.speed_up.module_calls import Varying, watch_calls
from kernelscope.optimize.trials import Trials
from kernelscope.plans import edits, graphs
from kernelscope.plans.int8 import most_harmed_first
from kernelscope.plans.models import parts_of
from kernelscope.plans.plan import Step
from kernelscope.plans.runtimes import ON_ONNX, RUNTIMES, OutsideTheProof, as_array, version_of
from kernelscope.plans.tracing import flattened, trace_call
from kernelscope.profile.changed_call import Change
from kernelscope.quantities import format_bytes, format_seconds, join_words, plural
from kernelscope.results.values import Named
from kernelscope.versions import COMPILED_CALLS_SINCE, has_torch

VARIABLE = "KERNELSCOPE_RUNTIMES"

AHEAD = "aotinductor"

# An ONNX graph holds at most 2 GiB. Each trial keeps a copy of the weights, and makes several more on the way.
MAX_WEIGHT_BYTES = 2**30

# Entering a runtime and checking its inputs takes about half of this.
MIN_SECONDS = 100e-6

# Each module gets a graph and threads of its own. So few are taken, each with at least this share of the weights.
MAX_MODULES, MIN_WEIGHT_SHARE = 12, 0.04

# A loop such as `generate` would be unrolled, for the example's number of rounds alone.
MAX_REPEATS = 2

# To import the exporter and a runtime, and to trace and load each op and each byte of the weights.
START_SECONDS, OP_SECONDS, BYTE_SECONDS = 2, 0.005, 2e-8

# To work out sizes takes OpenVINO about 0.4 ms a call. A call this quick gets a second graph for its own sizes.
FITTED_BELOW_SECONDS = 0.05


def chosen_runtimes() -> list[str]:
    every = [*ON_ONNX, AHEAD]
    words = os.environ.get(VARIABLE, "").lower().replace(",", " ").split() or every
    if not {*words} <= {*every, "none"}:
        known = join_words([*every, "none"])
        raise UsageError(f"{VARIABLE} is {shorten(repr(os.environ[VARIABLE]))}. Its words can be {known}.")
    return [runtime for runtime in every if runtime in words]


def installed_version(runtime: str) -> str | None:
    """Without importing it. torch's exporter to ONNX needs onnx too."""
    with suppress(metadata.PackageNotFoundError, AttributeError):
        return metadata.version("onnx") and metadata.version(runtime) if runtime in ON_ONNX else version_of(runtime)
    return None


def why_missing(runtime: str) -> str:
    return f"it is not installed. Run: pip install onnx {runtime}" if runtime in ON_ONNX else "it needs a later torch."


def _has_hooks(module: nn.Module) -> bool:
    """A graph would not call them. The module's own are called around it."""
    inner = [each for each in module.modules() if each is not module]
    hooks = [hook for each in inner for hook in (*each._forward_hooks.values(), *each._forward_pre_hooks.values())]
    return not all(map(is_idle_hook, hooks))


def _weight_bytes(module: nn.Module) -> int:
    return sum(weight.nbytes for weight in module.parameters())


def _of_the_function(subject: Subject, cuts: Sequence[Cut]) -> Varying | None:
    return watch_calls(subject, cuts, [])[None].varying


def _products_by_harm(varying: Varying, subject: Subject, cuts: Sequence[Cut]) -> list[int]:
    with subject.fresh(exactly=True) as fresh:
        leaves, structure = flattened(fresh.call.args, fresh.call.kwargs)
        traced = trace_call(fresh.call.fn, leaves, structure, varying)
        return most_harmed_first(traced.graph(), [as_array(leaf) for leaf in leaves if isinstance(leaf, Tensor)])


def _largest_that_export(subject: Subject, cuts: Sequence[Cut]) -> dict[Named, dict[str, Varying]]:
    least = MIN_WEIGHT_SHARE * _all_weight_bytes(subject)
    parts = [part for part in parts_of(subject.reached) if _weight_bytes(part.module) >= least]
    parts = [part for part in parts if not (_has_hooks(part.module) or isinstance(part.module, nn.Embedding))]
    calls, found, taken = watch_calls(subject, cuts, parts), dict[Named, dict[str, Varying]](), list[nn.Module]()
    for part in sorted(parts, key=lambda part: -_weight_bytes(part.module)):  # so each comes before its own parts
        first, varying = calls[part].first, calls[part].varying
        is_inside = any(part.module is inner for module in taken for inner in module.modules())
        if first and varying and not is_inside and len(taken) < MAX_MODULES:
            with suppress(OutsideTheProof, RuntimeError, TypeError), subject.fresh(exactly=True):
                trace_call(part.module.forward, *first, varying)
                found.setdefault(part.model, {})[part.path] = varying
                taken.append(part.module)
    return found


def _found(trials: Trials, probe: Callable[[Subject, Sequence[Cut]], Any], seconds: float = 0) -> Any:
    cuts = [Cut(each.axes, each.other) for each in trials.proofs.free_dimensions() if each.other]
    runs = 2 + 2 * len(cuts)
    return trials.runner.run(partial(probe, trials.subject, cuts), runs=runs, seconds=seconds, confirm=False).value


def varying_of_the_call(trials: Trials) -> Varying | None:
    """None if a graph cannot take its arguments."""
    return _found(trials, _of_the_function)  # type: ignore[no-any-return]


def step_on(runtime: str, trials: Trials, varying: Varying, **how: Any) -> Step:
    """For the whole call. `how` has the `precision`, and the products that are `kept`."""
    call = trials.subject.call
    if runtime == "openvino" and any(varying) and trials.given.seconds < FITTED_BELOW_SECONDS:
        how["fitted"] = [list(leaf.shape) for leaf in flattened(call.args, call.kwargs)[0] if isinstance(leaf, Tensor)]
    return Step(graphs.on_runtime, runtime=runtime, version=installed_version(runtime), varying=varying, **how)


def _all_weight_bytes(subject: Subject) -> int:
    return sum(weight.values.nbytes for weight in subject.with_role("parameter"))


def why_no_graph(subject: Subject) -> str:
    behavior = subject.behavior
    reasons = {
        "only the code for CPUs is used.": is_gpu(subject.device),
        f"this needs torch {COMPILED_CALLS_SINCE} or later.": not has_torch(COMPILED_CALLS_SINCE),
        "the call is compiled already.": subject.is_compiled,
        "the call draws random numbers, as dropout does in training mode.": behavior.draws
        or behavior.draws_outside_torch,
        "the call runs under autocast.": torch.is_autocast_enabled("cpu"),
        f"the weights take over {format_bytes(MAX_WEIGHT_BYTES)}.": _all_weight_bytes(subject) > MAX_WEIGHT_BYTES,
    }
    return next((reason for reason, applies in reasons.items() if applies), "")


class Runtimes:
    """`versions` has those that can be tried, the quickest to start first. The catalogue is told of the others."""

    def __init__(self, catalogue: Catalogue, trials: Trials) -> None:
        self.catalogue, self.trials, self.subject = catalogue, trials, catalogue.subject
        self.weight_bytes = _all_weight_bytes(self.subject)
        self.versions: dict[str, str] = {}
        for runtime in chosen_runtimes():
            if not (reason := self._why_not()) and (version := installed_version(runtime)):
                self.versions[runtime] = version
            else:
                catalogue.not_tried[RUNTIMES[runtime]] = reason or why_missing(runtime)

    @property
    def _has_gradients_on(self) -> bool:
        return torch.is_grad_enabled() and not self.catalogue.inference

    @property
    def _turns_gradients_off(self) -> bool:
        """Inside the call, as a pipeline does."""
        return not self.catalogue.makes_a_graph and any(w.requires_grad for w in self.subject.with_role("parameter"))

    def _why_not(self) -> str:
        catalogue = self.catalogue
        if catalogue.why_not_copied:
            return catalogue.why_not_copied
        if self._has_gradients_on and not self._turns_gradients_off:
            return "gradients are on. Wrap the call in torch.no_grad()."
        if catalogue.cost.seconds < MIN_SECONDS:
            return f"a call takes only {format_seconds(catalogue.cost.seconds)}."
        return why_no_graph(self.subject)

    @property
    def seconds(self) -> float:
        """That one trial takes to set up."""
        return START_SECONDS + OP_SECONDS * self.subject.behavior.ops / self._repeats + BYTE_SECONDS * self.weight_bytes

    @property
    def _repeats(self) -> int:
        return self.catalogue.repeated_model[1] if self.catalogue.repeated_model else 1

    @cached_property
    def _whole(self) -> Varying | None:
        has_hooks = any(
            _has_hooks(nn.Sequential(each)) for each in self.catalogue.named.values() if isinstance(each, nn.Module)
        )
        is_possible = not (has_hooks or self.subject.behavior.keeps_state) and self._repeats <= MAX_REPEATS
        return varying_of_the_call(self.trials) if is_possible and not self._has_gradients_on else None

    @cached_property
    def _modules(self) -> dict[Named, dict[str, Varying]]:
        return _found(self.trials, _largest_that_export, 4 * self.seconds) or {}

    def changes(self, runtime: str, precision: str = "float32") -> Iterator[Change]:
        """For the whole call, and then for its modules. Those are sought only if the second change is asked for."""
        how: dict[str, Any] = {"runtime": runtime, "version": self.versions[runtime], "precision": precision}
        is_lossy = precision != "float32"
        name, inference = RUNTIMES[runtime] + f" in {precision}" * is_lossy, self.catalogue.inference
        if self._whole:
            step = step_on(runtime, self.trials, self._whole, precision=precision)
            yield Change(name, COMPILER, (step, *inference), is_lossy=is_lossy)
        if not self._modules:
            self.catalogue.not_tried[f"{name} for single modules"] = (
                "no large one takes and returns only tensors, and exports."
            )
            return
        steps = [Step(edits.modules_on_runtime, model=model, names=own, **how) for model, own in self._modules.items()]
        parts = [f"{model.name}.{path}".rstrip(".") for model, own in self._modules.items() for path in own]
        which = parts[0] if len(parts) == 1 else plural(len(parts), "module")
        yield Change(f"{name} for {which}", COMPILER, (*steps, *inference), is_lossy=is_lossy)

    @cached_property
    def products(self) -> list[int]:
        """Those of the whole call that can run in int8, the most harmed first."""
        if not (self._whole and "onnxruntime" in self.versions):
            return []
        return _found(self.trials, partial(_products_by_harm, self._whole), 2 * self.seconds) or []

    def in_int8(self, kept: int) -> Change:
        """With that many products left in float32."""
        step = step_on(
            "onnxruntime", self.trials, self._whole or [], precision="int8", kept=sorted(self.products[:kept])
        )
        name = "ONNX Runtime in int8" + f" but for {kept} of {len(self.products)} products" * bool(kept)
        return Change(name, COMPILER, (step, *self.catalogue.inference), is_lossy=True)
