"""From the faults that the search found to findings, and from its variants to the table."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from kernelscope.calls.operands import as_code
from kernelscope.calls.subject import Subject
from kernelscope.checks.layouts import variants
from kernelscope.checks.layouts.catalogue import AS_GIVEN, CONTIGUOUS, LAYOUTS
from kernelscope.checks.layouts.repro import repro
from kernelscope.checks.layouts.script import script
from kernelscope.checks.layouts.variants import Laid
from kernelscope.engine.examination import Examination
from kernelscope.engine.findings import cause, cause_sentence, place_data, what_happens
from kernelscope.engine.narrowing import every_origin
from kernelscope.engine.observe import Options
from kernelscope.engine.references import Reference
from kernelscope.engine.scripts.shrinking import Script
from kernelscope.engine.search import Fault, Search, Tried
from kernelscope.engine.trail import Place
from kernelscope.engine.variant import Ref
from kernelscope.engine.verdict import OF_VALUES
from kernelscope.process.runner import OutOfTime
from kernelscope.quantities import MAX_NAMED, join_words, plural, some
from kernelscope.results.finding import Finding, Severity

SEVERITIES: dict[str, Severity] = {"imprecise": "warning", "refuses": "note"}

FAR_FETCHED = "Your tensors do not have this layout. It matters only if you make them slices of a larger tensor."

# A gate looks for a fault's other places in this many of the variants that show it.
MAX_FOLLOWED = 8

CLONE = "clone(memory_format=torch.contiguous_format)"


def _names(subject: Subject, refs: tuple[Ref, ...]) -> str:
    return some([ref.name(subject) for ref in refs], "tensor")


def row(search: Search[Laid], tried: Tried[Laid]) -> dict[str, Any]:
    subject, variant, verdict = search.judge.subject, tried.variant, tried.verdict
    first = verdict.differences[0] if verdict.differences else None
    labels = [ref.label(subject) for ref in variant.varied]
    return {
        "layout": variant.layout,
        "names": _names(subject, variant.varied) or "all",
        "tensors": (join_words(labels) if len(labels) <= MAX_NAMED else plural(len(labels), "tensor")) or "all",
        "batch_one": variant.cut.is_batch_one,
        "cut_to": variant.cut.size or None,
        "differentiated": bool(subject.habits.differentiated or subject.habits.accumulates),
        "status": verdict.status,
        "where": first and first.ref.label(subject),
        "error": first.error if first and verdict.status in OF_VALUES else None,
        "backward": verdict.backward or bool(first and first.ref.is_gradient),
    }


class _Report:
    """The finding for one fault."""

    def __init__(self, search: Search[Laid], fault: Fault[Laid], examination: Examination) -> None:
        self.search, self.subject, self.fault = search, search.judge.subject, fault
        self.name, self.by_name = examination.name, examination.by_name
        given = [tried for tried in fault.showing if tried.variant.layout == AS_GIVEN]
        # The user's own layout if it has the fault, or else the fewest tensors in the commonest layout.
        self.shown = given[0] if given else min([fault.smallest, *fault.showing], key=lambda t: len(t.variant.varied))
        self.variant, self.verdict = self.shown.variant, self.shown.verdict
        reference = search.judge.made.get((self.variant.reference(), Options()))
        self.incoming = reference.seen.incoming if isinstance(reference, Reference) else {}
        self.first = self.verdict.differences[0] if self.verdict.differences else None
        self.blames_contiguous = bool(self.first and self.first.blames_the_reference)

    @property
    def is_as_given(self) -> bool:
        if self.blames_contiguous or not self.variant.varied:
            return not variants.as_given(self.subject).varied and not self.variant.cut.is_batch_one
        return self.variant.layout == AS_GIVEN

    @property
    def is_far_fetched(self) -> bool:
        """Whether it needs a model's own tensors to have gaps or an offset, which only the model can give them."""
        with_gaps = {layout.name for layout in LAYOUTS if not layout.dense}

        def is_its_own(ref: Ref) -> bool:
            return ref.kind != "incoming" and self.subject.operands[ref.path].role not in (
                "argument",
                "out",
                "captured",
            )

        smallest = set(self.fault.smallest.variant.varied)
        for variant in (tried.variant for tried in self.fault.showing):
            needed = smallest if smallest <= set(variant.varied) else variant.varied
            if variant.layout not in with_gaps or not all(map(is_its_own, needed)):
                return False
        return not self.by_name

    def _layout(self) -> str:
        variant = self.variant
        if variant.layout == AS_GIVEN:
            return "your inputs as they are"
        strides = f" (strides {variant.geometries[0][1].strides})" if len(variant.varied) == 1 else ""
        layout = f"in the layout “{variant.layout}”" if "size-1" in variant.layout else variant.layout
        return f"{_names(self.subject, variant.varied)} {layout}{strides}"

    def _condition(self) -> str:
        batch = ", at batch 1" if self.variant.cut.is_batch_one else ""
        if self.is_as_given:
            return "with your inputs as they are"
        if self.blames_contiguous or not self.variant.varied:
            return f"on contiguous tensors{batch}"
        return f"with {self._layout()}{batch}"

    def _summary(self) -> str:
        text = what_happens(self.subject, self.name, self.verdict, self._condition())
        if not self.first or self.first.reference_error is None:
            return text
        agreeing = f"The run with {self._layout()}" if self.blames_contiguous else "The contiguous run"
        return f"{text} {agreeing} agrees with {self.verdict.arbiter}."

    def _to_make_contiguous(self) -> tuple[Ref, ...]:
        """With all of a variant's tensors contiguous it is the reference. Fewer are offered only once judged."""
        fewest = self.fault.smallest.variant.varied
        if self.variant.layout == AS_GIVEN and set(fewest) < set(self.variant.varied):
            with suppress(OutOfTime):
                remedied = self.variant.only([ref for ref in self.variant.varied if ref not in fewest])
                if self.search.verdict_of(remedied).status == "ok":
                    return fewest
        return self.variant.varied

    def _advice(self, refs: tuple[Ref, ...]) -> str:
        if self.verdict.status == "refuses":
            return "That is torch's safeguard. Clone an expanded tensor before you write to it."
        if self.blames_contiguous:
            return f"Until that op is fixed, call it with {self._layout()}."
        if not refs or self.variant.layout == CONTIGUOUS:
            return "Run the repro in a separate process, and look for the op that assumes a shape or a layout."
        names, kinds = _names(self.subject, refs), {ref.kind for ref in refs}
        operands = [self.subject.operands[ref.path] for ref in refs if ref.kind == "tensor"]
        if kinds == {"incoming"}:
            return f"Give the output a hook: y.register_hook(lambda g: g.{CLONE})."
        if kinds == {"accumulated"}:
            return f"Keep the weights and their gradients contiguous. Before the step: p.grad = p.grad.{CLONE}."
        if kinds == {"tensor"} and all(operand.role == "out" for operand in operands):
            return f"Call it without out=, and copy_ the result into {names}."
        if kinds == {"tensor"} and all(operand.is_argument for operand in operands):
            is_written = any(operand.path in self.subject.habits.written for operand in operands)
            advice = f"Pass {names} through .{CLONE}{', and copy_ the result back' if is_written else ''}."
        elif len(refs) == 1 and operands and operands[0].has_path:
            advice = f"Make {names} contiguous: {as_code(names)}.data = {as_code(names)}.data.{CLONE}."
        else:
            advice = f"Make {names} contiguous. For each such tensor t: t.data = t.data.{CLONE}."
        if "size-1" in self.variant.layout:
            advice += " .contiguous() leaves these strides as they are."
        return advice

    def _others(self, remedy: tuple[Ref, ...]) -> str:
        """Tensors that show the same fault by themselves, so that mending the first is not enough."""
        alone = (tried.variant.varied[0] for tried in self.fault.showing if len(tried.variant.varied) == 1)
        others = tuple(ref for ref in dict.fromkeys(alone) if ref not in remedy)
        if not others or self.blames_contiguous or self.verdict.status == "refuses":
            return ""
        return f" The layout of {_names(self.subject, others)} leads to the same fault."

    def finding(self) -> Finding:
        subject, fault, kind = self.subject, self.fault, self.verdict.status
        keys = [":".join(filter(None, (kind, self.name, "layout", t.symptom[1]))) for t in (self.shown, *fault.showing)]
        # A layout that spoils the output spoils the gradient too, though some variants show only the gradient.
        keys = sorted(dict.fromkeys(keys), key=lambda key: key.endswith(":gradient"))
        remedy = self._to_make_contiguous()
        severity = "note" if self.is_far_fetched else SEVERITIES.get(kind, "error")
        program = Script() if severity == "note" else script(subject, self.search.judge.runner, self.shown, fault.place)
        return Finding(
            kind=kind,
            severity=severity,
            key=keys[0],
            cause=cause("layouts", kind, fault.place, self.shown.symptom[1]),
            summary=self._summary() + cause_sentence(fault.place),
            advice=FAR_FETCHED if self.is_far_fetched else self._advice(remedy) + self._others(remedy),
            data={
                **row(self.search, self.shown),
                **place_data(fault.place),
                "as_given": self.is_as_given,
                "strides": {ref.label(subject): list(geometry.strides) for ref, geometry in self.variant.geometries},
                "make_contiguous": [ref.name(subject) for ref in remedy],
                "also": [difference.ref.label(subject) for difference in self.verdict.differences[1:]],
                "scale": self.first.scale if self.first else 0,
                "baseline_error": self.first and self.first.reference_error,
                "layouts": list(dict.fromkeys(tried.variant.layout for tried in fault.showing)),
                "variants": len(fault.showing),
                "keys": keys,
                **program.data(),
            },
            repro=repro(subject, self.shown, self.incoming),
            script=program.text,
        )


