"""What layouts cost: `slow_layout`, `format_lost` and `hidden_copy`."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kernelscope.call.call import Call
from kernelscope.call.operands import Operand
from kernelscope.call.subject import Subject
from kernelscope.checks.layouts.catalogue import AS_GIVEN, CONTIGUOUS, LAYOUTS
from kernelscope.engine.examination import Examination
from kernelscope.engine.placement import Geometry, contiguous
from kernelscope.measure.heap import settled_heap
from kernelscope.measure.race import Race, noting_one_thread, on_free_cores, on_one_thread, race
from kernelscope.measure.statistics import rounds_needed
from kernelscope.measure.strides import FORMATS
from kernelscope.measure.timing import Effort
from kernelscope.profile.changed_call import Bench, Change, Changed
from kernelscope.profile.layouts.alternatives import passed_tensors
from kernelscope.profile.op_profile import MIN_SHARE, Copies, copies_in
from kernelscope.quantities import format_bytes, format_seconds, format_speed, join_words
from kernelscope.results.finding import Finding, Severity, Untested
from kernelscope.results.result import Result
from kernelscope.worker.runner import OutOfTime

TIMED = ("channels_last", "unsqueezed", "transposed", "permuted", "stepped", "cropped")

# People choose these on purpose, so what happens to them is worth a note even if they were not passed.
CHOSEN = ("channels_last", "unsqueezed")

CONVERTED = "converted first"

# A layout is slow when it is shown to take this many times the fastest, and this much longer: less is dispatch.
SLOW = 1.5
SLOW_SECONDS = 20e-6

MIN_COPY_BYTES = 1024
MIN_SECONDS, SECONDS = 0.1, 1.0
RUNS = 60

REPRO = """\
import timeit, torch
from {call_module} import Call
from {subject_module} import Subject

def run(strides, fn, args, kwargs):
    for x in [{inputs}]:
        x.data = x.new_empty_strided(x.shape, strides).copy_(x.detach())
    call = lambda: fn(*args, **kwargs)
    {actions}

