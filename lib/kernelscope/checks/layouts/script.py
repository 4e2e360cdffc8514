"""A layout's fault as a whole program."""

from dataclasses import replace
from functools import partial

from kernelscope.calls.subject import Subject
from kernelscope.checks.layouts.variants import Laid
from kernelscope.engine.placement import GUARD_VALUE
from kernelscope.engine.scripts.program import recorded_program
from kernelscope.engine.scripts.shrinking import NOT_TRACED, Script, script_for
from kernelscope.engine.scripts.text import Harness, share_of
from kernelscope.engine.search import Tried
from kernelscope.engine.trail import Place
from kernelscope.engine.verdict import OF_VALUES, Verdict, wording
from kernelscope.process.runner import Runner

CONTIGUOUS = "expected = run(f, [t.clone(memory_format=torch.contiguous_format) for t in inputs()])"
LAID_OUT = "run(f, inputs())"

OVERRUN = f"""\
args = [lay(t, t.stride(), t.storage_offset() + 64) for t in inputs()]
run(f, args)
for t in args:
    memory = t.new_empty(0).set_(t.detach().fill_({GUARD_VALUE}).untyped_storage())
    assert (memory == memory.new_full((), {GUARD_VALUE})).all(), 'memory outside the tensor was written'"""


def _harness(verdict: Verdict, gradients: bool) -> Harness:
    if verdict.status in OF_VALUES:
        return Harness(CONTIGUOUS, f"compare({LAID_OUT}, expected)", share_of(verdict), gradients, keeps_scale=True)
    if verdict.status == "raises":
        return Harness.of_exception(CONTIGUOUS, LAID_OUT, wording(verdict.detail), gradients=gradients)
    if verdict.status == "crash":
        return Harness(CONTIGUOUS, LAID_OUT, gradients=gradients, crashes=True)
    return Harness(CONTIGUOUS, OVERRUN, gradients=gradients, keeps_sizes=True)


def script(subject: Subject, runner: Runner, shown: Tried[Laid], place: Place | None) -> Script:
    verdict = shown.verdict
    if verdict.status == "hang":
        return Script(why_not="it would never end")
    if not place or not place.site.op:
        return Script(why_not=NOT_TRACED)
    harness = _harness(verdict, place.backward)
    if verdict.differences and verdict.differences[0].blames_the_reference:
        harness = replace(harness, keeps_sizes=True)
    record = partial(recorded_program, subject, shown.variant, place, verdict.status == "crash")
    return script_for(record, harness, runner)
