"""Whether every sample counts in an update wherever it falls, and why not if it does not."""

import math
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from kernelscope.call.sites import Site
from kernelscope.checks.training import findings, samples
from kernelscope.checks.training.findings import CLEAR_ONCE
from kernelscope.checks.training.samples import Weights
from kernelscope.checks.training.updates import Steps
from kernelscope.checks.training.variants import Step
from kernelscope.engine.as_given import uses_a_generator
from kernelscope.engine.checking import Checking
from kernelscope.engine.dimensions.batch import has_signs_of_a_batch
from kernelscope.engine.findings import what_differs
from kernelscope.engine.search import Tried
from kernelscope.engine.trail import WATCHED_RUNS
from kernelscope.engine.verdict import OF_VALUES, Verdict, not_judged, percent
from kernelscope.quantities import join_words
from kernelscope.results.ledger import Reason, When
from kernelscope.worker.runner import OutOfTime

# Each sample's weight takes a run, and so does each place at which a sample may not count.
MAX_SAMPLES, MAX_SAMPLES_OF_LARGE = 64, 8
MAX_DONORS = 3

# A count times its reciprocal is this near to 1 in float32.
SAME_FACTOR = 1e-6

SAMPLES = "whether each sample counts"

DIVIDE_ONCE = "Sum each micro-batch's loss, and divide by the number of samples or tokens in the whole batch."
RANDOM = "it draws random numbers, so a sample gets different ones in another place."
UNEXPLAINED = "the update changes with their order, so the rows of its arguments may not be separate samples."
SEVERAL = "the call makes several updates, so a sample rightly counts in one only. Check a call that makes one."
PICKS = "each update uses other rows of its arguments. Pass only the batch of one update."
WHOLE = "its micro-batches differ in shape, so only their order was changed."
SET_BY_HAND = "it sets the gradients itself, where only those that backward() leaves are compared."
NO_BATCH = "no argument was found to hold several different samples. Pass the batch as an argument."


