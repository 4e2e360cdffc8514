"""Empties every dimension in turn, forward and then backward."""

import math
from dataclasses import dataclass, field, replace
from functools import partial

import torch

from kernelscope.checks.empty.dimensions import Dimension, axes_by_size, dimensions
from kernelscope.checks.empty.exceptions import judge_exception
from kernelscope.checks.empty.script import first_wrong_shape
from kernelscope.checks.empty.shapes import judge_shapes
from kernelscope.checks.empty.sizes import BACKWARD, FORWARD, Resized, Sizes, results
from kernelscope.checks.empty.values import can_see_unwritten, judge_values
from kernelscope.checks.empty.verdict import EmptyVerdict
from kernelscope.engine import cuts, narrowing
from kernelscope.engine.gradients import with_gradients
from kernelscope.engine.observation import Observation
from kernelscope.engine.observe import forms
from kernelscope.engine.trail import WATCHED_RUNS
from kernelscope.engine.verdict import Verdict, of_lost_probe, wording
from kernelscope.measure.devices import is_device_assertion
from kernelscope.process.runner import OutOfTime
from kernelscope.results.finding import Untested

# Judging values takes up to this many runs, some of them at twice the size.
VALUE_RUNS = 24

# For the estimate of what an axis that was not reached would need.
RUNS_PER_AXIS = 10


@dataclass(frozen=True)
class Emptied:
    dimension: Dimension
    backward: bool
    verdict: EmptyVerdict
    seen: Observation = field(default_factory=Observation)


