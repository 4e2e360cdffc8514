"""Models whose time on a fake clock depends on what the changes change."""

import copy
import functools
import sys
import time

import pytest
import torch
import transformers
from torch import nn, randn
from torch.nn import functional

import kernelscope as ks
from kernelscope.call.call import Call
from kernelscope.engine.examination import allowance_of, examine
from kernelscope.measure import race
from kernelscope.measure.heap import has_glibc
from kernelscope.measure.statistics import Ratio
from kernelscope.optimize.speed_up import catalogue, runtimes
from kernelscope.optimize.speed_up.speed_up import try_changes
from kernelscope.optimize.trials import Trials
from kernelscope.profile.layouts.trace import traced
from planning import runs_the_plan
from support import fake_machine, kinds, pasted


@pytest.fixture
def clock(monkeypatch):
    """Nothing is compiled, unless a test asks for `compiling`."""
    monkeypatch.setattr(catalogue, "MIN_COMPILED_SECONDS", float("inf"))
    return fake_machine(monkeypatch)


@pytest.fixture
def compiling(clock, monkeypatch):
    monkeypatch.setattr(catalogue, "MIN_COMPILED_SECONDS", 0)


def rows_of(result):
    return {row["change"]: row for row in result.rows}


def both_forms(result, fn, **names):
    result.save("plan.json")
    return ks.apply(ks.load("plan.json"), fn), pasted(result, **names or {"model": fn})


class Convolution(nn.Conv2d):
    """Twice as fast with input and weight both channels_last, and slower with only one."""

    def __init__(self, clock, error=0):
        super().__init__(4, 4, 3)
        self.spend, self.error = clock.spend, error

    def forward(self, x):
        converted = (not x.is_contiguous()) + (not self.weight.is_contiguous())
        self.spend((2e-3, 2.5e-3, 1e-3)[converted])
        return super().forward(x) + self.error * converted


@torch.no_grad()
def test_changes_that_pay_only_together_make_the_plan_and_every_form_of_it_runs(clock):
    model, x = Convolution(clock), randn(2, 4, 8, 8)
    result = ks.speed_up(model, (x,))
    best, rows = result.rows[0], rows_of(result)
    assert [name for name, row in rows.items() if row["recommended"]] == ["channels_last input + channels_last weights"]
    assert result.details["gain_interval"][0] < 2 < result.details["gain_interval"][1]
    assert (best["difference"] < 1e-5, best["weight_bytes"]) == (True, model.weight.nbytes)
    assert [rows[name]["outcome"] for name in ("channels_last input", "channels_last weights")] == ["slower"] * 2
    for fast in both_forms(result, model):
        torch.testing.assert_close(fast(x).view(-1), model(x).view(-1))
    assert (kinds(result), model.weight.is_contiguous()) == (["slow_layout"], True)
    exec(best["line"], names := {"model": model, "x": x, "torch": torch})
    assert all(t.is_contiguous(memory_format=torch.channels_last) for t in (names["x"], model.weight))
    assert all(part in repr(result) for part in ("changes tried:", "not tried:", "where the time goes:"))
    assert result.plot()._repr_png_()
    leaders = {step["change"]: step["leader"] for step in result.details["history"]}
    assert (leaders["channels_last input"], leaders[best["change"]]) == ("as given", best["change"])


@pytest.mark.slow
@torch.no_grad()
def test_a_race_spoiled_by_a_moment_of_busy_cores_is_run_again(clock, monkeypatch, tmp_path, workers_may_write):
    def busy_at_first(threads):
        was_asked = (tmp_path / "asked").exists()  # races run in other processes
        (tmp_path / "asked").touch()
        return was_asked

    monkeypatch.setattr(race, "cores_are_free", busy_at_first)
    result = ks.speed_up(Convolution(clock), (randn(2, 4, 8, 8),))
    assert (result.rows[0]["recommended"], result.untested, "busy" in result.details) == (True, [], False)


