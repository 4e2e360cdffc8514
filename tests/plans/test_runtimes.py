"""A graph gives torch's answer, or says that it has none. Each case is right on its example and wrong if unguarded."""

import os
import subprocess
import sys
from functools import partial
from importlib.metadata import version

import pytest
import torch
from torch import nn
from torch.nn import functional

import kernelscope as ks
from kernelscope.call.call import Call
from kernelscope.measure.state import thread_count
from kernelscope.optimize.late_proof import prove
from kernelscope.optimize.proofs import Proofs
from kernelscope.plans import edits, graphs, steps, writes
from kernelscope.plans.plan import Step
from kernelscope.plans.runtimes import OutsideTheProof, version_of
from planning import MODEL, network, proved, runs_the_plan

pytestmark = pytest.mark.usefixtures("no_grad")

RUNTIMES = ["onnxruntime", "openvino"]

POSITIVE, COUNTS = torch.linspace(0.1, 1, 24).view(4, 6), torch.arange(24).view(4, 6) % 4 + 1
TABLE = torch.linspace(-1, 1, 30).view(10, 3)
ATTENTION = nn.MultiheadAttention(6, 2).eval()


@pytest.fixture
def no_grad():
    with torch.no_grad():
        yield


def on(runtime, fn, varying=((),), **how):
    return graphs.on_runtime(fn, runtime=runtime, version=version(runtime), varying=varying, **how)


def scaled_through_a_view(x):
    result = x + 0
    result.view(-1).mul_((x.sum() > 100) + 1)
    return result


def added_in_place(x):
    result = x.flatten() * 2
    result += 1
    result[:3] = 0
    return result.relu_()


def written_under_a_mask(x):
    result = x + 0
    result[x[:, 0] < 0, 1] = 7
    return result


def trying_a_view(x):
    try:
        return x.view(5, -1)
    except RuntimeError:
        return x + 0


