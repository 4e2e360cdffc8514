"""Finding what torch compiles wrongly: by compiling fewer and fewer modules, and then fewer and fewer ops.

Watching every op would change what is fused, so only the final result of each part is judged.
"""

import importlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from torch.nn.modules.module import register_module_forward_pre_hook

from kernelscope.call.subject import Subject
from kernelscope.call.walk import outermost
from kernelscope.checks.compile.history import History
from kernelscope.checks.compile.variants import Compiled
from kernelscope.engine.observe import Options, observe
from kernelscope.engine.recording import Recording, one_pass
from kernelscope.engine.scripts.ops import NotPlain, literal
from kernelscope.engine.scripts.program import Program, program_of
from kernelscope.engine.scripts.text import Harness
from kernelscope.engine.variant import Plain, Ref
from kernelscope.engine.verdict import Verdict

# More ops than this are not compiled again and again for a script.
MAX_OPS = 200

SHARED = """\
def shared(f):  # for each result and argument, whether they are in the same memory
    args = inputs()
    return [y.untyped_storage().data_ptr() == x.untyped_storage().data_ptr() for y in f(*args) for x in args]
expected = shared(f)"""


def modules_that_run(subject: Subject, eager: Compiled) -> list[str]:
    called: dict[str | None, None] = {}
    with register_module_forward_pre_hook(lambda module, _: called.setdefault(subject.module_names.get(id(module)))):
        observe(subject, eager, Options(backward=False))
    return list(filter(None, called))


def narrowest_module(modules: Sequence[str], shows: Callable[[tuple[str, ...]], bool]) -> str | None:
    """The innermost module that shows the fault when nothing else is compiled."""
    culprit, candidates = None, outermost(modules)
    while candidates:
        halves = [candidates[: len(candidates) // 2], candidates[len(candidates) // 2 :]]
        if not (half := next((half for half in halves if half and shows(tuple(half))), None)):
            break
        candidates = half
        if len(half) == 1:
            culprit = half[0]
            candidates = outermost([name for name in modules if name.startswith(f"{culprit}.")])
    return culprit


def program(subject: Subject, eager: Compiled, module: str | None, gradients: bool, history: History | None) -> Program:
    eager = replace(eager, inputs=replace(eager.inputs, times=1))
    recording = Recording(subject).run(eager, one_pass(subject, gradients=gradients))
    events = [
        event for event in recording.calls if not module or f"{event.place.site.module}.".startswith(f"{module}.")
    ]
    if ends := [at for at, event in enumerate(events) if event.place.site.op == "backward"]:
        events = events[: ends[0]]
    events = [event for event in events if event.outputs]
    if len(events) > MAX_OPS:
        return Program(why_not=f"the fault could not be narrowed to fewer than {MAX_OPS} ops")
    found = program_of(recording, [events])
    return history.adapted(found) if history else found


def harness(keywords: dict[str, Any], verdict: Verdict, gradients: bool, history: History | None) -> Harness | None:
    """None if the keywords cannot be written out."""

    def written(value: Any) -> str:
        is_dict = isinstance(value, dict)
        return (
            f"{{{', '.join(f'{key!r}: {literal(item)}' for key, item in value.items())}}}"
            if is_dict
            else literal(value)
        )

    try:
        compiled = f"torch.compile({', '.join(['f', *(f'{name}={written(each)}' for name, each in keywords.items())])})"
    except NotPlain:
        return None
    earlier_calls, compiled = (history.calls(compiled), "compiled") if history else ("", compiled)
    found = Harness.of(verdict, Plain(compiled), Plain(), gradients=gradients)
    if any(each.sharing for each in verdict.differences[:1]):
        found = Harness(SHARED, f"assert shared({compiled}) == expected, 'the memory is shared in one run only'")
    keeps_sizes = history is not None and history.change.dim is not None
    return found and replace(found, fault=earlier_calls + found.fault, is_compiled=True, keeps_sizes=keeps_sizes)


def is_same_to_torch(subject: Subject, variant: Compiled, ref: Ref) -> bool | None:
    """The verdict of the rule that torch's maintainers go by, with a float64 run where the call admits one."""
    same = importlib.import_module("torch._dynamo.utils").same
    runs = [(variant.reference(), Options()), (variant, Options()), (variant.reference(), Options(in_float64=True))]
    eager, compiled, exact = (observe(subject, *run).values.get(ref) for run in runs)
    if eager is None or compiled is None:
        return None
    return eager.shape == compiled.shape and bool(
        same(eager, compiled, exact, equal_nan=True, log_error=lambda *_: None)
    )
