"""What a search over chunk sizes found, in words."""

from typing import Any

import torch

from kernelscope.quantities import format_bytes, format_seconds, plural
from kernelscope.results.finding import Finding
from kernelscope.tuner.choices import DEFAULT_ARGUMENT, Choices, spoken
from kernelscope.tuner.prober import Prober

NO_EFFECT = "every size made the same allocations."


def _cap(choices: Choices, objective: str) -> str:
    hope = "be faster" if objective == "fastest" else "fit"
    if choices.listed:
        return f"It is the largest candidate, and a larger size may {hope}: add some"
    return f"It is at the cap, and a larger size may {hope}: raise max_chunk_size"


def summary(choices: Choices, details: dict[str, Any], findings: list[Finding]) -> str:
    within = f" in {format_bytes(details['budget_bytes'])}" if details["budget_bytes"] else ""
    quality = "the fastest found" if details["objective"] == "fastest" else "the largest"
    pick, argument = details["chunk_size"], choices.argument
    setting = f"Size {pick:,}" if argument == DEFAULT_ARGUMENT else f"{argument}={pick}"
    text = f"{setting} is {quality} that fits{within}"
    if details["peak_bytes"] is not None:
        text += (
            f": {format_seconds(details['call_seconds'])} a call, at a peak of {format_bytes(details['peak_bytes'])}"
        )
    if details["at_cap"] and not details["has_no_effect"]:
        text += f". {_cap(choices, details['objective'])}"
    if (tied := details["tied"]) and tied[0] < tied[1]:
        text += f". Sizes {tied[0]:,} to {tied[1]:,} are estimated to be tied"
    text += (
        f". Tuning took {format_seconds(details['tuning_seconds'])}, in {plural(details['full_calls'], 'full call')}"
    )
    if details["partial_calls"]:
        text += f" and {plural(details['partial_calls'], 'partial one')}"
    if any(finding.kind == "wrong" for finding in findings):
        return f"{text}. Warning: the output depends on {spoken(argument)}, so do not rely on this pick."
    if details["is_vacuous"]:
        return text + ". Warning: the output is all zero, so the sizes could not be checked to agree."
    if details["has_no_effect"]:
        name = "The chunk size" if argument == DEFAULT_ARGUMENT else argument
        return f"{text}. {name} seems to have no effect: {NO_EFFECT}"
    return text + "."


def nothing_fits(prober: Prober) -> str:
    least = min(prober.trace, key=lambda probe: (probe.fitted, probe.size))
    argument, minimum = prober.choices.argument, prober.choices.minimum
    name = "chunk size" if argument == DEFAULT_ARGUMENT else argument
    if least.outcome == "out_of_memory":
        held = f" with {format_bytes(least.peak_bytes)} allocated" if least.peak_bytes else ""
        return f"No {name} fits: size {least.size} already ran out of memory{held}. Free some, or shrink the input."
    needed = f"size {least.size} already needs {'' if least.full else 'at least '}{format_bytes(least.peak_bytes or 0)}"
    if least.size > minimum:
        needed = f"size {minimum} is predicted to need {format_bytes(prober.forecast.at(minimum) or 0)}"
    output = f", of which the output is {format_bytes(prober.output_bytes)}" if prober.output_bytes else ""
    hint = " If the real call needs no gradients, tune under torch.no_grad()." if torch.is_grad_enabled() else ""
    return f"No {name} fits in {format_bytes(prober.budget or 0)}: {needed}{output}. Raise the budget.{hint}"
