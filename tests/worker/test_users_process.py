"""A check works in whatever state the user's process is in, and leaves nothing behind however that process ends."""

import io
import logging
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
from torch import distributed, randn

import kernelscope as ks
from kernelscope.worker import child
from kernelscope.worker.processes import Isolated, isolate
from kernelscope.worker.watching import Limits
from support import eventually, is_gone, kinds, pid_in


def ends_soon_without_a_verdict(call):
    start = time.perf_counter()
    result = ks.check(call, (randn(3, 4),), only="layouts", max_seconds=100)
    return not (result.decided or result.findings) and time.perf_counter() - start < 50


def test_a_lock_that_was_held_at_the_fork_does_not_use_up_the_time(forks):
    lock = threading.Lock()

    def call(x):
        with lock:
            return x + 1

    with lock:
        assert ends_soon_without_a_verdict(call)


def test_a_call_that_waits_a_while_is_not_taken_to_be_stuck():
    def probe():
        threading.Timer(0.6, (woken := threading.Event()).set).start()
        return woken.wait()

    with Isolated(None) as processes:
        assert processes.warm_up(probe, Limits(60)).value


@pytest.mark.slow
@pytest.mark.skipif(not distributed.is_available(), reason="needs torch.distributed")
@pytest.mark.parametrize("route", [None, "cannot_fork"])
def test_a_live_process_group_does_not_use_up_the_time_and_survives(route, request, monkeypatch):
    if route:
        request.getfixturevalue(route)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        assert ends_soon_without_a_verdict(lambda x: (distributed.all_reduce(x), x)[1])
        assert route or ends_soon_without_a_verdict(lambda x: (distributed.barrier(), x + 1)[1])
        assert route or ks.check(torch.neg, (randn(3, 4),), only="layouts").ok
        distributed.all_reduce(randn(2))
    finally:
        distributed.destroy_process_group()


def test_a_process_that_ignores_sigchld_gets_its_verdicts():
    before = signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    try:
        assert ks.check(torch.neg, (randn(3, 4),), only="layouts").ok
        assert kinds(ks.check(lambda x: os.abort(), (randn(3, 4),), only="layouts")) == ["crash"]
    finally:
        signal.signal(signal.SIGCHLD, before)


def test_a_logger_that_holds_a_notebooks_stream_does_not_reach_the_notebook(monkeypatch, forks):
    ours, theirs = socket.socketpair()

    class Stream(io.TextIOBase):
        def write(self, text):
            return theirs.send(text.encode())

    monkeypatch.setattr(sys, "stderr", Stream())
    (logger := logging.Logger("own")).addHandler(logging.StreamHandler())
    with ours, theirs:
        assert ks.check(lambda x: (logger.error("!"), x + 1)[1], (randn(3, 4),), only="layouts").ok
        assert not child.is_readable(ours.fileno(), 0)


SPINS = """
import os, pathlib, torch, kernelscope as ks
def spin(x):
    while not x.is_contiguous():
        pathlib.Path("own/pid").exists() or pathlib.Path("own/pid").write_text(str(os.getpid()))
    return x + 1
ks.check(spin, (torch.ones(3, 4),), only="layouts")
"""


@pytest.mark.slow
def test_sigterm_leaves_no_folder_and_no_worker(tmp_path):
    for name in ("own", "temporary"):
        Path(name).mkdir()
    variables = {"TMPDIR": str(tmp_path / "temporary"), "KERNELSCOPE_WRITABLE": str(tmp_path / "own")}
    with subprocess.Popen([sys.executable, "-c", SPINS], env=os.environ | variables) as process:
        worker = pid_in("own/pid")
        process.terminate()
    assert (process.returncode, os.listdir("temporary")) == (-signal.SIGTERM, [])
    assert eventually(lambda: is_gone(worker))


def test_the_users_signal_handlers_are_as_they_were():
    before = [signal.getsignal(each) for each in (signal.SIGTERM, signal.SIGHUP)]
    assert isolate(int, timeout=60).status == "done"
    assert [signal.getsignal(each) for each in (signal.SIGTERM, signal.SIGHUP)] == before


def test_a_hung_worker_ends_with_its_parent_where_linuxs_way_is_lacking():
    def probe():
        lifeline, parents_end = os.pipe()
        child.end_with_parent(lifeline, by_signal=False)
        time.sleep(0.2)
        child.leave_note("alive while its parent was")
        os.close(parents_end)
        time.sleep(100)

    outcome = isolate(probe, timeout=30)
    assert (outcome.status, bool(outcome.note)) == ("memory", True)  # as any SIGKILL is taken
