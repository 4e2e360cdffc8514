"""All that kernelscope knows of transformers' conventions. The library itself is never imported."""

from typing import Any

from torch import nn

from kernelscope.call.walk import Reached

MASK = "attention_mask"

# Where a model's config keeps its kind of attention. The property without `_internal` would set its sub-configs' too.
ATTENTION_SETTING = "config._attn_implementation_internal"

# These attributes say where a model came from, or what was once done with it. The hash differs in every process.
PROVENANCE = (
    *("name_or_path", "_commit_hash", "transformers_version", "_original_object_hash", "architectures"),
    *("_output_capturing_hooks_installed", "_gradient_checkpointing_func", "config.dtype", "config.problem_type"),
)

# What a label holds where there is nothing to predict.
IGNORED_LABEL = -100

# These are zeros and ones in runs, as a padding mask is, and mark something else.
NO_PADDING_MASKS = (
    *("token_type", "segment", "label", "position", "special_tokens", "global_attention", "head_mask"),
    *("loss_mask", "completion", "assistant", "masked_pos", "mask_time", "observed", "_ids"),
)

CACHE_FIELDS = ("state", "mems", "past_key_values", "past_buckets_states")

# An argument whose name has one of these belongs to that side of an encoder-decoder.
SIDES = {"decoder": "target", "tgt": "target", "trg": "target", "encoder": "memory", "memory": "memory"}


def _has_base(value: Any, *names: str) -> bool:
    return any(kind.__name__ in names for kind in type(value).__mro__)


def is_cache(value: Any) -> bool:
    """Whether it is what a model returns for its own next call."""
    return _has_base(value, "Cache") or (type(value).__name__.endswith("Cache") and not callable(value))


def cache_paths(output: Any) -> list[str]:
    """Of the caches that older models return as plain lists."""
    return [f"output[{name!r}]" for name in CACHE_FIELDS] if _has_base(output, "ModelOutput") else []


def takes_a_batch(module: nn.Module) -> bool:
    return _has_base(module, "PreTrainedModel", "ModelMixin")


def is_idle_hook(hook: Any) -> bool:
    """A model keeps these after it was once asked for hidden states. They act only in a call that asks again."""
    return getattr(hook, "__module__", None) == "transformers.utils.output_capturing"


def side_of(name: str) -> str:
    return next((side for word, side in SIDES.items() if word in name.lower()), "")


def pad_token(reached: Reached) -> int:
    modules = [node.value for node in reached.of_type(nn.Module)]
    configs = [getattr(module, "config", None) for module in modules if takes_a_batch(module)]
    tokens = [getattr(config, "pad_token_id", None) for config in configs]
    tokens += [module.padding_idx for module in modules if isinstance(module, nn.Embedding)]
    return next((token for token in tokens if isinstance(token, int) and token >= 0), 0)
