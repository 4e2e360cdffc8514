"""What a fault in another batch is called, what it takes to meet it, and the remedy that was seen to mend it."""

import math
from dataclasses import dataclass, replace

from kernelscope.call.operands import as_code
from kernelscope.call.walk import outermost
from kernelscope.checks.batch.script import script, squeezed_dims
from kernelscope.checks.batch.variants import Rebatched
from kernelscope.engine.checking import Checking
from kernelscope.engine.dimensions.batch import training_modules
from kernelscope.engine.findings import capitalized, what_differs, what_happens
from kernelscope.engine.scripts.shrinking import Script
from kernelscope.engine.scripts.text import share_of
from kernelscope.engine.search import Group
from kernelscope.engine.verdict import OF_VALUES, percent
from kernelscope.quantities import some
from kernelscope.results.ledger import Fault, When

TRAINING, MASK, SQUEEZED, MIXED, SIZE = (
    "training mode",
    "mask ignored",
    "dimension squeezed away",
    "samples mixed",
    "batch size",
)


def _worst(group: Group[Rebatched]) -> str:
    """The variant that a summary quotes is the plainest, and may be off by far less than another."""
    if group.smallest.verdict.status not in OF_VALUES:
        return ""
    share, name = max((each.verdict.differences[0].share, each.variant.name) for each in group.showing)
    is_far_worse = 2 * group.smallest.verdict.differences[0].share < share < math.inf
    return f" The largest difference is {percent(share)}, {name}." if is_far_worse else ""


@dataclass
class BatchReport:
    """`is_a_batch` is whether anything shows that the samples are meant to be separate."""

    check: Checking[Rebatched]
    is_a_batch: bool
    has_indices: bool  # outside the batch, which may point into it

    def _why(self, group: Group[Rebatched]) -> str:
        variant, verdict = group.smallest.variant, group.smallest.verdict
        if len(variant.evaluated) < len(training_modules(self.check.subject)):
            return TRAINING
        if variant.purpose == "padding":
            return MASK
        if squeezed_dims(group.cause) is not None or verdict.why == SQUEEZED:
            return SQUEEZED
        return MIXED if verdict.status in OF_VALUES and (group.cause or variant.purpose != "size") else SIZE

    def _when(self, group: Group[Rebatched], why: str) -> When:
        variant, status = group.smallest.variant, group.smallest.verdict.status
        if variant.doubt and why != SQUEEZED:
            return When.DOUBTFUL
        if why == TRAINING:
            return When.IF_A_BATCH
        if status not in OF_VALUES:
            return When.DOUBTFUL if self.has_indices and status != "raises" else When.ORDINARY
        if why == MASK:
            is_given = any(each.variant.padded is None for each in group.showing) or variant.unpadded.extra  # type: ignore[union-attr]
            return When.AS_GIVEN if is_given and self.check.details.get("is_padded") else When.ORDINARY
        if why == SQUEEZED:
            return When.AS_GIVEN if variant.batch.size == 1 else When.ORDINARY
        shows_as_given = any(each.variant.purpose != "size" for each in group.showing) and variant.batch.size > 1
        if self.is_a_batch:
            return When.AS_GIVEN if shows_as_given else When.ORDINARY
        # Samples that are separate at two sizes are meant to be so at all.
        sizes = (len(each.samples) for each in self.check.search.agreed if each.purpose == "size")
        is_separate = not shows_as_given and any(size > 1 for size in sizes)
        return When.ORDINARY if is_separate else When.IF_A_BATCH

    def _summary(self, group: Group[Rebatched], why: str, when: When) -> str:
        subject, (variant, verdict) = self.check.subject, (group.smallest.variant, group.smallest.verdict)
        if verdict.status not in OF_VALUES or why == SIZE:
            return what_happens(subject, self.check.examination.name, verdict, variant.name)
        condition = variant.doubt or {TRAINING: "this is inference"}.get(why, "these are separate samples")
        start = f"If {condition}, " if when in (When.DOUBTFUL, When.IF_A_BATCH) else ""
        what = {
            TRAINING: "training mode makes the samples affect each other",
            MASK: "padding changes the answer",
            SQUEEZED: "a batch of 1 loses its dimension",
            MIXED: "they should not affect each other" if when is When.IF_A_BATCH else "samples affect each other",
        }[why]
        return capitalized(f"{start}{what}: {variant.name}, {what_differs(subject, verdict)}.")

    def _with_dim(self, group: Group[Rebatched]) -> str | None:
        dims = squeezed_dims(group.cause)
        if not group.place or (dims is None and group.place.site.op != "cross"):
            return None
        site, dim = group.place.site, -1 if dims is None else dims[0] if len(dims) == 1 else dims
        if not self.check.passes(replace(group.smallest.variant, given_dim=(site, dim))):
            return None
        return f"Name the dimension there: {site.op}(dim={dim})." if dim != () else f"Leave that {site.op} out."

    def _advice(self, group: Group[Rebatched], why: str, when: When) -> str:
        variant, cause = group.smallest.variant, group.cause
        if why == TRAINING:
            names = outermost(training_modules(self.check.subject))
            return f"Call {some([f'{as_code(name)}.eval()' for name in names], 'module')}, unless you are training."
        if why == MASK and group.smallest.verdict.status in OF_VALUES:
            if cause and cause.pair and (not cause.inputs or cause.place.site.op == "getitem"):
                return (
                    "Positions are counted with the padding there. Count them from the mask, or pad on the other side."
                )
            return "Leave the padded items out at that op. Until then, run each sample without padding."
        if advice := self._with_dim(group):
            return advice
        if why == MIXED and any(each.variant.purpose != "size" for each in group.showing):
            otherwise = ' If they are no separate samples, pass skip="batch".' if when is not When.AS_GIVEN else ""
            return f"Check which dimension that op works along.{otherwise}"
        if why == MASK or variant.purpose != "size":
            return "Look at what that op expects of the batch."
        if variant.batch.size == 1:
            return "Look at what that op expects of the batch's size."
        return f"Until that is fixed, keep the batch size at {variant.batch.size}."

    def faults(self) -> list[Fault]:
        """Eval mode mends all that it causes at once, so that is one fault."""
        check, found = self.check, list[Fault]()
        for group in check.search.groups:
            why, verdict = self._why(group), group.smallest.verdict
            if why == TRAINING and any(fault.data["why"] == TRAINING for fault in found):
                continue
            when = self._when(group, why)
            is_worth_it = why != TRAINING or check.examination.by_name
            fault = check.fault(
                group,
                when,
                summary=self._summary(group, why, when) + _worst(group),
                advice=self._advice(group, why, when),
                script=script(check.subject, check.runner, group.cause, share_of(verdict)) if is_worth_it else Script(),
                why=why,
                variants=list(dict.fromkeys(each.variant.name for each in group.showing)),
                varied=list(dict.fromkeys(each.variant.purpose for each in group.showing)),
            )
            found.append(fault)
        return found
