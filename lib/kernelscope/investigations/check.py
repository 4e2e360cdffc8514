"""`check`, and each correctness check by its own name."""

import inspect
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from kernelscope.calls.call import Call, as_call, name_of
from kernelscope.calls.cases import Case, as_case
from kernelscope.calls.subject import FailsAsGiven
from kernelscope.checks.batch.check import BatchCheck
from kernelscope.checks.compile.check import CompileCheck
from kernelscope.checks.compile.variants import CallToCompile
from kernelscope.checks.empty.check import EmptyCheck
from kernelscope.checks.layouts.check import LayoutsCheck
from kernelscope.checks.precision.check import PrecisionCheck
from kernelscope.checks.precision.mishaps import dtype_name
from kernelscope.checks.precision.variants import HALVES
from kernelscope.checks.registry import Check, Names
from kernelscope.checks.repeat.check import RepeatCheck
from kernelscope.engine import checking
from kernelscope.engine.examination import Examination, allowance_of, examine
from kernelscope.errors import UsageError, unknown_name
from kernelscope.investigations.verdicts import Announce, Choice, WhenSlow, concluded
from kernelscope.process.processes import processes_for
from kernelscope.process.runner import Allowance
from kernelscope.process.watching import CannotBeSent, Limits
from kernelscope.results.result import Result
from kernelscope.speed.layout_costs import with_costs
from kernelscope.versions import require_torch

# The timing of layouts comes on top of the allowance, and gets at least this long.
MIN_TIMING_SECONDS = 10

# A function that has not returned a case by then is taken for work of its own, such as a training run.
MIN_CASE_SECONDS = 60

Dtypes = torch.dtype | str | Iterable[torch.dtype | str] | None


def _mistake_in(case: Case) -> str:
    try:
        case.check(pair=None)
    except UsageError as error:
        return str(error)
    return ""


def case_of(
    fn: Callable[..., Any] | Case | str, kwargs: Mapping[str, Any] | None, function: str, seconds: float
) -> Case:
    """For a function given no `args`. A case runs in the user's process, so a worker first sees that it is one."""
    if kwargs is not None or isinstance(fn, torch.nn.Module):
        raise UsageError(f"Give the arguments too, as in {function}(model, (x,)). Without them it takes a case.")
    case = as_case(fn)
    if isinstance(fn, Case | str):
        return case
    with suppress(CannotBeSent), processes_for(case) as processes:
        limits = Limits(max(seconds, MIN_CASE_SECONDS))
        outcome = processes.run(partial(_mistake_in, case), limits) if processes.has_worker else None
        if outcome and (outcome.value or outcome.status == "timeout"):
            mistake = outcome.value or f"The case {case.name} {outcome.message}."
            raise UsageError(f"{mistake} To check a call that takes no arguments, write {function}(fn, ()).")
    return case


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
    """Run the correctness checks on a call, and time nothing.

    `only` and `skip` take names: layouts, empty, batch, compile, precision, repeat. A check that `only` names is the
    stricter. Compile is checked if the call is compiled, or with `only="compile"` or `only="all"`.
    Without `args`, `fn` is a case or a target. Each check's own result is in `parts`.

    >>> result = check(lambda x: x.exp().view(-1), (torch.randn(3, 4),), only="layouts")
    >>> result.ok, result.findings[0].cause
    (False, 'layouts:raises:view')
    """
    return run_check(fn, args, kwargs, Choice.of(only, skip), max_seconds, name)


def run_check(
    fn: Callable[..., Any] | Case | str,
    args: Sequence[Any] | None,
    kwargs: Mapping[str, Any] | None,
    choice: Choice,
    max_seconds: float | None,
    name: str | None,
    *,
    finds_every_cause: bool = False,
    announce: Announce | None = None,
) -> Result:
    require_torch("check")
    seconds = allowance_of(max_seconds).seconds
    if args is None:
        case = case_of(fn, kwargs, "check", seconds)
        call, name = case.check(), name or case.name
        assert isinstance(call, Call)
        make = case.build
    else:
        call = as_call(fn, args, kwargs)  # type: ignore[arg-type]
        name, make = name or name_of(call.fn), None
    allowance, tell = Allowance(seconds), announce or WhenSlow()

    def work(examination: Examination) -> list[Result]:
        return choice.run(replace(examination, finds_every_cause=finds_every_cause), tell)

    parts = examine(call, name, allowance, work, investigation=f"check_{choice.checks[0].name}", make=make)
    return concluded(parts, investigation="check", name=name, allowance=allowance)


def _layouts(timing: bool, examination: Examination) -> list[Result]:
    result = checking.run(LayoutsCheck, examination, weights_with_gaps=True)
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

    Outputs, everything written and gradients are compared, at batch 1 too. A finding's `repro` is code to run
    with `fn`, `args` and `kwargs` defined. Variants left after `max_seconds`, by default 120, are untested.

    >>> result = check_layouts(lambda x: x.view(-1), (torch.randn(3, 4),), timing=False)
    >>> [finding.kind for finding in result.findings]
    ['raises']
    """
    call, name, work = as_call(fn, args, kwargs), name or name_of(fn), partial(_layouts, timing)
    return examine(call, name, allowance_of(max_seconds), work, investigation="check_layouts", by_name=True)[0]


def _by_name(check: Check, call: Call, max_seconds: float | None, name: str | None, **options: Any) -> Result:
    def work(examination: Examination) -> list[Result]:
        if error := examination.subject.habits.error:
            raise FailsAsGiven(error)
        return [checking.run(check, examination, **options)]

    name, allowance = name or name_of(call.fn), allowance_of(max_seconds)
    return examine(call, name, allowance, work, investigation=f"check_{check.name}", by_name=True)[0]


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
    return _by_name(EmptyCheck, as_call(fn, args, kwargs), max_seconds, name)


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

    A padding mask or lengths are found by themselves. Where they are not, `mask` names the argument.

    >>> result = check_batch(lambda x: x - x.mean(0), (torch.randn(4, 5),))
    >>> result.findings[0].data["why"], result.findings[0].data["op"]
    ('samples mixed', 'mean')
    """
    if not isinstance(mask, str | None):
        raise UsageError(f'mask must be the name of an argument, as in mask="padding", not a {type(mask).__name__}.')
    return _by_name(BatchCheck, as_call(fn, args, kwargs), max_seconds, name, mask=mask)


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
    return _by_name(
        CompileCheck, CallToCompile(call.fn, call.args, call.kwargs, dict(options or {})), max_seconds, name
    )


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
    return _by_name(PrecisionCheck, as_call(fn, args, kwargs), max_seconds, name, dtypes=_halves(dtypes))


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
    return _by_name(RepeatCheck, as_call(fn, args, kwargs), max_seconds, name)
