"""Compile a kernel against torch's stable ABI, cache it and load it.

The compiler is called directly. Processes that want the same library take turns, by a lock that the system releases
when its holder dies. The lock only saves work: each build writes to a folder of its own and renames the result into
place, so two at once do no harm.
"""

import hashlib
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from importlib.machinery import ExtensionFileLoader, ModuleSpec
from importlib.util import module_from_spec
from pathlib import Path
from types import ModuleType
from typing import Any

import filelock
import platformdirs
import torch

from kernelscope.errors import KernelError, shorten
from kernelscope.measure import machine
from kernelscope.systems import require_posix
from kernelscope.versions import require_torch

KERNELS = Path(__file__).parent
CACHE_VARIABLE = "KERNELSCOPE_CACHE"
STABLE_ABI_SINCE = "2.10"
BUILD_SECONDS = 300

# A build takes seconds. One that holds the lock this long is stopped or stuck, and is not waited for.
WAIT_SECONDS = 60

# The kernels unroll and vectorise by hand, so -O3 would only double the time of the build.
FLAGS = ("-O2", "-std=c++17", "-shared", "-fPIC", "-fvisibility=hidden", "-ffp-contract=fast")
AVX2_FLAGS = ("-mavx2", "-mfma")
VECTOR_FLAGS = {"AVX2": AVX2_FLAGS, "AVX512": (*AVX2_FLAGS, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl")}


def cache_folder() -> Path:
    return Path(os.environ.get(CACHE_VARIABLE) or platformdirs.user_cache_dir("kernelscope")).expanduser()


def _namespace(portable: bool) -> str:
    return "kernelscope_portable" if portable else "kernelscope"


def _command(portable: bool) -> list[str]:
    compiler = os.environ.get("CXX") or "c++"
    vector = () if portable else VECTOR_FLAGS.get(machine.cpu_capability(), ())
    return [
        *([compiler] if os.path.exists(compiler) else shlex.split(compiler)),
        *FLAGS,
        *vector,
        f"-DKERNELSCOPE_NAMESPACE={_namespace(portable)}",
    ]


def _with_headers(source: Path) -> list[str]:
    code = source.read_text(encoding="utf-8")
    headers = re.findall(r'^#include "(.+)"', code, re.MULTILINE)
    return [code, *(text for header in headers for text in _with_headers(source.parent / header))]


@cache
def build_key(source: str, portable: bool = False) -> str:
    """Changes with anything that changes the binary or its speed."""
    code = _with_headers(KERNELS / source)
    parts = [code, _command(portable), machine.cpu_name(), platform.platform(), str(torch.__version__)]
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def _compile(source: str, portable: bool, options: Sequence[str], library: Path) -> None:
    command, torch_folder = _command(portable), Path(torch.__file__).parent
    if not shutil.which(command[0]):
        raise KernelError(
            f"kernelscope's own kernels need a C++ compiler, and {command[0]!r} was not found. Install g++ or clang++, "
            "or set CXX to one. Investigating your own function needs no compiler."
        )
    print(
        f"kernelscope is building {Path(source).name} for this machine, once. It takes up to half a minute.",
        file=sys.stderr,
    )
    with tempfile.TemporaryDirectory(prefix="build-", dir=library.parent) as folder:
        output = Path(folder, library.name)
        command += [f"-I{torch_folder / 'include'}", str(KERNELS / source), "-o", str(output)]
        # conda keeps torch's headers and libraries at the top of the environment.
        command += ["-idirafter", str(Path(sys.prefix, "include"))]
        command += [f"-L{torch_folder / 'lib'}", f"-L{Path(sys.prefix, 'lib')}", "-ltorch_cpu", *options]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=BUILD_SECONDS)
        if done.returncode:
            errors = [line for line in done.stderr.splitlines() if "error" in line] or [done.stderr]
            raise KernelError(f"{command[0]} could not build {source} (status {done.returncode}). {shorten(errors[0])}")
        content = output.read_bytes()
        output.write_bytes(content + hashlib.sha256(content).digest())  # the loader ignores what follows its tables
        output.replace(library)


def _is_whole(library: Path) -> bool:
    """Loading a library that was cut short would end Python with SIGBUS."""
    content, size = library.read_bytes() if library.exists() else b"", hashlib.sha256().digest_size
    return hashlib.sha256(content[:-size]).digest() == content[-size:]


@contextmanager
def _turn_to_build(library: Path) -> Iterator[None]:
    library.parent.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(library.with_suffix(".lock"))
    with suppress(OSError, NotImplementedError):  # it was held for too long, or this file system has no locks
        lock.acquire(WAIT_SECONDS)
    try:
        yield
    finally:
        lock.release()


def _library(source: str, key: str) -> Path:
    return cache_folder() / "kernels" / f"{Path(source).stem}-{key}.so"


@contextmanager
def _built(source: str, portable: bool, options: Sequence[str], library: Path) -> Iterator[None]:
    """Builds the library if it is missing, for the block to load."""
    require_posix("Building kernelscope's own kernels", KernelError)
    require_torch("Building kernelscope's own kernels", STABLE_ABI_SINCE, KernelError)
    try:
        if not _is_whole(library):
            with _turn_to_build(library):
                if not _is_whole(library):
                    _compile(source, portable, options, library)
        yield
    except (OSError, ImportError, subprocess.TimeoutExpired) as error:
        raise KernelError(
            f"{source} could not be built or loaded in {library.parent}: {error.__cause__ or error}. "
            f"Delete that folder, or set {CACHE_VARIABLE} to another."
        ) from None


@cache
def load(source: str, portable: bool = False, libraries: tuple[str, ...] = ()) -> Any:
    """The ops of a C++ file, whose path is absolute or starts from this folder. It is linked with `libraries`.

    `portable` gives the build that Arm gets, in a namespace of its own.
    """
    library = _library(source, build_key(source, portable))
    with _built(source, portable, [f"-l{name}" for name in libraries], library):
        torch.ops.load_library(library)
    return getattr(torch.ops, _namespace(portable))


def load_module(source: str, uses: str) -> ModuleType:
    """A C++ file as a Python module, linked with the loaded file `uses`. It may use all of torch's C++ API."""
    library = _library(source, f"{build_key(source)}-{build_key(uses)}-{sys.implementation.cache_tag}")
    options = ["-std=c++20", f"-I{sysconfig.get_path('include')}", "-lc10", "-ltorch_python"]
    if sys.platform == "darwin":
        options += ["-undefined", "dynamic_lookup"]
    with _built(source, False, [*options, str(_library(uses, build_key(uses)).absolute())], library):
        loader = ExtensionFileLoader(Path(source).stem, str(library))
        return module_from_spec(ModuleSpec(loader.name, loader, origin=loader.path))
