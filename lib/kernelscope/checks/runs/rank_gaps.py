"""How far ranks are from each other and from one rank alone, and how much of that is rounding."""

import math
from collections.abc import Iterable, Iterator, Sequence
from statistics import median

import torch

from kernelscope.checks.runs.one_rank import RankRun
from kernelscope.checks.runs.values import Gap, Kind, Snapshot, contrast, differing, error, gaps, size, update_of
from kernelscope.engine.judge import FLOAT32_EPS, NOISE, SLIGHT, slight, tolerance_of

ALL_WEIGHTS = "the model"

# Gradients are taken for multiples of the right ones if no more than this share of them is left unexplained.
OFF_A_MULTIPLE = 0.03


def of_kind(state: Snapshot, kind: Kind) -> Snapshot:
    return {name: value for name, value in state.items() if value.kind == kind}


def _trained(run: RankRun, step: int) -> Snapshot:
    """The weights of the models that are trained. A copy, such as an average, may be kept up on one rank only."""
    weights = of_kind(run.states[step], "weight")
    return {name: value for name, value in weights.items() if value.owner in run.trained or not run.trained}


def between_ranks(runs: Sequence[RankRun]) -> list[Gap]:
    first, found = runs[0], []
    for step, expected in first.states.items():
        for state in (run.states[step] for run in runs[1:]):
            found += gaps(step, filter(state.__contains__, _trained(first, step)), state, expected, first.states[0])
    return found


def unshared_gradients(state: Snapshot, other: Snapshot) -> list[str]:
    names = filter(other.__contains__, of_kind(state, "gradient"))
    return [gap.name for gap in gaps(0, names, other, state, {}) if gap.share > SLIGHT]


def other_settings(runs: Iterable[RankRun], expected: RankRun, last_step: int) -> str:
    """The first setting of an optimizer that differs, in words."""
    for run in runs:
        for step in range(last_step + 1):
            ours, theirs = (of_kind(each.states[step], "optimizer") for each in (run, expected))
            for name in filter((ours.keys() & theirs.keys()).__contains__, differing(ours, theirs)):
                return contrast(name, ours, theirs)
    return ""


def own_on_each_rank(runs: Sequence[RankRun], kind: Kind) -> list[Gap]:
    """The values of that kind in which the ranks end up apart. One that only some of them hold is left out."""
    last = max(runs[0].states)
    expected, others = of_kind(runs[0].states[last], kind), [run.states[last] for run in runs[1:]]
    found = (gap for own in others for gap in gaps(last, filter(own.__contains__, expected), own, expected, {}))
    return [gap for gap in found if gap.share > SLIGHT]


def gradients_decide(one: RankRun, runs: Sequence[RankRun]) -> bool:
    """They do not where ranks average later, or where the learning rate makes up for their scale."""
    if other_settings(runs[:1], one, 0):
        return False
    return not any(unshared_gradients(state, runs[1].states[step]) for step, state in runs[0].states.items())


def draws_otherwise(one: RankRun, runs: Sequence[RankRun]) -> bool:
    """Whether the steps draw from a generator, and leave it elsewhere on some rank than on one rank alone."""
    start, end = (of_kind(one.states[step], "generator") for step in (0, max(one.states)))
    return any(
        error(run.states[max(run.states)].get(name), end.get(name)) for name in differing(end, start) for run in runs
    )


def common_factor(state: Snapshot, expected: Snapshot) -> float | None:
    names = [name for name in of_kind(expected, "gradient") if math.isfinite(error(state.get(name), expected[name]))]
    if not names:
        return None
    ours, theirs = (torch.cat([each[name].content for name in names]) for each in (state, expected))
    factor = float(ours @ theirs / (theirs @ theirs))
    is_a_multiple = size(ours - factor * theirs) < OFF_A_MULTIPLE * size(ours)
    return factor if is_a_multiple and abs(factor - 1) > OFF_A_MULTIPLE else None


