"""A model's costliest ops, each timed alone in other layouts. That nominates a change, and never recommends one."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Any

import torch

from kernelscope.call.call import Call
from kernelscope.call.sites import intercepted
from kernelscope.call.subject import Subject
from kernelscope.call.tensors import dense_tensors, twin
from kernelscope.engine.examination import Examination
from kernelscope.grouping import grouped
from kernelscope.measure.heap import settled_heap
from kernelscope.measure.race import against_first, noting_one_thread, on_free_cores, on_one_thread
from kernelscope.measure.statistics import Ratio, rounds_needed
from kernelscope.measure.timing import Alternative
from kernelscope.profile.layouts.layout_costs import SLOW, SLOW_SECONDS
from kernelscope.profile.layouts.trace import REFERENCES, Trace
from kernelscope.profile.op_profile import MIN_SHARE, Op, signature
from kernelscope.quantities import join_words, plural
from kernelscope.results.finding import Finding, Untested
from kernelscope.results.result import Result
from kernelscope.worker.runner import Allowance, OutOfTime

AS_GIVEN = "as given"

# The races take this share of the time. The rest is for a second look at the slow ops, and for the control.
RACING_SHARE = 0.6

# One op is raced for about this many of its own calls, but no less than this long.
CALLS_PER_RACE = 6 * rounds_needed(len(REFERENCES))
MIN_RACE_SECONDS = 0.05


@dataclass
class _Timed:
    seconds: float
    ratios: dict[str, Ratio]
    confirmed: bool = False
    samples: list[dict[str, Any]] = field(default_factory=list)

    @property
    def best(self) -> str:
        return min(self.ratios, key=lambda layout: self.ratios[layout].ratio)

    @property
    def looks_slow(self) -> bool:
        ratio = self.ratios[self.best].ratio
        return ratio < 1 / SLOW and (1 - ratio) * self.seconds > SLOW_SECONDS

    @property
    def is_slow(self) -> bool:
        return self.confirmed and self.looks_slow and self.ratios[self.best].high < 1 / SLOW


def _race_seconds(op: Op) -> float:
    return max(MIN_RACE_SECONDS, CALLS_PER_RACE * op.seconds)


def _strides(call: Call) -> list[tuple[int, ...]]:
    return [tensor.stride() for tensor in dense_tensors((call.args, call.kwargs))]


def _time_op(op: Call, seconds: float) -> _Timed | None:
    """None for an op that has no other layout. A suspect is measured afresh."""
    given, others = op.map_tensors(twin), dict[str, Call]()
    for layout, convert in REFERENCES.items():
        other = op.map_tensors(twin).map_tensors(convert)
        if _strides(other) not in map(_strides, [given, *others.values()]):
            with suppress(RuntimeError):  # check_layouts reports a layout that is rejected
                other()
                others[layout] = other
    timed = None
    for attempt in (1, 2) if others else ():
        alternatives = [Alternative(layout, call, rewarm=True) for layout, call in others.items()]
        race = against_first([Alternative(AS_GIVEN, given, rewarm=True), *alternatives], seconds)
        ratios = {layout: race.ratio(layout, AS_GIVEN, len(others)) for layout in others}
        samples = [*(timed.samples if timed else []), *race.saved(attempt=attempt)]
        timed = _Timed(race.samples[AS_GIVEN].typical_seconds, ratios, attempt == 2, samples)
        if not timed.looks_slow:
            break
    return timed


def _time_as_reached(subject: Subject, chosen: dict[str, float], allowance: Allowance) -> tuple[dict[str, Any], int]:
    """Each op when the model reaches it, so that no activation is kept. Also, on how many threads."""
    timed: dict[str, _Timed | None] = {}

    def handle(op: Call) -> Any:
        key = signature(op)
        if key in chosen and key not in timed and allowance.left > 2 * chosen[key]:
            with torch.random.fork_rng([]):
                timed[key] = _time_op(op, chosen[key])
        return op()

    with subject.fresh() as fresh, intercepted(handle):
        fresh.call()
    return timed, torch.get_num_threads()


def _probe(subject: Subject, chosen: dict[str, float], allowance: Allowance) -> tuple[dict[str, Any], int]:
    with settled_heap():
        return on_free_cores(partial(_time_as_reached, subject, chosen, allowance), torch.get_num_threads())


def time_ops(recording: Trace, examination: Examination) -> Result:
    runner, name = examination.runner.apart(), examination.name
    groups = grouped((op.signature, op) for op in recording.ops if op.computes and op.has_layout)
    shares = {key: sum(op.seconds for op in ops) / recording.seconds for key, ops in groups.items()}
    costliest = sorted(groups, key=lambda key: -shares[key])
    chosen, room = {}, RACING_SHARE * runner.allowance.left - 2 * recording.seconds
    for key in costliest:
        if (seconds := _race_seconds(groups[key][0])) <= room:
            chosen[key], room = seconds, room - seconds
    untested: list[Untested] = []
    timed: dict[str, _Timed | None] = {}
    reason = runner.allowance.shortfall()
    with suppress(OutOfTime):
        probe = partial(_probe, examination.subject, chosen, runner.allowance.share((1 + RACING_SHARE) / 2))
        outcome = runner.run(probe, seconds=runner.allowance.left, confirm=False) if chosen else None
        if outcome and outcome.value:
            timed, threads = outcome.value
            if threads != torch.get_num_threads():
                untested.append(on_one_thread(torch.get_num_threads()))
        elif outcome:
            reason = f"the run failed: {outcome.message}"
    if missed := [key for key in costliest if key not in timed]:
        count, share = sum(len(groups[key]) for key in missed), sum(shares[key] for key in missed)
        untested.append(Untested(f"layouts of {plural(count, 'op')} that take {share:.1%} of the time", reason))
    raced = {key: result for key in costliest if (result := timed.get(key))}
    findings = _findings(name, {key: timed for key, timed in raced.items() if timed.is_slow}, groups, shares)
    slow = f"{join_words([finding.data['op'] for finding in findings]) or 'none'} {'are' if findings[1:] else 'is'}"
    made = examination.result(
        "time_ops",
        f"Of {plural(len(raced), 'distinct op')} timed alone, {slow} much faster in another layout."
        if raced
        else "No op was timed in another layout.",
        decided=any(ratio.verdict != "inconclusive" for result in raced.values() for ratio in result.ratios.values()),
        findings=findings,
        untested=untested,
        rows=[
            _row(groups[key], shares[key], result, layout) for key, result in raced.items() for layout in result.ratios
        ],
        samples=[{"op": n, **series} for n, result in enumerate(raced.values()) for series in result.samples],
    )
    return noting_one_thread(made)


def _row(ops: Sequence[Op], share: float, timed: _Timed, layout: str) -> dict[str, Any]:
    ratio = timed.ratios[layout]
    figures = {"count": len(ops), "share": share, "seconds": timed.seconds, "layout": layout, **asdict(ratio)}
    return {**asdict(ops[0].site), **figures, "verdict": ratio.verdict}


def _findings(
    name: str, confirmed: dict[str, _Timed], groups: dict[str, list[Op]], shares: dict[str, float]
) -> list[Finding]:
    causes = grouped(((groups[key][0].site.op, timed.best), key) for key, timed in confirmed.items())
    findings = []
    for (op_name, layout), keys in causes.items():
        if sum(shares[key] * (1 - confirmed[key].ratios[layout].ratio) for key in keys) < MIN_SHARE:
            continue
        first, share = confirmed[keys[0]], sum(shares[key] for key in keys)
        sites = [op.site for key in keys for op in groups[key]]
        who = "It takes" if len(sites) == 1 else f"It and {len(sites) - 1} more like it take"
        findings.append(
            Finding(
                kind="slow_layout",
                severity="note",
                key=f"slow_layout:{name}:{op_name}:{layout}",
                summary=f"Timed alone, {sites[0]} is {first.ratios[layout].against()} in {layout}. "
                f"{who} {share:.0%} of the time.",
                advice="An op's gain can be lost to conversions and to its neighbours. Go by the end-to-end changes.",
                data=_row(groups[keys[0]], share, first, layout) | {"count": len(sites)},
            )
        )
    return findings
