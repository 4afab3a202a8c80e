"""Lets a forked process use what it has inherited without its parent noticing."""

import fcntl
import os
import stat
from contextlib import suppress
from pathlib import Path

_OWN = Path("/proc/self/fd")


def unshare_descriptors(keep: int) -> None:
    """Files are opened anew, for reading and at their own offsets. Pipes, sockets and whatever
    is only written lead nowhere, so that no reply is taken from the parent or left for it."""
    numbers = {int(entry.name) for entry in _OWN.iterdir()} - {keep}
    nowhere = os.open(os.devnull, os.O_RDWR)
    for number in numbers - {nowhere}:
        with suppress(OSError):
            kind = stat.S_IFMT(os.fstat(number).st_mode)
            is_read = fcntl.fcntl(number, fcntl.F_GETFL) & os.O_ACCMODE != os.O_WRONLY
            if number <= 2 or not is_read or kind not in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFCHR):
                os.dup2(nowhere, number)
            elif kind == stat.S_IFREG:
                _reopen(number, nowhere)


def _reopen(number: int, nowhere: int) -> None:
    try:
        offset = os.lseek(number, 0, os.SEEK_CUR)
        own = os.open(_OWN / str(number), os.O_RDONLY)
    finally:
        os.dup2(nowhere, number)  # even one that cannot be opened again is not to stay shared
    os.lseek(own, offset, os.SEEK_SET)
    os.dup2(own, number)
    os.close(own)
