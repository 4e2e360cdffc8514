"""Sentences for a reader who has never seen kernelscope: their code set as code, and their terms explained."""

import re

from markupsafe import Markup

_BRACKETS = r"\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)"  # nested up to three deep
_NAME = r"[A-Za-z_]\w*"
_SUFFIX = rf"(?:\.{_NAME}|::{_NAME}|\[[^\]\s]*\]|=[\w.]*\w|{_BRACKETS})"

# A quoted line of a cell, or else a name that no English word looks like. The one group is the code.
CODE = re.compile(
    rf"((?:(?<=line \d: )|(?<=line \d\d: ))(?:[^()]|{_BRACKETS})+(?=\))"
    rf"|(?<![\w.])\.?{_NAME}{_SUFFIX}+|(?<![\w.])(?=\w*_){_NAME})"
)

TERMS = {
    "contiguous": "the elements lie in memory in the order of their indices, with no gaps",
    "strides": "how far apart neighbours along each dimension lie in memory",
    "channels_last": "the channels of a pixel lie side by side, as most image decoders give them",
    "unsqueezed": "channels_last, but with the odd batch stride that hwc.permute(2, 0, 1)[None] leaves",
    "transposed": "the last two dimensions lie the other way round, as after x.mT",
    "permuted": "all dimensions lie in reverse order",
    "stepped": "every other element of a larger tensor, as after x[..., ::2]",
    "cropped": "a window of a larger tensor, as after x[..., :h, :w]",
    "offset": "it starts in the middle of its memory, as after x[1:]",
    "unaligned": "it starts one element in, at an address that vector instructions may not take",
    "expanded": "the first or last dimension repeats one slice, as after x.expand(...)",
    "size-1 stride": "an unusual stride on a dimension of length 1, which should not matter",
    "variant": "one other way of running the same call",
    "fake tensors": "torch's rules for shapes, run without data",
    "grain": "the amount of work above which an op splits among threads",
    "cliff": "a jump in time between two adjacent sizes that their work does not explain",
    "cap": "the most workers that the background may use",
    "probe": "one trial call at one size",
    "pick": "the size or setting that a search settles on",
    "peak": "the most memory that the call has allocated at one time",
    "floor": "code that does less than the job, to show how much is left to gain",
    "graph break": "a place at which torch.compile must hand back to Python",
    "eager": "not compiled",
}


def prose(text: str) -> Markup:
    """Escaped, with its code marked."""
    pieces = enumerate(CODE.split(text))
    return Markup().join(Markup("<code>{}</code>").format(piece) if index % 2 else piece for index, piece in pieces)


def terms_in(text: str) -> dict[str, str]:
    return {term: meaning for term, meaning in TERMS.items() if re.search(rf"\b{term}s?\b", text, re.IGNORECASE)}


def without_repeated_terms(page: str) -> str:
    """Each card explains its own terms. A page keeps the first explanation of each."""
    for entry in set(re.findall(r'<span class="term">.*?</span>', page)):
        before, _, after = page.partition(entry)
        page = before + entry + after.replace(entry, "")
    return page
