"""`tune` against an exhaustive search, and against Optuna in the same time: `python benchmarks/tune.py [NAME...]`.

The exhaustive search is one race of every setting, for the rounds that `ks.compare` needs at least: 17. Its three best
then race the two picks afresh. Optuna is optional.
"""

import itertools
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import Any

import real_models
import torch
from torch import Tensor
from torch.nn import functional

import kernelscope as ks
from kernelscope.call.call import Call
from kernelscope.call.walk import walk
from kernelscope.kernels.batched_matmul import products
from kernelscope.measure.heap import settled_heap
from kernelscope.measure.race import race
from kernelscope.measure.state import thread_count
from kernelscope.measure.statistics import rounds_needed
from kernelscope.measure.timing import Alternative, Effort, sample
from kernelscope.optimize.tune.knobs import read_knobs
from kernelscope.plans.models import named_in
from kernelscope.plans.plan import build
from kernelscope.profile.changed_call import Changed

FINAL_SECONDS = 6

Workload = tuple[Call, dict[str, list[Any]]]
Point = tuple[int, ...]


def grain() -> Workload:
    op = products.operators()[False]

    def transforms(a: Tensor, b: Tensor, grain: int = 1, rows: int = 4096) -> Tensor:
        return torch.cat([op(x, x, y, 1.0, 1.0, grain) for x, y in zip(a.split(rows), b.split(rows), strict=True)])

    knobs = {"grain": [4**power for power in range(9)], "rows": [4**power for power in range(3, 9)], "threads": [1, 2]}
    return Call(transforms, tuple(torch.randn(2, 2**16, 6, 6)), {}), knobs


def blocked_attention(q: Tensor, k: Tensor, v: Tensor, rows: int = 64, columns: int = 64) -> Tensor:
    outputs = []
    for queries in q.split(rows, 1):
        top, total, weighted = torch.full_like(queries[..., :1], -1e30), 0, 0
        for keys, values in zip(k.split(columns, 1), v.split(columns, 1), strict=True):
            scores = queries @ keys.mT / 8
            before, top = top, torch.maximum(top, scores.amax(-1, keepdim=True))
            weights, fade = (scores - top).exp(), (before - top).exp()
            total, weighted = total * fade + weights.sum(-1, keepdim=True), weighted * fade + weights @ values
        outputs.append(weighted / total)
    return torch.cat(outputs, 1)


def attention() -> Workload:
    sizes = [48, 64, 96, 128, 192, 256, 384, 512, 768, 1024]
    return Call(blocked_attention, tuple(torch.randn(3, 4, 1024, 64)), {}), {"rows": sizes, "columns": sizes}


def bert() -> Workload:
    sizes = [0, 8, 12, 16, 24, 32, 48, 96]
    knobs = {f"encoder.layer.{layers}.chunk_size_feed_forward": sizes for layers in ("0", "5")}
    return real_models.minilm(1, 96), knobs | {"threads": [1, 2]}


def neighbours() -> Workload:
    def nearest(queries: Tensor, points: Tensor, rows: int = 64, columns: int = 1024) -> Tensor:
        blocks = [[torch.cdist(q, p).amin(1) for p in points.split(columns)] for q in queries.split(rows)]
        return torch.cat([torch.stack(block).amin(0) for block in blocks])

    knobs = {"rows": [16 * 2**n for n in range(7)], "columns": [64 * 2**n for n in range(8)], "threads": [1, 2]}
    return Call(nearest, (torch.randn(1024, 32), torch.randn(8192, 32)), {}), knobs


def loss() -> Workload:
    def log_sums(hidden: Tensor, weight: Tensor, tokens: int = 32, words: int = 1000) -> Tensor:
        blocks = [[functional.linear(x, w).logsumexp(1) for w in weight.split(words)] for x in hidden.split(tokens)]
        return torch.cat([torch.stack(block).logsumexp(0) for block in blocks])

    knobs = {"tokens": [16, 24, 32, 48, 64, 96, 128, 192, 256, 512], "words": [16_000 // n for n in range(1, 60, 6)]}
    return Call(log_sums, (torch.randn(512, 64), torch.randn(16_000, 64) / 8), {}), knobs


def by_optuna(sizes: list[int], alternative: Callable[[Point], Alternative], seconds: float) -> Point:
    """Its default sampler, on each knob's position in its ordered list. A trial is a warm call and a timed one."""
    import optuna

    def objective(trial: Any) -> float:
        own = alternative(tuple(trial.suggest_int(str(number), 0, size - 1) for number, size in enumerate(sizes)))
        with thread_count(own.threads or torch.get_num_threads()):
            return min(sample(own, 1)[0] for _ in range(2))

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study()
    study.optimize(objective, timeout=seconds)
    return tuple(study.best_params.values())


def measure(workload: Callable[[], Workload]) -> None:
    call, given = workload()
    knobs, named = read_knobs(given, call), named_in(walk(call))
    points = list(itertools.product(*(range(len(knob.values)) for knob in knobs)))

    def alternative(point: Point) -> Alternative:
        changed = Changed(tuple(knob.changes[index] for knob, index in zip(knobs, point, strict=True)))
        run = partial(build(changed.plan, call.fn, named, ()), *call.args, **call.kwargs)
        return Alternative(changed.name, run, threads=changed.threads, rewarm=True)

    call()
    start = time.perf_counter()
    result = ks.tune(call.fn, call.args, call.kwargs, knobs=given)
    seconds = time.perf_counter() - start
    assert result.best, result
    picks = {"ours": tuple(knob.values.index(result.best[knob.name]) for knob in knobs)}
    with settled_heap():
        if find_spec("optuna"):
            picks["Optuna"] = by_optuna([len(knob.values) for knob in knobs], alternative, seconds)
        start = time.perf_counter()
        every = race(
            [replace(alternative(point), rewarm=False) for point in points], Effort(3600, 0, rounds_needed(len(points)))
        )
        exhaustive = time.perf_counter() - start
        best = sorted(points, key=lambda point: every.samples[alternative(point).name].typical_seconds)[:3]
        runners = {point: alternative(point) for point in (*best, *picks.values())}
        final = race(list(runners.values()), Effort(FINAL_SECONDS, FINAL_SECONDS, rounds_needed(len(runners))))
    fastest = min((runners[point].name for point in best), key=lambda name: final.samples[name].typical_seconds)
    print(f"== {workload.__name__}: {len(points)} settings, best {fastest}; exhaustive {exhaustive:.1f} s")
    print(f"   tune tried {len(result.trace)} in {seconds:.1f} s, which is {seconds / exhaustive:.0%} of that")
    for method, point in picks.items():
        print(f"   {method}: {runners[point].name}, {final.ratio(runners[point].name, fastest)} of the best")


if __name__ == "__main__":
    torch.manual_seed(0)
    with torch.no_grad(), suppress(KeyboardInterrupt):
        for each in (grain, attention, bert, neighbours, loss):
            if each.__name__ in sys.argv[1:] or not sys.argv[1:]:
                measure(each)
