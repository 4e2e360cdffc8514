"""The uses that a call makes of hand-written backward passes, and making one of them again on other values."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from kernelscope.call.call import Call, signature
from kernelscope.call.dispatch import eagerly
from kernelscope.call.functions import Backward, applications, ops_with_a_backward_in_cpp
from kernelscope.call.subject import Subject
from kernelscope.call.tensors import is_dense, is_inexact, same
from kernelscope.engine.observe import Options, observe, run_backward, seed_generators
from kernelscope.engine.variant import Ref, Variant
from kernelscope.measure.state import autocast_dtypes

# A model uses one Function in every layer. So many uses are kept of each form, in case no gradient reaches the first,
# and so many forms of each Function.
USES_OF_A_FORM = 2
MAX_FORMS = 6

Values = dict[int, Tensor]  # of the dense tensors among a use's arguments, by their place in `Use.leaves`


def _form(leaf: Any) -> object:
    if isinstance(leaf, Tensor):
        return leaf.shape if is_dense(leaf) else None, leaf.dtype, leaf.requires_grad
    return leaf if isinstance(leaf, bool | str | int | None) else type(leaf)


@dataclass
class Use:
    """One application of a Function. It is `as_given` unless it is we who have asked for gradients."""

    call: Call
    as_given: bool
    reached: set[int] = field(default_factory=set)  # the outputs into which the call sends a gradient
    is_overtaken: bool = False  # the call applies the Function again before this use's backward pass
    writes_incoming: bool = False  # its backward pass has been seen to write to the gradient that it gets

    def __post_init__(self) -> None:
        self.leaves, self.structure = pytree.tree_flatten((self.call.args, self.call.kwargs))
        self.values = {at: leaf.detach().clone() for at, leaf in enumerate(self.leaves) if is_dense(leaf)}
        self.wanted = [at for at, leaf in enumerate(self.leaves) if getattr(leaf, "requires_grad", False)]
        self.has_a_module = any(map(callable, self.leaves))  # which reads its own weights, and not our copies of them
        self.autocast = autocast_dtypes()

    def name_of(self, at: int) -> str:
        """As the forward pass calls that argument."""
        fn, args = self.call.fn, self.call.args
        if isinstance(fn, torch._ops.OpOverloadPacket):
            fn = getattr(fn, fn.overloads()[0])
        if schema := getattr(fn, "_schema", None):
            names = [argument.name for argument in schema.arguments]
        else:
            function, known = fn.__self__, signature(fn.__self__.forward)  # type: ignore[attr-defined]
            has_context = function.setup_context is torch.autograd.Function.setup_context
            parameters = list(known.parameters.values() if known else ())[has_context:]
            names = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
        owners = [index for index, argument in enumerate(args) for _ in pytree.tree_flatten(argument)[0]]
        index = owners[at] if at < len(owners) else len(args)
        return names[index] if index < len(names) else f"argument {index}"

    @contextmanager
    def _applied(self, values: Values) -> Iterator[tuple[list[Tensor], Values]]:
        """Its outputs, and the tensors that take its gradients. Every run draws the same random numbers."""
        arguments = list(self.leaves)
        takers: Values = {}
        is_wide = any(value.dtype != self.values[at].dtype for at, value in values.items())
        with ExitStack() as stack, torch.enable_grad():
            for at, value in values.items():
                if self.has_a_module and isinstance(weight := self.leaves[at], nn.Parameter):
                    stack.callback(setattr, weight, "grad", weight.grad)
                    stack.callback(setattr, weight, "data", weight.data)
                    weight.grad, weight.data, takers[at] = None, value.clone(), weight
                else:
                    takers[at] = value.detach().requires_grad_(at in self.wanted)
                    arguments[at] = takers[at].clone()  # it may be written to
            seed_generators()
            with ExitStack() as casts:
                for device, dtype in () if is_wide else self.autocast.items():
                    casts.enter_context(torch.autocast(device, dtype, cache_enabled=False))
                args, kwargs = pytree.tree_unflatten(arguments, self.structure)
                outputs = _tensors(self.call.fn(*args, **kwargs))
            yield [outputs[index] for index in sorted(self.reached)], takers

    def forward(self, values: Values) -> Tensor:
        """All the outputs that were reached, as one vector."""
        with self._applied(values) as (outputs, _):
            return torch.cat([flat(output) for output in outputs])

    def backward(self, values: Values, incoming: Tensor, between: Values | None = None) -> dict[int, Tensor | None]:
        """`between` has the values of another use, which comes after this one's forward pass."""
        with self._applied(values) as (outputs, takers):
            if between:
                self.forward(between)
            parts = incoming.split([output.numel() * (1 + output.is_complex()) for output in outputs])
            given = list(map(_shaped_like, outputs, parts))
            run_backward(outputs, given)
            self.writes_incoming |= not all(map(same, given, map(_shaped_like, outputs, parts)))
            return {at: None if (gradient := takers[at].grad) is None else flat(gradient) for at in self.wanted}

    def in_dtype(self, values: Values, dtype: torch.dtype) -> Values:
        """With the floats at least that wide."""
        return {at: v.to(torch.promote_types(v.dtype, dtype)) if is_inexact(v) else v for at, v in values.items()}


