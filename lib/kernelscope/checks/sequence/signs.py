"""What a call says of itself, with no further run: whether it is causal, its windows, and what it overwrites."""

import re

from kernelscope.call import transformers
from kernelscope.call.call import Call, signature
from kernelscope.call.dispatch import is_a_triangle
from kernelscope.call.operands import Operand
from kernelscope.call.subject import Subject
from kernelscope.checks.sequence.variants import arguments_of, is_called_directly
from kernelscope.engine.dimensions.sequence import is_read_by_the_decoder, tokens_in

CAUSAL_NAMES = ("causal", "is_causal", "tgt_is_causal")
CAUSAL_CLASS = re.compile(r"(?<!Non)(?<!Anti)Causal")
CACHE_NAME = re.compile(r"(\w+_)?caches?|past(_kvs?|_key_values?)?|layer_past")
WINDOW_NAME = re.compile(r"(\w+_)?(window|chunk)(_size|_len|_length)?")
STATE_NAME = re.compile(r"cache|state(?!s)|past|kv|mem|carry|buffer|workspace")


def parameter_names(subject: Subject) -> list[str]:
    known = signature(subject.call.fn)
    return list(known.parameters) if known else []


def declares_causal(subject: Subject) -> bool:
    """A function around a causal model may rightly look ahead, as one that scores each next token does."""
    arguments = arguments_of(subject.call)
    if decoder := transformers.decoder_in(subject.reached):
        has_own_mask = getattr(arguments.get(transformers.MASK), "ndim", 0) > 2
        opens = has_own_mask or any(arguments.get(name) is not None for name in transformers.OPEN_THE_MASK)
        is_given_tokens = is_read_by_the_decoder(decoder[1], tokens_in(subject)[0])
        is_as_usual = is_given_tokens and not opens and arguments.get("is_causal") is not False
        return is_as_usual and is_called_directly(subject.call.fn, decoder[1])
    if said := [arguments[name] for name in CAUSAL_NAMES if isinstance(arguments.get(name), bool)]:
        return any(said)
    modules = subject.reached.modules
    if not (modules and is_called_directly(subject.call.fn, modules[0])):
        return False
    flags = [[vars(module)[name] is True for name in CAUSAL_NAMES if name in vars(module)] for module in modules]
    return any(flags) and all(map(all, flags[:1] if flags[0] else flags))


def _has_attention(subject: Subject) -> bool:
    return any(word in name for name in subject.behavior.op_names for word in ("softmax", "attention", "transformer"))


def attends(subject: Subject) -> bool:
    """A softmax alone may be over classes."""
    names = subject.behavior.op_names
    return any("attention" in name for name in names) or ("bmm" in names and _has_attention(subject))


def scores_tokens(subject: Subject) -> bool:
    """Whether it picks a token's score, as the loss of each next token does."""
    names = subject.behavior.op_names
    return "_log_softmax" in names and any(name.startswith(("nll_loss", "gather")) for name in names)


def looks_causal(subject: Subject) -> bool:
    """Whether it has attention under a triangular mask, or its class is called so."""
    if CAUSAL_CLASS.search(type(subject.call.fn).__name__):
        return True
    tensors = subject.with_role("buffer", "argument", "captured")
    has_a_mask = subject.behavior.masks_the_future or any(is_a_triangle(each.values) for each in tensors)
    return has_a_mask and _has_attention(subject)


def decode_holds(subject: Subject, path: str) -> bool:
    held = Subject.walked(Call(subject.call.decode, (), {})).operands  # type: ignore[arg-type]
    return any(each.holder is subject.operands[path].holder for each in held.values())


def takes_a_cache(subject: Subject) -> bool:
    return any(map(CACHE_NAME.fullmatch, parameter_names(subject)))


def may_be_causal(subject: Subject) -> bool:
    """By any sign at all. A mask of the wrong triangle is one, and so is a single causal layer."""
    if not tokens_in(subject):
        return False
    if transformers.decoder_in(subject.reached) or declares_causal(subject) or looks_causal(subject):
        return True
    modules = subject.reached.modules
    if any(map(transformers.takes_a_batch, modules)):  # such a model says so if it decodes
        return False
    has_a_triangle = any(name.startswith(("tril", "triu")) for name in subject.behavior.op_names)
    has_a_triangle |= subject.behavior.compares_positions
    has_such_a_layer = any(CAUSAL_CLASS.search(type(module).__name__) for module in modules)
    return (has_a_triangle and _has_attention(subject)) or has_such_a_layer or takes_a_cache(subject)


def windows(subject: Subject) -> dict[int, str]:
    """The lengths at which the model may change its path, each with the name of its setting."""
    modules = subject.reached.modules
    holders = [*modules, *(module.config for module in modules if hasattr(vars(module).get("config"), "__dict__"))]
    settings = [*arguments_of(subject.call).items(), *(pair for holder in holders for pair in vars(holder).items())]
    return {value: name for name, value in settings if type(value) is int and value > 1 and WINDOW_NAME.fullmatch(name)}


def written_arguments(subject: Subject) -> list[Operand]:
    return [each for each in subject.with_role("argument") if each.path in subject.behavior.written]


def is_given_state(subject: Subject) -> bool:
    """Then its answer rightly depends on the calls before."""
    has_a_cache = any(map(transformers.is_cache, arguments_of(subject.call).values()))
    return has_a_cache or any(STATE_NAME.search(each.name.lower()) for each in written_arguments(subject))
