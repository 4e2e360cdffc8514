"""Running a call again, on one thread or on several."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import torch

from kernelscope.calls.call import Call
from kernelscope.calls.sites import intercepted, site_of
from kernelscope.calls.subject import Subject
from kernelscope.engine.trail import Place
from kernelscope.engine.variant import Variant
from kernelscope.measure.state import thread_count
from kernelscope.quantities import plural


def _one_op_alone(place: Place, subject: Subject, op: Call) -> Any:
    with thread_count(1 if site_of(op, subject.module_names) == place.site else torch.get_num_threads()):
        return op()


def _with_one_op_alone(place: Place, subject: Subject, call: Call) -> Any:
    with intercepted(partial(_one_op_alone, place, subject)):
        return call()


@contextmanager
def _deterministically() -> Iterator[None]:
    before = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(before[0], warn_only=before[1])


@dataclass(frozen=True)
class Threads(Variant):
    """With `again`, it is held against another run of itself, and otherwise against one thread.

    The other two fields are remedies: torch's deterministic algorithms, and one thread for the op at a place.
    """

    count: int = 1
    again: bool = False
    deterministic: bool = False
    alone: Place | None = None

    def run(self, subject: Subject, call: Call) -> Callable[[], Any]:
        if self.count != torch.get_num_threads():
            torch.set_num_threads(self.count)
        return partial(_with_one_op_alone, self.alone, subject, call) if self.alone else call

    def settings(self) -> AbstractContextManager[Any]:
        return _deterministically() if self.deterministic else nullcontext()

    def reference(self) -> Self:
        return replace(self, again=False) if self.again else type(self)()

    @property
    def name(self) -> str:
        threads = plural(self.count, "thread")
        return f"run after run on {threads}" if self.again else f"{threads} against 1"
