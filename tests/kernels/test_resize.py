import ctypes
import mmap

import numpy
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import kernelscope as ks
from kernelscope.errors import KernelError
from kernelscope.kernels.resizing import images as resize
from kernelscope.worker.processes import isolate
from resize_support import SIDES, both_builds, images, in_float64, interleave, noise


def assert_near_float64(got, image, size, antialias):
    """Under one level from the exact value, and so within one of the rounded value."""
    expected = in_float64(image, size, antialias)
    assert (got.shape, got.dtype) == (expected.shape, torch.uint8)
    assert abs(got.numpy() - expected).max(initial=0) < 1


def run(portable, image, size, antialias=True):
    return resize.operator(portable)(image, *size, antialias, resize.is_interleaved(image))


@pytest.mark.slow
@both_builds
@settings(max_examples=250)
@given(image=images(), size=st.tuples(SIDES, SIDES), antialias=st.booleans(), interleaved=st.booleans())
def test_resize_is_within_one_level_of_float64(portable, image, size, antialias, interleaved):
    assert_near_float64(resize.operator(portable)(image, *size, antialias, interleaved), image, size, antialias)


@both_builds
@settings(max_examples=150)
@given(image=images(), height=SIDES, shrink=st.floats(4, 20), interleaved=st.booleans())
def test_a_plain_resize_that_skips_most_pixels_is_within_one_level(portable, image, height, shrink, interleaved):
    size = (height, max(1, int(image.shape[-1] / shrink)))
    assert_near_float64(resize.operator(portable)(image, *size, False, interleaved), image, size, False)


@both_builds
@settings(max_examples=80)
@given(image=images(batches=[()]), size=st.tuples(SIDES, SIDES))
def test_antialiased_resize_is_within_one_level_of_pillow(portable, image, size):
    planes = [Image.fromarray(plane.copy()).resize(size[::-1], Image.Resampling.BILINEAR) for plane in image.numpy()]
    assert abs(run(portable, image, size).numpy() - numpy.stack(planes).astype(int)).max() <= 1


