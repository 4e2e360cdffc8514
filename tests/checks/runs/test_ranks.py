import os
import signal
import socket
import sys
from datetime import timedelta

import psutil
import pytest
import torch
import torch._dynamo  # every optimizer imports it, and each check would otherwise do so again
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

import kernelscope as ks
from support import only_error

pytestmark = pytest.mark.skipif(not dist.is_available(), reason="needs torch.distributed")


def batches():
    labels = torch.randint(5, (8,)).masked_fill(torch.arange(8) >= 6, -100)
    return [{"x": torch.randn(8, 6), "labels": labels} for _ in range(2)]


def over_all_ranks(logits, labels):
    count = (labels >= 0).sum()
    dist.all_reduce(count)
    return F.cross_entropy(logits, labels, reduction="sum") * dist.get_world_size() / count


def sharded(model):
    from torch.distributed.fsdp import fully_shard

    fully_shard(model[0])
    return fully_shard(model)


def flat_sharded(model):
    from torch.distributed.fsdp import FullyShardedDataParallel

    return FullyShardedDataParallel(model, device_id=torch.device("cpu"))


def training(wrap=DDP, loss=over_all_ranks, middle=nn.Tanh, then=lambda optimizer: None, autocast=False):
    """It is not seeded."""

    def build():
        model = wrap(nn.Sequential(nn.Linear(6, 16), middle(), nn.Linear(16, 5)))
        optimizer = torch.optim.AdamW(model.parameters(), 0.01)

        def step(batch):
            optimizer.zero_grad()
            with torch.autocast("cpu", enabled=autocast):
                logits = model(batch["x"])
            loss(logits.float(), batch["labels"]).backward()
            optimizer.step()
            then(optimizer)

        return step

    return build


def on_rank_1(act):
    return lambda optimizer: act(optimizer) if dist.get_rank() == 1 else None


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"wrap": sharded},
        {"wrap": flat_sharded},
        {"middle": lambda: nn.Sequential(nn.BatchNorm1d(16), nn.Dropout())},
        {"middle": lambda: nn.LayerNorm(16), "autocast": True},
    ],
    ids=["DDP", "FSDP", "the first FSDP", "batch norm and dropout", "bfloat16"],
)
def test_a_healthy_step_passes(options):
    result = ks.check_ranks(training(**options), batches())
    assert result.ok, result
    assert not result.findings
    assert result.details["judged"] == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "why"),
    [
        ({"loss": F.cross_entropy, "middle": nn.Dropout}, "own count"),
        ({"loss": F.cross_entropy, "wrap": sharded}, "own count"),
        ({"loss": lambda *both: F.cross_entropy(*both, reduction="sum")}, "scale"),
        ({"wrap": lambda model: DDP(model).module}, "not averaged"),
        ({"wrap": lambda model: model}, "start"),
        ({"then": on_rank_1(lambda optimizer: optimizer.param_groups[0].update(lr=0.1))}, "settings"),
    ],
)
def test_each_fault_has_its_cause(options, why):
    result = ks.check_ranks(training(**options), batches())
    assert only_error(result).data["why"] == why, result
    assert result.plot().axes


@pytest.mark.slow
def test_autocast_does_not_hide_a_count_that_is_a_little_off():
    labels = torch.randint(5, (100,)).masked_fill(torch.arange(100) >= 98, -100)  # 50 on one rank, and 48 on the other
    result = ks.check_ranks(
        training(loss=F.cross_entropy, autocast=True), [{"x": torch.randn(100, 6), "labels": labels}]
    )
    assert only_error(result).data["why"] == "own count"


@pytest.mark.slow
def test_a_step_that_needs_its_autocast_keeps_it():
    given = [{**batch, "x": batch["x"].bfloat16()} for batch in batches()]
    assert ks.check_ranks(training(autocast=True), given).ok


