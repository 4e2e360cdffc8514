"""Changes that a user could make to a call in one line, and the call with some of them made."""

import inspect
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from kernelscope.measure.cases import Call
from kernelscope.measure.strides import FORMATS, explain_strides, is_interleaved, repair_strides
from kernelscope.probes.model.watching import Model, dense_tensors, intercepted, map_tensors
from kernelscope.quantities import plural

INPUT, WEIGHTS, STORAGE, THREADS, CHUNKS = "input", "weights", "storage", "threads", "chunks"

# A smaller weight stays in the cache, however it is stored.
LARGE_WEIGHT_BYTES = 2**20

# A weight is tried by itself when its products take this share of the time.
HEAVY_SHARE = 0.1
MAX_TRIED_SINGLY = 2

Convert = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Change:
    """Changes of one `group` exclude each other. `inputs` converts the arguments in each call, and is timed with it."""

    name: str
    group: str
    line: str
    layout: str = ""  # check_layouts' name for the layout that it leads to
    inputs: Convert | None = None
    repair_inside: bool = False
    weights: Mapping[str, Convert] = field(default_factory=dict)  # by path
    untie: bool = False
    threads: int | None = None
    chunk_size: int | None = None


def is_ambiguous(tensor: Tensor) -> bool:
    return is_interleaved(tensor) and not tensor.is_contiguous() and explain_strides(tensor).ambiguous


def repaired(tensor: Tensor) -> Tensor:
    return repair_strides(tensor) if is_ambiguous(tensor) else tensor


def repairing(op: Call) -> Any:
    output = op()
    return repaired(output) if type(output) is Tensor and dense_tensors(output) else output


def channels_last(tensor: Tensor) -> Tensor:
    return tensor.to(memory_format=getattr(torch, FORMATS[tensor.ndim])) if tensor.ndim in FORMATS else tensor


def contiguous(tensor: Tensor) -> Tensor:
    return tensor.contiguous()


def transposed(tensor: Tensor) -> Tensor:
    return tensor.t().contiguous().t()


