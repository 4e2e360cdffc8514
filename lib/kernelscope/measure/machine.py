"""What this process may use, and the facts saved with every result. None of them names a host, user or path."""

import math
import os
import platform
import re
from collections.abc import Iterator
from datetime import UTC, datetime
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil
import torch

from kernelscope.measure.devices import gpu, gpu_in_use, gpus_in_use

CGROUPS = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")

# Settings that change what a thread or an allocation costs.
TIMING_VARIABLES = (
    "ATEN_CPU_CAPABILITY",
    "GOMP_SPINCOUNT",
    "KMP_BLOCKTIME",
    "MALLOC_MMAP_THRESHOLD_",
    "MKL_NUM_THREADS",
    "OMP_NUM_THREADS",
    "OMP_PROC_BIND",
    "OMP_WAIT_POLICY",
)


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def _cgroup_folders(controller: str) -> Iterator[Path]:
    """This process's control group and those above it, in version 1 or 2: a limit on any of them binds."""
    for line in _text(OWN_CGROUPS).splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            root = CGROUPS / controller if controllers else CGROUPS
            relative = Path(group.lstrip("/"))
            yield from (root / folder for folder in (relative, *relative.parents))


def _cores_by_affinity() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def can_run_threads_at_once() -> bool:
    """Whether two threads can race. A CPU quota does not prevent that: it limits their time, and not their cores."""
    return _cores_by_affinity() > 1


def usable_cores() -> int:
    """The cores that affinity and a container's CPU quota leave to this process."""
    cores = _cores_by_affinity()
    for folder in _cgroup_folders("cpu"):
        words = "".join(_text(folder / name) for name in ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")).split()
        if len(words) == 2 and words[0].isdigit():
            cores = min(cores, max(1, math.floor(int(words[0]) / int(words[1]))))
    return cores


def free_memory() -> int:
    """Bytes that can be allocated now, within a container's limit."""
    free = psutil.virtual_memory().available
    for folder in _cgroup_folders("memory"):
        limit = (_text(folder / "memory.max") or _text(folder / "memory.limit_in_bytes")).strip()
        used = (_text(folder / "memory.current") or _text(folder / "memory.usage_in_bytes")).strip()
        if limit.isdigit() and used.isdigit():
            reclaimable = re.findall(r"^(?:total_)?inactive_file (\d+)", _text(folder / "memory.stat"), re.MULTILINE)
            free = min(free, int(limit) - int(used) + max(map(int, reclaimable), default=0))
    return max(free, 0)


@cache
def cpu_name() -> str:
    match = re.search(r"^model name\s*:\s*(.+)", _text(Path("/proc/cpuinfo")), re.MULTILINE)
    return match[1] if match else platform.processor() or platform.machine()


@cache
def cpu_capability() -> str:
    """The vector instructions that torch uses here, such as AVX2."""
    match = re.search(r"CPU capability usage: (.+)", torch.__config__.show())
    return match[1].strip() if match else "unknown"


@cache
def _own_version() -> str:
    try:
        return metadata.version("kernelscope")
    except metadata.PackageNotFoundError:
        return "not installed"


def facts() -> dict[str, Any]:
    return {
        "cpu": cpu_name(),
        "cpu_capability": cpu_capability(),
        "cores": usable_cores(),
        "threads": torch.get_num_threads(),
        "memory_bytes": psutil.virtual_memory().total,
        "gpu": gpu().get_device_name(*gpus_in_use()[:1]) if gpu_in_use() else None,
        "system": f"{platform.system()} {platform.machine()}",
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "kernelscope": _own_version(),
        "environment": {name: os.environ[name] for name in TIMING_VARIABLES if name in os.environ},
        "date": datetime.now(UTC).isoformat(timespec="seconds"),
    }
