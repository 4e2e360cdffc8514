"""Watching a few steps in a row: which gradients each update gets, and what it does. For a probe's own process."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from kernelscope.call.call import Call
from kernelscope.call.sites import Site, from_the_top, intercepted, op_name, site_of
from kernelscope.call.subject import Subject
from kernelscope.call.tensors import is_inexact, memory_of
from kernelscope.checks.training.cuts import FLAT
from kernelscope.errors import describe_exception
from kernelscope.worker import child

# A call may be one micro-step of so many, or a GradScaler may skip its first updates.
MAX_CALLS, MAX_CALLS_OF_LARGE = 128, 32

# The second update shows what the first has left behind, and what a warm-up or a zero weight held back in it.
UPDATES = 2


@contextmanager
def at_updates(before: Callable[[Optimizer], None], after: Callable[[Optimizer], None]) -> Iterator[None]:
    """`before` is told when an optimizer has its gradients, which a closure computes inside the step."""
    under_way: list[Optimizer] = []  # one optimizer may wrap another
    told: list[Optimizer] = []

    def tell(optimizer: Optimizer) -> None:
        # A GradScaler leaves it to a fused optimizer to skip the update.
        if not (told or getattr(optimizer, "found_inf", None)):
            told.append(optimizer)
            with torch._C.DisableTorchFunction():
                before(optimizer)

    def begin(optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        under_way.append(optimizer)
        if under_way[1:]:
            return None
        if not (closure := next(filter(callable, (*args[1:], *kwargs.values())), None)):
            return tell(optimizer)

        def telling() -> Any:
            loss = closure()
            tell(optimizer)
            return loss

        args = tuple(telling if each is closure else each for each in args)
        return args, {name: telling if each is closure else each for name, each in kwargs.items()}

    def end(*_: object) -> None:
        under_way.pop()
        if told and not under_way:
            with torch._C.DisableTorchFunction():
                after(told.pop())

    with register_optimizer_step_pre_hook(begin), register_optimizer_step_post_hook(end):
        yield


def weights_of(optimizer: Optimizer) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def _has_gradient(weight: Tensor) -> bool:
    gradient = weight.grad
    return gradient is not None and bool((gradient._values() if gradient.is_sparse else gradient).any())


@dataclass
class Update:
    """One step of one optimizer. Weights are given by their paths, and those that are frozen are left out."""

    optimizer: str
    site: Site
    call: int
    weights: list[str]
    with_gradient: list[str]  # that is not all zeros
    left_over: list[str]  # their gradient has a part from the step before
    cleared: dict[str, Site]  # where a gradient of theirs was cleared before any update had used it
    cleared_between_calls: bool  # and it came from an earlier micro-step
    rate: float  # the largest of its groups
    scheduled_rate: float  # that which a scheduler multiplies, or 0
    moved: float = 0  # the share of the elements with a gradient
    rounds_coarsely: bool = False  # torch's own optimizer adds to 16-bit weights, and keeps no remainder


class Mean(NamedTuple):
    """One mean in a loss: of how many items, and its factor in the gradient. A sum is a multiple of a mean."""

    items: int
    factor: float


@dataclass
class Steps:
    """What the calls have shown. The fields from `passes` on are of the first update's own call."""

    updates: list[Update] = field(default_factory=list)
    calls: int = 0
    error: str = ""  # that a later call raised
    received: set[str] = field(default_factory=set)  # the weights that a backward pass has reached
    written: set[str] = field(default_factory=set)  # those of them that have changed, or follow a copy
    left_behind: set[str] = field(default_factory=set)  # the optimizer moves a copy of these, and they do not follow
    rows: int = 0  # the most that one weight was applied to, in the last call
    steps_a_scheduler: bool = False
    has_flat_ops: bool = False  # whose gradient is always 0
    passes: int = 0
    micro_batches: int = 0
    first_edit: Site | None = None  # of a gradient that no update has used
    edited: Site | None = None  # it changes a gradient between two backward passes
    batch_norms: list[Site] = field(default_factory=list)  # in training mode
    keeps_statistics: Site | None = None  # another layer writes to its buffer, which the next micro-batch then meets
    reductions: dict[Site, list[Mean]] = field(default_factory=lambda: defaultdict(list))  # to one number


@dataclass
class _Held:
    """What one weight's `.grad` holds since it was last cleared. Optimizers are given by their names."""

    call: int
    came_after: str  # the update of this optimizer, in the same call
    spent_for: set[str] = field(default_factory=set)
    left_over_for: set[str] = field(default_factory=set)
    touched_at: Site | None = None


def _items_reduced(name: str, op: Call) -> int:
    """0 if the op is no plain mean or sum."""
    if op.kwargs.get("reduction", name) not in ("mean", "sum") or op.kwargs.get("weight") is not None:
        return 0
    if "ignore_index" in op.kwargs and not is_inexact(op.args[1]):
        return int((op.args[1] != op.kwargs["ignore_index"]).sum())
    return int(op.args[0].numel())


