"""`ks.check` with all its defaults on stock architectures of transformers and diffusers, built from small configs.

    python benchmarks/stock_models.py [--every N] [--first K] [NAME...]

Each error is then confirmed in plain torch: by its script, or by the two calls that it speaks of.
"""

import argparse
import contextlib
import copy
import os
import subprocess
import sys
import time
import warnings
from collections import Counter
from collections.abc import Iterator
from typing import Any

os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "KERNELSCOPE_NO_PROGRESS": "1"}

import diffusers
import torch
import transformers
from transformers.models.auto import modeling_auto as auto

import kernelscope as ks

MAX_WEIGHTS = 3_000_000
VOCABULARY, LENGTHS, SIDE = 120, (12, 5, 9), 32

SIZES = {
    32: "hidden_size d_model n_embd dim emb_dim embedding_size embed_dim word_embed_proj_dim pooler_hidden_size "
    "image_size",
    48: "intermediate_size ffn_dim d_ff n_inner d_inner hidden_dim encoder_ffn_dim decoder_ffn_dim dff ffn_hidden_size "
    "moe_intermediate_size shared_expert_intermediate_size intermediate_size_mlp",
    2: "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers num_decoder_layers "
    "num_encoder_layers num_experts_per_tok",
    4: "num_attention_heads num_key_value_heads n_head n_heads num_heads encoder_attention_heads "
    "decoder_attention_heads num_local_experts num_experts n_routed_experts linear_num_value_heads "
    "linear_num_key_heads",
    8: "head_dim d_kv patch_size rotary_dim linear_key_head_dim linear_value_head_dim",
    VOCABULARY: "vocab_size decoder_vocab_size",
}
TASKS = {
    "text": (auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES),
    "text to text": (auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,),
    "image": (auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,),
}

Case = tuple[torch.nn.Module, dict[str, Any]]


def small_config(model_type: str) -> Any:
    usual = transformers.AutoConfig.for_model(model_type)
    given = usual.to_dict()
    sizes = {name: size for size, names in SIZES.items() for name in names.split() if type(given.get(name)) is int}
    tokens = {name: 1 for name in given if name.endswith("_token_id") and type(given[name]) is int}
    sizes |= {name: token for name, token in tokens.items() if given[name] >= VOCABULARY}
    for name in ("layer_types", "mlp_layer_types"):
        if given.get(name):
            sizes[name] = [given[name][0], given[name][-1]]
    for name, small in (("hidden_sizes", 16), ("depths", 1)):
        if isinstance(given.get(name), list | tuple):
            sizes[name] = [small] * len(given[name])
    return type(usual)(**sizes)


def of_transformers(task: str, model_type: str, class_name: str) -> Case:
    config, kind = small_config(model_type), getattr(transformers, class_name)
    with torch.device("meta"):
        if kind(copy.deepcopy(config)).num_parameters() > MAX_WEIGHTS:
            raise MemoryError
    if task == "image":
        return kind(config), {"pixel_values": torch.randn(3, 3, SIDE, SIDE)}
    mask = (torch.arange(max(LENGTHS)) < torch.tensor(LENGTHS)[:, None]).long()
    ids = torch.randint(4, VOCABULARY, mask.shape).masked_fill(mask == 0, getattr(config, "pad_token_id", 0) or 0)
    decoder = {"decoder_input_ids": torch.randint(4, VOCABULARY, (3, 7))} if task == "text to text" else {}
    return kind(config), {"input_ids": ids, "attention_mask": mask, **decoder}


