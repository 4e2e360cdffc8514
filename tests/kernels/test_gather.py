import numpy
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import kernelscope as ks
from kernelscope.kernels import index_select
from kernelscope.kernels.gather.sharing import CAN_SHARE


def gathered(x):
    return index_select(x, 0, torch.arange(len(x)))


def was_skipped(result):
    return CAN_SHARE and torch._C._is_cow_tensor(result)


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
    is_identity = x.numel() > 0 and entries == list(range((shape or [1])[dim]))
    assert was_skipped(result) == (CAN_SHARE and is_identity and x.is_contiguous())
    assert result.is_contiguous()


@pytest.mark.parametrize("length", [1, 128, 129, 20_000])
def test_every_entry_of_an_index_is_read(length):
    x, index = torch.randn(length, 2), torch.arange(length)
    assert was_skipped(index_select(x, 0, index)) == CAN_SHARE
    for wrong in (length, -1):
        index[length // 2] = wrong
        for data in (x, x[:, :0]):
            with pytest.raises(IndexError, match=f"index {wrong} is out of range for an axis of length {length}"):
                index_select(data, 0, index)
    index[length // 2] = 0
    assert torch.equal(index_select(x, 0, index), x[index])


WRITES = {
    "in place": lambda t: t.add_(1),
    "a view": lambda t: t[:].add_(1),
    "data": lambda t: t.data.add_(1),
    "out": lambda t: torch.ones(t.shape, out=t),
    "numpy": lambda t: t.numpy().fill(1),
    "dlpack": lambda t: torch.from_dlpack(t).add_(1),
    "our embedding cache": lambda t: descend_by_one(t),
}


def descend_by_one(table):
    cache = ks.kernels.EmbeddingCache(table, sets=1)
    cache.update(cache.prefetch(torch.arange(len(table))[:, None]), -torch.ones(table.shape), lr=1)
    cache.flush()


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("written", [0, 1], ids=["input", "result"])
@pytest.mark.parametrize("write", WRITES)
def test_a_write_to_one_of_input_and_result_leaves_the_other(write, written, mode):
    with mode():
        x = torch.zeros(6).view(3, 2)
        both = [x, gathered(x)]
        assert was_skipped(both[1]) == CAN_SHARE
        WRITES[write](both[written])
    assert (both[written].tolist(), both[1 - written].tolist()) == ([[1, 1]] * 3, [[0, 0]] * 3)


def exported(export):
    x = torch.zeros(3, 2)
    return x, export(x)


def mapped(folder):
    numpy.zeros(6, "float32").tofile(folder / "x")
    return torch.from_file(str(folder / "x"), True, 6).view(3, 2), numpy.memmap(folder / "x", "float32")


# Each gives a tensor, and another way to its memory that was there before the gather.
ALIASED = {
    "from numpy": lambda _: (torch.from_numpy(array := numpy.zeros((3, 2))), array),
    "to numpy": lambda _: exported(torch.Tensor.numpy),
    "dlpack": lambda _: exported(torch.from_dlpack),
    "dlpack of a view": lambda _: exported(lambda x: torch.from_dlpack(x[:])),
    "dlpack of its base": lambda _: ((base := torch.zeros(6)).view(3, 2), torch.from_dlpack(base)),
    "a part": lambda _: ((whole := torch.zeros(9, 2))[3:6], whole),
    "expanded": lambda _: ((row := torch.zeros(2)).expand(3, 2), row),
    "shared memory": lambda _: (x := torch.zeros(3, 2).share_memory_(), x),
    "a mapped file": mapped,
}


@pytest.mark.parametrize("kind", ALIASED)
def test_memory_that_others_can_write_is_copied(kind, tmp_path):
    x, alias = ALIASED[kind](tmp_path)
    result = gathered(x)
    alias[:] = 1
    result[0] += 5
    assert (x.tolist(), result.tolist()) == ([[1, 1]] * 3, [[5, 5], [0, 0], [0, 0]])
    assert result.untyped_storage().nbytes() == 6 * x.element_size()


def test_a_write_to_the_gather_of_a_parameter_is_differentiated():
    weight = torch.nn.Parameter(torch.ones(3, 2))
    first, second = gathered(weight), gathered(weight)
    assert was_skipped(second) == CAN_SHARE
    (first.mul_(3) + second).sum().backward()
    assert (weight.tolist(), weight.grad.tolist()) == ([[1, 1]] * 3, [[4, 4]] * 3)
    with torch.no_grad():
        assert not gathered(weight).requires_grad


def test_no_other_kernel_hands_out_its_input_when_it_has_nothing_to_do():
    image, step = torch.zeros(3, 8, 8, dtype=torch.uint8), torch.zeros(2, 1, 4)
    cache = ks.kernels.KVCache()
    cache.append(step, step)
    cache.reorder([0, 1])
    for result in (ks.kernels.resize(image, 8, crop=8), ks.kernels.resize_bilinear(image, (8, 8)), cache.keys):
        result += 1
    assert [bool(each.any()) for each in (image, step, cache.values)] == [False] * 3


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
