import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import kernelscope as ks
from kernelscope.kernels import index_select


@settings(max_examples=250)
@given(st.lists(st.integers(0, 3), max_size=3), st.data())
def test_it_gives_what_torch_gives_and_refuses_what_torch_refuses(shape, data):
    x = torch.randn(shape[::-1]).permute(*reversed(range(len(shape)))) if shape else torch.randn(())
    dim = data.draw(st.integers(-len(shape) - 1, len(shape)))
    identities = st.integers(0, 3).map(lambda length: list(range(length)))
    entries = data.draw(identities | st.integers(-1, 3) | st.lists(st.integers(-1, 3), max_size=4))
    index = torch.tensor(entries, dtype=data.draw(st.sampled_from([torch.int64, torch.int32])))
    try:
        expected = torch.index_select(x, dim, index)
    except (IndexError, RuntimeError):
        with pytest.raises(ks.KernelscopeError):
            index_select(x, dim, index)
        return
    result = index_select(x, dim, index)
    torch.testing.assert_close(result, expected, rtol=0, atol=0)
    assert (result is x) == (x.numel() > 0 and entries == list(range((shape or [1])[dim])))


@pytest.mark.parametrize("length", [1, 128, 129, 20_000])
def test_every_entry_of_an_index_is_read(length):
    x, index = torch.randn(length, 2), torch.arange(length)
    assert index_select(x, 0, index) is x
    for wrong in (length, -1):
        index[length // 2] = wrong
        for data in (x, x[:, :0]):
            with pytest.raises(IndexError, match=f"index {wrong} is out of range for an axis of length {length}"):
                index_select(data, 0, index)
    index[length // 2] = 0
    assert torch.equal(index_select(x, 0, index), x[index])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([1, 2], 0, torch.tensor([0])), "not a list"),
        ((torch.ones(2), 0, [0, 1]), "torch.tensor"),
        ((torch.ones(2), 0, torch.tensor([0.0, 1.0])), "index.long"),
        ((torch.ones(2), 0, torch.tensor([False, True])), "mask"),
        ((torch.ones(2), 0, torch.tensor([[0, 1]])), r"\(1, 2\)"),
        ((torch.ones(2), 0.0, torch.tensor([0, 1])), "whole number"),
    ],
)
def test_a_wrong_call_names_its_cause(arguments, message):
    with pytest.raises(ks.KernelscopeError, match=message):
        index_select(*arguments)


@pytest.mark.parametrize("entries", [[0, 1, 2], [2, 2, 0], []])
def test_gradients_are_torchs(entries):
    x, index = torch.randn(3, 2, requires_grad=True), torch.tensor(entries, dtype=torch.long)
    ours, torchs = (torch.autograd.grad(f(x, 0, index).sin().sum(), x) for f in (index_select, torch.index_select))
    torch.testing.assert_close(ours, torchs)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_trace_made_on_an_identity_still_reorders():
    def select(x, index):
        return index_select(x, 0, index)

    x, identity, other = torch.randn(3, 2), torch.arange(3), torch.tensor([2, 0, 0])
    for traced in (torch.fx.symbolic_trace(select), torch.jit.trace(select, (x, identity))):
        assert torch.equal(traced(x, other), x[other])
    both = torch.stack([identity, other])
    assert torch.equal(torch.vmap(select, (None, 0))(x, both), x[both])
