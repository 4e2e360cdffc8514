"""Changes that a user could make to a call in one line."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from kernelscope.calls.operands import Operand, as_code
from kernelscope.calls.subject import Subject
from kernelscope.engine.placement import Geometry
from kernelscope.measure.strides import FORMATS, is_ambiguous, is_interleaved
from kernelscope.quantities import plural
from kernelscope.speed.changed import Change, Convert, repaired

INPUT, WEIGHTS, STORAGE, THREADS, CHUNKS = "input", "weights", "storage", "threads", "chunks"

# A smaller weight stays in the cache, however it is stored.
LARGE_WEIGHT_BYTES = 2**20

# A weight is tried by itself when its products take this share of the time.
HEAVY_SHARE = 0.1
MAX_TRIED_SINGLY = 2


@dataclass(frozen=True)
class Weight:
    """A parameter as one module holds it. Tied weights are one operand under several names."""

    module: str
    attribute: str
    operand: Operand

    @property
    def name(self) -> str:
        return f"{self.module}.{self.attribute}"

    @property
    def expression(self) -> str:
        return as_code(self.name)


def weights(subject: Subject) -> list[Weight]:
    operands = {id(operand.holder): operand for operand in subject.operands.values()}
    return [
        Weight(node.name, attribute, operands[id(parameter)])
        for node in subject.reached.of_type(nn.Module)
        for attribute, parameter in node.value.named_parameters(recurse=False)
        if id(parameter) in operands
    ]


def channels_last(tensor: Tensor) -> Tensor:
    return tensor.to(memory_format=getattr(torch, FORMATS[tensor.ndim])) if tensor.ndim in FORMATS else tensor


def contiguous(tensor: Tensor) -> Tensor:
    return tensor.contiguous()


def transposed(tensor: Tensor) -> Tensor:
    return tensor.t().contiguous().t()


def converted(operands: Iterable[Operand], convert: Convert) -> tuple[tuple[str, Geometry], ...]:
    """The strides that the conversion would give, for those operands that it changes."""
    geometries = []
    for operand in operands:
        strides = convert(torch.empty_strided(operand.values.shape, operand.values.stride(), device="meta")).stride()
        if strides != operand.values.stride() and operand.values.numel():
            geometries.append((operand.path, Geometry(strides)))
    return tuple(geometries)


def passed_tensors(subject: Subject) -> list[Operand]:
    """The arguments that a line before the call can replace."""
    passed = set(map(id, subject.call.tensors()))
    return [operand for operand in subject.arguments if id(operand.holder) in passed]


def _is_planar(tensor: Tensor) -> bool:
    return tensor.ndim in FORMATS and not is_interleaved(tensor)


def _is_strided(tensor: Tensor) -> bool:
    return not tensor.is_contiguous()


def input_changes(subject: Subject) -> Iterator[Change]:
    """No copy is offered where the call writes to an argument, since the copy would take the write."""
    writes = any(operand.path in subject.habits.written for operand in subject.arguments)
    conversions: list[tuple[str, Convert, Callable[[Tensor], bool], str]] = [
        ("repair the input's strides", repaired, is_ambiguous, "ks.repair_strides({x})"),
        ("channels_last input", channels_last, _is_planar, "{x}.to(memory_format=torch.{format})"),
        ("contiguous input", contiguous, _is_strided, "{x}.contiguous()"),
    ]
    for name, convert, applies, expression in conversions:
        lines = [
            f"{operand.name} = {expression.format(x=operand.name, format=FORMATS.get(operand.values.ndim))}"
            for operand in passed_tensors(subject)
            if applies(operand.values)
        ]
        if lines and (convert is repaired or not writes):
            layout = "contiguous" if convert is contiguous else "channels_last"
            yield Change(name, INPUT, "; ".join(lines), layout, inputs=convert)


def repair_inside(places: str) -> Change:
    line = f"x = ks.repair_strides(x)  # on the result of {places}"
    return Change("repair the strides where they arise", INPUT, line, "channels_last", repair_inside=True)


def weight_changes(subject: Subject) -> Iterator[Change]:
    """As `Module.to` makes them: in the weights, their gradients and the buffers, but not in an optimizer's state."""
    roots = {node.path: node.name for node in subject.reached.of_type(nn.Module)}
    images: dict[str, list[Operand]] = {}
    for operand in subject.with_role("parameter", "gradient", "buffer"):
        root = re.fullmatch(r"(.*)\.get_(?:parameter|buffer)\('.*'\)(?:\.grad)?", operand.path)
        if root and operand.values.ndim in FORMATS:
            images.setdefault(roots[root[1]], []).append(operand)
    for name, convert, applies in (
        ("channels_last", channels_last, _is_planar),
        ("contiguous", contiguous, _is_strided),
    ):
        chosen = [
            root for root, held in images.items() if any(o.role == "parameter" and applies(o.values) for o in held)
        ]
        operands = [operand for root in chosen for operand in images[root]]
        ranks = {operand.values.ndim for operand in operands}
        # Module.to takes one format, and fails on a weight of the other rank.
        if len(ranks) == 1 or (ranks and convert is contiguous):
            form = FORMATS[min(ranks)] if convert is channels_last else "contiguous_format"
            line = "; ".join(f"{root}.to(memory_format=torch.{form})" for root in chosen)
            yield Change(f"{name} weights", WEIGHTS, line, name, converted(operands, convert))


def storage_changes(subject: Subject, shares: Mapping[str, float]) -> Iterator[Change]:
    """`shares` has the share of the time that the products with each weight take, by its name."""
    every = weights(subject)
    large = [
        weight
        for weight in sorted(every, key=lambda weight: -shares.get(weight.name, 0))
        if weight.name in shares and weight.operand.values.is_contiguous() and weight.operand.values.ndim == 2
        if weight.operand.values.nbytes >= LARGE_WEIGHT_BYTES
    ]
    for weight in [weight for weight in large if shares[weight.name] >= HEAVY_SHARE][:MAX_TRIED_SINGLY]:
        short, w = weight.name.partition(".")[2], weight.expression
        name = f"transposed storage of {short}"
        if sum(other.operand is weight.operand for other in every) > 1:
            line = f"{w} = torch.nn.Parameter({w}.detach().t().contiguous().t())  # unties it: for inference only"
            yield Change(
                f"transposed copy of {short}", STORAGE, line, "transposed", untied=(weight.module, weight.attribute)
            )
            name += ", still tied"
        line = f"{w}.data = {w}.data.t().contiguous().t()"
        yield Change(name, STORAGE, line, "transposed", converted([weight.operand], transposed))
    if len(large) > 1:
        listed = ", ".join(weight.expression for weight in every if weight in large)
        yield Change(
            f"transposed storage of {plural(len(large), 'large weight')}",
            STORAGE,
            f"for w in [{listed}]: w.data = w.data.t().contiguous().t()",
            "transposed",
            converted((weight.operand for weight in large), transposed),
        )


def thread_change(threads: int) -> Change:
    return Change(plural(threads, "thread"), THREADS, f"torch.set_num_threads({threads})", threads=threads)


def chunk_change(size: int) -> Change:
    return Change(f"chunks of {size:,}", CHUNKS, f"chunk_size = {size}", chunk_size=size)
