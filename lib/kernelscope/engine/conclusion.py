"""From a check's ledger to its result."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from kernelscope.engine.examination import Examination
from kernelscope.engine.outline import outline
from kernelscope.quantities import format_seconds, plural
from kernelscope.results import ledger
from kernelscope.results.finding import Untested
from kernelscope.results.ledger import Ledger, Reason
from kernelscope.results.result import Result
from kernelscope.worker.runner import Allowance

if TYPE_CHECKING:
    from kernelscope.engine.checking import Checking

# The limit is only a cap, and what is left out is seldom like what was timed. So the advice is generous.
ENOUGH = 3


def with_advice(untested: Sequence[Untested], allowance: Allowance) -> tuple[list[Untested], int | None]:
    """What there was no time for gets its reason: one `max_seconds` for all of it, which is returned too."""
    if not (needed := sum(item.seconds for item in untested)):
        return list(untested), None
    enough = math.ceil(ENOUGH * (max(allowance.seconds, allowance.spent) + needed))
    reason = f"beyond the time limit of {format_seconds(allowance.seconds)}. Raise max_seconds to {enough}."
    return [replace(item, reason=reason) if item.seconds else item for item in untested], enough


def _without_an_answer(book: Ledger) -> str:
    """A pass counts the variants that agreed, and must not read as if those were all."""
    endings = {"raises": "raises", "refuses": "raises", "undefined": "gives NaN or infinity"}
    others = [endings[entry.code] for entry in book.entries if entry.state == "differed" and entry.code in endings]
    count = f"{len(others)} more" if ledger.agreed(book.entries) else plural(len(others), "variant")
    return f"In {count} it {' or '.join(sorted(set(others)))}. " if others else ""


def result_of(check: type["Checking[Any]"], examination: Examination, book: Ledger, **fields: Any) -> Result:
    found, judged = book.findings(), ledger.agreed(book.entries)
    untested, enough = with_advice(book.untested(), examination.runner.allowance)
    # An empty input that is refused has been judged too.
    decided = any(entry.state != "not judged" for entry in book.entries) or any(each.label == "error" for each in found)
    if not (decided or untested):
        untested = [Untested(check.title, f"no {check.noun} could be judged.", examination.by_name)]
    word = ledger.verdict(found, untested, decided=decided)
    applies = not untested or any(item.code != Reason.DOES_NOT_APPLY for item in untested)
    summary = (
        ledger.first_line(word, found, judged, [check.title], _without_an_answer(book) + book.basis)
        if applies or decided
        else "It does not apply."
    )
    details = {"verdict": word, "judged": judged, "enough_seconds": enough, "topic": check.title}
    fields["details"] = details | outline(examination.subject) | fields.get("details", {})
    return examination.result(
        f"check_{check.name}",
        summary,
        decided=decided,
        findings=found,
        untested=untested,
        ledger=book.entries,
        **fields,
    )


def left_out(
    check: type["Checking[Any]"], examination: Examination, reason: Reason, detail: str, essential: bool
) -> Result:
    book = Ledger(check.noun, examination.by_name)
    book.not_judged(check.title, reason, detail, essential=essential)
    return result_of(check, examination, book)
