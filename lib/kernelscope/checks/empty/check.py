"""The check of empty inputs: each dimension is set to 0 in turn, forward and then backward."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from kernelscope.call.subject import Subject
from kernelscope.checks.empty import findings
from kernelscope.checks.empty.exceptions import judge_exception
from kernelscope.checks.empty.script import first_wrong_shape
from kernelscope.checks.empty.shapes import judge_shapes
from kernelscope.checks.empty.values import judge_values
from kernelscope.checks.empty.variants import WORKS_ON_ONE, Emptied
from kernelscope.engine import failures
from kernelscope.engine.cause import Cause
from kernelscope.engine.checking import Checking
from kernelscope.engine.dimensions.finder import Dimensions, inputs, results
from kernelscope.engine.examination import Examination
from kernelscope.engine.observation import Observation
from kernelscope.engine.observe import can_mark_new_memory, forms
from kernelscope.engine.search import Group, Tried
from kernelscope.engine.trail import WATCHED_RUNS
from kernelscope.engine.variant import Variant
from kernelscope.engine.verdict import CONCLUSIVE, FAULTS, Verdict, not_judged, of_lost_probe, wording
from kernelscope.measure.devices import is_device_assertion
from kernelscope.results.finding import Finding
from kernelscope.results.ledger import Fault, Reason
from kernelscope.results.result import Result

# Judging values takes up to this many runs, some of them at twice the size.
VALUE_RUNS = 24


class EmptyCheck(Checking[Emptied]):
    """Set each dimension of the arguments to 0 in turn, forward and backward, and report what goes wrong.

    Arguments that share a dimension are emptied together, and a module's parameters are left alone. Code that works on
    one item, and raises or gives NaN on none, gets a warning. Dimensions left after `max_seconds`, by default 120, are
    untested.

    A function without tensor arguments has the tensors that it refers to emptied. An axis that accepts no other size is
    `fixed`, and an exception there is no finding. Nor is one on an image without height, width or channels.

    The errors are `wrong`, `raises` (an op accepts the input and then fails inside), `crash` and `hang`. For `wrong`,
    `data["fault"]` is `shape`, `dtype`, `missing`, `unwritten`, `nan` or `value`. Memory that an op leaves unwritten is
    found only on the CPU, under glibc. Any other exception is `refuses`, and NaN where there is no right answer is
    `undefined`. `data["dimensions"]` lists the dimensions that show it. The table has `names`, `dimension`, `size`,
    `shapes`, `backward`, `status`, `fault`, `where` and `detail`.

    >>> import torch, kernelscope as ks
    >>> result = ks.check_empty(lambda x: x.amax(0), (torch.randn(4, 5),))
    >>> [(finding.kind, finding.severity) for finding in result.findings], result.ok
    ([('refuses', 'warning')], True)
    """

    name, title, noun = "empty", "empty inputs", "empty input"
    needs_values = False

    def __init__(self, examination: Examination) -> None:
        # No two runs here have the same shapes, so there are no draws to replay.
        super().__init__(replace(examination, subject=examination.subject.knowing(replays=False)))
        self.sizes = Dimensions(self.subject, self.runner, Emptied())
        self.seen: dict[Emptied, Observation] = {}

    @staticmethod
    def why_not(subject: Subject) -> str:
        has_dimensions = any(operand.values.ndim and operand.values.numel() for operand in inputs(subject))
        return "" if has_dimensions else "no argument is a dense tensor with a dimension to empty."

    def is_common(self, variant: Emptied) -> bool:
        return bool(variant.dimension.other) and not variant.dimension.is_of_an_image(self.subject)

    def label(self, variant: Emptied) -> str:
        return f"{'the backward pass with ' if variant.backward else ''}{variant.dimension.words(self.subject)} empty"

    def is_reported(self, tried: Tried[Emptied]) -> bool:
        is_worth_a_word = tried.verdict.status == "refuses" or tried.verdict.why == WORKS_ON_ONE
        return tried.verdict.status in FAULTS or (
            is_worth_a_word and not tried.variant.dimension.is_of_an_image(self.subject)
        )

    def may_share_a_cause(self, group: Group[Emptied], tried: Tried[Emptied]) -> bool:
        return False

    def _refused_in_part(self, variant: Emptied, error: str) -> bool:
        """Emptying more dimensions beside a refused one adds nothing."""
        parts = (each.verdict for each in self.search.tried if set(each.variant.cut.axes) < set(variant.cut.axes))
        return any(part.status == "refuses" and wording(part.detail) == wording(error) for part in parts)

    def _of_a_run(self, variant: Emptied, seen: Observation) -> Verdict:
        dimension, backward = variant.dimension, variant.backward
        if seen.error:
            is_known = self._refused_in_part(variant, seen.error)
            verdict = Verdict("refuses", seen.error) if is_known else judge_exception(self.sizes, variant, seen.error)
            return replace(verdict, site=seen.error_site)
        has_values = any(math.prod(form.shape) for form in seen.forms.values())
        seen = replace(seen, forms=results(self.subject, seen))
        verdict = Verdict("ok") if backward else judge_shapes(self.sizes, dimension, seen)
        if verdict.status == "wrong" or not has_values:
            return verdict
        if not self.runner.run(partial(can_mark_new_memory, self.subject.device)).value:
            self.ledger.not_judged(
                "unwritten memory", Reason.UNSUPPORTED, "new memory can be marked only on CPU, under glibc."
            )
        # It makes calls on other inputs too, so a crash here says nothing of the empty one.
        probe = partial(judge_values, self.subject, self.sizes.usual, dimension, backward)
        outcome = self.runner.run(probe, runs=VALUE_RUNS, confirm=False)
        values = outcome.value or not_judged(
            Reason.RUN_FAILED, f"the run that checks its values failed: {outcome.message}"
        )
        return values if verdict.status == "ok" or values.status == "wrong" else verdict

    def _has_indices(self, variant: Emptied) -> bool:
        """They may point into what was emptied. The CPU then raises an exception, and a GPU's kernel asserts."""
        operands = self.subject.operands.values()
        return any(each.values.dtype in (torch.int32, torch.int64) and variant.of(each).numel() for each in operands)

    def verdict(self, variant: Emptied) -> Verdict:
        outcome = self.runner.run(partial(forms, self.subject, variant, variant.options))
        if outcome.value:
            self.seen[variant] = outcome.value
            verdict = self._of_a_run(variant, outcome.value)
        elif is_device_assertion(outcome.message) and self._has_indices(variant):
            verdict = Verdict("refuses", outcome.message)
        else:
            verdict = of_lost_probe(outcome)
        return replace(verdict, backward=variant.backward)

    def causes(self, tried: Tried[Emptied]) -> list[Cause]:
        subject, runner, variant, verdict = self.subject, self.runner, tried.variant, tried.verdict
        if verdict.status not in ("wrong", "undefined"):
            ending = verdict if variant in self.seen or verdict.status == "hang" else replace(verdict, status="crash")
            place = failures.where_it_ends(subject, runner, variant, ending, variant.options)
        elif verdict.why in ("nan", WORKS_ON_ONE):
            place = failures.first_nan(subject, runner, variant, variant.options)
        elif verdict.why == "shape" and not variant.backward:
            cause = runner.run(partial(first_wrong_shape, subject, variant), runs=3 * WATCHED_RUNS, confirm=False).value
            return [cause] if cause else []
        else:
            place = None
        return [Cause(place)] if place else []

    def _usual(self) -> Emptied:
        """Cut down if the call is slow and allows that, and with any `out=` left for it to resize."""
        usual = Emptied(smaller=self.dimensions.less_work())
        resizing = replace(usual, outs=frozenset(operand.path for operand in self.subject.with_role("out")))
        return resizing if self.sizes.run(resizing).forms == self.sizes.run(usual).forms else usual

    def explore(self) -> None:
        sizes = self.sizes
        sizes.usual = usual = self._usual()
        if not self.main_reference(usual):
            return
        dimensions = [each for size, axes in sizes.axes_by_size().items() for each in sizes.among(axes, size)]
        self.search.run(replace(usual.at(each.axes, 0), dimension=each) for each in dimensions)
        # A wrong forward pass spoils the backward pass too, and that is one cause.
        right = (
            each.variant for each in self.search.tried if each.verdict.status != "wrong" and each.variant in self.seen
        )
        if running := [variant for variant in right if self.seen[variant].forms and not self.seen[variant].error]:
            self.learn_gradients(usual)
            self.search.run(replace(each, backward=True) for each in running if self.subject.behavior.differentiated)

    def faults(self) -> list[Fault]:
        return findings.faults(self)

    def replayed(self, variant: Emptied, gradients: bool) -> Verdict:
        self.sizes.usual = self._usual()
        if variant.backward:
            self.learn_gradients(self.sizes.usual)
        return self.verdict(variant)

    def learn_gradients(self, variant: Variant) -> None:
        super().learn_gradients(variant)
        self.sizes.subject = self.subject

    def rows(self) -> list[dict[str, Any]]:
        return [findings.row(self.subject, tried) for tried in self.search.tried]

    @staticmethod
    def retests(result: Result, finding: Finding) -> bool:
        alike = [row for row in result.rows if row.get("dimension", "") == finding.data.get("dimension")]
        if not alike:
            return result.decided and not result.untested
        decided = [row for row in alike if row.get("status") in CONCLUSIVE]
        return any(row.get("backward") or not finding.data.get("backward") for row in decided)
