"""`same` and `record`: is this rewrite the same as its reference?"""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any

from kernelscope.call.call import Call, Sides, as_call, further_calls, name_of
from kernelscope.engine import checking
from kernelscope.engine.examination import Examination, allowance_of, examine
from kernelscope.errors import KernelscopeError, UsageError
from kernelscope.files import PathLike, check_own
from kernelscope.measure import machine
from kernelscope.results import ledger
from kernelscope.results.result import Result, combine
from kernelscope.rewrite import saved
from kernelscope.rewrite.check import Same
from kernelscope.rewrite.recorded import AgainstRecording, Recorder, recorded_call
from kernelscope.worker.runner import OutOfTime

# A recording has no variants to leave out, so its limit only ends a call that hangs.
RECORDING_SECONDS = 1800


def _share(tolerance: object) -> float:
    if tolerance is None:
        return 0
    if isinstance(tolerance, bool) or not isinstance(tolerance, Real) or not 0 <= float(tolerance) < 1:
        raise UsageError(f"tolerance is a share of a value's largest element, such as 0.01, and not {tolerance!r}.")
    return float(tolerance)


def _runnable(side: Any) -> Any:
    """An exported program refuses to be called, but its module does not."""
    return side.module() if type(side).__name__ == "ExportedProgram" else side


def _calls(sides: Sides, args: Any, kwargs: Mapping[str, Any] | None, examples: Any) -> list[Call]:
    further = further_calls(sides, examples, kwargs)
    if args is None and not (examples or kwargs):
        raise UsageError("Give the arguments too, as in same(reference, candidate, (x,)).")
    first = [] if args is None and examples else [() if args is None else args]
    return [as_call(sides, each, kwargs) for each in first] + further


def _as_one(parts: list[Result], name: str) -> Result:
    """The result for several examples. Its figures are those of the one with the largest error."""
    worst = max(parts, key=lambda part: part.details.get("error", 0)).details
    whole = combine(parts, investigation="same", subject=name, details={})
    found = list({(each.key, each.cause): each for each in reversed(whole.findings)}.values())[::-1]
    word = ledger.verdict(found, whole.untested, decided=whole.decided)
    judged = sum(ledger.agreed(part.ledger) for part in parts)
    summary = ledger.first_line(word, found, judged, [Same.title], ledger.with_the_reference(worst))
    return replace(whole, summary=summary, findings=found, details=worst | {"verdict": word, "judged": judged})


def same(
    reference: Callable[..., Any] | PathLike,
    candidate: Callable[..., Any],
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    examples: Sequence[Sequence[Any]] | None = None,
    vary: bool = True,
    tolerance: float | None = None,
    max_seconds: float | None = None,
    name: str | None = None,
) -> Result:
    """Hold a candidate against its reference: outputs, gradients, writes to arguments, aliasing, shapes and dtypes.

    From each example it makes other sizes, values, layouts and dtypes, unless `vary` is false. `examples` has further
    tuples of arguments. `tolerance` is for a lossy rewrite, as a share of each value's largest element. `reference`
    may be the path of a recording, which has the arguments too.

    `details["error"]` is the largest error on your own inputs. Where the two differ at all, `candidate_error` and
    `reference_error` are against the reference in float64, and `more_accurate` names a side if one clearly is.
    A fault's `data` has its `pattern`, and the shapes of the `smallest` input that shows it.

    >>> import torch
    >>> result = same(torch.relu, torch.abs, (torch.rand(4, 8),))
    >>> result.ok, result.findings[0].data["pattern"]
    (False, 'with values of both signs in input')
    """
    return run_same(reference, candidate, args, kwargs, examples, vary, tolerance, max_seconds, name)


def run_same(
    reference: Callable[..., Any] | PathLike,
    candidate: Callable[..., Any],
    args: Sequence[Any] | None,
    kwargs: Mapping[str, Any] | None,
    examples: Sequence[Sequence[Any]] | None,
    vary: bool,
    tolerance: float | None,
    max_seconds: float | None,
    name: str | None,
    *,
    finds_every_cause: bool = False,
) -> Result:
    reference, candidate = _runnable(reference), _runnable(candidate)
    if not callable(candidate):
        raise UsageError(f"The candidate must be a function or a module, not a {type(candidate).__name__}.")
    check: type[Same] = Same
    options: dict[str, Any] = {"tolerance": _share(tolerance)}
    if callable(reference):
        calls, options["vary"] = _calls(Sides(reference, candidate), args, kwargs, examples), vary
    elif isinstance(reference, str | os.PathLike):
        if not (args is None and kwargs is None and examples is None):
            raise UsageError("A recording has its own arguments, so give none: same(path, candidate).")
        check, options["saved"] = AgainstRecording, saved.read(reference)
        calls = [recorded_call(options["saved"], candidate)]
    else:
        raise UsageError(f"The reference must be a function, a module or a path, not a {type(reference).__name__}.")
    name, allowance = name or name_of(candidate), allowance_of(max_seconds)

    def work(examination: Examination) -> list[Result]:
        result = checking.run(check, replace(examination, finds_every_cause=finds_every_cause), **options)
        return [replace(result, investigation="same")]

    parts = [examine(call, name, allowance, work, investigation="same", by_name=True)[0] for call in calls]
    return parts[0] if len(parts) == 1 else _as_one(parts, name)


def record(
    fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any] | None = None, *, path: PathLike
) -> None:
    """Save a call's inputs and answers, so that `same(path, candidate)` can compare with them later, anywhere.

    The file has the outputs and gradients, the same in float64, what passes between the modules, and what rounding does
    to each. It has no code and no weights. It replaces an earlier recording, and no other file.
    """
    fn = _runnable(fn)
    call, name, tensors = as_call(fn, args, kwargs), name_of(fn), list[Any]()
    if not isinstance(path, str | os.PathLike):
        raise UsageError(f"path must be a file's name, not a {type(path).__name__}.")
    check_own(path, saved.SIGNATURE)
    positional, keywords = saved.encoded(call.args, tensors)["tuple"], saved.encoded(call.kwargs, tensors)["dict"]
    inputs = saved.Saved(name, machine.facts(), list(map(saved.SavedInput.of, tensors)), positional, keywords)

    def work(examination: Examination) -> list[Result]:
        try:
            saved.write(Recorder(examination).added_to(inputs), path)
        except OutOfTime:
            raise KernelscopeError(f"Nothing was recorded: {name} took over {RECORDING_SECONDS} s.") from None
        return []

    both = replace(call, fn=Sides(fn, fn))
    for failure in examine(both, name, allowance_of(RECORDING_SECONDS), work, investigation="record"):
        raise KernelscopeError(f"Nothing was recorded. {failure.headline}")
