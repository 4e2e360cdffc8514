"""Compile a kernel against torch's stable ABI, cache it and load it.

The compiler is called directly. Each build writes to a folder of its own and renames the result into place, so there
is no lock for a killed or concurrent build to leave behind, as there is with torch.utils.cpp_extension.
"""

import hashlib
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

import platformdirs
import torch

from kernelscope.errors import KernelError, shorten
from kernelscope.measure import machine
from kernelscope.versions import require_torch

CACHE_VARIABLE = "KERNELSCOPE_CACHE"
STABLE_ABI_SINCE = "2.10"
BUILD_SECONDS = 300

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


def _with_headers(source: str) -> list[str]:
    code = Path(__file__).with_name(source).read_text(encoding="utf-8")
    headers = re.findall(r'^#include "(.+)"', code, re.MULTILINE)
    return [code, *(text for header in headers for text in _with_headers(header))]


@cache
def build_key(source: str, portable: bool = False) -> str:
    """Changes with anything that changes the binary or its speed."""
    parts = [_with_headers(source), _command(portable), machine.cpu_name(), platform.platform(), str(torch.__version__)]
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def _compile(source: str, portable: bool, library: Path) -> None:
    command, torch_folder = _command(portable), Path(torch.__file__).parent
    if not shutil.which(command[0]):
        raise KernelError(
            f"kernelscope's own kernels need a C++ compiler, and {command[0]!r} was not found. Install g++ or clang++, "
            "or set CXX to one. Investigating your own function needs no compiler."
        )
    library.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="build-", dir=library.parent) as folder:
        output = Path(folder, library.name)
        command += [f"-I{torch_folder / 'include'}", str(Path(__file__).with_name(source)), "-o", str(output)]
        command += [f"-L{torch_folder / 'lib'}", f"-L{Path(sys.prefix, 'lib')}", "-ltorch_cpu"]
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


@cache
def load(source: str, portable: bool = False) -> Any:
    """The ops of a C++ file in this folder. `portable` gives the build that Arm gets, under a namespace of its own."""
    require_torch("Building kernelscope's own kernels", STABLE_ABI_SINCE, KernelError)
    library = cache_folder() / "kernels" / f"{Path(source).stem}-{build_key(source, portable)}.so"
    try:
        if not _is_whole(library):
            _compile(source, portable, library)
        torch.ops.load_library(library)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise KernelError(
            f"{source} could not be built or loaded in {library.parent}: {error.__cause__ or error}. "
            f"Delete that folder, or set {CACHE_VARIABLE} to another."
        ) from None
    return getattr(torch.ops, _namespace(portable))
