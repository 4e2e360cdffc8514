import functools
import math
import pickle
import random
from pathlib import Path
from types import SimpleNamespace

import numpy
import pytest
import torch

import kernelscope as ks
from kernelscope.tuner import NothingFitsError, chunk_layer
from support import ROOT, FakeClock, kinds

pytestmark = pytest.mark.usefixtures("in_process")

KIB = 2**10
ROWS = 1000


class Workload:
    """Holds `memory(rows)` KiB for each chunk, and is fastest at `best` rows on a fake clock."""

    def __init__(self, chunked, best=32, memory=lambda rows: 10 * rows):
        self.chunked, self.best, self.memory, self.clock = chunked, best, memory, FakeClock()
        self.rows_run, self.largest = 0, 0

    def layer(self, x):
        self.rows_run, self.largest = self.rows_run + len(x), max(self.largest, len(x))
        scratch = torch.empty(self.memory(len(x)) * KIB, dtype=torch.uint8)
        self.clock.now += 1e-3 * len(x) * (1 + 0.25 * abs(math.log2(len(x) / self.best)))
        return x + scratch.dim()

    def __call__(self, x, chunk_size):
        if self.chunked:
            return chunk_layer(self.layer, {"x": x}, chunk_size, 1)
        return torch.cat([self.layer(part) for part in x.split(chunk_size)])

    def tune(self, width=1, **options):
        return ks.tune_chunks(self, (torch.rand(ROWS, width),), clock=self.clock, **options)


both_kinds = pytest.mark.parametrize("chunked", [True, False], ids=["chunk_layer", "opaque"])


@both_kinds
@pytest.mark.parametrize("best", [1, 4, 32, 128, 512, ROWS])
def test_the_fastest_size_is_found_within_the_calls_allowed(chunked, best):
    workload = Workload(chunked, best)
    result = workload.tune()
    assert result.chunk_size in ([best] if best < ROWS or chunked else [1024])
    assert result.details["tied"] == [result.chunk_size] * 2
    assert result.details["full_calls"] == sum(probe.full for probe in result.trace) <= (4 if chunked else 12)
    assert workload.rows_run <= (8 if chunked else 13) * ROWS
    assert result.ok
    assert not ks.audit_search(result).findings


@pytest.mark.slow
@both_kinds
@pytest.mark.parametrize("objective", ["fastest", "largest"])
@pytest.mark.parametrize(("kib", "size"), [(35, 2), (65, 4), (150, 8), (500, 32), (3000, 256)])
def test_no_probe_exceeds_the_budget(chunked, objective, kib, size):
    workload = Workload(chunked, best=512)
    result = workload.tune(budget=f"{kib}KiB", objective=objective)
    assert result.chunk_size == workload.largest == size
    assert max(probe.peak_bytes for probe in result.trace) <= kib * KIB
    assert not ks.audit_search(result).findings


@both_kinds
def test_quadratic_growth_is_foreseen(chunked):
    workload = Workload(chunked, memory=lambda rows: rows * rows)
    assert workload.tune(budget="14MiB", objective="largest").chunk_size == workload.largest == 64


def test_growth_that_a_final_cat_hides_is_foreseen():
    # The output is 1,000 KiB and is held twice at the end. Size 128 needs about 2,400 KiB, and 256 about 3,600.
    workload = Workload(False)
    assert workload.tune(width=256, budget="3300KiB", objective="largest").chunk_size == workload.largest == 128


@both_kinds
@pytest.mark.parametrize("objective", ["fastest", "largest"])
def test_a_jump_in_memory_that_nothing_predicts_is_caught_by_measurement(chunked, objective):
    workload = Workload(chunked, best=512, memory=lambda rows: rows + 5000 * (rows > 100))
    result = workload.tune(budget="2MiB", objective=objective)
    assert result.chunk_size == 64
    assert any(probe.size == 64 and probe.full and probe.fitted for probe in result.trace)


def test_the_default_budget_comes_from_free_memory(monkeypatch):
    monkeypatch.setattr("kernelscope.measure.machine.free_memory", lambda: 1400 * KIB)
    workload = Workload(False)
    assert workload.tune(objective="largest").chunk_size == workload.largest == 64


@both_kinds
def test_when_nothing_fits_the_least_need_is_named(chunked):
    with pytest.raises(NothingFitsError, match=r"fits in 1 MiB: size 1 already needs (at least )?2 MiB") as caught:
        Workload(chunked, memory=lambda rows: 2044 * rows + 2).tune(budget="1MiB")
    assert [(probe.size, probe.outcome) for probe in caught.value.trace] == [(1, "over_budget")]
    assert not caught.value.result.ok
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


