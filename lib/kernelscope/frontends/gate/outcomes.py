"""From results and the accept file to what passes: for one target, and for a whole run."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from kernelscope.frontends.gate.accept_file import AcceptedFault, AcceptFile, printable
from kernelscope.quantities import join_words, plural
from kernelscope.results import ledger
from kernelscope.results.finding import SEVERITIES, Finding, Untested
from kernelscope.results.result import Result, combine, tally

PASSED, FAILED, UNDECIDED = "passed", "FAILED", "NOT CHECKED"
STATUSES = {0: PASSED, 1: FAILED, 3: UNDECIDED}  # by exit status

AS_GIVEN = ", as given"
NO_REASON = "TODO: say why this is accepted."

# A call that does one of these as given leaves nothing to check.
FAILURES = ("raises", "crash", "hang", "nan")


def cause_of(finding: Finding) -> str:
    """To accept a fault that some other input would meet is not to accept it once the call as given does."""
    cause = printable(finding.cause).strip()
    if cause.startswith("batch:"):  # one op may ignore the padding, and another of its name mix the samples
        return ", ".join(filter(None, (cause, finding.data.get("why"))))
    return cause + (AS_GIVEN if finding.data.get("as_given") else "")


def _accepting(finding: Finding) -> Iterator[str]:
    """The causes by which an entry accepts it, the most exact first."""
    for name in filter(None, (finding.cause, finding.data.get("also_known_as"))):
        yield (exact := cause_of(replace(finding, cause=name)))
        plain = printable(name).strip()
        yield from (plain, plain + AS_GIVEN) if name.startswith("batch:") else (exact + AS_GIVEN,)


def entry_for(target: str, finding: Finding) -> AcceptedFault:
    return AcceptedFault(cause_of(finding), f"{NO_REASON} {finding.summary}", target)


@dataclass(frozen=True)
class TargetOutcome:
    """Of one target. `others` are the findings that are too mild to fail, and `result` has them all."""

    target: str
    result: Result
    failing: list[Finding] = field(default_factory=list)
    accepted: list[tuple[Finding, AcceptedFault]] = field(default_factory=list)
    others: list[Finding] = field(default_factory=list)

    @property
    def gaps(self) -> list[Untested]:
        """What denies a pass although nothing fails. To accept a fault is not to accept what it kept from running."""
        gaps = [item for item in self.result.untested if item.essential]
        if any(finding.data.get("as_given") and finding.kind in FAILURES for finding, _ in self.accepted):
            gaps.append(Untested("the answers", "the call fails with your inputs as they are.", essential=True))
        return gaps

    @property
    def status(self) -> str:
        """The verdict of the result, once the accepted faults are taken out and those that fail count as errors."""
        errors = [replace(finding, severity="error") for finding in self.failing]
        word = ledger.verdict(errors, self.gaps, decided=self.result.decided or bool(self.accepted))
        return STATUSES[ledger.EXIT_STATUS[word]]

    @property
    def is_clean(self) -> bool:
        """Whether it has passed with no accepted fault and no warning."""
        return self.status == PASSED and not self.accepted and all(each.severity != "warning" for each in self.others)

    @property
    def summary(self) -> str:
        counts = [tally(self.failing, decided=True)] if self.failing else []
        if self.accepted:
            counts.append(plural(len(self.accepted), "accepted fault"))
        if warnings := sum(finding.severity == "warning" for finding in self.others):
            counts.append(f"{plural(warnings, 'warning')} that {'does' if warnings == 1 else 'do'} not fail")
        return f"{self.status}, with {join_words(counts)}" if counts else self.status

    def accepting_all(self) -> "TargetOutcome":
        pairs = [(finding, entry_for(self.target, finding)) for finding in self.failing]
        return replace(self, failing=[], accepted=self.accepted + pairs)

    def would_show(self, entry: AcceptedFault) -> bool:
        """Whether this run would have shown the entry's fault. Another fault in the same check may stand in its way."""
        check = entry.cause.partition(":")[0]
        parts = [
            part for part in self.result.parts or [self.result] if part.investigation.removeprefix("check_") == check
        ]
        # Nothing runs after an exception, and behind a wrong value only these checks look for more.
        looks_behind = check in ("layouts", "batch")
        hiding = self.failing + [each for each, _ in self.accepted if not looks_behind or each.kind in FAILURES]
        is_hidden = any(finding in hiding for part in parts for finding in part.findings)
        return not (self.gaps or is_hidden) and any(part.decided and part.rows for part in parts)


