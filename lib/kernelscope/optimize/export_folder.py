"""The folder of an export: its files, and putting it in place without the loss of anything."""

import hashlib
import json
import shutil
import tempfile
import textwrap
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from kernelscope.errors import UsageError
from kernelscope.files import PathLike
from kernelscope.plans.code import WIDTH, definitions
from kernelscope.plans.loader import MANIFEST
from kernelscope.plans.plan import IN_PIECES, Step

FORMAT, FORMAT_VERSION = "kernelscope.export", 1
LOADER = "load.py"

USE = """    import runpy
    model = runpy.run_path("THIS_FOLDER/load.py")["load"]()

It takes NumPy arrays or torch tensors, and answers in kind. A call outside the proof raises a ValueError."""


def loader_code(notes: Sequence[str], pieces: Step | None) -> str:
    settings = "".join(f", {name}={value!r}" for name, value in pieces.settings.items()) if pieces else ""
    cutter = IN_PIECES[pieces.kind] if pieces else ""
    in_pieces = f", lambda run, given: {cutter}(run, given{settings})" if pieces else ""
    comments = [f"# {row}" for note in notes for row in textwrap.wrap(note, WIDTH)]
    load = f"def load(threads=None):\n    return open_export(Path(__file__).parent, threads{in_pieces})\n"
    code = definitions(["open_export", cutter])
    return "\n".join([*comments, f'"""A frozen model. To use it:\n\n{USE}\n"""\n', code, "", load])


def _digest(file: Path) -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()


def _is_an_untouched_export(folder: Path) -> bool:
    with suppress(OSError, ValueError, LookupError, TypeError):
        manifest = json.loads((folder / MANIFEST).read_bytes())
        files = [each for each in folder.iterdir() if each.name not in (MANIFEST, "__pycache__")]
        return manifest["format"] == FORMAT and all(manifest["files"][each.name] == _digest(each) for each in files)
    return False


def check_folder(folder: PathLike) -> Path:
    """It must be new, empty, or an earlier export in which nothing was changed or added."""
    destination = Path(folder).expanduser().resolve()
    if Path.cwd().is_relative_to(destination):
        raise UsageError(f"{folder} holds the working directory. Give a new folder, such as {Path(folder) / 'export'}.")
    is_free = not destination.exists() or (destination.is_dir() and not any(destination.iterdir()))
    if not (is_free or _is_an_untouched_export(destination)):
        raise UsageError(f"{folder} exists and holds something other than an unchanged export. Give another folder.")
    return destination


def write_folder(folder: PathLike, files: Mapping[str, bytes], manifest: Mapping[str, Any]) -> Path:
    """It is made beside its place and then renamed, so nobody sees a part of it."""
    destination = check_folder(folder)
    try:
        destination.parent.mkdir(parents=True, exist_ok=True)
        work = Path(tempfile.mkdtemp(prefix=".partial-", dir=destination.parent))
        new, old = work / "new", work / "old"
        try:
            new.mkdir()
            for name, content in files.items():
                (new / name).write_bytes(content)
            head = {"format": FORMAT, "format_version": FORMAT_VERSION, "files": {n: _digest(new / n) for n in files}}
            (new / MANIFEST).write_text(json.dumps(head | dict(manifest), indent=1))
            with suppress(FileNotFoundError):
                destination.rename(old)
            new.rename(destination)
        finally:
            if old.exists() and not destination.exists():
                old.rename(destination)
            shutil.rmtree(work)
    except OSError as error:
        raise UsageError(f"Cannot write {folder}: {error.strerror}.") from None
    return destination