def flat(tensor: Tensor) -> Tensor:
    """As a new vector in float64, on the CPU. A complex number takes two places."""
    tensor = tensor.detach().to_dense().resolve_conj()
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).to("cpu", torch.float64, copy=True).flatten()


def _shaped_like(output: Tensor, part: Tensor) -> Tensor:
    part = torch.view_as_complex(part.clone().view(-1, 2)) if output.is_complex() else part
    return part.view(output.shape).to(output.device, output.dtype, copy=True)


def _tensors(output: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_flatten(output)[0] if isinstance(leaf, Tensor)]


@dataclass
class Recorder:
    """Runs the call forward and backward. Each use of `wanted` goes to `judge`, with the run's weights in place."""

    wanted: Backward | None = None
    judge: Callable[[Use], None] = lambda use: None
    copies_incoming: bool = False  # each use of `wanted` gets a gradient of its own
    gradients: dict[Ref, Tensor] = field(default_factory=dict)  # of the whole call
    used: dict[Backward, set[object]] = field(default_factory=dict)  # with the forms of their arguments
    _uses: dict[object, list[Use]] = field(default_factory=dict)
    _count: int = 0  # of the uses of `wanted` so far
    _judged: set[object] = field(default_factory=set)

    def _handle(self, as_given: bool, backward: Backward, call: Call, make: Callable[[], Any]) -> Any:
        if not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in call.tensors())):
            return make()
        form, use = tuple(map(_form, pytree.tree_flatten((call.args, call.kwargs))[0])), None
        has_room = backward == self.wanted and (form in self._uses or len(self._uses) < MAX_FORMS)
        if has_room and len(self._uses.setdefault(form, [])) < USES_OF_A_FORM:
            self._uses[form].append(use := Use(call, as_given))

        self._count = count = self._count + (backward == self.wanted)

        def reach(index: int, gradient: Tensor | None) -> Tensor | None:
            if gradient is None:
                return None
            self.used.setdefault(backward, set()).add(form)
            if use:
                use.reached.add(index)
                use.is_overtaken |= self._count > count
            return gradient.clone() if self.copies_incoming and backward == self.wanted else None

        output = make()
        for index, tensor in enumerate(_tensors(output)):
            if tensor.requires_grad:
                tensor.register_hook(partial(reach, index))
        return output

    @contextmanager
    def _around(self, as_given: bool) -> Iterator[None]:
        with eagerly():
            handle = partial(self._handle, as_given)
            with applications(handle), ops_with_a_backward_in_cpp(handle):
                yield
            for form, uses in self._uses.items():
                for use in uses:
                    if use.reached and (key := (form, frozenset(use.reached))) not in self._judged:
                        self._judged.add(key)
                        self.judge(use)

    def _pass(self, subject: Subject, differentiated: Sequence[str], as_given: bool) -> str:
        subject = subject.knowing(differentiated=tuple(differentiated), replays=False)
        self._uses.clear()
        options = Options(forward=not differentiated, around=partial(self._around, as_given))
        seen = observe(subject, Variant(), options)
        self.gradients |= {ref: value for ref, value in seen.values.items() if ref.is_gradient}
        return seen.error

    def run(self, subject: Subject) -> str:
        """With the gradients that the user has asked for, and then with those of all arguments. It gives any error."""
        behavior = subject.behavior
        own = [path for path in behavior.differentiated if subject.operands[path].requires_grad]
        error = self._pass(subject, own, True) if own or behavior.accumulates else ""
        return error or (
            self._pass(subject, behavior.differentiated, False) if own != [*behavior.differentiated] else ""
        )
