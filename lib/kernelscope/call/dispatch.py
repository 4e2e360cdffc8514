"""Looking at every op below autograd: what a call touches, and giving it the same random numbers in any layout."""

import pickle
import random
import re
import sys
import traceback
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import FrameType
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from kernelscope.call.state import generator_state
from kernelscope.call.tensors import dense_tensors, is_dense, is_inexact, storage_id, twin
from kernelscope.measure.devices import is_gpu
from kernelscope.measure.state import torch_generators
from kernelscope.versions import COMPILED_CALLS_SINCE, has_torch

# Dispatching one op takes about as long as touching this many elements.
ELEMENTS_PER_OP = 2000

# A causal mask is told by a corner of this size.
CORNER = 8

MANY_COMPILATIONS = 2**16

FLOAT64_EPS = torch.finfo(torch.float64).eps

# On a GPU these ops may round float32 to ten bits, as torch's switches allow. cuDNN's does so by default.
TF32_EPS = 2.0**-10
CONVOLUTIONS = re.compile(r"convolution|cudnn_rnn")
PRODUCTS = re.compile(r"^(add|badd|addb|b)?mm$|^linear|scaled_dot_product")


@contextmanager
def eagerly() -> Iterator[None]:
    """Compiled code runs as it was written, since it would otherwise be compiled again around a watcher."""
    may_be_compiled = "torch._dynamo" in sys.modules and has_torch(COMPILED_CALLS_SINCE)
    with torch.compiler.set_stance("force_eager") if may_be_compiled else nullcontext():
        yield


def recompiling_freely() -> AbstractContextManager[Any]:
    """After a few layouts torch would give up compiling, and the rest would be run in eager mode."""
    limits: AbstractContextManager[Any] = sys.modules["torch._dynamo.config"].patch(
        cache_size_limit=MANY_COMPILATIONS, accumulated_cache_size_limit=MANY_COMPILATIONS
    )
    return limits


