"""The file of a recording: JSON with a version and a checksum. docs/format.md describes it."""

import base64
import hashlib
import json
import math
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from pydantic import TypeAdapter, ValidationError
from torch import Tensor

from kernelscope.call.tensors import dtype_name, is_dense, stride_order
from kernelscope.engine import outputs, variant
from kernelscope.errors import UsageError, shorten
from kernelscope.files import PathLike, read_limited, write_own
from kernelscope.quantities import format_bytes

FORMAT, FORMAT_VERSION = "kernelscope.recording", 1
SIGNATURE = rf'\s*{{\s*"format"\s*:\s*"{FORMAT}"\s*,\s*"format_version"'
MAX_FILE_BYTES = 256 * 2**20

DTYPES = {dtype_name(each): each for each in vars(torch).values() if isinstance(each, torch.dtype)}


@dataclass(frozen=True)
class SavedTensor:
    dtype: str
    shape: list[int]
    base64: str  # its elements in row-major order, little-endian

    @staticmethod
    def of(tensor: Tensor) -> "SavedTensor":
        flat = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu").copy_(tensor.detach().reshape(-1))
        content = flat.view(torch.uint8).numpy().tobytes() if flat.numel() else b""
        return SavedTensor(dtype_name(tensor.dtype), list(tensor.shape), base64.b64encode(content).decode())

    def tensor(self) -> Tensor:
        content, dtype = bytearray(base64.b64decode(self.base64, validate=True)), DTYPES[self.dtype]
        if len(content) != math.prod(self.shape) * dtype.itemsize or self.dtype.startswith("q"):
            raise ValueError(f"a tensor of shape {self.shape} and dtype {self.dtype} has {len(content)} bytes")
        flat = torch.frombuffer(content, dtype=dtype) if content else torch.empty(0, dtype=dtype, device="cpu")
        return flat.view(self.shape).clone()


@dataclass(frozen=True)
class SavedInput:
    values: SavedTensor
    order: list[int]  # of its dimensions in memory, from the outermost
    requires_grad: bool
    device: str

    @staticmethod
    def of(tensor: Tensor) -> "SavedInput":
        return SavedInput(SavedTensor.of(tensor), stride_order(tensor), tensor.requires_grad, tensor.device.type)

    def tensor(self, device: torch.device | None) -> Tensor:
        """On the candidate's device if it has one, and otherwise on the one that it was recorded on if that is here."""
        back = sorted(range(len(self.order)), key=self.order.__getitem__)
        laid_out = self.values.tensor().permute(self.order).contiguous().permute(back)
        usual = "cuda" if self.device == "cuda" and torch.cuda.is_available() else "cpu"
        return laid_out.to(device or usual, copy=True).requires_grad_(self.requires_grad)


@dataclass(frozen=True)
class SavedValue:
    """An output, a write or a gradient. `path` is that of an output or an argument, or else a weight's name."""

    kind: variant.Kind
    path: str
    came_as: outputs.Kind
    shape: list[int]
    values: SavedTensor
    in_float64: SavedTensor | None
    jitter: float  # how far it moves when the inputs differ by rounding
    eps: float  # of the narrowest float that went into it
    step: float | None  # the largest change in a tensor that was written, or -1 if that is no number


@dataclass(frozen=True)
class SavedPassage:
    sums: SavedTensor
    rounding: float


@dataclass(frozen=True)
class Saved:
    name: str
    machine: dict[str, Any]
    inputs: list[SavedInput]
    args: list[Any]
    kwargs: dict[str, Any]
    values: list[SavedValue] = field(default_factory=list)
    shared: list[tuple[str, str]] = field(default_factory=list)
    attention_masks: list[str] = field(default_factory=list)  # paths. The values are zeros at the tokens that they hide
    weights: dict[str, str] = field(default_factory=dict)  # a digest of each
    modules: dict[str, SavedPassage] = field(default_factory=dict)


