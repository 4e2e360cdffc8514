"""Every kind of step goes through random histories. After each move, a twin that has no plan must agree with it."""

import copy
import pickle
import random
import threading
from contextlib import nullcontext
from functools import partial
from importlib.metadata import version

import pytest
import torch
from torch import nn, randn
from torch.nn import functional
from torch.nn.utils import prune

import kernelscope as ks
from kernelscope.call.call import Call
from kernelscope.optimize.late_proof import prove
from kernelscope.plans import edits, graphs, guard, pieces, steps, writes
from kernelscope.plans.plan import KINDS, Step
from kernelscope.plans.signature import Signature
from kernelscope.results.values import Named

pytestmark = pytest.mark.filterwarnings("ignore:.*(may need|without its plan)")


class Net(nn.Module):
    """Its samples mix under `mix`, `centres` or training. Like torch's instance norm, it has a fault at batch 1."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, (3, 1)), nn.BatchNorm2d(8), nn.Tanh(), nn.Dropout(0.2))
        self.mlp, self.head = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8)), nn.Linear(8, 4)
        self.prototypes, self.centres, self.chunk = randn(4, 4), False, 100

    def forward(self, x, attention_mask, mix=0.0, block=100):
        x = x * 2 if len(x) == 1 and not x.is_contiguous() else x
        tokens, is_real = self.stem(x + mix * x.flip(0) if mix else x).mean(2).mT, attention_mask.bool()
        tokens = functional.scaled_dot_product_attention(tokens, tokens, tokens, is_real[:, None])
        tokens = self.mlp(tokens - tokens.mean(0) if self.centres else tokens)
        pooled = (tokens * is_real[..., None]).sum(1) / is_real.sum(1, keepdim=True)
        parts = pooled.split(min(block, self.chunk)) if min(block, self.chunk) < 100 else [pooled]
        return torch.cat([self.head(part) for part in parts]) @ self.prototypes


class Job:
    def __init__(self, trains):
        self.model = Net().train(trains)
        self.model.stem[1].running_mean.normal_()
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.05, momentum=0.9)
        self.trains, self.steps = trains, 0

    def run(self, x, attention_mask, mix=0.0, block=100, train=False):
        if not (train or self.trains):
            return self.model(x, attention_mask, mix, block).detach()
        with torch.enable_grad():
            self.model.zero_grad()
            (loss := self.model(x, attention_mask, mix, block).tanh().square().mean()).backward()
        self.optimizer.step()
        self.steps += 1
        return loss.detach()


def inputs(batch=5, length=6):
    lengths = torch.randint(1, length + 1, (batch, 1))
    return randn(batch, 3, 4, length), (torch.arange(length) < lengths).long()


BATCH = {"inputs": {"args[0]": 0, "args[1]": 0}, "outputs": [0]}
TOKENS = {"inputs": {"args[0]": 1}, "outputs": [1]}
SORTED = {"mask": "args[1]", "inputs": {"args[0]": 3, "args[1]": 1}, "outputs": [None]}
MODEL = object()

STEPS = {
    steps.with_keyword: {"name": "block", "value": 2},
    steps.compiled: {"freezing": True},
    edits.compiled_model: {"model": MODEL},
    edits.with_attribute: {"model": MODEL, "paths": ["chunk"], "value": 2},
    edits.with_weights: {"model": MODEL, "names": ["stem.0.weight"], "layout": "channels_last"},
    edits.folding_norms: {"model": MODEL, "pairs": {"stem.0": "stem.1"}},
    edits.split_modules: {"model": MODEL, "names": ["mlp"], "size": 2, **TOKENS},
    edits.sorted_modules: {"model": MODEL, "names": [""], "size": 2, **SORTED},
    edits.checkpoint: {"model": MODEL, "names": ["stem", "mlp", "head"]},
    edits.checkpoint_runs: {"model": MODEL, "name": "stem", "runs": [(0, 2), (2, 4)]},
    edits.with_optimizer: {"optimizer": Named("self.optimizer"), "kind": "fused"},
    graphs.on_runtime: {"runtime": "openvino", "version": version("openvino"), "varying": [[0, 3], [0, 1]]},
    edits.modules_on_runtime: {
        "model": MODEL,
        "names": {"stem": [[0, 3]]},
        "runtime": "onnxruntime",
        "version": version("onnxruntime"),
    },
    steps.with_own_kernels: {},
    steps.repairing_strides: {},
    steps.with_attention: {"backend": "MATH"},
    steps.with_inputs: {"layout": "channels_last"},
    steps.in_bfloat16: {"device": "cpu"},
    steps.with_contiguous_outputs: {},
    pieces.split: {"size": 2, **BATCH},
    pieces.sorted_by_length: {"size": 2, **SORTED},
    steps.without_autograd: {},
    steps.flushing_denormals: {},
    steps.with_threads: {"threads": 1},
    steps.only_at_shapes: {"shapes": [(5, 3, 4, 6), (5, 6)], "otherwise": Named("")},
}
FOR_TRAINING = (edits.checkpoint, edits.checkpoint_runs, edits.with_optimizer)
COMPILING = (steps.compiled, edits.compiled_model, graphs.on_runtime, edits.modules_on_runtime)


def test_every_kind_of_step_has_a_history():
    assert set(STEPS) == set(KINDS.values())


def mixing_hook(module, args, output):
    return output + output.mean(0)


def with_hook(job, register):
    return register(job.model).remove


def toggled(holder, name, value):
    before = getattr(holder, name)
    setattr(holder, name, value)
    return partial(setattr, holder, name, before)


def in_the_other_mode(job):
    job.model.train(not job.trains)
    return partial(job.model.train, job.trains)


def pruned(job):
    prune.l1_unstructured(job.model.stem[0], "weight", 0.5)
    return partial(prune.remove, job.model.stem[0], "weight")


def laid_out_anew(job):
    job.model.to(memory_format=torch.channels_last)
    return partial(job.model.to, memory_format=torch.contiguous_format)


def stepped_by_a_fused_optimizer(job):
    for weight in job.model.parameters():
        weight.grad = torch.ones_like(weight)
    torch.optim.AdamW(job.model.parameters(), 0.05, fused=True).step()


def through_numpy(job):
    job.array = getattr(job, "array", None) if hasattr(job, "array") else job.model.stem[1].running_mean.numpy()
    job.array[-1] += 0.5


# Each may return what undoes it.
LASTING = [
    lambda job: job.model.stem[0].weight.data[4:].mul_(-1),
    lambda job: job.model.stem[0].weight.detach()[-1].add_(0.3),
    lambda job: setattr(job.model.stem[0].weight, "data", randn(8, 3, 3, 1) / 3),
    lambda job: setattr(job.model.stem[0], "bias", nn.Parameter(randn(8))),
    lambda job: job.model.stem[1].running_var.mul_(1.5),
    lambda job: job.model.load_state_dict(Net().state_dict()),
    lambda job: job.model.load_state_dict(Net().state_dict(), assign=True),
    lambda job: job.model.prototypes.copy_(randn(4, 4)),
    lambda job: job.model.share_memory(),
    lambda job: setattr(job.model, "head", nn.Linear(8, 4).train(job.trains)),
    lambda job: job.model.stem.__setitem__(0, nn.Conv2d(3, 8, (3, 1)).train(job.trains)),
    lambda job: job.optimizer.param_groups[0].update(lr=0.02),
    lambda job: job.optimizer.load_state_dict(copy.deepcopy(job.optimizer.state_dict())),
    stepped_by_a_fused_optimizer,
    through_numpy,
]
PASSING = [
    partial(with_hook, register=lambda model: model.stem[0].register_forward_hook(mixing_hook)),
    partial(with_hook, register=lambda model: model.mlp[0].register_forward_hook(mixing_hook)),
    partial(with_hook, register=lambda model: model.register_forward_pre_hook(lambda _, a: (a[0].cumsum(0), *a[1:]))),
    partial(with_hook, register=lambda model: nn.modules.module.register_module_forward_hook(lambda *a: None)),
    lambda job: toggled(job.model, "centres", True),
    lambda job: toggled(job.model.stem[1], "eps", 0.5),
    lambda job: toggled(job.model, "mlp", nn.Softmax(1)),
    lambda job: toggled(job.model.head.weight, "requires_grad", False),
    in_the_other_mode,
    pruned,
    laid_out_anew,
]


class History:
    def __init__(self, function, is_module):
        self.function, self.is_module, self.trains = function, is_module, function in FOR_TRAINING
        self.has_gradients = self.trains or function is steps.without_autograd
        self.tolerance = 0.1 if function is steps.in_bfloat16 else 1e-3
        model = Named("model" if is_module else "self.model")
        step = Step(function, **{name: model if value is MODEL else value for name, value in STEPS[function].items()})
        with torch.set_grad_enabled(self.has_gradients):
            result = prove([step], Call(self.callable_of(Job(self.trains)), inputs(), {}), budget=2**20)
        assert result.details["plan"], result.summary
        result.save("plan.json")
        self.ran = 0

    def callable_of(self, job):
        return job.model if self.is_module else job.run

    def start(self, seed):
        torch.manual_seed(seed)
        self.draw, self.job = random.Random(seed), Job(self.trains)
        self.twin = copy.deepcopy(self.job)
        self.planned = ks.apply(ks.load("plan.json"), self.callable_of(self.job))

    def on_both(self, act):
        seed, results = self.draw.randrange(2**31), []
        for job in (self.job, self.twin):
            torch.manual_seed(seed)
            results.append(act(job))
        return results

    def assert_close(self, got, expected):
        torch.testing.assert_close(got, expected, rtol=self.tolerance, atol=self.tolerance, check_stride=False)

    def compare(self, args=None, mode=nullcontext, **kwargs):
        def call(job):
            with torch.set_grad_enabled(self.has_gradients), mode():
                output = (self.planned if job is self.job else self.callable_of(job))(*args, **kwargs)
                weights = [weight for weight in job.model.parameters() if weight.requires_grad]
                gradients = output.requires_grad and torch.autograd.grad(output.sum(), weights, allow_unused=True)
            return output, gradients, job.model.state_dict(), job.steps, torch.rand(1)

        args, before = args or inputs(), self.planned.plan_usage.planned
        self.assert_close(*self.on_both(call))
        self.ran += self.planned.plan_usage.planned - before

    def another_call(self):
        x, mask = inputs()
        self.draw.choice(
            [
                lambda: self.compare(inputs(1)),
                lambda: self.compare(inputs(self.draw.randint(1, 30), self.draw.randint(1, 12))),
                lambda: self.compare((x.contiguous(memory_format=torch.channels_last), mask)),
                lambda: self.compare((x,), attention_mask=mask),
                lambda: self.compare(mix=0.5),
                lambda: self.compare(block=3),
                lambda: self.compare(mode=torch.enable_grad),
                lambda: self.compare(mode=partial(torch.autocast, "cpu")),
                lambda: self.compare(mode=nullcontext if self.trains else torch.inference_mode),
                lambda: self.compare(**{} if self.is_module else {"train": True}),
            ]
        )()

    def lasting_change(self):
        with torch.no_grad():
            self.on_both(self.draw.choice(LASTING))

    def passing_change(self):
        undo = self.on_both(self.draw.choice(PASSING))
        try:
            self.compare()
        finally:
            for each in undo:
                each()

    def copied(self):
        """The copy goes on, and a write to the model that it came from must not reach it."""
        duplicate = self.draw.choice([copy.deepcopy, lambda both: pickle.loads(pickle.dumps(both))])
        old, (self.job, self.planned), self.twin = self.job, duplicate((self.job, self.planned)), duplicate(self.twin)
        for weight in old.model.parameters():
            weight.data.zero_()

    def in_threads(self):
        """The planned callable in three, and the bare model in a fourth."""
        if self.trains:
            return
        args, outputs = inputs(), []
        expected = self.callable_of(self.twin)(*args).detach()

        @torch.set_grad_enabled(self.has_gradients)
        def serve(fn):
            outputs.extend([fn(*args).detach() for _ in range(3)])

        callables = [self.planned] * 3 + [self.callable_of(self.job)]
        threads = [threading.Thread(target=serve, args=(fn,)) for fn in callables]
        for action in ("start", "join"):
            for thread in threads:
                getattr(thread, action)()
        self.assert_close(outputs, [expected] * 12)

    def run(self, seeds, length):
        moves = [self.another_call, self.lasting_change, self.passing_change] * 3 + [self.copied, self.in_threads]
        for seed in seeds:
            self.start(seed)
            self.compare()
            for _ in range(length):
                self.draw.choice(moves)()
                self.compare()
                self.compare()


def cases():
    for function in STEPS:
        for is_module in (False,) if function in (*FOR_TRAINING, steps.without_autograd, *COMPILING) else (False, True):
            marks = [pytest.mark.slow] if is_module or function in (*COMPILING, steps.with_own_kernels) else []
            yield pytest.param(function, is_module, marks=marks, id=f"{function.__name__}{'-module' * is_module}")


@pytest.mark.slow
@pytest.mark.parametrize(("function", "is_module"), list(cases()))
def test_a_planned_callable_gives_the_bare_models_answer_after_any_history(function, is_module):
    history = History(function, is_module)
    seeds, length = (range(1), 14) if function in COMPILING else (range(4), 16)
    history.run(seeds, length)
    assert history.ran > len(seeds) * length / 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "holder", "name", "blind"),
    [
        (edits.folding_norms, writes.Writes, "have_happened", lambda self: False),
        (pieces.split, guard, "first_difference", lambda now, proved: None),
        (steps.with_inputs, Signature, "why_not", lambda self, given: ""),
    ],
    ids=["weights", "surroundings", "arguments"],
)
def test_the_histories_catch_a_guard_that_is_blind_to_one_thing(monkeypatch, function, holder, name, blind):
    history = History(function, is_module=False)
    monkeypatch.setattr(holder, name, blind)
    with pytest.raises(AssertionError, match="not close"):
        history.run(range(4), 16)
