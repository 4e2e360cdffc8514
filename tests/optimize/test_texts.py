"""A call that takes texts gets a plan for the tensors inside it, which serves other texts too."""

from importlib.metadata import version

import numpy
import pytest
import torch
from torch import nn

import kernelscope as ks
from kernelscope.call.call import Call
from kernelscope.call.subject import Subject
from kernelscope.optimize.speed_up import catalogue, runtimes
from kernelscope.optimize.speed_up.batches import _sorted_inside
from kernelscope.plans import edits, steps
from kernelscope.plans.plan import Step
from kernelscope.results.values import Named
from planning import MODEL, proved, runs_the_plan
from support import pasted

pytestmark = pytest.mark.slow

TEXTS = ["a fox", "the quick brown fox jumps over the dog", "a lazy dog", "hi", "seven wizards", "brew", "x y", "queen"]
OTHERS = (["one"], ["two words", "", "größer 😀"], TEXTS[::-1] * 9, [TEXTS[1] * 5, "short"])


class Tokens(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.layer = nn.Embedding(256, 32), nn.Linear(32, 32)

    def forward(self, input_ids, attention_mask):
        return self.layer(self.embedding(input_ids)).tanh()


class Encoder(nn.Module):
    """As a sentence transformer, it sets its own modes, calls `forward` itself, and answers with an array."""

    def __init__(self, pools_the_padding=False):
        super().__init__()
        self.tokens, self.pools_the_padding = Tokens(), pools_the_padding

    @torch.inference_mode()
    def encode(self, texts):
        self.eval()
        ids = nn.utils.rnn.pad_sequence([torch.tensor([1, *text.encode()]) for text in texts], batch_first=True)
        mask = (ids > 0).long()
        weights = torch.ones_like(mask) if self.pools_the_padding else mask
        return (self.tokens.forward(input_ids=ids, attention_mask=mask) * weights[..., None]).sum(1).numpy()

    def labels(self, texts):
        return self.encode(texts).argmax(1)


def sorting_changes(fn):
    return _sorted_inside(Subject.of(Call(fn, (TEXTS,), {})))


def test_a_plan_serves_other_texts_and_follows_the_weights():
    model = Encoder()
    how = {"runtime": "onnxruntime", "version": version("onnxruntime"), "names": {"tokens": [[0, 1], [0, 1]]}}
    plan = Step(edits.modules_on_runtime, model=MODEL, **how), *sorting_changes(model.encode)[0].steps
    proved(model.encode, (TEXTS,), *plan).save("plan.json")
    assert model.training
    planned = ks.apply(ks.load("plan.json"), model.encode)
    assert not runs_the_plan(planned, TEXTS)  # it is for the mode that this first call sets
    assert all(runs_the_plan(planned, texts) for texts in OTHERS)
    model.tokens.layer.weight.data.neg_()
    assert not runs_the_plan(planned, TEXTS)
    assert not runs_the_plan(planned, tuple(TEXTS))
    assert runs_the_plan(planned, TEXTS)
    model.tokens.layer.train()
    assert not runs_the_plan(planned, TEXTS)


class Stretching(Tokens):
    """Beyond 200 tokens, it scales its positions to the padded length. It needs three tokens."""

    def forward(self, input_ids, attention_mask):
        length = input_ids.shape[1]
        positions = torch.arange(length) * min(1, 200 / length) + input_ids[:, 2:3].amax(1, keepdim=True) * 0
        return super().forward(input_ids, attention_mask) + positions[:, :, None].sin()


@pytest.mark.filterwarnings("ignore:This call runs whole")
def test_trimming_keeps_the_answer_for_texts_too_long_or_too_short_to_trim():
    model = Encoder().eval()
    model.tokens = Stretching().eval()
    planned = ks.apply(proved(model.encode, (TEXTS,), *sorting_changes(model.encode)[0].steps), model.encode)
    assert runs_the_plan(planned, [*TEXTS, "long " * 60])
    assert not runs_the_plan(planned, ["a", "b", "", "d", *TEXTS])


def test_trimming_is_refused_where_the_padding_counts_or_could_count_unseen():
    model = Encoder(pools_the_padding=True)
    assert proved(model.encode, (TEXTS,), *sorting_changes(model.encode)[0].steps).details["plan"] is None
    assert not sorting_changes(model.labels)


def test_texts_that_are_options_are_proved_for_themselves_alone():
    x = torch.randn(4, 4)

    def reduce(names):
        return [getattr(x, name)() for name in names]

    planned = ks.apply(proved(reduce, (["mean", "sum"],), Step(steps.with_threads, threads=1)), reduce)
    assert runs_the_plan(planned, ["mean", "sum"])
    assert not runs_the_plan(planned, ["amax", "std"])


def test_a_call_that_computes_otherwise_once_it_has_set_the_mode_gets_no_graph():
    layer = nn.Linear(4, 4)

    def call(x):
        y = layer(x * 2 if layer.training else x)
        layer.eval()
        return y

    how = {"runtime": "onnxruntime", "version": version("onnxruntime"), "names": {"": [[0]]}}
    with torch.no_grad():
        result = proved(call, (torch.randn(3, 4),), Step(edits.modules_on_runtime, model=Named("layer"), **how))
    assert result.details["plan"] is None


def test_speed_up_tries_a_runtime_and_trimming_with_gradients_on_outside(monkeypatch):
    monkeypatch.setattr(catalogue, "MIN_COMPILED_SECONDS", float("inf"))
    monkeypatch.setattr(runtimes, "MIN_SECONDS", 0)
    monkeypatch.setenv("KERNELSCOPE_RUNTIMES", "onnxruntime")
    model = Encoder()
    result = ks.speed_up(model.encode, (TEXTS,))
    timed = {row["change"].split(" + ")[-1] for row in result.rows if row["seconds"]}
    assert {"ONNX Runtime for model.tokens", "batches of 4 sorted by length in model.tokens"} <= timed
    numpy.testing.assert_allclose(ks.apply(result, model.encode)(OTHERS[1]), model.encode(OTHERS[1]), atol=1e-5)


class Classifier:
    """As a pipeline, it takes one text, and draws a seed for its loader."""

    def __init__(self, **loading):
        self.model, self.loading = Tokens().eval(), loading

    @torch.no_grad()
    def __call__(self, text):
        batches = torch.utils.data.DataLoader([torch.tensor([*text.encode()])], **self.loading)
        return [self.model(ids, ids > 0).mean() for ids in batches]


def test_a_loader_without_workers_or_shuffling_draws_nothing_that_counts():
    def draws(**loading):
        return Subject.of(Call(Classifier(**loading), ("two words",), {})).behavior.draws

    assert [draws(), draws(shuffle=True)] == [False, True]


def test_a_plan_for_one_text_serves_a_single_word_and_its_code_needs_only_the_callable():
    fn = Classifier()
    how = {"runtime": "onnxruntime", "version": version("onnxruntime"), "names": {"": [[1], [1]]}}
    result = proved(fn, ("two words",), Step(edits.modules_on_runtime, model=Named("self.model"), **how))
    planned = ks.apply(result, fn)
    assert all(runs_the_plan(planned, text) for text in ("good", "很好", "a much longer text than the example"))
    torch.testing.assert_close(pasted(result, fn=fn)("fine"), fn("fine"))


def test_padding_counts_as_tried_only_if_the_trimmed_pieces_ran():
    model, texts = Encoder().eval(), ["a", *TEXTS]
    model.tokens = Stretching().eval()
    changes = _sorted_inside(Subject.of(Call(model.encode, (texts,), {})))
    assert {change.steps[0].settings["widest"] for change in changes} == {1 + max(map(len, texts))}