def encoded(value: Any, tensors: list[Tensor]) -> Any:
    """An argument as JSON. Its tensors are added to the list, each once."""
    if is_dense(value):
        tensors += [] if any(value is each for each in tensors) else [value]
        return {"tensor": next(index for index, each in enumerate(tensors) if each is value)}
    if type(value) in (list, tuple, torch.Size):
        return {"list" if type(value) is list else "tuple": [encoded(item, tensors) for item in value]}
    if type(value) is dict and all(type(key) is str for key in value):
        return {"dict": {key: encoded(item, tensors) for key, item in value.items()}}
    if isinstance(value, torch.dtype):
        return {"dtype": dtype_name(value)}
    if type(value) is float:
        return {"float": repr(value)}
    if value is None or type(value) in (bool, int, str):
        return value
    raise UsageError(
        f"A {type(value).__name__} cannot be recorded. The arguments may hold dense tensors, numbers, text and dtypes, "
        "in plain lists, tuples and dicts. Build anything else inside the function."
    )


def decoded(value: Any, tensors: list[Tensor]) -> Any:
    match value:
        case {"tensor": int(index)}:
            return tensors[index]
        case {"list": list(items)}:
            return [decoded(item, tensors) for item in items]
        case {"tuple": list(items)}:
            return tuple(decoded(item, tensors) for item in items)
        case {"dict": dict(items)}:
            return {key: decoded(item, tensors) for key, item in items.items()}
        case {"dtype": str(name)}:
            return DTYPES[name]
        case {"float": str(text)}:
            return float(text)
        case None | int() | str():
            return value
    raise ValueError(f"{shorten(repr(value))} is no argument")


def _checksum(content: object) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def write(saved: Saved, path: PathLike) -> None:
    content = asdict(saved)
    document = {"format": FORMAT, "format_version": FORMAT_VERSION, "sha256": _checksum(content), "content": content}
    text = json.dumps(document, allow_nan=False, separators=(",", ":")) + "\n"
    if len(text) > MAX_FILE_BYTES:
        size, limit = format_bytes(len(text)), format_bytes(MAX_FILE_BYTES)
        raise UsageError(f"This recording would take {size}, over the limit of {limit}. Record a smaller input.")
    write_own(path, text, signature=SIGNATURE)


def read(path: PathLike) -> Saved:
    """Every tensor and argument in it has been seen to load."""
    text, again = read_limited(path, MAX_FILE_BYTES), "Copy or record it again."
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        what = "is damaged" if FORMAT.encode() in text[:100] else "is not a recording of ks.record"
        raise UsageError(f"{path} {what}: it is not valid JSON ({shorten(str(error))}). {again}") from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise UsageError(f'{path} is not a recording of ks.record: it lacks "format": "{FORMAT}".')
    if type(version := document.get("format_version")) not in (int, float):
        raise UsageError(f"{path} is damaged: its format_version is {shorten(repr(version))}, and no number. {again}")
    if version != FORMAT_VERSION:
        raise UsageError(
            f"{path} has format version {shorten(repr(version))}, and this kernelscope reads up to {FORMAT_VERSION}. "
            "Upgrade kernelscope."
        )
    if document.get("sha256") != _checksum(document.get("content")):
        raise UsageError(f"{path} is damaged: its content does not match its checksum. {again}")
    try:
        saved = TypeAdapter(Saved).validate_python(document.get("content"))
        decoded({"list": [*saved.args, *saved.kwargs.values()]}, [each.tensor(None) for each in saved.inputs])
        others = [each.sums for each in saved.modules.values()]
        for tensor in [*others, *(each for value in saved.values for each in (value.values, value.in_float64) if each)]:
            tensor.tensor()
    except ValidationError as error:
        first = error.errors()[0]
        raise UsageError(f"{path} is damaged at {'.'.join(map(str, first['loc']))}: {first['msg']}.") from None
    except (ValueError, LookupError, RuntimeError, TypeError) as error:
        raise UsageError(f"{path} is damaged, or needs another torch: {shorten(str(error))}.") from None
    return saved
