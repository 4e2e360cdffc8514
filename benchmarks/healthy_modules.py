"""`ks.check` on thirty healthy modules from torch.nn and transformers, in eval and in train mode.

    python benchmarks/healthy_modules.py [NAME...]

Each alarm's script is run in plain torch. One that fails there is a fault of the module's. Any other may be false.
"""

import sys
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers
from torch import nn, randn

import kernelscope as ks
from kernelscope.worker.processes import isolate

Built = tuple[nn.Module, tuple[Any, ...], dict[str, Any]]

SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 64}
TEXT = {**SIZES, "vocab_size": 99}


def plain(module: nn.Module, *args: Any) -> Built:
    return module, args, {}


def of_config(name: str, **sizes: Any) -> nn.Module:
    model: nn.Module = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(name, **sizes))
    return model


def text(name: str, **sizes: Any) -> Built:
    mask = (torch.arange(10) < torch.tensor([[10], [7], [4]])).long()
    inputs = {"input_ids": torch.randint(3, 99, (3, 10)), "attention_mask": mask}
    if name == "t5":
        inputs["decoder_input_ids"] = torch.randint(3, 99, (3, 5))
    return of_config(name, **sizes), (), inputs


def image(name: str, **sizes: Any) -> Built:
    return of_config(name, **sizes), (randn(2, 3, 32, 32),), {}


MODULES: dict[str, Callable[[], Built]] = {
    "Linear": lambda: plain(nn.Linear(16, 8), randn(4, 5, 16)),
    "Bilinear": lambda: plain(nn.Bilinear(6, 5, 4), randn(3, 6), randn(3, 5)),
    "Conv1d": lambda: plain(nn.Conv1d(4, 6, 3, groups=2), randn(2, 4, 12)),
    "Conv2d": lambda: plain(nn.Conv2d(3, 8, 3, padding=1), randn(2, 3, 10, 12)),
    "Conv3d": lambda: plain(nn.Conv3d(2, 4, 3), randn(2, 2, 5, 6, 7)),
    "ConvTranspose2d": lambda: plain(nn.ConvTranspose2d(4, 3, 4, 2), randn(2, 4, 5, 6)),
    "BatchNorm1d": lambda: plain(nn.BatchNorm1d(6), randn(8, 6)),
    "LayerNorm": lambda: plain(nn.LayerNorm(16), randn(4, 5, 16)),
    "RMSNorm": lambda: plain(nn.RMSNorm(16), randn(4, 5, 16)),
    "GroupNorm": lambda: plain(nn.GroupNorm(2, 4), randn(2, 4, 5, 6)),
    "Embedding": lambda: plain(nn.Embedding(20, 8, padding_idx=0), torch.randint(20, (3, 7))),
    "EmbeddingBag": lambda: plain(nn.EmbeddingBag(20, 8), torch.randint(20, (3, 7))),
    "LSTM": lambda: plain(nn.LSTM(6, 8, 2, dropout=0.2, batch_first=True), randn(3, 5, 6)),
    "GRU": lambda: plain(nn.GRU(6, 8, bidirectional=True), randn(5, 3, 6)),
    "MultiheadAttention": lambda: plain(nn.MultiheadAttention(16, 4, 0.1, batch_first=True), *[randn(3, 5, 16)] * 3),
    "TransformerEncoderLayer": lambda: plain(nn.TransformerEncoderLayer(16, 4, 32, batch_first=True), randn(3, 5, 16)),
    "TransformerDecoderLayer": lambda: plain(nn.TransformerDecoderLayer(16, 4, 32), randn(5, 3, 16), randn(7, 3, 16)),
    "Dropout2d": lambda: plain(nn.Dropout2d(0.3), randn(2, 4, 5, 6)),
    "Upsample": lambda: plain(nn.Upsample(scale_factor=2, mode="bilinear"), randn(2, 3, 5, 6)),
    "spectral_norm": lambda: plain(nn.utils.parametrizations.spectral_norm(nn.Linear(6, 5)), randn(4, 6)),
    "bert": partial(text, "bert", **TEXT),
    "roberta": partial(text, "roberta", **TEXT),
    "distilbert": partial(text, "distilbert", vocab_size=99, dim=32, n_layers=2, n_heads=4, hidden_dim=64),
    "llama": partial(text, "llama", **TEXT, num_key_value_heads=2),
    "qwen2": partial(text, "qwen2", **TEXT, num_key_value_heads=2),
    "gpt2": partial(text, "gpt2", vocab_size=99, n_embd=32, n_layer=2, n_head=4, n_positions=64),
    "t5": partial(text, "t5", vocab_size=99, d_model=32, d_kv=8, d_ff=64, num_layers=1, num_heads=4),
    "vit": partial(image, "vit", **SIZES, image_size=32, patch_size=8),
    "convnext": partial(image, "convnext", num_stages=2, hidden_sizes=[8, 16], depths=[1, 1], drop_path_rate=0.1),
    "resnet": partial(image, "resnet", embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1]),
}


def fails_in_plain_torch(finding: ks.Finding) -> bool:
    return bool(finding.script) and isolate(lambda: exec(finding.script or "", {}), timeout=60).status != "done"


def main(names: list[str]) -> int:
    transformers.logging.set_verbosity_error()
    counts = Counter[str]()
    for name in names or MODULES:
        for mode in ("eval", "train"):
            torch.manual_seed(0)
            built, start = MODULES[name](), time.perf_counter()
            built[0].train(mode == "train")
            result = ks.check(*built, name=name)
            print(f"{name}, {mode}, {time.perf_counter() - start:.1f} s: {result.summary}", flush=True)
            counts["passed" if result.ok else "with an error" if result.decided else "undecided"] += 1
            for item in result.untested:
                print(f"  untested: {item}")
            for finding in (finding for finding in result.findings if finding.severity != "note"):
                judgement = "confirmed" if fails_in_plain_torch(finding) else "UNCONFIRMED"
                counts[f"{judgement} {finding.severity}s"] += 1
                print(f"  {judgement}: {finding}")
    print(dict(counts))
    return int(any(outcome.startswith(("UNCONFIRMED", "undecided")) for outcome in counts))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
