"""Commands and daemons, on a host that is a network namespace."""

import json
import os
import subprocess
from contextlib import contextmanager

from tests.support.commands import SCRIPTS


class Shell:
    def __init__(self, host=None, **variables):
        # Not `ip netns exec`, whose fresh /sys hides the cgroups from a container engine.
        self._prefix = ["nsenter", f"--net=/run/netns/{host.namespace}"] if host else []
        self.variables = {"PATH": f"{SCRIPTS}{os.pathsep}{os.environ['PATH']}"} | variables

    def __call__(self, *words, check=True, timeout=900, **options):
        """Gives its output, or with `check=False` the whole result."""
        done = subprocess.run(
            **self._call(words), capture_output=True, text=True, timeout=timeout, **options
        )
        assert not (check and done.returncode), (
            f"{words}\n{done.stdout[-3000:]}{done.stderr[-3000:]}"
        )
        return done.stdout.strip() if check else done

    def json(self, *words):
        return json.loads(self(*words))

    def succeeds(self, *words):
        return self(*words, check=False).returncode == 0

    @contextmanager
    def daemon(self, log, *words):
        with log.open("a") as file:
            process = subprocess.Popen(**self._call(words), stdout=file, stderr=file)
        try:
            yield process
        except BaseException:
            print(f"--- {log.name}\n{log.read_text()[-2000:]}")
            raise
        finally:
            process.terminate()
            try:
                process.wait(30)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()

    def _call(self, words):
        environment = os.environ | {key: str(value) for key, value in self.variables.items()}
        return {"args": [*self._prefix, *map(str, words)], "env": environment}
