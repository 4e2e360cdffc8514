"""Kernels in Triton. They run in its interpreter, which wrong_kernels.py turns on."""

import torch
import triton
import triton.language as tl

from wrong_kernel_cases import case, layer_norm, only_float32, rms_norm, row_max, row_sum, softmax, with_backward


@triton.jit
def _row(x, width, BLOCK: tl.constexpr, OTHER: tl.constexpr):
    """This program's row, with its offsets and mask."""
    at = tl.program_id(0) * width + tl.arange(0, BLOCK)
    mask = tl.arange(0, BLOCK) < width
    return tl.load(x + at, mask, OTHER), at, mask


@triton.jit
def _softmax(x, y, width, BLOCK: tl.constexpr, SLIP: tl.constexpr):
    row, at, mask = _row(x, width, BLOCK, 0.0 if SLIP == "padding" else -float("inf"))
    powers = tl.exp(row if SLIP == "maximum" else row - tl.max(row, 0))
    tl.store(y + at, powers / tl.sum(powers, 0), mask)
    if SLIP == "scratch":
        tl.store(x + at, powers, mask)


@triton.jit
def _layer_norm(x, y, width, BLOCK: tl.constexpr, SLIP: tl.constexpr):
    row, at, mask = _row(x, width, BLOCK, 0.0)
    centred = row - tl.sum(row, 0) / width
    centred = centred if SLIP == "padding" else tl.where(mask, centred, 0.0)
    variance = tl.sum(centred * centred, 0) / width
    tl.store(y + at, centred / tl.sqrt(variance + (1e-6 if SLIP == "epsilon" else 1e-5)), mask)


@triton.jit
def _rms_norm(x, y, width, BLOCK: tl.constexpr, SLIP: tl.constexpr):
    row, at, mask = _row(x, width, BLOCK, 0.0)
    squares = tl.sum(row * row, 0) / (tl.num_programs(0) if SLIP == "rows" else width)
    tl.store(y + at, row / tl.sqrt(squares + 1e-6), mask)


@triton.jit
def _maximum(x, y, width, BLOCK: tl.constexpr, SLIP: tl.constexpr):
    row, _, _ = _row(x, width, BLOCK, -1.0 if SLIP == "floor" else -float("inf"))
    tl.store(y + tl.program_id(0), tl.maximum(tl.max(row, 0), -1.0) if SLIP == "floor" else tl.max(row, 0))


@triton.jit
def _online_logsumexp(x, y, width, BLOCK: tl.constexpr, SLIP: tl.constexpr):
    largest, total = -float("inf"), 0.0
    for start in range(0, width, 64):
        at = start + tl.arange(0, 64)
        tile = tl.load(x + tl.program_id(0) * width + at, at < width, -float("inf"))
        new = tl.maximum(largest, tl.max(tile, 0))
        total = (total if SLIP == "rescale" else total * tl.exp(largest - new)) + tl.sum(tl.exp(tile - new), 0)
        largest = new
    tl.store(y + tl.program_id(0), largest + tl.log(total))


@triton.jit
def _atomic_sum(x, y, width, BLOCK: tl.constexpr, SLIP: tl.constexpr):
    row, _, _ = _row(x, width, BLOCK, 0.0)
    tl.atomic_add(y + tl.program_id(0), tl.sum(row, 0))


@triton.jit
def _softmax_backward(y, incoming, out, width, BLOCK: tl.constexpr, SLIP: tl.constexpr):
    row, at, mask = _row(y, width, BLOCK, 0.0)
    gradient = tl.load(incoming + (tl.arange(0, BLOCK) if SLIP == "first row" else at), mask, 0.0)
    tl.store(out + at, row * (gradient - tl.sum(row * gradient, 0)), mask)


@triton.jit
def _add(x, y, out, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at, at < count) + tl.load(y + at, at < count), at < count)


@triton.jit
def _matmul(a, b, out, M, N, K, BLOCK: tl.constexpr, SLIP: tl.constexpr):
    rows = (tl.program_id(0) * BLOCK + tl.arange(0, BLOCK))[:, None]
    columns = (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK))[None, :]
    total = tl.zeros((BLOCK, BLOCK), tl.float32)
    for start in range(0, K - BLOCK + 1 if SLIP == "depth" else K, BLOCK):
        depth = start + tl.arange(0, BLOCK)
        left = tl.load(a + rows * K + depth[None, :], (rows < M) & (depth[None, :] < K), 0.0)
        at = depth[:, None] * (K if SLIP == "stride" else N) + columns
        right = tl.load(b + at, (depth[:, None] < K) & (columns < N) & (at < K * N), 0.0)
        total += tl.dot(left, right, input_precision="ieee")
    tl.store(out + rows * N + columns, total, (rows < M) & (columns < N))


