"""Changes of layout: of the input, of a convolution's weights, and of the large weights of products."""

from collections.abc import Callable, Iterable, Iterator

from torch import Tensor

from kernelscope.call.subject import Subject
from kernelscope.measure.strides import FORMATS, is_ambiguous, is_interleaved
from kernelscope.plans import edits, steps
from kernelscope.plans.models import parts_of
from kernelscope.plans.plan import Step
from kernelscope.profile.changed_call import Change
from kernelscope.profile.layouts.alternatives import Weight, passed_tensors, weights
from kernelscope.profile.layouts.trace import Trace, places
from kernelscope.quantities import plural
from kernelscope.results.values import Named

INPUT, WEIGHTS, STORAGE = "input layout", "form of the weights", "storage of the large weights"

# A smaller weight stays in the cache, however it is stored.
LARGE_WEIGHT_BYTES = 2**20

# A weight is tried by itself when its products take this share of the time.
HEAVY_SHARE = 0.1
MAX_TRIED_SINGLY = 2


def _is_planar(tensor: Tensor) -> bool:
    return tensor.ndim in FORMATS and not is_interleaved(tensor)


def _is_strided(tensor: Tensor) -> bool:
    return not tensor.is_contiguous()


def input_changes(subject: Subject, recording: Trace) -> Iterator[Change]:
    """No copy is offered where the call writes to an argument, since the copy would take the write."""
    writes = any(operand.path in subject.behavior.written for operand in subject.arguments)
    conversions: list[tuple[str, str, Callable[[Tensor], bool], str]] = [
        ("repaired strides of the input", "repaired", is_ambiguous, "ks.repair_strides({x})"),
        ("channels_last input", "channels_last", _is_planar, "{x}.to(memory_format=torch.{format})"),
        ("contiguous input", "contiguous", _is_strided, "{x}.contiguous()"),
    ]
    for name, layout, applies, expression in conversions:
        lines = [
            f"{operand.name} = {expression.format(x=operand.name, format=FORMATS.get(operand.values.ndim))}"
            for operand in passed_tensors(subject)
            if applies(operand.values)
        ]
        if lines and (layout == "repaired" or not writes):
            leads_to = "contiguous" if layout == "contiguous" else "channels_last"
            yield Change(name, INPUT, (Step(steps.with_inputs, layout=layout),), "; ".join(lines), leads_to)
    if origins := places([op.site for op in recording.ops if op.makes_ambiguous]):
        line = f"x = ks.repair_strides(x)  # on the result of {origins}"
        yield Change(
            "repair the strides where they arise", INPUT, (Step(steps.repairing_strides),), line, "channels_last"
        )


def _laying_out(subject: Subject, chosen: Iterable[Weight], layout: str) -> tuple[Step, ...]:
    ids, names = {id(weight.operand.holder) for weight in chosen}, dict[Named, list[str]]()
    for part in parts_of(subject.reached):
        for attribute, weight in part.module.named_parameters(recurse=False):
            if id(weight) in ids:
                ids.remove(id(weight))
                names.setdefault(part.model, []).append(f"{part.path}.{attribute}".lstrip("."))
    return tuple(Step(edits.with_weights, model=model, names=own, layout=layout) for model, own in names.items())


def weight_changes(subject: Subject) -> Iterator[Change]:
    images = [weight for weight in weights(subject) if weight.operand.values.ndim in FORMATS]
    ranks = {weight.operand.values.ndim for weight in images}
    for layout, applies in (("channels_last", _is_planar), ("contiguous", _is_strided)):
        if plan := _laying_out(subject, (weight for weight in images if applies(weight.operand.values)), layout):
            form = FORMATS[min(ranks)] if layout == "channels_last" else "contiguous_format"
            line = "; ".join(f"{step.settings['model'].name}.to(memory_format=torch.{form})" for step in plan)
            # Module.to takes one format, and fails on a weight of the other rank.
            yield Change(f"{layout} weights", WEIGHTS, plan, line if len(ranks) == 1 else "", layout)


def storage_changes(subject: Subject, recording: Trace) -> Iterator[Change]:
    every = weights(subject)
    shares = {w.name: recording.share(lambda op, name=w.name: op.multiplies == name) for w in every}  # type: ignore[misc]
    large = [
        weight
        for weight in sorted(every, key=lambda weight: -shares[weight.name])
        if shares[weight.name] and weight.operand.values.is_contiguous() and weight.operand.values.ndim == 2
        if weight.operand.values.nbytes >= LARGE_WEIGHT_BYTES
    ]
    for weight in [weight for weight in large if shares[weight.name] >= HEAVY_SHARE][:MAX_TRIED_SINGLY]:
        is_tied = sum(other.operand is weight.operand for other in every) > 1
        name = f"transposed storage of {weight.name.partition('.')[2]}{', still tied' if is_tied else ''}"
        line = f"{weight.expression}.data = {weight.expression}.data.t().contiguous().t()"
        yield Change(name, STORAGE, _laying_out(subject, [weight], "transposed"), line, "transposed")
    if len(large) > 1:
        listed = ", ".join(weight.expression for weight in every if weight in large)
        name, line = plural(len(large), "large weight"), f"for w in [{listed}]: w.data = w.data.t().contiguous().t()"
        yield Change(
            f"transposed storage of {name}", STORAGE, _laying_out(subject, large, "transposed"), line, "transposed"
        )
