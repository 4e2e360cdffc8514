"""Causality, caches, packing and state, on a small decoder with one planted fault at a time."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import kernelscope as ks

SECONDS = 300


class Attention(nn.Module):
    def __init__(self, fault="", window=0):
        super().__init__()
        self.qkv, self.out, self.fault, self.window = nn.Linear(16, 48), nn.Linear(16, 16), fault, window

    def forward(self, x, past, documents=None):
        q, k, v = self.qkv(x).chunk(3, -1)
        if past is not None:
            k, v = torch.cat([past[0], k], 1), torch.cat([past[1], v], 1)
        keys = torch.arange(k.shape[1])
        queries = keys[: q.shape[1], None] if self.fault == "top left" else keys[-q.shape[1] :, None]
        mask = keys <= queries + (self.fault == "ahead")
        if self.window and not (self.fault == "no window" and past is not None):
            mask &= keys > queries - self.window
        if documents is not None and self.fault != "documents":
            mask = mask & (documents[:, :, None] == documents[:, None, :])
        kept = (k.roll(1, -1), v) if self.fault == "stored" else (k, v)
        return x + self.out(F.scaled_dot_product_attention(q, k, v, mask)), kept


class Decoder(nn.Module):
    """The fault is in its middle layer."""

    def __init__(self, fault="", window=0):
        super().__init__()
        self.tokens, self.places, self.fault = nn.Embedding(50, 16), nn.Embedding(128, 16), fault
        self.layers = nn.ModuleList(Attention(fault * (at == 1), window) for at in range(3))
        self.eval()

    def decode(self, ids, cache, positions=None):
        documents = None if positions is None else (positions == 0).cumsum(1)
        if positions is None:
            positions = torch.arange(ids.shape[1]) + (cache[0][0].shape[1] - (self.fault == "slip") if cache else 0)
        x, kept = self.tokens(ids) + self.places(positions), []
        for layer, past in zip(self.layers, cache or [None] * 3, strict=True):
            x, own = layer(x, past, documents)
            kept.append(own)
        return x, kept

    def forward(self, ids, positions=None):
        return self.decode(ids, None, positions)[0]


def ids(*shape):
    return torch.randint(3, 50, shape or (2, 10))


def check(fn, *args, **options):
    return ks.check_sequence(fn, args, max_seconds=SECONDS, **options)


def alarms(result):
    found = (each for each in result.findings if each.severity != "note")
    return [(each.severity, *map(each.data.get, ("why", "position", "module"))) for each in found]


def agreed(result):
    return {row["way"] for row in result.rows if row["status"] == "ok"}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_healthy_decoder_agrees_in_every_way(dtype):
    model = Decoder(window=12).to(dtype)
    result = check(model, ids(), decode=model.decode)
    assert (result.ok, alarms(result), result.details["can_be_packed"]) == (True, [], True)
    assert agreed(result) == {"causal", "token by token", "in pieces", "long", "between calls"}


@pytest.mark.parametrize(
    ("fault", "why", "position", "module"),
    [
        ("ahead", "sees the future", 0, "model.layers.1"),
        ("top left", "cache", 1, "model.layers.1"),
        ("stored", "cache", 1, "model.layers.1"),
        ("no window", "cache", 12, "model.layers.1"),
        ("slip", "cache", 1, "model.places"),
    ],
)
def test_a_fault_has_its_first_position_and_its_layer(fault, why, position, module):
    model = Decoder(fault, window=12)
    assert alarms(check(model, ids(), decode=model.decode)) == [("error", why, position, module)]


class Convolutions(nn.Module):
    def __init__(self, faulty):
        super().__init__()
        self.tokens, self.faulty = nn.Embedding(50, 16), faulty
        self.layers = nn.ModuleList(nn.Conv1d(16, 16, 3) for _ in range(3))

    def forward(self, ids):
        x = self.tokens(ids).mT
        for index, layer in enumerate(self.layers):
            x = x + layer(F.pad(x, (1, 1) if index == self.faulty else (2, 0))).tanh()
        return x.mT


@pytest.mark.parametrize("faulty", [0, 1, 2])
def test_the_convolution_that_sees_ahead_is_named_and_not_the_last(faulty):
    found = alarms(check(Convolutions(faulty).eval(), ids(), causal=True))
    assert [(severity, module) for severity, _, _, module in found] == [("error", f"model.layers.{faulty}")]


class Mixer(nn.Module):
    """Over a window of three tokens, of which so many lie `ahead`."""

    def __init__(self, how, ahead):
        super().__init__()
        self.how, self.ahead = how, ahead
        self.image, self.taps = nn.Parameter(torch.randn(1, 1, 3, 3) / 3), nn.Parameter(torch.randn(16, 1, 3))

    def forward(self, x):
        length, ahead = x.shape[-1], self.ahead
        if self.how == "trimmed":
            return F.conv1d(x, self.taps, padding=2, groups=16)[..., ahead : ahead + length]
        if self.how == "fft":
            spectrum = torch.fft.rfft(x, 2 * length + 2) * torch.fft.rfft(self.taps[:, 0], 2 * length + 2)
            return torch.fft.irfft(spectrum)[..., ahead : ahead + length]
        x = F.pad(x, (2 - ahead, ahead))
        if self.how == "conv2d":
            return F.conv2d(x[:, None], self.image, padding=(1, 0))[:, 0]
        if self.how == "two at once":
            return F.avg_pool1d(F.max_pool1d(x, 2, 1), 2, 1)
        return x.unfold(-1, 3, 1).mean(-1) if self.how == "unfolded" else F.avg_pool1d(x, 3, 1)


class Mixers(nn.Module):
    def __init__(self, how, faulty):
        super().__init__()
        self.tokens, self.head = nn.Embedding(50, 16), nn.Linear(16, 50)
        self.layers = nn.ModuleList(Mixer(how, int(index == faulty)) for index in range(3))

    def forward(self, ids):
        x = self.tokens(ids).mT
        for layer in self.layers:
            x = layer(x).tanh()
        return self.head(x.mT)


@pytest.mark.parametrize("faulty", [0, 1])
@pytest.mark.parametrize(
    ("how", "op"),
    [
        ("conv2d", "conv2d"),
        ("pooled", "avg_pool1d"),
        ("trimmed", None),
        ("unfolded", "unfold"),
        ("two at once", None),
        ("fft", None),
    ],
)
def test_an_op_is_named_only_if_what_it_was_given_agrees(how, op, faulty):
    (finding,) = check(Mixers(how, faulty).eval(), ids(), causal=True).findings
    assert (finding.data["op"], finding.data["module"]) == (op, f"model.layers.{faulty}")


@pytest.mark.slow
def test_looking_ahead_is_graded_by_what_the_model_is_meant_to_be():
    assert [each[0] for each in alarms(check(Decoder("ahead"), ids()))] == ["warning"]
    assert alarms(check(Decoder("ahead"), ids(), causal=False)) == []
    encoder, x = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), torch.randn(2, 6, 8)
    result = check(encoder, x)
    assert (result.ok, result.findings) == (True, [])
    assert not check(encoder, x, causal=True).ok


@pytest.mark.slow
@pytest.mark.parametrize("leaks", [False, True])
def test_the_sequence_is_found_in_any_dimension(leaks):
    rnn, conv = nn.GRU(4, 4, bidirectional=leaks), nn.Conv1d(4, 4, 4, stride=2)
    for fn, shape, dim in [
        (rnn, (7, 5, 4), 0),
        (lambda x: conv(F.pad(x, (1, 1) if leaks else (2, 0))), (2, 4, 16), 2),
        (lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=not leaks), (2, 4, 6, 8), 2),
    ]:
        result = check(fn, torch.randn(shape), causal=True)
        assert (result.ok, result.details["sequence"][:5]) == (not leaks, f"dim {dim}")


@pytest.mark.parametrize("forgets", [False, True])
def test_a_causal_mask_that_is_lost_beside_padding(forgets):
    def attend(x, attention_mask):
        allowed = attention_mask[:, None].bool()
        allowed = allowed if forgets else allowed & torch.ones(x.shape[1], x.shape[1]).tril().bool()
        return (x @ x.mT).masked_fill(~allowed, -1e9).softmax(-1) @ x

    mask = (torch.arange(9) >= torch.tensor([[0], [3]])).long()
    assert check(attend, torch.randn(2, 9, 4), mask, causal=True).ok != forgets


@pytest.mark.parametrize("fault", ["", "documents"])
def test_documents_packed_by_their_positions(fault):
    positions = torch.tensor([[0, 1, 2, 3, 4, 5, 6, 7, 8, 9], [0, 1, 2, 3, 0, 1, 2, 0, 1, 2]])
    result = check(Decoder(fault), ids(), positions)
    assert alarms(result) == ([("error", "documents mixed", 4, "model.layers.1")] if fault else [])
    assert fault or "packed" in agreed(result)
    assert check(Decoder(fault), ids()).details["can_be_packed"] == (not fault)


@pytest.mark.parametrize("resets", [True, False])
def test_documents_packed_by_their_boundaries(resets):
    def scan(x, cu_seqlens):
        return torch.cat([part.cumsum(0) for part in x.split(cu_seqlens.diff().tolist())]) if resets else x.cumsum(0)

    assert check(scan, torch.randn(9, 4), torch.tensor([0, 4, 9])).ok == resets


@pytest.mark.parametrize("fault", ["", "no window"])
def test_a_decode_that_gives_only_the_last_token(fault):
    def decode(piece, state):
        output, state = model.decode(piece, state)
        return output[:, -1], state

    model = Decoder(fault, window=12)
    result = check(model, ids(), decode=decode)
    assert alarms(result) == ([("error", "cache", 12, "model.layers.1")] if fault else [])
    assert "in pieces" in agreed(result)


def test_a_decode_that_reads_only_one_token_is_not_given_more():
    def decode(piece, total):
        total = piece[:, 0] + (0 if total is None else total)
        return total, total

    result = check(lambda x: x.cumsum(1), torch.randn(2, 7, 3), decode=decode)
    assert (result.ok, "in pieces" in agreed(result), "token by token" in agreed(result)) == (True, False, True)


@pytest.mark.parametrize("resets", [True, False])
def test_a_cache_on_the_module_must_start_afresh(resets):
    class Stream(nn.GRU):
        hidden = None

        def decode(self, piece, state):
            output, self.hidden = self(piece, None if resets and state is None else self.hidden)
            return output, True

    model = Stream(3, 4, batch_first=True)
    result = check(lambda x: model(x)[0], torch.randn(2, 7, 3), decode=model.decode)
    assert [each[:3] for each in alarms(result)] == ([] if resets else [("error", "state kept", 0)])


@pytest.mark.slow
@pytest.mark.parametrize("leaks", [False, True])
def test_leaks_that_the_example_hides(leaks):
    gate = nn.Parameter(torch.zeros(1))

    def gated(x):
        return x + gate * F.scaled_dot_product_attention(x, x, x, is_causal=not leaks)

    def in_a_later_chunk(x):
        return torch.cat(
            [part.cumsum(1) + leaks * at * part.mean(1, True) for at, part in enumerate(x.split(64, 1))], 1
        )

    def beside_padding(x, attention_mask):
        return F.scaled_dot_product_attention(x, x, x, is_causal=not leaks or bool(attention_mask.all()))

    x, mask = torch.randn(2, 10, 4), torch.ones(2, 10, dtype=torch.long)
    for fn, *args in ((gated, x), (in_a_later_chunk, x), (beside_padding, x, mask)):
        assert [each[1] for each in alarms(check(fn, *args, causal=True))] == ["sees the future"] * leaks, fn


def test_attention_along_the_heads_is_no_pass():
    def attend(x):
        return F.scaled_dot_product_attention(*[layer(x).unflatten(2, (2, 4))] * 3, is_causal=True).flatten(2)

    layer = nn.Linear(8, 8)
    assert check(attend, torch.randn(2, 10, 8), causal=True).exit_status == 3


@pytest.mark.parametrize("counts_padding", [False, True])
def test_a_decode_that_holds_the_mask_is_tried_with_its_padding(counts_padding):
    def decode(piece, seen):
        seen = seen or 0
        stop = seen + piece.shape[1]
        positions = torch.arange(1, stop + 1)[None] if counts_padding and seen else mask[:, :stop].cumsum(1)
        return piece * positions[:, seen:, None], stop

    def model(x, attention_mask):
        return x * attention_mask.cumsum(1)[..., None]

    mask = (torch.arange(9) >= torch.tensor([[0], [3]])).long()
    result = check(model, torch.randn(2, 9, 4), mask, decode=decode)
    assert [each[:3] for each in alarms(result)] == [("error", "cache", 5)] * counts_padding


def test_the_outputs_of_pad_tokens_are_no_leak():
    def attend(ids):
        x, allowed = tokens(ids), (ids != 0)[:, None] & torch.ones(ids.shape[1], ids.shape[1]).tril().bool()
        return (x @ x.mT).masked_fill(~allowed, -1e9).softmax(-1) @ x

    tokens = nn.Embedding(50, 4)
    assert check(attend, ids() * (torch.arange(10) >= torch.tensor([[0], [3]])), causal=True).ok


def test_the_loss_of_each_next_token_is_no_leak():
    model = Decoder()
    result = check(lambda x: F.cross_entropy(model(x).mT, F.pad(x[:, 1:] % 16, (0, 1)), reduction="none"), ids())
    assert alarms(result) == []


@pytest.mark.parametrize("kept", [511, 510])
def test_a_long_window_that_has_no_name(kept):
    def decode(x, past):
        keys = x if past is None else torch.cat([past, x], 1)
        back = torch.arange(keys.shape[1])[-x.shape[1] :, None] - torch.arange(keys.shape[1])
        return ((back >= 0) & (back < 512)).to(x.dtype) @ keys, keys[:, -kept:]

    assert check(lambda x: decode(x, None)[0], torch.randn(1, 10, 2), decode=decode).ok == (kept == 511)


@pytest.mark.parametrize("time", [1, 2])
@pytest.mark.parametrize("ahead", [0, 1])
def test_time_is_told_from_the_sides_of_a_video(time, ahead):
    conv = nn.Conv3d(2, 2, 3)
    video = torch.randn(1, 2, 5, 6, 6).transpose(time, 2).contiguous()
    result = check(lambda x: conv(F.pad(x.transpose(time, 2), (1, 1, 1, 1, 2 - ahead, ahead))), video, causal=True)
    assert result.ok != ahead
    assert ahead or result.details["sequence"] == f"dim {time} of x"


def test_a_mask_shows_intent_only_if_it_is_causal():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1).eval()

    def local(x):
        return encoder(x, (torch.arange(x.shape[1])[:, None] - torch.arange(x.shape[1])).abs() > 2)

    def centred(x):
        mask = torch.arange(x.shape[1]) <= torch.arange(x.shape[1])[:, None]
        return F.scaled_dot_product_attention(x, x, x, mask) - x.mean(1, keepdim=True)

    assert [len(alarms(check(fn, torch.randn(2, 12, 8)))) for fn in (local, centred)] == [0, 1]


def test_a_table_that_a_longer_call_leaves_behind():
    class Scaled(nn.Module):
        longest = 16

        def forward(self, x):
            self.longest = max(self.longest, x.shape[1])
            return (x * (torch.arange(x.shape[1])[:, None] / self.longest).cos()).mean(1)

    model = Scaled().eval()
    assert [each[:2] for each in alarms(check(model, torch.randn(2, 8, 4)))] == [("error", "state kept")]
    assert model.longest == 16


def test_an_argument_that_is_overwritten_is_named():
    finding = check(lambda x: x.mul_(2).cumsum(1), torch.randn(2, 6, 4)).findings[0]
    assert (finding.kind, finding.data["where"], finding.data["op"]) == ("overwrites", "x", "mul_")


def test_our_own_cache_equals_the_full_pass():
    def decode(x, cache):
        cache = ks.kernels.KVCache() if cache is None else cache
        k, v = cache.append(x, x.sin())
        mask = torch.ones(x.shape[1], k.shape[1]).tril(k.shape[1] - x.shape[1]).bool()
        return F.scaled_dot_product_attention(x, k, v, mask), cache

    def attend(x):
        return F.scaled_dot_product_attention(x, x, x.sin(), is_causal=True)

    result = check(attend, torch.randn(2, 9, 4), decode=decode)
    assert result.ok
    assert agreed(result) >= {"token by token", "in pieces", "long"}


def test_what_cannot_be_judged_is_no_pass():
    model = Decoder()
    assert check(lambda x: model(x)[:, -1], ids(), causal=True).exit_status == 3
    assert check(lambda x: model(x).mean(), ids()).exit_status == 3
    bad = (3, lambda piece: piece, lambda piece, state: model(piece))
    for options in ({"causal": "yes"}, *({"decode": decode} for decode in bad)):
        with pytest.raises(ks.KernelscopeError, match=next(iter(options))):
            check(model, ids(), **options)


def test_it_joins_check_only_for_a_call_that_is_evidently_causal():
    def parts(is_causal):
        def attend(x):
            return F.scaled_dot_product_attention(x, x, x, is_causal=is_causal)

        result = ks.check(attend, (torch.randn(2, 2, 6, 4),), skip="layouts, empty, batch, precision")
        return [part.investigation for part in result.parts]

    assert ["check_sequence" in parts(is_causal) for is_causal in (True, False)] == [True, False]


def test_the_op_is_found_in_a_model_whose_name_has_a_dot():
    class Attention(nn.Module):
        def forward(self, x):
            return self.decode(x, None)[0]

        def decode(self, x, past):
            keys = x if past is None else torch.cat([past, x], 1)
            return F.scaled_dot_product_attention(x, keys, keys, is_causal=x.shape[1] > 1), keys

    model = Attention()
    result = ks.check_sequence(partial(model), (torch.randn(2, 12, 8),), decode=model.decode)
    assert [finding.data["op"] for finding in result.findings] == ["scaled_dot_product_attention"]


def case_with_decode():
    model = Decoder("slip")
    return model, (ids(),), {"decode": model.decode}


@pytest.mark.parametrize(
    "run",
    [
        lambda case: ks.check(case, skip="layouts, empty, batch, precision"),
        lambda case: ks.check_sequence(*ks.Session("sequence", {"target": case}).call_or(abs, ())),
        pytest.param(lambda case: ks.investigate(case, max_seconds=15), marks=pytest.mark.slow),
    ],
    ids=["check", "notebook", "investigate"],
)
def test_a_cases_decode_reaches_the_check(run):
    assert ("error", "cache", 1, "model.places") in alarms(run(case_with_decode))


def test_a_cases_decode_joins_check_with_no_other_sign_of_a_sequence():
    def case():
        return (lambda x, **_: x.cumsum(1)), (torch.randn(2, 7, 3),), {"decode": lambda piece, _: (piece.cumsum(1), 0)}

    assert [each[:2] for each in alarms(ks.check(case, skip="layouts, empty, batch, precision"))] == [
        ("error", "cache")
    ]


@pytest.mark.parametrize(
    ("fn", "decode", "is_passed"),
    [(lambda: 0, max, False), (lambda decode: 0, max, True), (lambda **rest: 0, max, True), (lambda: 0, True, True)],
)
def test_a_function_gets_a_cases_decode_if_it_can_take_it_or_it_is_no_callable(fn, decode, is_passed):
    _, _, kwargs = ks.Session("speed_up", {"target": lambda: (fn, (), {"decode": decode})}).call_or(abs, ())
    assert kwargs == ({"decode": decode} if is_passed else {})


def test_a_decode_of_the_functions_own_is_checked_as_part_of_it():
    def case():
        return (lambda z, **options: options["decode"](z)), (torch.randn(2, 4),), {"decode": lambda z: z.view(-1)}

    assert [finding.cause for finding in ks.check(case, only="layouts").findings] == ["layouts:raises:view"]


def test_a_mask_that_is_made_by_comparing_positions_joins_check():
    result = ks.check(Decoder("ahead"), (ids(),), skip="layouts, empty, batch, precision, repeat")
    assert [each[:3] for each in alarms(result)] == [("warning", "sees the future", 0)]


def built(kind, auto="AutoModelForCausalLM", **more):
    transformers = pytest.importorskip("transformers")
    sizes = {
        "vocab_size": 50,
        "hidden_size": 16,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
    }
    config = transformers.AutoConfig.for_model(kind, initializer_range=0.2, **sizes, **more)
    return getattr(transformers, auto).from_config(config).eval()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["mistral", "t5"])
def test_models_of_transformers_need_no_help(kind):
    if kind == "t5":
        model = built(kind, "AutoModelForSeq2SeqLM", d_ff=16, d_kv=8, num_decoder_layers=2, decoder_start_token_id=0)
        result = ks.check_sequence(model, (ids(),), {"decoder_input_ids": ids()}, max_seconds=SECONDS)
    else:
        result = check(built(kind, intermediate_size=32, num_key_value_heads=1, sliding_window=12), ids())
    assert (result.ok, alarms(result)) == (True, [])
    assert agreed(result) >= {"causal", "token by token", "in pieces", "generate", "static cache"}


@pytest.mark.slow
def test_torchs_own_transformer_passes_check():
    model, (source, target) = nn.Transformer(8, 2, 1, 1, 16).eval(), torch.randn(2, 7, 3, 8)
    kwargs = {"tgt_mask": model.generate_square_subsequent_mask(7)}
    assert alarms(ks.check(model, (source, target), kwargs, only="batch, sequence", max_seconds=SECONDS)) == []


@pytest.mark.slow
def test_no_length_is_made_up_at_which_positions_are_rescaled():
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    result = check(built("llama", intermediate_size=32, max_position_embeddings=32, rope_parameters=rope), ids())
    assert (result.ok, "long" in agreed(result)) == (True, True)


@pytest.mark.slow
def test_our_cache_for_transformers_equals_the_full_pass():
    model = built("llama", intermediate_size=32)

    def decode(piece, cache):
        cache = ks.kernels.KVCache.for_transformers(model) if cache is None else cache
        return model(piece, past_key_values=cache).logits, cache

    result = check(model, ids(), decode=decode)
    assert result.ok
    assert agreed(result) >= {"token by token", "in pieces", "long"}


@pytest.mark.slow
def test_a_layer_of_transformers_that_loses_its_positions_is_named():
    model = built("llama", intermediate_size=32)

    def forget(module, args, kwargs):
        cos, sin = kwargs["position_embeddings"]
        return args, kwargs | {"position_embeddings": (cos, sin if cos.shape[1] > 1 else -sin)}

    model.model.layers[0].self_attn.register_forward_pre_hook(forget, with_kwargs=True)
    assert alarms(check(model, ids())) == [("error", "cache", 1, "model.model.layers.0.self_attn")]
