"""The check of sequence models: causality, caches, packed documents, and state between calls."""

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial
from itertools import islice
from typing import Any

from kernelscope.call import transformers
from kernelscope.call.call import Call, Decode, signature, takes_piece_and_state
from kernelscope.call.subject import Subject
from kernelscope.checks.sequence import findings, locating, plan, positions, signs
from kernelscope.checks.sequence.causes import cause_of, writer_of
from kernelscope.checks.sequence.positions import Profile
from kernelscope.checks.sequence.variants import (
    BadDecode,
    Decoded,
    GivesOnlyTheLast,
    Packing,
    Reading,
    Way,
)
from kernelscope.engine.cause import Cause
from kernelscope.engine.checking import Checking
from kernelscope.engine.dimensions import sequence as sequences
from kernelscope.engine.entries import CACHE
from kernelscope.engine.examination import Examination
from kernelscope.engine.references import Reference
from kernelscope.engine.scripts.shrinking import Script
from kernelscope.engine.search import Group, Tried
from kernelscope.engine.trail import WATCHED_RUNS
from kernelscope.engine.variant import Ref
from kernelscope.engine.verdict import OF_VALUES, Verdict, not_judged
from kernelscope.errors import UsageError
from kernelscope.results.finding import Finding
from kernelscope.results.ledger import Fault, Reason, When
from kernelscope.results.result import Result

# A model that sees further ahead than this is taken to do so on purpose.
FEW_AHEAD = 8

# A longer window is not passed, since attention's memory grows with its square.
MAX_WINDOW, MAX_WINDOW_OF_LARGE = 1024, 256

NO_SEQUENCE = "no output has an item for each position of a sequence. Check the part of the model that has."
TOO_SHORT = "the example has one position. Give a longer one."
AN_ENCODER = "it sees later tokens, as an encoder does. If it should not, pass causal=True."
NEVER_MEET = "it has attention, but no output depends on another position. Is the attention along another dimension?"
LABELS = "it seems to score each next token, which it then rightly sees. Check the model that gives the logits."
NO_MASK = "decode is given only the tokens. To try your padding, let it read the call's mask from its closure."
NO_DECODE = "pass decode, a function from (piece, state) to (output, state)."
LEAKS = "a model that sees later tokens cannot be decoded."
ONE_LENGTH = "the call takes only one length, so no document can be run alone."
SEGMENTS = "the answer changes with the numbers themselves, so they are taken for kinds of token and not documents."
RANDOM = "it draws random numbers in eval mode, so another length gets different ones."
SHORTER = "it has fewer items than there are tokens, so it may look ahead by that difference unseen."

POSITION = re.compile(r"from position [\d,]+")