def decide(target: str, result: Result, file: AcceptFile, fail_on: str) -> TargetOutcome:
    """An entry accepts one finding, so a second with the same cause fails."""
    outcome = TargetOutcome(target, result)
    unused = [entry for wanted in (printable(target), "") for entry in file.entries if entry.target == wanted]
    for finding in result.findings:
        if entry := next((entry for cause in _accepting(finding) for entry in unused if entry.cause == cause), None):
            unused.remove(entry)
            outcome.accepted.append((finding, entry))
        elif SEVERITIES.index(finding.severity) <= SEVERITIES.index(fail_on):
            outcome.failing.append(finding)
        else:
            outcome.others.append(finding)
    return outcome


@dataclass(frozen=True)
class GateRun:
    """Every target that was checked. An entry for a target that was not is left alone."""

    outcomes: Sequence[TargetOutcome]
    file: AcceptFile

    @property
    def status(self) -> str:
        statuses = {outcome.status for outcome in self.outcomes}
        return next((status for status in (FAILED, UNDECIDED) if status in statuses), PASSED)

    @property
    def exit_status(self) -> int:
        return next(code for code, status in STATUSES.items() if status == self.status)

    @property
    def summary(self) -> str:
        words = {FAILED: "failed", UNDECIDED: "not checked in full", PASSED: "passed"}
        counts = {word: sum(each.status == status for each in self.outcomes) for status, word in words.items()}
        counted = join_words([f"{count} {word}" for word, count in counts.items() if count])
        return f"Of {plural(len(self.outcomes), 'target')}, {counted}."

    def _of(self, entry: AcceptedFault) -> list[TargetOutcome]:
        return [outcome for outcome in self.outcomes if entry.target in ("", printable(outcome.target))]

    @property
    def unseen(self) -> list[AcceptedFault]:
        used = {entry for outcome in self.outcomes for _, entry in outcome.accepted}
        return [entry for entry in self.file.entries if entry not in used and self._of(entry)]

    def is_gone(self, entry: AcceptedFault) -> bool:
        """One without a target never is, since it may be meant for a target of another run."""
        return bool(entry.target) and any(outcome.would_show(entry) for outcome in self._of(entry))

    def updated(self) -> "tuple[GateRun, str]":
        """Write the file anew. Returns the run with its faults accepted, and what was changed."""
        new: list[AcceptedFault] = []
        for outcome in self.outcomes:
            entries = [entry_for(outcome.target, finding) for finding in outcome.failing]
            new += [entry for entry in entries if entry not in new]  # two tests may check one case
        gone = list(filter(self.is_gone, self.unseen))
        self.file.update(new, gone)
        sentences = [f"{self.file.path}: added {len(new)} and removed {len(gone)}."]
        sentences += [f"Removed {entry.cause} in {entry.target}, whose reason was: {entry.reason}" for entry in gone]
        if new:
            sentences.append("Replace each TODO there with your reason.")
        return GateRun([outcome.accepting_all() for outcome in self.outcomes], AcceptFile()), "\n".join(sentences)

    def _whole(self, parts: list[Result]) -> Result:
        return combine(parts, investigation="report", subject=plural(len(parts), "target"), details={})

    def as_found(self) -> Result:
        """For a saved file, which the accept file does not change."""
        results = [outcome.result for outcome in self.outcomes]
        return results[0] if len(results) == 1 else self._whole(results)

    def as_decided(self) -> Result:
        """For a page, where each target goes by its full name and an accepted fault says so."""
        parts = []
        for outcome in self.outcomes:
            accepted = [
                replace(finding, severity="note", summary=f"Accepted ({entry.reason}): {finding.summary}")
                for finding, entry in outcome.accepted
            ]
            part = replace(
                outcome.result,
                subject=outcome.target,
                summary=f"{outcome.summary}.",
                details={name: value for name, value in outcome.result.details.items() if name != "verdict"},
                findings=[*outcome.failing, *accepted, *outcome.others],
                untested=list(dict.fromkeys([*outcome.gaps, *outcome.result.untested])),
            )
            parts.append(part)
        return replace(self._whole(parts), summary=self.summary)
