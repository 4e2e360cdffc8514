"""The search for a plan within a budget: the batch first, then modules in pieces, or for training, checkpoints."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from kernelscope.engine.examination import Examination
from kernelscope.measure.statistics import NOISE_FLOOR
from kernelscope.optimize.fit.checkpoints import Segment, checkpoint_change, find_levels, without_caches
from kernelscope.optimize.proofs import Proofs
from kernelscope.optimize.splits import ModuleGroup, Split, find_batch, find_groups
from kernelscope.optimize.trials import Trial, Trials
from kernelscope.profile.changed_call import Change, Changed
from kernelscope.profile.memory.timeline import Timeline, as_it_is_trained, record_peak
from kernelscope.profile.op_profile import watched

# Smaller pieces stay in the cache, so this many halvings are timed beyond the first size that fits.
SMALLER_SIZES = 2

# Each piece of a module has a cost, and the last halving may have gone too far. So these are tried too: five or six
# pieces in place of eight.
ENLARGEMENTS = (8 / 5, 8 / 6)

# Halving a module's pieces goes on while that takes this share off the peak.
MIN_GAIN = 0.01

# A call this slow is measured without a warm-up call before it.
SLOW_SECONDS = 0.2


class Fitter:
    """Plans are found and proved on `small`, and measured on `full`. Those are one call, unless that does not fit."""

    def __init__(self, full: Examination, small: Examination, budget: int) -> None:
        trained = replace(full, subject=as_it_is_trained(full.subject))
        self.full, self.small, self.budget = trained, trained if small is full else small, budget
        warms_up = full.runner.run_seconds < SLOW_SECONDS
        self.trials = Trials(trained, Proofs(small), budget=budget, margin=NOISE_FLOOR / 2, warms_up=warms_up)
        self.obstacles: dict[str, str] = {}  # why a way of saving memory was no use
        self.peaks: dict[Changed, Timeline | None] = {}

    def run(self) -> None:
        trials, behavior = self.trials, self.small.subject.behavior
        if self.full is self.small:
            trials.leader = trials.given if trials.measure(trials.given).cost else None
        if trials.fits(trials.given) or trials.proofs.obstacle:
            return
        if behavior.accumulates or behavior.returns_graph:
            self._checkpoint()
        else:
            base = self._split_the_batch()
            if not trials.pick:
                self._split_modules(base)
                self._allow_for_more_samples()
        if pick := trials.pick:
            trials.proofs.proof(pick.changed, is_unlimited=True)
            trials.confirm(pick)
        elif leanest := next(filter(trials.is_right, self.by_peak()), None):
            self.peak_of(leanest)

    def _attempt(self, *changes: Change, reason: str) -> Trial:
        if self.full is not self.small and not self.small.runner.processes.can_fork:
            self.small.runner.renew()  # on a GPU, its worker would hold memory that this one needs
        return self.trials.attempt(Changed(changes), reason) if changes else self.trials.given

    def peak_of(self, trial: Trial) -> Timeline | None:
        if trial.cost and trial.changed not in self.peaks:
            timeline = watched(self.full.runner, record_peak, self.full.subject, trial.changed).value
            self.peaks[trial.changed] = timeline if timeline and timeline.blocks else None
        return self.peaks.get(trial.changed)

    def by_peak(self) -> list[Trial]:
        measured = [trial for trial in (self.trials.given, *self.trials.tried.values()) if trial.cost]
        return sorted(measured, key=lambda trial: trial.peak_bytes)

    def _split_the_batch(self) -> tuple[Change, ...]:
        """Returns the smallest split that is right, for when none fits."""
        outcome = watched(self.small.runner, find_batch, self.small.subject)
        if not isinstance(split := outcome.value or outcome.message, Split):
            self.obstacles["splitting the batch"] = split
            return ()
        trials, tried, known, fitting = self.trials, [], (split.length, self.trials.given), 0
        for size in split.sizes:
            at_least = known[1].cost.peak_bytes * size / known[0] if known[1].cost else 0
            may_fit = at_least <= self.budget or size == 1
            if may_fit and fitting <= SMALLER_SIZES and (not fitting or trials.has_time(3 * known[1].seconds)):
                known = size, self._attempt(split.change(size), reason="a smaller batch")
                tried.append(known[1])
                fitting += trials.fits(known[1])
        trials.promote(filter(trials.fits, tried))
        for size in () if trials.pick else split.sizes[::-1][:2]:  # some code goes wrong only at batch 1
            if self._is_usable(trial := self._attempt(split.change(size), reason="the smallest batch")):
                trials.promote([trial])
                return trial.changed.changes
            self.obstacles["splitting the batch"] = trial.objection
        return ()

    def _allow_for_more_samples(self) -> None:
        """A plan for one sample keeps its budget for several by taking them one at a time."""
        leader, first = self.trials.pick, next(iter(self.small.subject.arguments), None)
        if leader and first and first.values.shape[:1] == (1,):
            split = watched(self.small.runner, partial(find_batch, of_one=True), self.small.subject).value
            if isinstance(split, Split):
                trial = self._attempt(*leader.changed.changes, split.change(1), reason="for larger batches")
                self.trials.leader = trial if self.trials.fits(trial) and self.trials.is_right(trial) else leader

    def _in_pieces(self, base: tuple[Change, ...], sizes: Mapping[ModuleGroup, int]) -> Trial:
        changes = (group.change(size) for group, size in sizes.items())
        return self._attempt(*base, *changes, reason="smaller pieces where the peak is")

    def _split_modules(self, base: tuple[Change, ...]) -> None:
        """Halve the pieces of whichever module holds the peak. Where that gains no more, look for modules inside it."""
        groups, spent, sizes = list[ModuleGroup](), set[ModuleGroup](), dict[ModuleGroup, int]()
        trial = self._in_pieces(base, sizes)
        while not self.trials.fits(trial):
            peak = self.peak_of(trial)
            module = (peak.at_the_peak.site.module or "") if peak else None
            # A run that does not fit at all shows no peak, so then every group is halved.
            holders = [group for group in groups if group not in spent and (module is None or group.holds(module))]
            if not holders:
                known = {name for group in groups for name in group.names}
                if not (new := watched(self.small.runner, find_groups, self.small.subject, trial.changed, known).value):
                    break
                groups += new
                continue
            smaller = {group: self._halved(group, sizes) for group in (holders[-1:] if peak else holders)}
            spent |= {group for group, size in smaller.items() if size == group.split.sizes[-1]}
            after = self._in_pieces(base, sizes | smaller)
            is_new = not smaller.keys() <= sizes.keys()
            if (is_new or self.trials.fits(after)) and not self._is_usable(after):
                spent |= smaller.keys() - sizes.keys() or smaller.keys()
            elif is_new or self._has_gained(trial, after, smaller):
                sizes, trial = sizes | smaller, after
            else:
                spent |= smaller.keys()
        candidates = [trial, *(self._in_fewer_pieces(base, sizes) if self.trials.fits(trial) else ())]
        for _ in range(SMALLER_SIZES if self.trials.fits(trial) else 0):
            sizes = {group: self._halved(group, sizes) for group in sizes}
            if self.trials.has_time(3 * trial.seconds):
                candidates.append(self._in_pieces(base, sizes))
        self.trials.promote(dict.fromkeys(each for each in candidates if each is not self.trials.given))

    def _in_fewer_pieces(self, base: tuple[Change, ...], sizes: Mapping[ModuleGroup, int]) -> list[Trial]:
        """The first that fits of the sizes between these and their doubles."""
        seconds = self._in_pieces(base, sizes).seconds
        for factor in ENLARGEMENTS:
            larger = {group: min(math.ceil(factor * size), group.split.sizes[0]) for group, size in sizes.items()}
            if self.trials.has_time(3 * seconds) and self.trials.fits(trial := self._in_pieces(base, larger)):
                return [trial]
        return []

    def _is_usable(self, trial: Trial) -> bool:
        """A plan that runs out of memory may still be on the way to one that does not."""
        if trial.is_out_of_memory:
            return self.trials.proofs.verdict(trial.changed).status == "ok"
        return bool(trial.cost) and self.trials.is_right(trial)

    def _halved(self, group: ModuleGroup, sizes: Mapping[ModuleGroup, int]) -> int:
        now, offered = sizes.get(group, group.split.length), group.split.sizes
        return next((size for size in offered if size < now), offered[-1])

    def _has_gained(self, before: Trial, after: Trial, halved: Mapping[ModuleGroup, int]) -> bool:
        """The peak may also have moved to another place that is as high."""
        if not (before.cost and after.cost):
            return not before.cost
        if after.cost.peak_bytes < (1 - MIN_GAIN) * before.cost.peak_bytes:
            return True
        peak = self.peak_of(after)
        return bool(peak) and not any(group.holds((peak and peak.at_the_peak.site.module) or "") for group in halved)

    def _checkpoint(self) -> None:
        outcome = watched(self.small.runner, find_levels, self.small.subject)
        if not outcome.value:
            self.obstacles["checkpoints"] = outcome.message or "no module keeps anything that a checkpoint would free."
        offered = without_caches(self.small.subject)
        base = tuple(change for change in offered if self._is_usable(self._attempt(change, reason="no cache")))
        for level in outcome.value or ():
            every = self._with_checkpoints(base, level, "every block of one depth")
            if self.trials.fits(every) and self.trials.is_right(every):
                fewest = self._fewest(base, level)
                self.trials.promote([fewest if self.trials.is_right(fewest) else every])
                return
            if every.objection:
                self.obstacles["some checkpoints"] = every.objection

    def _with_checkpoints(self, base: tuple[Change, ...], blocks: list[Segment], reason: str) -> Trial:
        return self._attempt(*base, checkpoint_change(blocks, self.small.subject.behavior), reason=reason)

    def _fewest(self, base: tuple[Change, ...], level: list[Segment]) -> Trial:
        def with_first(count: int) -> Trial:
            return self._with_checkpoints(base, level[:count], "fewer checkpoints")

        too_few, enough = 0, len(level)
        if base and self.trials.fits(without := self._attempt(*base, reason="no cache")):
            return without
        while enough - too_few > 1:
            middle = (too_few + enough) // 2
            too_few, enough = (too_few, middle) if self.trials.fits(with_first(middle)) else (middle, enough)
        return with_first(enough)
