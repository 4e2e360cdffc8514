"""A call with some changes made, as a variant that can be judged, and the bench on which such calls are timed."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial, reduce
from importlib import import_module
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from kernelscope.call import texts
from kernelscope.call.call import Call
from kernelscope.call.dispatch import recompiling_freely
from kernelscope.call.sites import from_the_top
from kernelscope.call.subject import Subject
from kernelscope.call.tensors import held_tensors, is_inexact, stride_order, twin
from kernelscope.engine.dimensions.resizing import WHOLE, Cut
from kernelscope.engine.placement import Geometry, Guarded
from kernelscope.engine.variant import Ref, Variant
from kernelscope.measure.state import switch_threads
from kernelscope.measure.timing import Alternative
from kernelscope.plans import steps
from kernelscope.plans.clones import Function
from kernelscope.plans.graphs import NO_TRACING
from kernelscope.plans.models import named_in
from kernelscope.plans.pieces import by_path
from kernelscope.plans.plan import Step, build, in_order
from kernelscope.plans.steps import COMPILED_GRAPHS
from kernelscope.quantities import plural

Convert = Callable[[Tensor], Tensor]

THREADS = "thread count"

# A built plan may hold a copy of the weights. Compiled ones are kept besides, since they take long to build.
MAX_BUILT = 6

# It keeps a value positive, or below 1.
OTHER_SCALE = 0.7

# The share of a mask without a pattern that a second input flips.
FLIPPED = 0.25

_built: dict[object, tuple[Function, Function]] = {}


@dataclass(frozen=True)
class PaddedOutputs:
    """The mask's path, and the padded dimension of each output. What lies under the padding is not compared."""

    mask: str
    outputs: tuple[int | None, ...]

    def blanked(self, run: Callable[[], Any], call: Call) -> Any:
        is_padding = by_path(call.args, call.kwargs)[0][self.mask] == 0
        leaves, structure = pytree.tree_flatten(run())
        for index, dim in enumerate(self.outputs):
            if dim:
                shape = [size if each in (0, dim) else 1 for each, size in enumerate(leaves[index].shape)]
                leaves[index] = leaves[index].masked_fill(is_padding.view(shape), 0)
        return pytree.tree_unflatten(leaves, structure)


@dataclass(frozen=True)
class Change:
    """Changes of one `group` exclude each other. Only its `steps` can be part of a plan.

    `geometries` and `inputs` are for studying a layout: the second converts the arguments, and is timed with the call.
    """

    name: str
    group: str = ""
    steps: tuple[Step, ...] = ()
    line: str = ""  # a one-line edit of the user's own code that does the same, if there is one
    layout: str = ""  # check_layouts' name for the layout that it leads to
    is_lossy: bool = False
    padded: PaddedOutputs | None = None
    geometries: tuple[tuple[str, Geometry], ...] = ()  # of operands, by path
    inputs: Convert | None = None


def keyword_change(name: str, value: int, position: int | None = None) -> Change:
    place = {} if position is None else {"position": position}
    return Change(f"{name}={value}", name, (Step(steps.with_keyword, name=name, value=value, **place),))


def threads_change(count: int) -> Change:
    step = Step(steps.with_threads, threads=count)
    return Change(plural(count, "thread"), THREADS, (step,), f"torch.set_num_threads({count})")


@dataclass(frozen=True)
class OtherInput:
    """These operands get other values of the same kind. Unless they are only scaled, they move along by one too."""

    paths: tuple[str, ...] = ()
    is_moved: bool = True
    cut: Cut = WHOLE
    smaller: tuple[Cut, ...] = ()  # they come before the cut
    masks: tuple[str, ...] = ()  # they hold one value throughout, and get the other here and there
    reverses_keywords: bool = False

    def of_the_call(self, call: Call) -> Call:
        """All that is no tensor."""
        if own := texts.texts_of(call):
            own = texts.reworded(own) if self.paths else own
            for cut in (*self.smaller, self.cut):
                own = texts.resized(own, cut.axes[0].dim, cut.size) if cut.axes else own
            call = texts.with_texts(call, own)
        return Call(call.fn, call.args, dict(reversed(call.kwargs.items()))) if self.reverses_keywords else call

    def of(self, ref: Ref, values: Tensor) -> Tensor:
        if ref.kind == "tensor" and ref.path in self.paths and 0 not in values.stride():
            other = values.roll(1, -1) if self.is_moved and values.ndim else values
            if is_inexact(values) and not bool((values.real == values.real.round()).all()):
                other = other * OTHER_SCALE
            values = twin(values).copy_(other)
        if ref.kind == "tensor" and ref.path in self.masks:
            is_flipped = torch.rand(values.shape, generator=torch.Generator().manual_seed(0), device="cpu") < FLIPPED
            is_flipped[..., 0] = False  # so that no row is masked whole
            values = twin(values).copy_(values.logical_xor(is_flipped.to(values.device)))
        resized = reduce(lambda each, cut: cut.of(ref, each), (*self.smaller, self.cut), values)
        if resized is values or values.is_contiguous():
            return resized
        order = stride_order(values)
        return torch.empty_permuted(resized.shape, order, dtype=values.dtype, device=values.device).copy_(resized)


def _planned(subject: Subject, plan: tuple[Step, ...], call: Call) -> Function:
    """Built once in a process, unless the function or its weights are stand-ins that last for one run."""
    key, fn = (plan, torch.get_default_dtype()), call.fn
    entry = _built.pop(key, None)
    is_traced = any(step.is_on_a_runtime for step in plan)  # then it has the values, and needs no weight
    has_stand_ins = any(weight.is_tied for weight in subject.with_role("parameter"))
    if not entry or entry[0] is not fn or (has_stand_ins and not is_traced):
        with torch.no_grad():
            entry = fn, build(plan, fn, named_in(subject.reached), (*call.args, *call.kwargs.values()))
    _built[key] = entry
    plain = [old for old in _built if not any(step.is_compiled for step in old[0])]  # type: ignore[index]
    for old in plain[:-MAX_BUILT]:
        del _built[old]
    return entry[1]


