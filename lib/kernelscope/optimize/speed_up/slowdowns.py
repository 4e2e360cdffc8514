"""Two slowdowns that warm timing hides: denormal values, and a first call that is slow at every new size."""

from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from statistics import median
from typing import Any

import torch
from torch import Tensor

from kernelscope.call.call import Call
from kernelscope.call.sites import Site
from kernelscope.call.subject import Subject
from kernelscope.call.tensors import dense_tensors, twin
from kernelscope.engine.dimensions.finder import guesses
from kernelscope.engine.dimensions.resizing import Axis, Cut
from kernelscope.engine.examination import Examination
from kernelscope.engine.variant import Ref
from kernelscope.measure.devices import is_gpu
from kernelscope.measure.race import against_first
from kernelscope.measure.state import thread_count
from kernelscope.measure.statistics import Ratio
from kernelscope.measure.timing import Alternative, sample
from kernelscope.profile.op_profile import MIN_SHARE, Op, OpTimer, signature
from kernelscope.quantities import format_factor, format_seconds
from kernelscope.results.finding import Finding, Untested
from kernelscope.worker.runner import OutOfTime

# An op is slowed when it is shown to take this many times what it does with denormals flushed.
SLOWED = 1.5
MAX_OPS_TIMED = 6
RACE_CALLS, MIN_RACE_SECONDS = 40, 0.05

# A first call is slow when it takes this many times a later one and this much longer, at each of several new sizes.
SLOW_FIRST, SLOW_FIRST_SECONDS = 2, 1e-3
WARNED_FIRST = 4
NEW_SIZES = 3
CALLS_AT_A_SIZE = 3

SHARE_OF_THE_TIME = 0.15


@dataclass(frozen=True)
class _Slowed:
    site: Site
    count: int
    ratio: Ratio
    lost_seconds: float


def _count_denormals(tensor: Tensor) -> int:
    if tensor.dtype not in (torch.float32, torch.float64, torch.bfloat16):
        return 0
    sizes = tensor.detach().abs()
    return int(((sizes < torch.finfo(tensor.dtype).tiny) & (sizes > 0)).count_nonzero())


def _flushed(op: Call, is_flushed: bool) -> Any:
    torch.set_flush_denormal(is_flushed)
    try:
        return op()
    finally:
        torch.set_flush_denormal(False)


def _time_both_ways(op: Call) -> Ratio:
    """On one thread, which is the only one that the switch reaches."""

    def copies() -> tuple[Call]:
        return (op.map_tensors(twin),)  # an op in place would soon hold other values

    ways = [Alternative(name, partial(_flushed, is_flushed=name == "flushed"), copies) for name in ("flushed", "given")]
    with thread_count(1), torch.random.fork_rng([]):
        race = against_first(ways, max(MIN_RACE_SECONDS, RACE_CALLS * sample(ways[1], 1)[0]))
    return race.ratio("given", "flushed")


def _slowed_by_denormals(subject: Subject) -> list[_Slowed]:
    """The ops that read or make denormals, each with the time that it loses in a call."""
    suspects: dict[str, tuple[Call, Site, int]] = {}
    seconds = Counter[str]()

    def describe(op: Op, call: Call, output: Any) -> None:
        inputs, made = dense_tensors((call.args, call.kwargs)), dense_tensors(output)
        is_view = all(tensor._is_view() for tensor in made)
        if not is_view and (count := sum(map(_count_denormals, (*inputs, *made)))):
            seconds[key := signature(call)] += op.seconds  # type: ignore[assignment]
            if key not in suspects:
                suspects[key] = call.map_tensors(twin), op.site, count
                for lesser, _ in seconds.most_common()[MAX_OPS_TIMED:]:
                    suspects.pop(lesser, None)

    with subject.fresh(exactly=True) as fresh:
        OpTimer(subject, describe).run(fresh.call)
    slowed = []
    for key, (op, site, count) in suspects.items():
        ratio = _time_both_ways(op)
        if ratio.low > SLOWED:
            slowed.append(_Slowed(site, count, ratio, seconds[key] * (1 - 1 / ratio.ratio)))
    return sorted(slowed, key=lambda each: -each.lost_seconds)


