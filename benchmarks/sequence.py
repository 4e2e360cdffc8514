"""check_sequence on real models: healthy in two dtypes, and with a fault planted in one layer.

    python benchmarks/sequence.py [WORD...]

Words pick the cases whose names have them all, as `healthy` or `t5 bfloat16` do. The faults are model-written.
"""

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor, nn

import kernelscope as ks

TEXTS = (
    "The river rose through the night, and by morning the lower fields and the road to the mill lay under water.",
    "A decoder that is right gives the same scores for each token, whether it reads them all at once or one by one.",
)
TOKENS = 20

Keywords = dict[str, Any]


@dataclass(frozen=True)
class Model:
    """A fault is planted in the modules at these paths. GPT-2 and Whisper have positions only before the layers."""

    name: str
    kind: str
    attention: str
    positions: str


MODELS = (
    Model("distilbert/distilgpt2", "AutoModelForCausalLM", "transformer.h.3.attn", "transformer.wpe"),
    Model("HuggingFaceTB/SmolLM2-135M", "AutoModelForCausalLM", *["model.layers.17.self_attn"] * 2),
    Model("google-t5/t5-small", "AutoModelForSeq2SeqLM", *["decoder.block.3.layer.0.SelfAttention"] * 2),
    Model(
        "openai/whisper-tiny",
        "AutoModelForSpeechSeq2Seq",
        "model.decoder.layers.2.self_attn",
        "model.decoder.embed_positions",
    ),
)


def arguments(model: Any) -> Keywords:
    ids = torch.tensor(
        [row[:TOKENS] for row in transformers.AutoTokenizer.from_pretrained(model.name_or_path)(TEXTS).input_ids]
    )
    if not model.config.is_encoder_decoder:
        return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    if model.main_input_name == "input_ids":
        return {"input_ids": ids.flip(0), "decoder_input_ids": nn.functional.pad(ids[:, :-1], (1, 0))}
    chirp = torch.linspace(0, 300, 80_000).square().sin().numpy()
    extractor = transformers.AutoFeatureExtractor.from_pretrained(model.name_or_path)
    features = extractor(chirp, sampling_rate=16_000, return_tensors="pt").input_features
    return {"input_features": features.to(model.dtype), "decoder_input_ids": ids[:1]}


def see_one_ahead(module: nn.Module, args: tuple[Tensor, ...], kwargs: Keywords) -> tuple[Any, Keywords]:
    hidden = args[0] if args else kwargs["hidden_states"]
    mask = hidden.new_full((1, 1, *[hidden.shape[1]] * 2), torch.finfo(hidden.dtype).min).triu(2)
    return args, kwargs | {"mask" if "mask" in kwargs else "attention_mask": mask}


def lose_the_position(module: nn.Module, args: tuple[Tensor, ...], kwargs: Keywords) -> tuple[Any, Keywords] | None:
    """A single token is taken for the first, or in T5 its distances to the others are reversed."""
    if (args[0] if args else kwargs["hidden_states"]).shape[1] > 1:
        return None
    if "position_embeddings" in kwargs:
        cos, sin = kwargs["position_embeddings"]
        return args, kwargs | {"position_embeddings": (torch.ones_like(cos), torch.zeros_like(sin))}
    if "position_bias" in kwargs:
        return args, kwargs | {"position_bias": kwargs["position_bias"].flip(-1)}
    if "position_ids" in kwargs:
        return args, kwargs | {"position_ids": torch.zeros_like(kwargs["position_ids"])}
    return (torch.zeros_like(args[0]),), kwargs


def spoil_the_cache(module: Any, args: Any, kwargs: Keywords, output: Any) -> None:
    """The stored keys are scaled again at each step."""
    if (cache := kwargs.get("cache", kwargs.get("past_key_values"))) is not None:
        getattr(cache, "self_attention_cache", cache).layers[module.layer_idx].keys.mul_(0.9)


FAULTS: dict[str, Callable[[nn.Module], AbstractContextManager[Any]]] = {
    "healthy": lambda module: nullcontext(),
    "mask": lambda module: module.register_forward_pre_hook(see_one_ahead, with_kwargs=True),
    "positions": lambda module: module.register_forward_pre_hook(lose_the_position, with_kwargs=True),
    "cache": lambda module: module.register_forward_hook(spoil_the_cache, with_kwargs=True),
}


def is_right(case: Model, dtype: str, fault: str) -> bool:
    model = getattr(transformers, case.kind).from_pretrained(case.name, dtype=dtype).eval()
    path, kwargs = case.positions if fault == "positions" else case.attention, arguments(model)
    with FAULTS[fault](model.get_submodule(path)):
        start, cpu = time.perf_counter(), sum(os.times()[:4])
        result = ks.check_sequence(model, (), kwargs, max_seconds=600)
        seconds, cpu = time.perf_counter() - start, sum(os.times()[:4]) - cpu
    alarms = [each for each in result.findings if each.severity != "note"]
    is_named = not result.ok and bool(alarms) and all(path in (each.data.get("module") or "") for each in alarms)
    right = result.ok and not alarms if fault == "healthy" else is_named
    print(f"{'ok    ' if right else 'MISSED'} {seconds:5.1f} s, {cpu:5.1f} s of CPU  {case.name} {dtype} {fault}")
    print(*(f"        {each}\n" for each in (*alarms, *result.untested)), sep="", end="", flush=True)
    return right


def cases(words: list[str]) -> Iterator[tuple[Model, str, str]]:
    for case in MODELS:
        for dtype in ("float32", "bfloat16"):
            names = {fault: f"{case.name} {dtype} {fault}" for fault in FAULTS}
            yield from ((case, dtype, fault) for fault, name in names.items() if all(word in name for word in words))


def main(words: list[str]) -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    outcomes = {case: is_right(*case) for case in cases(words)}
    healthy = [right for (*_, fault), right in outcomes.items() if fault == "healthy"]
    print(f"{sum(healthy)} of {len(healthy)} healthy models pass")
    print(f"{sum(outcomes.values()) - sum(healthy)} of {len(outcomes) - len(healthy)} faults have their layer named")


if __name__ == "__main__":
    main(sys.argv[1:])
