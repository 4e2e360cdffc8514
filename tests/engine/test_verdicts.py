"""The rules of docs/verdicts.md, each with a fault that a laxer rule would pass or a call that it would blame."""

import functools
import gc
import time
import weakref

import numpy
import pytest
import torch
from torch import nn, randn

import kernelscope as ks
from kernelscope.call.call import Call
from kernelscope.call.subject import Subject
from kernelscope.engine.observe import observe
from kernelscope.engine.variant import Variant
from kernelscope.worker.processes import isolate
from support import alarms, errors, kinds, scrambles


def layouts(fn, *args, **options):
    return ks.check_layouts(fn, args, timing=False, **options)


@pytest.mark.slow
@pytest.mark.parametrize("beside", [lambda x: 1e6, lambda x: time.time(), lambda x: (x * 1e3).square().sum()])
def test_one_value_does_not_hide_an_error_in_another(beside):
    assert errors(layouts(lambda x: (scrambles(x).softmax(-1), beside(x)), randn(4, 6)))
    assert layouts(lambda x: (x.softmax(-1), beside(x)), randn(4, 6)).ok


@pytest.mark.slow
def test_large_elements_do_not_hide_an_error_in_the_small_ones_of_one_tensor():
    assert errors(layouts(lambda x: torch.cat([scrambles(x).flatten() * 1e-3, x.exp().flatten() * 1e7]), randn(4, 6)))


@pytest.mark.slow
def test_a_gradient_that_should_be_zero_is_no_error_and_hides_none():
    def network(op):
        linear = nn.Linear(32, 32)
        return lambda x: linear(op(x)).softmax(0)  # which takes the bias out again

    assert layouts(network(torch.clone), randn(16, 32)).findings == []
    assert errors(layouts(network(scrambles), randn(16, 32)))


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "factor"), [(torch.bfloat16, 1.5), (torch.float16, 1.2), (torch.float32, 1.2)])
def test_a_kernel_that_is_wrong_in_one_precision_only(dtype, factor):
    def scaled(x):
        return x * (factor if x.dtype == dtype and not x.is_contiguous() else 1)

    assert errors(layouts(scaled, randn(4, 6).to(dtype)))


@pytest.mark.slow
def test_an_error_of_a_few_percent_where_float64_is_rejected():
    def row_sums(x):
        if x.dtype != torch.float32:
            raise TypeError("float32 only")
        return scrambles(x).sum(1)

    assert errors(layouts(row_sums, torch.rand(16, 4096)))


@pytest.mark.slow
def test_an_error_of_one_part_in_ten_thousand():
    assert errors(
        layouts(lambda x: nn.functional.layer_norm(x, (6,), eps=1e-5 if x.is_contiguous() else 2e-4), randn(4, 6))
    )


def test_an_image_may_be_one_level_off_in_places_and_a_map_of_classes_may_not():
    def off_in(columns, x):
        return (torch.arange(16) < columns) & (not x.is_contiguous())

    image = torch.randint(255, (16, 16), dtype=torch.uint8)
    assert layouts(lambda x: x + off_in(3, x), image).ok
    assert errors(layouts(lambda x: x + off_in(3, x), image % 3))
    assert errors(layouts(lambda x: x + off_in(16, x), image))
    assert errors(layouts(lambda x: x.argmax(0).byte() + off_in(3, x), randn(40, 16)))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.uint16, torch.complex64, torch.bool])
def test_outputs_of_every_dtype_are_judged(dtype):
    assert layouts(lambda x: (x * 9).abs().floor().to(dtype), randn(4, 6)).ok
    assert errors(layouts(lambda x: (scrambles(x).relu() * 9).floor().to(dtype), randn(4, 6)))


@pytest.mark.slow
def test_it_says_when_the_contiguous_run_is_the_wrong_one():
    def fast_path(x):
        return x * (3 if x.is_contiguous() and x.dtype == torch.float32 else 2)

    (finding,) = errors(layouts(fast_path, randn(4, 6)))
    assert (finding.data["as_given"], finding.data["layout"]) == (True, "transposed")
    assert finding.data["baseline_error"] == pytest.approx(finding.data["error"], rel=1e-4)
    assert "contiguous_format" not in finding.advice


