"""LIBXSMM as a rival of the products, where it is installed."""

from functools import cache, partial
from pathlib import Path
from typing import Any

from torch import Tensor

from kernelscope.errors import KernelError
from kernelscope.examples.benchmarks.races import Races, Rival
from kernelscope.kernels import build
from kernelscope.kernels.batched_matmul.grain import SERIAL
from kernelscope.kernels.batched_matmul.products import grain_for

SOURCE = str(Path(__file__).with_suffix(".cpp"))
LIBRARIES = ("xsmm", "xsmmnoblas")


@cache
def _op_or_reason() -> Any:
    """Kept either way, so that the compiler is not run again for each case."""
    try:
        return build.load(SOURCE, libraries=LIBRARIES).libxsmm_product.default._op
    except KernelError as error:
        return f"it needs LIBXSMM 1.x and its headers, as in Debian's libxsmm-dev. {error}"


def libxsmm_rivals(races: Races, input: Tensor | None, a: Tensor, b: Tensor) -> list[Rival]:
    """Its kernel with and without its own prefetching. The batch is split among the threads whenever ours is."""
    op = _op_or_reason()
    if isinstance(op, str):
        races.skip("LIBXSMM", op)
        return []
    batch, m, k = a.shape
    grain = 1 if batch > grain_for((m, k, b.shape[2])) else SERIAL
    return [
        Rival("LIBXSMM", partial(op, input, a, b, False, grain)),
        Rival("LIBXSMM, prefetching", partial(op, input, a, b, True, grain)),
    ]
