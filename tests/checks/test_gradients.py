"""Each backward pass has a right form, derived on paper, and with `slip` a wrong one."""

import os
from pathlib import Path

import pytest
import torch
from torch import nn, randn
from torch.autograd import Function
from torch.autograd.function import once_differentiable
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import kernelscope as ks
from kernelscope.kernels import build
from kernelscope.results.ledger import Reason
from support import kinds, only_error

twins = pytest.mark.parametrize("slip", [True, False])


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def function(forward, backward):
    """`backward` gets the incoming gradients, and then the arguments."""

    class Written(Function):
        @staticmethod
        def forward(ctx, *args):
            ctx.save_for_backward(*args)
            return forward(*args)

        @staticmethod
        def backward(ctx, *incoming):
            return backward(*incoming, *ctx.saved_tensors)

    return Written.apply


def check(fn, *args):
    return ks.check_gradients(fn, args, max_seconds=300)


def assert_judged(result, slip):
    expected = ("WRONG", ["wrong"]) if slip else ("Correct", [])
    assert (result.details["verdict"], kinds(result)) == expected, result


def softmax(slip, takes=None):
    def forward(x):
        if takes and x.dtype != takes:
            raise TypeError(f"only {takes}")
        return x.softmax(-1)

    def backward(incoming, x):
        y = x.softmax(-1)
        return y * (incoming - (0 if slip else (incoming * y).sum(-1, keepdim=True)))

    return function(forward, backward)


def cross_entropy(slip):
    def backward(incoming, x, labels):
        return (x.softmax(-1) - functional.one_hot(labels, x.shape[1])) / len(x) * (1 if slip else incoming), None

    return function(functional.cross_entropy, backward), randn(32, 500), torch.randint(500, (32,))


def coarse_loss(slip):
    def backward(incoming, x, labels):
        return (x.softmax(-1) - functional.one_hot(labels, 2000)) * incoming / (32 if slip else 64), None

    loss = function(lambda x, labels: functional.cross_entropy(x.float(), labels), backward)
    return loss, randn(64, 2000), torch.randint(2000, (64,))


def in_place(slip):
    class Exp(Function):
        @staticmethod
        def forward(ctx, x):
            ctx.mark_dirty(x)
            ctx.save_for_backward(x.exp_())
            return x

        @staticmethod
        @once_differentiable
        def backward(ctx, incoming):
            return incoming * ctx.saved_tensors[0].pow(2 if slip else 1)

    return lambda x: Exp.apply(x + 1), randn(4, 5)


def new_style(slip):
    class Cube(Function):
        generate_vmap_rule = True

        @staticmethod
        def forward(x):
            return x**3

        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.save_for_backward(*inputs)

        @staticmethod
        def backward(ctx, incoming):
            return incoming * (2 if slip else 3) * ctx.saved_tensors[0] ** 2

    return Cube.apply


def dropout(slip):
    class Drop(Function):
        @staticmethod
        def forward(ctx, x):
            ctx.kept = torch.rand_like(x) > 0.5
            return 2 * x * ctx.kept

        @staticmethod
        def backward(ctx, incoming):
            return 2 * incoming * (torch.rand_like(incoming) > 0.5 if slip else ctx.kept)

    return Drop.apply, randn(8, 9)


def library_op(slip):
    @torch.library.custom_op(f"gradients_test::scaled_sine_{slip}", mutates_args=())
    def op(xs: list[torch.Tensor], *, factor: float) -> torch.Tensor:
        return factor * xs[0].sin() + xs[1]

    def setup_context(ctx, inputs, keyword_only_inputs, output):
        ctx.save_for_backward(inputs[0][0])
        ctx.factor = 1 if slip else keyword_only_inputs["factor"]

    op.register_autograd(lambda ctx, g: [g * ctx.factor * ctx.saved_tensors[0].cos(), g], setup_context=setup_context)
    return lambda x, y: op([x, y], factor=3.0), randn(4, 5), randn(4, 5)