class Counting:
    """It reports to the ledger of the `check`, and adds each sample's weight to the `table`."""

    def __init__(self, check: Checking[Step], steps: Steps, table: list[dict[str, Any]]) -> None:
        self.check, self.steps, self.table = check, steps, table
        self.subject, self.ledger = check.subject, check.ledger

    def _report(self, kind: str, when: When, site: Site | None, summary: str, advice: str, **data: Any) -> None:
        self.ledger.faults.append(findings.fault(self.check.examination, kind, when, site, summary, advice, **data))

    def _dropped(self, given: Step) -> list[int]:
        """The places at which any sample gives the same update."""
        count, numbers = len(given.samples), given.samples
        width = math.ceil(count / (MAX_SAMPLES_OF_LARGE if self.subject.is_large else MAX_SAMPLES))
        groups = dict.fromkeys([*(numbers[at : at + width] for at in range(0, count, width)), numbers[-1:]])

        def counts(places: Iterable[int], donor: int) -> bool:
            return not self.check.judge.agrees_at_once(
                given.with_samples(donor if at in places else at for at in numbers)
            )

        dropped = sorted({at for group in groups if not counts(group, (group[-1] + 1) % count) for at in group})
        donors = [at for at in numbers if at not in dropped][:MAX_DONORS] if dropped else []
        return dropped if donors and not any(counts(dropped, donor) for donor in donors) else []

    def _count_later(self, given: Step, dropped: list[int]) -> bool:
        """Whether the next update uses a place that this one does not, as when a step draws its own samples."""
        donor = next((at for at in given.samples if at not in dropped), 0)
        without = given.with_samples(donor if at in dropped else at for at in given.samples)
        if self.steps.updates[0].cleared or not self.check.judge.agrees_at_once(without):
            return False
        later = replace(without, is_later=True)
        return not (
            isinstance(self.check.judge.first_reference(later.reference()), Verdict)
            or self.check.judge.agrees_at_once(later)
        )

    def _weigh(self, given: Step, *others: Step) -> Weights | None:
        count, weights = len(given.samples), None
        if count <= (MAX_SAMPLES_OF_LARGE if self.subject.is_large else MAX_SAMPLES):
            weights = self.check.runner.run(
                partial(samples.weights, self.subject, (given, *others)), runs=5 * count
            ).value
        for at, (weight, elsewhere) in enumerate(zip(*weights.shares[:2], strict=True) if weights else ()):
            self.table.append({"check": "weight", "sample": at, "weight": weight, "weight_elsewhere": elsewhere})
        return weights

    def _uneven_mean(self) -> tuple[Site, str] | None:
        """A mean that each micro-batch takes of another number of items, and that counts the same in each."""
        for site, means in self.steps.reductions.items():
            counts = [mean.items for mean in means]
            count_the_same = all(
                mean.factor and math.isclose(mean.factor, means[0].factor, rel_tol=SAME_FACTOR) for mean in means
            )
            if len(means) == self.steps.micro_batches and len(set(counts)) > 1 and count_the_same:
                return site, f"The micro-batches count the same, but average over {min(counts)} to {max(counts)} items."
        return None

    def _blame_the_order(self, given: Step, tried: Tried[Step], weights: Weights | None, dropped: list[int]) -> bool:
        """Report why the update depends on the samples' places. False if that is not known."""
        steps, step = self.steps, tried.variant
        report = partial(self._report, variant=step.name, difference=tried.verdict.differences[0].share)
        differs = f"{step.name.capitalize()}, {what_differs(self.subject, tried.verdict)}."
        loss = max(steps.reductions, key=lambda site: site.op.endswith(("loss", "entropy")), default=None)
        cleared = next(iter(steps.updates[0].cleared.values()), None)
        if dropped:
            is_batch = steps.micro_batches > 1 or cleared or has_signs_of_a_batch(self.subject)
            is_long = len(dropped) > MAX_SAMPLES_OF_LARGE
            which = f"{dropped[0]} and others" if is_long else join_words(list(map(str, dropped)))
            summary = f"The update ignores {len(dropped)} of {len(given.samples)} samples, by their place: {which}."
            advice = CLEAR_ONCE if cleared else "See that the loop covers the batch, and each loss gets to backward()."
            when = When.AS_GIVEN if is_batch else When.IF_A_BATCH
            if steps.micro_batches == 1 and not cleared and steps.rows >= len(given.samples):
                when = When.DOUBTFUL  # the model sees them all, as with rows that are held out
            report("samples_dropped", when, cleared or loss, summary, advice, samples=dropped)
            return True
        if cleared and not weights:  # each sample still counts in a total that the loss is divided by
            summary = f"Gradients are cleared between micro-batches, so some samples do not count. {differs}"
            report("samples_dropped", When.AS_GIVEN, cleared, summary, CLEAR_ONCE)
            return True
        uneven = self._uneven_mean()
        shares = weights.shares if weights and weights.explain_the_difference and not any(weights.ignored()) else []
        if steps.micro_batches > 1 and (uneven or (shares and not steps.edited)):
            summary = "A mean of means: a sample's weight in the update depends on its micro-batch."
            if shares:
                at = max(given.samples, key=lambda at: abs(shares[0][at] - shares[1][at]))
                differs = f"Sample {at} has {percent(shares[0][at])}, and {percent(shares[1][at])} {step.name}."
            summary = " ".join([summary, *(uneven[1:] if uneven else ()), differs])
            may_be_tasks = given.lists and not uneven and weights and weights.go_by_place()  # each with its own weight
            when = When.DOUBTFUL if may_be_tasks else When.AS_GIVEN
            report("mean_of_means", when, uneven[0] if uneven else loss, summary, DIVIDE_ONCE)
            return True
        if steps.edited and not self._where_samples_meet(given):
            summary = f"The gradient is changed between micro-batches, so their order matters. {differs}"
            advice = "Clip or scale the gradients once, after the last backward pass."
            report("edited_gradient", When.AS_GIVEN, steps.edited, summary, advice)
            return True
        return False

    def _where_samples_meet(self, given: Step, weights: Weights | None = None) -> Site | None:
        """A mean of means is no plain sum either, so that is only looked for where the weights have ruled it out."""
        finders = [samples.where_samples_meet]
        if weights and (not weights.explain_the_difference or any(weights.ignored())):
            finders.append(samples.where_it_is_no_sum)
        for find in finders:
            if site := self.check.runner.run(
                partial(find, self.subject, given), runs=4 * WATCHED_RUNS, confirm=False
            ).value:
                return site
        return None

    def _note_that_samples_meet(self, site: Site) -> None:
        summary = "Samples of one micro-batch affect each other, so the update rightly depends on how they are grouped."
        advice = "Accumulating is then not the same as one large batch. Keep the micro-batches large enough."
        self._report("samples_meet", When.REMARK, site, summary, advice)

    def _in_other_orders(self, given: Step) -> list[Tried[Step]]:
        """Up to the first that does not agree. None is tried if the samples are alike, which would prove nothing."""
        tried: list[Tried[Step]] = []
        if not isinstance(self.check.judge.first_reference(given), Verdict):
            is_vacuous = self.check.judge.agrees_at_once(given.with_samples([0] * len(given.samples)))
            for step in () if is_vacuous else samples.other_orders(given):
                tried.append(Tried(step, self.check.verdict(step)))
                if tried[-1].verdict.status != "ok":
                    break
        return tried

    def try_other_orders(self, step: Step) -> None:
        steps, first, weights = self.steps, None, None
        is_one_update = (
            sum(each.call == step.calls and each.optimizer == steps.updates[0].optimizer for each in steps.updates) == 1
        )
        for given in samples.readings(self.subject, step, steps.micro_batches):
            if not (tried := self._in_other_orders(given)):
                continue
            if tried[-1].verdict.status == "ok":
                self.check.search.tried += tried
                if given.batch and not (given.batch.axes or given.lists) and given.batch.size == steps.micro_batches:
                    self.ledger.not_judged("samples in another micro-batch", Reason.UNSUPPORTED, WHOLE)
                with suppress(OutOfTime):
                    if self.check.examination.by_name:
                        self._weigh(given, tried[0].variant)
                return
            if tried[-1].verdict.status in OF_VALUES and is_one_update and not first:
                weights = self._weigh(given, *dict.fromkeys([tried[-1].variant, *samples.other_orders(given)]))
                dropped = weights.ignored_places() if weights and weights.shares else self._dropped(given)
                if dropped and self._count_later(given, dropped):
                    self.ledger.not_judged(SAMPLES, Reason.UNSUPPORTED, PICKS)
                    return
                if self._blame_the_order(given, tried[-1], weights, dropped):
                    self.check.search.tried += tried
                    return
            first = first or (given, tried[-1])
        if not first:
            self.ledger.not_judged(SAMPLES, Reason.UNSUPPORTED, NO_BATCH if steps.received else SET_BY_HAND)
        elif first[1].verdict.status not in OF_VALUES:
            self.ledger.not_judged(SAMPLES, Reason.UNSUPPORTED, f"in another order, {first[1].verdict.detail}")
        elif not is_one_update:
            self.ledger.not_judged(SAMPLES, Reason.UNSUPPORTED, SEVERAL)
        else:
            self._with_no_fault_known(*first, weights)

    def _with_no_fault_known(self, given: Step, tried: Tried[Step], weights: Weights | None) -> None:
        """The update depends on the order of the samples, and may be meant to."""
        is_split = self.steps.micro_batches > 1
        if is_split and (site := self._where_samples_meet(given, weights) or self.steps.keeps_statistics):
            self._note_that_samples_meet(site)
            verdict = not_judged(Reason.UNSUPPORTED, f"its samples meet at {site}.")
        elif self.check.runner.run(partial(uses_a_generator, self.subject, given), runs=WATCHED_RUNS).value:
            verdict = not_judged(Reason.RANDOM, RANDOM)
        elif is_split and self.steps.passes > 1:
            summary = f"The update depends on a sample's micro-batch. {tried.variant.name.capitalize()}, "
            summary += f"{what_differs(self.subject, tried.verdict)}."
            advice = "That is right only for a loss that is no sum over the samples, such as a ratio of sums."
            self._report("order_matters", When.DOUBTFUL, next(iter(self.steps.reductions), None), summary, advice)
            self.check.search.tried.append(tried)
            return
        else:
            verdict = not_judged(Reason.UNSUPPORTED, UNEXPLAINED)
        self.ledger.not_judged(SAMPLES, Reason(verdict.why), verdict.detail)

    def look_at_the_micro_batches(self, step: Step) -> None:
        """For what the watched steps show by themselves, in the order given."""
        steps = self.steps
        is_told = any(fault.kind == "mean_of_means" for fault in self.ledger.faults)
        if (uneven := self._uneven_mean()) and steps.passes > 1 and not is_told:
            # Otherwise each mean may be of one sample or one task, and those may be meant to count the same.
            when = When.AS_GIVEN if samples.come_as_a_list(self.subject, steps.micro_batches) else When.DOUBTFUL
            self._report("mean_of_means", when, uneven[0], f"A mean of means. {uneven[1]}", DIVIDE_ONCE)
        if steps.batch_norms and max(steps.passes, step.calls) > 1:
            self._note_that_samples_meet(steps.batch_norms[0])
