"""What the memory-format notebook studies by default: strides, a scrambled photograph, resizes and live torch ops."""

import base64
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from kernelscope.api.check import check_layouts
from kernelscope.errors import unknown_name
from kernelscope.kernels import resize_bilinear
from kernelscope.measure import machine
from kernelscope.measure.compare import compare
from kernelscope.measure.state import preserved_state, thread_count
from kernelscope.measure.strides import explain_strides, repair_strides
from kernelscope.quantities import join_words
from kernelscope.results.result import Result

RESIZED = (224, 224)
SHOWN = (150, 128)

# Views of an image of height 2, width 4 and 3 channels, by the code that makes them.
VIEWS: dict[str, Callable[[Tensor], Tensor]] = {
    ".permute(2, 0, 1)": lambda x: x.permute(2, 0, 1),
    "[None]": lambda x: x[None],
    ".permute(0, 3, 1, 2)": lambda x: x.permute(0, 3, 1, 2),
    "[0]": lambda x: x[0],
    ".mT": lambda x: x.mT,
    "[..., ::2]": lambda x: x[..., ::2],
    ".contiguous()": lambda x: x.contiguous(),
    ".contiguous(channels_last)": lambda x: x.contiguous(memory_format=torch.channels_last),
    ".to(channels_last)": lambda x: x.to(memory_format=torch.channels_last),
    " then repair_strides": repair_strides,
}

# Views of shape (1, 3, 2, 2), given a function that makes a contiguous tensor of any shape.
LAYOUTS: dict[str, Callable[[Callable[..., Tensor]], Tensor]] = {
    "contiguous": lambda new: new((1, 3, 2, 2)),
    "channels_last": lambda new: new((1, 2, 2, 3)).permute(0, 3, 1, 2),
    "transposed": lambda new: new((1, 3, 2, 2)).mT,
    "stepped": lambda new: new((1, 3, 2, 4))[..., ::2],
    "cropped": lambda new: new((1, 3, 2, 3))[..., :2],
    "offset": lambda new: new((2, 3, 2, 2))[1:],
}

CHAINS = (
    (".permute(2, 0, 1)", "[None]", ".contiguous()"),
    ("[None]", ".permute(0, 3, 1, 2)"),
    (".permute(2, 0, 1)", "[None]"),
    (".permute(2, 0, 1)", "[None]", " then repair_strides"),
)


def _result(investigation: str, subject: str, summary: str, **fields: Any) -> Result:
    decided = bool(fields.get("rows"))
    return Result(
        investigation=investigation,
        subject=subject,
        summary=summary,
        decided=decided,
        machine=machine.facts(),
        **fields,
    )


def _addresses(x: Tensor) -> list[int]:
    """The rule: where each element lies in memory, in the order of the indices."""
    indices = itertools.product(*map(range, x.shape))
    return [int(x.storage_offset()) + sum(i * s for i, s in zip(index, x.stride(), strict=True)) for index in indices]


