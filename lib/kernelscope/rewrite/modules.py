"""The first module that adds error of its own. The two sides' ops need have nothing in common."""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from kernelscope.call.dispatch import eagerly
from kernelscope.call.subject import Subject
from kernelscope.call.tensors import held_tensors, is_dense, is_inexact
from kernelscope.engine.compare import share_off
from kernelscope.engine.judge import LIKE_JITTER, tolerance_of
from kernelscope.engine.observation import workable
from kernelscope.engine.observe import FORWARD, Options, folded, observe
from kernelscope.rewrite.matching import inner_name
from kernelscope.rewrite.side import RECORDED_SUMS, Side

# For each tensor that enters or leaves a module: its sums, and the share by which rounding may move them.
Passages = dict[str, tuple[Tensor, float]]


@dataclass
class _Watch:
    """Keeps the first float tensor that enters and that leaves each module, with the module that has just made it."""

    subject: Subject
    side: Side
    passed: dict[str, tuple[Tensor, str | None]] = field(default_factory=dict)
    running: list[str | None] = field(default_factory=lambda: [None])
    counts: Counter[str] = field(default_factory=Counter)

    def _keep(self, what: str, value: Any) -> None:
        tensors = (each for each in held_tensors(value).values() if is_dense(each) and is_inexact(each))
        self.counts[what] += 1
        if (tensor := next(tensors, None)) is not None:
            key = f"{what}, call {self.counts[what]}, shape {tuple(tensor.shape)}"
            values = self.side.without_padding(workable(tensor.detach()))
            self.passed[key] = folded(values, RECORDED_SUMS).cpu(), self.running[-1]

    def _enter(self, module: nn.Module, args: Any) -> None:
        if name := self.subject.module_names.get(id(module)):
            self._keep(f"into {inner_name(name)}", args)
            self.running.append(name)

    def _leave(self, module: nn.Module, args: Any, output: Any) -> None:
        if name := self.subject.module_names.get(id(module)):
            self._keep(f"out of {inner_name(name)}", output)
            self.running.pop()

    @contextmanager
    def _hooks(self) -> Iterator[None]:
        with eagerly(), register_module_forward_pre_hook(self._enter), register_module_forward_hook(self._leave):
            yield

    def run(self, options: Options = FORWARD) -> dict[str, tuple[Tensor, str | None]]:
        observe(self.subject, self.side, replace(options, around=self._hooks))
        return self.passed


def passages(subject: Subject, side: Side) -> Passages:
    """For a probe's own process."""
    exact, moved = _Watch(subject, side).run(), _Watch(subject, side).run(replace(FORWARD, jitter=0))
    found = {}
    for key, (values, _) in exact.items():
        noise, eps = share_off(moved.get(key, exact[key])[0], values), torch.finfo(values.dtype).eps
        found[key] = values, max(tolerance_of(eps).rounding * eps, LIKE_JITTER * noise if math.isfinite(noise) else 0)
    return found


def first_to_differ(subject: Subject, side: Side, recorded: Passages | None) -> str | None:
    """The module that was running when the first tensor went beyond rounding. For a probe's own process."""
    theirs = passages(subject, side.reference()) if recorded is None else recorded
    for key, (values, maker) in _Watch(subject, side).run().items():
        if key in theirs and share_off(values, theirs[key][0]) > theirs[key][1]:
            return maker
    return None
