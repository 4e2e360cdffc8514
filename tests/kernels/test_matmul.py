import re

import numpy
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.fx.experimental.proxy_tensor import make_fx

from kernelscope.kernels.batched_matmul import eager, ops
from kernelscope.kernels.batched_matmul.grain import SERIAL
from kernelscope.kernels.batched_matmul.products import baddbmm, matmul
from products_support import SIDES, product_ops, strided

BATCHES = st.lists(st.sampled_from([1, 2, 3, 5]), max_size=4) | st.sampled_from([[0, 2], [40, 2], [2, 40], [150]])


@pytest.fixture
def one_thread():
    """Calibrating each shape would take half a second."""
    torch.set_num_threads(1)


@st.composite
def factors(draw, vectors=False):
    torch.manual_seed(draw(st.integers(0, 999)))
    dtype = draw(st.sampled_from([torch.float32, torch.float64]))
    batch, m, k, n = draw(BATCHES), draw(SIDES), draw(SIDES), draw(SIDES)

    def operand(*sides):
        if vectors and draw(st.integers(0, 5)) == 0:
            return draw(strided([k], dtype))
        own = [draw(st.sampled_from([size, size, 1])) for size in batch][draw(st.sampled_from([0, 0, 0, 1, 4])) :]
        return draw(strided([*own, *sides], dtype))

    return operand(m, k), operand(k, n)


def assert_within_rounding(got, expected, magnitude, terms):
    assert got.shape == expected.shape
    assert got.is_contiguous()
    assert (abs(got.double().numpy() - expected) <= (terms + 2) * torch.finfo(got.dtype).eps * magnitude).all()


def assert_is_product(got, a, b):
    assert got.dtype == a.dtype
    left, right = a.double().numpy(), b.double().numpy()
    assert_within_rounding(got, left @ right, abs(left) @ abs(right), a.shape[-1])


@pytest.mark.slow
@pytest.mark.parametrize("portable", [False, True])
@settings(max_examples=200)
@given(operands=factors(), grain=st.sampled_from([ops.BY_RULE, 1, 7, SERIAL]))
def test_the_product_and_both_gradients_agree_with_float64(portable, operands, grain):
    a, b = operands
    built = ops.load(portable)
    product = built.matmul_no_grad(a, b, grain)
    assert_is_product(product, a, b)

    grad = torch.randn_like(product)
    both = built.matmul_gradients(grad, a, b, -2.0, grain)
    for of_a, own, other, left, right in ((True, a, b, grad, b.mT), (False, b, a, a.mT, grad)):
        got = built.matmul_gradient(grad, other, own.shape, of_a, -2.0, grain)
        expected = (-2 * left.double() @ right.double()).sum_to_size(own.shape).numpy()
        magnitude = (2 * left.double().abs() @ right.double().abs()).sum_to_size(own.shape).numpy()
        assert_within_rounding(got, expected, magnitude, left.shape[-1] + 8)
        assert torch.equal(both[0 if of_a else 1], got)


@pytest.mark.usefixtures("one_thread")
@settings(max_examples=100)
@given(factors(vectors=True))
def test_the_public_function_agrees_with_numpy_wherever_it_sends_the_call(operands):
    assert_is_product(matmul(*operands), *operands)


@pytest.mark.parametrize("portable", [False, True])
@pytest.mark.parametrize(
    ("a_batch", "b_batch"), [((2100,), ()), ((2, 1100), (2, 1)), ((700, 3), (3,)), ((900, 2), (900, 1))]
)
def test_a_long_sum_over_the_batch_is_exact_on_integers(portable, a_batch, b_batch):
    a, grad = torch.randint(-9, 9, (*a_batch, 2, 4)), torch.randint(-9, 9, (*a_batch, 2, 5))
    got = ops.load(portable).matmul_gradient(grad.float(), a.float(), (*b_batch, 4, 5), False, 1.0, 1)
    assert torch.equal(got.long(), (a.mT @ grad).sum_to_size(*b_batch, 4, 5))


def test_a_shared_matrix_gets_an_accurate_gradient_that_does_not_depend_on_the_threads():
    a = torch.rand(200_000, 3, 3)
    serial, split = (ops.load().matmul_gradient(a, a, (3, 3), False, 1.0, grain) for grain in (SERIAL, 1))
    assert torch.equal(serial, split)
    torch.testing.assert_close(serial.double(), (a.double().mT @ a.double()).sum(0), rtol=1e-6, atol=0)


@pytest.mark.usefixtures("one_thread")
@pytest.mark.parametrize(
    "shapes",
    [((2, 2, 3), (2, 3, 2)), ((2, 1, 2, 3), (3, 3, 1)), ((3,), (2, 3, 2)), ((2, 2, 3), (3,)), ((2, 3), (0, 3, 2))],
)
def test_first_and_second_gradients_match_finite_differences(shapes):
    operands = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    ran = product_ops(lambda: matmul(*operands).sum().backward())
    assert ran == {"kernelscope::matmul", "kernelscope::matmul_gradients"}
    assert gradcheck(matmul, operands, check_forward_ad=True, check_batched_grad=True)
    assert gradgradcheck(matmul, operands, check_fwd_over_rev=True)


