"""What `fit` takes off real models, measured again outside it: `python benchmarks/fit.py [NAME...]`.

`limited` fits a call that cannot run under a limit on the address space, and then runs it.
"""

import resource
import sys
import time
from functools import partial

import psutil
import real_models
import torch

import kernelscope as ks
from kernelscope.call.call import Call
from kernelscope.measure.memory import is_out_of_memory, peak_memory
from kernelscope.measure.statistics import Ratio
from kernelscope.quantities import format_bytes

# Each call, and the share of its peak that is to go.
GOALS = {
    "resnet": (partial(real_models.resnet, 32), 0.85),
    "minilm": (real_models.minilm, 0.85),
    "trunk": (real_models.trunk, 0.5),
    "step": (real_models.language_step, 0.4),
}

ROOM_BYTES = 1200 * 2**20


def peak_of(call: Call) -> int:
    with peak_memory() as usage:
        call()
    return usage.peak


def measure(name: str) -> None:
    build, share = GOALS[name]
    with torch.set_grad_enabled(name == "step"):
        call = build()
        given, start = peak_of(call), time.perf_counter()
        result = ks.fit(call.fn, call.args, call.kwargs, budget=(1 - share) * given)
        print(result, f"fit took {time.perf_counter() - start:.0f} s", result.table.to_string(), sep="\n")
        if result.ok:
            fitted = Call(ks.apply(result, call.fn), call.args, call.kwargs)
            peak, ratio = (
                peak_of(fitted),
                Ratio.of(ks.compare({"given": call, "fitted": fitted}, max_seconds=50).rows[1]),
            )
            print(fitted.fn.plan_usage)
            print(f"== {name}: {format_bytes(given)} to {format_bytes(peak)}, {1 - peak / given:.0%} off; time {ratio}")


@torch.no_grad()
def limited() -> None:
    call = real_models.resnet(160)
    expected = torch.cat([call.fn(images).logits for images in call.args[0].split(8)])
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + ROOM_BYTES, resource.RLIM_INFINITY))
    try:
        call()
        raise SystemExit("The call ran under the limit, so this shows nothing.")
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
    result = ks.fit(call.fn, call.args, budget="200MiB")
    print(result, result.table.to_string(), sep="\n")
    error = (ks.apply(result, call.fn)(*call.args).logits - expected).abs().max() / expected.abs().max()
    print(f"== limited: it ran out of memory as given, and runs fitted, within {error:.1e} of a manual split")


if __name__ == "__main__":
    torch.manual_seed(0)
    for wanted in sys.argv[1:] or [*GOALS, "limited"]:
        limited() if wanted == "limited" else measure(wanted)
