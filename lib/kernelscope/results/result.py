"""The outcome of an investigation."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from kernelscope.files import PathLike
from kernelscope.quantities import join_words, plural
from kernelscope.results import display, ledger, listing, opening, storage
from kernelscope.results.finding import SEVERITIES, Finding, Untested
from kernelscope.results.ledger import Entry, Reason
from kernelscope.results.probe import Attempt, Probe
from kernelscope.results.values import decode

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame

# These decide nothing about correctness, and their first line says so, unless a story adds what they are `off_by`.
TIMING_ONLY = ("compare", "measure_overlap", "scan_sizes", "scan_threads", "time_ops", "trace_model")

# Here "Nothing to fix" would read as if nothing could be gained, or in a diff as if no old fault were left.
WITHOUT_A_VERDICT = ("compare", "diff", "grain_map", "speed_up", "trace_memory")

APPLY = "call ks.apply(result, fn) in place of fn, or paste result.code."

MAX_GAPS_NAMED = 3
MAX_SUBJECTS_NAMED = 6


@dataclass(frozen=True, kw_only=True, repr=False)
class Result:
    """Findings, worst first, with the measurements and the machine behind them.

    A result made of others, such as a notebook's, lists them in `parts` and gathers their findings. The `ledger` of
    a correctness check has every variant that it planned and every value that it met, and what came of each.

    `summary` is the outcome in a sentence or two, `investigation` what ran, and `subject` what it ran on. `untested`
    lists what was left undecided, each with `what`, `reason`, `code` and `essential`. `details` has figures particular
    to the investigation. docs/format.md describes `samples` and `machine`. The constructor is not public.
    """

    investigation: str
    subject: str
    summary: str
    decided: bool
    machine: dict[str, Any]
    findings: list[Finding] = field(default_factory=list)
    untested: list[Untested] = field(default_factory=list)
    details: dict[str, Any] = field(default_factory=dict)
    rows: list[dict[str, Any]] = field(default_factory=list)
    samples: list[dict[str, Any]] = field(default_factory=list)
    parts: list[Result] = field(default_factory=list)
    ledger: list[Entry] = field(default_factory=list)

    def __post_init__(self) -> None:
        object.__setattr__(self, "findings", worst_first(self.findings))
        if ledger.verdict(self.findings, self.untested) == ledger.NOT_CHECKED:
            object.__setattr__(self, "decided", False)

    @property
    def exit_status(self) -> int:
        """As the commands give it: 0 if it is `ok`, 1 for an error, and 3 if it is undecided."""
        return ledger.EXIT_STATUS[ledger.verdict(self.findings, self.untested, decided=self.decided)]

    @property
    def ok(self) -> bool:
        """Something was decided, nothing essential was left untested, and no finding is an error."""
        return self.exit_status == 0

    @property
    def headline(self) -> str:
        """The summary, then what was not checked, then what to do."""
        gaps = sorted(self.untested, key=lambda item: not item.essential)
        minor = Reason.DOES_NOT_APPLY, Reason.UNSETTLED  # the lines below the headline have these
        missing = list(dict.fromkeys(item.what for item in self._gaps() if item.code not in minor))
        if self.details.get("verdict") == ledger.WRONG:
            return self.summary  # it quotes the worst finding, whose advice follows
        if len(missing) > MAX_GAPS_NAMED:
            missing[MAX_GAPS_NAMED:] = [f"{len(missing) - MAX_GAPS_NAMED} more"]
        sentences = [self.summary, f"Not checked: {'; '.join(missing)}."] if missing else [self.summary]
        if gaps and not self.decided:
            sentences.append(f"Why: {gaps[0].reason}")
        elif self.ok and any(each.details.get("code") for each in (self, *self._searches())):
            sentences.append(f"To do: {APPLY}")
        elif self.findings and self.findings[0].label in ("error", "warning"):
            sentences += [] if self.details.get("verdict") == ledger.CAUTION else [f"To do: {self.findings[0].advice}"]
        elif self.decided and any(part.details.get("code") for part in self.parts):
            sentences.append(f"To do: {APPLY}")
        elif self.decided and self.investigation not in WITHOUT_A_VERDICT:
            sentences.append("Nothing to fix.")
        return " ".join(sentences)

    @property
    def examined(self) -> str:
        """What was examined, and on what."""
        leaves = without_stories(self._leaves())
        ran = [leaf for leaf in leaves if leaf.decided or leaf.findings or leaf.rows] or leaves
        each_topic = (opening.topic(leaf.investigation, leaf.details.get("topic", "")) for leaf in ran)
        topics = join_words(list(dict.fromkeys(each_topic)))
        subjects = {leaf.subject for leaf in leaves}
        is_one = len(subjects) == 1 and len({part.subject for part in without_stories(self.parts)}) <= 1
        given = [leaf.details["inputs"] for leaf in leaves if leaf.details.get("inputs")]
        inputs = ", and on ".join(given if self._searches() else given[:1])
        subject = f"{leaves[0].subject}{f' on {inputs}' if inputs else ''}" if is_one else self.subject
        machines = opening.on_what(leaf.machine for leaf in leaves)
        return f"{subject}, for {topics}{f', with {machines}' if machines else ''}."

    def _with_untested(self, more: list[Untested]) -> Result:
        """If it has a verdict, the ledger gives that anew, since what is essential denies a pass."""
        result = replace(self, untested=[*self.untested, *more])
        word = ledger.verdict(result.findings, result.untested, decided=result.decided)
        if self.details.get("verdict", word) == word:
            return result
        summary = ledger.first_line(word, result.findings, ledger.agreed(self.ledger), [self.details.get("topic", "")])
        return replace(result, summary=summary, details=self.details | {"verdict": word})

    def _gaps(self) -> list[Untested]:
        """All that was not checked, the essential first."""
        leaves = without_stories(self._leaves())
        judged = {leaf.subject for leaf in leaves if leaf.investigation not in TIMING_ONLY or "off_by" in leaf.details}
        timed = list(dict.fromkeys(leaf.subject for leaf in leaves if leaf.subject not in judged))
        what = "whether the answers are right" + (f" ({'; '.join(timed)})" if judged else "")
        answers = [Untested(what, "this only timed the call. ks.check judges them.")] if timed else []
        return sorted([*answers, *self.untested, *self._unsettled()], key=lambda item: not item.essential)

    def _unsettled(self) -> list[Untested]:
        in_parts = (
            replace(item, what=_in_context(item.what, part, self.subject))
            for part in without_stories(self.parts)
            for item in part._unsettled()
        )
        return [*ledger.unsettled(self.rows), *in_parts]

    def _searches(self) -> list[Result]:
        """Those of `speed_up` for several examples."""
        return self.parts if "conditions" in self.details else []

    def _leaves(self) -> list[Result]:
        return [leaf for part in self.parts for leaf in part._leaves()] or [self]

    def _opening(self) -> list[str]:
        """The lines that follow the headline, wherever a result is text."""
        lines = [f"  examined: {self.examined}"]
        for finding in self.findings:
            lines += [f"  {finding}", f"      {finding.advice}"]
            if finding.script:
                lines.append(
                    f"      finding.script shows it in {len(finding.script.splitlines())} lines of plain torch."
                )
            elif reason := finding.data.get("no_script"):
                lines.append(f"      There is no short script: {reason}.")
        return lines + [f"  untested: {item}" for item in [*self.untested, *self._unsettled()]]

    @property
    def table(self) -> DataFrame:
        """Every measurement, as a new DataFrame."""
        import pandas

        return pandas.DataFrame(self._all_rows())

    @property
    def chunk_size(self) -> int | None:
        """The pick of a search over chunk sizes."""
        size: int | None = self._search_detail("chunk_size")
        return size

    @property
    def trace(self) -> list[Any]:
        """Every probe of a search over chunk sizes, or every setting that `tune` tried, in order."""
        if self.investigation == "tune":
            attempts = self._search_detail("trace")
            return [Attempt(**each | {"setting": decode(each["setting"], texts=True)}) for each in attempts]
        return [Probe(**probe) for probe in self._search_detail("trace")]

    @property
    def best(self) -> dict[str, Any] | None:
        """The pick of `tune`, by knob. In a loaded result, a value that JSON cannot hold is its text."""
        setting: dict[str, Any] | None = decode(self._search_detail("best"), texts=True)
        return setting

    @property
    def code(self) -> str:
        """The plan of `tune`, `fit` or `speed_up` as code to paste. It is empty if there is nothing to change."""
        planning = next((part for part in (self, *self.parts) if "plan" in part.details), self)
        return str(planning.details.get("code", "")) if planning._search_detail("plan") else ""

    def _search_detail(self, name: str) -> Any:
        if name not in self.details:
            raise AttributeError(f"A result of {self.investigation} has no {name}: it is not that kind of search.")
        return self.details[name]

    def plot(self) -> Figure:
        """Draw the measurements on a new Figure, which is not registered with pyplot."""
        figure: Figure = display.get("plot")(self)
        return figure

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write JSON atomically. It replaces an earlier result, and any other file only with `overwrite`."""
        storage.write(self, path, overwrite=overwrite)

    def _all_rows(self) -> list[dict[str, Any]]:
        return self.rows + [
            {"investigation": part.investigation, "subject": part.subject, **row}
            for part in self.parts
            for row in part._all_rows()
        ]

    def __repr__(self) -> str:
        headline = f"{self.investigation} of {self.subject}: {self.headline}"
        return "\n".join([headline, *self._opening(), *listing.lines(self)])

    def _repr_html_(self) -> str:
        return str(display.get("html")(self))