class Gain(nn.Module):
    """While its weight is all ones, the slip changes nothing."""

    def __init__(self, slip):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(6))
        self.apply_gain = function(torch.mul, lambda g, x, w: (g if slip else g * w, (g * x).sum(0)))

    def forward(self, x):
        return self.apply_gain(x, self.weight)


def training_step(slip, is_reentrant=True):
    first, rest = nn.Linear(6, 6), nn.Sequential(Gain(slip), nn.Dropout(0.1), nn.Linear(6, 2))
    optimizer = torch.optim.AdamW([*first.parameters(), *rest.parameters()])

    def step(x):
        optimizer.zero_grad()
        checkpoint(rest, first(x), use_reentrant=is_reentrant).square().mean().backward()
        optimizer.step()

    return step, randn(4, 6)


def recomputed(slip):
    """The module reads its own weights, which are passed only so that they get gradients."""

    class Recompute(Function):
        @staticmethod
        def forward(ctx, module, x, *weights):
            ctx.module, ctx.x = module, x.detach().requires_grad_()
            return module(x)

        @staticmethod
        def backward(ctx, incoming):
            with torch.enable_grad():
                output = ctx.module(ctx.x)
            gradients = torch.autograd.grad(output, [ctx.x, *ctx.module.parameters()], incoming)
            return None, *gradients[:-1], gradients[-1] * (2 if slip else 1)

    block = nn.Sequential(nn.Linear(6, 6), nn.Tanh())
    return lambda x: Recompute.apply(block, x, *block.parameters()), randn(4, 6)


def under_autocast(slip):
    product = function(torch.matmul, lambda g, x, w: (g.float() @ (w if slip else w.T), x.T @ g.float()))
    return torch.autocast("cpu", torch.bfloat16)(lambda x, w: product(x, w)), randn(4, 6), randn(6, 6)


def crashes_in_float64(slip):
    forward = lambda x: x.sin() if x.dtype == torch.float32 else os.abort()  # noqa: E731
    return function(forward, lambda g, x: g * (x.sin() if slip else x.cos())), randn(4, 5)


def last_column(slip):
    def backward(incoming, x):
        gradient = incoming * x.cos()
        gradient[:, 256:] *= not slip
        return gradient

    return function(torch.sin, backward), randn(16, 257)


def first_of_the_largest(slip):
    def backward(incoming, x):
        return incoming[:, None] * functional.one_hot(x.argmin(1) if slip else x.argmax(1), x.shape[1])

    return function(lambda x: x.amax(1), backward), torch.randint(1, 4, (6, 12)).float()


def cholesky(slip):
    def backward(incoming, matrix):
        with torch.enable_grad():
            matrix = matrix.detach().requires_grad_()
            return torch.autograd.grad(torch.linalg.cholesky(matrix), matrix, incoming)[0] * (2 if slip else 1)

    return function(torch.linalg.cholesky, backward), randn(4, 40).cov()


