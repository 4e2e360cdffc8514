import random
from collections import Counter

import pytest
import torch
from torch import nn

import kernelscope as ks
from kernelscope.examples.empty_tensors.executor import Executor, MissingBufferError

SAME, SWAP = torch.tensor([0, 1]), torch.tensor([1, 0])


def decode(past, beams, new):
    gathered = past.index_select(0, beams)
    present = torch.cat([gathered, new.clone()], 1)
    return torch.cat([present.sum(1) * 2, present.sum(1) + 1], -1), present


def shows_its_cache(past, beams, new):
    present = torch.cat([past.index_select(0, beams), new], dim=-2)
    return present.narrow(2, 0, 2), present


def appends_first(past, beams, new):
    first = new.narrow(0, 0, 1) + past.sum(1, keepdim=True).sum(2, keepdim=True) * 0
    present = torch.index_select(torch.cat((past, first), 1), 0, beams)
    return present.contiguous().flatten(1), present


def views_its_cache(past, beams, new):
    present = torch.cat([ks.kernels.index_select(past, 0, beams), new], 1)
    return present.flatten() + 1, present


def actions(run, step=None):
    step = run.decisions[-1].step if step is None else step
    return {decision.node: decision.action for decision in run.decisions if decision.step == step}


def random_beams(rng, count):
    choices = [
        *[list(range(count))] * 4,
        rng.sample(range(count), count),
        rng.choices(range(count), k=count),
        rng.choices(range(count), k=rng.randint(1, 5)),
    ]
    return torch.tensor([] if rng.random() < 0.01 else rng.choice(choices), dtype=torch.long)


@pytest.mark.parametrize("fn", [decode, shows_its_cache, appends_first, views_its_cache])
def test_any_sequence_of_steps_equals_eager_and_harms_nothing(fn):
    seen = Counter()
    for seed in range(12):
        rng = random.Random(seed)
        past = torch.randint(9, (rng.randint(1, 4), rng.choice([0, 0, 2]), 3)).float()
        run, held = Executor(fn, state={"past": past}), [(past, past.clone())]
        while len(past) and len(held) < 90:
            beams = random_beams(rng, len(past))
            if fn is appends_first and not len(beams):
                break
            new = torch.randint(9, (len(beams), rng.choice([0, 1, 1, 1, 7]), 3)).float()
            expected, past = fn(past.clone(), beams, new)
            output = run(beams, new)
            torch.testing.assert_close((output, run.state["past"]), (expected, past), rtol=0, atol=0)
            assert all(torch.equal(tensor, copy) for tensor, copy in held)
            for tensor in (output, new, beams):  # what the caller does with its own tensors must show nowhere else
                held.append((tensor.add_(1), tensor.clone()))
        seen += Counter(decision.action for decision in run.decisions)
    assert seen["empty"]
    if fn is decode:
        assert set(seen) == {"empty", "skip reorder", "skip gather", "cache append", "in-place concat", "run"}


# Each takes one earlier value of shape (2, 4), another, and the index.
OPS = [
    lambda a, b, i: a.index_select(0, i),
    lambda a, b, i: a.clone(),
    lambda a, b, i: a.contiguous(),
    lambda a, b, i: a.float(),
    lambda a, b, i: a + b,
    lambda a, b, i: a * 2,
    lambda a, b, i: a.narrow(0, 0, 2),
    lambda a, b, i: torch.cat([a - 1, b], 1).narrow(1, 2, 4),
    lambda a, b, i: torch.cat([a, b.narrow(0, 0, 0)]),
]


def random_program(rng):
    lines = [
        (rng.choice(OPS[:2] if rng.random() < 0.3 else OPS), rng.randrange(3 + line), rng.randrange(3 + line))
        for line in range(rng.randint(2, 8))
    ]
    picks = [-1, *(rng.randrange(3 + len(lines)) for _ in range(2))]
    rng.shuffle(picks)

    def program(x, y, index, carried):
        values = [x, y, carried]
        for op, a, b in lines:
            values.append(op(values[a], values[b], index))
        return tuple(values[pick] for pick in picks)

    return program


