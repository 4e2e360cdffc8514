"""Finding which arguments carry the batch, and which outputs follow it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations, count, islice

from torch import nn

from kernelscope.calls.operands import Operand
from kernelscope.calls.subject import Subject
from kernelscope.checks.batch.variants import Batch, Carriers, training_modules
from kernelscope.engine.observation import Observation
from kernelscope.engine.observe import Options, forms
from kernelscope.process.runner import Runner

MAX_GUESSES = 16  # for each length that an argument has


def inputs(subject: Subject) -> list[Operand]:
    """The arguments. A function that has none, as `lambda: model(x)`, takes its inputs from around it."""
    return [each for each in subject.with_role("argument") or subject.with_role("captured") if each.values.numel()]


def sequence_first_modules(subject: Subject) -> list[str]:
    modules = subject.reached.of_type((nn.RNNBase, nn.MultiheadAttention))
    return [node.name for node in modules if not node.value.batch_first]


def sizes_in(subject: Subject) -> set[int]:
    return {size for operand in inputs(subject) for size in operand.values.shape}


def _guesses(subject: Subject, dim: int, masks: tuple[str, ...]) -> Iterator[Carriers]:
    """One argument may match the batch's length by chance, so each subset is a guess, the largest first."""
    by_length: dict[int, list[str]] = {}
    for operand in inputs(subject):
        if operand.values.ndim > dim:
            by_length.setdefault(operand.values.shape[dim], []).append(operand.path)
    for length, paths in by_length.items():
        subsets = (chosen for number in range(len(paths), 0, -1) for chosen in combinations(paths, number))
        for chosen in islice(subsets, MAX_GUESSES):
            if set(masks) & set(paths) <= set(chosen):
                yield Carriers(chosen, length, dim, masks)


@dataclass
class Finder:
    subject: Subject
    runner: Runner
    masks: tuple[str, ...]
    refusal: str = ""  # why the likeliest guess did not run
    has_run: bool = False

    def shapes(self, variant: Batch) -> Observation:
        outcome = self.runner.run(partial(forms, self.subject, variant, Options(backward=False)), confirm=False)
        return outcome.value or Observation(error=outcome.message)

    def _with_outputs(self, guess: Carriers) -> Carriers | None:
        """By two runs, at sizes that no dimension of the inputs has."""
        runs = {}
        for size in islice((size for size in count(2) if size not in sizes_in(self.subject) - {guess.size}), 2):
            seen = self.shapes(Batch(guess, tuple(range(size)), evaluated=tuple(training_modules(self.subject))))
            if seen.error:
                self.refusal = self.refusal or f"at batch {size} it raises {seen.error}"
                return None
            runs[size] = {ref.path: form.shape for ref, form in seen.forms.items() if ref.kind == "output"}
        self.has_run = True
        (small, few), (large, many) = runs.items()
        outputs = []
        for path, shape in few.items():
            pairs = enumerate(zip(shape, many.get(path, ()), strict=False))
            dims = tuple(dim for dim, sizes in pairs if sizes == (small, large))
            if dims and len(shape) == len(many[path]):
                outputs.append((path, dims, len(shape)))
        return replace(guess, outputs=tuple(outputs)) if outputs else None

    def candidates(self, dim: int) -> Iterator[Carriers]:
        """Those that give a result with the batch in the same place, or failing that, anywhere."""
        elsewhere, has_found = [], False
        for carriers in filter(None, map(self._with_outputs, _guesses(self.subject, dim, self.masks))):
            if any(dim in dims for _, dims, _ in carriers.outputs):
                has_found = True
                yield carriers
            else:
                elsewhere.append(carriers)
        yield from () if has_found else elsewhere[:1]
