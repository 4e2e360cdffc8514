"""Python's functions for files, and those of torch and safetensors, made to go through the scratch folder.

Whatever gets past them reaches the system's guard, and is refused.
"""

import builtins
import errno
import io
import logging
import os
import posix
import re
import shutil
import socket
import stat
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial, update_wrapper
from importlib import import_module
from types import ModuleType
from typing import Any

import torch

from kernelscope.call.walk import is_the_users
from kernelscope.worker.containment import refusals
from kernelscope.worker.containment.places import SHARED_MEMORY
from kernelscope.worker.containment.scratch import copy_file, fail, real, scratch
from kernelscope.worker.containment.seccomp import WRITING_FLAGS

Function = Callable[..., Any]

ANEW = os.O_CREAT | os.O_TRUNC
PRIVATE = 0o700  # tempfile makes its folders so, and its files with O_EXCL. Their names never recur

SAFETENSORS_USERS = ("safetensors.torch", "safetensors.numpy", "transformers.modeling_utils")


class _Redirected:
    """Like the built-in function that it replaces, it does not become a method when a class holds it."""

    def __init__(self, usual: Function, instead: Function) -> None:
        update_wrapper(self, usual)
        self._usual, self._instead = usual, instead

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs and any(name.endswith("dir_fd") and value is not None for name, value in kwargs.items()):
            return self._usual(*args, **kwargs)
        return self._instead(self._usual, *args, **kwargs)

    def __reduce__(self) -> str:
        return self._usual.__name__


def _is_a_path(given: Any) -> bool:
    return isinstance(given, str | bytes | os.PathLike) and bool(os.fspath(given))


def _users_path(given: Any, *, follow: bool = True) -> str | None:
    """None for a descriptor, and for a place that a worker may really change."""
    if not _is_a_path(given):
        return None
    path = scratch.resolve(os.fsdecode(given), follow=follow)
    return None if scratch.is_writable(path) else path


def _to_read(given: Any, *, follow: bool = True) -> Any:
    if not (scratch.changes and _is_a_path(given)) or os.fsdecode(given).startswith(("/proc/", "/dev/fd/", "/dev/std")):
        return given
    location = scratch.location(scratch.resolve(os.fsdecode(given), follow=follow))
    return os.fsencode(location) if isinstance(given, bytes) else location


def _to_open(given: Any, flags: int) -> Any:
    if not flags & WRITING_FLAGS:
        return _to_read(given)
    path = _users_path(given)
    if not (path or flags & os.O_EXCL):
        scratch.note_if_temporary(given)
    return scratch.for_writing(path, flags) if path else given


def _read(usual: Function, path: Any, *args: Any, follow: bool = True, **kwargs: Any) -> Any:
    try:
        return usual(_to_read(path, follow=follow and kwargs.get("follow_symlinks", True)), *args, **kwargs)
    except OSError as error:
        error.filename = os.fspath(path) if _is_a_path(path) else error.filename
        raise


def _open_descriptor(usual: Function, path: Any, flags: int, *args: Any, **kwargs: Any) -> Any:
    if flags & WRITING_FLAGS:
        return usual(_to_open(path, flags), flags, *args, **kwargs)
    return _read(usual, path, flags, *args, **kwargs)


def _open_file(usual: Function, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
    """Through an opener, so that the file keeps the name that it was given."""
    is_affected = scratch.changes or any(letter in mode for letter in "wxa+")
    has_opener = kwargs.get("opener") or len(args) > 5
    if is_affected and _is_a_path(file) and not has_opener:
        kwargs["opener"] = partial(_open_descriptor, real.open, mode=0o666)
    return usual(file, mode, *args, **kwargs)


def _list(usual: Function, path: Any = ".") -> Any:
    if not (scratch.changes and (own := _users_path(path))):
        return usual(path)
    return [os.fsencode(name) if isinstance(path, bytes) else name for name in scratch.names_in(own)]


class _Entry:
    """An `os.DirEntry`, which cannot be made in Python."""

    def __init__(self, folder: Any, name: Any) -> None:
        self.name, self.path = name, os.path.join(folder, name)

    def __fspath__(self) -> Any:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self.path, follow_symlinks=follow_symlinks)

    def inode(self) -> int:
        return os.lstat(self.path).st_ino

    def is_symlink(self) -> bool:
        return os.path.islink(self.path)

    def is_junction(self) -> bool:
        return False

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isdir(self.path) and (follow_symlinks or not self.is_symlink())

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isfile(self.path) and (follow_symlinks or not self.is_symlink())


