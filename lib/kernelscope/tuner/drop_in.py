"""A tuner to keep beside a model: it searches once for each kind of call, and remembers."""

import time
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from kernelscope.calls.call import Call, name_of
from kernelscope.measure.memory import is_out_of_memory
from kernelscope.quantities import parse_bytes, parse_count
from kernelscope.results.probe import Probe
from kernelscope.tuner import keys
from kernelscope.tuner.answers import VACUOUS
from kernelscope.tuner.bisection import candidates
from kernelscope.tuner.cache import Pick, Picks
from kernelscope.tuner.prober import release_memory
from kernelscope.tuner.tune import DEFAULT_MAX_CHUNK_SIZE, checked_call, parse_objective, tune


class ChunkSizeTuner:
    """A replacement for OpenFold's class of this name. By default it picks the largest size that does not run out.

    With a `budget` or the objective `fastest` it searches as `tune_chunks` does. `cache` is a name under which picks
    are also kept on disk. `trace` holds the probes of the latest search, even if that failed.

    >>> def doubled(x, chunk_size):
    ...     return torch.cat([part * 2 for part in x.split(chunk_size)])
    >>> ChunkSizeTuner().tune_chunk_size(doubled, (torch.ones(1000),), max_chunk_size=256)
    256
    """

    def __init__(
        self, *, budget: int | float | str | None = None, objective: str = "largest", cache: str | None = None
    ) -> None:
        self._budget = None if budget is None else parse_bytes(budget, "budget")
        self._objective = parse_objective(objective)
        self._picks = Picks(cache)
        self.trace: list[Probe] = []

    def tune_chunk_size(
        self, representative_fn: Callable[..., Any], args: Sequence[Any], max_chunk_size: int = DEFAULT_MAX_CHUNK_SIZE
    ) -> int:
        """The size for `representative_fn(*args, chunk_size=c)` under `no_grad`."""
        return self._pick(representative_fn, args, None, max_chunk_size, grad=False)[1].chunk_size

    def run(
        self,
        fn: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any] | None = None,
        *,
        max_chunk_size: int = DEFAULT_MAX_CHUNK_SIZE,
    ) -> Any:
        """Call `fn` at its pick. If that runs out of memory, remember the next smaller size and try again."""
        key, pick = self._pick(fn, args, kwargs, max_chunk_size, grad=torch.is_grad_enabled())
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
                pick = replace(pick, chunk_size=candidates(size)[-2])
                self._picks.put(key, pick, name_of(fn))
                if _versions(call) != versions or (pick.writes_arguments and None in versions):
                    error.add_note(
                        f"Not retried, since {name_of(fn)} may have written to its arguments. "
                        f"The next call will use chunk_size={pick.chunk_size}."
                    )
                    raise
            release_memory()

    def _pick(
        self, fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any] | None, maximum: int, *, grad: bool
    ) -> tuple[Hashable, Pick]:
        if type(maximum) is not int or maximum < 1:
            maximum = parse_count(maximum, "max_chunk_size")
        key = (keys.describe((fn, args, kwargs or None)), keys.modes(), grad, self._budget, maximum, self._objective)
        if pick := self._picks.get(key, maximum):
            return key, pick
        measure = self._budget is not None or self._objective == "fastest"
        try:
            with torch.set_grad_enabled(grad):
                call = checked_call(fn, args, kwargs)
                result = tune(call, self._budget, self._objective, maximum, time.perf_counter, measure=measure)
        except BaseException as error:
            self.trace = getattr(error, "trace", [])
            raise
        self.trace = result.trace
        for doubt in [*result.findings, *([VACUOUS] if result.details["is_vacuous"] else [])]:
            warnings.warn(f"Tuning {result.subject}: {doubt}", stacklevel=3)
        pick = Pick(result.details["chunk_size"], result.details["writes_arguments"])
        self._picks.put(key, pick, result.subject)
        return key, pick


def _versions(call: Call) -> list[int | None]:
    return [None if tensor.is_inference() else tensor._version for tensor in call.tensors()]