@pytest.mark.slow
def test_a_gradient_that_one_layout_loses():
    (finding,) = errors(layouts(lambda x: (x if x.is_contiguous() else x.detach()) * 2, randn(4, 6)))
    assert "x.grad" in finding.summary


class Careless(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 2)
    backward = staticmethod(lambda ctx, gradient: scrambles(gradient) * 2)


@pytest.mark.slow
def test_a_wrong_gradient_is_not_dropped_for_a_wrong_output_beside_it():
    found = errors(layouts(lambda a, b: (scrambles(a).detach(), Careless.apply(b)), randn(3, 4), randn(3, 4)))
    assert sorted(finding.cause for finding in found) == ["layouts:wrong:Careless", "layouts:wrong:permute"]


@pytest.mark.slow
def test_a_cause_does_not_depend_on_the_name_or_the_line():
    first = layouts(lambda x: Careless.apply(x), randn(3, 4), name="first")
    second = layouts(lambda y: Careless.apply(y.sin()), randn(5, 2), name="second")
    assert [finding.cause for finding in first.findings] == [finding.cause for finding in second.findings]


@pytest.mark.slow
def test_an_exception_on_one_tensor_does_not_hide_a_wrong_value_in_another():
    weights = nn.ParameterList(randn(3, 4) for _ in range(12))
    found = errors(layouts(lambda: weights[2].view(-1) + scrambles(weights[9]).flatten() + sum(weights).flatten()))
    assert sorted(finding.data["names"] for finding in found) == ["weights.2", "weights.9"]


@pytest.mark.slow
def test_a_fault_as_given_comes_first_and_its_remedy_names_the_tensor_that_matters():
    def two_faults(flat, careless, innocent):
        return flat.view(-1) + scrambles(careless).flatten() + innocent.flatten()

    result = layouts(two_faults, randn(3, 4), randn(4, 3).T, randn(4, 3).T)
    assert [(f.kind, f.data["as_given"]) for f in result.findings] == [("wrong", True), ("raises", False)]
    assert result.findings[0].data["make_contiguous"] == ["careless"]


@pytest.mark.slow
def test_a_remedy_that_would_leave_the_fault_is_not_offered():
    result = layouts(lambda a, b: scrambles(a + b), randn(4, 3).T, randn(4, 3).T)
    shown = result.findings[0].data["make_contiguous"]
    a, b = (randn(3, 4) if name in shown else randn(4, 3).T for name in "ab")
    assert torch.equal(scrambles(a + b), a + b)


@pytest.mark.slow
def test_a_large_call_is_cut_down_and_its_fault_is_still_found():
    model = nn.Sequential(nn.Linear(512, 512), nn.Tanh())
    result = layouts(lambda x: model(scrambles(x)).square().sum(-1), randn(16_000, 512))
    assert errors(result)[0].data["cut_to"] < 2000


def test_a_reference_that_runs_out_of_memory_is_no_pass():
    def hungry(x):
        return torch.empty(2**60 if x.requires_grad else 1).zero_() + x

    result = layouts(hungry, randn(3, 4))
    assert (result.ok, result.findings) == (False, [])
    assert "memory" in result.headline


def test_a_backward_pass_that_fails_where_the_user_needs_it_is_no_pass():
    class Broken(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 2)

    assert not layouts(Broken.apply, randn(3, 4, requires_grad=True)).ok
    assert layouts(Broken.apply, randn(3, 4)).ok


@pytest.mark.slow
def test_a_slow_import_is_no_hang(tmp_path, monkeypatch):
    monkeypatch.setattr("kernelscope.worker.runner.PATIENCE_SECONDS", 0.1)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "slow_to_import.py").write_text("import time; time.sleep(3)")

    def lazy(x):
        if not x.is_contiguous():
            import slow_to_import  # noqa: F401
        return x + 1

    result = layouts(lazy, torch.arange(5))
    assert (result.ok, result.untested) == (True, [])


