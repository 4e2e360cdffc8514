"""What a fault of a sequence model is called, what it takes to meet it, and the remedy that was seen to mend it."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from kernelscope.call import transformers
from kernelscope.call.operands import Operand
from kernelscope.call.subject import Subject
from kernelscope.checks.sequence.positions import Dependence
from kernelscope.checks.sequence.variants import Decoded, Packing, Reading, Way, arguments_of
from kernelscope.engine import findings
from kernelscope.engine.dimensions.batch import training_modules
from kernelscope.engine.findings import capitalized, fault_at
from kernelscope.engine.search import Tried
from kernelscope.engine.trail import Place
from kernelscope.quantities import join_words
from kernelscope.results.ledger import WITH_ITSELF, Fault, When

LEAK, CACHE, PACKING, STATE = "sees the future", "cache", "documents mixed", "state kept"

WHAT = {
    LEAK: "earlier outputs depend on later tokens",
    CACHE: "decoding differs from the full pass",
    PACKING: "a packed document differs from itself alone",
    STATE: "the answer depends on the call before",
}

ADVICE = {
    LEAK: "Look at that op's mask, padding or dimension. If the model is meant to look ahead, pass causal=False to "
    "ks.check_sequence.",
    CACHE: "Look at the positions, the mask and the cache there. Until that is fixed, use the full pass.",
    PACKING: "Keep each document to itself there. Until that is fixed, pad and do not pack.",
    STATE: "Look for what that module keeps from one call to the next, and reset it.",
}


def why(variant: Reading) -> str:
    if variant.after:
        return STATE
    return {Way.CAUSAL: LEAK, Way.PACKED: PACKING}.get(variant.way, CACHE)


def summary(subject: Subject, tried: Tried[Reading], position: int | None, *, is_doubtful: bool) -> str:
    condition = "if it is meant to be causal, it is not: " if is_doubtful else ""
    path, dim = tried.variant.sequence.axes[0]
    operand = subject.operands[path]
    along = f" along dim {dim} of {operand.name}" if operand.values.ndim > 2 else ""
    where = "" if position is None else f", first at position {position}{along}"
    differs = findings.what_differs(subject, replace(tried.verdict, differences=tried.verdict.differences[:1]))
    text = f"{condition}{WHAT[why(tried.variant)]}{where}. {capitalized(tried.variant.name)}, {differs}."
    return capitalized(text) + (" Weights of zero were given small values." if tried.variant.woken else "")


def remedies(subject: Subject, variant: Reading) -> Iterator[tuple[str, Reading]]:
    if isinstance(variant, Decoded) and variant.model and not variant.cache:
        yield "Pass position_ids with each piece, as generate does.", replace(variant, counts=True)
    if variant.way is Way.CAUSAL and not variant.evaluated and (training := tuple(training_modules(subject))):
        yield (
            "It does so only in training mode. Use a layer that works on each position.",
            replace(variant, evaluated=training),
        )
    if variant.way is Way.PACKED and transformers.decoder_in(subject.reached):
        has_a_mask = arguments_of(subject.call).get(transformers.MASK) is not None
        for changes in (transformers.FOR_PACKING[:has_a_mask], transformers.FOR_PACKING[not has_a_mask :]):
            if changes:
                advice = " and ".join(f"{name}={value}" for name, value in changes)
                yield (
                    f"Pass {advice}. Only then are the positions read as documents.",
                    replace(variant, arguments=changes),
                )


def of_overwriting(name: str, operand: Operand, place: Place | None) -> Fault:
    text = f"{name} overwrites its argument {operand.name}, so a second call on that tensor gets other values."
    advice = "Work on a copy there, or pass one."
    return fault_at("sequence", name, "overwrites", When.DOUBTFUL, place, text, advice, where=operand.name)


def of_packing(name: str, packing: Packing, arguments: tuple[tuple[str, Any], ...], can_be_packed: bool) -> Fault:
    """The call was told of two documents in this way, and given these `arguments`."""
    positions, documents, _ = packing
    if can_be_packed:
        text = "It could be packed: each document equals itself alone."
        steps = [f"start {positions} again at each document"] * bool(positions)
        steps += [f"number the documents in {documents}"] * bool(documents)
        advice = f"To pack, {join_words([*steps, *(f'pass {key}={value}' for key, value in arguments)])}."
    else:
        names = join_words(list(filter(None, (positions, documents))))
        text = f"It could not be packed by {names} alone: a document would differ from itself alone."
        advice = "Before you pack, keep the documents apart in every layer."
    return fault_at("sequence", name, "packing", When.REMARK, None, text, advice, can_be_packed=can_be_packed)


def basis(sequence: str, seen: Dependence, agreed: list[Reading], can_be_packed: bool | None) -> str:
    """What a pass rests on."""
    longest = max((each.span[1] for each in agreed if why(each) == CACHE), default=0)
    words = {
        LEAK: "it is causal",
        CACHE: f"it decodes up to {longest} tokens rightly",
        PACKING: "it keeps documents apart",
        STATE: "it keeps no state between calls",
    }
    held = [text for kind, text in words.items() if kind in map(why, agreed)]
    sentences = [f"Along {sequence}, {join_words(held)}."] if held else []
    if not seen.moved:
        sentences.append("No output has an item for each position, so causality was not checked.")
    elif not seen.mixes:
        sentences.append("No output was seen to depend on another position.")
    elif LEAK not in map(why, agreed) and seen.ahead:
        sentences.append("It sees later tokens, and was not held to causality.")
    if can_be_packed is False:
        sentences.append("It could not be packed.")
    return " ".join([*sentences, WITH_ITSELF])
