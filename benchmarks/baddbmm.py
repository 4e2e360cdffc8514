"""baddbmm against torch on every shape with sides 2 to 7, and the calibrated grain against both fixed choices."""

import itertools
from functools import partial
from statistics import geometric_mean

import torch

import kernelscope as ks
from kernelscope.examples.grain_size.baddbmm import operands
from kernelscope.kernels.batched_matmul.grain import SERIAL
from kernelscope.kernels.batched_matmul.products import grain_for
from kernelscope.measure.machine import usable_cores

BATCHES = (4096, 65_536)
GRAIN_SHAPES = ((2, 2, 2), (3, 3, 3), (4, 4, 4), (2, 7, 3), (6, 2, 5), (7, 7, 7))
TOLERANCE = 1.15


def against_torch(batch: int) -> None:
    gains = {}
    for shape in itertools.product(range(2, 8), repeat=3):
        given = operands(batch, shape)
        torch.testing.assert_close(ks.kernels.baddbmm(*given), torch.baddbmm(*given))
        result = ks.compare({"ours": partial(ks.kernels.baddbmm, *given), "torch": partial(torch.baddbmm, *given)})
        gains[shape] = result.rows[1]["ratio"]
    worst, best = min(gains, key=gains.get), max(gains, key=gains.get)
    print(
        f"{torch.get_num_threads()} threads, batch {batch}: {geometric_mean(gains.values()):.1f} times torch's speed "
        f"in geometric mean, from {gains[worst]:.1f} at {worst} to {gains[best]:.1f} at {best}"
    )


def calibration(shape: tuple[int, int, int]) -> None:
    grain, rows = grain_for(shape), []
    for batch in (2**power for power in range(17)):
        call = partial(ks.kernels.baddbmm, *operands(batch, shape))
        for other in (SERIAL, 1):
            result = ks.compare({"fixed": partial(call, grain=other), "calibrated": partial(call, grain=None)})
            rows.append({"batch": batch, **result.rows[1]})
    worst = max(rows, key=lambda row: row["ratio"])
    print(
        f"{shape}, grain {grain}: at worst {worst['ratio']:.2f} times ({worst['low']:.2f} to {worst['high']:.2f}) the "
        f"better choice, at batch {worst['batch']}; shown over {TOLERANCE} at "
        f"{[row['batch'] for row in rows if row['low'] > TOLERANCE]}"
    )


def main() -> None:
    torch.set_num_threads(usable_cores())
    for shape in GRAIN_SHAPES:
        calibration(shape)
    for threads, batch in itertools.product(sorted({1, usable_cores()}), BATCHES):
        torch.set_num_threads(threads)
        against_torch(batch)


if __name__ == "__main__":
    main()