class _Entries(Iterator[_Entry]):
    def __init__(self, folder: Any) -> None:
        self._entries = (_Entry(folder, name) for name in os.listdir(folder))

    def __next__(self) -> _Entry:
        return next(self._entries)

    def __enter__(self) -> "_Entries":
        return self

    def close(self, *_: object) -> None:
        self._entries.close()

    __exit__ = close


def _scan(usual: Function, path: Any = ".") -> Any:
    return _Entries(path) if scratch.changes and _users_path(path) else usual(path)


def _make(usual: Function, path: Any, *args: Any, **kwargs: Any) -> Any:
    own = _users_path(path, follow=False)
    if not own and args != (PRIVATE,):
        scratch.note_if_temporary(path)
    return usual(scratch.make(own) if own else path, *args, **kwargs)


def _symlink(usual: Function, src: Any, dst: Any, *args: Any, **kwargs: Any) -> Any:
    return _make(partial(usual, src), dst, *args, **kwargs)


def _link(usual: Function, src: Any, dst: Any, **kwargs: Any) -> Any:
    """A second name for a file of the user's would be a way to change it, so it is a copy."""
    if not (_users_path(src) or _users_path(dst)):
        return usual(src, dst, **kwargs)
    return _make(partial(copy_file, _to_read(src)), dst)


def _remove(usual: Function, path: Any, *, as_folder: bool = False, **kwargs: Any) -> Any:
    own = _users_path(path, follow=False)
    return scratch.remove(own, as_folder=as_folder) if own else usual(path, **kwargs)


def _rename(usual: Function, src: Any, dst: Any, **kwargs: Any) -> Any:
    old, new = _users_path(src, follow=False), _users_path(dst, follow=False)
    if new:
        return scratch.rename(old or scratch.resolve(os.fsdecode(src), follow=False), new)
    if not old:
        return usual(src, dst, **kwargs)
    if stat.S_ISDIR(scratch.mode(old)):
        fail(errno.EXDEV, old)  # shutil.move then copies it
    shutil.copy2(old, dst)
    return scratch.remove(old, as_folder=False)


def _change(usual: Function, path: Any, *args: Any, **kwargs: Any) -> Any:
    """Of a file's size, times or permissions. Those of a folder or a link are left as they are."""
    if not (own := _users_path(path, follow=kwargs.get("follow_symlinks", True))):
        return usual(path, *args, **kwargs)
    if stat.S_ISDIR(mode := scratch.mode(own)) or stat.S_ISLNK(mode):
        return None
    return usual(scratch.for_writing(own), *args, **kwargs)


def _change_folder(usual: Function, path: Any) -> None:
    own = _users_path(path)
    scratch.remember_working_folder()
    _read(usual, path)
    if own:
        scratch.working_folders[real.getcwd()] = own


def _at(position: int, keyword: str, flags: int) -> Function:
    """For compiled code that is given a path, at this position or under this keyword."""

    def redirected(usual: Function, *args: Any, **kwargs: Any) -> Any:
        if len(args) > position:
            args = (*args[:position], _to_open(args[position], flags), *args[position + 1 :])
        elif keyword in kwargs:
            kwargs[keyword] = _to_open(kwargs[keyword], flags)
        return usual(*args, **kwargs)

    return redirected


def _map_file(usual: Function, filename: Any, shared: bool = False, *args: Any, **kwargs: Any) -> Any:
    return usual(_to_open(filename, os.O_CREAT if shared else 0), shared, *args, **kwargs)


def _refuse_if_given_own_file(command: Any) -> None:
    """Another program would find the user's file, or none, in place of the one that the call has written."""
    text = str(command)
    for path in scratch.changes:
        if path in text or os.path.relpath(path) in re.split(r"[\s'\",=<>\[\]()]+", text):
            refusals.refuse(refusals.of_a_file("change", path, "and give it to another program"))


def _system(usual: Function, command: Any) -> Any:
    _refuse_if_given_own_file(command)
    return usual(command)


def _start_program(usual: Function, process: Any, args: Any, *others: Any, **kwargs: Any) -> Any:
    _refuse_if_given_own_file(args)
    return usual(process, args, *others, **kwargs)


def _connect(usual: Function, own: socket.socket, *args: Any) -> Any:
    if own.family in (socket.AF_INET, socket.AF_INET6):
        refusals.refuse(refusals.of_a_connection("{}:{}".format(*args[-1])))
    return usual(own, *args)


def _open_segment(usual: Function, path: str, flags: int, mode: int = 0o777) -> int:
    return os.open(f"{SHARED_MEMORY}/{path.lstrip('/')}", flags, mode)


