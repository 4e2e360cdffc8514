"""Operands for the tests of the products."""

import re

import torch
from hypothesis import strategies as st

SIDES = st.integers(0, 9) | st.integers(1, 4) | st.integers(8, 33) | st.sampled_from([16, 32, 49, 70])


@st.composite
def strided(draw, shape, dtype):
    """Random values in any order of dimensions, with steps, gaps and broadcasts. All memory around them is NaN."""
    if draw(st.booleans()):
        return torch.randn(shape, dtype=dtype)
    steps = [draw(st.sampled_from([1, 1, 2, 0])) for _ in shape]
    strides, extent = [0] * len(shape), 1
    for dim in draw(st.permutations(range(len(shape)))):
        strides[dim] = extent * steps[dim]
        extent = extent * max(1, shape[dim] * steps[dim]) + draw(st.sampled_from([0, 0, 3]))
    offset = draw(st.integers(0, 3))
    memory = torch.full((extent + offset,), torch.nan, dtype=dtype)
    places = torch.arange(len(memory)).as_strided(shape, strides, offset).unique()
    memory[places] = torch.randn(len(places), dtype=dtype)
    return memory.as_strided(shape, strides, offset)


def product_ops(call):
    """The products that a call runs, such as aten::bmm and kernelscope::matmul."""
    with torch.autograd.profiler.profile() as profile:
        call()
    names = {event.name.removesuffix("_no_grad") for event in profile.function_events}
    return {name for name in names if re.fullmatch(r"\w+::\w*(mm|mv|matmul|matmul_gradients?)", name)}
