"""Every correctness check. The public functions, `only`, the magic, the help and the atlas know them only from here."""

import pkgutil
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from kernelscope.errors import unknown_name

if TYPE_CHECKING:
    from kernelscope.engine.checking import Checking

# In the order in which their results are shown. A class is imported on first use, so the names need no torch.
HOMES = {
    "layouts": "kernelscope.checks.layouts.check:LayoutsCheck",
    "empty": "kernelscope.checks.empty.check:EmptyCheck",
    "batch": "kernelscope.checks.batch.check:BatchCheck",
    "compile": "kernelscope.checks.compile.check:CompileCheck",
    "precision": "kernelscope.checks.precision.check:PrecisionCheck",
    "repeat": "kernelscope.checks.repeat.check:RepeatCheck",
    "gradients": "kernelscope.checks.gradients.check:GradientsCheck",
    "training": "kernelscope.checks.training.check:TrainingCheck",
    "sequence": "kernelscope.checks.sequence.check:SequenceCheck",
}

Check: TypeAlias = "type[Checking[Any]]"
Names = str | Iterable[str] | None


class _Checks(Mapping[str, Check]):
    def __getitem__(self, name: str) -> Check:
        check: Check = pkgutil.resolve_name(HOMES[name])
        return check

    def __iter__(self) -> Iterator[str]:
        return iter(HOMES)

    def __len__(self) -> int:
        return len(HOMES)


CHECKS = _Checks()


def function_names() -> dict[str, str]:
    """Each check's public function, which is also its result's `investigation`, with the name of that check."""
    return {f"check_{name}": name for name in HOMES}


def named(names: Names, also: Sequence[str] = ()) -> list[str]:
    """As people type them, in a list or in one string."""
    words = re.findall(r"[^\s,;]+", names) if isinstance(names, str) else list(map(str, names or ()))
    words = [word.strip().lower().removeprefix("check_") for word in words]
    for word in words:
        if word not in (*HOMES, *also):
            raise unknown_name("check", word, (*HOMES, *also))
    return words
