"""The text of a script: a function `f`, its `inputs`, and a harness that runs it in two ways."""

import keyword
import re
import textwrap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from string import ascii_lowercase
from typing import Self

import torch

from kernelscope.engine.placement import GUARD_VALUE, Geometry
from kernelscope.engine.scripts.ops import literal
from kernelscope.engine.scripts.program import ScriptTensor, Statement
from kernelscope.engine.variant import Plain
from kernelscope.engine.verdict import OF_VALUES, Verdict, wording

LAY = f"""\
def lay(t, strides, offset=0):  # the same values with these strides, among {GUARD_VALUE}s
    memory = t.new_full((offset + sum(n * s for n, s in zip(t.shape, strides)) + t.numel() + 64,), {GUARD_VALUE})
    new, own = memory.as_strided(t.shape, strides, offset), tuple(slice(None if s else 1) for s in strides)
    new[own] = t.detach()[own]
    return new"""

COMPARE = """\
def compare(got, expected):
    for a, b in zip(got, expected):
        size = b.abs().nan_to_num(0, 0).max().item() if b.numel() and (b.is_floating_point() or b.is_complex()) else 0
        torch.testing.assert_close(a.to(b.dtype), b, rtol=0, atol={share:.2g} * size, equal_nan=True)"""

RAISES = """\
try:
    RUN
except Exception as error:
    raise AssertionError(f"it raises {error!r}") from error"""

# While a script is cut down, it finds the user's own values under this name.
VALUES = "VALUES"

# In a harness, the arguments of the second run, made from `args`.
OTHER_ARGUMENTS = "OTHER_ARGUMENTS"

MIN_SHARE, MAX_SHARE = 1e-4, 0.01

MAX_WRITTEN_OUT = 128  # elements

TAKEN = {"f", "F", "torch", "lay", "run", "inputs", "compare", "float", "range", *keyword.kwlist}


def share_of(verdict: Verdict) -> float:
    """What a script allows: well below the error that was seen, and well above rounding."""
    seen = verdict.differences[0].share if verdict.differences else 1
    return float(f"{min(MAX_SHARE, max(MIN_SHARE, seen / 10)):.0e}")


@dataclass(frozen=True)
class Harness:
    """`control` must run, and `fault` must then end in an AssertionError or a crash. Both can use `run(f, inputs())`.

    With a `share`, the control sets `expected`, and `compare(got, expected)` allows that share of each tensor.
    """

    control: str
    fault: str
    share: float | None = None
    gradients: bool = False  # `run` gives these, and otherwise the results and what was written
    error: str = ""  # the wording of the exception behind the AssertionError
    crashes: bool = False
    keeps_sizes: bool = False
    keeps_scale: bool = False  # beside a smaller result, ordinary rounding would look like the fault
    keeps_ops: bool = False  # its assertion is about this very program
    is_compiled: bool = False

    @staticmethod
    def of(verdict: Verdict, ours: Plain, theirs: Plain | None, *, gradients: bool) -> "Harness | None":
        """For other values in our run than in theirs, an exception or a crash. None for any other fault."""
        control = theirs.around("expected = RUN") if theirs else ""
        if verdict.status == "raises":
            return Harness(control, ours.around(RAISES), gradients=gradients, error=wording(verdict.detail))
        if verdict.status == "crash":
            return Harness(control, ours.around("RUN"), gradients=gradients, crashes=True)
        if verdict.status in OF_VALUES and theirs:
            return Harness(control, ours.around("compare(RUN, expected)"), share_of(verdict), gradients)
        return None


