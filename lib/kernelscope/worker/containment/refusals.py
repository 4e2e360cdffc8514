"""What a worker was not allowed to do. It is noted in a file, so it is known even if the call hides the error."""

import errno
import os
from pathlib import Path
from typing import NoReturn

from kernelscope.worker.containment.places import WRITABLE_VARIABLE
from kernelscope.worker.folders import root

LEAVE_IT_OUT = "This is no fault in your code. Leave that out of the call that you check"

_own_record: list[Path] = []


def record_of(pid: int) -> Path:
    return root.path / f"{pid}.refused"


def start_record() -> None:
    _own_record[:] = [record_of(os.getpid())]
    _own_record[0].write_text("")


def of_a_file(act: str, path: str, why: str) -> str:
    advice = f"{LEAVE_IT_OUT}, or set {WRITABLE_VARIABLE}={os.path.dirname(path)} to let every run change that folder"
    return f"tried to {act} {path} {why}, which a check does not allow. {advice}"


def of_a_connection(address: object) -> str:
    return f"tried to connect to {address}, which a check does not allow. {LEAVE_IT_OUT}"


def note(message: str, record: Path | None = None) -> None:
    """The message goes on from "the call"."""
    descriptor = os.open(record or _own_record[0], os.O_WRONLY | os.O_APPEND)
    os.write(descriptor, message.encode(errors="backslashreplace") + b"\0")
    os.close(descriptor)


def refuse(message: str) -> NoReturn:
    note(message)
    raise PermissionError(errno.EACCES, f"The call {message}")


def first_of(pid: int) -> str:
    """Nothing if that worker has been refused nothing."""
    try:
        return record_of(pid).read_bytes().partition(b"\0")[0].decode(errors="replace")
    except FileNotFoundError:
        return ""