@pytest.mark.slow
def test_a_compiled_function_is_judged_against_eager_in_every_layout():
    def careless_back_end(graph, inputs):
        return lambda *args: graph(*(scrambles(arg) if torch.is_tensor(arg) else arg for arg in args))

    assert layouts(torch.compile(lambda x: x.sin(), backend="eager"), randn(3, 4)).ok
    result = layouts(torch.compile(functools.partial(torch.mul, other=2), backend=careless_back_end), randn(3, 4))
    assert kinds(result) == ["wrong"]
    assert result.findings[0].data["baseline_error"] < 1e-6


def test_nan_in_the_output_as_given_is_named_with_its_op():
    mask = torch.tensor([[1.0, 1, 0], [0, 0, 0]])
    result = layouts(lambda hidden: (hidden * mask).sum(1) / mask.sum(1), randn(2, 3))
    assert [(each.kind, each.severity, each.data["op"]) for each in result.findings] == [("nan", "warning", "div")]
    assert [item.code for item in result.untested] == ["NaN"]


def test_nan_that_the_call_was_given_or_asks_for_is_no_finding():
    x = torch.tensor([[1.0, 2, 3], [4, -5, 6]])
    assert layouts(lambda x: x.masked_fill(x < 0, torch.nan), x).findings == []
    assert layouts(lambda x: x * 2, x.log()).findings == []


@pytest.mark.parametrize("layer", [nn.Identity(), nn.BatchNorm1d(3)], ids=["alone", "beside a buffer"])
def test_zeros_are_no_pass_although_their_gradient_is_not_zero(layer):
    head = nn.Linear(3, 2, bias=False)
    nn.init.zeros_(head.weight)
    result = ks.check(lambda x: (head(layer(x)), len(x)), (randn(4, 3),), skip="layouts, batch, precision")
    assert (result.ok, result.untested[0].code) == (False, "no values")


@pytest.mark.slow
def test_a_16_bit_op_excuses_only_what_it_goes_into():
    def two_heads(x):
        return x.bfloat16().sin(), x * (1.02 if x.dtype == torch.float32 and not x.is_contiguous() else 1)

    finding = layouts(two_heads, randn(6, 4).T).findings[0]
    assert (finding.severity, finding.data["where"], finding.data["as_given"]) == ("error", "output[1]", True)


@pytest.mark.slow
def test_a_nan_under_jitter_excuses_no_finite_error():
    def on_the_edge(x, edge):
        return scrambles(x) + (edge[0] - edge[1]).sqrt().sum()

    edge = torch.tensor([[0.3, 0.7], [0.3, 0.7]])
    assert errors(layouts(lambda x: on_the_edge(x, edge + 0 * x[:2, :2].detach()), randn(4, 6)))
    assert errors(layouts(lambda x, a: on_the_edge(x, torch.stack([a[0], edge[1]])), randn(4, 6), edge))


