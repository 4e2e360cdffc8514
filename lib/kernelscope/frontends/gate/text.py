"""A run of the gate as text for a terminal, and as Markdown for a pull request."""

import re
from collections.abc import Iterator
from textwrap import indent

from kernelscope.frontends.gate.accept_file import AcceptedFault, printable
from kernelscope.frontends.gate.outcomes import FAILED, NO_REASON, PASSED, UNDECIDED, GateRun, TargetOutcome, cause_of

MARKDOWN_SIGNATURE = "<!-- kernelscope -->"

# GitHub refuses a comment of more than 65,536 characters.
MAX_MARKDOWN_CHARACTERS = 60_000

MARKS = {PASSED: "✅", FAILED: "❌", UNDECIDED: "❔"}


def _failures(outcome: TargetOutcome, *, with_scripts: bool) -> Iterator[str]:
    for finding in outcome.failing:
        yield f"  {finding}"
        yield f"      {finding.advice}"
        if finding.script and with_scripts:
            yield "      This program shows it:"
            yield indent(finding.script.rstrip(), 10 * " ")
        if any(cause_of(known) == cause_of(finding) for known, _ in outcome.accepted):
            yield "      An accepted fault has the same cause. Either of the two may be the new one."
        yield "      To accept it, put this in the accept file:"
        yield indent(str(AcceptedFault(cause_of(finding), "...", outcome.target)), 10 * " ")


def details(outcome: TargetOutcome, *, with_scripts: bool = True) -> Iterator[str]:
    yield f"  examined: {outcome.result.examined}"
    yield from _failures(outcome, with_scripts=with_scripts)
    yield from (f"  not checked, so this cannot pass: {item}" for item in outcome.gaps)
    yield from (f"  accepted: {finding.cause} ({entry.reason})" for finding, entry in outcome.accepted)
    yield from (f"  {finding}\n      {finding.advice}" for finding in outcome.others)
    yield from (f"  untested: {item}" for item in outcome.result.untested if not item.essential)


def lines(outcome: TargetOutcome) -> list[str]:
    """The result's own first line would speak of faults that are accepted."""
    verdict = [each.summary for each in outcome.failing[:1]] if outcome.accepted else [outcome.result.headline]
    return [*verdict, *details(outcome), f"{outcome.target}: {outcome.summary}."]


def about_the_file(run: GateRun) -> Iterator[str]:
    if lines := [str(entry.lines[0]) for entry in run.file.entries if entry.reason.startswith(NO_REASON)]:
        yield f"no reason yet: replace the TODO in {run.file.path}, in the entry at line {', '.join(lines)}."
    for entry in run.unseen:
        what = f"{entry.cause} in {entry.target}" if entry.target else entry.cause
        place = f"{run.file.path}, line {entry.lines[0]}"
        if run.is_gone(entry):
            yield f"gone: {what} no longer occurs. Remove its entry ({place})."
        elif entry.target:
            yield f"not retested: {what} ({place}). Its check did not run in full, or another fault may hide it."
        else:
            yield f"not seen: {what} ({place}). Remove it, unless it is for a target that was not checked here."


def _ticks(text: str, least: int) -> str:
    return "`" * max([least, *(len(ticks) + 1 for ticks in re.findall("`+", text))])


def _span(text: str) -> str:
    """Inside code, no text becomes markup, a link or a mention."""
    return f"{_ticks(text, 1)} {printable(text)} {_ticks(text, 1)}"


def _block(text: str, language: str = "text") -> str:
    return f"{_ticks(text, 3)}{language}\n{text.rstrip()}\n{_ticks(text, 3)}"


def _section(outcome: TargetOutcome) -> str:
    blocks = [f"{MARKS[outcome.status]} {_span(outcome.target)}: {outcome.summary}."]
    text = _block("\n".join(line[2:] for line in "\n".join(details(outcome, with_scripts=False)).split("\n")))
    blocks.append(_folded("Details", text) if outcome.status == PASSED else text)
    scripts = [finding.script for finding in outcome.failing if finding.script]
    return "\n\n".join(blocks + [_folded("A program that shows it", _block(script, "python")) for script in scripts])


def _folded(title: str, content: str) -> str:
    return f"<details><summary>{title}</summary>\n\n{content}\n\n</details>"


def markdown(run: GateRun) -> str:
    """What fails comes first."""
    sections = [MARKDOWN_SIGNATURE, f"## kernelscope: {run.status}", run.summary]
    ordered = sorted(run.outcomes, key=lambda outcome: (FAILED, UNDECIDED, PASSED).index(outcome.status))
    waiting = [*map(_section, ordered), *map(_block, about_the_file(run))]
    while waiting and sum(map(len, sections)) + len(waiting[0]) < MAX_MARKDOWN_CHARACTERS:
        sections.append(waiting.pop(0))
    if waiting:
        sections.append(f"{len(waiting)} more did not fit here. The log has them all.")
    return "\n\n".join(sections) + "\n"
