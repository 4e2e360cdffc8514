"""The check of half precision: float16 and bfloat16, cast and under autocast, against float32."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from operator import itemgetter
from typing import Any

import torch

from kernelscope.call.call import Call
from kernelscope.call.operands import Operand
from kernelscope.call.subject import Subject
from kernelscope.call.tensors import dtype_name
from kernelscope.checks.precision import numeric_faults
from kernelscope.checks.precision.numeric_faults import NumericFault
from kernelscope.checks.precision.ranges import ranges
from kernelscope.checks.precision.variants import HALVES, Precision
from kernelscope.engine.cause import Cause
from kernelscope.engine.checking import Checking
from kernelscope.engine.examination import Examination
from kernelscope.engine.findings import briefly, capitalized, what_happens
from kernelscope.engine.scripts.program import recorded_program
from kernelscope.engine.scripts.shrinking import NO_EXCEPTION, Script, script_for
from kernelscope.engine.scripts.text import Harness
from kernelscope.engine.search import Group, Tried
from kernelscope.engine.trail import WATCHED_RUNS, Place
from kernelscope.engine.variant import Plain, Variant
from kernelscope.engine.verdict import OF_VALUES, Verdict, not_judged, percent
from kernelscope.errors import unknown_name
from kernelscope.quantities import some
from kernelscope.results.ledger import Fault, Reason, When
from kernelscope.worker.runner import OutOfTime

# Rounding that moves the output by this share of its largest value can change a prediction.
LARGE_ROUNDING = 0.1

# A CPU without instructions for a dtype takes this many times as long as in float32, and that is no hang.
SLOWDOWN = 10

MAX_KEEPING_TRIES = 6
LOSS_SCALES = {"underflow": 2.0**12, "overflow": 2.0**-12}

# torch's words for a Python number that the dtype cannot hold, as in masked_fill(mask, -1e9).
SCALAR_OVERFLOW = "without overflow"

STAYS_FINITE = "got = RUN\nassert all(a[b.isfinite()].isfinite().all() for a, b in zip(got, expected))"

SKIPPED = "the gradients overflow, so the GradScaler skips this step. Run a few steps first, until its scale fits."
TOO_SLOW = "this machine's kernels for that dtype are too slow to wait for."

Dtypes = torch.dtype | str | Iterable[torch.dtype | str] | None


def _halves(dtypes: Dtypes) -> list[torch.dtype]:
    known = {dtype_name(dtype): dtype for dtype in HALVES}
    if isinstance(dtypes, str | torch.dtype):
        dtypes = re.findall(r"[^\s,;]+", str(dtypes))
    names = [str(dtype).strip().lower().removeprefix("torch.") for dtype in (known if dtypes is None else dtypes)]
    names = [{"half": "float16", "fp16": "float16", "bf16": "bfloat16"}.get(name, name) for name in names]
    for name in names or ["none"]:
        if name not in known:
            raise unknown_name("16-bit dtype", name, known)
    return [known[name] for name in names]


def _given_dtype(subject: Subject) -> torch.dtype | None:
    return next((dtype for dtype in HALVES if torch.finfo(dtype).eps == subject.behavior.eps), None)


def _is_a_mask(operand: Operand) -> bool:
    """Or a label, or a position. Nobody asks for its gradient, which may well overflow."""
    values = operand.values
    return not (operand.requires_grad or values.is_complex()) and bool((values == values.round()).all())


def _places(verdict: Verdict) -> list[Place]:
    return [each.place if isinstance(each, NumericFault) else each for each in verdict.evidence or ()]


def _numeric_fault(group: Group[Precision]) -> NumericFault | None:
    known = (each for tried in group.showing for each in tried.verdict.evidence or () if isinstance(each, NumericFault))
    return next((fault for fault in known if fault.place == group.place), None)


class PrecisionCheck(Checking[Precision]):
    """Run in float16 and bfloat16, cast and under autocast, and report what their rounding does not explain.

    The table and the figure also show how near each layer comes to the limits of float16.

    `dtypes` chooses among the two, as dtypes or by name. For each, the cast or autocast must run. `data["why"]` is
    `overflow`, `underflow`, `NaN`, `stalled accumulation`, `whole numbers rounded` or `inaccurate op`. An output that
    is far off for none of these reasons gets the warning `imprecise`. A result of another shape is untested.

    A large call's inputs are cut down. On the CPU, the products of a call that is not small are made in float32 and
    then rounded, as a GPU makes them. A training step is cast only if you call this function itself.

    >>> import torch, kernelscope as ks
    >>> result = ks.check_precision(lambda x: x.exp().log(), (torch.tensor([1.0, 20.0]),))
    >>> result.findings[0].data["why"], result.findings[0].data["op"]
    ('overflow', 'exp')
    """

    name, title, noun = "precision", "half precision", "half-precision variant"
    is_optional, weight, usual_runs = True, 3, 100 * SLOWDOWN

    def __init__(self, examination: Examination, dtypes: Sequence[torch.dtype] | None = None) -> None:
        super().__init__(examination)
        self.dtypes, self.given = dtypes or HALVES, _given_dtype(examination.subject)
        # People train under autocast. An optimizer on float16 weights is known to fail, so that needs `dtypes`.
        self.casts = not self.subject.behavior.accumulates or bool(dtypes and not self.given)
        self.ranges: list[dict[str, Any]] = []

    @staticmethod
    def with_options(call: Call, *, dtypes: Dtypes = None) -> tuple[Call, dict[str, Any]]:
        return call, {"dtypes": _halves(dtypes)}

    @staticmethod
    def why_not(subject: Subject) -> str:
        is_float = any(operand.values.is_floating_point() for operand in subject.operands.values())
        computes_in_floats = subject.behavior.eps > torch.finfo(torch.float64).eps
        return "" if is_float or computes_in_floats else "it computes with no floats."

    def is_common(self, variant: Precision) -> bool:
        """A dtype is judged if one way of running in it is. Much code cannot be cast at all."""
        if self.given and not self.examination.by_name:
            return variant.way == "as given"
        judged = (tried.variant.dtype for tried in self.search.tried if tried.verdict.status != "untested")
        return variant in self.search.left or variant.dtype not in judged

    def is_essential(self, reason: str) -> bool:
        return super().is_essential(reason) or (self.given is not None and reason == Reason.OUT_OF_TIME)

    def when_intermittent(self) -> When:
        return When.OTHER_MODE

    def verdict(self, variant: Precision) -> Verdict:
        verdict = self.judge.verdict(variant)
        if verdict.status == "raises" and variant.uncast:  # tensors that .half() would not reach
            everything = self.judge.verdict(replace(variant, uncast=frozenset()))
            if everything.status != "raises":
                return everything
        if verdict.status in OF_VALUES and self._has_skipped_the_step(variant, verdict):
            return not_judged(Reason.UNSUPPORTED, SKIPPED)
        if verdict.status == "hang":
            return not_judged(Reason.UNSUPPORTED, TOO_SLOW)
        if verdict.status == "raises" and SCALAR_OVERFLOW not in verdict.detail:
            where = f" {verdict.site.place}" if verdict.site and verdict.site.module else ""
            phase = " in the backward pass" if verdict.backward else ""
            detail = f"it cannot run in this precision. It raises{phase}{where}: {briefly(verdict.detail)}"
            return not_judged(Reason.UNSUPPORTED, detail)
        return verdict

    def _has_skipped_the_step(self, variant: Precision, verdict: Verdict) -> bool:
        if not self.subject.scales_its_loss or any(each.ref.kind == "output" for each in verdict.differences):
            return False
        errors = self.judge.screen(variant)
        return not isinstance(errors, Verdict) and any(ref.is_gradient and errors[ref] == math.inf for ref in errors)

    def causes(self, tried: Tried[Precision]) -> list[Cause]:
        if tried.verdict.status not in OF_VALUES:
            return super().causes(tried)
        return list(map(Cause, _places(tried.verdict)[: None if self.finds_every_cause else 1]))

    def may_share_a_cause(self, group: Group[Precision], tried: Tried[Precision]) -> bool:
        return False

    def _plan(self, usual: Precision) -> Iterator[Precision]:
        subject = self.subject
        if self.given:
            yield replace(usual, way="as given", dtype=self.given)
        step_counts = (each for each in subject.with_role("state") if not each.values.ndim)
        uncast = frozenset(operand.path for operand in (*step_counts, *subject.with_role("captured")))
        for dtype in sorted(set(self.dtypes) - {self.given}, key=str):
            if not self.given:
                yield replace(usual, way="autocast", dtype=dtype)
            if self.casts:
                yield replace(usual, way="cast", dtype=dtype, uncast=uncast)

    def learn_gradients(self, variant: Variant) -> None:
        super().learn_gradients(variant)
        wanted = (path for path in self.subject.behavior.differentiated if not _is_a_mask(self.subject.operands[path]))
        self.judge.subject = self.subject.knowing(differentiated=tuple(wanted))

    def replayed(self, variant: Precision, gradients: bool) -> Verdict:
        self.runner.run_seconds *= SLOWDOWN
        return super().replayed(variant, gradients)

    def explore(self) -> None:
        subject, cut = self.subject, self.dimensions.less_work()
        is_slow = subject.device.type == "cpu" and not (subject.is_small or subject.is_compiled)
        usual = Precision(cut=cut, is_given_in_half=bool(self.given), has_wide_products=is_slow)
        if usual.cut.axes:
            detail = "the inputs were cut down to save time."
            self.ledger.not_judged("half precision at full size", Reason.CUT_DOWN, detail)
        self.learn_gradients(usual)
        if not self.main_reference(usual):
            return
        self.runner.run_seconds *= SLOWDOWN
        self.search.run(self._plan(usual))
        with suppress(OutOfTime):
            if self.examination.by_name:
                self.ranges = self.runner.run(partial(ranges, self.subject, usual), runs=WATCHED_RUNS).value or []

    def _next_to_keep(self, kept: tuple[str, ...], culprit: str) -> tuple[str, ...]:
        """The culprit, or its parent if keeping it has not helped. A second of one class brings all of that class."""
        modules = self.subject.reached.named_modules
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
        for _ in range(MAX_KEEPING_TRIES if self.runner.allowance.left > 0 else 0):
            if not (place and place.site.module and (kept := self._next_to_keep(kept, place.site.module))):
                break
            with suppress(OutOfTime):
                if (verdict := self.verdict(variant.keeping(self.subject, kept))).status == "ok":
                    return kept
                place = next(iter(_places(verdict)), place)
        return ()

    def _remedy(self, variant: Precision, place: Place | None, why: str) -> tuple[str, dict[str, Any]]:
        can_scale = place and place.backward and why in LOSS_SCALES and not self.subject.behavior.accumulates
        if can_scale and self.passes(replace(variant, loss_scale=LOSS_SCALES[why])):
            scale = LOSS_SCALES[why]
            return f"Multiply the loss by {scale:g} before backward, as GradScaler would.", {"loss_scale": scale}
        is_a_mask = why == "overflow" and place and "fill" in place.site.op
        if place and is_a_mask and self.passes(replace(variant, clamped=place.site)):
            return f"In {place.site.op}, replace that number with torch.finfo(x.dtype).min.", {"clamped": True}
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
        if passed := [each for each in self.search.agreed if self.judge.output_errors.get(each, 1) < each.tolerance]:
            best = min(passed, key=lambda other: (other.way != variant.way, other.dtype != variant.dtype))
            return f"Run it {best.name} instead, which gave the right answer.", {"instead": best.name}
        return "Keep this call in float32, with autocast off.", {"instead": "float32"}

    def _script(self, tried: Tried[Precision], place: Place | None, cause: NumericFault | None) -> Script:
        variant, verdict = tried.variant, tried.verdict
        if not place or not place.site.op or (verdict.status in OF_VALUES and not cause):
            return Script(why_not="the fault could not be traced to a single op")
        weights = [operand.values.dtype for operand in self.subject.operands.values()]
        if variant.way == "autocast" or (variant.way == "as given" and variant.dtype not in weights):
            ours = Plain(fn=f"torch.autocast('{self.subject.device.type}', {variant.dtype})(f)")
        else:
            ours = Plain(inputs=f"[t.to({variant.dtype}) if t.is_floating_point() else t for t in inputs()]")
        if not (harness := Harness.of(verdict, ours, Plain(), gradients=place.backward)):
            return Script(why_not=NO_EXCEPTION)
        if not cause:
            return script_for(partial(recorded_program, self.subject, variant.reference(), place), harness, self.runner)
        if cause.why in ("overflow", "NaN") or verdict.differences[0].how:
            harness = replace(harness, fault=ours.around(STAYS_FINITE), share=None)
        else:
            share = float(f"{min(0.5, max(Precision.tolerance, verdict.differences[0].share / 2)):.1g}")
            harness = replace(harness, share=share, keeps_scale=True)
        return script_for(partial(numeric_faults.program, self.subject, variant, cause), harness, self.runner)

    def _fault(self, group: Group[Precision]) -> Fault:
        tried, place, cause = group.smallest, group.place, _numeric_fault(group)
        variant, verdict = tried.variant, tried.verdict
        why = cause.why if cause else "overflow" if verdict.status == "raises" else ""
        condition = f"when {variant.name}" if variant.way == "cast" else variant.name
        summary = what_happens(self.subject, self.examination.name, verdict, condition)
        if cause:
            text = cause.detail if why in ("NaN", "whole numbers rounded") else f"{why}: {cause.detail}"
            summary += f" {capitalized(text)}."
        elif verdict.status == "imprecise":
            summary += " That is far more than rounding its inputs explains."
        advice, remedy = self._remedy(variant, place, why)
        return self.fault(
            group,
            When.AS_GIVEN if variant.way == "as given" else When.OTHER_MODE,
            summary=summary,
            advice=advice,
            script=Script() if verdict.status == "imprecise" else self._script(tried, place, cause),
            why=why,
            dtype=dtype_name(variant.dtype),
            variants=list(dict.fromkeys(each.variant.name for each in group.showing)),
            **remedy,
        )

    def _large_rounding(self) -> list[Fault]:
        errors = [(self.judge.output_errors.get(variant, 0), variant.name) for variant in self.search.agreed]
        error, variant = max(errors, key=itemgetter(0), default=(0, ""))
        self.details["rounding"] = error
        if error < LARGE_ROUNDING:
            return []
        summary = (
            f"No op is at fault, but rounding moves the output by up to {percent(error)} of its largest value, "
            f"{variant}."
        )
        advice = "The call is that sensitive to rounding. Measure its accuracy before you run it in half precision."
        return [self.note("rounding", summary, advice, variant=variant, difference=error)]

    def faults(self) -> list[Fault]:
        return list(map(self._fault, self.search.groups)) or self._large_rounding()

    def rows(self) -> list[dict[str, Any]]:
        return super().rows() + self.ranges