def _remove_segment(usual: Function, path: str) -> None:
    os.unlink(f"{SHARED_MEMORY}/{path.lstrip('/')}")


OF_OS: dict[str, Function] = {
    **dict.fromkeys(("stat", "access", "statvfs", "listxattr", "getxattr"), _read),
    **dict.fromkeys(("lstat", "readlink"), partial(_read, follow=False)),
    **dict.fromkeys(("chmod", "chown", "utime", "truncate", "setxattr"), _change),
    **dict.fromkeys(("remove", "unlink"), _remove),
    **dict.fromkeys(("rename", "replace"), _rename),
    **dict.fromkeys(("mkdir", "mkfifo"), _make),
    "rmdir": partial(_remove, as_folder=True),
    "open": _open_descriptor,
    "listdir": _list,
    "scandir": _scan,
    "symlink": _symlink,
    "link": _link,
    "chdir": _change_folder,
    "getcwd": lambda usual: scratch.working_folder(),
    "system": _system,
}


def _redirect(owner: Any, name: str, instead: Function) -> None:
    usual = getattr(owner, name, None)
    if isinstance(usual, type):  # it must stay a class, since annotations use it
        setattr(owner, name, type(name, (), {"__new__": lambda _, *args, **kwargs: instead(usual, *args, **kwargs)}))
    elif usual:
        setattr(owner, name, _Redirected(usual, instead))


def _redirect_method(owner: type, name: str, instead: Function) -> None:
    usual = getattr(owner, name)
    setattr(owner, name, update_wrapper(lambda *args, **kwargs: instead(usual, *args, **kwargs), usual))


def _redirect_python() -> None:
    for name in filter(partial(hasattr, os), OF_OS):
        _redirect(os, name, OF_OS[name])
        setattr(posix, name, getattr(os, name))
        for able in (os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks, os.supports_effective_ids):
            if getattr(real, name) in able:
                able.add(getattr(os, name))
    _redirect(builtins, "open", _open_file)
    vars(io)["open"] = vars(sys.modules["_io"])["open"] = builtins.open
    # By descriptors of folders, it would pass the scratch folder by.
    vars(shutil).update(_use_fd_functions=False, _rmtree_impl=vars(shutil)["_rmtree_unsafe"])
    _redirect_method(subprocess.Popen, "__init__", _start_program)
    for name in ("connect", "connect_ex", "sendto"):
        _redirect_method(socket.socket, name, _connect)
    if sys.platform == "linux":
        _redirect(import_module("_posixshmem"), "shm_open", _open_segment)
        _redirect(import_module("_posixshmem"), "shm_unlink", _remove_segment)


def _redirect_libraries() -> None:
    _redirect_method(torch._C.PyTorchFileWriter, "__init__", _at(1, "", ANEW))
    _redirect_method(torch._C.PyTorchFileReader, "__init__", _at(1, "", 0))
    _redirect_method(torch._C.ScriptModule, "save", _at(1, "filename", ANEW))
    _redirect(torch._C, "import_ir_module", _at(1, "", 0))
    _redirect(torch, "from_file", _map_file)
    _redirect(torch.UntypedStorage, "from_file", _map_file)
    with suppress(ImportError):
        for module in filter(None, (import_module("safetensors"), *map(sys.modules.get, SAFETENSORS_USERS))):
            _redirect(module, "serialize_file", _at(1, "filename", ANEW))
            _redirect(module, "safe_open", _at(0, "filename", 0))


def _renew_old_references() -> None:
    """Those taken before the fork, as by `from os import remove`."""
    new = {id(getattr(real, name)): getattr(os, name) for name in OF_OS if hasattr(os, name)}
    new[id(real.open_file)] = builtins.open
    modules = [each for each in list(sys.modules.values()) if type(each) is ModuleType and is_the_users(each)]
    modules += filter(None, map(sys.modules.get, ("tarfile", "bz2")))
    handlers = filter(None, (reference() for reference in vars(logging)["_handlerList"]))
    of_numpy = import_module("numpy.lib._datasource")._file_openers._file_openers  # for savetxt and loadtxt
    for namespace in (*map(vars, (*modules, *handlers)), of_numpy):
        namespace.update({name: new[id(value)] for name, value in namespace.items() if id(value) in new})
    for method in vars(vars(tempfile)["_TemporaryFileCloser"]).values():
        if defaults := getattr(method, "__defaults__", None):
            method.__defaults__ = tuple(new.get(id(each), each) for each in defaults)


def install() -> None:
    _redirect_libraries()
    _redirect_python()
    _renew_old_references()
