"""`trace_model`: where a model's strides turn ambiguous, where it loses the format, and what it copies unasked."""

import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

from kernelscope.errors import KernelscopeError
from kernelscope.measure import machine
from kernelscope.measure.cases import Call
from kernelscope.measure.isolation import Outcome, isolate
from kernelscope.measure.operands import as_call, find_slots, name_of
from kernelscope.measure.progress import progress_bar
from kernelscope.measure.strides import FORMATS, is_interleaved
from kernelscope.measure.timing import Alternative, sample
from kernelscope.probes.model import changes
from kernelscope.probes.model.recording import Copy, Op, is_compiled, record
from kernelscope.probes.model.watching import Model, Site
from kernelscope.quantities import format_bytes, format_seconds, join_words, parse_seconds, plural
from kernelscope.results.finding import Finding, Untested
from kernelscope.results.result import Result

DEFAULT_MAX_SECONDS = 120

# Fewer bytes than this are copied in the time that an op takes to dispatch.
MIN_COPY_BYTES = 4096

PATIENCE_SECONDS = 10
PATIENT_RUNS = 100

# A copy is a layout's fault only if the model does without it in one of these.
REFERENCES = {"contiguous": changes.contiguous, "channels_last": changes.channels_last}


@dataclass(frozen=True)
class Recording:
    ops: list[Op]
    call_seconds: float = 0  # unwatched
    first_seconds: float = 0
    compiled: bool = False
    has_images: bool = False
    tensor_ops: int = 0  # with the views, which are not listed
    unvaried: bool = False  # it runs a module that check_layouts cannot reach

    @property
    def seconds(self) -> float:
        return sum(op.seconds for op in self.ops)

    @property
    def is_one_op(self) -> bool:
        return self.tensor_ops == 1

    @property
    def patience(self) -> float:
        """How long a probe may take over a few runs of the model."""
        return PATIENCE_SECONDS + PATIENT_RUNS * self.call_seconds + 2 * self.first_seconds


def trace_model(
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    max_seconds: float | None = None,
    name: str | None = None,
) -> Result:
    """Run a model, and list where ambiguous strides arise, where the format is lost, and every hidden copy.

    Each row has the module's path, the source line, the bytes and the share of the time.

    >>> import torch
    >>> image = torch.rand(32, 32, 8).permute(2, 0, 1)[None]
    >>> [finding.kind for finding in trace_model(torch.nn.Upsample(64, mode="bilinear"), (image,)).findings]
    ['format_lost', 'hidden_copy']
    """
    seconds = parse_seconds(DEFAULT_MAX_SECONDS if max_seconds is None else max_seconds, "max_seconds")
    name = name or name_of(fn)
    with progress_bar(f"trace of {name}"):
        result, outcome = traced(as_call(fn, args, kwargs), name, seconds)
    if outcome.status == "raised":
        raise KernelscopeError(f"{name} fails on its own arguments. {outcome.message}")
    return result


def _as_given(call: Call) -> Recording:
    start = time.perf_counter()
    model = Model(call)
    compiled = is_compiled(model)
    first_seconds = time.perf_counter() - start
    seconds = sample(Alternative("", model.fresh()), 1)[0]
    if compiled:
        return Recording([], seconds, first_seconds, compiled=True)
    every, weights = record(model), [weight.parameter for weight in model.weights()]
    ops = [op for op in every if op.computes or op.makes_ambiguous or op.copies]
    reachable = {id(slot.holder) for slot in find_slots(call)}
    images = any(tensor.ndim in FORMATS for tensor in (*call.tensors(), *weights))
    unvaried = any(id(weight) not in reachable for weight in weights)
    images |= any(op.makes_ambiguous for op in ops)
    return Recording(
        ops,
        seconds,
        first_seconds,
        has_images=images,
        tensor_ops=sum(op.output_bytes > 0 or op.computes for op in every),
        unvaried=unvaried,
    )


def _in_layout(call: Call, layout: str) -> list[Op]:
    return record(Model(call), REFERENCES[layout])


def traced(call: Call, name: str, max_seconds: float) -> tuple[Result, Outcome[Recording]]:
    outcome = isolate(partial(_as_given, call), timeout=max_seconds)
    build = partial(Result, investigation="trace_model", subject=name, machine=machine.facts())
    if not (given := outcome.value) or not given.ops:
        reason = f"the call {outcome.message}."
        if given:
            reason = "torch.compile has replaced them. Give the uncompiled model." if given.compiled else "it has none."
        return build(summary="Nothing was traced.", decided=False, untested=[Untested("its ops", reason)]), outcome
    references, untested = {}, []
    for layout in ("contiguous", "channels_last")[: 1 + given.has_images] if _copied(given.ops) else ():
        other = isolate(partial(_in_layout, call, layout), timeout=max_seconds)
        if other.value is None:
            untested.append(Untested(f"whether {layout} avoids the copies", f"that run failed: {other.message}"))
        else:
            references[layout] = _copied(other.value)
    if unseen := sum(op.seconds for op in given.ops if not op.signature):
        reason = "TorchScript or an extension calls them, so only their copies and time can be seen."
        untested.append(Untested(f"formats and places of ops that take {unseen / given.seconds:.0%}", reason))
    report = _Report(call, name, given, references)
    result = build(
        summary=report.summary(),
        decided=True,
        findings=report.lost_formats() + report.hidden_copies(),
        untested=untested,
        details={"seconds": given.seconds, "ops": len(given.ops), "shares": report.shares()},
        rows=report.rows(),
    )
    return result, outcome


