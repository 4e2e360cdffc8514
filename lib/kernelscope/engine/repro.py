"""The plain torch around every repro: running the call twice from the same state, and leaving that as it was.

A repro is given `fn`, `args` and `kwargs`. It defines `run`, whose body a check writes.
"""

from collections.abc import Iterable, Sequence

import torch
from torch import nn
from torch.optim import Optimizer

from kernelscope.calls.subject import Subject
from kernelscope.engine.variant import Ref

COPYING = """\
import copy, torch
from torch.utils._pytree import tree_leaves, tree_map

def fresh():  # deepcopy alone refuses a tensor that has a history
    held = tree_leaves((args, kwargs, [vars(m) for m in getattr(fn, "modules", list)()]))
    cut = {id(t): copy.deepcopy(t.detach()).requires_grad_() for t in held if torch.is_tensor(t) and not t.is_leaf}
    if not isinstance(getattr(fn, "__self__", fn), torch.nn.Module):
        cut[id(fn)] = fn
    return copy.deepcopy((fn, args, kwargs), cut)

def attempt(*options):
    torch.manual_seed(0)
    return run(*options, *fresh())"""

# A closure cannot be copied, so what it refers to is lent new memory, and put back afterwards.
BORROWING = """\
import copy, torch
from torch.utils._pytree import tree_leaves, tree_map

modules = [{modules}]
stateful = [{stateful}]
tensors = [{tensors}]
tensors += [t for m in modules for t in (*m.parameters(), *m.buffers())]
containers = [{containers}]
hooks = []

def attempt(*options):
    kept = {{id(x): x for x in (fn, *modules, *stateful, *tensors)}}
    passed = [t for t in tree_leaves((args, kwargs)) if torch.is_tensor(t) and not t.is_leaf]
    kept |= {{id(t): copy.deepcopy(t.detach()).requires_grad_() for t in passed}}
    memory, states = [(t, t.data, t.grad if t.is_leaf else None) for t in tensors], [dict(vars(x)) for x in stateful]
    contents = [c.copy() for c in containers]
    try:
        for t, values, gradient in memory:
            t.data, t.grad = values.clone(), None if gradient is None else gradient.clone()
        for x, state in zip(stateful, states):
            vars(x).update(copy.deepcopy(state, kept))
        torch.manual_seed(0)
        return run(*options, fn, *copy.deepcopy((args, kwargs), kept))
    finally:
        while hooks:
            hooks.pop().remove()
        for t, values, gradient in memory:
            t.grad, t.data = None, values
            t.grad = gradient
        for x, state in zip(stateful, states):
            vars(x).update(state)
        for c, content in zip(containers, contents):
            c.clear()
            c.update(content) if isinstance(c, dict) else c.extend(content)"""

SAME_DRAWS = """\
class SameDraws(torch.utils._python_dispatch.TorchDispatchMode):  # one seed fills each layout differently
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if torch.Tag.nondeterministic_seeded not in op.tags:
            return op(*args, **(kwargs or {}))
        drawn = op(*tree_map(lambda t: t.contiguous() if torch.is_tensor(t) else t, args), **(kwargs or {}))
        return args[0].copy_(drawn) if op._schema.name.endswith("_") else drawn"""


def _is_copied(path: str) -> bool:
    """Whether `fresh` copies what this path leads to."""
    of_the_module = path.startswith(("fn.get_", "fn.__self__.get_"))
    return (of_the_module or not path.startswith("fn")) and "__closure__" not in path and "__globals__" not in path


def _borrowing(subject: Subject) -> str:
    in_modules = [node for node in subject.reached.of_type(nn.Module) if not node.path.endswith("')")]
    kinds = (Optimizer, torch.optim.lr_scheduler.LRScheduler)
    loose = [
        operand.path
        for operand in subject.operands.values()
        if operand.has_path
        and operand.role in ("parameter", "buffer", "captured")
        and operand.is_leaf
        and not operand.path.endswith("')")
    ]
    return BORROWING.format(
        modules=", ".join(node.path for node in in_modules),
        stateful=", ".join(node.path for node in subject.reached.of_type(kinds)),
        tensors=", ".join(loose),
        containers=", ".join(subject.habits.changed_containers),
    )


def can_reach(subject: Subject, refs: Iterable[Ref]) -> bool:
    """Whether an expression leads to each of these. Some tensors are known only because an op met them."""
    return all(subject.operands[ref.path].has_path for ref in refs if ref.path in subject.operands)


def script(subject: Subject, parameters: str, body: Sequence[str], ending: str, helpers: Sequence[str] = ()) -> str:
    """`ending` calls `attempt` with values for the `parameters`, and `run` gets those with a fresh call."""
    reads_gradients = any(operand.path not in subject.habits.unread for operand in subject.with_role("gradient"))
    changed = (expression.removeprefix("vars(") for expression in subject.habits.changed_containers)
    is_copied = all(map(_is_copied, (*subject.operands, *changed))) and not (
        subject.habits.accumulates or reads_gradients
    )
    parts = [COPYING if is_copied else _borrowing(subject), *helpers]
    if subject.habits.replays:
        parts.append(SAME_DRAWS)
    parts.append("\n    ".join([f"def run({parameters}fn, args, kwargs):", *body]))
    return "\n\n".join([*parts, ending])


def call_lines(subject: Subject, *, differentiated: bool) -> list[str]:
    """They leave the call's result in `output`."""
    lines, call = [], "fn(*args, **kwargs)"
    if differentiated:
        arguments = [each.path for each in subject.with_role("argument") if each.path in subject.habits.differentiated]
        lines += [f"{path}.requires_grad_()" for path in arguments]
        lines += [f"{path}.grad = None" for path in subject.habits.differentiated if _had_gradient(subject, path)]
        if written := [path for path in arguments if path in subject.habits.written]:
            lines += [
                "twin = lambda t: t.new_empty_strided(t.shape, t.stride()).copy_(t)  # a leaf cannot be written to",
                f"twins = {{id(t): twin(t) for t in [{', '.join(written)}]}}",
                "a, k = tree_map(lambda t: twins.get(id(t), t), (args, kwargs))",
            ]
            call = "fn(*a, **k)"
    if subject.habits.replays:
        return [*lines, "with SameDraws():", f"    output = {call}"]
    return [*lines, f"output = {call}"]


def _had_gradient(subject: Subject, path: str) -> bool:
    return subject.operands[path].gradient is not None


def expression(ref: Ref) -> str:
    """For the value after the run."""
    if ref.is_gradient:
        return f"torch.zeros_like({ref.path}) if {ref.path}.grad is None else {ref.path}.grad.to_dense().clone()"
    value = f"{ref.path} if torch.is_tensor({ref.path}) else __import__('numpy').array({ref.path})"
    return f"torch.as_tensor({value}).detach().clone()"