def forget_built_plans() -> None:
    _built.clear()


@dataclass(frozen=True)
class Changed(Variant):
    """It must give the answer of `baseline`, on the input as given or on the `other`."""

    changes: tuple[Change, ...] = ()
    baseline: tuple[Change, ...] = ()
    other: OtherInput = field(default_factory=OtherInput)
    padded: PaddedOutputs | None = None

    @cached_property
    def geometries(self) -> dict[str, Geometry]:
        return {path: geometry for change in self.changes for path, geometry in change.geometries}

    @cached_property
    def plan(self) -> tuple[Step, ...]:
        return in_order(step for change in self.changes for step in change.steps)

    @property
    def name(self) -> str:
        return " + ".join(change.name for change in self.changes) or "as given"

    @property
    def groups(self) -> set[str]:
        return {change.group for change in self.changes}

    @property
    def threads(self) -> int | None:
        return next((step.settings["threads"] for step in self.plan if step.kind == "with_threads"), None)

    @property
    def is_compiled(self) -> bool:
        return any(step.is_compiled for step in self.plan)

    @property
    def is_on_a_runtime(self) -> bool:
        return any(step.is_on_a_runtime for step in self.plan)

    @property
    def uses_inductor(self) -> bool:
        return any(step.is_compiled and step.settings.get("runtime") in (None, "aotinductor") for step in self.plan)

    @property
    def sets_only_keywords(self) -> bool:
        return all(step.kind == "with_keyword" for step in self.plan)

    @property
    def is_lossy(self) -> bool:
        """Whether it may change a value by more than rounding: any, or those under the padding."""
        return any(change.is_lossy or change.padded for change in self.changes)

    def values(self, ref: Ref, values: Tensor) -> Tensor:
        return self.other.of(ref, values)

    def place(self, ref: Ref, shape: Sequence[int]) -> Geometry | None:
        return self.geometries.get(ref.path) if ref.kind == "tensor" else None

    @contextmanager
    def settings(self) -> Iterator[None]:
        """If torch gave up compiling, it would be eager code that passed. Other sizes get no new code."""
        with ExitStack() as settings:
            if self.is_on_a_runtime:
                NO_TRACING.is_on = bool(self.other.cut.axes)
                settings.callback(setattr, NO_TRACING, "is_on", False)
            elif self.is_compiled:
                import_module("torch._dynamo")
                settings.enter_context(recompiling_freely())
                if self.other.cut.axes:
                    settings.enter_context(torch.compiler.set_stance("fail_on_recompile"))
            yield

    def facts(self) -> frozenset[str]:
        return frozenset(COMPILED_GRAPHS)

    def run(self, subject: Subject, call: Call) -> Callable[[], Any]:
        call = self.other.of_the_call(call)
        if self.plan:
            call = Call(_planned(subject, self.plan, call), call.args, call.kwargs)
        if self.padded:
            return partial(self.padded.blanked, call, call)
        convert = next((change.inputs for change in self.changes if change.inputs), None)
        return partial(_converting, call, convert) if convert else call

    def reference(self) -> Self:
        return replace(self, changes=self.baseline)


def _converting(call: Call, convert: Convert) -> Any:
    return call.map_tensors(convert)()


def with_backward(run: Callable[[], Any]) -> Any:
    output = run()
    if ends := [tensor for tensor in held_tensors(output).values() if tensor.grad_fn]:
        torch.autograd.backward(ends, [torch.ones_like(tensor) for tensor in ends])
    return output


AS_GIVEN = Changed()


class Bench(ExitStack):
    """Switches a subject between sets of changes. Each tensor is laid out once, and shared among the sets.

    If the subject is `differentiated`, each call includes a backward pass.
    """

    call: Call  # as the current set gets it

    def __init__(self, subject: Subject) -> None:
        super().__init__()
        self.subject = subject
        self._laid_out: dict[tuple[str, Geometry], Tensor] = {}
        self._current: tuple[Changed, Callable[[], Any]] | None = None

    def _memory(self, path: str, geometry: Geometry) -> Tensor:
        if (path, geometry) not in self._laid_out:
            self._laid_out[path, geometry] = Guarded(self.subject.operands[path].values, geometry).tensor
        tensor = self._laid_out[path, geometry]
        return twin(tensor) if path in self.subject.behavior.written else tensor

    def prepare(self, changed: Changed) -> Callable[[], Any]:
        """Put everything in place, and return what is left to do in one call."""
        before = self._current and self._current[0]
        behavior = self.subject.behavior
        if not before or before.geometries != changed.geometries or behavior.keeps_state or behavior.differentiated:
            threads, before, self._current = torch.get_num_threads(), None, None
            self.close()
            if torch.get_num_threads() != threads:  # the race has set the count for the coming call
                switch_threads(threads)
            memory = {path: self._memory(path, geometry) for path, geometry in changed.geometries.items()}
            self.call = self.enter_context(self.subject.fresh(memory)).call
        if not self._current or before is not changed:
            run = changed.run(self.subject, self.call)
            self._current = changed, partial(with_backward, run) if behavior.differentiated else run
        return self._current[1]

    def alternative(self, changed: Changed, *, warm_each_time: bool = False, threads: int | None = None) -> Alternative:
        def setup() -> tuple[Callable[[], Any]]:
            if warm_each_time:
                self.prepare(changed)()
            return (self.prepare(changed),)

        return Alternative(changed.name, from_the_top, setup, threads, rewarm=True)