@pytest.mark.slow
@both_builds
@pytest.mark.parametrize(
    ("sides", "size"),
    [
        ((375, 500), (224, 224)),
        ((20, 9000), (17, 300)),
        ((5, 300), (18, 8500)),
        ((480, 480), (20, 20)),
        ((490, 490), (20, 20)),
        ((4000, 40), (1, 33)),
        ((40, 4000), (33, 1)),
        ((101, 86), (81, 1)),
        ((1, 300_000), (1, 2)),
        ((300_000, 1), (3, 1)),
        ((2, 3000), (3000, 3)),
        ((3000, 2), (3, 3000)),
        ((1, 1), (50, 4000)),
    ],
)
def test_wide_images_and_extreme_ratios_keep_their_precision(portable, sides, size):
    # Noise alone averages to grey, which hides wrong weights.
    ramps = (torch.linspace(0, 100, sides[0])[:, None] + torch.linspace(0, 100, sides[1])).byte()
    image = torch.stack([noise(*sides), ramps + noise(*sides) // 5, torch.full(sides, 255, dtype=torch.uint8)])
    for antialias in (True, False):
        expected = in_float64(image, size, antialias)
        for layout in (image, interleave(image), image.mT.contiguous().mT, interleave(image.mT).mT):
            assert abs(run(portable, layout, size, antialias).numpy() - expected).max() < 1


@both_builds
def test_flat_images_stay_flat_and_the_same_size_changes_nothing(portable):
    levels = torch.arange(256, dtype=torch.uint8)[:, None, None]
    for side in (1, 7, 47, 48, 49, 97):
        assert torch.equal(run(portable, levels.repeat(1, side, side), (2, 1)), levels.expand(-1, 2, 1))
    image = noise(3, 37, 53)
    assert torch.equal(run(portable, image, (37, 53)), image)


def test_rounding_neither_darkens_nor_brightens():
    image = noise(3, 500, 700)
    for size in ((31, 43), (224, 224), (611, 801)):
        assert abs((ks.kernels.resize_bilinear(image, size).numpy() - in_float64(image, size, True)).mean()) < 0.02


def test_without_antialiasing_the_filter_is_torchs():
    image = noise(2, 3, 45, 31)
    expected = torch.nn.functional.interpolate(image.double(), (13, 50), mode="bilinear")
    assert (ks.kernels.resize_bilinear(image, (13, 50), antialias=False) - expected).abs().max() < 1


def test_neither_threads_nor_the_build_change_a_value():
    image = noise(3, 300, 400)
    expected = run(False, image, (170, 230))
    torch.set_num_threads(1)
    assert torch.equal(run(False, image, (170, 230)), expected)
    assert torch.equal(run(True, image, (170, 230)), expected)


def test_one_image_is_split_among_threads_unless_it_is_tiny():
    from kernelscope.measure.threadpool import wakes_workers

    pictures = [interleave(noise(1, 3, side, side)) for side in (256, 20)]
    woken = [wakes_workers(lambda x=x: ks.kernels.resize_bilinear(x, x.shape[-2:])) for x in pictures]
    assert woken == [True, False]


INTERLEAVED, PLANAR = (105, 1, 21, 3), (105, 35, 7, 1)
LAYOUTS = {
    "channels_last": (lambda: noise(2, 3, 8, 9).to(memory_format=torch.channels_last), INTERLEAVED),
    "unsqueezed": (lambda: noise(8, 9, 3).permute(2, 0, 1)[None], INTERLEAVED),
    "unbatched": (lambda: noise(8, 9, 3).permute(2, 0, 1), INTERLEAVED[1:]),
    "one row": (lambda: noise(27).as_strided((1, 3, 1, 9), (1, 1, 1, 3)), INTERLEAVED),
    "one column": (lambda: noise(24).as_strided((1, 3, 8, 1), (0, 1, 3, 1)), INTERLEAVED),
    "one pixel": (lambda: noise(1, 1, 3).permute(2, 0, 1)[None], INTERLEAVED),
    "rgb of rgba": (lambda: noise(8, 9, 4)[1:, ::2, :3].permute(2, 0, 1)[None], INTERLEAVED),
    "turned": (lambda: noise(8, 9, 3).permute(2, 1, 0)[None], INTERLEAVED),
    "no images": (lambda: noise(0, 8, 9, 3).permute(0, 3, 1, 2), INTERLEAVED),
    "contiguous": (lambda: noise(2, 3, 8, 9), PLANAR),
    "planar column": (lambda: noise(24).as_strided((1, 3, 8, 1), (3, 8, 1, 99)), PLANAR),
    "planar pixel": (lambda: noise(1, 3, 1, 1), PLANAR),
    "transposed": (lambda: noise(1, 3, 8, 9).mT, PLANAR),
    "expanded grey": (lambda: noise(8, 9).expand(1, 3, 8, 9), PLANAR),
    "no channels": (lambda: noise(2, 0, 8, 9), (35, 35, 7, 1)),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_the_output_keeps_the_inputs_format_with_unambiguous_strides(name):
    make, strides = LAYOUTS[name]
    image = make()
    got = ks.kernels.resize_bilinear(image, (5, 7))
    assert got.stride() == strides
    assert_near_float64(got, image, (5, 7), True)


@both_builds
def test_nothing_is_read_beyond_either_end_of_the_image(portable):
    op, page = resize.operator(portable), mmap.PAGESIZE

    def between_unreadable_pages():
        memory = torch.frombuffer(mmap.mmap(-1, 3 * page), dtype=torch.uint8)
        for start in (0, 2 * page):
            assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.data_ptr() + start), page, 0) == 0
        for channels, width in numpy.ndindex(4, 150):
            count = (channels + 1) * 5 * (width + 1)
            for flat in (memory[page:][:count], memory[: 2 * page][-count:]):
                for options in ((3, 1, True), (17, 40, True), (5, 1 + width // 5, False), (5, 3, False)):
                    for filter in range(4):
                        op(flat.view(-1, 5, width + 1), *options, False, filter)
                        op(flat.view(5, width + 1, -1).permute(2, 0, 1), *options, True, filter)
        return "survived"

    assert isolate(between_unreadable_pages, timeout=60).value == "survived"


@pytest.mark.parametrize("interleaved", [False, True])
def test_meta_tensors_get_the_real_shape_and_strides(interleaved):
    for image in (noise(2, 3, 8, 9), noise(3, 8, 9), noise(2, 0, 8, 9)):
        real, fake = (resize.operator()(x, 5, 7, True, interleaved) for x in (image, image.to("meta")))
        assert (fake.shape, fake.stride(), fake.dtype) == (real.shape, real.stride(), real.dtype)


def test_once_built_it_compiles_as_one_graph():
    image = interleave(noise(2, 3, 8, 9))
    expected = ks.kernels.resize_bilinear(image, (5, 7))
    compiled = torch.compile(ks.kernels.resize_bilinear, backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(image, (5, 7)), expected, check_stride=True)


@pytest.mark.parametrize("size", [[5, 7], torch.Size([5, 7]), numpy.array([5, 7]), torch.tensor([5, 7])])
def test_any_pair_of_integers_is_a_size(size):
    assert ks.kernels.resize_bilinear(noise(3, 8, 9), size).shape == (3, 5, 7)


@pytest.mark.parametrize(
    "size", [5, (5,), (5, 7, 9), (0, 7), (5, -1), (5.0, 7), "57", None, (True, 7), {5, 7}, (5, 2**70)]
)
def test_a_bad_size_is_refused(size):
    with pytest.raises(KernelError, match=r"pair \(height, width\)"):
        ks.kernels.resize_bilinear(noise(3, 8, 9), size)


@pytest.mark.parametrize(
    ("image", "antialias", "words"),
    [
        (numpy.zeros((8, 9, 3), "uint8"), True, "from_numpy"),
        (torch.zeros(3, 8, 9), True, "float32"),
        (noise(3, 8, 9).to("meta"), True, "on meta"),
        (noise(3, 8, 9).to_sparse(), True, "sparse"),
        (noise(8, 9), True, r"not \(8, 9\)"),
        (noise(3, 0, 9), True, r"\(3, 0, 9\)"),
        (noise(3, 1, 1).expand(3, 1, 2**40), True, r"2\*\*24"),
        (noise(3, 8, 9), "no", "True or False"),
    ],
)
def test_a_bad_image_or_option_is_refused(image, antialias, words):
    with pytest.raises(KernelError, match=words):
        ks.kernels.resize_bilinear(image, (5, 7), antialias=antialias)


def test_an_output_too_large_to_allocate_is_refused():
    with pytest.raises(KernelError, match=r"\(99, 3, 8, 9\) to \(16777216, 16777216\)"):
        ks.kernels.resize_bilinear(noise(99, 3, 8, 9), (2**24, 2**24))


@pytest.mark.parametrize(
    ("image", "height"), [(torch.zeros(3, 8, 9), 5), (noise(8, 9), 5), (noise(3, 0, 9), 5), (noise(3, 8, 9), 0)]
)
def test_the_op_itself_refuses_what_it_cannot_do(image, height):
    with pytest.raises(RuntimeError, match="must"):
        resize.operator()(image, height, 7, True, False)
