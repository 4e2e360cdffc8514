"""Tiny models with random weights: nothing is downloaded."""

import copy

import pytest
import torch

import kernelscope as ks
from kernelscope.kernels import KVCache

transformers = pytest.importorskip("transformers")

TOKENS = {"vocab_size": 50, "bos_token_id": 1, "eos_token_id": None, "pad_token_id": 0}


@pytest.fixture(autouse=True)
def _one_thread(_same_start):
    """On a busy machine, each of these many tiny ops would wait for a second thread."""
    torch.set_num_threads(1)


def gpt2(**options):
    config = transformers.GPT2Config(n_layer=2, n_head=2, n_embd=16, initializer_range=0.5, **TOKENS, **options)
    return transformers.GPT2LMHeadModel(config).eval()


def mixed_attention(layer_types=("sliding_attention", "full_attention")):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 4, "num_key_value_heads": 2}
    window = {"use_sliding_window": True, "sliding_window": 4, "layer_types": list(layer_types)}
    config = transformers.Qwen2Config(num_hidden_layers=2, initializer_range=0.5, **sizes, **window, **TOKENS)
    return transformers.Qwen2ForCausalLM(config).eval()


def t5():
    config = transformers.T5Config(d_model=16, d_kv=8, d_ff=16, num_layers=2, decoder_start_token_id=0, **TOKENS)
    return transformers.T5ForConditionalGeneration(config).eval()


def generate(model, prompt, **options):
    torch.manual_seed(1)
    return model.generate(prompt, max_new_tokens=24, return_dict_in_generate=True, output_logits=True, **options)


@pytest.mark.parametrize(
    ("build", "batch", "options"),
    [
        (gpt2, 2, {"num_beams": 4, "num_return_sequences": 4}),
        (lambda: gpt2(attn_implementation="eager"), 1, {"num_beams": 3, "do_sample": True}),
        (gpt2, 1, {"prompt_lookup_num_tokens": 3}),
        (mixed_attention, 1, {"num_beams": 3}),
        (t5, 2, {"num_beams": 3}),
    ],
)
def test_generate_gives_the_tokens_and_logits_of_the_stock_cache(build, batch, options):
    model, prompt = build(), torch.randint(2, 50, (batch, 4)).repeat(1, 3)
    cache = KVCache.for_transformers(model)
    ours, stock = generate(model, prompt, cache=cache, **options), generate(model, prompt, **options)
    assert torch.equal(ours.sequences, stock.sequences)
    torch.testing.assert_close(ours.logits, stock.logits, rtol=1e-4, atol=1e-4)
    assert getattr(cache, "self_attention_cache", cache).layers[-1].cache.length >= 23


def test_a_beam_search_never_moves_the_cache():
    model, addresses = gpt2(), set()
    cache = KVCache.for_transformers(model, capacity=40)
    model.register_forward_hook(lambda *_: addresses.add(cache.layers[0].keys.data_ptr()))
    generate(model, torch.randint(2, 50, (1, 8)), cache=cache, num_beams=4)
    assert len(addresses) == 1


def test_the_other_methods_of_a_cache_match_the_stock_ones():
    model, prompt = gpt2(), torch.randint(2, 50, (2, 6))
    caches = [KVCache.for_transformers(model.config), transformers.DynamicCache(config=model.config)]
    for change in (
        lambda cache: model(prompt, cache=cache),
        lambda cache: cache.batch_repeat_interleave(2),
        lambda cache: cache.batch_select_indices(torch.tensor([True, False, False, True])),
        lambda cache: cache.crop(-2),
        lambda cache: model(prompt, cache=cache),
        lambda cache: (cache.reset(), model(prompt[:1], cache=cache)),
    ):
        with torch.no_grad():
            for cache in caches:
                change(cache)
        caches[0] = copy.deepcopy(caches[0])
        torch.testing.assert_close(*([(layer.keys, layer.values) for layer in cache.layers] for cache in caches))


def test_what_it_cannot_serve_is_refused():
    with pytest.raises(ks.KernelscopeError, match="model or its config"):
        KVCache.for_transformers("distilgpt2")
    with pytest.raises(ks.KernelscopeError, match="no layer of full attention"):
        KVCache.for_transformers(mixed_attention(["sliding_attention"] * 2))
