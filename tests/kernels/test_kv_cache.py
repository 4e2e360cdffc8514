import copy
import pickle
import random

import numpy
import pytest
import torch

import kernelscope as ks
from kernelscope.kernels.kv_cache import KVCache, beam_buffer


class Walk:
    """Random calls on a cache, and the same on plain tensors with cat and index_select."""

    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.cache = KVCache(capacity=self.rng.choice([0, 0, 3, 500]))
        self.middle = self.rng.choice([(), (2,), (2, 3)])
        self.expected = self.step(self.rng.randint(1, 5), 0)
        self.held = []
        self.cache.append(*self.expected)

    @property
    def beams(self):
        return len(self.expected[0])

    def step(self, beams, tokens):
        return [torch.randn(beams, *self.middle, features, tokens).mT for features in (4, 3)]

    def hold(self, tensors):
        self.held += [(tensor, tensor.clone()) for tensor in tensors]

    def append(self, tokens=None):
        step = self.step(self.beams, self.rng.choice([1, 1, 1, 2, 30]) if tokens is None else tokens)
        self.hold(step)
        self.expected = [torch.cat(pair, -2) for pair in zip(self.expected, step, strict=True)]
        whole = self.cache.append(*step)
        torch.testing.assert_close(list(whole), self.expected, rtol=0, atol=0)
        if self.rng.random() < 0.15:
            self.hold(tensor[..., -2:, :].detach() for tensor in whole)

    def reorder(self, entries):
        index = torch.tensor(entries, dtype=torch.long)
        self.hold([index])
        self.expected = [tensor.index_select(0, index) for tensor in self.expected]
        return self.cache.reorder(index)

    def empty_step(self):
        self.append(0)

    def identity(self):
        assert self.reorder(range(self.beams)) == 0

    def permutation(self):
        self.reorder(self.rng.sample(range(self.beams), self.beams))

    def duplicates(self):
        self.reorder(self.rng.choices(range(self.beams), k=self.beams))

    def change_beams(self):
        if self.beams:
            self.reorder(self.rng.choices(range(self.beams), k=self.rng.choice([0, *[1, 2, 3, 5, 7] * 4])))
        else:
            self.cache.truncate(0)
            self.expected = self.step(3, 0)
            self.cache.append(*self.expected)

    def truncate(self):
        length = self.rng.randint(0, self.cache.length + 1)
        self.cache.truncate(length)
        self.expected = [tensor[..., :length, :] for tensor in self.expected]

    def write_through_a_view(self):
        self.held.clear()
        if self.beams:
            beam = self.rng.randrange(self.beams)
            self.expected[0] = self.expected[0].clone()
            for keys in (self.cache.keys, self.expected[0]):
                keys[beam] += 1

    def act(self):
        calls = [self.append] * 5 + [self.permutation, self.duplicates] * 2
        calls += [self.identity, self.empty_step, self.change_beams, self.truncate, self.write_through_a_view]
        with torch.inference_mode(self.rng.random() < 0.3):
            self.rng.choice(calls)()
        assert all(map(torch.equal, (self.cache.keys, self.cache.values), self.expected))
        assert all(torch.equal(tensor, copy) for tensor, copy in self.held)
        del self.held[:-8]


@pytest.mark.parametrize("small_move_bytes", [0, 2**40])
def test_any_sequence_of_calls_equals_cat_and_index_select_and_harms_nothing(small_move_bytes, monkeypatch):
    monkeypatch.setattr(beam_buffer, "SMALL_MOVE_BYTES", small_move_bytes)
    for seed in range(60):
        walk = Walk(seed)
        for _ in range(60):
            walk.act()


def filled(beams=4, tokens=1000, **options):
    cache, past = KVCache(**options), torch.randn(beams, 2, tokens, 8)
    cache.append(past, past)
    return cache, past


def test_a_reorder_is_in_place_and_writes_only_the_tokens_that_differ():
    (cache, _), token_bytes = filled(), 2 * 2 * 8 * 4
    address = cache.keys.data_ptr()
    assert cache.reorder([0, 1, 2, 3]) == 0
    assert cache.reorder([0, 1, 3, 2]) == 2 * 1000 * token_bytes
    assert cache.reorder([0, 0, 0, 0]) == 3 * 1000 * token_bytes
    assert cache.reorder([3, 2, 1, 0]) == 0
    cache.append(*torch.randn(2, 4, 2, 5, 8))
    assert cache.reorder([0, 0, 2, 3]) == 5 * token_bytes
    assert cache.keys.data_ptr() == address


def test_a_live_view_is_left_as_it_was():
    cache, past = filled()
    earlier = cache.keys.numpy()
    cache.reorder([1, 0, 0, 3])
    assert numpy.array_equal(earlier, past)
    assert torch.equal(cache.keys, past[[1, 0, 0, 3]])