for strides in {strides}:  # on copies of the arguments, and with the model's state put back afterwards
    subject = Subject.of(Call(fn, args, kwargs))
    with subject.fresh({{each.path: each.values.clone() for each in subject.arguments}}) as fresh:
        run(strides, fresh.call.fn, fresh.call.args, fresh.call.kwargs)"""


def _main_inputs(subject: Subject) -> list[Operand]:
    """The first argument of the highest rank, and any others of its shape. Timing varies these."""
    arguments = [each for each in passed_tensors(subject) if each.role == "argument" and each.values.numel() > 1]
    arguments = [each for each in arguments if each.path not in subject.behavior.resized]
    shape = max((each.values.shape for each in arguments), key=len, default=None)
    return [each for each in arguments if each.values.shape == shape]


def _same_memory(shape: Sequence[int], a: Sequence[int], b: Sequence[int]) -> bool:
    """Whether the strides differ only in dimensions of size 1."""
    return all(size == 1 or one == other for size, one, other in zip(shape, a, b, strict=True))


def _converted(shape: Sequence[int], strides: tuple[int, ...], tensor: Tensor) -> Tensor:
    if tensor.shape != shape:
        return tensor
    if _same_memory(shape, tensor.stride(), strides):
        return tensor.as_strided(shape, strides)
    return tensor.new_empty_strided(shape, strides).copy_(tensor)


def race_of(subject: Subject, sets: Sequence[Changed], seconds: float, threads: int) -> Race:
    with settled_heap(), Bench(subject) as bench:
        effort = Effort(seconds, MIN_SECONDS, 2 * rounds_needed(len(sets)))
        return on_free_cores(partial(race, [bench.alternative(changed) for changed in sets], effort), threads)


class _Costs:
    def __init__(self, examination: Examination, main: list[Operand], faults: Sequence[Finding]) -> None:
        self.subject, self.runner, self.name = examination.subject, examination.runner, examination.name
        self.inputs, self.main, self.shape = main, main[0], main[0].values.shape
        self.faults, self.threads = faults, torch.get_num_threads()
        self.findings: list[Finding] = []
        self.untested: list[Untested] = []
        self.rows: list[dict[str, Any]] = []
        self.samples: list[dict[str, Any]] = []
        named = {CONTIGUOUS: contiguous(self.shape)}
        for layout in LAYOUTS:
            geometry = layout.geometry(self.shape)
            if layout.name in TIMED and geometry and geometry not in named.values():
                named[layout.name] = geometry
        own = {Geometry(operand.values.stride()) for operand in main}
        self.given = next((name for name, geometry in named.items() if own == {geometry}), AS_GIVEN)
        unsafe = self._layouts_with("crash", "hang")
        self.layouts = {self.given: Geometry(self.main.values.stride())}
        self.layouts |= {name: geometry for name, geometry in named.items() if name not in (self.given, *unsafe)}

    def _layouts_with(self, *kinds: str) -> set[str]:
        faults = (fault for fault in self.faults if fault.kind in kinds and not fault.data.get("batch_one"))
        return {layout for fault in faults for layout in fault.data.get("layouts", ())}

    def _change(self, name: str) -> Change:
        geometries = tuple((operand.path, self.layouts[name]) for operand in self.inputs)
        return Change(name, geometries=() if name == self.given else geometries)

    def measure(self) -> None:
        run, path = partial(self.runner.run, runs=4, confirm=False), self.main.path
        changed = {name: Changed((self._change(name),)) for name in self.layouts}
        outcomes = {name: run(partial(copies_in, self.subject, each, path)) for name, each in changed.items()}
        traces = {name: outcome.value for name, outcome in outcomes.items() if outcome.value}
        if failed := [name for name in outcomes if name not in traces]:
            self.untested.append(Untested(f"timing of {join_words(failed)}", outcomes[failed[0]].message))
        self.layouts = {name: self.layouts[name] for name in traces}
        if len(traces) > 1:
            self._copies(traces)
            self._times(traces)
            self._formats(traces)

    def _time(self, names: Collection[str], convert: tuple[str, str] | None = None) -> Race | None:
        """`convert` adds one layout's input, converted to another inside the timed region."""
        seconds = SECONDS + RUNS * len(names) * self.runner.run_seconds
        seconds = min(seconds, max(SECONDS, self.runner.allowance.left / 4))
        changes = [self._change(name) for name in names]
        if convert:
            inputs = partial(_converted, self.shape, self.layouts[convert[1]].strides)
            changes.append(replace(self._change(convert[0]), name=CONVERTED, inputs=inputs))
        probe = partial(race_of, self.subject, [Changed((change,)) for change in changes], seconds, self.threads)
        outcome = self.runner.run(probe, runs=10 * len(names), seconds=3 * seconds, confirm=False)
        if not outcome.value:
            self.untested.append(Untested("timing", f"the run failed: {outcome.message}"))
            return None
        if outcome.value.threads != self.threads:
            self.untested.append(on_one_thread(self.threads))
            self.threads = outcome.value.threads
        attempt = self.samples[-1]["attempt"] + 1 if self.samples else 1
        self.samples += outcome.value.saved(attempt=attempt, threads=self.threads)
        return outcome.value

    def _fastest(self, timed: Race) -> str:
        """A layout that gives wrong values is timed, but never called the fastest."""
        unusable = {*self._layouts_with("wrong", "overrun"), "stepped", "cropped"} - {self.given}
        usable = [name for name in self.layouts if name not in unusable] or list(self.layouts)
        if self.given in usable and self.layouts[self.given].expanded_dims(self.shape) and len(usable) > 1:
            usable.remove(self.given)  # it holds less data, so no other layout can be asked to match it
        return min(usable, key=lambda name: timed.ratio(name, usable[0]).ratio)

    def _times(self, traces: Mapping[str, Copies]) -> None:
        if not (timed := self._time(self.layouts)):
            return
        fastest = self._fastest(timed)
        ratios = {name: timed.ratio(name, fastest, len(self.layouts) - 1) for name in self.layouts}
        self.rows = [
            {
                "check": "timing",
                "layout": name,
                "given": name == self.given,
                **timed.figures(name, fastest, len(self.layouts) - 1),
                "copied_bytes": traces[name].bytes.total(),
                "format_lost": bool(traces[name].format_lost_in),
            }
            for name in ratios
        ]
        least = timed.samples[fastest].typical_seconds
        suspects = [n for n, ratio in ratios.items() if ratio.ratio > SLOW and (ratio.ratio - 1) * least > SLOW_SECONDS]
        if suspects:
            self._confirm(suspects, fastest)

    def _confirm(self, suspects: list[str], fastest: str) -> None:
        converted = self.given if self.given in suspects else suspects[0]
        if not (again := self._time([fastest, *suspects], (converted, fastest))):
            return
        ratios = {name: again.ratio(name, fastest, len(suspects) + 1) for name in suspects}
        for row in self.rows:  # the table shows what the findings quote
            if row["layout"] in again.samples:
                row |= again.figures(row["layout"], fastest, len(suspects) + 1)
            row["seconds"] = row["ratio"] * again.samples[fastest].typical_seconds
        slow = [name for name in suspects if ratios[name].low > SLOW]
        if unclear := [name for name in suspects if name not in slow and ratios[name].ratio > SLOW]:
            self.untested.append(Untested(f"timing of {join_words(unclear)}", "it looks slow, but not beyond doubt."))
        for names in ([n for n in slow if n == self.given], [n for n in slow if n != self.given]):
            if names:
                self.findings.append(self._slow(names, fastest, again, converted))

    def _slow(self, names: list[str], fastest: str, timed: Race, converted: str) -> Finding:
        name, passed, comparisons = names[0], names[0] == self.given, len(timed.samples) - 1
        ratios = {other: timed.ratio(other, fastest, comparisons) for other in names}
        data = {"layout": name, "fastest": fastest, "threads": self.threads, **asdict(ratios[name])}
        data["ratios"] = {other: ratio.ratio for other, ratio in ratios.items()}
        advice = f"Have {self.main.name} arrive {fastest}."
        if name == converted:
            conversion = timed.ratio(CONVERTED, name, comparisons)
            data |= {"converting_pays": conversion.verdict == "faster", "converted": asdict(conversion)}
            outcome = {"faster": "pays", "inconclusive": "may or may not pay"}.get(conversion.verdict, "does not pay")
            line = self._line(name, fastest)
            advice += f" Converting just before the call {outcome}, being {conversion.against()}: {line}."
        as_passed = ", as you passed it" if passed and name != AS_GIVEN else ""
        summary = (
            f"With {self.main.name} {name}{as_passed}, {self.name} is {ratios[name].against(f'with it {fastest}')}, "
            f"which takes {format_seconds(timed.samples[fastest].typical_seconds)}"
        )
        others = join_words([f"{other} is {format_speed(ratios[other].ratio)}" for other in names[1:]])
        return Finding(
            kind="slow_layout",
            severity="warning" if passed else "note",
            key=f"slow_layout:{self.name}:{'given' if passed else 'others'}",
            summary=f"{summary}; {others}." if others else f"{summary}.",
            advice=advice,
            data=data,
            repro=self._repro([name, fastest], "print(strides, min(timeit.repeat(call, number=1, repeat=20)), 's')"),
        )

    def _line(self, source: str, target: str) -> str:
        x, strides = self.main.name, self.layouts[target].strides
        if _same_memory(self.shape, self.layouts[source].strides, strides):
            return f"{x}.as_strided({x}.shape, {strides})"
        if target in (CONTIGUOUS, "channels_last"):
            name = "contiguous_format" if target == CONTIGUOUS else FORMATS[len(self.shape)]
            return f"{x}.clone(memory_format=torch.{name})"
        return f"{x}.new_empty_strided({x}.shape, {strides}).copy_({x})"

    def _repro(self, names: list[str], *actions: str) -> str:
        return REPRO.format(
            call_module=Call.__module__,
            subject_module=Subject.__module__,
            inputs=", ".join(operand.path for operand in self.inputs),
            actions="\n    ".join(actions),
            strides=[self.layouts[name].strides for name in names],
        )

    def _watched(self) -> list[str]:
        return [name for name in self.layouts if name == self.given or name in CHOSEN]

    def _formats(self, traces: Mapping[str, Copies]) -> None:
        if not (losing := [name for name in self._watched() if traces[name].format_lost_in]):
            return
        name, output = losing[0], traces[losing[0]].format_lost_in
        advice = "If later ops are faster in channels_last, convert the output back or find an op that keeps it."
        if "channels_last" in traces and "channels_last" not in losing:
            advice = "True channels_last strides keep the format, and ks.repair_strides(x) gives them with no copy."
        costs_time = any(row["given"] and row["verdict"] == "slower" for row in self.rows)
        self.findings.append(
            Finding(
                kind="format_lost",
                severity="warning" if name == self.given and costs_time else "note",
                key=f"format_lost:{self.name}",
                summary=f"With {self.main.name} {name}, the {output} of {self.name} is contiguous, not channels-last.",
                advice=advice,
                data={"layout": name, "layouts": losing, "output": output},
                repro=self._repro([name], f"output = call(); print(strides, 'in,', {output}.stride(), 'out')"),
            )
        )

    def _copies(self, traces: Mapping[str, Copies]) -> None:
        """Copies that happen in every layout are no layout's fault."""
        leanest = min(traces, key=lambda name: traces[name].bytes.total())
        extra = {name: traces[name].bytes.total() - traces[leanest].bytes.total() for name in self._watched()}
        shares = {name: traces[name].share * size / traces[name].bytes.total() for name, size in extra.items() if size}
        if not (copying := [name for name in shares if extra[name] >= MIN_COPY_BYTES and shares[name] >= MIN_SHARE]):
            return
        name = copying[0]
        ops = dict((traces[name].bytes - traces[leanest].bytes).most_common())
        severity: Severity = "warning" if name == self.given else "note"
        self.findings.append(
            Finding(
                kind="hidden_copy",
                severity=severity,
                key=f"hidden_copy:{self.name}",
                summary=f"With {self.main.name} {name}, {self.name} copies {format_bytes(extra[name])} more than with "
                f"it {leanest}, inside {join_words(list(ops)[:3])}. That takes {shares[name]:.0%} of the time.",
                advice="Keep the op's tensors, weights included, in one layout that the op reads without copying.",
                data={"layout": name, "layouts": copying, "bytes": extra[name], "ops": ops, "share": shares[name]},
                repro=self._repro(
                    [name, leanest],
                    "with torch.profiler.profile(record_shapes=True) as p: call()",
                    "print(strides, [e.input_shapes[0] for e in p.events() if e.name == 'aten::copy_'])",
                ),
            )
        )


def with_costs(examination: Examination, checked: Result) -> Result:
    """The result of the check of layouts, with what they cost added to it."""
    if not checked.rows:
        return checked
    if not (main := _main_inputs(examination.subject)):
        return replace(checked, untested=[*checked.untested, Untested("timing", "no argument has a layout to vary.")])
    costs = _Costs(examination.for_timing(), main, checked.findings)
    try:
        costs.measure()
    except OutOfTime:
        costs.untested.append(Untested("timing", examination.runner.allowance.shortfall()))
    result = replace(
        checked,
        findings=checked.findings + costs.findings,
        untested=checked.untested + costs.untested,
        rows=checked.rows + costs.rows,
        samples=costs.samples,
    )
    return noting_one_thread(result)