@pytest.mark.slow
@torch.no_grad()
def test_on_busy_cores_the_best_plan_without_a_thread_count_is_recommended(clock, monkeypatch):
    def slower_on_more_threads(x):
        clock.spend(2e-3 * (torch.get_num_threads() - 1))
        return model(x)

    model = Convolution(clock)
    monkeypatch.setattr(race, "cores_are_free", lambda threads: False)
    rows = ks.speed_up(slower_on_more_threads, (randn(2, 4, 8, 8),)).rows
    assert [row["change"] for row in rows if row["recommended"]] == ["channels_last input + channels_last weights"]


@pytest.mark.slow
@torch.no_grad()
def test_a_faster_change_that_alters_the_result_is_not_recommended(clock):
    result = ks.speed_up(model := Convolution(clock, error=1), (x := randn(2, 4, 8, 8),))
    outcome = rows_of(result)["channels_last input + channels_last weights"]["outcome"]
    assert outcome.startswith("faster, but the result differs")
    assert (result.findings, result.table["recommended"].any(), "Not tried: " in result.summary) == ([], False, True)
    assert torch.equal(ks.apply(result, model)(x), model(x))


@pytest.mark.slow
@torch.no_grad()
def test_a_layout_with_a_known_error_is_not_recommended(clock):
    fault = ks.Finding(
        kind="wrong", severity="error", key="k", summary="", advice="", data={"layouts": ["channels_last"]}
    )
    check = ks.Result(
        investigation="check_layouts", subject="m", summary="", decided=True, machine={}, findings=[fault]
    )

    def work(examination):
        return [try_changes(examination, traced(examination)[1], checks={"check_layouts": check})]

    call = Call(Convolution(clock), (randn(2, 4, 8, 8),), {})
    (result,) = examine(call, "m", allowance_of(300), work, investigation="try_changes")
    assert "faster, but a fault was found with channels_last tensors" in set(result.table["outcome"])
    assert result.code == ""


@torch.no_grad()
def test_a_combination_is_not_recommended_where_its_part_is_the_faster(clock, monkeypatch):
    def confirm(trials, *args, **kwargs):
        """The search was misled, and the last races show it."""
        as_it_was(trials, *args, **kwargs)
        for trial in trials.tried.values():
            trial.ratio = Ratio(*{1: (0.5, 0.4, 0.6), 2: (0.55, 0.45, 0.65)}[len(trial.changed.changes)])

    def doubled(x):
        clock.spend(1e-3 * (1 + x.is_contiguous()) * torch.get_num_threads())
        return x * 2

    as_it_was = Trials.confirm
    monkeypatch.setattr(Trials, "confirm", confirm)
    rows = rows_of(ks.speed_up(doubled, (randn(2, 4, 8, 8),)))
    assert [rows[name]["recommended"] for name in ("channels_last input", "channels_last input + 1 thread")] == [
        True,
        False,
    ]


