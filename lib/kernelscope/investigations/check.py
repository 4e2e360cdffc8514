"""`check`, and each correctness check by its own name."""

import inspect
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from kernelscope.calls.call import Call, as_call, name_of
from kernelscope.calls.cases import Case, as_case
from kernelscope.calls.subject import FailsAsGiven
from kernelscope.checks.compile.variants import CallToCompile
from kernelscope.checks.precision.variants import HALVES, dtype_name
from kernelscope.checks.registry import BATCH, CHECKS, COMPILE, EMPTY, LAYOUTS, PRECISION, REPEAT, Check, Names, named
from kernelscope.engine.examination import Examination, allowance_of, examine
from kernelscope.engine.verdict import ENDINGS
from kernelscope.errors import UsageError, unknown_name
from kernelscope.process.runner import Allowance
from kernelscope.quantities import join_words, plural
from kernelscope.results.finding import Finding, Untested
from kernelscope.results.result import Result, combine, tally
from kernelscope.speed.layout_costs import with_costs
from kernelscope.versions import require_torch

# The timing of layouts comes on top of the allowance, and gets at least this long.
MIN_TIMING_SECONDS = 10

# What was varied when an investigation that is no check met an error. The sweeps vary the size.
ELSEWHERE = {"trace_model": LAYOUTS.title, "tune_chunks": "other chunk sizes"}

Dtypes = torch.dtype | str | Iterable[torch.dtype | str] | None


def case_of(fn: Callable[..., Any] | Case | str, kwargs: Mapping[str, Any] | None, function: str) -> Case:
    """For a function that was given no `args`."""
    if kwargs is not None or isinstance(fn, torch.nn.Module):
        raise UsageError(f"Give the arguments too, as in {function}(model, (x,)). Without them it takes a case.")
    return as_case(fn)


def _chosen(only: Names, skip: Names) -> list[Check]:
    wanted, unwanted = CHECKS if only is None else named(only), named(skip)
    chosen = [check for name, check in CHECKS.items() if name in wanted and name not in unwanted]
    if not chosen:
        raise UsageError(f"only and skip leave no check to run. The checks are {join_words(list(CHECKS))}.")
    return chosen


def _in_turn(checks: Sequence[Check], examination: Examination) -> dict[Check, Result]:
    """The lightest first, so that the heavier get what it leaves. One that was cut short then gets what they leave."""
    results: dict[Check, Result] = {}
    had: dict[Check, float] = {}
    waiting = sorted(checks, key=lambda check: check.weight)
    while waiting:
        share = examination.share(waiting[0].weight / sum(check.weight for check in waiting))
        had[waiting[0]] = share.runner.allowance.left
        results[waiting[0]] = waiting[0].result(share)
        del waiting[0]
    for check in checks:
        if results[check].details.get("seconds_needed") and examination.runner.allowance.left > max(had[check], 0):
            results[check] = check.result(examination)
    return results


def run_checks(checks: Sequence[Check], examination: Examination, others_share: float = 1) -> list[Result]:
    """The basic checks may take the whole allowance. The others get that share of what is left."""
    results = _in_turn([check for check in checks if check.is_basic], examination)
    others = [check for check in checks if not check.is_basic]
    if examination.subject.habits.error:
        reason = "the call raises with your inputs as they are."
        results |= {check: check.skipped(examination, "NOT CHECKED.", reason) for check in others}
    else:
        results |= _in_turn(others, examination.share(others_share))
    return [results[check] for check in checks]


def _run_chosen(checks: Sequence[Check], insists: bool, is_gate: bool, examination: Examination) -> list[Result]:
    results = run_checks(checks, replace(examination, insists=insists, is_gate=is_gate))
    allowance = examination.runner.allowance
    if is_gate and (allowance.left <= 0 or any(result.details.get("seconds_needed") for result in results)):
        late = Untested("part of the checks", allowance.shortfall(), essential=True)  # a faster machine might fail
        results[0] = replace(results[0], untested=[*results[0].untested, late])
    return results


def _is_mild_fault(finding: Finding) -> bool:
    """A wrong answer in a way that the call does not run in. It is only a warning, but that way is not correct."""
    is_basic = any(check.is_basic and finding.cause.startswith(f"{check.name}:") for check in CHECKS.values())
    return finding.severity == "warning" and finding.kind in ("wrong", "race", *ENDINGS) and not is_basic


