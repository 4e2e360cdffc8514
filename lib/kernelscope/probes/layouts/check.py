"""`check_layouts`: the host process that runs the search, and the result made from it."""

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
from kernelscope.measure.operands import as_call, find_slots, name_of
from kernelscope.measure.progress import progress_bar
from kernelscope.probes.layouts import faults, variants
from kernelscope.probes.layouts.costs import Costs
from kernelscope.probes.layouts.search import FAULTS, Isolate, Search
from kernelscope.probes.layouts.trial import Subject, observe
from kernelscope.quantities import parse_seconds, plural, tally
from kernelscope.results.finding import Finding, Untested
from kernelscope.results.result import Result

DEFAULT_MAX_SECONDS = 120

# The first call may import or compile, so it gets this long even under a small allowance.
MIN_FIRST_CALL_SECONDS = 10


def check_layouts(
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    timing: bool = True,
    max_seconds: float | None = None,
    name: str | None = None,
) -> Result:
    """Give the same values to a function or module in other memory layouts, and report what changes.

    Outputs, writes to arguments and gradients are compared, at batch 1 too. A finding's `repro` is plain torch to run
    with `fn`, `args` and `kwargs` defined. Variants left after `max_seconds`, by default 120, are untested.

    >>> result = check_layouts(lambda x: x.view(-1), (torch.randn(3, 4),), timing=False)
    >>> [finding.kind for finding in result.findings]
    ['raises']
    """
    call, name = as_call(fn, args, kwargs), name or name_of(fn)
    seconds = parse_seconds(DEFAULT_MAX_SECONDS if max_seconds is None else max_seconds, "max_seconds")
    probe = partial(host, call, name, timing, seconds)
    with progress_bar(f"layouts of {name}") as progress:
        for _ in range(2):
            outcome = isolate(probe, timeout=max(MIN_FIRST_CALL_SECONDS, seconds / 4), progress=progress)
            if outcome.status not in ("crashed", "timeout"):
                break
    if isinstance(outcome.value, str):
        raise KernelscopeError(f"{name} fails on its own arguments. {outcome.value}")
    if outcome.value:
        return replace(outcome.value, machine=machine.facts())
    if outcome.status not in ("crashed", "timeout"):
        return _result(
            name, "Nothing could be decided.", [], [Untested("every layout", outcome.message)], decided=False
        )
    kind = "crash" if outcome.status == "crashed" else "hang"
    finding = Finding(
        kind=kind,
        severity="error",
        key=f"{kind}:{name}",
        summary=f"On its own arguments, {name} {outcome.message}, in two tries out of two.",
        advice="Mend that first: no layout was tried." + " If it is only slow, raise max_seconds." * (kind == "hang"),
        repro="fn(*args, **kwargs)",
    )
    return _result(name, "No layout could be tried.", [finding], [Untested("every layout", "the call itself fails.")])


def _result(
    name: str, summary: str, findings: list[Finding], untested: list[Untested], *, decided: bool = True, **fields: Any
) -> Result:
    return Result(
        investigation="check_layouts",
        subject=name,
        summary=summary,
        decided=decided,
        machine=machine.facts(),
        findings=findings,
        untested=untested,
        **fields,
    )


def _first_run(call: Call) -> tuple[Subject, str]:
    """Make the call as it was given. The storage between guard bands cannot grow, as an `out=` may need to."""
    subject = Subject(call, find_slots(call))
    seen = observe(subject, variants.as_given(subject))
    if "not resizable" in seen.error:
        seen = observe(replace(subject, resized=frozenset(slot.name for slot in subject.slots)), {})
    if seen.error and variants.as_given(subject) and not (contiguous := observe(subject, {})).error:
        seen = contiguous  # the layout that was given is at fault, as the search will find
    if seen.error:
        return subject, seen.error
    resized = frozenset(slot.name for slot in subject.slots if seen.values[slot.name].shape != slot.values.shape)
    return replace(subject, resized=resized), ""


def host(call: Call, name: str, timing: bool, max_seconds: float, run_probe: Isolate = isolate) -> Result | str:
    """The whole check, in a process that may be lost. Returns the exception's text if the call fails as given."""
    grad_enabled, start = torch.is_grad_enabled(), time.perf_counter()
    with torch.inference_mode(False), torch.set_grad_enabled(grad_enabled):
        subject, error = _first_run(call)
        if error:
            return error
        search, start = Search(max_seconds, time.perf_counter() - start, run_probe), time.perf_counter()
        child.heartbeat(search.first_call_seconds)
        observe(subject, variants.as_given(subject))
        search.run(subject, time.perf_counter() - start)
        costs = Costs(search, search.tried[0].reference.subject if search.tried else subject, name)
        if timing and search.tried:
            failing = (
                t for t in search.tried if t.verdict.status in ("crash", "hang") and not t.reference.subject.batch_one
            )
            costs.measure({tried.variant.layout for tried in failing})
    statuses = Counter(tried.verdict.status for tried in search.tried)
    faulty, untested = sum(statuses[status] for status in FAULTS if status != "refuses"), search.untested
    if not search.tried and not untested:
        untested = [Untested("every layout", "no argument or parameter is a dense tensor with elements.")]
    counts = {
        "in agreement": statuses["ok"],
        "refused": statuses["refuses"],
        "with unjudged values": statuses["untested"],
    }
    vacuous = any(item.what == "values" for item in untested)
    return _result(
        name,
        f"Of {plural(len(search.tried) - statuses['skipped'], 'variant')} of the layout: {tally(faulty, counts)}.",
        faults.findings(search.tried, name) + costs.findings,
        untested + faults.undecided(search.tried) + costs.untested,
        # That every layout runs is a decision too, even where the values cannot be judged.
        decided=bool(faulty or (statuses["ok"] and not vacuous) or statuses["untested"]),
        rows=[{"check": "values", **faults.row(tried)} for tried in search.tried]
        + [{"check": "timing", **row} for row in costs.rows],
        samples=costs.samples,
    )
