"""Reading and writing files: with a size limit, atomically, and never over something of the user's."""

import os
import re
import shutil
import uuid
from contextlib import suppress
from pathlib import Path

from kernelscope.errors import UsageError
from kernelscope.quantities import format_bytes

PathLike = str | os.PathLike[str]

# Every file that kernelscope writes names itself within this many bytes of its start.
SIGNATURE_BYTES = 400
PAGE_SIGNATURE = r'(?is)\s*<!doctype html>.*<meta name="generator" content="kernelscope">'

# GitHub Actions names a file here. Every command of a step adds its part to that file.
STEP_SUMMARY_VARIABLE = "GITHUB_STEP_SUMMARY"


def read_limited(path: PathLike, limit: int) -> bytes:
    try:
        with Path(path).expanduser().open("rb") as file:
            content = file.read(limit + 1)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    if len(content) > limit:
        raise UsageError(f"{path} is over the limit of {format_bytes(limit)} for this kind of file.")
    return content


def write_atomically(path: Path, text: str) -> None:
    """Readers see the old content or the new, even if the writer is killed."""
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")
        with suppress(FileNotFoundError):
            shutil.copymode(path, partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def check_own(path: PathLike, signature: str, *, overwrite: bool | None = None) -> Path:
    """Refuse a file that is not empty and does not begin as the pattern `signature` says, unless `overwrite` is true.

    `overwrite` is None where the user has no such argument, as in a command.
    """
    destination = Path(path).expanduser().resolve()
    if not os.path.exists(destination):
        return destination
    if not destination.is_file():
        raise UsageError(f"Cannot write {path}: it is a folder or a device. Give a file name.")
    try:
        with destination.open("rb") as file:
            start = file.read(SIGNATURE_BYTES)
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}.") from None
    if start and not re.match(signature, start.decode("utf-8-sig", errors="replace")) and not overwrite:
        remedy = "Give another name." if overwrite is None else "Give another name, or overwrite=True."
        raise UsageError(f"{path} exists and holds something else. {remedy}")
    return destination


def write_own(path: PathLike, text: str, *, signature: str, overwrite: bool | None = None) -> None:
    destination = check_own(path, signature, overwrite=overwrite)
    try:
        write_atomically(destination, text)
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}.") from None


def _is_step_summary(path: Path) -> bool:
    named = os.environ.get(STEP_SUMMARY_VARIABLE, "")
    return bool(named) and Path(named).resolve() == path.expanduser().resolve()


def check_markdown(path: Path, signature: str) -> Path:
    """Refuse, before the work, a file that `write_markdown` would refuse after it."""
    return check_own(path, signature, overwrite=True if _is_step_summary(path) else None)


def write_markdown(path: Path, text: str, *, signature: str) -> None:
    """GitHub's step summary is added to. Any other file is replaced, if it is an earlier one of ours."""
    if not _is_step_summary(path):
        write_own(path, text, signature=signature)
        return
    try:
        with path.expanduser().open("a", encoding="utf-8", errors="backslashreplace") as file:
            file.write(f"\n\n{text}" if file.tell() else text)
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}.") from None
