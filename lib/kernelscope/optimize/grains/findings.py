"""What the map of the user's kernel shows, in words: the grains that are faulty, and those passed over."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass

from kernelscope.call.subject import Subject
from kernelscope.engine.verdict import Status, Verdict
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


def _grouped(answers: Answers, key: Callable[[Answer], Hashable]) -> Iterator[tuple[Answer, list[Cell]]]:
    """Each group's first answer, with its cells."""
    groups: dict[Hashable, list[Cell]] = {}
    for cell, answer in answers.items():
        groups.setdefault(key(answer), []).append(cell)
    return ((answers[cells[0]], cells) for cells in groups.values())


def _named(kernel: Kernel, cells: Sequence[Cell]) -> str:
    return f"{kernel.argument}={join_words([str(grain) for grain in sorted({grain for _, grain in cells})])}"


def _where(kernel: Kernel, sweep: Sweep, cells: Sequence[Cell]) -> str:
    """`grain=1 and 4 at sizes 8 to 64`, for each set of sizes."""
    grains_at: dict[str, list[Cell]] = {}
    for grain in sorted({grain for _, grain in cells}):
        own = [cell for cell in cells if cell[1] == grain]
        grains_at.setdefault(sweep.describe(size for size, _ in own), []).extend(own)
    return "; ".join(f"{_named(kernel, own)} at {sizes}" for sizes, own in grains_at.items())


def _repro(kernel: Kernel, sweep: Sweep, cell: Cell) -> str:
    (size, grain), position = cell, kernel.position
    arguments = f"*args, **(kwargs | {{{kernel.argument!r}: {grain}}})"
    if position is not None:
        arguments = f"*args[:{position}], {grain}, *args[{position + 1}:], **kwargs"
    return sweep.repro_note(size) + REPRO.format(threads=sweep.threads, arguments=arguments)


def findings_of(kernel: Kernel, sweep: Sweep, answers: Answers) -> list[Finding]:
    findings = []
    for answer, cells in _grouped(answers, lambda answer: answer.status):
        if answer.status not in ADVICE:
            continue
        (size, grain), name = cells[0], kernel.case.name
        example = f"With {kernel.argument}={grain}" + (f" at {kernel.case.size_name}={size}" if size else "")
        what = f"it {answer.words}" if answer.status == "crash" else answer.words
        if answer.status in ("wrong", "imprecise"):
            what += ", against the call as given on one thread"
        opening = {"crash": "A crash", "overrun": "A stray write"}.get(answer.status, f"{answer.status.title()} answer")
        findings.append(
            Finding(
                kind=answer.status,
                severity="warning" if answer.status == "imprecise" else "error",
                key=f"{answer.status}:{name}:{kernel.argument}",
                cause=f"grains:{answer.status}",
                summary=f"{opening} on {sweep.threads} threads: {_where(kernel, sweep, cells)}. {example}, {what}.",
                advice=ADVICE[answer.status].format(grains=_named(kernel, cells)),
                data={"cells": [{"size": size, "grain": grain} for size, grain in cells]},
                repro=_repro(kernel, sweep, cells[0])
                if answer.shows_in_the_output or answer.status == "crash"
                else None,
            )
        )
    return findings


def untested_of(kernel: Kernel, sweep: Sweep, answers: Answers) -> list[Untested]:
    reasons = {"raises": "it raised {}", "hang": "it {}.", "untested": "its answer was not checked: {}"}
    # An exception's text often quotes the grain, so those are told apart by their type alone.
    groups = _grouped(answers, lambda answer: (answer.status, answer.words.partition(":")[0]))
    return [
        Untested(_where(kernel, sweep, cells), reasons.get(answer.status, "{}").format(answer.words))
        for answer, cells in groups
        if answer.status not in ("ok", *ADVICE)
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