class Tied(nn.Module):
    def __init__(self, clock):
        super().__init__()
        self.spend, self.embed, self.head = clock.spend, nn.Embedding(2048, 256), nn.Linear(256, 2048, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        self.spend(3e-3 if self.head.weight.is_contiguous() else 2e-3)
        return self.head(self.embed(tokens))


@pytest.mark.slow
@torch.no_grad()
def test_a_tied_weight_is_stored_transposed_at_the_cost_of_its_copy(clock):
    row = ks.speed_up(Tied(clock), (torch.arange(64),)).rows[0]
    assert (row["change"], row["weight_bytes"]) == ("transposed storage of head.weight, still tied", 2048 * 256 * 4)
    assert row["gain"] == pytest.approx(1.5, rel=0.08)


@pytest.mark.parametrize("control_scales", [True, False])
def test_fewer_threads_are_recommended_only_when_the_cores_were_free(monkeypatch, control_scales):
    clock = fake_machine(monkeypatch, control_scales=control_scales)
    result = ks.speed_up(lambda x: (clock.spend(1e-3 * torch.get_num_threads()), x.exp())[1], (randn(8),))
    assert kinds(result) == ["threads_hurt"] * control_scales
    assert rows_of(result)["1 thread"]["recommended"] == control_scales


@pytest.mark.slow
def test_a_faster_change_that_keeps_the_loss_and_spoils_the_gradients_is_not_recommended(clock):
    model = nn.Conv2d(4, 4, 3)
    optimizer = torch.optim.Adam(model.parameters())
    optimizer.register_step_pre_hook(lambda own, *_: clock.spend(1e-3 if own.param_groups[0]["fused"] else 3e-3))

    def step(x):
        clock.spend(4e-3 if x.is_contiguous() else 1e-3)
        output = model(x)
        output.register_hook(lambda gradient: gradient if x.is_contiguous() else gradient.flip(1))
        (loss := output.square().mean()).backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    result = ks.speed_up(step, (x := randn(2, 4, 8, 8),))
    assert rows_of(result)["channels_last input"]["outcome"].startswith("faster, but the result differs: model.")
    assert result.details["change"] == "fused optimizer"
    before = copy.deepcopy(model)
    ks.apply(result, step)(x)
    assert (torch.equal(model.weight, before.weight), optimizer.param_groups[0]["fused"]) == (False, None)


@pytest.mark.slow
def test_a_graph_that_nothing_uses_is_not_built_and_one_that_is_returned_stays(clock):
    model = nn.Sequential(nn.Conv2d(2, 3, 1), nn.BatchNorm2d(3)).eval()
    model[1].running_mean.normal_()

    def scores(x):
        clock.spend(1e-3 * (1 + torch.is_grad_enabled()) * (1 if hasattr(model[1], "_clone_of") else 2))
        return model(x)

    def detached(x):
        return scores(x).detach()

    result = ks.speed_up(detached, (x := randn(2, 2, 4, 4),))
    assert result.details["change"].startswith("no autograd + 1 batch norm folded")
    for fast in both_forms(result, detached, detached=detached, model=model):
        torch.testing.assert_close(fast(x), detached(x))
    result = ks.speed_up(scores, (x,))
    assert (kinds(result), result.code, "no autograd" in result.details["not_tried"]) == (["keeps_graph"], "", True)


@pytest.mark.skipif(not has_glibc(), reason="the advice is for glibc")
@pytest.mark.parametrize(("mib", "is_named"), [(1, False), (8, True)])
def test_keeping_freed_memory_is_named_only_for_a_call_that_takes_much(clock, mib, is_named):
    def spread(x):
        clock.spend(1e-3)
        return x.repeat(mib * 2**18).amax()

    assert ("MALLOC_TRIM_THRESHOLD_" in repr(ks.speed_up(spread, (randn(1),)))) == is_named


def test_a_graph_that_the_model_stores_is_kept(clock):
    class Router(nn.Linear):
        def forward(self, x):
            clock.spend(2e-3 if torch.is_grad_enabled() else 1e-3)
            self.balance_loss = super().forward(x).square().mean()
            return super().forward(x).argmax(1)

    ks.apply(ks.speed_up(model := Router(4, 3), (x := randn(5, 4),)), model)(x)
    assert model.balance_loss.requires_grad


@torch.no_grad()
def test_a_target_that_is_as_long_as_the_source_is_not_trimmed_by_the_sources_mask(clock):
    table = randn(50, 4)

    def translate(source, attention_mask, target, target_mask):
        clock.spend(1e-5 * (20 + source.numel()))
        context = (table[source] * attention_mask[..., None]).sum(1, keepdim=True)
        return (table[target] + context) * target_mask[..., None]

    args = *padded_batch(40, 3, 5, 4, 6, 3, 9, 2), torch.randint(50, (8, 40)), torch.ones(8, 40)
    result = ks.speed_up(translate, args)
    assert "sorted by length" in result.details["change"]
    torch.testing.assert_close(ks.apply(result, translate)(*args), translate(*args))


def padded_batch(*lengths):
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
    return torch.randint(1, 50, mask.shape) * mask, mask


@pytest.mark.slow
@torch.no_grad()
@pytest.mark.parametrize("pooling", ["none", "masked", "careless"])
def test_sentences_are_sorted_and_trimmed_only_where_the_padding_changes_nothing(clock, pooling):
    config = transformers.BertConfig(
        vocab_size=50, hidden_size=8, num_hidden_layers=1, num_attention_heads=2, intermediate_size=8
    )
    model = transformers.BertModel(config).eval()

    def embed(ids, attention_mask):
        clock.spend(1e-5 * (20 + ids.numel()))
        hidden = model(ids, attention_mask).last_hidden_state
        return {"none": hidden, "masked": (hidden * attention_mask[..., None]).sum(1), "careless": hidden.mean(1)}[
            pooling
        ]

    result = ks.speed_up(embed, padded_batch(40, 3, 5, 4, 6, 3, 9, 2))
    if pooling == "careless":
        assert "check_batch found" in result.details["not_tried"]["sorting by length and trimming the padding"]
        return
    if pooling == "none":  # the outputs under the padding would change
        assert (result.code, result.details["lossy_gain"] > 1.5) == ("", True)
        result = ks.speed_up(embed, padded_batch(40, 3, 5, 4, 6, 3, 9, 2), lossy=True)
    assert "sorted by length" in result.details["change"]
    assert result.details["lossy"] == (pooling == "none")
    ids, mask = padded_batch(4, 11, 7, 1, 11)
    real = mask.bool() if pooling == "none" else ...
    for fast in (forms := both_forms(result, embed, embed=embed)):
        torch.testing.assert_close(fast(ids, mask)[real], embed(ids, mask)[real])
    assert forms[0].plan_usage.planned == 1


@torch.no_grad()
def test_bfloat16_is_tried_only_on_request_and_its_error_is_given(clock):
    model, x = nn.Linear(16, 16), randn(4, 16)

    def layer(x):
        clock.spend(1e-3 if torch.is_autocast_enabled("cpu") else 3e-3)
        return model(x)

    assert ks.speed_up(layer, (x,)).code == ""
    result = ks.speed_up(layer, (x,), lossy=True)
    error = (ks.apply(result, layer)(x) - model(x)).abs().max() / model(x).abs().max()
    assert 0 < error <= result.details["difference"] * 1.001 < 0.02
    assert all(words in repr(result) for words in ("This plan loses precision", "changes that alter the answer:"))


@pytest.mark.slow
def test_small_products_get_our_kernels(clock):
    torch.set_num_threads(1)  # on more, the kernel would calibrate its grain by a clock that stands still

    def transform(a, b):
        clock.spend(1e-3 if torch.overrides._get_current_function_mode() else 3e-3)
        return a @ b

    result = ks.speed_up(transform, args := (randn(4096, 4, 4), randn(4096, 4, 4)))
    assert result.details["change"] == "kernelscope's kernels", result
    for fast in both_forms(result, transform, transform=transform):
        with torch.profiler.profile() as profile:
            torch.testing.assert_close(fast(*args), torch.bmm(*args))
        assert any(event.name.startswith("kernelscope::") for event in profile.events())


class Faster(nn.Module):
    """It takes half the time on the fake clock when it has been compiled."""

    def __init__(self, clock, inner):
        super().__init__()
        self.spend, self.inner, self.scale = torch.compiler.disable(clock.spend), inner, nn.Parameter(randn(()) + 3)

    def forward(self, *args):
        self.spend(1e-3 if torch.compiler.is_compiling() else 2e-3)
        return self.inner(self.scale, *args)


def wrong_argmin(scale, x):
    return (x.mT * 2 - 1).argmin() + 0 * scale.long()


def wrong_gradient(scale, x):
    return functional.avg_pool2d(x * scale, 3, 2, ceil_mode=True)


def wrong_alias(scale, state, rows):
    state.copy_(updated := state.slice_scatter(rows * scale, 0, 1, 3))
    return updated


def wrong_copy(scale, saved, live):
    saved[0:, :] = live[0:, :]
    return live.mul_(3) * scale


@pytest.mark.slow
@pytest.mark.usefixtures("compiling")
@pytest.mark.parametrize(
    ("inner", "shapes"),
    [
        (wrong_argmin, [(5, 7)]),
        (wrong_gradient, [(2, 3, 8, 10)]),
        (wrong_alias, [(5, 4), (2, 4)]),
        (wrong_copy, [(5, 6), (5, 6)]),
    ],
)
def test_what_the_compiler_gets_wrong_is_never_in_the_plan(clock, inner, shapes):
    args = tuple(map(randn, shapes))
    with torch.set_grad_enabled(inner is wrong_gradient):
        result = ks.speed_up(Faster(clock, inner), args)
    compiled = [row for row in result.rows if "compile" in row["change"]]
    assert compiled
    assert all(row["outcome"].startswith("faster, but the result differs") for row in compiled), result
    assert result.code == ""


@pytest.mark.slow
@pytest.mark.usefixtures("compiling")
@torch.no_grad()
def test_a_frozen_plan_follows_the_weights_and_no_other_compiled_code_gets_them(clock):
    model, x = Faster(clock, lambda scale, x: (x * scale).sin()), randn(8)
    result = ks.speed_up(model, (x,))
    assert (result.details["change"], result.details["setup_seconds"] > 0.1) == ("torch.compile with freezing", True)
    assert result.details["calls_to_repay"] == pytest.approx(result.details["setup_seconds"] / 1e-3, rel=0.6)
    fast = ks.apply(result, model)
    for _ in range(2):
        torch.testing.assert_close(fast(x), model(x))
        model.scale += 1


@pytest.mark.usefixtures("compiling")
@torch.no_grad()
def test_a_short_allowance_says_how_long_compiling_needs(clock):
    result = ks.speed_up(Faster(clock, lambda scale, x: (x * scale).sin()), (randn(8),), max_seconds=5)
    assert "Raise max_seconds to" in {item.what: item.reason for item in result.untested}["torch.compile"]


def is_flushing():
    return sys.float_info.min / 2 == 0


@pytest.mark.slow
@pytest.mark.parametrize("scale", [1e-38, 1e-3])
def test_an_op_that_denormals_slow_is_named_and_they_are_flushed(clock, scale):
    @torch.library.custom_op("planted::scaled", mutates_args=())
    def scaled(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        clock.spend(1e-3 if is_flushing() or scale > 1e-30 else 9e-3)
        time.sleep(2e-3)  # its share of the call goes by the real clock
        return x + x * weight

    result = ks.speed_up(functools.partial(scaled, weight=randn(8) * scale), (randn(8),))
    assert [(f.kind, "scaled" in f.data["op"]) for f in result.findings] == [("denormals", True)] * (scale < 1e-30)
    assert result.details.get("change") == ("flush denormals" if scale < 1e-30 else None)


@pytest.mark.parametrize("is_slow", [True, False])
def test_an_op_whose_first_call_is_slow_at_each_size_is_named(clock, is_slow):
    met = set()

    @torch.library.custom_op("planted::building", mutates_args=())
    def building(x: torch.Tensor) -> torch.Tensor:
        if x.shape not in met and (is_slow or not met):
            clock.spend(2e-2), time.sleep(2e-2)
        met.add(x.shape)
        clock.spend(1e-3)
        return x * 2

    result = ks.speed_up(lambda x: building(x.exp()), (randn(2, 30),))
    assert [(f.kind, "building" in f.data["op"]) for f in result.findings] == [("slow_first_call", True)] * is_slow


class BySize(nn.Conv2d):
    """A small input and a large one are faster as channels_last, and one between them is slower."""

    def __init__(self, clock):
        super().__init__(4, 4, 3)
        self.spend = clock.spend

    def forward(self, x):
        is_planar, side = x.is_contiguous(), x.shape[-1]
        factor = (1 if is_planar else 0.5) if side < 12 else (1 if is_planar else 2) if side < 40 else 0.3 + is_planar
        self.spend(2e-3 * factor)
        return super().forward(x)


@pytest.mark.slow
def test_each_size_among_the_examples_gets_the_plan_that_is_fastest_for_it(clock):
    model = BySize(clock)
    small, middling, large = (randn(2, 4, side, side) for side in (8, 20, 64))
    with torch.no_grad():
        result = ks.speed_up(model, (small,), examples=[(large,), (middling,), (randn(2, 4, 60, 60),)])
        assert [part.details["example_elements"] for part in result.parts] == [
            x.numel() for x in (large, middling, small)
        ]
        assert all(part.details["conditions"] in result.details["conditions"] for part in result.parts)
        assert all(row["change"] in str(result) for part in result.parts for row in part.rows)
        result.save("plan.json")
        planned = ks.apply(ks.load("plan.json"), model)
        assert [runs_the_plan(planned, x) for x in (small, middling, large)] == [True, False, True]


def test_examples_that_are_no_tuples_are_refused():
    with pytest.raises(ks.KernelscopeError, match="examples"):
        ks.speed_up(torch.relu, (randn(3),), examples=[randn(3)])


@pytest.fixture
def small_model(monkeypatch):
    """Only a runtime is tried on it."""
    monkeypatch.setattr(catalogue, "MIN_COMPILED_SECONDS", float("inf"))
    monkeypatch.setattr(runtimes, "MIN_SECONDS", 0)
    monkeypatch.setenv("KERNELSCOPE_RUNTIMES", "onnxruntime")
    return nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 16)).eval()


