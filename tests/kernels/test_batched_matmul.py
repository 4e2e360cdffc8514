import itertools

import numpy
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.autograd import forward_ad, gradcheck, gradgradcheck

import kernelscope as ks
from kernelscope.kernels.batched_matmul import products
from kernelscope.kernels.batched_matmul.grain import SERIAL
from products_support import SIDES, product_ops, strided


@st.composite
def problems(draw):
    torch.manual_seed(draw(st.integers(0, 999)))
    dtype = draw(st.sampled_from([torch.float32, torch.float64]))
    batch, m, k, n = draw(st.sampled_from([0, 1, 2, 3, 7, 64, 301])), draw(SIDES), draw(SIDES), draw(SIDES)
    input_shape = [draw(st.sampled_from([size, size, 1])) for size in (batch, m, n)][draw(st.integers(-2, 3)) :][-3:]
    operands = [draw(strided(shape, dtype)) for shape in (input_shape, (batch, m, k), (batch, k, n))]
    scales = [draw(st.sampled_from([1, 0, -0.75, 3])) for _ in "ba"]
    return operands, *scales, draw(st.sampled_from([1, 2, 5, 100, SERIAL]))


def assert_within_rounding(got, operands, beta, alpha):
    c, a, b = (tensor.double().numpy() for tensor in operands)
    expected = beta * c + alpha * numpy.einsum("bmk,bkn->bmn", a, b)
    bound = (a.shape[2] + 2) * torch.finfo(got.dtype).eps * (abs(beta * c) + abs(alpha) * (abs(a) @ abs(b)))
    assert (got.shape, got.dtype) == (expected.shape, operands[1].dtype)
    assert (abs(got.double().numpy() - expected) <= bound).all()


@pytest.mark.slow
@pytest.mark.parametrize("portable", [False, True])
@settings(max_examples=400)
@given(problem=problems())
def test_the_kernel_agrees_with_float64(portable, problem):
    operands, beta, alpha, grain = problem
    assert_within_rounding(products.operators(portable)[0](*operands, beta, alpha, grain), operands, beta, alpha)


@settings(max_examples=150)
@given(problems())
def test_the_public_function_agrees_with_float64_wherever_it_sends_the_call(problem):
    operands, beta, alpha, grain = problem
    assert_within_rounding(ks.kernels.baddbmm(*operands, beta=beta, alpha=alpha, grain=grain), operands, beta, alpha)


