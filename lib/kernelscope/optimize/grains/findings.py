"""What the map of the user's kernel shows, in words: where the answers differ, and the grains passed over.

A difference from the call as given does not say which of the two is wrong, so it blames no grain.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from kernelscope.call.subject import Subject
from kernelscope.engine.verdict import OF_VALUES, Status, Verdict
from kernelscope.grouping import grouped
from kernelscope.optimize.grains.kernel import Kernel
from kernelscope.optimize.grains.rows import NO_THREADS, Row, tally, was_timed
from kernelscope.profile.scans.sweep import Size, Sweep
from kernelscope.quantities import join_words, plural
from kernelscope.results.finding import Finding, Untested


@dataclass(frozen=True)
class Answer:
    """A verdict, with its evidence in words."""

    status: Status
    words: str = ""
    shows_in_the_output: bool = False
    needs_threads: bool = False  # on one thread, this grain gives the answer of the call as given

    @staticmethod
    def of(verdict: Verdict, subject: Subject) -> "Answer":
        if not verdict.differences:
            return Answer(verdict.status, verdict.detail)
        first = verdict.differences[0]
        if verdict.status == "overrun":
            return Answer("overrun", f"it writes outside {first.ref.name(subject)}")
        words = f"{first.ref.name(subject)} {first} {verdict.detail}".rstrip()
        return Answer(verdict.status, words, first.ref.kind == "output" and not verdict.detail)


Cell = tuple[Size, int]  # a size and a grain
Answers = dict[Cell, Answer]

# A kernel may well refuse a grain that we chose, or be very slow with it, so neither of those is a finding.
ADVICE = {
    "wrong": "Either answer may be the wrong one, that of the call as given too: compare both with a version that has "
    "no blocks. Look at the last, shorter block, and at what two tasks both write.",
    "imprecise": "Look at how partial sums are added up, and add them in a wider dtype.",
    "overrun": "Do not use {grains}. Look at where the last, shorter block ends.",
    "crash": "Do not use {grains}. Look at buffers and loop bounds that depend on it.",
}

REPRO = """\
import torch
before = torch.get_num_threads()
torch.set_num_threads(1)
expected = fn(*args, **kwargs)
torch.set_num_threads({threads})
actual = fn({arguments})
torch.set_num_threads(before)
torch.testing.assert_close(actual, expected)"""


def _named(kernel: Kernel, grains: Iterable[int]) -> str:
    return f"{kernel.argument}={join_words([str(grain) for grain in sorted(set(grains))])}"


def _where(kernel: Kernel, sweep: Sweep, cells: Sequence[Cell]) -> str:
    """`grain=1 and 4 at sizes 8 to 64`, for each set of sizes."""
    sizes_of = grouped((grain, size) for size, grain in sorted(cells, key=lambda cell: cell[1]))
    grains_at = grouped((sweep.describe(sizes), grain) for grain, sizes in sizes_of.items())
    return "; ".join(f"{_named(kernel, grains)} at {sizes}" for sizes, grains in grains_at.items())


def _repro(kernel: Kernel, sweep: Sweep, cell: Cell) -> str:
    (size, grain), position = cell, kernel.position
    arguments = f"*args, **(kwargs | {{{kernel.argument!r}: {grain}}})"
    if position is not None:
        arguments = f"*args[:{position}], {grain}, *args[{position + 1}:], **kwargs"
    return sweep.repro_note(size) + REPRO.format(threads=sweep.threads, arguments=arguments)


def _what_happened(kernel: Kernel, sweep: Sweep, cells: Sequence[Cell], first: Answer) -> str:
    (size, grain), where = cells[0], _where(kernel, sweep, cells)
    example = f"With {kernel.argument}={grain}" + (f" at {kernel.case.size_name}={size}" if size else "")
    if first.status not in OF_VALUES:
        opening, what = ("A crash", f"it {first.words}") if first.status == "crash" else ("A stray write", first.words)
        return f"{opening} on {sweep.threads} threads: {where}. {example}, {what}."
    what = "answer" if first.status == "wrong" else "rounding error"
    cause = "the number of threads" if first.needs_threads else kernel.argument
    only = f" on {sweep.threads} threads, and not on one" if first.needs_threads else ""
    return (
        f"The {what} depends on {cause}. These differ from the call as given on one thread: {where}. "
        f"{example}, {first.words}{only}."
    )


def findings_of(kernel: Kernel, sweep: Sweep, answers: Answers) -> list[Finding]:
    findings = []
    for cells in grouped((each.status, cell) for cell, each in answers.items() if each.status in ADVICE).values():
        cells.sort(key=lambda cell: answers[cell].needs_threads)
        answer, name = answers[cells[0]], kernel.case.name
        has_repro = answer.shows_in_the_output or answer.status == "crash"
        findings.append(
            Finding(
                kind=answer.status,
                severity="warning" if answer.status == "imprecise" else "error",
                key=f"{answer.status}:{name}:{kernel.argument}",
                cause=f"grains:{answer.status}",
                summary=_what_happened(kernel, sweep, cells, answer),
                advice=ADVICE[answer.status].format(grains=_named(kernel, (grain for _, grain in cells))),
                data={"cells": [{"size": size, "grain": grain} for size, grain in cells]},
                repro=_repro(kernel, sweep, cells[0]) if has_repro else None,
            )
        )
    return findings


def untested_of(kernel: Kernel, sweep: Sweep, answers: Answers) -> list[Untested]:
    reasons = {"raises": "it raised {}", "hang": "it {}.", "untested": "its answer was not checked: {}"}
    # An exception's text often quotes the grain, so those are told apart by their type alone.
    groups = grouped(((answer.status, answer.words.partition(":")[0]), cell) for cell, answer in answers.items())
    untested = [
        Untested(_where(kernel, sweep, cells), reasons.get(status, "{}").format(answers[cells[0]].words))
        for (status, _), cells in groups.items()
        if status not in ("ok", *ADVICE)
    ]
    judged = [cell for cell, answer in answers.items() if answer.status in ("ok", *ADVICE)]
    split = [(size, grain) for size, grain in judged if size and size > grain > 1]
    if even := {grain for _, grain in split} - {grain for size, grain in split if size % grain}:
        reason = "each larger size that was judged is a multiple of the grain. Add a size that is not."
        untested.append(Untested(f"a last, shorter block with {_named(kernel, even)}", reason))
    return untested


def summary_of(kernel: Kernel, threads: int, answers: Answers, rows: Sequence[Row]) -> str:
    if not answers:
        return NO_THREADS
    statuses, size_name = [answer.status for answer in answers.values()], kernel.case.size_name or "size"
    pairs = f"{plural(len(statuses), 'pair')} of grain and {size_name}"
    text = f"{statuses.count('ok')} of {pairs} gave the answer of the call as given."
    if differing := sum(status in OF_VALUES for status in statuses):
        text = f"The answers differ in {differing} of {pairs}, so no grain is recommended."
    return f"{text} {tally(list(filter(was_timed, rows)), threads, size_name)}"
