"""What came of running a call one other way."""

import math
import re
from dataclasses import dataclass, replace
from typing import Any, Literal

from kernelscope.call.sites import Site
from kernelscope.engine.observation import Observation
from kernelscope.engine.variant import Ref
from kernelscope.results.ledger import Reason
from kernelscope.worker.watching import Outcome

Status = Literal[
    "ok",
    "wrong",
    "imprecise",
    "overrun",
    "raises",
    "crash",
    "hang",
    "refuses",  # an exception by which torch or the call rightly rejects the input
    "undefined",  # NaN or infinity where no number would be right
    "fixed",  # the call takes one size only there
    "untested",
    "skipped",  # its values are no input for the call, or it has no right answer
]

OF_VALUES: tuple[Status, ...] = ("wrong", "imprecise")
ENDINGS: tuple[Status, ...] = ("raises", "crash", "hang")
NOT_JUDGED: tuple[Status, ...] = ("untested", "skipped", "fixed")
FAULTS: tuple[Status, ...] = (*OF_VALUES, *ENDINGS, "overrun")

# These show that an earlier fault is gone. An exception may hide one, but refusing the input is a way to mend it.
CONCLUSIVE: tuple[Status, ...] = ("ok", *OF_VALUES, "undefined", "refuses", "fixed")


@dataclass(frozen=True)
class Difference:
    """In whole numbers, `error` is the share that differ. In an overrun it is the count of elements written."""

    ref: Ref
    error: float
    scale: float = 1
    is_whole: bool = False
    is_update: bool = False  # the scale is that of the step that the call made
    # Each run's error against the arbiter, if that could tell them apart.
    reference_error: float | None = None
    variant_error: float | None = None
    sharing: str = ""  # the values agree, but it shares the memory of this in one run only
    how: str = ""  # in words, where a check knows more of an infinite error

    @property
    def share(self) -> float:
        return self.error / self.scale if self.scale else math.inf

    @property
    def blames_the_reference(self) -> bool:
        return (self.reference_error or 0) > (self.variant_error or 0)

    def __str__(self) -> str:
        if self.how:
            return self.how
        if self.sharing:
            return f"shares the memory of {self.sharing}"
        if not math.isfinite(self.error):
            return "has another shape or dtype, or NaN or infinity in other places"
        if self.is_whole:
            return f"differs in {percent(self.error)} of its elements"
        if not self.scale:
            return f"is off by {self.error:.2g} where it should be 0"
        return f"is off by {percent(self.share)} of {'its update' if self.is_update else 'its largest value'}"


@dataclass(frozen=True)
class Verdict:
    status: Status
    detail: str = ""
    differences: tuple[Difference, ...] = ()  # outputs, then gradients, then what was written
    backward: bool = False  # it failed in a backward pass of ours
    site: Site | None = None  # of an exception
    classes: tuple[str, ...] = ()  # the names of that exception's class and its bases
    shows_in_float64: bool = False
    arbiter: str = ""  # what the two runs were held against: float64, or eager torch
    why: str = ""  # the `Reason` for no judgement, or what is known of how a value came to be wrong
    evidence: Any = None  # what the check needs in order to explain it
    is_rounding: bool = False  # two runs that should give the same bits differ by no more than that
    is_intermittent: bool = False

    @property
    def first(self) -> Difference | None:
        """The difference that a finding speaks of."""
        return self.differences[0] if self.differences else None


def not_judged(reason: Reason, detail: str, differences: tuple[Difference, ...] = ()) -> Verdict:
    return Verdict("skipped" if reason is Reason.NOT_AN_INPUT else "untested", detail, differences, why=reason)


def described(verdict: Verdict, how: str) -> Verdict:
    """With these words for its first difference."""
    return replace(verdict, differences=(replace(verdict.differences[0], how=how), *verdict.differences[1:]))


def percent(share: float) -> str:
    return f"{float(f'{100 * share:.3g}' if share >= 0.1 else f'{100 * share:.2g}'):,g}%"


def wording(error: str) -> str:
    """An exception's first words without its numbers and shapes, which is what one cause has at every size."""
    return " ".join(re.sub(r"[^A-Za-z]+", " ", re.sub(r"[(\[].*?[)\]]", "", error)).split()[:8])


def of_lost_probe(outcome: Outcome[Any]) -> Verdict:
    if outcome.status in ("crashed", "timeout"):
        return Verdict("crash" if outcome.status == "crashed" else "hang", outcome.message)
    if outcome.status == "raised":
        return not_judged(Reason.RUN_FAILED, f"the run failed: {outcome.message}")
    memory = "ran out of memory: " if outcome.status == "memory" else ""
    return not_judged(Reason.RUN_FAILED, f"the call {memory}{outcome.message.rstrip('.')}.")


def of_failed_run(seen: Observation) -> Verdict | None:
    for ref, count in seen.stray_writes.items():
        return Verdict("overrun", differences=(Difference(ref, count),), backward=seen.backward)
    if seen.error:
        return Verdict("raises", seen.error, backward=seen.backward, site=seen.error_site, classes=seen.error_classes)
    return None
