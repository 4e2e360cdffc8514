"""What the map of the user's kernel shows, in words: the grains that are faulty, and those passed over."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from kernelscope.call.subject import Subject
from kernelscope.engine.verdict import Status, Verdict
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
    "wrong": "Do not use {grains}. Look at the last, shorter block, and at what two tasks both write.",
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


def findings_of(kernel: Kernel, sweep: Sweep, answers: Answers) -> list[Finding]:
    findings = []
    for cells in grouped((each.status, cell) for cell, each in answers.items() if each.status in ADVICE).values():
        answer, (size, grain), name = answers[cells[0]], cells[0], kernel.case.name
        example = f"With {kernel.argument}={grain}" + (f" at {kernel.case.size_name}={size}" if size else "")
        what = f"it {answer.words}" if answer.status == "crash" else answer.words
        if answer.status in ("wrong", "imprecise"):
            what += ", against the call as given on one thread"
        opening = {"crash": "A crash", "overrun": "A stray write"}.get(answer.status, f"{answer.status.title()} answer")
        has_repro = answer.shows_in_the_output or answer.status == "crash"
        findings.append(
            Finding(
                kind=answer.status,
                severity="warning" if answer.status == "imprecise" else "error",
                key=f"{answer.status}:{name}:{kernel.argument}",
                cause=f"grains:{answer.status}",
                summary=f"{opening} on {sweep.threads} threads: {_where(kernel, sweep, cells)}. {example}, {what}.",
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
    return [
        Untested(_where(kernel, sweep, cells), reasons.get(status, "{}").format(answers[cells[0]].words))
        for (status, _), cells in groups.items()
        if status not in ("ok", *ADVICE)
    ]


def summary_of(kernel: Kernel, threads: int, rows: Sequence[Row]) -> str:
    if not rows:
        return NO_THREADS
    timed = list(filter(was_timed, rows))
    faulty = sum(row["verdict"] in ADVICE for row in rows)
    untested = sum(row["verdict"] != "baseline" for row in rows) - len(timed) - faulty
    text = tally(timed, threads, kernel.case.size_name or "size") if timed else "No grain was timed."
    left_out = [plural(count, f"{kind} pair") for kind, count in (("faulty", faulty), ("untested", untested)) if count]
    return f"{text} Left out: {join_words(left_out)}." if left_out else text
