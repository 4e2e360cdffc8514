"""A wrapper that notes the sizes with which somebody else's search calls a function."""

import inspect
import time
from collections.abc import Callable
from contextlib import suppress
from functools import update_wrapper
from typing import Any

from kernelscope.call.call import name_of
from kernelscope.errors import UsageError
from kernelscope.measure.memory import is_out_of_memory
from kernelscope.quantities import parse_count
from kernelscope.results.probe import Outcome, Probe


class Recorder:
    """Stands in for `fn` during one search, for `audit_search`. A call that raises counts as not fitting.

    `argument` names the parameter that holds the size.

    >>> recorder = Recorder(lambda batch_size: None, "batch_size")
    >>> recorder(64)
    >>> [(probe.size, probe.outcome) for probe in recorder.trace]
    [(64, 'fits')]
    """

    def __init__(self, fn: Callable[..., Any], argument: str = "chunk_size") -> None:
        if not callable(fn):
            raise UsageError(f"Recorder wraps a function, not a {type(fn).__name__}.")
        update_wrapper(self, fn, updated=())  # some searches read the signature
        self.__name__, self._fn, self._argument = name_of(fn), fn, argument
        self.trace: list[Probe] = []

    def _size(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
        given = kwargs
        if self._argument not in given:
            with suppress(TypeError, ValueError):
                given = inspect.signature(getattr(self._fn, "forward", self._fn)).bind(*args, **kwargs).arguments
        if self._argument not in given:
            raise UsageError(
                f"{self.__name__} was called without {self._argument}. Name the parameter that holds the size, "
                "as in Recorder(fn, 'batch_size')."
            )
        return parse_count(given[self._argument], self._argument)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        size, start = self._size(args, kwargs), time.perf_counter()
        outcome: Outcome = "fits"
        try:
            return self._fn(*args, **kwargs)
        except BaseException as error:
            outcome = "out_of_memory" if is_out_of_memory(error) else "error"
            raise
        finally:
            self.trace.append(Probe(size, outcome, seconds=time.perf_counter() - start))
