"""Every check against every way that people write a call, each with a planted fault and a healthy twin."""

import contextlib
import dataclasses
import functools
from collections import UserDict, namedtuple

import pytest
import torch
from torch import nn, randn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import kernelscope as ks
from kernelscope.process.worker import can_fork
from support import BASIC, alarms, errors, scrambles

pytestmark = pytest.mark.slow


def healthy(x):
    return x


def loses_a_dimension(x):
    """An early return that forgets the shape."""
    return x if len(x) else x[:, :1, None]


def centres_each_chunk(x):
    return x - x.float().mean(0).to(x.dtype)


FAULTS = {"layouts": scrambles, "empty": loses_a_dimension, "chunks": centres_each_chunk}

WEIGHT = OP = None


@dataclasses.dataclass(frozen=True, slots=True)
class Batch:
    x: torch.Tensor


class Scaled(nn.Module):
    """The op meets the input, or with `of_weight` only the weight."""

    def __init__(self, op, of_weight):
        super().__init__()
        self.weight = nn.Parameter(randn(6, 6))
        self.on_input, self.on_weight = (healthy, op) if of_weight else (op, healthy)

    def forward(self, x, scale=1):
        return self.on_input(x @ self.on_weight(self.weight)) * scale


def closure(op, of_weight):
    model = Scaled(op, of_weight)
    return lambda x: model(x), randn(4, 6)


def through_globals(x):
    return OP(x, WEIGHT)


def with_globals(op, of_weight):
    global WEIGHT, OP
    WEIGHT, OP = randn(6, 6), (lambda x, w: x @ op(w)) if of_weight else (lambda x, w: op(x @ w))
    return through_globals, randn(4, 6)


class Pipeline:
    def __init__(self, model):
        self.stages = {"only": [model]}

    def predict(self, x):
        return self.stages["only"][0](x)


def hidden(op, of_weight):
    """No name leads to this weight."""
    weight = functools.cache(lambda: randn(6, 6))
    weight()
    return lambda x: x @ op(weight()) if of_weight else op(x @ weight()), randn(4, 6)


class Trainer:
    def __init__(self, op, of_weight):
        self.model = nn.Sequential(Scaled(op, of_weight), nn.Dropout(0.2))
        self.optimizer = torch.optim.AdamW(self.model.parameters())
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.5)

    def step(self, x):
        output = self.model(x)
        output.square().sum().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.scheduler.step()
        return output.detach()


def training_step(op, of_weight):
    trainer = Trainer(op, of_weight)
    trainer.step(randn(4, 6))
    return trainer.step, randn(4, 6)


def checkpointed(op, of_weight):
    model = Scaled(op, of_weight)
    return lambda x: checkpoint(model, x, use_reentrant=True), randn(4, 6, requires_grad=True)


def with_history(op, of_weight):
    pair = namedtuple("Pair", "x other")(nn.Linear(2, 6)(randn(4, 2)), None)
    return lambda pair: op(pair.x).tanh(), pair


