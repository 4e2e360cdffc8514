"""From the dimensions tried to one finding for each cause, the table, and what was left undecided."""

from collections.abc import Sequence
from typing import Any

from kernelscope.probes.empty.repro import repro
from kernelscope.probes.empty.search import Tried
from kernelscope.probes.empty.trial import Subject
from kernelscope.probes.empty.verdict import ERRORS, wording
from kernelscope.probes.layouts.faults import readable
from kernelscope.results.finding import Finding, Untested

GUARD = "Return the empty result yourself before the call when that size is 0."
ADVICE = {
    "refuses": "If this input can occur, handle it before the call.",
    "raises": f"Fake tensors accept this input, so a traced graph would too. {GUARD}",
    "crash": f"Run the repro only in a process that you can lose. {GUARD}",
    "hang": f"Look for a loop that only a non-zero size ends. {GUARD}",
    "shape": "Look for an early return that skips the shape computation, and build the result with new_zeros.",
    "dtype": "Build the empty result with the dtype that the other sizes give.",
    "missing": "Return empty tensors of the usual shapes, so that callers need no case of their own.",
    "unwritten": "Look for an early return after torch.empty, and zero the result there.",
    "nan": "Look for a division by the size, or a mean that stands for a sum. One such step ruins a weight for good.",
    "value": "Look for an early return that skips the initial value of the sum or product.",
}
RESHAPE = "-1 has no value when another size is 0. Write the size out, or use flatten and unflatten."


def row(subject: Subject, tried: Tried) -> dict[str, Any]:
    dimension, verdict = tried.dimension, tried.verdict
    tensors = subject.tensors(dimension.axes)
    return {
        "dimension": str(dimension),
        "size": dimension.size,
        "shapes": ", ".join(str(tuple(tensors[name].shape)) for name in dict.fromkeys(n for n, _ in dimension.axes)),
        "backward": tried.backward,
        "status": verdict.status,
        "fault": verdict.fault or None,
        "where": readable(verdict.where) or None,
        "detail": verdict.detail or None,
    }


def _cause(tried: Tried) -> tuple[str, ...]:
    verdict = tried.verdict
    if verdict.status in ("raises", "refuses"):
        return verdict.status, wording(verdict.detail)
    return verdict.status, verdict.fault, "gradient" * tried.backward


def _summary(subject: Subject, tried: Tried, name: str) -> str:
    verdict, phase = tried.verdict, " in the backward pass" * tried.backward
    shapes = f", as {row(subject, tried)['shapes']}" * (len(tried.dimension.axes) <= 2)
    condition = f"With {tried.dimension} empty{shapes},"
    if verdict.where:
        return f"{condition} {readable(verdict.where)} {'in' if tried.backward else 'of'} {name} {verdict.detail}."
    if verdict.status in ("crash", "hang"):
        return f"{condition} {name} {verdict.detail}{phase}."
    return f"{condition} {name} {'refuses' if verdict.status == 'refuses' else 'raises'}{phase}: {verdict.detail}"


def _finding(subject: Subject, cause: tuple[str, ...], showing: Sequence[Tried], name: str) -> Finding:
    shown = min(showing, key=lambda tried: tried.dimension.other is None)
    verdict = shown.verdict
    ambiguous = "unspecified dimension size -1" in verdict.detail
    return Finding(
        kind=verdict.status,
        severity="note" if verdict.status == "refuses" else "error",
        key=":".join(filter(None, (verdict.status, name, "empty", *cause[1:]))),
        summary=_summary(subject, shown, name),
        advice=RESHAPE if ambiguous else ADVICE[verdict.fault or verdict.status],
        data={
            **row(subject, shown),
            "axes": [list(axis) for axis in shown.dimension.axes],
            "op": verdict.op or None,
            "dimensions": list(dict.fromkeys(str(tried.dimension) for tried in showing)),
        },
        repro=repro(subject, shown),
    )


def findings(subject: Subject, all_tried: Sequence[Tried], name: str) -> list[Finding]:
    causes: dict[tuple[str, ...], list[Tried]] = {}
    for tried in all_tried:
        if tried.verdict.status in (*ERRORS, "refuses"):
            causes.setdefault(_cause(tried), []).append(tried)
    return [_finding(subject, cause, showing, name) for cause, showing in causes.items()]


def undecided(all_tried: Sequence[Tried]) -> list[Untested]:
    return [
        Untested(f"{'the backward pass with ' * tried.backward}{tried.dimension} empty", tried.verdict.detail)
        for tried in all_tried
        if tried.verdict.status == "untested"
    ]
