"""What a function and its modules are called with, and which of those tensors' sizes follow the input's."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from kernelscope.call.subject import Subject
from kernelscope.engine.dimensions.resizing import WHOLE, Cut
from kernelscope.engine.variant import Ref
from kernelscope.plans import edits
from kernelscope.plans.clones import on_clones
from kernelscope.plans.models import Part
from kernelscope.plans.tracing import flattened, is_graph_value
from kernelscope.profile.changed_call import OtherInput

# For each tensor among the arguments, the dimensions that may vary.
Varying = list[list[int]]


@dataclass
class Calls:
    """Of the function or of one module: the first one's arguments, and the shapes of the tensors in each."""

    first: tuple[list[Any], Any] | None = None
    shapes: list[list[torch.Size]] = field(default_factory=list)
    is_plain: bool = True  # whether all had the same kinds of argument, and only such as a graph takes

    def watching(self, module: nn.Module) -> Callable[..., Any]:
        """A forward for the module. A hook would miss the code that calls `forward` itself."""
        forward = module.forward

        def noting(*args: Any, **kwargs: Any) -> Any:
            self.note(args, kwargs)
            return forward(*args, **kwargs)

        return noting

    def note(self, args: Any, kwargs: dict[str, Any]) -> None:
        leaves, structure = flattened(args, kwargs)
        self.first = self.first or (leaves, structure)
        self.shapes.append([leaf.shape for leaf in leaves if isinstance(leaf, Tensor)])
        is_alike = structure == self.first[1] and [*map(len, self.shapes[-1])] == [*map(len, self.shapes[0])]
        self.is_plain &= is_alike and bool(self.shapes[-1]) and all(map(is_graph_value, leaves))

    @property
    def varying(self) -> Varying | None:
        if not (self.first and self.is_plain):
            return None
        of_each_tensor = zip(*self.shapes, strict=True)
        return [
            [dim for dim, sizes in enumerate(zip(*shapes, strict=True)) if len({*sizes}) > 1]
            for shapes in of_each_tensor
        ]


def watch_calls(subject: Subject, cuts: Sequence[Cut], parts: Sequence[Part]) -> dict[Part | None, Calls]:
    """On the example, and with each cut made. None stands for the function."""
    calls = defaultdict[Part | None, Calls](Calls)
    for other in (OtherInput(cut=cut) for cut in (WHOLE, *cuts)):
        memory = {each.path: other.of(Ref("tensor", each.path), each.values).clone() for each in subject.arguments}
        with subject.fresh(memory, exactly=True) as fresh, torch.no_grad():
            call = other.of_the_call(fresh.call)
            calls[None].note(call.args, call.kwargs)
            if parts:
                watched = [edits.new_forwards(part.module, [""], calls[part].watching) for part in parts]
                on_clones(call.fn, *watched, arguments=(*call.args, *call.kwargs.values()))(*call.args, **call.kwargs)
    return calls
