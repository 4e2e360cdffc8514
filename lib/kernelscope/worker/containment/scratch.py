"""The files as a worker sees them: the user's own, and over them what the call has written, renamed and removed."""

import errno
import itertools
import os
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from shutil import copyfileobj, rmtree
from types import SimpleNamespace
from typing import Any, NoReturn

from kernelscope.quantities import format_bytes
from kernelscope.worker.containment import places, refusals

# A file that is changed in place is copied first, in every run.
MAX_COPIED_BYTES = 256 * 2**20

MAX_LINKS = 40

# The functions of `os`, and `open`, as they are before a worker redirects them.
real = SimpleNamespace(**{**vars(os), "open_file": open})


def fail(code: int, path: str) -> NoReturn:
    raise OSError(code, os.strerror(code), path)


def mode_of(location: str) -> int:
    """0 if nothing is there."""
    try:
        return int(real.lstat(location).st_mode)
    except (FileNotFoundError, NotADirectoryError):
        return 0


def copy_file(source: str, target: str) -> None:
    with real.open_file(source, "rb") as old, real.open_file(target, "wb") as new:
        copyfileobj(old, new)
    facts = real.stat(source)
    real.chmod(target, stat.S_IMODE(facts.st_mode))
    real.utime(target, ns=(facts.st_atime_ns, facts.st_mtime_ns))


def _delete(location: str) -> None:
    if stat.S_ISDIR(mode_of(location)):
        rmtree(location, ignore_errors=True)
    else:
        real.unlink(location)


