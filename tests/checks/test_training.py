"""Each fault of a training step is planted beside the healthy steps that look most like it."""

import copy

import pytest
import torch
from torch import nn, randn
from torch.nn import functional
from torch.optim import SGD, Adam, AdamW
from torch.utils.checkpoint import checkpoint

import kernelscope as ks
from support import alarms, only_error, replayed


def mlp(*middle):
    return nn.Sequential(nn.Linear(6, 8), *middle, nn.Tanh(), nn.Linear(8, 3))


def batch(size=8):
    return randn(size, 6), torch.randint(3, (size,))


def checked(step, args=None):
    return ks.check_training(step, batch() if args is None else args, max_seconds=600)


def looping(model, optimizer=None, *, size=4, loss=None, after=lambda: None):
    """A healthy step over micro-batches."""
    optimizer = optimizer or AdamW(model.parameters())
    loss = loss or (lambda x, y: functional.cross_entropy(model(x), y))

    def step(x, y):
        optimizer.zero_grad()
        for part, labels in zip(x.split(size), y.split(size), strict=True):
            (loss(part, labels) * len(part) / len(x)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        after()

    return step


def frozen():
    model = mlp()
    model[0].requires_grad_(False)
    return looping(model, size=3)


def only_the_head():
    model = mlp()
    return looping(model, SGD(model[2].parameters(), 0.1))


def frozen_by_no_grad():
    model = mlp()
    return looping(model, loss=lambda x, y: functional.cross_entropy(model[2](torch.no_grad()(model[0])(x)), y))


def unused_head():
    model = nn.ModuleList([mlp(), nn.Linear(3, 2)])

    def loss(x, y):
        model[1](scores := model[0](x)).detach().mean().item()
        return functional.cross_entropy(scores, y)

    return looping(model, loss=loss)


def warm_up():
    optimizer = AdamW((model := mlp()).parameters())
    return looping(model, optimizer, after=torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: n / 100).step)


def warm_up_outside():
    optimizer = AdamW((model := mlp()).parameters())
    torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: n / 100)
    return looping(model, optimizer)


def zero_last_layer():
    nn.init.zeros_((model := mlp())[2].weight)
    return looping(model)


def contrastive():
    model = mlp()
    return looping(model, loss=lambda x, y: functional.cross_entropy(model(x) @ model(x.flip(1)).T, torch.arange(4)))


def of_scores(loss, *middle, size=4):
    model = mlp(*middle)
    return looping(model, loss=lambda x, y: loss(model(x), y), size=size)


def dice(scores, y):
    return -(scores.sigmoid() * functional.one_hot(y, 3)).sum() / scores.sigmoid().sum()


def balanced(scores, y):
    return functional.cross_entropy(scores, y) + 0.01 * scores.softmax(1).mean(0).square().sum()


def hardest(scores, y):
    return functional.cross_entropy(scores, y, reduction="none").topk(1).values.mean()


def spectral_norm():
    return of_scores(functional.cross_entropy, nn.utils.spectral_norm(nn.Linear(8, 8)))


def rounded_straight_through():
    model = mlp()
    nn.init.zeros_(model[2].weight).requires_grad_(False)  # so that the first layer's gradient is 0

    def loss(x, y):
        hidden = model[0](x)
        return functional.cross_entropy(model[2](hidden + (hidden.round() - hidden).detach()), y)

    return looping(model, loss=loss)


def noisy():
    model = mlp()
    return looping(model, loss=lambda x, y: functional.cross_entropy(model(x + torch.randn_like(x)), y))


def attention():
    layer = nn.TransformerEncoderLayer(2, 1, 8, 0.3, batch_first=True, norm_first=True)
    return looping(nn.Sequential(nn.Unflatten(1, (3, 2)), layer, nn.Flatten(), mlp()))


def half():
    model = mlp()
    return looping(model, loss=torch.autocast("cpu")(lambda x, y: functional.cross_entropy(model(x), y)))


def checkpointed(middle, **options):
    model = mlp(middle)

    def loss(x, y):
        return functional.cross_entropy(checkpoint(model[1:], model[0](x), **options), y)

    return looping(model, loss=loss, size=8)


def adversarial(clears_first=True):
    generator, critic = nn.Linear(6, 6), mlp()
    of_generator, of_critic = Adam(generator.parameters()), Adam(critic.parameters())

    def step(x, y):
        fake = generator(torch.randn_like(x))
        if clears_first:
            of_critic.zero_grad()
        (critic(fake.detach()) - critic(x)).sigmoid().mean().backward()
        of_critic.step()
        if not clears_first:
            of_critic.zero_grad()
        of_generator.zero_grad()
        critic(fake).square().mean().backward()
        of_generator.step()

    return step


