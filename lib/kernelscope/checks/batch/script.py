"""A fault in another batch as a whole program: one op, on a tensor and on a part of it."""

import re
from dataclasses import replace
from functools import partial

import torch

from kernelscope.call.subject import Subject
from kernelscope.checks.batch.variants import Corners
from kernelscope.engine.cause import Cause
from kernelscope.engine.observe import FORWARD
from kernelscope.engine.recording import Recording
from kernelscope.engine.scripts.program import Program, ScriptTensor, Statement, program_of
from kernelscope.engine.scripts.shrinking import NOT_TRACED, Script, script_for
from kernelscope.engine.scripts.text import OTHER_ARGUMENTS, Harness
from kernelscope.worker.runner import Runner


def squeezed_dims(cause: Cause | None) -> tuple[int, ...] | None:
    """If the op drops the batch, the dimensions that it drops from a larger one."""
    if not (cause and cause.inputs and cause.outputs and cause.place.site.op.startswith("squeeze")):
        return None
    return tuple(dim for dim, size in enumerate(cause.inputs[0][1]) if size == 1)


def _in_both_sizes(large: Statement, small: Statement, from_the_end: bool) -> Statement | None:
    """The larger run's op, with what turns its arguments into the smaller run's."""
    inputs = []
    for own, other in zip(large.inputs, small.inputs, strict=False):
        sizes = zip(other.values.shape, own.values.shape, strict=False)
        slices = [":" if size >= whole else f"-{size}:" if from_the_end else f":{size}" for size, whole in sizes]
        index = re.sub(r"(, :)+$", "", ", ".join(slices))
        fixed = tuple(dim for dim, each in enumerate(slices) if each != ":")
        inputs.append(replace(own, geometry=None, in_other_run=f"{{}}[{index}]" if fixed else "{}", fixed_dims=fixed))
    pieces, others = (re.split(r"(?<![\w.{])(\d+)(?![\w.}])", step.text) for step in (large, small))
    if pieces[::2] != others[::2]:
        return None
    for at, (size, other_size) in enumerate(zip(pieces, others, strict=True)):
        if size != other_size:
            pieces[at] = f"{{{len(inputs)}}}"
            inputs.append(ScriptTensor(-1000 - at, torch.zeros(()), name="n", source=size, in_other_run=other_size))
    return replace(large, text="".join(pieces), inputs=tuple(inputs))


def _program(subject: Subject, pair: Corners, key: object) -> Program:
    recordings = [Recording(subject).run(variant, FORWARD) for variant in (pair.ours, pair.theirs)]
    if not all(key in recording.events for recording in recordings):
        return Program(why_not="the two batches take different paths through your code")
    few, many = (program_of(recording, [[recording.events[key]]]) for recording in recordings)
    if not (few.windows and many.windows):
        return many
    step = _in_both_sizes(many.windows[0][0], few.windows[0][0], pair.from_the_end)
    return replace(many, windows=[(step,)] if step else [])


def script(subject: Subject, runner: Runner, cause: Cause | None, share: float) -> Script:
    if not (cause and isinstance(pair := cause.pair, Corners)):
        return Script(why_not=NOT_TRACED)
    control = "args = inputs()\nexpected = run(f, inputs())"
    fault = f"got = run(f, {OTHER_ARGUMENTS})  # a part of the same input\n"
    if any(pair.lengths):
        control += "  # a padded sample"
        fault = f"got = run(f, {OTHER_ARGUMENTS})  # the items cut off here are padding, and should not count\n"
    if squeezed_dims(cause) is not None:
        harness = Harness(control, f"{fault}assert got[0].ndim == expected[0].ndim, (got[0].shape, expected[0].shape)")
    else:
        part = "slice(-n, None)" if pair.from_the_end else "slice(n)"
        overlap = f"[b[tuple({part} for n in a.shape)] for a, b in zip(got, expected)]"
        harness = Harness(control, f"{fault}compare(got, {overlap})", share)
    return script_for(partial(_program, subject, pair, cause.key), harness, runner)
