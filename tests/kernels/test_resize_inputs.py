"""What `resize` takes and refuses, and where it can be called."""

import gc
import warnings
from functools import partial

import numpy
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader

from kernelscope.errors import KernelError
from kernelscope.kernels import resize
from kernelscope.kernels.resizing.foreign import as_tensor
from kernelscope.kernels.resizing.ops import operator
from resize_support import interleave, noise

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

preprocess = partial(resize, size=24, filter="bicubic", crop=20, mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))


def pixels(*shape):
    return noise(*shape).numpy()


def planar(array):
    return torch.from_numpy(numpy.moveaxis(array, -1, -3).copy())


@pytest.mark.parametrize(
    ("sides", "expected"),
    [((375, 500), (256, 341)), ((640, 427), (383, 256)), ((300, 300), (256, 256)), ((1080, 1920), (256, 455))],
)
def test_the_longer_side_is_rounded_down(sides, expected):
    assert resize(noise(1, *sides), 256).shape[1:] == expected


@pytest.mark.parametrize("sides", [(37, 50), (64, 43), (30, 34), (24, 27), (11, 13)])
def test_it_equals_transformers_processor_on_sizes_that_round(sides):
    transformers = pytest.importorskip("transformers")
    kind = getattr(transformers, "CLIPImageProcessorPil", None) or transformers.CLIPImageProcessor
    processor = kind(size={"shortest_edge": 24}, crop_size={"height": 20, "width": 20})
    image = Image.fromarray(pixels(*sides, 3))
    got = preprocess([image], mean=processor.image_mean, std=processor.image_std)
    expected = processor(image, return_tensors="pt")["pixel_values"]
    torch.testing.assert_close(got, expected, rtol=0, atol=2 / 255 / min(processor.image_std))


ARRAYS = {
    "plain": lambda array: array,
    "read-only": lambda array: numpy.frombuffer(array.tobytes(), "uint8").reshape(array.shape),
    "bgr to rgb": lambda array: array[..., ::-1],
    "turned": lambda array: numpy.rot90(array),
    "read-only and reversed": lambda array: numpy.broadcast_to(array[::-1, ::-2], (2, 40, 25, 3)),
    "fortran": numpy.asfortranarray,
}


@pytest.mark.parametrize("name", ARRAYS)
def test_an_array_is_height_width_channel_whatever_its_strides(name):
    array = ARRAYS[name](pixels(40, 50, 3))
    before = array.copy()
    assert torch.equal(preprocess(array), preprocess(planar(before)))
    assert (array == before).all()


def test_grey_arrays_and_images_have_one_channel():
    grey = pixels(30, 40)
    expected = resize(torch.from_numpy(grey)[None], (9, 11))
    assert torch.equal(resize(grey, (9, 11)), expected)
    assert torch.equal(resize(Image.fromarray(grey), (9, 11)), expected)


def test_a_pil_image_is_read_however_it_was_made(tmp_path):
    array = pixels(41, 53, 3)
    made = [Image.fromarray(array), Image.fromarray(array).convert("RGBA").convert("RGB")]
    for suffix in ("png", "bmp", "ppm", "tiff"):
        made[0].save(tmp_path / f"photo.{suffix}")
        made.append(Image.open(tmp_path / f"photo.{suffix}"))
    for image in made:
        with image:
            assert torch.equal(preprocess(image), preprocess(planar(array)))


@pytest.mark.parametrize(("setting", "value"), [("block_size", 4096), ("alignment", 64)])
def test_a_pil_image_in_several_blocks_or_with_padded_rows_is_read(setting, value):
    array, before = pixels(41, 53, 3), getattr(Image.core, f"get_{setting}")()
    getattr(Image.core, f"set_{setting}")(value)
    try:
        image = Image.fromarray(array)
    finally:
        getattr(Image.core, f"set_{setting}")(before)
    assert torch.equal(preprocess(image), preprocess(planar(array)))


