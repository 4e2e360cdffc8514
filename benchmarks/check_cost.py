"""What `ks.check` itself costs, in seconds and memory, on small ops and on real models.

    python benchmarks/check_cost.py [NAME...]

Each case runs in a new process, with the default allowance. Memory is the peak of that process and all its probes.
"""

import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import psutil
import torch
from torch import nn, randn

import kernelscope as ks

Built = tuple[Any, ...]

SENTENCE = "Tensor code goes wrong or slow for reasons that its source does not show, such as an odd stride. "


def resnet50() -> Built:
    from transformers import AutoModelForImageClassification

    return AutoModelForImageClassification.from_pretrained("microsoft/resnet-50").eval(), (randn(8, 3, 224, 224),)


def resnet18_step() -> Built:
    from transformers import ResNetConfig, ResNetForImageClassification

    config = ResNetConfig(layer_type="basic", depths=[2, 2, 2, 2], hidden_sizes=[64, 128, 256, 512], num_labels=1000)
    model = ResNetForImageClassification(config).train()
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


def minilm() -> Built:
    from transformers import AutoModel, AutoTokenizer

    name = "sentence-transformers/all-MiniLM-L6-v2"
    texts = [SENTENCE * (1 + index % 5) for index in range(32)]
    batch = AutoTokenizer.from_pretrained(name)(texts, padding=True, return_tensors="pt")
    return AutoModel.from_pretrained(name).eval(), (), batch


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
    "resnet-50": resnet50,
    "resnet-18-step": resnet18_step,
    "MiniLM": minilm,
    "SmolLM2-float32": lambda: smollm(torch.float32),
    "SmolLM2-bfloat16": lambda: smollm(torch.bfloat16),
}


def check(name: str) -> None:
    torch.manual_seed(0)
    built, start = CASES[name](), time.perf_counter()
    result = ks.check(*built, only="layouts, empty", name=name)
    print(f"{name}: {time.perf_counter() - start:.1f} s. {result.headline}", *result.findings, sep="\n  ", flush=True)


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
        with subprocess.Popen([sys.executable, __file__, "--here", name]) as process:
            root, peak = psutil.Process(process.pid), 0
            while process.poll() is None:
                peak = max(peak, memory_of(root))
                time.sleep(0.25)  # reading the memory holds up the process that is read
        print(f"  peak memory: {peak / 2**30:.2f} GiB", flush=True)


if __name__ == "__main__":
    check(sys.argv[2]) if sys.argv[1:2] == ["--here"] else main(sys.argv[1:])
