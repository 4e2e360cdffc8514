"""baddbmm and matmul beside torch, LIBXSMM, NumPy and torch.compile."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor

from kernelscope.examples.benchmarks.libxsmm_peer import libxsmm_rivals
from kernelscope.examples.benchmarks.races import Races, Rival, race_cases
from kernelscope.examples.grain_size.baddbmm import label, operands
from kernelscope.kernels.batched_matmul.grain import Shape
from kernelscope.kernels.batched_matmul.products import baddbmm, matmul
from kernelscope.results.result import Result

SMALL = [*((side, side, side) for side in range(2, 8)), (2, 7, 3), (6, 2, 5), (3, 5, 7), (7, 4, 2)]
LARGE = [*((side, side, side) for side in (8, 10, 12, 13, 16, 24, 32)), (8, 32, 8), (32, 8, 16)]
SMALL_BATCHES = (4096, 65_536)
LARGE_BATCHES = (256, 4096)

Case = tuple[Shape, int]

# Races one case, given its name and its operands.
RaceCase = Callable[[Races, str, Sequence[Tensor]], None]


def _broadcast_form(c: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return c + (a[..., None] * b[:, None]).sum(2)


def _floor(c: Tensor, a: Tensor, b: Tensor) -> Callable[[], Tensor]:
    """`addcmul` reads three tensors and writes a fourth. Together they hold as many bytes as a call touches."""
    return partial(torch.addcmul, *torch.ones(3, (2 * c.numel() + a.numel() + b.numel()) // 4))


def _race_checked(races: Races, case: str, name: str, ours: Callable[[], Any], rivals: list[Rival], exact: Any) -> None:
    for call in [ours, *(rival.call for rival in rivals if not rival.floor)]:
        torch.testing.assert_close(call(), exact, rtol=1e-4, atol=1e-4, check_dtype=False)
    races.race(case, {name: ours}, rivals)


def _exact(function: Callable[..., Any], given: Sequence[Tensor]) -> Any:
    return function(*(tensor.double() for tensor in given))


def _against_torch(races: Races, case: str, given: Sequence[Tensor], others: Sequence[Rival] = ()) -> None:
    rivals = [Rival("torch.baddbmm", partial(torch.baddbmm, *given)), *others]
    _race_checked(races, case, "", partial(baddbmm, *given), rivals, _exact(torch.baddbmm, given))


def _against_array_code(races: Races, case: str, given: Sequence[Tensor]) -> None:
    c, a, b = (tensor.numpy() for tensor in given)
    rivals = [Rival("NumPy", lambda: torch.from_numpy(c + a @ b))]
    if races.quick:
        races.skip("torch.compile", "a quick run compiles nothing.")
    else:
        torch.compiler.reset()
        rivals.append(Rival("torch.compile", partial(torch.compile(_broadcast_form, dynamic=False), *given)))
    _against_torch(races, case, given, [*rivals, Rival("addcmul", _floor(*given), floor=True)])


def _both_products(given: Sequence[Tensor]) -> list[tuple[str, Callable[..., Tensor], Callable[..., Tensor], Any]]:
    """For each product, its name, our function, torch's, and their arguments."""
    return [("baddbmm", baddbmm, torch.baddbmm, given), ("matmul", matmul, torch.matmul, given[1:])]


def _against_libxsmm(races: Races, case: str, given: Sequence[Tensor]) -> None:
    c, a, b = given
    for name, ours, torchs, arguments in _both_products(given):
        rivals = [Rival("torch", partial(torchs, *arguments))]
        rivals += libxsmm_rivals(races, c if name == "baddbmm" else None, a, b)
        _race_checked(races, f"{name}, {case}", name, partial(ours, *arguments), rivals, _exact(torchs, arguments))


def _with_gradients(function: Callable[..., Tensor], grad: Tensor, *leaves: Tensor) -> tuple[Tensor, ...]:
    output = function(*leaves)
    return output, *torch.autograd.grad(output, leaves, grad)


def _with_backward(races: Races, case: str, given: Sequence[Tensor]) -> None:
    grad = given[0].flip(0)
    for name, ours, torchs, leaves in _both_products([tensor.requires_grad_() for tensor in given]):
        exact = _exact(partial(_with_gradients, torchs), [grad, *leaves])
        rival = Rival("torch", partial(_with_gradients, torchs, grad, *leaves))
        _race_checked(races, f"{name}, {case}", name, partial(_with_gradients, ours, grad, *leaves), [rival], exact)


def _run(subject: str, cases: Sequence[Case], race_case: RaceCase, quick: bool) -> Result:
    def with_operands(races: Races, case: Case) -> None:
        shape, batch = case
        race_case(races, f"{batch:,} of {label(shape)}", operands(batch, shape))

    return race_cases(subject, cases, with_operands, quick)


def benchmark_small_products(quick: bool = False) -> Result:
    """`baddbmm` with sides 2 to 7, against its peers."""
    return _run("baddbmm of sides 2 to 7", list(product(SMALL, SMALL_BATCHES)), _against_array_code, quick)


def benchmark_large_products(quick: bool = False) -> Result:
    """`baddbmm` and `matmul` with sides 8 to 32, against their peers."""
    return _run("products of sides 8 to 32", list(product(LARGE, LARGE_BATCHES)), _against_libxsmm, quick)


def benchmark_backward_products(quick: bool = False) -> Result:
    """The product, and then the gradient of every operand."""
    cases = list(product(SMALL, SMALL_BATCHES))
    return _run("products of sides 2 to 7 with the backward pass", cases, _with_backward, quick)


def benchmark_other_products(quick: bool = False) -> Result:
    """Where the kernel has little to offer, and must not cost much."""
    cases = [*product(SMALL[:6:2], (1, 4, 16, 64)), *product(LARGE[::2], (1, 16))]
    return _run("baddbmm of tiny batches", cases, _against_torch, quick)
