"""The places that a worker may really change. Every other is the user's."""

import glob
import os
from collections.abc import Iterable

from kernelscope.kernels.build import cache_folder
from kernelscope.worker.folders import root

WRITABLE_VARIABLE = "KERNELSCOPE_WRITABLE"

# A new DataLoader needs new segments and semaphores there. Those that exist are the user's.
SHARED_MEMORY = "/dev/shm"

# GPU drivers open their nodes for writing, and name their threads through /proc. A worker has no terminal.
DEVICES = (
    "/dev/null",
    "/dev/zero",
    "/dev/full",
    "/dev/tty",
    "/dev/nvidia*",
    "/dev/dri",
    "/dev/dxg",
    "/dev/kfd",
    "/proc",
)

# The sockets of services that only answer: for the names of users, and of NVIDIA's driver.
SERVICES = ("/run/nscd", "/run/systemd/userdb", "/var/lib/sss", "/run/nvidia-persistenced", "/tmp/nvidia-mps")


def lasting_folders() -> list[str]:
    """What is written in these outlives the worker."""
    opened = filter(None, os.environ.get(WRITABLE_VARIABLE, "").split(os.pathsep))
    return [os.path.realpath(os.path.expanduser(folder)) for folder in (str(cache_folder()), *opened)]


def writable() -> list[str]:
    return [str(root.path), *lasting_folders(), *(node for pattern in DEVICES for node in glob.glob(pattern))]


def is_within(path: str, places: Iterable[str]) -> bool:
    return any(path == place or path.startswith(place.rstrip("/") + "/") for place in places)
