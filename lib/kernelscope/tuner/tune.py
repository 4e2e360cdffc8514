"""The fastest or the largest chunk size that fits a memory budget."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from typing import Any

import torch

from kernelscope.errors import KernelscopeError, UsageError, unknown_name
from kernelscope.measure import machine
from kernelscope.measure.memory import free_bytes
from kernelscope.measure.progress import progress_bar
from kernelscope.measure.timing import Clock
from kernelscope.quantities import format_bytes, format_seconds, parse_bytes, parse_count, plural
from kernelscope.results.finding import Finding, Untested
from kernelscope.results.result import Result
from kernelscope.tuner import strategies
from kernelscope.tuner.outputs import agreement
from kernelscope.tuner.prober import Prober
from kernelscope.tuner.subject import Subject, checked_call

OBJECTIVES = ("fastest", "largest")
DEFAULT_MAX_CHUNK_SIZE = 1024

# The share of free memory that the default budget leaves for fragmentation and for what torch does not count.
HEADROOM = 0.2

OUTPUT_CHECK = "whether the output depends on the chunk size"
VACUOUS = "the output is all zero or holds no finite number, so agreement shows nothing. Use real weights and inputs."


class NothingFitsError(KernelscopeError, RuntimeError):
    """Not even size 1 fits. `trace` holds the probes, and `result` the whole search."""

    def __init__(self, result: Result) -> None:
        super().__init__(result)
        self.result, self.trace = result, result.trace

    def __str__(self) -> str:
        return self.result.summary


def parse_objective(objective: object) -> str:
    if (name := str(objective).strip().lower()) not in OBJECTIVES:
        raise unknown_name("objective", name, OBJECTIVES)
    return name


def tune_chunks(
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    budget: int | float | str | None = None,
    objective: str = "fastest",
    max_chunk_size: int = DEFAULT_MAX_CHUNK_SIZE,
    clock: Clock = time.perf_counter,
) -> Result:
    """Search for the `chunk_size` of `fn(*args, **kwargs, chunk_size=c)`, in the caller's grad mode.

    `budget` limits the peak that a call allocates, its output included and its inputs not. By default it is most of
    what is free. An exception that ends the search carries the probes so far as `trace`.

    >>> def row_sums(x, chunk_size):
    ...     return torch.cat([(part @ x.T).sum(1) for part in x.split(chunk_size)])
    >>> tune_chunks(row_sums, (torch.rand(1024, 8),), budget="300KiB", objective="largest").chunk_size
    64
    """
    limit = None if budget is None else parse_bytes(budget, "budget")
    objective, maximum = parse_objective(objective), parse_count(max_chunk_size, "max_chunk_size")
    return tune(Subject(checked_call(fn, args, kwargs)), limit, objective, maximum, clock)


def tune(
    subject: Subject, budget: int | None, objective: str, maximum: int, clock: Clock, *, measure: bool = True
) -> Result:
    """Without `measure` there is no budget, not even the default one, and only a failed allocation limits the size."""
    device = subject.device
    if measure and device.type not in ("cpu", "cuda"):
        raise UsageError(f"Peak memory is measured on CPU and CUDA, and {subject.name} runs on {device.type}.")
    limit = budget or (max(1, int((1 - HEADROOM) * free_bytes(device)) - subject.copy_bytes) if measure else None)
    prober = Prober(subject, limit, maximum, clock)
    start = clock()
    try:
        with progress_bar("tune_chunks") as prober.progress:
            bisecting = objective == "largest" and budget is None
            pick = strategies.bisect(prober) if bisecting else strategies.search(prober, objective)
            findings, untested = _check_outputs(prober, pick) if pick and measure else ([], [])
    except BaseException as error:
        with suppress(AttributeError):
            vars(error).setdefault("trace", prober.trace)
        raise
    details = _details(prober, pick, objective, clock() - start)
    if pick and objective == "fastest":
        untested += _untimed(prober)
    result = Result(
        investigation="tune_chunks",
        subject=subject.name,
        summary=_summary(details, findings, untested) if pick else _nothing_fits(prober),
        decided=pick is not None,
        machine=machine.facts(),
        findings=findings,
        untested=untested if pick else [Untested("the chunk size", _nothing_fits(prober))],
        details=details,
        rows=[asdict(probe) for probe in prober.trace],
    )
    if pick is None:
        raise NothingFitsError(result)
    return result


def _details(prober: Prober, pick: int | None, objective: str, seconds: float) -> dict[str, Any]:
    own = [probe for probe in prober.trace if probe.size == pick and probe.full]
    return {
        "chunk_size": pick,
        "objective": objective,
        "budget_bytes": prober.budget,
        "peak_bytes": own[-1].peak_bytes if own else None,
        "call_seconds": min((probe.seconds or 0 for probe in own), default=None),
        "tied": strategies.tied_range(prober, pick) if pick and objective == "fastest" else None,
        "tuning_seconds": seconds,
        "full_calls": prober.full_calls,
        "partial_calls": len(prober.trace) - prober.full_calls,
        "candidates": prober.sizes,
        "predicted_bytes": [prober.forecast.at(size) for size in prober.sizes],
        "row_count": prober.rows,
        "device": str(prober.subject.device),
        "writes_arguments": prober.writes,
        "trace": [asdict(probe) for probe in prober.trace],
    }


def _summary(details: dict[str, Any], findings: list[Finding], untested: list[Untested]) -> str:
    within = f" in {format_bytes(details['budget_bytes'])}" if details["budget_bytes"] else ""
    quality = "the fastest found" if details["objective"] == "fastest" else "the largest"
    text = f"Size {details['chunk_size']:,} is {quality} that fits{within}"
    if details["peak_bytes"] is not None:
        text += (
            f": {format_seconds(details['call_seconds'])} a call, at a peak of {format_bytes(details['peak_bytes'])}"
        )
    if (tied := details["tied"]) and tied[0] < tied[1]:
        text += f". Sizes {tied[0]:,} to {tied[1]:,} are estimated to be tied"
    text += (
        f". Tuning took {format_seconds(details['tuning_seconds'])}, in {plural(details['full_calls'], 'full call')}"
    )
    if details["partial_calls"]:
        text += f" and {plural(details['partial_calls'], 'partial one')}"
    if any(finding.kind == "wrong" for finding in findings):
        return text + ". Warning: the output depends on the size, so do not rely on this pick."
    vacuous = any(item.reason == VACUOUS for item in untested)
    return text + (". Warning: the output is all zero, so the sizes could not be checked to agree." if vacuous else ".")


def _nothing_fits(prober: Prober) -> str:
    least = min(prober.trace, key=lambda probe: (probe.fitted, probe.size))
    if least.outcome == "out_of_memory":
        held = f" with {format_bytes(least.peak_bytes)} allocated" if least.peak_bytes else ""
        return f"No chunk size fits: size {least.size} already ran out of memory{held}. Free some, or shrink the input."
    needed = f"size {least.size} already needs {'' if least.full else 'at least '}{format_bytes(least.peak_bytes or 0)}"
    if least.size > 1:
        needed = f"size 1 is predicted to need {format_bytes(prober.forecast.at(1) or 0)}"
    output = f", of which the output is {format_bytes(prober.output_bytes)}" if prober.output_bytes else ""
    hint = " If the real call needs no gradients, tune under torch.no_grad()." if torch.is_grad_enabled() else ""
    return f"No chunk size fits in {format_bytes(prober.budget or 0)}: {needed}{output}. Raise the budget.{hint}"


def _untimed(prober: Prober) -> list[Untested]:
    reached = max(probe.size for probe in prober.trace)
    left = [size for size in prober.sizes if size > reached and prober.allowed(size)]
    reason = "not run, since the smaller sizes showed no further gain or used up the calls allowed."
    return [Untested(f"the time at sizes from {left[0]:,}", reason)] if left else []


def _check_outputs(prober: Prober, pick: int) -> tuple[list[Finding], list[Untested]]:
    def undecided(reason: str) -> tuple[list[Finding], list[Untested]]:
        return [], [Untested(OUTPUT_CHECK, reason)]

    by_size = dict(prober.digests)
    if len(by_size) < 2:
        return undecided("only one size ran in full.")
    if prober.draws_random:
        return undecided("the function draws random numbers, which each size deals out differently.")
    first, *others = sorted(by_size)
    order = ["wrong", "imprecise", "ties", "vacuous", "same"]
    verdicts = [(*agreement(by_size[first], by_size[size]), size) for size in others]
    kind, how, size = min(verdicts, key=lambda verdict: (order.index(verdict[0]), verdict[2] != pick))
    difference = f"outputs at sizes {first:,} and {size:,} differ {how}"
    if kind == "same":
        return [], []
    if kind == "vacuous":
        return undecided(VACUOUS if by_size[first].shapes else "the function returns no tensor or number.")
    if kind == "ties":
        return undecided(f"the {difference}, which ties could explain.")
    if not _repeatable(prober):
        return undecided(f"the {difference}, but so do two calls at one size, on arguments that differ by rounding.")
    calls = [f"{name} = fn(*args, **kwargs, chunk_size={own})" for name, own in (("a", first), ("b", size))]
    finding = Finding(
        kind=kind,
        severity="error" if kind == "wrong" else "warning",
        key=f"{kind}:{prober.subject.name}:chunk_size",
        summary=f"The {difference}.",
        advice="Look for a step that mixes the rows of a chunk, such as a mean or a softmax, and at the last chunk.",
        data={"sizes": [first, size]},
        repro=None if prober.writes else "\n".join([*calls, "torch.testing.assert_close(a, b)"]),
    )
    return [finding], []


def _repeatable(prober: Prober) -> bool:
    """A sum that cancels, or a chaotic function, turns any rounding into a large difference."""
    earlier, size, count = dict(prober.digests), prober.bounds.low or 1, len(prober.digests)
    prober.probe(size, "time", "again on jittered arguments, to see whether the output repeats", jitter=True)
    return any(agreement(earlier[size], again)[0] not in ("wrong", "imprecise") for _, again in prober.digests[count:])
