"""The kernels of wrong_kernels.py. Each takes `wrong` first: with it the kernel has its fault, and otherwise none."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch


class Case(NamedTuple):
    fault: str
    language: str
    reference: Callable[..., Any]
    kernel: Callable[..., Any]
    example: Callable[[], tuple[Any, ...]]


CASES: dict[str, Case] = {}


def case(
    fault: str, reference: Callable[..., Any], *shapes: tuple[int, ...], example: Callable[[], Any] | None = None
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """The example is one tensor from `torch.randn` for each shape, unless it is given."""

    def register(kernel: Callable[..., Any]) -> Callable[..., Any]:
        language = kernel.__module__.rpartition("in_")[2]
        drawn = example or (lambda: tuple(map(torch.randn, shapes)))
        CASES[f"{language}.{kernel.__name__}"] = Case(fault, language, reference, kernel, drawn)
        return kernel

    return register


def softmax(x: torch.Tensor) -> torch.Tensor:
    return x.softmax(-1)


def row_sum(x: torch.Tensor) -> torch.Tensor:
    return x.sum(-1)


def row_max(x: torch.Tensor) -> torch.Tensor:
    return x.amax(-1)


def layer_norm(x: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.layer_norm(x, x.shape[-1:])


def rms_norm(x: torch.Tensor) -> torch.Tensor:
    return x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt()


def only_float32(*tensors: torch.Tensor) -> None:
    if any(tensor.dtype != torch.float32 for tensor in tensors):
        raise TypeError("this kernel takes only float32")


def with_backward(forward: Callable[..., Any], backward: Callable[..., Any], *args: torch.Tensor) -> Any:
    """`backward` gets the incoming gradient, and then the arguments."""

    class Fused(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *args: torch.Tensor) -> Any:
            ctx.save_for_backward(*args)
            return forward(*args)

        @staticmethod
        def backward(ctx: Any, incoming: torch.Tensor) -> Any:
            return backward(incoming, *ctx.saved_tensors)

    return Fused.apply(*args)
