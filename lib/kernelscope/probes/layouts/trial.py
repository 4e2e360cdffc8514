"""One run of the user's call in a chosen layout, forward and backward. Only for a probe's own process."""

import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy
import torch
from torch import Tensor

from kernelscope.errors import describe_exception
from kernelscope.measure.cases import Call
from kernelscope.measure.child import is_out_of_memory
from kernelscope.measure.heap import fill_new_memory
from kernelscope.measure.operands import Slot, output_tensors, output_texts, with_tensors
from kernelscope.probes.layouts.catalogue import Geometry, Guarded, contiguous, representable

INCOMING, GRADIENT = "the gradient into ", "the gradient of "

# Rounding inside an op moves its intermediate values about as much as this moves its inputs. For 16-bit floats
# that would be half of the value.
JITTER_ULPS = 64
HALF_JITTER_ULPS = 2

Geometries = Mapping[str, Geometry]


@dataclass(frozen=True)
class Subject:
    """A call, perhaps cut down to batch 1, and what its first runs have shown about it."""

    call: Call
    slots: list[Slot]
    batch_one: tuple[str, ...] = ()  # the slots that were cut
    base: Geometries = field(default_factory=dict)  # the layout that others are judged by, where not contiguous
    resized: frozenset[str] = frozenset()  # slots that the call reshapes, whose layout is therefore its own affair
    written: frozenset[str] = frozenset()
    differentiated: tuple[str, ...] = ()


@dataclass(frozen=True)
class Options:
    dense_copy: bool = False  # the variant's values, in the base layout
    double: bool = False
    jitter: int | None = None  # a seed
    fill: int = 0x7F  # the byte that unwritten memory holds


@dataclass
class Observation:
    """Outputs, the state of every slot afterwards, and gradients, by name."""

    values: dict[str, Tensor] = field(default_factory=dict)
    texts: dict[str, str | bytes] = field(default_factory=dict)
    unchanged: set[str] = field(default_factory=set)
    incoming: dict[str, tuple[int, ...]] = field(default_factory=dict)  # the shapes of the incoming gradients
    stray_writes: dict[str, int] = field(default_factory=dict)
    drew_random: bool = False
    error: str = ""
    backward: bool = False  # whether the run got as far as the gradients


class _Writable(torch.autograd.Function):
    """Stands for a leaf that the call writes to, which autograd would refuse."""

    @staticmethod
    def forward(ctx: Any, leaf: Tensor, memory: list[Tensor]) -> Tensor:
        return memory[0].detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


def is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)


def _jittered(values: Tensor, generator: torch.Generator) -> Tensor:
    if values.is_complex():
        return torch.complex(_jittered(values.real, generator), _jittered(values.imag, generator))
    ulps = JITTER_ULPS if values.element_size() >= 4 else HALF_JITTER_ULPS
    steps = torch.randint(-ulps, ulps + 1, values.shape, generator=generator).to(values.device)
    ulp = torch.finfo(values.dtype).eps * values.double().abs().log2().floor().exp2()
    # Whole numbers may be masks, labels or counts.
    return values if torch.equal(values, values.round()) else (values + steps * ulp.nan_to_num(0, 0)).to(values.dtype)


def generator_states() -> tuple[Any, ...]:
    cuda = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    states = [bytes(state.numpy()) for state in (torch.get_rng_state(), *cuda)]
    return states, random.getstate(), repr(numpy.random.get_state(legacy=False)["state"]["pos"])


@contextmanager
def _default_dtype(dtype: torch.dtype) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


