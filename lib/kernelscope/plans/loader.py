"""Opening an export, with NumPy alone. The load.py of each export is cut from this file."""

import collections
import functools
import json
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from kernelscope.plans.runtimes import (
    OutsideTheProof,
    as_array,
    check_version,
    first_places,
    import_runtime,
    open_graph,
)
from kernelscope.plans.steps import has_shape

MANIFEST = "export.json"

# A tree describes a value as a pair: its kind, and what it holds. docs/format.md has the kinds.
Tree = list[Any]


class Outputs(dict[str, Any]):
    """In place of a model's own class of outputs. An entry is had by name, as an attribute, or by position."""

    def __missing__(self, key: Any) -> Any:
        if not isinstance(key, int | slice):
            raise KeyError(key)
        return tuple(self.values())[key]

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


def rebuilt(tree: Tree, tensors: Iterator[Any]) -> Any:
    kind, held = tree
    if kind in ("tensor", "constant"):
        return next(tensors) if kind == "tensor" else held
    if kind in ("list", "tuple"):
        return (list if kind == "list" else tuple)(rebuilt(part, tensors) for part in held)
    parts = {name: rebuilt(part, tensors) for name, part in held.items()}
    if kind == "namedtuple":
        return collections.namedtuple("Outputs", parts)(**parts)
    return Outputs(parts) if kind == "outputs" else parts


def in_words(tree: Tree) -> str:
    kind, held = tree
    if kind in ("tensor", "constant"):
        return "an array or a tensor" if kind == "tensor" else repr(held)
    return f"a dict of {list(held)}" if kind == "dict" else f"a {kind} of {len(held)}"


def tensors_of(value: Any, tree: Tree, path: str) -> Iterator[tuple[str, Any, dict[str, Any]]]:
    """Each with its path and what was proved of it. All else must be as in the `tree`, down to a dict's order."""
    kind, held = tree
    if kind == "tensor" and hasattr(value, "dtype") and hasattr(value, "shape"):
        yield path, value, held
    elif kind in ("list", "tuple") and isinstance(value, list | tuple) and len(value) == len(held):
        for index, part in enumerate(held):
            yield from tensors_of(value[index], part, f"{path}[{index}]")
    elif kind == "dict" and isinstance(value, Mapping) and (list(value) == list(held) or not path):
        for name, part in held.items():
            yield from tensors_of(value[name], part, f"{path}[{name!r}]" if path else name)
    elif kind != "constant" or repr(value) != repr(held):
        given = f"a dict of {list(value)}" if isinstance(value, Mapping) else repr(value)[:60]
        raise OutsideTheProof(f"{path} must be {in_words(tree)}, and is {given}")


@functools.cache
def name_of_dtype(dtype: Any) -> str:
    """NumPy takes long to spell one."""
    return str(dtype).removeprefix("torch.")


def checked_tensors(manifest: dict[str, Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """The tensors of a call that is inside the proof, in the order in which the graph takes them."""
    given, names = dict(zip(manifest["parameters"], args, strict=False)), list(manifest["arguments"])
    if len(given) < len(args) or given.keys() & kwargs.keys() or {*given, *kwargs} != {*names}:
        raise OutsideTheProof(f"it takes {', '.join(names)}, and was given {', '.join([*given, *kwargs]) or 'nothing'}")
    found, met = list(tensors_of(given | kwargs, ["dict", manifest["arguments"]], "")), dict[str, int]()
    for path, tensor, proved in found:
        if (dtype := name_of_dtype(tensor.dtype)) != proved["dtype"]:
            raise OutsideTheProof(f"{path} is of {dtype}, and the proof is for {proved['dtype']}")
        if not has_shape(tensor.shape, proved["shape"], manifest["sizes"], met):
            is_in_range = has_shape(tensor.shape, proved["shape"], manifest["sizes"], {})
            why = "It must have the sizes of the arguments before it." if is_in_range else manifest["conditions"]
            raise OutsideTheProof(f"{path} has the shape {tuple(tensor.shape)}. {why}")
    tensors = [tensor for _, tensor, _ in found]
    if first_places(tensors) != manifest["first_places"]:
        raise OutsideTheProof("it was proved with one tensor for several arguments, or with one for each, and not both")
    return tensors


def open_export(
    folder: Path, threads: int | None, pieces: Callable[..., list[Any]] | None = None
) -> Callable[..., Any]:
    """`pieces` runs the graph on a part of the batch at a time."""
    manifest = json.loads((folder / MANIFEST).read_bytes())
    check_version(manifest["runtime"], manifest["version"])
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    threads = threads or manifest["threads"] or cores or 1
    run = open_graph(str(folder / manifest["graph"]), manifest["assumptions"], manifest, threads)

    def run_in_pieces(arrays: list[Any]) -> list[Any]:
        given = dict(zip(manifest["paths"], arrays, strict=True))

        def on_a_piece(piece: dict[str, Any]) -> list[Any]:
            results = iter(run(list(map(as_array, (given | piece).values()))))
            return [next(results) if is_tensor else None for is_tensor in manifest["leaves"]]

        return [leaf for leaf in pieces(on_a_piece, given) if leaf is not None]  # type: ignore[misc]

    def exported(*args: Any, **kwargs: Any) -> Any:
        tensors = checked_tensors(manifest, args, kwargs)
        results = (run_in_pieces if pieces else run)(list(map(as_array, tensors)))
        if any(hasattr(tensor, "detach") for tensor in tensors):
            results = list(map(import_runtime("torch").from_numpy, results))
        return rebuilt(manifest["outputs"], iter(results))

    return exported
