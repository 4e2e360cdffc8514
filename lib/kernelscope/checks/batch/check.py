"""The check of batches: a sample's answer must not depend on the batch that it is in."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from kernelscope.calls.dispatch import random_state
from kernelscope.calls.operands import as_code
from kernelscope.calls.subject import Subject
from kernelscope.checks.batch import causes, padding
from kernelscope.checks.batch.carriers import Finder, inputs, sequence_first_modules, sizes_in
from kernelscope.checks.batch.findings import TRAINING, Report
from kernelscope.checks.batch.variants import Batch, Carriers, training_modules
from kernelscope.engine.checking import Checking
from kernelscope.engine.examination import Examination
from kernelscope.engine.findings import rounding_note
from kernelscope.engine.judge import Judge
from kernelscope.engine.narrowing import Origins
from kernelscope.engine.observe import Options
from kernelscope.engine.references import Compared, Reference
from kernelscope.engine.search import Tried
from kernelscope.engine.trail import WATCHED_RUNS
from kernelscope.engine.variant import Ref
from kernelscope.engine.verdict import OF_VALUES, Verdict, described
from kernelscope.quantities import some
from kernelscope.results.finding import Finding, Untested
from kernelscope.results.result import Result

INVESTIGATION = "check_batch"

# A batch as long as another dimension is tried up to this size, by how much work the call is.
MAX_OF_SMALL, MAX_SIZE, MAX_OF_LARGE = 512, 32, 8
MAX_SIZES = 8

# A large call's batch is cut to this, which still has a first, a middle and a last sample.
LARGE_BATCH = 4

NO_SAMPLES = "no tensor that it returns has a batch dimension, so there is no answer for one sample."
RANDOM = "it draws random numbers, so a sample gets different ones at another position in the batch."
RAGGED = "the other dimensions of its output depend on the batch, as when all samples are as long as the longest."


def why_not(subject: Subject) -> str:
    if subject.habits.accumulates:
        return "a training step has no answer for one sample. Give the model's own call instead."
    return (
        ""
        if any(operand.values.ndim for operand in inputs(subject))
        else "no argument is a tensor that can hold a batch."
    )


def _draws(subject: Subject, variant: Batch) -> bool:
    with subject.fresh(exactly=True) as fresh:
        run, before = variant.run(subject, fresh.call), random_state(subject.state.generators)
        run()
        return random_state(subject.state.generators) != before


def _beside_others(base: Batch) -> Iterator[Batch]:
    """Neighbours that are made up, and copies of the sample itself, which are right for any model."""
    samples, carriers = base.samples, base.carriers
    made_up = tuple(number + 2 * carriers.size for number in samples[1:])
    other = replace(base, against=samples, purpose="neighbours")
    yield replace(other, samples=(samples[0], *made_up), kept=samples[:1], label="beside other neighbours")
    yield replace(other, samples=samples[-1:] * len(samples), kept=samples[-1:], label="beside copies of itself")


def _of_size(base: Batch, size: int) -> Batch:
    samples = tuple(range(size))
    return replace(base, samples=samples, against=base.samples, kept=base.samples[:size], label=f"at batch {size}")


def _outermost(paths: list[str], followed: set[str]) -> list[str]:
    """A list stands for its items, unless some of those do follow the batch."""
    whole = [path for path in paths if not any(other.startswith(f"{path}[") for other in followed)]
    return [path for path in whole if not any(path.startswith(f"{other}[") for other in whole)]


def _may_share_a_cause(one: Tried[Batch], other: Tried[Batch]) -> bool:
    def traits(tried: Tried[Batch]) -> tuple[bool, bool]:
        return tried.variant.purpose == "padding", all(math.isfinite(d.error) for d in tried.verdict.differences[:1])

    return traits(one) == traits(other)


class _BatchJudge(Judge[Batch]):
    def compared(self, reference: Reference[Batch], variant: Batch, options: Options) -> Compared | Verdict:
        """Only outputs that follow the batch count. A list with an item for each sample rightly changes its length."""
        compared = super().compared(reference, variant, options)
        if isinstance(compared, Verdict):
            return compared
        followed = {Ref("output", path) for path, _, _ in variant.carriers.outputs}
        return replace(compared, errors={ref: error for ref, error in compared.errors.items() if ref in followed})


class _Check(Checking[Batch]):
    investigation, title, noun = INVESTIGATION, "other batches", "batch variant"

    def __init__(self, examination: Examination, mask: str | None) -> None:
        super().__init__(examination, _BatchJudge(examination.subject, examination.runner))
        self.search.may_share_a_cause = _may_share_a_cause
        self.mask = padding.find_mask(self.subject, mask)
        self.finder = Finder(self.subject, self.runner, (self.mask.path,) if self.mask else ())
        self.causes: dict[Batch, causes.Cause | None] = {}
        self.with_fewer_dims: set[Batch] = set()
        self.notes: list[Finding] = []
        self.still_draws = False
        self.applies = True

    def verdict(self, variant: Batch) -> Verdict:
        verdict = self.judge.verdict(variant)
        is_made_up = max(variant.samples) >= variant.carriers.size
        if verdict.status == "raises" and variant.purpose == "neighbours" and is_made_up:
            return replace(verdict, status="skipped")
        if verdict.status == "raises" and variant.padding and variant.padding.extra:
            return Verdict("untested", f"the longer input raises {verdict.detail}")
        if verdict.status in OF_VALUES and self.still_draws and variant.purpose != "neighbours":
            return Verdict("untested", RANDOM)
        if verdict.status in OF_VALUES and not math.isfinite(verdict.differences[0].error):
            return self._by_its_shape(variant, verdict)
        return verdict

    def _by_its_shape(self, variant: Batch, verdict: Verdict) -> Verdict:
        ref, reference = verdict.differences[0].ref, variant.reference()
        ours, theirs = (self.finder.shapes(each).forms.get(ref) for each in (variant, reference))
        if not (ours and theirs) or variant.padding:
            return verdict
        if len(variant.samples) == 1 and len(ours.shape) < len(theirs.shape):
            self.with_fewer_dims.add(variant)
        dims = next((dims for path, dims, _ in variant.carriers.outputs if path == ref.path), ())
        if len(ours.shape) != len(theirs.shape) or any(ours.shape[dim] != len(variant.samples) for dim in dims):
            return described(verdict, f"has shape {ours.shape}, and {theirs.shape} at batch {len(reference.samples)}")
        if any(size != theirs.shape[dim] for dim, size in enumerate(ours.shape) if dim not in dims):
            return Verdict("untested", RAGGED)
        return described(verdict, "has NaN or infinity in other places")

    def is_common(self, variant: Batch) -> bool:
        return not (variant.padding and variant.padding.extra)

    def origins(self, tried: Tried[Batch]) -> Origins:
        if tried.verdict.status not in (*OF_VALUES, "raises"):
            return super().origins(tried)
        ref = tried.verdict.differences[0].ref if tried.verdict.differences else None
        cause = self.runner.run(partial(causes.find, self.subject, tried.variant, ref), runs=8 * WATCHED_RUNS).value
        if not ref and not (cause and cause.squeezed is not None):
            return super().origins(tried)
        self.causes[tried.variant] = cause
        return Origins(cause.place if cause else None)

    def _base(self, carriers: Carriers, evaluated: tuple[str, ...]) -> Batch:
        size = min(carriers.size, LARGE_BATCH) if self.subject.is_large else carriers.size
        samples = tuple(range(max(size, 2)))
        return Batch(carriers, samples, kept=samples, evaluated=evaluated)

    def _is_separate(self, base: Batch) -> bool:
        return all(self.verdict(variant).status not in OF_VALUES for variant in _beside_others(base))

    def _without_dropout(self) -> tuple[str, ...]:
        """The modules to put in eval mode, so that random numbers do not hide every other fault."""
        training = training_modules(self.subject)
        if not self.subject.habits.draws:
            return ()
        evaluated = tuple(name for name, module in training.items() if not hasattr(module, "running_mean"))
        probe = partial(_draws, self.subject, Batch(Carriers((), 0), (), evaluated=evaluated))
        self.still_draws = self.runner.run(probe).value is not False
        if evaluated and not self.still_draws:
            name = next(iter(training))
            self.notes.append(
                Finding(
                    kind="training_mode",
                    severity="warning" if self.examination.by_name else "note",
                    key=f"training_mode:{self.examination.name}:batch",
                    cause="batch:training_mode",
                    summary=f"{name} is still in training mode, where dropout gives a sample another answer in each "
                    "place and each run. The batches were compared without it.",
                    advice=f"Call {as_code(name)}.eval(), unless you are training.",
                    data={"why": TRAINING, "module": name},
                )
            )
        return evaluated

    def _find_base(self) -> Batch | None:
        """The likeliest guess at the batch under which samples stay separate, or else the likeliest of all."""
        evaluated, first = self._without_dropout(), None
        for carriers in self.finder.candidates(0):
            base = self._base(carriers, evaluated)
            first = first or base
            if self._is_separate(replace(base, evaluated=tuple(training_modules(self.subject)))):
                self._note_weights(first.carriers, carriers)
                return base
        modules = sequence_first_modules(self.subject)
        for carriers in self.finder.candidates(1) if modules else ():
            if self._is_separate(base := self._base(carriers, evaluated)):
                self._note_sequence_first(modules)
                return base
        return first

    def _note_weights(self, likeliest: Carriers, taken: Carriers) -> None:
        """No run can tell a weight from a value for each sample that is broadcast along the wrong dimension."""
        if names := [self.subject.operands[path].name for path in likeliest.paths if path not in taken.paths]:
            reason = (
                "it has the batch's length, and was taken for a weight. If it holds a value for each sample, "
                "then samples are mixed: check how it is broadcast."
            )
            self.untested.append(Untested(f"{some(names, 'argument')} as part of the batch", reason))

    def _note_sequence_first(self, modules: list[str]) -> None:
        if not type(self.subject.call.fn).__module__.startswith("torch.nn."):
            self.notes.append(
                Finding(
                    kind="sequence_first",
                    severity="warning" if self.examination.by_name else "note",
                    key=f"sequence_first:{self.examination.name}:batch",
                    cause=f"batch:sequence_first::{modules[0]}",
                    summary=f"The batch was taken to be dimension 1, since {some(modules, 'module')} has "
                    "batch_first=False. Along dimension 0 the items are mixed.",
                    advice="If dimension 0 is your batch, build that module with batch_first=True.",
                    data={"module": modules[0]},
                )
            )

    def _sizes(self, base: Batch) -> list[int]:
        """Code that takes a dimension by its length, or broadcasts, goes wrong where the batch equals another."""
        subject, size = self.subject, len(base.samples)
        limit = MAX_OF_SMALL if subject.is_small else MAX_OF_LARGE if subject.is_large else MAX_SIZE
        shapes = [form.shape for form in self.finder.shapes(base).forms.values()]
        shapes += [tuple(operand.values.shape) for operand in subject.with_role("parameter", "buffer")]
        others = [*sorted(sizes_in(subject)), *sorted({length for shape in shapes for length in shape})]
        sizes = dict.fromkeys([2, 3, size + 1, *(length for length in others if length <= limit)])
        return [each for each in sizes if each not in (0, 1, size)][:MAX_SIZES]

    def _plan(self, base: Batch) -> Iterator[Batch]:
        samples = base.samples
        yield from _beside_others(base)
        yield replace(base, samples=samples[::-1], against=samples, purpose="order", label="in another order")
        yield _of_size(base, 1)
        yield replace(base, samples=samples[-1:], against=samples, kept=samples[-1:], label="for the last sample alone")
        if self.mask and self.mask.path in base.carriers.paths and not base.carriers.dim:
            yield from padding.variants(self.finder, base, base.carriers, self.mask)
        elif self.mask:
            self.give_up("padding", f"{self.mask.name} does not have the batch as its first dimension.")
        elif name := padding.likely_mask(self.subject, base.carriers):
            reason = f"if {name} marks the padding, call check_batch with mask={name!r}."
            self.untested.append(Untested("padding", reason))
        yield from (_of_size(base, size) for size in self._sizes(base))

    def explore(self) -> None:
        if not (base := self._find_base()):
            self.applies = not self.finder.has_run
            self.give_up(self.title, self.finder.refusal if self.applies else NO_SAMPLES)
            return
        carriers = base.carriers
        self.details |= {"batch": [self.subject.operands[path].name for path in carriers.paths], "dim": carriers.dim}
        if main := self.main_reference(base.reference()):
            followed = {path for path, _, _ in carriers.outputs}
            outputs = [ref.path for ref in main.seen.forms if ref.kind == "output" and ref not in main.seen.numbers]
            outputs += main.seen.lists
            if others := _outermost([path for path in outputs if path not in followed], followed):
                self.untested.append(
                    Untested(some(others, "output"), "none of its dimensions changes with the batch size.")
                )
            self.search.run(self._plan(base))

    def findings(self) -> list[Finding]:
        singles = [tried.verdict for tried in self.search.tried if len(tried.variant.samples) == 1]
        single_runs = bool(singles) and all(verdict.status in ("ok", *OF_VALUES) for verdict in singles)
        examination = replace(self.examination, runner=self.runner)
        report = Report(examination, self.passes, self.causes, single_runs, self.with_fewer_dims)
        found = report.findings(self.search.faults)
        passed = (tried.variant for tried in self.search.tried if tried.verdict.status == "ok")
        rounded = {variant.name: self.judge.output_errors.get(variant, 0) for variant in passed}
        is_told = any(finding.data["why"] == TRAINING for finding in found)
        notes = [note for note in self.notes if self.details and not (is_told and note.kind == "training_mode")]
        return (found or rounding_note("batch", self.examination, rounded, "the batch")) + notes

    def summary(self, tried: list[Tried[Batch]], passed: int, found: list[Finding]) -> str:
        if not self.applies:
            return "It does not apply."
        summary = super().summary(tried, passed, found)
        return f"{summary} The batch is in {some(self.details['batch'], 'argument')}." if self.details else summary


def run(examination: Examination, mask: str | None = None) -> Result:
    return _Check(examination, mask).run()
