"""What the guard of `ks.apply` adds to calls of about 10 ms: `python benchmarks/guard.py`.

It is timed between real calls of the plan, which leave the caches cold. Each figure is a median.
"""

import time
from statistics import median

import real_models
import torch
import transformers
from torch import nn

import kernelscope as ks
from kernelscope.call.call import Call
from kernelscope.call.subject import Subject
from kernelscope.optimize.late_proof import prove
from kernelscope.optimize.speed_up.structure import find_structure
from kernelscope.plans import edits, pieces, steps
from kernelscope.plans.guard import Guard
from kernelscope.plans.plan import Step
from kernelscope.plans.signature import Signature
from kernelscope.results.values import Named

CALLS = 300

MODEL = Named("model")


def perceptron() -> tuple[Call, Step]:
    model = nn.Sequential(nn.Linear(64, 1024), nn.GELU(), nn.Linear(1024, 64)).eval()
    return Call(model, (torch.randn(32, 128, 64),), {}), Step(pieces.split, size=2, inputs={"args[0]": 0}, outputs=[0])


def minilm() -> tuple[Call, Step]:
    return real_models.minilm(1, 24), Step(steps.with_threads, threads=2)


def minilm_transposed() -> tuple[Call, Step]:
    call = real_models.minilm(1, 24)
    names = [name for name, weight in call.fn.named_parameters() if weight.ndim == 2 and 1536 in weight.shape]
    return call, Step(edits.with_weights, model=MODEL, names=names, layout="transposed")


def resnet(is_mapped: bool) -> tuple[Call, Step]:
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-18").eval()
    model.load_state_dict({k: v if is_mapped else v.clone() for k, v in model.state_dict().items()}, assign=True)
    call = Call(model, (torch.randn(1, 3, 128, 128),), {})
    pairs = find_structure(Subject.of(call)).foldable[MODEL]
    return call, Step(edits.folding_norms, model=MODEL, pairs=pairs, layout="channels_last")


CASES = {
    "a perceptron, split": perceptron,
    "MiniLM, no copy of a weight": minilm,
    "MiniLM, 12 mapped weights transposed": minilm_transposed,
    "resnet-18, norms folded": lambda: resnet(is_mapped=False),
    "resnet-18, mapped weights, norms folded": lambda: resnet(is_mapped=True),
}


@torch.no_grad()
def measure(name: str) -> None:
    call, step = CASES[name]()
    result: ks.Result = prove([step], call)
    guard, guards, calls = Guard([step], Signature(**result.details["plan"]["signature"])), [], []
    for _ in range(CALLS):
        start = time.perf_counter()
        planned = guard.planned(call)
        middle = time.perf_counter()
        assert callable(planned), planned
        planned(*call.args, **call.kwargs)
        guards.append(middle - start)
        calls.append(time.perf_counter() - middle)
    own, whole = median(guards), median(calls)
    print(f"{name}: {1e6 * own:.0f} µs before a call of {1e3 * whole:.1f} ms, which is {own / whole:.1%}")


if __name__ == "__main__":
    for case in CASES:
        measure(case)
