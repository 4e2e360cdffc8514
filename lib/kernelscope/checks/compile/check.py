"""The check of compiled code: `torch.compile` must give what eager torch gives."""

import math
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any

from kernelscope.calls.subject import Subject
from kernelscope.checks.compile import findings, plan, toolchain
from kernelscope.checks.compile.log import Entry
from kernelscope.checks.compile.variants import Compiled, Inputs, Seen, observe_compiled, options_of
from kernelscope.engine.checking import Checking
from kernelscope.engine.compare import Errors
from kernelscope.engine.examination import Examination
from kernelscope.engine.gradients import with_gradients
from kernelscope.engine.judge import Judge
from kernelscope.engine.narrowing import Origins
from kernelscope.engine.observe import Options, forms
from kernelscope.engine.references import Compared, Reference
from kernelscope.engine.search import Tried
from kernelscope.engine.variant import Ref, Variant
from kernelscope.engine.verdict import FAULTS, OF_VALUES, Difference, Verdict
from kernelscope.measure.devices import is_gpu
from kernelscope.process import child
from kernelscope.process.runner import OutOfTime
from kernelscope.process.watching import IN_PROCESS_VARIABLE, Limits
from kernelscope.quantities import plural
from kernelscope.results.finding import Finding, Untested
from kernelscope.results.result import Result
from kernelscope.versions import COMPILED_CALLS_SINCE, has_torch

INVESTIGATION = "check_compile"

# What compiling takes on one core, roughly: to get ready the first time and later, for any graph, and for each op.
FIRST_START_SECONDS, START_SECONDS, GRAPH_SECONDS, OP_SECONDS = 25, 7, 1.5, 0.02

# A call is compiled as it is, with gradients asked for, and backward.
GRAPHS = 3
USUAL_VARIANTS = 4

# The bases of the exceptions by which torch says that it cannot compile something.
REFUSALS = {"TorchDynamoException", "InvalidCxxCompiler", "CppCompileError", "LoweringException"}

IN_PROCESS = f"with {IN_PROCESS_VARIABLE} set, it would empty your own process's compile caches."
NOTHING_COMPILED = "torch compiled no graph of it, and ran it all eagerly."
RANDOM = "it draws random numbers, which compiled code may draw in another order. Call eval(), or set dropout to 0."


def why_not(subject: Subject) -> str:
    if not (subject.operands or subject.habits.ops):
        return "it uses no tensors."
    return "" if has_torch(COMPILED_CALLS_SINCE) else f"this needs torch {COMPILED_CALLS_SINCE} or later."


@dataclass
class _CompileJudge(Judge[Compiled]):
    """Beyond the values, it compares which of them share memory."""

    seen: dict[Compiled, Seen] = field(default_factory=dict)  # each variant's first run

    def compared(self, reference: Reference[Compiled], variant: Compiled, options: Options) -> Compared | Verdict:
        compared = super().compared(reference, variant, options)
        if isinstance(compared, Compared) and isinstance(compared.seen, Seen):
            self.seen.setdefault(variant, compared.seen)
        return compared

    def screen(self, variant: Compiled) -> Verdict | Errors:
        screened = super().screen(variant)
        is_judged = not isinstance(screened, Verdict) or screened.status == "ok"
        if is_judged and not self.seen[variant].graphs and variant.inside is None and not variant.left_out:
            return Verdict("untested", NOTHING_COMPILED)
        return screened

    def verdict(self, variant: Compiled) -> Verdict:
        verdict, reference = super().verdict(variant), self.reference(variant.reference())
        if verdict.status == "ok" and isinstance(reference, Reference) and isinstance(reference.seen, Seen):
            shared = self.seen[variant].shared
            for path, other in sorted(
                shared ^ reference.seen.shared, key=lambda pair: (pair[1].startswith("output"), pair)
            ):
                when = "when compiled" if (path, other) in shared else "in eager torch"
                difference = Difference(Ref("output", path), math.inf, sharing=f"{other} only {when}")
                return Verdict("wrong", differences=(difference,))
        return verdict


