"""chunk_layer and ChunkSizeTuner against the real ones, and in their place inside OpenFold's own pairformer.

pip install --no-deps --target FOLDER openfold3==0.5.0
pip install --target FOLDER ml_collections
python benchmarks/tuner_openfold.py FOLDER
"""

import argparse
import importlib
import itertools
import sys
from pathlib import Path
from types import ModuleType
from unittest.mock import MagicMock

import torch

import kernelscope as ks

# Imported by the wheel for its data pipeline and its initial weights, which are replaced here.
UNUSED = ("biotite", "biotite.structure", "scipy", "scipy.stats")


def load_openfold(folder: Path) -> ModuleType:
    """Its chunk_utils, without the package's own imports."""
    if "openfold3" not in sys.modules:
        sys.path.append(str(folder))
        sys.modules["openfold3"] = package = ModuleType("openfold3")
        package.__path__ = [str(folder / "openfold3")]
        sys.modules.update({name: MagicMock(AtomArray=type("AtomArray", (), {})) for name in UNUSED})
        sys.modules["scipy.stats"].truncnorm.std = lambda **options: 1.0
        sys.modules["scipy.stats"].truncnorm.rvs = lambda size, **options: torch.zeros(int(size)).numpy()
    return importlib.import_module("openfold3.core.utils.chunk_utils")


def same_outputs(theirs: ModuleType) -> None:
    layers = (
        lambda x, biases: x * biases[0] + biases[1],
        lambda x, biases: (x + biases[0], (x * biases[1]).sum(-1)),
        lambda x, biases: {"a": x - biases[1], "b": {"c": x * biases[0]}},
    )
    shapes = ((7,), (1,), (3, 4), (2, 1, 5))
    cases = list(itertools.product(layers, shapes, (1, 2, 5, 64), (False, True), ("new", "out", "add")))
    refused = 0
    for layer, batch, size, low_mem, mode in cases:
        ones = (1,) * len(batch)
        inputs = {"x": torch.randn(*batch, 3), "biases": [torch.randn(*ones, 3), torch.randn(*ones[1:], batch[-1], 1)]}
        first, second = (None if mode == "new" else layer(**inputs) for _ in range(2))
        ours = ks.tuner.chunk_layer(layer, inputs, size, len(batch), low_mem, first, mode == "add")
        try:
            expected = theirs.chunk_layer(layer, inputs, size, len(batch), low_mem, second, mode == "add")
        except RuntimeError:  # with low_mem, theirs cannot flatten some partly broadcast inputs
            assert low_mem
            refused += 1
        else:
            torch.testing.assert_close(ours, expected, rtol=0, atol=0)
    print(
        f"chunk_layer: equal to theirs, bit for bit, in {len(cases) - refused} cases; theirs raises in {refused} more"
    )


def same_picks(theirs: ModuleType) -> None:
    cases = list(itertools.product((1, 3, 64, 100, 1024), (1, 2, 5, 64, 99, 128, 2000)))
    for maximum, limit in cases:

        def limited(x: torch.Tensor, chunk_size: int, limit: int = limit) -> None:
            if chunk_size > limit:
                raise torch.OutOfMemoryError

        tuners = (theirs.ChunkSizeTuner(), ks.tuner.ChunkSizeTuner())
        picks = {tuner.tune_chunk_size(limited, (torch.ones(1),), maximum) for tuner in tuners}
        assert len(picks) == 1, (maximum, limit, picks)
    print(f"ChunkSizeTuner: the same pick as theirs in {len(cases)} cases")


def inside_the_pairformer(theirs: ModuleType) -> None:
    widths = {"c_s": 32, "c_z": 16, "c_hidden_pair_bias": 8, "c_hidden_mul": 16, "c_hidden_pair_att": 8}
    stack = importlib.import_module("openfold3.core.model.latent.pairformer").PairFormerStack(
        **widths,
        no_heads_pair_bias=2,
        no_heads_pair=2,
        no_blocks=2,
        transition_type="swiglu",
        transition_n=2,
        pair_dropout=0.0,
        fuse_projection_weights=False,
        blocks_per_ckpt=None,
        inf=1e9,
        tune_chunk_size=True,
    )
    for parameter in stack.eval().parameters():
        parameter.normal_(std=0.2)
    given = (torch.randn(1, 48, 32), torch.randn(1, 48, 48, 16), torch.ones(1, 48), torch.ones(1, 48, 48))
    expected, their_layer = stack(*given, chunk_size=256), theirs.chunk_layer
    for swap_layer, options in itertools.product((False, True), ({}, {"budget": "2MiB", "objective": "fastest"})):
        for name, module in list(sys.modules.items()):
            if name.startswith("openfold3.") and "chunk_layer" in vars(module):
                module.chunk_layer = ks.tuner.chunk_layer if swap_layer else their_layer
        stack.chunk_size_tuner = tuner = ks.tuner.ChunkSizeTuner(**options)
        torch.testing.assert_close(stack(*given, chunk_size=256), expected, rtol=1e-4, atol=1e-4)
        trace = tuner.trace
        stack(*given, chunk_size=256)
        assert tuner.trace is trace, "the second pass searched again"
        print(
            f"PairFormerStack with our tuner {options} and {'our' if swap_layer else 'their'} chunk_layer: the same "
            f"output, {sum(probe.full for probe in trace)} full probes of {len(trace)}, then a cache hit"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    theirs = load_openfold(parser.parse_args().folder)
    torch.manual_seed(0)
    with torch.no_grad():
        for check in (same_outputs, same_picks, inside_the_pairformer):
            check(theirs)


if __name__ == "__main__":
    main()
