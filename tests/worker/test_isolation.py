import contextlib
import ctypes
import errno
import os
import resource
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import psutil
import pytest
import torch

import kernelscope as ks
from kernelscope.call.targets import load_target
from kernelscope.worker.processes import Isolated, isolate
from kernelscope.worker.watching import Limits
from kernelscope.worker.worker import can_fork
from support import eventually, is_gone, pid_in


def spin():
    while True:
        pass


def test_a_lambda_runs_with_threads_and_autograd_after_the_parent_used_both():
    def work():
        x = torch.ones(200_000, requires_grad=True)
        (x * 3).sum().backward()
        return x.grad.sum().item()

    work()
    assert isolate(lambda: work(), timeout=60).value == 600_000


@pytest.mark.parametrize(
    ("probe", "status", "words"),
    [
        (lambda: ctypes.string_at(0), "crashed", "SIGSEGV"),
        (lambda: (print("bad heap"), os.abort()), "crashed", "SIGABRT (last output: bad heap)"),
        (lambda: os._exit(3), "crashed", "exit status 3"),
        (lambda: 1 / 0, "raised", "ZeroDivisionError: division by zero (test_isolation.py, line"),
        (sys.exit, "raised", "SystemExit"),
        (lambda: torch.empty(2**60, dtype=torch.uint8), "memory", "DefaultCPUAllocator"),
        (lambda: (torch.ones(2**26), time.sleep(60)), "memory", "needs more than 64 MiB"),
    ],
)
def test_a_probes_end_becomes_an_outcome(probe, status, words):
    outcome = isolate(probe, timeout=30, max_memory=2**26)
    assert outcome.status == status
    assert words in outcome.message


@pytest.mark.slow
def test_a_hang_is_ended_along_with_what_it_started():
    def probe():
        Path("pid").write_text(str(subprocess.Popen(["sleep", "100"]).pid))
        spin()

    assert isolate(probe, timeout=1).status == "timeout"
    assert eventually(lambda: is_gone(pid_in("pid")))


def test_ctrl_c_leaves_no_process():
    before = psutil.Process().children()
    with pytest.raises(KeyboardInterrupt):
        isolate(lambda: (os.kill(os.getppid(), signal.SIGINT), spin()), timeout=60)
    assert psutil.Process().children() == before


@pytest.mark.parametrize("moment", ["fork", "waitpid", "rmdir"])
def test_ctrl_c_is_not_lost_while_a_probe_starts_or_ends(moment, monkeypatch):
    if not can_fork():
        pytest.skip("needs fork")
    usual, parent, before = getattr(os, moment), os.getpid(), psutil.Process().children()

    def interrupted(*args, **kwargs):
        value = usual(*args, **kwargs)
        if os.getpid() == parent:
            with contextlib.suppress(KeyboardInterrupt):  # as Python does in a fork hook or a finalizer
                signal.raise_signal(signal.SIGINT)
        return value

    with monkeypatch.context() as patch:
        patch.setattr(os, moment, interrupted)
        with pytest.raises(KeyboardInterrupt):
            isolate(lambda: 1, timeout=60)
    assert psutil.Process().children() == before


def test_a_probe_has_the_usual_ctrl_c_and_can_be_started_from_any_thread():
    def probe():
        return signal.getsignal(signal.SIGINT) is signal.default_int_handler

    assert isolate(probe, timeout=60).value
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(isolate, probe, timeout=60).result().value


@pytest.mark.skipif(sys.platform != "linux", reason="needs prctl")
def test_a_probe_dies_with_its_parent():
    def probe():
        Path("pid").write_text(str(os.getpid()))
        os.kill(os.getppid(), signal.SIGKILL)
        spin()

    isolate(lambda: isolate(probe, timeout=60), timeout=60)
    assert eventually(lambda: is_gone(pid_in("pid")))


@pytest.fixture(params=["as it comes", "cannot_fork", "no_forks"])
def route(request):
    if request.param != "as it comes":
        request.getfixturevalue(request.param)