@pytest.mark.parametrize("error", [RuntimeError("shapes cannot be multiplied"), KeyboardInterrupt()])
def test_any_other_error_reaches_the_user_with_the_trace(error):
    def fn(chunk_size):
        torch.set_grad_enabled(False)
        if chunk_size > 1:
            raise error

    with pytest.raises(type(error)) as caught:
        ks.tune_chunks(fn, ())
    error = caught.value
    assert "raise error" in error.__notes__[0]
    assert f"chunk_size={error.trace[-1].size}." in error.__notes__[1]
    assert [probe.outcome for probe in error.trace] == ["fits", "error"]
    assert torch.is_grad_enabled()
    assert not torch.autograd._profiler_enabled()


def test_a_function_that_checks_its_own_output_is_tuned_on_full_calls():
    def fn(x, chunk_size):
        output = chunk_layer(lambda x: x + 1, {"x": x}, chunk_size, 1)
        assert torch.equal(output, x + 1)
        return output

    assert ks.tune_chunks(fn, (torch.rand(64),), budget="1MiB", objective="largest").chunk_size == 1024


def test_probes_leave_arguments_modules_and_generators_untouched():
    norm, generator, x = torch.nn.BatchNorm1d(3), torch.Generator(), torch.rand(8, 3)

    def fn(x, *, extra, chunk_size):
        extra["y"].data.add_(random.random())
        norm(x.mul_(2) + torch.rand(1) + torch.rand(1, generator=generator)).sum().backward()
        return x

    def state():
        return [x, y, *norm.buffers(), torch.get_rng_state(), generator.get_state()]

    y = torch.ones(2)
    before, python_state = [tensor.clone() for tensor in state()], random.getstate()
    result = ks.tune_chunks(fn, (x,), {"extra": {"y": y}}, max_chunk_size=8)
    assert all(map(torch.equal, state(), before))
    assert (random.getstate(), norm.weight.grad, x._version) == (python_state, None, 0)
    assert result.chunk_size in (1, 2, 4, 8)


def test_probes_leave_arrays_and_the_tensors_of_objects_untouched():
    def fn(array, batch, chunk_size):
        array += 1
        return batch.x.mul_(2)

    array, batch = numpy.zeros(3), SimpleNamespace(x=torch.ones(3))
    assert ks.tune_chunks(fn, (array, batch), max_chunk_size=4).untested == []
    assert (array.tolist(), batch.x.tolist()) == ([0, 0, 0], [1, 1, 1])


def test_tuning_a_training_step_trains_nothing():
    class Trainer:
        def __init__(self):
            self.model = torch.nn.Linear(3, 1)
            self.optimizer = torch.optim.Adam(self.model.parameters())

        def step(self, x, chunk_size):
            for part in x.split(chunk_size):
                self.model(part).sum().backward()
            self.optimizer.step()

        def state(self):
            return [*self.model.parameters(), *self.optimizer.state[self.model.weight].values()]

    trainer, x = Trainer(), torch.rand(8, 3)
    trainer.step(x, 8)
    before = [tensor.clone() for tensor in trainer.state()]
    ks.tune_chunks(trainer.step, (x,), max_chunk_size=8)
    torch.testing.assert_close(trainer.state(), before, rtol=0, atol=0)


def test_a_sum_that_cancels_is_not_called_wrong():
    x = torch.randn(700, 64, generator=torch.Generator().manual_seed(0))
    result = ks.tune_chunks(
        lambda x, chunk_size: sum(part.sum() for part in x.split(chunk_size)), (torch.cat([x, -x.flip(0)]),)
    )
    assert (result.findings, result.ok) == ([], True)


def centred_in_place(x, chunk_size):
    for part in x.split(chunk_size):
        part.sub_(part.mean(0))


