"""In a worker: the run of one rank, on its share of each batch."""

import os
import signal
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, nullcontext
from copy import copy
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from kernelscope.call.call import Call
from kernelscope.call.sites import from_the_top, intercepted, op_name, site_of
from kernelscope.call.tensors import leaves
from kernelscope.checks.runs.frame import Job, Run
from kernelscope.checks.runs.state import State
from kernelscope.checks.runs.values import Snapshot, Value, folded
from kernelscope.errors import UsageError
from kernelscope.worker import child

DROPOUTS = ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout")


@dataclass(frozen=True)
class Setting:
    """How the ranks are run. With `is_calm`, dropout is off and batch norm uses its running statistics."""

    ranks: int
    store: Path = Path()
    is_calm: bool = True
    same_seeds: bool = True
    autocasts: bool = False  # its rounding hides a fault of a few percent
    jitter: float = 0  # the weights start this much off, in a way that `jitter_seed` picks
    jitter_seed: int = 0
    watches_step: int = 0  # in this step, what the loss is divided by is noted


@dataclass
class RankRun(Run):
    calmed: set[str] = field(default_factory=set)  # what the setting has switched off
    eps: float = 0  # of the narrowest float that a layer gave
    trained: set[str] = field(default_factory=set)  # the owners of the weights that an optimizer holds
    divisors: dict[str, list[float]] = field(default_factory=dict)  # by the site of the op
    seconds: float = 0


def samples_in(batch: Any, ranks: int, name: str) -> int:
    """The size that every tensor and array has in dimension 0."""
    held = [(path, leaf) for path, leaf, _ in leaves(batch, name) if isinstance(leaf, Tensor | numpy.ndarray)]
    sizes = {len(leaf): path for path, leaf in reversed(held) if leaf.ndim}
    if not sizes:
        raise UsageError(f"{name} cannot be split among ranks: it holds no tensor with samples along dimension 0.")
    if len(sizes) > 1:
        found = " and ".join(f"{path} has {count}" for count, path in sizes.items())
        raise UsageError(
            f"{name} cannot be split among ranks: along dimension 0, {found}. Make in build what is shared."
        )
    (count,) = sizes
    if count % ranks or not count:
        raise UsageError(f"{name} cannot be split evenly: it has {count} samples, for {ranks} ranks.")
    return count


def _share(value: Any, count: int, part: slice) -> Any:
    """A list of as many texts or numbers as there are samples is split too."""
    if isinstance(value, Tensor | numpy.ndarray):
        return value[part] if value.ndim else value
    if isinstance(value, list | tuple):
        if len(value) == count and all(isinstance(item, str | int | float) for item in value):
            return value[part]
        return getattr(value, "_make", type(value))([_share(item, count, part) for item in value])
    if not (isinstance(value, Mapping) or (hasattr(value, "__dict__") and not callable(value))):
        return value
    own: Any = copy(value)
    entries = own if isinstance(value, Mapping) else vars(own)
    for key in list(entries):
        entries[key] = _share(entries[key], count, part)
    return own


