"""What came of emptying one dimension, in one direction."""

import re
from dataclasses import dataclass
from typing import Literal

Status = Literal["ok", "undefined", "fixed", "refuses", "wrong", "raises", "crash", "hang", "untested"]
Fault = Literal["", "shape", "dtype", "missing", "unwritten", "nan", "value"]

ERRORS: tuple[Status, ...] = ("wrong", "raises", "crash", "hang")


@dataclass(frozen=True)
class Verdict:
    """A wrong result has a `fault`, in the value that `where` names. `expected` is what the repro holds it to."""

    status: Status
    detail: str = ""
    fault: Fault = ""
    where: str = ""
    expected: tuple[int | None, ...] | str | int | None = None
    op: str = ""


def wording(error: str) -> str:
    """An exception's first words without its numbers and shapes, which is what one cause has at every size."""
    return " ".join(re.sub(r"[^A-Za-z]+", " ", re.sub(r"[(\[].*?[)\]]", "", error)).split()[:8])
