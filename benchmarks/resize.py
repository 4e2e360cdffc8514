"""resize_bilinear against torch on one RGB image, in each layout, with and without antialiasing."""

import argparse
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import interpolate

import kernelscope as ks
from kernelscope.examples.benchmarks.resizes import LAYOUTS, RESIZES
from kernelscope.quantities import format_seconds

SECONDS_PER_COMPARISON = 1


def compare(baseline: partial[Tensor], other: partial[Tensor]) -> dict[str, float]:
    return ks.compare({"baseline": baseline, "other": other}, max_seconds=SECONDS_PER_COMPARISON).rows[1]


def measure(sides: tuple[int, int], size: tuple[int, int], antialias: bool, threads: int) -> list[str]:
    hwc = torch.randint(256, (*sides, 3), dtype=torch.uint8)
    images = {name: build(hwc) for name, build in LAYOUTS.items()}
    ours = {name: partial(ks.kernels.resize_bilinear, x, size, antialias=antialias) for name, x in images.items()}
    torchs = {name: partial(interpolate, x, size, mode="bilinear", antialias=antialias) for name, x in images.items()}
    exact = interpolate(images["contiguous"].double(), size, mode="bilinear", antialias=antialias)
    for call in ours.values():
        torch.testing.assert_close(call().double(), exact.round(), atol=1, rtol=0)

    cells = []
    for name in LAYOUTS:
        row = compare(torchs[name if threads == 1 else "channels_last"], ours[name])
        cells.append(f"{format_seconds(row['seconds'])}, {1 / row['ratio']:.1f}×")
    row = compare(ours["channels_last"], ours["unsqueezed"])
    return [*cells, f"{row['ratio']:.3f} ({row['low']:.3f} to {row['high']:.3f})"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    counts = parser.parse_args().threads
    torch.manual_seed(0)
    print("Our time, and our speed over torch's: on the same layout with one thread, on channels_last with more.\n")
    header = ["threads", "antialias", "resize", *LAYOUTS, "unsqueezed / channels_last"]
    print("|", " | ".join(header), "|\n|" + " --- |" * len(header))
    for threads in counts:
        torch.set_num_threads(threads)
        for antialias in (True, False):
            for sides, size in RESIZES:
                labels = [str(threads), "yes" if antialias else "no", "{}×{} to {}×{}".format(*sides, *size)]
                print("|", " | ".join(labels + measure(sides, size, antialias, threads)), "|", flush=True)


if __name__ == "__main__":
    main()
