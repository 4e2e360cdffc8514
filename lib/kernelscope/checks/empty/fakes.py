"""What fake tensors make of a call, or of the custom op in which it fails. Only for a probe's own process."""

import logging
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from functools import cache, partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from kernelscope.call.call import Call
from kernelscope.call.dispatch import Mode
from kernelscope.call.sites import intercepted, op_name
from kernelscope.call.subject import Subject
from kernelscope.checks.empty.variants import Emptied
from kernelscope.engine.observation import Observation
from kernelscope.engine.observe import FORWARD, forms

# The exceptions by which fake tensors say that a shape depends on values.
NEEDS_VALUES = ("DataDependentOutputException", "DynamicOutputShapeException")


def _mode() -> AbstractContextManager[Any]:
    fake_tensor = import_module("torch._subclasses.fake_tensor")
    logging.getLogger(fake_tensor.__name__).disabled = True  # it logs each rejection with a traceback
    # A fallback would run the very kernel that is in question.
    mode: AbstractContextManager[Any] = fake_tensor.FakeTensorMode(
        allow_non_fake_inputs=True, allow_fallback_kernels=False
    )
    return mode


@cache
def load() -> None:
    """Do the imports that fake tensors put off, which would otherwise cost every probe a second."""
    with _mode():
        (torch.ones(2, 2, device="cpu") @ torch.ones(2, 2, device="cpu")).softmax(0)


def fake_run(subject: Subject, variant: Emptied) -> Observation:
    seen = forms(subject, variant, replace(FORWARD, around=_mode))
    return replace(seen, forms={ref: form for ref, form in seen.forms.items() if ref.kind == "output"})


class _Catch(Mode):
    failed: Call | None = None

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.failed = Call(op, args, kwargs or {})
        output = self.failed()
        self.failed = None
        return output


def contradicts_its_fake(subject: Subject, variant: Emptied) -> str:
    """The custom op that raises on an input which its own fake kernel accepts, if there is one."""
    catch = _Catch()
    forms(subject, variant, replace(variant.options, around=lambda: catch))
    op = catch.failed
    if op is None or getattr(op.fn, "namespace", "aten") == "aten":
        return ""
    with suppress(Exception), torch.no_grad(), _mode():
        args, kwargs = tree_map_only(Tensor, torch.empty_like, (op.args, op.kwargs))
        op.fn(*args, **kwargs)
        return str(op.fn)
    return ""


def _note(names: set[str], op: Call) -> Any:
    names.add(op_name(op))
    return op()


def takes_another_path(subject: Subject, usual: Emptied, empty: Emptied) -> bool:
    """Whether Python code treats the empty input apart. Fake tensors follow it there, mistakes and all."""
    paths: list[set[str]] = [set(), set()]
    for variant, names in zip((usual, empty), paths, strict=True):
        forms(subject, variant, replace(FORWARD, around=partial(intercepted, partial(_note, names))))
    return paths[0] != paths[1]
