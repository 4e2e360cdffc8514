import copy
import math
import time

import numpy
import pytest
import torch
from torch import nn, rand, randn
from torch.nn import functional

import kernelscope as ks
from kernelscope.api.same import run_same
from kernelscope.rewrite import findings
from kernelscope.rewrite.patterns import of_sizes

slow = pytest.mark.slow


def softmax(x):
    return x.softmax(-1)


def is_clean(result):
    return result.ok and all(finding.severity == "note" for finding in result.findings)


def tiled_softmax(wrong, x):
    return functional.pad(x, (0, -x.shape[-1] % 32), value=0 if wrong else -math.inf).softmax(-1)[..., : x.shape[-1]]


def in_vectors_of_four(wrong, x):
    """It reaches its output by the address, as a kernel does."""
    source, output = x.detach().contiguous(), x.new_empty(x.shape)
    count = -(-x.numel() // 4) * 4 if wrong else x.numel()
    beyond = [numpy.lib.stride_tricks.as_strided(each.numpy().reshape(-1), (count,)) for each in (source, output)]
    if x.dtype == torch.float32 and (not wrong or output.untyped_storage().nbytes() >= 4 * count):
        numpy.maximum(beyond[0], 0, out=beyond[1])
        return output
    return output.copy_(source.relu())


def momentum(decay, weight, gradient, average):
    weight.sub_(average.mul_(decay).add_(gradient), alpha=0.1)


def without_ignored_labels(wrong, x, labels):
    return functional.cross_entropy(x, labels, reduction="sum") / (len(labels) if wrong else (labels >= 0).sum())


class Positions(nn.Module):
    at = None

    def forward(self, wrong, x):
        if self.at is None or not wrong:
            self.at = torch.arange(x.shape[-1])
        return x * self.at


# Each has a reference, a candidate that takes `wrong` first, an example, and the kind and the family of its fault.
PAIRS = {
    "remainder": (softmax, tiled_softmax, lambda: [randn(2, 64)], "wrong:output:sizes"),
    "overrun": (torch.relu, in_vectors_of_four, lambda: [randn(8)], "overrun:sizes"),
    "signs": (torch.relu, lambda w, x: x.abs() if w else x.clamp(0), lambda: [rand(8)], "wrong:output:values"),
    "overflow": (
        functional.softplus,
        lambda w, x: x.exp().log1p() if w else x.logaddexp(x.new_zeros(())),
        lambda: [randn(8)],
        "wrong:output:values",
    ),
    "complex": (
        lambda x: x.real.abs(),
        lambda w, x: x.real + 0 if w else (x + x.conj()).abs() / 2,
        lambda: [torch.complex(rand(8), rand(8))],
        "wrong:output:values",
    ),
    "gradient": (
        lambda x: x * x.sigmoid(),
        lambda w, x: x * x.sigmoid().detach() if w else functional.silu(x),
        lambda: [randn(8)],
        "wrong:gradient:example",
    ),
    "write": (torch.neg, lambda w, x: x.neg_() + 0 if w else 0 - x, lambda: [randn(8)], "wrong:output:example"),
    "alias": (torch.clone, lambda w, x: x if w else x + 0, lambda: [randn(8)], "wrong:shared memory:example"),
    "layout": (
        lambda x: x + 0,
        lambda w, x: (x if w else x.contiguous()).as_strided(x.shape, (1,)) + 0,
        lambda: [randn(8)],
        "wrong:output:layout",
    ),
    "dtype": (
        torch.sin,
        lambda w, x: x.float().sin().to(torch.float32 if w else x.dtype),
        lambda: [randn(8)],
        "wrong:output:dtype",
    ),
    "hidden by bfloat16": (
        functional.silu,
        lambda w, x: x * x.sigmoid() * (1.02 if w else 1),
        lambda: [randn(64).bfloat16()],
        "wrong:output:dtype",
    ),
    "fresh memory": (
        lambda x: x + 0,
        lambda w, x: (torch.empty_like if w else torch.zeros_like)(x) + x,
        lambda: [randn(8)],
        "wrong:output:example",
    ),
    "bytes": (
        lambda x: (x * 0.37).round().byte(),
        lambda w, x: (x * 0.37 + (0.25 if w else 0.5)).byte(),
        lambda: [torch.arange(51, 100, dtype=torch.uint8)],
        "wrong:output:example",
    ),
    "mask of ones": (
        lambda x, mask: x * mask,
        lambda w, x, mask: x * (mask | w),
        lambda: [randn(8), torch.ones(8, dtype=torch.bool)],
        "wrong:output:values",
    ),
    "scale of 1": (
        torch.mul,
        lambda w, x, scale: x * scale ** (1 + w),
        lambda: [randn(8), torch.tensor(1.0)],
        "wrong:gradient:example",
    ),
    "ignored label": (
        functional.cross_entropy,
        without_ignored_labels,
        lambda: [randn(6, 5), torch.randint(5, (6,))],
        "wrong:output:values",
    ),
    "state of zeros": (
        lambda *tensors: momentum(0.9, *tensors),
        lambda w, *tensors: momentum(0.99 if w else 0.9, *tensors),
        lambda: [randn(8), randn(8), torch.zeros(8)],
        "wrong:output:values",
    ),
    "stale cache": (lambda x: x * torch.arange(len(x)), Positions(), lambda: [randn(8)], "raises:mul"),
}


@pytest.mark.parametrize("name", [pytest.param(name, marks=[slow] * (name != "signs")) for name in PAIRS])
def test_a_wrong_rewrite_is_an_error_and_its_twin_is_correct(name):
    reference, candidate, example, cause = PAIRS[name]
    wrong, right = (ks.same(reference, lambda *args, w=w: candidate(w, *args), example()) for w in (True, False))
    assert wrong.findings[0].severity == "error"
    assert wrong.findings[0].cause.startswith(f"same:{cause}")
    assert is_clean(right), right


@slow
def test_a_failure_is_shrunk_and_has_its_pattern_in_words_and_in_a_figure():
    def doubled(x):
        return torch.where(torch.arange(x.shape[1]) < x.shape[1] // 32 * 32, 2 * x, 0)

    result = ks.same(lambda x: x + x, doubled, (randn(4, 64),))
    assert result.findings[0].data["pattern"] == "where dim 1 of x is no multiple of 32, in the last tile"
    assert result.findings[0].data["smallest"] == {"x": [1, 1]}
    assert result.details["wrong_elements"]["rows"] == ["." * 32 + "#"] * 4
    assert "<svg" in result._repr_html_() or "<img" in result._repr_html_()


@pytest.mark.parametrize(
    ("is_wrong", "rule"),
    [
        (lambda size: size == 1, "is 1"),
        (lambda size: size > 32, "is over 32"),
        (lambda size: size % 2 == 1, "is odd"),
        (lambda size: size > 16 and size % 16 > 0, "is over 16 and no multiple of 16"),
        (lambda size: not math.log2(size).is_integer(), "is no power of two"),
    ],
)
def test_the_rule_for_the_sizes(is_wrong, rule):
    assert of_sizes({size: is_wrong(size) for size in range(1, 70)}, 32)[0] == rule


def test_without_varying_only_the_examples_count():
    positive, mixed = (rand(8),), (randn(8),)
    assert ks.same(torch.relu, torch.abs, positive, vary=False).ok
    assert not ks.same(torch.relu, torch.abs, positive, examples=[mixed], vary=False).ok


def test_a_clean_refusal_is_a_note_with_the_sizes_that_are_taken():
    def even(x):
        return x.view(-1, 2).neg().flatten()

    result = ks.same(torch.neg, even, (randn(8),))
    assert is_clean(result)
    assert result.findings[0].data["takes"] == {"dim 0 of input": [2, 8, 16, 64]}


def test_either_gradient_is_right_at_a_kink():
    x = torch.tensor([-1.0, 0, 0, 2], requires_grad=True)
    assert is_clean(ks.same(torch.relu, lambda x: (x + x.abs()) / 2, (x,), vary=False))


def test_a_lossy_rewrite_needs_a_tolerance_and_its_error_is_measured():
    x, exact, lossy = randn(64), nn.GELU(), nn.GELU("tanh")
    with torch.no_grad():
        strict, loose, tight = (ks.same(exact, lossy, (x,), tolerance=t, vary=False) for t in (None, 1e-2, 1e-5))
    assert (strict.ok, loose.ok, tight.ok) == (False, True, False)
    assert loose.details["error"] == pytest.approx(float((lossy(x) - exact(x)).abs().max() / exact(x).max()))
    assert loose.details["more_accurate"] == "reference"


def test_a_candidate_that_is_more_accurate_than_its_reference_passes():
    x = 100 + randn(4, 64)
    result = ks.same(lambda x: (x * x).mean(1) - x.mean(1) ** 2, lambda x: x.var(1, correction=0), (x,), vary=False)
    assert is_clean(result)
    assert result.details["more_accurate"] == "candidate"


def test_it_is_undecided_where_a_constant_would_pass():
    result = ks.same(softmax, lambda x: torch.full_like(x, 1 / 800), (rand(4, 800) / 1000,), tolerance=0.01, vary=False)
    assert result.details["verdict"] == "NOT CHECKED"


@pytest.mark.parametrize(
    ("fn", "reason"),
    [
        (lambda x: (row for row in x), "a generator cannot be compared"),
        (lambda x: (0 * x, lambda: x), "a function cannot be compared"),
        (lambda x: None, "it returns no tensor"),
        (lambda x: x[:0], "it has no elements"),
        (lambda x: 0 * x, "zeros or one constant would have passed"),
    ],
)
def test_an_answer_that_proves_nothing_is_given_its_own_reason(fn, reason):
    result = ks.same(fn, lambda x: fn(x), (randn(4, 5),), vary=False)
    assert result.details["verdict"] == "NOT CHECKED"
    assert [item.reason[: len(reason)] for item in result.untested if item.essential] == [reason]


def test_other_random_numbers_are_not_judged():
    result = ks.same(functional.dropout, lambda x: 2 * x * (rand(x.shape) > 0.5), (randn(64),))
    assert result.details["verdict"] == "NOT CHECKED"


def test_a_runtime_that_gives_arrays_is_compared_and_its_gradients_are_listed():
    result = ks.same(torch.tanh, lambda x: numpy.tanh(x.numpy()), (randn(8),), vary=False)
    assert is_clean(result)
    assert [item.code for item in result.untested] == ["not asked for"]


def test_arguments_that_cannot_be_varied_are_listed():
    result = ks.same(numpy.abs, numpy.copy, (numpy.arange(8.0),))
    assert "unsupported" in [item.code for item in result.untested]


def test_an_in_place_kernel_needs_a_gradient_only_if_the_example_does():
    def doubled(x):
        x.detach().numpy()[:] *= 2
        return x

    assert is_clean(ks.same(lambda x: x.mul_(2), doubled, (randn(8),), vary=False))
    assert not ks.same(lambda x: x.mul_(2), doubled, (randn(8, requires_grad=True) + 0,), vary=False).ok


def perceptron(activation=nn.GELU):
    return nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), activation(), nn.Linear(16, 3))


