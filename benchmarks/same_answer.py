"""The checks of batch, precision, repeat and compile on five real models, healthy and with a fault in one module.

    python benchmarks/same_answer.py [CHECK...] [MODEL...] [healthy | planted]

A healthy model must get no error and no warning. A planted fault must be found, in the module that it was put in.
"""

import os
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn

import kernelscope as ks

SENTENCES = ["A short one.", "This sentence is a good deal longer than the other two are.", "Of middling length, this."]
MAX_SECONDS = 900


class Model(NamedTuple):
    module: nn.Module
    kwargs: dict[str, Tensor]
    victim: str  # the module that gets the fault


def _text(name: str, kind: Any, victim: str) -> Model:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return Model(kind.from_pretrained(name), dict(tokenizer(SENTENCES, padding=True, return_tensors="pt")), victim)


def _image(name: str, victim: str) -> Model:
    pixels = nn.functional.interpolate(torch.randn(2, 3, 14, 14), 112, mode="bilinear")
    return Model(transformers.AutoModel.from_pretrained(name), {"pixel_values": pixels}, victim)


def _whisper() -> Model:
    name, seconds = "openai/whisper-tiny", torch.arange(48_000) / 16_000
    tones = [(torch.sin(6.28 * pitch * seconds) / 4 + torch.randn(48_000) / 50).numpy() for pitch in (220, 500)]
    features = transformers.AutoFeatureExtractor.from_pretrained(name)(tones, sampling_rate=16_000, return_tensors="pt")
    return Model(transformers.AutoModel.from_pretrained(name).encoder, dict(features), "layers.2.fc1")


MODELS: dict[str, Callable[[], Model]] = {
    "resnet-50": lambda: _image("microsoft/resnet-50", "encoder.stages.1.layers.2.layer.1.convolution"),
    "MiniLM": lambda: _text(
        "sentence-transformers/all-MiniLM-L6-v2", transformers.AutoModel, "encoder.layer.3.intermediate.dense"
    ),
    "distilgpt2": lambda: _text("distilbert/distilgpt2", transformers.AutoModelForCausalLM, "transformer.h.2.mlp.c_fc"),
    "dinov2-small": lambda: _image("facebook/dinov2-small", "encoder.layer.7.mlp.fc1"),
    "whisper-tiny": _whisper,
}


def _flaky(y: Tensor) -> Tensor:
    """As a race would: right on one thread, and on several a little different each time."""
    return y * (1 + os.urandom(1)[0] / 1000 * (torch.get_num_threads() > 1))


FAULTS: dict[str, Callable[[Tensor], Tensor]] = {
    "batch": lambda y: y - 0.05 * y.mean(0),
    "precision": lambda y: y * (y * 300).square().mean().rsqrt() * (y * 300).float().square().mean().sqrt().to(y.dtype),
    "repeat": _flaky,
    "compile": lambda y: y * 1.2 if torch.compiler.is_compiling() else y,
}


def build(check: str, name: str, *, planted: bool) -> Model:
    torch.manual_seed(0)
    model = MODELS[name]()
    model.module.eval()
    if planted:
        victim, fault = model.module.get_submodule(model.victim), FAULTS[check]
        forward = victim.forward
        victim.forward = lambda x: fault(forward(x))
    return model


def run(check: str, name: str, *, planted: bool) -> bool:
    model = build(check, name, planted=planted)
    start = time.perf_counter()
    result = getattr(ks, f"check_{check}")(model.module, (), model.kwargs, max_seconds=MAX_SECONDS, name=name)
    alarms = [finding for finding in result.findings if finding.severity != "note"]
    named = {finding.data.get("module") for finding in alarms}
    is_right = named == {f"model.{model.victim}"} if planted else result.ok and not alarms
    took, state = time.perf_counter() - start, "planted" if planted else "healthy"
    print(
        f"{'right' if is_right else 'WRONG'} | {check} | {name} | {state} | {took:.0f} s | {result.summary}", flush=True
    )
    for line in [*(f"{each} {each.advice} Script: {bool(each.script)}" for each in alarms), *result.untested]:
        print(f"    {line}", flush=True)
    return is_right


def main(words: list[str], run: Callable[..., bool]) -> int:
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    checks, models, states = (
        [each for each in known if each in words] or known for known in (FAULTS, MODELS, ["healthy", "planted"])
    )
    outcomes = [run(check, name, planted=state == "planted") for check in checks for name in models for state in states]
    print(f"{sum(outcomes)} of {len(outcomes)} right")
    return int(not all(outcomes))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:], run))