def concluded(parts: Sequence[Result], *, investigation: str, name: str, allowance: Allowance) -> Result:
    """One result from the parts, whose summary is the verdict. Only a correctness check can make that a pass."""
    whole = combine(parts, investigation=investigation, subject=name, details={"max_seconds": allowance.seconds})
    titles = {check.investigation: check.title for check in CHECKS.values()}
    judging = [part for part in parts if part.investigation in titles and part.decided and part.details.get("judged")]
    counted = tally(whole.findings, decided=True)
    if whole.findings and whole.findings[0].severity == "error":
        ways_of = ELSEWHERE | titles
        failed = [ways_of.get(part.investigation, "other sizes") for part in parts if part.decided and not part.ok]
        way = (
            "your inputs as they are"
            if whole.findings[0].data.get("as_given")
            else join_words(list(dict.fromkeys(failed)))
        )
        return replace(whole, summary=f"WRONG with {way}: {counted}.")
    faulty = [part for part in parts if part.investigation in titles and any(map(_is_mild_fault, part.findings))]
    judging = [part for part in judging if part not in faulty]
    if not judging and not any(item.essential for item in whole.untested):
        reason = "no check found the answers to agree." if faulty else "no correctness check applies to this call."
        whole = replace(whole, untested=[Untested("whether the answers are right", reason, True), *whole.untested])
    variants = plural(sum(part.details["judged"] for part in judging), "variant")
    ways = join_words([titles[part.investigation] for part in judging])
    if whole.decided:
        summary = f"Correct in {variants}: {ways}."
    else:
        summary = f"NOT CHECKED in full. No error in {ways}." if judging else "NOT CHECKED."
    if faulty:
        counted = f"It goes wrong with {join_words([titles[part.investigation] for part in faulty])}: {counted}"
    return replace(whole, summary=f"{summary} {counted}." if whole.findings else summary)


def check(
    fn: Callable[..., Any] | Case | str,
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    only: Names = None,
    skip: Names = None,
    max_seconds: float | None = None,
    name: str | None = None,
) -> Result:
    """Run every correctness check on a call, and time nothing.

    `only` and `skip` take names: layouts, empty, batch, compile, precision, repeat.
    Without `args`, `fn` is a case or a target. Each check's own result is in `parts`.

    >>> result = check(lambda x: x.exp().view(-1), (torch.randn(3, 4),), skip="compile")
    >>> result.ok, result.findings[0].cause
    (False, 'layouts:raises:view')
    """
    return run_check(fn, args, kwargs, only, skip, max_seconds, name)


def run_check(
    fn: Callable[..., Any] | Case | str,
    args: Sequence[Any] | None,
    kwargs: Mapping[str, Any] | None,
    only: Names,
    skip: Names,
    max_seconds: float | None,
    name: str | None,
    *,
    is_gate: bool = False,
) -> Result:
    require_torch("check")
    checks = _chosen(only, skip)
    seconds = allowance_of(max_seconds).seconds
    if args is None:
        case = case_of(fn, kwargs, "check")
        call, name = case.check(), name or case.name
        assert isinstance(call, Call)
        make = case.build
    else:
        call = as_call(fn, args, kwargs)  # type: ignore[arg-type]
        name, make = name or name_of(call.fn), None
    allowance, work = Allowance(seconds), partial(_run_chosen, checks, only is not None, is_gate)
    parts = examine(call, name, allowance, work, investigation=checks[0].investigation, make=make)
    return concluded(parts, investigation="check", name=name, allowance=allowance)


