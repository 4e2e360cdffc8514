"""Record models on one build of torch, and compare with those recordings on another.

    python benchmarks/same_recording.py record FOLDER
    OTHER_PYTHON benchmarks/same_recording.py compare FOLDER

Each model should pass, and its twin with one changed module should fail in that module.
"""

import sys
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import nn

import kernelscope as ks


def models() -> Iterator[tuple[str, nn.Module, torch.Tensor, str, nn.Module]]:
    """Each with its input, and the name and replacement of one module."""
    mlp = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 8))
    yield "mlp", mlp, torch.randn(5, 32), "1", nn.GELU("tanh")
    layers = nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.AvgPool2d(3, padding=1), nn.Conv2d(16, 4, 3)
    pool = nn.AvgPool2d(3, padding=1, count_include_pad=False)
    yield "convolutions", nn.Sequential(*layers), torch.randn(2, 3, 32, 32), "3", pool
    layer = nn.TransformerEncoderLayer(64, 4, 128, dropout=0, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 3, enable_nested_tensor=False)
    yield "encoder", encoder, torch.randn(2, 17, 64), "layers.1.norm1", nn.LayerNorm(64, eps=1e-2)
    yield "lstm", nn.Sequential(nn.Tanh(), nn.LSTM(16, 32, 2)), torch.randn(9, 2, 16), "0", nn.Hardtanh()


def main(step: str, folder: str) -> None:
    torch.manual_seed(0)
    print("torch", torch.__version__)
    for name, model, x, changed, replacement in models():
        path, weights = Path(folder, f"{name}.json"), Path(folder, f"{name}.pt")
        if step == "record":
            ks.record(model, (x,), path=path)
            torch.save(model.state_dict(), weights)
            print(name, f"{path.stat().st_size:,} bytes")
            continue
        model.load_state_dict(torch.load(weights, weights_only=True))
        print(name, ks.same(path, model).headline)
        model.set_submodule(changed, replacement)
        print(f"{name} with another {changed}:", ks.same(path, model).headline)


if __name__ == "__main__":
    if len(sys.argv) != 3 or sys.argv[1] not in ("record", "compare"):
        sys.exit(__doc__)
    main(*sys.argv[1:])