@dataclass(frozen=True)
class Draft:
    """`incoming` is the gradient to feed in, where a random one does not do."""

    steps: tuple[Statement, ...]
    inputs: tuple[ScriptTensor, ...]
    returns: tuple[int, ...]
    incoming: ScriptTensor | None = None

    @staticmethod
    def of(steps: tuple[Statement, ...], readers: Mapping[int, set[int]], *, with_incoming: bool = False) -> "Draft":
        inputs: dict[int, ScriptTensor] = {}
        made: dict[int, None] = {}
        for step in steps:
            inputs |= {each.number: each for each in step.inputs if each.number not in {*made, *inputs}}
            made |= dict.fromkeys(number for number in step.outputs if number is not None)
        inside = {step.position for step in steps}
        returns = tuple(number for number in made if number not in readers or readers[number] - inside) or (*made,)[-1:]
        if with_incoming:
            return Draft(steps, tuple(inputs.values()), tuple(filter(None, steps[-1].outputs[:1])), steps[-1].incoming)
        return Draft(steps, tuple(inputs.values()), returns)

    @property
    def variables(self) -> tuple[ScriptTensor, ...]:
        return (*self.inputs, *filter(None, [self.incoming]))

    def with_variables(self, variables: list[ScriptTensor]) -> Self:
        incoming = variables[-1] if self.incoming else None
        return replace(self, inputs=tuple(variables[: len(self.inputs)]), incoming=incoming)


def _rounded(number: float) -> str:
    return literal(float(f"{number:.3g}"))


def _written_out(values: torch.Tensor) -> Iterator[str]:
    def rounded(item: object) -> object:
        return list(map(rounded, item)) if isinstance(item, list) else float(f"{item:.3g}")

    if values.is_floating_point():
        yield f"torch.tensor({literal(rounded(values.tolist()))}"
    yield f"torch.tensor({literal(values.tolist())}"


def _generators(values: torch.Tensor) -> Iterator[str]:
    shape, flat = tuple(values.shape), values.flatten().real.double() if values.is_complex() else values.flatten()
    if not values.numel():
        yield f"torch.zeros({shape}"
        return
    low, high = flat.min().item(), flat.max().item()
    if low == high and low in (0, 1) and values.is_floating_point():
        yield f"torch.{'ones' if low else 'zeros'}({shape}"
    elif low == high and not values.is_complex() and (values.numel() > 1 or not values.is_floating_point()):
        yield f"torch.full({shape}, {literal(low)}"
    elif values.dtype == torch.bool:
        yield f"torch.randint(2, {shape}"
    elif values.is_floating_point() or values.is_complex():
        yield f"torch.randn({shape}"
    else:
        yield f"torch.randint({low}, {high + 1}, {shape}"


def sources(values: torch.Tensor) -> list[str]:
    """Expressions for such values, from the plainest to the most faithful."""
    is_default = values.dtype == torch.float32 or (values.dtype == torch.int64 and values.numel())
    end = ")" if is_default else f", dtype={values.dtype})"
    found = [start + end for start in _generators(values)]
    if values.numel() > 1 and not values.is_complex() and values.dtype != torch.bool:
        shape, flat = tuple(values.shape), values.flatten().double()
        low, high = flat.min().item(), flat.max().item()
        if flat.isfinite().all() and low < high:
            step = (high - low) / (len(flat) - 1)
            if len(flat) > 3 and torch.allclose(
                flat, torch.linspace(low, high, len(flat), dtype=torch.float64), atol=step / 100
            ):
                found.insert(
                    0, f"torch.linspace({low:.7g}, {high:.7g}, {len(flat)}, dtype={values.dtype}).view({shape})"
                )
            if values.is_floating_point():
                found.append(
                    f"torch.randn({shape}{end} * {_rounded(flat.std().item())} + {_rounded(flat.mean().item())}"
                )
                found.append(f"torch.rand({shape}{end} * {_rounded(high - low)} + {_rounded(low)}")
    if 0 < values.numel() <= MAX_WRITTEN_OUT:
        found += [start + end for start in _written_out(values)]
    return list(dict.fromkeys(found))


def laid(value: str, geometry: Geometry) -> str:
    return f"lay({value}, {geometry.strides}{f', {geometry.offset}' if geometry.offset else ''})"


