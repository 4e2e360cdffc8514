"""`check`, and each correctness check by its own name."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch

from kernelscope.api.verdict import Announce, ChosenChecks, WhenSlow, concluded
from kernelscope.call.call import Call, as_call, name_of
from kernelscope.call.cases import Case, as_case
from kernelscope.checks.layouts.check import LayoutsCheck
from kernelscope.checks.registry import CHECKS, Names
from kernelscope.engine import checking
from kernelscope.engine.examination import Examination, allowance_of, examine, examine_working_call
from kernelscope.errors import UsageError
from kernelscope.profile.layouts.layout_costs import with_costs
from kernelscope.results.result import Result
from kernelscope.versions import require_torch
from kernelscope.worker.processes import processes_for
from kernelscope.worker.runner import Allowance
from kernelscope.worker.watching import CannotBeSent, Limits

# The timing of layouts comes on top of the allowance, and gets at least this long.
MIN_TIMING_SECONDS = 10

# A function that has not returned a case by then is taken for work of its own, such as a training run.
MIN_CASE_SECONDS = 60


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

    `only` and `skip` take names: {names}.
    A check that `only` names is the stricter.
    Compile is checked if the call is compiled, or with `only="compile"` or `only="all"`.
    Without `args`, `fn` is a case or a target. Each check's own result is in `parts`.

    >>> result = check(lambda x: x.exp().view(-1), (torch.randn(3, 4),), only="layouts")
    >>> result.ok, result.findings[0].cause
    (False, 'layouts:raises:view')
    """
    return run_check(fn, args, kwargs, ChosenChecks.of(only, skip), max_seconds, name)


check.__doc__ = check.__doc__ and check.__doc__.format(names=", ".join(CHECKS))


def run_check(
    fn: Callable[..., Any] | Case | str,
    args: Sequence[Any] | None,
    kwargs: Mapping[str, Any] | None,
    choice: ChosenChecks,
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

    The layouts are: as given, channels_last, unsqueezed (`hwc.permute(2, 0, 1)[None]`), transposed, permuted, other
    strides on dimensions of size 1, stepped, cropped, offset, unaligned and expanded. If the call fails on contiguous
    tensors, your own layout is the reference.

    A fault is `wrong`, `imprecise`, `overrun` (a write outside a tensor), `raises`, `crash` or `hang`. The note
    `refuses` says that torch rejected a write to overlapping memory. `data["layouts"]` lists the layouts that show it,
    and `data["as_given"]` says whether yours does. With `timing`, which comes on top of `max_seconds`, the main input
    is timed in each layout. That can find a `slow_layout`, a `format_lost` or a `hidden_copy`, if it goes through
    `aten::copy_`. These are warnings only in the layout that you passed. A slow layout's `data["converting_pays"]` says
    whether converting gains more than it costs.

    Where the table's `check` is `values`, a row has `layout`, `names`, `tensors`, `batch_one`, `cut_to`,
    `differentiated`, `status`, `where`, the absolute `error` and `backward`. Where it is `timing`, a row has `layout`,
    `given`, `seconds`, `ratio`, `low`, `high`, `verdict`, `copied_bytes` and `format_lost`.

    >>> result = check_layouts(lambda x: x.view(-1), (torch.randn(3, 4),), timing=False)
    >>> [finding.kind for finding in result.findings]
    ['raises']
    """
    call, name, work = as_call(fn, args, kwargs), name or name_of(fn), partial(_layouts, timing)
    return examine(call, name, allowance_of(max_seconds), work, investigation="check_layouts", by_name=True)[0]


@cache
def function_of(check_name: str) -> Callable[..., Result]:
    """The public function of a check in the registry."""
    check = CHECKS[check_name]

    def function(
        fn: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any] | None = None,
        *,
        max_seconds: float | None = None,
        name: str | None = None,
        **options: Any,
    ) -> Result:
        signature.bind(fn, args, **options)
        call, parsed = check.with_options(as_call(fn, args, kwargs), **options)
        work = partial(checking.run, check, **parsed)
        name, allowance = name or name_of(call.fn), allowance_of(max_seconds)
        return examine_working_call(call, name, allowance, work, investigation=function.__name__, by_name=True)

    *of_the_call, seconds, name, _ = inspect.signature(function).parameters.values()
    _, *options = inspect.signature(check.with_options).parameters.values()
    signature = inspect.Signature([*of_the_call, *options, seconds, name], return_annotation=Result)
    function.__name__ = function.__qualname__ = f"check_{check.name}"
    function.__module__, function.__doc__ = "kernelscope", check.__doc__
    function.__signature__ = signature  # type: ignore[attr-defined]
    return function