def micro_step(clears_always=False):
    model, calls = mlp(), 0
    optimizer = Adam(model.parameters())

    def step(x, y):
        nonlocal calls
        calls += 1
        if clears_always:
            optimizer.zero_grad()
        (functional.cross_entropy(model(x), y) / 4).backward()
        if calls % 4 == 0:
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)

    return step


def scaled(unscales=True, fused=None):
    model, scaler = mlp(), torch.amp.GradScaler("cpu", 2.0**22)
    optimizer = Adam(model.parameters(), fused=fused)

    def step(x, y):
        with torch.autocast("cpu", torch.float16):
            loss = functional.cross_entropy(model(x), y)
        scaler.scale(loss).backward()
        if unscales and not fused:
            scaler.unscale_(optimizer)
        if not fused:
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

    return step


def master_weights(lr=1e-5, copies_back=True):
    model = mlp().bfloat16()
    masters = [weight.detach().float().requires_grad_() for weight in model.parameters()]
    optimizer = AdamW(masters, lr)

    def step(x, y):
        model.zero_grad()
        functional.cross_entropy(model(x.bfloat16()), y).backward()
        for master, weight in zip(masters, model.parameters(), strict=True):
            master.grad = weight.grad.float()
        optimizer.step()
        for master, weight in zip(masters, model.parameters(), strict=True) if copies_back else ():
            weight.data.copy_(master)

    return step


def replay():
    step = looping(mlp(), size=2)
    return lambda x, y: step(x[drawn := torch.randperm(8)[:4]], y[drawn])


def with_a_closure():
    optimizer = torch.optim.LBFGS((model := mlp()).parameters(), max_iter=3)

    def step(x, y):
        def closure():
            optimizer.zero_grad()
            (loss := functional.cross_entropy(model(x), y)).backward()
            return loss

        return optimizer.step(closure)

    return step


def sparse():
    optimizer = torch.optim.SparseAdam((table := nn.Embedding(3, 6, sparse=True)).parameters())
    return lambda x, y: (optimizer.zero_grad(), (table(y) - x).square().mean().backward(), optimizer.step())


def two_updates():
    step = looping(mlp())
    return lambda x, y: (step(x[:4], y[:4]), step(x[4:], y[4:]))


