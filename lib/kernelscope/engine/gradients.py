"""What a call can be differentiated by."""

from functools import partial

from kernelscope.call.subject import Subject
from kernelscope.call.tensors import is_inexact
from kernelscope.engine.observe import BACKWARD, forms, is_heavy
from kernelscope.engine.variant import Variant
from kernelscope.worker.runner import Runner


def _learn(subject: Subject, variant: Variant, arguments: list[str], weights: list[str]) -> tuple[list[str], str]:
    def attempt(paths: list[str]) -> tuple[list[str], str]:
        seen = forms(subject.knowing(differentiated=tuple(paths)), variant, BACKWARD)
        return (paths if seen.incoming and not seen.error else []), seen.error

    paths, error = attempt(arguments + weights)
    if not error:
        return paths, ""
    # Some arguments, such as running statistics, admit no gradient.
    groups = [[path] for path in arguments] + [weights]
    working = [path for group in groups if group for path in attempt(group)[0]]
    paths = attempt(working)[0] if working else []
    return paths, "" if paths else error


def with_gradients(
    subject: Subject, runner: Runner, variant: Variant, *, of_weights: bool = True
) -> tuple[Subject, str]:
    """The subject, knowing what a backward pass of ours asks for, and why that failed if it did.

    A training step has its own backward pass, and gets none. Nor do the weights of a heavy model that builds no graph.
    """
    behavior = subject.behavior
    if subject.with_role("out") or (behavior.accumulates and not behavior.returns_graph):
        return subject, ""
    arguments = [operand.path for operand in subject.with_role("argument") if is_inexact(operand.values)]
    left_out = {*arguments, *behavior.unread}
    weights = [path for path, operand in subject.operands.items() if operand.requires_grad and path not in left_out]
    weights = weights if of_weights and (behavior.returns_graph or not is_heavy(subject)) else []
    if not (arguments or weights):
        return subject, ""
    outcome = runner.run(partial(_learn, subject, variant, arguments, weights), runs=3 * (len(arguments) + 3))
    # If the backward pass crashes here, it will crash for the check too, which reports that.
    paths, error = outcome.value or (arguments + weights, "")
    if not error or behavior.accumulates:
        return subject.knowing(differentiated=tuple(paths)), ""
    return subject, f"with gradients asked for, it raised {error}"
