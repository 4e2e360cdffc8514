import copy

import pytest
import torch
import transformers
from torch import nn, randn

import kernelscope as ks
from kernelscope.measure import race
from kernelscope.optimize import trials
from support import only_error, pasted, peak_of, python

KIB = 1024

pytestmark = pytest.mark.filterwarnings("ignore:.*(may need|without its plan)")


@pytest.fixture(autouse=True)
def _short_races(monkeypatch):
    monkeypatch.setattr(trials, "LONG_RACE_SECONDS", 0)
    monkeypatch.setattr(trials, "MIN_RACE_SECONDS", 0)
    monkeypatch.setattr(race, "cores_are_free", lambda threads: True)
    torch.set_num_threads(1)


def mlp(width=8):
    return nn.Sequential(nn.Linear(width, 256), nn.GELU(), nn.Linear(256, width))


class Block(nn.Module):
    """It mixes the tokens, and its MLP does not."""

    def __init__(self, inner=mlp):
        super().__init__()
        self.mlp = inner()

    def forward(self, x):
        return x + self.mlp(x.cumsum(1) / 16)


def assert_fitted(result, fn, args, budget, other_args, **names):
    assert result.ok, result
    result.save("plan.json")
    for fitted in (ks.apply(ks.load("plan.json"), fn), pasted(result, **names or {"model": fn})):
        assert peak_of(fitted, *args) <= budget < peak_of(fn, *args)
        for each in (args, *other_args):
            torch.testing.assert_close(fitted(*each), fn(*each), rtol=1e-4, atol=1e-4)


@torch.no_grad()
def test_the_batch_is_split_and_an_argument_of_the_same_length_by_chance_is_not():
    model = mlp()

    def classify(x, table):
        return {"scores": model(x).mean(1) @ table, "none": None}

    args, others = (randn(8, 32, 8), randn(8, 5)), [(randn(n, 9, 8), randn(8, 2)) for n in (0, 1, 7, 13)]
    result = ks.fit(classify, args, budget=150 * KIB)
    assert result.details["change"] in ("batches of 2", "batches of 1")
    assert_fitted(result, classify, args, 150 * KIB, others, classify=classify)
    assert result.plot()._repr_png_()


@torch.no_grad()
def test_at_batch_one_the_modules_that_keep_tokens_apart_are_split():
    model, args = nn.Sequential(Block(), Block()), (randn(1, 256, 8),)
    result = ks.fit(model, args, budget=120 * KIB)
    assert result.details["change"].startswith("model.*.mlp (2 modules) in pieces")
    assert_fitted(result, model, args, 120 * KIB, [(randn(3, 101, 8),), (randn(1, 1, 8),)])
    assert peak_of(ks.apply(result, model), x := randn(6, 256, 8)) <= 120 * KIB + x.nbytes


@torch.no_grad()
def test_where_four_pieces_just_miss_the_budget_five_are_tried():
    model, x = nn.Sequential(Block()), randn(1, 256, 8)
    budget = 2 * 64 * 256 * 4  # the two hidden tensors of 64 tokens, with no room for anything else
    rows = {row["change"].split("pieces of ")[-1].split()[0]: row for row in ks.fit(model, (x,), budget=budget).rows}
    assert rows["52"]["peak_bytes"] <= budget < rows["64"]["peak_bytes"]


@torch.no_grad()
def test_convolutions_are_split_along_pixels_with_the_overlap_that_they_need():
    layers = [
        nn.Conv2d(1, 32, 5, padding=2),
        nn.ReLU(),
        nn.Conv2d(32, 1, 3, padding=2, dilation=2),
        nn.Upsample(scale_factor=2),
    ]
    model, args = nn.Sequential(*layers), (randn(1, 1, 256, 16),)
    budget = peak_of(model, *args) // 2
    assert_fitted(ks.fit(model, args, budget=budget), model, args, budget, [(randn(2, 1, 131, 7),)])


class Quantized(nn.Sequential):
    """One scale for all tokens. Each piece of this input has the same largest value, so the pieces agree by luck."""

    def forward(self, x):
        return super().forward(x / x.abs().max())


@torch.no_grad()
@pytest.mark.parametrize("mixing", ["statistics", "scale", "position"])
def test_what_mixes_the_items_is_not_split_and_the_tensor_at_the_peak_is_named(mixing):
    layers, x = list(mlp()), randn(64, 8).clamp(-1, 1)
    x[:, 0] = 1
    model = {
        "statistics": nn.Sequential(layers[0], nn.BatchNorm1d(256), layers[2]),
        "scale": Quantized(*layers),
        "position": lambda x: layers[2](layers[0](x) + torch.arange(len(x))[:, None]),
    }[mixing]
    result = ks.fit(model, (x,), budget=40 * KIB)
    finding = only_error(result)
    assert (finding.kind, finding.data["least_bytes"]) == ("does_not_fit", peak_of(model, x))
    assert finding.data["tensors"][0]["bytes"] >= 64 * 256 * 4
    assert "(64, 256) float32" in finding.summary
    with pytest.raises(ks.KernelscopeError, match="no plan"):
        ks.apply(result, model)


