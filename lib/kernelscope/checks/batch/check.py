"""The check of batches: a sample's answer must not depend on the batch that it is in, nor on its padding."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from torch import nn

from kernelscope.call.call import Call
from kernelscope.call.operands import as_code
from kernelscope.call.subject import Subject
from kernelscope.call.tensors import is_inexact
from kernelscope.checks.batch import padding
from kernelscope.checks.batch.findings import SQUEEZED, TRAINING, BatchReport
from kernelscope.checks.batch.script import squeezed_dims
from kernelscope.checks.batch.variants import Purpose, Rebatched, Reseeded
from kernelscope.engine.as_given import uses_a_generator
from kernelscope.engine.cause import Cause, causes_of
from kernelscope.engine.checking import Checking
from kernelscope.engine.dimensions import batch as batches
from kernelscope.engine.dimensions import padding as paddings
from kernelscope.engine.dimensions.batch import Batch, BatchFinder, training_modules
from kernelscope.engine.dimensions.finder import inputs
from kernelscope.engine.entries import CACHE
from kernelscope.engine.examination import Examination
from kernelscope.engine.findings import rounding_note
from kernelscope.engine.references import Reference
from kernelscope.engine.search import Group, Tried
from kernelscope.engine.variant import Ref
from kernelscope.engine.verdict import OF_VALUES, Verdict, described, not_judged
from kernelscope.errors import UsageError
from kernelscope.quantities import some
from kernelscope.results.finding import Finding
from kernelscope.results.ledger import Fault, Reason, When
from kernelscope.results.result import Result

# A batch as long as another dimension is tried up to this size, by how much work the call is.
MAX_OF_SMALL, MAX_SIZE, MAX_OF_LARGE = 512, 32, 8
MAX_SIZES = 8

# A large call's batch is cut to this, which still has a first, a middle and a last sample.
LARGE_BATCH = 3

# A few coin tosses may fall the same way twice, so a call that draws is repeated this often.
DRAWS = 8

# Whoever calls one of these directly has read that its batch comes second.
SEQUENCE_FIRST = (nn.RNNBase, nn.MultiheadAttention)

IN_TRAINING = ", in training mode"

NO_SAMPLES = "nothing that it returns has a batch dimension, so there is no answer for one sample."
NOT_FOLLOWING = "none of its dimensions changes with the batch size."
RANDOM = "it draws random numbers, so a sample gets different ones at another position in the batch."
MAY_CANCEL = "samples affect each other, so an error that the padding causes may cancel out."
RAGGED = "the other dimensions of its output depend on the batch, as when all samples are as long as the longest."
TABLE = "it has the batch's length, but every sample is held against all of its rows, as against a weight."


def _beside_others(base: Rebatched) -> Iterator[Rebatched]:
    """Neighbours that are made up, and copies of the sample itself, which are right for any model."""
    samples = base.samples
    made_up = tuple(number + 2 * base.batch.size for number in samples[1:])
    other = replace(base, against=samples, purpose="neighbours")
    yield replace(other, samples=(samples[0], *made_up), kept=samples[:1], label="beside other neighbours")
    yield replace(other, samples=samples[-1:] * len(samples), kept=samples[-1:], label="beside copies of itself")


def _of_size(base: Rebatched, size: int) -> Rebatched:
    samples = tuple(range(size))
    return replace(base, samples=samples, against=base.samples, kept=base.samples[:size], label=f"at batch {size}")


def _is_of_a_table(cause: Cause) -> bool:
    """Whether the op looks up rows, or has a value for each pair of a sample and a row."""
    changed = (sum(a != b for a, b in zip(*shapes, strict=False)) for shapes in cause.inputs)
    return cause.takes_indices or max(changed, default=0) > 1


class BatchCheck(Checking[Rebatched]):
    """Hold each sample's answer against its answer alone, in other batches, and with other padding.

    A padding mask or lengths are found by themselves. Where they are not, `mask` names the argument.

    Padding may be a mask of either sense, an additive mask, a mask of queries by keys, or lengths, on either side. If
    the call takes a mask and your example has no padding, some is added. A mask of pixels and lengths given as
    fractions are untested. Dropout is switched off.

    `data["why"]` is `training mode`, `mask ignored`, `dimension squeezed away`, `samples mixed` or `batch size`.
    `details["batch"]` names the arguments that were taken for the batch. The rows of a tensor may be a graph's nodes,
    so `ks.check` only warns of mixed samples unless it sees a mask, lengths, a convolution, attention, a recurrent
    layer or a transformers model. Samples that are separate only along dimension 1 get a warning too.

    >>> import torch, kernelscope as ks
    >>> result = ks.check_batch(lambda x: x - x.mean(0), (torch.randn(4, 5),))
    >>> result.findings[0].data["why"], result.findings[0].data["op"]
    ('samples mixed', 'mean')
    """

    name, title, noun = "batch", "other batches", "batch variant"
    weight = 2

    def __init__(self, examination: Examination, mask: str | None = None) -> None:
        super().__init__(examination)
        self.markers = paddings.markers(self.subject, mask)
        self.finder = BatchFinder(self.dimensions, [marker.path for marker in self.markers if marker.is_named])
        self.training = tuple(training_modules(self.subject))
        self.paddings: list[paddings.Padding] = []
        self.notes: list[Fault] = []
        self.agreed: set[Rebatched] = set()
        self.picked: set[str] = set()
        self.still_draws = False

    @staticmethod
    def with_options(call: Call, *, mask: str | None = None) -> tuple[Call, dict[str, Any]]:
        if not isinstance(mask, str | None):
            given = type(mask).__name__
            raise UsageError(f'mask must be the name of an argument, as in mask="padding", not a {given}.')
        return call, {"mask": mask}

    @staticmethod
    def why_not(subject: Subject) -> str:
        if subject.behavior.accumulates:
            return "a training step has no answer for one sample. Give the model's own call instead."
        has_items = any(operand.values.ndim for operand in inputs(subject)) or batches.lists_in(subject)
        return "" if has_items else "no argument is a tensor or a list that can hold a batch."

    @staticmethod
    def retests(result: Result, finding: Finding) -> bool:
        """Eval mode mends what training mode causes, and then the same variants run without it."""
        variant = finding.data.get("variant", "").removesuffix(IN_TRAINING)
        in_eval_mode = replace(finding, data={"variant": variant})
        is_evaluated = result.details.get("mode") == "eval" and Checking.retests(result, in_eval_mode)
        return is_evaluated or Checking.retests(result, finding)

    def _has_indices(self, batch: Batch) -> bool:
        """Outside the batch, such as a graph's edges, which may point past the samples that are left."""
        outside = (each for each in inputs(self.subject) if batch.dim_of(each.path) is None)
        return any(not is_inexact(operand.values) and operand.values.ndim for operand in outside)

    def _may_be_invalid(self, variant: Rebatched) -> bool:
        """Code may rightly ask for lengths that are sorted, or for one sample that fills the batch."""
        is_made_up = variant.purpose == "neighbours" and max(variant.samples) >= variant.batch.size
        has_lengths = any(marker.is_lengths for marker in self.markers if marker.is_named)
        return is_made_up or has_lengths or self._has_indices(variant.batch)

    def verdict(self, variant: Rebatched) -> Verdict:
        verdict = Verdict("ok") if variant in self.agreed else self.judge.verdict(variant)
        if verdict.status == "ok":
            self.agreed.add(variant)
        if verdict.status == "raises" and self._may_be_invalid(variant):
            return not_judged(Reason.NOT_AN_INPUT, verdict.detail)
        if verdict.status == "imprecise" and (variant.purpose != "size" or self.search.groups):
            verdict = replace(verdict, status="wrong")  # only another size brings kernels of another accuracy
        if verdict.status in OF_VALUES and not math.isfinite(verdict.differences[0].error):
            verdict = self._by_its_shape(variant, verdict)
        is_of_values = verdict.status in OF_VALUES and verdict.why != SQUEEZED
        if is_of_values and self.still_draws and variant.purpose != "neighbours":
            return not_judged(Reason.RANDOM, RANDOM)
        return verdict

    def _by_its_shape(self, variant: Rebatched, verdict: Verdict) -> Verdict:
        ref, reference = verdict.differences[0].ref, variant.reference()
        ours, theirs = (self.dimensions.run(each).forms.get(ref) for each in (variant, reference))
        if not (ours and theirs) or variant.unpadded:
            return verdict
        dims = next((dims for path, dims, _ in variant.batch.outputs if path == ref.path), ())
        if len(ours.shape) != len(theirs.shape) or any(ours.shape[dim] != len(variant.samples) for dim in dims):
            usual = f"where batch {len(reference.samples)} gives {theirs.shape}"
            verdict = described(verdict, f"has shape {ours.shape}, {usual}")
            is_squeezed = len(variant.samples) == 1 and len(ours.shape) < len(theirs.shape)
            return replace(verdict, why=SQUEEZED) if is_squeezed else verdict
        if any(size != theirs.shape[dim] for dim, size in enumerate(ours.shape) if dim not in dims):
            return not_judged(Reason.UNSUPPORTED, RAGGED)
        return described(verdict, "has NaN or infinity in other places")

    def is_common(self, variant: Rebatched) -> bool:
        return not (
            variant.padded and variant.unpadded and not variant.unpadded.extra and self.details.get("is_padded")
        )

    def kind_of(self, tried: Tried[Rebatched]) -> object:
        return tried.verdict.status, tried.variant.purpose == "padding"

    def may_share_a_cause(self, group: Group[Rebatched], tried: Tried[Rebatched]) -> bool:
        def traits(each: Tried[Rebatched]) -> tuple[object, ...]:
            is_finite = all(math.isfinite(difference.error) for difference in each.verdict.differences[:1])
            return self.kind_of(each), each.variant.evaluated, each.variant.doubt, is_finite

        return traits(group.smallest) == traits(tried)

    def causes(self, tried: Tried[Rebatched]) -> list[Cause]:
        """An exception at batch 1 often comes from an earlier op that has squeezed the batch away."""
        if tried.verdict.status == "raises" or tried.verdict.why == SQUEEZED:
            earlier = causes_of(self.subject, self.runner, replace(tried.variant, only_dims=True), tried.verdict)
            if squeezing := [cause for cause in earlier if squeezed_dims(cause) is not None]:
                return squeezing
        return super().causes(tried)

    def why_not_observed(self, ref: Ref, main: Reference[Rebatched]) -> tuple[Reason, str] | None:
        if main.variant.observes(ref):
            return None
        if main.seen.is_in_a_cache(ref) or ref.kind != "output":
            return Reason.NOT_AN_INPUT, CACHE
        may_be_of_samples = math.prod(main.seen.forms[ref].shape) > 1 or "][" in ref.path
        return Reason.UNSUPPORTED if may_be_of_samples else Reason.NOT_AN_INPUT, NOT_FOLLOWING

    def row(self, tried: Tried[Rebatched]) -> dict[str, Any]:
        return super().row(tried) | {"varies": tried.variant.purpose}

    def _base(self, batch: Batch) -> Rebatched:
        """It is in eval mode, so that neither dropout nor a batch norm hides another fault."""
        samples = tuple(range(max(min(batch.size, LARGE_BATCH) if self.subject.is_large else batch.size, 2)))
        return Rebatched(batch, samples, self.training, kept=samples)

    def _mixing(self, base: Rebatched) -> Tried[Rebatched] | None:
        tried = (Tried(variant, self.verdict(variant)) for variant in _beside_others(base))
        return next((each for each in tried if each.verdict.status in OF_VALUES), None)

    def _note(self, kind: str, when: When, module: str, summary: str, advice: str, **data: str) -> None:
        key, cause = f"{kind}:{self.examination.name}:batch", f"batch:{kind}{'' if data else f'::{module}'}"
        data |= {"module": module}
        self.notes.append(Fault(kind=kind, when=when, key=key, cause=cause, summary=summary, advice=advice, data=data))

    def _without_picked_rows(self, batch: Batch) -> Batch:
        """An output whose length depends on the values, such as the boxes that are kept, has no row for each sample."""
        base = self._base(batch)
        variants = (base, *_beside_others(base)) if self._mixing(base) else ()
        runs = [self.dimensions.run(variant).forms for variant in variants]
        for path, (dim, *_), _ in batch.outputs:
            ref = Ref("output", path)
            if len({forms[ref].shape[dim : dim + 1] for forms in runs if ref in forms}) > 1:
                self.picked.add(path)
        return replace(batch, outputs=tuple(each for each in batch.outputs if each[0] not in self.picked))

    def _find_base(self) -> Rebatched | None:
        """The likeliest guess at the batch. Another takes its place only beside a word on what that assumes."""
        likely = map(self._without_picked_rows, self.finder.candidates(0))
        candidates = (batch for batch in likely if batch.outputs or batch.output_lists)
        first = next(map(self._base, candidates), None)
        if first and not (mixing := self._mixing(first)):
            return first
        fewer = (batch for batch in candidates if first and set(batch.axes) < set(first.batch.axes))
        if first and mixing and (base := next((b for b in map(self._base, fewer) if not self._mixing(b)), None)):
            names = some(
                [n for n in first.batch.names(self.subject) if n not in base.batch.names(self.subject)], "argument"
            )
            causes = super().causes(mixing)
            left_out = set(first.batch.axes) - set(base.batch.axes)
            has_a_vector = any(len(self.dimensions.shape(path)) == 1 for path, _ in left_out)
            if causes and all(map(_is_of_a_table, causes)) and not has_a_vector:
                self.ledger.not_judged(f"{names} as part of the batch", Reason.UNSUPPORTED, TABLE)
            else:
                self.search.run([replace(mixing.variant, doubt=f"{names} has a value for each sample")])
            return replace(base, doubt=f"{names} is no part of the batch")
        modules = batches.sequence_first_modules(self.subject)
        for base in map(self._base, self.finder.candidates(1) if modules else ()):
            if not self._mixing(base):
                called = self.subject.call.fn
                is_documented = (
                    isinstance(called, SEQUENCE_FIRST) or type(called).__module__ == nn.Transformer.__module__
                )
                summary = f"If dimension 0 is your batch, samples affect each other: {some(modules, 'module')} has "
                summary += "batch_first=False. Along dimension 1 they are separate."
                when, advice = When.REMARK if is_documented else When.DOUBTFUL, "If so, build it with batch_first=True."
                self._note("sequence_first", when, modules[0], summary, advice)
                return base
        return first

    def _sizes(self, base: Rebatched) -> list[int]:
        """Code that takes a dimension by its length, or broadcasts, goes wrong where the batch equals another."""
        subject, size = self.subject, len(base.samples)
        limit = MAX_OF_SMALL if subject.is_small else MAX_OF_LARGE if subject.is_large else MAX_SIZE
        shapes = [form.shape for form in self.dimensions.run(base).forms.values()]
        shapes += [tuple(operand.values.shape) for operand in subject.with_role("parameter", "buffer")]
        others = [*sorted(batches.sizes_in(subject)), *sorted({length for shape in shapes for length in shape})]
        lost = [len(self.finder.lost.samples)] if self.finder.lost else []
        sizes = dict.fromkeys([2, 3, *lost, size + 1, *(length for length in others if length <= limit)])
        return [each for each in sizes if each not in (0, 1, size)][:MAX_SIZES]

    def _padding_variants(self, base: Rebatched, readings: list[paddings.Padding]) -> list[Rebatched]:
        """Where nothing tells the sense of a mask, it is right to go by the one under which the call agrees."""
        planned = [(each, variants) for each in readings if (variants := padding.variants(self.dimensions, base, each))]
        agreeing = (pair for pair in planned if len(planned) == 1 or self.verdict(pair[1][0]).status == "ok")
        if not planned:
            is_given = any(each.is_certain and each.is_padded for each in readings)
            reason = Reason.NOT_AN_INPUT if readings[0].keyword else Reason.UNSUPPORTED
            detail = f"the call does not run with other padding under {readings[0].name}."
            self.ledger.not_judged("padding", reason, detail, essential=is_given)
            return []
        chosen, variants = next(agreeing, planned[0])
        self.paddings.append(chosen)
        self.details["is_padded"] = any(each.is_padded for each in self.paddings)
        return variants

    def _plan_padding(self, base: Rebatched) -> Iterator[Rebatched]:
        found = [paddings.readings(self.subject, base.batch, marker) for marker in self.markers]
        for marker, readings in zip(self.markers, found, strict=True):
            is_unpadded = marker.square and len(marker.values.unique()) == 1
            if marker.is_named and not (readings or is_unpadded):
                detail = f"{marker.name} was not taken for a padding mask or lengths of this batch."
                self.leave_out("padding", Reason.UNSUPPORTED, detail, is_common=marker.is_chosen)
        for readings in list(filter(None, found)) or filter(None, [paddings.not_given(self.subject, base.batch)]):
            yield from self._padding_variants(base, readings)

    def _plan(self, base: Rebatched) -> Iterator[Rebatched]:
        samples = base.samples
        yield from self._plan_padding(base)
        yield from _beside_others(base)
        yield _of_size(base, 1)
        if base.batch.outputs:  # the items of a list are compared only where they keep their places
            moved = replace(base, against=samples)
            yield replace(moved, samples=samples[::-1], purpose="order", label="in another order")
            yield replace(moved, samples=samples[-1:], kept=samples[-1:], label="for the last sample alone")
        yield from (_of_size(base, size) for size in self._sizes(base))

    def _padding_in_a_batch(self, base: Rebatched) -> None:
        """Where samples affect each other, one alone may prove nothing: `x - x.mean(0)` is then 0 for any padding."""

        def is_wrong(purpose: Purpose) -> bool:
            return any(
                each.variant.purpose == purpose for each in self.search.tried if each.verdict.status in OF_VALUES
            )

        if not (self.paddings and is_wrong("neighbours")):
            return
        for each in self.paddings:
            self.search.run(padding.in_a_batch(self.dimensions, base, each, self.search.agreed))
        if not is_wrong("padding"):
            self.ledger.not_judged("padding", Reason.UNSUPPORTED, MAY_CANCEL)

    def _in_training_mode(self, base: Rebatched) -> None:
        """As the user has it, but for the dropout."""
        modules, draws = training_modules(self.subject), self.subject.behavior.draws
        evaluated = tuple(name for name, module in modules.items() if draws and not hasattr(module, "running_mean"))
        if evaluated and not self.still_draws:
            name = self.training[0]
            summary = f"{name} is in training mode, where dropout gives a sample another answer in each run."
            advice = f"Call {as_code(name)}.eval(), unless you are training."
            self._note("training_mode", When.HINT, name, summary, advice, why=TRAINING)
        if evaluated != self.training and not self.search.groups:
            base = replace(base, evaluated=evaluated)
            variants = [*_beside_others(base), _of_size(base, 1)]
            self.search.run(replace(each, label=each.label + IN_TRAINING) for each in variants)

    def _has_a_random_answer(self) -> bool:
        """In eval mode. Random numbers that do not reach the answer, as for a log's name, excuse nothing."""
        behavior, usual = self.subject.behavior, Reseeded(Batch((), 0), (), self.training)
        probe = partial(uses_a_generator, self.subject, usual)
        if not (behavior.draws or behavior.draws_outside_torch) or self.runner.run(probe).value is False:
            return False
        return any(self.judge.verdict(replace(usual, seed=1 + turn)).status != "ok" for turn in range(DRAWS))

    def explore(self) -> None:
        self.still_draws = self._has_a_random_answer()
        if not (base := self._find_base()):
            return self._without_a_batch()
        self.details |= {
            "batch": base.batch.names(self.subject),
            "dim": base.batch.axes[0].dim if base.batch.axes else 0,
        }
        if self.main_reference(base.reference()):
            self.search.run(list(self._plan(base)))
            self._padding_in_a_batch(base)
            self._in_training_mode(base)
        return None

    def _without_a_batch(self) -> None:
        if self.finder.has_run or not self.finder.refusal:
            self.leave_out(self.title, Reason.DOES_NOT_APPLY, NO_SAMPLES)
            if any(marker.is_named for marker in self.markers):
                self.leave_out("padding", Reason.UNSUPPORTED, NO_SAMPLES)
            return
        self.leave_out(self.title, Reason.UNSUPPORTED, self.finder.refusal)
        if lost := self.finder.lost:
            given = tuple(range(lost.batch.size))
            held = (each for each in self.subject.operands.values() if lost.batch.dim_of(each.path) is None)
            is_fixed = any(lost.batch.size in operand.values.shape for operand in held)
            base = Rebatched(lost.batch, given, self.training, doubt="its size may change" if is_fixed else "")
            self.search.run([replace(_of_size(base, len(lost.samples)), kept=())])

    def faults(self) -> list[Fault]:
        tried = self.search.tried
        has_signs = batches.has_signs_of_a_batch(self.subject) or any(each.is_certain for each in self.paddings)
        has_indices = any(self._has_indices(each.variant.batch) for each in tried[:1])
        found = BatchReport(self, self.examination.by_name or has_signs, has_indices).faults()
        rounded = {variant.name: self.judge.output_errors.get(variant, 0) for variant in self.search.agreed}
        is_told = any(fault.data["why"] == TRAINING for fault in found)
        notes = [note for note in self.notes if not (is_told and note.kind == "training_mode")]
        return (found or rounding_note("batch", self.examination, rounded, "the batch")) + notes
