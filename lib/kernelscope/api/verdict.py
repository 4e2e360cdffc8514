"""Running several checks on one call, and the one verdict on them all."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from kernelscope.checks.registry import CHECKS, Check, Names, named
from kernelscope.engine import checking
from kernelscope.engine.conclusion import left_out, with_advice
from kernelscope.engine.examination import Examination
from kernelscope.errors import UsageError
from kernelscope.measure.progress import say
from kernelscope.quantities import join_words
from kernelscope.results import ledger
from kernelscope.results.finding import Untested
from kernelscope.results.ledger import Reason
from kernelscope.results.result import Result, combine
from kernelscope.worker.runner import Allowance

ALL = "all"

# Work that is over sooner has nothing to report along the way.
QUIET_SECONDS = 1

Announce = Callable[[str], None]


@dataclass
class WhenSlow:
    """Says the lines that it is given, those held back too, once the user has begun to wait."""

    start: float = field(default_factory=time.perf_counter)
    lines: list[str] = field(default_factory=list)

    def __call__(self, line: str) -> None:
        self.lines.append(line)
        while self.lines and time.perf_counter() > self.start + QUIET_SECONDS:
            say(self.lines.pop(0))


@dataclass(frozen=True)
class ChosenChecks:
    """Which checks to run. Those that the user has picked `by_name` are the stricter."""

    checks: tuple[Check, ...] = ()
    by_name: bool = False
    is_everything: bool = False

    @staticmethod
    def of(only: Names = None, skip: Names = None) -> "ChosenChecks":
        wanted, unwanted = named(only, also=[ALL]), named(skip)
        names = CHECKS if only is None or ALL in wanted else wanted
        checks = tuple(check for name, check in CHECKS.items() if name in names and name not in unwanted)
        if not checks:
            raise UsageError(f"only and skip leave no check to run. The checks are {join_words(list(CHECKS))}.")
        return ChosenChecks(checks, only is not None and ALL not in wanted, ALL in wanted)

    def _why_not(self, check: Check, examination: Examination) -> tuple[Reason, str] | None:
        if not (self.by_name or self.is_everything) and check.is_in_use(examination.subject) is False:
            return (
                Reason.NOT_ASKED_FOR,
                f'the call does not use it, and it is slow. Pass only="{check.name}", or "{ALL}".',
            )
        if examination.subject.behavior.error and check.name != "layouts":
            return (
                Reason.REFERENCE_FAILS,
                f"the call raises with your inputs as they are: {examination.subject.behavior.error}",
            )
        return None

    def run(self, examination: Examination, announce: Announce, optional_share: float = 1) -> list[Result]:
        """What a pass waits for may take the whole allowance. The rest gets a part of the `optional_share`."""
        examination = replace(examination, by_name=self.by_name, insists=self.is_everything)
        results = {}
        may_be_silent = not self.by_name and not all(check.is_silent_if_unused for check in self.checks)
        subject = examination.subject
        silent = [check for check in self.checks if may_be_silent and check.is_silent_if_unused]
        silent = [check for check in silent if not check.is_in_use(subject)]
        unused = [check for check in silent if check.why_not(subject) or check.is_in_use(subject) is False]
        checks = [check for check in self.checks if check not in unused]
        for check in checks:
            if why := self._why_not(check, examination):
                results[check] = left_out(check, examination, *why, essential=why[0] is Reason.REFERENCE_FAILS)
        waiting = [check for check in checks if check not in results]
        waiting.sort(
            key=lambda check: (
                not check.goes_first,
                check.is_optional,
                check.is_in_use(examination.subject) is not None,
            )
        )
        while waiting:
            share = optional_share * waiting[0].weight / sum(check.weight for check in waiting)
            check, spare = waiting.pop(0), examination.runner.allowance.share(share)
            result = results[check] = checking.run(check, replace(examination, spare=spare))
            if check in silent and all(entry.code == Reason.DOES_NOT_APPLY for entry in result.ledger):
                checks.remove(check)
                continue
            outcome = result.summary.removesuffix(f" {ledger.WITH_ITSELF}").replace(f": {check.title}", "")
            announce(f"  {check.title}: {outcome}")
        return [results[check] for check in checks]


def concluded(parts: Sequence[Result], *, investigation: str, name: str, allowance: Allowance) -> Result:
    """One result from the parts, whose summary is the verdict. Only a correctness check can make that a pass."""
    whole = combine(parts, investigation=investigation, subject=name, details={})
    titles = {f"check_{check.name}": check.title for check in CHECKS.values()}
    judging = [part for part in parts if part.investigation in titles and part.details.get("judged")]
    untested, enough = with_advice(sorted(whole.untested, key=lambda item: not item.essential), allowance)
    has_decided = any(part.decided for part in parts if part.investigation in titles)
    if not has_decided and not any(item.essential for item in untested):
        reason = "none of the checks could judge this call."
        untested.insert(0, Untested("whether the answers are right", reason, essential=True))
    word = ledger.verdict(whole.findings, untested)
    variants, ways = sum(part.details["judged"] for part in judging), [titles[part.investigation] for part in judging]
    details = {"verdict": word, "max_seconds": allowance.seconds, "enough_seconds": enough}
    summary = ledger.first_line(word, whole.findings, variants, ways)
    return replace(whole, summary=summary, decided=word != ledger.NOT_CHECKED, untested=untested, details=details)
