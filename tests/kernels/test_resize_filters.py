"""The values that `resize` computes."""

from functools import partial

import numpy
import PIL
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from kernelscope.kernels import resize, resize_bilinear
from kernelscope.kernels.resizing import images as resizing
from kernelscope.kernels.resizing.ops import operator
from resize_support import SIDES, changes_height_first, images, in_float64, interleave, noise

SMOOTH = ("bilinear", "bicubic", "lanczos")
FILTERS = ("nearest", *SMOOTH)
SIZES = st.tuples(SIDES, SIDES)

# Some of the generated images have five channels and are three pixels wide.
pytestmark = pytest.mark.filterwarnings("ignore:The shape of")


@pytest.fixture(params=["native", "portable"], autouse=True)
def _each_build(request, monkeypatch):
    monkeypatch.setattr(resizing, "operator", partial(operator, request.param == "portable"))


def by_pillow(image, size, filter):
    """Before version 13, Pillow has to be told to change the height first."""
    planes, kind = [Image.fromarray(plane.copy()) for plane in image.numpy()], Image.Resampling[filter.upper()]
    if int(PIL.__version__.split(".")[0]) < 13:
        first = (image.shape[2], size[0]) if changes_height_first(image.shape[1:], size) else (size[1], image.shape[1])
        planes = [plane.resize(first, kind) for plane in planes]
    return numpy.stack([plane.resize(size[::-1], kind) for plane in planes]).astype(int)


def layouts(image):
    return image, interleave(image), image.mT.contiguous().mT, interleave(image.mT).mT


@pytest.mark.slow
@pytest.mark.parametrize("filter", SMOOTH)
@settings(max_examples=100)
@given(image=images(), size=SIZES, antialias=st.booleans())
def test_each_filter_is_within_one_level_of_float64(filter, image, size, antialias):
    got, expected = resize(image, size, filter=filter, antialias=antialias), in_float64(image, size, antialias, filter)
    assert (got.shape, got.dtype) == (expected.shape, torch.uint8)
    assert abs(got.numpy() - expected).max(initial=0) < 1


@pytest.mark.parametrize(("filter", "levels"), [("nearest", 0), ("bilinear", 1), ("bicubic", 2), ("lanczos", 2)])
@settings(max_examples=50)
@given(image=images(batches=[()]), size=SIZES)
def test_each_filter_is_within_two_levels_of_pillow(filter, levels, image, size):
    assert abs(resize(image, size, filter=filter).numpy() - by_pillow(image, size, filter)).max() <= levels


