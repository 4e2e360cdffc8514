"""One run of a call in one variant, forward and backward. Only for a probe's own process."""

import random
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.nn import attention

from kernelscope.call.dispatch import Allocations, MarkedMemory, OpWatcher, SameDraws, eagerly
from kernelscope.call.operands import Operand
from kernelscope.call.sites import from_the_top, site_of_exception
from kernelscope.call.subject import Fresh, Subject
from kernelscope.call.tensors import held_tensors, is_inexact, leaves, twin, widened
from kernelscope.call.transformers import is_cache
from kernelscope.engine.compare import magnitude
from kernelscope.engine.observation import Observation, Observer, shared_memory
from kernelscope.engine.placement import GUARD_VALUE, OTHER_GUARD_VALUE, Geometry, Guarded
from kernelscope.engine.variant import Ref, Variant
from kernelscope.errors import describe_exception
from kernelscope.measure.devices import CPU, is_device_fault
from kernelscope.measure.heap import fill_new_memory
from kernelscope.measure.memory import is_out_of_memory
from kernelscope.measure.state import torch_generators

# What new memory holds in two runs. As floats these are about 3e38 and 0.75, so no sum hides the difference.
FILLS = (0x7F, 0x3F)

# Rounding inside an op moves its intermediate values about as much as this moves its inputs. For 16-bit floats
# that would be half of the value.
JITTER_ULPS = 64
NARROW_JITTER_ULPS = 2

# Filling triples the time of a large model. With this many ops its blocks change hands within each run anyway.
MANY_OPS = 100

# With more bytes of weights than this, keeping their gradients would take several times the model's memory. A large
# gradient is then kept as so many sums, to each of which every so-manyth element is added. The number is a prime.
HEAVY_BYTES = 32 * 2**20
SUMS = 65_521

ALLOCATED = Ref("stored", "", "a tensor that it allocates")

Around = Callable[[], AbstractContextManager[Any]]


@dataclass(frozen=True)
class Options:
    """How a run departs from its variant, to find out what a difference means."""

    in_float64: bool = False
    eager: bool = False  # compiled code runs as it was written, and the observation has its `eps`
    jitter: int | None = None  # a seed. An odd one moves each value the opposite way from the even one before it
    jitter_eps: float = 0  # the precision to jitter by, where that is less than the tensors' own
    fill: int = FILLS[0]
    forward: bool = True  # as the user calls it
    backward: bool = True  # again with gradients asked for, and then a backward pass of ours
    around: Around = nullcontext  # entered around the user's code
    on_guarded: Callable[[Ref, Guarded], None] | None = None  # told of each tensor that is laid out
    on_output: Callable[[str], None] | None = None  # told each output's path, just before our last op on it


FORWARD, BACKWARD = Options(backward=False), Options(forward=False)


def is_heavy(subject: Subject) -> bool:
    return sum(weight.values.nbytes for weight in subject.with_role("parameter")) > HEAVY_BYTES


@cache
def can_mark_new_memory(device: torch.device) -> bool:
    """Whether all that an op allocates can be filled beforehand. That needs torch to allocate through glibc."""
    fill_new_memory(FILLS[0])
    try:
        return device == CPU and bool((torch.empty(4096, dtype=torch.uint8, device=CPU) == FILLS[0]).all())
    finally:
        fill_new_memory(None)


def folded(value: Tensor, count: int) -> Tensor:
    """As `count` sums, in which an error in any element still shows. A value that is no larger is only copied."""
    if value.numel() <= count:
        return value.clone()
    flat = value.reshape(-1)
    rest = len(flat) % count
    sums = flat[rest:].view(-1, count).sum(0)
    sums[:rest] += flat[:rest]
    return sums


