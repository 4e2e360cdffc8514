# mypy: disable-error-code="untyped-decorator"
"""The search of the embedding cache as a Triton kernel. Only a cache that needs it imports this module."""

import triton
import triton.language as tl
from torch import Tensor

# A block has a warp for each of this many indices, and a lane for each way.
INDICES_PER_BLOCK = 32
WARPS = 32


def interpreted() -> bool:
    """Whether kernels run on the CPU, as they do if TRITON_INTERPRET=1 was set before Triton was imported."""
    return not isinstance(find_kernel, triton.JITFunction)


# Triton would compile an argument that equals 1 as a constant, which has no `.to`, and again for each other kind.
@triton.jit(do_not_specialize=["count", "sets", "step"])
def find_kernel(
    tags: tl.tensor,
    stamps: tl.tensor,
    locks: tl.tensor,
    indices: tl.tensor,
    lines: tl.tensor,
    count: tl.tensor,
    sets: tl.tensor,
    step: tl.tensor,
    BLOCK: tl.constexpr,
    WAYS: tl.constexpr,
) -> None:
    ways = tl.arange(0, WAYS)
    start = tl.program_id(0).to(tl.int64) * BLOCK
    while start < count:  # the interpreter cannot run `range` over bounds known only at run time
        positions = start + tl.arange(0, BLOCK)
        present = positions < count
        index = tl.load(indices + positions, mask=present, other=0)
        mixed = index.to(tl.uint64)
        mixed = (mixed ^ (mixed >> 33)) * 0xFF51AFD7ED558CCD
        mixed = (mixed ^ (mixed >> 33)) * 0xC4CEB9FE1A85EC53
        first = ((mixed ^ (mixed >> 33)) % sets.to(tl.uint64)).to(tl.int64) * WAYS
        tag = tl.load(tags + first[:, None] + ways[None, :], mask=present[:, None], other=-1)
        way = tl.max(tl.where(tag == index[:, None], ways[None, :], -1), axis=1)
        line = first + way
        tl.store(lines + positions, tl.where(way >= 0, line, -1), mask=present)
        if step > 0:
            tl.store(stamps + line, step, mask=way >= 0)
            # Several threads may hold one index's values. One of them does an atomic, so a hit is locked only once.
            tl.atomic_add(locks + line, 1, mask=way >= 0, sem="relaxed")
        start += tl.num_programs(0).to(tl.int64) * BLOCK


def find(tags: Tensor, stamps: Tensor, locks: Tensor, indices: Tensor, lines: Tensor, step: int, cap: int) -> None:
    """Fill `lines` on at most `cap` blocks, each of which strides over the indices."""
    blocks = min(triton.cdiv(len(indices), INDICES_PER_BLOCK), cap)
    if blocks:
        arguments = (tags, stamps, locks, indices, lines, len(indices), len(tags), step)
        find_kernel[(blocks,)](*arguments, BLOCK=INDICES_PER_BLOCK, WAYS=tags.shape[1], num_warps=WARPS)