def over_capacity(x):
    return x * ((x[:, :1] > 0).cumsum(0) <= 100)


def asserting(x):
    assert not x.isinf().any()
    return x


def logging(x):
    print(x.max().item())
    return x


@torch.no_grad()
@pytest.mark.parametrize(
    ("prepare", "splits"),
    [
        (lambda x: x / 255 if x.max() > 200 else x, False),
        (lambda x: x / 255 if x.max().item() > 200 else x, False),
        (lambda x: x / 255 if x.numpy().max() > 200 else x, False),
        (lambda x: torch.where(x.amax() > 200, x / 255, x), False),
        (lambda x: x / x.abs().nan_to_num().max().clamp(min=200), False),
        (over_capacity, False),
        (asserting, True),
        (logging, True),
        (lambda x: x + torch.ones(8).to(x) + x.new_ones(8), True),
        (lambda x: torch.stack([row / row.abs().max() for row in x]), True),
    ],
)
def test_a_batch_is_not_split_if_its_samples_would_affect_each_other_on_other_values(prepare, splits):
    model = mlp()
    plan = ks.fit(lambda x: model(prepare(x)), (randn(64, 8),), budget=40 * KIB).details["plan"]
    assert [step["step"] for step in plan["steps"]] == ["split" if splits else "split_modules"]


