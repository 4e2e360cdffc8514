"""KVCache against transformers' stock cache, in real beam searches. It downloads distilgpt2 on first use."""

import argparse
import importlib
import inspect
import time
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

import torch
import transformers
from torch import Tensor

import kernelscope as ks
from kernelscope.quantities import format_seconds

MODEL = "distilbert/distilgpt2"
BEAMS = 4

# The prompts are the docstrings of these modules: long English that every Python has.
TEXTS = ("argparse", "inspect", "statistics")


def prompt_from(module: Any, tokenizer: Any, tokens: int) -> Tensor:
    documents = [inspect.getdoc(module), *(inspect.getdoc(item) for _, item in sorted(vars(module).items()))]
    text = " ".join(" ".join(filter(None, dict.fromkeys(documents))).split())
    return tokenizer(text, return_tensors="pt", truncation=True, max_length=tokens).input_ids


def search(model: Any, prompt: Tensor, cache: Any, steps: int) -> tuple[Tensor, list[Tensor], float, float]:
    """The beams' tokens, each step's reorder, and the seconds in all and after the prompt's forward pass."""
    reorders, times, reorder = [], [], cache.reorder_cache

    def record(index: Tensor) -> None:
        times.append(time.perf_counter())
        reorders.append(index.clone())
        reorder(index)

    cache.reorder_cache = record
    options = {"num_beams": BEAMS, "num_return_sequences": BEAMS, "max_new_tokens": steps, "min_new_tokens": steps}
    start = time.perf_counter()
    tokens = model.generate(prompt, attention_mask=torch.ones_like(prompt), cache=cache, do_sample=False, **options)
    end = time.perf_counter()
    del cache.reorder_cache
    return tokens, reorders, end - start, end - times[0]


def upkeep(makers: dict[str, Callable[[], Any]], config: Any, tokens: int, reorders: list[Tensor], rounds: int) -> str:
    """Replays the reorders, each followed by one token for every layer. Only filling in the prompt is untimed."""
    past, step = (torch.randn(BEAMS, config.n_head, length, config.n_embd // config.n_head) for length in (tokens, 1))

    def replay(make: Callable[[], Any]) -> float:
        cache = make()
        for layer in range(config.n_layer):
            cache.update(past, past, layer)
        start = time.perf_counter()
        for index in reorders:
            cache.reorder_cache(index)
            for layer in range(config.n_layer):
                cache.update(step, step, layer)
        return (time.perf_counter() - start) / len(reorders)

    return paired(alternately(makers, replay, rounds))


def alternately(makers: dict[str, Any], run: Callable[[Any], Any], rounds: int) -> list[list[Any]]:
    results: dict[str, list[Any]] = {name: [] for name in makers}
    for number in range(rounds):
        for name in list(makers)[:: -1 if number % 2 else 1]:
            results[name].append(run(makers[name]))
    return list(results.values())


def paired(times: list[list[float]]) -> str:
    ratios = [stock / ours for stock, ours in zip(*times, strict=True)]
    stock, ours = (format_seconds(median(side)) for side in times)
    return f"{stock} against {ours}: {median(ratios):.3g}× ({min(ratios):.3g} to {max(ratios):.3g})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=1000, help="the prompt's length")
    parser.add_argument("--steps", type=int, default=24, help="with the prompt, at most 1,024")
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    transformers.logging.set_verbosity_error()
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL).eval()
    if given.tokens + given.steps > model.config.n_positions:
        parser.error(f"{MODEL} has {model.config.n_positions} positions for --tokens and --steps together.")
    makers = {
        "stock": partial(transformers.DynamicCache, config=model.config),
        "ours": partial(ks.kernels.KVCache.for_transformers, model),
    }
    replay = partial(upkeep, makers, model.config, given.tokens, rounds=2 * given.rounds + 1)
    print(f"{BEAMS} beams, {given.tokens} tokens, {given.steps} steps, {torch.get_num_threads()} threads.")
    print("Stock against ours: the median ratio of interleaved rounds, with the least and the greatest.\n")
    identity = torch.arange(BEAMS)
    print("upkeep of an identity step:", replay([identity] * given.steps))
    full = makers | {"ours": partial(makers["ours"], capacity=given.tokens)}
    grown = upkeep(full, model.config, given.tokens, [identity], 2 * given.rounds + 1)
    print(f"upkeep of the one step in {given.tokens // 2} at which the cache grows:", grown)
    print("upkeep if every beam moves and none shares a token:", replay([identity.roll(1)] * given.steps), flush=True)
    for name in TEXTS:
        prompt = prompt_from(importlib.import_module(name), tokenizer, given.tokens)
        assert prompt.shape == (1, given.tokens)
        runs = alternately(makers, lambda make, x=prompt: search(model, x, make(), given.steps), given.rounds)
        tokens, reorders, _, _ = runs[0][0]
        assert all(torch.equal(run[0], tokens) for side in runs for run in side), "the tokens differ"
        identities = sum(index.tolist() == identity.tolist() for index in reorders)
        print(f"\n{name}: the same tokens in every beam; {identities} of {len(reorders)} steps are identities")
        print("  upkeep of a step, over its reorders:", replay(reorders))
        print("  decoding:", paired([[run[3] for run in side] for side in runs]))
        print("  generate, with the prompt:", paired([[run[2] for run in side] for side in runs]), flush=True)


if __name__ == "__main__":
    main()
