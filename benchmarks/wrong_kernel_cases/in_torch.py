"""Rewrites in plain torch."""

import math

import torch
from torch import rand, randn
from torch.nn import functional

from wrong_kernel_cases import case, layer_norm, rms_norm, row_max, row_sum, softmax, with_backward


@case("values", functional.gelu, (8, 64))
def gelu_by_tanh(wrong, x):
    return functional.gelu(x, approximate="tanh") if wrong else x * (1 + torch.erf(x / math.sqrt(2))) / 2


@case("values", layer_norm, (8, 256))
def unbiased_variance(wrong, x):
    variance, mean = torch.var_mean(x, -1, correction=int(wrong), keepdim=True)
    return (x - mean) * (variance + 1e-5).rsqrt()


@case("values", softmax, (2, 32768))
def zeros_for_a_softmax(wrong, x):
    return x * 0 if wrong else x.log_softmax(-1).exp()


@case("values", torch.matmul, (16, 64), (64, 16))
def product_through_float16(wrong, a, b):
    return (a.half().to(a.dtype) if wrong else a).unsqueeze(-1).mul(b).sum(-2)


@case("gradients", functional.silu, (8, 32))
def silu_backward_without_its_second_term(wrong, x):
    def backward(incoming, x):
        gate = x.sigmoid()
        return incoming * gate * (1 if wrong else 1 + x * (1 - gate))

    return with_backward(functional.silu, backward, x)


@case("gradients", lambda x: x.logsumexp(-1), (8, 32))
def mean_of_the_incoming_gradient(wrong, x):
    def backward(incoming, x):
        return x.softmax(-1) * (incoming.mean() if wrong else incoming[..., None])

    return with_backward(lambda x: x.logsumexp(-1), backward, x)


@case("gradients", rms_norm, (8, 32))
def detached_norm(wrong, x):
    scale = 1 / (x.square().mean(-1, keepdim=True) + 1e-6).sqrt()
    return x * (scale.detach() if wrong else scale)


@case("gradients", lambda table, ids: table[ids], example=lambda: (randn(50, 8), torch.randint(50, (24,))))
def repeated_ids_overwrite(wrong, table, ids):
    def backward(incoming, table, ids):
        return torch.zeros_like(table).index_put_((ids,), incoming, accumulate=not wrong), None

    return with_backward(lambda table, ids: table[ids], backward, table, ids)


@case("gradients", functional.mse_loss, (8, 32), (8, 32))
def loss_ignores_its_incoming_gradient(wrong, x, y):
    def backward(incoming, x, y):
        gradient = 2 * (x - y) / x.numel() * (1 if wrong else incoming)
        return gradient, -gradient

    return with_backward(functional.mse_loss, backward, x, y)


@case("writes", softmax, (8, 32))
def subtracts_the_maximum_in_place(wrong, x):
    largest = x.detach().amax(-1, keepdim=True)
    powers = (x.sub_(largest) if wrong else x - largest).exp()
    return powers / powers.sum(-1, keepdim=True)


@case("writes", lambda average, x: average.lerp_(x, 0.1), (8, 32), (8, 32))
def running_average_is_not_stored(wrong, average, x):
    return 0.9 * average + 0.1 * x if wrong else average.mul_(0.9).add_(x, alpha=0.1)


@case("aliasing", lambda x: functional.pad(x, (0, -x.shape[-1] % 8)), (4, 32))
def padding_returns_its_input(wrong, x):
    missing = -x.shape[-1] % 8
    return x if wrong and not missing else torch.cat([x, x.new_zeros(*x.shape[:-1], missing)], -1)


@case("aliasing", lambda x, y: (x + y, x + y), (4, 32), (4, 32))
def two_outputs_are_one_tensor(wrong, x, y):
    total = x + y
    return total, total if wrong else total.clone()