FENCED = {
    "a branch on values": (lambda x: x * 2 if x.sum() > 0 else x, POSITIVE, -POSITIVE),
    "a value read into Python": (lambda x: x * x.max().item(), POSITIVE, POSITIVE * 2),
    "a size read into Python": (lambda x: x / int(x.shape[0]), POSITIVE, POSITIVE[:3]),
    "a loop over a size": (lambda x: sum(x[i] for i in range(len(x))), POSITIVE, POSITIVE.repeat(2, 1)),
    "a branch on a size": (lambda x: x + 1 if x.size(0) < 7 else x, POSITIVE, POSITIVE.repeat(2, 1)),
    "a negative dividend": (lambda x: x // 3, COUNTS, -COUNTS),
    "a large dividend": (lambda x: torch.div(x, 3, rounding_mode="trunc"), COUNTS, COUNTS + 2**25),
    "a product of over 32 bits": (lambda x: x * 1000 * 1003, COUNTS, COUNTS * 10_000),
    "an input of over 32 bits": (lambda x: x.flip(0), COUNTS, COUNTS + 2**40),
    "bytes that wrap": (lambda x: x + 200, COUNTS.byte(), COUNTS.byte() * 50),
    "a count of pieces": (lambda x: sum(x.unbind()), POSITIVE, POSITIVE.repeat(2, 1)),
    "nearest pixels": (lambda x: functional.interpolate(x.T[None], size=10), POSITIVE, POSITIVE.repeat(9, 1)[:35]),
    "a row that is all masked": (lambda x: x.masked_fill(x < 0, -torch.inf).amax(1) < -1, POSITIVE, -POSITIVE),
    "an exponential that overflows": (lambda x: (x.exp() / x.exp().sum()).clamp(0, 1), POSITIVE, POSITIVE + 100),
    "an index out of range": (lambda x: TABLE[x], COUNTS, COUNTS + 20),
    "an index after an ellipsis": (lambda x: TABLE[None, ..., x - 2], COUNTS, COUNTS + 1),
    "a negative token": (lambda x: functional.embedding(x, TABLE), COUNTS, -COUNTS),
    "a negative index_select": (lambda x: TABLE.index_select(index=x.flatten(), dim=0), COUNTS, -COUNTS),
    "a NaN before a relu": (lambda x: x.sqrt().relu(), POSITIVE, -POSITIVE),
    "a NaN made in place": (lambda x: (x + 0).log_().clamp(-1, 1), POSITIVE + 1, -POSITIVE),
    "zero by zero": (lambda x: (x / x.sum()).relu(), POSITIVE, POSITIVE * 0),
    "a NaN in the input": (lambda x: x.relu(), POSITIVE, POSITIVE * torch.nan),
    "an empty input": (lambda x: x.amax(0), POSITIVE, POSITIVE[:0]),
}


@pytest.mark.parametrize(("fn", "example", "other"), FENCED.values(), ids=FENCED)
def test_a_graph_has_no_answer_where_it_could_be_wrong(fn, example, other):
    graph = on("openvino", fn, [[0]])
    torch.testing.assert_close(graph(example), fn(example))
    with pytest.raises(OutsideTheProof):
        graph(other)


REFUSED = {
    "ties": lambda x: x.topk(3).indices,
    "repeated indices": lambda x: torch.zeros(6, 6).index_add(0, x[:, 0].long(), x),
    "small values": torch.log1p,
    "a floored float": lambda x: x // 0.3,
    "a write through a view": scaled_through_a_view,
    "a write to the input": lambda x: x.mul_(2) + 1,
    "a size in a set": lambda x: x * 2 if x.size(0) in {8, 16} else x,
    "a branch that a trace skips": lambda x: x if torch.jit.is_tracing() or x.max() < 20 else x / 255,
    "a shift beyond the size": lambda x: x.roll(3, 0),
    "sizes that the exporter builds in": lambda x: ATTENTION(x, x, x)[0],
    "any of floats": lambda x: x.any(),
    "a range in floats": lambda x: torch.arange(0, 1, 1 / x.size(0)),
    "a floor": lambda x: (x / 7).long(),
    "a selection": lambda x: x[x > 0.5].mean(),
    "a length from values": lambda x: x[: (x[:, 0] > 0).sum()],
    "a masked write": written_under_a_mask,
    "a large constant": lambda x: (x > 0).long().masked_fill(x < 0, 2**40),
    "a product of integers": lambda x: (x > 0).long() @ COUNTS.T,
    "a caught exception": trying_a_view,
    "NumPy": lambda x: torch.tensor(x.numpy() * 2),
}


@pytest.mark.parametrize("fn", REFUSED.values(), ids=REFUSED)
def test_a_call_that_a_graph_may_compute_otherwise_gets_none(fn):
    fn(POSITIVE.clone())
    with pytest.raises(OutsideTheProof):
        on("onnxruntime", fn)(POSITIVE.clone())


@pytest.mark.parametrize("runtime", [*RUNTIMES, "torch"])
@pytest.mark.parametrize(
    "fn",
    [
        added_in_place,
        lambda x: (x * 30).sigmoid().log(),
        lambda x: x.view(x.size(0) // 2, -1) + torch.arange(x.size(0) // 2)[:, None],
    ],
    ids=["in place", "the tail of a sigmoid", "arithmetic on sizes"],
)
def test_a_graph_follows_other_values_and_sizes(runtime, fn):
    graph = on(runtime, fn, [[0]])
    for x in (POSITIVE, torch.randn(10, 6)):
        torch.testing.assert_close(graph(x), fn(x))


def test_a_plan_that_is_collected_during_a_trace_is_no_part_of_it():
    guards = [writes.Writes([nn.Parameter(torch.randn(64, 64))])]

    def twice(x):
        guards.clear()
        return 2 * x

    assert on("torch", twice)(POSITIVE).equal(2 * POSITIVE)


@pytest.mark.parametrize("threads", [1, 2])
def test_a_call_that_openvino_fails_on_never_gets_the_answer_of_the_one_before(threads):
    with thread_count(threads):
        graph = on("openvino", lambda x: x + POSITIVE, [[0]])
        graph(POSITIVE)
    for _ in range(2):
        with pytest.raises(OutsideTheProof):
            graph(POSITIVE[:3])
        x = torch.randn(4, 6)
        torch.testing.assert_close(graph(x), x + POSITIVE)


def test_openvino_keeps_float32_on_a_processor_with_bfloat16():
    model, x = nn.Linear(256, 256), torch.randn(8, 256)
    exact = x.double() @ model.weight.double().T + model.bias
    assert (on("openvino", model)(x) - exact).abs().max() < 1e-5


def step_on(runtime, function=graphs.on_runtime, **settings):
    return Step(function, runtime=runtime, version=version(runtime), **settings)


@pytest.mark.slow
def test_a_runtime_that_lowers_the_precision_unasked_fails_the_proof(monkeypatch):
    real = graphs.open_graph

    def lowered(*settings):
        run = real(*settings)
        return lambda arrays: [torch.tensor(each).bfloat16().float().numpy() for each in run(arrays)]

    model, x, step = network(), torch.randn(4, 3, 8, 8), step_on("onnxruntime", varying=[[0]])
    assert proved(model, (x,), step).details["plan"]
    monkeypatch.setattr(graphs, "open_graph", lowered)
    assert proved(model, (x,), step).details["plan"] is None


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(6, 6)

    def forward(self, x):
        return self.layer(x) if x.mean() > 0 else -self.layer(x)


@pytest.mark.slow
@pytest.mark.parametrize("runtime", RUNTIMES)
def test_a_plan_runs_in_torch_where_its_graph_does_not_hold(runtime):
    model = Branching().eval()
    result = proved(model, (POSITIVE,), step_on(runtime, varying=[[0]]))
    planned = ks.apply(result, model)
    assert not runs_the_plan(planned, -POSITIVE)  # the first call, which takes the branch that was not judged
    assert runs_the_plan(planned, POSITIVE[:3])
    assert not runs_the_plan(planned, -POSITIVE)
    pasted = {"model": model}
    exec(result.code, pasted)
    for x in (POSITIVE, -POSITIVE):
        torch.testing.assert_close(pasted["planned"](x), model(x))
    # This process now holds the runtime's threads, which a worker does not inherit.
    assert proved(model, (POSITIVE,), step_on(runtime, varying=[[0]])).details["plan"]


@pytest.mark.slow
def test_a_module_runs_on_a_runtime_inside_python_that_does_not_export():
    model = Branching().eval()
    step = step_on("onnxruntime", edits.modules_on_runtime, model=MODEL, names={"layer": [[0]]})
    planned = ks.apply(proved(model, (POSITIVE,), step), model)
    assert runs_the_plan(planned, POSITIVE)
    assert runs_the_plan(planned, -POSITIVE)


def test_a_fitted_graph_serves_its_shapes_and_leaves_the_inputs_and_earlier_answers_alone():
    graph, kept = on("openvino", lambda x: x.relu() * 2, [[0]], fitted=[[4, 6]]), []
    for x in (POSITIVE, torch.randn(7, 6), torch.randn(6, 4).T, torch.randn(7, 6)):
        kept.append((x, x.clone(), graph(x)))
    for x, before, answer in kept:
        assert torch.equal(x, before)
        torch.testing.assert_close(answer, x.relu() * 2)
    assert kept[1][0].untyped_storage().resizable()


@pytest.mark.slow
def test_a_call_that_goes_by_the_order_of_its_keywords_gets_no_graph():
    given, step = {"a": POSITIVE, "b": POSITIVE.sqrt()}, step_on("onnxruntime", varying=[[], []])
    assert prove([step], Call(lambda **parts: parts["a"] - parts["b"], (), given), None).details["plan"]
    assert not prove([step], Call(lambda **parts: torch.sub(*parts.values()), (), given), None).details["plan"]


@pytest.mark.slow
def test_aotinductor_keeps_to_its_sizes_and_raises_for_a_bad_index(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))

    def embed(ids):
        rows = functional.embedding(ids, TABLE).cumsum(1)
        return rows.sin() if ids.shape[0] < 9 else rows

    graph = graphs.on_runtime(embed, runtime="aotinductor", version=version_of("aotinductor"), varying=[[0]])
    for ids in (COUNTS, COUNTS.repeat(2, 1)):
        torch.testing.assert_close(graph(ids), embed(ids))
    for ids in (COUNTS.repeat(3, 1), COUNTS + 20):
        with pytest.raises(OutsideTheProof):
            graph(ids)
    assert not any(TABLE.numpy().tobytes() in file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())


@pytest.mark.parametrize(
    "fn",
    [lambda x: x * 2 if x.sum() > 0 else x, lambda x: x if torch.compiler.is_compiling() or x.max() < 20 else x / 255],
)
@pytest.mark.slow
def test_aotinductor_gets_no_call_that_branches_on_values(fn):
    with pytest.raises(OutsideTheProof):
        graphs.on_runtime(fn, runtime="aotinductor", version=version_of("aotinductor"), varying=[[]])(POSITIVE)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fn", "bad"),
    [
        (lambda ids: functional.embedding(ids, TABLE).sin(), 10),
        (lambda ids: TABLE.index_select(0, ids).sin(), -1),
        (lambda ids: (TABLE * 2).index_add(0, ids, torch.ones(len(ids), 3)), -1),
        (lambda ids: torch.div(ids + 7, ids, rounding_mode="trunc") + 1, 0),
    ],
)
def test_compiled_code_raises_where_torch_does_and_does_not_end_the_process(fn, bad):
    planned, ids = steps.compiled(fn), torch.randint(1, 10, (50_000,))
    torch.testing.assert_close(planned(ids), fn(ids))
    ids[-1] = bad
    for each in (fn, planned):
        with pytest.raises((IndexError, RuntimeError)):
            each(ids)


