"""What a search over chunk sizes found, as a result."""

from dataclasses import asdict
from typing import Any

import torch

from kernelscope.call.call import name_of
from kernelscope.engine.entries import VACUOUS
from kernelscope.measure import machine
from kernelscope.quantities import format_bytes, format_seconds
from kernelscope.results.finding import Untested
from kernelscope.results.result import Result
from kernelscope.tuner.choices import DEFAULT_ARGUMENT, SMALL_SIZE, Choices, spoken
from kernelscope.tuner.deciding import ChunkDecision
from kernelscope.tuner.strategies import TIE
from kernelscope.tuner.survey import Survey

NO_EFFECT = "every size made the same allocations."


def result_of(survey: Survey, decision: ChunkDecision, objective: str, seconds: float, has_budget: bool) -> Result:
    details, name = _details(survey, decision, objective, seconds), spoken(survey.choices.argument)
    has_fitted = bool(decision.pick or decision.findings)
    untested = [Untested(f"whether the output depends on {name}", decision.doubt)] if decision.doubt else []
    if decision.pick and objective == "fastest":
        untested += _untimed(survey)
    rows = [asdict(probe) for probe in survey.trace]
    for row in rows if decision.raced else ():
        row["raced_seconds"] = decision.raced.get(row["size"]) if row["full"] else None
    return Result(
        investigation="tune_chunks",
        subject=name_of(survey.subject.call.fn),
        summary=_summary(survey.choices, details, decision, has_budget) if has_fitted else _nothing_fits(survey),
        decided=has_fitted,
        machine=machine.facts(),
        findings=decision.findings,
        untested=untested if has_fitted else [Untested(name, _nothing_fits(survey))],
        details=details,
        rows=rows,
    )


def _details(survey: Survey, decision: ChunkDecision, objective: str, seconds: float) -> dict[str, Any]:
    pick = decision.pick
    return {
        "chunk_size": pick,
        "argument": survey.choices.argument,
        "at_cap": pick is not None and _is_at_cap(survey, pick),
        "grad_enabled": torch.is_grad_enabled(),
        "objective": objective,
        "budget_bytes": survey.budget,
        "peak_bytes": survey.full[pick].peak_bytes if pick else None,
        "call_seconds": decision.times[pick] if pick else None,
        "tied": _tied(survey, decision.times, pick) if pick and objective == "fastest" else None,
        "tuning_seconds": seconds,
        "full_calls": survey.full_calls,
        "partial_calls": len(survey.trace) - survey.full_calls,
        "candidates": survey.sizes,
        "predicted_bytes": [survey.forecast.at(size) for size in survey.sizes],
        "not_run": _ruled_out(survey),
        "row_count": survey.rows,
        "device": str(survey.subject.device),
        "writes_arguments": survey.writes_arguments,
        "has_no_effect": _has_no_effect(survey),
        "why_not_judged": decision.doubt,
        "is_vacuous": decision.doubt == VACUOUS,
        "trace": [asdict(probe) for probe in survey.trace],
    }


def _ruled_out(survey: Survey) -> dict[str, Any] | None:
    """The first size beyond the probes that was left out for its predicted peak alone."""
    reached = max(probe.size for probe in survey.trace)
    size = next((size for size in survey.sizes if size > reached and not survey.allowed(size)), None)
    return {"size": size, "predicted_bytes": survey.forecast.at(size)} if size and not survey.bounds.failed else None


def _tied(survey: Survey, times: dict[int, float], pick: int) -> list[int]:
    """The run of timed sizes around the pick that took about as long. A few calls make this an estimate."""
    estimates = survey.estimates
    tied = {size: estimates[size] <= TIE * estimates[pick] for size in estimates if pick in estimates}
    tied |= {size: seconds <= TIE * times[pick] for size, seconds in times.items()}
    slower = [size for size, is_tied in tied.items() if not is_tied or not survey.allowed(size)]
    run = [size for size in tied if not any(min(size, pick) <= s <= max(size, pick) for s in slower)]
    return [min(run, default=pick), max(run, default=pick)]


def _allocations(survey: Survey) -> dict[int, list[int]]:
    return {size: [block.bytes for block in reading.blocks] for size, reading in survey.full.items()}