class SequenceCheck(Checking[Reading]):
    """Hold a sequence model to causality, its cache to the full pass, and packed documents to themselves alone.

    Earlier outputs must not change with later tokens. That is an error with `causal=True`, with `decode`, or if the
    model says that it is causal. One that sees the past and a few tokens ahead gets a warning, and an encoder nothing.

    `decode(piece, state)` returns `(output, state)`, and starts from a state of None. A transformers model needs none.
    The same input must also give the same answer after a longer one. All is run without gradients, and in eval mode. A
    model in training mode is held to causality in that mode too.

    `data["why"]` is `sees the future`, `cache`, `documents mixed` or `state kept`, and `data["position"]` the first
    that differs. `details["sequence"]` says which dimension was taken for the sequence, and `details["can_be_packed"]`
    whether restarting the positions would keep documents apart.

    >>> import torch, kernelscope as ks
    >>> result = ks.check_sequence(lambda x: x.cumsum(1) - x.mean(1, True), (torch.randn(2, 6, 4),), causal=True)
    >>> result.findings[0].data["why"], result.findings[0].data["op"]
    ('sees the future', 'mean')
    """

    name, title, noun = "sequence", "sequences", "variant"
    is_silent_if_unused = True
    usual_runs = 200

    def __init__(self, examination: Examination, causal: bool | None = None) -> None:
        super().__init__(examination)
        self.with_options(self.subject.call)  # which refuses a case's decode if it is of the wrong form
        self.causal, self.has_decode = causal, self.subject.call.decode is not None
        self.is_declared = self.has_decode or signs.declares_causal(self.subject) if causal is None else causal
        self.decoder = transformers.decoder_in(self.subject.reached)
        self.profiles: dict[Reading, Profile] = {}
        self.notes: list[Fault] = []

    @staticmethod
    def with_options(
        call: Call, *, causal: bool | None = None, decode: Decode | None = None
    ) -> tuple[Call, dict[str, Any]]:
        if not isinstance(causal, bool | None):
            raise UsageError(f"causal must be True, False or None, not a {type(causal).__name__}.")
        if (decode := call.decode if decode is None else decode) is None:
            return call, {"causal": causal}
        if not callable(decode):
            raise UsageError(f"decode must be a function of (piece, state), not a {type(decode).__name__}.")
        if not takes_piece_and_state(decode):
            raise UsageError(f"decode must take (piece, state), and it takes {signature(decode)}.")
        return replace(call, decode=decode), {"causal": causal}

    @staticmethod
    def why_not(subject: Subject) -> str:
        if subject.behavior.accumulates:
            return "a training step has no answer for one position. Give the model's own call instead."
        return "" if sequences.tokens_in(subject) else "no argument is a tensor that can hold a sequence."

    @staticmethod
    def is_in_use(subject: Subject) -> bool | None:
        if subject.call.decode is not None:
            return True
        return None if signs.may_be_causal(subject) else False

    @cached_property
    def located(self) -> locating.Located:
        return locating.locate(self.dimensions)

    @cached_property
    def _is_random(self) -> bool:
        return self.subject.behavior.draws and not self.judge.agrees_at_once(replace(self.located.whole, seed=1))

    def verdict(self, variant: Reading) -> Verdict:
        verdict, is_decoded = self.judge.verdict(variant), isinstance(variant, Decoded)
        if BadDecode.__name__ in verdict.classes:
            raise UsageError(f"{verdict.detail.partition(': ')[2]}.")
        is_made_up = variant.span[1] > variant.sequence.length and variant.way is Way.LONG
        # Only a model that generates is sure to run on its tokens alone.
        is_no_decoder = is_decoded and not self.has_decode and not self._generates
        cannot_run = verdict.why == Reason.REFERENCE_FAILS and (is_made_up or is_no_decoder)
        if cannot_run or transformers.CannotDecode.__name__ in verdict.classes:
            return not_judged(Reason.NOT_AN_INPUT, verdict.detail)
        # A decoder may rightly refuse all but single tokens, and transformers' models take only some kinds of cache.
        if verdict.status == "raises" and not (self.has_decode and variant.way is Way.STEPS):
            may_refuse = is_decoded or variant.way is Way.CAUSAL
            return not_judged(Reason.UNSUPPORTED, f"it raises {verdict.detail}") if may_refuse else verdict
        if verdict.status not in OF_VALUES:
            return verdict
        if (is_decoded or variant.against) and self._is_random:
            return not_judged(Reason.RANDOM, RANDOM)
        return replace(verdict, status="wrong", why=findings.why(variant))

    @property
    def _generates(self) -> bool:
        return bool(self.decoder and transformers.can_generate(self.decoder[1]))

    def is_common(self, variant: Reading) -> bool:
        """A way that the model refuses is not essential, as long as it decodes in some way."""
        refused = (each.variant for each in self.search.tried if each.verdict.why == Reason.UNSUPPORTED)
        if variant not in refused:
            return True
        basic = [each.variant for each in self.search.tried if each.variant.way in (Way.STEPS, Way.GENERATE)]
        return variant in basic and not any(map(self._has_judged, basic))

    def _has_judged(self, variant: Reading) -> bool:
        return any(each.variant == variant and each.verdict.status in ("ok", "wrong") for each in self.search.tried)

    def may_share_a_cause(self, group: Group[Reading], tried: Tried[Reading]) -> bool:
        return group.smallest.variant.way in (tried.variant.way, Way.STEPS)

    def causes(self, tried: Tried[Reading]) -> list[Cause]:
        if tried.verdict.status not in OF_VALUES:
            return super().causes(tried)
        variant, first = tried.variant, tried.verdict.differences[0]
        along = self.runner.run(partial(positions.along, self.subject, variant, first.ref), runs=self._runs(variant))
        profile = self.profiles[variant] = along.value or {}
        position = positions.first_off(profile) or 0
        share = profile.get(position, first.share)
        probe = partial(cause_of, self.subject, variant, position, share, self.located.can_cut)
        cause = self.runner.run(probe, runs=WATCHED_RUNS * self._runs(variant), confirm=False).value
        return [cause] if cause else []

    @staticmethod
    def _runs(variant: Reading) -> int:
        return 2 + len(variant.pieces) if isinstance(variant, Decoded) else 4

    def why_not_observed(self, ref: Ref, main: Reference[Reading]) -> tuple[Reason, str] | None:
        return (Reason.NOT_AN_INPUT, CACHE) if ref.kind != "output" or main.seen.is_in_a_cache(ref) else None

    def _longer(self) -> Iterator[int]:
        return locating.longer(self.dimensions, self.located)

    def _is_meant_to_be_causal(self) -> bool:
        """With a second input it may be an encoder-decoder, whose first is rightly seen whole."""
        seen = self.located.dependence
        if self.is_declared or not seen.ahead or (seen.is_mostly_backward and seen.ahead <= FEW_AHEAD):
            return True
        contents = [each for each in self.subject.arguments if each.values.ndim > 1 and not sequences.marks(each)]
        return not self.decoder and len(contents) == 1 and signs.looks_causal(self.subject)

    def _causality(self) -> None:
        located, whole, seen = self.located, self.located.whole, self.located.dependence
        if whole.span[1] < 2 or not seen.moved:
            reason = Reason.UNSUPPORTED if self.is_declared else Reason.DOES_NOT_APPLY
            detail = TOO_SHORT if whole.span[1] < 2 else NO_SEQUENCE
            # A model of transformers is decoded all the same, which would show a leak.
            is_asked = self.examination.by_name and not self.decoder and signs.may_be_causal(self.subject)
            essential = self.causal is True or self.has_decode or is_asked
            self.ledger.not_judged("causality", reason, detail, essential=essential)
            return
        if (
            self.is_declared
            and not seen.mixes
            and signs.attends(self.subject)
            and not whole.sequence.packed(self.subject)
        ):
            self.leave_out("causality", Reason.UNSUPPORTED, NEVER_MEET)
        has_only_scores = signs.scores_tokens(self.subject) and any(
            len(each.shape) < 3 for each in whole.sequence.outputs
        )
        if not self.is_declared and seen.ahead == 1 and has_only_scores:
            self.ledger.not_judged("causality", Reason.DOES_NOT_APPLY, LABELS)
            return
        if not self._is_meant_to_be_causal():
            self.ledger.not_judged("causality", Reason.DOES_NOT_APPLY, AN_ENCODER)
            return
        variants = list(plan.causal(located.widened, seen.first_leaked, located.can_cut))
        for first in variants[:1]:
            if first.is_widened:
                variants.append(replace(first, is_widened=False, label=f"{first.label}, in 16 bits"))
            if first.evaluated:
                variants.append(replace(first, evaluated=(), label=f"{first.label}, in training mode"))
        if not self.subject.is_large and (self.is_declared or seen.back):
            variants += [plan.causal_when_longer(located.widened, size) for size in islice(self._longer(), 1)]
        self.search.run(variants)
        for output in whole.sequence.outputs:
            if whole.span[1] // output.step > output.shape[output.dims[0]]:
                self.ledger.not_judged(f"the alignment of {output.path}", Reason.UNSUPPORTED, SHORTER)

    def _decode(self) -> None:
        subject, sequence = self.subject, self.located.whole.sequence
        name, model = ("", None) if self.has_decode or not self.decoder else self.decoder
        base = plan.reading(replace(self.located.widened, is_one_document=True), Decoded)
        base = replace(base, model=name, sequence=replace(sequence, outputs=()) if model else sequence)
        is_of_ids = not subject.operands[sequence.axes[0].path].values.is_floating_point()
        generates = model is not None and self._generates and is_of_ids
        pads = generates and transformers.takes_padding(model)
        length = max(sequence.length // base.sequence.step, plan.MIN_DECODED if model else 1)
        if not model and GivesOnlyTheLast.__name__ in self.judge.verdict(plan.two_at_once(base)).classes:
            # If that item is not the last token's, it takes only single tokens, and longer pieces stay untested.
            base = last_only if self.passes(plan.two_at_once(last_only := replace(base, ends=(1,)))) else base
        variants = list(plan.decoded(subject, base, length, generates=generates, pads=pads))
        if not model and sequence.real:
            marker = sequence.mask or sequence.lengths or min(sequence.squares, default="")
            if not marker or signs.decode_holds(subject, marker):
                variants.append(plan.with_its_padding(base))
            else:
                self.ledger.not_judged("decoding with padding", Reason.UNSUPPORTED, NO_MASK)
        if base.is_widened:
            variants.append(replace(variants[0], is_widened=False, label=f"{variants[0].label}, in 16 bits"))
        for window, setting in signs.windows(subject).items() if model or self.located.can_cut else ():
            if window <= max(length, MAX_WINDOW_OF_LARGE if subject.is_large else MAX_WINDOW):
                variants += plan.beyond(subject, base, window, f"beyond {setting}={window}", generates=generates)
            else:
                detail = f"it takes over {window:,} tokens. Give an example as long, or lower {setting}."
                self.ledger.not_judged(f"lengths beyond {setting}", Reason.CUT_DOWN, detail)
        self.search.run(list(dict.fromkeys(variants)))
        # A window may have any name or none, and a user's cache may hold less than the model takes.
        limit = transformers.longest_sequence(self.decoder[1]) if self.decoder else math.inf
        sizes = () if model and subject.is_large else (size for size in self._longer() if size <= limit)
        if not any(self._decodes_up_to(base, size) for size in sizes) or model or not subject.is_small:
            return
        far = locating.FAR // sequence.step * sequence.step
        if far <= limit and locating.takes_longer(self.dimensions, self.located, far):
            self._decodes_up_to(base, far)

    def _decodes_up_to(self, base: Decoded, size: int) -> bool:
        """False if a shorter length should be tried."""
        window = size // base.sequence.step - plan.GENERATED
        variants = list(plan.beyond(self.subject, base, window, f"up to {size} tokens", generates=False))
        self.search.run(variants if window > 0 else [])
        return bool(self.search.left) or self._has_judged(variants[0])

    def _decoding(self) -> None:
        has_outputs = bool(self.located.whole.sequence.outputs)
        leaks = (group.smallest.variant for group in self.search.groups if group.smallest.variant.changed[0])
        if self.has_decode and not has_outputs:
            self.leave_out("decode", Reason.UNSUPPORTED, NO_SEQUENCE)
        elif (self.has_decode or self.decoder) and any(
            each.evaluated == self.located.whole.evaluated for each in leaks
        ):
            self.ledger.not_judged("decoding", Reason.DOES_NOT_APPLY, LEAKS)
        elif self.has_decode or (self.decoder and (has_outputs or self.is_declared or self._generates)):
            self._decode()
        elif (self.examination.by_name or signs.takes_a_cache(self.subject)) and not self.located.dependence.ahead:
            self.ledger.not_judged("decoding", Reason.DOES_NOT_APPLY, NO_DECODE)

    def _packing(self) -> None:
        located, sequence = self.located, self.located.whole.sequence
        variants, can_be_parted = list(plan.packed(self.subject, located.widened)), sequence.outputs and located.can_cut
        if not variants:
            if self.examination.by_name and can_be_parted and located.dependence.is_mostly_backward:
                self._try_to_pack()
        elif sequence.documents and not self.judge.agrees_at_once(replace(located.widened, is_renumbered=True)):
            self.ledger.not_judged("packed documents", Reason.DOES_NOT_APPLY, SEGMENTS)
        elif can_be_parted:
            self.search.run(variants)
        else:
            self.leave_out("packed documents", Reason.UNSUPPORTED, NO_SEQUENCE if located.can_cut else ONE_LENGTH)

    def _try_to_pack(self) -> None:
        whole, names = self.located.widened, signs.parameter_names(self.subject)
        names = [name for name in names if not transformers.side_of(name) and "emb" not in name]
        counted, numbered, bounded = (
            next(filter(pattern.search, names), "")
            for pattern in (sequences.POSITIONS_NAME, sequences.DOCUMENTS_NAME, sequences.BOUNDARIES_NAME)
        )
        second = whole.span[1] // 2, whole.span[1]
        variant, is_apart = None, False
        if bounded or ((counted or numbered) and whole.sequence.axes[0].dim != 1):
            return
        if counted or numbered:
            variant = replace(
                whole,
                sequence=replace(whole.sequence, real=()),
                packing=Packing(counted, numbered, second[0]),
                arguments=transformers.FOR_PACKING if self.decoder else (),
                is_one_document=True,
                against=second,
                kept=second,
            )
            if (status := self.judge.verdict(variant).status) not in ("ok", *OF_VALUES):
                return
            is_apart = status == "ok"
        self.details["can_be_packed"] = is_apart
        if variant and variant.packing:
            self.notes.append(findings.of_packing(self.examination.name, variant.packing, variant.arguments, is_apart))

    def _state(self) -> None:
        subject, whole = self.subject, self.located.whole
        if signs.is_given_state(subject):
            return
        for operand in signs.written_arguments(subject)[:1] if not whole.evaluated else ():
            place = self.runner.run(partial(writer_of, subject, operand.path), runs=WATCHED_RUNS).value
            self.notes.append(findings.of_overwriting(self.examination.name, operand, place))
        size = next(self._longer(), whole.span[1])
        self.search.run([replace(whole, way=Way.STATE, after=size, label=f"after a call on {size} other tokens")])

    def explore(self) -> None:
        whole, seen = self.located.whole, self.located.dependence
        if not (self.examination.by_name or whole.sequence.outputs or self.is_declared or self._generates):
            self.leave_out(self.title, Reason.DOES_NOT_APPLY, NO_SEQUENCE)
            return
        path, dim = whole.sequence.axes[0]
        sequence = f"dim {dim} of {self.subject.operands[path].name}"
        self.details |= {"sequence": sequence, "can_be_packed": None, "dependence": [*map(list, seen.cells())]}
        if self.main_reference(whole):
            if self.causal is not False:
                self._causality()
            self._packing()
            self._decoding()
            self._state()
        self.ledger.basis = findings.basis(sequence, seen, self.search.agreed, self.details["can_be_packed"])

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
            advice=self.remedy(group) or (findings.ADVICE[why] if summary else ""),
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

    @staticmethod
    def retests(result: Result, finding: Finding) -> bool:
        """Tokens are changed from where a leak was first seen, so a run without the leak has other positions."""
        wanted = POSITION.sub("", finding.data.get("variant", ""))
        alike = [row["status"] for row in result.rows if POSITION.sub("", row["variant"]) == wanted]
        return (result.decided and set(alike) == {"ok"}) or Checking.retests(result, finding)

    def rows(self) -> list[dict[str, Any]]:
        shown = (group.smallest.variant for group in self.search.groups)
        self.details["errors"] = {each.name: [*map(list, self.profiles.get(each, {}).items())] for each in shown}
        return super().rows()