def by_rows(kernel, x, slip="", *, out=None, block=None):
    only_float32(x)
    out = x.new_empty(x.shape) if out is None else out
    kernel[(len(x),)](x.contiguous(), out, x.shape[1], block or triton.next_power_of_2(x.shape[1]), slip)
    return out


def matmul(a, b, slip):
    only_float32(a, b)
    out = a.new_empty(len(a), b.shape[1])
    grid = [triton.cdiv(size, 32) for size in out.shape]
    _matmul[tuple(grid)](a.contiguous(), b.contiguous(), out, *out.shape, len(b), 32, slip)
    return out


def add(x, y, *, programs=triton.cdiv, dense=torch.Tensor.contiguous, dtype=None):
    if x.shape != y.shape or x.dtype != y.dtype or x.dtype == torch.bfloat16:  # the interpreter cannot add that
        raise ValueError("this kernel takes two tensors of one shape and dtype, other than bfloat16")
    out = x.new_empty(x.shape, dtype=dtype)
    _add[(programs(x.numel(), 256),)](dense(x), dense(y), out, x.numel(), 256)
    return out


@case("gradients", softmax, (4, 64))
def backward_reads_the_first_row(wrong, x):
    def backward(incoming, x):
        out, width, slip = x.new_empty(x.shape), x.shape[1], "first row" * wrong
        block = triton.next_power_of_2(width)
        _softmax_backward[(len(x),)](by_rows(_softmax, x), incoming.contiguous(), out, width, block, slip)
        return out

    return with_backward(lambda x: by_rows(_softmax, x), backward, x)


@case("writes", softmax, (4, 64))
def input_serves_as_scratch(wrong, x):
    return by_rows(_softmax, x, "scratch" * wrong)


@case("size 1", torch.add, (4, 64), (4, 64))
def grid_for_one_element_is_empty(wrong, x, y):
    return add(x, y, programs=lambda count, block: triton.cdiv(count - wrong, block))


@case("remainders", softmax, (4, 64))
def padding_loads_zero(wrong, x):
    return by_rows(_softmax, x, "padding" * wrong)


@case("remainders", layer_norm, (4, 64))
def padding_enters_the_variance(wrong, x):
    return by_rows(_layer_norm, x, "padding" * wrong)


@case("remainders", torch.matmul, (32, 64), (64, 32))
def last_part_of_the_depth_is_dropped(wrong, a, b):
    return matmul(a, b, "depth" * wrong)


@case("remainders", torch.add, (4, 64), (4, 64))
def grid_is_rounded_down(wrong, x, y):
    return add(x, y, programs=int.__floordiv__ if wrong else triton.cdiv)


@case("powers of two", softmax, (4, 64))
def block_is_capped_at_1024(wrong, x):
    return by_rows(_softmax, x, block=min(1024, triton.next_power_of_2(x.shape[1])) if wrong else None)


@case("several tiles", lambda x: x.logsumexp(-1), (4, 64))
def sum_is_not_rescaled(wrong, x):
    return by_rows(_online_logsumexp, x, "rescale" * wrong, out=x.new_empty(len(x)))


@case("equal dimensions", torch.matmul, (32, 32), (32, 32))
def stride_of_the_other_matrix(wrong, a, b):
    return matmul(a, b, "stride" * wrong)


@case("equal dimensions", rms_norm, (16, 16))
def divides_by_the_rows(wrong, x):
    return by_rows(_rms_norm, x, "rows" * wrong)


@case("negative values", row_max, (4, 64))
def maximum_starts_at_minus_one(wrong, x):
    return by_rows(_maximum, x, "floor" * wrong, out=x.new_empty(len(x)))


@case("large values", softmax, (4, 64))
def maximum_is_not_subtracted(wrong, x):
    return by_rows(_softmax, x, "maximum" * wrong)


@case("tiny values", layer_norm, (4, 64))
def another_epsilon(wrong, x):
    return by_rows(_layer_norm, x, "epsilon" * wrong)


@case("layouts", torch.add, (4, 64), (4, 64))
def takes_both_for_contiguous(wrong, x, y):
    return add(x, y, dense=lambda tensor: tensor if wrong else tensor.contiguous())


@case("other dtypes", torch.add, (4, 64), (4, 64))
def output_is_always_float32(wrong, x, y):
    return add(x, y, dtype=torch.float32 if wrong else None)


@case("fresh memory", row_sum, (4, 64))
def atomic_add_into_fresh_memory(wrong, x):
    return by_rows(_atomic_sum, x, out=x.new_empty(len(x)) if wrong else x.new_zeros(len(x)))
