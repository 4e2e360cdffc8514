"""What `ks.check` costs with all its defaults, in seconds and memory, on small ops and on real models.

    python benchmarks/check_cost.py [NAME...]

Each case runs twice in a new process: once for its time, and once for the memory that the check adds to that process
and its workers at the peak. Reading the memory slows them down.
"""

import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy
import psutil
import torch
from torch import nn, randn

import kernelscope as ks

Built = tuple[Any, ...]

SENTENCE = "Tensor code goes wrong or slow for reasons that its source does not show, such as an odd stride. "


def resnet50() -> Built:
    from transformers import AutoModelForImageClassification

    return AutoModelForImageClassification.from_pretrained("microsoft/resnet-50").eval(), (randn(8, 3, 224, 224),)


def resnet18() -> Built:
    from transformers import ResNetConfig, ResNetForImageClassification

    config = ResNetConfig(layer_type="basic", depths=[2, 2, 2, 2], hidden_sizes=[64, 128, 256, 512], num_labels=1000)
    return ResNetForImageClassification(config).eval(), (randn(8, 3, 224, 224),)


def resnet18_step() -> Built:
    model = resnet18()[0].train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 100)

    def step(images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        optimizer.zero_grad()
        loss = model(images, labels=labels).loss
        loss.backward()
        optimizer.step()
        scheduler.step()
        return loss.detach()

    args = randn(16, 3, 224, 224), torch.randint(1000, (16,))
    step(*args)
    return step, args


def padded(name: str, count: int) -> Any:
    from transformers import AutoTokenizer

    texts = [SENTENCE * (1 + index % 5) for index in range(count)]
    return AutoTokenizer.from_pretrained(name)(texts, padding=True, return_tensors="pt")


def encoder(name: str, count: int) -> Built:
    from transformers import AutoModel

    return AutoModel.from_pretrained(name).eval(), (), padded(name, count)


def t5_small() -> Built:
    from transformers import AutoModelForSeq2SeqLM

    batch = padded(name := "google-t5/t5-small", 4)
    return AutoModelForSeq2SeqLM.from_pretrained(name).eval(), (), {**batch, "labels": batch.input_ids[:, :12].clone()}


def unet() -> Built:
    from diffusers import UNet2DModel

    down, up = ("DownBlock2D", "DownBlock2D", "AttnDownBlock2D"), ("AttnUpBlock2D", "UpBlock2D", "UpBlock2D")
    model = UNet2DModel(32, block_out_channels=(32, 64, 128), down_block_types=down, up_block_types=up)
    return model.eval(), (randn(4, 3, 32, 32), torch.tensor([10, 300, 600, 900]))


def holding(data: Any) -> Built:
    return lambda x: x.tanh() / data.ndim, (randn(4, 6),)


def smollm(dtype: torch.dtype) -> Built:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "HuggingFaceTB/SmolLM2-135M"
    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype).eval()
    prompt = AutoTokenizer.from_pretrained(name)(SENTENCE, return_tensors="pt")
    return model.generate, (), {**prompt, "max_new_tokens": 8, "min_new_tokens": 8, "do_sample": False}


def many_parameters() -> Built:
    return nn.Sequential(*(nn.Linear(8, 8) for _ in range(250))), (randn(4, 8),)


CASES: dict[str, Callable[[], Built]] = {
    "relu": lambda: (torch.relu, (randn(4, 6),)),
    "matmul": lambda: (torch.matmul, (randn(3, 4), randn(4, 5))),
    "Linear": lambda: (nn.Linear(64, 32), (randn(16, 64),)),
    "max_pool2d": lambda: (nn.MaxPool2d(2), (randn(2, 3, 8, 8),)),
    "Conv2d": lambda: (nn.Conv2d(3, 4, 3), (randn(2, 3, 8, 8),)),
    "relu-100MB": lambda: (torch.relu, (randn(100, 4, 256, 256),)),
    "500-parameters": many_parameters,
    "held-array-1GiB": lambda: holding(numpy.ones(2**27)),
    "held-tensor-1GiB": lambda: holding(torch.ones(2**28)),
    "resnet-18": resnet18,
    "t5-small": t5_small,
    "UNet": unet,
    "resnet-50": resnet50,
    "resnet-18-step": resnet18_step,
    "MiniLM": lambda: encoder("sentence-transformers/all-MiniLM-L6-v2", 32),
    "roberta-base": lambda: encoder("FacebookAI/roberta-base", 4),
    "SmolLM2-float32": lambda: smollm(torch.float32),
    "SmolLM2-bfloat16": lambda: smollm(torch.bfloat16),
}


def check(name: str) -> None:
    """A name that ends in ":no_grad" is checked under that mode."""
    case, _, mode = name.partition(":")
    torch.manual_seed(0)
    fn, *arguments = CASES[case]()
    model = getattr(fn, "__self__", fn)
    weights = list(model.parameters()) if isinstance(model, nn.Module) else []
    for weight in weights:  # weights that are mapped from a file take no memory until they are read
        weight.detach().sum()
    print(memory_of(psutil.Process()), sum(weight.nbytes for weight in weights), flush=True)
    start = time.perf_counter()
    with torch.set_grad_enabled(mode != "no_grad"):
        result = ks.check(fn, *arguments, name=name)
    print(f"{name}: {time.perf_counter() - start:.1f} s. {result.headline}", flush=True)


def memory_of(root: psutil.Process) -> int:
    """With shared pages counted once."""
    total = 0
    with suppress(psutil.Error):
        for process in (root, *root.children(recursive=True)):
            with suppress(psutil.Error):
                total += process.memory_full_info().pss
    return total


def main(names: list[str]) -> None:
    for name in names or CASES:
        command = [sys.executable, __file__, "--here", name]
        print(subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.splitlines()[-1])
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            before, weights = map(int, process.stdout.readline().split())
            root, peak = psutil.Process(process.pid), before
            while process.poll() is None:
                peak = max(peak, memory_of(root))
                time.sleep(0.1)
        print(f"  added {(peak - before) / 2**20:.0f} MiB, for {weights / 2**20:.0f} MiB of weights", flush=True)


if __name__ == "__main__":
    check(sys.argv[2]) if sys.argv[1:2] == ["--here"] else main(sys.argv[1:])