def _names(draft: Draft) -> dict[int, str]:
    names: dict[int, str] = {}

    def name(number: int, wanted: str) -> None:
        candidates = (f"{wanted}{suffix if suffix > 1 else ''}" for suffix in range(1, 10_000))
        names.setdefault(number, next(each for each in candidates if each not in {*TAKEN, *names.values()}))

    for variable in draft.inputs:
        words = re.findall(r"[A-Za-z_]\w*", variable.name, re.ASCII)
        name(variable.number, words[-1] if words and " " not in variable.name else "x")
    made = (number for step in draft.steps for number in step.outputs if number is not None and number not in names)
    for index, number in enumerate(made):
        name(number, ascii_lowercase[index % 5])
    return names


def _lines(step: Statement, names: dict[int, str]) -> list[str]:
    operands = [names[each.number] for each in step.inputs]
    op, targets = step.text.format(*operands), ["_" if number is None else names[number] for number in step.outputs]
    if not targets or (step.writes and targets == operands[:1]):
        lines = [op]
    else:
        lines = [f"{', '.join(targets)}{',' if step.returns_several and len(targets) == 1 else ''} = {op}"]
    if step.times == 1:
        return lines
    carried = [f"{operands[0]} = {targets[0]}"] if targets[0] != operands[0] else []
    return [f"for _ in range({step.times}):", *(f"    {line}" for line in lines + carried)]


def _function(header: str, body: list[str]) -> str:
    return f"def {header}:\n" + textwrap.indent("\n".join(body), "    ")


def _input(variable: ScriptTensor, position: int) -> str:
    value = variable.source or f"{VALUES}[{position}].clone()"
    if variable.device != "cpu":
        value = f"({value}).to('{variable.device}')"
    return laid(value, variable.geometry) if variable.geometry else value


def _run(draft: Draft, harness: Harness) -> list[str]:
    if not harness.gradients:
        return [f"return f(*args){' + args' if any(step.writes for step in draft.steps) else ''}"]
    positions = [position for position, variable in enumerate(draft.inputs) if variable.requires_grad]
    lines = [f"leaves = [{', '.join(f'args[{position}].requires_grad_()' for position in positions)}]"]
    if draft.incoming:
        return [*lines, "return torch.autograd.grad(f(*args[:-1]), leaves, args[-1], materialize_grads=True)"]
    return [
        *lines,
        "outputs = [y for y in f(*args) if y.requires_grad]",
        "incoming = [torch.randn(y.shape).to(y) for y in outputs]",
        "return torch.autograd.grad(outputs, leaves, incoming, materialize_grads=True)",
    ]


def parts(draft: Draft, harness: Harness) -> tuple[str, str, str]:
    """The definitions, the control and the fault."""
    names = _names(draft)
    body = [line for step in draft.steps for line in _lines(step, names)]
    body.append(f"return [{', '.join(names[number] for number in draft.returns)}]")
    values = [_input(variable, position) for position, variable in enumerate(draft.variables)]
    on_one_line = f"return [{', '.join(values)}]"
    returned = [on_one_line] if len(on_one_line) < 116 else ["return [", *(f"    {value}," for value in values), "]"]
    definitions = [
        _function(f"f({', '.join(names[variable.number] for variable in draft.inputs)})", body),
        _function("inputs()", ["torch.manual_seed(0)", *returned]),
        *([LAY] if "lay(" in "".join([*values, harness.fault]) else []),
        _function("run(f, args)", _run(draft, harness)),
        *([] if harness.share is None else [COMPARE.format(share=harness.share)]),
    ]
    imports = "import torch" + ("\nimport torch.nn.functional as F" if "F." in definitions[0] else "")
    others = ", ".join(each.in_other_run.format(f"args[{at}]") for at, each in enumerate(draft.variables))
    control, fault = (code.replace(OTHER_ARGUMENTS, f"[{others}]") for code in (harness.control, harness.fault))
    return "\n\n".join([imports, *definitions]), control, fault


def script(draft: Draft, harness: Harness) -> str:
    definitions, control, fault = parts(draft, harness)
    return "\n".join(filter(None, [f"{definitions}\n", control, fault])) + "\n"
