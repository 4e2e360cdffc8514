"""The faults that a few steps in a row show by themselves: no gradient, an old one, or weights that do not move."""

import gc
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import nn
from torch.optim import Optimizer

from kernelscope.call.sites import Site
from kernelscope.call.subject import Subject
from kernelscope.checks.training.cuts import Cuts, cuts, flat_spots
from kernelscope.checks.training.updates import Steps, Update, weights_of
from kernelscope.engine.examination import Examination
from kernelscope.engine.findings import fault_at
from kernelscope.engine.trail import WATCHED_RUNS, Place
from kernelscope.engine.verdict import percent
from kernelscope.quantities import some
from kernelscope.results.ledger import Fault, When

# Where fewer of the 16-bit weights move than this, only those that happen to lie near 0 are trained.
FEW_MOVE = 0.2

ADD_THEM = "Build the optimizer after the last change to the model, from the parameters() of all that you train."
CLEAR_ONCE = "Call zero_grad once for each update: after the optimizer's step, or before the first backward pass."


def fault(
    examination: Examination, kind: str, when: When, site: Site | None, summary: str, advice: str, **data: Any
) -> Fault:
    return fault_at("training", examination.name, kind, when, Place(site) if site else None, summary, advice, **data)


@dataclass
class StepFaults:
    examination: Examination
    steps: Steps

    def _fault(self, kind: str, when: When, site: Site | None, paths: Collection[str], text: str, advice: str) -> Fault:
        """`text` has a place for the names of the weights."""
        names = [each.name for path, each in self.examination.subject.operands.items() if path in paths]
        summary = text.replace("{}", some(names, "weight"))
        return fault(self.examination, kind, when, site, summary, advice, weights=names)

    def _elements(self, paths: Collection[str]) -> int:
        return sum(self.examination.subject.operands[path].values.numel() for path in paths)

    def _unowned(self) -> set[str]:
        """Parameters that get gradients and that nothing updates. An optimizer that the call never meets counts too."""
        operands, steps = self.examination.subject.operands, self.steps
        paths = steps.received.difference(
            steps.written, steps.left_behind, *(update.weights for update in steps.updates)
        )
        paths = {path for path in paths if operands[path].role == "parameter"}
        optimizers = [each for each in gc.get_objects() if issubclass(type(each), Optimizer)] if paths else []
        owned = {id(weight) for each in optimizers if "param_groups" in vars(each) for weight in weights_of(each)}
        return {path for path in paths if id(operands[path].holder) not in owned}

    def _unregistered(self, paths: set[str], fed: set[str]) -> set[str]:
        """Those that a model in training holds in a plain list or dict."""
        subject, found = self.examination.subject, set[str]()
        trained = {id(subject.operands[path].holder) for path in fed}
        for node in subject.reached.of_type(nn.Module) if paths else ():
            if trained & (registered := set(map(id, node.value.parameters()))):
                inside = (path for path in paths if subject.operands[path].name.startswith(f"{node.name}."))
                found.update(path for path in inside if id(subject.operands[path].holder) not in registered)
        return found

    def idle_optimizers(self) -> list[str]:
        """They may step less often, or in another call."""
        subject, stepped = self.examination.subject, {update.optimizer for update in self.steps.updates}
        waiting = {id(subject.operands[path].holder) for path in self.steps.received - self.steps.written}
        waiting -= {id(subject.operands[path].holder) for update in self.steps.updates for path in update.weights}
        optimizers = (node for node in subject.reached.of_type(Optimizer) if node.name not in stepped)
        return [node.name for node in optimizers if waiting.intersection(map(id, weights_of(node.value)))]

    def gradients(self) -> Iterator[Fault]:
        steps, unowned = self.steps, self._unowned()
        fed = {path for update in steps.updates for path in update.with_gradient}
        starved = {path for update in steps.updates for path in update.weights} - fed
        # Weights have their model's name if they have a model.
        strays = {path for path in starved - steps.received if ".param_groups[" in path}
        for update in {each.optimizer: each for each in steps.updates}.values():
            if not fed.isdisjoint(update.weights) or (unowned and update.weights):
                continue
            if update.cleared:
                text = f"{update.optimizer} gets no gradients: those of {{}} are cleared before its step."
                site = next(iter(update.cleared.values()))
                yield self._fault("no_gradient", When.AS_GIVEN, site, update.cleared, text, CLEAR_ONCE)
            elif not (fed or steps.received.intersection(update.weights)):
                what = "no backward pass reaches {}" if update.weights else "all of its weights are frozen"
                advice = "Give it the weights that the loss is computed from, and call backward() before its step."
                text = f"{update.optimizer} gets no gradients: {what}."
                yield self._fault("no_gradient", When.AS_GIVEN, update.site, update.weights, text, advice)
        if unowned and (strays or not fed):
            update = next((each for each in steps.updates if strays.intersection(each.weights)), steps.updates[0])
            text = (
                f"{update.optimizer} holds weights that get no gradient, and not {{}}, which the loss is computed from."
            )
            yield self._fault("other_weights", When.AS_GIVEN, update.site, unowned, text, ADD_THEM)
        elif unregistered := self._unregistered(unowned, fed):
            text = "The model's parameters() leave out {}, so the gradients that are computed there train nothing."
            advice = "Keep layers in an nn.ModuleList or nn.ModuleDict, and weights in an nn.ParameterList."
            yield self._fault("not_optimized", When.AS_GIVEN, None, unregistered, text, advice)
        elif unowned:
            # To train a small part of a model and leave the rest unfrozen only wastes time.
            when = When.DOUBTFUL if self._elements(unowned) < self._elements(fed) else When.REMARK
            text = "No optimizer holds {}, so the gradients that are computed there train nothing."
            advice = f"{ADD_THEM} If they are meant to stay, call requires_grad_(False) on them."
            yield self._fault("not_optimized", when, None, unowned, text, advice)
        yield from self._cut_off(cuts, starved - steps.received)
        yield from self._cut_off(flat_spots, starved & steps.received if steps.has_flat_ops else set())

    def _cut_off(self, find: Callable[[Subject, set[str]], Cuts], paths: set[str]) -> Iterator[Fault]:
        """A head that the loss does not depend on is no fault, and no_grad is a way to freeze."""
        probe = partial(find, self.examination.subject, paths)
        found = self.examination.runner.run(probe, runs=2 * WATCHED_RUNS).value if paths else None
        for site, weights in (found or {}).items():
            text = f"The loss depends on {{}}, but no gradient gets there{'' if site.op else ': gradients are off'}."
            advice = "Keep the graph whole there. If they are meant to stay, call requires_grad_(False) on them."
            yield self._fault("graph_cut", When.AS_GIVEN if site.op else When.REMARK, site, weights, text, advice)

    def left_over(self) -> Iterator[Fault]:
        for update in {each.optimizer: each for each in self.steps.updates if each.left_over}.values():
            text = "The gradient of {} still holds a part from the step before, which the next update uses."
            advice = f"Call {update.optimizer}.zero_grad() before the first backward pass of each of its updates."
            yield self._fault("left_over", When.AS_GIVEN, update.site, update.left_over, text, advice)

    def micro_steps(self) -> Iterator[Fault]:
        for update in [each for each in self.steps.updates if each.cleared_between_calls and each.with_gradient][:1]:
            text = "Of the calls that make one update, only the last counts: the gradients of the others are cleared."
            site = next(iter(update.cleared.values()))
            yield self._fault("samples_dropped", When.AS_GIVEN, site, update.cleared, text, CLEAR_ONCE)

    def movement(self) -> Iterator[Fault]:
        if paths := self.steps.left_behind:
            text = "The optimizer updates a copy of {}, and the model never gets the new values."
            advice = "Copy them back into the model after each of the optimizer's steps."
            yield self._fault("stuck", When.AS_GIVEN, self.steps.updates[0].site, paths, text, advice)
        for update in {each.optimizer: each for each in self.steps.updates if each.with_gradient}.values():
            stuck = partial(self._fault, "stuck", site=update.site, paths=update.with_gradient)
            if is_warming_up(update):
                if self.steps.steps_a_scheduler and not any(each.rate for each in self.steps.updates):
                    text = "The scheduler keeps the learning rate at 0, so {} cannot move."
                    yield stuck(When.DOUBTFUL, text=text, advice="Look at the schedule, and at its number of steps.")
            elif not update.rate:
                text = f"The learning rate of {update.optimizer} is 0, so {{}} cannot move."
                yield stuck(
                    When.DOUBTFUL if self._others_move(update) else When.AS_GIVEN, text=text, advice="Raise it."
                )
            elif update.rounds_coarsely and update.moved < FEW_MOVE:
                text = (
                    f"The update is rounded away in 16 bits: only {percent(update.moved)} of the elements of {{}} move."
                )
                yield stuck(When.AS_GIVEN, text=text, advice="Keep the weights in float32, and use autocast.")
            elif not any(each.moved for each in self.steps.updates if each.optimizer == update.optimizer):
                text = f"{update.optimizer} has gradients for {{}}, and changes nothing."
                advice = (
                    f"The learning rate is {update.rate:.3g}. See that the update is written to the weights in place."
                )
                yield stuck(When.AS_GIVEN, text=text, advice=advice)

    def _others_move(self, update: Update) -> bool:
        return any(each.moved for each in self.steps.updates if each is not update)


def is_warming_up(update: Update) -> bool:
    """Whether a schedule may be why its weights hardly move."""
    hardly_moves = update.moved < FEW_MOVE if update.rounds_coarsely else not update.moved
    return hardly_moves and update.rate < update.scheduled_rate
