import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import kernelscope as ks
from kernelscope.kernels import batched_matmul, build
from support import pid_in

USE = (
    "import torch, kernelscope as ks; x = torch.ones(1, 2, 2); print(ks.kernels.baddbmm(x, x, x, grain=1).sum().item())"
)


def compiler(script):
    Path("my c++").write_text(f"#!/bin/sh\n{script}\n")
    Path("my c++").chmod(0o755)
    return str(Path("my c++").resolve())


@pytest.mark.parametrize(
    ("script", "words"),
    [
        (None, "need a C\\+\\+ compiler"),
        ("echo 'x.cpp:1: error: no room' >&2; exit 1", "could not build .* error: no room"),
        ('while [ "$1" != -o ]; do shift; done; echo junk > "$2"', "could not be built or loaded .* Delete"),
    ],
)
def test_a_failed_build_gets_one_message(monkeypatch, tmp_path, script, words):
    monkeypatch.setenv("CXX", compiler(script) if script else "no-such-compiler")
    monkeypatch.setenv("KERNELSCOPE_CACHE", str(tmp_path))
    with pytest.raises(ks.KernelscopeError, match=words):
        build.load.__wrapped__(batched_matmul.SOURCE)


def test_neither_a_stuck_build_nor_a_killed_one_blocks_the_next(tmp_path):
    batched_matmul.operators()
    (built,) = (build.cache_folder() / "kernels").glob(f"*{build.build_key(batched_matmul.SOURCE)}.so")
    # The first build writes half a library and stalls. Later ones copy a real library, to save compiling it again.
    script = f"""while [ "$1" != -o ]; do shift; done
if [ -e pid ]; then cp "{built}" "$2"; else echo half > "$2"; echo $$ > pid; sleep 100; fi"""
    options = {"env": {**os.environ, "CXX": compiler(script), "KERNELSCOPE_CACHE": str(tmp_path / "cache")}}

    def start():
        return subprocess.Popen([sys.executable, "-c", USE], stdout=subprocess.PIPE, start_new_session=True, **options)

    with start() as stuck:
        try:
            pid_in("pid")
            assert [process.communicate(timeout=90)[0] for process in (start(), start())] == [b"12.0\n"] * 2
        finally:
            os.killpg(stuck.pid, signal.SIGKILL)
    next((tmp_path / "cache/kernels").glob("*.so")).unlink()
    assert start().communicate(timeout=90)[0] == b"12.0\n"


def test_a_library_that_was_cut_short_is_built_again(tmp_path):
    batched_matmul.operators()
    (built,) = (build.cache_folder() / "kernels").glob(f"*{build.build_key(batched_matmul.SOURCE)}.so")
    script = f'while [ "$1" != -o ]; do shift; done; cp "{built}" "$2"'
    environment = {**os.environ, "CXX": compiler(script), "KERNELSCOPE_CACHE": str(tmp_path / "cache")}
    assert subprocess.check_output([sys.executable, "-c", USE], env=environment) == b"12.0\n"
    os.truncate(next((tmp_path / "cache/kernels").glob("*.so")), built.stat().st_size // 2)
    assert subprocess.check_output([sys.executable, "-c", USE], env=environment) == b"12.0\n"
