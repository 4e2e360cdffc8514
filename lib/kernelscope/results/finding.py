"""One cause found by an investigation, and one thing that it left undecided."""

from dataclasses import dataclass, field
from typing import Any, Literal, get_args

Severity = Literal["error", "warning", "note"]
SEVERITIES: tuple[Severity, ...] = get_args(Severity)  # worst first


@dataclass(frozen=True, kw_only=True)
class Finding:
    """A fault with its evidence.

    `key` is the same in every run that meets the same cause. `data` holds the figures. `repro`, where one applies,
    is plain torch that shows the fault, given `fn`, `args` and `kwargs`.
    """

    kind: str
    severity: Severity
    key: str
    summary: str
    advice: str
    data: dict[str, Any] = field(default_factory=dict)
    repro: str | None = None

    def __str__(self) -> str:
        return f"{self.severity} [{self.kind}] {self.summary}"


@dataclass(frozen=True)
class Untested:
    """Something skipped or left undecided. It never counts as a pass."""

    what: str
    reason: str

    def __str__(self) -> str:
        return f"{self.what}: {self.reason}"
