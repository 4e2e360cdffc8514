"""A tuner to keep beside a model: it searches once for each kind of call, and remembers."""

import time
import traceback
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from kernelscope.call.call import Call, name_of
from kernelscope.call.tensors import dense_tensors
from kernelscope.errors import KernelscopeError, UsageError
from kernelscope.measure.memory import is_out_of_memory
from kernelscope.quantities import parse_bytes, parse_count
from kernelscope.results.finding import Finding
from kernelscope.results.probe import Probe
from kernelscope.tuner import keys
from kernelscope.tuner.bisection import candidates
from kernelscope.tuner.cache import Pick, Picks
from kernelscope.tuner.choices import DEFAULT_MAX_CHUNK_SIZE, Choices
from kernelscope.tuner.deciding import decide
from kernelscope.tuner.holdings import Holdings
from kernelscope.tuner.measuring import release_memory
from kernelscope.tuner.tune import checked_call, parse_objective, survey_of, tune
from kernelscope.versions import is_compiling


class ChunkSizeTuner:
    """A replacement for OpenFold's class of this name. By default it picks the largest size that does not run out.

    With a `budget` or the objective `fastest` it searches as `tune_chunks` does. `cache` is a name under which picks
    are also kept on disk. `trace` holds the probes of the latest search, even if that failed. A size that is
    seen to change the answer is never picked: that raises a KernelscopeError.

    >>> def doubled(x, chunk_size):
    ...     return torch.cat([part * 2 for part in x.split(chunk_size)])
    >>> ChunkSizeTuner().tune_chunk_size(doubled, (torch.ones(1000),), max_chunk_size=256)
    256
    """

    max_chunk_size: int | None = None  # for a tuner that was pickled without one

    def __init__(
        self,
        max_chunk_size: int | None = None,
        *,
        budget: int | float | str | None = None,
        objective: str = "largest",
        cache: str | None = None,
    ) -> None:
        self.max_chunk_size = None if max_chunk_size is None else parse_count(max_chunk_size, "max_chunk_size")
        self._budget = None if budget is None else parse_bytes(budget, "budget")
        self._objective = parse_objective(objective)
        self._picks = Picks(cache)
        self.trace: list[Probe] = []

    def tune_chunk_size(
        self,
        representative_fn: Callable[..., Any],
        args: Sequence[Any],
        *sizes: int,
        min_chunk_size: int | None = None,
        max_chunk_size: int | None = None,
    ) -> int:
        """The size for `representative_fn(*args, chunk_size=c)` under `no_grad`.

        A size that is given by position is the maximum. If there is another maximum, as in ESMFold, it is the minimum.
        """
        unnamed = list(sizes)
        if unnamed and max_chunk_size is None and (len(unnamed) == 2 or not self.max_chunk_size or min_chunk_size):
            max_chunk_size = unnamed.pop()
        if unnamed and min_chunk_size is None:
            min_chunk_size = unnamed.pop()
        if unnamed:
            raise UsageError("tune_chunk_size takes one min_chunk_size and one max_chunk_size. Give them by name.")
        minimum = 1 if min_chunk_size is None else parse_count(min_chunk_size, "min_chunk_size")
        maximum = self._maximum(max_chunk_size)
        if 1 < minimum >= maximum:
            return minimum
        return self._pick(representative_fn, args, None, minimum, maximum, grad=False)[1].chunk_size

    def run(
        self,
        fn: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any] | None = None,
        *,
        max_chunk_size: int | None = None,
    ) -> Any:
        """Call `fn` at its pick. If that runs out of memory, remember the next smaller size and try again."""
        key, pick = self._pick(fn, args, kwargs, 1, self._maximum(max_chunk_size), grad=torch.is_grad_enabled())
        call = Call(fn, tuple(args), dict(kwargs or {}))
        versions = _versions(call)
        while True:
            try:
                return fn(*args, **call.kwargs, chunk_size=pick.chunk_size)
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                size = pick.chunk_size
                self.trace.append(Probe(size, "out_of_memory", "memory", high=size, reason="a real call at the pick"))
                if size == 1:
                    raise
                traceback.clear_frames(error.__traceback__)
                release_memory()
                pick = self._step_down(key, call, pick)
                if _versions(call) != versions or (pick.writes_arguments and None in versions):
                    error.add_note(
                        f"Not retried, since {name_of(fn)} may have written to its arguments. "
                        f"The next call will use chunk_size={pick.chunk_size}."
                    )
                    raise

    def _step_down(self, key: Hashable, call: Call, failed: Pick) -> Pick:
        """The next smaller size, which has to be judged as the pick was."""
        size = candidates(failed.chunk_size)[-2]
        decision = decide(survey_of(call, None, Choices(size), measure=False), size)
        pick = Pick(_unless_wrong(call, decision.pick, decision.findings), failed.writes_arguments, decision.doubt)
        self._picks.put(key, pick, name_of(call.fn))
        return _with_its_warning(pick, call.fn)

    @cached_property
    def _holdings(self) -> Holdings:
        return Holdings()

    def _maximum(self, given: int | None) -> int:
        if given is None:
            return self.max_chunk_size or DEFAULT_MAX_CHUNK_SIZE
        return given if type(given) is int and given >= 1 else parse_count(given, "max_chunk_size")

    def _pick(
        self,
        fn: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any] | None,
        minimum: int,
        maximum: int,
        *,
        grad: bool,
    ) -> tuple[Hashable, Pick]:
        if is_compiling():
            return torch.compiler.disable(self._pick)(fn, args, kwargs, minimum, maximum, grad=grad)  # type: ignore[no-any-return]
        sizes = maximum if minimum == 1 else (minimum, maximum)  # saved picks are filed under the maximum alone
        kind = (keys.describe((fn, args, kwargs or None)), keys.modes(), grad, self._budget, sizes, self._objective)
        given = (fn, *args, *kwargs.values()) if kwargs else (fn, *args)
        held = tuple([self._holdings.of(each) for each in given if type(each) is not torch.Tensor])
        key = kind, held, _attention_kernels()
        if not (pick := self._picks.get(key, maximum)):
            if torch._C._are_functorch_transforms_active():
                raise UsageError("The tuner cannot search under vmap or torch.func. Tune outside, and pass the size.")
            with torch.set_grad_enabled(grad), _outside_checkpoints():
                call, choices = checked_call(fn, args, kwargs), Choices(maximum, minimum)
                pick = self._confirmed(self._picks.get(kind, maximum), call, choices) or self._search(call, choices)
            if not (pick.doubt and _is_all_zero(call)):  # real values may show what those of a warm-up could not
                self._picks.put(key, pick, name_of(fn))
        return key, _with_its_warning(pick, fn)

    def _confirmed(self, saved: Pick | None, call: Call, choices: Choices) -> Pick | None:
        """One that is filed under the kind of call alone may be wrong, or be for a function that held less."""
        if saved is None:
            return None
        survey = survey_of(call, self._budget, choices, measure=self._budget is not None)
        with survey.running():
            if not survey.probe(saved.chunk_size, "fit", "a saved pick").fitted:
                return None
        decision = decide(survey, min(saved.chunk_size, survey.sizes[-1]))
        return None if decision.findings else Pick(saved.chunk_size, saved.writes_arguments, decision.doubt)

    def _search(self, call: Call, choices: Choices) -> Pick:
        measure = self._budget is not None or self._objective == "fastest"
        try:
            result = tune(call, self._budget, self._objective, choices, time.perf_counter, measure=measure)
        except BaseException as error:
            self.trace = getattr(error, "trace", [])
            raise
        self.trace, details = result.trace, result.details
        size = _unless_wrong(call, result.chunk_size, result.findings)
        return Pick(size, details["writes_arguments"], details["why_not_judged"])


