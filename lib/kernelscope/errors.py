"""Errors meant for users. Each says what was given, why it cannot work, and what to do."""

import difflib
import sysconfig
import traceback
from collections.abc import Iterable
from pathlib import Path

from kernelscope.cells import cell_line

# An exception's text can hold a whole tensor.
MAX_QUOTED_CHARACTERS = 400


class KernelscopeError(Exception):
    """The base of every error that kernelscope raises on purpose."""

    def _render_traceback_(self) -> list[str]:
        # IPython shows this in place of a traceback through the library.
        return [f"KernelscopeError: {self}"]


class UsageError(KernelscopeError, ValueError):
    """A wrong argument, parameter, file or target."""


class KernelError(KernelscopeError, RuntimeError):
    """A kernel cannot be built or rejects its operands. It is a RuntimeError, as torch's own rejections are."""


def shorten(text: str) -> str:
    line = " ".join(text.split())
    return line if len(line) <= MAX_QUOTED_CHARACTERS else line[:MAX_QUOTED_CHARACTERS] + "…"


def unknown_name(what: str, name: str, known: Iterable[str]) -> UsageError:
    names = sorted(known)
    nearest = difflib.get_close_matches(name.lower(), names, n=1, cutoff=0.5)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return UsageError(f"Unknown {what} {shorten(name)!r}.{hint} Known: {shorten(', '.join(names)) or 'none'}.")


def describe_exception(error: BaseException) -> str:
    """One line on an exception from the user's code, with the last of their own lines that it passed through."""
    libraries = (str(Path(__file__).parent), sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"), "<frozen")
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(libraries)]
    text = f"{type(error).__name__}: {shorten(str(error))}"
    if not frames:
        return text
    file, line = frames[-1].filename, frames[-1].lineno
    return f"{text} ({cell_line(file, line) or f'{Path(file).name}, line {line}'})"
