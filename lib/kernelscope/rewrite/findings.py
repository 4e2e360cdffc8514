"""What is said of a candidate that differs from its reference, or that refuses some inputs."""

import math
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from kernelscope.call.tensors import dtype_name
from kernelscope.engine import findings
from kernelscope.engine.judge import SLIGHT
from kernelscope.engine.observation import Form, workable
from kernelscope.engine.observe import Options
from kernelscope.engine.references import RUNS, Reference
from kernelscope.engine.search import Group, Tried
from kernelscope.engine.verdict import FAULTS, OF_VALUES, Verdict, described
from kernelscope.quantities import format_sizes, join_words, some
from kernelscope.results.ledger import UNEXPLAINED, Fault, When
from kernelscope.rewrite import accuracy, inputs, patterns
from kernelscope.rewrite.side import Side
from kernelscope.rewrite.values import BEYOND_THE_RANGE, CHANGES, FIRST_ID, IGNORED, LARGE_VALUES, MASKED, MASKED_FIRST
from kernelscope.worker.runner import OutOfTime

if TYPE_CHECKING:
    from kernelscope.rewrite.check import Same

# The smallest input's values are given if it has no more elements than this.
MAX_QUOTED_ELEMENTS = 64

# Fresh memory is filled with floats of 3e38, and a mean of a few of them is still beyond this.
POISON = 1e33

ADVICE = {
    "example": "Compare the two formulas on the smallest input.",
    "sizes": "Look at the masks, the loops' bounds and any size that is fixed in the code. Or refuse such sizes.",
    "values": "Look at signs, starting values, epsilons and overflow. If such values cannot occur, pass vary=False.",
    "layout": "Use the tensor's strides, or call .contiguous() on it first.",
    "dtype": "Handle that dtype, or refuse it with an exception.",
    "history": "Look for a cache or a buffer that is kept between calls.",
}
OF_A_CHANGE = {
    IGNORED: "Leave the ignored labels out of both the sum and the count.",
    FIRST_ID: "Look at padding_idx, and at what else is done with that id.",
    MASKED: "Look at how the mask is applied: its sense, its dtype and its dimensions.",
}
OF_A_GRADIENT = (
    "The outputs agree, so look at the backward pass, as in output.backward(torch.randn_like(output)): ones may hide "
    "the fault. For inference alone, call ks.same under no_grad."
)
DRAWS = "The candidate draws random numbers, so two of its own runs differ. Look for a dropout that is still on."
IF_LOSSY = " If it is meant to be lossy, pass tolerance=."


def _form(form: Form) -> str:
    return f"{form.shape} {dtype_name(form.dtype)}"


def _in_words(check: "Same", tried: Tried[Side]) -> Verdict:
    """The verdict, with what is known of a difference that is no matter of size."""
    verdict, side = tried.verdict, tried.variant
    reference, ours = check.judge.made.get((side.reference(), Options())), check.judge.seen.get(side)
    if verdict.status not in OF_VALUES or not (ours and isinstance(reference, Reference)):
        return verdict
    first, theirs = verdict.differences[0], reference.seen
    own, other = ours.forms.get(first.ref), theirs.forms.get(first.ref)
    if first.sharing:
        shared = first.sharing.replace("this run", "the candidate").replace("the other run", "the reference")
        return described(verdict, f"shares the memory of {shared}")
    if first.ref.kind == "tensor" and bool(ours.steps.get(first.ref)) != bool(theirs.steps.get(first.ref)):
        return described(verdict, f"is written by the {'candidate' if ours.steps.get(first.ref) else 'reference'} only")
    if not (own and other):
        return described(verdict, f"is given by the {'candidate' if own else 'reference'} only")
    if own != other and not math.isfinite(first.error):
        return described(verdict, f"is {_form(own)}, and the reference's is {_form(other)}")
    if POISON < first.error < math.inf:
        return described(verdict, "is off by over 1e33, the mark of memory that was never written")
    if math.isfinite(first.error):
        return verdict
    scale = reference.expected.scale(first.ref)
    if math.isfinite(scale.low + scale.high):
        return described(verdict, "has NaN or infinity in the candidate, and none in the reference")
    return described(verdict, "has NaN or infinity in the reference, which the candidate does not match")