@pytest.mark.slow
def test_modes_and_a_target_file_carry_over(route):
    Path("ops é.py").write_text(
        "import torch\ndef modes():\n"
        "    return torch.is_grad_enabled(), (torch.ones(2, 2) @ torch.ones(2, 2)).dtype, torch.get_num_threads()"
    )
    torch.set_num_threads(1)
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        assert isolate(load_target("ops é.py:modes"), timeout=60).value == (False, torch.bfloat16, 1)


@pytest.mark.skipif(sys.platform != "linux", reason="needs F_SETSIG")
@pytest.mark.parametrize("ending", [signal.SIGHUP, signal.SIGKILL])
def test_what_a_probe_started_ends_however_its_parent_does(ending):
    def probe():
        Path("pid").write_text(str(subprocess.Popen(["sleep", "100"]).pid))
        os.kill(os.getppid(), ending)
        spin()

    isolate(lambda: isolate(probe, timeout=60), timeout=60)
    assert eventually(lambda: is_gone(pid_in("pid")))


def test_a_pool_whose_threads_the_fork_left_behind_still_works():
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        assert isolate(lambda: pool.submit(abs, -2).result(), timeout=20).value == 2


def test_waiting_for_a_thread_that_the_fork_left_behind_is_no_hang():
    assert isolate(threading.Event().wait, timeout=0.2).status == "stalled"


def test_a_large_answer_needs_no_room_on_disk():
    def probe():
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**10, 2**10))
        return torch.ones(2**20)

    assert isolate(probe, timeout=60).value.sum() == 2**20


def test_a_probe_compiles_into_a_folder_that_goes_with_it(monkeypatch, tmp_path):
    def folders():
        from torch._inductor import codecache

        return codecache.cache_dir(), codecache._HEADER_DIR

    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "mine"))
    used = isolate(folders, timeout=60).value
    assert ["kernelscope-" in folder and not Path(folder).exists() for folder in used] == [True, True]
    assert not (tmp_path / "mine").exists()


@pytest.mark.slow
def test_a_worker_keeps_its_process_until_a_probe_ends_it(route):
    before, limits = psutil.Process().children(), Limits(60)
    with Isolated(resident := [1, 2]) as processes:
        assert processes.warm_up(partial(list.append, resident, 3), limits).status == "done"
        first, second = (processes.run(os.getpid, limits).value for _ in range(2))
        assert processes.run(partial(sum, resident), limits).value == 6
        assert processes.run(os.abort, limits).message == "ended the process with SIGABRT"
        third = processes.run(os.getpid, limits).value
    assert first == second != third
    assert is_gone(third)
    assert psutil.Process().children() == before


@pytest.mark.slow
def test_ctrl_c_ends_a_template_and_its_worker(route, workers_may_write):
    def probe():
        Path("pid").write_text(str(os.getpid()))
        os.kill(ours, signal.SIGINT)
        spin()

    ours, before = os.getpid(), psutil.Process().children()
    with pytest.raises(KeyboardInterrupt):
        ks.check(lambda x: x if x.is_contiguous() else probe(), (torch.ones(3, 4),), only="layouts")
    assert is_gone(pid_in("pid"))
    assert psutil.Process().children() == before


def test_a_template_that_was_killed_is_replaced():
    with Isolated(None) as processes:
        template = processes.warm_up(os.getpid, Limits(60)).value
        os.kill(template, signal.SIGKILL)
        assert processes.run(os.getpid, Limits(60)).status == "done"


def test_a_process_that_cannot_be_started_is_explained(monkeypatch):
    def refuse(*args):
        raise OSError(errno.ENOMEM, os.strerror(errno.ENOMEM))

    monkeypatch.setattr(os, "fork", refuse)
    monkeypatch.setattr(os, "posix_spawn", refuse)
    with pytest.raises(ks.KernelscopeError, match=r"No process could be started .* Cannot allocate memory.* restart"):
        isolate(int, timeout=5)
