"""`speed_up` for a mix of requests. Each that is unlike the others gets a search and a plan of its own."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from kernelscope.call.call import Call
from kernelscope.plans.signature import Arguments, Signature
from kernelscope.results.result import Result, combine
from kernelscope.worker.runner import Allowance

# The best plan seldom differs between inputs whose numbers of elements are within this factor.
ALIKE = 4


def _is_served(call: Call, example: Call, result: Result) -> bool:
    """By the result for a larger `example`. If that has no plan, one of like size would get none either."""
    plan = result.details.get("plan")
    if not plan or call.elements() * ALIKE <= example.elements():
        return False
    if not plan["signature"]:
        return Arguments(call).facts == Arguments(example).facts
    return not Signature(**plan["signature"]).why_not(Arguments(call))


def _searches_needed(calls: Sequence[Call]) -> int:
    """For these, which are in falling order of size, if each plan holds for all that are alike."""
    smaller = [call for call in calls[1:] if call.elements() * ALIKE <= calls[0].elements()]
    return 1 + _searches_needed(smaller) if calls else 0


def _on(part: Result) -> str:
    return f"On {part.details.get('inputs') or 'one example'}"


def _in_context(part: Result) -> Result:
    """What holds for one size may be wrong advice for another."""
    findings = [replace(each, summary=f"{_on(part)}: {each.summary}") for each in part.findings]
    return replace(part, findings=findings)


def for_each_size(calls: Sequence[Call], allowance: Allowance, search: Callable[[Call, Allowance], Result]) -> Result:
    """The largest goes first, since a plan is proved for smaller inputs more readily than for larger ones."""
    waiting, parts = sorted(calls, key=Call.elements, reverse=True), list[Result]()
    while waiting:
        example = waiting[0]
        part = search(example, allowance.share(1 / _searches_needed(waiting)))
        parts.append(replace(part, details=part.details | {"example_elements": example.elements()}))
        waiting = [call for call in waiting[1:] if not _is_served(call, example, part)]
    if len(parts) == 1:
        return parts[0]
    details = {"conditions": " ".join(filter(None, (part.details.get("conditions") for part in parts)))}
    whole = combine(list(map(_in_context, parts)), investigation="speed_up", subject=parts[0].subject, details=details)
    return replace(whole, summary=" ".join(f"{_on(part)}: {part.summary}" for part in parts))
