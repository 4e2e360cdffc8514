"""A check changes nothing of the user's. What it cannot redirect it refuses, and then there is no pass."""

import ctypes
import logging
import mmap
import multiprocessing
import os
import shutil
import socket
import subprocess
import sys
import tarfile
import tempfile
from contextlib import suppress
from multiprocessing.shared_memory import SharedMemory
from os import remove
from pathlib import Path

import numpy
import pytest
import torch
from PIL import Image
from torch import nn, randn
from torch.utils.data import DataLoader

import kernelscope as ks
from kernelscope.worker.containment import descriptors, landlock, scratch, seccomp
from kernelscope.worker.processes import Isolated
from kernelscope.worker.watching import Limits
from support import files_in

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Landlock")


@pytest.fixture(autouse=True)
def users_files(tmp_path):
    Path("folder").mkdir()
    Path("folder/inner").write_text("inner")
    Path("log").write_text("old")
    Path("link").symlink_to("log")
    before = files_in(tmp_path)
    yield
    assert {name: facts for name, facts in files_in(tmp_path).items() if name in before or "own" not in name} == before


def checked(act):
    """Of a call that does this in every run."""
    return ks.check(lambda x: (act(), x + 1)[1], (torch.arange(6).view(2, 3),), only="layouts", max_seconds=30)


def in_a_worker(probe):
    with Isolated(probe) as processes:
        return processes.run(probe, Limits(30))


def reason_for_no_verdict(result):
    assert (result.ok, result.decided, result.findings) == (False, False, [])
    return next(item.reason for item in result.untested if item.essential)


def append():
    with open("link", "a") as file:
        file.write(" new")
    assert (Path("log").read_text(), file.name) == ("old new", "link")


def make_folders():
    os.makedirs("a/b")
    Path("a/b/c").write_text("c")
    assert [str(path) for path in Path("a").rglob("*")] == ["a/b", "a/b/c"]


def replace_atomically():
    with tempfile.NamedTemporaryFile("w", dir=".", delete=False) as file:
        file.write("new")
    os.replace(file.name, "log")
    with tempfile.NamedTemporaryFile(dir="folder"):
        assert len(os.listdir("folder")) == 2
    assert (Path("link").read_text(), os.listdir("folder")) == ("new", ["inner"])


def move_and_remove_trees():
    shutil.copytree("folder", "copy")
    os.rename("folder", "moved")
    shutil.rmtree("copy")
    remove("log")
    with tempfile.TemporaryDirectory() as folder:
        shutil.move("moved/inner", folder)
        shutil.move(f"{folder}/inner", "back")
    assert (sorted(os.listdir()), Path("back").read_text()) == (["back", "link", "moved"], "inner")


def work_in_a_new_folder():
    os.mkdir("new")
    os.chdir("new")
    Path("file").write_text("x")
    assert (Path.cwd().name, Path("../new/file").read_text()) == ("new", "x")


def change_times_and_permissions():
    Path("log").touch()
    os.chmod("log", 0o600)
    os.truncate("log", 1)
    assert (os.stat("log").st_mode & 0o777, os.path.getsize("log")) == (0o600, 1)


def save_with_torch():
    torch.save(torch.ones(3), "log")
    torch.jit.save(torch.jit.trace(nn.ReLU(), torch.ones(1)), "script.pt")
    assert torch.load("log", mmap=True).sum() == torch.jit.load("script.pt")(torch.tensor(3.0))


def save_with_safetensors():
    from safetensors.torch import load_file, save_file

    save_file({"x": torch.ones(3)}, "log")
    assert load_file("log")["x"].sum() == 3


def save_with_others():
    numpy.savetxt("text", numpy.ones(3))
    numpy.save("array", numpy.loadtxt("text"))
    numpy.memmap("log", numpy.uint8, "r+")[0] = ord("b")
    torch.from_file("log", shared=True, size=3, dtype=torch.uint8)[1] = ord("a")
    Image.new("L", (2, 3)).save("picture.png")
    with tarfile.open("all.tar", "w") as archive:
        archive.add("picture.png")
    with Image.open("picture.png") as picture:
        assert (numpy.load("array.npy").sum(), picture.size, Path("log").read_text()) == (3, (2, 3), "bad")


def run_a_program_in_the_temporary_folder():
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run("echo x > out; echo x > /dev/null; echo x > /dev/stderr", shell=True, cwd=folder, check=True)
        assert Path(folder, "out").read_text() == "x\n"


