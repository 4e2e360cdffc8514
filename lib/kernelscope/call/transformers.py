"""All that kernelscope knows of transformers' conventions. The library itself is never imported."""

import inspect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from kernelscope.call.walk import Reached

MASK, POSITIONS = "attention_mask", "position_ids"

# What a decoder reads, the likeliest first. An encoder-decoder that is given only labels shifts and reads those.
TOKENS, TARGET_TOKENS = ("input_ids", "inputs_embeds"), ("decoder_input_ids", "decoder_inputs_embeds", "labels")

# With one of these a decoder may rightly see later tokens, as those of an image or of a prefix.
OPEN_THE_MASK = ("token_type_ids", "pixel_values", "perm_mask", "block_sequence_ids")

# transformers tells packed documents by their positions only in a call with neither a mask nor a cache.
FOR_PACKING = ((MASK, None), ("use_cache", False))

# Where a model's config keeps its kind of attention. The property without `_internal` would set its sub-configs' too.
ATTENTION_SETTING = "config._attn_implementation_internal"

# These attributes say where a model came from, or what was once done with it. The hash differs in every process.
PROVENANCE = (
    *("name_or_path", "_commit_hash", "transformers_version", "_original_object_hash", "architectures"),
    *("_output_capturing_hooks_installed", "_gradient_checkpointing_func", "config.dtype", "config.problem_type"),
    "deprecation_warnings",
)

# What a label holds where there is nothing to predict.
IGNORED_LABEL = -100

# These are zeros and ones in runs, as a padding mask is, and mark something else.
NO_PADDING_MASKS = (
    *("token_type", "segment", "label", "position", "special_tokens", "global_attention", "head_mask"),
    *("loss_mask", "completion", "assistant", "masked_pos", "mask_time", "observed", "_ids"),
)

LENGTH_LIMITS = ("max_position_embeddings", "original_max_position_embeddings")

CACHE_FIELDS = ("state", "mems", "past_key_values", "past_buckets_states")

# An argument whose name has one of these belongs to that side of an encoder-decoder.
SIDES = {"decoder": "target", "tgt": "target", "trg": "target", "encoder": "memory", "memory": "memory"}


def _has_base(value: Any, *names: str) -> bool:
    return any(kind.__name__ in names for kind in type(value).__mro__)


def idle_counters(value: Any) -> list[str]:
    """The attributes that count calls and decide no answer. A pipeline counts them only to advise a data set."""
    return ["call_count"] if _has_base(value, "Pipeline") and type(value).__module__.startswith("transformers.") else []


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
    modules = reached.modules
    configs = [getattr(module, "config", None) for module in modules if takes_a_batch(module)]
    tokens = [getattr(config, "pad_token_id", None) for config in configs]
    tokens += [module.padding_idx for module in modules if isinstance(module, nn.Embedding)]
    return next((token for token in tokens if isinstance(token, int) and token >= 0), 0)


def _decodes(model: Any) -> bool:
    is_bidirectional = getattr(model.config, "use_bidirectional_attention", False) in (True, "all")
    if is_bidirectional or getattr(model.config, "is_causal", True) is False:
        return False
    if model.config.is_encoder_decoder:
        return TARGET_TOKENS[0] in inspect.signature(model.forward).parameters
    of_text = (module for module in model.modules() if "Vision" not in type(module).__name__)
    if flags := [module.is_causal for module in of_text if isinstance(getattr(module, "is_causal", None), bool)]:
        return any(flags) or getattr(model.config, "is_decoder", False) is True
    may_be_an_encoder = any(getattr(model.config, name, True) is False for name in ("is_decoder", "causal"))
    has_a_cache = _has_base(model, "GenerationMixin") or hasattr(model.config, "use_cache")
    return has_a_cache and not may_be_an_encoder and getattr(model.config, "attn_type", "uni") == "uni"


def decoder_in(reached: Reached) -> tuple[str, Any] | None:
    """The outermost model with its name, if it says of itself that it is causal."""
    node = next((node for node in reached.of_type(nn.Module) if _has_base(node.value, "PreTrainedModel")), None)
    return (node.name, node.value) if node and _decodes(node.value) else None


def token_names(model: Any) -> tuple[str, ...]:
    return TARGET_TOKENS if model.config.is_encoder_decoder else TOKENS


def longest_sequence(model: Any) -> float:
    """Beyond it, some kinds of rotary positions are rescaled, so that they rightly depend on the length."""
    config = model.config.get_text_config(decoder=True)
    settings = (vars(config), vars(config).get("rope_parameters") or {})
    limits = (each.get(name) for each in settings for name in LENGTH_LIMITS)
    return min((limit for limit in limits if isinstance(limit, int) and limit > 0), default=math.inf)