SHAPES = {
    "closure": closure,
    "global": with_globals,
    "unnamed": hidden,
    "method": lambda op, of_weight: (Pipeline(Scaled(op, of_weight)).predict, randn(4, 6)),
    "partial": lambda op, of_weight: (functools.partial(Scaled(op, of_weight).forward, scale=2), randn(4, 6)),
    "dataclass": lambda op, _: (lambda batch: op(batch.x).exp(), Batch(randn(4, 6))),
    "mapping": lambda op, _: (lambda batch: {"y": op(batch["x"]).exp()}, UserDict(x=randn(4, 6))),
    "activation": with_history,
    "module": lambda op, of_weight: (Scaled(op, of_weight), randn(4, 6)),
    "training step": training_step,
    "checkpoint": checkpointed,
    "vmap": lambda op, _: (lambda x: op(torch.vmap(torch.sin)(x)), randn(4, 6)),
    "random": lambda op, _: (lambda x: functional.dropout(op(x)), randn(8, 16)),
    "masked": lambda op, _: (lambda x: op(x * 2).index_fill(-1, torch.tensor(0), -1e9), randn(4, 6)),
    "8-bit": lambda op, _: (lambda x: op(x) // 2, torch.randint(256, (8, 16), dtype=torch.uint8)),
    "mask of bytes": lambda op, _: (lambda x: (op(x) > 0).byte(), randn(8, 16)),
    "bfloat16": lambda op, _: (lambda x: op(x).cumsum(-1), randn(4, 6).bfloat16()),
    "float16": lambda op, _: (lambda x: op(x).softmax(-1), randn(4, 6).half()),
}

every_shape = pytest.mark.parametrize("shape", SHAPES)
every_check = pytest.mark.parametrize("check", BASIC)


@pytest.fixture(autouse=True)
def _device(request):
    device = request.config.getoption("--device")
    with contextlib.nullcontext() if device == "cpu" else torch.device(device):
        yield


@pytest.fixture(params=["as it comes", "sent"])
def route(request):
    """A call that is sent is pickled, and rebuilt in a fresh process."""
    if request.param == "sent":
        if not can_fork():
            pytest.skip("it is sent as it comes")
        request.getfixturevalue("cannot_fork")


def state_of(fn, argument):
    """What a later call would find, by making one."""
    torch.manual_seed(1)
    return fn(argument)


@every_check
@every_shape
def test_the_planted_fault_is_found_and_its_repro_shows_it(check, shape, route):
    fn, argument = SHAPES[shape](FAULTS[check], check == "layouts")
    result = ks.check(fn, (argument,), only=check)
    (finding,) = (finding for finding in result.findings if finding.severity == "error")
    assert (finding.kind, finding.cause.split(":")[0], result.ok) == ("wrong", check, False)
    assert result.summary.startswith("WRONG")
    assert "args[" not in finding.summary + finding.advice
    if (shape, check) == ("unnamed", "layouts"):
        assert finding.repro is None
    else:
        with pytest.raises(AssertionError):
            exec(finding.repro, {"fn": fn, "args": (argument,), "kwargs": {}})


@every_check
@every_shape
def test_the_healthy_twin_passes_with_its_values_judged(check, shape, route):
    fn, argument = SHAPES[shape](healthy, check == "layouts")
    result = ks.check(fn, (argument,), only=check)
    assert (result.ok, result.untested) == (True, []), result
    assert [finding for finding in result.findings if finding.severity != "note"] == []


def differs_on_threads(x):
    return x if torch.get_num_threads() == 1 else x.flip(-1)


def differs_when_compiled(x):
    return x.flip(-1) if torch.compiler.is_compiling() else x


def overflows(x):
    large = x * 1000 * 1000
    return x + (large - large)


OTHER_WAYS = {
    "batch": (ks.check_batch, centres_each_chunk),
    "compile": (functools.partial(ks.check_compile, options={"backend": "aot_eager"}), differs_when_compiled),
    "precision": (functools.partial(ks.check_precision, dtypes="float16"), overflows),
    "repeat": (ks.check_repeat, differs_on_threads),
}
DOES_NOT_APPLY = {("batch", "training step"), ("precision", "8-bit")}

# These twins have a fault of their own: Adam's small updates and -1e9 do not fit float16, and torch compiles through
# the cache, so that each call draws a new weight.
WRONG_ANYWAY = {("precision", "training step"), ("precision", "masked"), ("compile", "unnamed")}


@pytest.mark.parametrize("way", OTHER_WAYS)
@every_shape
def test_another_way_of_running_finds_its_fault_and_passes_the_twin(way, shape):
    check, fault = OTHER_WAYS[way]

    def checked(op):
        fn, argument = SHAPES[shape](op, False)
        return check(fn, (argument,), max_seconds=300)

    if (way, shape) in DOES_NOT_APPLY:
        assert checked(fault).summary == "It does not apply."
    elif (way, shape) in WRONG_ANYWAY:
        assert errors(checked(healthy))
    else:
        found, twin = checked(fault), checked(healthy)
        assert errors(found), found
        assert alarms(twin) == [], twin
        assert twin.ok is ((way, shape) != ("batch", "random")), twin  # in another place a sample draws other numbers


def in_chunks(fn, argument):
    """The same call on a few rows at a time."""

    def rows(start, stop):
        if isinstance(argument, Batch):
            return Batch(argument.x[start:stop])
        if isinstance(argument, UserDict):
            return UserDict(x=argument["x"][start:stop])
        return argument._replace(x=argument.x[start:stop]) if isinstance(argument, tuple) else argument[start:stop]

    def chunked(chunk_size):
        parts = [fn(rows(start, start + chunk_size)) for start in range(0, 4, chunk_size)]
        return torch.cat([part["y"] if isinstance(part, dict) else part for part in parts])

    return chunked


@pytest.mark.parametrize("op", [healthy, centres_each_chunk])
@every_shape
def test_the_tuner_judges_it_and_leaves_it_as_it_was(shape, op):
    torch.manual_seed(0)
    untouched = state_of(*SHAPES[shape](op, False))
    torch.manual_seed(0)
    fn, argument = SHAPES[shape](op, False)
    result = ks.tune_chunks(in_chunks(fn, argument), (), max_chunk_size=4, objective="largest", budget="1MiB")
    if shape in ("random", "training step"):
        assert (result.findings, "random numbers" in result.untested[0].reason) == ([], True)
    else:
        assert [finding.kind for finding in result.findings] == ([] if op is healthy else ["wrong"]), result
    torch.testing.assert_close(state_of(fn, argument), untouched, rtol=0, atol=0)