def _named_arguments(call: Call) -> Iterator[tuple[str, Tensor]]:
    """Each tensor under the name that the function gives it."""
    names: list[str] = []
    with suppress(TypeError, ValueError):
        parameters = inspect.signature(call.fn.forward if isinstance(call.fn, nn.Module) else call.fn).parameters
        names = [name for name, p in parameters.items() if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    names += [f"x{index or ''}" for index in range(len(names), len(call.args))]
    for name, value in (dict(zip(names, call.args, strict=False)) | call.kwargs).items():
        for path, leaf in pytree.tree_flatten_with_path(value)[0]:
            if isinstance(leaf, Tensor) and dense_tensors(leaf):
                yield name + pytree.keystr(path), leaf


def input_changes(model: Model) -> Iterator[Change]:
    """None where the call writes to an argument, since a converted copy would take the write."""
    fresh = model.fresh().tensors()
    written = any(a is not b for a, b in zip(model.call.tensors(), fresh, strict=True))
    conversions: list[tuple[str, Convert, Callable[[Tensor], bool], str]] = [
        ("repair the input's strides", repaired, is_ambiguous, "ks.repair_strides({x})"),
        ("channels_last input", channels_last, _is_planar, "{x}.to(memory_format=torch.{format})"),
        ("contiguous input", contiguous, lambda tensor: not tensor.is_contiguous(), "{x}.contiguous()"),
    ]
    for name, convert, applies, expression in conversions:
        lines = [
            f"{x} = {expression.format(x=x, format=FORMATS.get(tensor.ndim))}"
            for x, tensor in _named_arguments(model.call)
            if applies(tensor)
        ]
        if lines and not (written and convert is not repaired):
            layout = "contiguous" if convert is contiguous else "channels_last"
            yield Change(name, INPUT, "; ".join(lines), layout, inputs=convert)


def _is_planar(tensor: Tensor) -> bool:
    return tensor.ndim in FORMATS and not is_interleaved(tensor)


def repair_inside(places: str) -> Change:
    line = f"x = ks.repair_strides(x)  # on the result of {places}"
    return Change("repair the strides where they arise", INPUT, line, "channels_last", repair_inside=True)


def weight_changes(model: Model) -> Iterator[Change]:
    weights = [weight for weight in model.weights() if weight.parameter.ndim in FORMATS]
    for name, convert, applies in (
        ("channels_last", channels_last, _is_planar),
        ("contiguous", contiguous, lambda tensor: not tensor.is_contiguous()),
    ):
        if chosen := [weight for weight in weights if applies(weight.parameter)]:
            ranks = {weight.parameter.ndim for weight in chosen}
            form = FORMATS[min(ranks)] if convert is channels_last else "contiguous_format"
            roots = dict.fromkeys(weight.path.partition(".")[0] for weight in chosen)
            line = "; ".join(f"{root}.to(memory_format=torch.{form})" for root in roots)
            # Module.to takes one format, and fails on a weight of the other rank.
            if len({weight.parameter.ndim for weight in weights}) == 1 or convert is contiguous:
                paths = [weight.path for weight in weights if weight.path.partition(".")[0] in roots]
                yield Change(f"{name} weights", WEIGHTS, line, name, weights=dict.fromkeys(paths, convert))


def _expression(path: str) -> str:
    root, *steps = path.split(".")
    if all(step.isidentifier() or step.isdigit() for step in steps):
        return re.sub(r"\.(\d+)(?=\.|$)", r"[\1]", path)
    return f"{root}.get_submodule({'.'.join(steps[:-1])!r}).{steps[-1]}"


def storage_changes(model: Model, shares: Mapping[str, float]) -> Iterator[Change]:
    """`shares` has the share of the time that the products with each weight take, by its path."""
    weights = {weight.path: weight.parameter for weight in model.weights()}
    large = [
        path
        for path in sorted(shares, key=lambda path: -shares[path])
        if path in weights and weights[path].is_contiguous() and weights[path].nbytes >= LARGE_WEIGHT_BYTES
    ]
    for path in [path for path in large if shares[path] >= HEAVY_SHARE][:MAX_TRIED_SINGLY]:
        short, w, convert = path.partition(".")[2], _expression(path), {path: transposed}
        tied = sum(other is weights[path] for other in weights.values()) > 1
        if tied:
            line = f"{w} = torch.nn.Parameter({w}.detach().t().contiguous().t())  # unties it: for inference only"
            yield Change(f"transposed copy of {short}", STORAGE, line, "transposed", weights=convert, untie=True)
        line = f"{w}.data = {w}.data.t().contiguous().t()"
        yield Change(
            f"transposed storage of {short}" + ", still tied" * tied, STORAGE, line, "transposed", weights=convert
        )
    if len(large) > 1:
        listed = ", ".join(_expression(path) for path in weights if path in large)
        yield Change(
            f"transposed storage of {plural(len(large), 'large weight')}",
            STORAGE,
            f"for w in [{listed}]: w.data = w.data.t().contiguous().t()",
            "transposed",
            weights=dict.fromkeys(large, transposed),
        )


def thread_change(threads: int) -> Change:
    return Change(plural(threads, "thread"), THREADS, f"torch.set_num_threads({threads})", threads=threads)


def chunk_change(size: int) -> Change:
    return Change(f"chunks of {size:,}", CHUNKS, f"chunk_size = {size}", chunk_size=size)


class Workbench:
    """Switches a model between sets of changes. Each converted weight is made once, and shared among the sets."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self._weights = {weight.path: weight for weight in model.weights()}
        self._given = {path: weight.parameter.data for path, weight in self._weights.items()}
        self._converted: dict[tuple[str, Convert], Tensor] = {}
        self._installed: Sequence[Change] = ()
        self.last_call = model.call

    def install(self, changes: Sequence[Change]) -> None:
        if changes == self._installed:
            return
        for path in (path for change in self._installed for path in change.weights):
            weight = self._weights[path]
            weight.parameter.data, weight.parameter.grad = self._given[path], None
            setattr(weight.owner, weight.attribute, weight.parameter)
        for change in changes:
            for path, convert in change.weights.items():
                if (path, convert) not in self._converted:
                    self._converted[path, convert] = convert(self._given[path])
                weight, values = self._weights[path], self._converted[path, convert]
                if change.untie:
                    setattr(weight.owner, weight.attribute, nn.Parameter(values))
                else:
                    weight.parameter.data, weight.parameter.grad = values, None
        self._installed = changes

    def prepare(self, changes: Sequence[Change]) -> Callable[[], Any]:
        """Put the weights in place, and return what is left to do in one call."""
        self.install(changes)
        call = self.last_call = self.model.fresh()
        for change in changes:
            if change.chunk_size:
                call = with_chunk_size(call, change.chunk_size)
        run: Callable[[], Any] = call
        for change in changes:
            if change.inputs:
                run = partial(_converting, call, change.inputs)
            if change.repair_inside:
                run = partial(_repairing_inside, call)
        return run

    def held_bytes(self) -> int:
        storages = [weight.parameter.untyped_storage() for weight in self.model.weights()]
        return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def with_chunk_size(call: Call, size: object) -> Call:
    return Call(call.fn, call.args, call.kwargs | {"chunk_size": size})


def _converting(call: Call, convert: Convert) -> Any:
    return map_tensors(call, convert)()


def _repairing_inside(call: Call) -> Any:
    with intercepted(repairing):
        return call()
