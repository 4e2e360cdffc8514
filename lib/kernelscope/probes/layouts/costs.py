"""Findings on what layouts cost: `slow_layout`, `format_lost` and `hidden_copy`."""

from collections.abc import Collection
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Any

import torch

from kernelscope.measure.operands import Slot
from kernelscope.measure.statistics import UNITY, Ratio, paired_ratio
from kernelscope.measure.strides import FORMATS
from kernelscope.measure.threadpool import NO_SCALING, control_speedup, scales
from kernelscope.measure.timing import Samples
from kernelscope.probes.layouts import speed
from kernelscope.probes.layouts.catalogue import LAYOUTS, Geometry, contiguous, is_expanded
from kernelscope.probes.layouts.repro import FRESH
from kernelscope.probes.layouts.search import Search
from kernelscope.probes.layouts.trial import Subject
from kernelscope.probes.layouts.variants import AS_GIVEN, CONTIGUOUS
from kernelscope.quantities import format_bytes, format_seconds, join_words
from kernelscope.results.finding import Finding, Untested

TIMED = ("channels_last", "unsqueezed", "transposed", "permuted", "stepped", "cropped")

# People choose these on purpose, so what happens to them is worth a warning even if they were not passed.
CHOSEN = ("channels_last", "unsqueezed")

# A layout is slow when it is shown to take this many times the fastest, and this much longer: less is dispatch.
SLOW = 1.5
SLOW_SECONDS = 20e-6

MIN_COPY_BYTES = 1024
SECONDS = 1.0
RUNS = 60