@dataclass
class EmptySearch:
    sizes: Sizes
    tried: list[Emptied] = field(default_factory=list)
    untested: list[Untested] = field(default_factory=list)
    saw_values: bool = False
    seconds_needed: float = 0

    def _refused_in_part(self, dimension: Dimension, error: str) -> bool:
        """Emptying more dimensions beside a refused one adds nothing."""
        parts = (tried.verdict for tried in self.tried if set(tried.dimension.axes) < set(dimension.axes))
        return any(part.status == "refuses" and wording(part.detail) == wording(error) for part in parts)

    def _judge(self, dimension: Dimension, backward: bool, seen: Observation) -> EmptyVerdict:
        sizes = self.sizes
        if seen.error:
            if self._refused_in_part(dimension, seen.error):
                return EmptyVerdict("refuses", seen.error)
            return judge_exception(sizes, dimension, seen.error, backward)
        has_values = any(math.prod(form.shape) for form in seen.forms.values())
        seen = replace(seen, forms=results(sizes.subject, seen))
        verdict = EmptyVerdict("ok") if backward else judge_shapes(sizes, dimension, seen)
        if verdict.status == "wrong" or not has_values:
            return verdict
        self.saw_values = True
        # It makes calls on other inputs too, so a crash here says nothing of the empty one.
        probe = partial(judge_values, sizes.subject, sizes.usual, dimension, backward)
        outcome = sizes.runner.run(probe, runs=VALUE_RUNS, confirm=False)
        values = outcome.value or EmptyVerdict("untested", f"the run that checks its values failed: {outcome.message}")
        return values if verdict.status == "ok" or values.status == "wrong" else verdict

    def _has_indices(self, empty: Resized) -> bool:
        """They may point into what was emptied. The CPU then raises an exception, and a GPU's kernel asserts."""
        operands = self.sizes.subject.operands.values()
        return any(each.values.dtype in (torch.int32, torch.int64) and empty.of(each).numel() for each in operands)

    def _try(self, dimension: Dimension, backward: bool) -> None:
        subject, runner = self.sizes.subject, self.sizes.runner
        empty, options = self.sizes.usual.at(dimension.axes, 0), BACKWARD if backward else FORWARD
        outcome = runner.run(partial(forms, subject, empty, options))
        seen = outcome.value or Observation()
        if outcome.value:
            verdict = self._judge(dimension, backward, seen)
            ending = Verdict("raises", backward=seen.backward, site=seen.error_site)
        else:
            ending = of_lost_probe(outcome)
            verdict = EmptyVerdict(ending.status if ending.status in ("crash", "hang") else "untested", ending.detail)
            if is_device_assertion(outcome.message) and self._has_indices(empty):
                verdict = EmptyVerdict("refuses", outcome.message)
        self.tried.append(Emptied(dimension, backward, verdict, seen))
        is_reported = not dimension.is_of_an_image(subject)
        if verdict.status in ("raises", "crash", "hang") or (verdict.status == "refuses" and is_reported):
            place = narrowing.where_it_ends(subject, runner, empty, ending, options)
        elif verdict.fault == "nan" or (verdict.works_on_one and is_reported):
            place = narrowing.first_nan(subject, runner, empty, options)
        elif verdict.fault == "shape" and not backward:
            probe = partial(first_wrong_shape, subject, empty, dimension.size)
            place, shape = runner.run(probe, runs=3 * WATCHED_RUNS, confirm=False).value or (None, None)
            verdict = replace(verdict, op_shape=shape)
        else:
            return
        self.tried[-1] = replace(self.tried[-1], verdict=replace(verdict, place=place))

    def _usual(self) -> Resized:
        """Cut down if the call is slow and allows that, and with any `out=` left for it to resize."""
        sizes, subject = self.sizes, self.sizes.subject
        smaller = (Resized(cut=cut) for cut in cuts.to_less_work(subject))
        usual = next((variant for variant in smaller if not sizes.run(variant).error), Resized())
        resizing = replace(usual, outs=frozenset(operand.path for operand in subject.with_role("out")))
        return resizing if sizes.run(resizing).forms == sizes.run(usual).forms else usual

    def _running(self) -> list[Dimension]:
        """A wrong forward pass spoils the backward pass too, and that is one cause."""
        forward = (tried for tried in self.tried if not tried.backward and tried.verdict.status != "wrong")
        return [tried.dimension for tried in forward if tried.seen.forms and not tried.seen.error]

    def _search(self) -> None:
        sizes = self.sizes
        sizes.usual = self._usual()
        if sizes.given.error:
            reason = f"the call does not run on copies of its tensors: {sizes.given.error}"
            self.untested.append(Untested("empty inputs", reason, essential=True))
            return
        for size, axes in axes_by_size(sizes).items():
            for dimension in dimensions(sizes, axes, size):
                self._try(dimension, backward=False)
        if running := self._running():
            sizes.subject, untested = with_gradients(sizes.subject, sizes.runner, sizes.usual)
            self.untested += untested
            for dimension in running if sizes.subject.habits.differentiated else ():
                self._try(dimension, backward=True)

    def _note_left_over(self) -> None:
        subject, runner = self.sizes.subject, self.sizes.runner
        covered = {axis for tried in self.tried for axis in tried.dimension.axes}
        axes = [axis for group in axes_by_size(self.sizes).values() for axis in group if axis not in covered]
        differentiated = [tried.dimension for tried in self.tried if tried.backward]
        forward_only = [dimension for dimension in self._running() if dimension not in differentiated]
        self.seconds_needed = RUNS_PER_AXIS * (1 + len(axes) + len(forward_only)) * (runner.run_seconds + 0.02)
        reason = runner.allowance.shortfall(self.seconds_needed)
        if axes:
            essential = not all(Dimension((axis,), 0).is_of_an_image(subject) for axis in axes)
            self.untested.append(Untested(f"{Dimension(tuple(axes), 0).words(subject)} empty", reason, essential))
        for dimension in forward_only:
            essential = not dimension.is_of_an_image(subject)
            self.untested.append(
                Untested(f"the backward pass with {dimension.words(subject)} empty", reason, essential)
            )
        if not axes and not forward_only:
            self.untested.append(Untested("dimensions emptied together", reason))

    def run(self) -> None:
        try:
            self._search()
        except OutOfTime:
            self._note_left_over()
        subject = self.sizes.subject
        for tried in self.tried:
            if tried.verdict.status == "untested":
                what = f"{'the backward pass with ' if tried.backward else ''}{tried.dimension.words(subject)} empty"
                is_common = bool(tried.dimension.other) and not tried.dimension.is_of_an_image(subject)
                self.untested.append(Untested(what, tried.verdict.detail, essential=is_common))
        if self.saw_values and not can_see_unwritten(subject.device):
            self.untested.append(Untested("unwritten memory", "new memory can be marked only on CPU, under glibc."))
