"""A call with every tensor that it reads or writes, and the way to run it so that nothing of the user's changes."""

import gc
import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from kernelscope.call.call import Call
from kernelscope.call.dispatch import OpWatcher, UnnamedTensors, eagerly, random_state, recompiling_freely
from kernelscope.call.fingerprints import fingerprint
from kernelscope.call.functions import applications
from kernelscope.call.operands import Operand, lend, lend_copy, lend_gradient, park
from kernelscope.call.state import PythonState, smallest, this_process
from kernelscope.call.tensors import held_tensors, is_dense, same, twin
from kernelscope.call.walk import Reached, Role, walk
from kernelscope.errors import describe_exception
from kernelscope.measure.devices import CPU, is_device_fault, synchronize
from kernelscope.measure.memory import is_out_of_memory
from kernelscope.measure.state import preserved_state

# Work is counted in elements touched, which unlike time is the same on a busy machine. A core does about 10⁹ a second.
SMALL_WORK = 4_000_000
LARGE_WORK = 50_000_000
ELEMENTS_PER_OPERAND = 10_000  # what it costs to lay one out

# A kernel may read a tensor through its address, where no op is seen. Up to this size such tensors are varied anyway.
MAX_UNREAD_BYTES = 64 * 2**20

# A worker's first run gets copies of the smallest tensors, up to this size in all, and borrows the others.
SMALL_TENSORS_BYTES = 32 * 2**20


class WroteToBorrowed(Exception):
    """The first run has changed large tensors or arrays that had no copy, so only a new worker has their values."""

    @property
    def paths(self) -> frozenset[str]:
        return frozenset(self.args)


class FailsAsGiven(Exception):
    """The call raises on its own arguments, in their own layout and contiguous. The text describes that exception."""


@dataclass(frozen=True)
class Behavior:
    """What one watched run has shown. Tensors are given by their paths."""

    written: frozenset[str] = frozenset()
    resized: frozenset[str] = frozenset()  # the call reshapes them, so their layout is its own affair
    unread: frozenset[str] = frozenset()
    never_read: frozenset[str] = frozenset()  # the arguments that no op reads
    never_borrowed: frozenset[str] = frozenset()  # large tensors and arrays that a first run has written to
    merely_held: tuple[str, ...] = ()  # the names of large tensors that no op reads, and that are no operands
    too_large_to_save: tuple[str, ...] = ()  # the names of arrays that it writes to, and that are not compared
    accumulates: tuple[str, ...] = ()  # the call runs a backward pass of its own, into their `.grad`
    updates: bool = False  # it steps an optimizer
    differentiated: tuple[str, ...] = ()  # what a backward pass of ours asks for
    keeps_state: bool = False  # one run changes what the next would find
    returns_graph: bool = False
    has_custom_ops: bool = False
    has_functions: bool = False  # it applies an autograd.Function that is not torch's own
    draws: bool = False  # from torch's generators, which fill each layout differently
    replays: bool = False  # its draws can be made the same in every layout
    eps: float = 0  # of the narrowest float that it computes in
    draws_outside_torch: bool = False
    uses_tf32: bool = False
    draws_in_attention: bool = False  # in one fused op
    masks_the_future: bool = False  # in a fused attention op, or it makes the triangle of such a mask
    compares_positions: bool = False  # each with each, as for such a mask
    op_names: frozenset[str] = frozenset()
    ops: int = 0
    work: int = 0
    seconds: float = 0
    error: str = ""  # it raises this in the layout that it was given, though not when contiguous


