import ctypes
import os
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import pytest
import torch

from kernelscope.measure import machine, state, threadpool
from kernelscope.measure.heap import has_glibc
from support import python

GIB = 2**30


@pytest.fixture
def container(tmp_path, monkeypatch):
    def make(groups, files):
        for name, text in {"own": groups, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    monkeypatch.setattr(machine, "CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(16), raising=False)
    return make


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 16),
        ("0::/a/b", {"a/b/cpu.max": "800000 100000", "a/cpu.max": "350000 100000"}, 3),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("3:cpu,cpuacct:/host/path", {"cpu/cpu.cfs_quota_us": 400000, "cpu/cpu.cfs_period_us": 100000}, 4),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, 16),
    ],
)
def test_cores_respect_affinity_and_quota(container, groups, files, cores):
    container(groups, files)
    assert machine.usable_cores() == cores


@pytest.mark.parametrize(("affinity", "quota", "can_race"), [(16, 150000, True), (2, 50000, True), (1, "max", False)])
def test_affinity_and_not_a_quota_decides_whether_threads_can_race(container, monkeypatch, affinity, quota, can_race):
    container("0::/", {"cpu.max": f"{quota} 100000"})
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(affinity))
    assert (machine.usable_cores(), machine.can_run_threads_at_once()) == (1, can_race)


def test_free_memory_respects_a_containers_limit_and_counts_its_file_cache(container):
    container("0::/", {"memory.max": GIB, "memory.current": GIB - 1000, "memory.stat": "anon 5\ninactive_file 200"})
    assert machine.free_memory() == 1200


def test_facts_name_no_path():
    assert "/" not in repr(machine.facts()).replace(machine.cpu_name(), "")


@pytest.mark.skipif(not has_glibc(), reason="about glibc and libgomp")
class TestUnderGlibc:
    def test_a_parallel_region_is_seen(self):
        small, large = torch.ones(32_000), torch.ones(33_000)  # either side of torch's grain
        assert threadpool.wakes_workers(small.neg) is False
        assert threadpool.wakes_workers(large.neg) is True

    @pytest.mark.slow
    def test_a_block_over_32_mib_takes_fresh_pages_even_beside_holes(self):
        # In a new interpreter: one that has had an allocation fail uses another arena, where 31 MiB faults too.
        done = python("""
import torch
from kernelscope.measure import heap
with heap.settled_heap():
    blocks = [torch.ones(2**22) for _ in range(8)]
    del blocks[:-1]
    print([heap.takes_fresh_pages(lambda: torch.ones(n * 2**18)) for n in (31, 33)])
""")
        assert done.stdout == "[False, True]\n", done.stderr


@pytest.mark.parametrize("direct", [False, True])
def test_threads_are_switched_and_restored_in_either_way(monkeypatch, direct):
    if direct:
        setter = ctypes.CDLL(torch._C.__file__).omp_set_num_threads
        monkeypatch.setattr(state, "_direct_setters", cache(lambda: [setter]))
    with state.thread_count(2):
        for threads in (1, 3, 2):
            state.switch_threads(threads)
            assert torch.get_num_threads() == threads
    assert ThreadPoolExecutor(1).submit(torch.get_num_threads).result() == 2
