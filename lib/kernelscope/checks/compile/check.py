"""The check of compiled code: `torch.compile` must give what eager torch gives."""

import inspect
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import torch

from kernelscope.call.call import Call
from kernelscope.call.subject import Subject
from kernelscope.checks.compile import findings, series, toolchain
from kernelscope.checks.compile.log import LogRecord
from kernelscope.checks.compile.variants import CallToCompile, Compiled, Inputs, options_of
from kernelscope.engine.cause import Cause
from kernelscope.engine.checking import Checking
from kernelscope.engine.examination import Examination
from kernelscope.engine.search import Tried
from kernelscope.engine.variant import Variant
from kernelscope.engine.verdict import FAULTS, OF_VALUES, Verdict, not_judged
from kernelscope.errors import UsageError, unknown_name
from kernelscope.measure.devices import is_gpu
from kernelscope.results.ledger import Fault, Reason, When
from kernelscope.versions import COMPILED_CALLS_SINCE, has_torch
from kernelscope.worker import child
from kernelscope.worker.runner import OutOfTime
from kernelscope.worker.watching import IN_PROCESS_VARIABLE, Limits

# What compiling takes on one core, roughly: to get ready the first time and later, for any graph, and for each op.
FIRST_START_SECONDS, START_SECONDS, GRAPH_SECONDS, OP_SECONDS = 25, 7, 1.5, 0.02

# A call is compiled as it is, with gradients asked for, and backward.
GRAPHS = 3
USUAL_VARIANTS = 8

# The bases of the exceptions by which torch says that it cannot compile something.
REFUSALS = {"TorchDynamoException", "InvalidCxxCompiler", "CppCompileError", "LoweringException"}

IN_PROCESS = f"with {IN_PROCESS_VARIABLE} set, it would empty your own process's compile caches."
NOTHING_COMPILED = "torch compiled no graph of it, and ran it all eagerly."
RANDOM = "it draws random numbers, which compiled code may draw in another order. Call eval(), or set dropout to 0."


