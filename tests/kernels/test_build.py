import errno
import fcntl
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

import kernelscope as ks
from kernelscope.kernels import build
from support import pid_in, python

BUILDING = "kernelscope is building tiny.cpp"

# What `build.load` does in a new process.
load_afresh = build.load.__wrapped__


@pytest.fixture
def source(monkeypatch, tmp_path):
    """Without torch's headers, a file compiles in a moment. Loading it leaves a mark."""
    monkeypatch.setenv("KERNELSCOPE_CACHE", str(tmp_path / "cache"))
    # Or every fresh worker of a later test would load it too.
    monkeypatch.setattr(torch.ops, "loaded_libraries", set(torch.ops.loaded_libraries))
    path = tmp_path / "tiny.cpp"
    path.write_text('#include <stdio.h>\nstatic int mark = fclose(fopen("loaded", "w"));\n')
    return str(path)


@pytest.fixture
def compiler(monkeypatch):
    def use(script):
        Path("my c++").write_text(f"#!/bin/sh\n{script}\n")
        Path("my c++").chmod(0o755)
        monkeypatch.setenv("CXX", str(Path("my c++").resolve()))

    return use


def waits_of_the_lock(monkeypatch):
    """The pauses that filelock asks for from now on. Waiting for the compiler has pauses too."""
    waits, sleep = [], time.sleep

    def pause(seconds):
        if sys._getframe(1).f_globals["__name__"].startswith("filelock"):
            waits.append(seconds)
        sleep(seconds)

    monkeypatch.setattr(time, "sleep", pause)
    return waits


def loading(source):
    return f"from kernelscope.kernels import build; build.load({source!r})"


@contextmanager
def stuck_build(source, compiler):
    """A process whose compiler writes half a library and stalls. Later runs of that compiler work."""
    compiler("""[ -e pid ] && exec c++ "$@"
while [ "$1" != -o ]; do shift; done; echo half > "$2"; echo $$ > pid; sleep 100""")
    with subprocess.Popen([sys.executable, "-c", loading(source)], start_new_session=True) as process:
        try:
            pid_in("pid")
            yield process
        finally:
            os.killpg(process.pid, signal.SIGKILL)


@pytest.mark.parametrize(
    ("script", "words"),
    [
        (None, "need a C\\+\\+ compiler"),
        ("echo 'x.cpp:1: error: no room' >&2; exit 1", "could not build .* error: no room"),
        ('while [ "$1" != -o ]; do shift; done; echo junk > "$2"', "could not be built or loaded .* Delete"),
    ],
)
def test_a_failed_build_gets_one_message(monkeypatch, source, compiler, script, words):
    monkeypatch.setenv("CXX", "no-such-compiler")
    if script:
        compiler(script)
    with pytest.raises(ks.KernelscopeError, match=words):
        load_afresh(source)


def test_only_the_first_load_says_that_it_is_building(source, capsys):
    load_afresh(source)
    first = capsys.readouterr()
    assert (first.out, BUILDING in first.err) == ("", True)
    load_afresh(source)
    assert capsys.readouterr() == ("", "")


@pytest.mark.slow
def test_eight_workers_of_a_data_loader_build_once(source, compiler):
    compiler('echo run >> runs; sleep 0.5; exec c++ "$@"')
    done = python(f"""
import multiprocessing, torch
from kernelscope.kernels import build

together = multiprocessing.Barrier(8)

def collate(items):
    together.wait(60)
    build.load({source!r})
    return torch.utils.data.get_worker_info().id

print(list(torch.utils.data.DataLoader(range(8), num_workers=8, collate_fn=collate, multiprocessing_context="fork")))
""")
    assert done.stdout == f"{list(range(8))}\n", done.stderr
    assert (Path("runs").read_text(), done.stderr.count(BUILDING)) == ("run\n", 1)


@pytest.mark.slow
def test_a_killed_build_leaves_no_lock_although_its_compiler_lives_on(source, compiler, monkeypatch):
    with stuck_build(source, compiler) as process:
        process.kill()
        process.wait()
        waits = waits_of_the_lock(monkeypatch)
        load_afresh(source)
    assert waits == []
    assert Path("loaded").exists()


@pytest.mark.slow
def test_a_stuck_build_is_waited_for_but_not_for_ever(source, compiler, monkeypatch):
    with stuck_build(source, compiler) as process:
        waits = waits_of_the_lock(monkeypatch)
        monkeypatch.setattr(build, "WAIT_SECONDS", 0.2)
        load_afresh(source)
        assert process.poll() is None
    assert waits
    assert Path("loaded").exists()


def test_a_file_system_without_locks_still_gets_its_build(source, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", refuse)
    waits = waits_of_the_lock(monkeypatch)
    load_afresh(source)
    assert waits == []
    assert Path("loaded").exists()


@pytest.mark.parametrize(
    "damage",
    [lambda whole: b"", lambda whole: whole[: len(whole) // 2], lambda whole: whole[:4096] + bytes(64) + whole[4160:]],
    ids=["emptied", "cut short", "overwritten"],
)
def test_a_damaged_library_is_built_again(source, monkeypatch, damage):
    # Nothing is loaded here, since damaging a library that is in use would end this process.
    loaded = []
    monkeypatch.setattr("torch.ops.load_library", lambda path: loaded.append(path.read_bytes()))
    load_afresh(source)
    (library,) = Path("cache/kernels").glob("*.so")
    library.write_bytes(damage(loaded[0]))
    assert library.read_bytes() != loaded[0]
    load_afresh(source)
    assert loaded[1] == loaded[0]
