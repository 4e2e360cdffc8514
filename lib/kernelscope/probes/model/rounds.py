"""Paired timing of a model or its ops, on the caller's threads while the cores are free and otherwise on one."""

from collections.abc import Sequence

import torch

from kernelscope.measure.statistics import Ratio, paired_ratio, rounds_needed
from kernelscope.measure.threadpool import MAX_CONTROL_SECONDS, NO_SCALING, control_speedup, controls, scales
from kernelscope.measure.timing import Alternative, Effort, Samples, run_rounds
from kernelscope.results.finding import Untested

AS_GIVEN = "as given"
CONTROL_EFFORT = Effort(max_seconds=0.2, min_seconds=0.1, min_rounds=5)


def cores_are_free(threads: int) -> bool:
    """Asked before and after a model's rounds. Within them, its change of thread count would empty oneDNN's cache."""
    if threads == 1 or torch.cuda.is_initialized():
        return True
    return scales(
        control_speedup(run_rounds(controls([threads], MAX_CONTROL_SECONDS), CONTROL_EFFORT), threads), threads
    )


def on_one_thread(threads: int) -> Untested:
    return Untested(f"timing on {threads} threads", f"{NO_SCALING} One thread was used.")


def against_given(samples: Samples, names: Sequence[str]) -> dict[str, Ratio]:
    return {name: paired_ratio(samples[name].seconds, samples[AS_GIVEN].seconds, len(names)) for name in names}


def race(
    given: Alternative, others: Sequence[Alternative], seconds: float, beside: Sequence[Alternative] = ()
) -> Samples:
    """Rounds until each of the others has a verdict against the given one, or the time is over."""
    names = [other.name for other in others]

    def settled(samples: Samples) -> bool:
        return all(ratio.verdict != "inconclusive" for ratio in against_given(samples, names).values())

    return run_rounds([given, *others, *beside], Effort(seconds, seconds / 20, rounds_needed(len(names))), settled)