def load(path: PathLike) -> Result:
    """Open a result that `Result.save` or `kernelscope report` wrote. No code in the file is run."""
    return storage.read(Result, path)


def worst_first(findings: Iterable[Finding]) -> list[Finding]:
    return sorted(
        findings, key=lambda finding: (finding.is_lesson, finding.is_story, SEVERITIES.index(finding.severity))
    )


def tally(findings: Sequence[Finding], *, decided: bool) -> str:
    """`1 error and 2 notes`, or what stands in for that when there is no finding."""
    counts = Counter(finding.severity for finding in findings if not finding.is_story)
    others = len(findings) - counts.total()
    besides = f", besides {plural(others, 'finding')} in the stories" if others else ""
    if not counts:
        return ("No finding in what was tested" if decided else "Undecided, with no finding") + besides
    counted = join_words([plural(counts[severity], severity) for severity in SEVERITIES if counts[severity]])
    return (counted if decided or counts["error"] else f"Undecided, with {counted}") + besides


def subjects_of(results: Sequence[Result]) -> str:
    own = list(dict.fromkeys(result.subject for result in results if not result.details.get("story")))
    return plural(len(own), "subject") if len(own) > MAX_SUBJECTS_NAMED else join_words(own) or "the stories"


def without_stories(parts: Sequence[Result]) -> Sequence[Result]:
    """A story says in its own card what it examined and what it left unchecked."""
    return [part for part in parts if not part.details.get("story")] or parts


def _in_context(what: str, part: Result, subject: str) -> str:
    """By itself, `size 16` would read as if its answer had not been checked."""
    if part.subject != subject:
        return f"{what} ({part.subject})"
    is_timing = part.investigation in TIMING_ONLY
    return f"{what}, in the study of {opening.topic(part.investigation)}" if is_timing else what


def combine(parts: Sequence[Result], *, investigation: str, subject: str, details: dict[str, Any]) -> Result:
    """One result from at least one. A cause that two investigations of one subject both meet is listed once."""
    findings, first_met_in = [], dict[tuple[str, str, str], str]()
    for part in parts:
        for finding in part.findings:
            identity = part.subject, finding.key, finding.cause
            if first_met_in.setdefault(identity, part.investigation) == part.investigation:
                findings.append(finding)
    own = without_stories(parts)
    untested = [replace(item, what=_in_context(item.what, part, subject)) for part in own for item in part.untested]
    whole = Result(
        investigation=investigation,
        subject=subject,
        summary="",
        decided=any(part.decided for part in own),
        machine=parts[0].machine,
        findings=findings,
        untested=list(dict.fromkeys(untested)),
        details=details,
        parts=list(parts),
    )
    return replace(whole, summary=tally(findings, decided=whole.decided) + ".")
