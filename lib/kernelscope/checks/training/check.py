"""The check of a training step: it trains, every sample counts, and checkpointing changes nothing."""

import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from torch.optim import Optimizer

from kernelscope.call.sites import Site
from kernelscope.call.subject import Subject
from kernelscope.checks.training import findings, samples
from kernelscope.checks.training.checkpoints import checkpoints_of, first_draw
from kernelscope.checks.training.findings import CLEAR_ONCE, StepFaults, is_warming_up
from kernelscope.checks.training.samples import Weights
from kernelscope.checks.training.updates import UPDATES, Steps, watch
from kernelscope.checks.training.variants import Checkpointing, Step
from kernelscope.engine.as_given import uses_a_generator
from kernelscope.engine.cause import Cause
from kernelscope.engine.checking import Checking
from kernelscope.engine.dimensions.batch import has_signs_of_a_batch
from kernelscope.engine.examination import Examination
from kernelscope.engine.findings import briefly, what_differs
from kernelscope.engine.scripts.shrinking import Script
from kernelscope.engine.search import Group, Tried
from kernelscope.engine.trail import WATCHED_RUNS, Place
from kernelscope.engine.verdict import FAULTS, OF_VALUES, Verdict, not_judged, percent
from kernelscope.quantities import join_words, plural
from kernelscope.results.ledger import Entry, Fault, Reason, When
from kernelscope.worker.runner import OutOfTime

# Each sample's weight takes a run, and so does each place at which a sample may not count.
MAX_SAMPLES, MAX_SAMPLES_OF_LARGE = 64, 8
MAX_DONORS = 3

# A count times its reciprocal is this near to 1 in float32.
SAME_FACTOR = 1e-6

# Gradients that are clipped while they are scaled double at half the scale. Underflow changes them by less than this.
SCALE_SHOWS = 0.5

GRADIENTS, MOVEMENT, FRESH = "the weights get gradients", "the weights move", "no gradient is left over"
EVERY_CALL, SAMPLES = "every micro-step counts", "whether each sample counts"
SCALE = "the loss scale cancels out"
REMEDIES: tuple[Checkpointing, ...] = ("preserve_rng_state=True", "early_stop=False", "use_reentrant=False")

DIVIDE_ONCE = "Sum each micro-batch's loss, and divide by the number of samples or tokens in the whole batch."
RANDOM = "it draws random numbers, so a sample gets different ones in another place."
UNEXPLAINED = "the update changes with their order, so the rows of its arguments may not be separate samples."
SEVERAL = "the call makes several updates, so a sample rightly counts in one only. Check a call that makes one."
NO_OPTIMIZER = "it steps no torch.optim.Optimizer. Give it the whole step."
BASIS = "The step was compared with itself, so a loss that is the wrong one still passes."
ALL_ZERO = "every gradient is 0, so nothing trains. Look for inputs of 0, or for two factors that both start at 0."
PICKS = "each update uses other rows of its arguments. Pass only the batch of one update."
WHOLE = "its micro-batches differ in shape, so only their order was changed."
SET_BY_HAND = "it sets the gradients itself, where only those that backward() leaves are compared."
NO_BATCH = "no argument was found to hold several different samples. Pass the batch as an argument."


