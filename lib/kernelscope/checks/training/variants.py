"""One update with its samples in other places, or without checkpointing."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, Self
from unittest import mock

import torch
from torch import Tensor
from torch.nn import functional
from torch.optim import Optimizer
from torch.utils import _pytree as pytree
from torch.utils import checkpoint as torch_checkpoint

from kernelscope.call.call import Call
from kernelscope.call.dispatch import eagerly
from kernelscope.call.sites import intercepted
from kernelscope.call.subject import Subject
from kernelscope.checks.training.updates import at_updates, weights_of
from kernelscope.engine.dimensions.batch import Batch, without_dropout
from kernelscope.engine.variant import Ref, Variant

Checkpointing = Literal["as given", "off", "preserve_rng_state=True", "early_stop=False", "use_reentrant=False"]


def _no_context(*_: object, **__: object) -> Iterator[None]:
    yield


@contextmanager
def checkpointing(how: Checkpointing, on_use: Callable[[Any], None] = lambda function: None) -> Iterator[None]:
    """torch's `checkpoint` looks up its two ways when it is called, so this holds however it was imported."""
    reentrant, other = (
        torch_checkpoint.CheckpointFunction.apply,
        torch_checkpoint._checkpoint_without_reentrant_generator,
    )
    preserves = how == "preserve_rng_state=True"

    def apply(function: Any, preserve: bool, *args: Any) -> Any:
        if how == "use_reentrant=False":
            return torch_checkpoint.checkpoint(function, *args, use_reentrant=False, preserve_rng_state=preserve)
        on_use(function)
        return function(*args) if how == "off" else reentrant(function, preserve or preserves, *args)

    def generator(function: Any, preserve: bool = True, *args: Any, **kwargs: Any) -> Any:
        on_use(function)
        return (_no_context if how == "off" else other)(function, preserve or preserves, *args, **kwargs)

    with ExitStack() as patches:
        patches.enter_context(mock.patch.object(torch_checkpoint.CheckpointFunction, "apply", apply))
        patches.enter_context(mock.patch.object(torch_checkpoint, "_checkpoint_without_reentrant_generator", generator))
        if how == "early_stop=False":
            patches.enter_context(torch_checkpoint.set_checkpoint_early_stop(False))
        yield


def _each_sample_by_itself(op: Call) -> Any:
    """Dropout and batch norm rightly depend on a sample's place, and would hide whatever else does."""
    if op.fn is not functional.batch_norm:
        return without_dropout(op)
    values, mean, variance = op.args
    if mean is None:
        mean, variance = values.new_zeros(values.shape[1]), values.new_ones(values.shape[1])
    return op.fn(values, mean, variance, **op.kwargs | {"training": False})


def _dealt(micro_batches: Any, samples: tuple[int, ...]) -> Any:
    """Micro-batches of the same sizes, with these of their samples."""

    def deal(*tensors: Tensor) -> Iterator[Tensor]:
        return iter(torch.split(torch.cat(tensors)[list(samples)], [len(tensor) for tensor in tensors]))

    pieces = pytree.tree_map(deal, *micro_batches)
    return type(micro_batches)(pytree.tree_map(next, pieces) for _ in micro_batches)


@dataclass(frozen=True)
class Step(Variant):
    """The call, made up to `calls` times until it updates. Its gradients are observed as that update gets them.

    With a `batch`, it has these `samples`, and only the gradients are compared. `lists` are the positions of arguments
    that hold the batch as a list of micro-batches. With `is_raw`, the gradients are taken before any clipping.
    With `is_later`, it is the second update.
    """

    calls: int = 1
    checkpoints: Checkpointing = "off"
    batch: Batch | None = None
    samples: tuple[int, ...] = ()
    lists: tuple[int, ...] = ()
    is_raw: bool = False
    is_later: bool = False
    label: str = "as given"

    def values(self, ref: Ref, values: Tensor) -> Tensor:
        return self.batch.tensor(ref.path, values, self.samples) if self.batch and ref.kind == "tensor" else values

    def run(self, subject: Subject, call: Call) -> Callable[[], Any]:
        if self.batch:
            dealt = call.with_values({at: _dealt(call.args[at], self.samples) for at in self.lists})
            call = self.batch.with_lists(dealt, self.samples)
        return partial(
            self._until_it_updates, call, [subject.operands[path].holder for path in subject.behavior.accumulates]
        )

    def _until_it_updates(self, call: Call, reached: list[Tensor]) -> Any:
        gradients: dict[Tensor, Tensor | None] = {}
        raw: dict[Tensor, Tensor] = {}

        def keep_raw(weight: Tensor) -> None:
            if weight.grad is not None:
                raw[weight] = weight.grad.detach().clone()

        def keep(optimizer: Optimizer) -> None:
            for weight in weights_of(optimizer):
                gradient = None if weight.grad is None else raw.get(weight, weight.grad.detach()).to_dense().clone()
                scale = getattr(optimizer, "grad_scale", None)  # a fused optimizer unscales them itself
                gradients.setdefault(weight, gradient if gradient is None or scale is None else gradient / scale)

        with ExitStack() as stack:
            stack.enter_context(intercepted(_each_sample_by_itself) if self.batch else eagerly())
            stack.enter_context(checkpointing(self.checkpoints))
            for _ in range(self.calls if self.is_later else 0):
                call()
            stack.enter_context(at_updates(keep, lambda optimizer: None))
            for weight in reached if self.is_raw else ():
                stack.enter_context(weight.register_post_accumulate_grad_hook(keep_raw))
            for _ in range(self.calls):
                output = call()
                if gradients:
                    break
        for weight, gradient in gradients.items():
            weight.grad = gradient
        return None if self.batch else output

    def observes(self, ref: Ref) -> bool:
        if self.batch and ref.kind == "accumulated":
            return not ref.path.startswith(("args", "kwargs")) or ".get_parameter(" in ref.path
        return not self.batch

    @property
    def differentiates(self) -> bool:
        return False

    def with_samples(self, samples: Any, label: str = "as given") -> Self:
        return replace(self, samples=tuple(samples), label=label)

    def reference(self) -> Self:
        return replace(self.with_samples(range(len(self.samples))), checkpoints="off")

    @property
    def name(self) -> str:
        return self.label