def sharing(tensors):
    addresses = [tensor.untyped_storage().data_ptr() for tensor in tensors]
    return [addresses.index(address) for address in addresses]


@pytest.mark.slow
def test_random_programs_equal_eager_in_values_and_in_what_shares_memory():
    skips = 0
    for seed in range(300):
        rng = random.Random(seed)
        program, carried = random_program(rng), torch.randint(-5, 5, (2, 4)).float()
        run = Executor(program, state={"carried": carried})
        for index in (SAME, SWAP, SAME):
            values, twice = torch.randint(-5, 5, (2, 2, 4)).float(), rng.random() < 0.2
            sides = []
            for call in (run, lambda *args: program(*args, carried.clone())):  # noqa: B023
                x = values[0].clone()
                y = x if twice else values[1].clone()
                sides.append([x, y, *call(x, y, index)])
            carried = sides[1].pop().clone(memory_format=torch.contiguous_format)
            assert all(map(torch.equal, [*sides[0], run.state["carried"]], [*sides[1], carried])), seed
            assert sharing(sides[0]) == sharing(sides[1]), seed
        skips += sum(decision.saved_bytes > 0 for decision in run.decisions)
    assert skips > 200


def test_the_decisions_and_the_bytes_that_they_save():
    run, new = Executor(decode, state={"past": torch.empty(2, 0, 3)}), torch.ones(2, 1, 3)
    for beams, step in [(SAME, new), (SAME, new), (SWAP, new), (SAME, new[:, :0]), (SWAP[:1], new[:1])]:
        run(beams, step)
    run(torch.tensor([0]), torch.ones(1, 99, 3))
    made = {
        node: [(decision.action, decision.saved_bytes) for decision in run.decisions if decision.node == node]
        for node in ("index_select", "clone", "cat", "cat_1")
    }
    skip, ran, append = "skip gather", ("run", 0), "cache append"
    assert made["index_select"] == [("empty", 0), (skip, 24), ran, (skip, 72), ran, (skip, 48)]
    assert made["cat"] == [ran, (append, 24), (append, 48), (append, 72), ran, ran]
    assert made["clone"][2:4] == [("skip reorder", 24), ("empty", 0)]
    assert made["cat_1"][0] == ("in-place concat", 48)
    reasons = {(decision.step, decision.node): decision.reason for decision in run.decisions}
    assert "alias is dropped" in reasons[2, "index_select"]
    assert [reasons[step, "cat"] for step in (0, 4, 5)] == [
        "the past is empty",
        "the beam count changed",
        "there is no spare capacity",
    ]


def test_keys_and_values_are_both_caches():
    def attend(keys, values, beams, query):
        keys, values = (torch.cat([past.index_select(0, beams), query], -2) for past in (keys, values))
        return nn.functional.scaled_dot_product_attention(query, keys, values), keys, values

    pasts, query = [torch.randn(2, 3, 5, 4), torch.randn(2, 3, 5, 4)], torch.randn(2, 3, 1, 4)
    run = Executor(attend, state=dict(zip(("keys", "values"), pasts, strict=True)))
    for beams in (SAME, SWAP, SAME):
        expected, *pasts = attend(*pasts, beams, query)
        torch.testing.assert_close(run(beams, query), expected)
    assert list(actions(run, 1).values()) == ["run", "cache append"] * 2 + ["run"]
    assert list(actions(run, 2).values()) == ["skip gather", "cache append"] * 2 + ["run"]


def test_the_bytes_saved_are_bytes_that_eager_allocates_and_the_executor_does_not():
    def allocated(call):
        with torch.profiler.profile(profile_memory=True) as profiler:
            call()
        return sum(max(event.self_cpu_memory_usage, 0) for event in profiler.events())

    past, new = torch.randn(2, 500, 64), torch.randn(2, 1, 64)
    run = Executor(decode, state={"past": past})
    run(SAME, new)
    past = run.state["past"]
    gap = allocated(lambda: decode(past, SAME, new)) - allocated(lambda: run(SAME, new))
    assert gap == pytest.approx(sum(d.saved_bytes for d in run.decisions if d.step == 1), rel=0.01)


