"""`trace_memory`: memory over the course of a call, by module, and the tensors alive at its peak."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

from kernelscope.call.call import as_call, name_of
from kernelscope.engine.examination import Examination, allowance_of, examine_working_call
from kernelscope.grouping import grouped
from kernelscope.measure.memory import probe_memory_limit
from kernelscope.profile.memory.timeline import TimedBlock, Timeline, as_it_is_trained, record_timeline
from kernelscope.profile.op_profile import watched
from kernelscope.quantities import format_bytes, plural
from kernelscope.results.finding import Untested
from kernelscope.results.result import Result
from kernelscope.worker.runner import OutOfTime

MAX_SERIES = 6
POINTS = 240

# Modules are drawn at the depth where none holds more than this share of the memory.
MAX_SHARE = 0.5

GRADIENTS, OTHERS = "gradients of the weights", "the rest"


def trace_memory(
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    max_seconds: float | None = None,
    name: str | None = None,
) -> Result:
    """Follow what a call allocates, forward and backward. The table has the tensors alive at the peak.

    A call that returns a graph gets a backward pass too. Weights and inputs are not counted.

    A row has `tensor`, `count`, `bytes`, `share`, `op`, `module`, `source` (your line), `library` (an installed model's
    line) and `backward`. `details` has `peak_bytes` and `forward_peak_bytes`.

    >>> import torch
    >>> result = trace_memory(lambda x: (x @ x.T).softmax(-1).sum(), (torch.ones(512, 8),))
    >>> result.table[["op", "bytes"]].values.tolist()
    [['matmul', 1048576], ['softmax', 1048576]]
    """
    call, name, allowance = as_call(fn, args, kwargs), name or name_of(fn), allowance_of(max_seconds)
    limit = probe_memory_limit()
    return examine_working_call(call, name, allowance, _trace, investigation="trace_memory", max_memory=limit)


def _owner(block: TimedBlock, depth: int) -> str:
    if block.gradient_of:
        return GRADIENTS
    return ".".join(block.site.module.split(".")[:depth]) if block.site.module else block.site.op or OTHERS


def _owners(timeline: Timeline) -> list[str]:
    """For each block, the module that it is drawn under. They are weighed by the memory held, and for how long."""
    blocks = timeline.blocks
    for depth in range(1, 2 + max((block.site.module or "").count(".") for block in blocks)):
        weights = Counter[str]()
        for block in blocks:
            weights[_owner(block, depth)] += round(1e9 * block.size * ((block.stop or timeline.seconds) - block.start))
        heaviest = max((weight for name, weight in weights.items() if name != GRADIENTS), default=0)
        if heaviest <= MAX_SHARE * weights.total():
            break
    shown = {name for name, _ in weights.most_common(MAX_SERIES + 1)[: None if len(weights) <= MAX_SERIES + 1 else -1]}
    return [owner if (owner := _owner(block, depth)) in shown else OTHERS for block in blocks]


def _course(timeline: Timeline) -> dict[str, Any]:
    """Each stretch of time is shown at its highest moment, so that no peak is lost."""
    owned = list(zip(timeline.blocks, _owners(timeline), strict=True))
    events = [(block.start, block.size, owner) for block, owner in owned]
    events += [(block.stop, -block.size, owner) for block, owner in owned if block.stop is not None]
    levels = dict.fromkeys((owner for _, owner in owned), 0)
    points: dict[int, tuple[int, float, dict[str, int]]] = {}
    total = 0
    for index, (seconds, change, owner) in enumerate(sorted(events)):
        levels[owner] += change
        total += change
        stretch = index if len(events) <= POINTS else int(POINTS * seconds / timeline.seconds)
        if stretch not in points or total > points[stretch][0]:
            points[stretch] = total, seconds, dict(levels)
    return {
        "seconds": [seconds for _, seconds, _ in points.values()],
        "bytes": {name: [held[name] for _, _, held in points.values()] for name in sorted(levels, key=OTHERS.__eq__)},
    }


def alive_rows(timeline: Timeline) -> list[dict[str, Any]]:
    """Like tensors from one place share a row."""
    alike = grouped((block.what, block) for block in timeline.alive_at_the_peak())
    rows = [
        {
            "tensor": what,
            "count": len(blocks),
            "bytes": sum(block.size for block in blocks),
            "share": sum(block.size for block in blocks) / timeline.peak_bytes,
            **asdict(blocks[0].site),
            "backward": blocks[0].is_backward,
        }
        for what, blocks in alike.items()
    ]
    return sorted(rows, key=lambda row: -row["bytes"])


def peak_sentence(timeline: Timeline) -> str:
    last, row = timeline.at_the_peak, alive_rows(timeline)[0]
    where = f"the backward pass of {last.site}" if last.is_backward else str(last.site) or last.inside
    more = f", and {row['count'] - 1:,} more like it, together" if row["count"] > 1 else ""
    return (
        f"It comes at {where}, with {plural(len(timeline.alive_at_the_peak()), 'tensor')} alive. "
        f"The most is held by {row['tensor']}{more}: {format_bytes(row['bytes'])}."
    )


def _trace(examination: Examination) -> Result:
    subject, runner = as_it_is_trained(examination.subject), examination.runner
    result = partial(examination.result, "trace_memory")
    try:
        outcome = watched(runner, record_timeline, subject)
        timeline, reason = outcome.value, f"the run failed: {outcome.message}"
    except OutOfTime:
        timeline, reason = None, runner.allowance.shortfall()
    if not timeline:
        return result("Nothing was traced.", decided=False, untested=[Untested("its memory", reason)])
    held = sum(operand.values.nbytes for operand in subject.operands.values())
    details: dict[str, Any] = {"peak_bytes": timeline.peak_bytes, "held_before_bytes": held}
    if not timeline.blocks:
        return result("The call allocates nothing through torch.", decided=True, details=details)
    summary = f"The peak is {format_bytes(timeline.peak_bytes)}, besides {format_bytes(held)} of weights and inputs. "
    summary += peak_sentence(timeline)
    if subject.behavior.differentiated:
        summary += (
            " The output carries a graph, so a backward pass is included. Before it the peak is "
            f"{format_bytes(timeline.forward_peak_bytes)}. For inference, trace under torch.no_grad()."
        )
    details |= {
        "forward_peak_bytes": timeline.forward_peak_bytes,
        "peak_seconds": timeline.at_the_peak.start,
        "backward_seconds": timeline.backward_seconds and list(timeline.backward_seconds),
        "course": _course(timeline),
    }
    reason = "it was run eagerly, since its ops cannot be seen otherwise. Compiled, it may need less."
    untested = [Untested("the memory of the compiled code", reason)] if subject.is_compiled else []
    return result(summary, decided=True, details=details, rows=alive_rows(timeline), untested=untested)
