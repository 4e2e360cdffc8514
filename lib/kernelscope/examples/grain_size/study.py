"""Grains tried on the real kernel: a cost model, upstream's two rules re-created, and a map of grain against batch."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import torch

from kernelscope.call.cases import Case
from kernelscope.errors import UsageError
from kernelscope.examples.grain_size.baddbmm import label, operands
from kernelscope.kernels.batched_matmul import products
from kernelscope.kernels.batched_matmul.grain import (
    SAMPLE_SECONDS,
    SERIAL,
    TORCH_GRAIN,
    Costs,
    Shape,
    fixed_rule,
    measure_costs,
)
from kernelscope.measure import machine
from kernelscope.measure.progress import progress_bar
from kernelscope.measure.race import ATTEMPTS, BUSY, Control, race
from kernelscope.measure.state import thread_count
from kernelscope.measure.statistics import Ratio, rounds_needed
from kernelscope.measure.timing import Alternative, Effort, sample
from kernelscope.optimize.grains.rows import (
    BASELINE,
    NO_THREADS,
    ONE_THREAD_ONLY,
    Row,
    is_decided,
    powers_of_four,
    tally,
)
from kernelscope.profile.scans.thread_readings import MATERIAL
from kernelscope.profile.scans.threads import scan_threads
from kernelscope.quantities import format_bytes, format_seconds, format_sizes, parse_seconds
from kernelscope.results.finding import Finding, Untested
from kernelscope.results.result import Result

# These measurements run in the notebook's own process, so their operands are kept small.
MAX_OPERAND_BYTES = 256 * 2**20
MAX_WORK = 2**28

SECONDS_PER_BATCH, STRETCH_SECONDS = 0.25, 0.5

# A sweep that tests a prediction goes this far past it, and at most so many doublings past the sweep before.
PAST_THE_CROSSOVER, MAX_DOUBLINGS = 4, 6


def old_rule(shape: Shape) -> int:
    """What torch's kernel used before pytorch/pytorch#98297, where `min` stood for `max`."""
    return max(min(TORCH_GRAIN // math.prod(shape), 1), 1)


def _with_model(scan: Result, costs: Costs, whose: str) -> Result:
    predicted = (
        f"{whose} fork of {format_seconds(costs.fork)}, with an item of {format_seconds(costs.item)}, predicts that "
        f"threads pay from {scan.details['size_name']}={costs.crossover:,.0f}."
    )
    model = {**asdict(costs), "crossover": costs.crossover}
    return replace(scan, summary=f"{predicted} Measured: {scan.summary}", details=scan.details | {"model": model})


def predict_threads(scan: Result, fork: float) -> Result:
    """A result of `scan_threads`, with the curve that follows if waking the threads takes `fork` seconds.

    The cost of an item comes from the times on one thread. If those do not grow with the size, nothing is added.
    If the prediction lies beyond the sizes that were timed, `details["wider_sizes"]` has those and larger ones.
    """
    serial = {row["size"]: row["serial_seconds"] for row in scan.rows if row["size"]}
    small, large = min(serial, default=0), max(serial, default=0)
    if small == large or (item := (serial[large] - serial[small]) / (large - small)) <= 0:
        return scan
    call = max(0, serial[small] - item * small)
    costs = Costs(call, parse_seconds(fork, "fork"), item, max(scan.details["threads"]))
    if costs.crossover > large and not any(finding.severity == "error" for finding in scan.findings):
        doublings = min(math.ceil(math.log2(PAST_THE_CROSSOVER * costs.crossover / large)), MAX_DOUBLINGS)
        wider = [*serial, *(large * 2**power for power in range(1, doublings + 1))]
        summary = f"{scan.summary} The sizes end at {large:,}, short of the prediction: set sizes to larger ones."
        scan = replace(scan, summary=summary, details=scan.details | {"wider_sizes": wider})
    return _with_model(scan, costs, "An assumed")


def _fits(batch: int, shape: Shape) -> bool:
    m, k, n = shape
    return 4 * batch * (m * k + k * n + 2 * m * n) <= MAX_OPERAND_BYTES and batch * m * k * n <= MAX_WORK


@dataclass(frozen=True)
class GrainStudy:
    """One shape of product at one thread count. `batches` left empty are powers of two."""

    shape: Shape
    threads: int
    batches: Sequence[int] = ()
    quick: bool = False

    def __post_init__(self) -> None:
        if not _fits(max(self.batches, default=1), self.shape):
            raise UsageError(
                f"A batch of {max(self.batches):,} products of {label(self.shape)} is over the limit of "
                f"{format_bytes(MAX_OPERAND_BYTES)} and {MAX_WORK:,} multiply-adds. Give smaller sizes."
            )

    @property
    def _batches(self) -> list[int]:
        powers = (2**power for power in range(1, 16, 3 if self.quick else 1))
        return sorted(set(self.batches)) or [batch for batch in powers if _fits(batch, self.shape)]

    def _case(self) -> Case:
        def build(batch: int = 2) -> tuple[Any, ...]:
            return products.operators()[False], (*operands(batch, self.shape), 1.0, 1.0, 1)

        return Case("baddbmm with grain 1", build, "batch", 2)

    def predict(self, **allowance: Any) -> Result:
        """Predict the crossover from the fork cost and the cost per item, then measure it."""
        op = products.operators()[False]
        if self.threads == 1:
            return self._result("grain_model", NO_THREADS, [], [], [])
        with thread_count(self.threads):
            costs, timed = measure_costs(op, self.shape, torch.float32, ATTEMPTS)
        scan = scan_threads(self._case(), self._batches, threads=[self.threads], **allowance)
        # Splitting every batch hurts on purpose here. The comparison of the rules reports that once.
        scan = replace(scan, findings=[finding for finding in scan.findings if finding.severity == "error"])
        if not timed.cores_were_free:
            return replace(scan, untested=[*scan.untested, Untested("the cost model", BUSY)])
        scan = replace(scan, investigation="grain_model", samples=scan.samples + timed.saved(purpose="model"))
        return _with_model(scan, costs, "The measured")

    def compare_rules(self) -> Result:
        """The old rule, the new rule and the calibrated grain, each against staying on one thread."""
        with thread_count(self.threads):
            calibrated = products.grain_for(self.shape)
        grains = {"old rule": old_rule(self.shape), "new rule": fixed_rule(self.shape), "calibrated": calibrated}
        rows, samples, untested = self._time(grains, confirm=True)
        words = f"The old rule gives a grain of {grains['old rule']:,}"
        summary = f"{words}, the new rule {grains['new rule']:,} and calibration {calibrated:,}."
        result = self._result("grain_rules", summary, rows, samples, untested)
        return replace(result, findings=[finding for name in grains for finding in self._hurts(name, rows)])

    def map_grains(self) -> Result:
        return self._survey(powers_of_four(self.quick))

    def try_grain(self, grain: int) -> Result:
        around = [batch for batch in (2 * grain, *self._batches) if _fits(batch, self.shape)]
        return replace(self, batches=around)._survey([grain])

    def _survey(self, grains: Sequence[int]) -> Result:
        rows, samples, untested = self._time({f"{grain:,}": grain for grain in grains}, confirm=False)
        return self._result("grain_map", tally(rows, self.threads, "batch"), rows, samples, untested)

    def _result(
        self, investigation: str, summary: str, rows: list[Row], samples: list[Row], untested: list[Untested]
    ) -> Result:
        if self.threads == 1:
            summary = NO_THREADS
            untested = [ONE_THREAD_ONLY]
        return Result(
            investigation=investigation,
            subject=f"baddbmm, {label(self.shape)}",
            summary=summary,
            decided=any(map(is_decided, rows)),
            machine=machine.facts(),
            untested=untested,
            details={"shape": list(self.shape), "threads": self.threads},
            rows=rows,
            samples=samples,
        )

    def _time(self, grains: Mapping[str, int], *, confirm: bool) -> tuple[list[Row], list[Row], list[Untested]]:
        """Every grain at every batch. With `confirm`, a batch where one hurts is measured again."""
        rows: list[Row] = []
        samples: list[Row] = []
        busy = []
        batches = self._batches if self.threads > 1 else []
        with thread_count(self.threads), progress_bar("grains") as progress:
            for done, batch in enumerate(batches):
                progress(done / len(batches))
                suspects: set[str] | None = None
                for attempt in range(1, ATTEMPTS + 1):
                    measured, series, valid = self._time_batch(batch, grains)
                    samples += [{"batch": batch, "attempt": attempt, **one} for one in series]
                    hurting = {
                        row["name"] for row in measured if row["verdict"] == "slower" and row["ratio"] >= MATERIAL
                    }
                    for row in measured:
                        row["hurts"] = row["name"] in hurting & (suspects or set())
                    if valid and (suspects or not (confirm and hurting)):
                        break
                    suspects = suspects or hurting
                rows += measured
                busy += [] if valid else [batch]
        return rows, samples, [Untested(f"batch {format_sizes(busy, batches)}", BUSY)] if busy else []

    def _time_batch(self, batch: int, grains: Mapping[str, int]) -> tuple[list[Row], list[Row], bool]:
        call = partial(products.operators()[False], *operands(batch, self.shape), 1.0, 1.0)
        others, grains = len(grains), {BASELINE: SERIAL, **grains}
        alternatives = [
            Alternative(name, partial(call, grain), rewarm=True, sample_seconds=SAMPLE_SECONDS)
            for name, grain in grains.items()
        ]
        effort = Effort(SECONDS_PER_BATCH, 0, rounds_needed(others) * (2 if self.quick else 4), STRETCH_SECONDS)
        timed = race(alternatives, effort, control=Control([self.threads], sample(alternatives[0], 1)[0]))
        rows = [
            {"batch": batch, "name": name, "grain": grain, **timed.figures(name, BASELINE, others)}
            for name, grain in grains.items()
        ]
        for row in [] if timed.cores_were_free else rows[1:]:
            row["verdict"] = "inconclusive"
        return rows, timed.saved(), timed.cores_were_free

    def _hurts(self, name: str, rows: Sequence[Row]) -> list[Finding]:
        hurting = [row for row in rows if row["name"] == name and row["hurts"]]
        if not hurting:
            return []
        worst, batches = max(hurting, key=lambda row: row["ratio"]), [row["batch"] for row in hurting]
        origin = "The calibrated grain" if name == "calibrated" else f"Upstream's {name}, re-created on our kernel,"
        stale = "The machine has changed since calibration: delete the grains folder in kernelscope's cache."
        return [
            Finding(
                kind="threads_hurt",
                severity="warning",
                key=f"threads_hurt:baddbmm {name}",
                summary=f"{origin} wakes threads for too little work at batch {format_sizes(batches, self._batches)}: "
                f"a batch of {worst['batch']:,} is {Ratio.of(worst).against('on one thread')}.",
                advice=stale
                if name == "calibrated"
                else "Take the grain from the measured crossover, as grain=None does.",
                data={"sizes": batches, **worst, "lesson": name != "calibrated"},
            )
        ]
