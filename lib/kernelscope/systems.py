"""What works on which operating system."""

from functools import cache
from importlib import import_module

from kernelscope.errors import UsageError

# Workers, timing and the build of kernels rest on these, which Windows lacks.
POSIX_MODULES = ("fcntl", "resource")


@cache
def is_posix() -> bool:
    try:
        for name in POSIX_MODULES:
            import_module(name)
    except ImportError:
        return False
    return True


def require_posix(what: str, error: type[Exception] = UsageError) -> None:
    if not is_posix():
        raise error(
            f"{what} needs Linux or macOS. On Windows, run it under WSL. "
            "ks.load and ks.apply work here, on a result that was saved there."
        )