CASES = {
    "softmax": lambda slip: (softmax(slip), randn(4, 33)),
    "only float32": lambda slip: (softmax(slip, torch.float32), randn(4, 33)),
    "float16": lambda slip: (softmax(slip), randn(8, 6).half()),
    "only bfloat16": lambda slip: (softmax(slip, torch.bfloat16), randn(8, 4).bfloat16()),
    "masked": lambda slip: (softmax(slip), randn(6, 6) + torch.full((6, 6), -torch.inf).triu(1)),
    "float32 inside": lambda slip: (
        function(lambda x: x.float().exp().to(x.dtype), lambda g, x: g * x.exp() * (1.05 if slip else 1)),
        randn(4, 5),
    ),
    "a loss that ignores its incoming gradient": cross_entropy,
    "a large loss in float32 only": coarse_loss,
    "in place": in_place,
    "new style": lambda slip: (new_style(slip), randn(4, 5)),
    "under vmap": lambda slip: (torch.vmap(new_style(slip)), randn(4, 5)),
    "several outputs": lambda slip: (
        function(
            lambda x: (x.sin(), x.argmax(), x.exp()), lambda a, _, b, x: a * x.cos() + (0 if slip else b * x.exp())
        ),
        randn(4, 5),
    ),
    "complex": lambda slip: (
        function(torch.square, lambda g, x: 2 * g * (x if slip else x.conj())),
        randn(4, 5, dtype=torch.complex64),
    ),
    "random": dropout,
    "torch.library": library_op,
    "weights of one": lambda slip: (nn.Sequential(nn.Linear(6, 6), Gain(slip)), randn(4, 6)),
    "reentrant checkpoint": training_step,
    "checkpoint": lambda slip: training_step(slip, is_reentrant=False),
    "recomputed": recomputed,
    "autocast": under_autocast,
    "crashes in float64": crashes_in_float64,
    "last column": last_column,
    "at a kink": lambda slip: (function(torch.relu, lambda g, x: g if slip else g * (x >= 0)), randn(6, 9).round()),
    "ties": first_of_the_largest,
    "symmetric": cholesky,
    "forgotten weight": lambda slip: (
        function(torch.mul, lambda g, x, w: (g * w, None if slip else g * x)),
        randn(5),
        randn(5, requires_grad=True),
    ),
}


@twins
@pytest.mark.parametrize("case", CASES)
def test_a_wrong_backward_pass_is_an_error_and_its_twin_is_correct(case, slip):
    assert_judged(check(*CASES[case](slip)), slip)


def quantised(x):
    scale = x.abs().max() / 127
    return (x / scale).round() * scale


ON_PURPOSE = {
    "round": (torch.round, lambda g, x: g),
    "spike": (lambda x: (x > 0).to(x.dtype), lambda g, x: g / (1 + x.abs()) ** 2),
    "scale from the largest": (quantised, lambda g, x: g),
    "scaled sign": (lambda x: x.sign() * x.abs().mean(), lambda g, x: g * (x.abs() < 1)),
    "clamp": (lambda x: x.clamp(-1, 1), lambda g, x: g),
    "reversal": (lambda x: x.view_as(x), lambda g, x: -0.3 * g),
    "clipping": (torch.clone, lambda g, x: g.clamp(-0.1, 0.1)),
    "clipped derivative": (torch.exp, lambda g, x: (g * x.exp()).clamp(-1, 1)),
}


@pytest.mark.parametrize("case", ON_PURPOSE)
def test_a_deliberate_departure_is_a_warning(case):
    result = check(function(*ON_PURPOSE[case]), randn(8, 16))
    assert (result.details["verdict"], kinds(result)) == ("CAUTION", ["surrogate"]), result


def test_a_target_needs_no_gradient():
    loss = function(lambda x, target: (x - target).square().sum(), lambda g, x, target: (2 * g * (x - target), None))
    assert_judged(result := check(loss, randn(5), randn(5)), slip=False)
    assert [item.code for item in result.untested] == [Reason.NOT_ASKED_FOR]


def test_weights_of_one_do_not_make_a_mistake_look_like_a_deliberate_scaling():
    gain = function(torch.mul, lambda g, x, w: (2 * g * w, g * x))
    assert_judged(check(gain, randn(5), torch.ones(5)), slip=True)


def test_an_output_that_the_call_drops_needs_no_gradient():
    both = function(lambda x: (x.sin(), x.exp()), lambda first, _, x: first * x.cos())
    assert_judged(check(lambda x: both(x)[0], randn(5)), slip=False)


def test_a_saturated_sigmoid_is_no_fault():
    sigmoid = function(torch.sigmoid, lambda g, x: g * x.sigmoid() * (1 - x.sigmoid()))
    assert check(sigmoid, 20 + randn(4, 5)).findings == []


def test_a_forward_pass_that_does_not_repeat_is_not_checked():
    noisy = function(lambda x: x * int.from_bytes(os.urandom(3)), lambda g, x: g)
    assert check(noisy, randn(5)).details["verdict"] == "NOT CHECKED"


def test_a_backward_pass_that_raises_is_no_pass():
    assert not check(function(torch.sin, lambda g, x: (g, g)), randn(5, requires_grad=True)).ok