def test_with_gradients_on_the_budget_holds_for_the_backward_pass_too():
    model, x = nn.Sequential(*(mlp() for _ in range(6))), randn(256, 8)

    def trained(fn):
        model.zero_grad()
        return peak_of(lambda: fn(x).sum().backward())

    result = ks.fit(model, (x,), budget=(budget := trained(model) // 2))
    assert result.details["given_peak_bytes"] == pytest.approx(trained(model), rel=0.02)
    assert trained(ks.apply(result, model)) <= budget
    assert not ks.fit(mlp(), (x,), budget=1.2 * 2 * 256 * 256 * 4).ok  # enough for its forward pass alone


@torch.no_grad()
def test_code_that_is_wrong_at_batch_one_never_gets_a_piece_of_one():
    model = mlp()

    def pooled(x):
        return model(x).mean(1).squeeze().softmax(-1).reshape(len(x), -1) * (2 if len(x) == 1 else 1)

    args = (randn(8, 32, 8),)
    assert_fitted(ks.fit(pooled, args, budget=150 * KIB), pooled, args, 150 * KIB, [(randn(5, 32, 8),)], pooled=pooled)


@torch.no_grad()
def test_a_value_for_all_samples_may_become_one_for_each():
    model, x = mlp(), randn(8, 32, 8)

    def denoise(x, time):
        return model(x + time[:, None, None])

    fitted = ks.apply(ks.fit(denoise, (x, randn(1)), budget="100KiB"), denoise)
    torch.testing.assert_close(fitted(x, times := randn(8)), denoise(x, times))


@torch.no_grad()
def test_a_batch_with_a_list_of_lengths_is_not_split():
    model, x = mlp(), randn(8, 32, 8)

    def pooled(x, lengths):
        return torch.stack([hidden[:length].mean(0) for hidden, length in zip(model(x), lengths, strict=False)])

    fitted, lengths = ks.apply(ks.fit(pooled, (x, [32] * 8), budget="200KiB"), pooled), list(range(1, 9))
    torch.testing.assert_close(fitted(x, lengths), pooled(x, lengths))


class Pyramid(nn.Sequential):
    def forward(self, x):
        wide = self[0](x).relu()
        coarse = nn.functional.max_pool2d(wide, 2)
        return self[1](wide + nn.functional.interpolate(coarse, wide.shape[-2:], mode="bilinear"))


@torch.no_grad()
def test_pieces_that_are_wrong_at_an_odd_height_are_used_only_at_this_size():
    model = nn.Sequential(Pyramid(nn.Conv2d(2, 64, 1), nn.Conv2d(64, 2, 1))).eval()
    result = ks.fit(model, (x := randn(1, 2, 128, 32),), budget="2MiB")
    assert [finding.kind for finding in result.findings] == ["only_at_this_size"]
    assert_fitted(result, model, (x,), 2048 * KIB, [(randn(1, 2, 201, 32),)])


def test_a_call_that_fits_gets_a_plan_that_changes_nothing():
    result = ks.fit(model := mlp(), (x := randn(4, 8),), budget="1 GB")
    assert (result.ok, result.code, "as it is" in result.summary) == (True, "", True)
    assert torch.equal(ks.apply(result, model)(x), model(x))


def training_step(model, optimizer, x):
    loss = model(x).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss


def noisy_block():
    return nn.Sequential(nn.Linear(8, 128), nn.BatchNorm1d(128), nn.Tanh(), nn.Dropout(0.2), nn.Linear(128, 8))


def assert_trains_alike(step, model, x):
    states = []
    for run in (training_step, step):
        own = copy.deepcopy(model)
        optimizer = torch.optim.SGD(own.parameters(), 0.1)
        torch.manual_seed(1)
        states.append([[run(own, optimizer, x[:rows]) for rows in (None, 37)], own.state_dict()])
    torch.testing.assert_close(*states)


@pytest.mark.slow
def test_a_training_step_gets_the_fewest_checkpoints_and_trains_as_before():
    model, x = nn.Sequential(*(noisy_block() for _ in range(6))), randn(256, 8)
    args, kept_by_a_block = (model, torch.optim.SGD(model.parameters(), 0.1), x), 4 * 256 * 128 * 4
    budget = peak_of(training_step, *args) - int(2.5 * kept_by_a_block)
    result = ks.fit(training_step, args, budget=budget)
    assert result.details["change"] == "3 checkpoints (model.0, model.1 and model.2)"
    assert peak_of(ks.apply(result, training_step), *args) <= budget
    assert_trains_alike(ks.apply(result, training_step), model, x)


def test_a_flat_sequence_of_layers_is_checkpointed_in_runs():
    model, x = nn.Sequential(*(layer for _ in range(8) for layer in (nn.Linear(32, 32), nn.GELU()))), randn(1024, 32)
    args = model, torch.optim.SGD(model.parameters(), 0.1), x
    result = ks.fit(training_step, args, budget=0.7 * peak_of(training_step, *args))
    assert "model[0:4]" in result.details["change"]
    assert_trains_alike(ks.apply(result, training_step), model, x)


@pytest.mark.slow
def test_a_language_model_with_its_cache_on_is_checkpointed():
    config = transformers.GPT2Config(vocab_size=50, n_embd=16, n_layer=3, n_head=2, bos_token_id=0, eos_token_id=0)
    model, ids = transformers.GPT2LMHeadModel(config), torch.randint(50, (1, 128))

    def step(ids):
        model(ids, labels=ids).loss.backward()

    result = ks.fit(step, (ids,), budget=0.55 * peak_of(step, ids))
    assert "model.transformer.h.0" in result.details["change"], result
    assert model.config.use_cache


LIMITED = """
import resource, psutil, torch, kernelscope as ks
from torch import nn
torch.set_grad_enabled(False); torch.set_num_threads(1); ks.fit
model = nn.Sequential(nn.Linear(2, 2048), nn.ReLU(), nn.Linear(2048, 2))
x = torch.randn(SHAPE)
room = 480 * 2**20  # clearly less than the first layer's output, which the heap would otherwise take and keep
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + room, resource.RLIM_INFINITY))
try:
    model(x); raise SystemExit("it ran as given")
except RuntimeError:
    pass
result = ks.fit(model, (x,), budget="20MiB", max_seconds=120)
assert result.ok and [item.what for item in result.untested] == ["the answer at full size"], result
torch.testing.assert_close(ks.apply(result, model)(x)[-1:, -99:], model(x[-1:, -99:]))
"""


@pytest.mark.slow
@pytest.mark.parametrize("shape", ["64, 1024, 2", "1, 65536, 2"])
def test_under_a_real_limit_a_model_that_cannot_run_is_fitted_and_then_runs(shape):
    done = python(LIMITED.replace("SHAPE", shape))
    assert done.returncode == 0, done.stderr


def test_the_peak_is_that_of_the_profiler_and_its_tensors_have_their_lines():
    def attention(x):
        scores = x @ x.T
        return scores.softmax(-1) @ x

    result = ks.trace_memory(attention, (x := randn(256, 4),))
    line = attention.__code__.co_firstlineno
    assert result.details["peak_bytes"] == peak_of(attention, x) == sum(result.table["bytes"])
    assert [(row["op"], row["bytes"], row["source"]) for row in result.rows[:2]] == [
        ("matmul", 256 * 256 * 4, f"test_fit.py:{line + 1}"),
        ("softmax", 256 * 256 * 4, f"test_fit.py:{line + 2}"),
    ]
    assert max(map(sum, zip(*result.details["course"]["bytes"].values(), strict=True))) == peak_of(attention, x)
    assert "(256, 256) float32 output of matmul" in repr(result)


def test_the_backward_pass_is_traced_to_its_modules_and_gradients_are_named():
    model = nn.Sequential(nn.Linear(512, 512), nn.Tanh(), nn.Linear(512, 512))
    result = ks.trace_memory(model, (randn(64, 512),))
    assert {row["tensor"] for row in result.rows[:2]} == {"model.0.weight.grad", "model.2.weight.grad"}
    assert {row["module"] for row in result.rows if row["backward"]} == {"model.0", "model.1", "model.2"}
    assert result.details["forward_peak_bytes"] < 2**20 < result.details["peak_bytes"]
    assert all(weight.grad is None for weight in model.parameters())
    assert result.plot()._repr_png_()
