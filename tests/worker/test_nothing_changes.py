"""Whatever a call does, and wherever it fails, the user's files and shared memory stay byte for byte as they were."""

import ctypes
import multiprocessing
import os
import shutil
import sys
import tempfile
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

import numpy
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import kernelscope as ks
from kernelscope.worker.processes import Isolated
from kernelscope.worker.watching import Limits
from kernelscope.worker.worker import can_fork
from support import files_in

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Landlock")

NAMES = ("a", "b", "folder", "folder/c", "folder/new", "link", "new", "new/new")


def append(path, _):
    with open(path, "a") as file:
        file.write("more")


def write_mapped(path, _):
    numpy.memmap(path, numpy.uint8, "r+")[0] = 1


# Each takes two paths.
IN_PYTHON = {
    "write": lambda path, _: Path(path).write_text("written"),
    "create": lambda path, _: Path(path).touch(exist_ok=False),
    "append": append,
    "read": lambda path, _: Path(path).read_bytes(),
    "list": lambda path, _: sorted(os.listdir(path)),
    "map": write_mapped,
    "rename": lambda path, other: os.replace(path, other),
    "copy": lambda path, other: shutil.copyfile(path, other) and None,
    "remove": lambda path, _: os.remove(path),
    "remove tree": lambda path, _: shutil.rmtree(path),
    "make folder": lambda path, _: os.mkdir(path),
}
OTHERS = {
    "save": lambda path, _: torch.save(torch.ones(2), path),
    "write from C": lambda path, _: ctypes.CDLL(None).fopen(os.fsencode(path), b"w"),
    "move in a shell": lambda path, other: os.system(f"mv '{path}' '{other}'"),
}
FAULTS = {"raise": sys.exit, "crash": os.abort, "hang": lambda: ctypes.CDLL(None).pause()}


def steps_of(acts):
    return st.lists(st.tuples(st.sampled_from(sorted(acts)), *[st.sampled_from(NAMES)] * 2), min_size=1, max_size=8)


ANY_STEPS = steps_of({*IN_PYTHON, *OTHERS, *FAULTS, "shared memory", "open file"})


def fill(folder):
    (folder / "folder").mkdir()
    for name in ("a", "b", "folder/c"):
        (folder / name).write_text(f"the user's {name}")
    (folder / "link").symlink_to("folder/c")
    return folder


class Belongings(ExitStack):
    """On leaving, all must be as it was."""

    def __init__(self, *, is_sent=False):
        super().__init__()
        self.folder = fill(Path(self.enter_context(tempfile.TemporaryDirectory(dir=Path.cwd()))))
        self.memory = [torch.zeros(4).share_memory_(), numpy.memmap(self.folder / "b", numpy.uint8, "r+")]
        self.files = []
        if not is_sent:  # these cannot be pickled
            self.memory.append(multiprocessing.RawArray("B", 4))
            self.files.append(self.enter_context((self.folder / "a").open("r+b", buffering=0)))
        self.callback(self._compare, self._now())

    def _now(self):
        return files_in(self.folder), [list(map(int, each)) for each in self.memory], [f.tell() for f in self.files]

    def _compare(self, before):
        assert self._now() == before

    @property
    def parts(self):
        return self.folder, self.memory, self.files


def perform(steps, folder, memory=(), files=()):
    """What each step gives, or that it failed."""
    seen = []
    for act, *names in steps:
        if act in FAULTS:
            FAULTS[act]()
        elif act == "shared memory":
            for each in memory:
                each[0] = 9
        elif act == "open file":
            for file in files:
                file.write(b"!")
        else:
            try:
                seen.append((IN_PYTHON | OTHERS)[act](*(str(folder / name) for name in names)))
            except (OSError, ValueError, RuntimeError):
                seen.append("failed")
    return seen


def contents(steps, folder):
    return perform(steps, folder), {name: content for name, (content, *_) in files_in(folder).items()}


@settings(max_examples=40)
@given(steps_of(IN_PYTHON))
@pytest.mark.slow
def test_a_worker_sees_what_it_would_see_if_the_files_were_its_own(steps):
    with Belongings() as users, tempfile.TemporaryDirectory() as own, Isolated(None) as processes:
        outcome = processes.run(partial(contents, steps, users.folder), Limits(30))
        assert outcome.value == contents(steps, fill(Path(own))), outcome.message


def run_in_stages(stages, *, is_sent):
    """In the template, in a worker that is forked from it, and in that worker again or its replacement."""
    with Belongings(is_sent=is_sent) as users, Isolated(resident := users.parts) as processes:
        for stage, steps in enumerate(stages):
            run = processes.run if stage else processes.warm_up
            run(partial(lambda steps, parts: perform(steps, *parts), steps, resident), Limits(0.2))


@settings(max_examples=20)
@given(st.lists(ANY_STEPS, min_size=3, max_size=3))
@pytest.mark.slow
def test_nothing_changes_when_the_call_is_forked(stages):
    run_in_stages(stages, is_sent=not can_fork())


@pytest.mark.slow
def test_nothing_changes_when_the_call_is_sent(cannot_fork):
    @settings(max_examples=2)
    @given(st.lists(ANY_STEPS, min_size=10, max_size=10))
    def check(stages):
        run_in_stages(stages, is_sent=True)

    check()


@settings(max_examples=12)
@given(steps_of({*IN_PYTHON, *OTHERS, "raise", "crash", "shared memory", "open file"}), st.booleans())
@pytest.mark.slow
def test_nothing_changes_in_a_whole_check(steps, only_in_a_variant):
    with Belongings(is_sent=not can_fork()) as users, suppress(ks.KernelscopeError):
        parts = users.parts

        def call(x):
            if not (only_in_a_variant and x.is_contiguous()):
                perform(steps, *parts)
            return x + 1

        ks.check(call, (torch.arange(6).view(2, 3),), only="layouts", max_seconds=3)
