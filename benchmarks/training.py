"""check_training, check_resume and check_ranks on whole runs: healthy, and with one fault planted in each.

    python benchmarks/training.py [--quick] [WORD...]

The runs are a small Llama with LoRA, accumulation, checkpointing, bfloat16 autocast, clipping and a schedule, as a
plain loop and through transformers' Trainer, and resnet-18 through Lightning. It needs peft and the `trainers` extra.
Words pick the cases whose names have them all, and `--quick` the first three. The faults are model-written, each of a
kind that is often reported.
"""

import sys
import time
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import lightning
import peft
import torch
import torch.distributed as dist
import transformers
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import kernelscope as ks

MICRO_BATCH, STEPS = 2, 4
REENTRANT = "reentrant checkpoints on frozen inputs"


def lora_llama(fault: str) -> nn.Module:
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=256, use_cache=False, **sizes))
    options = {"use_reentrant": fault == REENTRANT, "preserve_rng_state": fault != "other dropout when recomputed"}
    model.gradient_checkpointing_enable(options)
    config = peft.LoraConfig(r=4, lora_dropout=0.1, target_modules=["q_proj", "v_proj"], modules_to_save=["lm_head"])
    model = peft.get_peft_model(model, config).train()
    if fault == REENTRANT:
        model.get_input_embeddings()._forward_hooks.clear()  # as without enable_input_require_grads
    return model


def sentences(seed: int = 0) -> tuple[Tensor, Tensor]:
    ids = torch.randint(3, 256, (8, 24), generator=torch.Generator().manual_seed(seed))
    return ids, ids.masked_fill(torch.arange(24) >= torch.tensor([24, 21, 5, 8, 17, 12, 23, 4])[:, None], -100)


class Plain:
    """A plain loop, which uses DDP if there is a process group."""

    def __init__(self, fault: str) -> None:
        self.fault, self.model = fault, lora_llama(fault)
        held = lora_llama(fault) if fault == "optimizer of a model that was loaded again" else self.model
        self.optimizer = torch.optim.AdamW([each for each in held.parameters() if each.requires_grad], 1e-3)
        self.scheduler = transformers.get_linear_schedule_with_warmup(self.optimizer, 2, 100)
        self.wrapped = nn.parallel.DistributedDataParallel(self.model) if dist.is_initialized() else self.model

    def _tokens(self, labels: Tensor) -> Tensor | None:
        count = (labels[:, 1:] != -100).sum()
        if dist.is_initialized() and self.fault != "each rank divides by its own count":
            dist.all_reduce(count)
            return count / dist.get_world_size()
        return None if self.fault == "mean of means" else count

    def step(self, batch: tuple[Tensor, Tensor]) -> None:
        (ids, labels), fault = batch, self.fault
        tokens = self._tokens(labels)
        for start in range(0, len(ids), MICRO_BATCH):
            if fault == "zero_grad in the loop":
                self.optimizer.zero_grad()
            part = slice(start, start + MICRO_BATCH)
            syncs = part.stop == len(ids) and fault != "no_sync around the last micro-batch too"
            with self.wrapped.no_sync() if dist.is_initialized() and not syncs else nullcontext():
                with torch.autocast("cpu", torch.bfloat16):
                    loss = self.wrapped(input_ids=ids[part], labels=labels[part], num_items_in_batch=tokens).loss
                (loss if tokens else loss * MICRO_BATCH / len(ids)).backward()
            if fault == "clipping in the loop":
                nn.utils.clip_grad_norm_(self.model.parameters(), 0.2)
        nn.utils.clip_grad_norm_(self.model.parameters(), 0.2)
        self.optimizer.step()
        if fault != "only rank 0 steps the scheduler" or dist.get_rank() == 0:
            self.scheduler.step()
        if fault != "no zero_grad":
            self.model.zero_grad()
        if fault == "only rank 0 comes to the barrier" and dist.get_rank() == 0:
            dist.barrier()

    def save(self, folder: Path) -> None:
        parts = (self.optimizer.state_dict(), self.scheduler.state_dict(), torch.get_rng_state())
        torch.save((peft.get_peft_model_state_dict(self.model), *parts), folder / "state.pt")

    def load(self, folder: Path) -> None:
        adapter, optimizer, scheduler, generator = torch.load(folder / "state.pt")
        if self.fault == "strict=False hides that the adapter's keys do not match":
            self.model.load_state_dict(adapter, strict=False)
        else:
            peft.set_peft_model_state_dict(self.model, adapter)
        self.optimizer.load_state_dict(optimizer)
        if self.fault != "the scheduler is not loaded":
            self.scheduler.load_state_dict(scheduler)
        if self.fault != "the generator is not loaded":
            torch.set_rng_state(generator)