@settings(max_examples=50)
@given(sides=SIZES, size=SIZES)
def test_nearest_takes_a_pixel_that_is_nearest_in_float64(sides, size):
    places = torch.stack(torch.meshgrid(*map(torch.arange, sides), indexing="ij"))
    low, high = resize(torch.cat([places % 256, places // 256]).byte(), size, filter="nearest").double().chunk(2)
    centres = [(torch.arange(new).double() + 0.5) * old / new - 0.5 for old, new in zip(sides, size, strict=True)]
    assert (low + 256 * high - torch.stack(torch.meshgrid(*centres, indexing="ij"))).abs().max() < 0.5 + 1e-9


@pytest.mark.slow
@pytest.mark.parametrize("filter", ["bicubic", "lanczos"])
@pytest.mark.parametrize(
    ("sides", "size"),
    [
        ((375, 500), (256, 341)),
        ((640, 300), (224, 224)),
        ((20, 4000), (17, 100)),
        ((5, 200), (40, 4500)),
        ((700, 1500), (9, 40)),
        ((3000, 40), (2, 33)),
        ((900, 300), (20, 3)),
        ((1, 100_000), (1, 2)),
        ((2, 1000), (1000, 3)),
        ((1000, 2), (3, 1000)),
    ],
)
def test_several_tiles_and_long_filters_keep_their_precision(filter, sides, size):
    # Noise alone averages to grey, which hides wrong weights. Blocks overshoot even when they are shrunk far.
    rows, columns = (torch.arange(side) * 5 // side for side in sides)
    blocks = ((rows[:, None] + columns) % 2 * 255).byte()
    image = torch.stack([noise(*sides) // 128 * 255, blocks, torch.full(sides, 255, dtype=torch.uint8)])
    expected = in_float64(image, size, True, filter)
    for layout in layouts(image):
        assert abs(resize(layout, size, filter=filter).numpy() - expected).max() < 1


@pytest.mark.parametrize("width", [130, 1000, 9000])
@pytest.mark.parametrize("shrink", [4.1, 8.57, 19])
def test_wide_rows_whose_pixels_are_mostly_skipped(width, shrink):
    image, size = noise(3, 9, width), (4, int(width / shrink))
    expected = in_float64(image, size, False)
    for layout in layouts(image):
        assert abs(resize(layout, size, antialias=False).numpy() - expected).max() < 1
        assert (resize(layout, size, filter="nearest").numpy() == by_pillow(image, size, "nearest")).all()


def test_plain_bicubic_is_torchs():
    image = noise(1, 3, 145, 131) // 3 + 85  # too grey to overshoot, which torch's floats would not clip
    for size in ((13, 50), (190, 170), (100, 9)):
        expected = torch.nn.functional.interpolate(image.double(), size, mode="bicubic")
        assert (resize(image, size, filter="bicubic", antialias=False) - expected).abs().max() < 1


@pytest.mark.parametrize("filter", FILTERS)
def test_flat_images_stay_flat_and_the_same_size_changes_nothing(filter):
    levels = torch.arange(256, dtype=torch.uint8)[:, None, None]
    for sides in ((1, 1), (7, 7), (5, 127), (127, 5), (140, 300)):
        assert torch.equal(resize(levels.expand(-1, *sides), (2, 3), filter=filter), levels.expand(-1, 2, 3))
    image = noise(3, 37, 53)
    assert torch.equal(resize(image, (37, 53), filter=filter), image)


@pytest.mark.parametrize("filter", ["bicubic", "lanczos"])
def test_rounding_neither_darkens_nor_brightens_any_level(filter):
    for darkest in (20, 170):
        image = noise(1, 300, 400) // 4 + darkest
        for size in ((224, 224), (100, 390), (411, 501)):
            error = resize(image, size, filter=filter).numpy() - in_float64(image, size, True, filter)
            assert abs(error.mean()) < 0.02


def test_bilinear_is_resize_bilinear():
    for image in layouts(noise(2, 3, 45, 61)):
        torch.testing.assert_close(resize(image, (20, 70)), resize_bilinear(image, (20, 70)), check_stride=True)


@settings(max_examples=150)
@given(image=images(), size=SIZES, filter=st.sampled_from(FILTERS), antialias=st.booleans(), data=st.data())
def test_cropping_and_normalising_equal_torchs_ops_on_the_whole_result(image, size, filter, antialias, data):
    height, width = (data.draw(st.integers(1, side)) for side in size)
    top, left = (size[0] - height) // 2, (size[1] - width) // 2
    call = partial(resize, image, size, filter=filter, antialias=antialias)
    kept = call()[..., top : top + height, left : left + width]
    assert torch.equal(call(crop=(height, width)), kept)

    mean, std = torch.rand(image.shape[-3], 1, 1), torch.rand(image.shape[-3], 1, 1) * 0.8 + 0.2
    normalised = call(crop=(height, width), mean=mean, std=std)
    torch.testing.assert_close(normalised, (kept / 255 - mean) / std)
    assert normalised.is_contiguous()


@pytest.mark.parametrize("antialias", [True, False])
@pytest.mark.parametrize("sides", [(76, 60), (297, 370)])
def test_a_crop_changes_no_level_wherever_its_rows_start(sides, antialias):
    for image in layouts(noise(3, *sides)):
        call = partial(resize, image, (154, 182), antialias=antialias)
        whole, exact = call(), in_float64(image, (154, 182), antialias, "bilinear")
        for left in range(1, 12):
            cropped = call(crop=(150, 182 - 2 * left))
            assert torch.equal(cropped, whole[:, 2:-2, left:-left])
            assert abs(cropped.numpy() - exact[:, 2:-2, left:-left]).max() < 1


@pytest.mark.parametrize("filter", FILTERS)
@pytest.mark.parametrize("count", [3, 12])  # threads share each image of a short list, and take whole ones of a long
def test_a_list_gives_what_its_images_give_one_by_one(filter, count):
    photos = [layouts(noise(3, 90 + 41 * i % 200, 300 - 17 * i))[i % 4] for i in range(count)]
    for scaling in ({}, {"mean": (0.1, 0.5, 0.9), "std": (0.2, 0.3, 0.4)}):
        call = partial(resize, size=80, filter=filter, crop=(75, 70), **scaling)
        assert torch.equal(call(photos), torch.stack([call(photo) for photo in photos]))


@pytest.mark.parametrize("filter", ["bicubic", "lanczos"])
def test_neither_threads_nor_the_build_change_a_value(filter, monkeypatch):
    image, sizes = noise(2, 3, 300, 400) // 128 * 255, ((170, 230), (100, 390), (500, 900))
    results = []
    for threads in (2, 5):  # more threads than cores fall behind, so that others take over their rows
        torch.set_num_threads(threads)
        results.append([resize(image, size, filter=filter) for size in sizes])
    torch.set_num_threads(1)
    monkeypatch.setattr(resizing, "operator", operator)
    expected = [resize(image, size, filter=filter) for size in sizes]
    torch.testing.assert_close(results, [expected, expected])