def _by_size(check: "Same", group: Group[Side]) -> tuple[str, int, Tried[Side]]:
    """The rule for the sizes that fail, its tile, and a failure that is large enough to show where."""
    first = group.showing[0]
    dimension = next(each for each in check.free if each.axes == first.variant.resized_axes)
    at_size = partial(inputs.at_size, check.subject, first.variant, dimension)

    def size_of(side: Side) -> int:
        return next(cut.size for cut in side.sizes if cut.axes == dimension.axes)

    def judged() -> dict[int, Tried[Side]]:
        along = (each for each in check.search.tried if each.variant.resized_axes == dimension.axes)
        whole = (each for each in along if each.variant == at_size(size_of(each.variant)))
        return {size_of(each.variant): each for each in whole if each.verdict.status in ("ok", *FAULTS)}

    def add(size: int) -> None:
        side = at_size(size)
        if all(each.variant != side for each in check.search.tried) and inputs.fits(check.subject, side):
            check.search.tried.append(Tried(side, check.verdict(side)))

    with suppress(OutOfTime):
        for size in patterns.TELLING_SIZES if check.subject.is_small else ():
            add(size)
        least = min(size for size, each in judged().items() if each.verdict.status != "ok")
        shrunk = size_of(group.smallest.variant)
        for size in {shrunk, shrunk - 1} - {0, dimension.size} if shrunk <= least else ():
            add(size)
    is_wrong = {size: each.verdict.status != "ok" for size, each in judged().items()} | {dimension.size: False}
    rule, tile = patterns.of_sizes(is_wrong, dimension.size)
    alike = {size: each for size, each in judged().items() if each.symptom == first.symptom and size > max(tile, 8)}
    return f"where {dimension.words(check.subject)} {rule}", tile, alike[min(alike)] if alike else first


def _condition(side: Side) -> str:
    if side.is_example:
        return "with your inputs as they are"
    return {"history": side.label, "dtype": f"in {side.label}"}.get(side.family, f"with {side.label}")


def _smallest(check: "Same", side: Side) -> dict[str, Any]:
    values = {each.name: side.of(each) for each in check.subject.arguments}
    is_short = sum(each.numel() for each in values.values()) <= MAX_QUOTED_ELEMENTS
    quoted = {name: each.tolist() for name, each in values.items() if is_short and not each.is_complex()}
    return {"smallest": {name: list(each.shape) for name, each in values.items()}, "smallest_values": quoted or None}


def _range_of_values(check: "Same", side: Side) -> str:
    """A sentence by which to judge whether such values can occur."""
    changed = [workable(side.of(each)) for each in check.subject.arguments if each.path in side.within]
    if side.change not in CHANGES | BEYOND_THE_RANGE or not changed or any(each.is_complex() for each in changed):
        return ""
    low, high = min(float(each.min()) for each in changed), max(float(each.max()) for each in changed)
    return f" Those values run from {low:,.4g} to {high:,.4g}."


def _with_a_gradient_on_one_side(check: "Same", side: Side) -> str:
    """Such as `output[1] in the candidate`, where other outputs have one on both sides."""
    reference, ours = check.judge.made.get((side.reference(), Options())), check.judge.seen.get(side)
    if not (ours and isinstance(reference, Reference) and ours.incoming.keys() & reference.seen.incoming.keys()):
        return ""
    ref = min(ours.incoming.keys() ^ reference.seen.incoming.keys(), default=None)
    return f"{ref.path} in the {'candidate' if ref in ours.incoming else 'reference'}" if ref else ""


def _draws(check: "Same", side: Side) -> bool:
    """Whether another seed changes the candidate's answer, and not the reference's."""

    def is_moved(each: Side) -> bool:
        run = check.judge.reference(each)
        return isinstance(run, Reference) and bool(accuracy.moved(check.judge, run, replace(each, seed=1)))

    with suppress(OutOfTime):
        return check.subject.behavior.draws and is_moved(side) and not is_moved(side.reference())
    return False


def _advice(check: "Same", tried: Tried[Side]) -> str:
    side, match = tried.variant, tried.variant.terms.match
    first = tried.verdict.first if tried.verdict.status in OF_VALUES else None
    if side.factor_at is not None:
        return "Look at how that argument is used. A value of 1 hides it."
    if not side.is_example:
        return OF_A_CHANGE.get(side.change, ADVICE[side.family])
    if not first:
        return "Fix that first."
    if _draws(check, side):
        return DRAWS
    if match.differing:
        names = some([check.subject.operands[path].name for path in match.differing], "weight")
        return f"The two sides hold other values in {names}. Look at how the candidate's were loaded or merged."
    if first.sharing or first.ref.kind == "tensor":
        return "Write to the same arguments as the reference does, and return a view only where it does."
    if first.ref.is_gradient and (one_sided := _with_a_gradient_on_one_side(check, side)):
        return f"A gradient goes back through {one_sided} only. Detach it on both sides or on neither."
    is_slight = first.share < UNEXPLAINED * 10 and not side.terms.tolerance
    return OF_A_GRADIENT if first.ref.is_gradient else ADVICE["example"] + IF_LOSSY * is_slight


def symptom_of(tried: Tried[Side]) -> str:
    """Without an op or a module, the kind of input tells one cause from another."""
    family = tried.variant.family
    return ":".join(filter(None, [tried.symptom[1].removesuffix(f":{family}"), family]))


