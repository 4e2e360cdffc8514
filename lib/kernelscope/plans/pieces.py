"""The steps that run a call in pieces. The code that a user pastes is cut from this file.

So is the loader of an export, which cuts NumPy arrays with the same `pieces_in_order` and `pieces_by_length`.
"""

import warnings
from collections.abc import Callable, Iterable
from typing import Any

import numpy
from torch import Tensor
from torch.utils import _pytree as pytree

from kernelscope.plans.clones import Function
from kernelscope.plans.steps import FALLBACK

# It takes some of the arguments' tensors by path, in the place of the whole ones, and gives the leaves of the result.
RunPiece = Callable[[dict[str, Any]], list[Any]]

Dims = dict[str, int | None]


class DoesNotSplit(ValueError):
    """This call must run whole."""


def run_whole(reason: str, fn: Function, args: Any, kwargs: Any) -> Any:
    FALLBACK.reason = reason
    warnings.warn(f"This call runs whole, and may need much more memory than was planned: {reason}.", stacklevel=3)
    return fn(*args, **kwargs)


def by_path(args: Any, kwargs: Any) -> tuple[dict[str, Any], Callable[[dict[str, Any]], Any]]:
    """The arguments' leaves under names such as args[0], and a function that puts such leaves together again."""
    leaves, structure = pytree.tree_flatten_with_path((args, kwargs))
    named = {("args", "kwargs")[path[0].idx] + pytree.keystr(path[1:]): leaf for path, leaf in leaves}  # type: ignore[attr-defined]
    return named, lambda changed: pytree.tree_unflatten(list((named | changed).values()), structure)


def span(dim: int | None, start: int, stop: int) -> tuple[slice, ...]:
    """As a subscript. Without a dimension, it takes all."""
    return () if dim is None else (*[slice(None)] * dim, slice(start, stop))


def room_for(part: Any, shape: tuple[int, ...], whole: Any) -> Any:
    """The output of which that is a part. The first piece makes it."""
    if whole is None:
        return numpy.zeros(shape, part.dtype) if isinstance(part, numpy.ndarray) else part.new_zeros(shape)
    if whole.shape != shape:  # as with generated texts of other lengths
        raise DoesNotSplit("the outputs of its pieces do not join")
    return whole


def pieces_in_order(
    run: RunPiece,
    given: dict[str, Any],
    size: int,
    inputs: Dims,
    outputs: list[int | None],
    overlap: int = 0,
    shared: Iterable[str] = (),
) -> list[Any]:
    cut = {path: dim for path, dim in inputs.items() if dim is not None}
    lengths = {given[path].shape[dim] for path, dim in cut.items()} if inputs.keys() == given.keys() else set()
    if len(lengths) != 1 or any(given[path].shape[next(iter(cut.values()))] != 1 for path in shared):
        raise DoesNotSplit("its tensors are not like those that the split was proved on")
    if (length := lengths.pop()) <= size:
        return run({})
    wholes: list[Any] = [None] * len(outputs)
    for start in range(0, length, size):
        stop = min(start + size, length)
        # Without overlap the last piece reaches back, so that every piece has the size that was tested.
        low, high = (max(0, start - overlap), min(length, stop + overlap)) if overlap else (stop - size, stop)
        parts = run({path: given[path][span(dim, low, high)] for path, dim in cut.items()})
        for index, dim in enumerate(outputs):
            if dim is not None:
                shape = parts[index].shape
                scale, rest = divmod(shape[dim], high - low)
                if rest:
                    raise DoesNotSplit("the outputs of its pieces do not join")
                wholes[index] = room_for(parts[index], (*shape[:dim], scale * length, *shape[dim + 1 :]), wholes[index])
                own = span(dim, scale * (start - low), scale * (stop - low))
                wholes[index][span(dim, scale * start, scale * stop)] = parts[index][own]
        del parts
    return wholes


def pieces_by_length(
    run: RunPiece, given: dict[str, Any], size: int, mask: str, inputs: Dims, outputs: list[int | None], widest: int = 0
) -> list[Any]:
    if not given.keys() >= inputs.keys():
        raise DoesNotSplit("its tensors are not like those that the split was proved on")
    count, padded = given[mask].shape
    if not (count and padded) or 0 < widest < padded:
        return run({})
    lengths = padded - numpy.array((given[mask] != 0).tolist())[:, ::-1].argmax(1)
    order = lengths.argsort(kind="stable").tolist()
    wholes: list[Any] = [None] * len(outputs)
    for start in range(0, count, size):
        rows = order[max(0, min(start, count - size)) :][:size]
        length = int(lengths[rows].max())
        try:
            parts = run({path: given[path][span(dim, 0, length)][rows] for path, dim in inputs.items()})
        except (RuntimeError, ValueError, IndexError, AssertionError) as error:  # it may be too short for a convolution
            raise DoesNotSplit(f"a piece of length {length} fails: {error}") from error
        for index, (part, dim) in enumerate(zip(parts, outputs, strict=True)):
            if part is not None:
                shape = (count, *(padded if each == dim else part.shape[each] for each in range(1, part.ndim)))
                wholes[index] = room_for(part, shape, wholes[index])
                wholes[index][span(dim, 0, length)][rows] = part
    return wholes


def in_pieces(fn: Function, pieces: Callable[..., list[Any]], *how: Any) -> Function:
    def call(*args: Any, **kwargs: Any) -> Any:
        (given, rebuild), structures = by_path(args, kwargs), list[Any]()

        def run(piece: dict[str, Any]) -> list[Any]:
            own_args, own_kwargs = rebuild(piece)
            parts, structure = pytree.tree_flatten(fn(*own_args, **own_kwargs))
            structures.append(structure)
            return list(parts)

        try:
            leaves = pieces(run, {path: leaf for path, leaf in given.items() if isinstance(leaf, Tensor)}, *how)
        except DoesNotSplit as error:
            reason = str(error)
        else:
            return pytree.tree_unflatten(leaves, structures[-1])
        return run_whole(reason, fn, args, kwargs)

    return call


def split(
    fn: Function, size: int, inputs: Dims, outputs: list[int | None], overlap: int = 0, shared: Iterable[str] = ()
) -> Function:
    """Run on `size` items at a time, which see `overlap` more on each side.

    `inputs` and `outputs` give the dimension along which each tensor is cut, or None for one that is not.
    The `shared` inputs had one value for all items. If one has more now, the call runs whole.
    """
    return in_pieces(fn, pieces_in_order, size, inputs, outputs, overlap, shared)


def sorted_by_length(
    fn: Function, size: int, mask: str, inputs: Dims, outputs: list[int | None], widest: int = 0
) -> Function:
    """Run `size` samples of like length at a time, without the padding that they all end in.

    `inputs` are the tensors that hold the batch. They and `outputs` give each one's padded dimension, if it has one.
    A batch that is padded beyond `widest`, if that is given, runs whole.
    """
    return in_pieces(fn, pieces_by_length, size, mask, inputs, outputs, widest)
