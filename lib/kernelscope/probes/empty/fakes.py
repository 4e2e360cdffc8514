"""What fake tensors make of a call, or of the one op at which it fails. Only for a probe's own process."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal

import torch
from torch import Tensor
from torch._subclasses import fake_tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from kernelscope.probes.empty.trial import Axis, Seen, Subject, observe, reset, run
from kernelscope.probes.layouts.trial import is_inexact

Opinion = Literal["accepts", "rejects", "needs values", "cannot run"]

_NEEDS_VALUES = (fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException)
_UNSUPPORTED = (fake_tensor.UnsupportedOperatorException, fake_tensor.UnsupportedFakeTensorException)
_NO_FAKE = re.compile(r"fake ?tensor|fake impl|meta (tensor|kernel)|'Meta' backend|tensor subclass|data pointer", re.I)


@dataclass(frozen=True)
class Culprit:
    """The op that raised, and what fake tensors say of it alone."""

    op: str
    opinion: Opinion
    indexes: bool  # it was given indices, whose values fake tensors cannot see
    makes_values: bool  # its result would have elements

    @property
    def is_torch(self) -> bool:
        return self.op.startswith("aten.")


def _mode() -> fake_tensor.FakeTensorMode:
    logging.getLogger(fake_tensor.__name__).disabled = True  # it logs each rejection with a traceback
    # A fallback would run the very kernel that is in question.
    return fake_tensor.FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False)


@cache
def load() -> None:
    """Do the imports that fake tensors and autograd put off, which would otherwise cost every probe seconds."""
    with torch.inference_mode(False), torch.enable_grad(), fake_tensor.FakeTensorMode():
        leaf = torch.ones(2, 2, device="cpu", requires_grad=True)
        torch.autograd.grad((leaf @ leaf).softmax(0), leaf, torch.ones_like(leaf))


def _opinion(error: BaseException | None) -> Opinion:
    if error is None:
        return "accepts"
    if isinstance(error, _NEEDS_VALUES):
        return "needs values"
    return "cannot run" if isinstance(error, _UNSUPPORTED) or _NO_FAKE.search(str(error)) else "rejects"


def _like(tensor: Tensor) -> Tensor:
    return torch.empty_like(tensor, device=tensor.device)


def fake_run(subject: Subject, axes: Sequence[Axis], backward: bool) -> tuple[Opinion, Seen]:
    """With these axes empty, or with none as the call was given."""
    tensors = subject.tensors(axes)
    reset(subject)
    with _mode():
        seen = run(subject, tensors, backward, _like)
    return _opinion(seen.exception), seen.portable()


class _Catch(TorchDispatchMode):
    failed: tuple[BaseException, Any, Any, Any] | None = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return func(*args, **(kwargs or {}))
        except Exception as error:
            self.failed = error, func, args, kwargs or {}
            raise


def find_culprit(subject: Subject, axes: Sequence[Axis], backward: bool) -> Culprit | None:
    """None if no kernel raised: the exception is then from code that fake tensors would run just the same."""
    tensors = subject.tensors(axes)
    reset(subject)
    with _Catch() as catch:
        seen = run(subject, tensors, backward)
    if not seen.error:
        return Culprit("the call", "cannot run", indexes=False, makes_values=False)
    if not catch.failed or str(catch.failed[0]) not in str(seen.exception):
        return None
    _, func, args, kwargs = catch.failed
    operands = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    made, failure = None, None
    try:
        with torch.no_grad(), _mode():
            args, kwargs = tree_map_only(Tensor, _like, (args, kwargs))
            made = func(*args, **kwargs)
    except Exception as error:
        failure = error
    return Culprit(
        str(func),
        _opinion(failure),
        indexes=any(t.numel() and not is_inexact(t) and t.dtype != torch.bool for t in operands),
        makes_values=any(isinstance(leaf, Tensor) and leaf.numel() for leaf in tree_leaves(made)),
    )


class _Path(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.names: set[str] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.names.add(getattr(func, "__name__", ""))
        return func(*args, **(kwargs or {}))


def takes_another_path(subject: Subject, axes: Sequence[Axis]) -> bool:
    """Whether Python code treats the empty input apart. Fake tensors follow it there, mistakes and all."""
    paths: list[set[str]] = []
    for tensors in (subject.tensors(), subject.tensors(axes)):
        with _Path() as path:
            observe(subject, tensors)
        paths.append(path.names)
    return paths[0] != paths[1]
