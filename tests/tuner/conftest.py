import pytest

from kernelscope.worker.watching import IN_PROCESS_VARIABLE


@pytest.fixture
def in_process(monkeypatch):
    """So that a test can count a function's calls, and need not wait for workers."""
    monkeypatch.setenv(IN_PROCESS_VARIABLE, "1")