class CompileCheck(Checking[Compiled]):
    """Hold `torch.compile` against eager torch, over a run of calls and in other layouts.

    `options` are the keywords of `torch.compile`, and `fn` may be compiled already. The table also lists the graph
    breaks and recompilations.

    It compares outputs, gradients, writes and which of them share memory, and stops at the first error. A finding's
    `data` has the first `stage` that shows it (dynamo, AOTAutograd or inductor), the innermost `module`, the fewest
    `ops`, the verdict of `torch._dynamo.utils.same` as `same`, and the remedy as `options` or `leave_out`. A function
    that is compiled again on every call gets the warning `recompiles`.

    On the CPU it needs a C++ compiler. In a call that draws random numbers, a difference counts only if a script or the
    backend `eager` shows it too. Your own compile caches are left alone. Inductor's tests of the compiler are kept in
    the folder `inductor` of kernelscope's cache, and take about 150 MB.

    >>> import torch, kernelscope as ks
    >>> ks.check_compile(lambda x: x.sin() + 1, (torch.randn(4),), options={"backend": "eager"}).ok
    True
    """

    name, title, noun = "compile", "compiled code", "compiled variant"
    weight = 8

    def __init__(self, examination: Examination) -> None:
        self.draws = examination.subject.behavior.draws
        # A dispatch mode that replays random numbers would make torch give up compiling.
        super().__init__(replace(examination, subject=examination.subject.knowing(replays=False, draws=False)))

    @staticmethod
    def with_options(call: Call, *, options: Mapping[str, Any] | None = None) -> tuple[Call, dict[str, Any]]:
        if not isinstance(options, Mapping | None):
            raise UsageError(f'options must be a dict, such as {{"dynamic": True}}, not a {type(options).__name__}.')
        known = [keyword for keyword in inspect.signature(torch.compile).parameters if keyword != "model"]
        for keyword in options or ():
            if keyword not in known:
                raise unknown_name("keyword of torch.compile", str(keyword), known)
        return CallToCompile(call.fn, call.args, call.kwargs, dict(options or {})), {}

    @staticmethod
    def why_not(subject: Subject) -> str:
        too_old = "" if has_torch(COMPILED_CALLS_SINCE) else f"this needs torch {COMPILED_CALLS_SINCE} or later."
        return Checking.why_not(subject) or too_old

    @staticmethod
    def is_in_use(subject: Subject) -> bool:
        return subject.is_compiled

    def is_common(self, variant: Compiled) -> bool:
        return variant.inputs == Inputs()

    def is_essential(self, reason: str) -> bool:
        return super().is_essential(reason) or self.examination.insists

    def when_intermittent(self) -> When:
        return When.ORDINARY if self.subject.is_compiled else When.OTHER_MODE

    def label(self, variant: Compiled) -> str:
        return self.title if variant.inputs == Inputs() else f"{self.title} {variant.name}"

    def verdict(self, variant: Compiled) -> Verdict:
        verdict, seen = self.judge.verdict(variant), self.judge.seen.get(variant)
        if verdict.status == "raises" and REFUSALS & set(verdict.classes):
            return not_judged(Reason.UNSUPPORTED, f"torch cannot compile it: {verdict.detail}")
        is_whole = variant.inside is None and not variant.left_out
        if verdict.status == "ok" and seen and not seen.facts.graphs and is_whole:
            return not_judged(Reason.UNSUPPORTED, NOTHING_COMPILED)
        return verdict

    def causes(self, tried: Tried[Compiled]) -> list[Cause]:
        """Watching the ops would change what is fused. The report compiles fewer and fewer modules instead."""
        return []

    def _seconds_for(self, variants: int) -> float:
        start = START_SECONDS if toolchain.is_warm() else FIRST_START_SECONDS
        return start + variants * GRAPHS * (GRAPH_SECONDS + OP_SECONDS * self.subject.behavior.ops)

    def seconds_for_everything(self) -> float:
        return self._seconds_for(USUAL_VARIANTS)

    def _runs(self, inputs: Inputs) -> bool:
        return not self.dimensions.run(Compiled(inputs, is_eager=True)).error

    def _why_not_now(self) -> str:
        processes, allowance = self.runner.processes, self.runner.allowance
        if not (processes.has_worker or child.link.channel):
            return IN_PROCESS
        if is_gpu(self.subject.device) or options_of(self.subject).get("backend", "inductor") != "inductor":
            return ""
        processes.renew()
        outcome = processes.warm_up(toolchain.prepare, Limits(max(allowance.left, 0), prepare_seconds=0))
        if outcome.status in ("timeout", "stalled"):
            raise OutOfTime
        return f"torch cannot compile here: {outcome.message}" if outcome.value is None else outcome.value

    def explore(self) -> None:
        if reason := self._why_not_now():
            return self.leave_out(self.title, Reason.UNSUPPORTED, reason)
        self.learn_gradients(Variant())
        if not self.main_reference(Compiled().reference()):
            return None
        for variant in series.variants(self.subject, self._runs):
            statuses = [tried.verdict.status for tried in self.search.tried]
            if statuses[:1] == ["untested"]:
                self.ledger.not_judged(self.label(variant), Reason.NOT_AN_INPUT, "the call as given was not judged.")
            elif set(statuses) & (set(FAULTS) - {"imprecise"}) and not self.finds_every_cause:
                self.ledger.not_judged(self.label(variant), Reason.UNSUPPORTED, "fix the fault that was found first.")
            else:
                self.search.run([variant])
        return None

    def replayed(self, variant: Compiled, gradients: bool) -> Verdict:
        reason = self._why_not_now()
        return not_judged(Reason.UNSUPPORTED, reason) if reason else super().replayed(variant, gradients)

    def _shows(self, tried: Tried[Compiled], variant: Compiled) -> bool:
        verdict = self.verdict(variant)
        return verdict.status in FAULTS and (verdict.status in OF_VALUES) == (tried.verdict.status in OF_VALUES)

    def _log(self, inputs: Inputs) -> list[LogRecord]:
        seen = (self.judge.seen.get(each.variant) for each in self.search.tried if each.variant.inputs == inputs)
        return [entry for each in seen if each for entry in each.facts.log]

    def _may_be_chance(self, tried: Tried[Compiled], fault: Fault) -> bool:
        """Other random numbers are ruled out by a script that needs none, or by a backend that keeps their order."""
        if not (self.draws and tried.verdict.status in OF_VALUES):
            return False
        if fault.script and "dropout" not in fault.script and fault.data["ops"]:
            return False
        with suppress(OutOfTime):
            return not self._shows(tried, replace(tried.variant, changed=(("backend", "eager"),)))
        return True

    def faults(self) -> list[Fault]:
        found: list[Fault] = []
        groups = sorted(self.search.groups, key=lambda group: group.smallest.verdict.status == "imprecise")
        for group in groups if self.finds_every_cause else groups[:1]:
            tried = group.smallest
            fault = findings.CompileReport(self, tried, partial(self._shows, tried)).fault()
            if self._may_be_chance(tried, fault):
                chance = not_judged(Reason.RANDOM, RANDOM)
                self.search.tried[:] = [
                    Tried(each.variant, chance) if each.verdict.status in OF_VALUES else each
                    for each in self.search.tried
                ]
            elif fault.cause not in [other.cause for other in found]:
                found.append(fault)
        return found + findings.costs(self.examination, self._log(Inputs()), self._log(series.IN_A_ROW))

    def rows(self) -> list[dict[str, Any]]:
        events = [
            {"check": "log", "variant": tried.variant.name, **asdict(entry)}
            for tried in self.search.tried
            for entry in self._log(tried.variant.inputs)
            if entry.event == "recompilation" or tried.variant.inputs == Inputs()
        ]
        return super().rows() + events
