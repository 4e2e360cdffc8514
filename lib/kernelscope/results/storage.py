"""The saved format: strict JSON with a version. docs/format.md describes it."""

import json
import math
from dataclasses import asdict
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from kernelscope.errors import UsageError, shorten
from kernelscope.files import PathLike, read_limited, write_own
from kernelscope.quantities import format_bytes

FORMAT = "kernelscope.result"
SIGNATURE = rf'\s*{{\s*"format"\s*:\s*"{FORMAT}"\s*,\s*"format_version"'
FORMAT_VERSION = 1
MAX_FILE_BYTES = 256 * 2**20

# JSON has no infinity or NaN, and an interval that nothing bounds needs one.
FLOAT_TAG = "$float"

LATER_FIELDS: dict[str, Any] = {"essential": False, "script": None, "ledger": [], "code": "", "seconds": 0}

T = TypeVar("T")


def _encode(value: Any) -> Any:
    if isinstance(value, float) and not math.isfinite(value):
        return {FLOAT_TAG: str(value)}
    if isinstance(value, dict):
        return {key: _encode(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_encode(item) for item in value]
    return value


def _decode(value: dict[str, Any]) -> Any:
    return float(value[FLOAT_TAG]) if value.keys() == {FLOAT_TAG} else value


def _without_defaults(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    """Earlier releases had none of the later fields, and their files are written back as they were."""
    values = dict(fields)
    defaults = LATER_FIELDS | {"cause": values.get("key")}
    return {name: value for name, value in fields if name not in defaults or value != defaults[name]}


def to_json(result: Any) -> str:
    document = {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        **_encode(asdict(result, dict_factory=_without_defaults)),
    }
    return json.dumps(document, allow_nan=False, separators=(",", ":")) + "\n"


def write(result: Any, path: PathLike, *, overwrite: bool) -> None:
    text = to_json(result)
    if len(text) > MAX_FILE_BYTES:
        raise UsageError(f"This result is over the limit of {format_bytes(MAX_FILE_BYTES)}. Save its parts one by one.")
    write_own(path, text, signature=SIGNATURE, overwrite=overwrite)


def read(kind: type[T], path: PathLike) -> T:
    return from_json(kind, read_limited(path, MAX_FILE_BYTES), path)


def from_json(kind: type[T], content: str | bytes, path: PathLike) -> T:
    try:
        document = json.loads(content, object_hook=_decode)
    except (ValueError, TypeError, RecursionError) as error:
        raise UsageError(f"{path} is not a saved result: it is not valid JSON ({shorten(str(error))}).") from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise UsageError(f'{path} is not a saved result: it lacks "format": "{FORMAT}".')
    if (version := document.get("format_version")) != FORMAT_VERSION:
        raise UsageError(
            f"{path} has format version {shorten(repr(version))}, and this kernelscope reads up to {FORMAT_VERSION}. "
            "Upgrade kernelscope."
        )
    try:
        return TypeAdapter(kind).validate_python(document)
    except ValidationError as error:
        first = error.errors()[0]
        raise UsageError(f"{path} is damaged at {'.'.join(map(str, first['loc']))}: {first['msg']}.") from None
