"""One step of a search: over chunk sizes, or over the settings of any knobs."""

from dataclasses import dataclass
from typing import Any, Literal

Outcome = Literal["fits", "over_budget", "out_of_memory", "error"]
Purpose = Literal["fit", "memory", "time"]


@dataclass(frozen=True)
class Probe:
    """A size that was tried, why, and what came of it. What was not measured is None.

    `low` and `high` are the bounds after the probe: the largest size shown to fit, and the smallest above it shown not
    to. A probe that is not `full` ran only some of the chunks, so it never shows that a size fits.
    """

    size: int
    outcome: Outcome
    purpose: Purpose = "fit"
    full: bool = True
    seconds: float | None = None
    peak_bytes: int | None = None
    predicted_bytes: int | None = None
    low: int | None = None
    high: int | None = None
    reason: str = ""

    @property
    def fitted(self) -> bool:
        return self.outcome == "fits"


@dataclass(frozen=True)
class Attempt:
    """One setting that `tune` tried, why, and what came of it.

    The outcome is best, tied, slower, over_budget, wrong, raises, crash, hang, out_of_memory or untested.
    """

    setting: dict[str, Any]
    outcome: str
    seconds: float | None = None
    peak_bytes: int | None = None
    reason: str = ""
    detail: str = ""
