"""One cause found by an investigation, and one thing that it left undecided."""

from dataclasses import dataclass, field
from typing import Any, Literal, get_args

Severity = Literal["error", "warning", "note"]
SEVERITIES: tuple[Severity, ...] = get_args(Severity)  # worst first


@dataclass(frozen=True, kw_only=True)
class Finding:
    """A fault with its evidence.

    `key` is the same in every run and release that meets this kind of fault in this subject. `cause` is finer: the
    check, the kind, the op and the module. Where nothing finer is known it is the key. `data` holds the figures.
    `repro`, where one applies, is code that shows the fault on your own call, given `fn`, `args` and `kwargs`.
    `script` is a whole program that has been seen to end in an AssertionError or the crash. Where a fault has none,
    `data["no_script"]` says why.

    A repro raises an AssertionError while the fault is there, and a KernelscopeError if it cannot tell, as on arguments
    of other shapes. It needs the release that wrote it. A fault that no variant shows has none.
    """

    kind: str
    severity: Severity
    key: str
    summary: str
    advice: str
    data: dict[str, Any] = field(default_factory=dict)
    repro: str | None = None
    cause: str = ""
    script: str | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "cause", self.cause or self.key)

    @property
    def is_lesson(self) -> bool:
        """Whether it is an old bug that a notebook has re-created on purpose. It makes no result fail."""
        return bool(self.data.get("lesson"))

    @property
    def is_story(self) -> bool:
        """Whether it is about one of a notebook's stories, and not about the reader's function."""
        return self.is_lesson or bool(self.data.get("story"))

    @property
    def label(self) -> str:
        return "lesson" if self.is_lesson else self.severity

    def __str__(self) -> str:
        return f"{self.label} [{self.kind}] {'In a story: ' if self.data.get('story') else ''}{self.summary}"


@dataclass(frozen=True)
class Untested:
    """Something skipped or left undecided. It never counts as a pass, and if it is `essential` there is no pass.

    A check gives its reason as a `code` too, and where time ran out the `seconds` that it needs.
    """

    what: str
    reason: str
    essential: bool = False
    code: str = ""
    seconds: float = 0

    def __str__(self) -> str:
        return f"{self.what}: {self.reason}"
