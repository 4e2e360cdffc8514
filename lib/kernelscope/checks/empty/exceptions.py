"""Is an exception on an empty input a refusal or a fault?

It is a fault if it comes from below torch's own checks, if autograd rejects a gradient's shape, or if a custom op
raises on what its own fake kernel accepts. It never is if a size of 1 raises the same.
"""

import re
from functools import partial

from kernelscope.checks.empty import fakes
from kernelscope.checks.empty.variants import WORKS_ON_ONE, Emptied, Sizes
from kernelscope.engine.verdict import Verdict, not_judged, wording
from kernelscope.results.ledger import Reason

# The input got past every check of torch's, and broke something below them.
INTERNAL = re.compile(r"INTERNAL ASSERT FAILED|MKL FFT error|oneMKL|CU\w+ error|CU\w+_STATUS_")
BAD_GRADIENT = "returned an invalid gradient"


def judge_exception(sizes: Sizes, empty: Emptied, error: str) -> Verdict:
    dimension = empty.dimension
    if dimension.other is None and not empty.backward:
        if dimension.searched:
            return Verdict("fixed", error)
        return not_judged(
            Reason.UNSUPPORTED, "too many axes have this size to work out which must be emptied together."
        )
    on_one = sizes.at(dimension.axes, 1, empty.backward).error if dimension.size > 1 else ""
    if wording(on_one) == wording(error):
        return Verdict("refuses", error)  # the call needs some size here, and 0 is only one that is too small
    if BAD_GRADIENT in error:
        return Verdict("wrong", error, why="shape")
    if INTERNAL.search(error):
        return Verdict("raises", error)
    has_fakes = sizes.subject.behavior.has_custom_ops and not dimension.is_of_an_image(sizes.subject)
    if has_fakes and sizes.runner.run(partial(fakes.contradicts_its_fake, sizes.subject, empty), confirm=False).value:
        return Verdict("raises", error)
    return Verdict("refuses", error, why="" if on_one else WORKS_ON_ONE)
