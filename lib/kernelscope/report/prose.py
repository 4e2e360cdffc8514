"""Sentences for a reader who has never seen kernelscope: their code set as code, and their terms explained."""

import re

from markupsafe import Markup

from kernelscope.cells import MAX_QUOTED_CHARACTERS

_DEPTH = 8  # of brackets within brackets
_BRACKETS = r"\((?:[^()]|" * _DEPTH + r"\(\)" + r")*\)" * _DEPTH
_NAME = r"[A-Za-z_]\w*"
_VALUE = r"""(?:"[^"\s]*"|\d{1,3}(?:,\d{3})+|[\w.]*\w)"""
_SUFFIX = rf"(?:\.{_NAME}(?::\d+)?|\.\d+|\.\*|::{_NAME}|\[[^\]]*\]|={_VALUE}|{_BRACKETS})"

# A line of a cell as `cite` quotes it: cut short, or whole up to the bracket that closes the citation.
_AFTER_A_LINE = r"(?:(?<=line \d: )|(?<=line \d\d: ))"
_QUOTED_LINE = rf"{_AFTER_A_LINE}(?:.{{{MAX_QUOTED_CHARACTERS}}}…|(?:[^()]|{_BRACKETS})+(?=\)))"

# A name that no English word looks like, with the variable that it is assigned to.
_EXPRESSION = rf"(?<![\w.])(?:{_NAME} = )?\.?{_NAME}{_SUFFIX}+|(?<![\w.])(?=\w*_){_NAME}"

# The one group is the code.
CODE = re.compile(rf"({_QUOTED_LINE}|`[^`]+`|{_EXPRESSION})")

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
    "cap": "an upper limit, on the workers of a background or on a size",
    "probe": "one trial call at one size",
    "pick": "the size or setting that a search settles on",
    "peak": "the most memory that the call has allocated at one time",
    "floor": "code that does less than the job, to show how much is left to gain",
    "graph break": "a place at which torch.compile must hand back to Python",
    "eager": "not compiled",
    "lesson": "another project's fault, re-created here for study. It says nothing about your torch",
}


def prose(text: str) -> Markup:
    """Escaped, with its code marked."""
    code, pieces = Markup("<code>{}</code>"), enumerate(CODE.split(text))
    return Markup().join(code.format(piece.strip("`")) if index % 2 else piece for index, piece in pieces)


def terms_in(text: str) -> dict[str, str]:
    return {term: meaning for term, meaning in TERMS.items() if re.search(rf"\b{term}s?\b", text, re.IGNORECASE)}


def without_repeated_terms(page: str) -> str:
    """Each card explains its own terms. A page keeps the first explanation of each."""
    for entry in set(re.findall(r'<span class="term">.*?</span>', page)):
        before, _, after = page.partition(entry)
        page = before + entry + after.replace(entry, "")
    return page
