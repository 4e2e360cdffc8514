"""A fault on an empty input as a whole program, and the op behind a wrong result."""

from functools import partial

from kernelscope.call.subject import Subject
from kernelscope.checks.empty.variants import Emptied
from kernelscope.engine.cause import Cause
from kernelscope.engine.observe import FILLS
from kernelscope.engine.recording import Recording, Value, ancestors, one_pass
from kernelscope.engine.scripts.program import MAX_STEPS, Program, program_at, program_of
from kernelscope.engine.scripts.shrinking import NEVER_ENDS, Script, script_for
from kernelscope.engine.scripts.text import Harness
from kernelscope.engine.search import Tried
from kernelscope.engine.trail import Event, Place
from kernelscope.engine.variant import Plain
from kernelscope.engine.verdict import Verdict
from kernelscope.measure.heap import M_PERTURB
from kernelscope.worker.runner import Runner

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


def _recorded(subject: Subject, variant: Emptied, stop_at: Place | None = None) -> Recording:
    return Recording(subject, stop_at=stop_at).run(variant, one_pass(subject, gradients=variant.backward))


def _expected(as_given: Value, doubled: Value) -> Shape:
    return tuple(2 * once - twice for once, twice in zip(as_given.tensor.shape, doubled.tensor.shape, strict=False))


def first_wrong_shape(subject: Subject, empty: Emptied) -> Cause | None:
    """The first op whose result leaves the line through the given size and its double, with the shape on that line."""
    none, once, twice = (
        _recorded(subject, empty.at(empty.cut.axes, n * empty.dimension.size)).events for n in range(3)
    )
    for key, event in none.items():
        if event.of_output is not None:
            continue
        if key in once and key in twice and event.outputs and once[key].outputs and twice[key].outputs:
            got, expected = tuple(event.outputs[0].tensor.shape), _expected(once[key].outputs[0], twice[key].outputs[0])
            if min(expected, default=0) >= 0 and got != expected:
                return Cause(event.place, outputs=((got, expected),))
    return None


def _program(subject: Subject, tried: Tried[Emptied], place: Place | None) -> Program:
    recording = _recorded(subject, tried.variant, place if tried.verdict.status == "crash" else None)
    if place:
        return program_at(recording, place)
    touching = (recording.last_to_touch(difference.ref) for difference in tried.verdict.differences)
    last: Event[Value] | None = next(touching, None) or next(reversed(recording.outputs.values()), None)
    return program_of(recording, [ancestors(last, MAX_STEPS)] if last else [])


def _harness(verdict: Verdict, cause: Cause | None) -> Harness | None:
    if ending := Harness.of(verdict, Plain(), None, gradients=verdict.backward):
        return ending
    faults = {
        "nan": f"assert all(t.isfinite().all() for t in {RUN}), 'an empty input gives NaN or infinity'",
        "unwritten": UNWRITTEN,
        "dtype": f"got = {RUN}[-1].dtype\nassert got == {verdict.evidence}, got",
    }
    for _, expected in cause.outputs if cause else ():
        faults["shape"] = f"got = {RUN}[0].shape\nassert got == {expected}, got  # which the other sizes lead to"
    if verdict.backward and not verdict.evidence:
        faults["value"] = f"assert not any(t.any() for t in {RUN}), 'a gradient from no elements is not 0'"
    if verdict.why not in faults:
        return None
    return Harness("", faults[verdict.why], gradients=verdict.backward, keeps_sizes=True, keeps_ops=True)


def script(subject: Subject, runner: Runner, tried: Tried[Emptied], cause: Cause | None) -> Script:
    if tried.verdict.status == "hang":
        return Script(why_not=NEVER_ENDS)
    if not (harness := _harness(tried.verdict, cause)):
        return Script(why_not="the right answer is known only from runs of your whole call")
    return script_for(partial(_program, subject, tried, cause.place if cause else None), harness, runner)