def of_group(check: "Same", group: Group[Side]) -> Fault:
    shown, subject, tile, where = group.showing[0], check.subject, 0, ""
    first, condition = shown, _condition(shown.variant)
    if shown.variant.resized_axes and not check.search.groups[0].showing[0].variant.is_example:
        condition, tile, shown = _by_size(check, group)
    pattern = condition
    with suppress(OutOfTime):
        if shown.verdict.status in OF_VALUES and not (difference := shown.verdict.differences[0]).sharing:
            probe = partial(patterns.wrong_elements, check.judge.observe, subject, shown.variant, difference.ref)
            if (mask := check.runner.run(probe, runs=2 * RUNS, confirm=False).value) is not None and mask.any():
                where = patterns.of_elements(mask, tile)
                title = f"{difference.ref.name(subject)} {tuple(mask.shape)}, {_condition(shown.variant)}"
                elements = {"title": title, "shape": list(mask.shape), "rows": patterns.as_map(mask)}
                if mask.numel() > 1:
                    check.details.setdefault("wrong_elements", elements)
    verdict = _in_words(check, shown)
    verdict = described(verdict, f"{verdict.differences[0]}, {where}") if where else verdict
    summary = findings.what_happens(subject, "The candidate", verdict, condition)
    summary += _range_of_values(check, shown.variant)
    data = _smallest(check, group.smallest.variant)
    if group.smallest.variant.sizes != first.variant.sizes or first.variant.family == "sizes":
        shapes = join_words([f"{name} of shape {tuple(shape)}" for name, shape in data["smallest"].items()])
        summary += f" The smallest input that shows it is {shapes}."
    if reference := check.details.get("reference"):
        summary += f" The reference is {reference}."
    when = When.AS_GIVEN if first.variant.is_example else When.ORDINARY
    return findings.fault_of(
        check.name,
        check.examination,
        replace(group, smallest=shown),
        when,
        summary=summary,
        advice=_advice(check, first),
        why=symptom_of(first),
        pattern=", ".join(filter(None, [pattern, where])),
        **data,
    )


def _refusals(check: "Same") -> list[Fault]:
    refused = [each for each in check.search.tried if each.verdict.status == "refuses"]
    if not refused:
        return []
    rows, takes, sentences = [row for row in check.rows() if not row["is_shrunk"]], {}, []
    for dimension in check.free:
        along = {row["size"]: row["status"] for row in rows if row["dimension"] == dimension.words(check.subject)}
        if "refuses" in along.values():
            along[dimension.size] = "ok"
            name = dimension.words(check.subject)
            takes[name] = sorted(size for size, status in along.items() if status == "ok")
            sentences.append(f"Of those tried for {name}, it takes {format_sizes(takes[name], sorted(along))}.")
    labels = [each.variant.label for each in refused]
    if others := [each.variant.label for each in refused if not each.variant.resized_axes]:
        sentences.append(f"It does not take: {some(others, 'input')}.")
    exception = findings.briefly(refused[0].verdict.detail).rstrip(": ")  # a bare assertion has no message
    first = findings.sentence(f"The candidate refuses some inputs: {exception}")
    advice = "Nothing, if it never gets such inputs."
    return [check.note("refuses", " ".join([first, *sentences]), advice, takes=takes, refused=labels)]


def _differs_on(check: "Same", side: Side) -> bool:
    """For an input that the user may never have, once all the others have passed."""
    with suppress(OutOfTime):
        return not check.search.groups and check.verdict(side).status in OF_VALUES
    return False


def _padded_on_the_left(check: "Same") -> list[Fault]:
    masked = next((side for side in reversed(check.search.agreed) if side.change == MASKED), None)
    if not (masked and _differs_on(check, replace(masked, change=MASKED_FIRST, is_forward_only=True))):
        return []
    summary = "If the padding is on the left, which it is not in your example, the candidate gives another answer."
    advice = "Look for a length that is counted from the mask, and for a tile or a row that is all masked."
    return [check.note("left_padding", summary, advice, When.DOUBTFUL)]


def _overflows_in_float16(check: "Same") -> list[Fault]:
    """Only a note, since the example asks for neither that dtype nor such values."""
    half = next((side for side in check.search.agreed if side.dtypes and side.dtypes[1] == torch.float16), None)
    large = half and replace(half, change=LARGE_VALUES, within=half.terms.data, is_forward_only=True)
    if not (large and _differs_on(check, large)):
        return []
    summary = "In float16, which your example does not use, the candidate differs on large values."
    return [check.note("float16", summary, "If it will get float16, square and sum in float32.")]


def notes(check: "Same") -> list[Fault]:
    found, details = _refusals(check) + _padded_on_the_left(check) + _overflows_in_float16(check), check.details
    if check.example.terms.match.lends_weights:
        summary = "The two models hold different weights, so the candidate was judged only with the reference's."
        advice = "If it should have loaded them, it has not. Otherwise copy them first, with load_state_dict."
        found.append(check.note("other_weights", summary, advice, When.DOUBTFUL))
    if details.get("more_accurate") == "candidate" and details["error"] > SLIGHT and not check.search.groups:
        errors = f"{details['reference_error']:.1e}, and the candidate by {details['candidate_error']:.1e}"
        summary = f"The reference is the less accurate: it is off its own float64 run by {errors}."
        found.append(check.note("more_accurate", summary, "Nothing, unless you need the reference's own rounding."))
    return found