@dataclass(frozen=True)
class Fresh:
    """One run's call. `tensors` has each operand as the call sees it, and `leaves` those that take its gradient."""

    call: Call
    tensors: dict[str, Tensor] = field(default_factory=dict)
    leaves: dict[str, Tensor] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Subject:
    call: Call
    operands: dict[str, Operand]
    reached: Reached
    state: PythonState
    behavior: Behavior

    @staticmethod
    def of(call: Call, *, in_a_worker: bool = False, never_borrowed: frozenset[str] = frozenset()) -> "Subject":
        """Runs the call once. If it raises in the layout that it was given, it is tried contiguous too."""
        subject = Subject._found(call, in_a_worker, never_borrowed)
        if in_a_worker:
            _in_this_worker[id(call)] = subject
        return subject

    @staticmethod
    def _found(call: Call, parked: bool, never_borrowed: frozenset[str]) -> "Subject":
        walked = _walked(call, parked=parked).knowing(never_borrowed=never_borrowed)
        if any(nn.parameter.is_lazy(node.value) for node in walked.reached.of_type(Tensor)):
            with walked.fresh({path: twin(operand.values) for path, operand in walked.operands.items()}) as fresh:
                fresh.call()
            walked = _walked(call, parked=parked).knowing(never_borrowed=never_borrowed)
        subject = _watched(walked)
        if not subject.behavior.error:
            return subject
        # Some code refuses to run under a dispatch mode. Then the tensors that have names are all that is known.
        unwatched = _watched(walked, watching=False)
        if not unwatched.behavior.error:
            return unwatched
        contiguous = _watched(walked, contiguous=True)
        if contiguous.behavior.error:
            raise FailsAsGiven(unwatched.behavior.error)
        return contiguous.knowing(error=unwatched.behavior.error)

    @staticmethod
    def walked(call: Call) -> "Subject":
        """Without a run, and so without behavior."""
        return _walked(call)

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker has its own copy of the call, so only what is known of it is sent."""
        return _rebuilt, (self.call, self.paths, self.behavior)

    @property
    def scales_its_loss(self) -> bool:
        """With a GradScaler, which expects gradients to overflow now and then, and skips that step."""
        return any("non_finite_check" in name for name in self.behavior.op_names)

    @cached_property
    def paths(self) -> frozenset[str]:
        return frozenset(self.operands)

    def knowing(self, **behavior: Any) -> "Subject":
        return replace(self, behavior=replace(self.behavior, **behavior))

    def outline(self, known: Collection[str]) -> "Outline":
        """For the process that has walked the call and found the `known` paths, but has not run it."""
        operands: dict[str, Operand | None] = dict.fromkeys(self.operands)
        for path in self.paths.difference(known):
            copy = twin(self.operands[path].values, CPU)
            operands[path] = replace(self.operands[path], holder=copy, values=copy, gradient=None)
        return Outline(operands, self.behavior)

    def completed_by(self, outline: "Outline") -> "Subject":
        operands = {path: operand or self.operands[path] for path, operand in outline.operands.items()}
        return replace(self, operands=operands, behavior=outline.behavior)

    @property
    def is_small(self) -> bool:
        return self.behavior.work <= SMALL_WORK

    @property
    def is_large(self) -> bool:
        return self.behavior.work > LARGE_WORK

    @property
    def is_compiled(self) -> bool:
        return self.reached.has_compiled_code

    @property
    def device(self) -> torch.device:
        devices = [*(operand.device for operand in self.operands.values()), *self.reached.devices]
        return next((device for device in devices if device.type not in ("cpu", "meta")), CPU)

    @cached_property
    def module_names(self) -> dict[int, str]:
        return {id(node.value): node.name for node in self.reached.of_type(nn.Module)}

    def with_role(self, *roles: str) -> list[Operand]:
        return [operand for operand in self.operands.values() if operand.role in roles]

    @property
    def arguments(self) -> list[Operand]:
        return self.with_role("argument", "out")

    @contextmanager
    def fresh(
        self, memory: Mapping[str, Tensor] | None = None, differentiated: Collection[str] = (), *, exactly: bool = False
    ) -> Iterator[Fresh]:
        """The call, with its weights, buffers, gradients, optimizer state and generators as they were.

        `memory` gives operands other values or layouts. Those that the call writes to get copies in any case.
        With `exactly`, even counters and logs are put back, which only a probe's own process may do.
        """
        memory, fresh = memory or {}, Fresh(self.call)
        self.state.remember(self.behavior.never_borrowed)
        with ExitStack() as undo:
            undo.enter_context(this_process.around_run())
            undo.enter_context(preserved_state())
            undo.callback(self.state.restore, everything=exactly)
            undo.callback(torch.clear_autocast_cache)  # it would serve this run's weights to the next
            if self.is_compiled:
                undo.enter_context(recompiling_freely())
            with torch.inference_mode(False):
                for path, operand in self.operands.items():
                    own = memory.get(path)
                    is_written = path in self.behavior.written
                    if operand.is_parked:
                        own = _on_its_device(operand.values if own is None else own, operand)
                    elif own is None and (is_written or operand.is_shared or operand.values.is_inference()):
                        own = twin(operand.values)
                    lent = lend(operand, own, undo, differentiated=path in differentiated, written=is_written)
                    fresh.tensors[path], fresh.leaves[path] = lent
                for node in self.reached.of_type(Tensor):
                    if node.value.layout == torch.sparse_coo:
                        lend_copy(node.value, undo)
                for path, leaf in fresh.leaves.items():
                    lend_gradient(leaf, self.operands[path].gradient if not differentiated else None)
            pairs = ((self.operands[path].holder, tensor) for path, tensor in fresh.tensors.items())
            stand_ins = {id(holder): tensor for holder, tensor in pairs if tensor is not holder}
            yield replace(fresh, call=self.state.substitute(self.call, stand_ins, undo)) if stand_ins else fresh


@dataclass(frozen=True)
class Outline:
    """What a worker's run has shown. An operand is None where the process that asked has it already."""

    operands: dict[str, Operand | None]
    behavior: Behavior