@pytest.mark.slow
def test_a_gradient_that_differs_as_widely_as_rounding_moves_it_is_no_pass_without_float64():
    class Chaotic(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            assert x.dtype == torch.float32
            ctx.save_for_backward(x)
            return x * 2

        @staticmethod
        def backward(ctx, gradient):
            (x,) = ctx.saved_tensors
            return gradient * (x * (1e7 if x.is_contiguous() else 2e7)).cos()

    assert not layouts(Chaotic.apply, randn(4, 6)).ok


@pytest.mark.slow
@pytest.mark.parametrize(("large", "small"), [(1e3, 0.1), (1e4, 1e-3)])
def test_small_elements_are_judged_although_the_large_ones_reach_down_to_them(large, small):
    assert errors(layouts(lambda x: torch.cat([x * large, (scrambles(x) * small).float()], 1), randn(16, 24)))


class Meter:
    def __init__(self, keep):
        self.keep, self.scale, self.total, self.history, self.array = keep, torch.ones(()), 0.0, [], numpy.zeros(4)

    def update(self, x):
        row = scrambles(x)[0].detach()
        if self.keep == "total":
            self.total += row.sum().item()
        elif self.keep == "history":
            self.history.append(row + 0)
        else:
            self.array[:] = row.numpy()
        return x * 2


@pytest.mark.slow
@pytest.mark.parametrize("keep", ["total", "history", "array"])
def test_what_a_call_keeps_in_python_is_judged(keep):
    meter, x = Meter(keep), randn(3, 4)
    (finding,) = errors(layouts(meter.update, x))
    assert f"self.{keep}" in finding.summary
    with pytest.raises(AssertionError):
        exec(finding.repro, {"fn": meter.update, "args": (x,), "kwargs": {}})
    assert (meter.total, meter.history) == (0, [])


def test_a_fault_without_a_known_op_does_not_borrow_another_faults():
    def step(average, x):
        average.reshape(-1).mul_(0.5)  # on a copy, unless it is contiguous
        return scrambles(x)

    found = errors(layouts(torch.no_grad()(step), randn(3, 4), randn(3, 4)))
    assert sorted((f.data["names"], f.data.get("op")) for f in found) == [("average", None), ("x", "permute")]


def test_a_runs_values_are_freed_without_waiting_for_the_collector():
    def probe():
        gc.disable()
        seen = observe(Subject.of(Call(torch.exp, (randn(3),), {})), Variant())
        (value,) = map(weakref.ref, seen.values.values())
        del seen
        return value() is None

    assert isolate(probe, timeout=60).value


def through_numpy(x):
    """As a Triton kernel does, it fills new memory where torch sees no op, and takes its input to be contiguous."""
    out = x.new_empty(x.shape)
    source, target = x.detach().numpy(), out.numpy()
    target[...] = source.ravel("K").reshape(source.shape) if 0 not in x.stride() else source
    return out


@pytest.mark.slow
def test_a_kernel_that_torch_does_not_see_is_blamed_and_not_the_allocation_before_it():
    (finding,) = errors(layouts(lambda x: through_numpy(x.tanh()).exp(), randn(4, 6)))
    line = f"test_verdicts.py:{through_numpy.__code__.co_firstlineno + 3}"
    assert (finding.data["op"], finding.data["source"]) == ("a kernel outside torch", line)
    assert finding.data["also_known_as"] == "layouts:wrong:new_empty"


@pytest.mark.slow
def test_where_no_op_can_be_seen_the_module_is_named():
    class Careless(nn.Module):
        def forward(self, x):
            return x.as_strided([4, 6], [6, 1]) * 2

    model = nn.Sequential(nn.Tanh(), torch.jit.script(Careless()), nn.Tanh())
    with torch.no_grad():
        assert ks.check(model, (randn(6, 4).T,), only="layouts").findings[0].data["module"] == "model.1"


def suppress_overlaps(boxes, scores):
    order, kept = scores.argsort(descending=True), []
    while len(order):
        kept.append(order[0])
        best, rest = boxes[order[0]], boxes[order[1:]]
        inner = (rest[:, 2:].minimum(best[2:]) - rest[:, :2].maximum(best[:2])).clamp(min=0).prod(1)
        outer = (rest[:, 2:] - rest[:, :2]).prod(1) + (best[2:] - best[:2]).prod() - inner
        order = order[1:][inner / outer <= 0.3]
    return boxes[torch.stack(kept)], scores[torch.stack(kept)]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(5))
def test_a_healthy_suppression_of_boxes_has_no_wrong_answer(seed):
    torch.manual_seed(seed)
    corners = 10 * torch.rand(12, 2)
    result = ks.check(suppress_overlaps, (torch.cat([corners, corners + 2 + 4 * torch.rand(12, 2)], 1), torch.rand(12)))
    assert (result.ok, alarms(result)) == (True, []), result
