"""A fault as plain torch that raises, given `fn`, `args` and `kwargs`."""

import math

from kernelscope.probes.layouts.catalogue import ALIGNED_ELEMENTS, GUARD_VALUE, Geometry, contiguous, is_expanded
from kernelscope.probes.layouts.search import Tried
from kernelscope.probes.layouts.trial import GRADIENT, INCOMING
from kernelscope.probes.layouts.variants import as_given

FRESH = """\
import copy, torch
from torch.utils._pytree import tree_leaves, tree_map

def fresh():  # deepcopy alone refuses a tensor that has a history
    held = tree_leaves((args, kwargs, [vars(m) for m in getattr(fn, "modules", list)()]))
    cut = {id(t): copy.deepcopy(t.detach()) for t in held if torch.is_tensor(t) and not t.is_leaf}
    if not isinstance(getattr(fn, "__self__", fn), torch.nn.Module):
        cut[id(fn)] = fn
    return copy.deepcopy((fn, args, kwargs), cut)"""

HEAD = f"""\
{FRESH}

def lay(t, strides, offset=0):  # the same values with these strides, among {GUARD_VALUE}s
    memory = t.new_full((offset + sum(n * s for n, s in zip(t.shape, strides)) + t.numel() + 64,), {GUARD_VALUE})
    new, own = memory.as_strided(t.shape, strides, offset), tuple(slice(None if s else 1) for s in strides)
    new[own] = t.detach()[own]
    return new

def run(varied, fn, args, kwargs):"""

RUN = "run({}, *fresh())"


def _lay(value: str, geometry: Geometry) -> str:
    return f"lay({value}, {geometry.strides}{f', {geometry.offset}' if geometry.offset else ''})"


def _choice(tried: Tried, name: str, value: str, shape: tuple[int, ...]) -> str:
    """An expression for the value in the variant's layout when `varied`, and otherwise in the base layout."""
    base = tried.reference.subject.base.get(name) or contiguous(shape)
    chosen = tried.variant.geometries.get(name, base)
    if tried.verdict.status == "overrun":  # room before the tensor too
        chosen = chosen._replace(offset=chosen.offset + ALIGNED_ELEMENTS)
    if chosen == base:
        return _lay(value, base)
    usual = _lay(_lay(value, chosen) if is_expanded(shape, chosen) else value, base)
    return f"{_lay(value, chosen)} if varied else {usual}"


def repro(tried: Tried) -> str:
    subject, verdict = tried.reference.subject, tried.verdict
    touched = {*tried.variant.geometries, *as_given(subject), *subject.batch_one, verdict.where}
    lines = [
        f"{slot.name}.data = "
        + _choice(tried, slot.name, slot.name + "[:1]" * (slot.name in subject.batch_one), tuple(slot.values.shape))
        for slot in subject.slots
        if slot.name in touched and slot.name not in subject.resized
    ]
    of_gradient = verdict.where.startswith(GRADIENT)
    if of_gradient or verdict.backward or (verdict.status in ("crash", "hang") and tried.reference.seen.incoming):
        lines += _with_backward(tried, [verdict.where.removeprefix(GRADIENT)] if of_gradient else None)
    else:
        lines.append("output = fn(*args, **kwargs)")
    if verdict.status == "overrun":
        return _script(lines + _guard_check(tried), RUN.format(True))
    if verdict.status not in ("wrong", "imprecise"):
        return _script(lines, RUN.format(True))
    lines.append("return gradients[0]" if of_gradient else f"return {verdict.where}")
    atol = verdict.error / 10 if math.isfinite(verdict.error) and not verdict.detail else 0
    runs = f"{RUN.format(True)}, {RUN.format(False)}"
    return _script(lines, f"got, expected = {runs}\ntorch.testing.assert_close(got, expected, rtol=0, atol={atol:.2g})")


def _with_backward(tried: Tried, wanted: list[str] | None) -> list[str]:
    subject, incoming = tried.reference.subject, tried.reference.seen.incoming
    arguments = [slot.name for slot in subject.slots if slot.name in subject.differentiated and not slot.in_module]
    lines = [f"{name}.requires_grad_()" for name in arguments]
    call = "fn(*args, **kwargs)"
    if written := [name for name in arguments if name in subject.written]:
        # Autograd refuses a write to a leaf, but not to a copy of it in the same layout.
        lines.append(
            f"twins = {{id(t): lay(t, t.stride(), t.storage_offset()).copy_(t) for t in [{', '.join(written)}]}}"
        )
        lines.append("a, k = tree_map(lambda t: twins.get(id(t), t), (args, kwargs))")
        call = "fn(*a, **k)"
    lines += [f"output = {call}", "incoming = []"]
    outputs = [name.removeprefix(INCOMING) for name in incoming]
    for output, (name, shape) in zip(outputs, incoming.items(), strict=True):
        lines.append(f"g = torch.randn({shape}, generator=torch.Generator().manual_seed(1)).to({output})")
        lines.append(f"incoming.append({_choice(tried, name, 'g', shape)})")
    inputs = ", ".join(wanted or subject.differentiated)
    lines.append(f"gradients = torch.autograd.grad([{', '.join(outputs)}], [{inputs}], incoming, allow_unused=True)")
    return lines


def _guard_check(tried: Tried) -> list[str]:
    where, incoming = tried.verdict.where, list(tried.reference.seen.incoming)
    return [
        f"t = {f'incoming[{incoming.index(where)}]' if where in incoming else where}.detach().fill_({GUARD_VALUE})",
        "memory = t.new_empty(0).set_(t.untyped_storage())",
        f"assert (memory == memory.new_full((), {GUARD_VALUE})).all(), 'memory outside the tensor was written'",
    ]


def _script(body: list[str], last: str) -> str:
    return "\n    ".join([HEAD, *body]) + f"\n\n{last}"
