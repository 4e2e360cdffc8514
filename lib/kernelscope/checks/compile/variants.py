"""A call compiled, whole or in part, after the calls that came before it."""

import importlib
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor, nn

from kernelscope.call.call import Call
from kernelscope.call.dispatch import eagerly, recompiling_freely
from kernelscope.call.subject import Subject
from kernelscope.checks.compile.log import LogRecord, graphs_compiled, logging_into
from kernelscope.engine.dimensions.resizing import WHOLE, Cut
from kernelscope.engine.observe import observe
from kernelscope.engine.placement import Geometry
from kernelscope.engine.variant import Ref, Variant


@dataclass(frozen=True)
class CallToCompile(Call):
    """With the keywords of `torch.compile`, which reach a probe as the call does, whatever they hold."""

    options: dict[str, Any] = field(default_factory=dict)


class ArgumentChange(NamedTuple):
    """Of a scalar, or with a `dim` of a tensor's size."""

    name: str
    given: float
    new: float
    dim: int | None = None
    words: str = ""  # for the new value


@dataclass(frozen=True)
class Inputs:
    """How one call's arguments differ from those given. A scalar is known by its position or its keyword."""

    label: str = "as given"
    cut: Cut = WHOLE
    geometries: tuple[tuple[str, Geometry], ...] = ()
    scalars: tuple[tuple[int | str, float], ...] = ()
    times: int = 1
    change: ArgumentChange | None = None

    @staticmethod
    def after(change: ArgumentChange, **fields: Any) -> "Inputs":
        return Inputs(f"after a change to {change.words}", change=change, **fields)


class Facts(NamedTuple):
    log: list[LogRecord]
    graphs: int


@dataclass
class _ThisProcess:
    """What torch has compiled here since it was last reset, and what the run under way has shown."""

    calls: list["Compiled"] = field(default_factory=list)
    graphs_before: int = 0
    is_first_pass: bool = True
    log: list[LogRecord] = field(default_factory=list)


_here = _ThisProcess()


def options_of(subject: Subject) -> dict[str, Any]:
    return subject.call.options if isinstance(subject.call, CallToCompile) else {}


def uncompiled(fn: Callable[..., Any]) -> Callable[..., Any]:
    name = "_orig_mod" if isinstance(fn, nn.Module) else "_torchdynamo_orig_callable"
    inner: Callable[..., Any] = getattr(fn, name, fn)
    return inner


def _with_its_hooks(module: nn.Module) -> Callable[..., Any]:
    return lambda *args, **kwargs: module._call_impl(*args, **kwargs)


@dataclass(frozen=True)
class Compiled(Variant):
    """It is made after the calls in `before`, since torch recompiles and generalises as it goes.

    `changed` overrides keywords of `torch.compile`. With `inside`, only those modules are compiled, and the modules in
    `left_out` never are.
    """

    observes_sharing: ClassVar[bool] = True

    inputs: Inputs = Inputs()
    before: tuple[Inputs, ...] = ()
    is_eager: bool = False
    changed: tuple[tuple[str, Any], ...] = ()
    inside: tuple[str, ...] | None = None
    left_out: tuple[str, ...] = ()

    def values(self, ref: Ref, values: Tensor) -> Tensor:
        return self.inputs.cut.of(ref, values)

    def place(self, ref: Ref, shape: Sequence[int]) -> Geometry | None:
        return dict(self.inputs.geometries).get(ref.path) if ref.kind == "tensor" else None

    def keywords(self, subject: Subject) -> dict[str, Any]:
        keywords = options_of(subject) | dict(self.changed)
        is_inductor = keywords.get("backend", "inductor") == "inductor"
        dropped = ("fullgraph",) * bool(self.left_out) + (() if is_inductor else ("mode", "options")) * bool(
            self.changed
        )
        return {name: value for name, value in keywords.items() if name not in dropped}

    def _compiled(self, subject: Subject, fn: Callable[..., Any]) -> Callable[..., Any]:
        keywords = self.keywords(subject)
        for node in subject.reached.of_type(nn.Module):
            if node.name in self.left_out:
                node.value.forward = torch.compiler.disable(node.value.forward)
            elif node.name in (self.inside or ()):
                # Modules share code, so torch would take the second for a change of size in the first.
                static: dict[str, Any] = {} if self.before else {"dynamic": False}
                node.value._compiled_call_impl = torch.compile(_with_its_hooks(node.value), **static | keywords)
        if self.inside is not None:
            return uncompiled(fn)
        return fn if subject.is_compiled and not keywords else torch.compile(uncompiled(fn), **keywords)

    def prepare(self, subject: Subject) -> None:
        """Leave torch as the calls before this one leave it. Those just made here are not made again."""
        if self.is_compiled:
            history = self.history()
            if _here.calls != history[: len(_here.calls)] or not _here.calls:
                torch.compiler.reset()
                _here.calls, _here.graphs_before = [], graphs_compiled()
            for earlier in history[len(_here.calls) : -1]:
                observe(subject, earlier)
            _here.calls = history
        _here.is_first_pass, _here.log = True, []

    def _calls(self, call: Call) -> Any:
        log, _here.is_first_pass = _here.log if _here.is_first_pass else [], False
        for number in range(1, 1 + self.inputs.times):
            with logging_into(log, number):
                output = call()
        return output

    def run(self, subject: Subject, call: Call) -> Callable[[], Any]:
        call = call.with_values(dict(self.inputs.scalars))
        return partial(self._calls, call if self.is_eager else replace(call, fn=self._compiled(subject, call.fn)))

    def facts(self) -> Facts:
        return Facts(_here.log, graphs_compiled() - _here.graphs_before)

    @contextmanager
    def settings(self) -> Iterator[None]:
        """Inductor would draw other random numbers than eager torch."""
        config = importlib.import_module("torch._inductor.config")
        importlib.import_module("torch._dynamo")
        with ExitStack() as settings:
            logging.disable()  # torch's handlers would write into the user's own cell
            settings.callback(logging.disable, logging.NOTSET)
            if self.is_eager:
                settings.enter_context(eagerly())
            else:
                settings.enter_context(recompiling_freely())
                settings.enter_context(config.patch(fallback_random=True))
            yield

    def reference(self) -> Self:
        return type(self)(replace(self.inputs, label=""), is_eager=True)

    @property
    def is_compiled(self) -> bool:
        return not self.is_eager

    @property
    def name(self) -> str:
        return self.inputs.label

    def history(self) -> list[Self]:
        """Each call up to this one, as a variant."""
        calls = (*self.before, self.inputs)
        return [replace(self, inputs=inputs, before=calls[:count]) for count, inputs in enumerate(calls)]
