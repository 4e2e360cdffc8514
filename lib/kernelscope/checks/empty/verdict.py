"""What came of emptying one dimension, in one direction."""

from dataclasses import dataclass
from typing import Literal

from kernelscope.engine.trail import Place
from kernelscope.engine.variant import Ref

Status = Literal["ok", "undefined", "fixed", "refuses", "wrong", "raises", "crash", "hang", "untested"]
Fault = Literal["", "shape", "dtype", "missing", "unwritten", "nan", "value"]

ERRORS: tuple[Status, ...] = ("wrong", "raises", "crash", "hang")


@dataclass(frozen=True)
class EmptyVerdict:
    """A wrong result has a `fault`, in the value `where`. `expected` is what the repro holds it to."""

    status: Status
    detail: str = ""
    fault: Fault = ""
    where: Ref | None = None
    expected: tuple[int | None, ...] | str | int | None = None
    works_on_one: bool = False  # it raises or gives NaN on no items, though not on one
    place: Place | None = None
    op_shape: tuple[int, ...] | None = None  # what the op at that place should have given