def use_fixed_names_in_the_temporary_folder():
    Path(tempfile.gettempdir(), "folder").mkdir()
    with open(path := Path(tempfile.gettempdir(), "log"), "a") as file:
        file.write("new")
    assert path.read_text() == "new"


def load_with_new_workers():
    assert len(list(DataLoader(torch.ones(4, 2), num_workers=1, timeout=20))) == 4


REDIRECTED = [
    append,
    make_folders,
    replace_atomically,
    move_and_remove_trees,
    work_in_a_new_folder,
    change_times_and_permissions,
    save_with_torch,
    save_with_safetensors,
    save_with_others,
    run_a_program_in_the_temporary_folder,
    use_fixed_names_in_the_temporary_folder,
]


@pytest.mark.parametrize("act", REDIRECTED)
def test_each_run_finds_the_files_as_they_were_and_reads_its_own_writes(act):
    result = checked(act)
    assert (result.ok, result.untested) == (True, []), result


def test_a_call_can_start_a_data_loader_and_leaves_no_shared_memory():
    before = os.listdir("/dev/shm")
    outcome = in_a_worker(load_with_new_workers)
    assert outcome.status == "done", outcome.message
    assert not [name for name in os.listdir("/dev/shm") if name not in before and name.startswith("sem.mp-")]


def write_from_c():
    ctypes.CDLL(None).fopen(b"log", b"w")


def write_from_a_fork():
    if not (pid := os.fork()):
        with suppress(OSError):
            Path("log").write_text("new")
        os._exit(0)
    os.waitpid(pid, 0)


def give_a_written_file_to_a_program():
    Path("log").write_text("new")
    subprocess.run(["cat", "log"], check=True)


REFUSED = {
    "from C, unnoticed": write_from_c,
    "from C, and then a crash": lambda: (write_from_c(), os.abort()),
    "from C, and then a hang": lambda: (write_from_c(), ctypes.CDLL(None).pause()),
    "from a shell, unnoticed": lambda: os.system("echo new >> log"),
    "from a program that fails": lambda: subprocess.run(["rm", "log"], check=True, start_new_session=True),
    "permissions, which Landlock ignores": lambda: os.system("chmod 600 log"),
    "from a fork": write_from_a_fork,
    "read by a program": give_a_written_file_to_a_program,
}


@pytest.mark.parametrize("act", REFUSED)
def test_what_cannot_be_redirected_is_refused_and_named(act, tmp_path):
    assert str(tmp_path / "log") in reason_for_no_verdict(checked(REFUSED[act]))


@pytest.mark.parametrize("is_harmless", [torch.Tensor.is_contiguous, torch.numel], ids=["layouts", "empty"])
def test_a_refusal_in_one_variant_is_no_fault_and_no_pass(is_harmless):
    result = ks.check(lambda x: (is_harmless(x) or write_from_c(), x + 1)[1], (randn(2, 3),), only="layouts, empty")
    assert (result.ok, result.findings) == (False, [])


def test_a_file_that_is_too_large_to_copy_is_not_changed_in_place(monkeypatch, forks, tmp_path):
    monkeypatch.setattr(scratch, "MAX_COPIED_BYTES", 2)
    assert str(tmp_path / "log") in reason_for_no_verdict(checked(append))


@pytest.mark.parametrize("client", ["python", "shell"])
def test_a_new_connection_is_refused(client):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]

        def connect():
            if client == "shell":
                subprocess.run(["bash", "-c", f"echo > /dev/tcp/127.0.0.1/{port}"])
            else:
                with suppress(OSError):
                    socket.create_connection(("127.0.0.1", port))

        assert f"127.0.0.1:{port}" in reason_for_no_verdict(checked(connect))
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_landlock_alone_protects_the_files_and_the_result_says_what_it_cannot_see(monkeypatch, forks):
    monkeypatch.setattr(seccomp, "install", lambda read_only: None)
    assert [item.essential for item in checked(write_from_c).untested] == [False]


def test_without_any_guard_python_is_redirected_and_the_result_says_what_was_not_guarded(monkeypatch, forks):
    monkeypatch.setattr(seccomp, "install", lambda read_only: None)
    monkeypatch.setattr(landlock, "restrict_to", lambda places, **_: False)
    result = checked(append)
    assert (result.ok, [item.essential for item in result.untested]) == (True, [False])