def of_diffusers(name: str) -> Case:
    blocks = {"block_out_channels": (16, 32), "norm_num_groups": 8, "layers_per_block": 1}
    sample, timestep, text = torch.randn(3, 4, 16, 16), torch.tensor([10, 500, 900]), torch.randn(3, 7, 24)
    coders = {"down_block_types": ("DownEncoderBlock2D",) * 2, "up_block_types": ("UpDecoderBlock2D",) * 2}
    transformer = {"num_attention_heads": 2, "attention_head_dim": 8, "num_layers": 2, "sample_size": 16}
    settings, kwargs = {
        "UNet2DModel": (
            {**blocks, "in_channels": 4, "out_channels": 4, "down_block_types": ("DownBlock2D", "AttnDownBlock2D")}
            | {"up_block_types": ("AttnUpBlock2D", "UpBlock2D")},
            {"sample": sample, "timestep": timestep},
        ),
        "UNet2DConditionModel": (
            {**blocks, "cross_attention_dim": 24, "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D")}
            | {"up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D")},
            {"sample": sample, "timestep": timestep, "encoder_hidden_states": text},
        ),
        "AutoencoderKL": ({**blocks, **coders, "in_channels": 4}, {"sample": sample}),
        "VQModel": ({**blocks, **coders, "in_channels": 4}, {"sample": sample}),
        "DiTTransformer2DModel": (
            transformer,
            {"hidden_states": sample, "timestep": timestep, "class_labels": torch.tensor([1, 7, 3])},
        ),
        "PixArtTransformer2DModel": (
            {**transformer, "cross_attention_dim": 16, "caption_channels": 24, "use_additional_conditions": False},
            {"hidden_states": sample, "timestep": timestep, "encoder_hidden_states": text},
        ),
    }[name]
    return getattr(diffusers, name)(**settings), kwargs


def architectures() -> Iterator[tuple[str, tuple[str, ...]]]:
    for name in ("UNet2DModel", "UNet2DConditionModel", "AutoencoderKL", "VQModel"):
        yield name, ()
    yield from ((f"{name}Transformer2DModel", ()) for name in ("DiT", "PixArt"))
    seen = set()
    for task, mappings in reversed(TASKS.items()):
        for model_type, names in (pair for mapping in mappings for pair in mapping.items()):
            if model_type not in seen:
                seen.add(model_type)
                yield model_type, (task, model_type, names if isinstance(names, str) else names[0])


def differs(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.shape != b.shape or not torch.allclose(a, b, rtol=0, atol=1e-4 * b.abs().max().item(), equal_nan=True)


def is_confirmed(finding: ks.Finding, model: torch.nn.Module, kwargs: dict[str, Any]) -> bool:
    with torch.no_grad():
        whole = model(**kwargs)[0]
        if finding.kind == "dropout_in_eval":
            return differs(model(**kwargs)[0], whole)
        if finding.kind == "wrong" and finding.cause.startswith("batch:"):  # a sample by itself, without its padding
            sample = {
                name: each[1:2, : LENGTHS[1]] if each.shape[1:] == LENGTHS[:1] else each[1:2]
                for name, each in kwargs.items()
            }
            alone = model(**sample)[0]
            return differs(whole[1:2, : alone.shape[1]], alone)
    if finding.script:
        return subprocess.run([sys.executable, "-c", finding.script], capture_output=True, check=False).returncode != 0
    return False


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--every", type=int, default=1, help="Take one architecture in so many.")
    parser.add_argument("--first", type=int, default=0)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    counts = Counter[str]()
    for name, recipe in list(architectures())[options.first :: options.every]:
        if options.names and name not in options.names:
            continue
        torch.manual_seed(0)
        try:
            with contextlib.redirect_stdout(None):
                model, kwargs = of_transformers(*recipe) if recipe else of_diffusers(name)
                with torch.no_grad():
                    model.eval()(**kwargs)
        except Exception:
            counts["not built from a small config"] += 1
            continue
        start = time.perf_counter()
        result = ks.check(model, (), kwargs)
        counts[verdict := result.details["verdict"]] += 1
        print(f"{name}: {verdict} ({time.perf_counter() - start:.1f} s)")
        for finding in (each for each in result.findings if each.severity != "note"):
            is_error = finding.severity == "error"
            state = (
                ("confirmed" if is_confirmed(finding, model, kwargs) else "NOT CONFIRMED") if is_error else "warning"
            )
            counts[f"{state} errors" if is_error else "warnings"] += 1
            print(f"    {state}: {finding.summary}")
        print(*(f"    not checked: {item}\n" for item in result.untested if item.essential), end="", flush=True)
    print(dict(counts))


if __name__ == "__main__":
    main()
