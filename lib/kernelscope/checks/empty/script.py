"""A fault on an empty input as a whole program, and the op behind a wrong result."""

from functools import partial

from kernelscope.calls.subject import Subject
from kernelscope.checks.empty.sizes import Resized, Sizes
from kernelscope.checks.empty.verdict import EmptyVerdict
from kernelscope.engine.observe import FILLS
from kernelscope.engine.recording import Recording, Value, ancestors, one_pass
from kernelscope.engine.scripts.program import MAX_STEPS, Program, program_at, program_of
from kernelscope.engine.scripts.shrinking import Script, script_for
from kernelscope.engine.scripts.text import Harness
from kernelscope.engine.trail import WATCHED_RUNS, Event, Place
from kernelscope.engine.verdict import wording
from kernelscope.measure.heap import M_PERTURB

RUN = "run(f, inputs())"

UNWRITTEN = f"""\
import ctypes
results = []
for byte in {FILLS}:
    ctypes.CDLL(None).mallopt({M_PERTURB}, byte ^ 255)  # glibc fills new memory with this byte
    results.append({RUN})
ctypes.CDLL(None).mallopt({M_PERTURB}, 0)
torch.testing.assert_close(*results, rtol=0, atol=0, equal_nan=True)"""

Shape = tuple[int, ...]


def _recorded(subject: Subject, variant: Resized, backward: bool, stop_at: Place | None = None) -> Recording:
    return Recording(subject, stop_at=stop_at).run(variant, one_pass(subject, gradients=backward))


def _expected(as_given: Value, doubled: Value) -> Shape:
    return tuple(2 * once - twice for once, twice in zip(as_given.tensor.shape, doubled.tensor.shape, strict=False))


def first_wrong_shape(subject: Subject, empty: Resized, given: int) -> tuple[Place, Shape] | None:
    """The first op whose result leaves the line through the given size and its double, and the shape on that line."""
    none, once, twice = (_recorded(subject, empty.at(empty.axes, n * given), False).events for n in range(3))
    for key, event in none.items():
        if event.of_output is not None:
            continue
        if key in once and key in twice and event.outputs and once[key].outputs and twice[key].outputs:
            expected = _expected(once[key].outputs[0], twice[key].outputs[0])
            if min(expected, default=0) >= 0 and event.outputs[0].tensor.shape != expected:
                return event.place, expected
    return None


def _program(subject: Subject, empty: Resized, verdict: EmptyVerdict, backward: bool) -> Program:
    recording = _recorded(subject, empty, backward, verdict.place if verdict.status == "crash" else None)
    if verdict.place:
        return program_at(recording, verdict.place)
    last: Event[Value] | None = recording.last_to_touch(verdict.where) if verdict.where else None
    last = last or next(reversed(recording.outputs.values()), None)
    return program_of(recording, [ancestors(last, MAX_STEPS)] if last else [])


def _harness(verdict: EmptyVerdict, backward: bool) -> Harness | None:
    if verdict.status == "raises":
        return Harness.of_exception("", RUN, wording(verdict.detail), gradients=backward)
    if verdict.status == "crash":
        return Harness("", RUN, gradients=backward, crashes=True)
    faults = {
        "nan": f"assert all(t.isfinite().all() for t in {RUN}), 'an empty input gives NaN or infinity'",
        "unwritten": UNWRITTEN,
        "dtype": f"got = {RUN}[-1].dtype\nassert got == {verdict.expected}, got",
    }
    if verdict.op_shape is not None:
        faults["shape"] = (
            f"got = {RUN}[0].shape\nassert got == {verdict.op_shape}, got  # which the other sizes lead to"
        )
    if backward and not verdict.expected:
        faults["value"] = f"assert not any(t.any() for t in {RUN}), 'a gradient from no elements is not 0'"
    if verdict.fault not in faults:
        return None
    return Harness("", faults[verdict.fault], gradients=backward, keeps_sizes=True, keeps_ops=True)


def script(sizes: Sizes, empty: Resized, verdict: EmptyVerdict, backward: bool) -> Script:
    if verdict.status == "hang":
        return Script(why_not="it would never end")
    if not (harness := _harness(verdict, backward)):
        return Script(why_not="the right answer is known only from runs of your whole call")
    record = partial(_program, sizes.subject, empty, verdict, backward)
    return script_for(record, harness, sizes.runner, runs=WATCHED_RUNS)