@pytest.mark.usefixtures("one_thread")
def test_a_factor_that_no_gradient_needs_may_change_in_place():
    leaf, b = torch.randn(5, 3, 3, requires_grad=True), torch.randn(3, 3)
    a = leaf + 0
    product = matmul(a, b)
    a.zero_()
    product.sum().backward()
    torch.testing.assert_close(leaf.grad, b.sum(1).expand(5, 3, 3))


@pytest.mark.usefixtures("one_thread")
def test_the_gradient_of_a_transform_of_many_points_is_summed_accurately():
    points, transform = torch.full((30, 50_000, 3), 0.1), torch.randn(30, 3, 3, requires_grad=True)
    matmul(points, transform).sum().backward()
    (expected,) = torch.autograd.grad((points @ transform).sum(), transform)
    torch.testing.assert_close(transform.grad, expected)


@pytest.mark.usefixtures("one_thread")
def test_a_broadcast_is_not_written_out():
    a, b = torch.randn(300, 1, 4, 4), torch.randn(20, 4, 4)
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        product = matmul(a, b)
    assert sum(max(event.self_cpu_memory_usage, 0) for event in profile.function_events) == product.nbytes


class Tagged(torch.Tensor):
    pass


@pytest.mark.parametrize(
    ("a", "b"),
    [
        (torch.ones(500, 3, 3, dtype=torch.int64), torch.ones(3, 3, dtype=torch.int64)),
        (torch.ones(500, 3, 3, dtype=torch.cfloat), torch.ones(3, dtype=torch.cfloat)),
        (torch.ones(500, 3, 3, device="meta"), torch.ones(3, 3, device="meta")),
        (torch.ones(500, 3, 3).as_subclass(Tagged), torch.ones(3, 3)),
        (torch.ones(500, 3, 3), torch.ones(3, 3).to_sparse()),
        (torch.ones(50, 64, 64), torch.ones(64, 64)),
        (torch.ones(3), torch.ones(3)),
    ],
    ids=["integers", "complex", "another device", "a subclass", "sparse", "large", "no batch"],
)
def test_what_the_kernel_does_not_take_goes_to_torch(a, b):
    assert product_ops(lambda: matmul(a, b)) == product_ops(lambda: a @ b)


@pytest.mark.parametrize(
    ("a", "b"),
    [
        (torch.ones(500, 2, 3), torch.ones(500, 4, 2)),
        (torch.ones(500, 3, 3), torch.ones(499, 3, 3)),
        (torch.ones(500, 3, 3), torch.ones(4)),
        (torch.ones(500, 3, 3), torch.ones(())),
        (torch.ones(500, 3, 3), torch.ones(500, 3, 3).double()),
        (torch.ones(500, 3, 3), numpy.ones((3, 3))),
    ],
)
def test_bad_operands_get_torchs_own_error(a, b):
    with pytest.raises((RuntimeError, TypeError)) as torchs:
        torch.matmul(a, b)
    with pytest.raises(torchs.type, match=re.escape(str(torchs.value))):
        matmul(a, b)


@pytest.mark.parametrize("shapes", [((5, 2, 3), (5, 4, 2)), ((5, 2, 3), (4, 3, 2)), ((3,), (5, 3, 2))])
def test_the_op_itself_refuses_bad_shapes(shapes):
    with pytest.raises(RuntimeError, match="must"):
        ops.load().matmul(*map(torch.ones, shapes), 1)


@pytest.mark.parametrize("shape", [(3,), (5, 3, 3), (4, 2, 3), (7, 5, 2, 3)])
def test_the_gradient_refuses_a_shape_that_no_operand_had(shape):
    with pytest.raises(RuntimeError, match="shape must"):
        ops.load().matmul_gradient(torch.ones(5, 2, 4), torch.ones(5, 3, 4), shape, True, 1.0, 1)


def test_opcheck():
    a, b = torch.randn(2, 1, 2, 3, requires_grad=True), torch.randn(4, 3, 5, requires_grad=True)
    assert set(torch.library.opcheck(ops.load().matmul.default, (a, b, 1)).values()) == {"SUCCESS"}


