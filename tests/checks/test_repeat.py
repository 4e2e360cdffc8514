import ctypes
import os
import subprocess

import pytest
import torch
from torch import nn, randn
from torch.nn import functional

import kernelscope as ks
from kernelscope.measure import machine
from support import kinds, only_error

needs_cores = pytest.mark.skipif(not machine.can_run_threads_at_once(), reason="a race needs two cores")

# Each thread reads a total, lets the others run, and writes it back, so updates are lost on busy cores too.
TOTAL = """
#include <mutex>
#include <thread>
#include <vector>
extern "C" void total(const float* x, long n, volatile double* sum, int threads, bool locked) {
    std::mutex lock;
    std::vector<std::thread> pool;
    for (int t = 0; t < threads; t++) pool.emplace_back([=, &lock] {
        for (long i = t; i < n; i += threads) {
            if (locked) lock.lock();
            double before = *sum;
            if (i % 64 < threads) std::this_thread::sleep_for(std::chrono::microseconds(20));
            *sum = before + x[i];
            if (locked) lock.unlock();
        }
    });
    for (auto& thread : pool) thread.join();
}
"""


@pytest.fixture(scope="module")
def total(tmp_path_factory):
    path = tmp_path_factory.mktemp("race") / "total.so"
    subprocess.run(
        ["c++", "-xc++", "-", "-shared", "-fPIC", "-pthread", "-o", path], input=TOTAL, text=True, check=True
    )

    @torch.library.custom_op("planted::racy_total", mutates_args=())
    def op(x: torch.Tensor, locked: bool) -> torch.Tensor:
        x, result = x.float().contiguous(), ctypes.c_double()
        arguments = ctypes.c_void_p(x.data_ptr()), ctypes.c_long(x.numel()), ctypes.byref(result)
        ctypes.CDLL(str(path)).total(*arguments, torch.get_num_threads(), locked)
        return x.new_tensor(result.value)

    return op


class Total(nn.Module):
    def __init__(self, op, locked):
        super().__init__()
        self.op, self.locked = op, locked

    def forward(self, x):
        return x / self.op(x.detach(), self.locked)


@pytest.mark.slow
@needs_cores
def test_a_race_in_cpp_is_an_error_and_its_locked_twin_is_none(total):
    x = torch.randint(1, 9, (2000,)).float()
    racy, locked = (nn.Sequential(nn.ReLU(), Total(total, each), nn.Tanh()) for each in (False, True))
    finding = only_error(ks.check_repeat(racy, (x,)))
    assert (finding.kind, finding.data["module"]) == ("race", "model.1")
    assert "racy_total" in finding.data["op"]
    assert "set_num_threads(1) around it" in finding.advice
    assert "custom op" in finding.data["no_script"]
    assert ks.check_repeat(locked, (x,)).ok
    assert "race" in [each.kind for each in ks.check(racy, (x,), skip="compile").findings if each.severity == "error"]


@needs_cores
def test_a_wrong_split_among_threads_is_wrong_although_it_repeats():
    def drops_the_rest(x):
        return x[: len(x) // torch.get_num_threads() * torch.get_num_threads()].sum()

    finding = only_error(ks.check_repeat(drops_the_rest, (torch.rand(10) + 1,)))
    assert (finding.kind, finding.data["threads"]) == ("wrong", 3)


@needs_cores
def test_rounding_that_depends_on_the_count_is_a_note_with_its_size():
    result = ks.check_repeat(lambda x: x * (1 + (torch.get_num_threads() > 1) * 2**-22), (torch.full((3,), 1.5),))
    assert (result.ok, kinds(result)) == (True, ["rounding"])
    assert result.findings[0].data["difference"] == pytest.approx(2**-22, rel=0.01)


@pytest.mark.slow
@needs_cores
def test_seeded_randomness_and_state_repeat():
    result = ks.check_repeat(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout()), (randn(8, 4),))
    assert result.ok
    assert set(kinds(result)) <= {"rounding"}


@pytest.mark.slow
def test_unwritten_memory_and_entropy_are_errors_of_their_own_kinds():
    assert (
        only_error(ks.check_repeat(lambda x: x + torch.empty(4096), (randn(4096),))).data["why"] == "unwritten memory"
    )
    (finding,) = ks.check_repeat(lambda x: x + int.from_bytes(os.urandom(3)), (randn(3),)).findings
    assert (finding.kind, finding.severity) == ("unrepeatable", "error")


def test_one_core_leaves_threads_untested_and_the_other_checks_go_on(monkeypatch):
    monkeypatch.setattr(machine, "can_run_threads_at_once", lambda: False)
    alone, among = ks.check_repeat(torch.sin, (randn(3, 4),)), ks.check(torch.sin, (randn(3, 4),), skip="compile")
    assert (alone.ok, among.ok) == (False, True)
    assert all("only one core" in str(result.untested) for result in (alone, among))


class Head(nn.Linear):
    def __init__(self, drop):
        super().__init__(6, 6)
        self.drop = drop

    def forward(self, x):
        return self.drop(super().forward(x), self.training)


@pytest.mark.parametrize(
    ("forgetful", "mindful", "op"),
    [
        (lambda x, on: functional.dropout(x), lambda x, on: functional.dropout(x, training=on), "dropout"),
        (
            lambda x, on: functional.scaled_dot_product_attention(x, x, x, dropout_p=0.2),
            lambda x, on: functional.scaled_dot_product_attention(x, x, x, dropout_p=0.2 * on),
            "scaled_dot_product_attention",
        ),
    ],
)
def test_dropout_that_stays_on_in_eval_mode(forgetful, mindful, op):
    x = randn(2, 4, 6)
    finding = only_error(ks.check(Head(forgetful).eval(), (x,), only="repeat"))
    assert (finding.kind, finding.data["op"], finding.data["as_given"]) == ("dropout_in_eval", op, True)
    assert ks.check(Head(mindful).eval(), (x,), only="repeat").ok
    assert ks.check(Head(forgetful).train(), (x,), only="repeat").ok


def test_sampling_in_eval_mode_is_no_dropout():
    assert ks.check(Head(lambda x, on: x + torch.randn_like(x)).eval(), (randn(2, 6),), only="repeat").ok


@pytest.mark.slow
def test_a_weight_that_turns_nan_is_traced_to_the_first_infinite_gradient():
    layer = torch.nn.Linear(4, 4)
    optimizer = torch.optim.SGD(layer.parameters(), 0.1)

    def step(x):
        optimizer.zero_grad()
        (layer(x) * (torch.arange(3) < 2)[:, None]).pow(2).sum(-1).sqrt().mean().backward()
        optimizer.step()

    assert ks.check_repeat(step, (torch.randn(3, 4),)).findings[0].data["op"] == "sqrt"
