"""The folders in which a run's code is unpacked, and the removal of those that a kill has left.

An agent holds a lock on a file in its folder, which the kernel releases however the agent ends.
Unlike a process id, that means the same to every container and host that shares the folder.
"""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from rainband.disk.locks import Lock
from rainband.errors import RainbandError
from rainband.job import bundle

_PREFIX, _LOCK, _CODE = "rainband-worker-", "lock", "code"


@contextmanager
def unpacked(code: bytes, work_dir: Path | None) -> Iterator[Path]:
    with ExitStack() as stack:
        try:
            work_dir = work_dir or Path(tempfile.gettempdir())
            folder = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=work_dir)).resolve()
            stack.callback(_remove, folder)
            # It gets its name once it is held, so that no other worker finds it free.
            (lock := folder / f"{_LOCK}.new").touch()
            with suppress(OSError):  # a file system without locks, where nothing counts as left
                stack.enter_context(Lock(lock))
                lock.rename(folder / _LOCK)
            bundle.unpack(code, folder / _CODE)
        except OSError as error:
            raise RainbandError(
                f"cannot unpack the model file in {work_dir or 'the temporary folder'}: "
                f"{error.strerror}; mend that folder, or give the worker another with --work-dir"
            ) from None
        yield folder / _CODE


def remove_abandoned(work_dir: Path | None) -> None:
    """Those of this user's workers that have died."""
    with suppress(OSError):
        for folder in (work_dir or Path(tempfile.gettempdir())).glob(f"{_PREFIX}*"):
            with suppress(OSError):
                if folder.lstat().st_uid == os.geteuid() and not folder.is_symlink():
                    Lock(folder / _LOCK).release()  # raises while its agent lives
                    _remove(folder)


def _remove(folder: Path) -> None:
    """The lock goes last, so that a removal that is cut short is finished by another."""
    shutil.rmtree(folder / _CODE, ignore_errors=True)
    shutil.rmtree(folder, ignore_errors=True)