def _join(rank: int, setting: Setting) -> None:
    """As torchrun sets a rank up, but the ranks meet through a file, and listen on loopback alone."""
    loopback = "lo" if sys.platform == "linux" else "lo0"
    os.environ.update(
        GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback, MASTER_ADDR="127.0.0.1", MASTER_PORT="0"
    )
    os.environ.update(dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)), GROUP_RANK="0")
    os.environ.update(dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(setting.ranks)))
    torch.set_num_threads(max(1, torch.get_num_threads() // setting.ranks))
    has_gpus = dist.is_nccl_available() and torch.cuda.device_count() >= setting.ranks
    if has_gpus:
        torch.cuda.set_device(rank)
    store = dist.FileStore(str(setting.store), setting.ranks)  # type: ignore[attr-defined]
    dist.init_process_group(
        "cpu:gloo,cuda:nccl" if has_gpus else "gloo", store=store, rank=rank, world_size=setting.ranks
    )
    vars(dist).update(init_process_group=lambda *_, **__: None)  # a script sets up its own


def _leave_a_stack_at_exit() -> None:
    """A crash leaves one by itself. A rank that ends its own process would leave no line."""
    rank, leave, kill = os.getpid(), os._exit, os.kill

    def leaving(status: int) -> None:
        if os.getpid() == rank:  # and no worker of a DataLoader
            signal.raise_signal(child.DUMP_STACK)
        leave(status)

    def killing(pid: int, number: int) -> None:
        if pid == rank == os.getpid() and number == signal.SIGKILL:
            leaving(128 + number)  # as a shell gives it, and so that it is not taken for a lack of memory
        kill(pid, number)

    vars(os).update(_exit=leaving, kill=killing)


def _calm(calmed: set[str]) -> None:
    """For the rest of this process, and in any thread. Both rightly depend on how the batch is split."""
    batch_norm, attention = F.batch_norm, F.scaled_dot_product_attention

    def no_dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
        calmed.update(["dropout"] if p and training else [])
        return input

    def fixed_norm(
        input: Tensor,
        running_mean: Any,
        running_var: Any,
        weight: Any = None,
        bias: Any = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Tensor:
        calmed.update(["batch norm"] if training else [])
        if running_mean is None:
            running_mean, running_var = (torch.full(input.shape[1:2], each, device=input.device) for each in (0.0, 1.0))
        return batch_norm(input, running_mean, running_var, weight, bias, False, momentum, eps)

    def plain_attention(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Any = None,
        dropout_p: float = 0,
        *args: Any,
        **kwargs: Any,
    ) -> Tensor:
        calmed.update(["dropout"] if dropout_p else [])
        return attention(query, key, value, attn_mask, 0.0, *args, **kwargs)

    def before_a_layer(layer: nn.Module, _: object) -> None:
        if isinstance(layer, nn.RNNBase) and layer.dropout:
            calmed.add("dropout")
            layer.dropout = 0

    vars(F).update(
        dict.fromkeys(DROPOUTS, no_dropout), batch_norm=fixed_norm, scaled_dot_product_attention=plain_attention
    )
    nn.modules.module.register_module_forward_pre_hook(before_a_layer)


def _without_autocast(calmed: set[str]) -> None:
    enter = torch.autocast.__enter__

    def disabled(context: torch.autocast) -> Any:
        calmed.update(["autocast"] if context._enabled else [])
        context._enabled = False
        return enter(context)

    torch.autocast.__enter__ = disabled  # type: ignore[method-assign]


def _note_divisor(divisors: dict[str, list[float]], op: Call) -> Any:
    result, name, divisor = op(), op_name(op), None
    if not (isinstance(result, Tensor) and result.requires_grad):
        return result
    if name in ("div", "truediv", "div_", "itruediv") and len(op.args) > 1 and torch.as_tensor(op.args[1]).numel() == 1:
        divisor = op.args[1]
    elif name in ("cross_entropy", "nll_loss") and op.kwargs.get("reduction") == "mean":
        counted = op.args[1][op.args[1] != op.kwargs["ignore_index"]]
        divisor = (
            len(counted)
            if op.kwargs["weight"] is None or counted.is_floating_point()
            else op.kwargs["weight"][counted].sum()
        )
    elif (name == "mean" or op.kwargs.get("reduction") == "mean") and not result.ndim:
        divisor = op.args[0].numel()
    if divisor is not None:
        divisors.setdefault(str(site_of(op, {})), []).append(float(divisor))
    return result


class _Rank:
    def __init__(self, run: RankRun, step: Callable[[Any], Any]) -> None:
        self.run, self.step = run, step
        self.gradients: Snapshot = {}  # as the optimizers were given them in this step
        register_optimizer_step_pre_hook(self._note_gradients)
        nn.modules.module.register_module_forward_hook(self._note_precision)

    def _note_precision(self, _: object, __: object, output: object) -> None:
        if isinstance(output, Tensor) and output.is_floating_point():
            self.run.eps = max(self.run.eps, torch.finfo(output.dtype).eps)

    def _note_gradients(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        state = self.run.state(step=self.step)
        held = {id(weight) for group in optimizer.param_groups for weight in group["params"]}
        for name, weight in state.weights.items():
            if id(weight) in held:
                self.run.trained.add(owner := state.slots[name].owner)
                if weight.grad is not None and not _flat_sharded(state):
                    self.gradients.setdefault(
                        f"{name}.grad", Value(folded(weight.grad), weight.shape, "gradient", owner)
                    )

    def snapshot(self) -> Snapshot:
        with ExitStack() as gathered:
            for module in _flat_sharded(self.run.state(step=self.step))[:1]:
                gathered.enter_context(module.summon_full_params(module, writeback=False))
            state = self.run.state(step=self.step)
            state.slots = {
                name: slot
                for name, slot in state.slots.items()
                if slot.kind != "optimizer" or name.endswith("param_groups")
            }
            seen = state.snapshot(("weight", "buffer", "generator", "optimizer", "schedule")) | self.gradients
        self.gradients = {}
        return seen


def _flat_sharded(state: State) -> list[Any]:
    """The modules of the first FSDP, whose weights are pieces of one flat tensor."""
    return [module for _, module in state.named(nn.Module) if hasattr(type(module), "summon_full_params")]


def _jitter(state: State, setting: Setting) -> None:
    generator = torch.Generator().manual_seed(setting.jitter_seed)
    for weight in state.weights.values():
        values = getattr(weight, "_local_tensor", weight).data
        if values.is_floating_point():
            values *= 1 + setting.jitter * torch.randn(values.shape, generator=generator).to(values.device)


def run_rank(job: Job, setting: Setting, rank: int) -> RankRun:
    run, start = RankRun(), time.perf_counter()
    _join(rank, setting)
    _leave_a_stack_at_exit()
    with run.recording(seed=0 if setting.same_seeds else rank):
        if setting.is_calm:
            _calm(run.calmed)
        if not setting.autocasts:
            _without_autocast(run.calmed)
        if not callable(step := job.build()):
            raise UsageError(f"build must return one function, step(batch), and returned a {type(step).__name__}.")
        own = _Rank(run, step)
        if setting.jitter:
            _jitter(run.state(step=step), setting)
        run.states[0] = own.snapshot()
        for count, batch in enumerate(job.batches, 1):
            run.doing, samples = f"step {count}", samples_in(batch, setting.ranks, "batch")
            each = samples // setting.ranks
            share = _share(batch, samples, slice(rank * each, (rank + 1) * each))
            with intercepted(partial(_note_divisor, run.divisors)) if count == setting.watches_step else nullcontext():
                from_the_top(partial(step, share))
            run.states[count] = own.snapshot()
    run.seconds = time.perf_counter() - start
    if run.error:  # the probe must fail, so that the other ranks are not waited for
        child.leave_note(replace(run, states={}))
        raise RuntimeError(run.error)
    return run