class Mode(TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch would import dynamo, which takes a second, to keep it out of a mode that runs eagerly


def _states(generators: Iterable[torch.Generator]) -> list[bytes]:
    return [generator.get_state().numpy().tobytes() for generator in generators]


class RandomState(NamedTuple):
    of_torch: list[bytes]
    of_others: bytes


def random_state(own_generators: Sequence[Any]) -> RandomState:
    """It changes when a number is drawn from torch, Python, NumPy or one of these generators."""
    of_torch = [*torch_generators(), *(each for each in own_generators if isinstance(each, torch.Generator))]
    others = [generator_state(each) for each in own_generators if not isinstance(each, torch.Generator)]
    return RandomState(_states(of_torch), pickle.dumps((others, random.getstate(), numpy.random.get_state())))


def _generators_of(args: Any, kwargs: dict[str, Any]) -> list[torch.Generator]:
    return [value for value in (*args, *kwargs.values()) if isinstance(value, torch.Generator)] or torch_generators()


def _may_draw(op: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(op, "tags", ())


def _seeds_no_worker(caller: FrameType) -> bool:
    """A DataLoader draws a seed for its workers even if it has none. Nothing depends on that number."""
    return caller.f_code.co_qualname == "_BaseDataLoaderIter.__init__" and not caller.f_locals["loader"].num_workers


def _eps(tensor: Tensor) -> float:
    return float(torch.finfo(tensor.dtype).eps) if is_inexact(tensor) else 0


def _name(op: Any) -> str:
    return str(getattr(op, "__name__", "")).partition(".")[0]


def _masks_the_future(op: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    name = _name(op).rstrip("_")
    if not ("attention" in name or name in ("tril", "triu")) or not hasattr(op, "_schema"):
        return False
    given = dict(zip((argument.name for argument in op._schema.arguments), args, strict=False)) | kwargs
    if (name, given.get("diagonal", 0)) in (("tril", 0), ("triu", 1)):
        # torch's own layers make such a triangle for any mask, only to see whether it is the causal one.
        return all(frame.f_code.co_name != "_detect_is_causal_mask" for frame, _ in traceback.walk_stack(None))
    return given.get("is_causal") is True


def is_a_triangle(values: Tensor) -> bool:
    """Whether it is a square with one value up to its diagonal, and others above."""
    if values.ndim < 2 or not 2 < values.shape[-1] == values.shape[-2] or not values.numel():
        return False
    corner = values[(0,) * (values.ndim - 2)][:CORNER, :CORNER]
    is_like_the_first = corner == corner[0, 0]
    return is_like_the_first.equal(is_like_the_first.new_ones(corner.shape).tril())


def _compares_positions(op: Any, inputs: list[Tensor]) -> bool:
    """Whether it orders a column of whole numbers against a row as long, as a causal mask is often made."""
    if (
        _name(op) not in ("le", "lt", "ge", "gt")
        or len(inputs) != 2
        or any(each.is_floating_point() for each in inputs)
    ):
        return False
    column, row = sorted(((1, 1, *each.shape)[-2:] for each in inputs), reverse=True)
    return column == row[::-1] and column[0] > column[1] == 1


def _allows_tf32(name: str) -> bool:
    if CONVOLUTIONS.search(name):
        newer, older = getattr(torch.backends.cudnn, "conv", None), torch.backends.cudnn
    elif PRODUCTS.search(name):
        newer = older = torch.backends.cuda.matmul  # type: ignore[assignment]
    else:
        return False
    # The older switch raises once the newer has been set.
    return newer.fp32_precision == "tf32" if hasattr(newer, "fp32_precision") else bool(older.allow_tf32)  # type: ignore[union-attr]


class OpWatcher(Mode):
    """Notes what the ops do. `on_unnamed` gets each tensor that no op made and that is not among the `known`."""

    def __init__(self, known: Iterable[Tensor] = (), on_unnamed: Callable[[Tensor], None] | None = None) -> None:
        super().__init__()
        self._on_unnamed = on_unnamed
        self._familiar = {storage_id(tensor) for tensor in known}
        self._read: set[int] = set()
        self._written: set[int] = set()
        self.ops = self.work = 0
        self.eps = FLOAT64_EPS  # of the narrowest float that an op made
        self.narrowed_eps = FLOAT64_EPS  # the same, among ops that were given something else
        self.draws = self.draws_unseen = self.draws_in_attention = self.has_custom_ops = self.uses_tf32 = False
        self.masks_the_future = self.compares_positions = False
        self.names: set[str] = set()
        self._rounding: dict[int, float] = {}  # by storage
        self._rounding_of_numbers = 0.0  # of what has left torch as a Python number, and may come back anywhere

    def rounding_of(self, tensor: Tensor) -> float:
        """The eps of the narrowest float that went into it. Of a tensor that no op made, that of the whole run."""
        own = self._rounding.get(storage_id(tensor)) if is_dense(tensor) else None
        return max(self.eps, TF32_EPS * self.uses_tf32) if own is None else own

    def has_read(self, tensor: Tensor) -> bool:
        return storage_id(tensor) in self._read

    def has_written_in_a_list(self, tensor: Tensor) -> bool:
        """Under this mode, an op such as `_foreach_add_` bumps no version. A tiny update changes no value either."""
        return storage_id(tensor) in self._written

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        inputs = dense_tensors((args, kwargs))
        for tensor in inputs:
            if storage_id(tensor) not in self._familiar and op is not torch.ops.aten.lift_fresh.default:
                if self._on_unnamed:
                    self._on_unnamed(tensor)
                self._familiar.add(storage_id(tensor))
            self._read.add(storage_id(tensor))
        if args and isinstance(args[0], list | tuple) and _name(op).endswith("_"):
            self._written.update(map(storage_id, dense_tensors(args[0])))
        is_foreign = getattr(op, "namespace", "") not in ("aten", "profiler")
        self.has_custom_ops |= is_foreign
        generators = _generators_of(args, kwargs) if _may_draw(op) or is_foreign else []
        if generators and _seeds_no_worker(sys._getframe(1)):
            return args[0].zero_()
        before = _states(generators)
        output = op(*args, **kwargs)
        if _states(generators) != before:
            self.draws = True
            self.draws_unseen |= not _may_draw(op)
            self.draws_in_attention |= "attention" in _name(op) and not is_foreign
        self.masks_the_future |= _masks_the_future(op, args, kwargs)
        if _compares_positions(op, inputs):
            self.compares_positions = True
            self.masks_the_future |= any(map(is_a_triangle, dense_tensors(output)))
        self._note(op, inputs, dense_tensors(output))
        return output

    def _note(self, op: Any, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        self._familiar.update(map(storage_id, outputs))
        self.ops += 1
        self.work += ELEMENTS_PER_OP
        if not getattr(op, "is_view", False):
            self.work += sum(tensor.numel() for tensor in (*inputs, *outputs))
        made = max(map(_eps, outputs), default=0)
        self.eps = max(self.eps, made)
        if any(_eps(tensor) < made for tensor in inputs):
            self.narrowed_eps = max(self.narrowed_eps, made)
        self.names.add(name := _name(op))
        if any(tensor.dtype == torch.float32 and is_gpu(tensor.device) for tensor in outputs) and _allows_tf32(name):
            self.uses_tf32, made = True, TF32_EPS
        inherited = [self._rounding.get(storage_id(tensor), _eps(tensor)) for tensor in inputs]
        rounding = max(made, self._rounding_of_numbers, *inherited)
        if name == "_local_scalar_dense":
            self._rounding_of_numbers = rounding
        for tensor in outputs or (inputs if name.endswith("_") else ()):
            self._rounding[storage_id(tensor)] = rounding


def _contiguous(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def _in_float32(tensor: Tensor) -> Tensor:
    dtype = torch.complex64 if tensor.is_complex() else torch.float32 if tensor.is_floating_point() else tensor.dtype
    return tensor.to(dtype)


class SameDraws(Mode):
    """A generator fills memory in order, so one seed gives each layout and each precision other numbers.

    Here a random op runs as it is, and then again on contiguous tensors, whose numbers it keeps. Those are float32,
    unless the op refuses that.
    """

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not _may_draw(op):
            return op(*args, **kwargs)
        generators = _generators_of(args, kwargs)
        before = [generator.get_state() for generator in generators]
        copies = pytree.tree_map_only(Tensor, _contiguous, (args, kwargs))
        output = op(*args, **kwargs)
        if all(generator.get_state().equal(state) for generator, state in zip(generators, before, strict=True)):
            return output

        def draw(args: Any, kwargs: dict[str, Any]) -> None:
            for generator, state in zip(generators, before, strict=True):
                generator.set_state(state)
            for tensor, plain in zip(made, dense_tensors(op(*args, **kwargs)), strict=True):
                tensor.copy_(plain)
            # RReLU keeps its slopes in an argument.
            for argument, tensor, plain in zip(op._schema.arguments[1:], given[1:], args[1:], strict=False):
                if argument.alias_info and argument.alias_info.is_write:
                    tensor.copy_(plain)

        made, given = dense_tensors(output), args
        args, kwargs = pytree.tree_map_only(Tensor, _in_float32, copies)
        if made and made[0].is_floating_point() and any(arg.name == "dtype" for arg in op._schema.arguments):
            kwargs["dtype"] = torch.float32
        try:
            draw(args, kwargs)
        except (RuntimeError, TypeError, ValueError, AssertionError):
            draw(*copies)
        return output


class MarkedMemory(Mode):
    """Fills what `torch.empty` and its kin give with one byte. For an allocator that cannot do so itself."""

    def __init__(self, byte: int) -> None:
        super().__init__()
        self.byte = byte

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = op(*args, **(kwargs or {}))
        for tensor in dense_tensors(output) if _name(op).startswith(("empty", "new_empty")) else ():
            tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).fill_(self.byte)
        return output


class Allocations(Mode):
    """Gives the caller of `torch.empty`, `torch.zeros` and their kin what `change` makes of the new tensor."""

    NAMES = re.compile(r"(new_)?(empty|zeros)(_like|_strided)?$")

    def __init__(self, change: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.change = change

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = op(*args, **(kwargs or {}))
        is_new = self.NAMES.match(_name(op)) and "out" not in (kwargs or {})
        return self.change(output) if is_new and is_dense(output) and output.numel() else output


class UnnamedTensors:
    """Tensors that an op meets although no name leads to them. Each gets new memory before the op can write to it."""

    def __init__(self, ignored: set[int]) -> None:
        self._ignored = ignored
        self._met: list[tuple[weakref.ref[Tensor], Tensor, Tensor | None]] = []

    def meet(self, tensor: Tensor) -> None:
        if id(tensor) not in self._ignored and tensor.is_leaf and not (tensor._is_view() or tensor.is_inference()):
            self._met.append((weakref.ref(tensor), tensor.data, tensor.grad))
            tensor.data = twin(tensor)

    def survivors(self) -> list[tuple[Tensor, Tensor]]:
        """Those that outlive the call, given back their own memory, each with the memory that the call used."""
        found = []
        for reference, values, gradient in self._met:
            if (tensor := reference()) is not None:
                found.append((tensor, tensor.data))
                tensor.data, tensor.grad = values, gradient
        return found
