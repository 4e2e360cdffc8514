"""Where a run is written, such that it never damages an earlier run or anything else of the user's."""

import fcntl
import html
import json
import os
import re
import shutil
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime
from itertools import count
from pathlib import Path

from kernelscope.errors import UsageError

REPORTS = Path("reports")
LATEST, EARLIER, INDEX = "latest", "earlier", "index.html"
UNFINISHED = ".unfinished-"

# What file browsers and JupyterLab leave in a folder that was only looked at.
LITTER = {".DS_Store", "Thumbs.db", ".ipynb_checkpoints"}


def manifest(names: Sequence[str]) -> str:
    """What the index page carries, so that a run's files can be told from any others."""
    return json.dumps(list(names))


def run_files(folder: Path) -> set[str]:
    with suppress(OSError, ValueError, TypeError), (folder / INDEX).open(encoding="utf-8") as index:
        if match := re.search(r'<meta name="kernelscope-run" content="([^"]*)">', index.read(2**16)):
            names = json.loads(html.unescape(match[1]))
            return {INDEX, *(f"{name}.{kind}" for name in names for kind in ("html", "ipynb", "json"))}
    return set()


def _new_dated(parent: Path, when: datetime) -> Path:
    for number in count(1):
        folder = parent / (when.strftime("%Y-%m-%d_%H%M%S") + (f"-{number}" if number > 1 else ""))
        with suppress(FileExistsError):
            folder.mkdir()
            break
    return folder


def _check_free(out: Path) -> None:
    own = run_files(out)
    allowed = LITTER | own | ({EARLIER} if own else set())
    foreign = sorted(name for name in os.listdir(out) if name not in allowed and not name.startswith(UNFINISHED))
    if foreign:
        raise UsageError(f"--out {out} holds {foreign[0]!r}, which is not part of a run. Give a new or empty folder.")


class RunFolder:
    """A run is written to a hidden folder, and takes its place only when it has finished."""

    def __init__(self, out: Path | None) -> None:
        self.out, self.started = out, datetime.now()
        self.parent = (out or REPORTS).expanduser()
        self.staging = self.parent.resolve() / f"{UNFINISHED}{uuid.uuid4().hex[:8]}"
        self._created = not self.parent.exists()
        try:
            self.parent.mkdir(parents=True, exist_ok=True)
            if out:
                _check_free(self.parent)
            self.staging.mkdir()
        except OSError as error:
            raise UsageError(f"Cannot write a run to {self.parent}: {error.strerror}.") from None

    def discard(self) -> None:
        shutil.rmtree(self.staging, ignore_errors=True)
        if self._created:
            with suppress(OSError):  # not empty: this run or another has finished there
                self.parent.rmdir()

    def publish(self) -> Path:
        """Returns the run's folder."""
        with self._locked():
            folder = self.parent if self.out else _new_dated(self.parent, self.started)
            if earlier := run_files(folder):
                (folder / EARLIER).mkdir(exist_ok=True)
                written = datetime.fromtimestamp((folder / INDEX).stat().st_mtime)
                _move(folder, earlier, _new_dated(folder / EARLIER, written))
            _move(self.staging, run_files(self.staging), folder)
            latest = self.parent / LATEST
            if not self.out and (latest.is_symlink() or not latest.exists()):
                (self.staging / LATEST).symlink_to(folder.name)
                (self.staging / LATEST).replace(latest)
        return folder

    @contextmanager
    def _locked(self) -> Iterator[None]:
        descriptor = os.open(self.parent, os.O_RDONLY)
        try:
            with suppress(OSError):  # some network file systems have no locks
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield
        finally:
            os.close(descriptor)


def _move(source: Path, names: set[str], destination: Path) -> None:
    for name in sorted(names & set(os.listdir(source)), key=lambda name: name == INDEX):
        (source / name).rename(destination / name)