@pytest.mark.slow
def test_a_scheduler_that_watches_each_ranks_own_loss_is_found_before_it_acts():
    def build():
        model = DDP(nn.Linear(6, 5))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)

        def step(batch):
            optimizer.zero_grad()
            (loss := over_all_ranks(model(batch["x"]), batch["labels"])).backward()
            optimizer.step()
            scheduler.step(loss.item())

        return step

    assert only_error(ks.check_ranks(build, batches())).data["where"] == "scheduler.best"


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("usage", torch.zeros(16))

    def forward(self, x):
        self.usage += x.detach().sum(0)
        return x


@pytest.mark.slow
def test_a_buffer_that_each_rank_fills_by_itself_is_a_warning():
    (finding,) = ks.check_ranks(training(middle=Counting), batches()).findings
    assert (finding.severity, finding.data["why"]) == ("warning", "buffers")


def reduces_alone(optimizer):
    dist.all_reduce(torch.ones(50))


def waits(optimizer):
    dist.barrier()


def aborts(optimizer):
    os.abort()


def exits(optimizer):
    os._exit(1)


def kills_itself(optimizer):
    os.kill(os.getpid(), signal.SIGKILL)


def raises(optimizer):
    raise KeyError


@pytest.mark.slow
@pytest.mark.parametrize(
    ("act", "kind"), [(waits, "hang"), (aborts, "crash"), (exits, "crash"), (kills_itself, "crash"), (raises, "raises")]
)
def test_a_rank_that_waits_or_dies_is_found_with_its_line_and_no_process_is_left(act, kind):
    before = psutil.Process().children(recursive=True)
    finding = only_error(ks.check_ranks(training(then=on_rank_1(act)), batches()))
    assert finding.kind == kind
    assert str(act.__code__.co_firstlineno + 1) in finding.summary
    assert psutil.Process().children(recursive=True) == before


@pytest.mark.slow
def test_a_collective_call_that_one_rank_makes_alone_is_found_with_its_line():
    finding = only_error(ks.check_ranks(training(then=on_rank_1(reduces_alone)), batches()))
    assert finding.data["why"] == "waits"
    assert str(reduces_alone.__code__.co_firstlineno + 1) in finding.summary


@pytest.mark.slow
def test_noise_that_is_drawn_in_the_step_is_no_fault_and_no_pass():
    result = ks.check_ranks(training(loss=lambda x, y: over_all_ranks(x + torch.randn_like(x), y)), batches())
    assert (result.exit_status, result.untested[0].code) == (3, "random numbers")


def test_a_rank_may_connect_to_no_other_server_on_loopback():
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]

        def connects(optimizer):
            dist.TCPStore("127.0.0.1", port, timeout=timedelta(seconds=1))

        result = ks.check_ranks(training(then=connects), batches())
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
    assert result.exit_status == 3


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:FSDP is switching")
@pytest.mark.parametrize(("route", "wrap"), [(None, DDP), (None, flat_sharded), ("cannot_fork", DDP)])
def test_in_a_live_process_group_check_names_check_ranks_and_that_works(route, wrap, request, monkeypatch):
    if route:
        request.getfixturevalue(route)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        step = training(wrap)()
        step(batches()[0])
        result = ks.check(step, (batches()[0],), max_seconds=600)
        assert result.exit_status == 3
        assert "check_ranks" in result.untested[0].reason
        step(batches()[0])
        if wrap is DDP and not route:
            assert ks.check_ranks(training(), batches()).ok
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize(
    ("build", "given", "ranks", "message"),
    [
        (training(), [torch.ones(5, 2)], 2, "5 samples, for 2 ranks"),
        (training(), [(torch.ones(4), torch.ones(6))], 2, r"batches\[0\]\[1\] has 6"),
        (training(), ["text"], 2, "holds no tensor"),
        (training(), [torch.ones(4)], 1, "ranks must be from 2"),
        (lambda: (print, print), [torch.ones(4)], 2, "must return one function"),
        (lambda: 1 / 0, [torch.ones(4)], 2, "in build. ZeroDivisionError"),
    ],
)
def test_bad_input_is_named(build, given, ranks, message):
    with pytest.raises(ks.KernelscopeError, match=message):
        ks.check_ranks(build, given, ranks=ranks)
