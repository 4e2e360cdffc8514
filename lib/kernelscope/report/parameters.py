"""Notebook parameters, as people type them on a command line, in a file or through plain papermill."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from pydantic import TypeAdapter, ValidationError

from kernelscope.call.keywords import parse_keyword
from kernelscope.call.targets import split_target
from kernelscope.errors import UsageError, shorten, unknown_name
from kernelscope.files import read_limited
from kernelscope.quantities import parse_bytes, parse_count, parse_counts, parse_seconds

MAX_FILE_BYTES = 64 * 2**10
MAX_SIDE = 64

# Ways of saying "use the default".
UNSET = ("", "none", "null", "~", "[]")


@dataclass(frozen=True)
class Parameters:
    """Every parameter of the packaged notebooks. A name means the same in each notebook that has it."""

    target: str | Callable[..., Any] | None = None
    sizes: list[int] | None = None
    threads: list[int] | None = None
    grain: str | None = None
    grains: list[int] | None = None
    shape: tuple[int, int, int] = (4, 4, 4)
    max_seconds: float | None = None
    max_memory: int | None = None
    budget: int | None = None
    max_chunk_size: int = 1024
    argument: str = "chunk_size"
    candidates: list[int] | None = None
    objective: str = "fastest"
    log: str | None = None
    caps: list[int] | None = None
    device: str = "auto"
    measured: str | None = None
    only: list[str] | None = None
    checks: list[str] | None = None
    progress_file: str | None = None
    run_a: str | None = None
    run_b: str | None = None
    timing: bool = True
    lossy: bool = False
    grad: bool = False
    inference: bool = False
    quick: bool = False
    save_to: str | None = None


def _text(value: object, name: str) -> str:
    if not isinstance(value, str | Path):
        raise UsageError(f"{name} takes text, not {shorten(repr(value))}.")
    return str(value).strip()


def _target(value: Any, name: str) -> Any:
    """A function, the name of one in the notebook, or one in a file."""
    if callable(value):
        return value
    if not (target := _text(value, name)).isidentifier():
        split_target(target)
    return target


def _flag(value: object, name: str) -> bool:
    try:
        return TypeAdapter(bool).validate_python(str(value).strip())
    except ValidationError:
        raise UsageError(f"{name} takes true or false, not {shorten(repr(value))}.") from None


def _one_of(*choices: str) -> Callable[[object, str], str]:
    def parse(value: object, name: str) -> str:
        # A torch.device has a type.
        if (choice := _text(getattr(value, "type", value), name).lower()) not in choices:
            raise unknown_name(name, choice, choices)
        return choice

    return parse


def _names(value: object, name: str) -> list[str] | None:
    text = ",".join(_text(item, name) for item in (value if isinstance(value, list | tuple) else [value]))
    return re.findall(r"[^\s,;'\"\[\]()]+", text) or None


def _threads(value: object, name: str) -> list[int]:
    if max(counts := parse_counts(value, name)) == 1:
        raise UsageError(f"{name} needs a count above 1, since each count is compared with one thread.")
    return counts


def _grain(value: object, name: str) -> str:
    if str(value).strip()[:1].isdigit():
        raise UsageError(f"{name} takes the name of the kernel's argument, such as grain. Give its values as grains.")
    return parse_keyword(value, name)


def _shape(value: object, name: str) -> tuple[int, ...]:
    sides = parse_counts(re.sub("[xX×]", ",", value) if isinstance(value, str) else value, name)
    if len(sides) not in (1, 3) or max(sides) > MAX_SIDE:
        raise UsageError(f"{name} takes M, K and N, each up to {MAX_SIDE}, such as 3,4,5, not {shorten(repr(value))}.")
    return tuple(sides * 3)[:3]


PARSERS: dict[str, Callable[[Any, str], Any]] = {
    "target": _target,
    "sizes": parse_counts,
    "threads": _threads,
    "grain": _grain,
    "grains": parse_counts,
    "shape": _shape,
    "max_seconds": parse_seconds,
    "max_memory": parse_bytes,
    "budget": parse_bytes,
    "max_chunk_size": parse_count,
    "argument": parse_keyword,
    "candidates": parse_counts,
    "objective": _one_of("fastest", "largest"),
    "log": _text,
    "caps": parse_counts,
    "device": _one_of("auto", "cpu", "cuda"),
    "measured": _text,
    "only": _names,
    "checks": _names,
    "progress_file": _text,
    "run_a": _text,
    "run_b": _text,
    "timing": _flag,
    "lossy": _flag,
    "grad": _flag,
    "inference": _flag,
    "quick": _flag,
    "save_to": _text,
}


def parse(name: str, value: object) -> Any:
    unset = value is None or (isinstance(value, str | list) and str(value).strip().lower() in UNSET)
    return getattr(Parameters, name) if unset else PARSERS[name](value, name)


def parse_untyped(value: Any) -> Any:
    """A parameter of the user's own notebook: a number, flag or list if it reads as JSON, and otherwise text."""
    if isinstance(value, list):
        return [parse_untyped(item) for item in value]
    try:
        return json.loads(value.lower() if value.lower() in ("true", "false") else value)
    except (AttributeError, ValueError):
        return value


def spelling(name: str) -> str:
    return re.sub(r"[-\s]+", "_", name.strip().lower())


def assigned_names(source: str) -> list[str]:
    targets = re.findall(r"^([^\W\d]\w*(?: *, *\w+)*)\s*(?::[^=\n]+)?=(?!=)", source, re.MULTILINE)
    return re.findall(r"\w+", " ".join(targets))


def _unique(pairs: list[tuple[Any, Any]]) -> dict[Any, Any]:
    names = [spelling(str(name)) for name, _ in pairs]
    if len(set(names)) < len(names):
        raise ValueError(f"{max(names, key=names.count)!r} is given twice")
    return dict(pairs)


class _TextLoader(yaml.BaseLoader):
    """Leaves every scalar as text. YAML's own rules would read 010 as 8 and 1:30 as 90."""

    def compose_node(self, parent: Any, index: Any) -> Any:
        if self.check_event(yaml.AliasEvent):  # a few lines of them can expand to gigabytes
            raise ValueError("aliases (*name) are not supported")
        return super().compose_node(parent, index)

    def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
        return _unique(self.construct_pairs(node, deep=True))


def read_file(path: Path) -> dict[str, Any]:
    content = read_limited(path, MAX_FILE_BYTES)
    try:
        if path.suffix.lower() == ".json":
            values = json.loads(content, object_pairs_hook=_unique)
        else:
            values = yaml.load(content, _TextLoader) or {}
    except (ValueError, TypeError, RecursionError, yaml.YAMLError) as error:
        cause = shorten(str(error).replace('in "<byte string>", ', "at "))
        raise UsageError(f"{path} cannot be read as parameters: {cause}") from None
    if not isinstance(values, dict):
        raise UsageError(f"{path} must give each parameter as `name: value`, with a space after the colon.")
    return values