@pytest.mark.parametrize(
    ("fn", "x", "index", "producer"),
    [
        (lambda x, i: (x * 2).index_select(0, i) + 1, torch.ones(2, 0), SAME, "mul"),
        (lambda x, i: x.index_select(0, i + 0) + 1, torch.ones(0, 2), SAME[:0], "add"),
        (lambda x, i: x.index_select(0, i).to(torch.float32), torch.ones(2, 3), SAME[:0], "index_select"),
    ],
)
def test_the_old_order_fails_on_an_empty_producer_and_the_fixed_one_does_not(fn, x, index, producer):
    old = Executor(fn, order="old")
    assert torch.equal(old(torch.ones(2, 3), SAME), fn(torch.ones(2, 3), SAME))
    with pytest.raises(MissingBufferError, match=f"buffer of {producer},"):
        old(x, index)
    assert (actions(old)[producer], old.decisions[-1].action) == ("empty", "fails")
    for mixed_precision in (False, True):
        with torch.autocast("cpu", enabled=mixed_precision):
            torch.testing.assert_close(Executor(fn)(x, index), fn(x, index))


def test_an_empty_node_does_not_run_and_a_sum_over_nothing_does():
    run = Executor(lambda x: (torch.fft.rfft(x), x.sum(0)))
    spectrum, total = run(torch.ones(0, 16))
    assert (spectrum.shape, spectrum.dtype, total.tolist()) == ((0, 9), torch.complex64, [0] * 16)
    assert list(actions(run).values()) == ["empty", "empty", "run"]


@pytest.mark.parametrize(
    ("x", "index", "reason"),
    [
        (torch.ones(1, 3), torch.tensor(0), "rank 0"),
        (torch.ones(3, 3), SAME, "picks 2 from an axis of 3"),
        (torch.ones(10_241), torch.arange(10_241), "not tested"),
        (torch.ones(10_240), torch.arange(10_240), None),
        (torch.randn(2, 3), SWAP, "not the identity"),
        (torch.randn(3, 2).T, SAME, "other strides"),
    ],
)
def test_when_a_gather_is_skipped(x, index, reason):
    run = Executor(lambda x, index: x.index_select(0, index) + 1)
    assert torch.equal(run(x, index), x.index_select(0, index) + 1)
    assert (run.decisions[0].action == "skip gather") == (reason is None)
    assert (reason or "is the identity") in run.decisions[0].reason


@pytest.mark.parametrize("tokens", [0, 2])
def test_a_failed_step_leaves_the_state_as_it_was(tokens):
    run, new = Executor(decode, state={"past": torch.ones(1, 0, 3)}), torch.ones(1, tokens, 3)
    run(SAME[:1], new)
    with pytest.raises(IndexError, match="index 1 is out of range"):
        run(SWAP[:1], new)
    with pytest.raises(RuntimeError, match="Sizes of tensors must match"):
        run(SAME[:1], torch.ones(1, 1, 4))
    assert torch.equal(run(SAME[:1], new), decode(new, SAME[:1], new)[0])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Executor(decode, order="fix"), "Did you mean 'fixed'"),
        (lambda: Executor(lambda x: x.clone().add_(1)), "what add_ does"),
        (lambda: Executor(lambda x: torch.add(x, 1, out=x)), "what add does"),
        (lambda: Executor(lambda x: x.clone().view(-1)), "what view does"),
        (lambda: Executor(nn.Sequential(nn.ReLU(inplace=True))), "what _0 does"),
    ],
)
def test_a_wrong_call_names_its_cause(call, message):
    with pytest.raises(ks.KernelscopeError, match=message):
        call()