class _Run:
    def __init__(self, subject: Subject, geometries: Geometries, options: Options) -> None:
        self.subject, self.geometries, self.options = subject, geometries, options
        self.seen = Observation()
        self.guards: list[tuple[str, Guarded]] = []
        generator = torch.Generator().manual_seed(options.jitter or 0)
        self.sources = {slot.name: self._source(slot.name, slot.values) for slot in subject.slots}
        if options.jitter is not None:
            self.sources = {n: _jittered(v, generator) if is_inexact(v) else v for n, v in self.sources.items()}

    def _source(self, name: str, values: Tensor) -> Tensor:
        values = widened(values) if self.options.double and is_inexact(values) else values
        return representable(values, self.geometries[name]) if name in self.geometries else values

    def _place(self, name: str, values: Tensor) -> Tensor:
        if name in self.subject.resized or not values.numel():
            return values.clone()
        chosen = None if self.options.dense_copy else self.geometries.get(name)
        guarded = Guarded(values, chosen or self.subject.base.get(name) or contiguous(values.shape))
        self.guards.append((name, guarded))
        return guarded.tensor

    def _check_guards(self) -> None:
        for name, guarded in self.guards:
            if count := guarded.stray_writes():
                self.seen.stray_writes[name] = count
        self.guards.clear()

    def _placed(self) -> dict[str, Tensor]:
        torch.default_generator.manual_seed(0)
        return {name: self._place(name, values) for name, values in self.sources.items()}

    def forward(self) -> None:
        slots, seen, tensors = self.subject.slots, self.seen, self._placed()
        for slot in slots:
            if not slot.in_module and slot.holder.requires_grad and slot.holder.is_leaf:
                tensors[slot.name].requires_grad_()
        generators = generator_states()
        output = with_tensors(self.subject.call, slots, tensors)()
        seen.drew_random = generator_states() != generators
        seen.values |= {name: tensor.detach().clone() for name, tensor in output_tensors(output)}
        seen.texts = output_texts(output)
        for slot in slots:
            live, source = slot.holder if slot.in_module else tensors[slot.name], self.sources[slot.name]
            if live.shape == source.shape and bool(((live == source) | (live != live) & (source != source)).all()):
                seen.unchanged.add(slot.name)
            seen.values[slot.name] = source if slot.name in seen.unchanged else live.detach().clone()
            if live.is_leaf and live.grad is not None:  # the call ran a backward pass of its own
                seen.values[f"{slot.name}.grad"] = live.grad.to_dense().clone()

    def backward(self) -> None:
        subject, tensors, leaves = self.subject, self._placed(), {}
        for slot in subject.slots:
            if slot.name in subject.differentiated:
                leaves[slot.name] = slot.holder if slot.in_module else tensors[slot.name].detach().requires_grad_()
                if not slot.in_module:
                    leaf = leaves[slot.name]
                    tensors[slot.name] = _Writable.apply(leaf, [leaf]) if slot.name in subject.written else leaf
        outputs = {
            n: t for n, t in output_tensors(with_tensors(subject.call, subject.slots, tensors)()) if t.requires_grad
        }
        incoming = []
        for name, output in outputs.items():
            self.seen.incoming[INCOMING + name] = tuple(output.shape)
            noise = torch.randn(output.shape, dtype=torch.float32, generator=torch.Generator().manual_seed(1))
            incoming.append(self._place(INCOMING + name, self._source(INCOMING + name, noise).to(output.detach())))
        if outputs:
            # What torch.autograd.grad calls. It would first import sympy, for a second, to check the shapes.
            gradients = torch.autograd.graph._engine_run_backward(
                tuple(outputs.values()),
                tuple(incoming),
                False,
                False,
                tuple(leaves.values()),
                True,
                accumulate_grad=False,
            )
            for name, gradient in zip(leaves, gradients, strict=True):
                if gradient is not None:
                    self.seen.values[GRADIENT + name] = self._of_own_elements(name, gradient.to_dense())

    def _of_own_elements(self, name: str, gradient: Tensor) -> Tensor:
        """Copies of one element may share its gradient out in any way, since autograd adds the shares up."""
        strides = self.geometries[name].strides if name in self.geometries else ()
        dims = [dim for dim, stride in enumerate(strides) if not stride]
        return (gradient.mean(dims, keepdim=True).expand_as(gradient) if dims else gradient).clone()

    def run(self) -> Observation:
        try:
            self.forward()
            self._check_guards()
            if self.subject.differentiated and not self.seen.stray_writes:
                self.seen.backward = True
                with torch.enable_grad():
                    self.backward()
        except Exception as error:
            if is_out_of_memory(error):
                raise
            self.seen.error = describe_exception(error)
        self._check_guards()
        return self.seen


def observe(subject: Subject, geometries: Geometries, options: Options = Options()) -> Observation:
    # Memory that the call leaves unwritten would otherwise often hold the right answer, from the run before.
    fill_new_memory(options.fill)
    with _default_dtype(torch.float64 if options.double else torch.get_default_dtype()):
        return _Run(subject, geometries, options).run()
