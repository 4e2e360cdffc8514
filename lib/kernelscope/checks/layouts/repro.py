"""A layout's fault as plain torch that raises, given `fn`, `args` and `kwargs`."""

import math
from collections.abc import Mapping, Sequence

from kernelscope.calls.subject import Subject
from kernelscope.checks.layouts import variants
from kernelscope.checks.layouts.catalogue import ALIGNED_ELEMENTS
from kernelscope.checks.layouts.variants import Laid
from kernelscope.engine import repro as plain
from kernelscope.engine.placement import GUARD_VALUE
from kernelscope.engine.scripts.text import LAY, laid
from kernelscope.engine.search import Tried
from kernelscope.engine.variant import Ref
from kernelscope.engine.verdict import OF_VALUES

COMPARISON = """\
got, expected = attempt(True), attempt(False)
torch.testing.assert_close(got, expected, rtol=0, atol={atol:.2g}, equal_nan=True)"""

Incoming = Mapping[Ref, Sequence[int]]


def _choice(tried: Tried[Laid], ref: Ref, value: str, shape: Sequence[int]) -> str:
    """An expression for the value in the variant's layout when `varied`, and otherwise in the reference's."""
    usual, chosen = tried.variant.reference().place(ref, shape), tried.variant.place(ref, shape)
    if tried.verdict.status == "overrun":  # room before the tensor too
        chosen = chosen._replace(offset=chosen.offset + ALIGNED_ELEMENTS)
    if chosen == usual:
        return laid(value, usual)
    dense = laid(value, chosen) if chosen.expanded_dims(shape) else value
    return f"{laid(value, chosen)} if varied else {laid(dense, usual)}"


def _placing(subject: Subject, tried: Tried[Laid], observed: Ref | None) -> list[str]:
    variant, lines = tried.variant, []
    touched = {*variant.varied, *variants.as_given(subject).varied, observed}
    for path, operand in subject.operands.items():
        ref = Ref("tensor", path)
        shape = variant.cut.of(ref, operand.values).shape
        if path in subject.habits.resized or not operand.has_path:
            continue
        if ref in touched or path in variant.cut.paths:
            lines.append(f"{path}.data = {_choice(tried, ref, variant.cut.source(path), shape)}")
        if Ref("accumulated", path) == observed:
            hook = "lambda p: seen.append(p.grad.clone())"
            lines.append(f"hooks.append({path}.register_post_accumulate_grad_hook({hook}))")
    return ["seen = []", *lines] if observed and observed.kind == "accumulated" else lines


def _backward(tried: Tried[Laid], incoming: Incoming) -> list[str]:
    lines = ["pairs = []"]
    for ref, shape in incoming.items():
        lines.append(f"g = torch.randn({tuple(shape)}, generator=torch.Generator().manual_seed(1)).to({ref.path})")
        lines.append(f"pairs.append(({ref.path}.to_dense(), {_choice(tried, ref, 'g', shape)}))")
    return [
        *lines,
        "torch.autograd.backward([y for y, g in pairs if y.requires_grad], [g for y, g in pairs if y.requires_grad])",
    ]


def _guard_check(ref: Ref, incoming: Incoming) -> list[str]:
    tensor = f"pairs[{list(incoming).index(ref)}][1]" if ref in incoming else ref.path
    return [
        f"t = {tensor}{'.grad' if ref.is_gradient else ''}.detach().fill_({GUARD_VALUE})",
        "memory = t.new_empty(0).set_(t.untyped_storage())",
        f"assert (memory == memory.new_full((), {GUARD_VALUE})).all(), 'memory outside the tensor was written'",
    ]


def repro(subject: Subject, tried: Tried[Laid], incoming: Incoming) -> str | None:
    """None if it would have to reach a tensor that has no name."""
    verdict = tried.verdict
    first = verdict.differences[0] if verdict.differences else None
    if not plain.can_reach(subject, [*tried.variant.varied, *([first.ref] if first else [])]):
        return None
    of_gradient = first is not None and first.ref.kind == "gradient"
    differentiated = bool(incoming) and (of_gradient or verdict.backward or verdict.status in ("crash", "hang"))
    body = _placing(subject, tried, first.ref if first else None) + plain.call_lines(
        subject, differentiated=differentiated
    )
    if differentiated:
        body += _backward(tried, incoming)
    ending = "attempt(True)"
    if first and verdict.status in OF_VALUES:
        body.append(f"return {'seen[-1]' if first.ref.kind == 'accumulated' else plain.expression(first.ref)}")
        atol = first.error / 10 if math.isfinite(first.error) and not first.is_whole else 0
        ending = COMPARISON.format(atol=atol)
    elif first:
        body += _guard_check(first.ref, incoming)
    return plain.script(subject, "varied, ", body, ending, [LAY])
