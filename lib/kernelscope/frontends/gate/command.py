"""What `kernelscope check` and `kernelscope investigate` do with their targets."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from kernelscope.api.investigate import investigate
from kernelscope.api.verdict import ALL, ChosenChecks
from kernelscope.call.cases import Case, as_case
from kernelscope.call.targets import load_targets
from kernelscope.checks.registry import named
from kernelscope.engine.examination import not_checked
from kernelscope.errors import KernelscopeError, UsageError
from kernelscope.frontends.gate import text
from kernelscope.frontends.gate.accept_file import AcceptFile
from kernelscope.frontends.gate.outcomes import GateRun, TargetOutcome, decide
from kernelscope.frontends.gate.targets import check_for_gate, seeded, target_name
from kernelscope.report import terminal


def choice_of(only: Sequence[str], skip: Sequence[str]) -> ChosenChecks:
    """`--skip speed` asks for every check and no timing."""
    skipped = named(",".join(skip), also=["speed"])
    return ChosenChecks.of(",".join(only) or (ALL if "speed" in skipped else None), set(skipped) - {"speed"})


@dataclass(frozen=True)
class Command:
    """With no `choice` of checks, each target gets all of `investigate`, whose timings differ from run to run."""

    file: AcceptFile
    choice: ChosenChecks | None
    fail_on: str
    max_seconds: float | None
    updates: bool
    echo: Callable[[str], None]

    def _outcome(self, target: str, case: Case) -> TargetOutcome:
        if not self.choice:
            result = investigate(case, max_seconds=self.max_seconds)
            self.echo("\n".join(terminal.lines(result)))
            return decide(target, result, self.file, self.fail_on)
        self.echo(f"Checking {target}")
        result = check_for_gate(
            case, choice=self.choice, file=self.file, max_seconds=self.max_seconds, announce=self.echo
        )
        outcome = decide(target, result, self.file, self.fail_on)
        self.echo("\n".join(text.lines(outcome.accepting_all() if self.updates else outcome)))
        return outcome

    def run(self, targets: Sequence[str]) -> GateRun:
        """One of several targets that cannot run is not checked, and the others still are."""
        with seeded():
            loaded = load_targets(targets)
        cases = {target_name(module, name, self.file.folder): as_case(getattr(module, name)) for module, name in loaded}
        outcomes = []
        for target, case in cases.items():
            try:
                outcomes.append(self._outcome(target, case))
            except KernelscopeError as error:
                if len(cases) == 1 or isinstance(error, UsageError):
                    raise
                outcomes.append(TargetOutcome(target, not_checked(str(error), case.name, "check")))
                self.echo("\n".join(text.lines(outcomes[-1])))
        return GateRun(outcomes, self.file)
