"""The text of a repro: code that is given `fn`, `args` and `kwargs`, and runs that call in one variant."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from kernelscope.call.subject import Subject
from kernelscope.engine.scripts.ops import NotPlain, literal
from kernelscope.engine.variant import Variant

IMPORT_REPLAY = f"from {__package__}.replay import replay"


class _Writer:
    """Writes data as the code that makes it, and gathers the imports which that needs."""

    def __init__(self) -> None:
        self.imports = {IMPORT_REPLAY}

    def name(self, kind: type) -> str:
        self.imports.add(f"from {kind.__module__} import {kind.__name__}")
        return kind.__name__

    def keywords(self, record: Any, leaving_out: Sequence[str] = ()) -> list[str]:
        """For the fields of a dataclass that do not have their default."""
        fields = (field for field in dataclasses.fields(record) if field.name not in leaving_out)
        changed = (field.name for field in fields if getattr(record, field.name) != field.default)
        return [f"{name}={self.code(getattr(record, name))}" for name in changed]

    def code(self, value: Any) -> str:
        if dataclasses.is_dataclass(value):
            return f"{self.name(type(value))}({', '.join(self.keywords(value))})"
        if isinstance(value, dict):
            return f"{{{', '.join(f'{self.code(key)}: {self.code(item)}' for key, item in value.items())}}}"
        if isinstance(value, frozenset):
            return f"frozenset([{', '.join(sorted(map(self.code, value)))}])"
        if isinstance(value, tuple):
            items = ", ".join(map(self.code, value))
            if hasattr(value, "_fields"):
                return f"{self.name(type(value))}({items})"
            return f"({items},)" if len(value) == 1 else f"({items})"
        return repr(value) if isinstance(value, str) else literal(value)


def shapes_of(subject: Subject) -> dict[str, tuple[int, ...]]:
    """A variant is made for arguments of these shapes, at these paths. On others it might vary nothing."""
    return {each.path: tuple(each.values.shape) for each in subject.arguments}


def of_variant(check: type, subject: Subject, variant: Variant) -> str | None:
    """None if it holds something that cannot be written out, such as a compile backend that is a function."""
    writer, call, gradients = _Writer(), subject.call, bool(subject.behavior.differentiated)
    try:
        fields = "".join(f"    {keyword},\n" for keyword in writer.keywords(variant))
        arguments = ", ".join(["fn, args, kwargs", *writer.keywords(call, leaving_out=("fn", "args", "kwargs"))])
    except NotPlain:
        return None
    body = [
        f"variant = {writer.name(type(variant))}(\n{fields})",
        f"shapes = {shapes_of(subject)}",
        f"replay({writer.name(check)}, {writer.name(type(call))}({arguments}), variant, shapes, gradients={gradients})",
    ]
    return "\n".join(["import torch", *sorted(writer.imports), "", *body])
