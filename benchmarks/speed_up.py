"""The plans of `speed_up` on real models, against an expert's: `python benchmarks/speed_up.py [NAME...]`.

Each plan is made in one process, saved, and raced in another against the call as given and the manual change.
"""

import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import real_models
import torch
from torch import Tensor
from torch._inductor import config

import kernelscope as ks
from kernelscope.call.call import Call
from kernelscope.measure.statistics import Ratio
from kernelscope.quantities import format_bytes

RACE_SECONDS = 25


def frozen(call: Call) -> Callable[[], Any]:
    fast = torch.compile(call.fn)
    (x,) = call.args

    def run() -> Any:
        return fast(x.to(memory_format=torch.channels_last) if x.ndim == 4 else x)

    with config.patch(freezing=True):
        run()
    return run


def sorted_batches(call: Call) -> Callable[[], Tensor]:
    ids, mask = call.args

    def run() -> Tensor:
        order, parts = mask.sum(1).argsort(), []
        for rows in order.split(8):
            length = int(mask[rows].sum(1).max())
            parts.append(call.fn(ids[rows, :length], mask[rows, :length]))
        return torch.cat(parts)[order.argsort()]

    return run


def plainly_compiled(call: Call) -> Call:
    return Call(torch.compile(call.fn), call.args, call.kwargs)


def with_compiled_model(call: Call) -> Callable[[], Any]:
    """A loop is not compiled, but the forward pass in it."""
    model = real_models.loaded("AutoModelForCausalLM", "distilbert/distilgpt2")
    fast = torch.compile(model.forward)

    def run() -> Any:
        model.forward = fast
        try:
            return call()
        finally:
            del model.forward

    return run


CASES = {
    "resnet": (real_models.resnet, frozen),
    "sentences": (real_models.sentences, sorted_batches),
    "whisper": (real_models.whisper, frozen),
    "generate": (real_models.generate, with_compiled_model),
    "dinov2": (real_models.dinov2, plainly_compiled),
    "step": (real_models.image_step, plainly_compiled),
}


def plan(call: Call, path: str) -> None:
    start = time.perf_counter()
    result = ks.speed_up(call.fn, call.args, call.kwargs)
    seconds, most = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
    print(result, result.table[["change", "outcome", "gain", "setup_seconds"]].to_string(), sep="\n")
    own = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(f"== speed_up took {seconds:.0f} s, and {format_bytes(1024 * (own + most))} with its largest worker")
    result.save(path)


def race(name: str, call: Call, path: str) -> None:
    result = ks.load(path)
    ways = {
        "given": call,
        "plan": Call(ks.apply(result, call.fn), call.args, call.kwargs),
        "manual": CASES[name][1](call),
    }
    for run in [*ways.values()] * 2:
        run()
    timed = ks.compare(ways, max_seconds=RACE_SECONDS)
    ours, manual = (Ratio.of(row).inverse() for row in timed.rows[1:])
    print(ways["plan"].fn.plan_usage)
    claimed = result.details.get("gain", 1)
    print(
        f"== {name}: claimed {claimed:.2f}, afresh {ours}, manual {manual}{' BUSY' if 'busy' in timed.details else ''}"
    )


if __name__ == "__main__":
    if sys.argv[1:2] in (["plan"], ["race"]):
        stage, case, saved = sys.argv[1:]
        torch.manual_seed(0)
        with torch.set_grad_enabled(case == "step"):
            made = CASES[case][0]()
            plan(made, saved) if stage == "plan" else race(case, made, saved)
    else:
        for case in sys.argv[1:] or CASES:
            with tempfile.TemporaryDirectory() as folder:
                for stage in ("plan", "race"):
                    subprocess.run([sys.executable, __file__, stage, case, Path(folder, "plan.json")], check=True)
