"""Where a step checkpoints, and what it draws there. For a probe's own process."""

import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

from torch.utils import checkpoint as torch_checkpoint

from kernelscope.call.call import Call
from kernelscope.call.dispatch import RandomState, random_state
from kernelscope.call.sites import Site, intercepted, site_of
from kernelscope.call.subject import Subject
from kernelscope.checks.training.variants import Step, checkpointing
from kernelscope.engine.observe import FORWARD, forms


class Checkpoints(NamedTuple):
    sites: list[Site]
    generators: list[RandomState]  # as the step leaves them
    error: str


def checkpoints_of(subject: Subject, step: Step) -> Checkpoints:
    sites, states = [], []

    def note(function: Any) -> None:
        site = site_of(Call(function, (), {}), subject.module_names)
        sites.append(replace(site, op="checkpoint", module=subject.module_names.get(id(function), site.module)))

    @contextmanager
    def listening() -> Iterator[None]:
        with checkpointing("as given", note):
            yield
        states.append(random_state(subject.state.generators))

    return Checkpoints(sites, states, forms(subject, step, replace(FORWARD, around=listening)).error)


def first_draw(subject: Subject, step: Step) -> Site | None:
    """The first op inside a checkpoint that draws random numbers."""
    sites: list[Site] = []

    def look(op: Call) -> Any:
        files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe()))
        if sites or torch_checkpoint.__file__ not in files:
            return op()
        before = random_state(subject.state.generators)
        output = op()
        if random_state(subject.state.generators) != before:
            sites.append(site_of(op, subject.module_names))
        return output

    forms(subject, step, replace(FORWARD, around=lambda: intercepted(look)))
    return next(iter(sites), None)