@dataclass
class Costs:
    search: Search
    subject: Subject
    name: str
    findings: list[Finding] = field(default_factory=list)
    untested: list[Untested] = field(default_factory=list)
    rows: list[dict[str, Any]] = field(default_factory=list)
    samples: list[dict[str, Any]] = field(default_factory=list)
    layouts: dict[str, Geometry | None] = field(default_factory=dict)
    given: str = AS_GIVEN
    threads: int = field(default_factory=torch.get_num_threads)
    main: Slot = field(init=False)

    def measure(self, unsafe: Collection[str]) -> None:
        """`unsafe` layouts crash or hang. One that gives wrong values is timed, but never called the fastest."""
        if not (main := speed.main_inputs(self.subject)):
            self.untested.append(Untested("timing", "no argument has a layout to vary."))
            return
        self.main, shape = main[0], main[0].values.shape
        named = {CONTIGUOUS: contiguous(shape)} | {
            lay.name: lay.geometry(shape) for lay in LAYOUTS if lay.name in TIMED
        }
        for name, geometry in named.items():
            if geometry and geometry not in self.layouts.values():
                self.layouts[name] = geometry
        own = {Geometry(slot.values.stride()) for slot in main}
        self.given = next((name for name, geometry in self.layouts.items() if own == {geometry}), AS_GIVEN)
        self.layouts = {self.given: None} | {n: g for n, g in self.layouts.items() if n not in (self.given, *unsafe)}
        outcomes = {
            n: self.search.isolate(partial(speed.trace_layout, self.subject, g)) for n, g in self.layouts.items()
        }
        traces = {name: outcome.value for name, outcome in outcomes.items() if outcome.value}
        if failed := [name for name in outcomes if name not in traces]:
            self.untested.append(Untested(f"timing of {join_words(failed)}", outcomes[failed[0]].message))
        self.layouts = {name: self.layouts[name] for name in traces}
        if len(traces) > 1:
            self._copies(traces)
            self._formats(traces)
            self._times(traces)

    def _time(self, names: Collection[str], convert: tuple[str, str] | None = None) -> Samples | None:
        seconds = SECONDS + RUNS * len(names) * self.search.run_seconds
        seconds = min(seconds, max(SECONDS, self.search.max_seconds / 4))
        layouts = {name: self.layouts[name] for name in names}
        if convert:
            layouts[convert[1]] = self._geometry(convert[1])
        outcome = self.search.isolate(
            partial(speed.time_layouts, self.subject, layouts, convert, seconds, self.threads), extra=seconds
        )
        if outcome.value is None:
            self.untested.append(Untested("timing", f"the probe failed: {outcome.message}"))
            return None
        attempt = self.samples[-1]["attempt"] + 1 if self.samples else 1
        self.samples += [
            {"attempt": attempt, "threads": self.threads, **asdict(series)} for series in outcome.value.values()
        ]
        if self.threads > 1 and not scales(control_speedup(outcome.value, self.threads), self.threads):
            # On busy cores, the layout with more parallel regions would look slow.
            self.untested.append(Untested(f"timing on {self.threads} threads", f"{NO_SCALING} One thread was used."))
            self.threads = 1
            return self._time(names, convert)
        return {name: series for name, series in outcome.value.items() if name in (*names, speed.CONVERTED)}

    def _geometry(self, name: str) -> Geometry:
        return self.layouts.get(name) or Geometry(self.main.values.stride())

    def _times(self, traces: dict[str, speed.Traced]) -> None:
        if not (samples := self._time(self.layouts)):
            return
        wrong = {tried.variant.layout for tried in self.search.tried if tried.verdict.status in ("wrong", "overrun")}
        usable = [n for n in samples if n == self.given or n not in (*wrong, "stepped", "cropped")]
        if is_expanded(self.main.values.shape, self._geometry(self.given)) and len(usable) > 1:
            usable.remove(self.given)  # it holds less data, so no other layout can be asked to match it
        fastest = min(usable, key=lambda n: paired_ratio(samples[n].seconds, samples[usable[0]].seconds).ratio)
        ratios = {name: _against(samples, name, fastest) for name in samples}
        for name, ratio in ratios.items():
            self.rows.append(
                {
                    "layout": name,
                    "given": name == self.given,
                    "seconds": samples[name].typical_seconds,
                    **asdict(ratio),
                    "verdict": "baseline" if name == fastest else ratio.verdict,
                    "copied_bytes": traces[name].copies.total(),
                    "format_lost": bool(traces[name].lost_in),
                }
            )
        least = samples[fastest].typical_seconds
        suspects = [n for n, r in ratios.items() if r.ratio > SLOW and (r.ratio - 1) * least > SLOW_SECONDS]
        if not suspects:
            return
        shown = self.given if self.given in suspects else suspects[0]
        if not (again := self._time([fastest, *suspects], (shown, fastest))):
            return
        slow = [name for name in suspects if _against(again, name, fastest).low > SLOW]
        if unclear := [n for n in suspects if n not in slow and _against(again, n, fastest).ratio > SLOW]:
            self.untested.append(Untested(f"timing of {join_words(unclear)}", "it looks slow, but not beyond doubt."))
        for names in ([n for n in slow if n == self.given], [n for n in slow if n != self.given]):
            if names:
                self.findings.append(self._slow(names, fastest, again, converted=shown))

    def _slow(self, names: list[str], fastest: str, samples: Samples, converted: str) -> Finding:
        name, passed = names[0], names[0] == self.given
        ratios = {other: _against(samples, other, fastest) for other in names}
        data = {"layout": name, "fastest": fastest, "threads": self.threads, **asdict(ratios[name])}
        data["ratios"] = {other: ratio.ratio for other, ratio in ratios.items()}
        others = join_words([f"{other} {ratios[other].ratio:.1f} times" for other in names[1:]])
        advice = f"Have {self.main.name} arrive {fastest}."
        if name == converted:
            conversion = _against(samples, speed.CONVERTED, name)
            data |= {"converting_pays": conversion.verdict == "faster", "converted": asdict(conversion)}
            outcome = {"faster": "pays", "inconclusive": "may or may not pay"}.get(conversion.verdict, "does not pay")
            advice += (
                f" Converting just before the call {outcome}, at {conversion} the time: {self._line(name, fastest)}."
            )
        return Finding(
            kind="slow_layout",
            severity="warning" if passed else "note",
            key=f"slow_layout:{self.name}:{'given' if passed else 'others'}",
            summary=f"With {self.main.name} {name}{', as you passed it' * (passed and name != AS_GIVEN)}, {self.name} "
            f"takes {ratios[name]} as long as with it {fastest} ({format_seconds(samples[fastest].typical_seconds)})"
            f"{f'; {others}' if others else ''}.",
            advice=advice,
            data=data,
            repro=self._repro([name, fastest], "print(strides, min(timeit.repeat(call, number=1, repeat=20)), 's')"),
        )

    def _line(self, source: str, target: str) -> str:
        values, geometry = self.main.values, self._geometry(target)
        if speed.same_memory(values.new_empty_strided(values.shape, self._geometry(source).strides), geometry):
            return f"x.as_strided(x.shape, {geometry.strides})"
        if target in (CONTIGUOUS, "channels_last"):
            name = "contiguous_format" if target == CONTIGUOUS else FORMATS[values.ndim]
            return f"x.clone(memory_format=torch.{name})"
        return f"x.new_empty_strided(x.shape, {geometry.strides}).copy_(x)"

    def _repro(self, names: list[str], action: str) -> str:
        main = ", ".join(slot.name for slot in speed.main_inputs(self.subject))
        return f"""\
import timeit
{FRESH}

def show(strides, fn, args, kwargs):
    for x in [{main}]:
        x.data = x.new_empty_strided(x.shape, strides).copy_(x.detach())
    call = lambda: fn(*args, **kwargs)
    {action}

for strides in {[self._geometry(name).strides for name in names]}:
    show(strides, *fresh())"""

    def _watched(self, traces: dict[str, speed.Traced]) -> list[str]:
        return [name for name in traces if name == self.given or name in CHOSEN]

    def _formats(self, traces: dict[str, speed.Traced]) -> None:
        if not (losing := [name for name in self._watched(traces) if traces[name].lost_in]):
            return
        name, output = losing[0], traces[losing[0]].lost_in
        repairable = "channels_last" in traces and "channels_last" not in losing
        self.findings.append(
            Finding(
                kind="format_lost",
                severity="warning",
                key=f"format_lost:{self.name}",
                summary=f"With {self.main.name} {name}, the {output} of {self.name} is contiguous, not channels-last.",
                advice="True channels_last strides keep the format, and ks.repair_strides(x) gives them with no copy."
                if repairable
                else "If later ops are faster in channels_last, convert the output back or find an op that keeps it.",
                data={"layout": name, "layouts": losing, "output": output},
                repro=self._repro([name], f"output = call(); print(strides, 'in,', {output}.stride(), 'out')"),
            )
        )

    def _copies(self, traces: dict[str, speed.Traced]) -> None:
        """Copies that happen in every layout are no layout's fault."""
        leanest = min(traces, key=lambda name: traces[name].copies.total())
        extra = {name: traces[name].copies.total() - traces[leanest].copies.total() for name in self._watched(traces)}
        if not (copying := [name for name, size in extra.items() if size >= MIN_COPY_BYTES]):
            return
        name = copying[0]
        ops = dict((traces[name].copies - traces[leanest].copies).most_common())
        action = "with torch.profiler.profile(record_shapes=True) as p: call()\n    "
        action += "print(strides, [e.input_shapes[0] for e in p.events() if e.name == 'aten::copy_'])"
        self.findings.append(
            Finding(
                kind="hidden_copy",
                severity="warning",
                key=f"hidden_copy:{self.name}",
                summary=f"With {self.main.name} {name}, {self.name} copies {format_bytes(extra[name])} more than with "
                f"it {leanest}, inside {join_words(list(ops)[:3])}.",
                advice="Keep the op's tensors, weights included, in one layout that it takes as it is.",
                data={"layout": name, "layouts": copying, "bytes": extra[name], "ops": ops},
                repro=self._repro([name, leanest], action),
            )
        )


def _against(samples: Samples, name: str, baseline: str) -> Ratio:
    if name == baseline:
        return UNITY
    return paired_ratio(samples[name].seconds, samples[baseline].seconds, len(samples) - 1)
