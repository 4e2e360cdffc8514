"""For the resize's tests: float64 weight matrices from the filters' definitions, and images in every layout."""

import numpy
import pytest
import torch
from hypothesis import strategies as st

both_builds = pytest.mark.parametrize("portable", [False, True])

SIDES = st.integers(1, 4) | st.integers(1, 70) | st.sampled_from([16, 32, 33, 64, 129, 257])


def cubic(x, a):
    return numpy.select([x < 1, x < 2], [(a + 2) * x**3 - (a + 3) * x**2 + 1, a * (x**3 - 5 * x**2 + 8 * x - 4)])


CURVES = {
    "bilinear": lambda x: (1 - x).clip(0),
    "bicubic": lambda x: cubic(x, -0.5),
    "lanczos": lambda x: numpy.sinc(x) * numpy.sinc(x / 3) * (x < 3),
}


def weight_matrix(inputs, outputs, antialias, filter):
    step = inputs / outputs
    centres = step * (numpy.arange(outputs) + 0.5)[:, None]
    if filter == "bicubic" and not antialias:  # torch's, which repeats the pixels at the edge
        padded = cubic(abs(numpy.arange(-2, inputs + 2) + 0.5 - centres), -0.75)
        return padded @ numpy.eye(inputs)[numpy.arange(-2, inputs + 2).clip(0, inputs - 1)]
    weights = CURVES[filter](abs(numpy.arange(inputs) + 0.5 - centres) / (max(step, 1) if antialias else 1))
    return weights / weights.sum(1, keepdims=True)


def changes_height_first(sides, size):
    """Pillow 13's order of the passes."""
    return sides[0] > size[0] and sides[0] - size[0] > 2 * (sides[1] - size[1])


def in_float64(image, size, antialias, filter="bilinear"):
    sides, values = image.shape[-2:], image.numpy().astype(float)
    down, across = (weight_matrix(*axis, antialias, filter) for axis in zip(sides, size, strict=True))
    if changes_height_first(sides, size):
        return ((down @ values).clip(0, 255) @ across.T).clip(0, 255)
    return (down @ (values @ across.T).clip(0, 255)).clip(0, 255)


def noise(*shape):
    return torch.randint(256, shape, dtype=torch.uint8)


def interleave(image):
    return image.movedim(-3, -1).contiguous().movedim(-1, -3)


@st.composite
def images(draw, batches=((), (1,), (1,), (2,), (0,))):
    """Any order of dimensions, with steps, gaps, broadcasts and odd strides on size 1. Half are black and white."""
    torch.manual_seed(draw(st.integers(0, 999)))
    shape = (*draw(st.sampled_from(batches)), draw(st.sampled_from([3, 3, 1, 2, 4, 5, 19])), draw(SIDES), draw(SIDES))
    dims = list(range(len(shape)))
    order = draw(st.sampled_from([dims[::-1], [-3, -1, -2, *dims[:-3]]]) | st.permutations(dims))
    dense = draw(st.booleans())
    strides, extent = [0] * len(shape), 1
    for dim in order:
        step = 1 if dense else draw(st.sampled_from([1, 1, 2, 0]))
        strides[dim] = draw(st.sampled_from([extent, 0, 1, 3, 10**6])) if shape[dim] == 1 else extent * step
        extent = extent * max(1, shape[dim] * step) + (0 if dense else draw(st.sampled_from([0, 0, 1, 30])))
    offset = draw(st.integers(0, 3))
    memory = noise(extent + offset)
    return (memory if draw(st.booleans()) else memory // 128 * 255).as_strided(shape, strides, offset)
