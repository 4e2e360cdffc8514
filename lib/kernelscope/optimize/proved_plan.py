"""A plan with all that was proved of it, and what a result keeps of that."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple

from kernelscope.call.call import Call, name_of
from kernelscope.call.subject import Subject
from kernelscope.call.texts import TEXTS
from kernelscope.call.walk import walk
from kernelscope.engine.dimensions.resizing import Axes, Axis
from kernelscope.engine.findings import sentence
from kernelscope.engine.verdict import Verdict
from kernelscope.plans.code import code_of
from kernelscope.plans.models import architecture_of, models_in, named_in
from kernelscope.plans.plan import KINDS, Step, elements_at_once
from kernelscope.plans.signature import Arguments, Range, Reads, Signature
from kernelscope.plans.steps import only_at_shapes
from kernelscope.profile.changed_call import Changed
from kernelscope.results.finding import Finding, Untested
from kernelscope.results.values import Named, encode

UNCHECKED = (
    "This code checks only the shapes. The other arguments, the dtypes and layouts, the grad mode, and the model's "
    "layers, hooks and modes must be as they were in the proof. ks.apply checks all of these."
)


class PlanWithExample(dict[str, Any]):
    """A plan as it is saved. Until then it holds the arguments that it was made for, which an export needs."""

    example: tuple[Sequence[Any], Mapping[str, Any]] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class SizeFailure(NamedTuple):
    """At another size than the example's."""

    text: str
    verdict: Verdict


@dataclass
class Proof:
    """It starts with the example alone. `graphs` are the digests of the compiled code that was judged."""

    subject: Subject
    changed: Changed
    graphs: list[str]
    reads: Reads
    ranges: dict[Axes, Range] = field(default_factory=dict)
    failures: list[SizeFailure] = field(default_factory=list)
    is_cut_short: bool = True

    @property
    def steps(self) -> list[Step]:
        """Each that compiles is held to the graphs that were judged."""
        return [
            Step(KINDS[step.kind], **step.settings | {"graphs": self.graphs}) if step.is_compiled else step
            for step in self.changed.plan
        ]

    @property
    def wrong_answer(self) -> SizeFailure | None:
        return next((failure for failure in self.failures if failure.verdict.status != "raises"), None)

    @property
    def untested(self) -> list[Untested]:
        reason = "the time ran out, so the plan does not run at all of them. Raise max_seconds."
        return [Untested("the plan at other sizes", reason)] if self.is_cut_short and self.changed.plan else []

    def findings(self, name: str) -> list[Finding]:
        if not self.failures:
            return []
        finding = Finding(
            kind="only_at_this_size",
            severity="warning" if self.wrong_answer else "note",
            key=f"only_at_this_size:{name}",
            summary=sentence((self.wrong_answer or self.failures[0]).text),
            advice="Do not make this change for every size. ks.apply and result.code keep to the sizes that passed.",
        )
        return [finding]

    def signature(self, call: Call) -> Signature:
        """`call` is the subject's, or the same on a larger input."""
        signature = Signature.of(call, self.reads, is_compiled=self.changed.is_compiled)
        tensors, sizes = Arguments(self.subject.call).tensors, dict[str, Range]()
        for axes, (low, high) in self.ranges.items():
            places: Sequence[tuple[str, int]] = axes
            if tensors:
                holders = [(self.subject.operands[path].holder, dim) for path, dim in axes]
                places = [(path, dim) for holder, dim in holders for path in tensors if tensors[path] is holder]
            if len({path for path, _ in places}) >= len({path for path, _ in axes}):
                sizes[name := f"size {len(sizes) + 1}"] = low, high
                for path, dim in places:
                    signature.shapes[path][dim] = name
        has_other_texts = (Axis(TEXTS, 1),) in self.ranges
        return replace(signature, sizes=sizes, texts="" if has_other_texts else signature.texts)

    def details(
        self, call: Call, notes: Sequence[str] = (), *, defaults: Mapping[str, Any] = {}, budget: int | None = None
    ) -> dict[str, Any]:
        """docs/format.md describes them. `defaults` are the values that stood in for required keywords."""
        plan = self.steps
        signature, own = self.signature(call) if plan else None, named_in(walk(Call(call.fn, (), {})))
        saved = {
            "steps": [step.saved() for step in plan],
            "function": name_of(call.fn),
            "models": {name: architecture_of(model) for name, model in models_in(own).items()},
            "signature": signature and asdict(signature) | {"sizes": {k: [*v] for k, v in signature.sizes.items()}},
            "defaults": {name: encode(value) for name, value in defaults.items()},
            "budget_bytes": budget,
            "elements": elements_at_once(plan, call.tensors()),
        }
        saved = PlanWithExample(saved)
        saved.example = None if budget else (call.args, call.kwargs)  # with a budget they may be huge
        if not signature:
            return {"plan": saved, "code": "", "conditions": ""}
        conditions, guard = signature.sentence(call), _shapes_guard(signature, call, has_default=not defaults)
        code = code_of([*plan, guard], call, [conditions, UNCHECKED, *notes])
        return {"plan": saved, "code": code, "conditions": conditions}


def proved_shapes(signature: Signature, call: Call) -> list[tuple[int | str, ...]]:
    """Of each tensor among the arguments, with the keywords in the order of their names."""
    proved = {id(tensor): signature.shapes[path] for path, tensor in Arguments(call).tensors.items()}
    tensors = Call(call.fn, call.args, dict(sorted(call.kwargs.items()))).tensors()
    return [tuple(proved.get(id(tensor)) or tensor.shape) for tensor in tensors]


def _shapes_guard(signature: Signature, call: Call, *, has_default: bool) -> Step:
    shapes = proved_shapes(signature, call)
    return Step(only_at_shapes, shapes=shapes, otherwise=Named("") if has_default else None, sizes=signature.sizes)