def in_chunks(layer):
    return lambda x, chunk_size: torch.cat([layer(part) for part in x.split(chunk_size)])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fn", "found", "reason"),
    [
        (in_chunks(lambda x: x.softmax(1)), [], None),
        (lambda x, chunk_size: sum(part.square().sum() for part in x.split(chunk_size)), [], None),
        (in_chunks(lambda x: x - x.mean(0)), ["wrong"], None),
        (lambda x, chunk_size: x[: len(x) // chunk_size * chunk_size], ["wrong"], None),
        (lambda x, chunk_size: x * (1 + 0.005 * (chunk_size > 8)), ["wrong"], None),
        (in_chunks(torch.zeros_like), [], "nothing but zeros"),
        (in_chunks(lambda x: x * random.SystemRandom().random()), [], "two runs"),
        (lambda x, chunk_size: [part * 2 for part in x.split(chunk_size)], [], "number of outputs"),
        (in_chunks(lambda x: x * torch.rand(())), [], "random numbers"),
        (lambda x, chunk_size: None, [], "no tensor"),
    ],
)
def test_outputs_of_two_sizes_are_compared(fn, found, reason):
    result = ks.tune_chunks(fn, (torch.randn(50, 3001),), objective="largest", max_chunk_size=32)
    assert kinds(result) == found
    assert [reason in item.reason for item in result.untested] == [True] * bool(reason)
    assert bool(result.details["why_not_judged"]) == ("Warning" in result.summary) == bool(reason)
    assert result.chunk_size == (None if found else 32)
    for finding in result.findings:
        with pytest.raises(AssertionError):
            exec(finding.repro, {"fn": fn, "args": (torch.randn(50, 3),), "kwargs": {}})


@pytest.mark.parametrize(
    "fn", [centred_in_place, lambda x, chunk_size: SimpleNamespace(y=in_chunks(lambda x: x - x.mean(0))(x, chunk_size))]
)
def test_an_output_in_an_argument_or_an_object_is_compared_too(fn):
    result = ks.tune_chunks(fn, (torch.randn(50, 3),), max_chunk_size=32)
    assert kinds(result) == ["wrong"]
    assert (result.findings[0].repro is None) == (fn is centred_in_place)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda fn: ks.tune_chunks(fn, torch.ones(2)), "needs a comma"),
        (lambda fn: ks.tune_chunks(lambda x: x, (1,)), "takes no chunk_size"),
        (lambda fn: ks.tune_chunks(torch.nn.ReLU(), (1,)), "ReLU takes no chunk_size"),
        (lambda fn: ks.tune_chunks(fn, (), {"chunk_size": 4}), "kwargs holds chunk_size"),
        (lambda fn: ks.tune_chunks(fn, (), budget="1,5 GB"), "such as 300MiB"),
        (lambda fn: ks.tune_chunks(fn, (), budget=0), "such as 300MiB"),
        (lambda fn: ks.tune_chunks(fn, (), objective="fast"), "Did you mean 'fastest'"),
        (lambda fn: ks.tune_chunks(fn, (), max_chunk_size=0), "whole numbers from 1"),
        (lambda fn: ks.tune_chunks(fn, (torch.ones(1, device="meta"),)), "on CPU and CUDA"),
    ],
)
def test_a_wrong_call_names_its_cause(call, cause):
    with pytest.raises(ks.KernelscopeError, match=cause):
        call(lambda *args, chunk_size: pytest.fail("it was called"))


def test_a_result_saves_loads_and_draws():
    result = Workload(True).tune(budget="1MiB")
    result.save("r.json")
    assert ks.load("r.json") == result
    assert len(result.table) == len(result.trace)
    assert result.plot()._repr_png_().startswith(b"\x89PNG")


@pytest.mark.parametrize("name", ["tune_chunks", "audit_search"])
def test_a_search_saved_by_the_first_release_opens(name):
    result = ks.load(Path(ROOT, "tests/results/saved", f"{name}.json"))
    assert any(probe.size == result.chunk_size and probe.fitted for probe in result.trace)


@pytest.mark.slow
def test_a_gradient_that_depends_on_the_chunk_size_is_an_error():
    def step(weigh):
        def chunked(x, weight, chunk_size):
            for part in x.split(chunk_size):
                ((part @ weight).square().mean() * weigh(len(part) / len(x))).backward()

        return ks.tune_chunks(chunked, (torch.randn(64, 4), torch.randn(4, 2, requires_grad=True)), budget="1MiB")

    assert "weight.grad is off" in step(lambda share: 1).findings[0].summary
    assert step(lambda share: share).findings == []


def test_indices_that_forget_their_chunk_are_wrong_and_ties_are_not():
    def best_rows(x, chunk_size):
        return torch.cat([part.argmax(1) + torch.arange(len(part)) for part in x.split(chunk_size)])

    def any_maximum(x, chunk_size):
        return x.argmax(1) if chunk_size > 2 else x.shape[1] - 1 - x.flip(1).argmax(1)

    assert kinds(ks.tune_chunks(best_rows, (torch.randn(64, 8),), max_chunk_size=16)) == ["wrong"]
    assert kinds(ks.tune_chunks(any_maximum, (torch.randint(2, (64, 8)),), max_chunk_size=16)) == []


def test_a_chunk_size_without_effect_is_said_to_be_so():
    x, options = torch.randn(64, 8), {"budget": "1MiB", "objective": "largest"}
    with pytest.raises(ks.KernelscopeError, match="no effect"):
        ks.tune_chunks(lambda x, **options: x @ x.T, (x,), **options)
    assert "no effect" in ks.tune_chunks(lambda x, chunk_size: x @ x.T, (x,), **options).summary
    assert "no effect" not in ks.tune_chunks(lambda x, **k: in_chunks(torch.exp)(x, **k), (x,), **options).summary


def test_a_workspace_from_the_first_use_is_no_part_of_any_peak():
    @functools.cache
    def workspace():
        return torch.empty(2**25, dtype=torch.uint8)

    def row_sums(x, chunk_size):
        workspace()
        return torch.cat([(part @ x.T).sum(1) for part in x.split(chunk_size)])

    result = ks.tune_chunks(row_sums, (torch.rand(1024, 8),), budget="300KiB", objective="largest")
    assert result.chunk_size == 64  # a row's product takes 4 KiB
    assert result.trace[0].reason == "a warm-up: it kept 32 MiB for later calls"
