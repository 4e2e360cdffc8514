"""One hand-written backward pass, and the verdict on it. For a probe's own process."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

from kernelscope.call.dispatch import OpWatcher
from kernelscope.call.functions import Backward
from kernelscope.call.subject import Subject
from kernelscope.call.transformers import IGNORED_LABEL
from kernelscope.checks.gradients.intent import STRAIGHT_THROUGH, purpose
from kernelscope.checks.gradients.slopes import Gap, Point, has_both_signs, noise_like, reach_of
from kernelscope.checks.gradients.uses import Recorder, Use, Values
from kernelscope.engine.compare import share_off
from kernelscope.engine.judge import FLOAT32_EPS, GROSS, GROSS_WITHOUT_FLOAT64, SLIGHT
from kernelscope.engine.variant import Ref, Variant
from kernelscope.engine.verdict import OF_VALUES, Difference, Status, Verdict, not_judged, percent
from kernelscope.errors import describe_exception
from kernelscope.quantities import join_words
from kernelscope.results.ledger import Reason

# Arguments move by these shares: a little to break their ties, and further if they are weights that are still all
# ones or all zeros, which hides a factor that was left out.
OFF_TIES = 0.02
AS_IF_TRAINED = 0.5

# So many times as large, values of both signs reach the caps and clamps that a backward pass may have left out.
LARGER = 8

TOO_COARSE = "the forward pass is too coarse or has too many kinks to give its slope."
KEEP_IT_ON_CTX = "Keep what the backward pass needs with ctx.save_for_backward, and not on the class or in a workspace."
COPY_IT = "Write the result to a new tensor, and leave the incoming gradient as it is."
UNREPEATABLE = "two runs of the forward pass differ, even from the same seed."


@dataclass(frozen=True)
class OneBackward(Variant):
    backward: Backward | None = None

    def reference(self) -> Self:
        return self

    @property
    def name(self) -> str:
        return f"{self.backward.name}'s backward pass" if self.backward else "as given"


class Evidence(NamedTuple):
    as_given: bool
    purpose: str = ""
    ratio: float | None = None
    needs_even_incoming: bool = False
    is_missing: bool = False
    needs_other_values: bool = False
    advice: str = ""


def _is_untrained(use: Use, at: int) -> bool:
    return bool((use.values[at] == 0).all() or (use.values[at] == 1).all())


def _moved(use: Use, at: int) -> Tensor:
    """Towards 0, and from there upwards, so that probabilities and lengths stay valid."""
    value, share = use.values[at], AS_IF_TRAINED if _is_untrained(use, at) else OFF_TIES
    away = torch.where(value == 0, -1, value.sgn()) * reach_of(value) * noise_like(value, -1 - at).abs()
    return torch.sub(value, away, alpha=share).to(value.dtype)


def _differing(point: Point, at: int, gap: Gap, is_missing: bool, when: str = "") -> Verdict:
    use, slopes = point.use, point.slopes(at)
    if is_missing:
        evidence = Evidence(use.as_given, "" if use.leaves[at].is_leaf else "a stop of the gradient", is_missing=True)
        how = "is None, although the output depends on it"
    else:
        is_right_if_even = len(point.outputs) and point.gap(at, slopes, torch.ones_like).agrees
        evidence = Evidence(use.as_given, purpose(point, at, slopes, gap), gap.ratio, bool(is_right_if_even))
        how = f"is off by about {percent(float(f'{gap.share:.2g}'))}" if gap.share < torch.inf else "is not finite"
        how = f"is {gap.ratio:.3g} times the true one" if gap.ratio is not None else how
        how = "is not 0, although the forward pass is flat" if gap.is_flat and gap.error < torch.inf else how
    gross = GROSS if point.own_eps > FLOAT32_EPS else GROSS_WITHOUT_FLOAT64
    name = f"the gradient of {use.name_of(at)}"
    difference = Difference(Ref("stored", name), gap.share, how=how + when)
    status: Status = "imprecise" if gap.error < gross * gap.scale and not evidence.purpose else "wrong"
    return Verdict(status, differences=(difference,), backward=True, evidence=evidence)


def _gap(point: Point | None, at: int) -> Gap | None:
    """None if it decides nothing."""
    slopes = point.slopes(at) if point else []
    gap = point.gap(at, slopes) if point and len(slopes) > 1 else None
    return gap if gap and (gap.agrees or gap.differs) else None


def _other_values(use: Use, asked: list[int]) -> Iterator[tuple[str, Values]]:
    """Those that the call may bring on another day, with the words for them."""
    if larger := {at: LARGER * _moved(use, at) for at in asked if has_both_signs(use.values[at])}:
        yield f"on values {LARGER} times as large as yours", larger
    with OpWatcher() as watch:
        use.forward(use.values)
    is_given = any(isinstance(leaf, int) and leaf == IGNORED_LABEL for leaf in use.leaves)
    if is_given or any(name.startswith("nll_loss") for name in watch.names):
        for at in [at for at, value in use.values.items() if value.dtype == torch.int64 and value.numel() > 1][-1:]:
            labels = use.values[at].flatten().clone()
            labels[len(labels) // 2 :] = IGNORED_LABEL
            yield f"where a label is {IGNORED_LABEL}", {at: labels.view(use.values[at].shape)}


def _on_other_values(use: Use, asked: list[int], may_widen: bool) -> list[Verdict]:
    """Only a gross and finite error counts, since the call may never bring such values."""
    for words, values in _other_values(use, asked):
        with suppress(Exception):  # they are no input for it
            point = Point(use, use.values | values, may_widen)
            for at in asked:
                if (gap := _gap(point, at)) and gap.differs and GROSS * gap.scale < gap.error < torch.inf:
                    verdict = _differing(point, at, gap, False, f", {words}")
                    return [replace(verdict, evidence=verdict.evidence._replace(needs_other_values=True))]
    return []


def _wrong(difference: Difference, evidence: Evidence) -> Verdict:
    return Verdict("wrong", differences=(difference,), backward=True, evidence=evidence)


def _after_another_use(use: Use, asked: list[int], incoming: Tensor) -> list[Verdict]:
    """What the forward pass keeps anywhere but on its context is overwritten by the next use."""
    if not use.is_overtaken or use.has_a_module:
        return []
    other = use.values | {at: use.values[at].roll(1) / 2 for at in asked}
    with suppress(Exception):  # those values are no input for it
        alone, later = use.backward(use.values, incoming), use.backward(use.values, incoming, other)
        again = use.backward(use.values, incoming)
        for at in asked:
            share, repeats = share_off(later[at], alone[at]), share_off(again[at], alone[at]) < SLIGHT  # type: ignore[arg-type]
            if repeats and share > GROSS_WITHOUT_FLOAT64:
                how = f"is off by {percent(share)} once the Function has been applied again, as your call does"
                difference = Difference(Ref("stored", f"the gradient of {use.name_of(at)}"), share, how=how)
                return [_wrong(difference, Evidence(use.as_given, advice=KEEP_IT_ON_CTX))]
    return []


def _by_its_writes(subject: Subject, backward: Backward | None) -> list[Verdict]:
    """A write to the incoming gradient is a fault where another branch of the call gets that tensor too."""
    runs = [Recorder(backward, copies_incoming=copies) for copies in (False, True, True)]
    if any(each.run(subject) for each in runs):
        return []
    plain, right, again = (each.gradients for each in runs)
    for ref in (ref for ref in right if ref in plain and ref in again):
        share = share_off(plain[ref], right[ref])
        if share > GROSS_WITHOUT_FLOAT64 and share_off(again[ref], right[ref]) < SLIGHT:
            how = f"is off by {percent(share)}, since the Function writes to an incoming gradient that others use"
            return [_wrong(Difference(ref, share, how=how), Evidence(True, advice=COPY_IT))]
    return []


def _verdicts(use: Use, may_widen: bool) -> list[Verdict]:
    """One for each argument. A fault must show off the ties and, unless that hides it, on the call's own values."""
    if not set(use.wanted) <= use.values.keys():
        return [not_judged(Reason.UNSUPPORTED, "it takes a tensor that is not dense.")]
    if share_off(use.forward(use.values), use.forward(use.values)) > SLIGHT:
        return [not_judged(Reason.RANDOM, UNREPEATABLE)]
    given = Point(use, use.values, may_widen)
    gradients = use.backward(use.values, given.incoming(0))
    giving = [at for at, gradient in gradients.items() if gradient is not None]
    # Of a target or a mask, it is only we who have asked for a gradient.
    asked = use.wanted if use.as_given else [at for at in giving if gradients[at].any()] or giving  # type: ignore[union-attr]
    try:
        nearby = Point(use, use.values | {at: _moved(use, at) for at in asked if at in giving}, may_widen)
    except Exception:  # those values are no input for it
        nearby = None
    verdicts = [Verdict("skipped", f"the gradient of {use.name_of(at)}") for at in use.wanted if at not in asked]
    for at in (at for at in asked if use.values[at].numel() and len(given.outputs)):
        off_ties = _gap(nearby, at)
        own = off_ties if off_ties and off_ties.agrees else _gap(given, at)
        is_hidden = bool(own and own.agrees)
        if nearby and off_ties and off_ties.differs and (not is_hidden or any(_is_untrained(use, i) for i in asked)):
            when = ", once the weights are no longer all ones or zeros" * is_hidden
            verdicts.append(_differing(nearby, at, off_ties, at not in giving, when))
        elif own and own.differs:
            verdicts.append(_differing(given, at, own, at not in giving))
        else:
            verdicts.append(Verdict("ok") if own else not_judged(Reason.ROUNDING, TOO_COARSE))
    if all(each.status in ("ok", "skipped") for each in verdicts):
        judged = [at for at in asked if at in giving and use.values[at].numel() and len(given.outputs)]
        verdicts += _after_another_use(use, judged, given.incoming(0)) or _on_other_values(use, judged, may_widen)
    # The scale of a quantiser gets the gradient that follows from passing straight through.
    if any(each.evidence and each.evidence.purpose == STRAIGHT_THROUGH for each in verdicts):
        return [each for each in verdicts if not each.evidence or each.evidence.purpose]
    return verdicts


