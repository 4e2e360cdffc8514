"""The layouts that are tried."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from kernelscope.engine.placement import Geometry, contiguous
from kernelscope.measure.strides import FORMATS, Strides, channels_last_strides, contiguous_strides, dense_strides

AS_GIVEN, CONTIGUOUS = "as given", "contiguous"

# People meet these without meaning to. A call that was not judged in them has not passed.
COMMON = (AS_GIVEN, CONTIGUOUS, "channels_last", "unsqueezed", "transposed")

ALIGNED_ELEMENTS = 64

Shape = Sequence[int]


@dataclass(frozen=True)
class Layout:
    """`strides` gives None for a shape that the layout does not apply to."""

    name: str
    strides: Callable[[Shape], Strides | None]
    offset: int = 0
    dense: bool = True

    def geometry(self, shape: Shape) -> Geometry | None:
        strides = self.strides(shape) if math.prod(shape) else None
        geometry = None if strides is None else Geometry(strides, self.offset)
        return None if geometry == contiguous(shape) else geometry


def _channels_last(shape: Shape) -> Strides | None:
    return channels_last_strides(shape) if len(shape) in FORMATS else None


def _unsqueezed(shape: Shape) -> Strides | None:
    """As `hwc.permute(2, 0, 1)[None]` leaves them."""
    return (shape[1], *channels_last_strides(shape)[1:]) if len(shape) in FORMATS and shape[0] == 1 else None


def _size_one(base: Callable[[Shape], Strides | None], stride: Callable[[Shape], int]) -> Callable[..., Strides | None]:
    def strides(shape: Shape) -> Strides | None:
        usual = base(shape) if 1 in shape else None
        return usual and tuple(stride(shape) if size == 1 else own for size, own in zip(shape, usual, strict=True))

    return strides


def _beyond(shape: Shape) -> int:
    return 2 * math.prod(shape) + 1


def _transposed(shape: Shape) -> Strides | None:
    rank = len(shape)
    return dense_strides(shape, [rank - 2, rank - 1, *range(rank - 3, -1, -1)]) if rank > 1 else None


def _stepped(shape: Shape) -> Strides:
    return tuple(2 * stride for stride in contiguous_strides(shape))


def _cropped(shape: Shape) -> Strides:
    """A window of a tensor that is larger in its last two dimensions."""
    return contiguous_strides([size + 3 * (dim >= len(shape) - 2) for dim, size in enumerate(shape)])


def _expanded(which: int) -> Callable[[Shape], Strides | None]:
    def strides(shape: Shape) -> Strides | None:
        if not (long := [dim for dim, size in enumerate(shape) if size > 1]):
            return None
        dense = contiguous_strides([1 if dim == long[which] else size for dim, size in enumerate(shape)])
        return tuple(0 if dim == long[which] else stride for dim, stride in enumerate(dense))

    return strides


# The commonest first: a finding is shown on the first layout that has it.
LAYOUTS = (
    Layout("channels_last", _channels_last),
    Layout("unsqueezed", _unsqueezed),
    Layout("transposed", _transposed),
    Layout("permuted", lambda shape: dense_strides(shape, range(len(shape)))),
    Layout("size-1 stride of 1", _size_one(contiguous_strides, lambda shape: 1)),
    Layout("size-1 stride too large", _size_one(contiguous_strides, _beyond)),
    Layout("channels_last, size-1 stride too large", _size_one(_channels_last, _beyond)),
    Layout("stepped", _stepped, dense=False),
    Layout("cropped", _cropped, dense=False),
    Layout("offset", contiguous_strides, offset=ALIGNED_ELEMENTS, dense=False),
    Layout("unaligned", contiguous_strides, offset=1, dense=False),
    Layout("expanded first", _expanded(0), dense=False),
    Layout("expanded last", _expanded(-1), dense=False),
)
