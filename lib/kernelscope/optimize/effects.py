"""What a run does on the Python side, which no comparison of tensors shows. Only for a probe's own process."""

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from types import CodeType, FrameType, NoneType
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor
from torch.utils import _pytree as pytree

from kernelscope.call.call import Call
from kernelscope.call.dispatch import eagerly
from kernelscope.call.fingerprints import address_of
from kernelscope.call.sites import intercepted, op_name
from kernelscope.call.state import PythonState
from kernelscope.call.subject import Subject
from kernelscope.call.tensors import memory_of
from kernelscope.call.walk import is_installed
from kernelscope.plans.clones import codes_in, is_of_the_system
from kernelscope.plans.guard import Guard
from kernelscope.plans.signature import Arguments, Reads, Signature, roots_of
from kernelscope.plans.surroundings import BACKWARD_HOOKS, Surroundings, describe
from kernelscope.profile.changed_call import Changed, with_backward

# Code that uses these may read an attribute that it does not name.
READING_ANY = {"getattr", "hasattr", "vars", "__dict__"}

SETTING = {"set", "setitem", "iadd", "isub", "imul", "itruediv"}


@dataclass(frozen=True)
class _Baseline:
    reads: Reads
    values: dict[str, str]  # of all that it changes. Those of tensors and floats are left to the judge
    writes_weights: bool  # even if it then puts them back

    @property
    def counter(self) -> str | None:
        """Something that it counts or collects, by which a later call may take another branch."""
        counters = (name for name, value in self.values.items() if value or name.endswith("]"))
        return None if self.reads.modes else next(counters, None)


# They are the same for every plan. A subject's copies in one process all have the same state.
_known: WeakKeyDictionary[PythonState, dict[Changed, _Baseline]] = WeakKeyDictionary()


def _code_run(run: Callable[[], Any]) -> dict[CodeType, bool]:
    """Each function's code, and whether it is the user's."""
    codes, before = dict[CodeType, Any](), sys.gettrace()

    def note(frame: FrameType, event: str, argument: Any) -> None:
        codes[frame.f_code] = frame.f_globals.get("__name__")

    sys.settrace(note)
    try:
        run()
    finally:
        sys.settrace(before)
    return {code: not (is_of_the_system(home) or is_installed(code.co_filename)) for code, home in codes.items()}


def _watching(call: Call, names: frozenset[str] | None) -> Surroundings:
    return Surroundings(roots_of(call, Arguments(call).held), names, ())


def _run(subject: Subject, changed: Changed, call: Call) -> Callable[[], Any]:
    run = changed.run(subject, call)
    return partial(with_backward, run) if subject.behavior.returns_graph and not subject.behavior.accumulates else run


def _names(subject: Subject, baseline: Changed) -> frozenset[str]:
    with subject.fresh(exactly=True) as fresh, eagerly():
        codes = _code_run(_run(subject, baseline, fresh.call))
        inner = [each for code in codes for each in codes_in(code)]
        words = {
            word for code in inner for word in (code.co_name, *code.co_names, *code.co_consts) if type(word) is str
        }
        if any(is_the_users and READING_ANY.intersection(code.co_names) for code, is_the_users in codes.items()):
            tables = (table for table in _watching(fresh.call, None).tables if table.prefix)
            words |= {str(key) for table in tables for key, _ in table.items() if not str(key).startswith("__")}
    return frozenset(filter(str.isidentifier, words if "_engine_run_backward" in words else words - BACKWARD_HOOKS))


def _changes(surroundings: Surroundings) -> tuple[set[str], dict[str, str]]:
    """The names of all that has changed, and the new values."""
    changing, values = set[str](), dict[str, str]()
    for table, now, names in surroundings.changes():
        has_grown = table.prefix is None and now.keys() != table.entries.keys()
        changing |= {table.name} if has_grown or f"{table.name}[length]" in names else names
        values |= {name: "" if isinstance(now.get(name), Tensor | float) else describe(now.get(name)) for name in names}
    return changing, values


def _tallies(surroundings: Surroundings) -> Iterator[str]:
    """The numbers, logs and empty places around a model, which a call that counts may change now and then."""
    for table in surroundings.tables:
        if isinstance(table.source, list) and not table.entries:
            yield table.name
        elif table.prefix is not None and not (isinstance(table.source, dict) and "_modules" in table.source):
            yield from (name for name, value in table.entries.items() if type(value) in (int, float, NoneType))


def _of_the_baseline(subject: Subject, baseline: Changed) -> _Baseline:
    if baseline not in (known := _known.setdefault(subject.state, {})):
        names, writes = _names(subject, baseline), list[str]()
        with subject.fresh(exactly=True) as fresh:
            weights = {address_of(fresh.tensors[each.path]) for each in subject.with_role("parameter", "buffer")}

            def ops_of_a_run() -> list[Any]:
                ops: list[Any] = []

                def note(op: Call) -> Any:
                    if (name := op_name(op)).endswith("_") or name in SETTING:
                        writes.extend(name for tensor in memory_of(op.args[:1]) if address_of(tensor) in weights)
                    leaves = pytree.tree_leaves((op.args, op.kwargs))
                    ops.append((name, [describe(each) for each in leaves if not isinstance(each, Tensor)]))
                    return op()

                with intercepted(note):
                    _run(subject, baseline, fresh.call)()
                return ops

            surroundings, first = _watching(fresh.call, names), ops_of_a_run()
            changing, values = _changes(surroundings)
            reads = Reads(names, frozenset(changing))
            if values and all(name.endswith(".training") for name in values):
                later = _watching(fresh.call, names)
                if ops_of_a_run() == first and not _changes(later)[1]:
                    reads = Reads(names, modes=tuple(values.items()))
        found = _Baseline(reads, values, bool(writes))
        tallies = _tallies(surroundings) if found.counter else ()
        known[baseline] = replace(found, reads=replace(reads, changing=reads.changing.union(tallies)))
    return known[baseline]


def reads_of(subject: Subject, baseline: Changed) -> Reads:
    return _of_the_baseline(subject, baseline).reads


def known_reads(subject: Subject) -> Reads:
    """Without a run, which may not fit in memory."""
    return next((each.reads for each in _known.get(subject.state, {}).values()), Reads())


def other_effects(subject: Subject, changed: Changed) -> str:
    """What speaks against a plan although its tensors agree, in words that follow `faster, but`."""
    baseline = _of_the_baseline(subject, Changed(changed.baseline))
    if baseline.counter and not all(step.suits_any_branch for step in changed.plan):
        return f"the call changes {baseline.counter}, so a later one may take a branch that was not judged"
    if baseline.writes_weights and any(step.copies_weights for step in changed.plan):
        return "the call writes to the weights, and this works on a copy of them"
    with subject.fresh(exactly=True):
        pass  # timed runs leave counters as they are
    with subject.fresh(exactly=True) as fresh:
        guard, held = Guard(changed.plan, Signature.of(fresh.call, baseline.reads)), Arguments(fresh.call).held
        surroundings = _watching(fresh.call, baseline.reads.names)
        guard.why_not_here(fresh.call, held)
        _run(subject, changed, fresh.call)()
        values, obstacle = _changes(surroundings)[1], guard.why_not_here(fresh.call, held)
    if name := next((name for name in values | baseline.values if values.get(name) != baseline.values.get(name)), None):
        return f"it leaves {name} at another value"
    return f"it could not run again: {obstacle}" if obstacle else ""