def _precision_of_gradients(run: RankRun) -> float:
    """Gradients that were computed or sent in 16 bits still fit in them."""
    gradients = [
        each.content
        for each in of_kind(run.states[1], "gradient").values()
        if each.content.shape == (math.prod(each.shape),)
    ]
    for dtype in (torch.bfloat16, torch.float16) if any(map(size, gradients)) else ():
        if all(torch.equal(each.to(dtype).double(), each) for each in gradients):
            return torch.finfo(dtype).eps
    return 0


class Rounding:
    """Holds runs against `one`, and learns from runs with jittered weights how far rounding can take it.

    Each gradient is judged by itself, and the weights as a whole: Adam gives a whole step to what is only rounding.
    """

    def __init__(self, one: RankRun, rank: RankRun) -> None:
        self.one = one
        self.eps = max(FLOAT32_EPS, one.eps, rank.eps, _precision_of_gradients(rank))
        self._moved: dict[tuple[int, str], float] = {}
        last, start = max(one.states), one.states[0]
        self.unmatched = [
            name
            for name, value in _trained(rank, last).items()
            if getattr(one.states[last].get(name), "shape", None) != value.shape
        ]
        known = filter(start.__contains__, _trained(rank, 0))
        self.other_starts = [
            name for name in known if name not in self.unmatched and error(rank.states[0][name], start[name])
        ]

    def _noise(self, step: int) -> set[str]:
        """The gradients that should be zero, as that of a bias before a norm."""
        sizes = {
            name: size(each.content) / math.sqrt(math.prod(each.shape) or 1)
            for name, each in of_kind(self.one.states[step], "gradient").items()
        }
        return {name for name in sizes if sizes[name] < NOISE * max(sizes.values())}

    def _of_weights(self, run: RankRun, step: int, noise: set[str]) -> Iterator[Gap]:
        """The updates are compared, since a jittered run starts elsewhere."""
        expected, start, own, own_start = self.one.states[step], self.one.states[0], run.states[step], run.states[0]
        off = update = whole = 0.0
        for name, value in _trained(self.one, step).items():
            if name in own and name not in self.unmatched and f"{name}.grad" not in noise:
                shift = start[name].content - own_start[name].content if name in start and name in own_start else 0
                off = math.hypot(off, error(own[name]._replace(content=own[name].content + shift), value))
                update, whole = (
                    math.hypot(update, update_of(name, expected, start)),
                    math.hypot(whole, size(value.content)),
                )
        if off:
            yield Gap(step, ALL_WEIGHTS, off / (update or whole or off), bool(update))

    def gaps(self, run: RankRun, *, with_gradients: bool = True) -> list[Gap]:
        found, noise = list[Gap](), set[str]()
        for step, expected in list(self.one.states.items())[1:]:
            noise |= self._noise(step)
            found += self._of_weights(run, step, noise)
            own = run.states[step]
            for name, value in of_kind(expected, "gradient").items() if with_gradients else ():
                # A loss scaler skips a step whose gradients overflow.
                if name in own and name not in noise and value.content.isfinite().all():
                    found += gaps(step, [name], own, expected, {})
        return found

    def learn(self, jittered: RankRun) -> None:
        """A small tensor may hardly move by chance, so each is given at least what is typical at that step."""
        found = [gap for gap in self.gaps(jittered) if math.isfinite(gap.share)]
        for step in {gap.step for gap in found}:
            shares = {gap.name: gap.share for gap in found if gap.step == step}
            typical = median(shares.values())
            for name, share in shares.items():
                self._moved[step, name] = max(self._moved.get((step, name), 0), share, typical)

    def beyond(self, found: Iterable[Gap]) -> list[Gap]:
        sensitivity = tolerance_of(self.eps).sensitivity
        return [gap for gap in found if gap.share > max(slight(self.eps), sensitivity * self._moved.get(gap[:2], 0))]

    def first_gradients(self, found: Iterable[Gap]) -> list[Gap]:
        """The typical one of the first update, which no earlier rounding has moved."""
        of_gradients = [gap for gap in found if gap.name != ALL_WEIGHTS]
        first = sorted((gap for gap in of_gradients if gap.step == of_gradients[0].step), key=lambda gap: gap.share)
        return first[len(first) // 2 :][:1]
