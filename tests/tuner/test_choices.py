"""The keyword that the tuner sets, the sizes that it tries, and its grad mode."""

import math

import pytest
import torch

import kernelscope as ks
from kernelscope.tuner import NothingFitsError, chunk_layer
from support import FakeClock

pytestmark = pytest.mark.usefixtures("in_process")

KIB = 2**10


class Blocks:
    """Holds 10 KiB for each row of a block, and is fastest at `best` rows on a fake clock."""

    def __init__(self, chunked=False, best=96, rows=960):
        self.chunked, self.best, self.clock, self.given, self.x = chunked, best, FakeClock(), set(), torch.rand(rows)

    def layer(self, x):
        self.clock.now += 1e-3 * len(x) * (1 + 0.5 * abs(math.log2(len(x) / self.best)))
        return x + torch.empty(10 * KIB * len(x), dtype=torch.uint8).dim()

    def tune(self, **options):
        given = self.given.add

        def fn(x, block):
            given(block)
            if self.chunked:
                return chunk_layer(self.layer, {"x": x}, block, 1)
            return torch.cat([self.layer(part) for part in x.split(block)])

        return ks.tune_chunks(fn, (self.x,), argument="block", clock=self.clock, **options)


both_kinds = pytest.mark.parametrize("chunked", [True, False], ids=["chunk_layer", "opaque"])


@both_kinds
@pytest.mark.parametrize("budget", [None, "1MiB"])
@pytest.mark.parametrize("objective", ["fastest", "largest"])
@pytest.mark.parametrize(
    "sizes", [[192, 3, 96, 12, 48, 96], [1, 4, 96], [96], [1, 3, 5, 7, 96, 4000], range(24, 500, 24)]
)
def test_only_the_candidates_are_probed(chunked, budget, objective, sizes):
    blocks = Blocks(chunked)
    result = blocks.tune(candidates=sizes, budget=budget, objective=objective)
    assert result.chunk_size == (max(sizes) if (objective, budget) == ("largest", None) else 96)
    assert blocks.given <= set(sizes)
    assert not budget or max(blocks.given) == 96


def test_candidates_beyond_the_row_count_are_one_call():
    result = Blocks(True, rows=100).tune(candidates=[10, 50, 150, 300], objective="largest", budget="1GiB")
    assert (result.chunk_size, result.details["candidates"], result.details["at_cap"]) == (150, [10, 50, 150], False)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"max_chunk_size": 32}, "It is at the cap, and a larger size may be faster: raise max_chunk_size."),
        ({"max_chunk_size": 32, "objective": "largest"}, "at the cap, and a larger size may fit"),
        ({"candidates": [6, 12, 24]}, "It is the largest candidate"),
        ({"max_chunk_size": 512}, None),
        ({"max_chunk_size": 32, "objective": "largest", "budget": "200KiB"}, None),
        ({"max_chunk_size": 2048, "objective": "largest", "budget": "1GiB"}, None),
    ],
)
def test_a_pick_at_the_cap_is_said_to_be_so(options, words):
    result = Blocks(chunked=True).tune(**options)
    assert result.details["at_cap"] == bool(words) == ("a larger size may" in result.summary)
    assert (words or "") in result.summary


def test_messages_and_the_repro_use_the_keywords_name():
    def centred(x, rows):
        if rows == 5:
            raise ValueError("not five")
        return torch.cat([part - part.mean(0) for part in x.split(rows)])

    x = torch.randn(64, 8)
    result = ks.tune_chunks(centred, (x,), argument="rows", candidates=[8, 16], objective="largest", budget="1MiB")
    (finding,) = result.findings
    assert (finding.key, finding.summary[:27]) == ("wrong:centred:rows", "Between rows=8 and rows=16,")
    with pytest.raises(AssertionError):
        exec(finding.repro, {"fn": centred, "args": (x,), "kwargs": {}})
    assert result.plot().axes[0].get_ylabel() == "rows"
    assert ks.tune_chunks(lambda x, rows: x, (x,), argument="rows", candidates=[16]).summary.startswith("rows=16 is")
    with pytest.raises(NothingFitsError, match="No rows fits in 10 B"):
        ks.tune_chunks(centred, (x,), argument="rows", budget=10)
    with pytest.raises(ValueError, match="tried rows=5"):
        ks.tune_chunks(centred, (x,), argument="rows", candidates=[5])
    with pytest.raises(ks.KernelscopeError, match="rows has no effect"):
        ks.tune_chunks(lambda x, **options: x @ x.T, (x,), argument="rows", objective="largest", budget="1MiB")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"argument": "blok"}, "takes no blok. Did you mean 'block'"),
        ({"argument": "x"}, r"args\[0\] is x"),
        ({"argument": "two words"}, "name of a keyword"),
        ({"argument": None}, "name of a keyword"),
        ({"kwargs": {"block": 4}}, "kwargs holds block"),
        ({"candidates": []}, "candidates is empty"),
        ({"candidates": [4, 0]}, "whole numbers from 1"),
        ({"candidates": [1.5]}, "whole numbers from 1"),
        ({"candidates": [None]}, "whole numbers from 1"),
        ({"candidates": {"block": [4]}}, "not a dict"),
        ({"candidates": range(1, 10**12)}, "limit of 200"),
        ({"candidates": [4], "max_chunk_size": 8}, "either candidates or max_chunk_size"),
        ({"grad": "yes"}, "grad takes True, False"),
    ],
)
def test_a_wrong_choice_is_refused_before_any_call(options, cause):
    with pytest.raises(ks.KernelscopeError, match=cause):
        ks.tune_chunks(lambda x, block: pytest.fail("it was called"), (1,), **{"argument": "block"} | options)


@pytest.mark.parametrize("backward", ["each chunk", "at the end", "autograd.grad", None])
def test_gradients_are_on_only_for_a_step_that_needs_them(backward):
    model = torch.nn.Linear(8, 8)

    def step(x, chunk_size):
        losses = [model(part).square().sum() for part in x.split(chunk_size)]
        for loss in {"each chunk": losses, "at the end": [sum(losses)]}.get(backward, []):
            loss.backward()
        return torch.autograd.grad(sum(losses), model.weight) if backward == "autograd.grad" else sum(losses)

    result = ks.tune_chunks(step, (torch.randn(256, 8),), grad="auto", objective="largest", budget="1MiB")
    assert result.details["grad_enabled"] == bool(backward) == ("Gradients were on" in result.summary)
    assert (result.findings, model.weight.grad, torch.is_grad_enabled()) == ([], None, True)


def test_another_error_is_not_tried_again_with_gradients():
    modes = set()
    note = modes.add

    def fn(chunk_size):
        note(torch.is_grad_enabled())
        raise RuntimeError("shapes cannot be multiplied")

    with pytest.raises(RuntimeError, match="shapes"):
        ks.tune_chunks(fn, (), grad="auto")
    assert modes == {False}
