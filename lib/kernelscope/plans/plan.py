"""The steps of a plan as data, and that data as it is saved."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor

from kernelscope.errors import UsageError, shorten
from kernelscope.plans import edits, graphs, pieces, steps
from kernelscope.plans.clones import Function, on_clones
from kernelscope.results.values import Named, decode, encode

# In the order in which they wrap the call, from the inside. The edits are made together.
KINDS: dict[str, Callable[..., Any]] = {
    function.__name__: function
    for function in (
        steps.with_keyword,
        steps.compiled,
        edits.with_attribute,
        edits.with_weights,
        edits.folding_norms,
        edits.compiled_model,
        edits.modules_on_runtime,
        edits.split_modules,
        edits.sorted_modules,
        edits.checkpoint,
        edits.checkpoint_runs,
        edits.with_optimizer,
        steps.with_own_kernels,
        steps.repairing_strides,
        steps.with_attention,
        steps.with_inputs,
        steps.in_bfloat16,
        steps.with_contiguous_outputs,
        graphs.on_runtime,
        pieces.split,
        pieces.sorted_by_length,
        steps.without_autograd,
        steps.flushing_denormals,
        steps.with_threads,
        steps.only_at_shapes,
    )
}

# These handle each op as it comes, which compiled code does not allow.
HANDLING_OPS = {"with_own_kernels", "repairing_strides", "with_attention", "flushing_denormals"}

# These cut up the whole call. Each has the name of its form for arrays, which an export uses.
IN_PIECES = {"split": "pieces_in_order", "sorted_by_length": "pieces_by_length"}
SPLITTING = {*IN_PIECES, "split_modules", "sorted_modules"}


class Step:
    """One of the functions in `KINDS`, with its arguments."""

    def __init__(self, function: Callable[..., Any], /, **settings: Any) -> None:
        self.kind, self.settings = function.__name__, settings
        # Made once, so that the copy which a worker gets is equal to it, whatever the values are.
        has_objects = "'object'" in repr(self.saved())
        self._key = self.kind, repr(settings), [id(value) for value in settings.values() if has_objects]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Step) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key[:2])

    @property
    def is_edit(self) -> bool:
        return KINDS[self.kind].__module__ == edits.__name__

    @property
    def is_compiled(self) -> bool:
        """By torch.compile, or by another runtime."""
        return self.kind in ("compiled", "compiled_model") or self.is_on_a_runtime

    @property
    def is_on_a_runtime(self) -> bool:
        return self.kind in ("on_runtime", "modules_on_runtime")

    @property
    def loses_precision(self) -> bool:
        return self.kind == "in_bfloat16" or self.settings.get("precision", "float32") != "float32"

    @property
    def copies_weights(self) -> bool:
        return (
            self.kind in ("folding_norms", "with_weights")
            or self.is_on_a_runtime
            or bool(self.settings.get("freezing"))
        )

    @property
    def suits_any_branch(self) -> bool:
        """Whether it stays right if a later call takes another way through the code, and trains or writes there."""
        return not (self.copies_weights or self.kind in (*SPLITTING, "without_autograd", "with_inputs"))

    def copied(self, named: Mapping[str, Any], every: Iterable[Tensor]) -> Iterator[Tensor]:
        """The tensors of which it holds a copy. Frozen code may hold `every` one that the call reaches."""
        if self.kind == "with_weights":
            yield from map(named[self.settings["model"].name].get_parameter, self.settings["names"])
        elif self.kind == "folding_norms":
            for path in (*self.settings["pairs"], *self.settings["pairs"].values()):
                module = named[self.settings["model"].name].get_submodule(path)
                yield from (*module.parameters(), *module.buffers())
        elif self.copies_weights:
            yield from every

    def saved(self) -> dict[str, Any]:
        return {"step": self.kind, "settings": {name: encode(value) for name, value in self.settings.items()}}

    @staticmethod
    def loaded(data: Mapping[str, Any]) -> "Step":
        if data["step"] not in KINDS:
            raise UsageError(
                f"This plan has a step {shorten(repr(data['step']))} that is unknown. Upgrade kernelscope."
            )
        settings = {name: decode(value) for name, value in data["settings"].items()}
        if any(part.startswith("__") for path in settings.get("paths", ()) for part in path.split(".")):
            raise UsageError("This plan sets one of Python's own attributes, which no plan of kernelscope's does.")
        return Step(KINDS[data["step"]], **settings)


def in_order(plan: Iterable[Step]) -> tuple[Step, ...]:
    return tuple(sorted(dict.fromkeys(plan), key=lambda step: list(KINDS).index(step.kind)))


def in_layers(plan: Iterable[Step]) -> list[list[Step]]:
    """Each step by itself, but the edits as one."""
    layers: list[list[Step]] = []
    for step in plan:
        if step.is_edit and layers and layers[-1][0].is_edit:
            layers[-1].append(step)
        else:
            layers.append([step])
    return layers


def build(plan: Iterable[Step], fn: Function, named: Mapping[str, Any], arguments: Iterable[Any]) -> Function:
    def made(step: Step, *inner: Function) -> Any:
        own = {key: named[value.name] if isinstance(value, Named) else value for key, value in step.settings.items()}
        return KINDS[step.kind](*inner, **own)

    named, planned = {**named, "": fn}, fn
    for layer in in_layers(plan):
        planned = (
            on_clones(planned, *map(made, layer), arguments=arguments) if layer[0].is_edit else made(layer[0], planned)
        )
    return planned


def elements_at_once(plan: Iterable[Step], tensors: Iterable[Tensor]) -> int:
    """What a call's memory grows with: the elements of its arguments, or of one sample if the batch is split."""
    first = int(any(step.kind == "split" for step in plan))
    return sum(tensor.shape[first:].numel() for tensor in tensors if not tensor.is_nested)
