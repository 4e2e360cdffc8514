"""Padding in each form that people give it, with a model that heeds it and one that does not."""

import random

import pytest
import torch
from torch import nn, randn

import kernelscope as ks
from support import alarms, errors, only_error

LENGTHS = torch.tensor([5, 9, 7])
REAL = torch.arange(9) < LENGTHS[:, None]
OTHERS = "layouts, empty, precision, repeat, compile"


def pool(x, is_real, heeds):
    weights = (is_real if heeds else torch.ones_like(is_real))[..., None]
    return (x.tanh() * weights).sum(1) / weights.sum(1)


def below(x, lengths):
    return torch.arange(x.shape[1]) < torch.as_tensor(lengths)[:, None]


# How each is given, and how the model gets from that to the real items.
FORMS = {
    "attention_mask": (REAL.long(), lambda x, m: m == 1),
    "padding": (~REAL, lambda x, m: ~m),
    "m": (REAL.float(), lambda x, m: m > 0),
    "left": (REAL.flip(1), lambda x, m: m),
    "bias": ((~REAL * -1e9)[:, None, None], lambda x, m: m[:, 0, 0] == 0),
    "keep": (torch.arange(9) < torch.tensor([[5], [8], [7]]), lambda x, m: m),
    "mask": (torch.ones(3, 9), lambda x, m: m > 0),
    "key_padding_mask": (torch.zeros(3, 9, dtype=torch.bool), lambda x, m: ~m),
    "lengths": (LENGTHS, below),
    "n_frames": (LENGTHS.tolist(), below),
    "seq_lens": (torch.tensor([9, 9, 9]), below),
}


@pytest.mark.parametrize("name", FORMS)
def test_a_model_that_ignores_it_is_wrong_and_its_twin_is_judged(name):
    given, to_real = FORMS[name]

    def checked(heeds):
        return ks.check(
            lambda x, **k: pool(x, to_real(x, k[name]), heeds), (randn(3, 9, 4),), {name: given}, skip=OTHERS
        )

    finding, twin = only_error(checked(False)), checked(True)
    assert (finding.data["why"], finding.data["as_given"]) == ("mask ignored", not to_real(REAL, given).all())
    assert (twin.ok, twin.findings, twin.untested) == (True, [], [])
    assert "padding" in twin.table["varies"].tolist()


@pytest.mark.slow
@pytest.mark.parametrize("heeds", [True, False])
@pytest.mark.parametrize("name", FORMS)
def test_it_is_judged_where_a_sample_alone_always_gets_the_same_answer(name, heeds):
    given, to_real = FORMS[name]

    def standardized(x, **k):
        y = pool(x, to_real(x, k[name]), heeds)
        y = y - y.mean(0)
        return y / (y.norm(dim=0) + 1e-5)

    result = ks.check_batch(standardized, (randn(3, 9, 4),), {name: given})
    whys = {finding.data["why"] for finding in result.findings}
    assert whys == ({"samples mixed"} if heeds else {"samples mixed", "mask ignored"})
    assert [item.what for item in result.untested] == (["padding"] if heeds else [])


REWARDS, LABELS = torch.tensor([0.0, 1, 3]), torch.tensor([0, 1, 0])

# Each gives 0 or NaN for a sample alone, and for samples that all have the same argument.
MIXING = {
    "advantage": (lambda y, rewards: y.sum(1) * (rewards - rewards.mean()), REWARDS),
    "weighted": (lambda y, weights: (y - y.mean(0)) * weights[:, None], REWARDS),
    "negatives": (lambda y, labels: (y @ y.T * (labels[:, None] != labels)).sum(1), LABELS),
}


