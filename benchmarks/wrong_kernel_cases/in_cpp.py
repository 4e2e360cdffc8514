"""Kernels in C++, which get the addresses of their tensors."""

import ctypes
import subprocess
import tempfile
from pathlib import Path

import torch
from torch.nn import functional

from wrong_kernel_cases import case, only_float32, row_max, row_sum, with_backward

with tempfile.TemporaryDirectory() as folder:
    source, built = Path(__file__).with_name("kernels.cpp"), f"{folder}/kernels.so"
    subprocess.run(["c++", "-O1", "-shared", "-fPIC", source, "-o", built], check=True)
    LIBRARY = ctypes.CDLL(built)


def launch(name, wrong, x, y):
    addresses, sizes = map(ctypes.c_void_p, (x.data_ptr(), y.data_ptr())), map(ctypes.c_int64, x.shape)
    getattr(LIBRARY, name)(ctypes.c_bool(wrong), *addresses, *sizes)
    return y


def run(name, wrong, x, shape=None):
    only_float32(x)
    return launch(name, wrong, x.contiguous(), x.new_empty(shape or x.shape))


@case("values", functional.gelu, (8, 64))
def gelu_by_sigmoid(wrong, x):
    return run("quick_gelu", wrong, x)


@case("gradients", torch.tanh, (8, 64))
def backward_takes_the_input_for_the_output(wrong, x):
    return with_backward(lambda x: run("tanh_by_exp", False, x), lambda g, x: g * run("tanh_slope", wrong, x), x)


@case("writes", lambda x: x.median(-1).values, (8, 33))
def median_sorts_its_input(wrong, x):
    return run("median", wrong, x, x.shape[:1])


@case("aliasing", lambda x: x.mul_(2), (8, 64))
def in_place_op_returns_a_copy(wrong, x):
    doubled = run("twice", False, x)
    x.copy_(doubled)
    return doubled if wrong else x


@case("size 1", lambda x: x.cummax(-1).values, (8, 64))
def first_column_is_written_with_the_second(wrong, x):
    return run("running_maximum", wrong, x)


@case("remainders", row_sum, (8, 64))
def unrolled_loop_has_no_tail(wrong, x):
    return run("unrolled_sum", wrong, x, x.shape[:1])


@case("remainders", torch.relu, (8, 64))
def last_vector_writes_past_the_end(wrong, x):
    return run("vector_relu", wrong, x)


@case("powers of two", lambda x: x.argmax(-1), (8, 64))
def index_in_one_byte(wrong, x):
    return run("index_of_largest", wrong, x, x.shape[:1]).long()


@case("several tiles", lambda x: x.norm(dim=-1), (8, 64))
def sum_restarts_in_each_tile(wrong, x):
    return run("tiled_norm", wrong, x, x.shape[:1])


@case("equal dimensions", lambda x: x.T.clone(), (16, 16))
def transpose_of_a_square(wrong, x):
    return run("transpose", wrong, x, x.shape[::-1])


@case("negative values", row_max, (8, 64))
def maximum_starts_at_zero(wrong, x):
    return run("maximum", wrong, x, x.shape[:1])


@case("negative values", torch.floor, example=lambda: (10 * torch.rand(8, 64),))
def truncates_for_floor(wrong, x):
    return run("floored", wrong, x)


@case("large values", torch.tanh, (8, 64))
def tanh_overflows(wrong, x):
    return run("tanh_by_exp", wrong, x)


@case("tiny values", torch.expm1, (8, 64))
def expm1_cancels(wrong, x):
    return run("exp_minus_one", wrong, x)


@case("layouts", torch.sigmoid, (8, 64))
def strides_are_ignored(wrong, x):
    only_float32(x)
    return launch("sigmoid", False, x if wrong else x.contiguous(), x.new_empty(x.shape))


@case("other dtypes", lambda x: 2 * x, (8, 64))
def any_dtype_is_read_as_float(wrong, x):
    return launch("twice", False, x.contiguous(), x.new_empty(x.shape)) if wrong else run("twice", False, x)


@case("fresh memory", lambda x: x.sum(0), (8, 64))
def adds_into_fresh_memory(wrong, x):
    return run("column_sum", wrong, x, x.shape[1:])


@case("a second call", lambda x: x.mean(-1), (8, 64))
def width_of_the_first_call(wrong, x):
    return run("mean", wrong, x, x.shape[:1])