def jittered(values: Tensor, seed: int, eps: float = 0) -> Tensor:
    """Moved as rounding might have moved them. Whole numbers stay, since they may be masks, labels or counts."""
    if values.is_complex():
        return torch.complex(jittered(values.real, seed, eps), jittered(values.imag, seed + 1, eps))
    if not values.is_floating_point() or values.element_size() == 1:
        return values
    eps = max(eps, torch.finfo(values.dtype).eps)
    step = eps * (JITTER_ULPS if eps <= torch.finfo(torch.float32).eps else NARROW_JITTER_ULPS)
    generator = torch.Generator().manual_seed(values.numel() + seed // 2)
    noise = torch.empty(values.shape, dtype=torch.float32, device="cpu").uniform_(-step, step, generator=generator)
    noise = noise.to(values.device).masked_fill_(values == values.round(), 0)
    moved = torch.addcmul(values, values.nan_to_num(0, 0, 0), noise, value=-1 if seed % 2 else 1)
    return moved.to(values.dtype)


@contextmanager
def _default_dtype(dtype: torch.dtype) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


def seed_generators() -> None:
    for generator in torch_generators():
        generator.manual_seed(0)
    random.seed(0)
    numpy.random.seed(0)


class _Run:
    def __init__(self, subject: Subject, variant: Variant, options: Options, marks_memory: bool) -> None:
        self.subject, self.variant, self.options = subject, variant, options
        self.recorder = Observer(subject, self._keep)
        self.seen = self.recorder.seen
        self.guards: list[tuple[Ref, Guarded]] = []
        self.before: dict[str, Tensor] = {}
        self.jitter_of: dict[Ref, Tensor] = {}
        self.watch = OpWatcher() if options.eager else None
        self.is_heavy = is_heavy(subject)
        is_eager = not (subject.is_compiled or variant.is_compiled)
        self.marks_memory = marks_memory and is_eager

    def _keep(self, ref: Ref, value: Tensor) -> Tensor:
        """On the CPU, so that a GPU holds no more than the run itself needs."""
        if self.watch:
            self.seen.rounding[ref] = self.watch.rounding_of(value)
        if not self.variant.observes(ref):
            return value.new_empty(0, device=CPU)
        if self.is_heavy and ref.kind == "gradient" and value.numel() > 2 * SUMS:
            return folded(self.variant.comparable(ref, value), SUMS).cpu()
        value, moved = value.cpu(), self.jitter_of.get(ref)
        # An update is judged by its own size, so the jitter of the weight that it was added to is taken out again.
        if moved is not None and moved.shape == value.shape:
            is_update = magnitude(value - self.before[ref.path].cpu()) < magnitude(value) / 2
            value = value - moved if is_update else value
        return self.variant.comparable(ref, value).clone()

    def _lay_out(
        self, ref: Ref, values: Tensor, geometry: Geometry | None, device: torch.device | None = None
    ) -> Tensor:
        if geometry is None or not values.numel():
            return twin(values, device)
        guarded = Guarded(values, geometry, device, OTHER_GUARD_VALUE if ref == ALLOCATED else GUARD_VALUE)
        self.guards.append((ref, guarded))
        if self.options.on_guarded:
            self.options.on_guarded(ref, guarded)
        return guarded.tensor

    def _memory(self, operand: Operand) -> Tensor | None:
        """None if its own memory will do."""
        ref, behavior, options = Ref("tensor", operand.path), self.subject.behavior, self.options
        if operand.path in behavior.unread:
            return None
        values = self.variant.values(ref, operand.values)
        is_step_count = operand.role == "state" and not values.ndim
        if options.in_float64 and is_inexact(values) and not is_step_count:
            values = widened(values)
        if options.jitter is not None:
            exact, values = values, jittered(values, options.jitter, options.jitter_eps)
            if operand.path in behavior.written and values is not exact and values.element_size() > 1:
                self.jitter_of[ref] = (values - exact).cpu()
        # A kernel may write where no op is seen. Looking for that in all of a large model's weights takes too long.
        is_watched = self.subject.is_small or operand.is_argument or operand.path in behavior.written
        if is_watched and operand.role != "gradient":
            self.before[operand.path] = values
        geometry = None if operand.path in behavior.resized else self.variant.place(ref, values.shape)
        if not is_watched and geometry in (None, Geometry(values.stride())):
            if values is operand.values:
                return None
            if values.device == operand.device and values.data_ptr() != operand.values.data_ptr():
                return values  # it is a copy already
        return self._lay_out(ref, values, geometry, operand.device)

    @contextmanager
    def _fresh(self, differentiated: tuple[str, ...] = ()) -> Iterator[Fresh]:
        memory = {path: self._memory(operand) for path, operand in self.subject.operands.items()}
        with self.subject.fresh(
            {p: own for p, own in memory.items() if own is not None}, differentiated, exactly=True
        ) as fresh:
            try:
                yield fresh
            finally:
                self._check_guards(fresh)

    def _check_guards(self, fresh: Fresh) -> None:
        while self.guards:
            ref, guarded = self.guards.pop()
            # An op may resize its out= within the storage, and then owns that memory.
            was_resized = ref.kind == "tensor" and fresh.tensors[ref.path].shape != guarded.shape
            if not was_resized and (count := guarded.stray_writes()):
                self.seen.stray_writes[ref] = count

    @contextmanager
    def _users_code(self) -> Iterator[None]:
        with ExitStack() as modes:
            behavior, watch = self.subject.behavior, self.watch
            if watch:
                modes.enter_context(eagerly())
                modes.enter_context(watch)
                modes.callback(lambda: setattr(self.seen, "eps", watch.narrowed_eps))
            if behavior.replays:
                modes.enter_context(SameDraws())
                if behavior.draws_in_attention:  # each fused kernel draws in its own way, and the plain one by dropout
                    modes.enter_context(attention.sdpa_kernel(attention.SDPBackend.MATH))
            if self.marks_memory:
                modes.enter_context(MarkedMemory(self.options.fill))
            if self.variant.guards_new_memory(self.subject):
                modes.enter_context(Allocations(lambda new: self._lay_out(ALLOCATED, new, Geometry(new.stride()))))
            modes.enter_context(self.options.around())
            yield

    def _call(self, fresh: Fresh) -> Any:
        run = self.variant.run(self.subject, fresh.call)
        seed_generators()
        with self._users_code():
            output = from_the_top(run)
            for path, tensor in held_tensors(output).items():
                if self.options.on_output:
                    self.options.on_output(path)
                from_the_top(tensor.detach)  # one last op, in which whatever watches the ops meets the outputs
        return output

    def _on_gradient(self, ref: Ref, leaf: Tensor) -> None:
        """It is seen even if the call clears it."""
        if leaf.grad is not None and leaf.grad.layout == torch.strided and not leaf.grad.requires_grad:
            self.recorder.add(ref, leaf.grad)

    def _record(self, fresh: Fresh, output: Any) -> None:
        self.recorder.add_output(output)
        self.recorder.add_writes(fresh, self.before)
        self.recorder.add_stored(fresh)
        if self.variant.observes_sharing:
            self.seen.shared = shared_memory(self.subject, fresh.call, output)

    def forward(self) -> None:
        with self._fresh() as fresh, ExitStack() as hooks:
            for path in self.subject.behavior.accumulates:
                hook = partial(self._on_gradient, Ref("accumulated", path))
                hooks.enter_context(fresh.leaves[path].register_post_accumulate_grad_hook(hook))
            self._record(fresh, self._call(fresh))
            if self.subject.behavior.accumulates:
                self.recorder.add_gradients(fresh)

    def backward(self, *, records_forward: bool) -> None:
        differentiated = self.subject.behavior.differentiated
        with self._fresh(differentiated) as fresh, torch.enable_grad():
            self.seen.backward = not records_forward
            output = self._call(fresh)
            if records_forward:
                self._record(fresh, output)
            self.seen.backward = True
            sources, incoming = [], []
            caches = [f"{path}." for path, value, _ in leaves(output, "output") if is_cache(value)]
            for path, tensor in held_tensors(output).items():
                if tensor.requires_grad and not path.startswith(tuple(caches)):
                    sources.append(tensor.to_dense())
                    incoming.append(self._incoming(Ref("incoming", path), sources[-1]))
                    if tensor.grad_fn is None or any(tensor is operand for operand in fresh.tensors.values()):
                        self.seen.passed_through.add(Ref("incoming", path))
            with ExitStack() as hooks:
                for path in differentiated if self.is_heavy and not self.subject.behavior.accumulates else ():
                    take = partial(self._take_gradient, path)
                    hooks.enter_context(fresh.leaves[path].register_post_accumulate_grad_hook(take))
                if sources:
                    with self._users_code():
                        from_the_top(partial(run_backward, sources, incoming))
            for path in differentiated:
                self._take_gradient(path, fresh.leaves[path])

    def _take_gradient(self, path: str, leaf: Tensor) -> None:
        """Under checkpointing a gradient may arrive in several parts."""
        if leaf.grad is not None:
            earlier = self.seen.values.get(ref := Ref("gradient", path))
            self.recorder.add(ref, leaf.grad)
            if earlier is not None:
                self.seen.values[ref] += earlier
            leaf.grad = None

    def _incoming(self, ref: Ref, output: Tensor) -> Tensor:
        self.seen.incoming[ref] = tuple(output.shape)
        noise = torch.randn(output.shape, dtype=torch.float32, generator=torch.Generator().manual_seed(1), device="cpu")
        values = self.variant.values(ref, noise).to(output.device, output.dtype)
        if self.options.jitter is not None:
            values = jittered(values, self.options.jitter, self.options.jitter_eps)
        return self._lay_out(ref, values, self.variant.place(ref, output.shape))

    def run(self) -> Observation:
        behavior, options = self.subject.behavior, self.options
        backward = options.backward and bool(behavior.differentiated) and self.variant.differentiates
        # A model that builds a graph as it is runs the same kernels in both passes, so one will do.
        forward = options.forward and not (backward and behavior.returns_graph and not self.subject.is_small)
        try:
            if forward:
                self.forward()
            if backward and not self.seen.stray_writes:
                self.backward(records_forward=not forward)
        except Exception as error:
            if is_out_of_memory(error) or is_device_fault(error):
                raise
            self.seen.error = describe_exception(error)
            self.seen.error_classes = tuple(kind.__name__ for kind in type(error).__mro__)
            self.seen.error_site = site_of_exception(error, self.subject.module_names)
        finally:
            del self.recorder  # it refers back to this run, and the cycle would keep every value until a collection
        return self.seen


def run_backward(outputs: list[Tensor], incoming: list[Tensor]) -> None:
    """What `torch.autograd.backward` calls. That would first import sympy, for a second, to check the shapes."""
    torch.autograd.graph._engine_run_backward(
        tuple(outputs), tuple(incoming), False, False, (), allow_unreachable=True, accumulate_grad=True
    )


def observe(subject: Subject, variant: Variant, options: Options = Options()) -> Observation:
    # Memory that the call leaves unwritten would otherwise often hold the right answer, from the run before.
    is_deep = subject.is_large and subject.behavior.ops > MANY_OPS
    marks_memory = "empty" in "".join(subject.behavior.op_names) and not can_mark_new_memory(subject.device)
    variant.prepare(subject)
    fill_new_memory(None if is_deep and options.fill == FILLS[0] else options.fill)
    try:
        with _default_dtype(torch.float64 if options.in_float64 else torch.get_default_dtype()), variant.settings():
            seen = _Run(subject, variant, options, marks_memory).run()
            seen.facts = variant.facts()
            return variant.translated(seen)
    finally:
        fill_new_memory(None)


def forms(subject: Subject, variant: Variant, options: Options = Options()) -> Observation:
    """All but the values, which stay in the probe's process."""
    return observe(subject, variant, options).without_values()
