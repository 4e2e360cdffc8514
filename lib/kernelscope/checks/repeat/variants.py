"""Running a call again, on one thread or on several."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import torch

from kernelscope.call.call import Call
from kernelscope.call.sites import Site, at_site
from kernelscope.call.subject import Subject
from kernelscope.engine.variant import Plain, Variant
from kernelscope.measure.state import thread_count
from kernelscope.quantities import plural


def _on_one_thread(op: Call) -> Any:
    with thread_count(1):
        return op()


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
    """It is held against so many other runs of itself as `again` says, and otherwise against one thread.

    The other two fields are remedies: torch's deterministic algorithms, and one thread for the op at a site.
    """

    count: int = 1
    again: int = 0
    deterministic: bool = False
    alone: Site | None = None

    def run(self, subject: Subject, call: Call) -> Callable[[], Any]:
        if self.count != torch.get_num_threads():
            torch.set_num_threads(self.count)
        return partial(at_site, self.alone, subject.module_names, _on_one_thread, call) if self.alone else call

    def settings(self) -> AbstractContextManager[Any]:
        return _deterministically() if self.deterministic else nullcontext()

    def reference(self) -> Self:
        return replace(self, again=0) if self.again else type(self)()

    def plain(self) -> Plain:
        return Plain(before=f"torch.set_num_threads({self.count})")

    @property
    def repeats(self) -> int:
        return self.again

    @property
    def name(self) -> str:
        threads = plural(self.count, "thread")
        return f"run after run on {threads}" if self.again else f"{threads} against 1"