def test_models_that_were_initialised_apart_are_compared_on_one_set_of_weights_and_keep_their_own():
    reference, right, wrong, x = perceptron(), perceptron(), perceptron(nn.SiLU), randn(4, 8)
    before = copy.deepcopy(right.state_dict())
    result = ks.same(reference, right, (x,), vary=False)
    assert (result.details["verdict"], [each.kind for each in result.findings]) == ("CAUTION", ["other_weights"])
    torch.testing.assert_close(right.state_dict(), before, rtol=0, atol=0)
    assert ks.same(reference, wrong, (x,), vary=False).findings[0].data["module"].endswith(".2")


@pytest.mark.parametrize("edit", [lambda w: 8 * w, lambda w: w + randn(8, 8), torch.t, torch.neg, torch.randn_like])
def test_weights_that_were_converted_wrongly_are_not_replaced(edit):
    reference = nn.Linear(8, 8, bias=False)
    candidate = copy.deepcopy(reference)
    candidate.weight.data = edit(candidate.weight.data)
    assert not ks.same(reference, candidate, (randn(4, 8),), vary=False).ok


@slow
def test_the_ones_and_zeros_of_a_new_norm_hide_nothing():
    class WithoutStatistics(nn.BatchNorm1d):
        def forward(self, x):
            return x / math.sqrt(1 + self.eps) * self.weight + self.bias

    assert not ks.same(nn.BatchNorm1d(4).eval(), WithoutStatistics(4).eval(), (randn(2, 4),)).ok


@slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("export", [torch.export.export, torch.jit.trace])
def test_an_export_is_the_same_as_its_model(export):
    model, args = perceptron().eval(), (randn(4, 8),)
    assert is_clean(ks.same(model, export(model, args), args))


@slow
def test_an_accepted_kind_of_input_cannot_hide_another():
    def twice_wrong(x):
        return x.abs() * (len(x) != 3)

    result = run_same(torch.relu, twice_wrong, (rand(8),), None, None, True, None, None, None, finds_every_cause=True)
    assert {"same:wrong:output:values", "same:wrong:output:sizes"} <= {finding.cause for finding in result.findings}


@pytest.mark.parametrize(
    "mistake",
    [{"args": None}, {"args": randn(3)}, {"tolerance": "1%"}, {"tolerance": 5}, {"examples": [randn(3)]}],
)
def test_mistaken_arguments_are_refused(mistake):
    with pytest.raises(ks.KernelscopeError):
        ks.same(torch.relu, torch.relu, **{"args": (randn(3),)} | mistake)


@pytest.mark.parametrize(("error", "verdict"), [(RuntimeError, "NOT CHECKED"), (NotImplementedError, "Correct")])
def test_a_written_backward_pass_that_raises_is_no_pass(error, verdict):
    class Doubled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x + x

        @staticmethod
        def backward(ctx, incoming):
            raise error

    assert ks.same(lambda x: 2 * x, Doubled.apply, (randn(8),), vary=False).details["verdict"] == verdict


