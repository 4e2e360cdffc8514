"""Small configs for any architecture, by the names that its own config gives its sizes."""

import re
from collections.abc import Iterator
from typing import Any

VOCABULARY, WINDOW, MAX_LAYERS = 128, 6, 4

# The second config is this many times as wide, and has windows this many times as long.
WIDER, LONGER = 2, 3

WIDTH = (
    r"hidden_size|d_model|n_embd|emb_dim|embedding_(size|dim)|word_embed_proj_dim|lru_width|(in|out)put_embedding_size"
)
LAYERS = r"(num_(hidden_|decoder_|encoder_)?|n_|decoder_|encoder_)layers?|num_blocks"
KV_HEADS = r"(swa_)?num_(key_value|kv)_heads|num_query_groups"

# The first pattern that a setting's whole name matches gives its size, which the second config multiplies by the last.
SIZES = (
    (r"\w*vocab_size(_per_layer_input|_base)?|\w*hash_byte_group_vocab", VOCABULARY, WIDER),
    (WIDTH, 64, WIDER),
    (r"mamba_d_ssm|attention_hidden_size", 128, WIDER),
    (r"(mamba|ssm)?_?(n|num)_heads(?<!^num_heads)(?<!^n_heads)", 8, WIDER),
    (r"\w*(attention|linear_num_key|linear_num_value|linear_num|index_n)_heads|n_heads?|num_heads", 4, WIDER),
    (r"qk_head_dim", 32, 1),
    (r"\w*head_?dim|d_head|dim_head|mamba_d_head|kv_channels|attention_head_size", 16, 1),
    (r"\w*intermediate_size\w*|\w*ffn_(dim|hidden_size)|dff|dim_ff|d_inner|feed_forward_size|n_inner", 64, WIDER),
    (r"\w*_rank|hc_lowrank|hidden_size_per_layer_input|ple_embed_dim|\w*_embed_dim|router_hidden_size", 16, WIDER),
    (r"\w*state_size|mamba_d_state|rotary_dim", 8, WIDER),
    (r"(moe_)?num_(local_)?experts|n_routed_experts|zero_expert_num", 4, WIDER),
    (r"num_experts_per_tok(en)?|moe_(k|topk|top_k)", 2, 1),
    (r"sliding_window(_size)?|(attention_)?window_size|(attention_|mamba_)?chunk_size", WINDOW, LONGER),
)

# So that a few layers are of every kind, and a model that can be an encoder is none.
FIXED: dict[str, Any] = {
    **dict.fromkeys(("is_decoder", "causal", "use_cache"), True),
    **dict.fromkeys(("n_group", "topk_group", "num_expert_group", "n_groups", "mamba_n_groups"), 1),
    **dict.fromkeys(("attn_layer_offset", "expert_layer_offset", "first_k_dense_replace"), 1),
    "attn_layer_period": 2,
    "attn_layer_indices": [1],
    "num_kv_shared_layers": 0,
}

# Some default configs leave these unset, and then build no model.
UNSET = r"head_dim|num_key_value_heads|num_experts_per_tok|n_routed_experts|n_shared_experts"


def _own(model_type: str, scale: int) -> dict[str, Any]:
    """What one architecture needs, where sizes are tied to each other or a name has another meaning."""
    settings: dict[str, dict[str, Any]] = {
        "granitemoehybrid": {"layer_types": ["mamba", "attention"] * scale, "num_hidden_layers": 2 * scale},
        "gpt_neo": {"attention_types": [[["global", "local"], scale]], "num_layers": 2 * scale},
        "lfm2_moe": {"layer_types": ["conv", "full_attention"] * scale, "num_hidden_layers": 2 * scale},
        "mamba2": {"num_heads": 8 * scale},
        "rwkv": {"attention_hidden_size": 64 * scale},
        "xlnet": {"attn_type": "uni"},
        "xlstm": {"hidden_size": 128 * scale, "embedding_dim": 128 * scale},
        "xmod": {"default_language": "en_XX"},
        "zaya": {"num_experts_per_tok": 1},
    }
    return settings.get(model_type, {})


def _size(name: str, value: Any, is_larger: bool) -> Any:
    for pattern, size, factor in SIZES:
        if re.fullmatch(pattern, name):
            return size * factor if is_larger else size
    return value


def _of_each_kind(settings: dict[str, Any], layers: int, count: int) -> dict[str, Any]:
    """The lists with an item for each layer, cut to the first layer of each kind and to so many in all."""
    lists = {name: value for name, value in settings.items() if isinstance(value, list) and len(value) == layers}
    kinds = [repr(each) for each in zip(*lists.values(), strict=True)]
    firsts = [kinds.index(kind) for kind in dict.fromkeys(kinds)][:MAX_LAYERS] or [0]
    picks = (firsts * count)[: max(count, len(firsts))]
    counts = {name: len(picks) for name in settings if re.fullmatch(LAYERS, name)}
    return counts | {name: [value[at] for at in picks] for name, value in lists.items()}


def _shrunk(config: Any, layers: int | None, cuts_lists: bool, is_larger: bool) -> dict[str, Any]:
    settings = {name: value for name, value in vars(config).items() if not name.startswith("_")}
    changed = {name: FIXED[name] for name in settings.keys() & FIXED.keys()}
    heads = getattr(config, "num_attention_heads", None)
    for name, value in settings.items():
        if name in getattr(config, "sub_configs", ()) and value is not None:
            kind = {"model_type": value.model_type} if value.model_type else {}
            changed[name] = kind | _shrunk(value, layers, cuts_lists, is_larger)
        elif re.fullmatch(KV_HEADS, name) and value:
            changed[name] = (4 if value == heads else 2) * (WIDER if is_larger else 1)
        elif re.fullmatch(r"(pad|bos|eos|sep|cls|decoder_start)_token_id", name) and value not in (None, 0, 1, 2):
            changed[name] = 0 if name == "pad_token_id" else 2
        elif name in ("initializer_range", "init_std"):  # with the usual 0.02 a small model's attention is all but flat
            changed[name] = 0.1
        elif type(value) is int and value > 0 and (size := _size(name, value, is_larger)) != value:
            changed[name] = size
    depth = next((value for name, value in settings.items() if re.fullmatch(LAYERS, name) and value), 0)
    if layers:
        changed |= _of_each_kind(settings, depth if cuts_lists else -1, layers * (2 if is_larger else 1))
    return dict(sorted((changed | _own(config.model_type, WIDER if is_larger else 1)).items()))


def _with_unset(default: Any, keywords: dict[str, Any]) -> dict[str, Any]:
    unset = (name for name, value in vars(default).items() if value is None and re.fullmatch(UNSET, name))
    return keywords | {name: _size(name, 2, is_larger=False) for name in unset}


def attempts(default: Any) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
    """Keywords for a small config, with those for a larger one. Not every architecture takes the first."""
    for layers, cuts_lists in ((2, True), (MAX_LAYERS, False), (None, False)):
        small, larger = (_shrunk(default, layers, cuts_lists, is_larger) for is_larger in (False, True))
        yield small, larger
        if _with_unset(default, small) != small:
            yield _with_unset(default, small), _with_unset(default, larger)