@pytest.mark.slow
def test_a_runtime_gets_the_whole_call_or_else_its_largest_modules(small_model):
    def ranked(x):
        return small_model(x).topk(3).values

    for fn, ran in ((small_model, ["ONNX Runtime"]), (ranked, ["ONNX Runtime for small_model"])):
        with torch.no_grad():
            rows = [row for row in ks.speed_up(fn, (randn(4, 16),)).rows if "ONNX" in row["change"] and row["seconds"]]
        assert [row["change"].split(" + ")[-1] for row in rows] == ran
        assert rows[0]["memory_bytes"] is None


@pytest.mark.slow
def test_a_runtime_that_is_missing_is_listed_with_its_command(small_model, monkeypatch):
    monkeypatch.setattr(runtimes, "installed_version", lambda runtime: None)
    with torch.no_grad():
        result = ks.speed_up(small_model, (randn(2, 16),), max_seconds=5)
    assert "pip install onnx onnxruntime" in result.details["not_tried"]["ONNX Runtime"]


@pytest.mark.slow
def test_int8_keeps_the_product_that_it_would_harm_in_float32(small_model):
    """One feature is 1,000 times the others at the second product, so 8 bits leave nothing of those."""
    model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(4))).eval()
    with torch.no_grad():
        model[0].bias[0], model[1].weight[:, 0] = 1000, 0
        result = ks.speed_up(model, (randn(32, 64),), lossy=True)
    errors = {row["change"].split(" + ")[-1]: row["difference"] for row in result.rows if "int8" in row["change"]}
    assert errors["ONNX Runtime in int8"] > 0.05 > errors["ONNX Runtime in int8 but for 1 of 4 products"] > 1e-4
    assert len(result.plot().axes) == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("is_training", "ending", "reason"),
    [
        (False, lambda y: y, catalogue.KEEPS_A_GRAPH),
        (True, torch.Tensor.detach, catalogue.WRITES_WEIGHTS),
        (False, lambda y: y.sum().backward(), catalogue.USES_GRADIENTS),
    ],
)
def test_a_change_that_copies_the_weights_is_left_out_for_the_true_reason(clock, is_training, ending, reason):
    model = nn.Sequential(Convolution(clock), nn.BatchNorm2d(4)).train(is_training)
    result = ks.speed_up(lambda x: ending(model(x)), (randn(2, 4, 5, 5),))
    assert result.details["not_tried"]["folding batch norms"] == reason
