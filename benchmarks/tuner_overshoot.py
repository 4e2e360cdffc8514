"""How often the tuner runs a size over its budget, and how often it misses the largest size that fits.

Every size's true peak is measured first. The tuner then gets budgets spread between the least and the greatest.
With --openfold FOLDER (see tuner_openfold.py) it also tunes a real block of OpenFold3's pairformer.
"""

import argparse
import importlib
import random
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from tuner_openfold import load_openfold

import kernelscope as ks
from kernelscope.measure.memory import peak_memory
from kernelscope.quantities import format_bytes

KIB = 2**10
MAXIMUM = 256

Chunked = Callable[..., object]


def scratch(size: int) -> Tensor:
    return torch.empty(size, dtype=torch.uint8)


def random_layer(draw: random.Random) -> Callable[[Tensor], Tensor]:
    """It allocates a few blocks: most grow with the rows, some with their square, and some not at all."""
    steps = []
    for _ in range(draw.randint(1, 5)):
        power = draw.choices([0, 1, 2], [2, 8, 0.5])[0]
        unit = draw.choice([1, 1, 2, 3, 4, 8, 16]) * (16 * KIB, KIB, 32)[power]
        steps.append((unit, power, draw.random() < 0.3))

    def layer(x: Tensor) -> Tensor:
        held = []
        for unit, power, frees in steps:
            held.append(scratch(unit * len(x) ** power))
            del held[: -1 if frees else 0]
        return x + 1

    return layer


def random_call(seed: int, through_chunk_layer: bool) -> Chunked:
    """One to three loops, each above a base of its own, and one unchunked step with a high peak."""
    draw = random.Random(seed)
    rows = draw.choice([256, 300, 384, 512])
    loops = [
        (random_layer(draw), torch.ones(rows, draw.choice([1, 16, 64])), draw.choice([0, 100, 256, 700]) * KIB)
        for _ in range(draw.randint(1, 3))
    ]
    flat, place = draw.choice([0, 512, 1000, 1500]) * KIB, draw.randrange(len(loops))

    def call(chunk_size: int) -> Tensor:
        for index, (layer, x, base) in enumerate(loops):
            scratch(flat if index == place else 0)
            held = scratch(base)
            if through_chunk_layer:
                output = ks.tuner.chunk_layer(layer, {"x": x}, chunk_size, 1)
            else:
                output = torch.cat([layer(part) for part in x.split(chunk_size)])
            del held
        return output

    return call


def pairformer_block(folder: Path, residues: int) -> Chunked:
    load_openfold(folder)
    widths = {"c_s": 384, "c_z": 128, "c_hidden_pair_bias": 24, "c_hidden_mul": 128, "c_hidden_pair_att": 32}
    block = importlib.import_module("openfold3.core.model.latent.pairformer").PairFormerBlock(
        **widths,
        no_heads_pair_bias=16,
        no_heads_pair=4,
        transition_type="swiglu",
        transition_n=4,
        pair_dropout=0.0,
        fuse_projection_weights=False,
        inf=1e9,
    )
    for parameter in block.eval().parameters():
        parameter.normal_(std=0.05)
    pairs = (1, residues, residues)
    given = (torch.randn(1, residues, 384), torch.randn(*pairs, 128), torch.ones(1, residues), torch.ones(pairs))
    return partial(block, *given)


def true_peak(call: Chunked, size: int) -> int:
    with peak_memory() as usage:
        call(chunk_size=size)
    return usage.peak


def tunings(call: Chunked, count: int) -> Iterator[tuple[int, int, int, int]]:
    """For each budget: itself, the highest peak that was run, the pick, and the largest size that fits."""
    peaks = {2**power: true_peak(call, 2**power) for power in range(MAXIMUM.bit_length())}
    least, most = max(peaks[1], peaks[2]), max(peaks.values())
    for step in range(count if most > least else 0):
        budget = round(least * (most / least) ** ((step + 0.3) / count))
        result = ks.tune_chunks(call, (), budget=budget, objective="largest", max_chunk_size=MAXIMUM)
        highest = max(probe.peak_bytes or 0 for probe in result.trace)
        yield budget, highest, result.chunk_size, max(size for size, peak in peaks.items() if peak <= budget)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--calls", type=int, default=80, help="random calls of each kind")
    parser.add_argument("--openfold", type=Path)
    parser.add_argument("--residues", type=int, default=128)
    options = parser.parse_args()
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    for name, through_chunk_layer in [("own loops", False), ("chunk_layer", True)] if options.calls else []:
        counts, worst = Counter[str](), 0.0
        for seed in range(options.calls):
            for budget, highest, pick, largest in tunings(random_call(seed, through_chunk_layer), 4):
                counts.update(searches=1, over=int(highest > budget), missed=int(pick < largest))
                worst = max(worst, highest / budget)
        print(
            f"{name}: of {counts['searches']} searches, {counts['over']} ran a size over the budget and "
            f"{counts['missed']} missed the largest size that fits. The highest peak was {worst:.2f} of its budget."
        )
    if options.openfold:
        for budget, highest, pick, largest in tunings(pairformer_block(options.openfold, options.residues), 4):
            print(
                f"PairFormerBlock: budget {format_bytes(budget)}, highest peak {format_bytes(highest)}, "
                f"pick {pick}, largest that fits {largest}",
                flush=True,
            )


if __name__ == "__main__":
    main()
