"""Getting inductor ready in a probe's process.

Its first use tests the C++ compiler and builds a header, which takes about 20 s. Those files are kept in our cache,
where they arrive whole or not at all. What is compiled from the user's code is never kept.
"""

import hashlib
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

import torch

from kernelscope.errors import shorten
from kernelscope.kernels.build import cache_folder


def _kept_folder(compiler_version: str) -> Path:
    identity = f"{torch.__file__} {torch.__version__} {compiler_version}"
    return cache_folder() / "inductor" / hashlib.sha256(identity.encode()).hexdigest()[:16]


def is_warm() -> bool:
    return any((cache_folder() / "inductor").glob("*/tests"))


def _link(source: str, target: str) -> None:
    with suppress(FileExistsError):
        os.symlink(source, target)


def _keep(own: dict[str, Path], kept: Path) -> None:
    with suppress(OSError):  # a read-only cache, or another process was first
        kept.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=kept.parent) as staging:
            for name, folder in own.items():
                shutil.copytree(folder, Path(staging, "new", name), ignore=shutil.ignore_patterns("locks"))
            Path(staging, "new").rename(kept)


def prepare() -> str:
    """Why inductor cannot compile for the CPU here, or nothing if it can."""
    from torch._inductor import codecache, compile_fx, cpp_builder, cpu_vec_isa, exc  # noqa: F401

    try:
        compiler = cpp_builder.get_cpp_compiler()
    except exc.InvalidCxxCompiler as error:
        return f"torch.compile needs a C++ compiler, and finds none. {shorten(str(error))}"
    kept, usual = _kept_folder(cpp_builder.get_compiler_version_info(compiler)), os.environ["TORCHINDUCTOR_CACHE_DIR"]
    own = {"tests": Path(usual).with_name("compiler_tests")}
    if hasattr(codecache, "_HEADER_DIR") and cpp_builder.is_gcc():  # clang ties a header to the folder it was built in
        own["headers"] = Path(codecache._HEADER_DIR)
    for name, folder in own.items():
        folder.mkdir(parents=True, exist_ok=True)
        if (kept / name).is_dir():
            shutil.copytree(kept / name, folder, copy_function=_link, dirs_exist_ok=True)
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(own["tests"])
    try:
        cpu_vec_isa.pick_vec_isa()
    finally:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = usual
    if not kept.exists():
        with torch.no_grad():
            torch.compile(lambda x: x.sin() + 1)(torch.ones(64, device="cpu"))
        _keep(own, kept)
    return ""
