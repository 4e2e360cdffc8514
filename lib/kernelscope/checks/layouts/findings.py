"""From the groups that the search found to faults, and from its variants to the table."""

from dataclasses import replace
from typing import Any

from kernelscope.call.operands import as_code
from kernelscope.call.subject import Subject
from kernelscope.checks.layouts import variants
from kernelscope.checks.layouts.catalogue import AS_GIVEN, CONTIGUOUS
from kernelscope.checks.layouts.variants import Laid
from kernelscope.engine.checking import Checking
from kernelscope.engine.findings import cause, cause_data, cause_sentence, what_happens
from kernelscope.engine.recording import FOREIGN_KERNEL
from kernelscope.engine.scripts.shrinking import Script
from kernelscope.engine.search import Group, Tried
from kernelscope.engine.variant import Ref
from kernelscope.engine.verdict import OF_VALUES
from kernelscope.quantities import MAX_NAMED, join_words, plural, some
from kernelscope.results.ledger import Fault, When

CLONE = "clone(memory_format=torch.contiguous_format)"


def _names(subject: Subject, refs: tuple[Ref, ...]) -> str:
    return some([ref.name(subject) for ref in refs], "tensor")


def row(subject: Subject, tried: Tried[Laid]) -> dict[str, Any]:
    variant, verdict, first = tried.variant, tried.verdict, tried.verdict.first
    labels = [ref.label(subject) for ref in variant.varied]
    return {
        "layout": variant.layout,
        "names": _names(subject, variant.varied) or "all",
        "tensors": (join_words(labels) if len(labels) <= MAX_NAMED else plural(len(labels), "tensor")) or "all",
        "batch_one": variant.cut.is_batch_one,
        "cut_to": variant.cut.size or None,
        "differentiated": bool(subject.behavior.differentiated or subject.behavior.accumulates),
        "status": verdict.status,
        "where": first and first.ref.label(subject),
        "error": first.error if first and verdict.status in OF_VALUES else None,
        "backward": verdict.backward or bool(first and first.ref.is_gradient),
    }


