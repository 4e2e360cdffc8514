"""What the overlap notebook measures: the built-in model, or a run saved on another machine."""

from dataclasses import replace
from importlib.util import find_spec

import torch

from kernelscope.call.targets import user_path
from kernelscope.errors import UsageError
from kernelscope.examples.overlap.model import UPSTREAM_CAP, Recommender
from kernelscope.kernels.embedding_cache.stages import BLOCKS_PER_MULTIPROCESSOR
from kernelscope.measure import machine
from kernelscope.measure.lane import parse_device
from kernelscope.profile.scans.threads import thread_counts
from kernelscope.results.finding import Untested
from kernelscope.results.result import Result, load

# For each measurement of the built-in model.
SECONDS = 12
QUICK_SECONDS = 2.5

GPU_CAPS = (1, 2, 4, UPSTREAM_CAP, 16, 32, 128)

OWN_INVESTIGATIONS = ("measure_overlap", "cache_hit_rates", "cache_checks")


def usual_caps(device: torch.device) -> list[int]:
    """From one worker to as many as there would be with no cap."""
    if device.type == "cpu":
        return sorted({1, *thread_counts(machine.usable_cores())})
    uncapped = BLOCKS_PER_MULTIPROCESSOR * torch.cuda.get_device_properties(device).multi_processor_count
    return sorted({*GPU_CAPS, uncapped})


def recommender(device: str) -> Recommender:
    """The built-in model. With "auto" it is on a GPU if there is one and Triton is installed."""
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() and find_spec("triton") else "cpu"
    return Recommender(parse_device(device))


def _overlap(model: Recommender, caps: list[int] | None, seconds: float | None, quick: bool, threads: int) -> Result:
    allowed = seconds or (QUICK_SECONDS if quick else SECONDS)
    return model.overlap(caps or usual_caps(model.device), allowed, threads=threads)


def prefetch_beside_step(model: Recommender, caps: list[int] | None, max_seconds: float | None, quick: bool) -> Result:
    """What the prefetch costs a step that uses every core, at each cap on its workers."""
    result = _overlap(model, caps, max_seconds, quick, machine.usable_cores())
    if model.device.type == "cuda":
        return result
    reason = "this run was on the CPU. Run `kernelscope gpu --json FILE` on a GPU, and set `measured` to that file."
    return replace(result, untested=[*result.untested, Untested("a capped grid on CUDA streams", reason)])


def prefetch_with_spare_core(
    model: Recommender, caps: list[int] | None, max_seconds: float | None, quick: bool
) -> Result:
    """The same as `prefetch_beside_step`, with one core left to the prefetch."""
    return _overlap(model, caps, max_seconds, quick, machine.usable_cores() - 1)


def has_spare_core(model: Recommender) -> bool:
    """Whether the step can run on fewer cores than the machine has."""
    return model.device.type == "cpu" and machine.usable_cores() > 1


def saved_overlaps(path: str) -> list[Result]:
    """The results in a saved file, marked as not being from this run."""
    saved = load(user_path(path))
    own = [leaf for leaf in saved._leaves() if leaf.investigation in OWN_INVESTIGATIONS]
    if not own:
        raise UsageError(
            f"{path} holds a result of {saved.investigation}, with no overlap measurement. "
            "Give measured a file from `kernelscope gpu --json FILE`, or a saved result of measure_overlap."
        )
    return [replace(leaf, subject=f"{leaf.subject} (saved {leaf.machine.get('date', 'earlier')})") for leaf in own]