@pytest.mark.slow
def test_compiled_attention_gives_nan_where_torch_does():
    def attend(q, k, v, bias):
        return (q @ k.transpose(-1, -2) / 4.0 + bias).softmax(-1) @ v

    given = *torch.randn(3, 2, 2, 8, 16), torch.tensor([0, -torch.inf]).view(2, 1, 1, 1).repeat(1, 1, 8, 8)
    torch.testing.assert_close(steps.compiled(attend)(*given), attend(*given), equal_nan=True)


@pytest.mark.slow
def test_a_signal_is_still_handled_after_two_graphs_were_closed():
    program = """
import faulthandler, gc, signal, torch
from importlib.metadata import version
from kernelscope.plans.graphs import on_runtime
faulthandler.enable()
graphs = [on_runtime(torch.sin, runtime="openvino", version=version("openvino"), varying=[[]]) for _ in range(2)]
with torch.no_grad():
    [graph(torch.ones(3)) for graph in graphs]
while graphs:
    del graphs[0]
    gc.collect()
signal.signal(signal.SIGUSR1, lambda *_: None)
signal.raise_signal(signal.SIGUSR1)
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


@pytest.mark.slow
def test_a_graph_is_proved_at_other_sizes_although_its_worker_has_ended(monkeypatch):
    usual, model = Proofs.proof, Branching().eval()

    def in_a_new_worker(proofs, *args, **kwargs):
        proofs.runner.run(partial(os._exit, 1), confirm=False)
        return usual(proofs, *args, **kwargs)

    monkeypatch.setattr(Proofs, "proof", in_a_new_worker)
    planned = ks.apply(proved(model, (POSITIVE,), step_on("onnxruntime", varying=[[0]])), model)
    assert runs_the_plan(planned, POSITIVE[:3])
