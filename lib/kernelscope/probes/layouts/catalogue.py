"""The layouts that are tried, and how values are put into one, between guard bands."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from kernelscope.measure.strides import FORMATS, Strides, channels_last_strides, contiguous_strides, dense_strides

# A multiple of any alignment that an allocator gives.
GUARD_BYTES = 4096
ALIGNED_ELEMENTS = 64

# Fits every dtype. Not NaN or zero, which many a stray write would leave as they are.
GUARD_VALUE = 91

Shape = Sequence[int]


class Geometry(NamedTuple):
    strides: Strides
    offset: int = 0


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


def contiguous(shape: Shape) -> Geometry:
    return Geometry(contiguous_strides(shape))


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


def is_expanded(shape: Shape, geometry: Geometry) -> bool:
    return any(size > 1 and stride == 0 for size, stride in zip(shape, geometry.strides, strict=True))


def _own_elements(geometry: Geometry) -> tuple[slice, ...]:
    return tuple(slice(None if stride else 1) for stride in geometry.strides)


def representable(values: Tensor, geometry: Geometry) -> Tensor:
    """The values themselves, or for an expanded layout their first slice, repeated."""
    return values[_own_elements(geometry)].expand_as(values) if is_expanded(values.shape, geometry) else values


class Guarded:
    """Values in a layout, with a known value in every gap and on both sides."""

    def __init__(self, values: Tensor, geometry: Geometry) -> None:
        self.shape, self.geometry = values.shape, geometry
        reach = sum((size - 1) * stride for size, stride in zip(values.shape, geometry.strides, strict=True)) + 1
        # Room for a kernel that takes an expanded tensor for a dense one.
        length = geometry.offset + max(reach, values.numel()) + 2 * GUARD_BYTES // values.element_size()
        self.memory = values.new_full((length,), GUARD_VALUE)
        self.tensor = self._view()
        self.tensor[_own_elements(geometry)] = values[_own_elements(geometry)]

    def _view(self) -> Tensor:
        # The storage starts after the first guard band, so that the storage offset is the layout's own.
        storage = self.memory.untyped_storage()[GUARD_BYTES:]
        return self.memory.new_empty(0).set_(storage, self.geometry.offset, self.shape, self.geometry.strides)

    def stray_writes(self) -> int:
        """How many elements outside the tensor have changed. This overwrites the tensor."""
        if self.tensor.shape != self.shape:  # an op may resize its out= within the storage, and then owns that memory
            return 0
        guard = self.memory.new_full((), GUARD_VALUE)
        self._view()[_own_elements(self.geometry)] = guard
        return int((self.memory != guard).sum())