def test_the_finding_names_the_function_its_line_and_the_argument_and_its_repro_tells_a_fix():
    fn, x = new_style(slip=True), randn(4, 5)
    finding = only_error(ks.check(fn, (x,), only="gradients"))
    line = fn.__self__.backward.__code__.co_firstlineno
    assert (finding.cause, finding.data["source"]) == ("gradients:wrong:Cube", f"test_gradients.py:{line}")
    assert (finding.data["where"], finding.data["difference"]) == ("the gradient of x", pytest.approx(1 / 3, abs=1e-3))
    exec(finding.repro, {"fn": new_style(slip=False), "args": (x,), "kwargs": {}})
    with pytest.raises(AssertionError):
        exec(finding.repro, {"fn": fn, "args": (x,), "kwargs": {}})


def test_a_call_without_a_backward_pass_of_its_own_hears_nothing_of_the_check():
    @torch.library.custom_op("gradients_test::no_gradient", mutates_args=())
    def rounded(x: torch.Tensor) -> torch.Tensor:
        return x.round()

    layer, skip = nn.Linear(3, 3), "layouts, empty, batch, precision"
    for fn in (lambda x: checkpoint(layer, layer(x), use_reentrant=True), lambda x: x * rounded(x.detach())):
        result = ks.check(fn, (randn(2, 3),), skip=skip)
        assert result.ok
        assert "check_gradients" not in [part.investigation for part in result.parts]
    assert only_error(ks.check(new_style(slip=True), (randn(2, 3),), skip=skip)).cause == "gradients:wrong:Cube"


@pytest.mark.slow
@twins
def test_an_op_whose_backward_pass_is_in_cpp(slip):
    build.load(str(Path(__file__).with_name("cube.cpp")), libraries=("c10",))
    result = check(lambda x: torch.ops.by_hand.cube(x, 2 if slip else 3).tanh(), randn(4, 5))
    assert_judged(result, slip)
    assert [finding.data["op"] for finding in result.findings] == ["by_hand.cube"] * slip


@twins
def test_a_clamp_that_only_larger_values_reach_is_a_warning(slip):
    capped = function(lambda x: 2 * x.clamp(max=7), lambda incoming, x: 2 * incoming * (1 if slip else x < 7))
    assert check(capped, randn(4, 16)).details["verdict"] == ("CAUTION" if slip else "Correct")


@twins
def test_a_backward_pass_that_counts_ignored_labels_is_a_warning(slip):
    def backward(incoming, x, labels):
        rows = x.softmax(-1) - functional.one_hot(labels.clamp(0), x.shape[1])
        return incoming * rows * (1 if slip else labels[:, None] >= 0), None

    loss = function(lambda x, labels: functional.cross_entropy(x, labels, reduction="sum"), backward)
    assert check(loss, randn(4, 6), torch.randint(6, (4,))).details["verdict"] == ("CAUTION" if slip else "Correct")


@pytest.mark.parametrize("is_shared", [True, False])
def test_a_write_to_the_incoming_gradient_is_wrong_where_another_branch_gets_it(is_shared):
    tanh = function(torch.tanh, lambda incoming, x: incoming.mul_(1 - x.tanh() ** 2))
    joined = torch.add if is_shared else torch.mul
    assert_judged(check(lambda x: joined(x.sin(), tanh(2 * x)), randn(4, 5)), is_shared)


@pytest.mark.parametrize("is_used_twice", [True, False])
def test_state_on_the_class_is_wrong_where_a_second_use_overwrites_it(is_used_twice):
    class Tanh(Function):
        @staticmethod
        def forward(ctx, x):
            Tanh.slope = 1 - x.tanh() ** 2
            return x.tanh()

        @staticmethod
        def backward(ctx, incoming):
            return incoming * Tanh.slope

    second = Tanh.apply if is_used_twice else torch.tanh
    assert_judged(check(lambda x: second(3 * Tanh.apply(x)), randn(4, 5)), is_used_twice)
