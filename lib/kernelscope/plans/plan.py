"""The steps of a plan as data, and that data as it is saved."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from kernelscope.errors import UsageError, shorten
from kernelscope.plans import steps
from kernelscope.results.values import Named, decode, encode

# In the order in which they wrap the call, from the inside.
KINDS: dict[str, Callable[..., steps.Function]] = {
    function.__name__: function
    for function in (
        steps.with_keyword,
        steps.compiled,
        steps.frozen,
        steps.with_own_kernels,
        steps.repairing_strides,
        steps.with_inputs,
        steps.in_bfloat16,
        steps.with_contiguous_outputs,
        steps.split,
        steps.sorted_by_length,
        steps.split_modules,
        steps.checkpoint,
        steps.checkpoint_runs,
        steps.folding_norms,
        steps.with_weights,
        steps.with_attribute,
        steps.with_attention,
        steps.with_optimizer,
        steps.without_autograd,
        steps.flushing_denormals,
        steps.with_threads,
        steps.only_at_shapes,
    )
}

COMPILING = {"compiled", "frozen"}
COPYING_WEIGHTS = {"frozen", "folding_norms", "with_weights"}
SPLITTING = {"split", "sorted_by_length", "split_modules"}


class Step:
    """One of the functions of `steps`, with its arguments."""

    def __init__(self, function: Callable[..., steps.Function], /, **settings: Any) -> None:
        self.kind, self.settings = function.__name__, settings
        # Made once, so that the copy which a worker gets is equal to it, whatever the values are.
        has_objects = "'object'" in repr(self.saved())
        self._key = self.kind, repr(settings), [id(value) for value in settings.values() if has_objects]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Step) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key[:2])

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


def build(plan: Iterable[Step], fn: steps.Function, named: Mapping[str, Any]) -> steps.Function:
    named, planned = {**named, "": fn}, fn
    for step in plan:
        settings = {
            key: named[value.name] if isinstance(value, Named) else value for key, value in step.settings.items()
        }
        planned = KINDS[step.kind](planned, **settings)
    return planned
