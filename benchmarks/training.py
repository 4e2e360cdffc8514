"""ks.check_training on whole training steps: healthy, and with one fault planted in each.

    python benchmarks/training.py [--quick] [WORD...]

The steps are a small Llama with LoRA, accumulation, checkpointing, bfloat16 autocast, clipping and a schedule, as a
plain loop and through transformers' Trainer, and resnet-18 through Lightning. It needs peft, accelerate and lightning.
A word picks the cases whose names have it. `--quick` runs the first three. The faults are model-written, each of a
kind that is often reported.
"""

import sys
import time
import warnings

import torch
import transformers
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

import kernelscope as ks

MICRO_BATCH = 2
REENTRANT = "reentrant checkpoints on frozen inputs"


def lora_llama(fault):
    import peft

    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=256, use_cache=False, **sizes))
    options = {"use_reentrant": fault == REENTRANT, "preserve_rng_state": fault != "other dropout when recomputed"}
    model.gradient_checkpointing_enable(options)
    config = peft.LoraConfig(r=4, lora_dropout=0.1, target_modules=["q_proj", "v_proj"], modules_to_save=["lm_head"])
    model = peft.get_peft_model(model, config).train()
    if fault == REENTRANT:
        model.get_input_embeddings()._forward_hooks.clear()  # as without enable_input_require_grads
    return model


def sentences():
    ids = torch.randint(3, 256, (8, 24))
    return ids, ids.masked_fill(torch.arange(24) >= torch.tensor([24, 21, 5, 8, 17, 12, 23, 4])[:, None], -100)


def plain(fault):
    model = lora_llama(fault)
    held = lora_llama(fault) if fault == "optimizer of a model that was loaded again" else model
    optimizer = torch.optim.AdamW([each for each in held.parameters() if each.requires_grad], 1e-3)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, 4, 100)

    def step(ids, labels):
        tokens = None if fault == "mean of means" else (labels[:, 1:] != -100).sum()
        end = len(ids) - MICRO_BATCH if fault == "last micro-batch left out" else len(ids)
        for start in range(0, end, MICRO_BATCH):
            if fault == "zero_grad in the loop":
                optimizer.zero_grad()
            part = slice(start, start + MICRO_BATCH)
            with torch.autocast("cpu", torch.bfloat16):
                loss = model(input_ids=ids[part], labels=labels[part], num_items_in_batch=tokens).loss
            (loss if tokens else loss * MICRO_BATCH / len(ids)).backward()
            if fault == "clipping in the loop":
                nn.utils.clip_grad_norm_(model.parameters(), 0.2)
        nn.utils.clip_grad_norm_(model.parameters(), 0.2)
        optimizer.step()
        schedule.step()
        if fault != "no zero_grad":
            model.zero_grad()

    return step, sentences()


class OwnLoss(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return model(**inputs).loss


def trainer(fault):
    model = lora_llama(fault)
    kind = OwnLoss if fault == "compute_loss ignores num_items_in_batch" else transformers.Trainer
    settings = transformers.TrainingArguments(
        "out",
        max_steps=1,
        per_device_train_batch_size=MICRO_BATCH,
        gradient_accumulation_steps=4,
        bf16=True,
        use_cpu=True,
        max_grad_norm=0.2,
        lr_scheduler_type="cosine",
        remove_unused_columns=False,
        save_strategy="no",
        report_to="none",
    )

    def step(ids, labels):
        data = [{"input_ids": x, "labels": y} for x, y in zip(ids, labels, strict=True)]
        kind(model, settings, train_dataset=data).train()

    return step, sentences()


def lightning(fault):
    import lightning

    class Classifier(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.body = transformers.ResNetModel.from_pretrained("microsoft/resnet-18").train()
            self.head = nn.Linear(512, 10)

        def training_step(self, batch):
            if fault == "batch norm inside a checkpoint":
                features = checkpoint(self.body, batch[0], use_reentrant=False).pooler_output
            else:
                features = self.body(batch[0]).pooler_output
            features = features.detach() if fault == "features detached" else features
            return cross_entropy(self.head(features.flatten(1)), batch[1])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01, momentum=0.9)

    model = Classifier()

    def step(images, classes):
        loader = torch.utils.data.DataLoader(list(zip(images, classes, strict=True)), batch_size=4)
        lightning.Trainer(max_steps=1, accumulate_grad_batches=2, accelerator="cpu", barebones=True).fit(model, loader)

    size = 7 if fault == "a short last micro-batch" else 8
    return step, (torch.randn(size, 3, 64, 64), torch.randint(10, (size,)))


# With the start of the cause that must be given.
CASES = [
    (plain, "healthy", None),
    (plain, "mean of means", "mean_of_means:cross_entropy"),
    (plain, "no zero_grad", "left_over:optimizer.step"),
    (plain, "zero_grad in the loop", "samples_dropped:zero_grad"),
    (plain, "last micro-batch left out", "samples_dropped"),
    (plain, "clipping in the loop", "edited_gradient"),
    (plain, "optimizer of a model that was loaded again", "other_weights:optimizer.step"),
    (plain, REENTRANT, "wrong:checkpoint"),
    (trainer, "healthy", None),
    (trainer, "compute_loss ignores num_items_in_batch", "mean_of_means:cross_entropy"),
    (trainer, "other dropout when recomputed", "wrong:dropout"),
    (lightning, "healthy", None),
    (lightning, "batch norm inside a checkpoint", "wrong:batch_norm"),
    (lightning, "features detached", "graph_cut:detach"),
    (lightning, "a short last micro-batch", "mean_of_means:cross_entropy"),
]


def main(words):
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    cases = CASES[:3] if "--quick" in words else CASES
    words = [word for word in words if word != "--quick"]
    outcomes = {"healthy steps pass": [], "faults are found with their cause": []}
    for build, fault, cause in cases:
        if all(word in f"{build.__name__} {fault}" for word in words):
            torch.manual_seed(0)
            step, args = build(fault)
            start = time.perf_counter()
            result = ks.check_training(step, args, max_seconds=600)
            alarms = [each for each in result.findings if each.severity != "note"]
            is_found = any(each.severity == "error" and each.cause.startswith(f"training:{cause}") for each in alarms)
            is_right = is_found if cause else result.ok and not alarms
            list(outcomes.values())[bool(cause)].append(is_right)
            print(
                f"{'ok    ' if is_right else 'MISSED'} {time.perf_counter() - start:5.1f} s  {build.__name__}, {fault}"
            )
            print(*(f"        {each}" for each in (*result.findings, *result.untested)), sep="\n", flush=True)
    for what, right in outcomes.items():
        print(f"{sum(right)} of {len(right)} {what}")


if __name__ == "__main__":
    main(sys.argv[1:])
