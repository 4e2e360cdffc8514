"""The earlier calls that a script needs, where torch goes wrong only once it has generalised from them."""

from dataclasses import dataclass, replace

import torch

from kernelscope.checks.compile.variants import ArgumentChange, Compiled
from kernelscope.engine.scripts.ops import literal, with_number
from kernelscope.engine.scripts.program import Program, ScriptTensor, Statement

SCALAR = -(10**6)  # the number of its variable, which no recorded tensor has

OTHER_SCALAR = "[each if torch.is_tensor(each) else earlier for each in inputs()]"
OTHER_SIZE = "[t[tuple(slice(earlier if n == {} else n) for n in t.shape)].contiguous() for t in inputs()]"


@dataclass(frozen=True)
class History:
    """The last change, and the `earlier` values of that scalar or size."""

    change: ArgumentChange
    earlier: tuple[float, ...]

    @staticmethod
    def of(variant: Compiled) -> "History | None":
        """None if a script cannot make those calls. It gets a smaller input by cutting down the last one."""
        change = variant.inputs.change
        if not (change and variant.before) or (change.dim is not None and change.new < change.given):
            return None
        others = (each.change for each in variant.before if each.change)
        alike = (other.new for other in others if (other.name, other.dim) == (change.name, change.dim))
        return History(change, (change.given, *alike))

    def calls(self, compiled: str) -> str:
        """Code that leaves the function in `compiled`."""
        arguments = OTHER_SCALAR if self.change.dim is None else OTHER_SIZE.format(self.change.new)
        return f"compiled = {compiled}\nfor earlier in {list(self.earlier)}:\n    run(compiled, {arguments})\n"

    def adapted(self, program: Program) -> Program:
        """A scalar becomes an argument, wherever an op is given its value."""
        if self.change.dim is not None:
            return program
        value = self.change.new
        scalar = ScriptTensor(SCALAR, torch.tensor(value), name=self.change.name, source=literal(value))

        def with_argument(step: Statement) -> Statement:
            text = with_number(step.text, value, f"{{{len(step.inputs)}}}")
            return step if text == step.text else replace(step, text=text, inputs=(*step.inputs, scalar))

        return replace(program, windows=[tuple(map(with_argument, window)) for window in program.windows])
