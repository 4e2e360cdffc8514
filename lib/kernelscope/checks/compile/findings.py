"""A fault of compiled code with its cause and a remedy, and the graph breaks and recompilations."""

import importlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

from torch import nn

from kernelscope.call.operands import as_code
from kernelscope.call.sites import Site
from kernelscope.checks.compile import causes
from kernelscope.checks.compile.history import History
from kernelscope.checks.compile.log import LogRecord
from kernelscope.checks.compile.series import CALLS_IN_A_ROW
from kernelscope.checks.compile.variants import Compiled, Inputs
from kernelscope.engine.cause import Cause
from kernelscope.engine.checking import Checking
from kernelscope.engine.examination import Examination
from kernelscope.engine.findings import what_happens
from kernelscope.engine.scripts.shrinking import NO_EXCEPTION, Script, script_for
from kernelscope.engine.search import Group, Tried
from kernelscope.engine.trail import WATCHED_RUNS, Place
from kernelscope.engine.verdict import OF_VALUES
from kernelscope.quantities import format_seconds, plural, some
from kernelscope.results.ledger import Fault, When
from kernelscope.worker.runner import OutOfTime

# torch's backends that stop early, by the part of the compiler that each is the first to use.
STAGES = {"eager": "dynamo's tracing", "aot_eager": "AOTAutograd"}

MAX_BREAKS_NAMED = 5


@dataclass
class CompileReport:
    """`shows` is whether a variant has this fault."""

    check: Checking[Compiled]
    tried: Tried[Compiled]
    shows: Callable[[Compiled], bool]
    stage: str = ""
    module: str | None = None
    is_same_to_torch: bool | None = None

    def _shortest_history(self) -> Compiled:
        """With no earlier call if the fault needs none, or else with the first call only."""
        variant = self.tried.variant
        shorter = (replace(variant, before=variant.before[:count]) for count in range(min(2, len(variant.before))))
        return next(filter(self.shows, shorter), variant)

    def _locate(self, variant: Compiled) -> None:
        """With the earliest backend that shows the fault, which is also the quickest."""
        subject, runner = self.check.subject, self.check.runner
        if variant.keywords(subject).get("backend", "inductor") == "inductor":
            earlier = (replace(variant, changed=(("backend", backend),)) for backend in STAGES)
            variant = next(filter(self.shows, earlier), variant)
            self.stage = STAGES.get(dict(variant.changed).get("backend", ""), "inductor")
        probe = partial(causes.modules_that_run, subject, variant.reference())
        modules = runner.run(probe, runs=WATCHED_RUNS).value or []

        def shows_inside(names: tuple[str, ...]) -> bool:
            is_the_call = any(
                node.name in names and node.value is subject.call.fn for node in subject.reached.of_type(nn.Module)
            )
            if is_shown := is_the_call or self.shows(replace(variant, inside=names)):
                self.module = names[0] if len(names) == 1 else self.module
            return is_shown

        if modules and not (subject.is_compiled and self.shows(replace(variant, inside=()))):
            causes.narrowest_module(modules, shows_inside)

    def _script(self, variant: Compiled) -> Script:
        """With the earlier calls written out, or else with `dynamic=True` in their place."""
        # All that were made, since torch's disk cache may be why a shorter run of calls has shown the fault.
        history = History.of(self.tried.variant) if variant.before else None
        script = self._script_with(variant, history)
        return script if script.text or not history else self._script_with(variant, None)

    def _script_with(self, variant: Compiled, history: History | None) -> Script:
        subject, verdict = self.check.subject, self.tried.verdict
        gradients = verdict.backward or any(each.ref.is_gradient for each in verdict.differences[:1])
        keywords = variant.keywords(subject) | ({"dynamic": True} if variant.before and not history else {})
        if verdict.status in ("hang", "overrun"):
            return Script(why_not=NO_EXCEPTION)
        if not (harness := causes.harness(keywords, verdict, gradients, history)):
            return Script(why_not="it needs your own options for torch.compile")
        record = partial(causes.program, subject, variant.reference(), self.module, gradients, history)
        return script_for(record, harness, self.check.runner)

    def _modules_to_leave_out(self, variant: Compiled) -> tuple[str, ...]:
        modules = self.check.subject.reached.named_modules
        if not self.module or all(f"{name}.".startswith(f"{self.module}.") for name in modules):
            return ()
        alike = tuple(name for name, module in modules.items() if type(module) is type(modules[self.module]))
        choices = dict.fromkeys([(self.module,), alike])
        return next((names for names in choices if self.check.passes(replace(variant, left_out=names))), ())

    def _remedy(self, variant: Compiled) -> tuple[str, dict[str, Any]]:
        if variant.before and self.check.passes(replace(variant, changed=(("dynamic", False),))):
            return "Compile with dynamic=False, which gave the right answer.", {"options": {"dynamic": False}}
        if names := self._modules_to_leave_out(variant):
            forward = f"{as_code(names[0])}.forward"
            advice = f"Keep {some(names, 'module')} out of compile: {forward} = torch.compiler.disable({forward})."
            return advice, {"leave_out": list(names)}
        if variant.inputs.geometries:
            return "Keep the inputs in the layout that you gave, where the compiled answer was right.", {}
        if self.stage == "inductor" and self.check.passes(replace(variant, changed=(("backend", "aot_eager"),))):
            advice = 'Run it eagerly until torch is fixed, or with backend="aot_eager", which gave the right answer.'
            return advice, {"options": {"backend": "aot_eager"}}
        return "Run it eagerly until that is fixed.", {}

    def _summary(self, variant: Compiled, ops: Sequence[Site]) -> str:
        subject, verdict = self.check.subject, self.tried.verdict
        inputs = variant.inputs
        label = f"with {inputs.change.words}" if inputs.change and not variant.before else variant.name
        condition = "when compiled" if inputs == Inputs() else f"when compiled, {label}"
        text = what_happens(subject, self.check.examination.name, verdict, condition)
        if verdict.differences and verdict.differences[0].blames_the_reference:
            text += " It is the compiled run that agrees with float64."
        if len(ops) > 1:
            text += f" The fault needs {some([site.op for site in ops], 'op')} together."
        return text

    def fault(self) -> Fault:
        variant, verdict, subject = self.tried.variant, self.tried.verdict, self.check.subject
        with suppress(OutOfTime):
            if verdict.status in OF_VALUES and not verdict.differences[0].sharing:
                probe = partial(causes.is_same_to_torch, subject, variant, verdict.differences[0].ref)
                self.is_same_to_torch = self.check.runner.run(probe, runs=12).value
            variant = self._shortest_history()
            self._locate(variant)
        advice, remedy = self._remedy(variant)
        script = self._script(variant)
        is_backward = verdict.backward or any(each.ref.is_gradient for each in verdict.differences[:1])
        site = script.sites[-1] if script.sites else Site("", self.module) if self.module else verdict.site
        is_between_outputs = any(each.sharing.startswith("output") for each in verdict.differences[:1])
        when = When.OTHER_MODE
        if subject.is_compiled:
            when = When.AS_GIVEN if variant.inputs == Inputs() else When.ORDINARY
        return self.check.fault(
            Group([self.tried], self.tried, Cause(Place(site, is_backward)) if site else None),
            When.DOUBTFUL if is_between_outputs else when,
            summary=self._summary(variant, script.sites),
            advice=advice,
            script=script,
            why="shared memory" if any(each.sharing for each in verdict.differences[:1]) else None,
            stage=self.stage or None,
            same=self.is_same_to_torch,
            ops=[site.op for site in script.sites],
            **remedy,
        )


