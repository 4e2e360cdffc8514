"""The op at which two runs part, and the program that shows it. For a probe's own process."""

from dataclasses import replace

from torch import Tensor

from kernelscope.calls.subject import Subject
from kernelscope.calls.tensors import same
from kernelscope.checks.repeat.variants import Threads
from kernelscope.engine.observe import FILLS
from kernelscope.engine.recording import Recording, last_spoiled, one_pass, way_back, worst
from kernelscope.engine.scripts.program import Program, program_at
from kernelscope.engine.scripts.text import Harness
from kernelscope.engine.trail import Place
from kernelscope.engine.variant import Ref

# A race need not show in every run.
TRIES = 6


def _unequal(own: Tensor, other: Tensor) -> float:
    return float(not same(own, other))


def _parting(ours: Recording, theirs: Recording, ref: Ref) -> Place | None:
    if ref.kind != "output":
        for key, event in ours.events.items():
            other = theirs.events.get(key)
            # New memory rightly holds anything until it is written.
            if not other or "empty" in event.place.site.op or worst(event.inputs, other.inputs, _unequal) is not None:
                continue
            if worst(event.outputs, other.outputs, _unequal) is not None:
                return event.place
        return None
    start = ours.last_to_touch(ref) or last_spoiled(ours, theirs, _unequal)
    culprit = start and way_back(start, theirs, _unequal)[-1]
    return culprit.place if culprit and culprit in ours.calls else None


def where_runs_part(subject: Subject, variant: Threads, ref: Ref) -> Place | None:
    options = one_pass(subject, gradients=ref.is_gradient)
    theirs = Recording(subject).run(variant, options)
    for attempt in range(TRIES):
        ours = Recording(subject).run(variant, replace(options, fill=FILLS[(attempt + 1) % 2]))
        if place := _parting(ours, theirs, ref):
            return place
    return None


def program(subject: Subject, variant: Threads, place: Place, is_fatal: bool) -> Program:
    recording = Recording(subject, stop_at=place if is_fatal else None)
    return program_at(recording.run(variant, one_pass(subject, gradients=place.backward)), place)


def harness(variant: Threads, share: float, gradients: bool) -> Harness:
    control = f"torch.set_num_threads({variant.reference().count})\nexpected = run(f, inputs())"
    fault = "compare(run(f, inputs()), expected)"
    if variant.again:
        return Harness(control, f"for _ in range(100):\n    {fault}", 0, gradients, keeps_sizes=True)
    return Harness(control, f"torch.set_num_threads({variant.count})\n{fault}", share, gradients)
