"""A call's weights and arguments, and the other layouts that they could have."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from kernelscope.call.operands import Operand, as_code
from kernelscope.call.subject import Subject
from kernelscope.engine.placement import Geometry
from kernelscope.measure.strides import FORMATS
from kernelscope.profile.changed_call import Convert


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
