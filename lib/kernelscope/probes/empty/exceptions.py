"""Is an exception on an empty input a refusal or a fault? docs/empty.md gives the rule."""

from functools import partial

from kernelscope.probes.empty.dimensions import Dimension
from kernelscope.probes.empty.fakes import Culprit, Opinion, fake_run, find_culprit
from kernelscope.probes.empty.runner import Runner
from kernelscope.probes.empty.trial import Axis, Seen
from kernelscope.probes.empty.verdict import Verdict, wording

INTERNAL = "INTERNAL ASSERT FAILED"
BAD_GRADIENT = "returned an invalid gradient"


def ask_fakes(runner: Runner, axes: tuple[Axis, ...], backward: bool = False) -> tuple[Opinion, Seen]:
    return runner.once(partial(fake_run, runner.subject, axes, backward), patient=True).value or ("cannot run", Seen())


def _has_no_answer(culprit: Culprit | None, error: str) -> bool:
    """Fake tensors vouch for a shape. They do not see that a maximum, or an indexed row, has nothing to come from."""
    if culprit is None or not culprit.is_torch or INTERNAL in error:
        return False
    return culprit.indexes or culprit.makes_values


def judge_exception(runner: Runner, dimension: Dimension, error: str, backward: bool) -> Verdict:
    if dimension.other is None and not backward:
        if dimension.searched:
            return Verdict("fixed", error)
        return Verdict("untested", "too many axes have this size to find those that share it.")
    if dimension.size > 1 and wording(runner.at(dimension.axes, 1, backward).error) == wording(error):
        return Verdict("refuses", error)  # the call needs some size here, and 0 is only one that is too small
    if BAD_GRADIENT in error:
        return Verdict("wrong", error, "shape")
    opinion, fake = ask_fakes(runner, dimension.axes, backward)
    if opinion == "rejects":
        # Unless they reject every input, for reasons of their own.
        if wording(fake.error) == wording(error) or ask_fakes(runner, (), backward)[0] != "rejects":
            return Verdict("refuses", error)
        opinion = "cannot run"
    found = runner.once(partial(find_culprit, runner.subject, dimension.axes, backward), patient=True)
    culprit = found.value
    op = culprit.op if culprit else ""
    if opinion != "accepts" and found.status == "done":
        opinion = culprit.opinion if culprit else "rejects"
    if opinion == "rejects" or _has_no_answer(culprit, error):
        return Verdict("refuses", error, op=op)
    if opinion == "accepts" or INTERNAL in error:
        return Verdict("raises", error, op=op)
    return Verdict("untested", f"fake tensors cannot run {op or 'it'}, so this may be a refusal or a fault. {error}")