class _Check(Checking[Compiled]):
    investigation, title, noun = INVESTIGATION, "compiled code", "compiled variant"

    def __init__(self, examination: Examination) -> None:
        # A dispatch mode that replays random numbers would make torch give up compiling.
        subject = examination.subject.knowing(replays=False, draws=False)
        self.compile_judge = _CompileJudge(subject, examination.runner, observe_compiled)
        super().__init__(examination, self.compile_judge)
        self.put_off = 0  # the variants after the first that fails

    def is_common(self, variant: Compiled) -> bool:
        return variant.inputs == Inputs()

    def undecided(self, names: str) -> str:
        return self.title if "as given" in names else f"{self.title} {names}"

    def verdict(self, variant: Compiled) -> Verdict:
        verdict = self.judge.verdict(variant)
        if verdict.status == "raises" and REFUSALS & set(verdict.classes):
            return Verdict("untested", f"torch cannot compile it: {verdict.detail}")
        return verdict

    def origins(self, tried: Tried[Compiled]) -> Origins:
        return Origins()

    def _seconds_for(self, variants: int) -> float:
        start = START_SECONDS if toolchain.is_warm() else FIRST_START_SECONDS
        return start + variants * GRAPHS * (GRAPH_SECONDS + OP_SECONDS * self.subject.habits.ops)

    def seconds_for_everything(self) -> float:
        return self._seconds_for(USUAL_VARIANTS)

    def _runs(self, inputs: Inputs) -> bool:
        probe = partial(forms, self.subject, Compiled(inputs, is_eager=True), Options(backward=False))
        seen = self.runner.run(probe, runs=2 * inputs.times, confirm=False).value
        return seen is not None and not seen.error

    def _why_not_now(self) -> str:
        processes, allowance = self.runner.processes, self.runner.allowance
        if not (processes.has_worker or child.link.channel):
            return IN_PROCESS
        if not self.is_required and allowance.left < self._seconds_for(1):
            raise OutOfTime
        if is_gpu(self.subject.device) or options_of(self.subject).get("backend", "inductor") != "inductor":
            return ""
        processes.renew()
        outcome = processes.warm_up(toolchain.prepare, Limits(max(allowance.left, 0), prepare_seconds=0))
        if outcome.status in ("timeout", "stalled"):
            raise OutOfTime
        return f"torch cannot compile here: {outcome.message}" if outcome.value is None else outcome.value

    def explore(self) -> None:
        if reason := self._why_not_now():
            return self.give_up(self.title, reason)
        self.judge.subject, self.untested = with_gradients(self.subject, self.runner, Variant())
        if not self.main_reference(Compiled().reference()):
            return None
        waiting = plan.variants(self.subject, self._runs)
        while waiting and not self.search.left:
            self.search.run([waiting.pop(0)])
            statuses = [tried.verdict.status for tried in self.search.tried]
            if statuses[:1] == ["untested"] or set(statuses) & (set(FAULTS) - {"imprecise"}):
                break
        if self.search.left:
            self.search.left.extend(waiting)
        else:
            self.put_off = len(waiting)
        return None

    def _shows(self, tried: Tried[Compiled], variant: Compiled) -> bool:
        verdict = self.verdict(variant)
        return verdict.status in FAULTS and (verdict.status in OF_VALUES) == (tried.verdict.status in OF_VALUES)

    def _log(self, inputs: Inputs) -> list[Entry]:
        logs = (self.compile_judge.seen.get(t.variant) for t in self.search.tried if t.variant.inputs == inputs)
        return [entry for seen in logs if seen for entry in seen.log]

    def _may_be_chance(self, tried: Tried[Compiled], finding: Finding) -> bool:
        """Other random numbers are ruled out by a script that needs none, or by a backend that keeps their order."""
        if not (self.examination.subject.habits.draws and tried.verdict.status in OF_VALUES):
            return False
        if finding.script and "dropout" not in finding.script and finding.data["ops"]:
            return False
        with suppress(OutOfTime):
            return not self._shows(tried, replace(tried.variant, changed=(("backend", "eager"),)))
        return True

    def findings(self) -> list[Finding]:
        examination, found = replace(self.examination, subject=self.subject, runner=self.runner), []
        failed = (tried for tried in self.search.tried if tried.verdict.status in FAULTS)
        for tried in sorted(failed, key=lambda tried: tried.verdict.status == "imprecise")[:1]:
            finding = findings.Report(examination, tried, partial(self._shows, tried), self.passes).finding()
            if self._may_be_chance(tried, finding):
                self.search.faults.clear()
                self.search.tried[:] = [
                    Tried(each.variant, Verdict("untested", RANDOM)) if each.verdict.status in FAULTS else each
                    for each in self.search.tried
                ]
                self.give_up(self.title, RANDOM)
            else:
                found.append(finding)
        if found and self.put_off:
            self.untested.append(
                Untested(
                    plural(self.put_off, f"more {self.noun}"), "fix the fault that was found first, then check again."
                )
            )
        return found + findings.costs(examination, self._log(Inputs()), self._log(plan.IN_A_ROW))

    def rows(self) -> list[dict[str, Any]]:
        events = [
            {"check": "log", "variant": tried.variant.name, **asdict(entry)}
            for tried in self.search.tried
            for entry in self._log(tried.variant.inputs)
            if entry.event == "recompilation" or tried.variant.inputs == Inputs()
        ]
        return super().rows() + events


def run(examination: Examination) -> Result:
    return _Check(examination).run()
