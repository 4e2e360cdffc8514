"""The check of sequence models: causality, caches, packed documents, and state between calls."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from kernelscope.call import transformers
from kernelscope.call.call import Call, signature
from kernelscope.call.subject import Subject
from kernelscope.checks.sequence import findings, plan, positions, signs
from kernelscope.checks.sequence.causes import cause_of, writer_of
from kernelscope.checks.sequence.positions import Dependence, Profile
from kernelscope.checks.sequence.variants import Decode, Decoded, Reading, Way, with_decode
from kernelscope.engine.cause import Cause
from kernelscope.engine.checking import CACHE, Checking
from kernelscope.engine.dimensions import sequence as sequences
from kernelscope.engine.examination import Examination
from kernelscope.engine.judge import slight
from kernelscope.engine.references import Reference
from kernelscope.engine.scripts.shrinking import Script
from kernelscope.engine.search import Group, Tried
from kernelscope.engine.trail import WATCHED_RUNS
from kernelscope.engine.variant import Ref
from kernelscope.engine.verdict import OF_VALUES, Verdict, not_judged
from kernelscope.errors import UsageError
from kernelscope.results.ledger import Fault, Reason, When

FLOAT32_EPS = torch.finfo(torch.float32).eps

# A model that sees further ahead than this, or half as far as it sees back, is taken to do so on purpose.
FEW_AHEAD = 8

# A longer window is not passed, since attention's memory grows with its square.
MAX_WINDOW, MAX_WINDOW_OF_LARGE = 1024, 256

# Buffers and tables are often made anew beyond some power of two. The call before this one is at least so long.
LONGER = 70

NO_SEQUENCE = "no output has an item for each position of a sequence. Check the part of the model that has."
TOO_SHORT = "the example has one position. Give a longer one."
AN_ENCODER = "it sees later tokens, as an encoder does. If it should not, pass causal=True."
NO_DECODE = "pass decode, a function from (piece, state) to (output, state)."
LEAKS = "a model that sees later tokens cannot be decoded."
RANDOM = "it draws random numbers in eval mode, so another length gets different ones."
SHORTER = "it has fewer items than there are tokens, so it may look ahead by that difference unseen."


class SequenceCheck(Checking[Reading]):
    """Hold a sequence model to causality, its cache to the full pass, and packed documents to themselves alone.

    Earlier outputs must not change with later tokens. That is an error with `causal=True`, with `decode`, or if the
    model says that it is causal. One that sees the past and a few tokens ahead gets a warning, and an encoder nothing.

    `decode(piece, state)` returns `(output, state)`, and starts from a state of None. A transformers model needs none.
    The same input must also give the same answer after a longer one. All is run in eval mode, without gradients.

    `data["why"]` is `sees the future`, `cache`, `documents mixed` or `state kept`, and `data["position"]` the first
    that differs. `details["sequence"]` says which dimension was taken for the sequence, and `details["can_be_packed"]`
    whether restarting the positions would keep documents apart.

    >>> import torch, kernelscope as ks
    >>> result = ks.check_sequence(lambda x: x.cumsum(1) - x.mean(1, True), (torch.randn(2, 6, 4),), causal=True)
    >>> result.findings[0].data["why"], result.findings[0].data["op"]
    ('sees the future', 'mean')
    """

    name, title, noun = "sequence", "sequences", "reading"
    is_silent_if_unused = True
    usual_runs = 200

    def __init__(self, examination: Examination, causal: bool | None = None, has_decode: bool = False) -> None:
        super().__init__(examination)
        self.causal, self.has_decode = causal, has_decode
        self.is_declared = has_decode or signs.declares_causal(self.subject) if causal is None else causal
        self.decoder = transformers.decoder_in(self.subject.reached)
        self.can_cut = False
        self.dependence = Dependence({})
        self.profiles: dict[Reading, Profile] = {}
        self.notes: list[Fault] = []

    @staticmethod
    def with_options(
        call: Call, *, causal: bool | None = None, decode: Decode | None = None
    ) -> tuple[Call, dict[str, Any]]:
        if not isinstance(causal, bool | None):
            raise UsageError(f"causal must be True, False or None, not a {type(causal).__name__}.")
        if decode is None:
            return call, {"causal": causal}
        if not callable(decode):
            raise UsageError(f"decode must be a function of (piece, state), not a {type(decode).__name__}.")
        try:
            if known := signature(decode):
                known.bind(None, None)
        except TypeError:
            raise UsageError(f"decode must take (piece, state), and it takes {known}.") from None
        return Call(with_decode(call.fn, decode), call.args, call.kwargs), {"causal": causal, "has_decode": True}

    @staticmethod
    def why_not(subject: Subject) -> str:
        if subject.behavior.accumulates:
            return "a training step has no answer for one position. Give the model's own call instead."
        return "" if sequences.tokens_in(subject) else "no argument is a tensor that can hold a sequence."

    @staticmethod
    def is_in_use(subject: Subject) -> bool | None:
        return None if signs.seems_causal(subject) else False

    def verdict(self, variant: Reading) -> Verdict:
        verdict, is_decoded = self.judge.verdict(variant), isinstance(variant, Decoded)
        is_made_up = variant.span[1] > variant.sequence.length and variant.way is Way.LONG
        if (verdict.why == Reason.REFERENCE_FAILS and is_made_up) or "NoCache" in verdict.classes:
            return not_judged(Reason.NOT_AN_INPUT, verdict.detail)
        # A decoder may rightly refuse all but single tokens, and transformers' models take only some kinds of cache.
        if verdict.status == "raises" and not (self.has_decode and variant.way is Way.STEPS):
            may_refuse = is_decoded or variant.way is Way.CAUSAL
            return not_judged(Reason.UNSUPPORTED, f"it raises {verdict.detail}") if may_refuse else verdict
        if verdict.status not in OF_VALUES:
            return verdict
        if self.subject.behavior.draws and not variant.evaluated and (is_decoded or variant.against):
            return not_judged(Reason.RANDOM, RANDOM)
        return replace(verdict, status="wrong", why=findings.why(variant))

    def is_common(self, variant: Reading) -> bool:
        """Each of the others is a way that the model may not offer. It is essential unless it is refused."""
        refused = (each.variant for each in self.search.tried if each.verdict.why == Reason.UNSUPPORTED)
        if variant in refused:
            return variant.way in (Way.STEPS, Way.GENERATE) and not self._has_judged(Way.STEPS, Way.GENERATE)
        return True

    def _has_judged(self, *ways: Way) -> bool:
        return any(each.variant.way in ways and each.verdict.status in ("ok", "wrong") for each in self.search.tried)

    def may_share_a_cause(self, group: Group[Reading], tried: Tried[Reading]) -> bool:
        return group.smallest.variant.way in (tried.variant.way, Way.STEPS)

    def causes(self, tried: Tried[Reading]) -> list[Cause]:
        if tried.verdict.status not in OF_VALUES:
            return super().causes(tried)
        variant, first = tried.variant, tried.verdict.differences[0]
        along = self.runner.run(partial(positions.along, self.subject, variant, first.ref), runs=self._runs(variant))
        profile = self.profiles[variant] = along.value or {}
        position = positions.first_off(profile) or 0
        probe = partial(cause_of, self.subject, variant, position, profile.get(position, first.share), self.can_cut)
        cause = self.runner.run(probe, runs=WATCHED_RUNS * self._runs(variant), confirm=False).value
        return [cause] if cause else []

    @staticmethod
    def _runs(variant: Reading) -> int:
        return 2 + len(variant.pieces) if isinstance(variant, Decoded) else 4

    def why_not_observed(self, ref: Ref, main: Reference[Reading]) -> tuple[Reason, str] | None:
        return (Reason.NOT_AN_INPUT, CACHE) if ref.kind != "output" or main.seen.is_in_a_cache(ref) else None

    def _widened(self, whole: Reading) -> Reading:
        """Rounding in 16 bits would hide a small leak, so a call that runs in float32 too is judged there first."""
        widened = replace(whole, is_widened=True)
        is_narrow = any(each.values.dtype in (torch.float16, torch.bfloat16) for each in self.subject.operands.values())
        return widened if is_narrow and not self.dimensions.run(widened).error else whole

    def _depends(self, whole: Reading) -> Dependence:
        tokens = plan.tokens_to_change(self.subject, whole.span[1])
        probe = partial(positions.dependence, self.subject, self._widened(whole), tokens)
        return (whole.sequence.outputs and self.runner.run(probe, runs=len(tokens) + 1).value) or Dependence({})

    def _find(self) -> Reading | None:
        """Along a batch nothing depends on anything, so it would pass for causal. The sequence is where tokens mix."""
        found: list[tuple[Reading, bool, Dependence]] = []
        for tokens, can_cut in sequences.candidates(self.dimensions):
            if found and not can_cut:
                continue
            whole, (path, dim) = plan.reading(tokens), tokens.sequence.axes[0]
            seen = self._depends(whole)
            values = self.subject.operands[path].values
            may_be_features = values.is_floating_point() and dim == values.ndim - 1 and any(cut for _, cut, _ in found)
            mixes = seen.back > seen.ahead if may_be_features else bool(seen.back or seen.ahead)
            found.insert(0 if can_cut and mixes else len(found), (whole, can_cut, seen))
            if self.decoder or (can_cut and mixes):
                break
        if not found:
            return None
        whole, self.can_cut, self.dependence = found[0]
        return whole

    def _causality(self, whole: Reading) -> None:
        seen, is_wanted = self.dependence, self.causal is True or self.has_decode
        if whole.span[1] < 2 or not seen.moved:
            reason = Reason.UNSUPPORTED if self.is_declared else Reason.DOES_NOT_APPLY
            detail = TOO_SHORT if whole.span[1] < 2 else NO_SEQUENCE
            self.ledger.not_judged("causality", reason, detail, essential=is_wanted)
            return
        is_nearly_causal = seen.ahead <= FEW_AHEAD and seen.back > 2 * seen.ahead
        if seen.ahead and not (self.is_declared or is_nearly_causal or self._has_only_causal_attention()):
            self.ledger.not_judged("causality", Reason.DOES_NOT_APPLY, AN_ENCODER)
            return
        variants = list(plan.causal(widened := self._widened(whole), seen.first_leaked, self.can_cut))
        in_its_dtype = [replace(each, is_widened=False) for each in variants[:1] if widened.is_widened]
        self.search.run(variants + [replace(each, label=f"{each.label}, in 16 bits") for each in in_its_dtype])
        for output in whole.sequence.outputs:
            if whole.span[1] // output.step > output.shape[output.dims[0]]:
                self.ledger.not_judged(f"the alignment of {output.path}", Reason.UNSUPPORTED, SHORTER)

    def _has_only_causal_attention(self) -> bool:
        """With a second input it may be an encoder-decoder, whose first is rightly seen whole."""
        contents = [each for each in self.subject.arguments if each.values.ndim > 1 and not sequences.marks(each)]
        return not self.decoder and len(contents) == 1 and signs.seems_causal(self.subject)

    def _plan_decoding(self, whole: Reading) -> Iterator[Reading]:
        subject, sequence = self.subject, whole.sequence
        name, model = ("", None) if self.has_decode or not self.decoder else self.decoder
        base = plan.reading(replace(self._widened(whole), is_unpadded=True), Decoded)
        assert isinstance(base, Decoded)
        base = replace(base, model=name, sequence=replace(sequence, outputs=()) if model else sequence)
        is_of_ids = not subject.operands[sequence.axes[0].path].values.is_floating_point()
        generates = model is not None and transformers.can_generate(model) and is_of_ids
        pads = generates and transformers.takes_padding(model)
        length = max(sequence.length // base.sequence.step, plan.MIN_DECODED if model else 1)
        variants = list(plan.decoded(subject, base, length, generates=generates, pads=pads))
        yield from variants
        if base.is_widened:
            yield replace(variants[0], is_widened=False, label=f"{variants[0].label}, in 16 bits")
        windows = signs.windows(subject) or ({} if model or subject.is_large else {max(LONGER, 2 * length): ""})
        for window, setting in windows.items() if model or (self.can_cut and not sequence.has_a_square) else ():
            if window <= max(length, MAX_WINDOW_OF_LARGE if subject.is_large else MAX_WINDOW):
                yield from plan.beyond(subject, base, window, setting, generates=generates)
            else:
                detail = f"it takes over {window:,} tokens. Give an example as long, or lower {setting}."
                self.ledger.not_judged(f"lengths beyond {setting}", Reason.CUT_DOWN, detail)

    def _decoding(self, whole: Reading) -> None:
        leaks = any(group.smallest.variant.changed[0] for group in self.search.groups)
        if self.has_decode and not whole.sequence.outputs:
            self.leave_out("decode", Reason.UNSUPPORTED, NO_SEQUENCE)
        elif leaks and (self.has_decode or self.decoder):
            self.ledger.not_judged("decoding", Reason.DOES_NOT_APPLY, LEAKS)
        elif self.has_decode or (self.decoder and (whole.sequence.outputs or self.is_declared)):
            self.search.run(list(dict.fromkeys(self._plan_decoding(whole))))
        elif self.examination.by_name and not self.dependence.ahead:
            self.ledger.not_judged("decoding", Reason.DOES_NOT_APPLY, NO_DECODE)

    def _packing(self, whole: Reading) -> None:
        sequence, known = whole.sequence, signature(self.subject.call.fn)
        if variants := list(plan.packed(self.subject, self._widened(whole))):
            if sequence.outputs and self.can_cut:
                self.search.run(variants)
            elif not ("segment" in sequence.documents and self.dependence.ahead):
                self.leave_out("packed documents", Reason.UNSUPPORTED, NO_SEQUENCE)
            return
        names = [name for name in (known.parameters if known else ()) if sequences.POSITIONS_NAME.search(name)]
        name = next((name for name in names if not transformers.side_of(name) and "emb" not in name), None)
        length, middle = sequence.length, sequence.length // 2
        if name and self.examination.by_name and sequence.outputs and self.can_cut and sequence.axes[0].dim == 1:
            arguments = transformers.FOR_PACKING if self.decoder else ()
            variant = replace(self._widened(whole), restarts=(name, middle), arguments=arguments, is_unpadded=True)
            variant = replace(
                variant, against=(middle, length), kept=(middle, length), sequence=replace(sequence, real=())
            )
            self.judge.screen(variant)
            if (error := self.judge.output_errors.get(variant)) is not None:
                eps = FLOAT32_EPS if variant.is_widened else self.subject.behavior.eps
                self.details["can_be_packed"] = is_apart = error < slight(eps) / 10
                self.notes.append(findings.of_packing(self.examination.name, variant, is_apart))

    def _state(self, whole: Reading) -> None:
        subject, length = self.subject, whole.span[1]
        if signs.is_given_state(subject):
            return
        for operand in signs.written_arguments(subject)[:1] if not whole.evaluated else ():
            place = self.runner.run(partial(writer_of, subject, operand.path), runs=WATCHED_RUNS).value
            self.notes.append(findings.of_overwriting(self.examination.name, operand, place))
        sizes = [*[max(LONGER, 2 * length)] * (not subject.is_large), 2 * length, length + 1] if self.can_cut else []
        longer = (replace(whole, span=(0, size), is_unpadded=True) for size in sizes)
        size = next((each.span[1] for each in longer if not self.dimensions.run(each).error), length)
        self.search.run([replace(whole, way=Way.STATE, after=size, label=f"after a call on {size} other tokens")])

    def explore(self) -> None:
        whole = self._find()
        if not whole or not (self.examination.by_name or whole.sequence.outputs or self.is_declared):
            self.leave_out(self.title, Reason.DOES_NOT_APPLY, NO_SEQUENCE)
            return
        path, dim = whole.sequence.axes[0]
        self.details |= {"sequence": f"dim {dim} of {self.subject.operands[path].name}", "can_be_packed": None}
        if self.main_reference(whole):
            if self.causal is not False:
                self._causality(whole)
            self._packing(whole)
            self._decoding(whole)
            self._state(whole)

    def remedies(self, group: Group[Reading]) -> Iterator[tuple[str, Reading]]:
        return findings.remedies(self.subject, group.smallest.variant)

    def repro(self, variant: Reading) -> str | None:
        """A repro is not given `decode`."""
        return None if isinstance(variant, Decoded) and not variant.model else super().repro(variant)

    def _fault(self, group: Group[Reading]) -> Fault:
        variant, why = group.smallest.variant, findings.why(group.smallest.variant)
        when = When.AS_GIVEN if why in (findings.LEAK, findings.PACKING) else When.ORDINARY
        when = When.DOUBTFUL if why == findings.LEAK and not self.is_declared else when
        position, summary = positions.first_off(self.profiles.get(variant, {})), ""
        if group.smallest.verdict.status in OF_VALUES:
            summary = findings.summary(self.subject, group.smallest, position, is_doubtful=when is When.DOUBTFUL)
        return self.fault(
            group,
            when,
            summary=summary,
            advice=self.remedy(group) or findings.ADVICE[why],
            script=Script(why_not="it takes the whole model to show it"),
            why=why,
            position=position,
            ways=list(dict.fromkeys(str(each.variant.way) for each in group.showing)),
            **{name: getattr(variant, name, None) for name in ("span", "kept", "pieces", "cache", "padding", "after")},
        )

    def faults(self) -> list[Fault]:
        return [*map(self._fault, self.search.groups), *self.notes]

    def row(self, tried: Tried[Reading]) -> dict[str, Any]:
        return super().row(tried) | {"way": str(tried.variant.way)}

    def rows(self) -> list[dict[str, Any]]:
        self.details["dependence"] = [
            [token, *pair] for token, each in self.dependence.moved.items() for pair in each.items()
        ]
        shown = (group.smallest.variant for group in self.search.groups)
        self.details["errors"] = {each.name: [*map(list, self.profiles.get(each, {}).items())] for each in shown}
        return super().rows()
