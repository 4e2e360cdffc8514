"""Entering in a check's ledger every variant that it planned, and every value that the call gives."""

from typing import TYPE_CHECKING

from kernelscope.engine.references import Reference
from kernelscope.engine.search import MAX_HANGS
from kernelscope.engine.variant import Ref, V
from kernelscope.engine.verdict import NOT_JUDGED, OF_VALUES, Verdict
from kernelscope.results.ledger import Entry, Reason

if TYPE_CHECKING:
    from kernelscope.engine.checking import Checking

UNREPEATABLE = "two runs on the same input differ. ks.check_repeat looks for the cause."
CLOCK = "it changes from run to run, and the call reads a clock."
NO_VALUES = "it returns no tensor, number or text, and writes none."
VACUOUS = "it gives nothing but zeros or NaN, so agreement proves little. Use real weights and inputs."
NAN = "your inputs give NaN there, which agrees with NaN and so proves nothing."
CACHE = "a cache is state for the next call, and no answer."


def _code(verdict: Verdict) -> str:
    return "rounding" if verdict.is_rounding else verdict.status


def _why_not_judged(check: "Checking[V]", ref: Ref, main: Reference[V]) -> tuple[Reason, str] | None:
    if ref in check.judge.unrepeatable:
        return (Reason.CLOCK, CLOCK) if check.is_a_clock(ref, main) else (Reason.DOES_NOT_REPEAT, UNREPEATABLE)
    if ref in main.expected.with_nan:
        return Reason.NAN, NAN
    return check.why_not_observed(ref, main)


def enter_values(check: "Checking[V]", main: Reference[V]) -> None:
    seen, has_agreed = main.seen, bool(check.search.agreed)
    faulty = (each.verdict for each in check.search.tried if each.verdict.status in OF_VALUES)
    differing = {difference.ref: verdict for verdict in faulty for difference in verdict.differences}
    for path, kind in seen.unknown.items():
        is_state = seen.is_in_a_cache(Ref("output", path))
        detail = f"a {kind} cannot be compared. Return what it holds, as tensors, arrays, numbers or text."
        check.ledger.not_judged(
            path, *(Reason.STATE, CACHE) if is_state else (Reason.CANNOT_COMPARE, detail), is_value=True
        )
    is_vacuous = check.needs_values and main.expected.is_vacuous
    if is_vacuous and (seen.forms or not seen.unknown):
        check.ledger.not_judged("the answer", Reason.NO_VALUES, VACUOUS if seen.forms else NO_VALUES, is_value=True)
    for ref in seen.forms:
        name = ref.name(check.subject)
        if verdict := differing.get(ref):
            check.ledger.entries.append(
                Entry(name, "differed", _code(verdict), "", True, False, verdict.is_intermittent)
            )
        elif why := _why_not_judged(check, ref, main):
            check.ledger.not_judged(name, *why, is_value=True)
        elif has_agreed and not is_vacuous:
            check.ledger.entries.append(Entry(name, "agreed", is_value=True))
        else:
            check.ledger.not_judged(name, Reason.NOT_AN_INPUT, "no variant could be compared.", is_value=True)


def enter_variants(check: "Checking[V]") -> None:
    for tried in check.search.tried:
        what, verdict, is_common = check.label(tried.variant), tried.verdict, check.is_common(tried.variant)
        if verdict.status in NOT_JUDGED:
            reason = Reason(verdict.why or Reason.NOT_AN_INPUT)
            check.leave_out(what, reason, verdict.detail, is_common=is_common and reason != Reason.NOT_AN_INPUT)
        elif verdict.status == "ok":
            check.ledger.entries.append(Entry(what, "agreed"))
        else:
            check.ledger.entries.append(Entry(what, "differed", _code(verdict), intermittent=verdict.is_intermittent))
        if failure := check.judge.without_gradients.get(tried.variant.reference()):
            detail = f"the backward pass of the run that it is compared with raises {failure}"
            is_needed = check.subject.behavior.returns_graph and is_common
            check.leave_out(f"gradients, {what}", Reason.REFERENCE_FAILS, detail, is_common=is_needed)
    seconds = check.search.seconds
    each = sum(seconds) / len(seconds) if seconds else check.seconds_for_everything() / 20
    for variant in check.search.left:
        what, is_common = check.label(variant), check.is_common(variant)
        if check.runner.hangs >= MAX_HANGS:
            check.leave_out(what, Reason.RUN_FAILED, "too many earlier runs had hung.", is_common=is_common)
        elif variant in check.judge.suspects:  # it differs, and only a closer look could clear it
            check.ledger.not_judged(what, Reason.OUT_OF_TIME, "", essential=True, seconds=10 * each)
        else:
            check.leave_out(what, Reason.OUT_OF_TIME, "", is_common=is_common, seconds=each)