class _Watch:
    def __init__(self, subject: Subject, weights: dict[str, Tensor]) -> None:
        self.subject, self.weights, self.steps = subject, weights, Steps()
        self.paths = {id(weight): path for path, weight in weights.items()}
        self.names = {id(node.value): node.name for node in subject.reached.of_type(Optimizer)}
        self.buffers = {id(each) for module in subject.reached.modules for each in module.buffers(False)}
        self.held: dict[str, _Held] = {}
        self.by_address: dict[int, str] = {}  # of each gradient
        self.lost: dict[str, _Held] = {}
        self.uses: Counter[str] = Counter()
        self.rows: Counter[int] = Counter()  # by the id of the weight
        self.overflowed = False
        self.before: list[tuple[Tensor, Tensor, int]] = []

    def _site(self, op: Call, name: str) -> Site:
        site = replace(site_of(op, self.subject.module_names), op=name)
        return replace(site, library=None) if site.source and not site.module else site

    def _settled(self, path: str) -> _Held | None:
        if path in self.held and not _has_gradient(self.weights[path]):
            held = self.held.pop(path)
            if not held.spent_for:
                self.lost.setdefault(path, held)
        return self.held.get(path)

    def arriving(self, path: str, _: Tensor) -> None:
        if held := self._settled(path):
            held.left_over_for |= held.spent_for
            if held.touched_at and not self.steps.updates:
                self.steps.edited = held.touched_at

    def arrived(self, path: str, weight: Tensor) -> None:
        self.steps.received.add(path)
        if weight.grad is not None and _has_gradient(weight):
            own = (each for each in self.steps.updates if each.call == self.steps.calls and path in each.weights)
            self.held.setdefault(path, _Held(self.steps.calls, next((each.optimizer for each in own), "")))
            if not weight.grad.is_sparse:
                self.by_address[weight.grad.data_ptr()] = path
                self.overflowed |= not bool(weight.grad.isfinite().all())

    def before_update(self, optimizer: Optimizer) -> None:
        name, steps = self.names.get(id(optimizer), type(optimizer).__name__), self.steps
        paths = [self.paths[id(each)] for each in weights_of(optimizer) if id(each) in self.paths]
        held = {path: each for path in paths if (each := self._settled(path))}
        lost = {path: self.lost.pop(path) for path in paths if path in self.lost}
        lost, self.overflowed = {} if self.overflowed else lost, False
        groups = optimizer.param_groups
        rates = [1.0 if group.get("lr") is None else float(group["lr"]) for group in groups]
        update = Update(
            name,
            self._site(Call(optimizer.step, (), {}), f"{name}.step"),
            steps.calls,
            paths,
            with_gradient=[path for path in paths if _has_gradient(self.weights[path])],
            left_over=[path for path, each in held.items() if name in each.left_over_for],
            cleared={path: replace(each.touched_at or Site(""), op="zero_grad") for path, each in lost.items()},
            cleared_between_calls=bool(steps.updates)
            and any(steps.updates[-1].call < each.call < steps.calls for each in lost.values()),
            rate=max(rates),
            scheduled_rate=max(float(group.get("initial_lr", 0)) for group in groups),
        )
        moving = (each for group, rate in zip(groups, rates, strict=True) if rate for each in group["params"])
        self.before = [
            (each, each.detach().clone(), int(each.grad.to_dense().count_nonzero()))
            for each in moving
            if each.grad is not None
        ]
        if not steps.updates:
            steps.micro_batches = max(steps.passes, min(self.uses.values(), default=1))
        if any(id(each) in self.paths or not each.requires_grad for each in weights_of(optimizer)):
            steps.updates.append(update)
        else:  # its weights are made inside the call
            self.before = []

    def after_update(self, optimizer: Optimizer) -> None:
        if not self.steps.updates:
            return
        update = self.steps.updates[-1]
        if expected := sum(count for _, _, count in self.before):
            update.moved = sum(int((now != before).sum()) for now, before, _ in self.before) / expected
            is_narrow = all(weight.element_size() == 2 for weight, _, _ in self.before)
            update.rounds_coarsely = is_narrow and type(optimizer).__module__.startswith("torch.optim")
        own = set(update.weights)
        for path, held in self.held.items():
            if path in own:
                held.spent_for.add(update.optimizer)
            elif held.came_after and held.call == self.steps.calls:  # as a generator's loss leaves in a discriminator
                held.spent_for.add(held.came_after)

    def _note_writes(self, name: str, op: Call) -> None:
        if name == "set":
            paths = [self.paths.get(id(op.args[0]))] if op.fn.__self__.__name__ == "grad" else []  # type: ignore[attr-defined]
        else:
            paths = [self.by_address.get(tensor.data_ptr()) for tensor in memory_of(op.args[:1])]
        touched = [self.held[path] for path in paths if path in self.held]
        site = self._site(op, name) if touched else None
        if not (self.steps.updates or self.steps.first_edit):
            self.steps.first_edit = site
        for held in touched:
            held.touched_at = site

    def _writes_a_buffer(self, name: str, op: Call) -> bool:
        """A count, such as batch norm's, is left out."""
        target = op.args[0] if name.endswith("_") and op.args else op.kwargs.get("out")
        return isinstance(target, Tensor) and id(target) in self.buffers and is_inexact(target)

    def _note_forward(self, name: str, op: Call, output: Tensor) -> None:
        inputs = memory_of((op.args, op.kwargs))
        self.uses.update(self.paths[id(each)] for each in inputs if id(each) in self.paths)
        self.steps.has_flat_ops |= name in FLAT
        if name == "batch_norm" and op.kwargs.get("training"):
            self.steps.batch_norms.append(self._site(op, name))
        if not output.ndim and op.args and isinstance(op.args[0], Tensor) and op.args[0].ndim:
            means, count = self.steps.reductions[self._site(op, name)], _items_reduced(name, op)
            times = count if op.kwargs.get("reduction", name) == "sum" else 1
            if count:
                output.register_hook(lambda factor: means.append(Mean(count, times * float(factor.detach().real))))

    def __call__(self, op: Call) -> Any:
        name = op_name(op)
        if name == "set" or name.endswith("_"):
            self._note_writes(name, op)
        elif len(op.args) > 1 and id(op.args[1]) in self.paths and isinstance(op.args[0], Tensor) and op.args[0].ndim:
            self.rows[id(op.args[1])] += op.args[0].size(0)
        output = op()
        if not self.steps.updates:
            self.steps.passes += name == "backward"
            if not self.steps.keeps_statistics and self._writes_a_buffer(name, op):
                self.steps.keeps_statistics = self._site(op, name)
            if isinstance(output, Tensor) and output.grad_fn and torch.is_grad_enabled():
                self._note_forward(name, op, output)
        return output

    def _has_seen_enough(self) -> bool:
        counts = Counter(update.optimizer for update in self.steps.updates)
        return min(counts.values(), default=0) >= UPDATES

    def run(self, call: Call) -> Steps:
        steps, most = self.steps, MAX_CALLS_OF_LARGE if self.subject.is_large else MAX_CALLS
        while steps.calls < most and not self._has_seen_enough():
            child.heartbeat(0)
            steps.calls += 1
            self.rows.clear()
            if not steps.updates:
                steps.passes, self.uses = 0, Counter()
                steps.reductions.clear()
            try:
                with intercepted(self):
                    from_the_top(call)
            except Exception as error:
                steps.error = describe_exception(error)
                break
            steps.rows = max(self.rows.values(), default=0)
        return steps


