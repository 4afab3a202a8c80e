"""Keeps a machine's services running, as children of this process."""

import threading
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path

from rainband.errors import RainbandError
from rainband.hosting.child import Child

Command = tuple[str, Sequence[str]]
"""A service's module, and its flags."""

_POLL_SECONDS = 0.03
_STEADY_SECONDS = 10.0
"""A child that lived this long is restarted at once; others wait longer each time, up to this."""


class Supervisor:
    """Each service's log is `NAME.log` in `logs`. `own_variables` are by service too."""

    def __init__(
        self,
        commands: Mapping[str, Command],
        environment: Mapping[str, str],
        logs: Path,
        own_variables: Mapping[str, Mapping[str, str]] | None = None,
    ) -> None:
        self._commands, self._environment, self._logs = commands, environment, logs
        self._own_variables = own_variables or {}
        self._cwd = Path.cwd()
        self.children: dict[str, Child] = {}
        self._resting = threading.Event()
        self._watcher: threading.Thread | None = None

    def start(self, list_ready: Callable[[], Collection[str]], timeout: float) -> None:
        """Returns once `list_ready` has named every service."""
        self._logs.mkdir(exist_ok=True)
        for name in self._commands:
            self._spawn(name)
        deadline, missing = time.monotonic() + timeout, set(self.children)
        while missing := missing.difference(list_ready()):
            for name, child in self.children.items():
                if child.has_exited():
                    raise RainbandError(f"{name} did not start: {child.cause_of_death()}")
            if time.monotonic() > deadline:
                names = ", ".join(sorted(missing))
                raise RainbandError(f"{names} did not start within {timeout:g} s")
            time.sleep(_POLL_SECONDS)

    def watch(self, notify: Callable[[str], None], restart: bool = True) -> None:
        """From now on, in a thread of its own, which also calls `notify`."""
        self._watcher = threading.Thread(target=self._watch, args=(notify, restart), daemon=True)
        self._watcher.start()

    def stop_watching(self) -> None:
        self._resting.set()
        if self._watcher:
            self._watcher.join()

    def let_leave(self, names: Collection[str]) -> None:
        """Sends them SIGTERM, and waits while each hands its work over, however slow its link."""
        self.stop_watching()
        leaving = [child for name, child in self.children.items() if name in names]
        for child in leaving:
            child.terminate()
        while not all(child.has_exited() for child in leaving):
            time.sleep(_POLL_SECONDS)

    def kill_all(self) -> None:
        self.stop_watching()
        # All die before any is waited for, a coordinator first, so that it sees no node fail.
        dying = [(child, child.kill()) for child in self.children.values()]
        for child, descendants in dying:
            child.reap(descendants)

    def _spawn(self, name: str) -> None:
        module, flags = self._commands[name]
        log = self._logs / f"{name}.log"
        environment = {**self._environment, **self._own_variables.get(name, {})}
        self.children[name] = Child(module, flags, environment, self._cwd, log)

    def _watch(self, notify: Callable[[str], None], restart: bool) -> None:
        delays = dict.fromkeys(self.children, 0.0)
        due: dict[str, float] = {}  # the dead, and when to start them again
        while not self._resting.wait(3 * _POLL_SECONDS):
            for name, child in list(self.children.items()):
                now = time.monotonic()
                if name not in due and child.has_exited():
                    child.reap(child.kill())
                    if now - child.started_at > _STEADY_SECONDS:
                        delays[name] = 0.0
                    due[name] = now + delays[name] if restart else float("inf")
                    delays[name] = min(2 * delays[name] + 0.25, _STEADY_SECONDS)
                    plan = "; starting it again" if restart else ""
                    notify(f"{name} died: {child.cause_of_death()}{plan}")
                if name in due and now >= due[name]:
                    try:
                        self._spawn(name)
                        del due[name]
                    except OSError as error:
                        due[name] = now + _STEADY_SECONDS
                        notify(f"cannot start {name} again: {error}")
