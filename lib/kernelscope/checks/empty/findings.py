"""From the dimensions tried to one finding for each cause, and the table."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from kernelscope.call.subject import Subject
from kernelscope.checks.empty.script import script
from kernelscope.checks.empty.variants import WORKS_ON_ONE, Emptied
from kernelscope.engine.checking import Checking
from kernelscope.engine.findings import briefly, cause, cause_data, cause_sentence, sentence
from kernelscope.engine.scripts.shrinking import Script
from kernelscope.engine.search import Group, Tried
from kernelscope.engine.verdict import FAULTS
from kernelscope.quantities import plural
from kernelscope.results.ledger import Fault, When

GUARD = "Return the empty result yourself before the call when that size is 0."
ADVICE = {
    "refuses": "If this input can occur, handle it before it reaches the code that raises.",
    "undefined": "If this input can occur, decide what the answer should be, and return that early.",
    "raises": f"The op fails inside, on an input that it has accepted. {GUARD}",
    "crash": GUARD,
    "hang": f"Look for a loop that never ends when the size is 0. {GUARD}",
    "shape": "Look for an early return that skips the shape computation, and build the result with new_zeros.",
    "dtype": "Build the empty result with the dtype that the other sizes give.",
    "missing": "Return empty tensors of the usual shapes, so that callers need no special case.",
    "unwritten": "Look for an early return after torch.empty, and zero the result there.",
    "nan": "Look for a division by the size, or a mean that stands for a sum. In training, one NaN ruins the weights.",
    "value": "Look for an early return that skips the initial value of the sum or product.",
}
RESHAPE = "A size of -1 cannot be inferred when another size is 0. Write the size out, or use flatten and unflatten."


def row(subject: Subject, tried: Tried[Emptied]) -> dict[str, Any]:
    variant, verdict, dimension = tried.variant, tried.verdict, tried.variant.dimension
    return {
        "names": dimension.words(subject),
        "dimension": dimension.words(subject, lambda operand: operand.label),
        "size": dimension.size,
        "shapes": ", ".join(str(tuple(variant.of(subject.operands[path]).shape)) for path in variant.cut.paths),
        "backward": variant.backward,
        "status": verdict.status,
        "fault": verdict.why if verdict.status == "wrong" else None,
        "where": next((difference.ref.label(subject) for difference in verdict.differences), None),
        "detail": verdict.detail or None,
    }


def _summary(subject: Subject, tried: Tried[Emptied], name: str) -> str:
    verdict, columns = tried.verdict, row(subject, tried)
    shapes = f", as {columns['shapes']}" if len(tried.variant.cut.axes) <= 2 else ""
    condition, phase = f"With {columns['names']} empty{shapes},", " in the backward pass" if verdict.backward else ""
    if verdict.differences:
        return sentence(f"{condition} {verdict.differences[0].ref.name(subject)} of {name} {verdict.detail}")
    if verdict.status in ("crash", "hang"):
        return sentence(f"{condition} {name} {verdict.detail}{phase}")
    return sentence(f"{condition} {name} raises{phase}: {briefly(verdict.detail)}")


def _sizes_disagree(check: Checking[Emptied], variant: Emptied) -> bool:
    """Whether another tensor keeps the size that this one has lost. A kernel need not look for that."""
    subject, dimension = check.subject, variant.dimension
    if dimension.other is None:
        others = (each for path, each in subject.operands.items() if path not in variant.cut.paths)
        return any(dimension.size in operand.values.shape for operand in others)
    larger = (tried.variant.cut for tried in check.search.tried if set(variant.cut.axes) < set(tried.variant.cut.axes))
    return any(cut.paths != variant.cut.paths for cut in larger)


def _when(check: Checking[Emptied], tried: Tried[Emptied]) -> When:
    variant, verdict = tried.variant, tried.verdict
    if verdict.status not in FAULTS:
        return When.HINT if verdict.why == WORKS_ON_ONE else When.REMARK
    reads_beyond = verdict.status in ("crash", "hang") or (verdict.why == "unwritten" and not verdict.backward)
    if reads_beyond and _sizes_disagree(check, variant):
        return When.DOUBTFUL
    is_nobodys = variant.dimension.is_of_an_image(check.subject) and verdict.status != "raises"
    return When.FAR_FETCHED if is_nobodys else When.ORDINARY


def _fault(check: Checking[Emptied], group: Group[Emptied]) -> Fault:
    def rank(tried: Tried[Emptied]) -> tuple[int, bool]:
        return list(When).index(_when(check, tried)), tried.variant.dimension.other is None

    shown, subject, name = min(group.showing, key=rank), check.subject, check.examination.name
    verdict, when = shown.verdict, _when(check, shown)
    symptom = shown.symptom[1] or ("gradient" if verdict.backward else "")
    # The first release called some of these exceptions by the other kind.
    kinds = [verdict.status, *{"refuses": ["raises"], "raises": ["refuses"]}.get(verdict.status, [])]
    keys = [":".join(filter(None, (kind, name, "empty", symptom))) for kind in kinds]
    is_ambiguous = "unspecified dimension size -1" in verdict.detail and not (group.place and group.place.site.library)
    program = script(subject, check.runner, shown, group.cause) if verdict.status in FAULTS else Script()
    return Fault(
        kind=verdict.status,
        when=when,
        key=keys[0],
        cause=cause("empty", verdict.status, group.place, symptom),
        summary=_summary(subject, shown, name) + cause_sentence(group.place),
        advice=RESHAPE if is_ambiguous else ADVICE[verdict.why if verdict.status == "wrong" else verdict.status],
        data={
            **row(subject, shown),
            **cause_data("empty", verdict.status, group),
            "axes": [[subject.operands[path].label, dim] for path, dim in shown.variant.cut.axes],
            "dimensions": list(dict.fromkeys(row(subject, tried)["dimension"] for tried in group.showing)),
            "works_on_one": verdict.why == WORKS_ON_ONE,
            "keys": keys,
            **program.data(),
        },
        repro=check.repro(shown.variant),
        script=program.text,
    )


def _as_one(notes: Sequence[Fault]) -> Fault:
    """Most code is never given an empty input, so unless that was asked about, one line must do."""
    first, others = max(notes, key=lambda note: note.data["works_on_one"]), len(notes) - 1
    key = next((note.key for note in notes if note.kind == "refuses"), first.key)
    data = {
        name: list(dict.fromkeys(item for note in notes for item in note.data[name])) for name in ("dimensions", "keys")
    }
    advice = f"{first.advice} ks.check_empty lists {plural(others, 'more such input')}." if others else first.advice
    return replace(first, key=key, cause="empty:refuses", advice=advice, data=first.data | data)


def faults(check: Checking[Emptied]) -> list[Fault]:
    found = [_fault(check, group) for group in check.search.groups]
    notes = [fault for fault in found if fault.kind not in FAULTS]
    if check.examination.by_name or not notes:
        return found
    return [*(fault for fault in found if fault.kind in FAULTS), _as_one(notes)]