class Scratch:
    """A `path` is absolute and free of links, and is what the call says. A `location` is where that really is.

    Only what lies in the current layer is changed in place. All else, a template's files too, is copied there first.
    """

    def __init__(self) -> None:
        self.changes: dict[str, str] = {}  # the location of each path that has changed
        self.working_folders: dict[str, str] = {}  # the path of each location that the call has changed into
        self._names = itertools.count()
        self._folders_made: set[str] = set()
        self._temporary: set[str] = set()
        self._writable: list[str] = []
        self._folder = self._layer = self._nowhere = ""
        self._left = ""  # the working folder at the start of a run that has changed it
        self._runs = self._pid = 0

    def move_to(self, folder: Path) -> None:
        """For each new worker."""
        self._folder, self._nowhere = str(folder), str(folder / "nothing")
        self._writable, self._pid, self._runs = places.writable(), os.getpid(), 0
        self._layer = f"{folder}/start"

    @contextmanager
    def one_run(self) -> Iterator[None]:
        """Afterwards the files are as they were before."""
        if not self._runs:
            self._before, self._left = (dict(self.changes), self._layer), ""
            self._layer = f"{self._folder}/run{next(self._names)}"
        self._runs += 1
        try:
            yield
        finally:
            self._runs -= 1
            if not self._runs:
                used = self._layer
                self.changes, self._layer = self._before
                if self._left:
                    real.chdir(self._left)
                for location in filter(mode_of, (used, *self._temporary)):
                    _delete(location)
                self._temporary.clear()

    def note_if_temporary(self, given: Any) -> None:
        """What a run makes in the temporary folder under a fixed name is real, and is deleted afterwards."""
        if self._runs and isinstance(given, str | os.PathLike):
            folder, name = os.path.split(path := os.path.abspath(given))
            if folder == tempfile.tempdir and not (mode_of(path) or name.startswith("torchinductor_")):
                self._temporary.add(path)

    def remember_working_folder(self) -> None:
        self._left = self._left or real.getcwd()

    def working_folder(self) -> str:
        location: str = real.getcwd()
        return self.working_folders.get(location, location)

    def location(self, path: str) -> str:
        start = path
        while start and start not in self.changes:
            start = start.rpartition("/")[0]
        return self.changes[start] + path[len(start) :] if start else path

    def resolve(self, given: str, *, follow: bool = True) -> str:
        """The path. With `follow`, a link at its end is followed too."""
        waiting = (given if given.startswith("/") else f"{self.working_folder()}/{given}").split("/")[::-1]
        path, links = "", 0
        while waiting:
            name = waiting.pop()
            if name == "..":
                path = path.rpartition("/")[0]
            elif name not in ("", "."):
                location = self.location(f"{path}/{name}")
                if (follow or any(waiting)) and stat.S_ISLNK(mode_of(location)):
                    if (links := links + 1) > MAX_LINKS:
                        fail(errno.ELOOP, given)
                    target = real.readlink(location)
                    waiting += target.split("/")[::-1]
                    path = "" if target.startswith("/") else path
                else:
                    path = f"{path}/{name}"
        return path or "/"

    def is_writable(self, path: str) -> bool:
        return places.is_within(path, self._writable)

    def mode(self, path: str) -> int:
        return mode_of(self.location(path))

    def names_in(self, path: str) -> list[str]:
        names = dict.fromkeys(real.listdir(self.location(path)), True)
        for changed, location in self.changes.items():
            if os.path.dirname(changed) == path:
                names[os.path.basename(changed)] = bool(mode_of(location))
        return [name for name, exists in names.items() if exists]

    def new_location(self, path: str) -> str:
        """It has the path's own name, which torch.save writes into the file."""
        folder = f"{self._layer}/{next(self._names)}"
        with suppress(FileExistsError):
            real.mkdir(self._layer)
        real.mkdir(folder)
        return f"{folder}/{os.path.basename(path)}"

    def _check_folder_of(self, path: str, act: str) -> None:
        if os.getpid() != self._pid:  # the worker would never learn of it
            refusals.refuse(refusals.of_a_file(act, path, "from another process"))
        folder = os.path.dirname(path)
        if not self.mode(folder) and folder in self._folders_made and folder not in self.changes:
            real.mkdir(self.make(folder))  # a library may remember that it made this in an earlier run
        if not stat.S_ISDIR(mode := self.mode(folder)):
            fail(errno.ENOTDIR if mode else errno.ENOENT, path)

    def _put(self, path: str, location: str) -> str:
        for inner in [each for each in self.changes if each.startswith(f"{path}/")]:
            del self.changes[inner]
        self.changes[path] = location
        return location

    def make(self, path: str) -> str:
        """The location for a new folder or link."""
        if self.mode(path):
            fail(errno.EEXIST, path)
        self._check_folder_of(path, "make")
        self._folders_made.add(path)
        return self._put(path, self.new_location(path))

    def for_writing(self, path: str, flags: int = 0) -> str:
        """The location that may be opened with these flags."""
        location = self.location(path)
        mode = mode_of(location)
        if mode and flags & os.O_CREAT and flags & os.O_EXCL:
            fail(errno.EEXIST, path)
        if not (mode or flags & os.O_CREAT):
            fail(errno.ENOENT, path)
        self._check_folder_of(path, "write")
        if mode and location.startswith(f"{self._layer}/"):
            return location
        if stat.S_ISDIR(mode):
            fail(errno.EISDIR, path)
        if mode and not stat.S_ISREG(mode):
            refusals.refuse(refusals.of_a_file("write", path, "(a pipe or a device)"))
        own = self.new_location(path)
        if mode and flags & os.O_TRUNC:
            real.close(real.open(own, os.O_CREAT, stat.S_IMODE(mode)))
        elif mode:
            if real.stat(location).st_size > MAX_COPIED_BYTES:
                refusals.refuse(refusals.of_a_file("change", path, f"(over {format_bytes(MAX_COPIED_BYTES)}) in place"))
            copy_file(location, own)
        self.changes[path] = own
        return own

    def _check_removable(self, path: str, *, as_folder: bool) -> None:
        if not (mode := self.mode(path)):
            fail(errno.ENOENT, path)
        if stat.S_ISDIR(mode) != as_folder:
            fail(errno.ENOTDIR if as_folder else errno.EISDIR, path)
        if as_folder and self.names_in(path):
            fail(errno.ENOTEMPTY, path)

    def remove(self, path: str, *, as_folder: bool) -> None:
        self._check_removable(path, as_folder=as_folder)
        self._check_folder_of(path, "remove")
        self._put(path, self._nowhere)

    def rename(self, old: str, new: str) -> None:
        if not (mode := self.mode(old)):
            fail(errno.ENOENT, old)
        if new == old:
            return
        if new.startswith(f"{old}/"):
            fail(errno.EINVAL, new)
        if self.mode(new):
            self._check_removable(new, as_folder=stat.S_ISDIR(mode))
        self._check_folder_of(new, "rename")
        inner = {new + each[len(old) :]: at for each, at in self.changes.items() if each.startswith(f"{old}/")}
        location = self.location(old)
        if self.is_writable(old):  # it has to leave its folder for good
            real.rename(location, location := self.new_location(new))
        else:
            self._put(old, self._nowhere)
        self._put(new, location)
        self.changes.update(inner)

    def replace_location(self, old: str, new: str) -> None:
        """For a file that was open at the fork, and has been copied."""
        paths = [path for path, location in self.changes.items() if location == old]
        self.changes.update(dict.fromkeys(paths or ([] if self.is_writable(old) else [old]), new))


scratch = Scratch()