def _follow_copies(steps: Steps, before: dict[str, Tensor], after: dict[str, Tensor]) -> None:
    """An optimizer may hold float32 copies of the weights, which are given their gradients by hand."""

    def is_a_copy(values: dict[str, Tensor], copy: str, path: str) -> bool:
        return values[copy].to(values[path]).equal(values[path])

    owned = {path for update in steps.updates for path in update.weights}
    by_hand = {path for update in steps.updates for path in update.with_gradient} - steps.received
    for path in steps.received - owned - steps.written if by_hand else ():
        if copies := [copy for copy in by_hand if is_a_copy(before, copy, path)]:
            follows = any(is_a_copy(after, copy, path) for copy in copies)
            (steps.written if follows else steps.left_behind).add(path)


def watch(subject: Subject) -> Steps:
    schedulers = [node.value for node in subject.reached.of_type(LRScheduler)]
    with subject.knowing(written=subject.paths).fresh(exactly=True) as fresh, ExitStack() as hooks:
        weights = {path: leaf for path, leaf in fresh.leaves.items() if leaf.requires_grad}
        watching, epochs = _Watch(subject, weights), [getattr(each, "last_epoch", 0) for each in schedulers]
        for path, weight in weights.items():
            hooks.enter_context(weight.register_hook(partial(watching.arriving, path)))
            hooks.enter_context(weight.register_post_accumulate_grad_hook(partial(watching.arrived, path)))
        hooks.enter_context(at_updates(watching.before_update, watching.after_update))
        steps = watching.run(fresh.call)
        steps.steps_a_scheduler = epochs != [getattr(each, "last_epoch", 0) for each in schedulers]
        steps.written = {p for p in steps.received if not weights[p].cpu().equal(subject.operands[p].values.cpu())}
        _follow_copies(steps, {path: subject.operands[path].values for path in weights}, weights)
        return steps