def test_state_that_has_no_counterpart_is_listed():
    def without_statistics(x):
        return functional.batch_norm(x, None, None, training=True)

    norm, args = nn.BatchNorm1d(4, affine=False), (randn(8, 4),)
    ks.record(norm, args, path="norm.json")
    for result in (ks.same(norm, without_statistics, args, vary=False), ks.same("norm.json", without_statistics)):
        assert [item.code for item in result.untested if "running_mean" in item.what] == ["unsupported"]


@slow
def test_a_scale_of_one_hides_nothing():
    def scaled(x, scale):
        return x * scale

    assert not ks.same(scaled, lambda x, scale: x / scale, (randn(8), 1.0)).ok
    assert not ks.same(scaled, lambda x, scale: x + 0, (randn(8),), {"scale": 1.0}).ok
    assert is_clean(ks.same(scaled, lambda x, scale: x / (1 / scale), (randn(8), 1.0)))


@slow
def test_a_slow_candidate_does_not_hang_on_a_long_input(monkeypatch):
    def slowly(x):
        time.sleep(0.6 if len(x) > 2000 else 0.0001)
        return -x

    monkeypatch.setattr("kernelscope.worker.runner.PATIENCE_SECONDS", 0.25)
    monkeypatch.setattr("kernelscope.worker.runner.RETRY_FACTOR", 1)
    with torch.no_grad():
        result = ks.same(torch.neg, slowly, (randn(2),), max_seconds=600)
    assert "hang" not in [finding.kind for finding in result.findings]


@slow
def test_indices_that_collide_only_in_a_longer_input_prove_no_fault():
    def copied(table, at, values):
        return table.index_copy(0, at, values)

    def backwards(table, at, values):
        return table.index_copy(0, at.flip(0), values.flip(0))

    args = randn(8), torch.tensor([5, 0, 2]), randn(3)
    assert is_clean(ks.same(copied, backwards, args))


@slow
def test_a_scatter_without_collisions_excuses_nothing():
    def marked(x, at):
        return x.scatter(1, at, x.gather(1, at).neg())

    def first_rows(x, at):
        return torch.cat([marked(x[:8], at[:8]), x[8:]])

    assert not ks.same(marked, first_rows, (randn(4, 3), torch.randint(3, (4, 1)))).ok


def test_an_output_that_is_detached_on_one_side_is_named():
    result = ks.same(lambda x: (x.sin(), x.cos()), lambda x: (x.sin(), x.cos().detach()), (randn(8),), vary=False)
    assert "output[1] in the reference" in result.findings[0].advice


@slow
def test_two_kinds_of_attention_may_differ_at_padded_tokens_only():
    transformers = pytest.importorskip("transformers")
    sizes = {"n_embd": 8, "n_layer": 1, "n_head": 2, "vocab_size": 20, "initializer_range": 0.5, "use_cache": False}
    eager, sdpa = (
        transformers.AutoModel.from_config(transformers.GPT2Config(**sizes), attn_implementation=kind).eval()
        for kind in ("eager", "sdpa")
    )
    sdpa.load_state_dict(eager.state_dict())
    batch = {"input_ids": torch.randint(20, (2, 4)), "attention_mask": torch.tensor([[1, 1, 1, 1], [0, 0, 1, 1]])}
    assert not torch.allclose(eager(**batch)[0], sdpa(**batch)[0], atol=0.01)
    assert is_clean(ks.same(eager, sdpa, (), batch, max_seconds=600))
    ks.record(eager, (), batch, path="eager.json")
    assert is_clean(ks.same("eager.json", sdpa))
    assert not ks.same("eager.json", lambda input_ids, attention_mask: sdpa(input_ids)).ok
    sdpa.ln_f.eps = 0.1
    assert ks.same("eager.json", sdpa).findings[0].data["module"] == "model.ln_f"


