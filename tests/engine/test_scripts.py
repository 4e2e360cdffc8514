import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn, randn

import kernelscope as ks
from kernelscope.engine.placement import Geometry
from support import HOSTILE, errors, only_error, run_script


class Flatten(nn.Module):
    def forward(self, x):
        return x.view(-1)


@pytest.mark.slow
def test_a_model_is_cut_down_to_one_op_on_a_tiny_tensor():
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Tanh(), Flatten(), nn.Sigmoid())
    finding = only_error(ks.check_layouts(model, (randn(2, 3, 12, 10),), timing=False))
    assert re.search(r"def f\(x\):\n    a = x.view\(-1\)\n    return", finding.script)
    assert max(map(int, re.search(r"randn\(\((.*?)\)", finding.script)[1].split(","))) == 2
    done = run_script(finding)
    assert (done.returncode, done.stderr.splitlines()[-1].partition(":")[0]) == (1, "AssertionError")
    assert "view size is not compatible" in done.stderr


@pytest.mark.slow
def test_a_script_is_saved_and_shown_as_text(tmp_path):
    result = ks.check_layouts(Flatten(), (randn(3, 4),), timing=False, name=HOSTILE)
    result.save(tmp_path / "result.json")
    assert ks.load(tmp_path / "result.json").findings[0].script == result.findings[0].script
    assert "A whole program that shows it" in result._repr_html_()
    assert HOSTILE not in result.findings[0].script


def test_a_fault_in_a_custom_op_says_why_it_has_no_script():
    @torch.library.custom_op("planted::by_address", mutates_args=())
    def by_address(x: torch.Tensor) -> torch.Tensor:
        return x.as_strided((x.numel(),), (1,)).clone()

    finding = errors(ks.check_layouts(by_address, (randn(3, 4),), timing=False))[0]
    assert (finding.script, finding.data["no_script"]) == (None, "it needs the custom op planted.by_address.default")


@pytest.mark.slow
def test_a_fault_that_needs_the_users_own_patch_is_not_offered_as_a_script():
    patch = torch.library.Library("aten", "IMPL")
    with pytest.warns(UserWarning, match="Overriding"):
        patch.impl("hardshrink", lambda x, lambd=0.5: x.contiguous() * (1 if x.is_contiguous() else 2), "CPU")
    try:
        result = ks.check_layouts(nn.functional.hardshrink, (randn(3, 4),), timing=False)
    finally:
        patch._destroy()
    assert errors(result)[0].script is None
    assert "in a fresh Python process" in errors(result)[0].data["no_script"]


@given(st.permutations(range(3)), st.lists(st.integers(2, 5), min_size=6, max_size=6), st.integers(1, 2))
def test_a_layout_keeps_its_order_and_gaps_in_another_shape(order, sizes, step):
    def laid(shape):
        stored = torch.empty(*shape[:2], shape[2] * step)[..., ::step]
        return stored.permute(*order)

    large, small = laid(sizes[:3]), laid(sizes[3:])
    assert Geometry(large.stride()).for_another_shape(large.shape, small.shape).strides == small.stride()