@pytest.mark.skipif(not hasattr(Image.Image, "__arrow_c_array__"), reason="this Pillow does not export its memory")
def test_an_rgb_image_is_not_copied_and_its_memory_outlives_it():
    image = Image.new("RGB", (300, 200), (1, 2, 3))
    tensor = as_tensor(image, "the image")
    image.putpixel((5, 7), (9, 8, 7))
    del image
    gc.collect()
    Image.new("RGB", (300, 200), (4, 4, 4))
    assert tensor[:, 7, 5].tolist() == [9, 8, 7]


@pytest.mark.parametrize(
    ("mode", "words"),
    [("P", "palette"), ("RGBA", "alpha"), ("LA", "alpha"), ("CMYK", "not red"), ("I;16", "8 bits"), ("1", "one bit")],
)
def test_other_pil_modes_are_refused_with_their_cause(mode, words):
    with pytest.raises(KernelError, match=f"image 1 of the list has mode {mode}: .*{words}"):
        resize([Image.new("RGB", (9, 9)), Image.new(mode, (9, 9))], (5, 5))


def test_a_list_may_mix_kinds_and_batches():
    arrays = [pixels(30, 40, 3), pixels(50, 31, 3), pixels(2, 25, 25, 3), pixels(0, 25, 25, 3)]
    got = preprocess([Image.fromarray(arrays[0]), planar(arrays[1]), *arrays[2:]])
    assert torch.equal(got, torch.stack([preprocess(planar(array)) for array in (*arrays[:2], *arrays[2])]))


def test_bytes_are_interleaved_only_if_every_image_is():
    array = pixels(30, 40, 3)
    assert resize(Image.fromarray(array), (5, 7), filter="lanczos").stride() == (1, 21, 3)
    assert resize([array, array], (5, 7)).stride() == (105, 1, 21, 3)
    assert resize([array, planar(array)], (5, 7)).stride() == (105, 35, 7, 1)


@pytest.mark.parametrize(
    ("image", "words"),
    [
        (noise(40, 50, 3), r"\(40, 50, 3\), looks like height-width-channel"),
        (noise(2, 40, 50, 1), "movedim"),
        ([noise(40, 50, 4)], "image 0 of the list"),
        (pixels(3, 40, 50), r"\(3, 40, 50\), looks like channel-height-width"),
    ],
)
def test_misplaced_channels_get_a_warning_at_the_callers_line(image, words):
    with pytest.warns(UserWarning, match=words) as caught:
        resize(image, (5, 7))
    assert caught[0].filename == __file__


@pytest.mark.parametrize("shape", [(8, 28, 28), (100, 28, 28), (100, 32, 24)])
def test_a_grey_batch_is_refused_with_a_remedy_that_gives_pillows_values(shape):
    batch = pixels(*shape)
    with pytest.raises(KernelError, match=r"image\[\.\.\., None\]"):
        resize(batch, (14, 14))
    expected = numpy.stack([Image.fromarray(grey).resize((14, 14), Image.Resampling.NEAREST) for grey in batch])
    assert resize(batch[..., None], (14, 14), filter="nearest")[:, 0].tolist() == expected.tolist()


def test_a_narrow_image_or_one_of_many_channels_gets_no_warning():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for image in (noise(3, 40, 3), noise(13, 40, 50), pixels(40, 50, 13)):
            resize(image, (5, 7))
    assert not caught