# By the id of its call.
_in_this_worker: dict[int, Subject] = {}


def _walked(call: Call, *, parked: bool = False) -> Subject:
    reached = walk(call)
    private = reached.private_tensors()
    nodes = [node for node in reached.of_type(Tensor) if is_dense(node.value) and id(node.value) not in private]
    for node in nodes if parked else ():
        park(node.value)
    operands = {node.path: Operand.of(node.value, node.name, node.path, node.role) for node in nodes}
    return Subject(call, operands, reached, PythonState(reached), Behavior())


def _rebuilt(call: Call, paths: frozenset[str], behavior: Behavior) -> Subject:
    if id(call) not in _in_this_worker:
        _in_this_worker[id(call)] = _walked(call, parked=True)
        # Some tensors only a run can find, and one in a cache that the run itself fills only a second run.
        for _ in range(2):
            if not paths <= _in_this_worker[id(call)].paths:
                Subject.of(call, in_a_worker=True, never_borrowed=behavior.never_borrowed)
    subject = _in_this_worker[id(call)]
    operands = {
        path: each for path, each in subject.operands.items() if path in paths or each.name not in behavior.merely_held
    }
    return replace(subject, operands=operands, behavior=behavior)


def _on_its_device(values: Tensor, operand: Operand) -> Tensor:
    return values if values.device == operand.device else twin(values, operand.device)


def _borrowed(subject: Subject) -> set[str]:
    """The operands that a worker's first run gets no copies of: large ones that it is not likely to write to."""
    if not this_process.is_contained:
        return set()
    roles = ("captured",) if subject.reached.of_type(Optimizer) else ("captured", "parameter", "buffer", "gradient")
    sizes = {
        operand.path: operand.values.nbytes
        for operand in subject.with_role(*roles)
        if operand.device == CPU and not operand.values.is_inference()
    }
    return sizes.keys() - smallest(sizes, SMALL_TENSORS_BYTES) - subject.behavior.never_borrowed


def _first_memory(operand: Operand, *, is_borrowed: bool, contiguous: bool) -> Tensor:
    if contiguous and not operand.values.is_contiguous():
        return _on_its_device(operand.values.clone(memory_format=torch.contiguous_format), operand)
    return operand.values if is_borrowed else twin(operand.values, operand.device)


def _is_unchanged(tensor: Tensor, before: Tensor) -> bool:
    is_the_same_memory = tensor.device == before.device == CPU and tensor.is_set_to(before)  # its fingerprint tells
    return is_the_same_memory or same(tensor, before)