def _is_at_cap(survey: Survey, pick: int) -> bool:
    """Whether it is the largest size on offer, and nothing shows that one chunk already holds every row."""
    if pick < survey.choices.maximum or (survey.rows is not None and pick >= survey.rows):
        return False
    own = (allocations := _allocations(survey))[pick]
    return not (own and any(size < pick and other == own for size, other in allocations.items()))


def _has_no_effect(survey: Survey) -> bool:
    if len(survey.full) < 2 or min(survey.full) > SMALL_SIZE or survey.rows is not None:
        return False
    first, *others = _allocations(survey).values()
    return bool(first) and all(other == first for other in others)


def _untimed(survey: Survey) -> list[Untested]:
    reached = max(probe.size for probe in survey.trace)
    left = [size for size in survey.sizes if size > reached and survey.allowed(size)]
    reason = "not run, since the smaller sizes showed no further gain or used up the calls allowed."
    return [Untested(f"the time at sizes from {left[0]:,}", reason)] if left else []


def _cap(choices: Choices, objective: str) -> str:
    hope = "be faster" if objective == "fastest" else "fit"
    if choices.listed:
        return f"It is the largest candidate, and a larger size may {hope}: add some"
    return f"It is at the cap, and a larger size may {hope}: raise max_chunk_size"


def _summary(choices: Choices, details: dict[str, Any], decision: ChunkDecision, has_budget: bool) -> str:
    depends = f"answer depends on {spoken(choices.argument)}"
    if decision.pick is None:
        return f"No size is picked: the {depends}, and none that fits is known to give the right one."
    within = f" in {format_bytes(details['budget_bytes'])}" if details["budget_bytes"] else ""
    within += " (most of the free memory)" if within and not has_budget else ""
    quality = "the fastest found" if details["objective"] == "fastest" else "the largest"
    pick, argument = details["chunk_size"], choices.argument
    setting = f"Size {pick:,}" if argument == DEFAULT_ARGUMENT else f"{argument}={pick}"
    if decision.findings:
        return f"The {depends}. {setting} fits{within}, and gives the right one for these shapes only."
    text = f"{setting} is {quality} that fits{within}"
    if details["peak_bytes"] is not None:
        text += (
            f": {format_seconds(details['call_seconds'])} a call, at a peak of {format_bytes(details['peak_bytes'])}"
        )
    if details["at_cap"] and not details["has_no_effect"]:
        text += f". {_cap(choices, details['objective'])}"
    if (tied := details["tied"]) and tied[0] < tied[1]:
        text += f". Sizes {tied[0]:,} to {tied[1]:,} are estimated to be tied"
    if skipped := details["not_run"]:
        text += f". Size {skipped['size']:,} was predicted to need {format_bytes(skipped['predicted_bytes'])}"
        text += ", and was not run"
    text += f". Tuning took {format_seconds(details['tuning_seconds'])}"
    if decision.doubt:
        text += ". Warning: it could not be checked to give the answer of other sizes"
    if details["has_no_effect"]:
        name = "The chunk size" if argument == DEFAULT_ARGUMENT else argument
        return f"{text}. {name} seems to have no effect: {NO_EFFECT}"
    return text + "."


def _nothing_fits(survey: Survey) -> str:
    least = min(survey.trace, key=lambda probe: (probe.fitted, probe.size))
    argument, minimum = survey.choices.argument, survey.choices.minimum
    name = "chunk size" if argument == DEFAULT_ARGUMENT else argument
    if least.outcome == "out_of_memory":
        held = f" with {format_bytes(least.peak_bytes)} allocated" if least.peak_bytes else ""
        return f"No {name} fits: size {least.size} already ran out of memory{held}. Free some, or shrink the input."
    needed = f"size {least.size} already needs {'' if least.full else 'at least '}{format_bytes(least.peak_bytes or 0)}"
    if least.size > minimum:
        needed = f"size {minimum} is predicted to need {format_bytes(survey.forecast.at(minimum) or 0)}"
    output_bytes = max((reading.output_bytes for reading in survey.full.values()), default=0)
    output = f", of which the output is {format_bytes(output_bytes)}" if output_bytes else ""
    hint = " If the real call needs no gradients, tune under torch.no_grad()." if torch.is_grad_enabled() else ""
    return f"No {name} fits in {format_bytes(survey.budget or 0)}: {needed}{output}. Raise the budget.{hint}"
