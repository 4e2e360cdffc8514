"""`trace_model`: where a model's strides turn ambiguous, where it loses the format, and what it copies unasked."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Any

from torch import Tensor

from kernelscope.call.call import as_call, name_of
from kernelscope.call.sites import Site
from kernelscope.call.subject import Subject
from kernelscope.engine import failures
from kernelscope.engine.examination import Examination, allowance_of, examine_working_call
from kernelscope.engine.findings import cause, cause_sentence, place_data, sentence
from kernelscope.engine.observe import Options, forms
from kernelscope.engine.verdict import of_failed_run, wording
from kernelscope.grouping import grouped
from kernelscope.measure.strides import FORMATS, is_ambiguous, is_interleaved
from kernelscope.measure.timing import sample
from kernelscope.profile.changed_call import AS_GIVEN, Bench, Change, Changed, Convert
from kernelscope.profile.layouts import alternatives
from kernelscope.profile.op_profile import MIN_SHARE, Copy, Op, is_compiled, record, watched
from kernelscope.quantities import format_bytes, format_seconds, join_words, plural
from kernelscope.results import ledger
from kernelscope.results.finding import Finding, Untested
from kernelscope.results.ledger import When
from kernelscope.results.result import Result
from kernelscope.worker.runner import OutOfTime

# Fewer bytes than this are copied in the time that an op takes to dispatch.
MIN_COPY_BYTES = 4096

# A copy is a layout's fault only if the model does without it in one of these.
REFERENCES: dict[str, Convert] = {"contiguous": Tensor.contiguous, "channels_last": alternatives.channels_last}


@dataclass(frozen=True)
class Trace:
    ops: list[Op] = field(default_factory=list)
    call_seconds: float = 0  # unwatched
    compiled: bool = False
    has_images: bool = False
    tensor_ops: int = 0  # with the views, which are not listed

    @property
    def seconds(self) -> float:
        return sum(op.seconds for op in self.ops)

    def share(self, is_meant: Callable[[Op], object]) -> float:
        return sum(op.seconds for op in self.ops if is_meant(op)) / self.seconds if self.seconds else 0

    @property
    def shares(self) -> dict[str, float]:
        """Of the time, by the kind of op, the costliest first."""
        seconds = Counter[str]()
        for op in self.ops:
            seconds[op.site.op] += op.seconds  # type: ignore[assignment]
        return {name: total / self.seconds for name, total in seconds.most_common()}

    @property
    def is_one_op(self) -> bool:
        return self.tensor_ops == 1


def trace_model(
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    max_seconds: float | None = None,
    name: str | None = None,
) -> Result:
    """Run a model, and list where ambiguous strides arise, where the format is lost, and every hidden copy.

    Findings: `format_lost` and `hidden_copy`. A row's `event` is one of those, `op` or `ambiguous_strides`. It has
    `op`, `module`, `source`, `library`, `bytes` and `share` of the time, and a copy has `inside`, `weight` and
    `avoidable`.

    >>> import torch
    >>> image = torch.rand(128, 128, 8).permute(2, 0, 1)[None]
    >>> [finding.kind for finding in trace_model(torch.nn.Upsample(256, mode="bilinear"), (image,)).findings]
    ['format_lost', 'hidden_copy']
    """
    call, name, allowance = as_call(fn, args, kwargs), name or name_of(fn), allowance_of(max_seconds)
    return examine_working_call(
        call, name, allowance, lambda each: traced(each)[0], investigation="trace_model", by_name=True
    )


def _as_given(subject: Subject) -> Trace:
    with Bench(subject) as bench:
        seconds = min(sample(bench.alternative(AS_GIVEN), 1)[0] for _ in range(2))
    if is_compiled(subject):
        return Trace([], seconds, compiled=True)
    every = record(subject)
    ops = [op for op in every if op.computes or op.makes_ambiguous or op.copies]
    has_images = any(operand.values.ndim in FORMATS for operand in subject.with_role("argument", "parameter"))
    return Trace(
        ops,
        seconds,
        has_images=has_images or any(op.makes_ambiguous for op in ops),
        tensor_ops=sum(op.output_bytes > 0 or op.computes for op in every),
    )


def _raises_in(examination: Examination, changed: Changed) -> Finding | None:
    """An exception in another layout is a fault, and has the key and the cause that the check of layouts gives it."""
    subject, runner, options = examination.subject, examination.runner, Options(backward=False)
    seen = runner.run(partial(forms, subject, changed, options)).value
    if not seen or not seen.error or not (verdict := of_failed_run(seen)):
        return None
    place = failures.where_it_ends(subject, runner, changed, verdict, options)
    condition = f"with its inputs and weights {changed.name}"
    return Finding(
        kind="raises",
        severity=ledger.severity("raises", When.ORDINARY, examination.by_name) or "warning",
        key=f"raises:{examination.name}:layout:{wording(seen.error)}",
        cause=cause("layouts", "raises", place, wording(seen.error)),
        summary=sentence(f"{examination.name} raises {condition}: {seen.error}") + cause_sentence(place),
        advice="Keep the layouts that you passed. ks.check_layouts finds the tensors at fault, and gives a repro.",
        data={"layout": changed.name, "layouts": [changed.name], **place_data(place)},
    )


def traced(examination: Examination) -> tuple[Result, Trace]:
    examination = examination.for_timing()
    subject, runner = examination.subject, examination.runner
    given, reason = Trace(call_seconds=runner.run_seconds), runner.allowance.shortfall()
    with suppress(OutOfTime):
        outcome = watched(runner, _as_given, subject)
        given, reason = outcome.value or given, f"the run failed: {outcome.message}"
        if outcome.value:
            reason = "torch.compile has replaced them. Give the uncompiled model." if given.compiled else "it has none."
    if not given.ops:
        untested = [Untested("its ops", reason)]
        return examination.result("trace_model", "Nothing was traced.", decided=False, untested=untested), given
    references, faults, untested = {}, [], []
    layouts = ("contiguous", "channels_last") if given.has_images else ("contiguous",)
    laid_out = [one for one in subject.with_role("argument", "parameter") if one.path not in subject.behavior.resized]
    for layout in layouts if _copied(given.ops) else ():
        changed = Changed((Change(layout, geometries=alternatives.converted(laid_out, REFERENCES[layout])),))
        try:
            other = watched(runner, record, subject, changed)
            if other.value is not None:
                references[layout] = _copied(other.value)
            elif fault := _raises_in(examination, changed):
                faults.append(fault)
            else:
                untested.append(Untested(f"whether {layout} avoids the copies", f"that run failed: {other.message}"))
        except OutOfTime:
            untested.append(Untested(f"whether {layout} avoids the copies", runner.allowance.shortfall()))
    if unseen := sum(op.seconds for op in given.ops if not op.signature):
        reason = "TorchScript or an extension calls them, so only their copies and time can be seen."
        untested.append(Untested(f"formats and places of ops that take {unseen / given.seconds:.0%}", reason))
    report = _Report(subject, examination.name, given, references)
    result = examination.result(
        "trace_model",
        report.summary(),
        decided=True,
        findings=faults + report.costs(),
        untested=untested,
        details={"seconds": given.seconds, "ops": len(given.ops), "shares": given.shares},
        rows=report.rows(),
    )
    return result, given


def _copied(ops: Sequence[Op]) -> Counter[tuple[Site, bool]]:
    """Bytes by the place of the op, and by whether they are a weight's."""
    copied: Counter[tuple[Site, bool]] = Counter()
    for op in ops:
        for copy in op.copies:
            copied[op.site, bool(copy.weight)] += copy.bytes
    return copied