def _watched(subject: Subject, *, watching: bool = True, contiguous: bool = False) -> Subject:
    """Run the call, and see what it does to all that has a name and what else it touches."""
    operands, borrowed, never_borrowed = dict(subject.operands), _borrowed(subject), subject.behavior.never_borrowed
    memory = {p: _first_memory(each, is_borrowed=p in borrowed, contiguous=contiguous) for p, each in operands.items()}
    subject.state.remember(never_borrowed)
    arrays = subject.state.unsaved_arrays
    uncopied = {path: operands[path].values for path in borrowed} | {node.path: node.value for node in arrays}
    fingerprints = {path: fingerprint(value) for path, value in uncopied.items() if path not in never_borrowed}
    unnamed, accumulates, error = UnnamedTensors(subject.reached.private_tensors()), [], ""
    returns_graph, stepped = False, []
    watch = OpWatcher(memory.values(), unnamed.meet)
    with subject.fresh(memory, exactly=True) as fresh, ExitStack() as hooks:
        versions = {path: tensor._version for path, tensor in fresh.tensors.items()}
        for path, leaf in fresh.leaves.items():
            if leaf.requires_grad:
                hooks.enter_context(leaf.register_post_accumulate_grad_hook(lambda _, p=path: accumulates.append(p)))
        functions = hooks.enter_context(applications())
        hooks.enter_context(register_optimizer_step_post_hook(lambda optimizer, *_: stepped.append(type(optimizer))))
        before, start = random_state(subject.state.generators), time.perf_counter()
        try:
            with eagerly(), watch if watching else nullcontext():
                returns_graph = any(tensor.requires_grad for tensor in held_tensors(fresh.call()).values())
            synchronize()
        except Exception as raised:
            if is_out_of_memory(raised) or is_device_fault(raised):
                raise
            error = describe_exception(raised)
        seconds, after = time.perf_counter() - start, random_state(subject.state.generators)
        resized = {path for path, tensor in fresh.tensors.items() if tensor.shape != operands[path].values.shape}
        written = {
            path
            for path, tensor in fresh.tensors.items()
            if tensor._version != versions[path]
            or watch.has_written_in_a_list(memory[path])
            or not _is_unchanged(tensor.detach(), operands[path].values)
        }
        stores = any(True for _ in subject.state.new_tensors(fresh.tensors.values()))
        unread = {path for path in operands if watching and not watch.has_read(memory[path])}
    if spoiled := [path for path, before in fingerprints.items() if fingerprint(uncopied[path]) != before]:
        raise WroteToBorrowed(*spoiled)
    gc.collect(0)
    for number, (tensor, used) in enumerate(unnamed.survivors(), 1):
        role: Role = "parameter" if isinstance(tensor, nn.Parameter) else "captured"
        name = f"unnamed tensor {number} of shape {tuple(tensor.shape)}"
        operands[name] = Operand.of(tensor, name, name, role, has_path=False)
        written |= set() if same(used, tensor.detach()) else {name}
    never_read = frozenset(path for path in unread if operands[path].is_argument)
    unread = _left_alone(operands, unread - written)
    held = [path for path in sorted(unread & borrowed) if operands[path].role == "captured"]
    merely_held = tuple(operands.pop(path).name for path in held)
    # A tensor is laid out whole, even if the call takes only a slice of it.
    laid_out = sum(each.values.numel() for path, each in operands.items() if path not in unread)
    behavior = Behavior(
        written=frozenset(written | {path for path, operand in operands.items() if operand.role == "out"}),
        resized=frozenset(resized),
        never_read=never_read,
        unread=frozenset(unread & operands.keys()),
        never_borrowed=never_borrowed,
        merely_held=merely_held,
        too_large_to_save=tuple(node.name for node in arrays if node.path in never_borrowed),
        accumulates=tuple(path for path in operands if path in set(accumulates)),
        updates=bool(stepped),
        draws=watch.draws or after.of_torch != before.of_torch,
        replays=watch.draws and not (watch.draws_unseen or subject.is_compiled),
        keeps_state=bool(written or accumulates or stores),
        returns_graph=returns_graph,
        has_custom_ops=watch.has_custom_ops,
        has_functions=bool(functions),
        eps=watch.eps,
        draws_outside_torch=after[1:] != before[1:],
        uses_tf32=watch.uses_tf32,
        draws_in_attention=watch.draws_in_attention,
        masks_the_future=watch.masks_the_future,
        compares_positions=watch.compares_positions,
        op_names=frozenset(watch.names),
        ops=watch.ops,
        work=max(watch.work, laid_out) + ELEMENTS_PER_OPERAND * len(operands),
        seconds=seconds,
        error=error,
    )
    return replace(subject, operands=operands, behavior=behavior)


def _left_alone(operands: Mapping[str, Operand], unread: set[str]) -> set[str]:
    """Of the tensors that no op read, those that are not worth varying."""
    stale = {path for path in unread if operands[path].role == "gradient"}
    others = {path for path in unread - stale if operands[path].role != "argument"}
    return stale | others if sum(operands[path].values.nbytes for path in others) > MAX_UNREAD_BYTES else stale