@pytest.mark.slow
@pytest.mark.parametrize(("backend", "dynamic"), [("inductor", False), ("aot_eager", True)])
def test_a_compiled_graph_calls_our_ops_forward_and_backward(backend, dynamic, monkeypatch):
    # Inductor is given no arithmetic of its own here, which would take a C++ build of many seconds.
    def ours(c, a, b, shared):
        return matmul(baddbmm(c, a, b, alpha=2), shared)

    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", "inductor")
    torch.compiler.reset()
    compiled = torch.compile(ours, backend=backend, dynamic=dynamic, fullgraph=True)
    for batch in (6, 50) if dynamic else (6,):
        operands = [torch.randn(s, requires_grad=True) for s in ((batch, 2, 4), (batch, 2, 3), (batch, 3, 4), (4, 5))]
        grad = torch.randn(batch, 2, 5)
        with torch.compiler.set_stance("default" if batch == 6 else "fail_on_recompile"):
            got = compiled(*operands)
        expected = torch.baddbmm(*operands[:3], alpha=2) @ operands[3]
        torch.testing.assert_close(got, expected)
        torch.testing.assert_close(
            *(torch.autograd.grad(out, operands, grad) for out in (got, expected)), rtol=1e-4, atol=1e-4
        )
    outputs = []
    assert product_ops(lambda: outputs.append(compiled(*operands))) == {"kernelscope::baddbmm", "kernelscope::matmul"}
    assert product_ops(lambda: outputs[0].backward(grad)) == {"kernelscope::matmul_gradients"}


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_has_only_torchs_ops(strict):
    class Transform(torch.nn.Module):
        def forward(self, x):
            return matmul(baddbmm(x, x, x), x)

    graph = torch.export.export(Transform(), (torch.ones(500, 3, 3),), strict=strict).graph
    assert [str(node.target) for node in graph.nodes if node.op == "call_function"] == [
        "aten.baddbmm.default",
        "aten.matmul.default",
    ]


@pytest.mark.usefixtures("one_thread")
@settings(max_examples=60)
@given(factors(), st.sets(st.integers(0, 1), min_size=1))
def test_an_eager_call_has_torchs_gradients(operands, trained):
    operands = [operand.double().requires_grad_(index in trained) for index, operand in enumerate(operands)]
    got, expected = matmul(*operands), torch.matmul(*operands)
    leaves, grad = [operands[index] for index in trained], torch.randn_like(got)
    torch.testing.assert_close(*(torch.autograd.grad(output, leaves, grad) for output in (got, expected)))


@pytest.mark.parametrize("trained", range(3))
def test_a_repeated_call_and_its_backward_pass_leave_python_out(trained):
    operands = [torch.randn(4, 3, 3, requires_grad=index == trained) for index in range(3)]
    baddbmm(*operands)
    got = eager.repeat(2, 0.5, None, *operands[1:], operands[0])
    expected = torch.baddbmm(*operands, beta=2, alpha=0.5)
    assert not isinstance(got.grad_fn, torch.autograd.function.BackwardCFunction)
    torch.testing.assert_close(got, expected)
    torch.testing.assert_close(*(torch.autograd.grad(out, operands[trained], got.detach()) for out in (got, expected)))


def dual_tangent(product, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(product(forward_ad.make_dual(x, x), x)).tangent


def under(mode):
    def run(product, x):
        with mode():
            return product(x, x)

    return run


class Doubling(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        output = func(*args, **(kwargs or {}))
        return 2 * output if "matmul" in str(func) else output


@pytest.mark.parametrize(
    "use",
    [
        under(lambda: torch.autocast("cpu", torch.bfloat16)),
        under(torch.inference_mode),
        under(Doubling),
        dual_tangent,
        lambda product, x: product(x.as_subclass(Tagged), x),
        lambda product, x: product(torch._neg_view(x), x),
        lambda product, x: torch.vmap(product)(x[None], x[None]),
        lambda product, x: torch.func.grad(lambda y: product(y, x).sum())(x),
        lambda product, x: make_fx(lambda y: product(y, y))(x)(x + 1),
        lambda product, x: torch.jit.trace(lambda y: product(y, y), x)(x + 1),
        lambda product, x: product(x.long(), x.long()),
    ],
)
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_sizes_that_were_seen_before_do_not_get_round_a_mode(use):
    x = torch.randn(4, 3, 3)
    matmul(x, x)
    got, expected = use(matmul, x), use(torch.matmul, x)
    assert type(got) is type(expected)
    torch.testing.assert_close(got, expected)


def test_a_factor_that_changes_before_the_backward_pass_is_refused():
    a, b = torch.randn(4, 3, 3, requires_grad=True), torch.randn(4, 3, 3)
    product = matmul(a, b)
    b.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()


def test_the_answer_is_the_same_where_the_python_module_cannot_be_built(monkeypatch):
    monkeypatch.setattr(eager, "repeat", lambda *_: None)
    monkeypatch.setattr(eager, "_load", eager._load.__wrapped__)
    monkeypatch.setattr(eager, "SOURCE", "batched_matmul/for_compile.py")
    x = torch.randn(4, 3, 3)
    with pytest.warns(UserWarning, match="microseconds"):
        torch.testing.assert_close(baddbmm(x, x, x), x + x @ x)
