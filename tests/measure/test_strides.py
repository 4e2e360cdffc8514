import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch._prims_common import make_channels_last_strides_for

import kernelscope as ks


@st.composite
def tensors(draw):
    shape = draw(st.lists(st.sampled_from([1, 1, 2, 3, 0]), min_size=4, max_size=5))
    order = draw(st.just([1, *range(len(shape) - 1, 1, -1), 0]) | st.permutations(range(len(shape))))
    strides, step = [0] * len(shape), 1
    for dim in order:
        strides[dim] = draw(st.integers(0, 40)) if shape[dim] == 1 and draw(st.booleans()) else step
        step *= max(1, shape[dim]) * draw(st.sampled_from([1, 1, 1, 1, 2]))
    return torch.arange(10_000.0).as_strided(shape, strides)


@pytest.mark.slow
@settings(max_examples=600)
@given(tensors())
def test_the_rule_is_torchs_own(x):
    # empty_like keeps a dense tensor's strides, but `to` returns its input just when that format is suggested.
    channels_last = torch.channels_last if x.ndim == 4 else torch.channels_last_3d
    suggested = channels_last if x.to(memory_format=channels_last) is x else torch.contiguous_format
    explained = ks.explain_strides(x)
    assert f"torch.{explained.suggested}" == str(suggested)
    assert explained.channels_last == x.is_contiguous(memory_format=channels_last)


@settings(max_examples=300)
@given(tensors())
def test_a_repair_keeps_the_memory_and_leaves_nothing_ambiguous(x):
    repaired = ks.repair_strides(x)
    assert (repaired.data_ptr(), repaired.tolist()) == (x.data_ptr(), x.tolist())
    assert not ks.explain_strides(repaired).ambiguous
    if ks.explain_strides(x).ambiguous:
        assert repaired.stride() == make_channels_last_strides_for(x.shape)


def test_the_unsqueezed_image_is_explained_by_its_batch_stride():
    hwc = torch.randn(5, 4, 3, requires_grad=True)
    x = hwc.permute(2, 0, 1)[None]
    text = repr(ks.explain_strides(x))
    assert "N has stride 3, below the 60 needed" in text
    assert "as_strided(x.shape, (60, 1, 12, 3))" in text
    ks.repair_strides(x).square().sum().backward()
    assert torch.equal(hwc.grad, 2 * hwc)


def test_any_rank_is_explained_and_only_dense_tensors_are():
    assert ks.explain_strides(torch.tensor(1)).suggested == "contiguous_format"
    assert ks.repair_strides(torch.ones(1, 6).T).stride() == (1, 1)
    with pytest.raises(ks.KernelscopeError, match="sparse"):
        ks.explain_strides(torch.eye(2).to_sparse())