def _denormals(examination: Examination, call_seconds: float) -> list[Finding]:
    if is_gpu(examination.subject.device):
        return []
    probe = partial(_slowed_by_denormals, examination.subject)
    outcome = examination.runner.run(probe, runs=2 * RACE_CALLS, confirm=False)
    if outcome.value is None:
        raise _Failed(f"the run failed: {outcome.message}")
    if sum(each.lost_seconds for each in outcome.value) < MIN_SHARE * call_seconds or not outcome.value:
        return []
    worst = outcome.value[0]
    finding = Finding(
        kind="denormals",
        severity="warning",
        key=f"denormals:{examination.name}:{worst.site.op}",
        summary=f"{worst.site} reads or makes {worst.count:,} denormal values, which are too small for the usual "
        f"form of a float. It is {worst.ratio.against('with those flushed to zero')}.",
        advice="Call torch.set_flush_denormal(True) at the start of your program, before any other op. "
        "If they are in the weights, set the smallest to 0.",
        data={**asdict(worst.site), **asdict(worst.ratio), "count": worst.count},
    )
    return [finding]


def _calls_at(subject: Subject, cut: Cut, run: Callable[[Call], Any]) -> list[Any]:
    memory = {path: cut.of(Ref("tensor", path), subject.operands[path].values) for path in cut.paths}
    results = []
    for _ in range(CALLS_AT_A_SIZE):
        with subject.fresh({path: twin(values) for path, values in memory.items()}) as fresh:
            results.append(run(fresh.call))
    return results


def _seconds(call: Call) -> float:
    return sample(Alternative("call", call), 1)[0]


def _seconds_by_site(subject: Subject, call: Call) -> Counter[Site]:
    seconds = Counter[Site]()
    for op in OpTimer(subject).run(call):
        seconds[op.site] += op.seconds  # type: ignore[assignment]
    return seconds


def _first_calls(subject: Subject, cut: Cut) -> tuple[float, float, Site | None] | None:
    """The times of a first and a later call, and the op that loses most. None if one new size is not slow.

    The sizes go down from the cut's, so that no call has to touch memory that is new to the process.
    """
    firsts, laters = [], []
    for size in range(cut.size, cut.size - NEW_SIZES, -1):
        first, *others = _calls_at(subject, Cut(cut.axes, size), _seconds)
        if first < max(SLOW_FIRST * min(others), min(others) + SLOW_FIRST_SECONDS):
            return None
        firsts.append(first)
        laters.append(min(others))
    if subject.is_compiled:
        return median(firsts), median(laters), None
    next_cut = Cut(cut.axes, cut.size - NEW_SIZES)
    cold, *_, warm = _calls_at(subject, next_cut, partial(_seconds_by_site, subject))
    lost = cold - warm
    by_op = Counter[str]()
    for site, seconds in lost.items():
        by_op[site.op] += seconds
    site = next((site for site, _ in lost.most_common() if site.op == by_op.most_common(1)[0][0]), None)
    return median(firsts), median(laters), site


def _new_sizes(examination: Examination, call_seconds: float) -> list[Finding]:
    """Along the last dimension of the first argument that can change, which is usually the length or the width."""
    subject = examination.subject
    first = next((operand for operand in subject.arguments if operand.values.ndim), None)
    if examination.runner.allowance.left < (NEW_SIZES + 1) * CALLS_AT_A_SIZE * call_seconds:
        raise OutOfTime
    for dim, size in reversed(list(enumerate(first.values.shape if first else ()))):
        assert first
        for axes in guesses(subject, Axis(first.path, dim)) if size > NEW_SIZES + 2 else ():
            outcome = examination.runner.run(
                partial(_first_calls, subject, Cut(axes, size - 1)), runs=20, confirm=False
            )
            if outcome.status == "done":
                return [_slow_first_call(examination, first.name, dim, *outcome.value)] if outcome.value else []
    return []


def _slow_first_call(
    examination: Examination, name: str, dim: int, first: float, later: float, site: Site | None
) -> Finding:
    return Finding(
        kind="slow_first_call",
        severity="warning" if first > WARNED_FIRST * later else "note",
        key=f"slow_first_call:{examination.name}:{site.op if site else ''}",
        summary=f"At each new size of {name} in dimension {dim}, the first call takes {format_seconds(first)}, which "
        f"is {format_factor(first / later)} times a later one." + (f" Cause: {site}." if site else ""),
        advice="If that size varies, pad it to a few fixed sizes: a kernel is built for each size that is met.",
        data={**(asdict(site) if site else {}), "dim": dim, "first_seconds": first, "seconds": later},
    )


class _Failed(Exception):
    """Its text is the reason."""


def slowdowns(examination: Examination, call_seconds: float) -> tuple[list[Finding], list[Untested]]:
    findings, untested = [], []
    for what, find in (("denormal values", _denormals), ("the first call at a new size", _new_sizes)):
        try:
            findings += find(examination.share(SHARE_OF_THE_TIME), call_seconds)
        except OutOfTime:
            untested.append(Untested(what, examination.runner.allowance.shortfall()))
        except _Failed as failure:
            untested.append(Untested(what, str(failure)))
    return findings, untested
