import math

import pytest
import torch

import kernelscope as ks
from kernelscope.examples.tuner_trace import searches
from kernelscope.tuner import ChunkSizeTuner, NothingFitsError, chunk_layer
from kernelscope.tuner.bisection import candidates
from kernelscope.tuner.choices import Choices
from kernelscope.tuner.strategies import bisect
from kernelscope.tuner.survey import Survey
from support import kinds, python

pytestmark = [pytest.mark.usefixtures("in_process"), pytest.mark.filterwarnings("ignore:Size .* was not checked")]


def limited(limit, calls):
    def fn(chunk_size):
        calls.append(chunk_size)
        if chunk_size > limit:
            raise torch.OutOfMemoryError

    return fn


def expected_sizes(maximum):
    return [size for size in range(1, maximum + 1) if size == maximum or size.bit_count() == 1]


def check_search(calls, pick, sizes, limit):
    assert pick == max((size for size in sizes if size <= limit), default=None)
    assert len(calls) <= math.ceil(math.log2(len(sizes))) + 1
    for index, size in enumerate(calls):
        assert all(size > earlier if earlier <= limit else size < earlier for earlier in calls[:index])


class PaperSurvey(Survey):
    """Answers without calling anything, so that every case can be searched."""

    def __init__(self, budget, maximum, limit):
        super().__init__(None, budget, Choices(maximum))
        self.limit = limit

    def probe(self, size, purpose, reason):
        self.trace.append(size)
        self.bounds.add(size, size <= self.limit)
        if size <= self.limit:
            self.forecast.peaks[size] = size


@pytest.mark.slow
@pytest.mark.parametrize("default_budget", [None, 2**12])
def test_largest_is_right_and_frugal_for_every_maximum_and_limit(default_budget):
    for maximum in range(1, 2049):
        sizes = expected_sizes(maximum)
        assert candidates(maximum) == sizes
        # A search sees only candidates, so a limit between two of them acts as the lower.
        for limit in [0, *sizes]:
            survey = PaperSurvey(default_budget, maximum, limit)
            check_search(survey.trace, bisect(survey), sizes, limit)


@pytest.mark.parametrize("maximum", [1, 2, 3, 100, 128, 2048])
@pytest.mark.parametrize(
    "search",
    [
        lambda fn, maximum: ChunkSizeTuner().tune_chunk_size(fn, (), maximum),
        lambda fn, maximum: ks.tune_chunks(fn, (), objective="largest", max_chunk_size=maximum).chunk_size,
    ],
)
def test_both_entry_points_search_that_way(search, maximum):
    sizes = expected_sizes(maximum)
    for limit in [0, 5, *sizes]:
        calls = []
        try:
            pick = search(limited(limit, calls), maximum)
        except NothingFitsError:
            pick = None
        check_search(calls, pick, sizes, limit)


@pytest.mark.parametrize(
    ("method", "limit", "sizes", "found"),
    [
        ("OpenFold's old search", 128, [1024, 64, 256, 128, 256], ["repeated_probe"]),
        ("OpenFold's old search", 256, [1024, 64, 256, 512], []),
        ("OpenFold's fixed search", 128, [1024, 32, 128, 256], []),
        ("OpenFold's fixed search", 0, [1024, 32, 4, 2], ["untested_pick"]),
    ],
)
def test_the_recreated_searches_give_the_logs_seen_upstream(method, limit, sizes, found):
    search = searches.run_search(method, limit, 1024)
    assert [probe.size for probe in search.probes] == sizes
    assert kinds(ks.audit_search(search.probes, pick=search.pick)) == found


def test_no_size_above_a_known_row_count_is_probed():
    def fn(x, chunk_size):
        return chunk_layer(lambda x: limited(20, [])(len(x)) or x, {"x": x}, chunk_size, 1)

    tuner = ChunkSizeTuner()
    assert tuner.tune_chunk_size(fn, (torch.ones(50),), 1024) == 16
    assert max(probe.size for probe in tuner.trace[1:]) < 50
    assert tuner.tune_chunk_size(fn, (torch.ones(12),), 1024) == 12
    assert tuner.tune_chunk_size(fn, (torch.ones(0),), 1024) == 1


REAL_FAILURE = """
import resource, psutil, torch, kernelscope as ks
torch.set_num_threads(1)
def fn(x, chunk_size):
    return torch.empty(chunk_size, 2**20, dtype=torch.uint8)[0, :4].zero_() + x
def allow(mib):
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + mib * 2**20, resource.RLIM_INFINITY))
x, tuner = torch.ones(4), ks.tuner.ChunkSizeTuner()
ks.tune_chunks(fn, (x,), max_chunk_size=2)
allow(400)
result = ks.tune_chunks(fn, (x,), objective="largest")
print(result.chunk_size, "out_of_memory" in [probe.outcome for probe in result.trace])
print(tuner.tune_chunk_size(fn, (x,), 1024), tuner.trace[0].outcome)
allow(100)
with torch.no_grad():
    print(tuner.run(fn, (x,)).tolist(), tuner.tune_chunk_size(fn, (x,), 1024))
"""


@pytest.mark.slow
def test_a_real_allocator_failure_is_recovered_from(monkeypatch):
    monkeypatch.delenv("KERNELSCOPE_IN_PROCESS")
    monkeypatch.setenv("MALLOC_ARENA_MAX", "1")  # or glibc reserves 64 MiB of the allowance after a failure
    done = python(REAL_FAILURE)
    assert done.stdout.splitlines() == ["256 True", "256 out_of_memory", "[1.0, 1.0, 1.0, 1.0] 64"], done.stderr