@pytest.mark.slow
@pytest.mark.parametrize("heeds", [True, False])
@pytest.mark.parametrize("per_token", [True, False])
@pytest.mark.parametrize("name", MIXING)
def test_samples_that_affect_each_other_keep_their_own_arguments_and_lengths(name, per_token, heeds):
    mix, own = MIXING[name]

    def model(x, mask, own):
        y = mix((x * mask[..., None]).sum(1) / mask.sum(1, keepdim=True) if heeds else x.mean(1), own)
        return x * y.reshape(len(y), 1, -1) if per_token else y

    x = (randn(1, 9, 4) + randn(3, 9, 4) * ~REAL[0, :, None]) * REAL[..., None]  # they begin alike, as with one prompt
    longer = model(nn.functional.pad(x, (0, 0, 0, 3)), nn.functional.pad(REAL, (0, 3)), own)
    assert torch.allclose(longer[:, :9] if per_token else longer, model(x, REAL, own), atol=1e-6) == heeds
    whys = {finding.data["why"] for finding in ks.check_batch(model, (x, REAL, own)).findings}
    assert whys == ({"samples mixed"} if heeds else {"samples mixed", "mask ignored"})


@pytest.mark.slow
def test_one_op_that_mixes_the_samples_and_ignores_the_mask_has_both_faults():
    result = ks.check_batch(lambda x, mask: x - (x * mask).mean(), (randn(3, 9) + 1, REAL))
    found = {(finding.data["why"], finding.data["op"]) for finding in result.findings}
    assert found == {("samples mixed", "mean"), ("mask ignored", "mean")}


@pytest.mark.slow
def test_an_ignored_mask_that_cancels_out_among_the_samples_is_no_pass():
    def centered(x, mask):
        y = (x + 1).sum(1)  # more padding adds the same to each sample
        return y - y.mean(0)

    result = ks.check_batch(centered, (randn(3, 9, 4) * REAL[..., None], REAL))
    assert [item.what for item in result.untested] == ["padding"]


@pytest.mark.parametrize("heeds", [True, False])
def test_a_mask_that_the_example_does_not_pass(heeds):
    def model(x, attention_mask=None):
        return pool(x, torch.ones(x.shape[:2]) if attention_mask is None else attention_mask, heeds)

    assert ks.check(model, (randn(3, 9, 4),), skip=OTHERS).ok is heeds


@pytest.mark.parametrize("heeds", [True, False])
@pytest.mark.parametrize("mask", [REAL, torch.ones_like(REAL)], ids=["padded", "unpadded"])
def test_a_model_that_takes_one_length_only(heeds, mask):
    positions = randn(9, 4)

    def model(x, mask):
        hidden = x + positions
        return hidden, pool(hidden, mask, True) if heeds else hidden.mean(1)

    result = ks.check_batch(model, (randn(3, 9, 4), mask))
    assert [each.data["why"] for each in errors(result)] == ([] if heeds else ["mask ignored"])
    assert "padding" in result.table["varies"].tolist()


@pytest.mark.parametrize("heeds", [True, False])
def test_a_model_that_takes_nothing_longer(heeds):
    positions = randn(9, 4)
    model = lambda x, mask: pool(x + positions[: x.shape[1]], mask, heeds)  # noqa: E731
    assert ks.check_batch(model, (randn(3, 9, 4), torch.ones_like(REAL))).ok is heeds


@pytest.mark.slow
@pytest.mark.parametrize("packs", [True, False])
def test_a_recurrent_model_that_needs_sorted_lengths(packs):
    gru = nn.GRU(4, 5, batch_first=True, bidirectional=True).eval()

    def model(x, lengths):
        return gru(nn.utils.rnn.pack_padded_sequence(x, lengths, batch_first=True) if packs else x)[1].transpose(0, 1)

    result = ks.check(model, (randn(3, 9, 4), torch.tensor([9, 7, 5])), skip=OTHERS)
    assert [each.data["why"] for each in alarms(result)] == ([] if packs else ["mask ignored"])


@pytest.mark.parametrize("heeds", [True, False])
def test_a_model_that_takes_the_longest_sample_to_fill_the_batch(heeds):
    def model(x, lengths):
        return pool(x, torch.arange(lengths.max()) < lengths[:, None], heeds)

    result = ks.check(model, (randn(3, 9, 4), LENGTHS), skip=OTHERS)
    assert ("mask ignored" in [each.data["why"] for each in errors(result)], result.ok) == (not heeds, heeds)


