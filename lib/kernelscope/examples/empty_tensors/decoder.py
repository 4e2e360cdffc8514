"""A toy decoder's step, run by the executor over a script of shapes and indices and checked against eager torch."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from kernelscope.errors import KernelscopeError
from kernelscope.examples.empty_tensors.executor import Decision, Executor, MissingBufferError
from kernelscope.measure import machine
from kernelscope.quantities import format_bytes, plural
from kernelscope.results.finding import Finding
from kernelscope.results.result import Result

FEATURES = 64

# The index that a beam search might give, by the number of beams.
INDICES: dict[str, Callable[[int], list[int] | int]] = {
    "identity": lambda beams: list(range(beams)),
    "rotated": lambda beams: [(beam + 1) % beams for beam in range(beams)],
    "repeats": lambda beams: [beam // 2 for beam in range(beams)],
    "fewer": lambda beams: list(range(beams // 2)),
    "more": lambda beams: [*range(beams)] * 2,
    "scalar": lambda beams: 0,
    "empty": lambda beams: [],
    "too high": lambda beams: [beam + 1 for beam in range(beams)],
}

# Each step's index and number of new tokens.
SCRIPT = (("identity", 8), ("identity", 1), ("rotated", 1), ("identity", 1), ("identity", 0), ("fewer", 1))


def decode(past: Tensor, beams: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
    present = torch.cat([past.index_select(0, beams), tokens.clone()], 1)
    pooled = present.sum(1)
    return torch.cat([pooled.sin(), pooled.cos()], 1), present


def _attempt(executor: Executor, index: Tensor, tokens: Tensor) -> tuple[Any, list[Decision]]:
    """The step's output or its exception, and its decisions."""
    before = len(executor.decisions)
    try:
        outcome = executor(index, tokens)
    except (KernelscopeError, IndexError, RuntimeError) as error:
        outcome = error
    return outcome, executor.decisions[before:]


def decoder_steps(order: str, script: Sequence[tuple[str, int]] = SCRIPT, *, beams: int = 4, past: int = 0) -> Result:
    """A step that the old order fails is done again in the fixed order, unrecorded, so that the next can follow."""
    generator = torch.Generator().manual_seed(0)
    state = torch.randn(beams, past, FEATURES, generator=generator)
    executor = Executor(decode, state={"past": state}, order=order)
    rows: list[dict[str, Any]] = []
    steps, missing, wrong = [], [], []
    for step, (pattern, count) in enumerate(script):
        index = torch.tensor(INDICES[pattern](len(state)), dtype=torch.int64)
        tokens = torch.randn(index.numel(), count, FEATURES, generator=generator)
        steps.append({"index": pattern, "past": state.shape[1], "new": count})
        outcome, made = _attempt(executor, index, tokens)
        rows += [asdict(decision) | {"step": step, "shape": list(decision.shape or ())} for decision in made]
        if isinstance(outcome, MissingBufferError):
            missing.append((step, str(outcome)))
            executor.order = "fixed"
            outcome, _ = _attempt(executor, index, tokens)
            executor.order = order
        try:
            expected, state = decode(state, index, tokens)
        except (IndexError, RuntimeError):
            agrees = isinstance(outcome, Exception)
        else:
            agrees = _is_close(outcome, expected) and torch.equal(executor.state["past"], state)
        wrong += [] if agrees else [step]
    graph = {node.name: [operand.name for operand in node.all_input_nodes] for node in executor.graph.nodes}
    del graph["output"]
    return Result(
        investigation="skipping_decisions",
        subject=f"a decoder's step, in the {order} order",
        summary=_summary(rows, len(steps), len(missing), len(wrong)),
        decided=bool(rows),
        machine=machine.facts(),
        findings=_findings(order, missing, wrong),
        details={"order": order, "graph": graph, "steps": steps},
        rows=rows,
    )


def _is_close(outcome: object, expected: Tensor) -> bool:
    same_shape = isinstance(outcome, Tensor) and outcome.shape == expected.shape
    return same_shape and isinstance(outcome, Tensor) and torch.allclose(outcome, expected, atol=1e-4)


def _summary(rows: Sequence[dict[str, Any]], steps: int, missing: int, wrong: int) -> str:
    refusals = [row["reason"] for row in rows if row["action"] == "fails"]
    saved = format_bytes(sum(row["saved_bytes"] for row in rows))
    outcome = f"{steps - missing - wrong} of {plural(steps, 'step')} agree with eager torch"
    if missing:
        outcome += f", and {missing} needed a buffer that does not exist"
    elif refusals:
        outcome += f", including where both raise ({refusals[0]})"
    return f"{outcome}. Skipping spared {saved} of copies."


def _findings(order: str, missing: Sequence[tuple[int, str]], wrong: Sequence[int]) -> list[Finding]:
    findings = []
    if missing:
        findings.append(
            Finding(
                kind="raises",
                severity="error",
                key=f"raises:executor:{order}",
                summary=f"The {order} order, re-created for study, fails in {plural(len(missing), 'step')}: "
                + missing[0][1].split(". ")[0]
                + ".",
                advice="Test for an empty output before any rule that reads a producer's memory.",
                data={"steps": [step for step, _ in missing], "lesson": order == "old"},
            )
        )
    if wrong:
        findings.append(
            Finding(
                kind="wrong",
                severity="error",
                key=f"wrong:executor:{order}",
                summary=f"In the {order} order, the executor differs from eager torch at step {wrong[0]}.",
                advice="This is a fault of kernelscope's own executor. Please report it.",
                data={"steps": list(wrong)},
            )
        )
    return findings
