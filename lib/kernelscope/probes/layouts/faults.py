"""From the variants tried to one finding for each cause, the table, and what was left undecided."""

import math
import re
from collections.abc import Sequence
from typing import Any

from kernelscope.measure.operands import OUT
from kernelscope.probes.layouts.repro import repro
from kernelscope.probes.layouts.search import FAULTS, Tried
from kernelscope.probes.layouts.trial import GRADIENT, INCOMING
from kernelscope.probes.layouts.variants import AS_GIVEN, CONTIGUOUS
from kernelscope.quantities import join_words, plural
from kernelscope.results.finding import Finding, Severity, Untested

SEVERITIES: dict[str, Severity] = {"imprecise": "warning", "refuses": "note"}
MAX_NAMED = 3


def readable(name: str) -> str:
    """`0.weight` for `fn.get_parameter('0.weight')`."""
    return re.sub(r"(?:fn(?:\.__self__)?\.)?get_(?:parameter|buffer)\('(.*)'\)", r"\1", name)


def _some(names: Sequence[str], noun: str) -> str:
    return join_words(names) if len(names) <= MAX_NAMED else plural(len(names), noun)


def _tensors(tried: Tried) -> str:
    return _some([readable(name) for name in tried.variant.geometries], "tensor")


def _condition(tried: Tried) -> str:
    geometries, batch = tried.variant.geometries, ", at batch 1" * bool(tried.reference.subject.batch_one)
    if not geometries:
        return f"on contiguous tensors{batch}"
    strides = f" (strides {next(iter(geometries.values())).strides})" if len(geometries) == 1 else ""
    return f"with {_tensors(tried)} {tried.variant.layout}{strides}{batch}"


def _effect(tried: Tried, subject: str) -> str:
    verdict = tried.verdict
    where, phase = readable(verdict.where), " in the backward pass" * verdict.backward
    if verdict.status == "overrun":
        return f"{subject} writes {plural(int(verdict.error), 'element')} outside {where}{phase}"
    if verdict.status in ("raises", "refuses"):
        return f"{subject} raises{phase}" if verdict.status == "raises" else f"{subject} refuses to write"
    if verdict.status in ("crash", "hang"):
        return f"{subject} {verdict.detail}"
    if not math.isfinite(verdict.error):
        amount = "has another shape, or NaN or infinity in other places"
    elif verdict.detail:
        amount = f"differs in {100 * verdict.error:.3g}% of its elements"
    else:
        amount = f"is off by {verdict.error:.2g}, on values up to {verdict.scale:.2g},"
    return f"In {subject}, {where} {amount}"


def _advice(tried: Tried) -> str:
    status, variant = tried.verdict.status, tried.variant
    if status == "refuses":
        return "That is torch's safeguard. Clone an expanded tensor before you write to it."
    if not variant.geometries or variant.layout == CONTIGUOUS:
        return "Run the repro in a process that you can lose, and look for the op that assumes a shape or a layout."
    if all(name.startswith(INCOMING) for name in variant.geometries):
        cure = "Give the output a hook: y.register_hook(lambda g: g.clone(memory_format=torch.contiguous_format))."
    elif all(name.startswith(OUT) for name in variant.geometries):
        cure = f"Call it without out=, and copy_ the result into {_tensors(tried)}."
    else:
        cure = f"Pass {_tensors(tried)} through .clone(memory_format=torch.contiguous_format)."
    if status == "imprecise" and tried.verdict.baseline_error is not None:
        return f"Contiguous is off by only {tried.verdict.baseline_error:.2g} against float64. {cure}"
    return cure + " .contiguous() leaves these strides as they are." * ("size-1" in variant.layout)


def row(tried: Tried) -> dict[str, Any]:
    verdict = tried.verdict
    return {
        "layout": tried.variant.layout,
        "tensors": _tensors(tried) or "all",
        "batch_one": bool(tried.reference.subject.batch_one),
        "differentiated": bool(tried.reference.seen.incoming),
        "status": verdict.status,
        "where": readable(verdict.where) or None,
        "error": verdict.error if verdict.status in ("wrong", "imprecise") else None,
        "backward": verdict.backward or verdict.where.startswith(GRADIENT),
    }


def _finding(cause: tuple[str, str], showing: Sequence[Tried], subject: str) -> Finding:
    # The user's own layout if it has the fault, or else the fewest tensors in the commonest layout.
    shown = min(showing, key=lambda t: (t.variant.layout != AS_GIVEN, len(t.variant.geometries)))
    kind, verdict = cause[0], shown.verdict
    others = [readable(name) for name in verdict.others]
    also = f", and so {'is' if len(others) == 1 else 'are'} {_some(others, 'other value')}" if others else ""
    quoted = f": {verdict.detail}" if kind in ("raises", "refuses") else f"{also}."
    return Finding(
        kind=kind,
        severity=SEVERITIES.get(kind, "error"),
        key=":".join(filter(None, (kind, subject, "layout", cause[1]))),
        summary=f"{_effect(shown, subject)} {_condition(shown)}{quoted}",
        advice=_advice(shown),
        data={
            **row(shown),
            "strides": {readable(name): list(geometry.strides) for name, geometry in shown.variant.geometries.items()},
            "also": others,
            "scale": verdict.scale,
            "baseline_error": verdict.baseline_error,
            "layouts": list(dict.fromkeys(tried.variant.layout for tried in showing)),
            "variants": len(showing),
        },
        repro=repro(shown),
    )


def findings(all_tried: Sequence[Tried], subject: str) -> list[Finding]:
    causes: dict[tuple[str, str], list[Tried]] = {}
    for tried in all_tried:
        if tried.verdict.status in FAULTS:
            causes.setdefault(tried.cause, []).append(tried)
    for kind in ("wrong", "imprecise"):
        # A layout that spoils the output spoils the gradient too, though in some variants only the gradient shows it.
        spoiling = {tried.variant.layout for tried in causes.get((kind, "output"), [])}
        if any(tried.variant.layout in spoiling for tried in causes.get((kind, "gradient"), [])):
            del causes[kind, "gradient"]
    return [_finding(cause, showing, subject) for cause, showing in causes.items()]


def undecided(all_tried: Sequence[Tried]) -> list[Untested]:
    reasons: dict[str, list[Tried]] = {}
    for tried in all_tried:
        if tried.verdict.status == "untested":
            reasons.setdefault(tried.verdict.detail, []).append(tried)
    return [
        Untested("values" if group[0].reference.unjudged else f"values in {_layouts(group)}", reason)
        for reason, group in reasons.items()
    ]


def _layouts(group: Sequence[Tried]) -> str:
    return join_words(list(dict.fromkeys(tried.variant.layout for tried in group)))
