"""`check_empty`: the host process that runs the search, and the result made from it."""

import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from kernelscope.errors import KernelscopeError
from kernelscope.measure import child, machine
from kernelscope.measure.cases import Call
from kernelscope.measure.isolation import isolate
from kernelscope.measure.operands import as_call, name_of
from kernelscope.measure.progress import progress_bar
from kernelscope.probes.empty import fakes, faults
from kernelscope.probes.empty.runner import Runner
from kernelscope.probes.empty.search import Search
from kernelscope.probes.empty.trial import first_run, observe
from kernelscope.probes.empty.verdict import ERRORS
from kernelscope.probes.layouts.search import Isolate
from kernelscope.quantities import parse_seconds, plural, tally
from kernelscope.results.finding import Finding, Untested
from kernelscope.results.result import Result

DEFAULT_MAX_SECONDS = 120

# How long the host may be silent between two probes, and the least that the first call gets.
MIN_HOST_SECONDS = 3

# A first call that took longer is not repeated to see how much of that was imports and compiling.
MAX_REPEATED_SHARE = 0.25


def check_empty(
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    max_seconds: float | None = None,
    name: str | None = None,
) -> Result:
    """Set each dimension of the arguments to 0 in turn, forward and backward, and report what goes wrong.

    Arguments that share a dimension are emptied together, and a module's parameters are left alone. A finding's
    `repro` is plain torch to run with `fn`, `args` and `kwargs` defined. Dimensions left after `max_seconds`, by
    default 120, are untested.

    >>> result = check_empty(lambda x: x.amax(0), (torch.randn(4, 5),))
    >>> [finding.kind for finding in result.findings], result.ok
    (['refuses'], True)
    """
    call, name = as_call(fn, args, kwargs), name or name_of(fn)
    seconds = parse_seconds(DEFAULT_MAX_SECONDS if max_seconds is None else max_seconds, "max_seconds")
    fakes.load()
    with progress_bar(f"empty inputs of {name}") as progress:
        for _ in range(2):
            probe = partial(host, call, name, seconds)
            outcome = isolate(probe, timeout=max(MIN_HOST_SECONDS, seconds), progress=progress)
            if outcome.status != "crashed":
                break
    if isinstance(outcome.value, str):
        raise KernelscopeError(f"{name} fails on its own arguments. {outcome.value}")
    if outcome.value:
        return replace(outcome.value, machine=machine.facts())
    crash = Finding(
        kind="crash",
        severity="error",
        key=f"crash:{name}",
        summary=f"On its own arguments, {name} {outcome.message}, in two tries out of two.",
        advice="Mend that first: no empty input was tried.",
        repro="fn(*args, **kwargs)",
    )
    advice = " Raise max_seconds." * (outcome.status == "timeout")
    return Result(
        investigation="check_empty",
        subject=name,
        summary="No empty input could be tried.",
        decided=outcome.status == "crashed",
        machine=machine.facts(),
        findings=[crash] * (outcome.status == "crashed"),
        untested=[Untested("every dimension", f"the call as given {outcome.message}.{advice}")],
    )


def _summary(search: Search) -> str:
    """Each dimension counts once, by its backward pass unless that has nothing to add."""
    last = {t.dimension: t.verdict.status for t in search.tried if not (t.backward and t.verdict.status == "ok")}
    statuses = Counter(last.values())
    counts = {
        "right": statuses["ok"],
        "with NaN or infinity for an answer that is undefined": statuses["undefined"],
        "refused": statuses["refuses"],
        "fixed in size": statuses["fixed"],
        "undecided": statuses["untested"],
    }
    faulty = sum(statuses[status] for status in ERRORS)
    return f"Of {plural(len(last), 'empty input')}: {tally(faulty, counts)}." if last else "No empty input was tried."


def host(call: Call, name: str, max_seconds: float, run_probe: Isolate = isolate) -> Result | str:
    """The whole check, in a process that may be lost. Returns the exception's text if the call fails as given."""
    grad_enabled, start = torch.is_grad_enabled(), time.perf_counter()
    with torch.inference_mode(False), torch.set_grad_enabled(grad_enabled):
        subject, given = first_run(call)
        if given.error:
            return given.error
        first_seconds = run_seconds = time.perf_counter() - start
        if first_seconds < MAX_REPEATED_SHARE * max_seconds:
            child.heartbeat(first_seconds)
            again = observe(subject, subject.tensors())
            if again.error:
                return f"It runs once, but not twice: {again.error}"
            run_seconds = time.perf_counter() - start - first_seconds
            del again
        search = Search(Runner(subject, given, start + max_seconds, first_seconds, run_seconds, run_probe), max_seconds)
        search.run()
    subject, untested = search.runner.subject, faults.undecided(search.tried) + search.untested
    statuses = {tried.verdict.status for tried in search.tried}
    if not search.tried and not untested:
        untested = [Untested("every dimension", "no argument is a dense tensor with a dimension to empty.")]
    return Result(
        investigation="check_empty",
        subject=name,
        summary=_summary(search),
        decided=bool(statuses - {"untested"}),
        machine={},
        findings=faults.findings(subject, search.tried, name),
        untested=untested,
        rows=[faults.row(subject, tried) for tried in search.tried],
    )