def _elsewhere(search: Search[Laid], fault: Fault[Laid], finding: Finding, known: set[Place]) -> Iterator[Finding]:
    """The same fault at other ops and lines, which the search has filed with the first or never got to see."""
    by_tensors = {tried.variant.varied: tried for tried in reversed(fault.showing)}
    widest, *others = sorted(by_tensors.values(), key=lambda tried: -len(tried.variant.varied))
    # One run shows every wrong op, but an exception only the first, so that needs each tensor by itself.
    is_of_values = widest.verdict.status in OF_VALUES
    for tried in [widest, *others][:MAX_FOLLOWED] if is_of_values else [*others[::-1], widest][:MAX_FOLLOWED]:
        for place in every_origin(search.judge.subject, search.judge.runner, tried.variant, tried.verdict):
            # Without float64, another op's difference may be a tie that rounding has broken the other way.
            is_sure = not is_of_values or tried.verdict.shows_in_float64 or place.site.op == finding.data.get("op")
            if place not in known and is_sure:
                known.add(place)
                condition = f"with {_names(search.judge.subject, tried.variant.varied)} {tried.variant.layout}"
                yield Finding(
                    kind=finding.kind,
                    severity=finding.severity,
                    key=finding.key,
                    cause=cause("layouts", finding.kind, place, tried.symptom[1]),
                    summary=f"The same kind of fault in another place, {condition}.{cause_sentence(place)}",
                    advice="Make that op's tensors contiguous, and check again.",
                    data={**row(search, tried), **place_data(place), "as_given": tried.variant.layout == AS_GIVEN},
                )


def findings(search: Search[Laid], examination: Examination) -> list[Finding]:
    """A fault in the call as given comes first."""
    refusals = [tried for tried in search.tried if tried.verdict.status == "refuses"]
    faults = [*search.faults, Fault(refusals, refusals[0])] if refusals else search.faults
    found = [_Report(search, fault, examination).finding() for fault in faults]
    if examination.is_gate:
        known = {fault.place for fault in faults if fault.place}
        with suppress(OutOfTime):
            for fault, finding in list(zip(faults, found, strict=True)):
                if fault.place and finding.severity != "note" and finding.kind != "hang":
                    found += _elsewhere(search, fault, finding, known)
    return sorted(found, key=lambda finding: (finding.severity != "error", not finding.data["as_given"]))
