"""Is a layout's result wrong, or only rounded differently? docs/layouts.md gives the rule."""

import math
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from kernelscope.probes.layouts.catalogue import is_expanded
from kernelscope.probes.layouts.trial import (
    GRADIENT,
    Geometries,
    Observation,
    Options,
    Subject,
    generator_states,
    is_inexact,
    observe,
    widened,
)

# As a share of the largest value, the most that rounding explains in float64.
FLOAT64_TOLERANCE = 1e-6

ERROR_FACTOR = 100  # how much less accurate than the contiguous run a layout may be
SENSITIVITY_FACTOR = 30  # the same, against the worst of the jittered runs
JITTER_RUNS = 12

# A difference "of the size of the values" is this share of them.
GROSS = 0.1

# Without float64 to go by, a smaller share passes for rounding, and one between the two is left undecided.
SLIGHT = 1e-3

# Values from this size that stand this many times above all the others are a mask.
MASK_FROM = 1e4
MASK_GAP = 1e3

RANDOM = "it draws random numbers, and a seed fills each layout differently."

_PICKS = re.compile(r"sort|topk|max|min|median|mode|kthvalue|unique")
_SCATTERS = re.compile(r"(scatter|index_put|index_copy|put|max_unpool\dd)_?|__setitem__")

Status = Literal["ok", "wrong", "imprecise", "untested", "overrun", "raises", "refuses", "crash", "hang", "skipped"]


@dataclass(frozen=True)
class Verdict:
    """`where` names the value that differs, or the tensor that was overrun."""

    status: Status
    where: str = ""
    detail: str = ""
    error: float = 0
    scale: float = 0
    baseline_error: float | None = None
    backward: bool = False
    others: tuple[str, ...] = ()  # further values that differ


def difference(a: Tensor | None, b: Tensor | None) -> float:
    """The largest difference, or for integers the share that differ. NaN equals NaN, and 8-bit values round by 1."""
    if a is b:
        return 0
    if a is None or b is None or a.shape != b.shape or is_inexact(a) != is_inexact(b):
        return math.inf
    if not a.numel() or (a.dtype == b.dtype and torch.equal(a, b)):
        return 0
    if not is_inexact(a):
        unequal = (a.short() - b.short()).abs() > 1 if a.dtype in (torch.uint8, torch.int8) else a != b
        return float(unequal.double().mean())
    a, b = widened(a), widened(b)
    gaps = (a - b).abs()
    masked = (b.abs() >= MASK_FROM) & (gaps < FLOAT64_TOLERANCE * b.abs())
    gaps.masked_fill_((a == b) | a.isnan() & b.isnan() | masked, 0)
    return float(gaps.nan_to_num(math.inf, math.inf).max())


def magnitude(tensor: Tensor | None) -> float:
    """The largest finite value, leaving out a mask such as -1e9, which would hide any error in the rest."""
    if tensor is None or not is_inexact(tensor):
        return 1
    sizes = tensor.abs().nan_to_num(0, 0)
    largest = float(sizes.max()) if sizes.numel() else 0
    rest = float(sizes.masked_fill(sizes > largest / 2, 0).max()) if largest >= MASK_FROM else largest
    return rest if 0 < rest < largest / MASK_GAP else largest


def differences(seen: Observation, reference: Observation) -> dict[str, float]:
    names = [name for name in reference.values | seen.values if name not in seen.unchanged & reference.unchanged]
    if seen.incoming.keys() != reference.incoming.keys():
        # Under no_grad, an op that returns its input in one layout and a copy in another has a gradient in one only.
        names = [name for name in names if not name.startswith(GRADIENT)]
    return {name: difference(seen.values.get(name), reference.values.get(name)) for name in names}


def agrees(seen: Observation, reference: Observation, tolerance: float = FLOAT64_TOLERANCE) -> bool:
    """So closely, value by value, that no deeper look is needed."""
    errors = differences(seen, reference)
    return all(not error or error <= tolerance * _own_scale(reference, name) for name, error in errors.items())


def _own_scale(reference: Observation, name: str) -> float:
    value = reference.values.get(name)
    return magnitude(value) if value is not None and is_inexact(value) else 0


class _Watch(TorchFunctionMode):
    """Notes what makes a difference no proof of a fault."""

    def __init__(self) -> None:
        super().__init__()
        self.narrows = self.picks_among_equals = self.scatters = self.draws = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        before = generator_states()
        output = func(*args, **(kwargs or {}))
        # A call that restores the generator afterwards, or has its own, shows its draws only op by op.
        self.draws |= generator_states() != before or (kwargs or {}).get("generator") is not None
        inputs = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        made = [leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor)]
        name = getattr(func, "__name__", "")
        self.narrows |= any(map(_is_narrow, made)) and bool(inputs) and not all(map(_is_narrow, inputs))
        self.scatters |= bool(_SCATTERS.fullmatch(name))
        if _PICKS.search(name) and inputs and inputs[0].layout == torch.strided and not inputs[0].is_complex():
            self.picks_among_equals |= inputs[0].detach().unique().numel() < inputs[0].numel()
        return output


def _is_narrow(tensor: Tensor) -> bool:
    return is_inexact(tensor) and tensor.dtype not in (torch.float64, torch.complex128)