@pytest.mark.parametrize(("capacity", "most_copied"), [(0, 3 * 2000), (2000, 0)])
def test_growth_is_amortised(capacity, most_copied):
    cache, step, copied = KVCache(capacity=capacity), torch.ones(2, 1, 4), 0
    keys, _ = cache.append(step, step)
    for length in range(1, 2000):
        before, (keys, _) = keys, cache.append(step, step)
        copied += length * (keys.data_ptr() != before.data_ptr())
    assert copied <= most_copied


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int8, torch.float8_e4m3fn, torch.uint16])
def test_other_types(dtype):
    cache, step = KVCache(), torch.arange(12).view(3, 2, 2).to(dtype)
    cache.append(step, step)
    cache.reorder([2, 0, 0])
    assert torch.equal(cache.append(step, step)[0].float(), torch.cat([step.float()[[2, 0, 0]], step.float()], 1))


def test_types_are_promoted_as_cat_does():
    cache, steps = KVCache(), [torch.randn(2, 1, 3, dtype=dtype) for dtype in (torch.half, torch.double, torch.float)]
    for step in steps:
        cache.append(step, step)
    torch.testing.assert_close(cache.keys, torch.cat(steps, 1), rtol=0, atol=0)


@pytest.mark.parametrize("tracked", ["steps", "query"])
def test_gradients_equal_those_of_cat_and_index_select(tracked):
    leaves = {"steps": torch.randn(4, 3, 2, 5), "query": torch.randn(5)}
    leaves[tracked].requires_grad_()
    cache, past, index, ours, eager = KVCache(), torch.empty(3, 0, 5), torch.tensor([1, 1, 0]), 0, 0
    for step in leaves["steps"]:
        ours = ours + (cache.append(step, step)[0] * leaves["query"]).sin().sum()
        cache.reorder(index)
        past = torch.cat([past, step], 1)
        eager, past = eager + (past * leaves["query"]).sin().sum(), past[index]
    torch.testing.assert_close(*(torch.autograd.grad(loss, leaves[tracked]) for loss in (ours, eager)))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda cache: pickle.loads(pickle.dumps(cache))])
def test_a_copy_is_independent(duplicate):
    cache, past = filled(tokens=3)
    twin = duplicate(cache)
    twin.reorder([1, 1, 1, 0])
    assert torch.equal(twin.append(past, past)[1], torch.cat([past[[1, 1, 1, 0]], past], -2))
    assert torch.equal(cache.values, past)


@pytest.mark.parametrize("index", [[2, 0], (2, 0), range(2, -1, -2), numpy.array([0, 2])[::-1], torch.tensor(2), []])
def test_an_index_as_people_write_it(index):
    cache, past = filled(tokens=3)
    cache.reorder(index)
    assert torch.equal(cache.keys, past[numpy.array(index.tolist() if torch.is_tensor(index) else index, int).ravel()])


GOOD = torch.ones(4, 2, 1, 8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda cache: cache.reorder([0, 1, 2, 4]), "index 4 is out of range"),
        (lambda cache: cache.reorder([-1]), "index -1 is out of range"),
        (lambda cache: cache.reorder([0.5]), "int64 or int32"),
        (lambda cache: cache.reorder(["a"]), "beam numbers"),
        (lambda cache: cache.append(GOOD[:2], GOOD[:2]), "call reorder first"),
        (lambda cache: cache.append(GOOD, GOOD[..., :1]), r"values of shape \(4, 2, 1, 1\)"),
        (lambda cache: cache.append(GOOD, GOOD[:, :, :0]), "same number"),
        (lambda cache: cache.append(GOOD, None), "dense tensor"),
        (lambda cache: cache.append(GOOD[0, 0], GOOD), "beams, ..., tokens"),
        (lambda cache: cache.append(GOOD, GOOD.to("meta")), "on meta"),
        (lambda cache: cache.truncate(-1), "0 or more"),
        (lambda cache: KVCache(capacity=1.5), "0 or more"),
    ],
)
def test_a_refused_call_changes_nothing(call, message):
    cache, past = filled(tokens=3)
    with pytest.raises(ks.KernelscopeError, match=message):
        call(cache)
    assert torch.equal(cache.keys, past)
    assert torch.equal(cache.values, past)


def test_an_empty_past_takes_any_beam_count_and_still_checks_its_index():
    cache = KVCache()
    assert (cache.reorder([0, 0]), cache.keys, cache.length) == (0, None, 0)
    cache.append(GOOD[:1, :, :0], GOOD[:1, :, :0])
    with pytest.raises(IndexError):
        cache.reorder([1])
    assert torch.equal(cache.append(GOOD, GOOD)[0], GOOD)
