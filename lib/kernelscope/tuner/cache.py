"""Remembered picks: in memory, and under a name on disk.

Each pick on disk is a file of its own that is renamed into place. Writers thus need no lock, cannot lose each other's
picks, and leave nothing half written when they are killed.
"""

import json
import re
import warnings
from collections.abc import Hashable
from dataclasses import asdict, dataclass
from pathlib import Path

import torch

from kernelscope.errors import UsageError, shorten
from kernelscope.files import read_limited, write_atomically
from kernelscope.kernels.build import cache_folder
from kernelscope.measure import machine
from kernelscope.tuner.keys import digest

FORMAT = "kernelscope.pick"
FORMAT_VERSION = 1
MAX_FILE_BYTES = 2**16
MAX_ENTRIES_IN_MEMORY = 4096


@dataclass(frozen=True)
class Pick:
    chunk_size: int
    writes_arguments: bool
    doubt: str = ""  # why its answer could not be judged. Such a pick is kept in memory only


def _checked_name(name: object) -> str:
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w. -]{0,59}", name.strip()):
        raise UsageError(
            f"cache takes a name of up to 60 letters, digits, dots, dashes or spaces, such as 'pairformer', not "
            f"{shorten(repr(name))}. To choose the folder, set KERNELSCOPE_CACHE."
        )
    return name.strip().lower()


class Picks:
    def __init__(self, name: str | None) -> None:
        self._name = None if name is None else _checked_name(name)
        self._entries: dict[Hashable, Pick] = {}

    def get(self, key: Hashable, maximum: int) -> Pick | None:
        pick = self._entries.get(key)
        if pick is None and self._name and (pick := self._read(key, maximum)):
            self._keep(key, pick)
        return pick

    def put(self, key: Hashable, pick: Pick, function: str) -> None:
        self._keep(key, pick)
        if self._name and not pick.doubt:
            entry = {"format": FORMAT, "format_version": FORMAT_VERSION, "function": function, **asdict(pick)}
            del entry["doubt"]
            try:
                write_atomically(self._path(key), json.dumps(entry) + "\n")
            except OSError as error:
                warnings.warn(f"The pick is kept in memory only, since it cannot be saved: {error}", stacklevel=2)

    def _keep(self, key: Hashable, pick: Pick) -> None:
        self._entries[key] = pick
        if len(self._entries) > MAX_ENTRIES_IN_MEMORY:
            self._entries.pop(next(iter(self._entries)), None)

    def _path(self, key: Hashable) -> Path:
        """A home folder may be shared by machines of several kinds."""
        gpu = torch.cuda.get_device_name() if "device(type='cuda'" in repr(key) else None
        name = digest((key, machine.cpu_name(), gpu, str(torch.__version__)))
        return cache_folder() / "picks" / f"v{FORMAT_VERSION}" / str(self._name) / f"{name}.json"

    def _read(self, key: Hashable, maximum: int) -> Pick | None:
        """A file that is missing or damaged is a miss, and the next search replaces it."""
        try:
            entry = json.loads(read_limited(self._path(key), MAX_FILE_BYTES))
            size = entry["chunk_size"]
            valid = (entry["format"], entry["format_version"]) == (FORMAT, FORMAT_VERSION) and type(size) is int
            return Pick(size, bool(entry["writes_arguments"])) if valid and 1 <= size <= maximum else None
        except (ValueError, TypeError, KeyError, RecursionError):
            return None