def _rank(verdict: Verdict) -> tuple[bool, ...]:
    differs = verdict.status in OF_VALUES
    is_mistake = verdict.status == "wrong" and not (verdict.evidence.purpose or verdict.evidence.needs_other_values)
    return is_mistake, differs, verdict.status != "ok", differs and verdict.evidence.as_given


def verdict_on(subject: Subject, backward: Backward | None, may_widen: bool) -> Verdict:
    """The worst, of all its uses and their arguments. If that is a pass, its detail has those that got no gradient."""
    verdicts, uses = list[Verdict](), list[Use]()

    def judge(use: Use) -> None:
        uses.append(use)
        try:
            verdicts.extend(_verdicts(use, may_widen))
        except Exception as error:
            verdicts.append(not_judged(Reason.RUN_FAILED, f"run by itself, it raises {describe_exception(error)}"))

    Recorder(backward, judge).run(subject)
    verdicts += _by_its_writes(subject, backward) if any(use.writes_incoming for use in uses) else []
    judged = (each for each in verdicts if each.status != "skipped")
    worst = max(judged, key=_rank, default=not_judged(Reason.NOT_ASKED_FOR, "it gives no gradient."))
    if worst.status == "ok":
        without = dict.fromkeys(each.detail for each in verdicts if each.status == "skipped")
        return Verdict("ok", join_words(list(without)) if without else "")
    differences: dict[Ref, Difference] = {}
    for each in verdicts:
        if each.differences and _rank(each) == _rank(worst):
            differences.setdefault(each.differences[0].ref, each.differences[0])
    return replace(worst, differences=tuple(differences.values()))
