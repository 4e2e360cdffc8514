"""Outputs as people return them."""

import array
import collections
import dataclasses
import enum
import io
import json
import threading
import time
import uuid

import numpy
import pandas
import pytest
import torch
from PIL import Image
from torch import nn

import kernelscope as ks
from support import errors, scrambles

Size = enum.Enum("Size", "SMALL LARGE")


@dataclasses.dataclass
class Prediction:
    scores: list
    size: Size


def pixels(x):
    return (x * 255).byte().numpy()


def png(x):
    Image.fromarray(pixels(x)).save(file := io.BytesIO(), "png")
    return file


FORMS = {
    "picture": lambda x: Image.fromarray(pixels(x)),
    "picture with a palette": lambda x: Image.fromarray(pixels(x)).convert("P"),
    "DataFrame": lambda x: pandas.DataFrame({"score": x[:, 1].numpy(), "name": list("abcd")}),
    "labels in a DataFrame": lambda x: pandas.DataFrame({"label": [f"class {i}" for i in x.argmax(1).tolist()]}),
    "index of a Series": lambda x: pandas.Series([1, 2, 3, 4], x.argmax(1).tolist()),
    "array": lambda x: x.numpy(),
    "array of objects": lambda x: numpy.array([x[0].tolist(), "name"], dtype=object),
    "masked array": lambda x: numpy.ma.masked_less(x.numpy(), 0.5),
    "array.array": lambda x: array.array("d", x.flatten().tolist()),
    "bytes": lambda x: pixels(x).tobytes(),
    "file in memory": png,
    "text": lambda x: " ".join(map(str, x.argmax(1).tolist())),
    "JSON": lambda x: json.dumps({"scores": x.tolist()}),
    "set": lambda x: set(x.flatten().topk(3).indices.tolist()),
    "deque": lambda x: collections.deque(x),
    "dataclass": lambda x: Prediction(x.tolist(), Size.SMALL),
    "keys": lambda x: {f"best is {x.flatten().argmax()}": 1.5},
    "distribution": lambda x: torch.distributions.Normal(x, 1),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_fault_shows_through_it_and_the_twin_passes(form):
    def checked(op):
        with torch.no_grad():
            return ks.check(lambda x: FORMS[form](op(x.detach())), (torch.rand(4, 6),), only="layouts")

    assert errors(checked(scrambles))
    twin = checked(lambda x: x.softmax(0).contiguous())
    assert (twin.ok, twin.findings, twin.untested) == (True, [], [])


@pytest.mark.parametrize(
    "hide",
    [lambda x: (row for row in x), lambda x: lambda: x, lambda x: threading.Lock()],
    ids=["generator", "closure", "C"],
)
def test_what_cannot_be_compared_is_no_pass_even_beside_a_tensor(hide):
    result = ks.check(lambda x: (x * 2, hide(x)), (torch.rand(4, 6),), only="repeat")
    assert (result.ok, [(item.what, item.code) for item in result.untested]) == (
        False,
        [("output[1]", "cannot be compared")],
    )


def test_bytes_that_any_rounding_changes_are_no_pass_if_they_differ():
    assert not ks.check(lambda x: scrambles(x.detach()).numpy().tobytes(), (torch.rand(4, 6),), only="layouts").ok


def test_what_was_there_before_the_call_is_no_part_of_its_answer():
    model, lock = nn.Linear(6, 2), threading.Lock()
    result = ks.check(lambda x: (model(x), model, lock, None, x.dtype, torch.relu), (torch.rand(4, 6),), only="repeat")
    assert (result.ok, result.untested) == (True, [])


def test_a_time_beside_the_answer_is_left_out_and_other_noise_is_no_pass():
    def checked(beside):
        return ks.check(lambda x: (x * 2, beside()), (torch.rand(4, 6),), only="layouts")

    timed = checked(lambda: f"took {time.perf_counter_ns()} ns")
    assert (timed.ok, [item.code for item in timed.untested]) == (True, ["a clock's reading"])
    assert not checked(lambda: uuid.uuid4().hex).ok


def test_a_cache_is_no_answer_for_a_sample():
    class RollingCache:
        def __init__(self, x):
            self.keys = x.roll(1, 0)

    assert ks.check_batch(lambda x: (x * 2, RollingCache(x)), (torch.rand(4, 6),)).findings == []


def test_the_state_of_a_transformers_model_is_a_cache_even_as_a_plain_list():
    class ModelOutput(dict):
        pass

    def checked(kind):
        return ks.check_batch(lambda x: kind(logits=x * 2, state=[x.roll(1, 0)]), (torch.rand(4, 6),))

    assert (checked(ModelOutput).ok, checked(dict).ok) == (True, False)
