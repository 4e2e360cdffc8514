"""What a fault in another batch is called, and the remedy that was seen to mend it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from kernelscope.calls.operands import as_code
from kernelscope.checks.batch import causes
from kernelscope.checks.batch.causes import Cause
from kernelscope.checks.batch.variants import Batch, training_modules
from kernelscope.engine.examination import Examination
from kernelscope.engine.findings import finding_of, what_happens
from kernelscope.engine.scripts.shrinking import Script, script_for
from kernelscope.engine.scripts.text import share_of
from kernelscope.engine.search import Fault, Tried
from kernelscope.engine.trail import WATCHED_RUNS
from kernelscope.engine.verdict import OF_VALUES
from kernelscope.quantities import some
from kernelscope.results.finding import Finding

TRAINING, MASK, SQUEEZED, MIXED, SIZE = (
    "training mode",
    "mask ignored",
    "dimension squeezed away",
    "samples mixed",
    "batch size",
)
REASONS = {
    MASK: "The padding changes the answer for the real items.",
    SQUEEZED: "The batch's dimension is squeezed away.",
    MIXED: "Samples are mixed.",
    SIZE: "",
}
NO_BATCH = " If these are not separate samples, skip this check."


@dataclass
class Report:
    """`passes` judges a remedy. `single_runs` is whether a batch of 1 does."""

    examination: Examination
    passes: Callable[[Batch], bool]
    causes: dict[Batch, Cause | None]
    single_runs: bool
    with_fewer_dims: set[Batch]

    def _in_eval(self, tried: Tried[Batch], module: str | None) -> tuple[str, str] | None:
        """The reason and the advice, if eval mode mends it."""
        training = [name for name in training_modules(self.examination.subject) if name not in tried.variant.evaluated]
        everything = tuple(training_modules(self.examination.subject))
        if not training or not self.passes(replace(tried.variant, evaluated=everything)):
            return None
        outermost = [name for name in everything if not any(name.startswith(f"{other}.") for other in everything)]
        calls = some([f"{as_code(name)}.eval()" for name in outermost], "module")
        return f"{module or outermost[0]} is still in training mode.", f"Call {calls}, unless you are training."

    def _with_dim(self, tried: Tried[Batch], cause: Cause) -> str | None:
        site, dims = cause.place.site, cause.squeezed
        if dims is None and site.op != "cross":
            return None
        dim = -1 if dims is None else dims[0] if len(dims) == 1 else dims
        if not self.passes(replace(tried.variant, given_dim=(site, dim))):
            return None
        return f"Name the dimension there: {site.op}(dim={dim})." if dim != () else f"Leave that {site.op} out."

    def _explained(self, fault: Fault[Batch], cause: Cause | None) -> tuple[str, str, str]:
        """Why it happens, that as a sentence, and the advice."""
        tried = fault.smallest
        if in_eval := self._in_eval(tried, fault.place and fault.place.site.module):
            return TRAINING, *in_eval
        if tried.variant.purpose == "padding":
            return MASK, REASONS[MASK], "Apply the mask at that op. Until then, run each sample without padding."
        why = SIZE
        if (cause and cause.squeezed is not None) or tried.variant in self.with_fewer_dims:
            why = SQUEEZED
        elif tried.verdict.status in OF_VALUES and (cause or tried.variant.purpose != "size"):
            why = MIXED
        if advice := cause and self._with_dim(tried, cause):
            return why, REASONS[why], advice
        if why == MIXED:
            alone = " Until then, run one sample at a time." if self.single_runs else ""
            return why, REASONS[why], f"Check which dimension that op works along.{alone}{NO_BATCH}"
        return why, REASONS[why], f"Until that is fixed, keep the batch size at {tried.variant.carriers.size}."

    def _script(self, tried: Tried[Batch], cause: Cause | None) -> Script:
        if not cause:
            return Script(why_not="the fault could not be traced to a torch op")
        ref = tried.verdict.differences[0].ref if tried.verdict.status in OF_VALUES else None
        record = partial(causes.program, self.examination.subject, cause, ref)
        harness = causes.harness(cause, share_of(tried.verdict))
        return script_for(record, harness, self.examination.runner, runs=2 * WATCHED_RUNS)

    def findings(self, faults: list[Fault[Batch]]) -> list[Finding]:
        """Eval mode mends all that it causes at once, so that is one finding."""
        found: list[Finding] = []
        for fault in faults:
            tried, examination = fault.smallest, self.examination
            cause = self.causes.get(tried.variant)
            why, reason, advice = self._explained(fault, cause)
            if why == TRAINING and any(finding.data["why"] == TRAINING for finding in found):
                continue
            summary = what_happens(examination.subject, examination.name, tried.verdict, tried.variant.name)
            build = partial(finding_of, "batch", examination, tried, fault.place, why=why, advice=advice)
            variants = list(dict.fromkeys(each.variant.name for each in fault.showing))
            varied = list(dict.fromkeys(each.variant.purpose for each in fault.showing))
            summary, script = f"{summary} {reason}".strip(), self._script(tried, cause)
            found.append(build(summary=summary, script=script, variants=variants, varied=varied))
        return found
