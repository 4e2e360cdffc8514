import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import kernelscope as ks
from kernelscope.measure.memory import peak_memory
from kernelscope.tuner import chunk_layer

LAYERS = [
    lambda x, more: x * more[0] + more[1],
    lambda x, more: (x + more[0], (x * more[1]).sum(-1).long()),
    lambda x, more: {"a": x - more[1], "b": {"c": [(x * more[0]).unsqueeze(-1)]}},
]


@settings(max_examples=250)
@given(st.data(), st.lists(st.integers(0, 4), max_size=3), st.integers(1, 70), st.sampled_from(LAYERS), st.booleans())
def test_chunks_give_the_unchunked_output(data, batch, size, layer, low_mem):
    def broadcastable():
        return torch.randn([data.draw(st.sampled_from([length, 1])) for length in batch] + [3])

    x = torch.randn([3, *batch[::-1]]).permute(*range(len(batch), -1, -1))
    inputs = {"x": x, "more": [broadcastable(), broadcastable()]}
    torch.testing.assert_close(chunk_layer(layer, inputs, size, len(batch), low_mem), layer(**inputs))


@pytest.mark.parametrize("add", [False, True])
@pytest.mark.parametrize("rows", [0, 5])
def test_a_given_output_is_written_or_added_to(add, rows):
    x, out = torch.randn(2, rows, 3), torch.ones(2, rows, 3)
    returned = chunk_layer(lambda x: 2 * x, {"x": x}, 3, 2, _out=out, _add_into_out=add)
    torch.testing.assert_close(out, 2 * x + add)
    torch.testing.assert_close(returned, out)


@pytest.mark.parametrize("low_mem", [False, True])
def test_zero_rows_have_the_right_shape_even_if_the_layer_rejects_them(low_mem):
    output = chunk_layer(lambda x: x.reshape(len(x), -1).double(), {"x": torch.ones(2, 0, 3, 4)}, 8, 2, low_mem)
    assert (output.shape, output.dtype) == ((2, 0, 12), torch.float64)


def test_an_input_of_one_row_goes_whole_to_each_chunk():
    seen = []
    chunk_layer(lambda x, b: seen.append((len(x), len(b))) or x, {"x": torch.ones(5, 1), "b": torch.ones(1, 1)}, 2, 1)
    assert seen == [(2, 1), (2, 1), (1, 1)]


def test_low_mem_does_not_materialise_the_broadcast():
    inputs = {"a": torch.randn(32, 1, 256), "b": torch.randn(1, 32, 256)}
    with peak_memory() as usage:
        chunk_layer(lambda a, b: (a * b).sum(-1), inputs, 16, 2, low_mem=True)
    assert usage.peak < 32 * 32 * 256 * 4 / 8


def test_gradients_are_those_of_the_unchunked_layer():
    x = torch.randn(7, 3, requires_grad=True)
    chunk_layer(lambda x: x.sin(), {"x": x}, 2, 1).sum().backward()
    torch.testing.assert_close(x.grad, x.cos())


@pytest.mark.parametrize(
    ("inputs", "size", "dims", "cause"),
    [
        ({}, 1, 1, "at least one input"),
        ({"x": torch.ones(2)}, 0, 1, "whole numbers from 1"),
        ({"x": torch.ones(2)}, 1, 2, "no_batch_dims is 2"),
        ({"x": torch.ones(2), "y": torch.ones(3)}, 1, 1, "do not broadcast"),
        ({"x": torch.ones(2), "y": 3}, 1, 1, "one is a int"),
    ],
)
def test_a_wrong_call_names_its_cause(inputs, size, dims, cause):
    with pytest.raises(ks.KernelscopeError, match=cause):
        chunk_layer(lambda x: x, inputs, size, dims)
