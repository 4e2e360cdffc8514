"""Peaks that are flat and then rise. Each expected size is worked out from the KiB that the function allocates."""

import pytest
import torch

import kernelscope as ks

pytestmark = pytest.mark.usefixtures("in_process")

KIB = 2**10


def hold(kib):
    return torch.empty(kib * KIB, dtype=torch.uint8)


class Stages:
    """An unchunked step of `flat` KiB, and then loops. Each has its rows, a base, and the blocks of one chunk."""

    def __init__(self, chunked, flat, *loops):
        self.chunked, self.flat, self.loops, self.largest = chunked, flat, loops, 0

    def loop(self, chunk_size, rows, base, blocks):
        def layer(x):
            held = [hold(kib) for kib in blocks(len(x))]
            return x + len(held)

        x = torch.ones(rows) + (held := hold(base)).dim()
        if self.chunked:
            return ks.tuner.chunk_layer(layer, {"x": x}, chunk_size, 1) + held.dim()
        return torch.cat([layer(part) for part in x.split(chunk_size)]) + held.dim()

    def __call__(self, chunk_size):
        self.largest = max(self.largest, chunk_size)
        hold(self.flat)
        return [self.loop(chunk_size, *loop) for loop in self.loops]


# Under a budget of 2,400 KiB and a flat peak of 2,000. The comment gives the loop's KiB at the size and at twice it.
SHAPES = {
    "one loop": (32, [(96, 100, lambda n: [20 * n, 30 * n])]),  # 1,700 and 3,300
    "a steep loop behind a high one": (
        32,
        [(512, 1900, lambda n: [n]), (512, 100, lambda n: [50 * n])],  # 1,700 and 3,300
    ),
    "a steep loop before a high one": (
        32,
        [(512, 100, lambda n: [50 * n]), (512, 1900, lambda n: [n])],  # 1,700 and 3,300
    ),
    "a quadratic loop behind a high one": (
        32,
        [(512, 1900, lambda n: [n]), (512, 0, lambda n: [n * n])],  # 1,024 and 4,096
    ),
    "a fixed block as large as a chunk's": (
        128,
        [(512, 1900, lambda n: [n]), (512, 700, lambda n: [8 * n, 256])],  # 1,980 and 3,004
    ),
    "blocks with a constant part": (
        32,
        [(512, 1900, lambda n: [n]), (512, 100, lambda n: [50 * n + 7])],  # 1,707 and 3,307
    ),
}


@pytest.mark.parametrize("chunked", [True, False], ids=["chunk_layer", "opaque"])
@pytest.mark.parametrize("shape", SHAPES)
def test_a_loop_that_a_flat_peak_hides_is_neither_overshot_nor_feared(shape, chunked):
    size, loops = SHAPES[shape]
    stages = Stages(chunked, 2000, *loops)
    result = ks.tune_chunks(stages, (), budget="2400KiB", objective="largest")
    assert (result.chunk_size, stages.largest) == (size, size)


@pytest.mark.parametrize("chunked", [True, False], ids=["chunk_layer", "opaque"])
def test_the_search_for_the_fastest_size_does_not_overshoot_either(chunked):
    size, loops = SHAPES["a steep loop behind a high one"]
    stages = Stages(chunked, 2000, *loops)
    ks.tune_chunks(stages, (), budget="2400KiB", clock=lambda: 0.0)
    assert stages.largest == size


@pytest.mark.parametrize("chunked", [True, False], ids=["chunk_layer", "opaque"])
@pytest.mark.parametrize("rows", [24, 32])
def test_a_steep_loop_with_few_rows_stops_growing(chunked, rows):
    # The short loop never holds more than 1,792 KiB. The long one takes 2,048 at size 256.
    stages = Stages(chunked, 2000, (rows, 0, lambda n: [1792 // rows * n]), (1024, 0, lambda n: [8 * n]))
    assert ks.tune_chunks(stages, (), budget="2100KiB", objective="largest").chunk_size == stages.largest == 256


@pytest.mark.parametrize("chunked", [True, False], ids=["chunk_layer", "opaque"])
def test_a_loop_that_overtakes_another_is_not_taken_for_a_parabola(chunked):
    # The peak is 1,016, 1,032 and 1,920 KiB at sizes 16, 32 and 64, and 3,840 at 128.
    stages = Stages(chunked, 0, (512, 1000, lambda n: [n]), (512, 0, lambda n: [30 * n]))
    assert ks.tune_chunks(stages, (), budget="3900KiB", objective="largest").chunk_size == stages.largest == 128
