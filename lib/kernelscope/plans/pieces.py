"""The steps that run a call in pieces. The code that a user pastes is cut from this file."""

import warnings
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor
from torch.utils import _pytree as pytree

from kernelscope.plans.clones import Function
from kernelscope.plans.steps import FALLBACK


def run_whole(reason: str, fn: Function, args: Any, kwargs: Any) -> Any:
    FALLBACK.reason = reason
    warnings.warn(f"This call runs whole, and may need much more memory than was planned: {reason}.", stacklevel=3)
    return fn(*args, **kwargs)


def by_path(args: Any, kwargs: Any) -> tuple[dict[str, Any], Callable[[dict[str, Any]], Any]]:
    """The arguments' leaves under names such as args[0], and a function that puts such leaves together again."""
    leaves, structure = pytree.tree_flatten_with_path((args, kwargs))
    named = {("args", "kwargs")[path[0].idx] + pytree.keystr(path[1:]): leaf for path, leaf in leaves}  # type: ignore[attr-defined]
    return named, lambda changed: pytree.tree_unflatten(list((named | changed).values()), structure)


def split(
    fn: Function,
    size: int,
    inputs: dict[str, int | None],
    outputs: list[int | None],
    overlap: int = 0,
    shared: Iterable[str] = (),
) -> Function:
    """Run on `size` items at a time, which see `overlap` more on each side.

    `inputs` and `outputs` give the dimension along which each tensor is cut, or None for one that is not.
    The `shared` inputs had one value for all items. If one has more now, the call runs whole.
    """
    cut = {path: dim for path, dim in inputs.items() if dim is not None}

    def call(*args: Any, **kwargs: Any) -> Any:
        given, rebuild = by_path(args, kwargs)
        is_known = inputs.keys() == {path for path, leaf in given.items() if isinstance(leaf, Tensor)}
        lengths = {given[path].shape[dim] for path, dim in cut.items()} if is_known else set()
        if len(lengths) != 1 or any(given[path].shape[next(iter(cut.values()))] != 1 for path in shared):
            return run_whole("its tensors are not like those that the split was proved on", fn, args, kwargs)
        if (length := lengths.pop()) <= size:
            return fn(*args, **kwargs)
        wholes: list[Any] = [None] * len(outputs)
        for start in range(0, length, size):
            stop = min(start + size, length)
            # Without overlap the last piece reaches back, so that every piece has the size that was tested.
            low, high = (max(0, start - overlap), min(length, stop + overlap)) if overlap else (stop - size, stop)
            piece = {path: given[path].narrow(dim, low, high - low) for path, dim in cut.items()}
            own_args, own_kwargs = rebuild(piece)
            parts, structure = pytree.tree_flatten(fn(*own_args, **own_kwargs))
            for index, dim in enumerate(outputs):
                if dim is not None:
                    scale, rest = divmod(parts[index].shape[dim], high - low)
                    shape = (*parts[index].shape[:dim], scale * length, *parts[index].shape[dim + 1 :])
                    if not start:
                        wholes[index] = parts[index].new_empty(shape)
                    if rest or wholes[index].shape != shape:  # as generated texts of other lengths do
                        return run_whole("the outputs of its pieces do not join", fn, args, kwargs)
                    count = scale * (stop - start)
                    wholes[index].narrow(dim, scale * start, count).copy_(
                        parts[index].narrow(dim, scale * (start - low), count)
                    )
            del parts
        return pytree.tree_unflatten(wholes, structure)

    return call


def sorted_by_length(
    fn: Function, size: int, mask: str, inputs: dict[str, int | None], outputs: list[int | None]
) -> Function:
    """Run `size` samples of like length at a time, without the padding that they all end in.

    `inputs` are the tensors that hold the batch. They and `outputs` give each one's padded dimension, if it has one.
    """

    def call(*args: Any, **kwargs: Any) -> Any:
        given, rebuild = by_path(args, kwargs)
        count, padded = given[mask].shape
        if not (count and padded):
            return fn(*args, **kwargs)
        lengths = padded - (given[mask] != 0).flip(1).int().argmax(1)
        wholes: list[Any] = [None] * len(outputs)
        for start in range(0, count, size):
            rows = lengths.argsort(stable=True)[max(0, min(start, count - size)) :][:size]
            length = int(lengths[rows].max())
            trimmed = {path: given[path].narrow(dim, 0, length) if dim else given[path] for path, dim in inputs.items()}
            own_args, own_kwargs = rebuild({path: tensor[rows] for path, tensor in trimmed.items()})
            parts, structure = pytree.tree_flatten(fn(*own_args, **own_kwargs))
            for index, (part, dim) in enumerate(zip(parts, outputs, strict=True)):
                if part is not None:
                    shape = (count, *(padded if each == dim else part.shape[each] for each in range(1, part.ndim)))
                    if not start:
                        wholes[index] = part.new_zeros(shape)
                    if wholes[index].shape != shape:
                        return run_whole("the outputs of its pieces do not join", fn, args, kwargs)
                    (wholes[index].narrow(dim, 0, length) if dim else wholes[index])[rows] = part
        return pytree.tree_unflatten(wholes, structure)

    return call
