"""The user's kernel, and how to give it another grain."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from kernelscope.call.call import Call, name_of
from kernelscope.call.cases import Case, as_case
from kernelscope.call.keywords import defaults_of, keywords_of, parse_keyword, position_in
from kernelscope.errors import UsageError, unknown_name
from kernelscope.profile.changed_call import Change, keyword_change, threads_change


@dataclass(frozen=True)
class Kernel:
    """A case, and the argument of its callable that is the grain. `own` is the number that it has now, if any."""

    case: Case
    argument: str
    own: int | None
    position: int | None  # among the positional arguments, if the case gives it there

    def label(self, grain: int) -> str:
        return f"{grain:,} (yours)" if grain == self.own else f"{grain:,}"

    def setting(self, grain: int | None, threads: int) -> tuple[Change, ...]:
        """None leaves the grain as it is given."""
        keywords = [] if grain is None else [keyword_change(self.argument, grain, self.position)]
        return *keywords, threads_change(threads)


def as_kernel(case: Case | Callable[..., Any] | str, argument: object) -> Kernel:
    """It builds the case, and does not run the kernel."""
    name, made = parse_keyword(argument, "grain"), as_case(case)
    call = made.check()
    assert isinstance(call, Call)
    position, defaults, listed = position_in(call, name), defaults_of(call.fn), keywords_of(call.fn)
    # A function that takes any keyword would swallow a misspelt one.
    known = [*call.kwargs, *defaults] if listed is None else listed
    if position is None and name not in known:
        raise unknown_name(f"argument of {name_of(call.fn)}:", name, known)
    given = defaults | call.kwargs if position is None else {name: call.args[position]}
    if name not in given:
        raise UsageError(
            f"The case {made.name} gives no {name}. Give the one that you use now, as in "
            f"`return fn, args, {{{name!r}: 64}}`: the others are checked against it."
        )
    own = given[name]
    if own is not None and type(own) is not int:
        raise UsageError(f"A grain is a whole number, but {name} of {name_of(call.fn)} is a {type(own).__name__}.")
    return Kernel(made, name, own if own and own > 0 else None, position)
