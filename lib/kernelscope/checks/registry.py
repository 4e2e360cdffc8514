"""Every correctness check. `check`, `investigate`, the atlas and `diff` know them only from here."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from kernelscope.checks.batch.check import BatchCheck
from kernelscope.checks.compile.check import CompileCheck
from kernelscope.checks.empty.check import EmptyCheck
from kernelscope.checks.layouts.check import LayoutsCheck
from kernelscope.checks.precision.check import PrecisionCheck
from kernelscope.checks.repeat.check import RepeatCheck
from kernelscope.engine.checking import Checking
from kernelscope.errors import unknown_name

Check = type[Checking[Any]]

# In the order in which their results are shown.
CHECKS: dict[str, Check] = {
    check.name: check for check in (LayoutsCheck, EmptyCheck, BatchCheck, CompileCheck, PrecisionCheck, RepeatCheck)
}

Names = str | Iterable[str] | None


def named(names: Names, also: Sequence[str] = ()) -> list[str]:
    """As people type them, in a list or in one string."""
    words = re.findall(r"[^\s,;]+", names) if isinstance(names, str) else list(map(str, names or ()))
    words = [word.strip().lower().removeprefix("check_") for word in words]
    for word in words:
        if word not in (*CHECKS, *also):
            raise unknown_name("check", word, (*CHECKS, *also))
    return words
