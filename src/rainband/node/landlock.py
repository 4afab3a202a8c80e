"""Linux's Landlock, by which a process gives up access to files for itself and its children.

It needs no privilege, and the default seccomp profiles of Docker and Kubernetes allow it. A process
under it also cannot trace one that is not, nor read its memory, environment or open files in /proc.
"""

import ctypes
import os
import stat
import struct
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

READ = 1 << 2
_WRITE, _MAKE_AND_REMOVE, _MOVE, _TRUNCATE = 1 << 1, 0x1FF << 4, 1 << 13, 1 << 14
EVERYTHING = READ | _WRITE | _MAKE_AND_REMOVE | _MOVE | _TRUNCATE
"""That is restricted here. Any folder can still be listed."""
_OF_A_FILE = READ | _WRITE | _TRUNCATE
_SIGNALS = 1 << 1

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_VERSION, _PATH_BENEATH, _NO_NEW_PRIVILEGES = 1, 1, 38
_CAPABILITIES_VERSION = 0x20080522
_HARMLESS = sum(1 << number for number in (0, 1, 3, 14, 23))
"""CHOWN, DAC_OVERRIDE and FOWNER, by which root reaches others' data; IPC_LOCK and SYS_NICE."""


def version() -> int:
    """0 if the kernel lacks it, has it turned off, or a container forbids it."""
    with suppress(OSError):
        if sys.platform == "linux":
            return _call("syscall", _CREATE_RULESET, None, 0, _ASK_VERSION)
    return 0


def restrict(rights: Mapping[Path, int]) -> None:
    """Leaves this thread only these rights, each to a path and all that is beneath it."""
    known = version()
    handled = EVERYTHING & ~(_MOVE * (known < 2) | _TRUNCATE * (known < 3))
    attributes = struct.pack("QQQ", handled, 0, _SIGNALS * (known >= 6))
    ruleset = _call("syscall", _CREATE_RULESET, attributes, len(attributes), 0)
    try:
        for path, allowed in rights.items():
            with suppress(OSError):  # it is out of reach already, or has just been removed
                _allow(ruleset, path, allowed & handled)
        _call("prctl", _NO_NEW_PRIVILEGES, 1, 0, 0, 0)
        _drop_capabilities()
        _call("syscall", _RESTRICT_SELF, ruleset, 0)
    finally:
        os.close(ruleset)


def _allow(ruleset: int, path: Path, allowed: int) -> None:
    # A link gives no right to what it leads to.
    descriptor = os.open(path, os.O_PATH | os.O_NOFOLLOW)
    try:
        if not stat.S_ISDIR(os.fstat(descriptor).st_mode):
            allowed &= _OF_A_FILE
        rule = struct.pack("=Qi", allowed, descriptor)
        _call("syscall", _ADD_RULE, ruleset, _PATH_BENEATH, rule, 0)
    finally:
        os.close(descriptor)


def _drop_capabilities() -> None:
    """With some of the others, root could read any process's environment in spite of Landlock."""
    header, sets = (ctypes.c_uint32 * 2)(_CAPABILITIES_VERSION, 0), (ctypes.c_uint32 * 6)()
    _call("capget", header, sets)
    _call("capset", header, (ctypes.c_uint32 * 6)(*(each & _HARMLESS for each in sets[:3])))


def _call(function: str, *arguments: object) -> int:
    words = (ctypes.c_long(each) if isinstance(each, int) else each for each in arguments)
    if (result := int(getattr(ctypes.CDLL(None, use_errno=True), function)(*words))) < 0:
        number = ctypes.get_errno()
        raise OSError(number, f"cannot confine the trainer: {os.strerror(number)}")
    return result
