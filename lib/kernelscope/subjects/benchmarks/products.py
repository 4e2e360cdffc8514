"""baddbmm beside torch, NumPy and torch.compile."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import product

import torch
from torch import Tensor

from kernelscope.kernels.batched_matmul import baddbmm
from kernelscope.kernels.grain import Shape
from kernelscope.measure.progress import progress_bar
from kernelscope.measure.state import thread_count
from kernelscope.results.result import Result
from kernelscope.subjects.baddbmm_check import label, operands
from kernelscope.subjects.benchmarks.races import Races, Rival, thread_counts

SMALL = [*((side, side, side) for side in range(2, 8)), (2, 7, 3), (6, 2, 5), (3, 5, 7), (7, 4, 2)]
LARGE = [*((side, side, side) for side in (8, 10, 12, 13, 16, 24, 32)), (8, 32, 8), (32, 8, 16)]
BATCHES = (4096, 65_536)

Case = tuple[Shape, int]


def _broadcast_form(c: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return c + (a[..., None] * b[:, None]).sum(2)


def _floor(c: Tensor, a: Tensor, b: Tensor) -> Callable[[], Tensor]:
    """`addcmul` reads three tensors and writes a fourth. Together they hold as many bytes as a call touches."""
    return partial(torch.addcmul, *torch.ones(3, (2 * c.numel() + a.numel() + b.numel()) // 4))


def _further_rivals(races: Races, given: Sequence[Tensor]) -> list[Rival]:
    c, a, b = (tensor.numpy() for tensor in given)
    rivals = [Rival("NumPy", lambda: c + a @ b)]
    if races.quick:
        races.skip("torch.compile", "a quick run compiles nothing.")
    else:
        torch.compiler.reset()
        rivals.append(Rival("torch.compile", partial(torch.compile(_broadcast_form, dynamic=False), *given)))
    return [*rivals, Rival("addcmul", _floor(*given), floor=True)]


def _run(subject: str, cases: Sequence[Case], quick: bool, *, torch_only: bool) -> Result:
    races, work = Races(subject, quick), list(product(thread_counts(), cases[:: 7 if quick else 1]))
    with progress_bar(subject) as progress:
        for done, (threads, (shape, batch)) in enumerate(work, 1):
            given = operands(batch, shape)
            ours, exact = partial(baddbmm, *given), torch.baddbmm(*(tensor.double() for tensor in given))
            rivals = [Rival("torch.baddbmm", partial(torch.baddbmm, *given))]
            with thread_count(threads):
                rivals += [] if torch_only else _further_rivals(races, given)
                for output in [ours(), *(rival.call() for rival in rivals if not rival.floor)]:
                    torch.testing.assert_close(torch.as_tensor(output).double(), exact, rtol=1e-4, atol=1e-4)
                races.race(f"{batch:,} of {label(shape)}", {"": ours}, rivals)
            progress(done / len(work))
    return races.result()


def small_products(quick: bool = False) -> Result:
    return _run("baddbmm of sides 2 to 7", list(product(SMALL, BATCHES)), quick, torch_only=False)


def other_products(quick: bool = False) -> Result:
    """Where the kernel has little to offer, and must not cost much."""
    cases = [*product(LARGE, (1, 16, 4096)), *product(SMALL[:6:2], (1, 4, 16, 64))]
    return _run("baddbmm of sides 8 to 32, or of tiny batches", cases, quick, torch_only=True)
