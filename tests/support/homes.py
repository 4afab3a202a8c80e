"""The `rainband` command as a person or a machine runs it, with a home folder of its own."""

import os
import subprocess

import psutil

from tests.chaos.rig import is_gone
from tests.support.commands import SCRIPTS
from tests.support.waiting import wait_for


class Command:
    def __init__(self, home, *words, **variables):
        home.mkdir(exist_ok=True)
        self._log = home / f"{len(list(home.glob('*.log')))}.log"
        own = {name: str(home) for name in ("XDG_CONFIG_HOME", "XDG_STATE_HOME", "XDG_CACHE_HOME")}
        with self._log.open("w") as file:
            command = [SCRIPTS / "rainband", *map(str, words)]
            self.process = subprocess.Popen(
                command, stdout=file, stderr=file, cwd=home, env=os.environ | own | variables
            )

    def line(self, part):
        def printed():
            is_over, text = self.process.poll() is not None, self._log.read_text()
            found = [line for line in text.split("\n")[:-1] if part in line]
            assert found or not is_over, text
            return found

        return wait_for(printed, timeout=120)[-1]

    def service(self, module):
        children = psutil.Process(self.process.pid).children()
        return next(child for child in children if module in child.cmdline())

    def end(self, number):
        family = []
        if self.process.poll() is None:
            family = psutil.Process(self.process.pid).children(recursive=True)
            self.process.send_signal(number)
        status = self.process.wait(120)
        wait_for(lambda: all(map(is_gone, family)))
        return status
