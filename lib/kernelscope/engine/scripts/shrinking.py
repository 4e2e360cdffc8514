"""Cutting a program down to the fewest ops and the smallest tensors that still show its fault."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from kernelscope.call.sites import Site
from kernelscope.engine.scripts import text, trying
from kernelscope.engine.scripts.ops import with_number
from kernelscope.engine.scripts.program import Program, Statement
from kernelscope.engine.scripts.text import Draft, Harness
from kernelscope.engine.trail import WATCHED_RUNS
from kernelscope.worker.runner import OutOfTime, Runner

MAX_LINES = 40

# A try takes milliseconds, unless it compiles or needs a fresh process.
MAX_TRIES = 300
MAX_COSTLY_TRIES = 12

# For a new Python to import torch, and perhaps to compile.
RUN_SECONDS = 120

SMALL_SIZE = 8

NOT_TRACED = "the fault could not be traced to a torch op"
NO_EXCEPTION = "such a fault does not end in an exception"
NEVER_ENDS = "it would never end"


@dataclass(frozen=True)
class Script:
    """Either `text`, with the sites of the ops in it, or the reason why there is none."""

    text: str | None = None
    why_not: str = ""
    sites: tuple[Site, ...] = ()

    def data(self) -> dict[str, Any]:
        return {"no_script": self.why_not} if self.why_not else {}


def _with_number(steps: tuple[Statement, ...], old: int, new: int) -> tuple[Statement, ...]:
    """A size may also stand in an op's arguments, as in a view."""
    return tuple(replace(step, text=with_number(step.text, old, str(new))) for step in steps)