class TrainingCheck(Checking[Step]):
    """See that a step trains, that every sample counts wherever it falls, and that checkpointing changes nothing.

    Give the step as you wrote it: forward, backward and the optimizer's step. It may be one micro-step of several.

    A fault is `no_gradient`, `other_weights`, `graph_cut`, `left_over`, `stuck`, `samples_dropped`, `mean_of_means`,
    `edited_gradient`, `scaled_gradient`, or under checkpointing `wrong`. `not_optimized`, `order_matters` and
    `other_draws` may be meant.
    The note `samples_meet` names the op through which the update rightly depends on the micro-batches.

    Where the table's `check` is `weight`, a row has a `sample`, its `weight` in the gradient, and its
    `weight_elsewhere` in another order. Dropout is off for that, and batch norm uses its running statistics.

    >>> import torch, kernelscope as ks
    >>> model = torch.nn.Linear(4, 2)
    >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    >>> def step(x):
    ...     model(x).square().mean().backward()
    ...     optimizer.step()
    >>> ks.check_training(step, (torch.randn(3, 4),)).findings[0].kind
    'left_over'
    """

    name, title, noun = "training", "the training step", "comparison"
    is_silent_if_unused, needs_values = True, False
    usual_runs = 60

    def __init__(self, examination: Examination) -> None:
        # Another way of running may update what the first call did not, and so may a later call.
        subject, behavior = examination.subject, examination.subject.behavior
        kept = (each for each in subject.operands.values() if not each.is_argument or each.role == "parameter")
        written = {each.path for each in kept if each.requires_grad or each.role == "state" or not behavior.updates}
        super().__init__(replace(examination, subject=subject.knowing(written=behavior.written | written)))
        self.ledger.basis = BASIS
        self.steps = Steps()
        self.table: list[dict[str, Any]] = []
        self.checkpoints: list[Site] = []
        self.draw: Site | None = None  # it draws anew when a checkpoint is recomputed

    @staticmethod
    def why_not(subject: Subject) -> str:
        may_be_a_micro_step = subject.behavior.accumulates and subject.reached.of_type(Optimizer)
        return "" if subject.behavior.updates or may_be_a_micro_step else NO_OPTIMIZER

    def _report(self, kind: str, when: When, site: Site | None, summary: str, advice: str, **data: Any) -> None:
        self.ledger.faults.append(findings.fault(self.examination, kind, when, site, summary, advice, **data))

    def _claim(self, what: str, found: Iterable[Fault], unless: str = "") -> None:
        """Something that needs no second run to compare with. `unless` is why finding nothing proves nothing."""
        self.ledger.faults += (faults := list(found))
        alarm = next((fault for fault in faults if fault.when is not When.REMARK), None)
        if alarm or not unless:
            self.ledger.entries.append(Entry(what, "differed", alarm.kind) if alarm else Entry(what, "agreed"))
        else:
            self.ledger.not_judged(f"whether {what}", Reason.UNSUPPORTED, unless)
        status = "wrong" if alarm else "untested" if unless else "ok"
        self.table.append(
            {
                "check": "values",
                "is_a_claim": True,
                "variant": what,
                "status": status,
                "where": None,
                "difference": None,
            }
        )

    def _that_it_trains(self) -> None:
        steps, faults = self.steps, StepFaults(self.examination, self.steps)
        fed = [update for update in steps.updates if update.with_gradient]
        gradients = list(faults.gradients())
        if not (fed or gradients):
            self.ledger.not_judged(self.title, Reason.NO_VALUES, ALL_ZERO)
            return
        self._claim(GRADIENTS, gradients)
        for name in faults.idle_optimizers():
            detail = f"they get gradients, but it makes no step in {plural(steps.calls, 'call')}."
            self.ledger.not_judged(f"whether the weights of {name} move", Reason.UNSUPPORTED, detail)
        if fed:
            is_held_back = any(map(is_warming_up, {each.optimizer: each for each in fed}.values()))
            self._claim(MOVEMENT, faults.movement(), "its schedule holds the learning rate near 0." * is_held_back)
            if len(steps.updates) >= UPDATES:
                self._claim(FRESH, faults.left_over())
            else:
                self.leave_out(f"whether {FRESH}", Reason.UNSUPPORTED, self._why_no_more_updates())
            if steps.calls > len(steps.updates) >= UPDATES:
                self._claim(EVERY_CALL, faults.micro_steps())

    def _why_no_more_updates(self) -> str:
        if self.steps.error:
            return f"call {self.steps.calls} in a row raises {briefly(self.steps.error)}."
        count = plural(len(self.steps.updates), "update")
        return f"{self.steps.calls} calls made {count} of its weights. Give arguments on which the optimizer steps."

    def _dropped(self, given: Step) -> list[int]:
        """The places at which any sample gives the same update."""
        count, numbers = len(given.samples), given.samples
        width = math.ceil(count / (MAX_SAMPLES_OF_LARGE if self.subject.is_large else MAX_SAMPLES))
        groups = dict.fromkeys([*(numbers[at : at + width] for at in range(0, count, width)), numbers[-1:]])

        def counts(places: Iterable[int], donor: int) -> bool:
            return not self.judge.agrees_at_once(given.with_samples(donor if at in places else at for at in numbers))

        dropped = sorted({at for group in groups if not counts(group, (group[-1] + 1) % count) for at in group})
        donors = [at for at in numbers if at not in dropped][:MAX_DONORS] if dropped else []
        return dropped if donors and not any(counts(dropped, donor) for donor in donors) else []

    def _count_later(self, given: Step, dropped: list[int]) -> bool:
        """Whether the next update uses a place that this one does not, as when a step draws its own samples."""
        donor = next((at for at in given.samples if at not in dropped), 0)
        without = given.with_samples(donor if at in dropped else at for at in given.samples)
        if self.steps.updates[0].cleared or not self.judge.agrees_at_once(without):
            return False
        later = replace(without, is_later=True)
        return not (
            isinstance(self.judge.first_reference(later.reference()), Verdict) or self.judge.agrees_at_once(later)
        )

    def _weigh(self, given: Step, *others: Step) -> Weights | None:
        count, weights = len(given.samples), None
        if count <= (MAX_SAMPLES_OF_LARGE if self.subject.is_large else MAX_SAMPLES):
            weights = self.runner.run(partial(samples.weights, self.subject, (given, *others)), runs=5 * count).value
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
            if site := self.runner.run(partial(find, self.subject, given), runs=4 * WATCHED_RUNS, confirm=False).value:
                return site
        return None

    def _note_that_samples_meet(self, site: Site) -> None:
        summary = "Samples of one micro-batch affect each other, so the update rightly depends on how they are grouped."
        advice = "Accumulating is then not the same as one large batch. Keep the micro-batches large enough."
        self._report("samples_meet", When.REMARK, site, summary, advice)

    def _in_other_orders(self, given: Step) -> list[Tried[Step]]:
        """Up to the first that does not agree. None is tried if the samples are alike, which would prove nothing."""
        tried: list[Tried[Step]] = []
        if not isinstance(self.judge.first_reference(given), Verdict):
            is_vacuous = self.judge.agrees_at_once(given.with_samples([0] * len(given.samples)))
            for step in () if is_vacuous else samples.other_orders(given):
                tried.append(Tried(step, self.verdict(step)))
                if tried[-1].verdict.status != "ok":
                    break
        return tried

    def _that_samples_count(self, step: Step) -> None:
        steps, first, weights = self.steps, None, None
        is_one_update = (
            sum(each.call == step.calls and each.optimizer == steps.updates[0].optimizer for each in steps.updates) == 1
        )
        for given in samples.readings(self.subject, step, steps.micro_batches):
            if not (tried := self._in_other_orders(given)):
                continue
            if tried[-1].verdict.status == "ok":
                self.search.tried += tried
                if given.batch and not (given.batch.axes or given.lists) and given.batch.size == steps.micro_batches:
                    self.ledger.not_judged("samples in another micro-batch", Reason.UNSUPPORTED, WHOLE)
                with suppress(OutOfTime):
                    if self.examination.by_name:
                        self._weigh(given, tried[0].variant)
                return
            if tried[-1].verdict.status in OF_VALUES and is_one_update and not first:
                weights = self._weigh(given, *dict.fromkeys([tried[-1].variant, *samples.other_orders(given)]))
                dropped = weights.ignored_places() if weights and weights.shares else self._dropped(given)
                if dropped and self._count_later(given, dropped):
                    self.ledger.not_judged(SAMPLES, Reason.UNSUPPORTED, PICKS)
                    return
                if self._blame_the_order(given, tried[-1], weights, dropped):
                    self.search.tried += tried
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
        elif self.runner.run(partial(uses_a_generator, self.subject, given), runs=WATCHED_RUNS).value:
            verdict = not_judged(Reason.RANDOM, RANDOM)
        elif is_split and self.steps.passes > 1:
            summary = f"The update depends on a sample's micro-batch. {tried.variant.name.capitalize()}, "
            summary += f"{what_differs(self.subject, tried.verdict)}."
            advice = "That is right only for a loss that is no sum over the samples, such as a ratio of sums."
            self._report("order_matters", When.DOUBTFUL, next(iter(self.steps.reductions), None), summary, advice)
            self.search.tried.append(tried)
            return
        else:
            verdict = not_judged(Reason.UNSUPPORTED, UNEXPLAINED)
        self.ledger.not_judged(SAMPLES, Reason(verdict.why), verdict.detail)

    def _that_the_loss_scale_cancels(self, step: Step) -> None:
        growth = self.runner.run(
            partial(samples.growth_at_half_the_scale, self.subject, step), runs=4 * step.calls
        ).value
        found = []
        if growth and abs(growth - 1) > SCALE_SHOWS:
            summary = (
                f"The update depends on the loss scale: at half of it, the gradient is {growth:.3g} times as large."
            )
            advice = "Call scaler.unscale_(optimizer) before you clip or change the gradients."
            found = [
                findings.fault(
                    self.examination, "scaled_gradient", When.AS_GIVEN, self.steps.first_edit, summary, advice
                )
            ]
        self._claim(SCALE, found, "" if growth and math.isfinite(growth) else "it gives no gradient at another scale.")

    def _that_checkpoints_change_nothing(self, step: Step) -> None:
        given = replace(step, checkpoints="as given", label="with checkpointing")
        outcome = self.runner.run(partial(checkpoints_of, self.subject, given), runs=4)
        if not (found := outcome.value) or (found.error and not found.sites):
            failure = found.error if found else outcome.message
            self.leave_out("checkpointing", Reason.RUN_FAILED, f"the run failed: {failure}")
            return
        self.checkpoints = found.sites
        if not found.sites:
            return
        plain = self.runner.run(partial(checkpoints_of, self.subject, step), runs=4).value
        if plain and not plain.error and plain.generators != found.generators:
            self.draw = (
                self.runner.run(partial(first_draw, self.subject, step), runs=WATCHED_RUNS).value or found.sites[0]
            )
        self.judge.first_reference(step)
        self.search.run([given])
        if self.draw and not self.search.groups:
            summary = "With checkpointing the step draws its random numbers twice, so later steps get other ones."
            advice = "Pass preserve_rng_state=True, and draw from your own generators outside the checkpoint."
            self._report("other_draws", When.DOUBTFUL, self.draw, summary, advice)

    def explore(self) -> None:
        outcome = self.runner.run(partial(watch, self.subject), runs=3 * WATCHED_RUNS)
        if not outcome.value:
            return self.leave_out(self.title, Reason.RUN_FAILED, f"several steps in a row failed: {outcome.message}")
        steps = self.steps = outcome.value
        if not steps.updates:
            return self.leave_out(self.title, Reason.UNSUPPORTED, self._why_no_more_updates())
        self._that_it_trains()
        step = Step(calls=steps.updates[0].call)
        if any(update.with_gradient for update in steps.updates if update.call == step.calls):
            if self.subject.scales_its_loss and steps.received:
                self._that_the_loss_scale_cancels(step)
            self._that_samples_count(step)
        is_told = any(fault.kind == "mean_of_means" for fault in self.ledger.faults)
        if (uneven := self._uneven_mean()) and steps.passes > 1 and not is_told:
            # Otherwise each mean may be of one sample or one task, and those may be meant to count the same.
            when = When.AS_GIVEN if samples.come_as_a_list(self.subject, steps.micro_batches) else When.DOUBTFUL
            self._report("mean_of_means", when, uneven[0], f"A mean of means. {uneven[1]}", DIVIDE_ONCE)
        if steps.batch_norms and max(steps.passes, step.calls) > 1:
            self._note_that_samples_meet(steps.batch_norms[0])
        return self._that_checkpoints_change_nothing(step)

    def causes(self, tried: Tried[Step]) -> list[Cause]:
        """What is written twice has its module for a cause. Failing all else, it is the checkpoint itself."""
        first = tried.verdict.differences[0].ref if tried.verdict.differences else None
        if self.draw:
            return [Cause(Place(self.draw))]
        if self.passes(replace(tried.variant, checkpoints="use_reentrant=False")):
            return [Cause(Place(self.checkpoints[0]))]
        if first and first.kind in ("tensor", "stored"):
            module = first.name(self.subject).rpartition(".")[0]
            norms = (site for site in self.steps.batch_norms if site.module == module)
            return [Cause(Place(next(norms, replace(self.checkpoints[0], module=module or None))))]
        return super().causes(tried)[:1] or [Cause(Place(self.checkpoints[0]))]

    def script(self, tried: Tried[Step], place: Place | None) -> Script:
        return Script(why_not="it takes your whole step, run with and without checkpointing")

    def remedies(self, group: Group[Step]) -> Iterator[tuple[str, Step]]:
        for how in REMEDIES:
            yield f"Pass {how} to checkpoint.", replace(group.smallest.variant, checkpoints=how)

    def remedy(self, group: Group[Step]) -> str:
        module = (group.place and group.place.site.module) or "that part"
        return super().remedy(group) or f"A checkpoint runs its function twice. Leave {module} out of it."

    def faults(self) -> list[Fault]:
        if self.search.groups:  # a reentrant checkpoint runs under no_grad, and that is no way to freeze
            self.ledger.faults[:] = [
                each for each in self.ledger.faults if each.data.get("op") or each.kind != "graph_cut"
            ]
        return [self.fault(group, When.AS_GIVEN) for group in self.search.groups]

    def rows(self) -> list[dict[str, Any]]:
        faulty = next((each for each in reversed(self.search.tried) if each.verdict.status in FAULTS), None)
        parted = [
            {
                "check": "parts",
                "variant": faulty.variant.name,
                "where": each.ref.name(self.subject),
                "difference": each.share,
            }
            for each in (faulty.verdict.differences if faulty else ())
            if faulty
        ]
        return sorted([*self.table, *super().rows()], key=lambda row: row["check"]) + parted
