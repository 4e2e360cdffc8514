"""What `kernelscope check` does with its targets, once its options are known to be right."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass

from kernelscope.calls.cases import Case, as_case
from kernelscope.calls.targets import load_targets
from kernelscope.checks.registry import named
from kernelscope.engine.examination import not_checked
from kernelscope.errors import KernelscopeError, UsageError
from kernelscope.gate import text
from kernelscope.gate.accept_file import AcceptFile
from kernelscope.gate.outcomes import Outcome, Run, decide
from kernelscope.gate.targets import check_for_gate, seeded, target_name
from kernelscope.investigations.investigate import investigate
from kernelscope.reporting import terminal


@dataclass(frozen=True)
class Command:
    file: AcceptFile
    only: str | None
    skip: str | None
    fail_on: str
    max_seconds: float | None
    updates: bool
    echo: Callable[[str], None]

    @property
    def is_gate(self) -> bool:
        """Otherwise each target gets all of `investigate`, whose timings differ from run to run."""
        return bool(self.file.path) or self.only is not None or self.skip is not None

    def _outcome(self, target: str, case: Case) -> Outcome:
        if not self.is_gate:
            result = investigate(case, max_seconds=self.max_seconds)
            self.echo("\n".join(terminal.lines(result)))
            return decide(target, result, self.file, self.fail_on)
        skip = [name for name in named(self.skip, also=["speed"]) if name != "speed"]
        result = check_for_gate(case, only=self.only, skip=skip, max_seconds=self.max_seconds)
        outcome = decide(target, result, self.file, self.fail_on)
        self.echo("\n".join(text.lines(outcome.accepting_all() if self.updates else outcome)))
        return outcome

    def run(self, targets: Sequence[str]) -> Run:
        """One of several targets that cannot run is not checked, and the others still are."""
        with seeded() if self.is_gate else nullcontext():
            loaded = load_targets(targets)
        cases = {target_name(module, name, self.file.folder): as_case(getattr(module, name)) for module, name in loaded}
        outcomes = []
        for target, case in cases.items():
            try:
                outcomes.append(self._outcome(target, case))
            except KernelscopeError as error:
                if len(cases) == 1 or isinstance(error, UsageError):
                    raise
                outcomes.append(Outcome(target, not_checked(str(error), case.name, "check")))
                self.echo("\n".join(text.lines(outcomes[-1])))
        return Run(outcomes, self.file)
