"""On which sizes a candidate is wrong, and in which elements, in words."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from kernelscope.call.subject import Subject
from kernelscope.engine.observation import Observation, workable
from kernelscope.engine.observe import Options
from kernelscope.engine.variant import Ref
from kernelscope.quantities import format_sizes
from kernelscope.rewrite.side import Side

TILES = tuple(2**power for power in range(1, 11))

# These tell one tile from another, and a tile from a threshold.
TELLING_SIZES = (4, 8, 24, 32, 48, 96, 128, 256)

# An element is wrong if it has this share of the largest error, which rounding in the others does not reach.
OF_THE_LARGEST = 0.01

FEW = 16  # among no more elements than this, any pattern may be chance
MAX_CELLS = 96  # along each side of the map


def of_sizes(is_wrong: Mapping[int, bool], given: int) -> tuple[str, int]:
    """Such as `is no multiple of 32`, with that tile. Only a rule that fits every size that was tried is given."""
    wrong, right = (sorted(size for size in is_wrong if is_wrong[size] == state) for state in (True, False))
    if wrong == [1]:
        return "is 1", 0
    if right == [given] and len(wrong) > 2:
        return f"is not {given:,}, as in your example", 0
    if wrong[0] > max(right, default=wrong[0]):
        return f"is over {right[-1]:,}" if wrong[0] == right[-1] + 1 else f"is {wrong[0]:,} or more", 0
    for tile in TILES:
        # A size of 1 is often right by chance, and one tile may have a path of its own.
        for least, words in ((1, "is"), (tile, f"is over {tile} and")):
            beyond = [size for size in is_wrong if size > least]
            fits = all(is_wrong[size] == bool(size % tile) for size in beyond) and (least == 1 or wrong[0] > least)
            if fits and len({is_wrong[size] for size in beyond}) == 2:
                return f"{words} {'odd' if tile == 2 else f'no multiple of {tile}'}", tile
    if all(is_wrong[size] == bool(size & (size - 1)) for size in is_wrong):
        return "is no power of two", 0
    return f"has {format_sizes(wrong, sorted(is_wrong))}, of those tried", 0


def wrong_elements(
    observe: Callable[[Subject, Side, Options], Observation], subject: Subject, side: Side, ref: Ref
) -> Tensor | None:
    """A mask of the value's shape. For a probe's own process."""
    ours, theirs = (observe(subject, each, Options()).values.get(ref) for each in (side, side.reference()))
    if ours is None or theirs is None or ours.shape != theirs.shape or not ours.numel():
        return None
    is_wrong = (ours != theirs) & ~((ours != ours) & (theirs != theirs))
    if not ours.is_floating_point():
        return is_wrong
    gaps = (workable(ours) - workable(theirs)).abs().masked_fill(~is_wrong, 0)
    return gaps > OF_THE_LARGEST * gaps.max() if gaps.isfinite().all() else ~gaps.isfinite()


def of_elements(mask: Tensor, tile: int) -> str:
    """Such as `in the last tile`. Nothing if they lie all over."""
    for dim in reversed(range(mask.ndim)):
        size = mask.shape[dim]
        at = mask.movedim(dim, 0).reshape(size, -1).any(1).nonzero().flatten().tolist()
        if tile and size > tile and size % tile and at[:1] >= [size - size % tile]:
            return "in the last tile"
        # One stretch at either end is a pattern only if far more elements are wrong than chance would put there.
        is_a_stretch = 0 < len(at) == at[-1] - at[0] + 1 < size and (at[0] == 0 or at[-1] == size - 1)
        if is_a_stretch and mask.narrow(dim, at[0], len(at)).float().mean() > 0.5 and mask.numel() > FEW:
            return f"at index {at[0]}{f' to {at[-1]}' if at[1:] else ''} of its dim {dim}"
    return ""


def as_map(mask: Tensor) -> list[str]:
    """Rows of `#` and `.`, with the last dimension across. A cell stands for several elements of a large value."""
    flat = mask.reshape(-1, mask.shape[-1] if mask.ndim else 1).float()
    cells = torch.nn.functional.adaptive_max_pool2d(flat[None], [min(size, MAX_CELLS) for size in flat.shape])[0]
    return ["".join("#" if cell else "." for cell in row) for row in cells.tolist()]
