"""Whether the answer depends on the chunk size."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from kernelscope.calls.call import name_of
from kernelscope.calls.subject import Fresh, Subject
from kernelscope.engine.judge import SLIGHT, Judge
from kernelscope.engine.observation import Observation, Recorder
from kernelscope.engine.observe import Options
from kernelscope.engine.variant import Ref, Variant
from kernelscope.engine.verdict import OF_VALUES, Verdict
from kernelscope.process.processes import Processes
from kernelscope.process.runner import Allowance, Runner
from kernelscope.results.finding import Finding, Untested
from kernelscope.tuner.choices import DEFAULT_ARGUMENT, spoken

# A whole output, kept from one probe to the next, would take memory from the probes. Larger ones are sampled evenly.
MAX_VALUES = 2**17
MAX_VALUES_OF_A_WEIGHT = 2**12

VACUOUS = "the output is all zero or holds no finite number, so agreement shows nothing. Use real weights and inputs."


@dataclass(frozen=True)
class Chunked(Variant):
    """Every chunk size sums in another order, and a closer look costs the tuner a whole call."""

    tolerance: ClassVar[float] = SLIGHT
    allows_float64: ClassVar[bool] = False

    size: int = 0
    usual_size: int = 0

    def reference(self) -> Self:
        return type(self)(self.usual_size, self.usual_size)


def _sampled(tensor: Tensor, limit: int) -> Tensor:
    count = tensor.numel()
    if count <= limit:
        return tensor.flatten().to("cpu", copy=True)
    step = -(-count // limit)
    while math.gcd(step, count) > 1:  # or the sample would keep to a few columns
        step += 1
    flat = torch.arange(count - 1, -1, -step, device=tensor.device)
    return tensor[tuple(flat // math.prod(tensor.shape[dim + 1 :]) % n for dim, n in enumerate(tensor.shape))].cpu()


def sample_of(subject: Subject, fresh: Fresh, output: Any) -> Observation:
    """Outputs, gradients, arguments and trained weights. What else it keeps, such as its last chunk, may differ."""

    def keep(ref: Ref, value: Tensor) -> Tensor:
        is_result = ref.kind == "output" or subject.operands[ref.path].is_argument
        return _sampled(value, MAX_VALUES if is_result else MAX_VALUES_OF_A_WEIGHT)

    recorder = Recorder(subject, keep, skips_sparse=True)
    recorder.add_output(output)
    roles = ("argument", "out", "parameter", "state", *(() if recorder.seen.values else ("captured", "buffer")))
    may_change = [
        each for each in subject.with_role(*roles) if each.path in subject.saved.keys() | subject.habits.written
    ]
    recorder.add_writes(
        fresh, {each.path: subject.saved.get(each.path, each.values) for each in may_change}, every=True
    )
    recorder.add_gradients(fresh)
    return recorder.seen


def what_is_judged(argument: str) -> str:
    return f"whether the output depends on {spoken(argument)}"


def _finding(subject: Subject, argument: str, sizes: list[int], verdict: Verdict, *, has_repro: bool) -> Finding:
    first, name = verdict.differences[0], name_of(subject.call.fn)
    between = f"chunk sizes {sizes[0]:,} and {sizes[1]:,}"
    if argument != DEFAULT_ARGUMENT:
        between = f"{argument}={sizes[0]} and {argument}={sizes[1]}"
    calls = [f"{each} = fn(*args, **kwargs, {argument}={size})" for each, size in zip("ab", sizes, strict=True)]
    advice = "Look for a step that mixes the rows of a chunk, such as a mean or a softmax, and at the last chunk."
    if first.ref.is_gradient:
        advice = "Weigh each chunk's loss by its share of the rows before you call backward on it."
    return Finding(
        kind=verdict.status,
        severity="error" if verdict.status == "wrong" else "warning",
        key=f"{verdict.status}:{name}:{argument}",
        cause=f"chunks:{verdict.status}",
        summary=f"Between {between}, {first.ref.name(subject)} {first}.",
        advice=advice,
        data={"sizes": sizes, "where": first.ref.label(subject)},
        repro="\n".join(["import torch", *calls, "torch.testing.assert_close(a, b)"])
        if has_repro and first.ref.kind == "output"
        else None,
    )


def judge_sizes(
    subject: Subject,
    argument: str,
    seen: dict[int, Observation],
    pick: int,
    call_again: Callable[[int, Options], Observation],
    *,
    writes: bool,
) -> Finding | Untested | None:
    """The sizes that ran in full, each against the pick."""
    what = what_is_judged(argument)
    if len(seen) < 2:
        return Untested(what, "only one size ran in full.")
    if len({sum(ref.kind == "output" for ref in run.values) for run in seen.values()}) > 1:
        return Untested(
            what, "the number of outputs changes with the size, as in a list of chunks. Join them with torch.cat."
        )
    usual = pick if pick in seen else min(seen)

    def observe(_: Subject, variant: Chunked, options: Options) -> Observation:
        return seen[variant.size] if options == Options() else call_again(variant.size, options)

    runner = Runner(Allowance(math.inf), Processes())
    judge = Judge(subject, runner, observe, max_jitter_runs=1)
    verdicts = {size: judge.verdict(Chunked(size, usual)) for size in sorted(seen) if size != usual}
    for status in (*OF_VALUES, "untested"):
        for size, verdict in verdicts.items():
            if verdict.status == status == "untested":
                return Untested(what, verdict.detail)
            if verdict.status == status:
                return _finding(subject, argument, sorted((size, usual)), verdict, has_repro=not writes)
    if seen[usual].is_vacuous:
        has_results = any(ref.kind == "output" or seen[usual].steps.get(ref) for ref in seen[usual].values)
        return Untested(what, VACUOUS if has_results else "the function returns no tensor or number.")
    return None
