import os
import signal

import pytest
import torch
from hypothesis import HealthCheck, settings

from kernelscope.process import processes
from kernelscope.process.worker import Worker

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory, worker_id):
    """Kernels are built anew for each run of the tests, and the user's calibrations are left alone."""
    own = tmp_path_factory.getbasetemp()
    os.environ["KERNELSCOPE_CACHE"] = str((own if worker_id == "master" else own.parent) / "a {cache} é")


def pytest_addoption(parser):
    parser.addoption("--after-backward", action="store_true", help="Run a backward pass first, as users have.")
    parser.addoption("--device", default="cpu", help="Where the matrix of calls keeps its tensors.")


@pytest.fixture(scope="session", autouse=True)
def _after_backward(request):
    if request.config.getoption("--after-backward"):
        torch.ones(100_000, requires_grad=True).sin().sum().backward()


@pytest.fixture
def cannot_fork(monkeypatch):
    """As in a process on a CUDA build that has run a backward pass. A fresh process still can."""
    monkeypatch.setattr(processes, "can_fork", lambda: False)


@pytest.fixture
def no_forks(cannot_fork, monkeypatch):
    """As on a GPU or on macOS."""
    monkeypatch.setattr(Worker, "can_fork", lambda self: False)


@pytest.fixture(autouse=True)
def _same_start(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    torch.set_num_threads(2)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell starts its background jobs deaf to Ctrl-C
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # and nohup makes them deaf to this