class _Judge:
    def __init__(self, subject: Subject, geometries: Geometries) -> None:
        self.subject, self.geometries = subject, geometries
        self.base = self._observe(dense_copy=True)
        self.watch = _Watch()
        exact = self._observe(dense_copy=True, double=True)
        self.exact = None if exact.error or any(map(_is_narrow, exact.values.values())) else exact
        self.seen = self._observe()
        changed = (name for name in self.base.values if name not in self.base.unchanged)
        self.scale = max((_own_scale(self.base, name) for name in changed), default=0)

    def _observe(self, **options: Any) -> Observation:
        return observe(self.subject, self.geometries, Options(**options))

    def _look_inside(self) -> None:
        """A mode turns some fast paths off, so the watched run is not one of those that are compared."""
        call = self.subject.call

        def watched(*args: Any, **kwargs: Any) -> Any:
            with self.watch:
                return call.fn(*args, **kwargs)

        forward = replace(self.subject, call=replace(call, fn=watched), differentiated=())
        observe(forward, self.geometries, Options(dense_copy=True, double=self.exact is not None))

    def _unexplained(self, errors: Mapping[str, float], reference: Observation, *, double: bool) -> dict[str, float]:
        """Those errors that jittering the contiguous run's inputs does not come near."""
        errors = dict(errors)
        for seed in range(JITTER_RUNS):
            if errors and not (jittered := self._observe(dense_copy=True, double=double, jitter=seed)).error:
                moved = {name: difference(jittered.values.get(name), reference.values.get(name)) for name in errors}
                errors = {name: error for name, error in errors.items() if error > SENSITIVITY_FACTOR * moved[name]}
        return errors

    def _is_integer(self, name: str) -> bool:
        return name in self.base.values and not is_inexact(self.base.values[name])

    def _above(self, errors: Mapping[str, float], limit: Callable[[str], float]) -> dict[str, float]:
        return {name: error for name, error in errors.items() if error > limit(name)}

    def _size(self, name: str) -> float:
        """Floored, since a gradient that should be zero has no size of its own."""
        return 1 if self._is_integer(name) else max(_own_scale(self.base, name), SLIGHT * self.scale)

    def _unless_arbitrary(self, verdict: Verdict) -> Verdict:
        if verdict.status not in ("wrong", "imprecise"):
            return verdict
        if self.watch.draws:
            return Verdict("untested", detail=RANDOM)
        names = [verdict.where, *verdict.others]
        shapes = {slot.name: slot.values for slot in self.subject.slots}
        repeated_index = any(
            name in shapes and not is_inexact(shapes[name]) and is_expanded(shapes[name].shape, geometry)
            for name, geometry in self.geometries.items()
        )
        if (self.watch.picks_among_equals and all(map(self._is_integer, names))) or (
            self.watch.scatters and repeated_index
        ):
            return Verdict("untested", names[0], "the values have ties, which a layout may break either way.")
        return verdict

    def _fault(self, status: Status, names: Iterable[str]) -> Verdict:
        name, *others = names
        base = self.base.values.get(name)
        error = difference(self.seen.values.get(name), base)
        baseline_error = difference(base, self.exact.values.get(name)) if self.exact else None
        detail = "share" if self._is_integer(name) else ""
        return Verdict(status, name, detail, error, magnitude(base), baseline_error, others=tuple(others))

    def verdict(self) -> Verdict:
        if self.base.error or self.seen.error:
            return Verdict("untested", detail=f"it raised in one run out of two: {self.base.error or self.seen.error}")
        if self.exact and not (seen_exact := self._observe(double=True)).error:
            verdict = self._with_float64(self.exact, seen_exact)
            if verdict.status == "ok":
                return verdict
            self._look_inside()
            if not self.watch.narrows:
                return self._unless_arbitrary(verdict)
        else:
            self._look_inside()
        self.exact = None
        return self._unless_arbitrary(self._without_float64())

    def _with_float64(self, exact: Observation, seen_exact: Observation) -> Verdict:
        errors = self._above(
            differences(seen_exact, exact), lambda name: 0 if self._is_integer(name) else FLOAT64_TOLERANCE * self.scale
        )
        if errors:
            if wrong := self._unexplained(errors, exact, double=True):
                return self._fault("wrong", wrong)
            return Verdict("untested", next(iter(errors)), "the values have ties, or are as unstable as ties are.")
        own = differences(self.base, exact)

        def allowed(name: str) -> float:
            value = self.base.values.get(name)
            ulp = torch.finfo(value.dtype).eps * self.scale if value is not None and is_inexact(value) else 0
            return ERROR_FACTOR * max(own.get(name, 0), ulp)

        errors = self._unexplained(self._above(differences(self.seen, exact), allowed), exact, double=False)
        gross = self._above(errors, lambda name: GROSS * self._size(name))
        return self._fault("wrong" if gross else "imprecise", gross or errors) if errors else Verdict("ok")

    def _without_float64(self) -> Verdict:
        errors = self._above(differences(self.seen, self.base), lambda name: SLIGHT * self._size(name))
        errors = self._unexplained(errors, self.base, double=False)
        if gross := self._above(errors, lambda name: GROSS * self._size(name)):
            return self._fault("wrong", gross)
        if errors:
            detail = "they differ a little, and without a float64 run that cannot be told from rounding."
            return Verdict("untested", next(iter(errors)), detail)
        return Verdict("ok")


def judge(subject: Subject, geometries: Geometries) -> Verdict:
    """The probe for a layout whose results differed. It runs both layouts afresh."""
    runs = _Judge(subject, geometries)
    verdict, texts, base = runs.verdict(), runs.seen.texts, runs.base.texts
    if verdict.status == "ok" and (name := next((n for n in base | texts if texts.get(n) != base.get(n)), None)):
        detail = "text in the output differs, which rounding might explain. Return the numbers behind it too."
        return Verdict("untested", name, detail)
    return verdict
