"""What a run does on the Python side, which no comparison of tensors shows. Only for a probe's own process."""

import dis
import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor

from kernelscope.calls.dispatch import eagerly
from kernelscope.calls.state import PythonState
from kernelscope.calls.subject import Subject
from kernelscope.calls.walk import globals_used
from kernelscope.plans.clones import codes_in, is_of_the_system
from kernelscope.plans.guard import Guard
from kernelscope.plans.signature import Arguments, Reads, Signature, roots_of
from kernelscope.plans.surroundings import Surroundings, describe
from kernelscope.speed.changed import Changed

# They are the same for every plan. A subject's copies in one process all have the same state.
_known: WeakKeyDictionary[PythonState, dict[Changed, tuple[Reads, dict[str, str]]]] = WeakKeyDictionary()


def _code_run(run: Callable[[], Any]) -> dict[CodeType, dict[str, Any]]:
    """Each function's code, with its globals."""
    scopes, before = dict[CodeType, dict[str, Any]](), sys.gettrace()

    def note(frame: FrameType, event: str, argument: Any) -> None:
        scopes[frame.f_code] = frame.f_globals

    sys.settrace(note)
    try:
        run()
    finally:
        sys.settrace(before)
    return scopes


def _changes(surroundings: Surroundings) -> tuple[set[str], dict[str, str]]:
    """The names of all that has changed, and the new values of what is no tensor or float. The judge compares those."""
    changing, values = set[str](), dict[str, str]()
    for table, now, names in surroundings.changes():
        has_grown = table.prefix is None and now.keys() != table.entries.keys()
        changing |= {table.name} if has_grown or f"{table.name}[length]" in names else names
        values |= {name: "" if isinstance(now.get(name), Tensor | float) else describe(now.get(name)) for name in names}
    return changing, values


def _of_the_baseline(subject: Subject, baseline: Changed) -> tuple[Reads, dict[str, str]]:
    if baseline not in (known := _known.setdefault(subject.state, {})):
        with subject.fresh(exactly=True) as fresh, eagerly():
            codes = [inner for code in _code_run(baseline.run(subject, fresh.call)) for inner in codes_in(code)]
        words = (word for code in codes for word in (code.co_name, *code.co_names, *code.co_consts))
        names = frozenset(word for word in words if isinstance(word, str) and word.isidentifier())
        if not (subject.habits.returns_graph or "_engine_run_backward" in names):
            names -= {"_backward_hooks", "_backward_pre_hooks"}
        with subject.fresh(exactly=True) as fresh, eagerly():
            surroundings = Surroundings(roots_of(fresh.call, Arguments(fresh.call).held), names, ())
            baseline.run(subject, fresh.call)()
            changing, values = _changes(surroundings)
        known[baseline] = Reads(names, frozenset(changing)), values
    return known[baseline]


def reads_of(subject: Subject, baseline: Changed) -> Reads:
    return _of_the_baseline(subject, baseline)[0]


def known_reads(subject: Subject) -> Reads:
    """Without a run, which may not fit in memory."""
    return next((reads for reads, _ in _known.get(subject.state, {}).values()), Reads())


def _stale_global(scopes: dict[CodeType, dict[str, Any]]) -> str | None:
    """A cloned function has globals of its own, so it and the others would not see what each other assign."""
    own = {code: scope for code, scope in scopes.items() if not is_of_the_system(scope.get("__name__"))}
    for code, scope in own.items():
        others = [each for each in own if own[each] is not scope and own[each].get("__name__") == scope.get("__name__")]
        for step in dis.get_instructions(code) if others else ():
            if step.opname == "STORE_GLOBAL" and any(step.argval in globals_used(other) for other in others):
                return str(step.argval)
    return None


def other_effects(subject: Subject, changed: Changed) -> str:
    """How its counters, logs and flags end up otherwise than its baseline's, or why it could not run a second time."""
    reads, expected = _of_the_baseline(subject, Changed(changed.baseline))
    with subject.fresh(exactly=True):
        pass  # timed runs leave counters as they are
    with subject.fresh(exactly=True) as fresh:
        guard = Guard(changed.plan, Signature.of(fresh.call, reads))
        surroundings = Surroundings(roots_of(fresh.call, held := Arguments(fresh.call).held), reads.names, ())
        guard.why_not_here(fresh.call, held)
        scopes = _code_run(changed.run(subject, fresh.call))
        values, obstacle = _changes(surroundings)[1], guard.why_not_here(fresh.call, held)
    if name := next((name for name in values | expected if values.get(name) != expected.get(name)), None):
        return f"it leaves {name} at another value"
    if name := _stale_global(scopes):
        return f"it would hide from other functions what the call assigns to the global variable {name}"
    return f"it could not run again: {obstacle}" if obstacle else ""
