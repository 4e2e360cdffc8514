"""The words and fields that the findings of every check share."""

import math
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from kernelscope.calls.subject import Subject
from kernelscope.engine.examination import Examination
from kernelscope.engine.scripts.shrinking import Script
from kernelscope.engine.search import Tried
from kernelscope.engine.trail import Place
from kernelscope.engine.variant import V
from kernelscope.engine.verdict import OF_VALUES, Verdict
from kernelscope.quantities import plural
from kernelscope.results.finding import Finding


def cause(check: str, kind: str, place: Place | None, symptom: str = "") -> str:
    """`Finding.cause`. Where no op is known, the symptom stands in for it."""
    op = place and place.site.op
    return ":".join([check, kind, op or symptom, (place and place.site.module) or ""]).rstrip(":")


def cause_sentence(place: Place | None) -> str:
    if not place or not str(place.site):
        return ""
    if not place.site.op:
        return f" It happens {place.site.place}." if place.site.module else ""
    op = f"{place.site.op}'s backward pass" if place.backward else place.site.op
    return f" Cause: {op} {place.site.place}".rstrip() + "."


def place_data(place: Place | None) -> dict[str, Any]:
    return {name: value or None for name, value in asdict(place.site).items()} if place else {}


def sentence(text: str) -> str:
    return text.rstrip(".") + "."


def what_differs(subject: Subject, verdict: Verdict) -> str:
    """`x.grad is off by 12% of its largest value, and 2 other tensors differ too`."""
    first, others = verdict.differences[0], len(verdict.differences) - 1
    more = f", and {plural(others, 'other tensor')} {'differs' if others == 1 else 'differ'} too" if others else ""
    return f"{first.ref.name(subject)} {first}{more}"


def what_happens(subject: Subject, name: str, verdict: Verdict, condition: str) -> str:
    """One sentence on a fault of any kind. The condition is such as `at batch 1`."""
    phase = " in the backward pass" if verdict.backward else ""
    if verdict.status in OF_VALUES:
        first = verdict.differences[0]
        what = "gradient" if first.ref.is_gradient else "update" if first.is_update else "result"
        return f"{verdict.status.capitalize()} {what} {condition}: {what_differs(subject, verdict)}."
    if verdict.differences:
        first = verdict.differences[0]
        count = plural(int(first.error), "element")
        return f"{name} writes {count} outside {first.ref.name(subject)}{phase} {condition}."
    if verdict.status in ("crash", "hang"):
        return f"{name} {verdict.detail} {condition}."
    verb = f"raises{phase}" if verdict.status == "raises" else "refuses to write"
    return sentence(f"{name} {verb} {condition}: {verdict.detail}")


def finding_of(
    check: str,
    examination: Examination,
    tried: Tried[V],
    place: Place | None,
    *,
    summary: str,
    advice: str,
    script: Script,
    as_given: bool = False,
    **data: Any,
) -> Finding:
    """Unless the check was asked for by name, a fault in a way that the call does not run in is a warning."""
    kind, symptom = tried.verdict.status, data.get("why") or tried.symptom[1]
    first = tried.verdict.differences[0] if tried.verdict.differences else None
    return Finding(
        kind=kind,
        severity="error" if kind != "imprecise" and (examination.reports_errors or as_given) else "warning",
        key=":".join(filter(None, (kind, examination.name, check, symptom))),
        cause=cause(check, kind, place, symptom),
        summary=summary + cause_sentence(place),
        advice=advice,
        data={
            "variant": tried.variant.name,
            "where": first and first.ref.name(examination.subject),
            "difference": first and first.share,
            "backward": bool(place and place.backward) or tried.verdict.backward,
            "as_given": as_given,
            "op": None,
            "module": None,
            **place_data(place),
            **data,
            **script.data(),
        },
        script=script.text,
    )


def rounding_note(check: str, examination: Examination, shares: Mapping[str, float], what: str) -> list[Finding]:
    """`shares` has how far the outputs moved in each variant that passed, by its name."""
    moved = {name: share for name, share in shares.items() if 0 < share < math.inf}
    if not (moved and examination.by_name):
        return []
    variant = max(moved, key=moved.__getitem__)
    note = Finding(
        kind="rounding",
        severity="note",
        key=f"rounding:{examination.name}:{check}",
        cause=f"{check}:rounding",
        summary=f"Rounding depends on {what}: the output moves by up to {moved[variant]:.1e} of its largest value "
        f"({variant}). That is no fault.",
        advice=f"To get the same bits, keep {what} the same.",
        data={"variant": variant, "difference": moved[variant]},
    )
    return [note]
