"""What the checks set out to compare and what came of it, and the verdict that follows.

A check only reports. Every severity, first line and exit status is decided here.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from enum import StrEnum
from typing import Any, Literal

from kernelscope.quantities import join_words, plural, some
from kernelscope.results.finding import Finding, Severity, Untested

CORRECT, CAUTION, WRONG, NOT_CHECKED = "Correct", "CAUTION", "WRONG", "NOT CHECKED"
EXIT_STATUS = {CORRECT: 0, CAUTION: 0, WRONG: 1, NOT_CHECKED: 3}

WITH_ITSELF = "The call was compared with itself. ks.same compares it with a reference."

# A loss of accuracy that nothing explains is an error from this share on, if the call as given has it.
UNEXPLAINED = 0.01


class Reason(StrEnum):
    """Why something was not judged."""

    OUT_OF_TIME = "out of time"
    RUN_FAILED = "the run failed"
    REFERENCE_FAILS = "the reference fails"
    DOES_NOT_REPEAT = "does not repeat"
    UNEXPLAINED = "an unexplained difference"
    CANNOT_COMPARE = "cannot be compared"
    NO_VALUES = "no values"
    CLOCK = "a clock's reading"
    RANDOM = "random numbers"
    ROUNDING = "ties or rounding"
    NAN = "NaN"
    STATE = "state, and no answer"
    NOT_AN_INPUT = "no input for this call"
    CUT_DOWN = "cut down"
    UNSUPPORTED = "unsupported"
    DOES_NOT_APPLY = "does not apply"
    NOT_ASKED_FOR = "not asked for"
    UNSETTLED = "a timing did not settle"


class When(StrEnum):
    """What it takes to meet a fault."""

    AS_GIVEN = "as given"
    ORDINARY = "in ordinary use"  # a repeat, another batch or padding, a layout that ordinary code makes
    IF_A_BATCH = "if the samples are separate"
    OTHER_MODE = "in a mode that the call does not use"  # half precision, or compiled
    FAR_FETCHED = "on an input that nothing ordinary makes"
    DOUBTFUL = "perhaps by intent, or on an input that is not valid"
    HINT = "worth knowing"
    REMARK = "no fault"


# In `ks.check`, and if the check was asked for by name. With None it is only a row of the table.
Severities = tuple[Severity | None, Severity | None]

OF_A_FAULT: dict[When, Severities] = {
    When.AS_GIVEN: ("error", "error"),
    When.ORDINARY: ("error", "error"),
    When.IF_A_BATCH: ("warning", "error"),
    When.OTHER_MODE: ("warning", "error"),
    When.FAR_FETCHED: ("warning", "error"),
    When.DOUBTFUL: ("warning", "warning"),
    When.HINT: ("note", "warning"),
    When.REMARK: ("note", "note"),
}

# An exception gives nobody a wrong answer.
OF_AN_EXCEPTION: dict[When, Severities] = OF_A_FAULT | {
    When.ORDINARY: ("warning", "error"),
    When.FAR_FETCHED: (None, None),
}

# Threads that add up in the order of their arrival are usual, unless the user has asked for equal bits.
OF_ROUNDING: Severities = ("note", "error")


def severity(kind: str, when: When, is_named: bool, share: float | None = None) -> Severity | None:
    """`share` is how far the value is off, as a share of its largest element."""
    if kind == "imprecise":
        return "error" if when is When.AS_GIVEN and (share or 0) >= UNEXPLAINED else "warning"
    return (OF_AN_EXCEPTION if kind == "raises" else OF_A_FAULT)[when][is_named]


@dataclass(frozen=True)
class Entry:
    """One variant that was planned, or with `is_value` one value that the call returns or writes.

    `code` is the kind of a difference, or the `Reason` for no judgement. `seconds` is what judging it would take.
    """

    what: str
    state: Literal["agreed", "differed", "not judged"]
    code: str = ""
    detail: str = ""
    is_value: bool = False
    essential: bool = False
    intermittent: bool = False
    seconds: float = 0


@dataclass(frozen=True, kw_only=True)
class Fault(Finding):
    """A finding as a check reports it. The ledger grades it by `when` it is met, and until then it is an error."""

    when: When
    is_rounding: bool = False
    severity: Severity = field(default="error", init=False)

    def finding(self, is_named: bool) -> Finding | None:
        graded = severity(self.kind, self.when, is_named, self.data.get("difference"))
        if not (graded := OF_ROUNDING[is_named] if self.is_rounding else graded):
            return None
        reported = Finding(**{each.name: getattr(self, each.name) for each in fields(Finding)})
        data = self.data | {"when": str(self.when), "as_given": self.when is When.AS_GIVEN}
        return replace(reported, severity=graded, data=data)


# The differences that a pass may hold: the call stops with an exception, or it is no more than rounding.
HARMLESS = ("raises", "refuses", "undefined", "rounding")

# Leaving these out denies the pass, whichever check met them.
ALWAYS_ESSENTIAL = (Reason.DOES_NOT_REPEAT, Reason.UNEXPLAINED, Reason.CANNOT_COMPARE, Reason.NO_VALUES)


@dataclass
class Ledger:
    """Of one check. `noun` is what it calls one variant."""

    noun: str = "variant"
    is_named: bool = False
    entries: list[Entry] = field(default_factory=list)
    faults: list[Fault] = field(default_factory=list)
    basis: str = WITH_ITSELF  # what a pass rests on

    def not_judged(
        self,
        what: str,
        reason: Reason,
        detail: str,
        *,
        essential: bool = False,
        is_value: bool = False,
        seconds: float = 0,
    ) -> None:
        essential = essential or reason in ALWAYS_ESSENTIAL
        self.entries.append(Entry(what, "not judged", str(reason), detail, is_value, essential, seconds=seconds))

    def findings(self) -> list[Finding]:
        """A fault in the call as given comes first."""
        found = filter(None, (fault.finding(self.is_named) for fault in self.faults))
        return sorted(found, key=lambda finding: (finding.severity != "error", not finding.data["as_given"]))

    def untested(self) -> list[Untested]:
        """One item for each reason. A difference that no finding reports is among them, so that it is never a pass."""
        groups: dict[tuple[str, str, bool], list[Entry]] = {}
        for entry in self.entries:
            if entry.state == "not judged" and entry.code != Reason.NOT_AN_INPUT:
                groups.setdefault((entry.code, entry.detail, entry.is_value), []).append(entry)
        items = [self._as_one(entries) for entries in groups.values()]
        differed = [each.what for each in self.entries if each.state == "differed" and each.code not in HARMLESS]
        if differed and all(finding.severity == "note" for finding in self.findings()):
            what = some(list(dict.fromkeys(differed)), self.noun)
            items.append(Untested(what, "it differed, and no cause was found.", True, str(Reason.UNEXPLAINED)))
        return sorted(items, key=lambda item: not item.essential)

    def _as_one(self, entries: list[Entry]) -> Untested:
        first, names = entries[0], list(dict.fromkeys(entry.what for entry in entries))
        what = some(names, "value" if first.is_value else self.noun)
        if first.code == Reason.OUT_OF_TIME and len(entries) > 1:
            what = f"{len(entries)} of {plural(sum(not each.is_value for each in self.entries), self.noun)}"
        essential, seconds = any(each.essential for each in entries), sum(each.seconds for each in entries)
        return Untested(what, first.detail, essential, first.code, seconds)


def unsettled(rows: Sequence[Mapping[str, Any]]) -> list[Untested]:
    """The undecided timings of a table, as one item."""
    verdicts = [row["verdict"] for row in rows if row.get("verdict") not in (None, "baseline")]
    what = f"{verdicts.count('inconclusive')} of {plural(len(verdicts), 'timing')}"
    reason = "no gain, loss or tie could be told from the noise. The measurements say “inconclusive”."
    return [Untested(what, reason, code=str(Reason.UNSETTLED))] if "inconclusive" in verdicts else []


def agreed(entries: Iterable[Entry]) -> int:
    return sum(entry.state == "agreed" and not entry.is_value for entry in entries)


def _is_about_an_answer(finding: Finding) -> bool:
    return "when" in finding.data and finding.kind != "recompiles"


def is_an_alarm(finding: Finding) -> bool:
    return finding.label == "error" or (finding.label == "warning" and _is_about_an_answer(finding))


def verdict(findings: Sequence[Finding], untested: Sequence[Untested], *, decided: bool = True) -> str:
    """The word that the first line begins with."""
    if any(finding.label == "error" for finding in findings):
        return WRONG
    if not decided or any(item.essential for item in untested):
        return NOT_CHECKED
    return CAUTION if any(each.label == "warning" and _is_about_an_answer(each) for each in findings) else CORRECT


def with_the_reference(measured: Mapping[str, Any]) -> str:
    """The basis of a pass of two callables, from the `details` of `ks.same`."""
    name = f", {measured['reference']}" if "reference" in measured else ""
    opening, error = f"It was compared with the reference{name}. On your inputs they", measured.get("error")
    if not error:
        return f"{opening} are equal."
    off = f"{opening} differ by at most {error:.1e} of a value's largest element"
    if measured.get("tolerance"):
        return f"{off}, within your tolerance."
    if error >= UNEXPLAINED:
        return f"{off}, as much as rounding or a tie can give."
    closer = measured.get("more_accurate")
    return f"{off}, and the {closer} is the closer to float64." if closer else f"{off}."


def first_line(
    word: str, findings: Sequence[Finding], variants: int, ways: Sequence[str], basis: str = WITH_ITSELF
) -> str:
    """For that verdict, after so many `variants` have agreed in these `ways` of running the call."""
    judged = f"{plural(variants, 'variant')}: {join_words(ways)}" if variants else "all that could be judged"
    if word == CORRECT:
        return f"{CORRECT} in {judged}. {basis}"
    if word == NOT_CHECKED:
        return f"{NOT_CHECKED} in full. No error in {judged}." if variants else f"{NOT_CHECKED}."
    alarms = sorted(filter(is_an_alarm, findings), key=lambda each: each.label != "error")
    more = f" And {plural(len(alarms) - 1, 'more finding')}." if alarms[1:] else ""
    is_said_twice = alarms[0].summary.lower().startswith(f"{word.lower()} ")
    return f"{word}{alarms[0].summary[len(word) :] if is_said_twice else f': {alarms[0].summary}'}{more}"
