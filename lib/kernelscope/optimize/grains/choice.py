"""Which grain to use: the one that is never far from the fastest, if all that ran gave the same answer."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from kernelscope.engine.verdict import FAULTS
from kernelscope.optimize.grains.kernel import Kernel
from kernelscope.optimize.grains.rows import Row, was_timed
from kernelscope.profile.scans.sweep import Size, Sweep
from kernelscope.profile.scans.thread_readings import MATERIAL
from kernelscope.quantities import format_speed
from kernelscope.results.finding import Finding

# Typical times within this factor of each other count as tied.
TIE = 1.1


@dataclass(frozen=True)
class GrainChoice:
    """`losses` has each eligible grain's time over the fastest grain's, at the size where that is worst."""

    kernel: Kernel
    rows: dict[int, dict[Size, Row]]
    losses: dict[int, float]

    @property
    def best(self) -> int:
        """The kernel's own grain wins a tie."""
        least, own = min(self.losses.values()), self.kernel.own
        if own in self.losses and self.losses[own] <= TIE * least:
            return own
        return min(self.losses, key=self.losses.__getitem__)

    def _at_worst(self, grain: int) -> str:
        loss = self.losses[grain]
        return f"at worst about {format_speed(loss)}" if loss > TIE else f"always within {TIE - 1:.0%}"

    def __str__(self) -> str:
        best, own = self.best, self.kernel.own
        setting = f"{'your ' if best == own else ''}{self.kernel.argument}={best}"
        text = f"Against each size's fastest grain, {setting} is {self._at_worst(best)}"
        if own in self.losses and best != own:
            return f"{text}, and your {own} is {self._at_worst(own)}."
        return f"{text}, and no other does clearly better."

    def findings(self, sweep: Sweep) -> list[Finding]:
        """One if the kernel's own grain is slower than the best by more than both intervals allow."""
        best, own, argument = self.best, self.kernel.own, self.kernel.argument
        if own not in self.losses:
            return []
        pairs = {size: (row, self.rows[best][size]) for size, row in self.rows[own].items()}
        slower = {size: a["ratio"] / b["ratio"] for size, (a, b) in pairs.items() if a["low"] > MATERIAL * b["high"]}
        if not slower:
            return []
        return [
            Finding(
                kind="slow_grain",
                severity="warning",
                key=f"slow_grain:{self.kernel.case.name}:{argument}",
                summary=f"At {sweep.describe(slower)}, your {argument}={own} is up to "
                f"{format_speed(max(slower.values()))} than {argument}={best}, on {sweep.threads} threads.",
                advice=f"Use {argument}={best}, which gave the same answer at every size.",
                data={"sizes": list(slower), "grain": best},
            )
        ]


def choice_among(kernel: Kernel, rows: Sequence[Row]) -> GrainChoice | None:
    """None unless there are grains to choose between. Where answers differ, the fastest may be the wrong one."""
    if any(row["verdict"] == "differs" for row in rows):
        return None
    faulty = {row["grain"] for row in rows if row["verdict"] in FAULTS}
    timed: dict[int, dict[Size, Row]] = {}
    fastest: dict[Size, float] = {}
    for row in rows:
        if was_timed(row) and row["grain"] not in faulty:
            timed.setdefault(row["grain"], {})[row["size"]] = row
            fastest[row["size"]] = min(row["ratio"], fastest.get(row["size"], math.inf))
    losses = {
        grain: max(row["ratio"] / fastest[size] for size, row in own.items())
        for grain, own in timed.items()
        if len(own) == len(fastest)
    }
    return GrainChoice(kernel, timed, losses) if losses and len(timed) > 1 else None
