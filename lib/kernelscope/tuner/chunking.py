"""Running a layer on a few rows at a time."""

import math
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any

import torch

from kernelscope.errors import UsageError
from kernelscope.quantities import parse_count
from kernelscope.versions import is_compiling


def _mapped(change: Callable[[torch.Tensor], Any], tree: Any) -> Any:
    if isinstance(tree, torch.Tensor):
        return change(tree)
    if isinstance(tree, Mapping):
        return {key: _mapped(change, item) for key, item in tree.items()}
    if isinstance(tree, list | tuple):
        items = [_mapped(change, item) for item in tree]
        return tree._make(items) if hasattr(tree, "_make") else type(tree)(items)
    raise UsageError(
        f"chunk_layer's inputs and outputs are tensors, in dicts, lists or tuples, but one is a {type(tree).__name__}. "
        "Bind other arguments to the layer with functools.partial."
    )


def _store(whole: Any, part: Any, rows: slice, add: bool) -> None:
    if isinstance(whole, torch.Tensor):
        if add:
            whole[rows] += part
        else:
            whole[rows] = part
        return
    pairs = ((whole[key], part[key]) for key in whole) if isinstance(whole, dict) else zip(whole, part, strict=True)
    for destination, source in pairs:
        _store(destination, source, rows, add)


def _batch_shape(inputs: Mapping[str, Any], dims: int) -> tuple[int, ...]:
    shapes: list[tuple[int, ...]] = []
    _mapped(lambda tensor: shapes.append(tuple(tensor.shape)), inputs)
    if not shapes or not isinstance(inputs, Mapping):
        raise UsageError("chunk_layer needs at least one input, in a dict that names the layer's arguments.")
    if not 0 <= dims <= min(map(len, shapes)):
        raise UsageError(f"no_batch_dims is {dims}, but the inputs' shapes are {shapes}. Each needs that many.")
    lengths = [{shape[dim] for shape in shapes} - {1} for dim in range(dims)]
    if any(len(found) > 1 for found in lengths):
        raise UsageError(f"The first {dims} dimensions of the inputs' shapes {shapes} do not broadcast together.")
    return tuple(max(found, default=1) for found in lengths)


class Job:
    """One call of `chunk_layer`, whose chunks can be run in any order."""

    def __init__(
        self, layer: Callable[..., Any], inputs: Mapping[str, Any], dims: int, low_mem: bool, out: Any, add: bool
    ) -> None:
        self.layer, self.dims = layer, dims
        self.batch = _batch_shape(inputs, dims)
        self.rows = math.prod(self.batch)
        self.low_mem = low_mem and dims > 0
        self.inputs = _mapped(self._prepared, inputs)
        self.owns_output = out is None
        self.add = add and out is not None
        self.out = None if out is None else _mapped(lambda tensor: tensor.view(self.rows, *tensor.shape[dims:]), out)

    def _prepared(self, tensor: torch.Tensor) -> torch.Tensor:
        row = tensor.shape[self.dims :]
        if self.low_mem:
            return tensor.expand(self.batch + row)
        if all(length == 1 for length in tensor.shape[: self.dims]):
            return tensor.reshape((1, *row))
        return tensor.expand(self.batch + row).reshape((self.rows, *row))

    def _taken(self, tensor: torch.Tensor, rows: slice) -> torch.Tensor:
        if not self.low_mem:
            return tensor if tensor.shape[0] == 1 else tensor[rows]
        flat = torch.arange(rows.start, rows.stop, device=tensor.device)
        index = [flat // max(1, math.prod(self.batch[dim + 1 :])) % max(1, n) for dim, n in enumerate(self.batch)]
        return tensor[tuple(index)].contiguous()

    def run(self, start: int, size: int) -> None:
        rows = slice(start, min(start + size, self.rows))
        part = self.layer(**_mapped(lambda tensor: self._taken(tensor, rows), self.inputs))
        self._allocate(part)
        _store(self.out, part, rows, self.add)

    def _allocate(self, part: Any) -> None:
        if self.out is None:
            self.out = _mapped(lambda tensor: tensor.new_empty((self.rows, *tensor.shape[1:])), part)

    def run_all(self, size: int) -> None:
        for start in range(0, self.rows, size):
            self.run(start, size)
        if self.out is None:
            self._run_without_rows()

    def _run_without_rows(self) -> None:
        try:
            self.run(0, 1)
        except (RuntimeError, IndexError, ValueError):
            # Many layers reject an empty batch, as reshape(n, -1) does. One row of zeros shows their output's shape.
            dims = self.dims if self.low_mem else 1
            row = _mapped(lambda tensor: tensor.new_zeros((1, *tensor.shape[dims:])), self.inputs)
            self._allocate(self.layer(**row))

    def repeat_first_row(self) -> None:
        """Stand in for the chunks that a rehearsal leaves out, with values that the caller's next step can take."""
        if self.owns_output:
            _mapped(lambda tensor: tensor.detach()[1:].copy_(tensor.detach()[:1]), self.out)

    def result(self) -> Any:
        return _mapped(lambda tensor: tensor.view(self.batch + tensor.shape[1:]), self.out)


# During a probe, the tuner runs each job in chunk_layer's place.
RUNNER: ContextVar[Callable[[Job, int], None]] = ContextVar("runner", default=Job.run_all)


def chunk_layer(
    layer: Callable[..., Any],
    inputs: Mapping[str, Any],
    chunk_size: int,
    no_batch_dims: int,
    low_mem: bool = False,
    _out: Any = None,
    _add_into_out: bool = False,
) -> Any:
    """Call `layer(**inputs)` on `chunk_size` rows at a time, and put the outputs together.

    The first `no_batch_dims` dimensions of the inputs are broadcast and flattened into rows. `low_mem` gathers each
    chunk by itself, so that the broadcast is never materialised. `_out` receives the output, or has it added with
    `_add_into_out`.

    >>> chunk_layer(lambda x: x.sum(-1), {"x": torch.ones(2, 3, 5)}, chunk_size=4, no_batch_dims=2).tolist()
    [[5.0, 5.0, 5.0], [5.0, 5.0, 5.0]]
    """
    if type(chunk_size) is not int or chunk_size < 1:
        chunk_size = parse_count(chunk_size, "chunk_size")
    job = Job(layer, inputs, no_batch_dims, low_mem, _out, _add_into_out)
    run = Job.run_all if is_compiling() else RUNNER.get()
    run(job, chunk_size)
    return job.result()