RGB = noise(3, 8, 12)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("image", "options", "words"),
    [
        ("photo.jpg", {}, "the image is a str"),
        ([[RGB]], {}, "image 0 of the list is a list"),
        ([], {}, "at least one image"),
        (RGB.float(), {}, "float32"),
        (numpy.zeros((8, 9, 3)), {}, "array of float64"),
        (pixels(9), {}, r"is \(9,\)"),
        (pixels(0, 9, 3), {}, "height and width from 1"),
        (Image.new("RGB", (0, 4)), {}, "height and width from 1"),
        ([RGB, RGB[:1]], {}, "image 0 has 3 and image 1 has 1"),
        ([RGB, RGB.mT], {}, r"image 0 becomes \(4, 6\) and image 1 becomes \(6, 4\). Pass crop"),
        *((RGB, {"size": size}, "or the shorter side") for size in (0, 4.0, True, (4,), (4, 0), None, "44")),
        (noise(1, 1, 9), {"size": 2**24}, "at most 2"),
        (RGB, {"filter": "cubic"}, "'bicubic', 'lanczos', not 'cubic'"),
        (RGB, {"filter": Image.Resampling.BICUBIC}, "filter is one of"),
        (RGB, {"antialias": None}, "True or False"),
        (RGB, {"crop": 0}, "side of a square"),
        (RGB, {"crop": 5}, r"crop \(5, 5\) does not fit in the image, which is \(4, 6\)"),
        (RGB, {"mean": 0.5}, "together"),
        (RGB, {"mean": (123.7, 116.3, 103.5), "std": 0.5}, "scale 0 to 1"),
        (RGB, {"mean": 0.5, "std": float("nan")}, "scale 0 to 1"),
        (RGB, {"mean": 0.5, "std": (1, 0, 1)}, "cannot have a 0"),
        (RGB, {"mean": "0.5", "std": 1}, "a number, or one for each channel"),
        (Image.new("L", (9, 9)), {"mean": (0.5, 0.5, 0.5), "std": 1}, "3 channels, and the image has 1.*convert"),
        (RGB.expand(99, 3, 8, 12), {"size": (2**24, 2**24)}, "fits in memory"),
    ],
)
def test_bad_input_is_refused_with_its_cause(image, options, words):
    with pytest.raises(KernelError, match=words):
        resize(image, **{"size": 4} | options)


@pytest.mark.parametrize(
    ("images", "sides", "filter", "scaling"),
    [
        ([RGB], [5], 2, None),
        ([RGB], [5, 3], 2, None),
        ([RGB], [5, 5], 4, None),
        ([RGB, RGB[:1]], [5, 5, 5, 5], 2, None),
        ([RGB], [5, 5], 2, [0.5, 0.5]),
    ],
)
def test_the_op_itself_refuses_what_it_cannot_do(images, sides, filter, scaling):
    with pytest.raises(RuntimeError, match="must"):
        operator(name="resize_list")(images, sides, True, False, filter, 4, 4, scaling)


@pytest.mark.parametrize("options", [{}, {"crop": (5, 7)}, {"crop": 6, "mean": 0.5, "std": (0.1, 0.2, 0.3)}])
def test_tensors_of_any_size_share_one_compiled_graph(options):
    def call(image):
        return resize(image, 9, filter="lanczos", **options), resize([image, image[:, 1:]], (8, 9), **options)

    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    operator()
    compiled = torch.compile(call, backend=backend, fullgraph=True, dynamic=True)
    for sides in ((20, 31), (25, 47)):
        image = interleave(noise(3, *sides))
        torch.testing.assert_close(compiled(image), call(image), check_stride=True)
    assert len(graphs) == 1


@pytest.mark.parametrize(("interleaved", "scaling"), [(False, None), (True, None), (False, [0.5] * 6)])
def test_meta_tensors_get_the_real_shape_strides_and_dtype(interleaved, scaling):
    def outputs(image):
        options = (True, interleaved, 2, 4, 5, scaling)
        made = operator()(image, 6, 7, *options), operator(name="resize_list")([image, image[0]], [6] * 4, *options)
        return [(output.shape, output.stride(), output.dtype) for output in made]

    image = noise(2, 3, 8, 9)
    assert outputs(image.to("meta")) == outputs(image)


def test_compiled_code_takes_pil_images_and_arrays():
    array = pixels(30, 40, 3)
    torch.compiler.reset()
    compiled = torch.compile(lambda image: preprocess(image) + 1, backend="eager")
    for image in (Image.fromarray(array), array):
        assert torch.equal(compiled(image), preprocess(array) + 1)


def test_it_collates_in_dataloader_workers_after_using_threads():
    photos = [Image.fromarray(pixels(200 + 9 * i, 300, 3)) for i in range(8)]
    expected = preprocess(photos)
    loader = DataLoader(photos, batch_size=4, collate_fn=preprocess, num_workers=1, timeout=60)
    assert torch.equal(torch.cat(list(loader)), expected)
