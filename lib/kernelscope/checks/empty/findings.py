"""From the dimensions tried to one finding for each cause, and the table."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from kernelscope.checks.empty.repro import repro
from kernelscope.checks.empty.script import script
from kernelscope.checks.empty.search import Emptied, EmptySearch
from kernelscope.checks.empty.sizes import Sizes
from kernelscope.checks.empty.verdict import ERRORS
from kernelscope.engine.examination import Examination
from kernelscope.engine.findings import cause, cause_sentence, place_data, sentence
from kernelscope.engine.scripts.shrinking import Script
from kernelscope.engine.verdict import wording
from kernelscope.quantities import plural
from kernelscope.results.finding import Finding, Severity

GUARD = "Return the empty result yourself before the call when that size is 0."
ADVICE = {
    "refuses": "If this input can occur, handle it before it reaches the code that raises.",
    "undefined": "If this input can occur, decide what the answer should be, and return that early.",
    "raises": f"The op fails inside, on an input that it has accepted. {GUARD}",
    "crash": f"Run the repro only in a separate process, since it crashes. {GUARD}",
    "hang": f"Look for a loop that never ends when the size is 0. {GUARD}",
    "shape": "Look for an early return that skips the shape computation, and build the result with new_zeros.",
    "dtype": "Build the empty result with the dtype that the other sizes give.",
    "missing": "Return empty tensors of the usual shapes, so that callers need no special case.",
    "unwritten": "Look for an early return after torch.empty, and zero the result there.",
    "nan": "Look for a division by the size, or a mean that stands for a sum. In training, one NaN ruins the weights.",
    "value": "Look for an early return that skips the initial value of the sum or product.",
}
RESHAPE = "A size of -1 cannot be inferred when another size is 0. Write the size out, or use flatten and unflatten."


def row(sizes: Sizes, tried: Emptied) -> dict[str, Any]:
    subject, dimension, verdict = sizes.subject, tried.dimension, tried.verdict
    empty, paths = sizes.usual.at(dimension.axes, 0), dict.fromkeys(axis.path for axis in dimension.axes)
    return {
        "names": dimension.words(subject),
        "dimension": dimension.words(subject, lambda operand: operand.label),
        "size": dimension.size,
        "shapes": ", ".join(str(tuple(empty.of(subject.operands[path]).shape)) for path in paths),
        "backward": tried.backward,
        "status": verdict.status,
        "fault": verdict.fault or None,
        "where": verdict.where and verdict.where.label(subject),
        "detail": verdict.detail or None,
    }


def _symptom(tried: Emptied) -> str:
    """The end of the finding's key."""
    verdict = tried.verdict
    if verdict.status in ("raises", "refuses"):
        return wording(verdict.detail)
    return ":".join(filter(None, (verdict.fault, "gradient" if tried.backward else "")))


def _cause(tried: Emptied) -> str:
    return cause("empty", tried.verdict.status, tried.verdict.place, _symptom(tried))


def _summary(sizes: Sizes, tried: Emptied, name: str) -> str:
    verdict, columns = tried.verdict, row(sizes, tried)
    shapes = f", as {columns['shapes']}" if len(tried.dimension.axes) <= 2 else ""
    condition = f"With {columns['names']} empty{shapes},"
    phase = " in the backward pass" if tried.backward else ""
    if verdict.where:
        text = f"{condition} {verdict.where.name(sizes.subject)} of {name} {verdict.detail}"
    elif verdict.status in ("crash", "hang"):
        text = f"{condition} {name} {verdict.detail}{phase}"
    else:
        text = f"{condition} {name} raises{phase}: {verdict.detail}"
    return (
        sentence(text)
        + (" With a size of 1 there, it works." if verdict.works_on_one else "")
        + cause_sentence(verdict.place)
    )


def _severity(showing: Sequence[Emptied], tried: Emptied, examination: Examination) -> Severity:
    if tried.verdict.status in ERRORS:
        nobody_passes_it = all(each.dimension.is_of_an_image(examination.subject) for each in showing)
        return "warning" if nobody_passes_it and not examination.by_name else "error"
    return "warning" if examination.reports_errors and tried.verdict.works_on_one else "note"


def _finding(sizes: Sizes, showing: Sequence[Emptied], examination: Examination) -> Finding:
    shown = min(showing, key=lambda tried: (not tried.verdict.works_on_one, tried.dimension.other is None))
    verdict, name = shown.verdict, examination.name
    # The first release called some of these exceptions by the other kind.
    kinds = [verdict.status, *{"refuses": ["raises"], "raises": ["refuses"]}.get(verdict.status, [])]
    keys = [":".join(filter(None, (kind, name, "empty", _symptom(shown)))) for kind in kinds]
    is_in_a_library = verdict.place and verdict.place.site.library
    is_ambiguous = "unspecified dimension size -1" in verdict.detail and not is_in_a_library
    severity = _severity(showing, shown, examination)
    program = (
        script(sizes, sizes.usual.at(shown.dimension.axes, 0), verdict, shown.backward)
        if severity == "error"
        else Script()
    )
    return Finding(
        kind=verdict.status,
        severity=severity,
        key=keys[0],
        cause=_cause(shown),
        summary=_summary(sizes, shown, name),
        advice=RESHAPE if is_ambiguous else ADVICE[verdict.fault or verdict.status],
        data={
            **row(sizes, shown),
            "op": None,
            **place_data(verdict.place),
            "axes": [[sizes.subject.operands[path].label, dim] for path, dim in shown.dimension.axes],
            "dimensions": list(dict.fromkeys(row(sizes, tried)["dimension"] for tried in showing)),
            "works_on_one": verdict.works_on_one,
            "keys": keys,
            **program.data(),
        },
        repro=repro(sizes, shown),
        script=program.text,
    )


def _is_reported(sizes: Sizes, tried: Emptied) -> bool:
    verdict = tried.verdict
    if verdict.status in ERRORS:
        return True
    return (verdict.status == "refuses" or verdict.works_on_one) and not tried.dimension.is_of_an_image(sizes.subject)


def _as_one_note(notes: Sequence[Finding]) -> Finding:
    """Most code is never given an empty input, so unless that was asked about, one line must do."""
    first, others = max(notes, key=lambda note: note.data["works_on_one"]), len(notes) - 1
    key = next((note.key for note in notes if note.kind == "refuses"), first.key)
    more = f" {plural(others, 'other empty input')} {'fails' if others == 1 else 'fail'} too." if others else ""
    data = {
        name: list(dict.fromkeys(item for note in notes for item in note.data[name])) for name in ("dimensions", "keys")
    }
    advice = f"{first.advice} ks.check_empty lists them all." if others else first.advice
    return replace(
        first, key=key, cause="empty:refuses", summary=first.summary + more, advice=advice, data=first.data | data
    )


def findings(search: EmptySearch, examination: Examination) -> list[Finding]:
    causes: dict[tuple[str, str, str | None], list[Emptied]] = {}
    for tried in search.tried:
        if _is_reported(search.sizes, tried):
            place = tried.verdict.place if examination.is_gate else None
            causes.setdefault((_cause(tried), _symptom(tried), place and place.site.source), []).append(tried)
    found = [_finding(search.sizes, showing, examination) for showing in causes.values()]
    notes = [finding for finding in found if finding.severity == "note"]
    if examination.by_name or not notes:
        return found
    return [*(finding for finding in found if finding.severity != "note"), _as_one_note(notes)]