def test_a_worker_that_cannot_be_contained_runs_nothing_and_blames_nobody(monkeypatch, forks):
    monkeypatch.setattr(landlock, "restrict_to", lambda places, **_: 1 / 0)
    assert "ZeroDivisionError" in reason_for_no_verdict(checked(append))


def test_a_folder_can_be_opened_to_workers(monkeypatch, tmp_path):
    Path("own").mkdir()
    monkeypatch.setenv("KERNELSCOPE_WRITABLE", str(tmp_path / "own"))
    assert checked(lambda: os.system("echo new > own/file")).ok
    assert Path("own/file").read_text() == "new\n"


def test_open_files_keep_their_place_their_content_and_their_buffered_text(forks):
    logger, handler = logging.Logger("own"), logging.FileHandler("log")
    logger.addHandler(handler)
    with open("folder/inner", "rb", buffering=0) as source, open("own", "w") as buffered:
        buffered.write("once")

        def act():
            logger.error("!")
            buffered.flush()
            return source.read(2), Path("log").read_text(), Path("own").read_text()

        assert in_a_worker(act).value == (b"in", "old!\n", "once")
        assert source.tell() == 0
    handler.close()
    assert Path("own").read_text() == "once"


def test_a_write_through_an_open_file_that_is_too_large_to_copy_is_refused(monkeypatch, forks, tmp_path):
    monkeypatch.setattr(descriptors, "MAX_COPIED_BYTES", 2)
    with open("log", "r+b", buffering=0) as file:
        assert checked(lambda: os.pread(file.fileno(), 3, 0)).ok
        assert str(tmp_path / "log") in reason_for_no_verdict(checked(lambda: file.write(b"new")))


def test_every_kind_of_shared_memory_is_the_workers_own(forks):
    Path("own").write_bytes(bytes(8))
    segment = SharedMemory(create=True, size=8)
    stores = [
        numpy.memmap("own", numpy.uint8, "r+"),
        torch.from_file("own", shared=True, size=8, dtype=torch.uint8),
        torch.zeros(8, dtype=torch.uint8).share_memory_(),
        multiprocessing.RawArray("B", 8),
        mmap.mmap(-1, 8),
        segment.buf,
    ]
    for store in stores:
        store[1] = 7

    def write():
        attached = SharedMemory(segment.name)
        for store in (*stores, attached.buf):
            store[0] = store[1]
        attached.unlink()
        return [int(store[0]) for store in stores]

    try:
        assert in_a_worker(write).value == [7] * len(stores)
        assert [int(store[0]) for store in stores] == [0] * len(stores)
    finally:
        segment.close()
        segment.unlink()


@pytest.mark.parametrize("use", ["send", "recv"])
def test_an_inherited_pipe_is_left_alone_even_if_the_call_hides_the_error(use, forks):
    ours, theirs = multiprocessing.Pipe()
    ours.send("first")

    def act():
        with suppress(Exception):
            theirs.send("from the worker") if use == "send" else theirs.recv()

    assert "pipe" in reason_for_no_verdict(checked(act))
    assert (ours.poll(), theirs.recv()) == (False, "first")


def test_a_data_loader_with_workers_survives_and_is_named(forks):
    batches = iter(DataLoader(randn(8, 2), num_workers=1, timeout=20))
    assert checked(lambda: batches).ok
    assert "DataLoader" in reason_for_no_verdict(checked(lambda: next(batches)))
    assert len(list(batches)) == 8


def test_a_data_loader_with_persistent_workers_gets_new_ones(forks):
    loader = DataLoader(randn(4, 2), num_workers=1, timeout=20, persistent_workers=True)
    assert len(list(loader)) == in_a_worker(lambda: len(list(loader))).value == len(list(loader)) == 4


@pytest.mark.slow
@pytest.mark.parametrize("route", ["cannot_fork", "no_forks"])
def test_a_call_that_is_sent_is_contained_too(route, request, tmp_path):
    request.getfixturevalue(route)
    acts = [append, make_folders, save_with_torch]

    def call(x):
        for act in acts:
            act()
        return x + 1

    assert ks.check(call, (torch.arange(6).view(2, 3),), only="layouts").ok
    assert str(tmp_path / "log") in reason_for_no_verdict(checked(write_from_c))
