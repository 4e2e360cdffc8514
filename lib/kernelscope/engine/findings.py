"""The words and fields that the findings of every check share."""

import math
import re
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from kernelscope.call.subject import Subject
from kernelscope.engine.as_given import NotANumber
from kernelscope.engine.examination import Examination
from kernelscope.engine.scripts.shrinking import Script
from kernelscope.engine.search import Group, Tried
from kernelscope.engine.trail import Place
from kernelscope.engine.variant import V
from kernelscope.engine.verdict import OF_VALUES, Verdict
from kernelscope.quantities import plural, some
from kernelscope.results.ledger import Fault, When

# Of an exception's text. `data["exception"]` has all of it.
MAX_QUOTED_CHARACTERS = 100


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


def capitalized(text: str) -> str:
    """Unlike `str.capitalize`, it leaves the user's names in the rest as they are."""
    return text[0].upper() + text[1:]


def briefly(exception: str) -> str:
    """Its first sentence, without the line that the cause names anyway."""
    text = re.sub(r" \((\S+|cell \d+), line \d+\)$", "", exception).partition(". ")[0]
    if len(text) <= MAX_QUOTED_CHARACTERS:
        return text
    start = text[:MAX_QUOTED_CHARACTERS].rpartition(" ")[0]
    return start.rpartition(" (")[0] if start.rfind(" (") > start.rfind(")") else f"{start}…"


def what_differs(subject: Subject, verdict: Verdict) -> str:
    """`x.grad is off by 12% of its largest value, and 2 more tensors differ`."""
    first, others = verdict.differences[0], len(verdict.differences) - 1
    more = f", and {others} more {'tensor differs' if others == 1 else 'tensors differ'}" if others else ""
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
    return sentence(f"{name} {verb} {condition}: {briefly(verdict.detail)}")


def cause_data(check: str, kind: str, group: Group[V]) -> dict[str, Any]:
    """An accept file may know a foreign kernel's fault by the op that allocated its result."""
    allocation = group.cause and group.cause.allocated_by
    other = {"also_known_as": cause(check, kind, allocation)} if allocation else {}
    is_exception = group.smallest.verdict.status in ("raises", "refuses")
    exception = {"exception": group.smallest.verdict.detail} if is_exception else {}
    return {"op": None, "module": None, **place_data(group.place), **other, **exception}


def fault_of(
    check: str,
    examination: Examination,
    group: Group[V],
    when: When,
    *,
    summary: str,
    advice: str,
    script: Script = Script(),  # noqa: B008
    kind: str = "",
    repro: str | None = None,
    **data: Any,
) -> Fault:
    tried, place = group.smallest, group.place
    kind, symptom = kind or tried.verdict.status, data.get("why") or tried.symptom[1]
    first = tried.verdict.first
    return Fault(
        kind=kind,
        when=when,
        key=":".join(filter(None, (kind, examination.name, check, symptom))),
        cause=cause(check, kind, place, symptom),
        summary=summary + cause_sentence(place),
        advice=advice,
        data={
            "variant": tried.variant.name,
            "first_variant": group.showing[0].variant.name,  # a run without the fault has no narrowed one
            "where": first and first.ref.name(examination.subject),
            "difference": first and first.share,
            "backward": bool(place and place.backward) or tried.verdict.backward,
            **cause_data(check, kind, group),
            **data,
            **script.data(),
        },
        repro=repro,
        script=script.text,
        is_rounding=tried.verdict.is_rounding,
    )


def fault_at(
    check: str, name: str, kind: str, when: When, place: Place | None, summary: str, advice: str, /, **data: Any
) -> Fault:
    """A fault of the call of that `name` which a check has found outside its search."""
    return Fault(
        kind=kind,
        when=when,
        key=f"{kind}:{name}:{check}",
        cause=cause(check, kind, place),
        summary=summary + cause_sentence(place),
        advice=advice,
        data=place_data(place) | data,
    )


def of_intermittent(examination: Examination, tried: Tried[V], when: When) -> Fault:
    """It is no fault of the variant that it happened to show in."""
    summary = what_happens(examination.subject, examination.name, tried.verdict, "in one run, and not in the next")
    advice = (
        "Look for a race, memory that is never written, a generator that is not seeded, or state kept between calls."
    )
    group = Group([tried], tried)
    return fault_of("repeat", examination, group, when, summary=summary, advice=advice, why="intermittent")


def of_nan(examination: Examination, found: NotANumber) -> Fault:
    names = some([ref.name(examination.subject) for ref in found.spoiled or found.with_nan], "tensor")
    what = f"the call leaves NaN or infinity in {names}" if found.spoiled else f"there is NaN in {names}"
    return Fault(
        kind="nan",
        when=When.AS_GIVEN if found.spoiled else When.DOUBTFUL,
        key=f"nan:{examination.name}",
        cause=cause("values", "nan", found.place),
        summary=f"With your inputs as they are, {what}.{cause_sentence(found.place)}",
        advice="Look at what that op is given: a root or a logarithm of a negative number, 0 / 0, or an infinity.",
        data={"where": names, "backward": bool(found.place and found.place.backward), **place_data(found.place)},
    )


def rounding_note(check: str, examination: Examination, shares: Mapping[str, float], what: str) -> list[Fault]:
    """`shares` has how far the outputs moved in each variant that passed, by its name."""
    moved = {name: share for name, share in shares.items() if 0 < share < math.inf}
    if not (moved and examination.by_name):
        return []
    variant = max(moved, key=moved.__getitem__)
    share, advice = moved[variant], f"To get the same bits, keep {what} the same."
    summary = (
        f"Rounding depends on {what}: the output moves by up to {share:.1e} of its largest value ({variant}). "
        "That is no fault."
    )
    data = {"variant": variant, "difference": share}
    return [fault_at(check, examination.name, "rounding", When.REMARK, None, summary, advice, **data)]
