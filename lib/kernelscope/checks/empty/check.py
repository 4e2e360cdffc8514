"""The check of empty inputs: each dimension is set to 0 in turn."""

from collections import Counter
from collections.abc import Sequence

from kernelscope.calls.subject import Subject
from kernelscope.checks.empty import findings
from kernelscope.checks.empty.search import Emptied, EmptySearch
from kernelscope.checks.empty.sizes import Sizes, inputs
from kernelscope.checks.empty.verdict import ERRORS
from kernelscope.engine.examination import Examination
from kernelscope.quantities import join_words, plural
from kernelscope.results.finding import Finding, Untested
from kernelscope.results.result import Result

INVESTIGATION = "check_empty"

OUTCOMES = {
    "ok": "right",
    "undefined": "with NaN or infinity for an answer that is undefined",
    "refuses": "refused with an exception",
    "fixed": "of a size that the call dictates",
    "untested": "undecided",
}


def why_not(subject: Subject) -> str:
    has_dimensions = any(operand.values.ndim and operand.values.numel() for operand in inputs(subject))
    return "" if has_dimensions else "no argument is a dense tensor with a dimension to empty."


def _statuses(tried: Sequence[Emptied]) -> Counter[str]:
    """Each dimension counts once, by its backward pass unless that has nothing to add."""
    telling = (each for each in tried if not (each.backward and each.verdict.status == "ok"))
    return Counter({each.dimension: each.verdict.status for each in telling}.values())


def _summary(statuses: Counter[str], untested: Sequence[Untested]) -> str:
    total, faulty = plural(statuses.total(), "empty input"), sum(statuses[status] for status in ERRORS)
    outcomes = join_words([f"{statuses[status]} {words}" for status, words in OUTCOMES.items() if statuses[status]])
    if faulty:
        return f"WRONG on {faulty} of {total}."
    if any(item.essential for item in untested):
        return f"NOT CHECKED in full. Of {total}: {outcomes}." if outcomes else "NOT CHECKED."
    if statuses["ok"] == statuses.total():
        return f"Correct on {'all' if statuses.total() > 1 else 'its'} {total}."
    return f"No wrong answer on {total}: {outcomes}."


def run(examination: Examination) -> Result:
    # No two runs here have the same shapes, so there are no draws to replay.
    search = EmptySearch(Sizes(examination.subject.knowing(replays=False), examination.runner))
    search.run()
    statuses, untested = _statuses(search.tried), search.untested
    judged = statuses.total() - statuses["untested"]
    if not judged and not any(item.essential for item in untested):
        untested = [*untested, Untested("empty inputs", "none could be judged.", essential=True)]
    return examination.result(
        INVESTIGATION,
        _summary(statuses, untested),
        decided=True,
        findings=findings.findings(search, examination),
        untested=untested,
        details={"judged": judged - statuses["fixed"], "seconds_needed": search.seconds_needed},
        rows=[findings.row(search.sizes, tried) for tried in search.tried],
    )


def retests(result: Result, finding: Finding) -> bool:
    """Whether this result would have shown the finding, had its cause still been there."""
    alike = [row for row in result.rows if row.get("dimension") == finding.data.get("dimension")]
    if not alike:
        return result.decided and not result.untested
    decided = [row for row in alike if row.get("status") != "untested"]
    return any(row.get("backward") or not finding.data.get("backward") for row in decided)
