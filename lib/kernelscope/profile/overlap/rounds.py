"""Interleaved steps at every cap, and the ratios that they give."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import median, quantiles

from kernelscope.measure import machine
from kernelscope.measure.progress import Progress
from kernelscope.measure.race import Control, Race, race
from kernelscope.measure.statistics import NOISE_FLOOR, Ratio, paired_ratio, rounds_needed
from kernelscope.measure.threadpool import release_workers
from kernelscope.measure.timing import Alternative, Effort, Samples
from kernelscope.profile.overlap.steps import Stepper, StepTimes

PARTS = ("foreground", "background", "step")

# Below this share of the shorter one, the two ran mostly one after the other, and show nothing about overlap.
MIN_OVERLAP = 0.5

# Waking a thread, and passing the GIL to it and back, can delay a foreground this much whatever the thread then does.
HANDOVER_SECONDS = 2e-4

# A foreground longer than this gains nothing from an untimed call before each step.
REWARM_BELOW_SECONDS = 0.1

# Several scheduler slices, so that the control cannot slip between the turns of a competing process.
CONTROL_SECONDS = 0.006

MIN_SECONDS = 0.3


@dataclass(frozen=True)
class Rounds:
    """For each cap, a step in turn and a step together from every round."""

    in_turn: dict[int, list[StepTimes]]
    together: dict[int, list[StepTimes]]
    on_cpu: bool
    samples: Samples
    cores_were_free: bool

    @property
    def caps(self) -> list[int]:
        return list(self.together)

    @property
    def best_in_turn(self) -> int:
        """Without overlap one would choose this cap, so every overlapped step is held against it."""
        return min(self.caps, key=lambda cap: median(step.seconds("background") for step in self.in_turn[cap]))

    def seconds(self, cap: int, part: str) -> list[float]:
        return [step.seconds(part) for step in self.together[cap]]

    def baseline(self, cap: int, part: str) -> list[float]:
        return [step.seconds(part) for step in self.in_turn[self.best_in_turn if part == "step" else cap]]

    def ratio(self, cap: int, part: str) -> Ratio:
        return paired_ratio(self.seconds(cap, part), self.baseline(cap, part), comparisons(self.caps))

    def typical_seconds(self, cap: int, part: str) -> float:
        return median(self.baseline(cap, part)) * self.ratio(cap, part).ratio

    def between(self, cap: int, other: int) -> Ratio:
        return paired_ratio(self.seconds(cap, "step"), self.seconds(other, "step"), comparisons(self.caps))

    def overlap(self, cap: int) -> float:
        return median(step.overlap for step in self.together[cap])

    def overlapped(self) -> list[int]:
        return [cap for cap in self.caps if self.overlap(cap) >= MIN_OVERLAP]

    def may_yet_overlap(self, cap: int) -> bool:
        """The median step did not, but a quarter of them did: on busy cores the lane often wakes late for a while."""
        return self.overlap(cap) < MIN_OVERLAP <= quantiles(step.overlap for step in self.together[cap])[-1]

    def slowed(self, cap: int) -> bool | None:
        """Whether the background slows the foreground by more than noise and a handover. None if that is open."""
        ratio, alone = self.ratio(cap, "foreground"), median(self.baseline(cap, "foreground"))
        limit = 1 + max(NOISE_FLOOR, HANDOVER_SECONDS / alone if self.on_cpu else 0)
        return True if ratio.low > limit else False if ratio.high <= limit else None

    def shortest(self) -> int:
        return min(self.overlapped(), key=lambda cap: self.ratio(cap, "step").ratio)

    def pays(self) -> bool | None:
        """Whether some cap that overlapped gives a shorter step than running in turn. None if that is open."""
        steps = [self.ratio(cap, "step") for cap in self.overlapped()]
        if steps and self.ratio(self.shortest(), "step").verdict == "faster":
            return True
        return False if steps and all(step.low >= 1 / (1 + NOISE_FLOOR) for step in steps) else None

    def rivals(self) -> dict[int, Ratio]:
        """Every other cap's step over the shortest."""
        best = self.shortest()
        return {cap: self.between(cap, best) for cap in self.caps if cap != best}

    def settled(self) -> bool:
        if any(map(self.may_yet_overlap, self.caps)) or any(self.slowed(cap) is None for cap in self.overlapped()):
            return False
        if pays := self.pays():
            return all(ratio.verdict != "inconclusive" for ratio in self.rivals().values())
        return pays is False or not self.overlapped()


def comparisons(caps: Sequence[int]) -> int:
    """Three parts for each cap, and any pair of caps, since the shortest is picked after the fact."""
    return len(PARTS) * len(caps) + len(caps) * (len(caps) - 1) // 2


class _Recorder:
    def __init__(self, stepper: Stepper, caps: Sequence[int]) -> None:
        self._stepper, self._after_control = stepper, False
        self.steps: dict[bool, dict[int, list[StepTimes]]] = {way: {cap: [] for cap in caps} for way in (False, True)}

    def step(self, cap: int, together: bool) -> None:
        self.steps[together][cap].append(self._stepper.step(cap, together))

    def control(self, call: Callable[[], object]) -> None:
        self._stepper.rest_lane()
        self._after_control = True
        call()

    def around_control(self, control: Alternative) -> Alternative:
        return replace(control, call=partial(self.control, control.call))

    def prepare(self, cap: int, together: bool) -> tuple[()]:
        if self._after_control:  # its workers would spin on cores that the step may have left to the background
            release_workers()
            self._after_control = False
        seen = self.steps[together][cap]
        if seen and seen[-1].seconds("foreground") < REWARM_BELOW_SECONDS:
            self._stepper.warm(cap, together)
        else:
            self._stepper.rest_lane()
        return ()

    def alternative(self, cap: int, together: bool) -> Alternative:
        name = f"{'together' if together else 'in turn'}, cap {cap}"
        # A sample this short is always one step.
        return Alternative(
            name, partial(self.step, cap, together), partial(self.prepare, cap, together), sample_seconds=1e-12
        )


def measure_rounds(
    stepper: Stepper,
    caps: Sequence[int],
    on_cpu: bool,
    seconds: tuple[float, float],
    settled: Callable[[Rounds], bool],
    progress: Progress,
) -> Rounds:
    """`seconds` is the allowance, and how far slow steps may stretch it."""
    recorder, cores = _Recorder(stepper, caps), machine.usable_cores()
    alternatives = [recorder.alternative(cap, together) for cap in caps for together in (False, True)]
    control = Control([cores] if on_cpu else [], CONTROL_SECONDS, recorder.around_control)

    def rounds(timed: Race) -> Rounds:
        count = len(timed.samples[alternatives[0].name].seconds)  # the steps before those were for calibration
        in_turn, together = ({cap: recorder.steps[way][cap][-count:] for cap in caps} for way in (False, True))
        return Rounds(in_turn, together, on_cpu, timed.samples, timed.cores_were_free)

    effort = Effort(seconds[0], MIN_SECONDS, rounds_needed(comparisons(caps)), seconds[1])
    return rounds(
        race(alternatives, effort, lambda so_far: settled(rounds(so_far)), control=control, progress=progress)
    )
