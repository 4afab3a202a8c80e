"""The service commands, started one by one with flags of the test's choosing."""

import json
import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

from tests.support.commands import SCRIPTS
from tests.support.waiting import wait_for


@dataclass
class Service:
    process: subprocess.Popen
    log: Path

    @property
    def address(self):
        return self.address_for("listening")

    def address_for(self, event):
        """The one that it logs with this event, once it does."""

        def listening():
            text = self.log.read_text()
            assert self.process.poll() is None, text
            records = (json.loads(line) for line in text.split("\n")[:-1] if line.startswith("{"))
            return next((r["address"] for r in records if r["event"] == event), None)

        return wait_for(listening, timeout=110)

    def refusal(self):
        """The exit status and the only line of a service that will not start."""
        status = self.process.wait(timeout=60)
        [line] = self.log.read_text().splitlines()
        return status, line


class Services:
    """They run in `folder`, with `variables` added to the environment, and end with the block."""

    def __init__(self, folder, **variables):
        self.folder = folder
        self.started = []
        self._environment = os.environ | {name: str(value) for name, value in variables.items()}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for service in self.started:
            service.process.kill()
            service.process.communicate()

    def start(self, name, *flags, under=()):
        """`under` is a command that prepares something, and then becomes the service."""
        log = self.folder / f"{name}-{len(self.started)}.log"
        command = [*under, SCRIPTS / f"rainband-{name}", *flags, "--tethered"]
        with log.open("w") as file:
            process = subprocess.Popen(
                [str(word) for word in command],
                stdin=subprocess.PIPE,
                stdout=file,
                stderr=file,
                cwd=self.folder,
                env=self._environment,
            )
        self.started.append(Service(process, log))
        return self.started[-1]

    def coordinator(self, *flags, listen="127.0.0.1:0", state="state", under=()):
        return self.start("coordinator", "--listen", listen, "--state", state, *flags, under=under)


def succeeds(*command):
    """Whether this machine, and this user, can run the command."""
    try:
        return subprocess.run([str(word) for word in command], capture_output=True).returncode == 0
    except OSError:
        return False
