"""Every check against every way that people write a call, each with a planted fault and a healthy twin.

`--whole-matrix` runs every combination. Without it, those that are slow run only as `FORKED` and `SENT` list them.
"""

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
from kernelscope.worker.worker import can_fork
from support import BASIC, alarms, errors, only_error, replayed, scrambles

pytestmark = pytest.mark.slow


def healthy(x):
    return x


def loses_a_dimension(x):
    """An early return that forgets the shape."""
    return x if len(x) else x[:, :1, None]


def centres_each_chunk(x):
    return x - x.float().mean(0).to(x.dtype)


FAULTS = {"layouts": scrambles, "empty": loses_a_dimension}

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

# These do not apply, or the twin has a fault of its own. Each has a test below.
LEFT_OUT = {
    ("batch", "training step"),
    ("precision", "8-bit"),
    ("precision", "training step"),
    ("precision", "masked"),
    ("compile", "unnamed"),
}

FORKED = {
    "layouts": SHAPES,
    "empty": SHAPES,
    "batch": SHAPES,
    "precision": SHAPES,
    "repeat": SHAPES,
    "compile": ["closure", "global", "dataclass", "training step", "checkpoint", "random", "bfloat16"],
}

# Every check sends a call in the same way, and each time a new Python has to import torch.
SENT = {
    "layouts": ["global", "unnamed", "method", "partial", "activation", "training step", "checkpoint"],
    "empty": ["dataclass", "8-bit", "mask of bytes", "float16"],
    "batch": ["mapping", "masked"],
    "precision": ["module", "bfloat16"],
    "repeat": ["random", "vmap"],
    "compile": ["closure"],
}


def combinations(checks, is_whole):
    for route, usual in {"forked": FORKED, "sent": SENT}.items():
        for check in checks:
            shapes = SHAPES if is_whole else usual[check]
            yield from ((check, shape, route) for shape in shapes if (check, shape) not in LEFT_OUT)


def pytest_generate_tests(metafunc):
    if mark := metafunc.definition.get_closest_marker("matrix"):
        chosen = list(combinations(mark.args, metafunc.config.getoption("--whole-matrix")))
        metafunc.parametrize(("check", "shape", "route"), chosen, indirect=["route"])


@pytest.mark.parametrize("usual", [FORKED, SENT], ids=["forked", "sent"])
def test_by_either_route_every_check_and_every_shape_is_run(usual):
    pairs = {(check, shape) for check, shapes in usual.items() for shape in shapes} - LEFT_OUT
    assert {check for check, _ in pairs} == {*BASIC, *OTHER_WAYS}
    assert {shape for _, shape in pairs} == set(SHAPES)


@pytest.fixture(autouse=True)
def _device(request):
    device = request.config.getoption("--device")
    with contextlib.nullcontext() if device == "cpu" else torch.device(device):
        yield


@pytest.fixture
def route(request):
    """A call that is sent is pickled, and rebuilt in a fresh process."""
    if request.param == "forked" and not can_fork():
        pytest.skip("this process cannot fork")
    if request.param == "sent" and can_fork():
        request.getfixturevalue("cannot_fork")


def state_of(fn, argument):
    """What a later call would find, by making one."""
    torch.manual_seed(1)
    return fn(argument)


@pytest.mark.matrix(*BASIC)
def test_the_planted_fault_is_found_and_its_repro_shows_it(check, shape, route):
    fn, argument = SHAPES[shape](FAULTS[check], check == "layouts")
    result = ks.check(fn, (argument,), only=check)
    (finding,) = (finding for finding in result.findings if finding.severity == "error")
    assert (finding.kind, finding.cause.split(":")[0], result.ok) == ("wrong", check, False)
    assert result.summary.startswith("WRONG")
    assert "args[" not in finding.summary + finding.advice
    assert replayed(finding, fn, (argument,)) == "wrong"


@pytest.mark.parametrize("shape", ["activation", "training step", "checkpoint", "random", "8-bit", "bfloat16"])
def test_a_fault_in_the_ops_gets_a_script(shape):
    fn, argument = SHAPES[shape](loses_a_dimension, False)
    finding = only_error(ks.check(fn, (argument,), only="empty"))
    assert finding.script, finding.data["no_script"]


@pytest.mark.parametrize("shape", SHAPES)
def test_a_fault_in_the_python_between_the_ops_gets_no_script(shape):
    """`scrambles` chooses its ops by the strides, and each of those ops is right."""
    fn, argument = SHAPES[shape](scrambles, True)
    assert only_error(ks.check(fn, (argument,), only="layouts")).script is None


@pytest.mark.matrix(*BASIC)
def test_the_healthy_twin_passes_with_its_values_judged(check, shape, route):
    fn, argument = SHAPES[shape](healthy, check == "layouts")
    result = ks.check(fn, (argument,), only=check)
    assert (result.ok, result.untested) == (True, []), result
    assert [each for each in result.findings if each.severity != "note" and each.kind != "refuses"] == []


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

# The op in each planted fault. That of `compile` exists only in compiled code, where no op can be named.
PLANTED_OP = {"batch": "mean", "compile": None, "precision": "mul", "repeat": "flip"}


def checked(check, shape, op):
    fn, argument = SHAPES[shape](op, False)
    return OTHER_WAYS[check][0](fn, (argument,), max_seconds=300)


def faulty_ops(result):
    return [finding.data.get("op") for finding in errors(result)]


@pytest.mark.matrix(*OTHER_WAYS)
def test_another_way_of_running_finds_its_fault_and_passes_the_twin(check, shape, route):
    found, twin = checked(check, shape, OTHER_WAYS[check][1]), checked(check, shape, healthy)
    assert PLANTED_OP[check] in faulty_ops(found), found
    assert alarms(twin) == [], twin
    assert twin.ok, twin


@pytest.mark.parametrize(("check", "shape"), [("batch", "training step"), ("precision", "8-bit")])
def test_a_check_that_does_not_apply_says_so(check, shape):
    assert checked(check, shape, OTHER_WAYS[check][1]).summary == "It does not apply."


def test_in_float16_adams_small_update_is_lost_and_does_not_hide_a_planted_overflow():
    assert faulty_ops(checked("precision", "training step", healthy)) == ["addcdiv_"]
    assert "mul" in faulty_ops(checked("precision", "training step", overflows))


def test_in_float16_a_mask_of_minus_1e9_does_not_fit():
    assert faulty_ops(checked("precision", "masked", healthy)) == ["index_fill"]


def test_a_weight_behind_a_cache_is_drawn_anew_in_compiled_code():
    fn, argument = hidden(healthy, False)
    is_wrong = not torch.allclose(torch.compile(fn, backend="aot_eager")(argument), fn(argument))
    torch.compiler.reset()
    assert bool(errors(checked("compile", "unnamed", healthy))) == is_wrong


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
@pytest.mark.parametrize("shape", SHAPES)
def test_the_tuner_judges_it_and_leaves_it_as_it_was(shape, op):
    torch.manual_seed(0)
    untouched = state_of(*SHAPES[shape](op, False))
    torch.manual_seed(0)
    fn, argument = SHAPES[shape](op, False)
    result = ks.tune_chunks(in_chunks(fn, argument), (), max_chunk_size=4, objective="largest", budget="1MiB")
    if shape in ("random", "training step"):
        assert (result.findings, result.chunk_size) == ([], 4)
        assert op is healthy or "random numbers" in result.untested[0].reason
    else:
        assert [finding.kind for finding in result.findings] == ([] if op is healthy else ["wrong"]), result
    torch.testing.assert_close(state_of(fn, argument), untouched, rtol=0, atol=0)
