"""The batch size from which baddbmm's threads pay: predicted from two costs, measured around that, and cached."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from statistics import median

import torch

from kernelscope.files import write_atomically
from kernelscope.kernels import build
from kernelscope.measure.race import Control, Race, race
from kernelscope.measure.timing import Alternative, Effort
from kernelscope.quantities import MAX_COUNT

SERIAL = MAX_COUNT  # a grain that no batch exceeds

# torch's GRAIN_SIZE: the multiply-adds that it deems worth a thread.
TORCH_GRAIN = 32_768

# The cost per item is taken from a batch of about this many multiply-adds, which fits the L2 cache.
SLOPE_WORK = 65_536

# Batches from a third of the prediction to eight times it, in half octaves.
LADDER = [2 ** (step / 2) for step in range(-3, 7)]
MAX_PREDICTION = 2**15

# Just past the crossover the gain is slight, and less than that once the workers have gone to sleep.
MARGIN = 1.2

ATTEMPTS = 6
QUIET_EFFICIENCY = 0.9
SAMPLE_SECONDS = 1e-4
EFFORT = Effort(max_seconds=0.25, min_seconds=0.02, min_rounds=11)

Shape = tuple[int, int, int]  # M, K, N
Operator = Callable[..., torch.Tensor]


def fixed_rule(shape: Shape) -> int:
    """The grain that torch's own kernel has used since pytorch/pytorch#98297."""
    return max(TORCH_GRAIN // max(math.prod(shape), 1), 1)


@dataclass(frozen=True)
class Costs:
    """A batch of B takes `call + B·item` seconds on one thread, and `call + fork + B·item/threads` on several."""

    call: float
    fork: float
    item: float
    threads: int

    @property
    def crossover(self) -> float:
        return self.fork / (self.item * (1 - 1 / self.threads))


def time_batches(op: Operator, shape: Shape, dtype: torch.dtype, batches: Sequence[int], attempts: int = 1) -> Race:
    """Each batch as `B serial` and as `B split`, beside a control."""
    m, k, n = shape
    alternatives = []
    for batch in batches:
        operands = [torch.ones(batch, *sides, dtype=dtype, device="cpu") for sides in ((m, n), (m, k), (k, n))]
        for name, grain in (("serial", SERIAL), ("split", 1)):
            call = partial(op, *operands, 1.0, 1.0, grain)
            alternatives.append(Alternative(f"{batch} {name}", call, rewarm=True, sample_seconds=SAMPLE_SECONDS))
    return race(alternatives, EFFORT, control=Control([torch.get_num_threads()]), attempts=attempts)


def measure_costs(op: Operator, shape: Shape, dtype: torch.dtype, attempts: int = 1) -> tuple[Costs, Race]:
    threads = torch.get_num_threads()
    few, many = threads, threads + max(SLOPE_WORK // max(math.prod(shape), 16), 8)
    timed = time_batches(op, shape, dtype, [few, many], attempts)
    samples = timed.samples

    def beyond_few(name: str) -> float:
        return median(a - b for a, b in zip(samples[name].seconds, samples[f"{few} serial"].seconds, strict=True))

    item = max(beyond_few(f"{many} serial") / (many - few), 1e-11)
    fork = max(beyond_few(f"{few} split") + item * (few - 1), 1e-8)
    return Costs(samples[f"{few} serial"].typical_seconds - item * few, fork, item, threads), timed


def best_cut(split_over_serial: Mapping[int, float]) -> int:
    """The grain that loses least if the batches above it are split. One noisy ratio cannot move it far."""
    batches = sorted(split_over_serial)
    first = min(range(len(batches) + 1), key=lambda i: sum(math.log(split_over_serial[b]) for b in batches[i:]))
    padded = [batches[0] / 2, *batches, batches[-1] * 2]
    return max(1, int(math.sqrt(padded[first] * padded[first + 1])))


def _calibrate(op: Operator, shape: Shape, dtype: torch.dtype, threads: int) -> int | None:
    """A disturbance makes threads look worse, so this takes the smaller cut of the two least disturbed attempts."""
    cuts: list[tuple[float, int]] = []
    for _ in range(ATTEMPTS):
        costs, timed = measure_costs(op, shape, dtype)
        if not timed.cores_were_free:
            continue
        batches = sorted({max(2, round(min(costs.crossover, MAX_PREDICTION) * factor)) for factor in LADDER})
        timed = time_batches(op, shape, dtype, batches)
        ratios = {b: timed.ratio(f"{b} split", f"{b} serial").ratio for b in batches}
        speedup, grain = timed.speedups[threads], best_cut(ratios)
        # A cut beyond the ladder means that the prediction itself was disturbed.
        if timed.cores_were_free and (batches[0] <= grain < batches[-1] or grain == 1):
            cuts.append((speedup, grain))
        if sum(speedup >= QUIET_EFFICIENCY * threads for speedup, _ in cuts) >= 2:
            break
    return int(MARGIN * min(grain for _, grain in sorted(cuts)[-2:])) if cuts else None


def calibrated_grain(op: Operator, build_key: str, shape: Shape, dtype: torch.dtype, threads: int) -> int:
    """From the cache, or measured now. While the cores are not free it is torch's rule, and that is not stored."""
    if threads == 1:
        return SERIAL
    name = "-".join(map(str, (*shape, dtype.itemsize, threads)))
    path = build.cache_folder() / "grains" / build_key / name
    with suppress(OSError, ValueError):
        return max(1, int(path.read_text()))
    grain = _calibrate(op, shape, dtype, threads)
    if grain is None:
        return fixed_rule(shape)
    with suppress(OSError):  # a read-only cache costs the next process a calibration, and no more
        write_atomically(path, f"{grain}\n")
    return grain