class _Report:
    """The fault of one group."""

    def __init__(self, check: Checking[Laid], group: Group[Laid]) -> None:
        self.check, self.subject, self.group, self.name = check, check.subject, group, check.examination.name
        self.ordinary = [tried for tried in (group.smallest, *group.showing) if self._is_ordinary(tried.variant)]
        given = [tried for tried in group.showing if tried.variant.layout == AS_GIVEN]
        # The user's own layout if it has the fault, or else the fewest tensors in the commonest layout.
        fewest = min(self.ordinary or [group.smallest, *group.showing], key=lambda tried: len(tried.variant.varied))
        self.shown = given[0] if given else fewest
        self.variant, self.verdict = self.shown.variant, self.shown.verdict
        self.first = self.verdict.first
        self.blames_contiguous = bool(self.first and self.first.blames_the_reference)

    def _is_ordinary(self, variant: Laid) -> bool:
        """Going by the tensors that the fault needs, where the search has found fewer than the variant has."""
        smallest = self.group.smallest.variant.varied
        needed = smallest if set(smallest) <= set(variant.varied) else variant.varied
        return variants.is_ordinary(self.subject, variant, needed)

    @property
    def when(self) -> When:
        if self.verdict.status == "refuses":
            return When.REMARK
        if self.blames_contiguous or not self.variant.varied:
            is_as_given = not variants.as_given(self.subject).varied and not self.variant.cut.is_batch_one
            return When.AS_GIVEN if is_as_given else When.ORDINARY
        if self.variant.layout == AS_GIVEN:
            return When.AS_GIVEN
        return When.ORDINARY if self.ordinary else When.FAR_FETCHED

    def _layout(self) -> str:
        variant = self.variant
        if variant.layout == AS_GIVEN:
            return "your inputs as they are"
        layout = f"in the layout “{variant.layout}”" if "size-1" in variant.layout else variant.layout
        return f"{_names(self.subject, variant.varied)} {layout}"

    def _condition(self) -> str:
        batch = ", at batch 1" if self.variant.cut.is_batch_one else ""
        if self.when is When.AS_GIVEN:
            return "with your inputs as they are"
        if self.blames_contiguous or not self.variant.varied:
            return f"on contiguous tensors{batch}"
        return f"with {self._layout()}{batch}"

    def _to_make_contiguous(self) -> tuple[Ref, ...]:
        """With all of a variant's tensors contiguous it is the reference. Fewer are offered only once judged."""
        fewest, varied = self.group.smallest.variant.varied, self.variant.varied
        if self.variant.layout == AS_GIVEN and set(fewest) < set(varied):
            return fewest if self.check.passes(self.variant.only(set(varied) - set(fewest))) else varied
        return varied

    def _on_the_users_line(self) -> str | None:
        """Where the op at fault is their own, that is what to mend."""
        place = self.group.place
        if not place or not place.site.source or place.site.library:
            return None
        site, line = place.site, place.site.source.partition(": ")[0]
        if place.is_own_backward:
            return f"In {site.op}.backward ({line}), call .contiguous() on the gradient and the saved tensors first."
        if site.op == FOREIGN_KERNEL:
            return f"Call .contiguous() on the tensors that the kernel is given ({line}), or pass it their strides."
        if site.op in variants.RELYING_ON_STRIDES and self.check.passes(replace(self.variant, mended=site)):
            if site.op.startswith("view"):
                return f"Write {site.op.replace('view', 'reshape')} in place of {site.op} ({line})."
            return f"Call .contiguous() before {site.op} ({line})."
        return None

    def _advice(self, remedy: tuple[Ref, ...]) -> str:
        if self.verdict.status == "refuses":
            return "That is torch's safeguard. Clone an expanded tensor before you write to it."
        if self.blames_contiguous:
            return (
                f"Until that op is fixed, call it with {self._layout()}, where it agrees with {self.verdict.arbiter}."
            )
        if not remedy or self.variant.layout == CONTIGUOUS:
            return "Look for the op that assumes a shape or a layout."
        if advice := self._on_the_users_line():
            return advice
        # Each of these shows the fault by itself, so mending the first is not enough.
        alone = (tried.variant.varied[0] for tried in self.ordinary if len(tried.variant.varied) == 1)
        refs = tuple(dict.fromkeys([*remedy, *alone]))
        names, operands = (
            _names(self.subject, refs),
            [self.subject.operands[r.path] for r in refs if r.kind == "tensor"],
        )
        if len(operands) == len(refs) and all(operand.role == "out" for operand in operands):
            return f"Call it without out=, and copy_ the result into {names}."
        if len(operands) < len(refs):
            return f"Make {names} contiguous. For a gradient: output.register_hook(lambda g: g.{CLONE})."
        if all(operand.is_argument for operand in operands):
            is_written = any(operand.path in self.subject.behavior.written for operand in operands)
            return f"Make {names} contiguous with .{CLONE}{', and copy_ the result back' if is_written else ''}."
        if self.variant.layout != AS_GIVEN:
            return f"Keep {names} in the present layout, and not {self.variant.layout}."
        tensor = as_code(names) if len(refs) == 1 and operands[0].has_path else "t"
        return f"Make {names} contiguous: {tensor}.data = {tensor}.data.{CLONE}."

    def fault(self) -> Fault:
        subject, group, kind = self.subject, self.group, self.verdict.status
        symptoms = ["" if kind == "refuses" else tried.symptom[1] for tried in (self.shown, *group.showing)]
        keys = [":".join(filter(None, (kind, self.name, "layout", symptom))) for symptom in symptoms]
        # A layout that spoils the output spoils the gradient too, though some variants show only the gradient.
        keys = sorted(dict.fromkeys(keys), key=lambda key: key.endswith(":gradient"))
        remedy = self._to_make_contiguous()
        is_worth_it = self.check.is_an_alarm(kind, self.when)
        program = self.check.script(self.shown, group.place) if is_worth_it else Script()
        return Fault(
            kind=kind,
            when=self.when,
            key=keys[0],
            cause=cause("layouts", kind, group.place, symptoms[0]),
            summary=what_happens(subject, self.name, self.verdict, self._condition()) + cause_sentence(group.place),
            advice=self._advice(remedy),
            data={
                **row(subject, self.shown),
                **cause_data("layouts", kind, group),
                "difference": self.first and self.first.share,
                "strides": {ref.label(subject): list(geometry.strides) for ref, geometry in self.variant.geometries},
                "make_contiguous": [ref.name(subject) for ref in remedy],
                "also": [difference.ref.label(subject) for difference in self.verdict.differences[1:]],
                "scale": self.first.scale if self.first else 0,
                "baseline_error": self.first and self.first.reference_error,
                "layouts": list(dict.fromkeys(tried.variant.layout for tried in group.showing)),
                "variants": len(group.showing),
                "keys": keys,
                **program.data(),
            },
            repro=self.check.repro(self.variant),
            script=program.text,
        )


def faults(check: Checking[Laid]) -> list[Fault]:
    refusals = [tried for tried in check.search.tried if tried.verdict.status == "refuses"]
    groups = [*check.search.groups, Group(refusals, refusals[0])] if refusals else check.search.groups
    return [_Report(check, group).fault() for group in groups]