def _smaller_sizes(size: int) -> Iterator[tuple[int, bool]]:
    """Each with whether it is taken from the end."""
    half = -(-size // 2)
    choices = [(1, False), (2, False), (half, False), (half, True), *[(size - 1, False)] * (size <= SMALL_SIZE)]
    return (choice for choice in dict.fromkeys(choices) if choice[0] < size)


def _free_dims(draft: Draft, size: int) -> list[tuple[int, int]]:
    """By the variable's position and the dimension. What two runs see in different sizes stays as it is."""
    return [
        (at, dim)
        for at, variable in enumerate(draft.variables)
        for dim, length in enumerate(variable.values.shape)
        if length == size and dim not in variable.fixed_dims
    ]


def _resized(draft: Draft, dims: list[tuple[int, int]], size: int, from_the_end: bool) -> Draft:
    return draft.with_variables(
        [
            variable.cropped([dim for at, dim in dims if at == position], size, from_the_end=from_the_end)
            for position, variable in enumerate(draft.variables)
        ]
    )


def _smaller(draft: Draft, size: int) -> Iterator[Draft]:
    """Dimensions of one size are cut together, since they often have to match, and then those in one position.

    One tensor alone is never cut: an op that does not check its shapes would show a fault of another kind.
    """
    dims = _free_dims(draft, size)
    positions = sorted({dim for _, dim in dims})
    groups = [[each for each in dims if each[1] == position] for position in positions if len(positions) > 1]
    for chosen in [dims, *groups] if dims else []:
        for new, from_the_end in _smaller_sizes(size):
            resized = _resized(draft, chosen, new, from_the_end)
            yield resized
            if chosen is dims:
                yield replace(resized, steps=_with_number(draft.steps, size, new))


@dataclass
class _Shrinker:
    program: Program
    harness: Harness
    runner: Runner
    tries_left: int
    keeps_back: float  # seconds, for the steps that must follow the cutting
    least_size: float = 0
    known: dict[object, float | None] = field(default_factory=dict)

    def shows(self, draft: Draft) -> bool:
        return (size := self.size_shown(draft)) is not None and size >= self.least_size

    def size_shown(self, draft: Draft) -> float | None:
        parts = text.parts(draft, self.harness)
        values = [variable.values for variable in draft.variables]
        key = parts, tuple((each.shape, repr(each.flatten()[:1].tolist())) for each in values)
        if key not in self.known:
            self.tries_left -= 1
            outcome = self.runner.run(partial(trying.size_shown, parts, values, self.harness), runs=4, confirm=False)
            has_crashed = outcome.status == "crashed" and outcome.note == trying.PAST_THE_CONTROL
            self.known[key] = (0 if has_crashed else None) if self.harness.crashes else outcome.value
        return self.known[key]

    def _may_cut(self, draft: Draft) -> bool:
        return self.tries_left > 0 and self.runner.allowance.left > self.keeps_back and self.shows(draft)

    def first(self) -> Draft | None:
        for window in self.program.windows:
            has_gradient = self.harness.gradients and window[-1].incoming is not None
            for with_incoming in (False, True) if has_gradient else (False,):
                if self.shows(draft := Draft.of(window, self.program.readers, with_incoming=with_incoming)):
                    return draft
        return None

    def with_fewest_ops(self, draft: Draft) -> Draft:
        """Halves are left out, then quarters, and so on down to single ops."""
        length = len(draft.steps)
        while length > 1:
            length, start = -(-length // 2), 0
            while start < len(draft.steps):
                steps = draft.steps[:start] + draft.steps[start + length :]
                fewer = steps and Draft.of(steps, self.program.readers, with_incoming=bool(draft.incoming))
                if fewer and self._may_cut(fewer):
                    draft = fewer
                else:
                    start += length
        return draft

    def with_smallest_tensors(self, draft: Draft) -> Draft:
        done: set[int] = set()
        while sizes := {size for each in draft.variables for size in each.values.shape if size > 1} - done:
            if smaller := next(filter(self._may_cut, _smaller(draft, max(sizes))), None):
                draft = smaller
            else:
                done.add(max(sizes))
        return draft

    def without_needless_layouts(self, draft: Draft) -> Draft:
        contiguous = draft.with_variables([replace(each, geometry=None) for each in draft.variables])
        return contiguous if any(each.geometry for each in draft.variables) and self._may_cut(contiguous) else draft

    def without_the_users_values(self, draft: Draft) -> Draft | None:
        """Each tensor gets the plainest expression that will do, which for a small one may be its values."""
        choices = [[each.source] if each.source else text.sources(each.values) for each in draft.variables]
        plainest = [replace(each, source=own[0]) for each, own in zip(draft.variables, choices, strict=True)]
        if self.shows(whole := draft.with_variables(plainest)):
            return whole
        for position, own in enumerate(choices):
            before, variable, after = (
                draft.variables[:position],
                draft.variables[position],
                draft.variables[position + 1 :],
            )
            drafts = (draft.with_variables([*before, replace(variable, source=source), *after]) for source in own)
            if not (written := next(filter(self.shows, drafts), None)):
                return None
            draft = written
        return draft


def _shrunk(program: Program, harness: Harness, runner: Runner) -> Script:
    is_costly = harness.is_compiled or (harness.crashes and not runner.processes.can_fork)
    tries = MAX_COSTLY_TRIES if is_costly else MAX_TRIES
    shrinker = _Shrinker(program, harness, runner, tries, keeps_back=runner.allowance.left / 2)
    if not (draft := shrinker.first()):
        return Script(why_not=program.why_not or "its ops do not show the fault when they are run without your code")
    shrinker.tries_left = tries
    draft = draft if harness.keeps_ops else shrinker.with_fewest_ops(draft)
    if harness.keeps_scale:
        shrinker.least_size = (shrinker.size_shown(draft) or 0) / 2
    sites, shrinker.tries_left = tuple(step.site for step in draft.steps), tries
    small = draft if harness.keeps_sizes else shrinker.with_smallest_tensors(draft)
    small = shrinker.without_needless_layouts(small)
    why_not = "it needs your own values, which are too many to write out"
    # A fault in memory may show in a small tensor only by luck, so the sizes as they were are tried too.
    for written in filter(None, map(shrinker.without_the_users_values, dict.fromkeys([small, draft]))):
        script = text.script(written, harness)
        if len(script.splitlines()) > MAX_LINES:
            return Script(why_not=f"it would take more than {MAX_LINES} lines", sites=sites)
        if runner.run(partial(trying.shows_by_itself, script, harness), seconds=RUN_SECONDS, confirm=False).value:
            return Script(script, sites=sites)
        why_not = (
            "it does not show the fault in a fresh Python process, so the fault depends on something you import or set"
        )
    return Script(why_not=why_not, sites=sites)


def script_for(record: Callable[[], Program], harness: Harness, runner: Runner) -> Script:
    """`record` is a probe. A script is offered only once it has been run."""
    if not runner.processes.has_worker:
        return Script(why_not="it cannot be tried safely in your own process")
    runner, was_damaged = replace(runner, is_apart=False), runner.processes.was_damaged
    try:
        recorded = runner.run(record, runs=2 * WATCHED_RUNS, confirm=False)
        if recorded.value is None:
            return Script(why_not=f"the run could not be recorded ({recorded.message})")
        return _shrunk(recorded.value, harness, runner)
    except OutOfTime:
        return Script(why_not=f"it was {runner.allowance.shortfall().rstrip('.')}")
    finally:
        # A cut-down program is ours. That it damages its process says nothing about the user's call.
        if runner.processes.was_damaged and not was_damaged:
            runner.processes.was_damaged = False
            runner.renew()