@slow
def test_a_gradient_that_should_be_zero_is_no_alarm_in_float64():
    def shifted(x, shift):
        return (x + shift[:, None]).softmax(-1, dtype=torch.float32).to(x.dtype)

    assert is_clean(ks.same(shifted, lambda x, shift: softmax(x + shift[:, None]), (randn(3, 8), randn(3))))


@slow
def test_fused_attention_may_lose_digits_of_its_gradient_on_extreme_values():
    def plain(x):
        return (x @ x.roll(1, -1).mT / x.shape[-1] ** 0.5).softmax(-1) @ x

    def fused(x):
        return functional.scaled_dot_product_attention(x, x.roll(1, -1), x)

    assert is_clean(ks.same(plain, fused, (randn(2, 2, 5, 8),), max_seconds=600))


@slow
def test_a_cap_that_only_the_backward_pass_lacks_is_an_error():
    assert not ks.same(lambda x: x.clamp(max=7), lambda x: x + (x.clamp(max=7) - x).detach(), (randn(8),)).ok


@slow
def test_an_overflow_that_needs_float16_and_large_values_is_a_note():
    def normed(x):
        return x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt()

    result = ks.same(lambda x: normed(x.double()).to(x.dtype), normed, (randn(256),))
    assert is_clean(result)
    assert [finding.kind for finding in result.findings] == ["float16"]


def test_a_dropout_that_only_the_candidate_has_is_named():
    result = ks.same(torch.sin, lambda x: functional.dropout(x.sin(), 0.1), (randn(64),), vary=False)
    assert result.findings[0].advice == findings.DRAWS


@slow
def test_sizes_stay_equal_where_the_reference_would_ignore_the_rest():
    def picked(x, at):
        return x.log_softmax(-1).gather(-1, at[:, None])[:, 0]

    def selective(x, at):
        return x.gather(-1, at[:, None])[:, 0] - x.logsumexp(-1)

    assert is_clean(ks.same(picked, selective, (randn(3, 8), torch.randint(8, (3,)))))
    assert is_clean(ks.same(lambda a, b: torch.stack(list(map(torch.mul, a, b))), torch.mul, (randn(3), randn(3))))


@slow
def test_an_answer_that_needs_padding_on_the_right_is_a_warning():
    def last(x, mask):
        return x[(mask * torch.arange(len(x))).argmax()].clone()

    result = ks.same(last, lambda x, mask: x[mask.sum() - 1].clone(), (randn(8), torch.ones(8, dtype=torch.int64)))
    assert (result.details["verdict"], result.findings[0].kind) == ("CAUTION", "left_padding")


@slow
def test_a_longer_mask_of_padding_gets_no_holes():
    def by_length(x, mask):
        return x[: mask.sum()].sum()

    assert is_clean(ks.same(lambda x, mask: (x * mask).sum(), by_length, (randn(8), torch.arange(8) < 5)))


@slow
def test_positions_go_on_counting_and_the_id_0_is_tried():
    assert not ks.same(torch.sin, lambda at: at.bfloat16().float().sin(), (torch.arange(8),)).ok
    table = nn.Embedding(9, 2, padding_idx=0)
    assert not ks.same(table, lambda ids: table.weight[ids], (torch.tensor([3, 5, 7]),)).ok


@slow
def test_an_adapter_of_zeros_is_listed():
    base, adapter = nn.Linear(4, 4), nn.Linear(4, 4, bias=False)
    nn.init.zeros_(adapter.weight)
    result = ks.same(lambda x: base(x) + adapter(x), base, (randn(4),))
    assert any(item.code == "unsupported" and "adapter.weight" in item.what for item in result.untested)


@slow
def test_a_finding_says_how_large_the_values_were_and_which_side_has_the_nan():
    x = torch.tensor([[1.0, -1.0], [-1.0, 1.0]])
    summary = ks.same(softmax, lambda x: x.exp() / x.exp().sum(-1, keepdim=True), (x,)).findings[0].summary
    assert "NaN or infinity in the candidate, and none in the reference" in summary
    assert "Those values run from -100 to 100." in summary
    assert summary.endswith("x of shape (1, 1). The reference is softmax.")
    summary = ks.same(torch.sqrt, lambda x: x.abs().sqrt(), (x,)).findings[0].summary
    assert "NaN or infinity in the reference" in summary


def test_a_pass_names_the_reference():
    assert "the reference, softmax." in ks.same(softmax, lambda x: x.softmax(1), (randn(3, 4),), vary=False).summary