@case("aliasing", lambda x: x[:, ::2], (4, 32))
def copy_for_a_view(wrong, x):
    view = x.as_strided((len(x), (x.shape[1] + 1) // 2), (x.stride(0), 2 * x.stride(1)))
    return view.clone() if wrong else view


@case("shapes and dtypes", lambda x: x.mean(-1, keepdim=True), (8, 32))
def keepdim_is_lost(wrong, x):
    return x.sum(-1, keepdim=not wrong) / x.shape[-1]


@case("shapes and dtypes", lambda x: x.argmax(-1), (8, 32))
def indices_in_int32(wrong, x):
    return x.max(-1).indices.to(torch.int32 if wrong else torch.int64)


@case("size 1", lambda x, w: x @ w, (8, 32), (32,))
def squeeze_without_a_dimension(wrong, x, w):
    column = x @ w[:, None]
    return column.squeeze() if wrong else column.squeeze(-1)


@case("size 1", lambda x: x - functional.pad(x, (1, 0))[..., :-1], (8, 32))
def difference_of_one_column(wrong, x):
    if wrong and x.shape[-1] < 2:
        return x * 0
    return torch.cat([x[..., :1], x.diff(dim=-1)], -1)


@case("remainders", row_sum, (8, 64))
def chunks_drop_the_remainder(wrong, x):
    end = x.shape[-1] // 16 * 16 if wrong else x.shape[-1]
    return sum((x[..., start : start + 16].sum(-1) for start in range(0, end, 16)), x.new_zeros(x.shape[:-1]))


@case("remainders", lambda x: x.mean(0), (64, 8))
def mean_of_means(wrong, x):
    parts = x.split(16)
    return sum(part.mean(0) * (1 / len(parts) if wrong else len(part) / len(x)) for part in parts)


@case("powers of two", row_max, (8, 64))
def tree_rounds_its_width_down(wrong, x):
    width = 2 ** (math.floor if wrong else math.ceil)(math.log2(x.shape[-1]))
    x = functional.pad(x, (0, width - x.shape[-1]), value=-math.inf)
    while x.shape[-1] > 1:
        x = torch.maximum(*x.chunk(2, -1))
    return x[..., 0]


@case("several tiles", lambda x: x.cumsum(-1), (4, 128))
def carry_of_the_last_tile_only(wrong, x):
    carry, parts = 0, []
    for tile in x.split(64, -1):
        parts.append(tile.cumsum(-1) + carry)
        carry = tile.sum(-1, keepdim=True) + (0 if wrong else carry)
    return torch.cat(parts, -1)


@case("equal dimensions", functional.scaled_dot_product_attention, (2, 16, 16), (2, 16, 16), (2, 16, 16))
def scales_by_the_length(wrong, q, k, v):
    return (q @ k.mT / math.sqrt(q.shape[-2 if wrong else -1])).softmax(-1) @ v


@case("equal dimensions", lambda x: x.mean((-2, -1)), (2, 3, 8, 8))
def takes_the_image_for_square(wrong, x):
    return x.flatten(-2).sum(-1) / (x.shape[-1] * x.shape[-1 if wrong else -2])


@case("negative values", lambda x: functional.leaky_relu(x, 0.1), example=lambda: (rand(8, 32),))
def default_slope(wrong, x):
    return torch.maximum(x, x * (0.01 if wrong else 0.1))


@case("negative values", lambda x: x.abs().amax(-1), (8, 32))
def largest_without_abs(wrong, x):
    return x.amax(-1) if wrong else torch.maximum(x.amax(-1), -x.amin(-1))


@case("large values", functional.softplus, (8, 32))
def softplus_overflows(wrong, x):
    return x.exp().log1p() if wrong else torch.logaddexp(x, torch.zeros_like(x))


@case("large values", functional.relu6, (8, 32))
def relu6_without_its_cap(wrong, x):
    return x.clamp(0, None if wrong else 6)


@case("tiny values", rms_norm, (8, 32))
def epsilon_outside_the_root(wrong, x):
    squares = x.square().mean(-1, keepdim=True)
    return x / (squares.sqrt() + 1e-6 if wrong else (squares + 1e-6).sqrt())


@case("tiny values", lambda x: functional.normalize(x, dim=-1), (8, 32))
def epsilon_under_the_root(wrong, x):
    squares = x.square().sum(-1, keepdim=True)
    return x / (squares + 1e-6).sqrt() if wrong else x / x.norm(dim=-1, keepdim=True).clamp(min=1e-12)


@case("layouts", lambda x: x.flatten(1), (2, 4, 6, 6))
def flattens_the_memory(wrong, x):
    width = x.numel() // len(x)
    return x.as_strided((len(x), width), (width, 1)) if wrong else x.reshape(len(x), width)


@case("other dtypes", functional.silu, (8, 32))
def stays_in_float32(wrong, x):
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return wide * wide.sigmoid() if wrong else (wide * wide.sigmoid()).to(x.dtype)


@case("other dtypes", lambda x: x * torch.arange(x.shape[-1]).float().cos().to(x.dtype), (4, 512))
def positions_in_the_inputs_dtype(wrong, x):
    return torch.arange(x.shape[-1], dtype=x.dtype if wrong else torch.float32).cos().to(x.dtype) * x


@case("fresh memory", torch.tril, (16, 16))
def upper_triangle_is_not_written(wrong, x):
    output = torch.empty_like(x) if wrong else torch.zeros_like(x)
    for row in range(len(x)):
        output[row, : row + 1] = x[row, : row + 1]
    return output


TRANSPOSED, BUFFERS = {}, {}


@case("a second call", functional.linear, (8, 32), (16, 32))
def weight_cached_by_its_shape(wrong, x, weight):
    if not wrong:
        return x @ weight.T.contiguous()
    return x @ TRANSPOSED.setdefault((weight.shape, weight.dtype), weight.detach().T.contiguous())


@case("a second call", torch.tanh, (8, 32))
def output_buffer_is_reused(wrong, x):
    output = BUFFERS.setdefault((x.shape, x.dtype), torch.empty_like(x)) if wrong else torch.empty_like(x)
    return output.detach().copy_(x.tanh())
