"""Is an exception on an empty input a refusal or a fault? docs/empty.md gives the rule."""

import re
from functools import partial

from kernelscope.checks.empty import fakes
from kernelscope.checks.empty.dimensions import Dimension
from kernelscope.checks.empty.sizes import BACKWARD, FORWARD, Sizes
from kernelscope.checks.empty.verdict import EmptyVerdict
from kernelscope.engine.verdict import wording

# The input got past every check of torch's, and broke something below them.
INTERNAL = re.compile(r"INTERNAL ASSERT FAILED|MKL FFT error|oneMKL|CU\w+ error|CU\w+_STATUS_")
BAD_GRADIENT = "returned an invalid gradient"


def judge_exception(sizes: Sizes, dimension: Dimension, error: str, backward: bool) -> EmptyVerdict:
    if dimension.other is None and not backward:
        if dimension.searched:
            return EmptyVerdict("fixed", error)
        return EmptyVerdict("untested", "too many axes have this size to work out which must be emptied together.")
    on_one = sizes.at(dimension.axes, 1, backward).error if dimension.size > 1 else ""
    if wording(on_one) == wording(error):
        return EmptyVerdict("refuses", error)  # the call needs some size here, and 0 is only one that is too small
    if BAD_GRADIENT in error:
        return EmptyVerdict("wrong", error, "shape")
    if INTERNAL.search(error):
        return EmptyVerdict("raises", error)
    if sizes.subject.habits.has_custom_ops and not dimension.is_of_an_image(sizes.subject):
        empty, options = sizes.usual.at(dimension.axes, 0), BACKWARD if backward else FORWARD
        if sizes.runner.run(partial(fakes.contradicts_its_fake, sizes.subject, empty, options), confirm=False).value:
            return EmptyVerdict("raises", error)
    return EmptyVerdict("refuses", error, works_on_one=not on_one)