def places(sites: Sequence[Site]) -> str:
    names = list(dict.fromkeys(map(str, sites)))
    return f"{names[0]} and {plural(len(names) - 1, 'more place')}" if len(names) > 1 else "".join(names)


class _Report:
    def __init__(self, subject: Subject, name: str, given: Trace, references: Mapping[str, Counter[Any]]) -> None:
        self.name, self.given = name, given
        self.ambiguous = [operand for operand in subject.arguments if is_ambiguous(operand.values)]
        self.origins = [op for op in given.ops if op.makes_ambiguous]
        tensors = (operand.values for operand in subject.operands.values())
        self.chose_format = any(is_interleaved(tensor) and not tensor.is_contiguous() for tensor in tensors)
        copied = _copied(given.ops)
        self.leanest = min(references, key=lambda layout: references[layout].total(), default=None)
        # A layout that only moves the copies elsewhere avoids nothing.
        leaner = self.leanest and references[self.leanest].total() < copied.total()
        self.avoidable = copied - references[self.leanest] if self.leanest and leaner else Counter()
        self.copies = [(op, copy) for op in given.ops for copy in op.copies]

    def _is_avoidable(self, op: Op, copy: Copy) -> bool:
        return self.avoidable[op.site, bool(copy.weight)] > 0

    def _row(self, event: str, site: Site, size: int, seconds: float | None, **more: Any) -> dict[str, Any]:
        share = None if seconds is None else seconds / self.given.seconds
        return {"event": event, **asdict(site), "bytes": size, "share": share, **more}

    def rows(self) -> list[dict[str, Any]]:
        rows = [self._row("ambiguous_strides", Site(each.label), each.values.nbytes, None) for each in self.ambiguous]
        for op in self.given.ops:
            for event, happened in (("ambiguous_strides", op.makes_ambiguous), ("format_lost", op.loses_format)):
                if happened:
                    rows.append(self._row(event, op.site, op.output_bytes, op.seconds))
            for copy in op.copies:
                more = {"inside": copy.inside, "weight": copy.weight, "avoidable": self._is_avoidable(op, copy)}
                rows.append(self._row("hidden_copy", op.site, copy.bytes, copy.seconds, **more))
        # The ops themselves, so that a model with nothing to report still shows where its time goes.
        by_site = grouped((op.site, op) for op in sorted(self.given.ops, key=lambda op: -op.seconds))
        return rows + [
            self._row("op", site, sum(op.output_bytes for op in ops), sum(op.seconds for op in ops))
            for site, ops in by_site.items()
        ]

    def _origin(self) -> str:
        return join_words([operand.name for operand in self.ambiguous] or [places([op.site for op in self.origins])])

    def summary(self) -> str:
        clauses = [f"ambiguous strides come from {self._origin()}"] if self.ambiguous or self.origins else []
        lost = [op.site for op in self.given.ops if op.loses_format]
        clauses.append(f"the format is lost at {places(lost)}" if lost else "no op loses a channels-last format")
        avoidable = sum(self._is_avoidable(*pair) for pair in self.copies)
        size = format_bytes(sum(copy.bytes for _, copy in self.copies))
        clauses.append(
            f"hidden copies: {len(self.copies):,} ({size}), of which another layout avoids {avoidable or 'none'}"
            if self.copies
            else "there are no hidden copies"
        )
        return f"In {plural(len(self.given.ops), 'op')} of {format_seconds(self.given.seconds)}, {'; '.join(clauses)}."

    def costs(self) -> list[Finding]:
        """On a GPU a copy's share of the time is not known, and its size must do."""
        found = self._lost_formats() + self._hidden_copies()
        return [finding for finding in found if finding.data["share"] is None or finding.data["share"] >= MIN_SHARE]

    def _lost_formats(self) -> list[Finding]:
        # A model may make a channels-last view on purpose, and as purposely convert it.
        losing = (op for op in self.given.ops if op.loses_format and (self.chose_format or op.ambiguous_input))
        return [self._lost(op_name, ops) for op_name, ops in grouped((op.site.op, op) for op in losing).items()]

    def _lost(self, op_name: str, ops: Sequence[Op]) -> Finding:
        ambiguous = ops[0].ambiguous_input
        why = f", because the strides that come from {self._origin()} are ambiguous" if ambiguous else ""
        advice = "ks.repair_strides(x) keeps the format, with no copy." if ambiguous else "Convert its output back."
        return Finding(
            kind="format_lost",
            severity="warning",
            key=f"format_lost:{self.name}:{op_name}",
            summary=f"Channels-last input comes out contiguous at {places([op.site for op in ops])}{why}.",
            advice=f"{advice} That pays only if later ops are faster in channels-last: "
            "ks.speed_up times that end to end.",
            data={
                **self._row("format_lost", ops[0].site, ops[0].output_bytes, sum(op.seconds for op in ops)),
                "count": len(ops),
                "ambiguous": ambiguous,
            },
        )

    def _hidden_copies(self) -> list[Finding]:
        avoidable = (pair for pair in self.copies if self._is_avoidable(*pair))
        causes = grouped(((op.site.op, bool(copy.weight)), (op, copy)) for op, copy in avoidable)
        findings = [self._copy(op_name, of_weights, pairs) for (op_name, of_weights), pairs in causes.items()]
        return [finding for finding in findings if finding.data["bytes"] >= MIN_COPY_BYTES]

    def _copy(self, op_name: str, of_weights: bool, pairs: Sequence[tuple[Op, Copy]]) -> Finding:
        sites = list(dict.fromkeys(op.site for op, _ in pairs))
        size = sum(self.avoidable[site, of_weights] for site in sites)
        timed = [copy.seconds for _, copy in pairs if copy.seconds is not None]
        data = self._row("hidden_copy", sites[0], size, sum(timed) if timed else None)
        share = f", {data['share']:.1%} of the time" if timed else ""
        what = plural(len(pairs), "weight" if of_weights else "tensor")
        return Finding(
            kind="hidden_copy",
            severity="warning",
            key=f"hidden_copy:{self.name}:{op_name}:{'weights' if of_weights else 'data'}",
            summary=f"Each call copies {what} ({format_bytes(size)}{share}) inside {places(sites)}.",
            advice=f"With the inputs and weights all {self.leanest}, those bytes are not copied.",
            data={**data, "count": len(pairs), "weights": [copy.weight for _, copy in pairs if copy.weight]},
            repro="""\
import torch
with torch.profiler.profile(record_shapes=True) as profile:
    fn(*args, **kwargs)
copies = [event for event in profile.events() if event.name == "aten::copy_" and event.cpu_parent]
print([(event.cpu_parent.name, event.input_shapes[0]) for event in copies])""",
        )