def _outside_checkpoints() -> AbstractContextManager[Any]:
    """A checkpoint around the call must not hear of the search's tensors. An older torch does not tell of one."""
    hooks = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", lambda _: None)(False)
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach) if hooks else nullcontext()


def _attention_kernels() -> tuple[bool, bool]:
    """The plain one takes far more memory than these."""
    return torch._C._get_flash_sdp_enabled(), torch._C._get_mem_efficient_sdp_enabled()


def _unless_wrong(call: Call, size: int | None, findings: list[Finding]) -> int:
    for finding in findings:
        problem = f"The answer of {name_of(call.fn)} depends on its chunk size. {finding.summary} {finding.advice}"
        if size is None:
            raise KernelscopeError(problem)
        warnings.warn(f"{problem} Size {size:,} gives the right answer for these shapes, and is used.", stacklevel=5)
    assert size
    return size


def _with_its_warning(pick: Pick, fn: Callable[..., Any]) -> Pick:
    if pick.doubt:
        problem = f"Size {pick.chunk_size:,} was not checked to keep the answer of {name_of(fn)}"
        warnings.warn(f"{problem}: {pick.doubt}", stacklevel=4)
    return pick


def _is_all_zero(call: Call) -> bool:
    floats = [tensor for tensor in dense_tensors(call.tensors()) if tensor.is_floating_point() and tensor.numel()]
    return bool(floats) and not any(tensor.any() for tensor in floats)


def _versions(call: Call) -> list[int | None]:
    return [None if tensor.is_inference() else tensor._version for tensor in call.tensors()]
