"""What differs between the two sides of a cliff: the ops called, going parallel, page faults."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from torch.autograd import profiler_legacy

from kernelscope.call.cases import Case
from kernelscope.measure.timing import Alternative, sample
from kernelscope.quantities import join_words

# An op that differs is named when it takes this share of the call. The rest are views and allocations.
NOTABLE_SHARE = 0.05
MAX_NAMED = 3

# Page faults are named when they grow this many times, and could explain this share of the step at the least that
# one costs.
FAULT_GROWTH = 3
FAULT_SHARE = 0.05
FAULT_SECONDS = 0.25e-6


@dataclass(frozen=True)
class Ops:
    """One call's ops: how often each ran, and its microseconds with and without the ops below it."""

    calls: Counter[str]
    total: Counter[str]
    own: Counter[str]
    microseconds: float


@dataclass(frozen=True)
class Side:
    size: int
    seconds: float
    page_faults: float
    wakes_threads: bool | None
    ops: Ops | None


def profile_ops(case: Case, size: int) -> Ops:
    """The probe, which runs in isolation."""
    case.build(size)()
    call = case.build(size)
    # The legacy profiler sees the same ops as torch.profiler, which takes over 2 s to start in each new process.
    with profiler_legacy.profile() as profile:
        seconds = sample(Alternative("profiled", call), 1)[0]
    ops = Ops(Counter(), Counter(), Counter(), seconds * 1e6)
    for event in profile.function_events or ():
        ops.calls[event.name] += 1
        ops.total[event.name] += event.cpu_time_total
        ops.own[event.name] += event.self_cpu_time_total
    return ops


def _notable(ops: Ops, names: set[str]) -> list[str]:
    ranked = sorted(names, key=lambda name: -ops.total[name])
    return [name for name in ranked if ops.total[name] >= NOTABLE_SHARE * ops.own.total()][:MAX_NAMED]


def _op_changes(side: Side, other: Side) -> list[str]:
    if not side.ops or not other.ops:
        return []
    ours, theirs = side.ops.calls, other.ops.calls
    only = _notable(side.ops, set(ours) - set(theirs))
    repeated = _notable(side.ops, {name for name in theirs if ours[name] >= 2 * theirs[name]})
    alone = [f"only size {side.size:,} calls {join_words(only)}"] if only else []
    return alone + [
        f"size {side.size:,} calls {name} {ours[name]:,} times against {theirs[name]:,}" for name in repeated
    ]


def explain(small: Side, large: Side) -> tuple[str, dict[str, Any]]:
    """A clause for the summary, and the figures behind it."""
    fast, slow = sorted((small, large), key=lambda side: side.seconds)
    changes = {"ops": _op_changes(small, large) + _op_changes(large, small)}
    if {small.wakes_threads, large.wakes_threads} == {True, False}:
        changes["parallel"] = [f"only {(small if small.wakes_threads else large).size:,} goes parallel"]
    explained = (slow.page_faults - fast.page_faults) * FAULT_SECONDS / (slow.seconds - fast.seconds or 1)
    if slow.page_faults > FAULT_GROWTH * fast.page_faults and explained >= FAULT_SHARE:
        changes["page_faults"] = [
            f"{slow.size:,} takes {slow.page_faults:,.0f} page faults a call against {fast.page_faults:,.0f}"
        ]
    data = {
        "changed": [what for what, clauses in changes.items() if clauses],
        "ops": [sorted(side.ops.calls) if side.ops else None for side in (small, large)],
        "wakes_threads": [small.wakes_threads, large.wakes_threads],
        "page_faults": [small.page_faults, large.page_faults],
    }
    return "; ".join(clause for clauses in changes.values() for clause in clauses) or _within(slow, fast), data


def _within(slow: Side, fast: Side) -> str:
    if not slow.ops or not fast.ops:
        return "the ops called could not be recorded"
    # One profiled call is too noisy to subtract from another. But an op that alone takes longer than the whole of
    # the faster call must hold some of the step.
    costliest = slow.ops.own.most_common(1)
    if costliest and costliest[0][1] / slow.ops.microseconds > fast.seconds / slow.seconds:
        return f"the step is inside {costliest[0][0]}, with no change seen in ops, threading or page faults"
    return "no change was seen in ops, threading or page faults"
