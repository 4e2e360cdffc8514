import os
import signal

import pytest
import torch
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory, worker_id):
    """Kernels are built anew for each run of the tests, and the user's calibrations are left alone."""
    own = tmp_path_factory.getbasetemp()
    os.environ["KERNELSCOPE_CACHE"] = str((own if worker_id == "master" else own.parent) / "a {cache} é")


@pytest.fixture(autouse=True)
def _same_start(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    torch.set_num_threads(2)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell starts its background jobs deaf to Ctrl-C
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # and nohup makes them deaf to this
