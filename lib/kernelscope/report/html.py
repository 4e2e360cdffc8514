"""Results as HTML. Templates escape everything, so the user's names and exception texts stay text."""

import base64
import hashlib
import re
from dataclasses import dataclass, replace
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from kernelscope.measure.statistics import Ratio
from kernelscope.quantities import format_bytes, format_seconds
from kernelscope.report.prose import prose, terms_in, without_repeated_terms
from kernelscope.results.finding import Finding
from kernelscope.results.ledger import CORRECT, EXIT_STATUS, WITH_ITSELF, WRONG, is_an_alarm
from kernelscope.results.listing import time_shares
from kernelscope.results.opening import topic
from kernelscope.results.result import APPLY, Result, tally

# The rest of a table is in the saved JSON.
MAX_ROWS_SHOWN = 150

# As many as fit on a first screen.
MAX_FINDINGS_FIRST = 6
MAX_GAPS_FIRST = 3

# What these conclude is a choice or a figure, which is no finding.
SEARCHES = ("diff", "fit", "measure_overlap", "speed_up", "trace_memory", "try_changes", "tune", "tune_chunks")

NEEDS_THE_CALL = "# Needs fn, args and kwargs: your function, and the arguments that it was checked with."
NEEDS_THE_NAMES = "# Needs your own model and tensors, under the names below."


def _cell(value: object, name: str = "") -> str:
    if value is None or value in ("", {}):
        return "–"
    if isinstance(value, dict):
        return ", ".join(f"{key}={item}" for key, item in value.items())
    if isinstance(value, list):
        return ", ".join(map(str, value))
    if isinstance(value, bool) or not isinstance(value, int | float):
        return str(value)
    if name.endswith("seconds"):
        return format_seconds(value)
    if name.endswith(("bytes", "memory")):
        return format_bytes(value)
    return f"{value:,.0f}" if isinstance(value, int) or abs(value) >= 1000 else f"{value:.3g}"


def _figure(result: Result) -> dict[str, Any] | None:
    # Imported here: a report's page is put together from figures that its notebook has drawn already.
    from kernelscope.report.figures.drawing import drawing_of, plot

    if not (drawing := drawing_of(result)):
        return None
    matrix = drawing.matrix(result) if drawing.matrix else None
    if matrix and len(matrix) > drawing.count_rows(result):  # the picture has only some of its rows
        return {"png": None, "caption": drawing.caption, "matrix": matrix}
    png = plot(replace(result, parts=[]))._repr_png_()
    picture = {"png": base64.b64encode(png).decode(), "has_more": drawing.has_more(result)}
    return {**picture, "caption": drawing.caption, "matrix": matrix}


def _gain(row: dict[str, Any]) -> str:
    return Ratio.of(row).against()


def anchor(result: Result) -> str:
    """Of its card. It is the same once the result has been saved and loaded."""
    words = [result.investigation, result.subject, result.summary, *(finding.summary for finding in result.findings)]
    return f"card-{hashlib.sha256(ascii(words).encode()).hexdigest()[:10]}"


def _home(result: Result, finding: Finding) -> Result | None:
    """The part that has it. Two parts may have equal findings, and in a loaded result none is the same object."""
    same = (part for part in result.parts if any(each is finding for each in part.findings))
    return next(same, None) or next((part for part in result.parts if finding in part.findings), None)


def _card_of(result: Result, finding: Finding) -> str:
    """The innermost that is shown."""
    part = _home(result, finding)
    if not part:
        return ""
    inner = _home(part, finding)
    return _card_of(part, finding) if inner and (inner.decided or inner.rows) else f"#{anchor(part)}"


def _subject_of(result: Result, finding: Finding) -> str:
    """Where a result has several subjects, the one that the finding is about."""
    part = _home(result, finding)
    if not part:
        return ""
    if len({each.subject for each in result.parts}) == 1:
        return _subject_of(part, finding)
    return "" if re.search(rf"(?<!\w){re.escape(part.subject)}(?!\w)", finding.summary) else part.subject


def _pasteable_repro(finding: Finding) -> str:
    """The atlas's repros build their own sample."""
    return str(finding.repro) if "operator" in finding.data else f"{NEEDS_THE_CALL}\n{finding.repro}"


def _pasteable_change(row: dict[str, Any]) -> str:
    imports = "import torch" + ("\nimport kernelscope as ks" if "ks." in row["line"] else "")
    return f"{NEEDS_THE_NAMES}\n{imports}\n{row['line']}"


@dataclass(frozen=True)
class Answer:
    """A pass or a search on the reader's function. `subject` and `inputs` are given if they tell it from the others."""

    result: Result
    card: Result
    subject: str
    inputs: str
    summary: str


def _answers(result: Result) -> list[Answer]:
    own, found = [part for part in result.parts if not part.details.get("story")], []
    for part in own:
        passes = [part] if part.details.get("verdict") == CORRECT else []
        searches = (leaf for leaf in part._leaves() if leaf.investigation in SEARCHES)
        # A search that has an error has that for its answer.
        found += [(part, each) for each in (*passes, *searches) if each.exit_status != EXIT_STATUS[WRONG]]
    subjects = {part.subject for part in own}
    inputs = {each.details["inputs"] for _, each in found if each.details.get("inputs")}
    answers = []
    for index, (part, each) in enumerate(found):
        is_said_below = any(WITH_ITSELF in later.summary for _, later in found[index + 1 :])
        answers.append(
            Answer(
                result=each,
                card=part,
                subject=part.subject if len(subjects) > 1 else "",
                inputs=each.details.get("inputs", "") if len(inputs) > 1 else "",
                summary=each.summary.replace(WITH_ITSELF, "") if is_said_below else each.summary,
            )
        )
    return answers


def _heading(result: Result) -> str:
    counts = tally(result.findings, decided=result.decided)
    if {leaf.investigation for leaf in result._leaves()} == {"diff"}:
        return f"New in run B: {counts}" if result.findings else result._leaves()[0].summary.partition(". ")[0]
    has_a_plan = result.ok and any(answer.result.details.get("code") for answer in _answers(result))
    return f"A plan, with {counts.lower()}" if has_a_plan else counts


def _tone(result: Result) -> str:
    own = (finding.severity for finding in result.findings if not finding.is_story)
    has_old_faults = any(
        row.get("status") in ("unchanged", "changed") and row.get("severity") for row in result._all_rows()
    )
    return next(own, "clear" if result.decided and not has_old_faults else "undecided")


_TEMPLATES = Environment(
    loader=PackageLoader(__package__),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters |= {"cell": _cell, "figure": _figure, "gain": _gain, "tone": _tone, "topic": topic}
_TEMPLATES.filters |= {"subject_of": _subject_of, "repro": _pasteable_repro, "change": _pasteable_change}
_TEMPLATES.filters |= {"time_shares": time_shares, "anchor": anchor, "card_of": _card_of}
_TEMPLATES.filters |= {"prose": prose, "terms": terms_in, "answers": _answers, "heading": _heading}
_TEMPLATES.tests |= {"alarm": is_an_alarm}
_TEMPLATES.globals |= {
    "tally": tally,
    "apply": APPLY,
    "with_itself": WITH_ITSELF,
    "max_rows": MAX_ROWS_SHOWN,
    "max_findings": MAX_FINDINGS_FIRST,
    "max_gaps": MAX_GAPS_FIRST,
}


def render(template: str, **values: Any) -> str:
    return _TEMPLATES.get_template(template).render(values)


def result_html(result: Result) -> str:
    return without_repeated_terms(render("result.html", result=result))
