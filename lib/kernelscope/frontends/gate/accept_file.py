"""The accept file: TOML in which people list the faults that they know of, each with a reason."""

import json
import os
import tomllib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kernelscope.errors import UsageError, shorten, unknown_name
from kernelscope.files import read_limited, write_atomically

MAX_FILE_BYTES = 256 * 1024
MAX_VALUE_LINES = 100

HEADER = "[[accept]]"
KEYS = ("target", "cause", "reason")
BOM = "\ufeff"

INTRODUCTION = "# Faults that kernelscope has found and that we accept, one in each entry. Any other fault fails.\n"


@dataclass(frozen=True)
class AcceptedFault:
    """Without a `target` it holds for every target. `lines` are those of its header and keys, counted from 1."""

    cause: str
    reason: str
    target: str = ""
    lines: tuple[int, ...] = ()

    def __str__(self) -> str:
        values = {key: json.dumps(printable(getattr(self, key)), ensure_ascii=False) for key in KEYS}
        return "\n".join([HEADER, *(f"{key} = {value}" for key, value in values.items())])


def printable(text: str) -> str:
    """As an entry holds it. TOML cannot hold every character that an exception's message can."""
    return "".join(character if character.isprintable() else " " for character in text)


def _statements(lines: list[str]) -> Iterator[tuple[range, dict[str, Any]]]:
    """Each header and each key of a valid file, with its lines. A value may go on over several."""
    first = 1
    for last in range(1, len(lines) + 1):
        try:
            statement = tomllib.loads("\n".join(lines[first - 1 : last]))
        except tomllib.TOMLDecodeError:
            if last - first >= MAX_VALUE_LINES:
                raise UsageError(f"line {first}: a value may have at most {MAX_VALUE_LINES} lines.") from None
            continue
        if statement:
            yield range(first, last + 1), statement
        first = last + 1


def _entry(lines: list[int], values: dict[str, str]) -> AcceptedFault:
    for key in ("cause", "reason"):
        if key not in values:
            raise UsageError(f'line {lines[0]}: this entry has no {key}. Add {key} = "...".')
    file, colon, name = values.pop("target", "").partition(":")
    return AcceptedFault(**values, target=file and os.path.normpath(file) + colon + name, lines=tuple(lines))


def _check_value(key: str, value: object, line: int) -> None:
    if key not in KEYS:
        raise UsageError(f"line {line}: {unknown_name('key', key, KEYS)}")
    if not isinstance(value, str) or not value.strip():
        raise UsageError(f"line {line}: {key} must be text in quotes, and not empty. It is {shorten(repr(value))}.")
    if key != "reason" and ":" not in value:
        example = "layouts:wrong:instance_norm:model.1" if key == "cause" else "my_ops.py:pooling"
        raise UsageError(f"line {line}: {shorten(value)!r} is no {key}. One looks like {example!r}.")


def _entries(lines: list[str]) -> list[AcceptedFault]:
    tables: list[tuple[list[int], dict[str, str]]] = []
    for place, statement in _statements(lines):
        if statement == {"accept": [{}]}:
            tables.append((list(place), {}))
            continue
        if not tables or lines[place[0] - 1].lstrip().startswith("["):
            raise UsageError(f"line {place[0]}: each entry must begin with a line {HEADER}.")
        ((key, value),) = statement.items()
        _check_value(key, value, place[0])
        tables[-1][0].extend(place)
        tables[-1][1][key] = value.strip()
    return [_entry(*table) for table in tables]


@dataclass(frozen=True)
class AcceptFile:
    """With no `path`, nothing is accepted."""

    path: Path | None = None
    text: str = ""
    entries: list[AcceptedFault] = field(default_factory=list)

    @classmethod
    def read(cls, path: Path | None, *, will_update: bool = False) -> "AcceptFile":
        if path is None:
            return cls()
        path = path.expanduser()
        if not path.exists():
            if will_update:
                return cls(path)
            raise UsageError(f"The accept file {path} does not exist. Correct its name, or update it to create it.")
        content = read_limited(path, MAX_FILE_BYTES)
        try:
            text = content.decode("utf-8")
        except UnicodeDecodeError as error:
            line = content[: error.start].count(b"\n") + 1
            raise UsageError(f"{path}, line {line}: this is not UTF-8, which TOML must be. Save it as UTF-8.") from None
        plain = text.removeprefix(BOM).replace("\r\n", "\n")
        try:
            tomllib.loads(plain + "\n")  # with the newline, a mistake in the last line is given its number too
            return cls(path, text, _entries(plain.split("\n")))
        except (tomllib.TOMLDecodeError, RecursionError) as error:
            raise UsageError(f"{path} is not valid TOML: {shorten(str(error))}.") from None
        except UsageError as error:
            raise UsageError(f"{path}, {error}") from None

    @property
    def folder(self) -> Path:
        """The one from which targets are named."""
        return self.path.absolute().parent if self.path else Path.cwd()

    def update(self, add: Iterable[AcceptedFault], remove: Iterable[AcceptedFault]) -> None:
        """Every other line stays as it is, comments among them."""
        assert self.path
        if self.path.exists() and read_limited(self.path, MAX_FILE_BYTES) != self.text.encode():
            raise UsageError(f"{self.path} was edited during the run, so it was not updated. Run this again.")
        newline = "\r\n" if "\r\n" in self.text else "\n"
        lines = (self.text or INTRODUCTION).removeprefix(BOM).split("\n")
        dropped = {line for entry in remove for line in entry.lines}
        dropped |= {line + 1 for line in dropped if line < len(lines) - 1 and not lines[line].strip()}
        text = "\n".join(line for number, line in enumerate(lines, 1) if number not in dropped)
        for entry in add:
            text = text.rstrip("\r\n") + f"\n\n{entry}\n".replace("\n", newline)
        text = BOM + text if self.text.startswith(BOM) else text
        if text != self.text:
            try:
                write_atomically(self.path.resolve(), text)
            except OSError as error:
                raise UsageError(f"Cannot write {self.path}: {error.strerror}.") from None
