"""Dropout that stays on in eval mode. Every run replays its random numbers, so no comparison would show it."""

from dataclasses import dataclass, field
from typing import Any

from kernelscope.call.call import Call
from kernelscope.call.dispatch import random_state
from kernelscope.call.subject import Subject
from kernelscope.engine.observe import FORWARD
from kernelscope.engine.trail import Event, Place, Trail
from kernelscope.engine.variant import Variant


@dataclass
class _Watch(Trail[None]):
    found: list[Place] = field(default_factory=list)

    def make(self, event: Event[None], op: Call) -> Any:
        site, before = event.place.site, random_state(())
        output = super().make(event, op)
        may_drop = "dropout" in site.op or "attention" in site.op
        if may_drop and site.module and random_state(()).of_torch != before.of_torch:
            self.found += [] if self.subject.reached.named_modules[site.module].training else [event.place]
        return output


def dropout_in_eval_mode(subject: Subject) -> list[Place]:
    """For a probe's own process."""
    return _Watch(subject).run(Variant(), FORWARD).found
