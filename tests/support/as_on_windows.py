"""Runs each argument as a command line, with only what Python has on Windows. macOS has more.

It prints each command's exit status on standard error.
"""

import asyncio  # noqa: F401
import os
import signal
import socket
import subprocess  # noqa: F401
import sys
from importlib import import_module

# These choose their own code by `sys.platform`, which still says Linux.
import grpc  # noqa: F401
import psutil  # noqa: F401

MODULES = "fcntl grp pty pwd resource syslog termios tty"
ATTRIBUTES = {
    os: "fork killpg setpgid setsid waitid wait4 WNOHANG getuid geteuid uname fchmod chown pread "
    "pwrite posix_fallocate memfd_create sched_getaffinity sysconf statvfs O_DIRECTORY O_NOFOLLOW",
    signal: "SIGKILL SIGHUP SIGUSR1 SIGUSR2 SIGPIPE SIGCHLD SIGALRM SIGSTOP SIGWINCH pause alarm",
    socket: "AF_UNIX SO_PEERCRED SO_REUSEPORT send_fds recv_fds",
}
PROGRAMS = {
    "rainband": "rainband.cli",
    "rainband-coordinator": "rainband_coordinator.main",
    "rainband-ps": "rainband_ps.main",
    "rainband-worker": "rainband_worker.main",
}


def refuse_linux_files(event, arguments):
    is_ours = event == "open" and sys._getframe(1).f_globals["__name__"].startswith("rainband")
    if is_ours and os.path.isdir(arguments[0]):  # noqa: PTH112
        raise PermissionError(13, "Windows does not open folders")
    if event == "open" and str(arguments[0]).startswith(("/proc/", "/sys/")):
        raise FileNotFoundError(2, "Windows has no such folder")


if __name__ == "__main__":
    sys.modules.update(dict.fromkeys(MODULES.split()))
    for module, names in ATTRIBUTES.items():
        for name in names.split():
            vars(module).pop(name, None)
    sys.addaudithook(refuse_linux_files)
    sys.stdout.reconfigure(encoding="cp1252", errors="strict")
    exec("from rainband import *")
    for line in sys.argv[1:]:
        sys.argv = line.split()
        try:
            import_module(PROGRAMS[sys.argv[0]]).main()
        except SystemExit as end:
            print(f"exit {end.code}", file=sys.stderr)
