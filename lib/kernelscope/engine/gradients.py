"""What a call can be differentiated by."""

from functools import partial

from kernelscope.calls.subject import Subject
from kernelscope.calls.tensors import is_inexact
from kernelscope.engine.observe import Options, forms
from kernelscope.engine.variant import Variant
from kernelscope.process.runner import Runner
from kernelscope.results.finding import Untested


def _learn(subject: Subject, variant: Variant, arguments: list[str], weights: list[str]) -> tuple[list[str], str]:
    def attempt(paths: list[str]) -> tuple[list[str], str]:
        seen = forms(subject.knowing(differentiated=tuple(paths)), variant, Options(forward=False))
        return (paths if seen.incoming and not seen.error else []), seen.error

    paths, error = attempt(arguments + weights)
    if not error:
        return paths, ""
    # Some arguments, such as running statistics, admit no gradient.
    groups = [[path] for path in arguments] + [weights]
    working = [path for group in groups if group for path in attempt(group)[0]]
    paths = attempt(working)[0] if working else []
    return paths, "" if paths else error


def with_gradients(subject: Subject, runner: Runner, variant: Variant) -> tuple[Subject, list[Untested]]:
    """The subject, knowing what a backward pass of ours asks for. A training step has its own, and gets none."""
    if subject.with_role("out"):
        return subject, []
    arguments = [operand.path for operand in subject.with_role("argument") if is_inexact(operand.values)]
    weights = [path for path, operand in subject.operands.items() if operand.requires_grad and path not in arguments]
    if not (arguments or weights) or (subject.habits.accumulates and not subject.habits.returns_graph):
        return subject, []
    outcome = runner.run(partial(_learn, subject, variant, arguments, weights), runs=3 * (len(arguments) + 3))
    # If the backward pass crashes here, it will crash for the check too, which reports that.
    paths, error = outcome.value or (arguments + weights, "")
    if not error or subject.habits.accumulates:
        return subject.knowing(differentiated=tuple(paths)), []
    reason = f"with gradients asked for, it raised {error}"
    return subject, [Untested("gradients", reason, essential=subject.habits.returns_graph)]
