"""A call with some changes made, as a variant that can be judged, and the bench on which such calls are timed."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from kernelscope.calls.call import Call
from kernelscope.calls.sites import from_the_top, intercepted
from kernelscope.calls.subject import Subject
from kernelscope.calls.tensors import is_dense, twin
from kernelscope.engine.placement import Geometry, Guarded
from kernelscope.engine.variant import Ref, Variant
from kernelscope.measure.state import switch_threads
from kernelscope.measure.strides import is_ambiguous, repair_strides
from kernelscope.measure.timing import Alternative

Convert = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Change:
    """Changes of one `group` exclude each other. `inputs` converts the arguments in each call, and is timed with it."""

    name: str
    group: str = ""
    line: str = ""
    layout: str = ""  # check_layouts' name for the layout that it leads to
    geometries: tuple[tuple[str, Geometry], ...] = ()  # of operands, by path
    inputs: Convert | None = None
    repair_inside: bool = False
    untied: tuple[str, str] | None = None  # a module's name, and the weight of which it gets a transposed copy
    threads: int | None = None
    chunk_size: int | None = None


def repaired(tensor: Tensor) -> Tensor:
    return repair_strides(tensor) if is_ambiguous(tensor) else tensor


def repairing(op: Call) -> Any:
    output = op()
    return repaired(output) if type(output) is Tensor and is_dense(output) else output


def _repairing_inside(call: Call) -> Any:
    with intercepted(repairing):
        return call()


def _converting(call: Call, convert: Convert) -> Any:
    return call.map_tensors(convert)()


@dataclass(frozen=True)
class Changed(Variant):
    changes: tuple[Change, ...] = ()
    _copies: dict[tuple[int, torch.dtype], Tensor] = field(default_factory=dict, compare=False)

    @cached_property
    def geometries(self) -> dict[str, Geometry]:
        return {path: geometry for change in self.changes for path, geometry in change.geometries}

    @property
    def name(self) -> str:
        return " + ".join(change.name for change in self.changes) or "as given"

    @property
    def groups(self) -> set[str]:
        return {change.group for change in self.changes}

    @property
    def threads(self) -> int | None:
        return next((change.threads for change in self.changes if change.threads), None)

    def place(self, ref: Ref, shape: Sequence[int]) -> Geometry | None:
        return self.geometries.get(ref.path) if ref.kind == "tensor" else None

    def _untie(self, module: nn.Module, attribute: str) -> None:
        weight = getattr(module, attribute)
        if (key := (weight.data_ptr(), weight.dtype)) not in self._copies:
            self._copies[key] = weight.detach().t().contiguous().t()
        setattr(module, attribute, nn.Parameter(self._copies[key]))

    def run(self, subject: Subject, call: Call) -> Callable[[], Any]:
        if self.threads and self.threads != torch.get_num_threads():
            torch.set_num_threads(self.threads)
        for change in self.changes:
            if change.chunk_size:
                call = call.with_keywords(chunk_size=change.chunk_size)
            if change.untied:
                name, attribute = change.untied
                self._untie(next(n.value for n in subject.reached.of_type(nn.Module) if n.name == name), attribute)
        if any(change.repair_inside for change in self.changes):
            return partial(_repairing_inside, call)
        convert = next((change.inputs for change in self.changes if change.inputs), None)
        return partial(_converting, call, convert) if convert else call


AS_GIVEN = Changed()


class Bench(ExitStack):
    """Switches a subject between sets of changes. Each tensor is laid out once, and shared among the sets."""

    def __init__(self, subject: Subject) -> None:
        super().__init__()
        self.subject = subject
        self._laid_out: dict[tuple[str, Geometry], Tensor] = {}
        self._current: tuple[Changed, Callable[[], Any]] | None = None

    def _memory(self, path: str, geometry: Geometry) -> Tensor:
        if (path, geometry) not in self._laid_out:
            self._laid_out[path, geometry] = Guarded(self.subject.operands[path].values, geometry).tensor
        tensor = self._laid_out[path, geometry]
        return twin(tensor) if path in self.subject.habits.written else tensor

    def prepare(self, changed: Changed) -> Callable[[], Any]:
        """Put everything in place, and return what is left to do in one call."""
        if not self._current or self._current[0] is not changed or self.subject.habits.keeps_state:
            threads = torch.get_num_threads()
            self.close()
            if torch.get_num_threads() != threads:  # the race has set the count for the coming call
                switch_threads(threads)
            memory = {path: self._memory(path, geometry) for path, geometry in changed.geometries.items()}
            fresh = self.enter_context(self.subject.fresh(memory))
            self._current = changed, changed.run(self.subject, fresh.call)
        return self._current[1]

    def alternative(self, changed: Changed, *, warm_each_time: bool = False) -> Alternative:
        def setup() -> tuple[Callable[[], Any]]:
            if warm_each_time:
                self.prepare(changed)()
            return (self.prepare(changed),)

        return Alternative(changed.name, from_the_top, setup, changed.threads, rewarm=True)
