"""The check of a training step: it trains, every sample counts, and checkpointing changes nothing."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from torch.optim import Optimizer

from kernelscope.call.sites import Site
from kernelscope.call.subject import Subject
from kernelscope.checks.training import findings, samples
from kernelscope.checks.training.checkpoints import checkpoints_of, first_draw
from kernelscope.checks.training.counting import Counting
from kernelscope.checks.training.findings import StepFaults, is_warming_up
from kernelscope.checks.training.updates import UPDATES, Steps, watch
from kernelscope.checks.training.variants import Checkpointing, Step
from kernelscope.engine.cause import Cause
from kernelscope.engine.checking import Checking
from kernelscope.engine.examination import Examination
from kernelscope.engine.findings import briefly
from kernelscope.engine.scripts.shrinking import Script
from kernelscope.engine.search import Group, Tried
from kernelscope.engine.trail import WATCHED_RUNS, Place
from kernelscope.engine.verdict import FAULTS
from kernelscope.quantities import plural
from kernelscope.results.ledger import Entry, Fault, Reason, When

# Gradients that are clipped while they are scaled double at half the scale. Underflow changes them by less than this.
SCALE_SHOWS = 0.5

GRADIENTS, MOVEMENT, FRESH = "the weights get gradients", "the weights move", "no gradient is left over"
EVERY_CALL, SCALE = "every micro-step counts", "the loss scale cancels out"
REMEDIES: tuple[Checkpointing, ...] = ("preserve_rng_state=True", "early_stop=False", "use_reentrant=False")

NO_OPTIMIZER = "it steps no torch.optim.Optimizer. Give it the whole step."
BASIS = "The step was compared with itself, so a loss that is the wrong one still passes."
ALL_ZERO = "every gradient is 0, so nothing trains. Look for inputs of 0, or for two factors that both start at 0."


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
            self.ledger.faults.append(
                findings.fault(self.examination, "other_draws", When.DOUBTFUL, self.draw, summary, advice)
            )

    def explore(self) -> None:
        outcome = self.runner.run(partial(watch, self.subject), runs=3 * WATCHED_RUNS)
        if not outcome.value:
            return self.leave_out(self.title, Reason.RUN_FAILED, f"several steps in a row failed: {outcome.message}")
        steps = self.steps = outcome.value
        if not steps.updates:
            return self.leave_out(self.title, Reason.UNSUPPORTED, self._why_no_more_updates())
        self._that_it_trains()
        step, counting = Step(calls=steps.updates[0].call), Counting(self, steps, self.table)
        if any(update.with_gradient for update in steps.updates if update.call == step.calls):
            if self.subject.scales_its_loss and steps.received:
                self._that_the_loss_scale_cancels(step)
            counting.try_other_orders(step)
        counting.look_at_the_micro_batches(step)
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