def _copied(ops: Sequence[Op]) -> Counter[tuple[Site, bool]]:
    """Bytes by the place of the op, and by whether they are a weight's."""
    copied: Counter[tuple[Site, bool]] = Counter()
    for op in ops:
        for copy in op.copies:
            copied[op.site, bool(copy.weight)] += copy.bytes
    return copied


def places(sites: Sequence[Site]) -> str:
    names = list(dict.fromkeys(map(str, sites)))
    return join_words(names[:1] + [plural(len(names) - 1, "more place")] * (len(names) > 1))


class _Report:
    def __init__(self, call: Call, name: str, given: Recording, references: Mapping[str, Counter[Any]]) -> None:
        self.name, self.given = name, given
        arguments = [slot for slot in find_slots(call) if not slot.in_module]
        self.ambiguous = [slot for slot in arguments if changes.is_ambiguous(slot.values)]
        self.origins = [op for op in given.ops if op.makes_ambiguous]
        self.chose_format = any(is_interleaved(s.values) and not s.values.is_contiguous() for s in find_slots(call))
        copied = _copied(given.ops)
        self.leanest = min(references, key=lambda layout: references[layout].total(), default=None)
        # A layout that only moves the copies elsewhere avoids nothing.
        leaner = self.leanest and references[self.leanest].total() < copied.total()
        self.avoidable = copied - references[self.leanest] if self.leanest and leaner else Counter()
        self.copies = [(op, copy) for op in given.ops for copy in op.copies]

    def _is_avoidable(self, op: Op, copy: Copy) -> bool:
        return self.avoidable[op.site, bool(copy.weight)] > 0

    def shares(self) -> dict[str, float]:
        shares: dict[str, float] = {}
        for op in self.given.ops:
            shares[op.site.op] = shares.get(op.site.op, 0) + op.seconds / self.given.seconds
        return dict(sorted(shares.items(), key=lambda item: -item[1]))

    def _row(self, event: str, site: Site, size: int, seconds: float | None, **more: Any) -> dict[str, Any]:
        share = None if seconds is None else seconds / self.given.seconds
        return {"event": event, **asdict(site), "bytes": size, "share": share, **more}

    def rows(self) -> list[dict[str, Any]]:
        rows = [self._row("ambiguous_strides", Site(slot.name), slot.values.nbytes, None) for slot in self.ambiguous]
        for op in self.given.ops:
            for event, happened in (("ambiguous_strides", op.makes_ambiguous), ("format_lost", op.loses_format)):
                if happened:
                    rows.append(self._row(event, op.site, op.output_bytes, op.seconds))
            for copy in op.copies:
                more = {"inside": copy.inside, "weight": copy.weight, "avoidable": self._is_avoidable(op, copy)}
                rows.append(self._row("hidden_copy", op.site, copy.bytes, copy.seconds, **more))
        # The ops themselves, so that a model with nothing to report still shows where its time goes.
        by_site: dict[Site, list[Op]] = {}
        for op in sorted(self.given.ops, key=lambda op: -op.seconds):
            by_site.setdefault(op.site, []).append(op)
        return rows + [
            self._row("op", site, sum(op.output_bytes for op in ops), sum(op.seconds for op in ops))
            for site, ops in by_site.items()
        ]

    def _origin(self) -> str:
        return join_words([slot.name for slot in self.ambiguous] or [places([op.site for op in self.origins])])

    def summary(self) -> str:
        clauses = [f"ambiguous strides come from {self._origin()}"] if self.ambiguous or self.origins else []
        lost = [op.site for op in self.given.ops if op.loses_format]
        clauses.append(f"the format is lost at {places(lost)}" if lost else "no op loses a channels-last format")
        avoidable = sum(self._is_avoidable(*pair) for pair in self.copies)
        size = format_bytes(sum(copy.bytes for _, copy in self.copies))
        clauses.append(
            f"hidden copies number {len(self.copies):,} ({size}), of which another layout avoids {avoidable or 'none'}"
            if self.copies
            else "no copy is hidden"
        )
        return f"In {plural(len(self.given.ops), 'op')} of {format_seconds(self.given.seconds)}, {'; '.join(clauses)}."

    def lost_formats(self) -> list[Finding]:
        causes: dict[str, list[Op]] = {}
        for op in self.given.ops:
            # A model may make a channels-last view on purpose, and as purposely convert it.
            if op.loses_format and (self.chose_format or op.ambiguous_input):
                causes.setdefault(op.site.op, []).append(op)
        return [self._lost(op_name, ops) for op_name, ops in causes.items()]

    def _lost(self, op_name: str, ops: Sequence[Op]) -> Finding:
        ambiguous = ops[0].ambiguous_input
        cause = f", because the strides that come from {self._origin()} are ambiguous" * ambiguous
        advice = "ks.repair_strides(x) keeps the format, with no copy." if ambiguous else "Convert its output back."
        return Finding(
            kind="format_lost",
            severity="warning",
            key=f"format_lost:{self.name}:{op_name}",
            summary=f"Channels-last input comes out contiguous at {places([op.site for op in ops])}{cause}.",
            advice=f"{advice} That pays only if the ops after it are faster so: ks.investigate times it end to end.",
            data={
                **self._row("format_lost", ops[0].site, ops[0].output_bytes, sum(op.seconds for op in ops)),
                "count": len(ops),
                "ambiguous": ambiguous,
            },
        )

    def hidden_copies(self) -> list[Finding]:
        causes: dict[tuple[str, bool], list[tuple[Op, Copy]]] = {}
        for op, copy in self.copies:
            if self._is_avoidable(op, copy):
                causes.setdefault((op.site.op, bool(copy.weight)), []).append((op, copy))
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
