"""Empties every dimension in turn. This runs in a host process that has made the user's call once."""

import math
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TypeVar

from kernelscope.measure import child
from kernelscope.measure.isolation import Outcome
from kernelscope.probes.empty.dimensions import Dimension, axes_by_size, dimensions
from kernelscope.probes.empty.exceptions import judge_exception
from kernelscope.probes.empty.runner import OutOfTime, Runner
from kernelscope.probes.empty.shapes import judge_shapes
from kernelscope.probes.empty.trial import Axis, Seen, differentiable, forms_at
from kernelscope.probes.empty.values import can_see_unwritten, judge_values
from kernelscope.probes.empty.verdict import Verdict, wording
from kernelscope.quantities import format_seconds
from kernelscope.results.finding import Untested

# Judging values takes up to this many runs, some of them at twice the size.
VALUE_RUNS = 12

T = TypeVar("T")


@dataclass(frozen=True)
class Tried:
    dimension: Dimension
    backward: bool
    verdict: Verdict
    seen: Seen = field(default_factory=Seen)


def _failed(outcome: Outcome[T]) -> Verdict:
    if outcome.status in ("crashed", "timeout"):
        return Verdict("crash" if outcome.status == "crashed" else "hang", outcome.message)
    return Verdict("untested", f"the probe failed: {outcome.message}")


@dataclass
class Search:
    runner: Runner
    max_seconds: float
    tried: list[Tried] = field(default_factory=list)
    untested: list[Untested] = field(default_factory=list)
    saw_values: bool = False

    def _refused_in_part(self, dimension: Dimension, error: str) -> bool:
        """Emptying more dimensions beside a refused one may leave fake tensors nothing to object to."""
        parts = (tried.verdict for tried in self.tried if set(tried.dimension.axes) < set(dimension.axes))
        return any(part.status == "refuses" and wording(part.detail) == wording(error) for part in parts)

    def _try(self, dimension: Dimension, backward: bool) -> Tried:
        runner = self.runner
        outcome = runner.twice(partial(forms_at, runner.subject, dimension.axes, 0, backward))
        if not (seen := outcome.value):
            return Tried(dimension, backward, _failed(outcome))
        if seen.error and self._refused_in_part(dimension, seen.error):
            return Tried(dimension, backward, Verdict("refuses", seen.error))
        if seen.error:
            return Tried(dimension, backward, judge_exception(runner, dimension, seen.error, backward))
        verdict = Verdict("ok") if backward else judge_shapes(runner, dimension, seen)
        if verdict.status != "wrong" and any(math.prod(form.shape) for form in seen.forms.values()):
            self.saw_values = True
            # It makes calls on other inputs too, so a crash here says nothing of the empty one.
            judged = runner.once(partial(judge_values, runner.subject, dimension, backward), VALUE_RUNS, patient=True)
            values = judged.value or Verdict("untested", f"the probe of its values {judged.message}")
            if values.status == "raises":
                values = Verdict("untested", f"it raised in one run out of two: {values.detail}")
            verdict = values if verdict.status == "ok" or values.status == "wrong" else verdict
        return Tried(dimension, backward, verdict, seen)

    def _forward(self) -> None:
        sizes = axes_by_size(self.runner.subject)
        for done, (size, axes) in enumerate(sizes.items()):
            child.report_progress(done / len(sizes) / 2)
            for dimension in dimensions(self.runner, axes, size):
                self.tried.append(self._try(dimension, backward=False))

    def _running(self) -> list[Dimension]:
        """A wrong forward pass spoils the backward pass too, and that is one cause."""
        return [t.dimension for t in self.tried if not t.backward and t.seen.forms and t.verdict.status != "wrong"]

    def _backward(self) -> None:
        if not (running := self._running()):
            return
        subject = self.runner.subject
        outcome = self.runner.twice(partial(differentiable, subject), len(subject.arguments) + 3)
        names, seen = outcome.value or ((), Seen(error=outcome.message))
        if error := seen.error:
            self.untested.append(Untested("gradients", f"with gradients asked for, the given sizes fail too: {error}"))
        self.runner.subject = replace(subject, differentiated=names, sources=tuple(seen.sources))
        for done, dimension in enumerate(running if names else []):
            child.report_progress((1 + done / len(running)) / 2)
            self.tried.append(self._try(dimension, backward=True))

    def _left_over(self) -> list[str]:
        covered = {axis for tried in self.tried for axis in tried.dimension.axes}
        sizes = axes_by_size(self.runner.subject)
        axes: list[Axis] = [axis for group in sizes.values() for axis in group if axis not in covered]
        differentiated = [tried.dimension for tried in self.tried if tried.backward]
        left = [f"the backward pass with {d} empty" for d in self._running() if d not in differentiated]
        return [str(Dimension(tuple(axes), 0))] * bool(axes) + left or ["dimensions emptied together"]

    def run(self) -> None:
        try:
            self._forward()
            self._backward()
        except OutOfTime:
            reason = f"beyond max_seconds, {format_seconds(self.max_seconds)}."
            self.untested += [Untested(what, reason) for what in self._left_over()]
        devices = {slot.values.device for slot in self.runner.subject.slots}
        if self.saw_values and not all(map(can_see_unwritten, devices)):
            self.untested.append(Untested("unwritten memory", "new memory can be marked only on CPU, under glibc."))