HEALTHY = {
    **{make.__name__: (make, []) for make in (frozen, unused_head, warm_up, warm_up_outside, zero_last_layer, noisy)},
    **{make.__name__: (make, []) for make in (attention, half, adversarial, micro_step, scaled, with_a_closure)},
    "sparse": (sparse, []),
    "scaled and fused": (lambda: scaled(fused=True), []),
    "master_weights": (master_weights, []),
    "replay": (replay, []),
    "two_updates": (two_updates, []),
    "only_the_head": (only_the_head, ["training:not_optimized"]),
    "frozen_by_no_grad": (frozen_by_no_grad, ["training:graph_cut::model.0"]),
    "contrastive": (contrastive, ["training:samples_meet:matmul"]),
    "dice": (lambda: of_scores(dice), ["training:samples_meet:div"]),
    "balanced": (lambda: of_scores(balanced), ["training:samples_meet:square"]),
    "hardest": (lambda: of_scores(hardest, size=2), ["training:samples_meet:topk"]),
    "spectral_norm": (spectral_norm, ["training:samples_meet:normalize:model.1"]),
    "rounded_straight_through": (rounded_straight_through, []),
    "batch_norm": (lambda: looping(mlp(nn.BatchNorm1d(8))), ["training:samples_meet:batch_norm:model.1"]),
    "checkpoint": (lambda: checkpointed(nn.Dropout(), use_reentrant=False), []),
    "reentrant": (lambda: checkpointed(nn.Dropout(), use_reentrant=True), []),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_step_passes(name):
    make, notes = HEALTHY[name]
    result = checked(make())
    assert (result.ok, alarms(result), [finding.cause for finding in result.findings]) == (True, [], notes), result
    samples_meet = ("contrastive", "dice", "balanced", "hardest", "spectral_norm")
    in_part = ("warm_up_outside", "noisy", "two_updates", "adversarial", "replay", *samples_meet)
    assert bool(result.untested) == (name in in_part)


def scripted(lines, model=None, optimizer=None):
    """A step from the words of its lines, in which each `loss` takes the next half of the batch."""
    model = model or mlp()
    optimizer = optimizer or SGD(model.parameters(), 0.1)

    def step(x, y):
        halves = zip(x.chunk(2), y.chunk(2), strict=True)
        for line in lines.split():
            if line == "loss":
                part, labels = next(halves)
                loss = functional.cross_entropy(model(part), labels)
            elif line == "clip":
                nn.utils.clip_grad_norm_(model.parameters(), 0.01)
            else:
                getattr(loss if line == "backward" else optimizer, line)()

    return step


RIGHT = "zero_grad loss backward loss backward step"


def replaced_head():
    optimizer = SGD((model := mlp()).parameters(), 0.1)
    model[2] = nn.Linear(8, 3)
    return scripted(RIGHT, model, optimizer)


def cut_by(cut):
    model = mlp()
    return looping(model, loss=lambda x, y: functional.cross_entropy(model[2](cut(model[0](x))), y))


def in_a_plain_list():
    model = mlp()
    model.layers = [nn.Linear(6, 6)]
    return looping(model, loss=lambda x, y: functional.cross_entropy(model(model.layers[0](x)), y))


def rounded_away():
    model = mlp().bfloat16()
    return looping(model, AdamW(model.parameters(), 1e-5), loss=lambda x, y: model(x.bfloat16()).square().mean())


def frozen_inputs():
    model = mlp()
    return looping(model, loss=lambda x, y: model[2](checkpoint(model[0], x, use_reentrant=True)).square().mean())


FAULTY = {
    "never cleared": (lambda: scripted("loss backward loss backward step"), "left_over:optimizer.step"),
    "cleared too late": (lambda: scripted("loss backward loss backward zero_grad step"), "no_gradient:zero_grad"),
    "cleared in the loop": (
        lambda: scripted("zero_grad loss backward zero_grad loss backward step"),
        "samples_dropped:zero_grad",
    ),
    "backward after the loop": (lambda: scripted("zero_grad loss loss backward step"), "samples_dropped:cross_entropy"),
    "no backward": (lambda: scripted("zero_grad loss step"), "no_gradient:optimizer.step"),
    "clipped in the loop": (
        lambda: scripted("zero_grad loss backward clip loss backward step"),
        "edited_gradient:mul_",
    ),
    "another model": (lambda: scripted(RIGHT, optimizer=SGD(mlp().parameters())), "other_weights:optimizer.step"),
    "replaced head": (replaced_head, "other_weights:optimizer.step"),
    "rate of 0": (lambda: looping(model := mlp(), SGD(model.parameters(), 0)), "stuck:optimizer.step"),
    "clipped while scaled": (lambda: scaled(unscales=False), "scaled_gradient:mul_"),
    "not copied back": (lambda: master_weights(0.01, copies_back=False), "stuck:optimizer.step"),
    "rounded away": (rounded_away, "stuck:optimizer.step"),
    "detached": (lambda: cut_by(lambda hidden: hidden.detach()), "graph_cut:detach"),
    "through a list": (lambda: cut_by(lambda hidden: torch.tensor(hidden.tolist())), "graph_cut:tolist"),
    "rounded": (lambda: cut_by(lambda hidden: (4 * hidden).round()), "graph_cut:round"),
    "in a plain list": (in_a_plain_list, "not_optimized"),
    "the critic keeps the generator's": (lambda: adversarial(clears_first=False), "left_over:of_critic.step"),
    "each micro-step clears": (lambda: micro_step(clears_always=True), "samples_dropped:zero_grad"),
    "statistics twice": (lambda: checkpointed(nn.BatchNorm1d(8), use_reentrant=False), "wrong:batch_norm:model.1"),
    "other dropout": (
        lambda: checkpointed(nn.Dropout(), use_reentrant=False, preserve_rng_state=False),
        "wrong:dropout:model.1",
    ),
    "frozen inputs": (frozen_inputs, "wrong:checkpoint:model.0"),
}


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("name", FAULTY)
def test_a_fault_is_found_with_its_cause(name):
    make, cause = FAULTY[name]
    result = checked(make())
    found = [finding.cause.replace("_foreach_", "") for finding in result.findings if finding.severity == "error"]
    assert found == [f"training:{cause}"], result


def weights_in(result):
    return [row["weight"] for row in result.rows if row["check"] == "weight"]


def test_the_table_shows_a_mean_of_means():
    result = checked(scripted(RIGHT), batch(5))  # in micro-batches of 3 and 2
    assert (result.findings[0].cause, result.ok) == ("training:mean_of_means:cross_entropy", False)
    assert weights_in(result) == pytest.approx([1 / 6] * 3 + [1 / 4] * 2, abs=1e-4)
    assert weights_in(checked(looping(mlp(), size=3), batch(5))) == pytest.approx([1 / 5] * 5, abs=1e-4)


@pytest.mark.parametrize("sizes", [(3, 2), (2, 2)])
def test_samples_change_places_between_micro_batches_that_come_as_a_list(sizes):
    optimizer = SGD((model := mlp(nn.BatchNorm1d(8))).parameters(), 0.1)

    def step(parts):
        for x, y in parts:
            functional.cross_entropy(model(x), y).backward()
        optimizer.step()
        optimizer.zero_grad()

    result = checked(step, ([batch(size) for size in sizes],))
    assert (result.ok, len(weights_in(result))) == (sizes == (2, 2), sum(sizes))


@pytest.mark.parametrize(("samples", "severity"), [(2, "error"), (1, "warning")])
@pytest.mark.parametrize("mean", [torch.mean, lambda values: values.sum() / values.numel()], ids=["mean", "sum"])
def test_micro_batches_of_other_lengths_show_a_mean_of_means(mean, samples, severity):
    optimizer = SGD((model := mlp()).parameters(), 0.1)

    def step(parts):
        optimizer.zero_grad()
        for x in parts:
            mean(model(x).square()).backward()
        optimizer.step()

    (finding,) = checked(step, ([randn(samples, 3, 6), randn(samples, 9, 6)],)).findings
    assert (finding.kind, finding.severity) == ("mean_of_means", severity)


def test_tasks_with_their_own_weights_are_no_error():
    optimizer = SGD((model := mlp()).parameters(), 0.1)

    def step(tasks):
        optimizer.zero_grad()
        for weight, (x, y) in zip((1, 0.3), tasks, strict=True):
            (weight * functional.cross_entropy(model(x), y)).backward()
        optimizer.step()

    assert checked(step, ([batch(4), batch(4)],)).ok


def test_rows_that_the_model_sees_and_the_loss_leaves_out_may_be_held_out():
    model = mlp()
    step = looping(model, size=8, loss=lambda x, y: functional.cross_entropy(model(x)[:6], y[:6]))
    (finding,) = checked(step).findings
    assert (finding.severity, finding.data["samples"]) == ("warning", [6, 7])


@pytest.mark.parametrize("size", [8, 80])
def test_cleared_samples_are_found_though_they_count_in_the_divisor(size):
    optimizer = SGD((model := mlp()).parameters(), 0.1)

    def step(x, y):
        for part, labels in zip(x.chunk(2), y.chunk(2), strict=True):
            optimizer.zero_grad()
            (functional.cross_entropy(model(part), labels, reduction="sum") / x.abs().sum()).backward()
        optimizer.step()

    assert only_error(checked(step, batch(size))).cause == "training:samples_dropped:zero_grad"


def test_an_optimizer_that_never_steps_is_not_passed_in_silence():
    model = mlp()
    first, second = SGD(model[0].parameters(), 0.1), SGD(model[2].parameters(), 0.1)
    result = checked(looping(model, first, after=second.zero_grad))
    assert (result.findings, [each.code for each in result.untested]) == ([], ["unsupported"])


def test_gradients_that_are_always_0_are_no_pass_and_were_not_cleared():
    model = nn.Sequential(nn.Linear(6, 2, bias=False), nn.Linear(2, 3, bias=False))
    for weight in model.parameters():
        nn.init.zeros_(weight)
    result = checked(looping(model))
    assert (result.exit_status, result.findings) == (3, [])


def test_the_remedy_for_a_checkpoint_is_one_that_works_and_the_repro_shows_the_fault():
    step, args = checkpointed(nn.Dropout(), use_reentrant=True, preserve_rng_state=False), batch()
    (finding,) = checked(step, args).findings
    assert "preserve_rng_state=True" in finding.advice
    assert replayed(finding, step, args) == "wrong"


def test_it_joins_check_for_a_step_and_for_no_other_call():
    def parts(fn):
        result = ks.check(fn, batch(), skip="layouts empty precision repeat", max_seconds=600)
        return [part.investigation for part in result.parts]

    assert "check_training" in parts(micro_step())
    assert "check_training" not in parts(lambda x, y: x.sin())
    assert not checked(lambda x, y: x.sin()).decided


def test_a_call_that_never_updates_is_no_pass():
    result = checked(scripted("zero_grad loss backward"))
    assert (result.ok, result.findings) == (False, [])


def test_nothing_of_the_users_changes_even_in_their_own_process(monkeypatch):
    monkeypatch.setenv("KERNELSCOPE_IN_PROCESS", "1")
    model, args, calls = mlp(nn.BatchNorm1d(8)), batch(), [0]
    optimizer = Adam(model.parameters())

    def step(x, y):
        calls[0] += 1
        functional.cross_entropy(model(x), y).backward()
        if calls[0] % 3 == 0:
            optimizer.step()
            optimizer.zero_grad()

    def state():
        return model.state_dict(), optimizer.state_dict()["state"], [each.grad for each in model.parameters()]

    for _ in range(4):
        step(*args)
    before = copy.deepcopy(state())
    assert checked(step, args).ok
    torch.testing.assert_close(state(), before, rtol=0, atol=0)