def test_a_mask_whose_sense_the_model_has_backwards():
    model = lambda x, attention_mask: pool(x, 1.01 - attention_mask, True)  # noqa: E731
    assert errors(ks.check_batch(model, (randn(3, 9, 4), REAL.long())))


@pytest.mark.parametrize(
    ("name", "given"),
    [("token_type_ids", (~REAL).long()), ("loss_mask", REAL), ("labels", torch.tensor([2, 9, 4])), ("t", LENGTHS - 1)],
)
def test_what_only_looks_like_a_mask_or_like_lengths(name, given):
    def model(x, **keywords):
        return x.mean(1) + keywords[name].float().reshape(len(x), -1).sum(1, keepdim=True)

    assert alarms(ks.check(model, (randn(3, 9, 4),), {name: given}, skip=OTHERS)) == []


@pytest.mark.slow
def test_each_side_of_an_encoder_decoder_keeps_to_its_own_mask():
    model = nn.Transformer(4, 2, 1, 1, 8, 0.0, batch_first=True).eval()

    def translate(src, tgt, src_mask, tgt_mask, heeds):
        memory = src_mask if heeds else None
        return model(
            src, tgt, src_key_padding_mask=src_mask, tgt_key_padding_mask=tgt_mask, memory_key_padding_mask=memory
        )

    args = randn(3, 9, 4), randn(3, 9, 4), ~REAL, ~REAL.roll(1, 0)
    assert alarms(ks.check_batch(translate, (*args, True))) == []
    assert only_error(ks.check_batch(translate, (*args, False))).data["why"] == "mask ignored"


def test_positions_that_count_padding_on_the_left_get_advice_on_positions():
    def model(x, mask):
        return x + torch.arange(x.shape[1])[:, None].sin()

    finding = only_error(ks.check_batch(model, (randn(3, 9, 4), REAL.flip(1))))
    assert (finding.data["op"], finding.advice.startswith("Positions")) == ("arange", True)


def test_a_misspelt_mask_is_refused_with_the_nearest_name():
    with pytest.raises(ks.KernelscopeError, match="Did you mean 'keep'"):
        ks.check_batch(lambda x, keep: x, (randn(3, 9, 4), REAL), mask="kep")


@pytest.mark.slow
@pytest.mark.parametrize("heeds", [True, False])
@pytest.mark.parametrize("is_additive", [True, False])
def test_a_mask_of_queries_by_keys(heeds, is_additive):
    def attend(x, attn_mask):
        return nn.functional.scaled_dot_product_attention(x, x, x, attn_mask if heeds else None)

    mask = (REAL[:, None] & torch.ones(9, 9, dtype=torch.bool).tril())[:, None]
    result = ks.check(attend, (randn(3, 2, 9, 4), ~mask * -1e9 if is_additive else mask), skip=OTHERS)
    assert (result.ok, "padding" in result.table["varies"].tolist()) == (heeds, True)


@pytest.mark.parametrize(
    ("fn", "marker"),
    [
        (lambda x, pixel_mask: x.mean((1, 2)), REAL[:, :, None].expand(3, 9, 4).clone()),
        (lambda x, wav_lens: x.mean(1), LENGTHS / 9),
        (lambda x, mask: x.mean(), REAL),
    ],
)
def test_padding_that_cannot_be_varied_is_listed(fn, marker):
    assert "padding" in [item.what for item in ks.check(fn, (randn(3, 9, 4), marker), skip=OTHERS).untested]


def test_a_random_number_that_does_not_reach_the_answer_excuses_nothing():
    def model(x, mask):
        random.random()
        return pool(x, mask, heeds=False)

    assert errors(ks.check(model, (randn(3, 9, 4), REAL), skip=OTHERS))


@pytest.mark.slow
def test_a_script_says_what_stands_for_the_padding():
    result = ks.check_batch(lambda x, mask: x.mean(1), (randn(3, 9, 4), REAL))
    assert "are padding" in only_error(result).script