def plain_training(fault: str) -> ks.Result:
    return ks.check_training(Plain(fault).step, (sentences(),), max_seconds=600)


def plain_resume(fault: str) -> ks.Result:
    def build() -> tuple[Callable[..., None], ...]:
        run = Plain(fault)
        return run.step, run.save, run.load

    return ks.check_resume(build, map(sentences, range(STEPS)), max_seconds=600)


def plain_ranks(fault: str) -> ks.Result:
    return ks.check_ranks(lambda: Plain(fault).step, map(sentences, range(STEPS)), max_seconds=600)


class OwnLoss(transformers.Trainer):
    def compute_loss(self, model: nn.Module, inputs: dict[str, Tensor], *_: object, **__: object) -> Tensor:
        return model(**inputs).loss


def make_trainer(fault: str, model: nn.Module, batch: tuple[Tensor, Tensor], steps: int, samples: int) -> Any:
    settings = transformers.TrainingArguments(
        "out",
        max_steps=steps,
        per_device_train_batch_size=MICRO_BATCH,
        gradient_accumulation_steps=samples // MICRO_BATCH,
        learning_rate=1e-3,
        bf16=True,
        use_cpu=True,
        max_grad_norm=0.2,
        lr_scheduler_type="cosine",
        remove_unused_columns=False,
        ddp_find_unused_parameters=False,
        average_tokens_across_devices=fault != "tokens are not counted across ranks",
        ignore_data_skip=fault == "the data starts again",
        report_to="none",
    )
    kind = OwnLoss if fault == "compute_loss ignores num_items_in_batch" else transformers.Trainer
    return kind(model, settings, train_dataset=[{"input_ids": x, "labels": y} for x, y in zip(*batch, strict=True)])


def trainer_training(fault: str) -> ks.Result:
    model = lora_llama(fault)

    def step(ids: Tensor, labels: Tensor) -> None:
        make_trainer(fault, model, (ids, labels), 1, len(ids)).train()

    return ks.check_training(step, sentences(), max_seconds=600)


def trainer_resume(fault: str) -> ks.Result:
    def build() -> transformers.Trainer:
        return make_trainer(fault, lora_llama(fault), sentences(), STEPS, 4)

    return ks.check_resume(build, range(STEPS), max_seconds=600)


def trainer_ranks(fault: str) -> ks.Result:
    def build() -> Callable[[Tensor], None]:
        model = lora_llama(fault)
        return lambda share: make_trainer(fault, model, sentences(), STEPS, len(share)).train()

    return ks.check_ranks(build, [torch.arange(8)], max_seconds=600)


class Classifier(lightning.LightningModule):
    def __init__(self, fault: str) -> None:
        super().__init__()
        torch.manual_seed(0)
        config = transformers.ResNetConfig(layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512])
        self.fault, self.body, self.head = fault, transformers.ResNetModel(config), nn.Linear(512, 10)
        self.seen = 0

    def training_step(self, batch: list[Tensor]) -> Tensor:
        if self.fault == "batch norm inside a checkpoint":
            features = checkpoint(self.body, batch[0], use_reentrant=False).pooler_output
        else:
            features = self.body(batch[0]).pooler_output
        features = features.detach() if self.fault == "features detached" else features
        self.seen += 1
        smoothing = 0.5 / self.seen if self.fault == "a counter of its own is not saved" else 0
        return cross_entropy(self.head(features.flatten(1)), batch[1], label_smoothing=smoothing)

    def configure_optimizers(self) -> tuple[list[Any], list[Any]]:
        optimizer = torch.optim.SGD(self.parameters(), 0.001, momentum=0.9)
        return [optimizer], [torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10)]


def pictures() -> tuple[Tensor, Tensor]:
    generator = torch.Generator().manual_seed(0)
    return torch.randn(8, 3, 64, 64, generator=generator), torch.randint(10, (8,), generator=generator)


