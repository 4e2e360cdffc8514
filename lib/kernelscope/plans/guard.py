"""The guard of a plan, which lets it run only for a call inside its signature, and keeps it true to the model."""

import operator
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from kernelscope.call.call import Call
from kernelscope.call.walk import walk
from kernelscope.errors import describe_exception
from kernelscope.plans.clones import Function
from kernelscope.plans.models import named_in
from kernelscope.plans.plan import Step, build
from kernelscope.plans.signature import Arguments, Signature, first_difference, key_of, roots_of, versions
from kernelscope.plans.surroundings import Surroundings
from kernelscope.plans.writes import Writes

# To build anew may mean to compile, which would not pay while the weights change between all calls.
JUST_WRITTEN = "the weights have changed since the last call, and the plan holds a copy of them"


# So many forms of arguments are admitted again without being described.
MAX_REMEMBERED = 1000


def _are_same(these: Sequence[Any], those: Sequence[Any]) -> bool:
    return len(these) == len(those) and all(map(operator.is_, these, those))


class Guard:
    """It is not for several threads at once. What it builds is."""

    def __init__(self, plan: Sequence[Step], signature: Signature) -> None:
        self.plan, self.signature = plan, signature
        self._names = None if signature.names is None else frozenset(signature.names)
        self._admitted: set[Hashable] = set()
        self._surroundings: Surroundings | None = None
        self._fn: Function | None = None
        self._objection = ""  # to the surroundings as they were last seen
        self._named: dict[str, Any] = {}
        self._writes: Writes | None = None
        self._built: Function | None = None

    def _copied(self) -> list[Tensor]:
        assert self._surroundings
        return [tensor for step in self.plan for tensor in step.copied(self._named, self._surroundings.tensors)]

    def _look(self, call: Call, held: Mapping[str, Any]) -> None:
        self._fn = call.fn
        roots, known = roots_of(call, held), self._surroundings
        has_changed = known.refresh() if known and _are_same([*roots.values()], [*known.roots.values()]) else None
        if has_changed is None:
            self._surroundings = known = Surroundings(roots, self._names, frozenset(self.signature.changing))
            self._built, self._named, self._writes = None, {}, None
        if known and has_changed is not False:
            name = first_difference(known.facts, self.signature.surroundings)
            self._objection = f"{name} is not as it was in the proof" if name else ""
            if self.signature.versions not in (versions(is_compiled=False), versions(is_compiled=True)):
                self._objection = f"the proof is for {self.signature.versions}"
            if self._writes and not self._objection and not _are_same(self._copied(), self._writes.tensors):
                self._built = self._writes = None

    def why_not_here(self, call: Call, held: Mapping[str, Any]) -> str:
        """As far as the surroundings and the weights go."""
        if held or call.fn is not self._fn or not (self._surroundings and self._surroundings.is_untouched()):
            self._look(call, held)
        if self._objection:
            return self._objection
        was_written = bool(self._writes and self._writes.tensors and self._writes.have_happened())
        if was_written or not self._writes:
            self._built, self._named = None, self._named or named_in(walk(call))
            self._writes = Writes(self._copied())
        return JUST_WRITTEN if was_written else ""

    def _give_up(self, error: Exception) -> str:
        """Until the surroundings change."""
        self._objection = f"the plan cannot be set up here: {describe_exception(error)}"
        return self._objection

    def why_not(self, call: Call) -> str:
        """Why the plan may not run for this call, if it may not."""
        try:
            if (key := key_of(call)) in self._admitted:
                return self.why_not_here(call, {})
            if reason := self.signature.why_not(given := Arguments(call)):
                return reason
            if key is not None and len(self._admitted) < MAX_REMEMBERED:
                self._admitted.add(key)
            return self.why_not_here(call, given.held)
        except Exception as error:
            return self._give_up(error)

    def planned(self, call: Call) -> Function | str:
        """The function to call, or why there is none."""
        if reason := self.why_not(call):
            return reason
        if self._built is None:
            try:
                with torch.inference_mode(False), torch.no_grad():
                    self._built = build(self.plan, call.fn, self._named, (*call.args, *call.kwargs.values()))
            except Exception as error:
                return self._give_up(error)
        return self._built