def can_generate(model: Any) -> bool:
    return _has_base(model, "GenerationMixin")


def context_in(model: Any, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Of a call's arguments, those of the encoder, which stay the same while the decoder goes on."""
    if not model.config.is_encoder_decoder:
        return {name: value for name, value in arguments.items() if side_of(name) == "memory"}
    given = {name: value for name, value in arguments.items() if isinstance(value, Tensor) or side_of(name) == "memory"}
    return {name: value for name, value in given.items() if side_of(name) != "target" and name != "labels"}


class _Reached(Exception):
    """Ends a call that has come to the model."""


def arguments_given(model: Any, run: Callable[[], Any]) -> dict[str, Any]:
    """What a function around the model passes to it. Nothing if it calls only the model's parts."""
    given: dict[str, Any] = {}

    def note(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        given.update(zip(inspect.signature(model.forward).parameters, args, strict=False), **kwargs)
        raise _Reached

    with model.register_forward_pre_hook(note, with_kwargs=True, prepend=True), suppress(_Reached):
        run()
    return given


class CannotDecode(Exception):
    """The model returns no cache, or no score for each token."""


def _forward(model: Any, tokens: Tensor, **keywords: Any) -> tuple[Tensor, Any]:
    of_ids, of_embeddings = token_names(model)[:2]
    given = {of_embeddings: tokens} if tokens.is_floating_point() else {of_ids: tokens}
    output = model(**given, **keywords, return_dict=True)
    scores = output.get("logits", output.get("last_hidden_state"))
    if scores is None or scores.ndim < 3:
        raise CannotDecode("it gives no score for each token")
    return scores, output


def in_one_pass(model: Any, tokens: Tensor, context: Mapping[str, Any]) -> Tensor:
    return _forward(model, tokens, **context)[0]


def in_pieces(model: Any, pieces: Sequence[Tensor], context: Mapping[str, Any], *, counts: bool) -> Iterator[Tensor]:
    """As a loop of the user's own would, which hands back the cache. If it `counts`, it passes the positions too."""
    keywords, start = dict(context), 0
    for piece in pieces:
        if counts:
            keywords[POSITIONS] = torch.arange(start, start := start + piece.shape[1], device=piece.device)[None]
        scores, output = _forward(model, piece, **keywords, use_cache=True)
        if not (caches := {name: output[name] for name in output if name in ("cache", "cache_params", *CACHE_FIELDS)}):
            raise CannotDecode("it returns no cache")
        keywords |= caches
        if model.config.is_encoder_decoder:
            keywords.setdefault("encoder_outputs", (output["encoder_last_hidden_state"],))
        yield scores


def generated(model: Any, tokens: Tensor, context: Mapping[str, Any], prompt: int, padding: int, cache: str) -> Tensor:
    """The scores of `generate` from the prompt's last token on, when it is made to choose these tokens."""
    mask = nn.functional.pad(torch.ones_like(tokens[:, :prompt]), (padding, 0))
    pad = getattr(model.config, "pad_token_id", None)
    pad = pad if isinstance(pad, int) and pad >= 0 else 0
    tokens = nn.functional.pad(tokens, (padding, 1), value=pad)

    def force(chosen: Tensor, scores: Tensor) -> Tensor:
        return torch.full_like(scores, -math.inf).scatter_(1, tokens[:, chosen.shape[1], None].long(), 0)

    generate, start = type(model).generate, tokens[:, : mask.shape[1]]
    keywords: dict[str, Any] = {"input_ids": start, MASK: mask}
    if model.config.is_encoder_decoder:  # its own `generate` may put other tokens in front, as Whisper's does
        generate = next(kind for kind in type(model).__mro__ if kind.__name__ == "GenerationMixin").generate  # type: ignore[attr-defined]
        keywords = {"decoder_input_ids": start, "decoder_start_token_id": start[:, 0].tolist()}
    keywords |= {"do_sample": False, "num_beams": 1, "num_return_sequences": 1, "eos_token_id": None}
    keywords |= {"use_cache": True, "disable_compile": True, "output_logits": True, "return_dict_in_generate": True}
    keywords |= {"cache_implementation": cache} if cache == "static" else {}
    steps = tokens.shape[1] - start.shape[1]
    output = generate(model, **context, **keywords, max_new_tokens=steps, logits_processor=[force])
    return torch.stack(output.logits, 1)


def takes_padding(model: Any) -> bool:
    """On the left of a prompt."""
    return not model.config.is_encoder_decoder and MASK in inspect.signature(model.forward).parameters
