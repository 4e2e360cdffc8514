"""Which torch each part needs. The package itself admits every one from 2.0."""

import torch
from torch.torch_version import TorchVersion

from kernelscope.errors import UsageError

# The checks, the tracer and the tuner run a call on other tensors, which takes parts of autograd from this version.
ENGINE_SINCE = "2.3"

# Compiled code cannot be watched without `torch.compiler.set_stance`.
COMPILED_CALLS_SINCE = "2.6"

# The compiler knows the function itself, so no wrapper would do.
is_compiling = getattr(getattr(torch, "compiler", None), "is_compiling", None) or torch._utils.is_compiling


def has_torch(version: str) -> bool:
    """A build from before the release, such as 2.6.0a0, counts."""
    return bool(TorchVersion(".".join(torch.__version__.split(".")[:2])) >= version)


def require_torch(what: str, version: str = ENGINE_SINCE, error: type[Exception] = UsageError) -> None:
    if not has_torch(version):
        raise error(f"{what} needs torch {version} or later, and this is {torch.__version__}.")