@pytest.mark.parametrize("portable", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_every_specialised_shape_is_exact_on_integers(portable, dtype):
    tiles = itertools.product([*range(1, 18), 20, 32], [9], [1, 3, 4, 5, 8, 9, 12, 13, 16, 17, 24, 25, 32, 33, 41])
    for m, k, n in [*numpy.ndindex(6, 11, 11), *tiles]:
        c, a, b = (torch.randint(-9, 9, shape) for shape in ((5, m, n), (5, m, k), (5, k, n)))
        got = products.operators(portable)[0](c.to(dtype), a.to(dtype), b.to(dtype), 2, 3, 1)
        assert torch.equal(got.long(), 2 * c + 3 * (a @ b)), (m, k, n)


@pytest.mark.parametrize("portable", [False, True])
@pytest.mark.parametrize("side", [2, 3, 5, 8, 13])
def test_rounding_depends_on_neither_the_place_in_the_batch_nor_the_layout(portable, side):
    alone = torch.randn(3, 1, side, side)
    expected = products.operators(portable)[0](*alone, 0.3, 0.7, 1).expand(50, side, side)
    dense = alone.repeat(1, 50, 1, 1)
    for operands in (dense, dense.mT.contiguous().mT):
        assert torch.equal(products.operators(portable)[0](*operands, 0.3, 0.7, 1), expected)


def test_nan_stays_in_its_own_product_and_beta_zero_ignores_the_input():
    a, b = torch.ones(9, 3, 3), torch.ones(9, 3, 3)
    b[4] = torch.nan
    got = ks.kernels.baddbmm(torch.full((9, 3, 3), torch.nan), a, b, beta=0, grain=1)
    assert got.isnan().flatten(1).any(1).tolist() == [index == 4 for index in range(9)]


@pytest.mark.slow
@pytest.mark.parametrize("input_shape", [(3, 2, 4), (4,), (3, 1, 1), ()])
@pytest.mark.parametrize(("k", "beta"), [(3, 0.5), (0, 2), (3, 0)])
def test_first_and_second_gradients_match_finite_differences(input_shape, k, beta):
    operands = [torch.randn(s, dtype=torch.float64, requires_grad=True) for s in (input_shape, (3, 2, k), (3, k, 4))]

    def function(*tensors):
        return ks.kernels.baddbmm(*tensors, beta=beta, alpha=-1.5, grain=1)

    ran = product_ops(lambda: function(*operands).sum().backward())
    assert ran == {"kernelscope::baddbmm", "kernelscope::matmul_gradients"}
    assert gradcheck(function, operands, check_forward_ad=True, check_batched_grad=True)
    assert gradgradcheck(function, operands)


@pytest.mark.parametrize("shapes", [((4,), (5, 2, 3), (5, 3, 4)), ((1, 1), (0, 2, 3), (0, 3, 4))])
def test_opcheck(shapes):
    operands = [torch.randn(shape, requires_grad=True) for shape in shapes]
    report = torch.library.opcheck(products.operators()[1], (*operands, 0.5, 2.0, 1))
    assert set(report.values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    ("batch", "side", "dtype", "grain", "where"),
    [
        (100, 4, torch.float32, 1, "kernelscope"),
        (2, 2, torch.float64, 1, "kernelscope"),
        (2, 2, torch.float32, None, "kernelscope"),
        (100, 33, torch.float32, 1, "aten"),
        (100, 4, torch.bfloat16, 1, "aten"),
    ],
)
def test_what_torch_does_better_goes_to_torch(batch, side, dtype, grain, where):
    x = torch.ones(batch, side, side, dtype=dtype)
    assert f"{where}::baddbmm" in product_ops(lambda: ks.kernels.baddbmm(x, x, x, grain=grain))


def test_torchs_modes_keep_their_meaning():
    x = torch.randn(40, 3, 3)
    expected = x + x @ x
    with torch.autocast("cpu", torch.bfloat16):
        assert ks.kernels.baddbmm(x, x, x, grain=1).dtype == torch.bfloat16
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(ks.kernels.baddbmm(x, forward_ad.make_dual(x, x), x, grain=1)).tangent
    torch.testing.assert_close(tangent, x @ x)
    torch.testing.assert_close(torch.vmap(lambda y: ks.kernels.baddbmm(y, y, y, grain=1))(x[None])[0], expected)


def test_the_grain_decides_whether_threads_are_woken():
    from kernelscope.measure.threadpool import wakes_workers

    x = torch.ones(8, 2, 2)
    woken = [wakes_workers(lambda grain=grain: ks.kernels.baddbmm(x, x, x, grain=grain)) for grain in (7, 8)]
    assert woken == [True, False]


@pytest.mark.parametrize(
    ("shapes", "grain", "words"),
    [
        (((2, 2), (5, 2, 3), (5, 4, 2)), 1, r"\(5, 2, 3\) by \(5, 4, 2\)"),
        (((2, 2), (2, 3), (3, 2)), 1, r"\(2, 3\) by \(3, 2\)"),
        (((3,), (5, 2, 3), (5, 3, 2)), 1, r"\(3,\) does not broadcast to \(5, 2, 2\)"),
        (((2,), (5, 2, 3), (5, 3, 2)), -1, "grain"),
    ],
)
def test_bad_operands_are_refused_by_the_function_and_by_the_op_itself(shapes, grain, words):
    operands = [torch.ones(shape) for shape in shapes]
    with pytest.raises(ks.KernelscopeError, match=words):
        ks.kernels.baddbmm(*operands, grain=grain)
    with pytest.raises(RuntimeError, match="must"):
        products.operators()[0](*operands, 1, 1, grain)
