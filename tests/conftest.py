import inspect
import os
import re
import signal
import sys

import pytest
import torch
from hypothesis import HealthCheck, settings

from kernelscope.engine.scripts import shrinking
from kernelscope.worker import processes
from kernelscope.worker.worker import Worker

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# Each trial of one takes seconds, and spends no time on a fake clock. The tests of the runtimes ask for them.
os.environ["KERNELSCOPE_RUNTIMES"] = "none"

NAMES_A_SCRIPT = re.compile(r"(?<![a-z<])script")  # but not "description", or the HTML tag


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory, worker_id):
    """Kernels are built anew for each run of the tests, and the user's calibrations are left alone.

    Runs that follow each other, as in CI, can share what they build through the folder in TESTS_CACHE.
    """
    own = tmp_path_factory.getbasetemp()
    folder = os.environ.get("TESTS_CACHE") or (own if worker_id == "master" else own.parent)
    os.environ["KERNELSCOPE_CACHE"] = os.path.join(folder, "a {cache} é")


def pytest_addoption(parser):
    parser.addoption("--after-backward", action="store_true", help="Run a backward pass first, as users have.")
    parser.addoption("--device", default="cpu", help="Where the matrix of calls keeps its tensors.")
    parser.addoption("--whole-matrix", action="store_true", help="Run every combination in the matrix of calls.")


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


@pytest.fixture
def forks():
    if not processes.can_fork():
        pytest.skip("needs fork")


@pytest.fixture
def workers_may_write(tmp_path, monkeypatch):
    """So that a worker can tell the test something through a file."""
    monkeypatch.setenv("KERNELSCOPE_WRITABLE", str(tmp_path))


@pytest.fixture(autouse=True)
def _same_start(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    torch.set_num_threads(2)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell starts its background jobs deaf to Ctrl-C
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # and nohup makes them deaf to this


@pytest.fixture(autouse=True)
def _own_imports(tmp_path, monkeypatch):
    """Many tests write a module of the same name, and each must get its own."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    known = set(sys.modules)
    yield
    for name in sys.modules.keys() - known:
        if str(getattr(sys.modules[name], "__dict__", {}).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]


@pytest.fixture(autouse=True)
def _scripts_only_where_they_are_read(request, monkeypatch):
    """Each error's script is cut down and then run in a new Python, which takes seconds.

    A test gets scripts if its own source has the word, or if it has the mark `scripts`.
    """
    if request.node.get_closest_marker("scripts") or NAMES_A_SCRIPT.search(inspect.getsource(request.function)):
        return
    shrunk = shrinking._shrunk

    def only_if_compiled(program, harness, runner):
        if harness.is_compiled:  # that check learns the cause of a fault by cutting its script down
            return shrunk(program, harness, runner)
        return shrinking.Script(why_not="this test lacks the mark `scripts`")

    monkeypatch.setattr(shrinking, "_shrunk", only_if_compiled)