def _layouts(timing: bool, examination: Examination) -> list[Result]:
    result = LAYOUTS.result(examination)
    if not timing:
        return [result]
    on_top = Allowance(max(MIN_TIMING_SECONDS, examination.runner.allowance.seconds))
    return [with_costs(replace(examination, runner=replace(examination.runner, allowance=on_top)), result)]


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

    Outputs, everything written and gradients are compared, at batch 1 too. A finding's `repro` is plain torch to run
    with `fn`, `args` and `kwargs` defined. Variants left after `max_seconds`, by default 120, are untested.

    >>> result = check_layouts(lambda x: x.view(-1), (torch.randn(3, 4),), timing=False)
    >>> [finding.kind for finding in result.findings]
    ['raises']
    """
    call, name, work = as_call(fn, args, kwargs), name or name_of(fn), partial(_layouts, timing)
    return examine(call, name, allowance_of(max_seconds), work, investigation=LAYOUTS.investigation, by_name=True)[0]


def _alone(check: Check, examination: Examination) -> list[Result]:
    if error := examination.subject.habits.error:
        raise FailsAsGiven(error)
    return [check.result(examination)]


def _by_name(check: Check, call: Call, max_seconds: float | None, name: str | None, **options: Any) -> Result:
    work = partial(_alone, replace(check, run=partial(check.run, **options)))
    name, allowance = name or name_of(call.fn), allowance_of(max_seconds)
    return examine(call, name, allowance, work, investigation=check.investigation, by_name=True)[0]


def check_empty(
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    max_seconds: float | None = None,
    name: str | None = None,
) -> Result:
    """Set each dimension of the arguments to 0 in turn, forward and backward, and report what goes wrong.

    Arguments that share a dimension are emptied together, and a module's parameters are left alone. Code that works on
    one item, and raises or gives NaN on none, gets a warning. Dimensions left after `max_seconds`, by default 120, are
    untested.

    >>> result = check_empty(lambda x: x.amax(0), (torch.randn(4, 5),))
    >>> [(finding.kind, finding.severity) for finding in result.findings], result.ok
    ([('refuses', 'warning')], True)
    """
    return _by_name(EMPTY, as_call(fn, args, kwargs), max_seconds, name)


def check_batch(
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    mask: str | None = None,
    max_seconds: float | None = None,
    name: str | None = None,
) -> Result:
    """Hold each sample's answer against its answer alone, in other batches, and with other padding.

    `mask` names the argument that marks the padding. One called `attention_mask` is found by itself.

    >>> result = check_batch(lambda x: x - x.mean(0), (torch.randn(4, 5),))
    >>> result.findings[0].data["why"], result.findings[0].data["op"]
    ('samples mixed', 'mean')
    """
    if not isinstance(mask, str | None):
        raise UsageError(f'mask must be the name of an argument, as in mask="padding", not a {type(mask).__name__}.')
    return _by_name(BATCH, as_call(fn, args, kwargs), max_seconds, name, mask=mask)


def check_compile(
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    options: Mapping[str, Any] | None = None,
    max_seconds: float | None = None,
    name: str | None = None,
) -> Result:
    """Hold `torch.compile` against eager torch, over a run of calls and in other layouts.

    `options` are the keywords of `torch.compile`, and `fn` may be compiled already. The table also lists the graph
    breaks and recompilations.

    >>> check_compile(lambda x: x.sin() + 1, (torch.randn(4),), options={"backend": "eager"}).ok
    True
    """
    if not isinstance(options, Mapping | None):
        raise UsageError(f'options must be a dict, such as {{"dynamic": True}}, not a {type(options).__name__}.')
    known = [keyword for keyword in inspect.signature(torch.compile).parameters if keyword != "model"]
    for keyword in options or ():
        if keyword not in known:
            raise unknown_name("keyword of torch.compile", str(keyword), known)
    call = as_call(fn, args, kwargs)
    return _by_name(COMPILE, CallToCompile(call.fn, call.args, call.kwargs, dict(options or {})), max_seconds, name)


def _halves(dtypes: Dtypes) -> list[torch.dtype]:
    known = {dtype_name(dtype): dtype for dtype in HALVES}
    if isinstance(dtypes, str | torch.dtype):
        dtypes = re.findall(r"[^\s,;]+", str(dtypes))
    names = [str(dtype).strip().lower().removeprefix("torch.") for dtype in (known if dtypes is None else dtypes)]
    names = [{"half": "float16", "fp16": "float16", "bf16": "bfloat16"}.get(name, name) for name in names]
    for name in names or ["none"]:
        if name not in known:
            raise unknown_name("16-bit dtype", name, known)
    return [known[name] for name in names]


def check_precision(
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    dtypes: Dtypes = None,
    max_seconds: float | None = None,
    name: str | None = None,
) -> Result:
    """Run in float16 and bfloat16, cast and under autocast, and report what their rounding does not explain.

    The table and the figure also show how near each layer comes to the limits of float16.

    >>> result = check_precision(lambda x: x.exp().log(), (torch.tensor([1.0, 20.0]),))
    >>> result.findings[0].data["why"], result.findings[0].data["op"]
    ('overflow', 'exp')
    """
    return _by_name(PRECISION, as_call(fn, args, kwargs), max_seconds, name, dtypes=_halves(dtypes))


def check_repeat(
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    max_seconds: float | None = None,
    name: str | None = None,
) -> Result:
    """Hold one run against another from the same state and seed, and one thread count against another.

    >>> import os
    >>> check_repeat(lambda x: x + int.from_bytes(os.urandom(2)), (torch.randn(3),)).findings[0].kind
    'unrepeatable'
    """
    return _by_name(REPEAT, as_call(fn, args, kwargs), max_seconds, name)