def _memory(x: Tensor) -> list[int | None]:
    """The value at each address, or None where the memory is no part of this view."""
    values = dict(zip(_addresses(x), x.flatten().tolist(), strict=True))
    return [values.get(address) for address in range(x.untyped_storage().nbytes() // x.element_size())]


def layouts_in_memory(misread: Collection[str] = ()) -> Result:
    """One small image in six layouts, and what a kernel that ignores strides reads. `misread` is your prediction."""
    if unknown := set(misread) - set(LAYOUTS):
        raise unknown_name("layout", min(unknown), LAYOUTS)
    image, rows = torch.arange(12).view(1, 3, 2, 2), []
    for name, view in LAYOUTS.items():
        x = view(partial(torch.full, fill_value=-1)).copy_(image)
        start, read = int(x.storage_offset()), x.as_strided(x.shape, image.stride())
        predicted = sum(address != start + index for index, address in enumerate(_addresses(x)))
        counts = {"predicted": predicted, "measured": int((read != image).sum()), "guessed": name in misread}
        rows.append({"layout": name, "strides": list(x.stride()), "start": start, **counts, "memory": _memory(x)})
    wrong = [str(row["layout"]) for row in rows if row["measured"]]
    missed = [str(row["layout"]) for row in rows if row["guessed"] != bool(row["measured"])]
    summary = (
        f"A kernel that ignores strides misreads {join_words(wrong)}. The formula for an address predicts how many "
        f"elements it misreads in {sum(row['predicted'] == row['measured'] for row in rows)} of {len(rows)} layouts. "
        f"The guess was {f'wrong about {join_words(missed)}' if missed else 'right'}."
    )
    return _result("addresses", "an image of 2×2 pixels", summary, rows=rows)


def _view_row(chain: Sequence[str]) -> dict[str, Any]:
    x = torch.arange(3).expand(2, 4, 3).contiguous()  # each value is its channel
    for step in chain:
        x = VIEWS[step](x)
    explained = explain_strides(x)
    return {
        "view": "hwc" + "".join(chain),
        "shape": list(explained.shape),
        "strides": list(explained.strides),
        "contiguous": explained.contiguous,
        "channels_last": explained.channels_last,
        "suggested": explained.suggested,
        "ambiguous": explained.ambiguous,
        "deciding_step": explained.steps[-1],
        "memory": _memory(x),
    }


def views_of_an_image(chains: Sequence[Sequence[str]] = CHAINS) -> Result:
    """The strides that each chain of views leaves, and the format that torch infers from them."""
    try:
        rows = [_view_row(chain) for chain in chains]
    except (RuntimeError, IndexError) as error:
        return _result("strides", "views of one image", f"torch refuses this chain: {error}")
    clauses = [
        f"{row['view']} passes is_contiguous(memory_format=torch.channels_last), and yet the rule by which ops choose "
        f"a format treats it as contiguous. {row['deciding_step']}"
        if row["ambiguous"]
        else f"Ops treat it as {row['suggested'].removesuffix('_format')}. {row['deciding_step']}"
        for row in rows
        if row["ambiguous"] or len(rows) == 1
    ]
    return _result("strides", "views of one image", " ".join(clauses) or "None of these misleads an op.", rows=rows)


def _torch_resize(image: Tensor, size: Sequence[int]) -> Tensor:
    return functional.interpolate(image, list(size), mode="bilinear", antialias=True)


def scrambled_resize(photograph: Tensor) -> Result:
    """Re-creates the old fault: interleaved pixels written to a buffer that is then read as planes."""
    right = _torch_resize(photograph.permute(2, 0, 1)[None], SHOWN)[0].permute(1, 2, 0).contiguous()
    scrambled = right.view(3, *SHOWN).permute(1, 2, 0).contiguous()
    images = {"right": right, "as the old assumption left it": scrambled}
    share = float((right != scrambled).any(-1).double().mean())
    return _result(
        "scramble",
        "a photograph, resized",
        f"The same bytes, read in the other format, change {share:.0%} of the pixels.",
        rows=[{"name": name, "mean_error": float((x.float() - right).abs().mean())} for name, x in images.items()],
        details={"size": list(SHOWN), "rgb": [base64.b64encode(x.numpy().tobytes()).decode() for x in images.values()]},
    )


def _layouts(hwc: Tensor) -> dict[str, Tensor]:
    unsqueezed = hwc.permute(2, 0, 1)[None]
    return {
        "channels_last": repair_strides(unsqueezed),
        "unsqueezed": unsqueezed,
        "contiguous": unsqueezed.contiguous(),
    }


def _compare(subject: str, functions: Mapping[str, Callable[[], object]], max_seconds: float | None) -> Result:
    """On one thread, which is all that torch gives one image, and which a busy second core cannot distort."""
    with thread_count(1):
        return replace(compare(functions, max_seconds=max_seconds), subject=f"{subject}, on one thread")


def resize_in_each_layout(photograph: Tensor, quick: bool) -> Result:
    """The speed of torch's resize in three layouts of one image."""
    functions = {name: partial(_torch_resize, image, RESIZED) for name, image in _layouts(photograph).items()}
    return _compare("torch's uint8 resize", functions, 0.5 if quick else None)


def resize_against_torch(photograph: Tensor, quick: bool) -> Result:
    """Our resize in each layout, against torch's in its best."""
    images = _layouts(photograph)
    expected = _torch_resize(images["channels_last"], RESIZED).short()
    gap = max(int((resize_bilinear(image, RESIZED) - expected).abs().max()) for image in images.values())
    functions = {"torch on channels_last": partial(_torch_resize, images["channels_last"], RESIZED)}
    functions |= {f"ours on {name}": partial(resize_bilinear, image, RESIZED) for name, image in images.items()}
    result = _compare("kernels.resize_bilinear", functions, 0.5 if quick else None)
    summary = f"Its pixels differ from torch's by at most {gap} in 255. {result.summary}"
    return replace(result, summary=summary, details=result.details | {"off_by": gap})


def ops_in_other_layouts(*, timing: bool, quick: bool, skip: Collection[str] = ()) -> Iterator[Result]:
    """torch's own ops, checked as a user's function would be. Only the resize is large enough to time."""
    draw = partial(torch.randn, generator=torch.Generator().manual_seed(0))
    batch_norm = partial(functional.batch_norm, running_mean=None, running_var=None, training=True)
    if "batch_norm" not in skip:
        yield check_layouts(batch_norm, (draw(2, 4, 6, 5),), timing=False)
    resize = partial(functional.interpolate, size=48 if quick else 96, mode="bilinear")
    yield check_layouts(resize, (draw(1, 32, 32, 32),), timing=timing)
    if not quick:
        yield check_layouts(torch.kron, (draw(3, 4), draw(3, 4)), timing=False)
        with preserved_state():
            linear = torch.nn.Linear(64, 32)
        yield check_layouts(linear, (draw(16, 64),), timing=False)
