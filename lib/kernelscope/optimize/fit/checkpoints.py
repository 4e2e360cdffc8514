"""Which modules of a training step are worth checkpointing, and in which order."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from kernelscope.call.fingerprints import address_of
from kernelscope.call.subject import Behavior, Subject
from kernelscope.call.tensors import memory_of
from kernelscope.grouping import grouped
from kernelscope.plans import edits
from kernelscope.plans.models import Part, models_in, named_in, parts_of
from kernelscope.plans.plan import Step
from kernelscope.profile.changed_call import Change
from kernelscope.quantities import plural, some
from kernelscope.results.values import Named

# Of all that is saved for the backward pass. A module that frees less is not worth its second run.
MIN_SHARE = 0.005

MIN_LAYERS = 4


@dataclass(frozen=True)
class Segment:
    """A module, or with a `run` some layers of a Sequential."""

    model: Named
    path: str
    run: tuple[int, int] | None = None

    @property
    def name(self) -> str:
        return f"{self.model.name}.{self.path}".rstrip(".") + (f"[{self.run[0]}:{self.run[1]}]" if self.run else "")


def checkpoint_change(blocks: Sequence[Segment], behavior: Behavior) -> Change:
    modules = grouped((block.model, block.path) for block in blocks if not block.run)
    runs = grouped(((block.model, block.path), block.run) for block in blocks if block.run)
    draws = ["torch"] * behavior.draws + ["others"] * behavior.draws_outside_torch
    plan = [Step(edits.checkpoint, model=model, names=paths, draws=draws) for model, paths in modules.items()]
    plan += [
        Step(edits.checkpoint_runs, model=model, name=path, runs=own, draws=draws)
        for (model, path), own in runs.items()
    ]
    names = some([block.name for block in blocks], "module")
    return Change(f"{plural(len(blocks), 'checkpoint')} ({names})", "checkpoints", tuple(plan))


def without_caches(subject: Subject) -> list[Change]:
    """A transformers model adds to its cache of keys and values in each run, so it cannot be run again with one."""
    configs = {name: getattr(model, "config", None) for name, model in models_in(named_in(subject.reached)).items()}
    names = [name for name, config in configs.items() if getattr(config, "use_cache", None) is True]
    plan = tuple(Step(edits.with_attribute, model=Named(n), paths=["config.use_cache"], value=False) for n in names)
    return [Change("use_cache=False", "cache", plan)] if plan else []


class _Saved:
    """What each module keeps for the backward pass that a checkpoint would free: all but its inputs and its output."""

    def __init__(self, subject: Subject) -> None:
        self.weights = {address_of(operand.holder) for operand in subject.with_role("parameter", "buffer")}
        self.freed, self.depths = Counter[Part](), dict[Part, int]()
        self._open: list[tuple[set[int], dict[int, int]]] = []

    def before(self, part: Part, module: nn.Module, args: Any, kwargs: Any) -> None:
        self.depths.setdefault(part, len(self._open))
        self._open.append((set(map(address_of, memory_of((args, kwargs)))), {}))

    def after(self, part: Part, module: nn.Module, args: Any, output: Any) -> None:
        inputs, saved = self._open.pop()
        kept = inputs | set(map(address_of, memory_of(output))) | self.weights
        self.freed[part] += sum(size for address, size in saved.items() if address not in kept)

    def pack(self, tensor: Tensor) -> Tensor:
        for _, saved in self._open:
            saved |= {address_of(each): each.untyped_storage().nbytes() for each in memory_of(tensor)}
        return tensor.detach()


def _runs(part: Part) -> Iterator[Segment]:
    """About the root of its length in each. The last is run again at once, so it would save nothing."""
    count = len(list(part.module.children()))
    is_plain = type(part.module).forward is nn.Sequential.forward and count >= MIN_LAYERS
    length = math.ceil(math.sqrt(count)) if is_plain else 0
    for start in range(0, count - length, length) if is_plain else ():
        yield Segment(part.model, part.path, (start, start + length))


def find_levels(subject: Subject) -> list[list[Segment]]:
    """Sets of blocks that do not nest, the largest blocks first. In each, the one that frees most is first."""
    saved = _Saved(subject)
    with subject.fresh(exactly=True) as fresh, ExitStack() as hooks:
        saved.weights |= {address_of(fresh.tensors[each.path]) for each in subject.with_role("parameter", "buffer")}
        for part in parts_of(subject.reached):
            hooks.enter_context(part.module.register_forward_pre_hook(partial(saved.before, part), with_kwargs=True))
            hooks.enter_context(part.module.register_forward_hook(partial(saved.after, part)))
        with torch.autograd.graph.saved_tensors_hooks(saved.pack, lambda tensor: tensor):
            fresh.call()
    least = MIN_SHARE * max(saved.freed.values(), default=0)
    # Like layers count as equal, and then the earliest is best: it stays out of memory the longest.
    worthy = [part for part in saved.depths if saved.freed[part] > least]
    worthy.sort(key=lambda part: -float(f"{saved.freed[part]:.2g}"))
    by_depth = [parts for _, parts in sorted(grouped((saved.depths[part], part) for part in worthy).items())]
    # The backward pass would need all of a lone module again at once.
    modules = [[Segment(part.model, part.path) for part in parts] for parts in by_depth if len(parts) > 1]
    runs = [[block for part in parts for block in _runs(part)] for parts in by_depth]
    return modules + list(filter(None, runs))