def _recompiles(examination: Examination, in_a_row: Sequence[LogRecord]) -> list[Fault]:
    last = [entry for entry in in_a_row if entry.event == "recompilation" and entry.call == CALLS_IN_A_ROW]
    if not last:
        return []
    entry, limit = last[0], importlib.import_module("torch._dynamo.config").cache_size_limit
    fault = Fault(
        kind="recompiles",
        when=When.DOUBTFUL if examination.subject.is_compiled else When.HINT,
        key=f"recompiles:{examination.name}",
        cause="compile:recompiles",
        summary=f"{examination.name} is compiled again on every call with the same inputs, for "
        f"{format_seconds(sum(each.seconds for each in last))} each and up to {limit} times, because of "
        f"{entry.reason} ({entry.source}).",
        advice="Keep a value that changes from call to call in a tensor, or change it outside the compiled code.",
        data=asdict(entry),
    )
    return [fault]


def costs(examination: Examination, as_given: Sequence[LogRecord], in_a_row: Sequence[LogRecord]) -> list[Fault]:
    """The table has them all. Recompiling for a new size or scalar is usual, and so no finding."""
    breaks = {entry.source: entry for entry in reversed(as_given) if entry.event == "graph break"}
    dearest = sorted(breaks.values(), key=lambda entry: -entry.seconds)
    named = dearest[: MAX_BREAKS_NAMED if examination.by_name else 1]
    more = f" The table lists {plural(len(breaks), 'break')} in all." if len(breaks) > len(named) else ""
    notes = [
        Fault(
            kind="graph_break",
            when=When.REMARK,
            key=f"graph_break:{examination.name}",
            cause=f"compile:graph_break:{entry.reason}",
            summary=f"The graph breaks at {entry.source}: {entry.reason.rstrip('.')}."
            + (f" Compiling the code after it took {format_seconds(entry.seconds)}." if entry.seconds else "")
            + more,
            advice="Nothing is fused across a break. If this code is hot, move that line out of it.",
            data=asdict(entry),
        )
        for entry in named
    ]
    return _recompiles(examination, in_a_row) + notes
