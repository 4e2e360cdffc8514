"""The real models on which `fit` and `speed_up` are measured, each as the call that a user would write."""

import random
from functools import cache
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn import functional

from kernelscope.call.call import Call

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()

WORDS = "the quick brown fox jumps over a lazy dog while seven wizards brew"


@cache
def loaded(kind: str, name: str) -> Any:
    return getattr(transformers, kind).from_pretrained(name).eval()


def resnet(batch: int = 1) -> Call:
    model = loaded("AutoModelForImageClassification", "microsoft/resnet-50")
    return Call(model, (torch.randn(batch, 3, 224, 224),), {})


def minilm(batch: int = 64, tokens: int = 256) -> Call:
    model, ids = (
        loaded("AutoModel", "sentence-transformers/all-MiniLM-L6-v2"),
        torch.randint(1000, 20_000, (batch, tokens)),
    )
    return Call(model, (), {"input_ids": ids, "attention_mask": torch.ones_like(ids)})


def sentences() -> Call:
    """32 sentences of up to 128 tokens, of which 65% is padding, with the model's own pooling."""
    call, draw = minilm(32, 128), random.Random(2)
    model, lengths = call.fn, torch.tensor([128, *(min(128, 8 + int(draw.expovariate(1 / 34))) for _ in range(31))])
    mask = (torch.arange(128) < lengths[torch.randperm(32), None]).long()

    def embed(input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        hidden, weights = model(input_ids, attention_mask).last_hidden_state, attention_mask[..., None]
        return functional.normalize((hidden * weights).sum(1) / weights.sum(1))

    return Call(embed, (call.kwargs["input_ids"] * mask, mask), {})


def whisper() -> Call:
    return Call(loaded("AutoModel", "openai/whisper-tiny").encoder, (torch.randn(1, 80, 3000),), {})


def dinov2() -> Call:
    return Call(loaded("AutoModel", "facebook/dinov2-small"), (torch.randn(1, 3, 224, 224),), {})


def distilbert() -> Call:
    model = loaded("AutoModelForSequenceClassification", "distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    ids = torch.randint(1000, 20_000, (1, 64))
    return Call(model, (), {"input_ids": ids, "attention_mask": torch.ones_like(ids)})


def vit() -> Call:
    return Call(
        loaded("AutoModelForImageClassification", "google/vit-base-patch16-224"), (torch.randn(1, 3, 224, 224),), {}
    )


def texts(count: int, seed: int = 0) -> list[str]:
    draw, words = random.Random(seed), WORDS.split()
    return [" ".join(draw.choices(words, k=4 + int(draw.expovariate(1 / 20)))) for _ in range(count)]


def encode() -> Call:
    from sentence_transformers import SentenceTransformer

    return Call(SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2").encode, (texts(32),), {})


def pipeline() -> Call:
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    return Call(transformers.pipeline("text-classification", model=name), (texts(8),), {})


def trunk(tokens: int = 1024) -> Call:
    model = loaded("AutoModel", "distilbert/distilgpt2")
    return Call(model, (torch.randint(50_000, (1, tokens)),), {"use_cache": False})


def generate() -> Call:
    model = loaded("AutoModelForCausalLM", "distilbert/distilgpt2")

    def complete(ids: Tensor) -> Tensor:
        options = {"max_new_tokens": 16, "min_new_tokens": 16, "do_sample": False, "pad_token_id": 50256}
        return model.generate(ids, attention_mask=torch.ones_like(ids), **options)

    return Call(complete, (torch.randint(1000, 20_000, (1, 24)),), {})


def language_step(tokens: int = 1024) -> Call:
    """With the head, the loss, dropout and AdamW, after a first step has made the optimizer's state."""
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5)

    def step(ids: Tensor) -> Tensor:
        loss = model(ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    ids = torch.randint(50_000, (1, tokens))
    step(ids[:, :8])
    return Call(step, (ids,), {})


def image_step() -> Call:
    """A resnet-18 at batch 8."""
    config = transformers.ResNetConfig(
        layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512], num_labels=10
    )
    model = transformers.ResNetForImageClassification(config).train()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)

    def step(images: Tensor, labels: Tensor) -> Tensor:
        optimizer.zero_grad()
        loss = functional.cross_entropy(model(images).logits, labels)
        loss.backward()
        optimizer.step()
        return loss.detach()

    args = torch.randn(8, 3, 128, 128), torch.randint(10, (8,))
    step(*args)
    return Call(step, args, {})