def make_fit(model: Classifier, batch: tuple[Tensor, Tensor], epochs: int = 1, **options: Any) -> tuple[Any, ...]:
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(max_epochs=epochs, accumulate_grad_batches=2, accelerator="cpu", **quiet, **options)
    return trainer, model, DataLoader(list(zip(*batch, strict=True)), batch_size=len(batch[0]) // 2)


def fit(model: Classifier, batch: tuple[Tensor, Tensor], **options: Any) -> None:
    lightning.Trainer.fit(*make_fit(model, batch, **options))


def lightning_training(fault: str) -> ks.Result:
    return ks.check_training(partial(fit, Classifier(fault)), (pictures(),), max_seconds=600)


def lightning_resume(fault: str) -> ks.Result:
    return ks.check_resume(lambda: make_fit(Classifier(fault), pictures(), STEPS), range(STEPS), max_seconds=600)


def lightning_ranks(fault: str) -> ks.Result:
    def build() -> Callable[..., None]:
        options = {"strategy": "ddp", "devices": dist.get_world_size(), "use_distributed_sampler": False}
        return partial(fit, Classifier(fault), **options)

    return ks.check_ranks(build, [pictures()], max_seconds=600)


# Each with a part of the cause that an error must give.
CASES = [
    (plain_training, "healthy", None),
    (plain_resume, "healthy", None),
    (plain_ranks, "healthy", None),
    (trainer_training, "healthy", None),
    (trainer_resume, "healthy", None),
    (trainer_ranks, "healthy", None),
    (lightning_training, "healthy", None),
    (lightning_resume, "healthy", None),
    (lightning_ranks, "healthy", None),
    (plain_training, "mean of means", "mean_of_means:cross_entropy"),
    (plain_training, "no zero_grad", "left_over:self.optimizer.step"),
    (plain_training, "zero_grad in the loop", "samples_dropped:zero_grad"),
    (plain_training, "clipping in the loop", "edited_gradient"),
    (plain_training, "optimizer of a model that was loaded again", "other_weights:self.optimizer.step"),
    (plain_training, REENTRANT, "wrong:checkpoint"),
    (trainer_training, "compute_loss ignores num_items_in_batch", "mean_of_means:cross_entropy"),
    (trainer_training, "other dropout when recomputed", "wrong:dropout"),
    (lightning_training, "batch norm inside a checkpoint", "wrong:batch_norm"),
    (lightning_training, "features detached", "graph_cut:detach"),
    (plain_resume, "the scheduler is not loaded", "not restored:self.scheduler"),
    (plain_resume, "the generator is not loaded", "not restored:torch's generator"),
    (plain_resume, "strict=False hides that the adapter's keys do not match", "not restored:self.model"),
    (trainer_resume, "the data starts again", "other data"),
    (lightning_resume, "a counter of its own is not saved", "not restored:model.seen"),
    (plain_ranks, "each rank divides by its own count", "own count"),
    (plain_ranks, "no_sync around the last micro-batch too", "not averaged"),
    (plain_ranks, "only rank 0 steps the scheduler", "settings"),
    (plain_ranks, "only rank 0 comes to the barrier", "hang"),
    (trainer_ranks, "tokens are not counted across ranks", "own count"),
]


def main(words: list[str]) -> None:
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    cases = CASES[:3] if "--quick" in words else CASES
    words = [word for word in words if word != "--quick"]
    healthy, planted = [], []
    for check, fault, cause in cases:
        name = f"{check.__name__}, {fault}"
        if all(word in name for word in words):
            start = time.perf_counter()
            result = check(fault)
            seconds = time.perf_counter() - start
            alarms = [each for each in result.findings if each.severity != "note"]
            if cause:
                planted.append(is_right := any(each.severity == "error" and cause in each.cause for each in alarms))
            else:
                healthy.append(is_right := result.ok and not alarms)
            print(f"{'ok    ' if is_right else 'MISSED'} {seconds:5.1f} s  {name}")
            print(*(f"        {each}\n" for each in (*result.findings, *result.untested)), sep="", end="", flush=True)
    print(f"{sum(healthy)} of {len(healthy)} healthy runs pass")
    print(f"{sum(planted)} of {len(planted)} faults are found with their cause")


if __name__ == "__main__":
    main(sys.argv[1:])
