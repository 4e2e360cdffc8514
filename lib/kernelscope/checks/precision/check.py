"""The check of half precision: float16 and bfloat16, cast and under autocast, against float32."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from operator import itemgetter
from typing import Any

import torch
from torch import nn

from kernelscope.calls.operands import Operand
from kernelscope.calls.subject import Subject
from kernelscope.checks.precision import mishaps
from kernelscope.checks.precision.judge import HalfJudge
from kernelscope.checks.precision.mishaps import Mishap
from kernelscope.checks.precision.ranges import ranges
from kernelscope.checks.precision.variants import HALVES, Precision, dtype_name
from kernelscope.engine import cuts
from kernelscope.engine.checking import Checking
from kernelscope.engine.examination import Examination
from kernelscope.engine.findings import finding_of, what_happens
from kernelscope.engine.gradients import with_gradients
from kernelscope.engine.judge import GROSS
from kernelscope.engine.narrowing import Origins
from kernelscope.engine.observe import Options, forms
from kernelscope.engine.scripts.shrinking import Script, script_for
from kernelscope.engine.scripts.text import Harness
from kernelscope.engine.search import Fault, Tried
from kernelscope.engine.trail import WATCHED_RUNS, Place
from kernelscope.engine.verdict import OF_VALUES, Verdict, percent, wording
from kernelscope.process.runner import OutOfTime
from kernelscope.quantities import join_words, some
from kernelscope.results.finding import Finding, Untested
from kernelscope.results.result import Result

INVESTIGATION = "check_precision"

# Rounding that moves the output by this share of its largest value can change a prediction.
LARGE_ROUNDING = 0.1

# A CPU without instructions for a dtype takes this many times as long as in float32, and that is no hang.
SLOWDOWN = 10

MAX_KEEPING_TRIES = 6
LOSS_SCALES = {"underflow": 2.0**12, "overflow": 2.0**-12}

# torch's words for a Python number that the dtype cannot hold, as in masked_fill(mask, -1e9).
SCALAR_OVERFLOW = "without overflow"

TOO_SLOW = "this machine's kernels for that dtype are too slow to wait for."


def why_not(subject: Subject) -> str:
    is_float = any(operand.values.is_floating_point() for operand in subject.operands.values())
    computes_in_floats = subject.habits.eps > torch.finfo(torch.float64).eps
    return "" if is_float or computes_in_floats else "it computes with no floats."


def _given_dtype(subject: Subject) -> torch.dtype | None:
    return next((dtype for dtype in HALVES if torch.finfo(dtype).eps == subject.habits.eps), None)


def _is_a_mask(operand: Operand) -> bool:
    """Or a label, or a position. Nobody asks for its gradient, which may well overflow."""
    values = operand.values
    return not (operand.requires_grad or values.is_complex()) and bool((values == values.round()).all())


class _Check(Checking[Precision]):
    investigation, title, noun = INVESTIGATION, "half precision", "half-precision variant"
    usual_runs = 40 * SLOWDOWN

    def __init__(self, examination: Examination, dtypes: Sequence[torch.dtype]) -> None:
        self.half_judge = HalfJudge(examination.subject, replace(examination.runner))
        super().__init__(examination, self.half_judge)
        self.search.may_share_a_cause = lambda one, other: False
        self.dtypes, self.given = dtypes, _given_dtype(examination.subject)
        self.ranges: list[dict[str, Any]] = []

    def is_common(self, variant: Precision) -> bool:
        """A dtype is judged if one way of running in it is. Much code cannot be cast at all."""
        is_judged = any(
            tried.variant.dtype == variant.dtype and tried.verdict.status != "untested" for tried in self.search.tried
        )
        return variant in self.search.left or not is_judged

    def verdict(self, variant: Precision) -> Verdict:
        verdict = self.judge.verdict(variant)
        if verdict.status == "raises" and variant.uncast:  # tensors that .half() would not reach
            everything = self.judge.verdict(replace(variant, uncast=frozenset()))
            if everything.status != "raises":
                self.half_judge.causes[variant] = self.half_judge.causes.get(replace(variant, uncast=frozenset()))
                return everything
        if verdict.status == "hang":
            return Verdict("untested", TOO_SLOW)
        if verdict.status == "raises" and SCALAR_OVERFLOW not in verdict.detail:
            where = f" {verdict.site.place}" if verdict.site and verdict.site.module else ""
            phase = " in the backward pass" if verdict.backward else ""
            return Verdict("untested", f"it cannot run in this precision. It raises{phase}{where}: {verdict.detail}")
        return verdict

    def origins(self, tried: Tried[Precision]) -> Origins:
        if tried.verdict.status not in OF_VALUES:
            return super().origins(tried)
        cause = self.half_judge.causes.get(tried.variant)
        return Origins(cause.place if isinstance(cause, Mishap) else cause)

    def _runs(self, variant: Precision) -> bool:
        seen = self.runner.run(partial(forms, self.subject, variant, Options(backward=False))).value
        return seen is not None and not seen.error

    def _plan(self, usual: Precision) -> Iterator[Precision]:
        subject = self.subject
        if self.given:
            yield replace(usual, way="as given", dtype=self.given)
        step_counts = (each for each in subject.with_role("state") if not each.values.ndim)
        uncast = frozenset(operand.path for operand in (*step_counts, *subject.with_role("captured")))
        # People train with autocast. An optimizer on float16 weights is known to fail, and is tried only on request.
        is_cast = self.examination.by_name or not subject.habits.accumulates
        for dtype in sorted(set(self.dtypes) - {self.given}, key=str):
            if not self.given:
                yield replace(usual, way="autocast", dtype=dtype)
            if is_cast:
                yield replace(usual, way="cast", dtype=dtype, uncast=uncast)

    def explore(self) -> None:
        usual = Precision(is_given_in_half=bool(self.given))
        usual = next(filter(self._runs, (replace(usual, cut=cut) for cut in cuts.to_less_work(self.subject))), usual)
        if usual.cut.paths:
            self.untested.append(Untested("half precision at full size", "the inputs were cut down to save time."))
        subject, untested = with_gradients(self.subject, self.runner, usual)
        wanted = (path for path in subject.habits.differentiated if not _is_a_mask(subject.operands[path]))
        self.judge.subject = subject.knowing(differentiated=tuple(wanted))
        self.untested += untested
        if not self.main_reference(usual):
            return
        self.runner.run_seconds *= SLOWDOWN
        self.search.run(self._plan(usual))
        with suppress(OutOfTime):
            if self.examination.by_name:
                self.ranges = self.runner.run(partial(ranges, self.subject, usual), runs=WATCHED_RUNS).value or []

    def _next_to_keep(self, kept: tuple[str, ...], culprit: str) -> tuple[str, ...]:
        """The culprit, or its parent if keeping it has not helped. A second of one class brings all of that class."""
        modules = {node.name: node.value for node in self.subject.reached.of_type(nn.Module)}
        if holder := next((name for name in kept if f"{culprit}.".startswith(f"{name}.")), None):
            parents = [
                name for name in modules if holder.startswith(f"{name}.") and "forward" in vars(type(modules[name]))
            ]
            new = [max(parents, key=len)] if parents else []
        elif any(type(modules[name]) is type(modules[culprit]) for name in kept):
            new = [name for name, module in modules.items() if type(module) is type(modules[culprit])]
        else:
            new = [culprit]
        is_everything = any(all(f"{other}.".startswith(f"{name}.") for other in modules) for name in new)
        rest = [name for name in kept if not f"{name}.".startswith(tuple(f"{each}." for each in new))]
        return () if is_everything or not new else (*rest, *new)

    def _modules_to_keep(self, variant: Precision, place: Place | None) -> tuple[str, ...]:
        kept: tuple[str, ...] = ()
        for _ in range(MAX_KEEPING_TRIES):
            if not (place and place.site.module and (kept := self._next_to_keep(kept, place.site.module))):
                break
            remedied = variant.keeping(self.subject, kept)
            if self.passes(remedied):
                return kept
            cause = self.half_judge.causes.get(remedied)
            place = (cause.place if isinstance(cause, Mishap) else cause) or place
        return ()

    def _remedy(self, variant: Precision, place: Place | None, why: str) -> tuple[str, dict[str, Any]]:
        can_scale = place and place.backward and why in LOSS_SCALES and not self.subject.habits.accumulates
        if can_scale and self.passes(replace(variant, loss_scale=LOSS_SCALES[why])):
            scale = LOSS_SCALES[why]
            return f"Multiply the loss by {scale:g} before backward, as GradScaler would.", {"loss_scale": scale}
        if kept := self._modules_to_keep(variant, place):
            how = (
                "cast its weights and inputs to float32, and turn autocast off"
                if variant.way != "cast"
                else "cast its inputs up, and its result back"
            )
            return f"Keep {some(kept, 'module')} in float32: {how}.", {"keep_in_float32": list(kept)}
        line = place and variant.way == "autocast" and (place.site.source or place.site.library)
        if place and line and self.passes(replace(variant, kept_line=place.site)):
            autocast = f"torch.autocast('{self.subject.device.type}', enabled=False)"
            return f"Put that line ({line}) under `with {autocast}`.", {"keep_in_float32": [line]}
        passed = [tried.variant for tried in self.search.tried if tried.verdict.status == "ok"]
        if passed := [other for other in passed if self.judge.output_errors[other] < GROSS]:
            best = min(passed, key=lambda other: (other.way != variant.way, other.dtype != variant.dtype))
            return f"Run it {best.name} instead, which gave the right answer.", {"instead": best.name}
        return "Keep this call in float32, with autocast off.", {"instead": "float32"}

    def _script(self, tried: Tried[Precision], place: Place | None) -> Script:
        variant, verdict = tried.variant, tried.verdict
        cause = self.half_judge.causes.get(variant)
        if not place or not place.site.op or (verdict.status in OF_VALUES and not isinstance(cause, Mishap)):
            return Script(why_not="the fault could not be traced to a single op")
        weights = [operand.values.dtype for operand in self.subject.operands.values()]
        if variant.way == "autocast" or (variant.way == "as given" and variant.dtype not in weights):
            run = f"run(torch.autocast('{self.subject.device.type}', {variant.dtype})(f), inputs())"
        else:
            run = f"run(f, [t.to({variant.dtype}) if t.is_floating_point() else t for t in inputs()])"
        control = "expected = run(f, inputs())"
        if isinstance(cause, Mishap):
            share = float(f"{min(0.5, max(Precision.tolerance, verdict.differences[0].share / 2)):.1g}")
            harness = Harness(control, f"compare({run}, expected)", share, place.backward, keeps_scale=True)
            if cause.why in ("overflow", "NaN") or verdict.differences[0].how:
                stays_finite = (
                    f"got = {run}\nassert all(a[b.isfinite()].isfinite().all() for a, b in zip(got, expected))"
                )
                harness = Harness(control, stays_finite, gradients=place.backward)
            record = partial(mishaps.program, self.subject, variant, cause)
        else:
            harness = Harness.of_exception(control, run, wording(verdict.detail), gradients=place.backward)
            harness = (
                Harness(control, run, gradients=place.backward, crashes=True) if verdict.status == "crash" else harness
            )
            record = partial(mishaps.program_of_failure, self.subject, variant, place)
        return script_for(record, harness, self.runner, runs=WATCHED_RUNS)

    def _finding(self, fault: Fault[Precision]) -> Finding:
        tried, place = fault.showing[0], fault.place
        variant, cause = tried.variant, self.half_judge.causes.get(tried.variant)
        why = cause.why if isinstance(cause, Mishap) else "overflow" if tried.verdict.status == "raises" else ""
        names = list(dict.fromkeys(each.variant.name for each in fault.showing))
        condition = f"when {variant.name}" if variant.way == "cast" else variant.name
        summary = what_happens(self.subject, self.examination.name, tried.verdict, condition)
        if isinstance(cause, Mishap):
            text = cause.detail if why in ("NaN", "whole numbers rounded") else f"{why}: {cause.detail}"
            summary += f" {text[0].upper()}{text[1:]}."
        elif tried.verdict.status == "imprecise":
            summary += (
                " That is far more than rounding the inputs explains, as when nearly equal numbers are subtracted."
            )
        if names[1:]:
            summary += f" The same happens {join_words(names[1:])}."
        advice, remedy = self._remedy(variant, place, why)
        return finding_of(
            "precision",
            self.examination,
            tried,
            place,
            summary=summary,
            advice=advice,
            script=Script() if tried.verdict.status == "imprecise" else self._script(tried, place),
            as_given=variant.way == "as given",
            why=why,
            dtype=dtype_name(variant.dtype),
            variants=names,
            **remedy,
        )

    def findings(self) -> list[Finding]:
        return [self._finding(fault) for fault in self.search.faults] or self._large_rounding()

    def _worst_rounding(self) -> tuple[float, str]:
        """Among the variants that passed: how far the output moved, and in which."""
        passed = (each.variant for each in self.search.tried if each.verdict.status == "ok")
        errors = [(self.judge.output_errors.get(variant, 0), variant.name) for variant in passed]
        return max(errors, key=itemgetter(0), default=(0, ""))

    def _large_rounding(self) -> list[Finding]:
        """By name, the summary says this. Among other checks, only a finding is seen."""
        error, variant = self._worst_rounding()
        if self.examination.by_name or error < LARGE_ROUNDING:
            return []
        note = Finding(
            kind="rounding",
            severity="note",
            key=f"rounding:{self.examination.name}:precision",
            cause="precision:rounding",
            summary=f"No op is at fault, but rounding moves the output by up to {percent(error)} of its "
            f"largest value, {variant}.",
            advice="The call is that sensitive to rounding. Measure its accuracy before you run it in half precision.",
            data={"variant": variant, "difference": error},
        )
        return [note]

    def rows(self) -> list[dict[str, Any]]:
        return super().rows() + self.ranges

    def summary(self, tried: list[Tried[Precision]], passed: int, found: list[Finding]) -> str:
        summary, (error, variant) = super().summary(tried, passed, found), self._worst_rounding()
        if self.search.faults or not error:
            return summary
        return f"{summary} Rounding moves the output by up to {percent(error)} of its largest value, {variant}."


def run(examination: Examination, dtypes: Sequence[torch.dtype] = HALVES) -> Result:
    return _Check(examination, dtypes).run()
