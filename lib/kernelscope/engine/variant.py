"""One other way of running a call, as data."""

import textwrap
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, Self, TypeVar

from torch import Tensor

from kernelscope.call.call import Call
from kernelscope.call.subject import Subject
from kernelscope.engine.placement import Geometry

if TYPE_CHECKING:
    from kernelscope.engine.judge import Judge
    from kernelscope.engine.observation import Observation
    from kernelscope.engine.verdict import Verdict

Kind = Literal[
    "output",
    "tensor",  # an operand: before the call if it is placed, and after it if it is observed
    "stored",  # a new tensor that the call keeps somewhere
    "accumulated",  # an operand's `.grad`, from a backward pass that the call runs itself
    "gradient",  # an operand's gradient, from a backward pass of ours
    "incoming",  # the gradient that ours feeds into an output
]


class Ref(NamedTuple):
    """One tensor of a run. `path` is that of an operand or of an output."""

    kind: Kind
    path: str
    stored_name: str = ""

    @property
    def is_gradient(self) -> bool:
        return self.kind in ("accumulated", "gradient")

    def name(self, subject: Subject) -> str:
        """In the user's own words."""
        if self.kind == "incoming":
            return f"the gradient into {self.path}"
        if self.kind in ("output", "stored"):
            return self.stored_name or self.path
        name = subject.operands[self.path].name
        return f"{name}.grad" if self.is_gradient else name

    def label(self, subject: Subject) -> str:
        """As the columns `where` and `tensors` of a table have it."""
        if self.kind in ("incoming", "output", "stored"):
            return self.name(subject)
        label = subject.operands[self.path].label
        return {"accumulated": f"{label}.grad", "gradient": f"the gradient of {label}"}.get(self.kind, label)


@dataclass(frozen=True)
class Plain:
    """A way of running as a script writes it, for a function `f` of its `inputs()`."""

    fn: str = "f"
    inputs: str = "inputs()"
    before: str = ""  # statements
    within: str = ""  # a context manager

    def around(self, statement: str) -> str:
        """The statement, with this run in the place of the word RUN."""
        code = statement.replace("RUN", f"run({self.fn}, {self.inputs})")
        code = f"with {self.within}:\n{textwrap.indent(code, '    ')}" if self.within else code
        return f"{self.before}\n{code}".strip()


@dataclass(frozen=True)
class Variant:
    """By itself this is the call as it was given. A subclass overrides what it does another way."""

    # A difference within this share of a value passes at once. With 0, only a few units in the last place do.
    tolerance: ClassVar[float] = 0
    is_strict: ClassVar[bool] = False  # a difference beyond that is wrong, whatever might explain it
    observes_sharing: ClassVar[bool] = False  # which outputs share memory with which inputs must agree too

    def prepare(self, subject: Subject) -> None:
        """What the process needs before the run, such as the calls that come before this one."""

    def values(self, ref: Ref, values: Tensor) -> Tensor:
        """What an operand or an incoming gradient holds."""
        return values

    def place(self, ref: Ref, shape: Sequence[int]) -> Geometry | None:
        """How it lies in memory. None leaves it as it is."""
        return None

    def run(self, subject: Subject, call: Call) -> Callable[[], Any]:
        """The call to make. Whatever this does before it returns is not timed, and is undone after the run."""
        return call

    def settings(self) -> AbstractContextManager[Any]:
        """Entered around the whole run, with its backward pass."""
        return nullcontext()

    def guards_new_memory(self, subject: Subject) -> bool:
        """Whether the tensors that the call allocates get guard bands too."""
        return False

    def observes(self, ref: Ref) -> bool:
        """Whether that value must agree at all."""
        return True

    def comparable(self, ref: Ref, value: Tensor) -> Tensor:
        """What must agree about a value that was observed."""
        return value

    def translated(self, seen: "Observation") -> "Observation":
        """What was observed, under the names that its reference's values have."""
        return seen

    def reference(self) -> Self:
        """The way of running that must give the same answer."""
        return type(self)()

    def plain(self) -> Plain | None:
        """The same way of running in plain torch. Without it, a fault gets no script."""
        return None

    def facts(self) -> Any:
        """What the run that has just ended has shown besides its values."""
        return None

    def closer_look(self, judge: "Judge[Any]", errors: dict[Ref, float]) -> "Verdict | None":
        """For a variant that rightly differs from its reference by more than rounding, the verdict on these errors."""
        return None

    def pairs(self) -> Iterator["Pair"]:
        """The runs in which to look for the cause of a difference, the likeliest first."""
        yield Pair(self, self.reference())

    @property
    def differentiates(self) -> bool:
        """Whether a backward pass of ours follows, if the call has one."""
        return True

    @property
    def repeats(self) -> int:
        """If its reference is the same way of running, how many runs must equal that bit for bit."""
        return 0

    @property
    def name(self) -> str:
        """Variants of one name differ only in which tensors they vary."""
        return "as given"

    @property
    def varied(self) -> tuple[Ref, ...]:
        return ()

    @property
    def repeats_indices(self) -> bool:
        """Whether it makes the user's indices collide, so that a scatter has no one answer."""
        return False

    @property
    def is_compiled(self) -> bool:
        return False

    def only(self, refs: Collection[Ref]) -> Self:
        """The same, with the other tensors as in the reference."""
        return self

    def simpler(self) -> Iterator[Self]:
        middle = len(self.varied) // 2
        if middle:
            yield self.only(self.varied[:middle])
            yield self.only(self.varied[middle:])


@dataclass(frozen=True)
class Pair:
    """Two runs that should make the same tensors, op by op. They may be of two callables."""

    ours: Variant
    theirs: Variant

    def aligned(self, own: Tensor, other: Tensor) -> tuple[Tensor, Tensor]:
        """The parts of two such tensors that should be equal."""
        return own, other


V = TypeVar("V", bound=Variant)
